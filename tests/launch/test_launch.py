import io
import shlex
import sys

import pytest

from attnlab.launch import gcloud, workers
from attnlab.launch.vm import known_hardware
from attnlab.main import main

pytestmark = pytest.mark.usefixtures("light_job")

AWKWARD = """a b 'c' "d" $(touch ran) `touch ran`; $HOME"""
USERS_OWN = {
    "schedulingConfig": {"reserved": True},
    "acceleratorConfig": {"type": "V4", "topology": "2x2x1"},
    "serviceAccount": {"email": "me@p.iam.gserviceaccount.com", "scope": ["one", "two"]},
    "networkConfig": {"network": "projects/p/global/networks/lab", "subnetwork": "lab-1"},
    "cidrBlock": "10.0.0.0/29",
    "tags": ["ssh", "lab"],
    "labels": {"team": "nlp", "grant": "7"},
    "metadata": {"startup-script": "mount -o ro,noload /dev/sdb /data #0;\n", "a": "b=c"},
    "description": "For German",
    "shieldedInstanceConfig": {"enableSecureBoot": True},
    "dataDisks": [{"sourceDisk": "disks/a", "mode": "READ_ONLY"}, {"sourceDisk": "disks/b"}],
}
USERS_FLAGS = {
    "--reserved",
    "--type=v4",
    "--topology=2x2x1",
    "--version=its-own",
    "--service-account=me@p.iam.gserviceaccount.com",
    "--scopes=one,two",
    "--network=projects/p/global/networks/lab",
    "--subnetwork=lab-1",
    "--internal-ips",
    "--range=10.0.0.0/29",
    "--tags=ssh,lab",
    "--labels=team=nlp,grant=7",
    "--metadata=^#1;^startup-script=mount -o ro,noload /dev/sdb /data #0;\n#1;a=b=c",
    "--description=For German",
    "--shielded-secure-boot",
    "--data-disk=source=disks/a,mode=read-only",
    "--data-disk=source=disks/b,mode=read-write",
}


def _create_flags(cloud):
    (call,) = [call for call in cloud.calls if "create" in call]
    return set(call[6:-2])


def test_launching_again_neither_doubles_nor_disturbs_a_run(cloud, launch):
    launch("--config.train.steps=10")
    cloud.wait(lambda: cloud.starts == 1)
    assert "already running" in launch("--config.train.steps=20", "--noyes").err
    assert "busy with the run in runs/transformer" in launch("--workdir=other").refusal
    assert (cloud.config().train.steps, cloud.starts) == (10, 1)

    cloud.end_training(143)
    cloud.wait_for_the_end()
    assert launch("--config.train.steps=20").status == 0
    cloud.wait(lambda: cloud.starts == 2)
    assert cloud.config().train.steps == 20
    assert "warmup_steps" not in cloud.config().train  # it follows, on the VM
    assert cloud.count("create") == 1
    assert len((cloud.home() / "uv-calls").read_text().splitlines()) == 2  # one venv, one install


def test_the_workers_lock_holds_when_two_launches_race(cloud, launch, monkeypatch):
    launch("--config.train.steps=10")
    cloud.wait(lambda: cloud.starts == 1)
    pid = (cloud.home() / ".attnlab/pid").read_text()
    monkeypatch.setattr(workers, "report", lambda vm: workers.Report("idle", False, ""))
    assert launch("--config.train.steps=20").status == 0
    assert (cloud.home() / ".attnlab/pid").read_text() == pid
    assert (cloud.config().train.steps, cloud.starts) == (10, 1)


@pytest.mark.parametrize(("kind", "count"), [("v4-8", 1), ("v4-16", 2)])
def test_every_worker_starts_and_only_several_join(cloud, launch, bucket, kind, count):
    workdir = f"{bucket}/{AWKWARD}"
    assert launch(f"--accelerator_type={kind}", f"--workdir={workdir}").status == 0
    cloud.wait(lambda: cloud.starts == count)
    for worker in range(count):
        arguments = (cloud.home(worker) / "arguments").read_text().splitlines()
        assert f"--workdir={workdir}" in arguments
        assert ("--distributed" in arguments) == (count > 1)


@pytest.mark.parametrize(
    ("kind", "count"),
    [("v3-8", 1), ("v4-32", 4), ("v5p-16", 2), ("v5litepod-8", 1), ("v6e-1", 1), ("v6e-16", 4)],
)
def test_workers_of_a_type(kind, count):
    assert known_hardware(kind, False).workers == count


@pytest.mark.parametrize("facts", [{"workers": 2}, {"spot": True}, {"preemptible": True}])
def test_an_existing_vm_may_need_a_bucket_too(cloud, launch, facts):
    cloud.has("v9-8", **facts)
    assert "--workdir=gs://" in launch("--accelerator_type=").refusal
    assert not cloud.count("scp")


@pytest.mark.parametrize(
    ("verb", "fault", "message"),
    [
        ("describe", "login", "Log in with `gcloud auth login`"),
        ("describe", "expired", "Log in with `gcloud auth login`"),
        ("describe", "refresh", "Check the network"),
        ("describe", "project", "Add --project"),
        ("create", "quota", "Ask for quota"),
        ("create", "capacity", "another --zone"),
        ("create", "FAILED_PRECONDITION: something new", "something new"),
        ("ssh", "agent", "ssh-add"),
        ("ssh", "unreachable", "port 22"),
        ("scp", "preempted", "Launch again"),
    ],
)
def test_a_failure_of_gcloud_gets_its_remedy(cloud, launch, verb, fault, message):
    cloud.fails(**{verb: [fault] * 9})
    outcome = launch()
    assert message in outcome.refusal
    assert ("attnlab tpu delete" in outcome.err) == (cloud.vm is not None)


@pytest.mark.parametrize(
    ("fault", "passes"),
    [
        *((fault, True) for fault in ("unavailable", "internal", "refresh")),
        ("DEADLINE_EXCEEDED: Deadline expired", True),
        ("HTTPError 502: Bad Gateway", True),
        ("gcloud crashed (TransportError): Connection reset by peer", True),
        ("Quota exceeded for quota metric 'Reads' and limit 'Read requests per minute'", True),
        *((fault, False) for fault in ("login", "expired", "denied", "quota")),
        ("INVALID_ARGUMENT: There is no type v5p-502", False),
    ],
)
def test_only_faults_that_pass_are_retried(cli, cloud, fault, passes):
    cloud.has(state="PREEMPTED")
    cloud.fails(delete=[fault] * 3)
    outcome = cli("tpu", "delete", "--yes")
    assert (outcome.status, cloud.delays) == ((0, [5, 10, 20]) if passes else (1, []))
    assert (cloud.vm is None) == passes


def test_without_gcloud(gcloud_program, launch, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "gcloud is not installed" in launch().refusal


def test_a_vm_that_someone_just_created_and_that_is_slow_to_accept_ssh(cloud, launch):
    cloud.fails(create=["late exists"], ssh=["unreachable"] * 2)
    assert launch().status == 0
    cloud.wait(lambda: cloud.starts == 1)


def test_a_failed_install_is_reported_and_tried_again(cloud, launch):
    (cloud.folder / "no-libtpu").touch()
    outcome = launch()
    assert "failed on the VM" in outcome.refusal
    assert "resolving libtpu" in outcome.err
    assert not (cloud.home() / ".attnlab/outcome").exists()
    (cloud.folder / "no-libtpu").unlink()
    assert launch().status == 0
    assert (cloud.home() / "uv-calls").read_text().count("pip install") == 2


def test_a_preempted_vm_is_replaced_by_its_like(cloud, launch, bucket):
    cloud.has("v9-8", state="PREEMPTED", spot=True)
    before, flags = cloud.vm, ["--accelerator_type=", f"--workdir={bucket}/run"]
    assert "will be deleted" in launch(*flags, "--noyes").refusal
    assert launch(*flags).status == 0
    assert cloud.vm == before | {"state": "READY"}


@pytest.mark.parametrize("kind", ["", "v4-8"])
def test_a_replacement_keeps_the_users_settings(cloud, launch, kind):
    cloud.has(state="TERMINATED")
    cloud.put(cloud.vm | USERS_OWN)
    cloud.queue(mine=["attnlab"])
    assert launch(f"--accelerator_type={kind}").status == 0
    assert (_create_flags(cloud), cloud.queued) == (USERS_FLAGS, [])


def test_the_watcher_keeps_them_too(cloud, launch, meanwhile):
    cloud.has()
    cloud.put(cloud.vm | USERS_OWN)
    meanwhile(lambda: (cloud.put(cloud.vm | {"state": "TERMINATED"}), cloud.end_training(0)))
    assert launch("--watch").status == 0
    assert _create_flags(cloud) == USERS_FLAGS


def test_a_replacement_of_another_kind_keeps_the_settings_that_still_fit(cloud, launch, bucket):
    cloud.has(state="TERMINATED")
    cloud.put(cloud.vm | USERS_OWN)
    assert launch("--accelerator_type=v6e-8", "--spot", f"--workdir={bucket}/run").status == 0
    old = {"--reserved", "--type=v4", "--topology=2x2x1", "--version=its-own"}
    new = {"--spot", "--accelerator-type=v6e-8", "--version=v2-alpha-tpuv6e"}
    assert _create_flags(cloud) == USERS_FLAGS - old | new


def test_settings_that_would_be_lost_are_named(cloud, launch):
    cloud.has(state="TERMINATED")
    networks = [{"network": "lab", "enableExternalIps": True}, {"network": "other"}]
    cloud.put(cloud.vm | {"networkConfigs": networks, "cidrBlock": "10.130.0.0/20"})
    assert "will lack its networks after the first" in launch("--noyes").refusal
    cloud.fails(create=["quota"])
    assert "--version=its-own --network=lab --zone" in launch().err


def test_an_outage_is_not_taken_for_an_absent_vm(cloud, launch):
    cloud.put({"status": "RUNNING", "machineType": "zones/z/machineTypes/tpu7x-standard-4t"})
    cloud.fails(describe=[None, "unavailable"] * gcloud.ATTEMPTS)
    assert "UNAVAILABLE" in launch().refusal
    assert not cloud.count("create")


def test_an_existing_vm_of_an_unknown_type_needs_no_question(cloud, launch):
    cloud.has("v9-8")
    assert "exists as v9-8" in launch("--noyes").err
    cloud.wait(lambda: cloud.starts == 1)


def test_a_stopped_vm_is_left_alone(cloud, launch):
    cloud.has(state="STOPPED")
    assert "tpu-vm start attnlab" in launch().refusal


def test_compute_engine_vms_count_only_if_they_have_a_tpu(cli, cloud, launch):
    cloud.put({"status": "RUNNING", "machineType": "zones/z/machineTypes/e2-small"})
    assert "no VM attnlab" in cli("tpu", "delete", "--yes").refusal
    cloud.put({"status": "RUNNING", "machineType": "zones/z/machineTypes/tpu7x-standard-4t"})
    assert launch("--accelerator_type=tpu7x").status == 0
    cloud.wait(lambda: cloud.starts == 1)
    assert cli("tpu", "delete", "--yes").status == 0
    assert cloud.vm is None


@pytest.mark.parametrize(("answer", "status"), [("y\n", 0), ("\n", 1), ("", 1)])
def test_it_asks_on_a_terminal(cloud, monkeypatch, capsys, answer, status):
    terminal = io.StringIO(answer)
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stdin", terminal)
    flags = ["--config.data.train=copy:dev", "--config.data.dev=", "--config.data.test="]
    assert main(["tpu", "launch", "--accelerator_type=v4-8", *flags]) == status
    assert "costs money until it is deleted. Go on?" in capsys.readouterr().err
    assert cloud.count("create") == 1 - status


def test_a_dry_run_prints_the_commands_of_the_real_one(cloud, launch, bucket):
    flags = ["--accelerator_type=v4-16", "--spot", f"--workdir={bucket}/run", "--project=a b"]
    printed = launch(*flags, "--dry_run", "--noyes").lines
    assert not cloud.calls
    launch(*flags)
    made = [shlex.join(call) for call in cloud.calls if "instances" not in call]
    assert [line for line in printed if line[0] != "#"] == list(dict.fromkeys(made))


@pytest.mark.parametrize(("words", "hint"), [([], "launch|status"), (["lunch"], "mean launch")])
def test_the_action_is_required(cli, words, hint):
    assert hint in cli("tpu", *words).refusal
