"""Preparation time and memory for JSON Lines of growing size.

python experiments/large_text.py BOOK.txt FOLDER        (it needs 2 GB of disk)
"""

import json
import random
import sys
from pathlib import Path

from processes import measure

MEGABYTES = 10, 100, 1000


def generate(book: str, path: Path, size: int) -> None:
    """Each document is a stretch of the book, of 200 to 8,000 characters."""
    draw = random.Random(0)
    with path.open("w", encoding="utf-8") as file:
        while file.tell() < size:
            for _ in range(100):
                start = draw.randrange(len(book) - 8000)
                text = book[start : start + draw.randint(200, 8000)]
                file.write(json.dumps({"text": text}, ensure_ascii=False) + "\n")


def main(book: Path, folder: Path) -> None:
    folder.mkdir(parents=True)
    for size in MEGABYTES:
        generate(book.read_text("utf-8"), corpus := folder / f"{size}.jsonl", size * 10**6)
        flags = f"--config.data.train={corpus}", f"--workdir={folder}/{size}"
        run = measure("prepare", "--config=language_model", *flags)
        print(f"{size:>5,} MB: {run.seconds:.0f} s, {run.peak_gigabytes:.2f} GB", flush=True)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
