"""Describes a TPU VM: its hardware, its state, and the gcloud commands that act on it."""

import contextlib
import dataclasses
import itertools
import json
import logging
import re
import shlex
from collections.abc import Iterable
from time import sleep
from typing import NamedTuple

from attnlab.errors import UserError
from attnlab.launch import gcloud
from attnlab.runtime.storage import Json

log = logging.getLogger(__name__)

LOST = ("PREEMPTED", "TERMINATED")  # such a VM can only be deleted
# A person must act on these. Any other state, such as REIMAGING or HIDING, is waited out.
SHUT_DOWN = ("STOPPING", "STOPPED", "SUSPENDING", "SUSPENDED", "DELETING")
_READY_POLL, _READY_POLLS = 15, 120  # seconds, and how many times
_KEEP_ALIVE = "-oServerAliveInterval=30"  # without it, ssh hangs when the VM is pre-empted

# The runtime, and by how much a slice's size grows with each worker. Size 8 is always one worker.
_FAMILIES = {
    "v2": ("tpu-ubuntu2204-base", 8),
    "v3": ("tpu-ubuntu2204-base", 8),
    "v4": ("tpu-ubuntu2204-base", 8),
    "v5litepod": ("v2-alpha-tpuv5-lite", 4),
    "v5p": ("v2-alpha-tpuv5", 8),
    "v6e": ("v2-alpha-tpuv6e", 4),
}
KNOWN = "v2-8, v3-8, v4-8, v5litepod-8, v5p-8 and v6e-8, in any size"


class Hardware(NamedTuple):
    accelerator_type: str
    runtime: str
    workers: int
    spot: bool
    topology: str = ""  # the layout of the chips, such as 2x2x4
    # Flags for gcloud's `create`, such as the network and the service account.
    flags: tuple[str, ...] = ()

    def __str__(self) -> str:
        spot = ", spot" if self.spot else ""
        workers = f", {self.workers} workers" if self.workers > 1 else ""
        return self.accelerator_type + spot + workers


def known_hardware(accelerator_type: str, spot: bool) -> Hardware | None:
    """Returns a type's hardware, or None for a type that the launcher can use but not create."""
    match = re.fullmatch(r"(\w+)-([1-9]\d*)", accelerator_type)
    if not match or match[1] not in _FAMILIES:
        return None
    (runtime, per_worker), size = _FAMILIES[match[1]], int(match[2])
    return Hardware(accelerator_type, runtime, 1 if size <= 8 else size // per_worker, spot)


class ExistingVm(NamedTuple):
    """A VM that exists."""

    state: str
    hardware: Hardware
    not_copied: tuple[str, ...] = ()  # the settings that `hardware` cannot give a replacement


@dataclasses.dataclass
class Vm:
    """A TPU VM's name and place. A blank zone or project means gcloud's configured one."""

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

    def gcloud(self, verb: str, *arguments: str, resource: str = "tpu-vm") -> list[str]:
        group = ["tpus", resource]
        if self.in_compute_engine:
            group = [] if verb in ("ssh", "scp") else ["instances"]
        return ["gcloud", "compute", *group, verb, *arguments, *self._place(), "--quiet"]

    def attnlab(self, action: str) -> str:
        """Returns the `attnlab tpu` command for this VM, to show in a message."""
        return f"`{shlex.join(['attnlab', 'tpu', action, f'--name={self.name}', *self._place()])}`"

    def describe(self) -> list[str]:
        return self.gcloud("describe", self.name, "--format=json")

    def create(self, hardware: Hardware) -> list[str]:
        family = hardware.accelerator_type.partition("-")[0]
        flags = [f"--accelerator-type={hardware.accelerator_type}"]
        if hardware.topology and family in ("v4", "v5p"):  # only these have several for one size
            flags = [f"--type={family}", f"--topology={hardware.topology}"]
        flags.append(f"--version={hardware.runtime}")
        if hardware.spot:
            flags.append("--spot")
        return self.gcloud("create", self.name, *flags, *hardware.flags)

    def delete(self) -> list[str]:
        return self.gcloud("delete", self.name)

    def list_queued(self) -> list[str]:
        return self.gcloud("list", "--format=json", resource="queued-resources")

    def delete_queued(self, name: str) -> list[str]:
        return self.gcloud("delete", name, "--force", resource="queued-resources")

    def ssh(self, script: str) -> list[str]:
        flags = [*self._all_workers(), f"--ssh-flag={_KEEP_ALIVE}", f"--command={script}"]
        return self.gcloud("ssh", self.name, *flags)

    def upload(self, *files: str) -> list[str]:
        """Returns the command that copies files into the home folder of each worker."""
        flags = [*self._all_workers(), f"--scp-flag={_KEEP_ALIVE}"]
        return self.gcloud("scp", *files, f"{self.name}:", *flags)

    def download(self, folder: str, to: str) -> list[str]:
        return self.gcloud("scp", "--recurse", f"{self.name}:{folder}", to)

    def find(self) -> ExistingVm | None:
        try:
            facts = json.loads(gcloud.run(self.describe()))
        except gcloud.NotFound:
            return None if self.in_compute_engine else self._find_in_compute_engine()
        return _read_instance(facts) if self.in_compute_engine else _read_node(facts)

    def wait_until_ready(self) -> Hardware:
        for poll in range(_READY_POLLS):
            existing = self.find()
            if existing is None or existing.state in SHUT_DOWN:
                state = existing.state if existing else "gone"
                raise UserError(f"{self.name} is {state}. Launch again in a while.")
            if existing.state in LOST:
                raise gcloud.Preempted(
                    f"{self.name} is {existing.state}. Launch again to replace it."
                )
            if existing.state == "READY":
                return existing.hardware
            if poll == 0:
                log.info("Waiting for %s, which is %s.", self.name, existing.state)
            sleep(_READY_POLL)
        raise gcloud.Temporary(f"{self.name} is still not ready. Launch again in a while.")

    def queued_resources(self) -> list[str]:
        """Lists the queued resources that ask for this VM alone.

        Deleting any other would delete its other VMs too.
        """
        if self.in_compute_engine:
            return []
        try:
            listed = json.loads(gcloud.run(self.list_queued()))
        except gcloud.Temporary:
            raise
        except UserError as error:
            log.warning("Cannot look for a queued resource of %s: %s", self.name, error)
            return []
        return [
            resource["name"].rpartition("/")[2]
            for resource in listed
            if [node.get("nodeId") for node in resource.get("tpu", {}).get("nodeSpec", [])]
            == [self.name]
        ]

    def destroy(self) -> None:
        """Deletes the VM, and then its queued resource, which would go on holding quota."""
        with contextlib.suppress(gcloud.NotFound):
            gcloud.run(self.delete())
        for name in self.queued_resources():
            with contextlib.suppress(gcloud.NotFound):
                gcloud.run(self.delete_queued(name))

    def _find_in_compute_engine(self) -> ExistingVm | None:
        """Looks for a TPU in Compute Engine. An ordinary VM of the same name is never taken."""
        try:
            existing = dataclasses.replace(self, in_compute_engine=True).find()
        except gcloud.Temporary:  # an outage does not show that there is no VM
            raise
        except UserError:  # TPU users need no right to look there
            return None
        if existing and re.match(r"ct\d|tpu", existing.hardware.accelerator_type):
            self.in_compute_engine = True
            return existing
        return None

    def _all_workers(self) -> list[str]:
        return [] if self.in_compute_engine else ["--worker=all"]

    def _place(self) -> list[str]:
        given = {"zone": self.zone, "project": self.project}
        return [f"--{flag}={value}" for flag, value in given.items() if value]


def _read_instance(facts: Json) -> ExistingVm:
    """Reads the output of Compute Engine's `describe`."""
    status: str = facts["status"]
    state = {"RUNNING": "READY", "TERMINATED": "STOPPED"}.get(status, status)
    spot = facts.get("scheduling", {}).get("provisioningModel") == "SPOT"
    return ExistingVm(state, Hardware(facts["machineType"].rpartition("/")[2], "", 1, spot))


def _read_node(facts: Json) -> ExistingVm:
    """Reads the output of the TPU API's `describe`, which omits false and empty fields."""
    scheduling = facts.get("schedulingConfig", {})
    networks = facts.get("networkConfigs") or [facts.get("networkConfig", {})]
    hardware = Hardware(
        facts.get("acceleratorType", ""),
        facts.get("runtimeVersion", ""),
        workers=len(facts.get("networkEndpoints", [])) // len(networks) or 1,
        spot=bool(scheduling.get("spot") or scheduling.get("preemptible")),
        topology=facts.get("acceleratorConfig", {}).get("topology", ""),
        flags=_create_flags(facts, networks[0]),
    )
    not_copied = {
        "networks after the first": len(networks) > 1,
        "IP forwarding": networks[0].get("canIpForward"),
        "network queue count": networks[0].get("queueCount"),
        "boot disk settings": facts.get("bootDiskConfig"),
        "autocheckpoint setting": facts.get("autocheckpointEnabled"),
        "place in a multislice": facts.get("multisliceNode"),
    }
    state = facts.get("state", "UNKNOWN")
    return ExistingVm(state, hardware, tuple(name for name, is_set in not_copied.items() if is_set))


def _create_flags(facts: Json, network: Json) -> tuple[str, ...]:
    account, addresses = facts.get("serviceAccount", {}), facts.get("cidrBlock", "")
    values = {
        "reserved": facts.get("schedulingConfig", {}).get("reserved"),
        "service-account": account.get("email"),
        "scopes": _list_flag(account.get("scope", [])),
        "network": network.get("network"),
        "subnetwork": network.get("subnetwork"),
        "internal-ips": network and not network.get("enableExternalIps"),
        "range": addresses.endswith("/29") and addresses,  # `create` takes no other size
        "tags": _list_flag(facts.get("tags", [])),
        "labels": _list_flag(map("=".join, facts.get("labels", {}).items())),
        "metadata": _list_flag(map("=".join, facts.get("metadata", {}).items())),
        "description": facts.get("description"),
        "shielded-secure-boot": facts.get("shieldedInstanceConfig", {}).get("enableSecureBoot"),
    }
    flags = [f"--{k}" if v is True else f"--{k}={v}" for k, v in values.items() if v]
    for disk in facts.get("dataDisks", []):
        mode = "read-only" if disk.get("mode") == "READ_ONLY" else "read-write"
        flags.append(f"--data-disk=source={disk['sourceDisk']},mode={mode}")
    return tuple(flags)


def _list_flag(items: Iterable[str]) -> str:
    """Joins a flag's items with commas, or with gcloud's ^SEPARATOR^ if an item holds a comma."""
    parts = list(items)
    text = "".join(parts)
    if "," not in text:
        return ",".join(parts)
    separator = next(f"#{n};" for n in itertools.count() if f"#{n};" not in text)
    return f"^{separator}^{separator.join(parts)}"
