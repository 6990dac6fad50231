"""The promise that a workdir of any release opens in every later one."""

import csv
import json
import shlex
import shutil

import jax
import numpy as np
import pytest

import attnlab
from attnlab.config.layers import flatten, override
from attnlab.runs import checkpoints
from attnlab.runs.migrations import read_config, with_presets_of
from attnlab.runs.workdir import FORMAT_VERSION, Workdir
from attnlab.runtime.devices import make_mesh
from attnlab.training.configuring import configure
from tests.fixtures.make_workdirs import SCORECARD, next_losses, says, write_inputs
from tests.support import STORED, TRANSFORMER, UNPACKED, model, stored_params, tiny_config

WORKDIRS = sorted(path for path in STORED.parent.glob("*/*") if path.is_dir())


def test_every_earlier_format_has_stored_workdirs():
    formats = {workdir.parent.name for workdir in WORKDIRS}
    assert formats >= {f"format_{number}" for number in range(1, FORMAT_VERSION)}


@pytest.mark.parametrize("workdir", WORKDIRS, ids=lambda path: f"{path.parent.name}-{path.name}")
class TestStored:
    @pytest.mark.quick_cases(5)
    def test_says_what_it_said(self, workdir, own_registries):
        said = json.loads(workdir.with_suffix(".json").read_text())
        assert says(model(workdir), list(said)) == {
            given: [text, pytest.approx(log_prob, abs=1e-3)]
            for given, (text, log_prob) in said.items()
        }

    @pytest.mark.quick_cases(3)
    def test_trains_on_as_its_release_did(self, workdir, tmp_path, monkeypatch, own_registries):
        if workdir.name.startswith(("imported", "saved")):
            pytest.skip("An imported or saved model has no training to go on with.")
        monkeypatch.chdir(tmp_path)
        write_inputs()
        if workdir.name == "flat_plugin":  # it has dropout, whose masks depend on the devices
            monkeypatch.setattr("attnlab.training.programs.make_mesh", lambda x: make_mesh(x[:1]))
        wanted = json.loads(workdir.with_name("next_losses.json").read_text())[workdir.name]
        assert next_losses(workdir) == pytest.approx(wanted, rel=2e-4)


def test_those_losses_would_show_a_lost_optimizer_state(tmp_path, monkeypatch):
    def forgetful(*arguments, restore=checkpoints.restore, **options):
        history, arrays = restore(*arguments, **options)
        moments = jax.tree.map(lambda x: x * (x.ndim == 0), arrays["optimizer"])
        return history, arrays | {"optimizer": moments}

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(checkpoints, "restore", forgetful)
    wanted = json.loads((STORED / "next_losses.json").read_text())["transformer"]
    assert next_losses(TRANSFORMER) != pytest.approx(wanted, rel=2e-3)


@pytest.mark.slow
def test_a_resumed_workdir_takes_the_new_format_and_keeps_its_meaning(tmp_path, own_registries):
    copy = shutil.copytree(STORED / "rotary_plugin", tmp_path / "run")
    given = {"plugins": [copy / "plugins/0_cool.py"], "train.steps": 601, "search.beam_size": 1}
    config = override(attnlab.base_config(), given)
    for _ in range(2):
        assert attnlab.train(config, copy)["step"] == 601
    assert json.loads((copy / "manifest.json").read_text())["format_version"] == FORMAT_VERSION
    stored = read_config(Workdir(copy)).model
    assert (stored.attention.rotate_first, stored.cool.dropout, stored.cool.warmth) == (
        True,
        0,
        1.5,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("release", "name"),
    [
        *((2, name) for name in ("lstm_text", "flat_plugin", "half_fine_tune")),
        *((3, name) for name in ("half_muon", "half_fine_tune", "gated_delta_channel", "labels")),
    ],
)
def test_a_run_resumes_by_its_own_command(
    cli, tmp_path, monkeypatch, own_registries, release, name
):
    monkeypatch.chdir(tmp_path)
    write_inputs()
    workdir = Workdir(shutil.copytree(STORED.with_name(f"format_{release}") / name, name))
    before, (*_, last) = workdir.read_results(), workdir.commands()
    command = shlex.split(last["command"])[1:]
    if name == "flat_plugin":
        assert "Did you mean model.cool.warmth?" in cli(*command).refusal
        command = [flag.replace("attention.warmth", "cool.warmth") for flag in command]
    if (release, name) == (2, "half_fine_tune"):  # the changelog's step: drop the key
        assert "no setting train.overrides" in cli(*command).refusal
        command = [flag for flag in command if "train.overrides" not in flag]
    assert cli(*command).status == 0
    after = workdir.read_results()
    assert after["step"] == before.get("step", read_config(workdir).train.steps)
    assert after["loss"] == pytest.approx(before.get("loss", after["loss"]), rel=1e-4)


def test_a_run_keeps_its_optimizer_when_its_preset_has_another(tmp_path):
    assert attnlab.load_config("transformer").train.optimizer == "muon"
    copy = Workdir(shutil.copytree(TRANSFORMER, tmp_path / "run"))
    stored = flatten(read_config(copy))
    given = {
        key: stored[key] for key in ("data.train", "train.learning_rate", "train.weight_decay")
    }
    assert configure(attnlab.load_config("transformer", given), copy).train.optimizer == "adamw"
    config = configure(tiny_config("a.tsv", train__init_from=TRANSFORMER))
    assert config.train.optimizer == "adamw"


@pytest.mark.parametrize(
    ("choice", "key", "earlier"),
    [
        ({"decoder": {"mixers": "differential"}}, "model.differential.all_heads", True),
        (
            {"attention": {"self_normaliser": "stick_breaking"}},
            "model.stick_breaking.own_key",
            True,
        ),
        ({"encoder": {"mixers": "gated_delta"}}, "model.gated_delta.block", "gated_linear"),
    ],
)
def test_a_stored_part_keeps_its_earlier_method(tmp_path, choice, key, earlier):
    workdir = Workdir(shutil.copytree(STORED.with_name("format_3") / "half_muon", tmp_path / "a"))
    assert read_config(workdir)[key] != earlier  # a part that the run lacks is the paper's
    stored = json.loads((workdir.path / "config.json").read_text())
    for section, settings in choice.items():
        stored["model"][section] |= settings
    (workdir.path / "config.json").write_text(json.dumps(stored))
    assert read_config(workdir)[key] == earlier
    assert with_presets_of(attnlab.base_config(), [workdir])[key] == earlier


def _scores_by_seed(study):
    rows = csv.DictReader((study / "results.csv").read_text().splitlines())
    return [(row["variant"], row["test"], row["scores"]) for row in rows]


@pytest.mark.slow
@pytest.mark.parametrize("release", ["format_2", "format_3"])
def test_a_stored_study_gives_its_table_without_training(cli, tmp_path, monkeypatch, release):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("subprocess.Popen", None)
    write_inputs()
    shutil.copytree(stored := UNPACKED / "studies" / release, "study")
    assert cli("study", "--config=study.py", "--workdir=study").status == 0
    assert _scores_by_seed(tmp_path / "study") == _scores_by_seed(stored)


def test_a_stored_scorecard_gives_its_table_without_training(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("subprocess.Popen", None)
    shutil.copytree(stored := UNPACKED / "scorecards/format_3", "scorecard")
    assert cli(*SCORECARD).status == 0
    probe = "selective_copy"
    assert _scores_by_seed(tmp_path / "scorecard" / probe) == _scores_by_seed(stored / probe)


@pytest.mark.slow
def test_a_saved_model_can_be_fine_tuned(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_inputs()
    parent = STORED.with_name("format_3") / "saved"
    settings = {"train.init_from": str(parent), "data.train": "story.txt", "train.steps": 2}
    attnlab.train(attnlab.load_config("transformer_lm", settings), "tuned")
    for name, weights in stored_params(tmp_path / "tuned").items():
        np.testing.assert_allclose(weights, stored_params(parent)[name], atol=0.05)


@pytest.mark.parametrize("command", ["translate", "train"])
def test_a_newer_format_is_refused(cli, tmp_path, command):
    (tmp_path / "manifest.json").write_text(json.dumps({"format_version": FORMAT_VERSION + 1}))
    assert "Upgrade attnlab" in cli(command, f"--workdir={tmp_path}").refusal


def test_a_folder_of_other_files_is_not_overwritten(cli, tmp_path):
    (tmp_path / "config.json").write_text("mine")
    assert "would be overwritten" in cli(f"--workdir={tmp_path}").refusal
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_averaging_is_the_mean_of_the_checkpoints():
    first, second = (stored_params(TRANSFORMER, step) for step in Workdir(TRANSFORMER).steps())
    for checkpoint in ("best", "last"):
        for name, mean in stored_params(TRANSFORMER, checkpoint, 2).items():
            np.testing.assert_allclose(mean, (first[name] + second[name]) / 2, atol=1e-7)
