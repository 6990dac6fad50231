"""Language models with random weights, against one teacher-forced pass."""

import dataclasses
import functools
import itertools

import jax
import numpy as np
import pytest

from attnlab.batch import END, text_batch
from attnlab.data.tokenizers import SymbolTokenizer
from attnlab.inference.engine import Engine
from attnlab.inference.next_words import next_words
from attnlab.models.build import build_graph
from attnlab.models.interfaces import DECODERS
from attnlab.search.options import search_options
from tests.support import config_of

WINDOW, VOCAB = 8, 6
TEXT = [END, *np.random.default_rng(0).integers(3, VOCAB, 300).tolist()]


@functools.cache
def _engine(kind):
    """Also the log-probabilities of all that may follow each token of a text."""
    sizes = {"model__features": 8, "model__decoder__layers": 2, "data__window": WINDOW}
    config = config_of(model__encoder__kind="none", model__decoder__kind=kind, **sizes)
    graph, random = build_graph(config, None, VOCAB), np.random.default_rng(0)
    params = {n: np.float32(0.4 * random.normal(size=x.shape)) for n, x in graph.shapes.items()}
    run = jax.jit(lambda params, batch: jax.nn.log_softmax(graph.bind(params)(batch)))

    def after(text):
        width = WINDOW if len(text) <= WINDOW else 304
        return np.asarray(run(params, text_batch([[*text, 0]], 1, width)))[0, : len(text)]

    return Engine([graph], [params], window=WINDOW), after


def _write(engine, prompts, count, **options):
    options = dataclasses.replace(search_options(max_length=count, **options), running_text=True)
    return engine.search(None, options, prompts)


def _of_tokens(after, text):
    return after(text[:-1])[np.arange(len(text) - 1), text[1:]]


@pytest.mark.parametrize("kind", sorted(set(DECODERS.names()) - {"rnn", "gru"}))
def test_a_read_prompt_and_steps_equal_the_full_pass(kind):
    engine, after = _engine(kind)
    prompts = [TEXT[:1], TEXT[:6]]
    for prompt, (found,) in zip(prompts, _write(engine, prompts, 3), strict=True):
        wanted = _of_tokens(after, prompt + found.ids)[-3:]
        np.testing.assert_allclose(found.token_log_probs, wanted, atol=1e-5)


def test_a_carried_state_goes_on_past_the_window():
    engine, after = _engine("lstm")
    ((scores, _),) = engine.score(None, [TEXT])
    np.testing.assert_allclose(scores, _of_tokens(after, TEXT), atol=1e-5)
    ((found,),) = _write(engine, [TEXT[:20]], 30)
    wanted = _of_tokens(after, TEXT[:20] + found.ids)[-30:]
    np.testing.assert_allclose(found.token_log_probs, wanted, atol=1e-5)


def test_each_hypothesis_of_a_beam_slides_its_own_window():
    engine, after = _engine("transformer")
    # Beside prompts whose windows fill at other steps.
    _, n_best, _ = _write(engine, [TEXT[:17], TEXT[:20], TEXT[:2]], 9, n_best=3)
    assert len({tuple(found.ids) for found in n_best}) == 3
    for found in n_best:
        text = TEXT[:20] + found.ids
        # A full window gives one token. Then each half window, with its first token, gives four.
        parts = [(text[12:21], 1), (text[16:25], 4), (text[20:29], 4)]
        wanted = np.concatenate([_of_tokens(after, part)[-new:] for part, new in parts])
        np.testing.assert_allclose(found.token_log_probs, wanted, atol=1e-5)


@pytest.mark.parametrize("kind", ["lstm", "transformer"])
@pytest.mark.parametrize("length", [2, 5, 9, 10, 257, 258, 700])
def test_passages_predict_every_token_once(kind, length):
    passages = _engine(kind)[0].passages(length)
    predicted = [at for part, skip in passages for at in range(length)[part][1 + skip :]]
    assert predicted == list(range(1, length))


def test_next_words_are_those_of_exhaustive_search(monkeypatch):
    engine, after = _engine("lstm")
    tokenizer = SymbolTokenizer("character", "ab ")
    prompt, wanted = [END, *tokenizer.encode("ab")[:-1]], {}
    for ids in itertools.chain(*(itertools.product([END, 3, 4, 5], repeat=n) for n in range(1, 5))):
        text = tokenizer.continuation(prompt, ids)
        word = text.lstrip(" ")
        if word == "\n" or (text[0] == " " and word[:-1].isalpha() and word[-1] in " \n"):
            log_prob = _of_tokens(after, [*prompt, *ids])[-len(ids) :].sum()
            wanted[word[:-1] or word] = wanted.get(word[:-1] or word, 0) + np.exp(log_prob)
    monkeypatch.setattr("attnlab.inference.next_words._MOST_TOKENS", 4)
    assert dict(next_words(engine, prompt, tokenizer, 20)) == pytest.approx(wanted, rel=1e-4)
