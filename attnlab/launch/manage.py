"""`status`, `logs` and `delete`, and the question that comes before spending or deleting."""

import contextlib
import itertools
import logging
import shlex
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

from attnlab.errors import Interrupted, UserError
from attnlab.launch import gcloud, workers
from attnlab.launch.vm import LOST, Vm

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


@contextlib.contextmanager
def warn_if_left_behind(vm: Vm) -> Iterator[None]:
    """However the block fails, says what still costs money or holds quota, and how to delete it."""

    def interrupt(number: int, _: object) -> None:
        raise Interrupted("", number)

    before = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    except BaseException:
        _warn_of_leftovers(vm)
        raise
    finally:
        signal.signal(signal.SIGTERM, before)


def _warn_of_leftovers(vm: Vm) -> None:
    try:
        if vm.find() is None:
            for name in vm.queued_resources():
                log.warning("%s", _holds_quota(vm, name))
            return
        exists = "STILL EXISTS"
    except (UserError, KeyboardInterrupt):
        exists = "MAY STILL EXIST"
    log.warning(
        "THE VM %s %s, AND COSTS MONEY UNTIL IT IS DELETED.\n"
        "  To fetch its results and delete it: %s\n"
        "  To delete it with all that is on it: `%s`",
        *(vm.name, exists, vm.attnlab("delete"), shlex.join(vm.delete())),
    )


def how_to_fetch(vm: Vm) -> str:
    command = shlex.join(vm.download(workers.RESULTS, "."))
    return f"Results are on the VM's own disk. `delete` fetches them first, as does `{command}`."


def status(vm: Vm) -> Iterator[str]:
    existing = vm.find()
    if existing is None:
        yield _absent(vm)
        yield from (_holds_quota(vm, name) for name in vm.queued_resources())
        return
    yield f"{vm.name} ({existing.hardware}) is {existing.state}."
    if existing.state in LOST:
        yield f"Launch again to replace it and resume, or remove it: {vm.attnlab('delete')}."
    elif existing.state == "READY":
        yield cost(vm)
        report = workers.report(vm)
        yield f"{report} The log: {vm.attnlab('logs')}."
        if report.holds_results:
            yield how_to_fetch(vm)


def logs(vm: Vm) -> str:
    if vm.find() is None:
        raise UserError(_absent(vm))
    return gcloud.run(vm.ssh(workers.LOGS)).rstrip() or f"Nothing has run on {vm.name} yet."


def delete(vm: Vm, yes: bool) -> None:
    existing, queued, report = gcloud.retry(vm.find), gcloud.retry(vm.queued_resources), None
    if existing is None and not queued:
        raise UserError(_absent(vm))
    if existing and existing.state not in LOST:
        keeps_results = not (existing.hardware.spot or existing.hardware.workers > 1)
        try:
            report = (
                gcloud.retry(lambda: workers.report(vm)) if keeps_results else workers.report(vm)
            )
        except UserError as error:
            if keeps_results:
                raise _kept(vm, "Cannot look for results on it", error) from None
    doomed = [f"{vm.name} ({existing.hardware}) and its disk"] if existing else []
    doomed += [f"the queued resource {name}" for name in queued]
    plan = f"This deletes {', and '.join(doomed)}."
    if report and report.outcome == "running":
        plan += " Training is running, and will save and stop first."
    if report and report.holds_results:
        plan += f" The workdirs on that disk are first copied to {_free_folder(vm)}."
    confirm(plan, yes)
    with warn_if_left_behind(vm):
        remove(vm, report, gcloud.ATTEMPTS)


def remove(vm: Vm, report: workers.Report | None, attempts: int) -> None:
    """Deletes the VM, unless that would lose results."""

    def fetch() -> None:
        folder = _free_folder(vm)  # a failed attempt may have left a part behind
        gcloud.run(vm.download(workers.RESULTS, folder))
        log.info("The results are in %s.", folder)

    if report and report.outcome == "running":
        try:
            gcloud.retry(lambda: gcloud.run(vm.ssh(workers.STOP)), attempts)
        except UserError as error:
            log.warning("Training may not have saved its last steps. %s", error)
    if report and report.holds_results:
        try:
            gcloud.retry(fetch, attempts)
        except UserError as error:
            raise _kept(vm, "Cannot fetch its results", error) from None
    gcloud.retry(vm.destroy, attempts)
    log.info("%s is deleted. What is in a bucket stays, and is billed as storage.", vm.name)


def dry_removal(vm: Vm) -> Iterator[str]:
    yield "# If training is running:"
    yield shlex.join(vm.ssh(workers.STOP))
    yield "# If a workdir is on the VM's own disk:"
    yield shlex.join(vm.download(workers.RESULTS, _free_folder(vm)))
    yield "# In any case:"
    yield shlex.join(vm.delete())
    yield shlex.join(vm.list_queued())
    yield f"# For one that asks for this VM alone: {shlex.join(vm.delete_queued('NAME'))}"


def _holds_quota(vm: Vm, name: str) -> str:
    return f"The queued resource {name} holds quota until it is deleted: {vm.attnlab('delete')}."


def _absent(vm: Vm) -> str:
    zone = vm.zone or "gcloud's default zone"
    return f"There is no VM {vm.name} in {zone}. If there should be, check --zone and --project."


def _kept(vm: Vm, reason: str, error: UserError) -> UserError:
    return UserError(
        f"{vm.name} is not deleted, and still costs money. To delete it with all that is on it, "
        f"run `{shlex.join(vm.delete())}`. {reason}: {error}"
    )


def _free_folder(vm: Vm) -> str:
    first = f"./{vm.name}-results"
    names = itertools.chain([first], (f"{first}-{number}" for number in itertools.count(2)))
    return next(name for name in names if not Path(name).exists())
