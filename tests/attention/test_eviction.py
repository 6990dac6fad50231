"""A bounded KV cache, against a plain loop over tokens."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import attnlab
from attnlab.attention import Eviction, register_eviction
from attnlab.attention.eviction import EVICTIONS
from attnlab.batch import Batch, fill_rows
from tests.support import IMPORTED, TRANSFORMER, random_language_model, softmax

BUDGET = 6
TEXT = "".join(np.random.default_rng(0).choice([*"ab "], 30))
ROTARY = {"model__transformer__positions": "rotary", "data__window": 32}


def _bounded(policy="h2o", **values):
    own = {"model__attention__cache_budget": BUDGET, "model__attention__eviction": policy}
    return random_language_model(**ROTARY | own | values)


def _weights_by_a_loop(policy, scores, norms):
    """`scores` is (heads, query, key), and `norms` has each key's."""
    held, weights = [], np.zeros_like(scores)
    for now in range(scores.shape[1]):
        if len(held) == BUDGET:
            means = weights.mean(axis=0)
            held.remove(
                {
                    "recent": held[0],
                    "streaming": held[4],
                    "h2o": min(held[: -(BUDGET // 2 - 1)], key=lambda j: means[:, j].sum()),
                    "tova": min(held, key=lambda j: means[now - 1, j]),
                    "key_norm": max(held, key=lambda j: norms[j]),
                }[policy]
            )
        held.append(now)
        weights[:, now, held] = softmax(scores[:, now, held])
    return weights


@pytest.mark.parametrize("policy", EVICTIONS.built_in())
def test_each_policy_equals_a_loop(policy):
    own = {"model__transformer__positions": "sinusoidal", "model__attention__key_value_heads": 2}
    bounded, whole = _bounded(policy, **own), random_language_model(**ROTARY | own)
    scores = np.log(whole.attention(TEXT).weights["decoder"][0].astype(float) + 1e-300)
    module, ids = whole.module, np.array([whole.tokenize(TEXT).ids])
    layer = module.decoder.stack.layers[0]
    x = module.decoder.stack.positions(module._embed(ids), np.arange(ids.shape[1])[None])
    keys = layer.self_attention.key(layer.self_residual.before(x))[0]
    norms = np.linalg.norm(keys.reshape(len(keys), 2, -1), axis=-1).mean(axis=-1)
    found = bounded.attention(TEXT).weights["decoder"]
    np.testing.assert_allclose(found[0], _weights_by_a_loop(policy, scores, norms), atol=1e-4)
    assert (np.count_nonzero(found, axis=-1).max(axis=-1) == BUDGET).all()


@pytest.mark.parametrize(
    "mixers", ["attention,gated_delta", "forgetting,differential", "shared_kv", "latent,window"]
)
def test_scoring_obeys_the_budget_as_decoding_does_in_constant_memory(mixers):
    own = {"model__decoder__mixers": mixers, "model__attention__heads": 2}
    own |= {"model__window__size": 9} if "window" in mixers else {}
    model = _bounded(**own)
    (graph,) = model.compiled.graphs
    assert graph.state_bytes(0, 100) == graph.state_bytes(0, 10_000)
    options = model._options({"max_length": 40, "min_length": 40, "temperature": 2.0})
    for prompt, (found,) in zip(
        (TEXT[:9], "a"), model.generations([TEXT[:9], "a"], options), strict=True
    ):
        scored = model.score(found.text).token_log_probs[len(prompt) :]
        np.testing.assert_allclose(found.token_log_probs, scored, atol=2e-4)
    whole = random_language_model(**ROTARY | own).score(TEXT).token_log_probs
    same = np.isclose(model.score(TEXT).token_log_probs, whole, atol=1e-4)
    assert same[:BUDGET].all() and not same[BUDGET:].all()


def test_an_encoder_decoder_and_packed_rows():
    budget = {"model.attention.cache_budget": 2, "model.attention.eviction": "tova"}
    model = attnlab.load(TRANSFORMER, overrides=budget)
    (best,) = model.search("a b c d e", beam_size=1, max_length=6)
    scored = model.score("a b c d e", best.text).token_log_probs
    np.testing.assert_allclose(best.token_log_probs, scored[: len(best.tokens)], atol=1e-4)

    pairs = [([4, 5, 6, 1], [6, 5, 4, 1]), ([7, 8, 9, 4, 1], [4, 9, 8, 7, 1])]
    logits = jax.jit(lambda batch: model.module(batch))
    packed = logits(Batch.of(*(fill_rows([side], 2, 12) for side in zip(*pairs, strict=True))))
    apart = logits(
        Batch.of(*(fill_rows([[x] for x in side], 2, 12) for side in zip(*pairs, strict=True)))
    )
    np.testing.assert_allclose(packed[0, 4:9], apart[1, :5], atol=1e-4)


def test_a_users_policy_and_mistakes(cli, own_registries):
    @register_eviction("first")
    class First(Eviction):
        def score(self, cache):
            return -cache.positions

    weights = _bounded("first").attention(TEXT).weights["decoder"][1, 0, -1]
    assert np.flatnonzero(weights).tolist() == [0, 1, 2, 3, 4, len(TEXT)]

    @register_eviction("by_head")
    class ByHead(Eviction):
        def score(self, cache):
            return jnp.linalg.norm(cache.keys, axis=-1)

    with pytest.raises(ValueError, match="one score a key"):
        _bounded("by_head").score(TEXT)
    flags = "generate", f"--workdir={IMPORTED / 'imported_llama'}"
    assert "below the 5 keys" in cli(*flags, "--config.model.attention.cache_budget=4").refusal
    assert "cache_budget" in cli(*flags, "--config.model.attention.eviction=tova").refusal
