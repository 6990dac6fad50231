"""Preparation time and memory for JSON Lines of growing size.

python experiments/large_text.py BOOK.txt FOLDER        (it needs 2 GB of disk)
"""

import sys
from pathlib import Path

from overlap_cost import documents, write
from processes import measure

MEGABYTES = 10, 100, 1000


def main(book: Path, folder: Path) -> None:
    folder.mkdir(parents=True)
    for size in MEGABYTES:
        write(corpus := folder / f"{size}.jsonl", documents(book.read_text("utf-8")), size * 10**6)
        flags = f"--config.data.train={corpus}", f"--workdir={folder}/{size}"
        run = measure("prepare", "--config=language_model", *flags)
        print(f"{size:>5,} MB: {run.seconds:.0f} s, {run.peak_gigabytes:.2f} GB", flush=True)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
