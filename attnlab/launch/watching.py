"""`--watch`: keeps a run going through pre-emptions, and deletes the VM when it ends."""

import contextlib
import logging
import time
from collections.abc import Callable
from pathlib import Path

from attnlab.errors import UserError
from attnlab.launch import gcloud, managing, starting, workers
from attnlab.launch.accelerators import Hardware
from attnlab.launch.vm import COMING, LOST, Vm

log = logging.getLogger(__name__)

POLL = 60.0  # seconds
_RESTARTS = 5  # on one VM


def watch(vm: Vm, hardware: Hardware, workdir: str, bundle_folder: Path) -> workers.Report:
    """Returns the last report, once the VM is deleted."""

    def resume() -> None:
        starting.start(vm, starting.wait_until_ready(vm), workdir, bundle_folder)

    log.info("Watching. Ctrl-C ends the watching, and leaves the VM and the training as they are.")
    restarts = 0
    while True:
        report = _next_event(vm)
        if report is None:
            _replace(vm, hardware, resume)
            restarts = 0
        elif report.outcome == "stopped" or report.workdir not in (workdir, ""):
            raise UserError(f"Someone else has taken over {vm.name}, so watching ends. {report}")
        elif report.outcome in ("interrupted", "idle") and restarts < _RESTARTS:
            log.info("Training was interrupted, as by maintenance. Resuming.")
            restarts += 1
            with contextlib.suppress(gcloud.Temporary):  # the next look tells what became of it
                resume()
        else:
            with contextlib.suppress(UserError):  # the log goes with the VM
                log.info("%s", managing.logs(vm))
            managing.remove(vm, report)
            return report


def _next_event(vm: Vm) -> workers.Report | None:
    """Waits until no worker trains. None means that the VM is lost."""
    before, complaint = None, ""
    while True:
        time.sleep(POLL)
        try:
            found = vm.find()
            report = workers.report(vm) if found and found.state == "READY" else None
        except UserError as error:  # giving up would leave the VM running for good
            if str(error) != complaint:
                log.warning("Still watching, but: %s", error)
            before, complaint = None, str(error)
            continue
        if found and found.state in LOST:
            return None
        if found is None or found.state not in ("READY", *COMING):
            state = found.state if found else "deleted"
            raise UserError(f"{vm.name} is {state}, so watching ends. Launch again to resume.")
        # A pre-emption ends training a little before it shows in the VM's state: look twice.
        if report and report.outcome != "running" and report == before:
            return report
        before = report


def _replace(vm: Vm, hardware: Hardware, resume: Callable[[], None]) -> None:
    log.info("%s was pre-empted. Replacing it.", vm.name)
    is_ours = False
    while True:
        try:
            found = vm.find()
            if found and found.state in LOST:
                gcloud.run(vm.delete())
            if found is None or found.state in LOST:
                is_ours = starting.create(vm, hardware)
            resume()
            return
        except gcloud.Temporary as error:
            log.warning("Will try again after: %s", error)
            time.sleep(POLL)
        except UserError:
            if is_ours:  # it is new and idle, and nobody is looking
                with contextlib.suppress(UserError):
                    gcloud.run(vm.delete())
            raise
