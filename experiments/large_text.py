"""Preparation time and memory for JSON Lines of growing size.

python experiments/large_text.py BOOK.txt FOLDER        (it needs 2 GB of disk)
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from overlap_cost import documents, write
from processes import measure

MEGABYTES = 10, 100, 1000


def generate(book: Path, corpus: Path, size: int) -> None:
    write(corpus, documents(book.read_text("utf-8")), size)


def main(book: Path, folder: Path) -> None:
    folder.mkdir(parents=True)
    for size in MEGABYTES:
        # In a process of its own, since a child's peak memory starts from its parent's.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(generate, book, corpus := folder / f"{size}.jsonl", size * 10**6).result()
        flags = f"--config.data.train={corpus}", f"--workdir={folder}/{size}"
        run = measure("prepare", "--config=language_model", *flags)
        print(f"{size:>5,} MB: {run.seconds:.0f} s, {run.peak_gigabytes:.2f} GB", flush=True)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
