"""Language models with random weights, against one teacher-forced pass."""

import dataclasses
import functools
import itertools

import jax
import numpy as np
import pytest

import attnlab
from attnlab.batch import END, text_batch
from attnlab.data.tokenizers import SymbolTokenizer
from attnlab.inference import teacher_forcing
from attnlab.inference.continuous_batching import search
from attnlab.inference.next_words import next_words
from attnlab.inference.requests import Request
from attnlab.inference.windows import disjoint_windows, sliding_windows
from attnlab.models.interfaces import DECODERS
from attnlab.search.options import search_options
from tests.support import random_language_model

WINDOW = 8
TEXT = [END, *np.random.default_rng(0).integers(3, 6, 300).tolist()]


@functools.cache
def _model(kind, mixer=None):
    """Also the log-probabilities of all that may follow each token of a text."""
    own = {"model__decoder__mixers": mixer, "model__window__size": 3} if mixer else {}
    model = random_language_model(model__decoder__kind=kind, data__window=WINDOW, **own)
    (graph,) = model._trained.compiled.graphs
    run = jax.jit(lambda params, batch: jax.nn.log_softmax(graph.bind(params)(batch)))

    def after(text):
        width = WINDOW if len(text) <= WINDOW else 304
        return np.asarray(run(model.params, text_batch([[*text, 0]], 1, width)))[0, : len(text)]

    return model, after


def _write(model, prompts, count, **options):
    options = dataclasses.replace(search_options(max_length=count, **options), ends=())
    requests = [Request(None, prompt) for prompt in prompts]
    window = model._trained.kind.sliding_window(max(map(len, prompts)) + count - 1)
    return search(model._trained.compiled, requests, options, model.config.search, window=window)


def _of_tokens(after, text):
    return after(text[:-1])[np.arange(len(text) - 1), text[1:]]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("kind", sorted(set(DECODERS.names()) - {"rnn", "gru"}))
def test_a_read_prompt_and_steps_equal_the_full_pass(kind):
    model, after = _model(kind)
    prompts = [TEXT[:1], TEXT[:6]]
    for prompt, (found,) in zip(prompts, _write(model, prompts, 3), strict=True):
        wanted = _of_tokens(after, prompt + found.ids)[-3:]
        np.testing.assert_allclose(found.token_log_probs, wanted, atol=1e-5)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    "kind", [("lstm",), ("transformer", "window"), ("transformer", "gated_delta")], ids=str
)
def test_a_model_with_a_fixed_state_reads_on_past_the_window(kind):
    model, after = _model(*kind)
    text, wanted = model._trained.vocabulary.target.decode(TEXT), _of_tokens(after, TEXT)
    np.testing.assert_allclose(model.score(text).token_log_probs, wanted, atol=1e-4)
    assert model.generate(text[:40], max_length=2).startswith(text[:40])
    ((found,),) = _write(model, [TEXT[:20]], 30)
    wanted = _of_tokens(after, TEXT[:20] + found.ids)[-30:]
    np.testing.assert_allclose(found.token_log_probs, wanted, atol=1e-5)


@pytest.mark.slow
def test_each_hypothesis_of_a_beam_slides_its_own_window():
    model, after = _model("transformer")
    # Beside prompts whose windows fill at other steps.
    _, n_best, _ = _write(model, [TEXT[:17], TEXT[:20], TEXT[:2]], 9, n_best=3)
    assert len({tuple(found.ids) for found in n_best}) == 3
    for found in n_best:
        text = TEXT[:20] + found.ids
        # A full window gives one token. Then each half window, with its first token, gives four.
        parts = [(text[12:21], 1), (text[16:25], 4), (text[20:29], 4)]
        wanted = np.concatenate([_of_tokens(after, part)[-new:] for part, new in parts])
        np.testing.assert_allclose(found.token_log_probs, wanted, atol=1e-5)


def test_other_models_refuse_a_long_prompt_unless_it_may_be_cut():
    model, prompt = _model("transformer")[0], "ab ab ba ab a"
    for call in (model.generate, model.next_words, functools.partial(model.score, target="b")):
        with pytest.raises(attnlab.UserError, match=r"--truncate_prompt.*--config.data.window=14"):
            call(prompt)
    cut = model.score(prompt, "b", truncate_prompt=True)
    assert cut == model.score(f"bb {prompt}", "b", truncate_prompt=True)


def test_texts_that_are_packed_or_share_a_pass_score_as_they_do_alone():
    model, after = _model("transformer", "window")
    ends = [(1, 2 + n) for n in range(12)] + [(5, 6), (30, 31), (3, 290)]
    texts = [[END, *TEXT[1 + at % 3 :]] for at in range(len(ends))]
    requests = [Request(None, x[:a], x[a:b]) for x, (a, b) in zip(texts, ends, strict=True)]
    requests += [Request(None, [END, *TEXT[start : 2 * start]], [3, 4]) for start in range(9, 19)]
    for one, found in zip(
        requests, teacher_forcing.score(model._trained.compiled, requests), strict=True
    ):
        each = after(one.tokens[:-1])[len(one.prompt) - 1 :]
        np.testing.assert_allclose(
            found.log_probs, each[range(len(each)), one.continuation], atol=1e-4
        )
        assert found.likeliest.tolist() == (each.argmax(axis=1) == one.continuation).tolist()


@pytest.mark.parametrize(("size", "overlap"), [(8, 4), (256, 8)])
@pytest.mark.parametrize("length", [2, 5, 9, 10, 257, 258, 700])
def test_windows_predict_every_token_once(size, overlap, length):
    windows = sliding_windows(length, size, overlap)
    predicted = [at for _, first_new, stop in windows for at in range(first_new, stop)]
    assert predicted == list(range(1, length))


@pytest.mark.parametrize("length", [1, 2, 9, 10, 17, 30])
def test_disjoint_windows_are_those_of_the_harness(length):
    utils = pytest.importorskip("lm_eval.utils")
    tokens = list(range(length))
    wanted = map(utils.make_disjoint_window, utils.get_rolling_token_windows(tokens[1:], 0, 8, 1))
    got = [(tokens[a:b], tokens[b:c]) for a, b, c in disjoint_windows(length, 8)]
    assert got == list(wanted)


def test_next_words_are_those_of_exhaustive_search(monkeypatch):
    model, after = _model("lstm")
    tokenizer = SymbolTokenizer("character", "ab ")
    prompt, wanted = [END, *tokenizer.encode("ab")[:-1]], {}
    for ids in itertools.chain(*(itertools.product([END, 3, 4, 5], repeat=n) for n in range(1, 5))):
        text = tokenizer.continuation(prompt, ids)
        word = text.lstrip(" ")
        if word == "\n" or (text[0] == " " and word[:-1].isalpha() and word[-1] in " \n"):
            log_prob = _of_tokens(after, [*prompt, *ids])[-len(ids) :].sum()
            wanted[word[:-1] or word] = wanted.get(word[:-1] or word, 0) + np.exp(log_prob)
    monkeypatch.setattr("attnlab.inference.next_words.MOST_TOKENS", 4)
    assert dict(next_words(model._trained.compiled, prompt, tokenizer, 20)) == pytest.approx(
        wanted, rel=1e-4
    )
