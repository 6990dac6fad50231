import shutil
import sys
import tomllib
from pathlib import Path

import pytest
import tensorflow_datasets as tfds
from packaging.requirements import Requirement

import attnlab
from attnlab.launch import job
from attnlab.launch.workers import JOB
from attnlab.runs.config import resolve
from attnlab.runs.workdir import Workdir
from attnlab.runtime.storage import files_under, locate, write_atomically
from attnlab.training.setup import set_up
from tests.data.test_tfds import PAIRS, TinyPairs
from tests.support import ROOT, TINY, TRANSFORMER, read, tiny_flags, write_reversals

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


@pytest.fixture
def arrive(cloud, launch, monkeypatch):
    """Launches, and goes to the VM. Returns the config as the trainer finds it."""

    def go(*flags):
        outcome = launch(*flags)
        assert outcome.status == 0, outcome.err
        here = Path.cwd()
        monkeypatch.chdir(cloud.home())
        shutil.rmtree(here)
        return cloud.config()

    return go


def test_corpora_and_tokenizers_arrive(arrive, bucket):
    for name, text in {"de/text": "eins\n", "en/text": "one\n", "a,b.tsv": "zwei\ttwo\n"}.items():
        write_atomically(Path(name), text)
    write_atomically(locate(f"{bucket}/test.de"), "drei\n")
    Path("own.model").symlink_to(TRANSFORMER / "tokenizers/shared.model")
    config = arrive(
        "--config.data.train=de/text,en/text",
        "--config.data.dev=a,b.tsv",
        f"--config.data.test={bucket}/test.de,en/text",
        "--config.data.sentencepiece_model=own.model",
    )
    data = resolve(config).data
    assert read(data.train) == [("eins", "one")]
    assert read(data.dev) == [("zwei", "two")]
    assert read(data.test) == [("drei", "one")]
    assert data.shared_vocab
    assert Path(data.source_sentencepiece_model).is_file()
    assert not Path(data.source_sentencepiece_model).is_symlink()


def test_a_folder_arrives_with_its_splits(arrive):
    for name in ("train.tsv", "test.tsv", "README.md"):
        write_atomically(Path("pairs", name), f"{name}\tx\n")
    data = resolve(arrive("--config=transformer", "--config.data.train=pairs")).data
    assert (read(data.train), read(data.test)) == ([("train.tsv", "x")], [("test.tsv", "x")])


def test_a_local_data_set_arrives(arrive, monkeypatch):
    options = tfds.download.DownloadConfig(try_download_gcs=False)
    builder = TinyPairs(data_dir="sets", file_format="array_record")
    builder.download_and_prepare(download_config=options)
    monkeypatch.setenv("TFDS_DATA_DIR", "sets")
    data = arrive("--config.data.train=tfds:tiny_pairs:train").data
    assert read(data.train, tfds_dir=data.tfds_dir) == PAIRS


def test_a_model_to_fine_tune_arrives(arrive):
    shutil.copytree(TRANSFORMER, "parent")
    write_reversals(Path("pairs.tsv"))
    with set_up(arrive("--config.train.init_from=parent"), Workdir("tuned")) as run:
        assert run.data.vocabulary.same_as(Workdir(TRANSFORMER).read_vocabulary())
        assert Workdir(run.config.train.init_from).steps() == Workdir(TRANSFORMER).steps()


def test_a_run_on_this_machine_is_not_sent_and_a_warning_says_so(launch):
    shutil.copytree(TRANSFORMER, "runs/transformer")
    assert "runs/transformer is not sent" in launch("--dry_run").err


def test_data_prepared_in_the_bucket_stands_in_for_the_corpus(cli, launch, arrive, bucket):
    flags = tiny_flags(write_reversals(Path("gone.tsv")), f"{bucket}/run")
    assert cli("prepare", *flags).status == 0
    Path("gone.tsv").unlink()
    assert "no file gone.tsv" in launch(*flags, "--config.data.max_length=9").refusal
    with set_up(arrive(*flags), Workdir(f"{bucket}/run")) as run:
        assert run.config.model.features == TINY["model.features"]
        assert sum(run.data.summary.pairs.values()) == 60


def test_a_changed_setting_is_refused_before_a_vm_is_made_to_resume(cloud, launch, bucket):
    for name in files_under(TRANSFORMER):
        write_atomically(locate(f"{bucket}/run/{name}"), (TRANSFORMER / name).read_bytes())
    Path("same.py").write_text(
        "from attnlab.runs.workdir import Workdir\n"
        "from attnlab.runs.migrations import read_config\n"
        f"get_config = lambda: read_config(Workdir({str(TRANSFORMER)!r}))"
    )
    flags = ["--config=same.py", f"--workdir={bucket}/run"]
    assert "holds a different run: seed" in launch(*flags, "--config.seed=7").refusal
    assert not cloud.calls
    assert launch(*flags).status == 0


@pytest.mark.parametrize("installed", [False, True])
def test_the_code_goes_from_a_checkout_and_from_a_wheel(arrive, tmp_path, monkeypatch, installed):
    if installed:
        package = shutil.copytree(ROOT / "attnlab", tmp_path / "site-packages/attnlab")
        shutil.copytree(ROOT / "configs", package / "configs")
        shutil.copy(ROOT / "requirements.txt", package)
        monkeypatch.setattr(job, "_PACKAGE", package)
    arrive()
    sent = Path(JOB)
    assert (sent / "attnlab/__init__.py").read_text() == Path(attnlab.__file__).read_text()
    assert (sent / "attnlab/configs/rnn.py").is_file()
    assert (sent / "attnlab/reports/templates/report.html").is_file()
    assert not list(sent.rglob("*.pyc"))
    pins = (ROOT / "requirements.txt").read_text()
    assert (sent / "requirements.txt").read_text() == f"{pins}jax[tpu]\n"


def test_the_wheel_carries_pins_that_fit_every_range():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    included = project["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"]
    assert included["requirements.txt"] == "attnlab/requirements.txt"
    pins = list(map(Requirement, (ROOT / "requirements.txt").read_text().splitlines()[1:]))
    for wanted in map(Requirement, project["project"]["dependencies"]):
        name = wanted.name.lower().replace("_", "-")
        versions = [str(pin.specifier).removeprefix("==") for pin in pins if pin.name == name]
        assert versions, name
        assert all(version in wanted.specifier for version in versions), name
        assert name != "jax" or "0.12.2" not in wanted.specifier


@pytest.mark.parametrize(
    ("language", "extras"),
    [("ja", ["ja"]), ("ko_KR", ["ko"]), ("Japanese", ["ja"]), ("de", [])],
)
def test_the_vm_gets_the_tokenizer_that_bleu_needs(light_job, arrive, language, extras):
    arrive(f"--config.data.target_lang={language}")
    lines = Path(JOB, "requirements.txt").read_text().splitlines()
    assert [line for line in lines if "sacrebleu[" in line] == [f"sacrebleu[{e}]" for e in extras]


def test_an_empty_bucket_counts_even_if_only_a_listing_shows_it(
    light_job, launch, bucket, tmp_path, monkeypatch
):
    class Bucket(type(tmp_path)):
        def exists(self):
            return False  # as gcsfs answers a user who may not read the bucket's metadata

    (tmp_path / "bucket").mkdir()
    monkeypatch.setattr(
        job, "locate", lambda name: {bucket: Bucket(tmp_path, "bucket")}.get(name) or locate(name)
    )
    assert launch(f"--workdir={bucket}/run").status == 0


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
        ("--config.data.train=long.txt,short.txt", "2 lines but short.txt has 1"),
        ("--config.data.sentencepiece_model=short.txt", "no SentencePiece model"),
        (
            "--config.data.train=tfds:wmt14_translate/de-en:train --config.data.tfds_dir=.",
            "prepare",
        ),
    ],
)
def test_a_mistake_is_refused_before_anything_is_created(cloud, launch, bucket, flags, message):
    Path("short.txt").write_text("one line\n")
    Path("long.txt").write_text("one line\nand another\n")
    assert message in launch(*flags.split()).refusal
    assert cloud.count("describe") == len(cloud.calls)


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
def test_a_dry_run_needs_no_gcloud_and_no_network(
    gcloud_program, launch, bucket, monkeypatch, flag
):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("TFDS_DATA_DIR", ".")
    flags = f"--workdir=gs://forbidden/run --config.{flag} --watch --dry_run --noyes".split()
    assert launch(*flags).lines[-3].startswith("gcloud compute tpus tpu-vm delete attnlab")


def test_a_real_run_from_launch_to_fetched_checkpoint(
    cli, cloud, gcloud_program, launch, tmp_path, monkeypatch, own_registries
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
        f"--config.model.mine.label={AWKWARD}",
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
