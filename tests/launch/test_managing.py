import os
import shlex
import signal
import types
from pathlib import Path

import pytest

from attnlab.launch import watching


@pytest.fixture
def meanwhile(monkeypatch):
    """Lets one event happen in each pause of the watcher."""

    def arrange(*events):
        waiting = [*events, *[lambda: None] * 100]  # after which a watcher that is stuck fails
        monkeypatch.setattr(
            watching, "time", types.SimpleNamespace(sleep=lambda _: waiting.pop(0)())
        )

    return arrange


def test_status_and_logs_follow_the_run(cli, cloud, launch):
    assert "no VM attnlab" in cli("tpu", "status").out
    assert "no VM attnlab" in cli("tpu", "logs").refusal
    cloud.has()
    assert "has not been started" in cli("tpu", "status").out
    assert "Nothing has run" in cli("tpu", "logs").out
    launch()
    cloud.wait(lambda: cloud.starts == 1)
    status = cli("tpu", "status").out
    assert "runs/transformer is running" in status
    assert "costs money" in status
    assert "scp --recurse" in status
    assert "training" in cli("tpu", "logs").lines
    cloud.end_training(1)
    cloud.wait(lambda: "has failed" in cli("tpu", "status").out)
    cloud.has(state="PREEMPTED")
    assert "Launch again" in cli("tpu", "status").out
    assert "PREEMPTED" in cli("tpu", "logs").refusal


def test_a_trainer_that_went_down_with_its_worker_does_not_count_as_running(cli, cloud, launch):
    launch()
    cloud.wait(lambda: cloud.starts == 1)
    group = os.getpgid(int((cloud.home() / ".attnlab/pid").read_text()))
    assert group != os.getpgrp()  # detached
    os.killpg(group, signal.SIGKILL)
    cloud.wait(lambda: "was interrupted" in cli("tpu", "status").out)


def test_delete_asks_stops_training_and_never_loses_results(cli, cloud, launch):
    launch()
    cloud.wait(lambda: cloud.starts == 1)
    (cloud.home() / "runs/transformer/results.json").write_text("new")
    Path("attnlab-results").mkdir()
    assert "copied to ./attnlab-results-2" in cli("tpu", "delete").refusal
    cloud.fails(ssh=["unreachable"])
    assert "Cannot look for results" in cli("tpu", "delete", "--yes").refusal
    cloud.fails(scp=["unreachable"])
    assert "not deleted, and still costs money" in cli("tpu", "delete", "--yes").refusal
    assert "saved" in cli("tpu", "logs").lines

    assert cli("tpu", "delete", "--yes").status == 0
    assert Path("attnlab-results-2/runs_transformer/results.json").read_text() == "new"
    assert cloud.vm is None


@pytest.mark.parametrize("facts", [{"state": "PREEMPTED"}, {"spot": True}])
def test_a_vm_without_results_is_deleted_even_if_ssh_fails(cli, cloud, facts):
    cloud.has(**facts)
    cloud.fails(ssh=["unreachable"])
    assert cli("tpu", "delete", "--yes").status == 0
    assert cloud.vm is None


@pytest.mark.parametrize("action", ["status", "logs", "delete"])
def test_dry_runs_print_the_commands_of_the_real_ones(cli, cloud, launch, action):
    launch()
    cloud.wait(lambda: cloud.starts == 1)
    before = len(cloud.calls)
    printed = [line for line in cli("tpu", action, "--dry_run").lines if line[0] != "#"]
    cli("tpu", action, "--yes")
    assert printed == [shlex.join(call) for call in cloud.calls[before:]]


def test_watch_outlasts_a_preemption_and_deletes_at_the_end(cloud, launch, bucket, meanwhile):
    def fail_as_the_preemption_begins():
        cloud.end_training(1)
        cloud.wait_for_the_end()

    def preempt():
        cloud.has(state="PREEMPTED", spot=True)
        cloud.fails(create=["capacity"])
        cloud.end_training(0)

    meanwhile(lambda: cloud.fails(describe=["login"]), fail_as_the_preemption_begins, preempt)
    outcome = launch("--watch", "--spot", f"--workdir={bucket}/run")
    assert outcome.status == 0, outcome.err
    assert (cloud.starts, cloud.count("create"), cloud.vm) == (2, 3, None)
    assert all("--spot" in call for call in cloud.calls if "create" in call)


def test_watch_outlasts_a_preemption_during_the_upload(cloud, launch, bucket):
    cloud.fails(scp=["preempted"])
    cloud.end_training(0)
    assert launch("--watch", "--spot", f"--workdir={bucket}/run").status == 0
    assert (cloud.starts, cloud.count("create"), cloud.vm) == (1, 2, None)


def test_watch_deletes_a_replacement_that_cannot_be_set_up(cloud, launch, bucket, meanwhile):
    meanwhile(lambda: (cloud.has(state="PREEMPTED"), (cloud.folder / "no-libtpu").touch()))
    assert "failed on the VM" in launch("--watch", "--spot", f"--workdir={bucket}/run").refusal
    assert cloud.vm is None


@pytest.mark.parametrize(("status", "starts"), [(1, 1), (143, 2)])
def test_watch_gives_up_with_the_log_and_the_results(cloud, launch, monkeypatch, status, starts):
    monkeypatch.setattr(watching, "_RESTARTS", 1)
    cloud.end_training(status)
    outcome = launch("--watch")
    assert "the VM is deleted" in outcome.refusal
    assert "\ntraining\n" in outcome.err
    assert (cloud.starts, cloud.vm) == (starts, None)
    assert Path("attnlab-results/runs_transformer").is_dir()


def test_watch_asks_even_on_an_existing_vm(cloud, launch):
    cloud.has()
    assert "deletes it when training ends" in launch("--watch", "--noyes").refusal


def test_watch_does_not_bring_back_a_vm_that_was_deleted(cloud, launch, meanwhile):
    meanwhile((cloud.folder / "vm.json").unlink)
    assert "watching ends" in launch("--watch").refusal
    assert cloud.count("create") == 1


def test_ctrl_c_leaves_the_vm_and_says_so(cloud, launch, meanwhile):
    meanwhile(lambda: signal.default_int_handler(signal.SIGINT, None))  # a job may ignore SIGINT
    outcome = launch("--watch")
    assert outcome.status == 130
    assert "warning: attnlab costs money" in outcome.err
    assert cloud.vm
