"""What a user's own recurrence gets from `LinearAttention`, `call.convolve` and `call.scan`."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from attnlab import conformance
from attnlab.attention import (
    LinearAttention,
    MixerContext,
    SelfAttention,
    Write,
    linear,
    make_mixer,
    register_mixer,
    spans,
)
from attnlab.attention.call import Call, positions_in
from attnlab.attention.kernels.recurrence import read_in_a_loop, read_in_chunks

# The first row packs three sequences, and is longer than one of the kernel's spans.
SEGMENTS = jnp.array(np.repeat([[1, 2, 3, 0], [1, 1, 0, 0]], [5, 70, 62, 4], axis=1))
LENGTH = SEGMENTS.shape[1]


def _random(*shape, seed=0):
    return np.float32(np.random.default_rng(seed).normal(size=shape))


def _call(segments=SEGMENTS, state=None, start=0):
    return Call(segments, start + positions_in(segments), state, {}, True, capacity=0)


def _sequences():
    """Yields each sequence's row, and its slots in that row."""
    for row, number in itertools.product(range(2), range(1, 4)):
        if len(slots := np.flatnonzero(SEGMENTS[row] == number)):
            yield row, slots


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("decays", "erases", "key_heads"),
    [((4, None), (True, False), 4), ((1,), (False,), 2), ((None, 1, 4), (True,) * 3, 1)],
)
def test_chunks_and_the_loop_follow_the_rule(decays, erases, key_heads):
    seeds = itertools.count()

    def draw(heads, size):
        return 0.4 * _random(2, heads, LENGTH, size, seed=next(seeds))

    queries = draw(key_heads, 4)
    writes = [
        Write(
            draw(key_heads, 4),
            draw(4, 3),
            -np.abs(draw(4, decay)) if decay else None,
            draw(4, 4) if has_erase else None,
        )
        for decay, has_erase in zip(decays, erases, strict=True)
    ]
    wanted = np.zeros((2, 4, LENGTH, 3))
    for (row, slots), head in itertools.product(_sequences(), range(4)):
        s, key_head = np.zeros((4, 3)), head * key_heads // 4
        for t in slots:
            for k, v, g, erase in writes:
                s = s if g is None else np.exp(g[row, head, t, :, None]) * s
                erased = 0 if erase is None else s.T @ erase[row, head, t]
                s = s + np.outer(k[row, key_head, t], v[row, head, t] - erased)
            wanted[row, head, t] = s.T @ queries[row, key_head, t] / 2

    def with_gradients(read):
        first = jnp.zeros((2, 4, 4, 3))
        results, back = jax.vjp(lambda *x: read(*x, first, SEGMENTS), queries, writes)
        return results, back(jax.tree.map(jnp.cos, results))

    chunks, loop = (
        jax.jit(with_gradients, static_argnums=0)(read) for read in (read_in_chunks, read_in_a_loop)
    )
    np.testing.assert_allclose(chunks[0][0], wanted, atol=1e-5)
    for got, exact in zip(*map(jax.tree.leaves, (chunks, loop)), strict=True):
        np.testing.assert_allclose(got, exact, atol=1e-4, equal_nan=False)


def _in_pieces(function, x):
    """Feeds the first 9 tokens of a row as a padded prefill, and then one at a time."""
    call = _call(jnp.array([[1] * 6 + [0] * 2]), {})
    outputs = [function(call, x[:, :, :8])[:, :, :6]]
    for t in range(6, 9):
        call = _call(jnp.ones((1, 1), int), call.state, t)
        outputs.append(function(call, x[:, :, t : t + 1]))
    return np.concatenate(outputs, axis=2)


@pytest.mark.parametrize("shape", [(3, 5), (3, 2, 5)])
def test_a_convolution_restarts_in_each_sequence_and_decodes(shape):
    x, taps = _random(2, 2, LENGTH, 5), _random(*shape, seed=1)
    got = np.asarray(_call().convolve("x", x, taps))
    for (row, slots), head, n in itertools.product(_sequences(), range(2), range(5)):
        kernel = np.broadcast_to(taps.reshape(3, -1, 5), (3, 2, 5))[::-1, head, n]
        wanted = np.convolve(x[row, head, slots, n], kernel)[: len(slots)]
        np.testing.assert_allclose(got[row, head, slots, n], wanted, atol=1e-5)
    decoded = _in_pieces(lambda call, x: call.convolve("x", x, taps), x[1:])
    np.testing.assert_allclose(decoded, got[1:, :, :9], atol=1e-5)


def test_a_scan_restarts_in_each_sequence_and_decodes():
    def scan(call, x):
        return call.scan("x", lambda s, x: (jnp.tanh(s + x), s * x), jnp.ones((1, 1, 1)), x)

    x = _random(2, 2, LENGTH, 5)
    got = np.asarray(jax.jit(lambda x: scan(_call(), x))(x))
    for row, slots in _sequences():
        s = 1
        for t in slots:
            np.testing.assert_allclose(got[row, :, t], s * x[row, :, t], atol=1e-5)
            s = np.tanh(s + x[row, :, t])
    np.testing.assert_allclose(_in_pieces(scan, x[1:]), got[1:, :, :9], atol=1e-5)


class ChannelErase(LinearAttention):
    def __init__(self, features, spec, *, rngs):
        super().__init__(features, spec, rngs=rngs)
        self.erase = nnx.Linear(features, spec.heads * self.key_size, rngs=rngs)

    def writes(self, x, call):
        write = super().writes(x, call)
        return write._replace(erase=jax.nn.sigmoid(self.split_heads(self.erase(x))) * write.key)


class Squashed(LinearAttention):
    """Its state passes through a tanh, which no `Write` can say."""

    def recurrence(self, queries, writes, call):
        def step(s, token):
            q, k, v = token
            s = jnp.tanh(s + k[..., None] * v[..., None, :])
            return s, jnp.einsum("bhkv,bhk->bhv", s, q)

        first = jnp.zeros((1, 1, self.key_size, self.value_size))
        return call.scan("state", step, first, (queries, writes[0].key, writes[0].value))


class ConvolvedKeys(SelfAttention):
    def __init__(self, features, spec, *, rngs):
        super().__init__(features, spec, rngs=rngs)
        self.taps = nnx.Param(jnp.full((3, self.head_features), 0.5))

    def keys_values(self, x, call):
        keys, values = super().keys_values(x, call)
        return call.convolve("keys", keys, self.taps), values


@pytest.mark.slow
@pytest.mark.parametrize("mixer", [ChannelErase, Squashed, ConvolvedKeys])
def test_a_subclass_gets_all_the_bookkeeping(own_registries, mixer):
    register_mixer("mine")(mixer)
    cases = [case for case in conformance.cases("mine") if case.model.endswith("rotary")]
    outcomes = {case.check: case.run() for case in cases}
    outcomes.pop("blocks_equal_the_plain_path")
    assert set(outcomes.values()) == {"passed"}


@pytest.mark.parametrize("mixer", [ChannelErase, Squashed])
def test_an_encoder_reads_both_ways_within_each_sequence(own_registries, mixer):
    register_mixer("mine")(mixer)
    layer, x = make_mixer("mine", 8, 2, causal=False, rngs=nnx.Rngs(0)), _random(1, 12, 8)
    segments = jnp.array([[1] * 4 + [2] * 6 + [0] * 2])
    usual, changed = (layer(y, segments)[0, :10] for y in (x, x + (np.arange(12) == 7)[:, None]))
    assert (np.abs(usual - changed).max(axis=1) > 1e-6).tolist() == [False] * 4 + [True] * 6
    np.testing.assert_allclose(usual[4:], layer(x[:, 4:10])[0], atol=1e-5)


def test_the_weights_shown_give_what_the_heads_read(own_registries):
    @register_mixer("mine")
    class Bare(ChannelErase):
        def read_out(self, heads, x, call):
            call.shared["read"] = heads, call.values
            return heads

    layer, shared = make_mixer("mine", 8, 2, rngs=nnx.Rngs(0)), {}
    tokens = jnp.ones((1, 9), int), jnp.arange(9)[None]
    weights = layer.mix(_random(1, 9, 8), *tokens, None, MixerContext(shared=shared)).weights
    heads, values = shared["read"]
    np.testing.assert_allclose(weights @ values, heads, atol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: w._replace(key=w.key.swapaxes(1, 2)), "Write.key needs the axes"),
        (lambda w: w._replace(value=w.value[:, :1]), "Write.value needs the axes"),
        (lambda w: w._replace(value=w.value[..., :3]), "Write.value has 3 features"),
        (lambda w: w._replace(log_decay=w.log_decay[..., 0]), "here (1, 2, 7, 1 or 4)"),
        (lambda w: [w, w._replace(erase=w.log_decay)], "In write 1, Write.erase needs"),
        (lambda w: tuple(w), "must return a Write or a list of them, not tuple"),
        (lambda w: None, "not NoneType"),
    ],
)
def test_a_wrong_write_is_named(own_registries, change, message):
    @register_mixer("mine")
    class Wrong(LinearAttention):
        def writes(self, x, call):
            return change(super().writes(x, call))

    layer = nnx.eval_shape(lambda: make_mixer("mine", 8, 2, rngs=nnx.Rngs(0)))
    with pytest.raises(ValueError, match=re.escape(message)):
        jax.eval_shape(lambda layer: layer(jnp.ones((1, 7, 8))), layer)


class PadsByItself(LinearAttention):
    """It looks back without `call`, so a span would begin with zeros."""

    def queries(self, x, call):
        return super().queries(jnp.pad(x, [(0, 0), (20, 0), (0, 0)])[:, :-20], call)


class SharesATotal(LinearAttention):
    def queries(self, x, call):
        below, call.shared["total"] = call.shared.get("total", 0), x.sum()
        return super().queries(x + 1e-3 * below, call)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("mixer", "has_spans"),
    [
        ("rwkv7", True),
        (PadsByItself, False),
        (ChannelErase, True),
        (Squashed, True),
        (SharesATotal, False),
        ("mamba2", True),
        ("delta_product", True),
    ],
)
def test_long_rows_go_in_spans_only_if_that_changes_nothing(
    own_registries, monkeypatch, mixer, has_spans
):
    name = mixer if isinstance(mixer, str) else register_mixer("mine")(mixer) and "mine"
    layers = [make_mixer(name, 8, 2, layer=n, rngs=nnx.Rngs(n)) for n in range(2)]
    layers = jax.tree.map(lambda x: x + 0.1 * _random(*x.shape), layers)
    # Sequences begin at a span's first token, at its second, and just before its end.
    segments = jnp.array(
        np.repeat([[1, 2, 3, 4, 0], [1, 1, 1, 0, 0]], [128, 1, 126, 40, 5], axis=1)
    )
    x, spanned = _random(2, 300, 8), []

    def results():
        def run(layers, x):
            context = MixerContext(shared={})
            for layer in layers:
                mixed = layer.mix(x, segments, positions_in(segments), None, context)
                x += mixed.output * (segments != 0)[..., None]
            return x, mixed.weights

        def with_gradients(layers, x):
            output, back, weights = jax.vjp(run, layers, x, has_aux=True)
            return output, weights, back(x)

        return jax.tree.leaves(jax.jit(with_gradients)(layers, x))

    def noting(*arguments):
        spanned.append(True)
        return spans.read_in_spans(*arguments)

    monkeypatch.setattr(linear, "read_in_spans", noting)
    got = results()
    assert len(spanned) == 2 * has_spans
    monkeypatch.setattr(linear, "goes_in_spans", lambda *_: False)
    for ours, whole in zip(got, results(), strict=True):
        np.testing.assert_allclose(ours, whole, atol=2e-4 * np.abs(whole).max(), equal_nan=False)


def test_a_long_prefill_leaves_the_state_that_steps_would():
    layer, x = make_mixer("gated_delta", 8, 2, rngs=nnx.Rngs(0)), _random(2, 300, 8)
    segments = jnp.int32(np.arange(300) < np.array([[299], [100]]))

    @jax.jit
    def next_outputs(layer):
        first, context = layer.initial_state(2, 300, jnp.float32), MixerContext()
        state = layer.mix(x, segments, jnp.arange(300)[None], first, context).state
        ends = segments.sum(axis=1, keepdims=True)
        next_x = jnp.take_along_axis(x, ends[..., None], axis=1)
        return layer.mix(next_x, segments[:, :1], ends, state, context).output[:, 0]

    np.testing.assert_allclose(
        next_outputs(layer), np.asarray(layer(x))[[0, 1], [299, 100]], atol=1e-4
    )
