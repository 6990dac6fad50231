import json
import logging

import jax
import numpy as np
import pytest

import attnlab
from attnlab.analysis.maps import SentenceAttention, Side
from tests.support import LSTM, LSTM_TEXT, TRANSFORMER, TRANSFORMER_TEXT, model, write_reversals

PAIR = "a b c d", "d c b a"


def test_pattern_scores_of_ideal_heads():
    tokens = [*"abcabc", "</s>"]  # the decoder reads <s> a b c a b c
    weights = np.array([[np.eye(7, k=-back) for back in (1, 3, 2)]])
    sentence = SentenceAttention(Side("", [], []), Side("", tokens, []), {"decoder": weights})
    scores = sentence.pattern_scores("decoder")
    assert list(scores) == ["previous_token", "duplicate_token", "induction"]
    np.testing.assert_array_equal(np.concatenate(list(scores.values())), np.eye(3))


def test_patterns_go_by_ids_and_a_layer_without_weights_has_no_entropy():
    """The bytes of several characters are tokens that may share one label."""
    weights = np.array([[np.eye(4, k=-1)], [np.zeros((4, 4))]])
    target = Side("", ["x", "x", "x", "</s>"], [], [5, 6, 7, 1])
    sentence = SentenceAttention(Side("", [], []), target, {"decoder": weights})
    assert list(sentence.pattern_scores("decoder")) == ["previous_token"]
    np.testing.assert_array_equal(sentence.entropy(), [[0], [np.nan]])


def test_removing_a_head_equals_zeroing_its_rows_of_the_output_projection():
    whole = model(TRANSFORMER)
    name, size = (
        "decoder.stack.layers.0.cross_attention.output.kernel",
        whole.config.model.features // 4,
    )
    other = whole.with_params({name: whole.params[name].at[size : 2 * size].set(0)})
    got = attnlab.load(TRANSFORMER, without_heads=["cross:0.1"]).score(*PAIR).log_prob
    assert got == pytest.approx(other.score(*PAIR).log_prob, abs=1e-5)
    assert abs(got - whole.score(*PAIR).log_prob) > 1e-3


def test_other_heads_need_no_new_compilation(caplog):
    def try_out(head):
        loaded = attnlab.load(TRANSFORMER, without_heads=head)
        patch = {head: np.ones((2, loaded.config.model.features // 4))}
        return loaded.translate("a b c"), loaded.intervene(patch=patch).score(*PAIR)

    try_out("cross:0.0")
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        try_out("encoder:0.3")
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize(
    ("workdir", "kind"), [(TRANSFORMER, "cross"), (LSTM, "cross"), (TRANSFORMER_TEXT, "decoder")]
)
def test_patching(workdir, kind):
    """A head's own outputs change nothing, zeros remove it, and NaN and later positions stay."""
    whole, given = model(workdir), PAIR if kind == "cross" else ("The cat purrs.",)
    outputs, name = whole.head_outputs(*given), f"{kind}:0.0"
    assert len(outputs[name]) == whole.attention(*given).weights[kind].shape[2]

    def scores(**changes):
        return np.array(whole.intervene(**changes).score(*given).token_log_probs)

    np.testing.assert_allclose(scores(patch=outputs), scores(), atol=1e-5)
    np.testing.assert_allclose(
        scores(patch={name: 0 * outputs[name]}), scores(without_heads=name), atol=1e-5
    )
    late = np.where(np.arange(3)[:, None] < 2, np.nan, 5 - outputs[name][:3])
    assert np.isclose(scores(patch={name: late}), scores(), atol=1e-6)[:3].tolist() == [
        True,
        True,
        False,
    ]
    read = whole.intervene(patch={name: late}).head_outputs(*given)[name]
    np.testing.assert_allclose(read[2], late[2], atol=1e-6)


def test_patching_every_head_that_reads_the_source_gives_the_other_sources_output():
    whole = model(TRANSFORMER)
    other = whole.head_outputs("e f g", whole.translate("e f g"))
    patched = whole.intervene(patch={n: x for n, x in other.items() if n.startswith("cross")})
    assert patched.translate("a b c") == whole.translate("e f g") != whole.translate("a b c")


def test_the_command_with_a_corpus(cli, tmp_path):
    flags = (
        f"--workdir={TRANSFORMER}",
        f"--corpus={write_reversals(tmp_path / 'a.tsv', 8)}",
        "--json",
    )
    records = json.loads(cli("heads", *flags, f"--output={tmp_path}/a.svg").out)
    layers = "cross:0", "cross:1", "encoder:0", "decoder:0", "decoder:1"
    assert [one["head"] for one in records] == [f"{k}.{n}" for k in layers for n in range(4)]
    assert records[0]["induction"] is None
    assert all(0 <= one["induction"] <= 1 and one["entropy"] > 0 for one in records[8:])
    whole, less = (
        json.loads(cli("evaluate", *flags, *more).out)["loss"]
        for more in ([], ["--without_heads=encoder:0.2"])
    )
    assert records[10]["loss_increase"] == pytest.approx(less - whole, abs=1e-5)
    assert "loss increase" in (tmp_path / "a.svg").read_text()
    header, *rows = cli("heads", flags[0]).lines
    assert header.split() == list(records[0])[:-1]
    assert rows[0].split()[:4] == ["cross:0.0", "-", "-", "-"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            ["translate", f"--workdir={TRANSFORMER}", "--without_heads=cross:2.0"],
            "cross:0.0 to cross:1.3",
        ),
        (["translate", f"--workdir={LSTM}", "--without_heads=0.0"], "as in decoder:5.1"),
        (["translate", f"--workdir={LSTM},{LSTM}", "--without_heads=cross:0.0"], "ensemble"),
        (["heads", f"--workdir={LSTM_TEXT}"], "no attention"),
        (["heads", f"--workdir={LSTM}", "--output=a.txt"], "must end in"),
    ],
)
def test_mistakes(cli, flags, message):
    assert message in cli(*flags).refusal
