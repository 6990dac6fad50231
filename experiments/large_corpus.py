"""Preparation time, memory, training speed and the time to resume, as a corpus grows.

python experiments/large_corpus.py FOLDER        (it needs 2 GB of disk)
"""

import dataclasses
import json
import shutil
import statistics
import sys
from pathlib import Path

import jax
import numpy as np
from processes import measure

from attnlab.runs import checkpoints
from attnlab.runs.migrations import read_config
from attnlab.runs.workdir import Workdir
from attnlab.training.programs import Programs

SIZES = (45_000, 450_000, 4_500_000)
ROUNDS = 3
# With a small dev set and greedy search, so that the runs are mostly training.
FLAGS = [
    "--config=transformer",
    "--config.train.optimizer=adamw",
    "--config.data.hold_out=16",
    "--config.search.beam_size=1",
    "--config.train.steps=200000",
    "--config.train.log_every=10",
]


def generate(path: Path, pairs: int) -> None:
    """Sentences of about 20 words, drawn by Zipf's law from 50,000, and their words' mirrors."""
    random, letters = np.random.default_rng(0), list("abcdefghijklmnopqrstuvwxyz")
    words = ["".join(random.choice(letters, size)) for size in random.integers(2, 9, 50_000)]
    odds = 1 / np.arange(1, len(words) + 1)
    with path.open("w") as file:
        for _ in range(pairs // 5000):
            lengths = random.lognormal(2.9, 0.4, 5000).astype(int).clip(1, 80)
            drawn = random.choice(len(words), lengths.sum(), p=odds / odds.sum())
            for row in np.split(drawn, lengths.cumsum()[:-1]):
                source = " ".join([words[index] for index in row.tolist()])
                file.write(f"{source}\t{source[::-1]}\n")


def move_to_step(folder: Path, step: int) -> None:
    """Renumbers the last checkpoint, with the place in the data and the log of that step."""
    workdir = Workdir(folder)
    config = read_config(workdir)
    programs = Programs(config, workdir.read_vocabulary().sizes)
    shapes = programs.graph.shapes
    optimizer = jax.eval_shape(programs.optimizer.init, shapes)
    history, arrays = checkpoints.restore(workdir, {"params": shapes, "optimizer": optimizer})
    tokens = max(side["total"] for side in workdir.read_stamp()["summary"]["lengths"])
    epoch, batch = divmod(step, tokens // config.train.batch_tokens)
    shutil.rmtree(workdir.checkpoints)
    checkpoints.save(
        workdir, dataclasses.replace(history, step=step, epoch=epoch, batch=batch), arrays
    )
    row = json.loads(workdir.metrics.read_text().partition("\n")[0])
    rows = (json.dumps(row | {"step": at}) + "\n" for at in range(10, step + 1, 10))
    workdir.metrics.write_text("".join(rows))


def main(folder: Path) -> None:
    folder.mkdir(parents=True)
    time_preparation(folder)
    time_training(folder)
    time_resuming(folder, SIZES[-1])


def flags(folder: Path, size: int) -> list[str]:
    return [*FLAGS, f"--workdir={folder}/{size}", f"--config.data.train={folder}/{size}.tsv"]


def time_preparation(folder: Path) -> None:
    for size in SIZES:
        generate(folder / f"{size}.tsv", size)
        run = measure("prepare", *flags(folder, size))
        print(
            f"{size:>9,} pairs: prepared in {run.seconds:.0f} s, {run.peak_gigabytes:.2f} GB",
            flush=True,
        )


def time_training(folder: Path) -> None:
    """The sizes take turns, so that a slow spell of the machine falls on all."""
    runs = {size: [] for size in SIZES}
    for _ in range(ROUNDS):
        for size in SIZES:
            runs[size].append(measure(*flags(folder, size), "--config.train.max_minutes=0.7"))
    for size, own in runs.items():
        lines = [line for run in own for _, line in run.log if "tokens/s" in line]
        speed = statistics.median(int(line.split()[4].replace(",", "")) for line in lines)
        peak = max(run.peak_gigabytes for run in own)
        print(f"{size:>9,} pairs: {speed:,.0f} tokens/s, {peak:.2f} GB", flush=True)


def time_resuming(folder: Path, size: int) -> None:
    seconds = {100: [], 100_000: []}
    for _ in range(ROUNDS):
        for step, own in seconds.items():
            move_to_step(folder / str(size), step)
            run = measure(*flags(folder, size), "--config.train.max_minutes=1e-9")
            own.append(round(run.time_of(f"step {step + 1}/"), 1))
    for step, own in seconds.items():
        print(f"resuming at step {step:,}: {sorted(own)} s to the end of the next step")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
