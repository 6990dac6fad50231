"""Starts training on a VM's workers and asks how it goes, by running attnlab-worker.sh there."""

import json
import logging
import re
from pathlib import Path
from typing import NamedTuple

from attnlab.errors import UserError
from attnlab.launch import gcloud
from attnlab.launch.vm import Hardware, Vm

log = logging.getLogger(__name__)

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
        place = f" in {self.workdir}" if self.workdir else ""
        return f"Training{place} {_PHRASES[self.outcome]}."


def start_commands(vm: Vm, hardware: Hardware | None) -> list[list[str]]:
    """Returns the commands that start training.

    Each ends on all workers before the next begins, so no worker trains unless all can.
    """
    several = hardware is not None and hardware.workers > 1
    return [
        vm.upload(SCRIPT, BUNDLE),
        vm.ssh(f"bash {SCRIPT} install"),
        vm.ssh(f"bash {SCRIPT} start{' --distributed' if several else ''}"),
    ]


def start(vm: Vm, hardware: Hardware, workdir: str, bundle_folder: Path) -> None:
    """Sends the job and starts training, unless this run is training already."""
    now = report(vm)
    if now.outcome != "running":
        notes = "Sending the code and data.", "Installing what is missing.", "Starting training."
        for note, command in zip(notes, start_commands(vm, hardware), strict=True):
            log.info(note)
            gcloud.run(command, bundle_folder)
    elif now.workdir == workdir:
        log.info("Training is already running, and keeps the code and settings it began with.")
    else:
        raise UserError(
            f"{vm.name} is busy with the run in {now.workdir}. Wait for it, or choose another "
            f"--name."
        )


def report(vm: Vm) -> Report:
    """Asks the workers how training goes. If they differ, the first in `_PHRASES` counts."""
    output = gcloud.run(vm.ssh(REPORT))
    reports = [
        Report(_outcome(word), results == "1", json.loads(workdir or '""'))
        for word, results, workdir in re.findall(r'attnlab-report (\w+) ([01]) ?(".*")?', output)
    ]
    if not reports:
        raise gcloud.Temporary(f"{vm.name} gave no answer over ssh. Try again later.")
    return min(reports, key=lambda answer: list(_PHRASES).index(answer.outcome))


def _outcome(word: str) -> str:
    return word if word in _PHRASES else _OUTCOMES.get(word, "failed")
