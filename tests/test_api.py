import subprocess
import sys

import numpy as np
import pytest

import attnlab
from attnlab.batch import START
from attnlab.inference import teacher_forcing
from attnlab.inference.requests import Request
from attnlab.search.options import search_options
from tests.support import LSTM, NO_ATTENTION, ROOT, TRANSFORMER, model

SHORT, LONG = "a b c d", "t s r q p o n m l k j i h g f e d c b a"
BOTH = pytest.mark.parametrize("workdir", [TRANSFORMER, LSTM], ids=lambda path: path.name)


@BOTH
def test_one_text_or_several_in_their_own_order(workdir):
    assert model(workdir).translate(SHORT) == "d c b a"
    assert model(workdir).translate(iter(["e f g h i", " ", SHORT])) == ["i h g f e", "", "d c b a"]
    assert model(workdir).translate([]) == []


@pytest.mark.slow
@BOTH
def test_a_long_neighbour_changes_no_n_best(workdir):
    alone = model(workdir).search(SHORT, n_best=5)
    _, _, beside = model(workdir).search([LONG, LONG[:25], SHORT], n_best=5)
    assert [one.tokens for one in beside] == [one.tokens for one in alone]
    assert [one.score for one in beside] == pytest.approx([one.score for one in alone], abs=1e-5)


@pytest.mark.parametrize("workdirs", [TRANSFORMER, LSTM, (TRANSFORMER, LSTM)])
def test_scoring_gives_the_raw_scores_of_search(workdirs):
    own = model(workdirs)._trained
    (found,) = own.kind.search(own.compiled, [SHORT], search_options(n_best=5))
    requests = [Request(own.kind.input_ids(SHORT), [START], one.ids) for one in found]
    for one, (each, _) in zip(found, teacher_forcing.score(own.compiled, requests), strict=True):
        np.testing.assert_allclose(one.token_log_probs, each, atol=1e-4)
        assert (one.log_prob, one.score) == pytest.approx((each.sum(), each.mean()), abs=1e-4)


def test_an_ensemble_takes_the_mean_probability():
    *each, both = (
        np.exp(model(workdirs).score(SHORT, "d c a b").token_log_probs)
        for workdirs in (TRANSFORMER, LSTM, (TRANSFORMER, LSTM))
    )
    np.testing.assert_allclose(both, np.mean(each, axis=0), rtol=1e-4)
    with pytest.raises(attnlab.UserError, match="one vocabulary"):
        attnlab.load([TRANSFORMER, NO_ATTENTION])


def test_the_seed_fixes_samples():
    def samples(seed):
        return model(LSTM).translate([SHORT] * 4, temperature=3, seed=seed, max_length=8)

    assert samples(1) == samples(1) != samples(2)
    assert len(set(samples(1))) > 1


def test_prefix_and_lengths():
    assert model(LSTM).translate(SHORT, target_prefix="t t").startswith("t t")
    (best,) = model(TRANSFORMER).search(SHORT, min_length=40, beam_size=1)
    assert len(best.tokens) > 40
    (best,) = model(TRANSFORMER).search(SHORT, max_length=2, beam_size=1)
    assert (best.text, best.finished) == ("d c", False)


def test_an_output_that_outgrows_the_first_cache_is_searched_again(monkeypatch):
    roomy = attnlab.load(TRANSFORMER)
    lines = [SHORT, "e f g h i j k l m"]
    wanted = roomy.translate(lines, beam_size=1)
    monkeypatch.setattr("attnlab.inference.continuous_batching._FIRST_RATIO", 0.05)  # 8 slots
    assert roomy.translate(lines, beam_size=1) == wanted
    assert len(wanted[1].split()) > 8


def test_a_generated_line_break_becomes_a_space(monkeypatch):
    tokenizer = model(LSTM)._trained.vocabulary.target
    monkeypatch.setattr(tokenizer, "decode", lambda ids: "a\nb\r\nc\u2028d")
    assert model(LSTM).translate(SHORT) == "a b c d"


def test_attention_of_every_layer_and_head():
    sentence = model(TRANSFORMER).attention(SHORT, "d c")
    shapes = {kind: weights.shape for kind, weights in sentence.weights.items()}
    assert shapes == {"cross": (2, 4, 3, 5), "encoder": (1, 4, 5, 5), "decoder": (2, 4, 3, 3)}
    for weights in sentence.weights.values():
        np.testing.assert_allclose(weights.sum(axis=-1), 1, atol=1e-5)
    assert not np.triu(sentence.weights["decoder"], 1).any()
    assert model(TRANSFORMER).attention([SHORT])._repr_html_().startswith("<iframe")
    with pytest.raises(attnlab.UserError, match="no attention"):
        model(NO_ATTENTION).attention(SHORT)


@BOTH
def test_embeddings_ignore_their_neighbours(workdir):
    vectors = model(workdir).embed([LONG, SHORT])
    assert vectors.shape == (2, 24)
    np.testing.assert_allclose(vectors[1], model(workdir).embed(SHORT), atol=1e-5)
    assert not np.allclose(*vectors, atol=0.01)


@pytest.mark.parametrize(
    "call",
    [
        lambda m: m.translate(["a", None]),
        lambda m: m.translate("a", beams=2),
        lambda m: m.score(["a", "b"], ["a"]),
    ],
)
def test_mistakes(call):
    with pytest.raises(attnlab.UserError):
        call(model(LSTM))


@pytest.mark.slow
def test_importing_and_using_it_changes_no_global_setting():
    program = f"""
import logging, os, signal, sys
import attnlab, attnlab.main, attnlab.data.prepare
assert "jax" not in sys.modules
import jax
from absl import flags
import attnlab.attention
assert not [name for name in sys.modules if name.startswith("attnlab.models")]

def state():
    root = logging.getLogger()
    return dict(jax.config.values), root.level, root.handlers[:], signal.getsignal(signal.SIGINT)

before = state()
assert attnlab.load({str(LSTM)!r}).translate("a b c") == "c b a"
assert state() == before
assert not flags.FLAGS.is_parsed()
assert not {{"tensorflow", "torch", "matplotlib.pyplot"}} & set(sys.modules)
"""
    done = subprocess.run(
        [sys.executable, "-c", program, "--no_such_flag"], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
