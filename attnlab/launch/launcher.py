"""`launch`: gets a VM and starts the job. With `--watch`, sees it through and deletes the VM."""

import contextlib
import dataclasses
import itertools
import logging
import shlex
import tempfile
from collections.abc import Iterator
from pathlib import Path
from time import sleep

from attnlab.errors import UserError
from attnlab.launch import gcloud, manage, workers
from attnlab.launch.job import Job, require_bucket, write_bundle
from attnlab.launch.vm import KNOWN, LOST, SHUT_DOWN, ExistingVm, Hardware, Vm, known_hardware
from attnlab.runtime.storage import is_remote

log = logging.getLogger(__name__)

_POLL = 60  # seconds
_RESTARTS = 5  # on one VM


def launch(vm: Vm, job: Job, accelerator_type: str, spot: bool, *, watch: bool, yes: bool) -> None:
    existing = gcloud.retry(vm.find)
    hardware = _choose(vm, existing, accelerator_type, spot)
    require_bucket(job.workdir, hardware.spot, hardware.workers)
    lost = existing is not None and existing.state in LOST
    plan = []
    if lost:
        plan.append(f"{vm.name} was pre-empted or terminated, and will be deleted.")
    if lost or existing is None:
        plan.append(f"This creates {vm.name} ({hardware}), which costs money until it is deleted.")
    if watch:
        plan.append(f"--watch replaces {vm.name} if pre-empted, and deletes it when training ends.")
    if plan and existing and existing.not_copied:
        plan.append(f"A replacement will lack its {', '.join(existing.not_copied)}.")
    if plan:
        manage.confirm(" ".join(plan), yes)

    with tempfile.TemporaryDirectory(prefix="attnlab-") as name, manage.warn_if_left_behind(vm):
        write_bundle(job, Path(name))
        run = _Run(vm, hardware, job.workdir, Path(name), watch)
        if lost or existing is None:
            run.create(replace=lost)
        with contextlib.suppress(gcloud.Preempted) if watch else contextlib.nullcontext():
            run.start()
        log.info("Follow it with %s and %s.", vm.attnlab("status"), vm.attnlab("logs"))
        if not watch:
            log.info("%s", manage.cost(vm))
            stored = f"Results go to {job.workdir}, which stays and is billed as storage."
            log.info("%s", stored if is_remote(job.workdir) else manage.how_to_fetch(vm))
            return
        report = run.watch()
    if report.outcome != "finished":
        raise UserError(f"{report} Its log is above, and the VM is deleted.")
    log.info("%s", report)


def _choose(vm: Vm, existing: ExistingVm | None, accelerator_type: str, spot: bool) -> Hardware:
    wanted = known_hardware(accelerator_type, spot)
    if existing is None and wanted is None:
        cause = f"{accelerator_type} is an unknown type" if accelerator_type else "no type is given"
        raise UserError(
            f"There is no VM {vm.name}, and {cause}. For --accelerator_type, attnlab can create "
            f"{KNOWN}. Create any other yourself, and give its --name and --zone."
        )
    if existing is None:
        assert wanted
        return wanted
    if wanted and existing.state in LOST:
        old = existing.hardware
        flags = tuple(flag for flag in old.flags if not (spot and flag == "--reserved"))
        same_type = accelerator_type == old.accelerator_type
        return (old if same_type else wanted)._replace(spot=spot, flags=flags)
    if existing.state == "STOPPED":
        raise UserError(f"{vm.name} is stopped. Run `{shlex.join(vm.gcloud('start', vm.name))}`.")
    if (
        accelerator_type not in ("", existing.hardware.accelerator_type)
        or spot > existing.hardware.spot
    ):
        log.warning("%s exists as %s, and is used as it is.", vm.name, existing.hardware)
    return existing.hardware


@dataclasses.dataclass
class _Run:
    """A job on a VM, and on each VM that replaces it."""

    vm: Vm
    hardware: Hardware
    workdir: str
    bundle_folder: Path
    is_watched: bool

    def create(self, replace: bool) -> bool:
        """Creates the VM. Returns False if another launch was quicker."""
        vm, command, tries = self.vm, self.vm.create(self.hardware), itertools.count()

        def delete_if_lost() -> None:
            existing = vm.find()
            if existing is None or existing.state in LOST:
                vm.destroy()

        def create() -> bool:
            is_retry = next(tries) > 0
            try:
                gcloud.run(command)
            except gcloud.AlreadyExists:
                if not is_retry:
                    return False
                # The call that failed has left a VM, which may come up or be deleted again.
                existing = vm.find()
                if existing is None or existing.state in ("CREATING", "DELETING"):
                    raise gcloud.Temporary(f"{vm.name} is not created yet.") from None
            return True

        attempts = None if self.is_watched else gcloud.ATTEMPTS  # capacity may take days
        try:
            if replace:
                gcloud.retry(delete_if_lost, attempts)
            log.info("Creating %s (%s). This takes some minutes.", vm.name, self.hardware)
            return gcloud.retry(create, attempts)
        except BaseException:
            if replace:  # nothing else remembers the old VM's settings
                log.warning("To create the VM as it was, run `%s`.", shlex.join(command))
            raise

    def start(self) -> None:
        def step() -> None:
            self.hardware = self.vm.wait_until_ready()  # only now are all its workers listed
            require_bucket(self.workdir, self.hardware.spot, self.hardware.workers)
            try:
                workers.start(self.vm, self.hardware, self.workdir, self.bundle_folder)
            except gcloud.Temporary:
                raise
            except UserError:
                self.vm.wait_until_ready()  # raises Preempted if that was the cause
                raise

        gcloud.retry(step, gcloud.WATCH_ATTEMPTS if self.is_watched else gcloud.ATTEMPTS)

    def watch(self) -> workers.Report:
        """Returns the last report, once the VM is deleted."""
        log.info("Watching. Ctrl-C ends the watching, and leaves the VM and the training running.")
        vm, restarts = self.vm, 0
        while True:
            report = self._next_event()
            if report is None:
                self._replace()
                restarts = 0
            elif report.outcome == "stopped" or report.workdir not in (self.workdir, ""):
                raise UserError(
                    f"Someone else has taken over {vm.name}, so watching ends. {report}"
                )
            elif report.outcome in ("interrupted", "idle") and restarts < _RESTARTS:
                log.info("Training was interrupted, as by maintenance. Resuming.")
                restarts += 1
                # The next poll tells what became of it.
                with contextlib.suppress(gcloud.Temporary, gcloud.Preempted):
                    self.start()
            else:
                with contextlib.suppress(UserError):  # the log goes with the VM
                    log.info("%s", gcloud.retry(lambda: manage.logs(vm)))
                manage.remove(vm, report, gcloud.WATCH_ATTEMPTS)
                return report

    def _next_event(self) -> workers.Report | None:
        """Waits until no worker trains. None means that the VM is lost."""
        vm, before, complaints = self.vm, None, set[str]()

        def complain(text: str) -> None:
            if text not in complaints:
                log.warning("Still watching, but: %s", text)
            complaints.add(text)

        while True:
            sleep(_POLL)
            try:
                existing = vm.find()
                report = workers.report(vm) if existing and existing.state == "READY" else None
            except UserError as error:  # giving up would leave the VM running for good
                complain(str(error))
                before = None
                continue
            if existing is None or existing.state in SHUT_DOWN:
                state = existing.state if existing else "deleted"
                raise UserError(f"{vm.name} is {state}, so watching ends. Launch again to resume.")
            if existing.state in LOST:
                return None
            if report is None:
                complain(f"{vm.name} is {existing.state}.")
            # A pre-emption ends training a little before it shows in the VM's state: look twice.
            elif report.outcome != "running" and report == before:
                return report
            else:
                complaints.clear()
            before = report

    def _replace(self) -> None:
        log.info("%s was pre-empted. Replacing it.", self.vm.name)
        is_ours = self.create(replace=True)
        try:
            self.start()
        except gcloud.Preempted:
            return  # the next poll finds it so
        except UserError:
            if is_ours:  # it is new and idle, and nobody is looking
                with contextlib.suppress(UserError):
                    gcloud.retry(self.vm.destroy, gcloud.WATCH_ATTEMPTS)
            raise


def dry_run(vm: Vm, job: Job, accelerator_type: str, spot: bool, *, watch: bool) -> Iterator[str]:
    """Yields the commands of a launch, with comments."""
    hardware = known_hardware(accelerator_type, spot)
    yield shlex.join(vm.describe())
    if hardware:
        yield "# Unless it exists:"
        yield shlex.join(vm.create(hardware))
    else:
        yield f"# The VM must exist, unless --accelerator_type is one of {KNOWN}."
    yield shlex.join(vm.ssh(workers.REPORT))
    yield f"# The rest is skipped if training is running. {workers.BUNDLE} holds attnlab, and:"
    yield from (f"#   {name!r} from {str(path)!r}" for name, path in job.files.items())
    yield f"#   the evaluated config, with workdir = {job.workdir!r}"
    yield from (f"#     {key} = {job.config[key]!r}" for key in job.changed)
    yield "# `install` sets up Python with jax[tpu]. `start` runs `attnlab train`, detached."
    yield from map(shlex.join, workers.start_commands(vm, hardware))
    if watch:
        yield "# A pre-empted VM is deleted, and the above repeated. At the end, as for `delete`:"
        yield from manage.dry_removal(vm)
