"""Takes the place of gcloud. A worker is a folder in $STAND_IN_CLOUD, and ssh is a local shell.

There, `vm.json` is the VM, `calls` gets every command, and `faults.json` lists by verb the faults
that its next calls meet.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

CLOUD = Path(os.environ["STAND_IN_CLOUD"])
VM, FAULTS = CLOUD / "vm.json", CLOUD / "faults.json"
WORKERS = {"v4-16": 2, "v6e-16": 4}
ERRORS = {
    "login": "You do not currently have an active account selected.\nPlease run:\n\n"
    "  $ gcloud auth login\n\nto obtain new credentials.",
    "project": "The required property [project] is not currently set.",
    "quota": "RESOURCE_EXHAUSTED: Quota limit 'TPUV4PerProjectPerZoneForTPUAPI' has been "
    "exceeded. Limit: 0 in zone us-central2-b.",
    "capacity": '{\n  "code": 8,\n  "message": "There is no more capacity in the zone '
    '\\"us-central2-b\\"; you can try in another zone where Cloud TPU Nodes are offered"\n}',
    "exists": "ALREADY_EXISTS: Resource 'projects/p/locations/z/nodes/attnlab' already exists",
    "absent": "NOT_FOUND: Resource 'projects/p/locations/z/nodes/attnlab' was not found",
    "preempted": 'This TPU has terminal state "PREEMPTED", so it cannot be used anymore.',
    "unreachable": "[/usr/bin/ssh] exited with return code [255].",
    "agent": 'SSH Key is not present in the SSH agent. Please run "ssh-add" to add it.',
}
FLAGS = {
    "describe": {"format"},
    "create": {"accelerator-type", "version", "spot"},
    "delete": set(),
    "ssh": {"worker", "ssh-flag", "command"},
    "scp": {"worker", "scp-flag", "recurse"},
}

words = [word for word in sys.argv[1:] if not word.startswith("--")]
flags = dict(word[2:].partition("=")[::2] for word in sys.argv[1:] if word.startswith("--"))
at = next(index for index, word in enumerate(words) if word in FLAGS)
verb, operands, is_tpu_api = words[at], words[at + 1 :], "tpu-vm" in words[:at]
vm = json.loads(VM.read_text()) if VM.exists() else None


def fail(error):
    sys.exit(f"ERROR: (gcloud.{'.'.join(words[: at + 1])}) {ERRORS.get(error, error)}")


def homes():
    if vm.get("state") == "PREEMPTED":
        fail("preempted")
    count = len(vm["networkEndpoints"]) if flags.get("worker") == "all" else 1
    folders = [CLOUD / "workers" / str(worker) for worker in range(count)]
    for folder in folders:
        folder.mkdir(parents=True, exist_ok=True)
    return folders


def describe():
    print(json.dumps(vm))
    if vm.get("state") == "CREATING":
        VM.write_text(json.dumps(vm | {"state": "READY"}))


def create():
    if vm:
        fail("exists")
    facts = {
        "state": "CREATING" if fault == "exists" else "READY",
        "acceleratorType": flags["accelerator-type"],
        "runtimeVersion": flags["version"],
        "networkEndpoints": [{}] * WORKERS.get(flags["accelerator-type"], 1),
        "schedulingConfig": {"spot": True} if "spot" in flags else {},
    }
    VM.write_text(json.dumps(facts))
    if fault == "exists":  # someone else has just begun to create it
        fail("exists")


def delete():
    VM.unlink()
    shutil.rmtree(CLOUD / "workers", ignore_errors=True)


def ssh():
    statuses = [
        subprocess.call(
            ["bash", "-c", flags["command"]], cwd=home, env=os.environ | {"HOME": str(home)}
        )
        for home in homes()
    ]
    sys.exit(max(statuses))


def scp():
    *sources, target = operands
    if target.endswith(":"):
        for home in homes():
            for source in sources:
                shutil.copy(source, home)
    else:
        shutil.copytree(homes()[0] / sources[0].partition(":")[2], target)


with (CLOUD / "calls").open("a") as calls:
    print(json.dumps(["gcloud", *sys.argv[1:]]), file=calls)
allowed = (FLAGS[verb] | {"zone", "project", "quiet"}) - (set() if is_tpu_api else {"worker"})
if unknown := flags.keys() - allowed:
    fail(f"unrecognized arguments: {unknown}")
faults = json.loads(FAULTS.read_text()) if FAULTS.exists() else {}
fault = faults[verb].pop(0) if faults.get(verb) else None
FAULTS.write_text(json.dumps(faults))
if fault == "preempted":
    VM.write_text(json.dumps(vm | {"state": "PREEMPTED"}))
if fault not in (None, "exists"):
    fail(fault)
if verb != "create" and (vm is None or is_tpu_api == ("machineType" in vm)):
    fail("absent")
{"describe": describe, "create": create, "delete": delete, "ssh": ssh, "scp": scp}[verb]()
