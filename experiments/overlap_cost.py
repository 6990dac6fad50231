"""What the search for dev and test text adds to the CPU time of `prepare`, on 100 MB.

python experiments/overlap_cost.py BOOK.txt FOLDER [OTHER_CHECKOUT]

The baseline is the same command with data.keep_overlap=True, or else OTHER_CHECKOUT's attnlab.
"""

import collections
import itertools
import json
import os
import random
import re
import shutil
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

from processes import measure

SIZE, TEST_SIZE, ROUNDS = 100 * 10**6, 10**6, 3
COPIED_SHARE = 0.02  # of the documents, which repeat an earlier one


def documents(book: str) -> Iterator[str]:
    """New text of 40 to 1,400 words, in which each word follows its predecessor as in the book."""
    words, draw, earlier = re.findall(r"\S+\s+", book), random.Random(0), list[str]()
    followers = collections.defaultdict(list)
    for word, follower in itertools.pairwise([*words, words[0]]):
        followers[word].append(follower)
    while True:
        text = [draw.choice(words)]
        for _ in range(draw.randint(40, 1400)):
            text.append(draw.choice(followers[text[-1]]))
        is_copy = earlier and draw.random() < COPIED_SHARE
        earlier.append(draw.choice(earlier) if is_copy else "".join(text))
        yield earlier[-1]


def write(path: Path, texts: Iterator[str], size: int) -> None:
    with path.open("w", encoding="utf-8") as file:
        while file.tell() < size:
            file.write(json.dumps({"text": next(texts)}, ensure_ascii=False) + "\n")


def main(book: Path, folder: Path, other_checkout: Path | None = None) -> None:
    here, folder = Path(__file__).resolve().parents[1], folder.resolve()
    baseline = other_checkout.resolve() if other_checkout else here
    folder.mkdir(parents=True)
    texts = documents(book.read_text("utf-8"))
    write(folder / "train.jsonl", texts, SIZE)
    write(folder / "test.jsonl", texts, TEST_SIZE)
    os.chdir(folder)

    def prepare(checkout: Path, *flags: str) -> tuple[float, float]:
        os.environ["PYTHONPATH"] = str(checkout)
        shutil.rmtree("run", ignore_errors=True)
        corpus = "--config.data.train=train.jsonl"
        run = measure("prepare", "--config=language_model", "--workdir=run", corpus, *flags)
        return run.cpu_seconds, run.peak_gigabytes

    unchecked = [] if other_checkout else ["--config.data.keep_overlap=True"]
    for name, flags in {"held out": [], "named test": ["--config.data.test=test.jsonl"]}.items():
        rounds = [
            (*prepare(baseline, *flags, *unchecked), *prepare(here, *flags)) for _ in range(ROUNDS)
        ]
        before, memory_before, after, memory = map(statistics.median, zip(*rounds, strict=True))
        ratios = ", ".join(f"{times[2] / times[0] - 1:+.0%}" for times in rounds)
        print(
            f"{name}: {before:.1f} s and {memory_before:.2f} GB without the search, {after:.1f} s "
            f"and {memory:.2f} GB with it: {after / before - 1:+.0%} (by round: {ratios})",
            flush=True,
        )


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
