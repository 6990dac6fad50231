"""Brings a VM up, and starts the bundled job on it."""

import contextlib
import logging
import time
from pathlib import Path

from attnlab.errors import UserError
from attnlab.launch import gcloud, workers
from attnlab.launch.accelerators import Hardware
from attnlab.launch.vm import COMING, Vm

log = logging.getLogger(__name__)

PAUSE = 15.0  # seconds
_LOOKS = 120
_CONNECTIONS = 4  # in each, gcloud itself tries ten times


def create(vm: Vm, hardware: Hardware) -> bool:
    """False if another launch was quicker."""
    log.info("Creating %s (%s). This takes some minutes.", vm.name, hardware)
    try:
        gcloud.run(vm.create(hardware))
    except gcloud.AlreadyExists:
        return False
    return True


def wait_until_ready(vm: Vm) -> Hardware:
    for look in range(_LOOKS):
        found = vm.find()
        if found and found.state == "READY":
            return found.hardware
        state = found.state if found else "gone"
        if state not in COMING:
            break
        if look == 0:
            log.info("Waiting for %s, which is %s.", vm.name, state)
        time.sleep(PAUSE)
    raise gcloud.Temporary(f"{vm.name} is {state}. Launch again in a while.")


def connect(vm: Vm) -> workers.Report:
    """A VM is READY a little before it accepts ssh."""
    for _ in range(_CONNECTIONS - 1):
        with contextlib.suppress(gcloud.Temporary):
            return workers.report(vm)
        log.info("Waiting for ssh.")
        time.sleep(PAUSE)
    return workers.report(vm)


def start(vm: Vm, hardware: Hardware, workdir: str, bundle_folder: Path) -> None:
    report = connect(vm)
    if report.outcome != "running":
        notes = "Sending the code and data.", "Installing what is missing.", "Starting training."
        for note, command in zip(notes, workers.starting(vm, hardware), strict=True):
            log.info(note)
            gcloud.run(command, bundle_folder)
    elif report.workdir == workdir:
        log.info("Training is already running, and keeps the code and settings it began with.")
    else:
        raise UserError(
            f"{vm.name} is busy with the run in {report.workdir}. Wait for it, or choose another "
            f"--name."
        )
