"""The promise that a workdir of any release opens in every later one."""

import json
import shutil

import jax
import numpy as np
import pytest

import attnlab
from attnlab.config.resolve import override
from attnlab.config.settings import flatten
from attnlab.runs import checkpoints
from attnlab.runs.workdir import FORMAT_VERSION, Workdir
from tests.fixtures.make_workdirs import next_losses, says, write_inputs
from tests.support import STORED, TRANSFORMER, model, stored_params

WORKDIRS = sorted(path for path in STORED.parent.glob("*/*") if path.is_dir())


def test_every_format_has_stored_workdirs():
    assert {w.parent.name for w in WORKDIRS} == {f"format_{n + 1}" for n in range(FORMAT_VERSION)}


@pytest.mark.parametrize("workdir", WORKDIRS, ids=lambda path: f"{path.parent.name}-{path.name}")
class TestStored:
    def test_says_what_it_said(self, workdir, own_registries):
        said = json.loads(workdir.with_suffix(".json").read_text())
        assert says(model(workdir), list(said)) == {
            given: [text, pytest.approx(log_prob, abs=1e-3)]
            for given, (text, log_prob) in said.items()
        }

    def test_trains_on_as_its_release_did(self, workdir, tmp_path, monkeypatch, own_registries):
        if workdir.name.startswith("imported"):
            pytest.skip("An import has no training to go on with.")
        monkeypatch.chdir(tmp_path)
        write_inputs()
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


def test_a_resumed_workdir_takes_the_new_format_and_keeps_its_meaning(tmp_path, own_registries):
    copy = shutil.copytree(STORED / "rotary_plugin", tmp_path / "run")
    config = override(
        attnlab.base_config(), flatten(json.loads((copy / "config.json").read_text()))
    )
    config.plugins = [copy / "plugins/0_cool.py"]
    config.train.steps += 1
    config.search.beam_size = 1
    for _ in range(2):
        assert attnlab.train(config, copy)["step"] == 601
    assert json.loads((copy / "manifest.json").read_text())["format_version"] == FORMAT_VERSION
    stored = Workdir(copy).read_config().model
    assert (stored.attention.rotate_first, stored.cool.dropout, stored.cool.warmth) == (
        True,
        0,
        1.5,
    )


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
