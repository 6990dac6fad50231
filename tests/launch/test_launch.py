import io
import shlex
import sys
from pathlib import Path

import pytest

from attnlab.launch import starting, workers
from attnlab.launch.accelerators import known_hardware
from attnlab.main import main
from attnlab.runs.workdir import Workdir
from tests.support import TINY, write_reversals

AWKWARD = """a b 'c' "d" $(touch ran) `touch ran`; $HOME"""
PLUGIN = """
from attnlab import attention


@attention.register_score("mine")
class Mine(attention.Score):
    def __init__(self, query_features, key_features, *, label="", rngs):
        import attnlab

        print("label:", label, "code:", attnlab.__file__)

    def __call__(self, queries, keys):
        return queries @ keys.swapaxes(-1, -2)
"""


def test_a_real_run_from_launch_to_fetched_checkpoint(
    cli, cloud, launch, tmp_path, monkeypatch, own_registries
):
    monkeypatch.setenv("STAND_IN_PYTHON", sys.executable)
    corpus, plugin = write_reversals(Path(f"{AWKWARD}.tsv")), Path(f"{AWKWARD}.py")
    plugin.write_text(PLUGIN)
    Path("neighbour.py").write_text(f"SETTINGS = {TINY | {'train.steps': 2}}")
    Path("mine.py").write_text(
        "import attnlab, runpy\n"
        "def get_config():\n"
        "    return attnlab.load_config('transformer', runpy.run_path('neighbour.py')['SETTINGS'])"
    )
    outcome = launch(
        "--config=mine.py",
        f"--workdir=runs/{AWKWARD}",
        f"--config.data.train={corpus}",
        f"--config.plugins={plugin}",
        "--config.model.attention.score=mine",
        f"--config.model.attention.label={AWKWARD}",
    )
    assert outcome.status == 0, outcome.err
    assert "costs money" in outcome.err
    cloud.wait_for_the_end(seconds=300)

    log = cli("tpu", "logs").out
    assert f"label: {AWKWARD} code: {cloud.home()}/" in log
    assert "has finished" in cli("tpu", "status").out, log
    assert Workdir(cloud.home() / "runs" / AWKWARD).steps() == [2]
    assert not list(tmp_path.rglob("ran"))

    assert "./attnlab-results" in cli("tpu", "delete", "--yes").err
    (fetched,) = Path("attnlab-results").iterdir()
    assert Workdir(fetched).steps() == [2]
    assert cloud.vm is None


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
    assert cloud.config().train.warmup_steps is None
    assert cloud.count("create") == 1
    assert len((cloud.home() / "uv-calls").read_text().splitlines()) == 2  # one venv, one install


def test_the_workers_lock_holds_when_two_launches_race(cloud, launch, monkeypatch):
    launch("--config.train.steps=10")
    cloud.wait(lambda: cloud.starts == 1)
    pid = (cloud.home() / ".attnlab/pid").read_text()
    monkeypatch.setattr(starting, "connect", lambda vm: workers.Report("idle", False, ""))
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


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--spot", "spot VM can vanish"),
        ("--accelerator_type=v4-16", "2 workers share no disk"),
        ("--accelerator_type=v9-8", "v9-8 is an unknown type"),
        ("--accelerator_type=", "no type is given"),
        ("--noyes", "add --yes"),
        ("--name=$(id)", "no VM's name"),
        ("--workdir=~", "Name a folder"),
        ("--workdir=s3://bucket/run", "gs://BUCKET"),
        ("--workdir=gs://absent/run", "no bucket gs://absent"),
        ("--config.train.stepz=1", "Did you mean train.steps"),
        ("--config.model.attention.heads=5", "5 heads"),
        ("--config.plugins=absent.py", "no plugin file"),
        ("--config.train.init_from=absent", "absent does not exist"),
        ("--config.data.train=", "needs your corpus"),
        ("--config.data.test=absent.tsv", "no file absent.tsv"),
        ("--config.data.train=gs://bucket/absent.tsv", "absent.tsv"),
        ("--config.data.train=pairs.tsv,short.txt", "2 lines but short.txt has 1"),
        ("--config.data.sentencepiece_model=short.txt", "no SentencePiece model"),
        ("--config.data.train=tfds:wmt14_translate/de-en:train --config.data.tfds_dir=.", "tfds b"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_created(cloud, launch, bucket, flags, message):
    Path("short.txt").write_text("one line\n")
    assert message in launch(*flags.split()).refusal
    assert cloud.count("describe") == len(cloud.calls)


@pytest.mark.parametrize("facts", [{"workers": 2}, {"spot": True}, {"preemptible": True}])
def test_an_existing_vm_may_need_a_bucket_too(cloud, launch, facts):
    cloud.has("v9-8", **facts)
    assert "--workdir=gs://" in launch("--accelerator_type=").refusal
    assert not cloud.count("scp")


@pytest.mark.parametrize(
    ("verb", "fault", "message"),
    [
        ("describe", "login", "Log in with `gcloud auth login`"),
        ("describe", "project", "Add --project"),
        ("create", "quota", "Ask for quota"),
        ("create", "capacity", "another --zone"),
        ("create", "INTERNAL: something new", "something new"),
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


def test_without_gcloud(launch, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "gcloud is not installed" in launch().refusal


def test_a_vm_that_someone_just_created_and_that_is_slow_to_accept_ssh(cloud, launch):
    cloud.fails(create=["exists"], ssh=["unreachable"] * 2)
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


@pytest.mark.parametrize(
    "flag",
    [
        "data.train=gs://forbidden/a.de,gs://forbidden/a.en",
        "data.train=tfds:wmt14_translate/de-en:train",
        "data.train=multi30k:train",
        "data.train=multi30k:train --config.data.tfds_dir=gs://forbidden/tfds",
        "data.sentencepiece_model=gs://forbidden/a.model",
        "train.init_from=gs://forbidden/parent",
        "plugins=gs://forbidden/plugin.py",
    ],
)
def test_a_dry_run_needs_no_gcloud_and_no_network(launch, bucket, monkeypatch, flag):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("TFDS_DATA_DIR", ".")
    flags = f"--workdir=gs://forbidden/run --config.{flag} --watch --dry_run --noyes".split()
    assert launch(*flags).lines[-1].startswith("gcloud compute tpus tpu-vm delete attnlab")


@pytest.mark.parametrize(("words", "hint"), [([], "launch|status"), (["lunch"], "mean launch")])
def test_the_action_is_required(cli, words, hint):
    assert hint in cli("tpu", *words).refusal
