"""Changing a pretrained model, and getting it out again."""

import json

import numpy as np
import pytest
import safetensors.numpy

import attnlab
from attnlab.pretrained.importing import import_model
from tests.support import IMPORTED, LSTM_TEXT, TINY_MODELS, TRANSFORMER, model, stored_params

LLAMA, MIXER = IMPORTED / "imported_llama", "decoder.stack.layers.1.self_attention"
FOLDERS = [*sorted(TINY_MODELS.iterdir()), *sorted(TINY_MODELS.with_name("tiny_t5").iterdir())]


def test_a_linear_mixer_takes_the_parents_projections(cli, tmp_path):
    (text := tmp_path / "a.txt").write_text("bad cafe head ace bee\n" * 40)
    own = {"data.train": text, "train.init_from": LLAMA, "train.steps": 1, "data.window": 16}
    own |= {"model.decoder.mixers": "attention,gated_linear", "train.freeze": "*,-*.taps"}
    flags = [f"--config.{key}={value}" for key, value in own.items()]
    log = cli("--config=language_model", f"--workdir={tmp_path / 'run'}", *flags).err
    old, new = model(LLAMA).params, stored_params(tmp_path / "run", 0)
    query, key, value = np.split(new[f"{MIXER}.inputs.kernel"].reshape(16, 12, 4), 3, axis=1)
    np.testing.assert_array_equal(query.reshape(16, -1), old[f"{MIXER}.query.kernel"])
    for name, heads in (("key", key), ("value", value)):  # each serves two query heads
        np.testing.assert_array_equal(heads[:, ::2], heads[:, 1::2])
        np.testing.assert_array_equal(heads[:, ::2].reshape(16, -1), old[f"{MIXER}.{name}.kernel"])
    np.testing.assert_array_equal(new[f"{MIXER}.output.kernel"], old[f"{MIXER}.output.kernel"])
    assert "New parameters: decoder.stack.layers.*.self_attention.decay_bias" in log
    assert "of which 192 are trainable" in log
    out = f"--output={tmp_path / 'out'}"
    assert (
        "mixers=attention,gated_linear"
        in cli("export", f"--workdir={tmp_path / 'run'}", out).refusal
    )


def test_edited_weights_become_a_workdir(tmp_path):
    whole, name = model(TRANSFORMER), "decoder.stack.final_norm.scale"
    edited = whole.with_params({name: 2 * whole.params[name]})
    edited.save(tmp_path / "run")
    before, after, loaded = (
        x.score("a b c", "c a b").log_prob for x in (whole, edited, attnlab.load(tmp_path / "run"))
    )
    assert before != pytest.approx(after, abs=0.01)
    assert loaded == pytest.approx(after, abs=1e-5)
    mistakes = {
        "already holds a model": lambda: edited.save(tmp_path / "run"),
        "saved model": lambda: attnlab.train("default", tmp_path / "run"),
        "no parameter": lambda: whole.with_params({"scale": 1}),
        "in the shape": lambda: whole.with_params({name: np.ones(3)}),
        "not saved": lambda: whole.intervene(without_heads="cross:0.0").save(tmp_path / "b"),
    }
    for advice, call in mistakes.items():
        with pytest.raises(attnlab.UserError, match=advice):
            call()


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_an_export_has_the_tensors_that_transformers_wrote(cli, tmp_path, folder):
    import_model(str(folder), tmp_path / "run")
    flags = "export", f"--workdir={tmp_path / 'run'}", f"--output={tmp_path / 'out'}"
    assert cli(*flags).status == 0
    ours, theirs = (
        safetensors.numpy.load_file(x / "model.safetensors") for x in (tmp_path / "out", folder)
    )
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_array_equal(ours[name], theirs[name])
    ours, theirs = (json.loads((x / "config.json").read_text()) for x in (tmp_path / "out", folder))
    assert ours["model_type"] == theirs["model_type"]
    import_model(str(tmp_path / "out"), tmp_path / "again")
    first, again = (attnlab.load(tmp_path / name) for name in ("run", "again"))
    np.testing.assert_array_equal(first.logits("bad cafe"), again.logits("bad cafe"))
    assert "no empty folder" in cli(*flags).refusal


@pytest.mark.parametrize(
    ("workdir", "flags", "reason"),
    [
        (LLAMA, ["--config.model.attention.soft_cap=5"], "soft_cap=5"),
        (LLAMA, ["--config.model.attention.cache_budget=9"], "cache_budget=9"),
        (LLAMA, ["--config.model.transformer.positions=alibi"], "positions=alibi"),
        (IMPORTED / "half_fine_tune", [], "sink=True"),
        (TRANSFORMER, [], "no t5"),
        (LSTM_TEXT, [], "was imported"),
    ],
)
def test_a_model_that_does_not_fit_is_not_exported(cli, tmp_path, workdir, flags, reason):
    assert (
        reason
        in cli("export", f"--workdir={workdir}", f"--output={tmp_path / 'a'}", *flags).refusal
    )
    assert not (tmp_path / "a").exists()
