import re
import types

import jax.numpy as jnp
import numpy as np
import pytest

import attnlab
from attnlab import conformance
from attnlab.attention.kernels import blocked, fused
from attnlab.conformance import accelerator
from attnlab.training.configuring import configure

SMALL = ["--config.model.features=16", "--config.data.vocab_size=50"]
SMALL += [f"--config.model.{side}.layers=1" for side in ("encoder", "decoder")]


@pytest.fixture(autouse=True)
def small_stand_ins(monkeypatch):
    monkeypatch.setattr(fused, "kernel", lambda: "xla")
    with blocked.blocks_of(32):
        yield


@pytest.mark.slow
def test_it_passes_and_gives_a_speed(cli):
    first, note, *rows, speed = cli("check", *SMALL).lines
    assert first.endswith("2 x cpu")
    assert "no accelerator" in note
    assert [row[44:46] for row in rows] == ["ok"] * 12
    assert rows[3].endswith("attention path: fused (cuDNN)")
    assert [row.rpartition(": ")[2] for row in rows[-2:]] == [
        "in blocks",
        "fused (cuDNN, without a mask)",
    ]
    assert re.fullmatch(r"transformer in float32 trains on [1-9][\d,]* target tokens/s\.", speed)


def test_a_language_model_is_timed_on_whole_windows(monkeypatch):
    widths = set()

    def noting_step(*arguments):
        def step(state, batch):
            widths.add(np.count_nonzero(batch.target.segments == 1, axis=1).min())
            return state, types.SimpleNamespace(tokens=1)

        return step

    monkeypatch.setattr(accelerator.Programs, "train_step", noting_step)
    sizes = {"model.features": 16, "data.window": 96, "train.batch_tokens": 384}
    config = attnlab.load_config("transformer_lm", sizes)
    assert accelerator.tokens_per_second(configure(config, needs_corpus=False)) > 0
    assert widths == {96}


def test_a_wrong_kernel_and_a_crash_are_found(cli, monkeypatch):
    def crash(model, batch):
        raise RuntimeError("INTERNAL: no such kernel")

    monkeypatch.setattr(fused, "attend", lambda queries, keys, *more: jnp.tanh(queries))
    monkeypatch.setattr(accelerator, "stepwise_logits", crash)
    outcome = cli("check", *SMALL)
    assert "6 of the checks failed" in outcome.refusal
    assert re.search(r"transformer: gradients in bfloat16 +FAILED", outcome.out)
    assert re.search(r"lstm: cached decoding +FAILED +INTERNAL: no such kernel", outcome.out)


PLUGIN = """
import jax.numpy as jnp
from attnlab.attention import Softmax, register_normaliser


@register_normaliser("mine")
class Mine(Softmax):
    def __init__(self, *, fault="none", rngs):
        self.fault = fault

    def __call__(self, scores, mask, distance):
        if self.fault == "crash":
            return scores.nonesuch
        weights = super().__call__(scores, mask, distance)
        return weights / (len(scores) if self.fault == "rows" else 1)
"""


@pytest.fixture
def plugin(tmp_path, monkeypatch, own_registries):
    """With two checks of one model, since each takes seconds."""
    every = conformance.cases

    def few(*names, **more):
        wanted = "ignores_padding_and_neighbours", "packed_equals_unpacked"
        return [c for c in every(*names, **more) if c.model.startswith("gru") and c.check in wanted]

    monkeypatch.setattr(conformance, "cases", few)
    (tmp_path / "mine.py").write_text(PLUGIN)
    return f"--plugins={tmp_path / 'mine.py'}"


def test_a_plugin_is_checked(cli, plugin):
    assert [" ".join(line.split()) for line in cli("check", plugin).lines] == [
        "The quick pass found no fault. The other checks take a few minutes.",
        "gru+gru+scaled_dot+mine",
        "packed_equals_unpacked skipped: this model takes one sequence a row",
        "ignores_padding_and_neighbours passed",
        "1 passed, 1 skipped, 0 failed",
    ]


@pytest.mark.parametrize(
    ("fault", "told"), [("rows", "FAILED: Padding"), ("crash", "mine.py, line 13: AttributeError")]
)
def test_a_faulty_plugin_fails(cli, plugin, fault, told):
    outcome = cli("check", plugin, f"--config.model.mine.fault={fault}")
    assert "1 of the checks failed" in outcome.refusal
    assert told in outcome.out


def test_a_fault_in_the_quick_pass_ends_the_check(cli, tmp_path, own_registries):
    (tmp_path / "mine.py").write_text(PLUGIN.replace("len(scores)", "scores.shape[-2]"))
    outcome = cli("check", f"--plugins={tmp_path / 'mine.py'}", "--config.model.mine.fault=rows")
    assert re.search("step_equals_full_pass +FAILED", outcome.out)
    assert outcome.out.endswith("3 passed, 0 skipped, 1 failed\n")


WRONG_SHAPES = """
from attnlab.attention import Mixer, linear_attention, register_mixer


@register_mixer("mine")
class Mine(Mixer):
    def mix(self, x, segments, positions, state, context):
        return linear_attention(x, x, x, x)
"""


def test_an_error_in_a_mixer_is_shown_whole_and_not_blamed_on_settings(
    cli, tmp_path, own_registries
):
    (tmp_path / "mine.py").write_text(WRONG_SHAPES)
    failures = re.findall("FAILED: .*", cli("check", f"--plugins={tmp_path / 'mine.py'}").out)
    assert failures
    for failure in failures:
        assert failure.startswith("FAILED: The mixer Mine fails when it runs.")
        assert failure.count("mine.py, line 8") == 1
        assert failure.endswith("None, None, None].")


def test_a_file_without_a_part_is_refused(cli, tmp_path):
    (tmp_path / "empty.py").touch()
    assert "registers no" in cli("check", f"--plugins={tmp_path / 'empty.py'}").refusal
    assert "no plugin file" in cli("check", f"--plugins={tmp_path / 'none.py'}").refusal
