"""Changing a pretrained model."""

import numpy as np
import pytest

import attnlab
from tests.support import IMPORTED, TRANSFORMER, model, stored_params

LLAMA, MIXER = IMPORTED / "imported_llama", "decoder.stack.layers.1.self_attention"


@pytest.mark.slow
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
    assert "New parameters: decoder.stack.layers.1.self_attention.decay_bias" in log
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
