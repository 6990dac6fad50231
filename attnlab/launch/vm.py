"""One VM: the gcloud commands that act on it, and its state."""

import contextlib
import dataclasses
import json
import re
import shlex
from typing import NamedTuple

from attnlab.errors import UserError
from attnlab.launch import gcloud
from attnlab.launch.accelerators import Hardware

LOST = ("PREEMPTED", "TERMINATED")  # such a VM can only be deleted
COMING = ("CREATING", "STARTING", "RESTARTING", "REPAIRING", "PROVISIONING", "STAGING")
_KEEP_ALIVE = "-oServerAliveInterval=30"  # without it, ssh hangs when the VM is pre-empted


class Found(NamedTuple):
    state: str
    hardware: Hardware


@dataclasses.dataclass
class Vm:
    """A blank zone or project is that of gcloud's own configuration."""

    name: str
    zone: str = ""
    project: str = ""
    in_compute_engine: bool = False  # where chips after v6e are; `find` sets it

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[a-zA-Z][\w-]*", self.name, re.ASCII):
            raise UserError(
                f"--name={self.name} is no VM's name. Use letters, digits and hyphens, and begin "
                f"with a letter."
            )

    def gcloud(self, verb: str, *arguments: str) -> list[str]:
        group = ["tpus", "tpu-vm"]
        if self.in_compute_engine:
            group = [] if verb in ("ssh", "scp") else ["instances"]
        return ["gcloud", "compute", *group, verb, *arguments, *self._place(), "--quiet"]

    def attnlab(self, action: str) -> str:
        """Our own command, to be shown in a message."""
        return f"`{shlex.join(['attnlab', 'tpu', action, f'--name={self.name}', *self._place()])}`"

    def describe(self) -> list[str]:
        return self.gcloud("describe", self.name, "--format=json")

    def create(self, hardware: Hardware) -> list[str]:
        kind = [f"--accelerator-type={hardware.accelerator_type}", f"--version={hardware.runtime}"]
        return self.gcloud("create", self.name, *kind, *["--spot"] * hardware.spot)

    def delete(self) -> list[str]:
        return self.gcloud("delete", self.name)

    def ssh(self, script: str) -> list[str]:
        flags = [*self._all_workers(), f"--ssh-flag={_KEEP_ALIVE}", f"--command={script}"]
        return self.gcloud("ssh", self.name, *flags)

    def upload(self, *files: str) -> list[str]:
        """Into the home folder of each worker."""
        flags = [*self._all_workers(), f"--scp-flag={_KEEP_ALIVE}"]
        return self.gcloud("scp", *files, f"{self.name}:", *flags)

    def download(self, folder: str, to: str) -> list[str]:
        return self.gcloud("scp", "--recurse", f"{self.name}:{folder}", to)

    def find(self) -> Found | None:
        try:
            facts = json.loads(gcloud.run(self.describe()))
        except gcloud.NotFound:
            return None if self.in_compute_engine else self._find_in_compute_engine()
        if self.in_compute_engine:
            state = {"RUNNING": "READY", "TERMINATED": "STOPPED"}.get(facts["status"])
            spot = facts.get("scheduling", {}).get("provisioningModel") == "SPOT"
            machine = facts["machineType"].rpartition("/")[2]
            return Found(state or facts["status"], Hardware(machine, "", 1, spot))
        scheduling = facts.get("schedulingConfig", {})
        spot = bool(scheduling.get("spot") or scheduling.get("preemptible"))
        networks = len(facts.get("networkConfigs", [])) or 1
        workers = len(facts.get("networkEndpoints", [])) // networks or 1
        kind = facts.get("acceleratorType", ""), facts.get("runtimeVersion", "")
        return Found(facts["state"], Hardware(*kind, workers, spot))

    def _find_in_compute_engine(self) -> Found | None:
        """An ordinary VM that happens to have the name is never taken, and so never deleted."""
        with contextlib.suppress(UserError):  # TPU users need no right to look there
            found = dataclasses.replace(self, in_compute_engine=True).find()
            if found and re.match(r"ct\d|tpu", found.hardware.accelerator_type):
                self.in_compute_engine = True
                return found
        return None

    def _all_workers(self) -> list[str]:
        return [] if self.in_compute_engine else ["--worker=all"]

    def _place(self) -> list[str]:
        given = {"zone": self.zone, "project": self.project}
        return [f"--{flag}={value}" for flag, value in given.items() if value]
