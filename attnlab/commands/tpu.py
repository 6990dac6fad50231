"""`attnlab tpu`"""

import os
import shlex

from absl import flags

from attnlab.launch import manage, workers
from attnlab.launch.vm import Vm, known_hardware


def run(values: flags.FlagValues, overrides: dict[str, str], action: str) -> None:
    vm = Vm(values.name, values.zone, values.project)
    if action == "launch":
        _launch(vm, values, overrides)
    elif values.dry_run:
        print(shlex.join(vm.describe()))
        if action == "delete":
            print(shlex.join(vm.list_queued()))
        print(shlex.join(vm.ssh(workers.LOGS if action == "logs" else workers.REPORT)))
        if action == "delete":
            print("\n".join(manage.dry_removal(vm)))
    elif action == "status":
        for line in manage.status(vm):
            print(line, flush=True)
    elif action == "logs":
        print(manage.logs(vm))
    else:
        manage.delete(vm, values.yes)


def _launch(vm: Vm, values: flags.FlagValues, overrides: dict[str, str]) -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"  # the checks need no accelerator of this machine

    # Only this action needs JAX, and the others should answer at once.
    from attnlab.commands import chosen
    from attnlab.launch import job, launcher

    config, workdir = chosen.config(values, overrides), chosen.new_workdir(values)
    kind, spot = values.accelerator_type, values.spot
    hardware = known_hardware(kind, spot)
    job.require_bucket(workdir, spot, hardware.workers if hardware else 1)
    checked = job.make_job(config, workdir, list(overrides), offline=values.dry_run)
    if values.dry_run:
        print("\n".join(launcher.dry_run(vm, checked, kind, spot, watch=values.watch)))
    else:
        launcher.launch(vm, checked, kind, spot, watch=values.watch, yes=values.yes)
