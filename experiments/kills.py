"""Does a run that is killed at 20 random moments end as an undisturbed one does, bit for bit?

python experiments/kills.py FOLDER
"""

import json
import random
import subprocess
import sys
import time
from pathlib import Path

from processes import command, measure

from attnlab.models.build import build_graph
from attnlab.runs.checkpoints import load_params
from attnlab.runs.migrations import read_config
from attnlab.runs.workdir import Workdir

KILLS = 20
FLAGS = [
    "--config=default",
    "--config.model.dropout=0.1",
    "--config.data.test=cmudict:dev",
    "--config.train.steps=1200",
    "--config.train.log_every=5",
    "--config.train.eval_every=40",
    "--config.train.checkpoint_every=5",
    "--config.train.patience=0",
]


def outcome(folder: Path) -> tuple[dict[str, bytes], list[tuple[str, int, float]]]:
    workdir = Workdir(folder)
    graph = build_graph(read_config(workdir), *workdir.read_vocabulary().sizes)
    _, params = load_params(workdir, graph.shapes, "last")
    rows = map(json.loads, workdir.metrics.read_text().splitlines())
    losses = [(row["split"], row["step"], row["loss"]) for row in rows]
    return {name: array.tobytes() for name, array in params.items()}, losses


def main(folder: Path) -> None:
    folder.mkdir(parents=True)
    calm = measure(*FLAGS, f"--workdir={folder / 'calm'}")
    killed, draw = folder / "killed", random.Random(0)
    for kill in range(KILLS):
        # The first kills fall into the preparation, and the rest anywhere up to step 100.
        span = ("Making", "Parameters") if kill < 3 else ("Parameters", "step 100/")
        delay = draw.uniform(*map(calm.time_of, span))
        with subprocess.Popen(
            command(*FLAGS, f"--workdir={killed}"), stderr=subprocess.DEVNULL
        ) as run:
            time.sleep(delay)
            if run.poll() is not None:
                sys.exit(f"The run ended before kill {kill + 1}, with status {run.returncode}.")
            run.kill()
        saving = ", while saving" if any(killed.glob("checkpoints/*-tmp*")) else ""
        print(f"kill {kill + 1} at {delay:.1f} s: {Workdir(killed).steps()}{saving}", flush=True)
    measure(*FLAGS, f"--workdir={killed}")
    same = [a == b for a, b in zip(outcome(folder / "calm"), outcome(killed), strict=True)]
    print(f"identical parameters: {same[0]}; identical losses in metrics.jsonl: {same[1]}")
    sys.exit(not all(same))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
