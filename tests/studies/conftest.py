import json
import os

import pytest

from attnlab.errors import UserError
from attnlab.runs.plugins import registries_restored
from attnlab.studies import running, worker
from tests.support import TINY, write_reversals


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

    def in_this_process(_, run, on_line):
        jobs.append(running._job(run, running.Share([], {})))
        try:
            with registries_restored():
                ending = worker.work(json.loads(json.dumps(jobs[-1], default=os.fspath)))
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
