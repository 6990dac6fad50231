"""This machine's side of attnlab-worker.sh."""

import json
import re
from typing import NamedTuple

from attnlab.launch import gcloud
from attnlab.launch.accelerators import Hardware
from attnlab.launch.vm import Vm

SCRIPT = "attnlab-worker.sh"
BUNDLE = "attnlab-bundle.tar"
JOB = ".attnlab/job"  # the unpacked bundle, from the home folder, in which the trainer runs
RESULTS = "attnlab-results"  # links to the workdirs on the VM's own disk

REPORT = f"if [ -f {SCRIPT} ]; then bash {SCRIPT} report; else echo attnlab-report idle 0; fi"
LOGS = f"if [ -f {SCRIPT} ]; then bash {SCRIPT} logs; fi"
STOP = f"bash {SCRIPT} stop"

_PHRASES = {
    "running": "is running",
    "stopped": "was stopped on request",
    "interrupted": "was interrupted; launching again resumes it",
    "failed": "has failed",
    "idle": "has not been started",
    "finished": "has finished",
}
_OUTCOMES = {"0": "finished", "130": "interrupted", "143": "interrupted", "lost": "interrupted"}


class Report(NamedTuple):
    outcome: str  # a key of _PHRASES
    holds_results: bool
    workdir: str

    def __str__(self) -> str:
        return f"Training{f' in {self.workdir}' * bool(self.workdir)} {_PHRASES[self.outcome]}."


def starting(vm: Vm, hardware: Hardware | None) -> list[list[str]]:
    """Each ends on all workers before the next begins, so none trains unless all can."""
    several = hardware is not None and hardware.workers > 1
    return [
        vm.upload(SCRIPT, BUNDLE),
        vm.ssh(f"bash {SCRIPT} install"),
        vm.ssh(f"bash {SCRIPT} start{' --distributed' * several}"),
    ]


def report(vm: Vm) -> Report:
    """Where the workers differ, the outcome that comes first in `_PHRASES` counts."""
    output = gcloud.run(vm.ssh(REPORT))
    reports = [
        Report(_outcome(word), results == "1", json.loads(workdir or '""'))
        for word, results, workdir in re.findall(r'attnlab-report (\w+) ([01]) ?(".*")?', output)
    ]
    if not reports:
        raise gcloud.Temporary(f"{vm.name} gave no answer over ssh. Try again later.")
    return min(reports, key=lambda one: list(_PHRASES).index(one.outcome))


def _outcome(word: str) -> str:
    return word if word in _PHRASES else _OUTCOMES.get(word, "failed")
