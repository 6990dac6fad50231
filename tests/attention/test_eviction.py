"""A bounded KV cache, against a plain loop over tokens."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import attnlab
from attnlab.attention import (
    Eviction,
    MixerContext,
    SelfAttention,
    Softmax,
    make_mixer,
    register_eviction,
    register_mixer,
    register_normaliser,
    rotate,
)
from attnlab.attention.eviction import EVICTIONS, Streaming
from attnlab.attention.mixers import MIXERS, bound_cache, initial_states
from attnlab.attention.normalisers import NORMALISERS
from attnlab.batch import Batch, fill_rows
from attnlab.models.positions import Alibi
from tests.support import IMPORTED, TRANSFORMER, random_language_model, softmax

BUDGET = 6
TEXT = "".join(np.random.default_rng(0).choice([*"ab "], 30))
ROTARY = {"model__transformer__positions": "rotary", "data__window": 32}


def _bounded(policy="h2o", **values):
    own = {"model__attention__cache_budget": BUDGET, "model__attention__eviction": policy}
    return random_language_model(**ROTARY | own | values)


def _evicted(policy, held, weights, norms):
    """The key that a group of heads drops. `weights` is their mean, as (query, key) so far."""
    return {
        "recent": held[0],
        "streaming": min(key for key in held if key >= 4),
        "h2o": min(held[: -(BUDGET // 2 - 1)], key=lambda key: weights[:, key].sum()),
        "tova": min(held, key=lambda key: weights[-1, key]),
        "key_norm": max(held, key=lambda key: norms[key]),
    }[policy]


BY_HEAD = "h2o", "key_norm"
HEADS, LENGTH = 4, 16
X = np.float32(np.random.default_rng(0).normal(size=(2, 1, LENGTH, 16)))  # for each of two layers
MIXER_SETTINGS = {"window": {"size": 9}, "block_sparse": {"size": 2, "top_k": 1}}


def _two_layers(name):
    settings = {"rotary_base": 20.0, "use_bias": False, "key_value_heads": 2}
    settings |= MIXER_SETTINGS.get(name, {})
    heads = HEADS
    if name == "differential":  # it joins heads in pairs
        heads, settings = 2 * HEADS, settings | {"key_value_heads": 4}
    return [make_mixer(name, 16, heads, layer=n, **settings, rngs=nnx.Rngs(n)) for n in range(2)]


def _mix(layers, x, positions, states=(None, None)):
    """Each layer's output and state. Both rotary positions and ALiBi apply."""
    heads = 2 * HEADS if type(layers[0]).__name__ == "Differential" else HEADS
    context, ones = MixerContext(position_bias=Alibi(heads), shared={}), jnp.ones_like(positions)
    return [
        layer.mix(inputs, ones, positions, state, context)
        for layer, inputs, state in zip(layers, x, states, strict=True)
    ]


@functools.cache
def _plain_step(name):
    """A function that attends over the whole text without a cache, and hides the dropped keys."""

    @jax.jit
    def attend(kept, numbers, heads):
        """By layer, `kept` marks the keys. `numbers` has the position that each token counts as.

        Only the `heads` contribute to the output.
        """
        layers, norms, memory = _two_layers(name), [], SelfAttention.memory

        def masked_memory(layer, x, call):
            whole = memory(layer, x, call)
            norms.append(jnp.linalg.norm(whole.keys[0], axis=-1))
            changes = {"query_positions": numbers, "key_positions": numbers, "window": 0}
            changes["allowed"] = kept[layers.index(layer)][None, None]
            return whole._replace(visibility=dataclasses.replace(whole.visibility, **changes))

        for layer in layers:
            layer.head_outputs.keep = nnx.data(heads)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(SelfAttention, "memory", masked_memory)
            for module in ("layer", "latent"):
                renumbered = lambda x, _, base: rotate(x, numbers, base)  # noqa: E731
                patch.setattr(f"attnlab.attention.{module}.rotate", renumbered)
            mixed = _mix(layers, X, jnp.arange(LENGTH)[None])
        return [(one.output[0], one.weights[0]) for one in mixed], norms

    return attend


def _outputs_by_a_loop(name, policy):
    """(layer, position, features), from one group of heads at a time."""
    attend, window = _plain_step(name), MIXER_SETTINGS["window"]["size"] if name == "window" else 99
    _, norms = attend(np.ones((2, LENGTH), bool), np.arange(LENGTH)[None], np.ones(HEADS))
    groups = len(norms[0]) if policy in BY_HEAD else 1
    outputs = np.zeros((2, LENGTH, 16))
    for group in range(groups):
        heads = np.arange(HEADS) * groups // HEADS == group
        held, weights = [[], []], np.zeros((2, LENGTH, LENGTH))
        for now in range(LENGTH):
            for layer, keys in enumerate(held):
                if len(keys) == BUDGET:
                    key_norms = norms[min(layer, len(norms) - 1)][group]
                    chosen = _evicted(policy, keys, weights[layer, :now], np.array(key_norms))
                    keys.remove(keys[0] if now - keys[0] >= window else chosen)
                keys.append(now)
            numbers = np.arange(LENGTH)
            if policy == "streaming":
                numbers[held[0]] = range(len(held[0]))
            kept = np.array([np.isin(range(LENGTH), keys) for keys in held])
            results, _ = jax.device_get(attend(kept, numbers[None], np.float64(heads)))
            for layer, (output, by_head) in enumerate(results):
                outputs[layer, now] += output[now]
                weights[layer, now] = np.abs(by_head[heads, now]).mean(axis=0)
    return outputs


def _outputs_by_the_cache(name, policy):
    layers = _two_layers(name)
    for layer in layers:
        bound_cache(layer, BUDGET, EVICTIONS[policy]())

    def step(states, now):
        mixed = _mix(layers, jnp.asarray(X)[:, :, now, None], now[None, None], states)
        return tuple(one.state for one in mixed), jnp.stack([one.output[0, 0] for one in mixed])

    first = initial_states(layers, 1, LENGTH, jnp.float32)
    return jax.lax.scan(step, first, jnp.arange(LENGTH))[1].swapaxes(0, 1)


@pytest.mark.quick_cases(7)
@pytest.mark.parametrize("policy", EVICTIONS.built_in())
@pytest.mark.parametrize(
    "name", sorted({*MIXERS.built_in(), *NORMALISERS.built_in()} - {"softmax"})
)
def test_every_mixer_under_every_policy_equals_a_loop_that_keeps_the_same_keys(name, policy):
    if name in MIXERS.built_in() and not issubclass(MIXERS[name], SelfAttention):
        wanted = [one.output[0] for one in _mix(_two_layers(name), X, np.arange(LENGTH)[None])]
    else:
        wanted = _outputs_by_a_loop(name, policy)
    np.testing.assert_allclose(_outputs_by_the_cache(name, policy), wanted, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["h2o", "key_norm"])
def test_each_key_value_head_chooses_its_own_keys_and_the_viewer_shows_them(policy):
    own = {"model__transformer__positions": "sinusoidal", "model__attention__key_value_heads": 2}
    bounded, whole = _bounded(policy, **own), random_language_model(**ROTARY | own)
    query = "decoder.stack.layers.0.self_attention.query.kernel"
    sharper = {query: 150 * whole.params[query]}  # else all heads would attend almost evenly
    bounded, whole = bounded.with_params(sharper), whole.with_params(sharper)
    scores = np.log(whole.attention(TEXT).weights["decoder"][0].astype(float) + 1e-300)
    module, ids = whole.module, np.array([whole.tokenize(TEXT).ids])
    layer = module.decoder.stack.layers[0]
    x = module.decoder.stack.positions(module._embed(ids), np.arange(ids.shape[1])[None])
    keys = layer.self_attention.key(
        layer.self_residual.before(x + module.decoder.bridge.bias[...])
    )[0]
    norms = np.linalg.norm(keys.reshape(len(keys), 2, -1), axis=-1)

    wanted = np.zeros_like(scores)
    for group, heads in enumerate([slice(0, 2), slice(2, 4)]):
        held = []
        for now in range(scores.shape[1]):
            if len(held) == BUDGET:
                means = wanted[heads, :now].mean(axis=0)
                held.remove(_evicted(policy, held, means, norms[:, group]))
            held.append(now)
            wanted[heads, now, held] = softmax(scores[heads, now, held])
    assert ((wanted[0] > 0) != (wanted[2] > 0)).any()
    np.testing.assert_allclose(bounded.attention(TEXT).weights["decoder"][0], wanted, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"model__attention__self_score": "mlp"},  # its keys are prepared after they are rotated
        {"model__decoder__mixers": "latent"},
        {"model__transformer__positions": "relative"},
    ],
    ids=str,
)
def test_streaming_predicts_as_if_the_kept_tokens_were_the_whole_text(settings):
    """With one layer that is exact, however far past the training length the token stands."""
    settings |= {"model__decoder__layers": 1}
    text = TEXT * 17
    streamed = _bounded("streaming", **settings).score(text).token_log_probs
    short = random_language_model(**ROTARY | settings)
    for end in (BUDGET + 2, 200, len(text)):
        kept = text[:3] + text[end - 3 : end]  # the start token is the fourth sink
        assert streamed[end - 1] == pytest.approx(short.score(kept).token_log_probs[-1], abs=1e-4)


def test_key_norm_drops_the_oldest_key_of_a_repeated_token():
    weights = _bounded("key_norm").attention("a" * 30).weights["decoder"][0, :, -1]
    for by_key in weights:  # the start token aside, all keys have one norm
        assert by_key[-(BUDGET - 1) :].all()


def test_block_sparse_with_all_blocks_equals_attention_under_the_same_budget():
    every_block = {"model__block_sparse__size": 4, "model__block_sparse__top_k": 1000}
    sparse = _bounded("streaming", model__decoder__mixers="block_sparse", **every_block)
    np.testing.assert_allclose(
        sparse.score(TEXT).token_log_probs,
        _bounded("streaming").score(TEXT).token_log_probs,
        atol=1e-4,
    )


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    "mixers", ["attention,gated_delta", "forgetting,differential", "shared_kv", "latent,window"]
)
def test_scoring_obeys_the_budget_as_decoding_does_in_constant_memory(mixers):
    own = {"model__decoder__mixers": mixers, "model__attention__heads": 2}
    own |= {"model__window__size": 9} if "window" in mixers else {}
    model = _bounded(**own)
    (graph,) = model._trained.compiled.graphs
    assert graph.state_bytes(0, 100) == graph.state_bytes(0, 10_000)
    options = model._options({"max_length": 40, "min_length": 40, "temperature": 2.0})
    for prompt, (found,) in zip(
        (TEXT[:9], "a"), model._trained.generations([TEXT[:9], "a"], options), strict=True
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

    @register_eviction("one_number")
    class OneNumber(Eviction):
        def score(self, cache):
            return cache.ages.sum()

    with pytest.raises(ValueError, match="one score a key"):
        _bounded("one_number").score(TEXT)
    flags = "generate", f"--workdir={IMPORTED / 'imported_llama'}"
    assert "below the 5 keys" in cli(*flags, "--config.model.attention.cache_budget=4").refusal
    assert "cache_budget" in cli(*flags, "--config.model.attention.eviction=tova").refusal


@pytest.mark.parametrize("policy", [Eviction, Streaming])
def test_a_users_policy_may_score_by_head(own_registries, policy):
    @register_eviction("value_norm")
    class ValueNorm(policy):
        def score(self, cache):
            return jnp.where(cache.positions == 0, jnp.inf, jnp.linalg.norm(cache.values, axis=-1))

    model, texts = _bounded("value_norm"), [TEXT, TEXT[::-1], TEXT[3:], TEXT[7:]]
    weights = model.attention(TEXT).weights["decoder"][1, :, -1]
    assert weights[:, 0].all() and len({tuple(np.flatnonzero(row)) for row in weights}) > 1
    together = model.score(texts)[0].token_log_probs  # as many rows as heads
    np.testing.assert_allclose(together, model.score(TEXT).token_log_probs, atol=1e-4)


def test_a_part_that_a_policy_would_silently_break_is_refused(own_registries):
    @register_normaliser("talking")
    class TalkingHeads(Softmax):
        def __call__(self, scores, mask, distance):
            return super().__call__(scores + scores.mean(axis=1, keepdims=True), mask, distance)

    with pytest.raises(ValueError, match="all heads must hold the same tokens"):
        _bounded("h2o", model__attention__self_normaliser="talking").score(TEXT)

    @register_mixer("rotates_early")
    class RotatesEarly(SelfAttention):
        def keys_values(self, x, call):
            keys, values = super().keys_values(x, call)
            return rotate(keys, call.positions), values

    with pytest.raises(ValueError, match="Override `rotated` instead"):
        _bounded("streaming", model__decoder__mixers="rotates_early").score(TEXT)
