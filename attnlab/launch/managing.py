"""`status`, `logs` and `delete`, and the question that comes before spending or deleting."""

import itertools
import logging
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

from attnlab.errors import UserError
from attnlab.launch import gcloud, workers
from attnlab.launch.vm import LOST, Found, Vm

log = logging.getLogger(__name__)


def confirm(plan: str, yes: bool) -> None:
    if yes:
        log.info("%s", plan)
        return
    if not sys.stdin.isatty():
        raise UserError(f"{plan} There is no terminal to ask on: add --yes to agree.")
    print(f"{plan} Go on? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise UserError("Cancelled. Nothing was changed.")


def cost(vm: Vm) -> str:
    return f"{vm.name} costs money, busy or idle, until it is deleted: {vm.attnlab('delete')}."


def how_to_fetch(vm: Vm) -> str:
    command = shlex.join(vm.download(workers.RESULTS, "."))
    return f"Results are on the VM's own disk. `delete` fetches them first, as does `{command}`."


def status(vm: Vm) -> Iterator[str]:
    found = vm.find()
    if found is None:
        yield _absent(vm)
        return
    yield f"{vm.name} ({found.hardware}) is {found.state}."
    if found.state in LOST:
        yield f"Launch again to replace it and resume, or remove it: {vm.attnlab('delete')}."
    elif found.state == "READY":
        yield cost(vm)
        report = workers.report(vm)
        yield f"{report} The log: {vm.attnlab('logs')}."
        if report.holds_results:
            yield how_to_fetch(vm)


def logs(vm: Vm) -> str:
    _existing(vm)
    return gcloud.run(vm.ssh(workers.LOGS)).rstrip() or f"Nothing has run on {vm.name} yet."


def delete(vm: Vm, yes: bool) -> None:
    found, report = _existing(vm), None
    try:
        report = None if found.state in LOST else workers.report(vm)
    except UserError as error:
        if not (found.hardware.spot or found.hardware.workers > 1):  # those keep no results
            raise _kept(vm, "Cannot look for results on it", error) from None
    plan = f"This deletes {vm.name} ({found.hardware}) and its disk."
    if report and report.outcome == "running":
        plan += " Training is running, and will save and stop first."
    if report and report.holds_results:
        plan += f" The workdirs on that disk are first copied to {_free_folder(vm)}."
    confirm(plan, yes)
    remove(vm, report)


def remove(vm: Vm, report: workers.Report | None) -> None:
    """Deletes the VM, unless that would lose results."""
    if report and report.outcome == "running":
        try:
            gcloud.run(vm.ssh(workers.STOP))
        except UserError as error:
            log.warning("Training may not have saved its last steps. %s", error)
    if report and report.holds_results:
        folder = _free_folder(vm)
        try:
            gcloud.run(vm.download(workers.RESULTS, folder))
        except UserError as error:
            raise _kept(vm, "Cannot fetch its results", error) from None
        log.info("The results are in %s.", folder)
    gcloud.run(vm.delete())
    log.info("%s is deleted. What is in a bucket stays, and is billed as storage.", vm.name)


def dry_removal(vm: Vm) -> Iterator[str]:
    yield "# If training is running:"
    yield shlex.join(vm.ssh(workers.STOP))
    yield "# If a workdir is on the VM's own disk:"
    yield shlex.join(vm.download(workers.RESULTS, _free_folder(vm)))
    yield "# In any case:"
    yield shlex.join(vm.delete())


def _existing(vm: Vm) -> Found:
    found = vm.find()
    if found is None:
        raise UserError(_absent(vm))
    return found


def _absent(vm: Vm) -> str:
    zone = vm.zone or "gcloud's default zone"
    return f"There is no VM {vm.name} in {zone}. If there should be, check --zone and --project."


def _kept(vm: Vm, reason: str, error: UserError) -> UserError:
    return UserError(
        f"{vm.name} is not deleted, and still costs money. To delete it with all that is on it, "
        f"run `{shlex.join(vm.delete())}`. {reason}: {error}"
    )


def _free_folder(vm: Vm) -> str:
    names = (f"./{vm.name}-results{f'-{n}' * (n > 1)}" for n in itertools.count(1))
    return next(name for name in names if not Path(name).exists())
