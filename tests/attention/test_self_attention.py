"""What a subclass of SelfAttention gets without code of its own, and mixers in any model."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from attnlab.attention import (
    KeyValueCache,
    MixerContext,
    SelfAttention,
    WindowAttention,
    make_mixer,
    register_mixer,
    visible_keys,
)
from attnlab.attention.core import paths_taken
from attnlab.attention.kernels import fused
from attnlab.attention.kernels.blocked import blocks_of
from attnlab.attention.mixers import MIXERS, initial_states
from attnlab.models.positions import Alibi

SEGMENTS = np.repeat([[1, 2, 3, 0], [1, 1, 1, 1], [0, 0, 0, 0]], [5, 20, 9, 3], axis=1)
X = np.float32(np.random.default_rng(0).normal(size=(*SEGMENTS.shape, 16)))
OPTIONS = {"key_value_heads": 2, "qk_norm": True, "sink": True, "output_gate": True}


class EveryStep(SelfAttention):
    """Has extras of three kinds, reads the layer below, and attends twice."""

    def __init__(self, features, spec, *, rngs):
        super().__init__(features, spec, rngs=rngs)
        self.layer, self.slope = spec.layer, nnx.Param(jnp.full((spec.heads, 1, 1), 0.1))

    def queries(self, x, call):
        q = super().queries(x, call)
        call.extras["sum"] = call.cumsum("sum", jnp.tanh(q[..., :1]))
        return q

    def keys_values(self, x, call):
        k, v = super().keys_values(x, call)
        call.extras["size"] = 1 + jnp.square(k).mean(axis=-1, keepdims=True)  # for fewer heads
        call.extras["third"] = call.positions[:, None, :, None] % 3
        if self.layer:
            v += call.shared["v"]
        call.shared["v"] = v
        return k + call.shift("k", k), v

    def score_mod(self, scores, q, k, distance):
        scores += q["sum"] - k["sum"].mT + jnp.log(k["size"]).mT + self.slope[...] * distance
        return jnp.where(q["third"] == k["third"].mT + 1, -jnp.inf, scores)

    def combine(self, attend, q, k, v):
        (first, weights), (second, _) = attend(q, k, v), attend(-q, k, v)
        return first - second / 2, weights


class EveryStepInAWindow(EveryStep):
    window = 6


def _made(cls, layer=0, **options):
    register_mixer("mine")(cls)
    return make_mixer("mine", 16, 4, layer=layer, **options, rngs=nnx.Rngs(layer))


pytestmark = pytest.mark.usefixtures("own_registries")


@pytest.mark.parametrize("cls", [EveryStep, EveryStepInAWindow])
def test_packing_prefill_and_steps_all_equal_the_full_pass(cls):
    """There are as many rows as heads, so that mixing up those axes would raise no error."""
    mixers = [_made(cls, n, rotary_base=50.0, **OPTIONS) for n in range(2)]
    x, prompts = np.concatenate([X, -X[:1]])[:, :14], np.array([9, 0, 4, 1])

    @jax.jit
    def run(x, segments, positions, states=(None, None)):
        context, after = MixerContext(position_bias=Alibi(4), shared={}), []
        for mixer, state in zip(mixers, states, strict=True):
            mixed = mixer.mix(x, segments, positions, state, context)
            x, after = x + mixed.output, [*after, mixed.state]
        return x, after

    slots, ones, rows = np.tile(np.arange(14), (4, 1)), np.ones((4, 14), int), np.arange(4)
    full = run(x, ones, slots)[0]
    packed = run(x.reshape(1, 56, 16), np.repeat([[1, 2, 3, 4]], 14, 1), slots.reshape(1, 56))[0]
    np.testing.assert_allclose(packed.reshape(full.shape), full, atol=2e-5)

    real, states = slots < prompts[:, None], initial_states(mixers, 4, 14, jnp.float32)
    got, states = run(x, ones * real, slots * real, states)
    np.testing.assert_allclose(got[real], full[real], atol=2e-5)
    for at in prompts + np.arange(5)[:, None]:
        got, states = run(x[rows, at, None], ones[:, :1], at[:, None], states)
        np.testing.assert_allclose(got[:, 0], full[rows, at], atol=2e-5)
    assert states[0]["cache"].capacity == (cls.window or 14)


def test_blockwise_outputs_and_gradients_equal_the_plain_path():
    def results(is_fused):
        def run(mixer, x):
            output, back = jax.vjp(lambda m, x: m(x, SEGMENTS, dropout_key=key), mixer, x)
            return output, back(x)

        mixer, key = _made(EveryStep, dropout=0.2, fused=is_fused, **OPTIONS), jax.random.key(0)
        with blocks_of(8), paths_taken() as paths:
            return jax.tree.leaves(jax.jit(run)(mixer, X)), paths

    (got, paths), (wanted, _) = results(True), results(False)
    assert paths == {"in blocks"}
    for ours, plain in zip(got, wanted, strict=True):
        np.testing.assert_allclose(ours, plain, atol=1e-4, rtol=1e-4, equal_nan=False)


class Contextual(SelfAttention):
    """As in CoPE, a key's position is a sum of gates from that key to the query."""

    def __init__(self, features, spec, *, rngs):
        super().__init__(features, spec, rngs=rngs)
        self.slope = nnx.Param(jnp.zeros(()))  # so a new layer does not show that it reads rows

    def score_mod(self, scores, q, k, distance):
        gates = jax.nn.sigmoid(scores) * (distance <= 0)
        return scores - self.slope[...] * jax.lax.cumsum(gates, scores.ndim - 1, reverse=True)


class BestOfTheFarKeys(Contextual):
    """Keys within 25 positions always count, and of the others only the best three."""

    def score_mod(self, scores, q, k, distance):
        is_far = distance < -25
        third_best = jnp.sort(jnp.where(is_far, scores, -jnp.inf), axis=-1)[..., -3, None]
        return jnp.where(is_far & (scores < third_best), -jnp.inf, scores)


@pytest.mark.parametrize("cls", [Contextual, BestOfTheFarKeys])
def test_a_score_mod_that_reads_whole_rows_is_right_on_long_rows(cls):
    x = np.concatenate([X[:1], X[1:2]], axis=1)
    fast, plain = (_made(cls, fused=is_fused) for is_fused in (True, False))
    with blocks_of(8), paths_taken() as paths:
        fast(x)
    assert paths == {"in blocks of whole rows"}
    fast.slope[...] = plain.slope[...] = 1.0
    with blocks_of(8):
        np.testing.assert_allclose(fast(x), plain(x), atol=1e-5)


def test_a_score_mod_gets_the_keys_of_a_ring_cache_in_order():
    mixer, x = _made(type("Windowed", (Contextual,), {"window": 5})), X[:1, :14]
    mixer.slope[...] = 1.0

    @jax.jit
    def step(*inputs):
        mixed = mixer.mix(*inputs, MixerContext())
        return mixed.output, mixed.state

    state, outputs = mixer.initial_state(1, 14, jnp.float32), []
    for at in range(14):
        output, state = step(x[:, at, None], np.ones((1, 1), int), np.full((1, 1), at), state)
        outputs.append(output)
    np.testing.assert_allclose(np.concatenate(outputs, axis=1), mixer(x), atol=1e-5)


def test_each_call_of_attend_drops_other_weights():
    class Twice(SelfAttention):
        def combine(self, attend, q, k, v):
            (first, weights), (second, _) = attend(q, k, v), attend(q, k, v)
            return first - second, weights

    mixer = _made(Twice, dropout=0.5)
    assert np.abs(mixer(X)).max() < 1e-6 < 0.1 < mixer(X, dropout_key=jax.random.key(0)).std()


def test_a_query_whose_keys_are_all_hidden_reads_nothing():
    class PastOnly(SelfAttention):
        def score_mod(self, scores, q, k, distance):
            return jnp.where(distance < 0, scores, -jnp.inf)

    output = _made(PastOnly)(X)
    assert not output[:, 0].any() and output[:, 1:].all() and np.isfinite(output).all()


@pytest.mark.parametrize(
    ("name", "path"), [("differential", "fused"), ("forgetting", "plain, because the mixer has a")]
)
def test_the_fused_kernel_runs_unless_the_scores_are_changed(monkeypatch, name, path):
    monkeypatch.setattr(fused, "kernel", lambda: "xla")
    mixer = make_mixer(name, 16, 2, rngs=nnx.Rngs(0))
    with paths_taken() as paths:
        rough = jax.tree.map(jnp.bfloat16, mixer)(jnp.bfloat16(X))
    assert paths.pop().startswith(path) and rough.dtype == jnp.bfloat16
    assert np.linalg.norm(np.float32(rough) - mixer(X)) < 0.03 * np.linalg.norm(mixer(X))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda x, call: call.extras.update(a=x), r"call.extras\['a'\] needs the axes"),
        (lambda x, call: call.shift("a", x[:, :, None]), "'a' needs the axes"),
        (lambda x, call: [call.shift("a", x[:, None]), call.cumsum("a", x[:, None])], "Rename"),
    ],
)
def test_a_misused_call_is_explained(step, message):
    class Misusing(SelfAttention):
        def keys_values(self, x, call):
            step(x, call)
            return super().keys_values(x, call)

    with pytest.raises(ValueError, match=message):
        _made(Misusing)(X)


@pytest.mark.parametrize("name", ["attention", "window", "latent", "forgetting"])
def test_a_cache_that_is_run_past_its_capacity_gives_no_number(name):
    mixer, one = make_mixer(name, 16, 2, rngs=nnx.Rngs(0)), jnp.ones((1, 1), int)

    def step(state, at):
        mixed = mixer.mix(X[:1, :1], one, at * one, state, MixerContext())
        return mixed.state, mixed.output

    steps = jax.jit(lambda n: jax.lax.scan(step, mixer.initial_state(1, 3, jnp.float32), n))
    state, outputs = steps(jnp.arange(5))
    assert np.isfinite(outputs[:3]).all() and np.isnan(outputs[3:]).all()  # jit cannot raise
    if name == "attention":
        with pytest.raises(ValueError, match="holds 3 positions"):
            step(state, 5)


def test_so_does_the_cache_of_a_mixer_that_is_written_from_nothing():
    one, new = jnp.ones((1, 1), int), jnp.ones((1, 1, 1, 4))
    step = jax.jit(lambda cache: visible_keys(new, new, one, cache.length[None], cache, True))
    seen = step(KeyValueCache.empty(1, 1, 1, 4))
    assert np.isfinite(seen.values).all() and np.isnan(step(seen.cache).values).all()


def test_a_window_passes_to_a_subclass():
    class Both(MIXERS["differential"], WindowAttention):
        def __init__(self, features, spec, *, rngs):
            super().__init__(features, spec, rngs=rngs)
            self.window = 3

    mixer = _made(Both)
    changed = np.abs(mixer(X) - mixer(jnp.array(X).at[:, 10].add(1))).max(axis=(0, 2)) > 1e-6
    assert np.flatnonzero(changed).tolist() == [10, 11, 12]


# In someone else's model


def test_a_flax_model_learns_with_two_layers_that_share():
    class Theirs(nnx.Module):
        def __init__(self, rngs):
            self.layers = nnx.List(
                make_mixer("shared_kv", 16, 2, layer=n, rngs=rngs) for n in (0, 1)
            )

        def __call__(self, x):
            shared = {}
            for layer in self.layers:
                x += layer(x, shared=shared)
            return x

    model = Theirs(nnx.Rngs(0))
    step = nnx.jit(nnx.value_and_grad(lambda model: jnp.square(model(jnp.array(X))).mean()))
    before, gradients = step(model)
    nnx.update(model, jax.tree.map(lambda x, dx: x - 0.1 * dx, nnx.state(model), gradients))
    assert step(model)[0] < before


@pytest.mark.parametrize("name", ["gated_delta", "block_sparse"])
def test_segments_keep_its_sequences_apart(name):
    mixer = make_mixer(name, 16, 2, **{"size": 3} if "block" in name else {}, rngs=nnx.Rngs(0))
    np.testing.assert_allclose(mixer(X, SEGMENTS)[:1, 5:25], mixer(X[:1, 5:25]), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("nonesuch", {}, "Choose from .*forgetting"),
        ("window", {"sise": 3}, "no setting 'sise'"),
        ("window", {"size": 0}, "at least 1"),
        ("gated_delta", {"decay": "heads"}, "one of"),
        ("value_residual", {"layer": 1}, "reads layer 0"),
    ],
)
def test_make_mixer_refuses(name, settings, message):
    with pytest.raises(ValueError, match=message):
        make_mixer(name, 16, 2, **settings, rngs=nnx.Rngs(0))(X)


@pytest.mark.slow
@pytest.mark.parametrize("first", ["attnlab.attention", "attnlab.mechanisms.sigmoid"])
def test_the_gallery_is_there_whichever_is_imported_first(first):
    code = f"import {first}, attnlab; attnlab.attention.mixers.MIXERS['forgetting']"
    subprocess.run([sys.executable, "-c", code], check=True)
