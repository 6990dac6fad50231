import csv
import json
import math
import os
from pathlib import Path

import pytest

from attnlab.config.layers import from_layers
from attnlab.data.examples import Item
from attnlab.errors import Diverged, UserError
from attnlab.evaluation.metrics import Units
from attnlab.runs.plugins import registries_restored
from attnlab.runs.workdir import Workdir
from attnlab.studies import plan, report, running, tables, worker
from attnlab.studies.outcomes import Outcome
from attnlab.training.setup import set_up
from tests.support import TINY, write_reversals

BEST_RATE = 0.03


@pytest.fixture
def study(tmp_path):
    """Writes a study's file, and returns the command."""
    settings = TINY | {"data.train": str(write_reversals(tmp_path / "pairs.tsv"))}

    def write(**fields):
        fields = {"base": "transformer", "settings": settings, "seeds": [0]} | fields
        text = f"import attnlab\ndef get_study():\n    return attnlab.Study(**{fields!r})\n"
        (tmp_path / "study.py").write_text(text)
        return "study", f"--config={tmp_path / 'study.py'}", f"--workdir={tmp_path / 'out'}"

    return write


class Killed(BaseException):
    """Stands for a signal that ends a worker at once."""


@pytest.fixture
def jobs(monkeypatch, own_registries):
    """Runs the workers in this process, which spares a test many starts of Python."""

    def in_this_process(pipes, run, on_status):
        jobs.append(running.job_for(run))
        if not hasattr(pipes, "worker") or pipes.plugins != run.plugins:
            pipes.worker, pipes.plugins = worker.Worker(lambda message: None), run.plugins
        try:
            with registries_restored():
                ending = pipes.worker.work(json.loads(json.dumps(jobs[-1], default=os.fspath)))
        except Killed:
            return running.Attempt(worker.Ending.KILLED, "It was killed.")
        except (UserError, OSError) as error:
            return running.Attempt(worker.Ending.FAILED, str(error))
        return running.Attempt(ending, "It is locked." if ending == worker.Ending.LOCKED else "")

    jobs = []
    monkeypatch.setattr(running._Worker, "run", in_this_process)
    monkeypatch.setattr(running._Worker, "start", lambda *_: None)
    monkeypatch.setattr(running, "machine_shares", lambda *_: [running.Share([], {})])
    monkeypatch.setattr(running, "_SECONDS_BETWEEN_TRIES", 0)
    return jobs


@pytest.fixture
def only_the_csv_file(monkeypatch):
    """Drawing a report takes longer than these studies' runs."""

    def write_csv(findings, folder):
        (folder / "results.csv").write_text(tables.as_csv(findings))

    monkeypatch.setattr(report, "write_report", write_csv)


def results_in(folder):
    rows = csv.DictReader((folder / "results.csv").read_text().splitlines())
    return [[row[key] for key in ("variant", "tuned", "scores", "verdict")] for row in rows]


def states(cli, *command):
    return [state for state, _, _ in cli(*command, "--dry_run").runs]


@pytest.fixture
def faults(jobs, monkeypatch):
    """Makes the workers stand-ins that train nothing. A run in this dict raises its value.

    A run's accuracy peaks at BEST_RATE and varies a little by seed. A rate over 1 diverges.
    """
    sample, faults = {"outputs": [0.0], "updates": [0.0]}, {}

    def pretend(self, job):
        workdir = Workdir(job["workdir"])
        with set_up(from_layers(**job["config"]), workdir, self._shared, is_checked=True) as run:
            workdir.update_manifest(probe=sample)
        rate = run.config.train.learning_rate
        if error := faults.get(workdir.path) or (rate > 1 and Diverged("Not finite.")):
            raise error
        right = round(90 - 10 * abs(math.log10((rate or 1e-9) / BEST_RATE))) - run.config.seed % 3
        if run.config.train.freeze:  # it stands for a variant whose seeds mostly fail
            right = 25 if run.config.seed else 90
        scores = {"split": "dev", "accuracy": right, "loss": 1.0}
        items = [Item(str(n), ["a"], tokens=1, right_tokens=n < right) for n in range(100)]
        for path in map(Path, job["outcomes"]):
            if job["trial"]:
                path.write_text(json.dumps(scores))
            else:
                Outcome("accuracy", None, Units(), "test", scores, items, 9, 1, 1, [], None).write(
                    path
                )

    monkeypatch.setattr(worker.Worker, "_train_and_score", pretend)
    monkeypatch.setattr(plan, "sample_code", lambda config: sample)
    return faults
