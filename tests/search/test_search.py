"""Search on scripted models, whose next token depends on the whole prefix through a table."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from attnlab.batch import END, PAD
from attnlab.errors import UserError
from attnlab.search.constraints import candidates
from attnlab.search.loop import Requests, advance, begin, results
from attnlab.search.options import search_options
from tests.support import softmax

VOCAB, LIMIT = 4, 5
A, B = 2, 3


def _number(prefix):
    return sum(token * VOCAB**place for place, token in enumerate(reversed(prefix)))


def search(step, state, requests, options):
    return results(advance(step, begin(state, requests, options), options), options)


def _random_tables(count, sharpness=1.5):
    logits = sharpness * np.random.default_rng(0).normal(size=(count, VOCAB**LIMIT, VOCAB))
    return np.log(softmax(logits)).astype(np.float32)


@partial(jax.jit, static_argnames="options")
def _run(tables, requests, options):
    def step(number, previous):
        number = (number * VOCAB + previous) % tables.shape[1]
        return tables[jnp.arange(len(tables)), number], number

    return search(step, jnp.zeros(len(tables), jnp.int32), requests, options)


def _search(tables, limit=LIMIT, prefix=(), **options):
    """For each table, a list of (tokens, log-probability, score, finished)."""
    count = len(tables)
    prefixes = np.tile(np.int32([*prefix, *[PAD] * (limit - len(prefix))]), (count, 1))
    requests = Requests(
        np.full(count, limit, np.int32), prefixes, *np.int32([range(count), [0] * count])
    )
    best, scores, _ = jax.device_get(_run(tables, requests, search_options(**options)))
    rows = zip(best.tokens, best.lengths, best.log_probs, scores, best.finished, strict=True)
    return [
        [(tuple(t[:n].tolist()), *rest) for t, n, *rest in zip(*row, strict=True) if rest[0] > -1e9]
        for row in rows
    ]


def _exhaustive(table, penalty, allowed=lambda tokens: True):
    found = []
    for length in range(LIMIT):
        for body in filter(allowed, itertools.product((A, B), repeat=length)):
            tokens = (*body, END)
            total = sum(table[_number(tokens[:at]), token] for at, token in enumerate(tokens))
            found.append((tokens, total, total / penalty(len(tokens))))
    return sorted(found, key=lambda one: -one[2])


def _no_repeats(tokens, size):
    grams = [tokens[at : at + size] for at in range(len(tokens) - size + 1)]
    return len(set(grams)) == len(grams)


@pytest.mark.parametrize(
    ("options", "penalty", "allowed"),
    [
        ({}, lambda n: n, lambda t: True),
        ({"alpha": 0}, lambda n: 1, lambda t: True),
        ({"alpha": 0.6, "length_penalty": "gnmt"}, lambda n: ((5 + n) / 6) ** 0.6, lambda t: True),
        ({"min_length": 2}, lambda n: n, lambda t: len(t) >= 2),
        ({"no_repeat_ngram": 1}, lambda n: n, partial(_no_repeats, size=1)),
        ({"no_repeat_ngram": 2}, lambda n: n, partial(_no_repeats, size=2)),
        ({"prefix": (B, A)}, lambda n: n, lambda t: t[:2] == (B, A)),
    ],
)
def test_a_wide_beam_equals_exhaustive_search(options, penalty, allowed):
    tables = _random_tables(20)
    for table, found in zip(
        tables, _search(tables, beam_size=64, n_best=3, **options), strict=True
    ):
        wanted = _exhaustive(table, penalty, allowed)[:3]
        assert [one[0] for one in found] == [one[0] for one in wanted]
        np.testing.assert_allclose([f[1:3] for f in found], [w[1:] for w in wanted], atol=1e-5)


def test_a_beam_of_one_is_greedy():
    tables = _random_tables(20)
    for table, ((tokens, *_),) in zip(tables, _search(tables, beam_size=1), strict=True):
        wanted = ()
        while END not in wanted and len(wanted) < LIMIT:
            wanted += (1 + int(table[_number(wanted), 1:].argmax()),)
        assert tokens == wanted


@pytest.mark.parametrize(("alpha", "winner"), [(1, (B, B, B, B, END)), (0, (A, END))])
def test_the_longer_wins_when_normalised_by_length(alpha, winner):
    table = np.full((VOCAB**LIMIT, VOCAB), -30, np.float32)
    table[0, A], table[A, END] = -0.5, -0.5
    for at, (token, cost) in enumerate([(B, -1.1), (B, -0.1), (B, -0.1), (B, -0.1), (END, -0.1)]):
        table[_number((B,) * at), token] = cost
    (((tokens, log_prob, score, _),),) = _search(table[None], beam_size=2, alpha=alpha)
    assert tokens == winner
    assert (log_prob, score) == pytest.approx((-1.5, -0.3) if alpha else (-1.0, -1.0))


def test_a_model_that_never_ends_gives_distinct_unfinished_hypotheses():
    tables = _random_tables(3)
    tables[..., END] = -np.inf
    for found in _search(tables, n_best=3):
        assert len({tokens for tokens, *_ in found}) == 3
        assert [(len(tokens), finished) for tokens, _, _, finished in found] == [(LIMIT, False)] * 3


def test_stops_as_soon_as_nothing_can_improve():
    steps = []

    def step(state, previous):
        jax.debug.callback(lambda: steps.append(1))
        return jnp.array([[-99.0, -0.01, -9.0, -99.0]]), state

    requests = Requests(
        jnp.array([50]), jnp.zeros((1, 50), jnp.int32), *jnp.zeros((2, 1), jnp.int32)
    )
    result = search(step, jnp.zeros(1), requests, search_options(beam_size=2))
    jax.effects_barrier()
    assert result.best.tokens[0, 0, 0] == END
    assert len(steps) == 1


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"sample": True}, [0.2, 0.5, 0.3]),
        ({"temperature": 0.5}, [0.04, 0.25, 0.09]),
        ({"top_k": 2}, [0, 0.5, 0.3]),
        ({"top_p": 0.6}, [0, 0.5, 0.3]),
        ({"top_p": 0.4}, [0, 0.5, 0]),
    ],
)
def test_samples_follow_the_distribution(options, weights):
    tables = np.tile(np.log(np.float32([1e-9, 0.2, 0.5, 0.3])), (60, 1, 1))
    found = _search(tables, limit=1, n_best=100, **options)
    shares = np.bincount([one[0][0] for row in found for one in row], minlength=VOCAB) / 6000
    wanted = np.array([0, *weights]) / sum(weights)
    np.testing.assert_allclose(shares, wanted, atol=0.025)
    assert not shares[wanted == 0].any()


@pytest.mark.parametrize(
    "options",
    [
        {"beam_size": 0},
        {"beam_size": 101},
        {"beam_size": 2, "n_best": 3},
        {"beam_size": 2, "top_k": 5},
        {"temperature": 0},
        {"top_p": 1.5},
        {"min_length": 9, "max_length": 3},
        {"beam": 5},
    ],
)
def test_impossible_options_are_refused_by_name(options):
    with pytest.raises(UserError, match=next(iter(options))):
        search_options(**options)


@pytest.mark.parametrize("vocab", [1000, 1024])
def test_a_large_vocabulary_is_cut_to_its_best_tokens(vocab):
    log_probs = np.random.default_rng(0).normal(size=(4, 3, vocab)).astype(np.float32)
    log_probs[0, :, [PAD, END]] = 9  # the best two are banned
    log_probs[1, :, -4:] += 9  # the best all lie in the last block
    options, zeros = search_options(beam_size=3, min_length=1), np.zeros(4, np.int32)
    forced, tokens = np.int32([PAD, PAD, PAD, 700]), np.zeros((4, 3, 5), np.int32)
    allowed, ids = candidates(log_probs, tokens, zeros, forced, zeros, options)
    best = np.take_along_axis(np.asarray(ids), np.argsort(-allowed)[..., :3], axis=-1)
    np.testing.assert_array_equal(best[:3], 2 + np.argsort(-log_probs[:3, :, 2:])[..., :3])
    assert ids[3][np.isfinite(allowed[3])].tolist() == [700] * 3
