"""Without a GPU, JAX's own implementation of the same function stands in for cuDNN's.

Splash attention is the real kernel, in Pallas's interpreter.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from attnlab.attention import MultiHeadAttention, ScaledDotScore, Softmax, segment_mask
from attnlab.attention.core import AttentionCore, paths_taken
from attnlab.attention.kernels import fused
from attnlab.attention.masks import Visibility

SEGMENTS = np.array([[1, 1, 1, 2, 2, 3, 0], [0] * 7])  # a packed row of odd length; an empty one


@pytest.fixture
def calls(monkeypatch):
    """Also holds each call to what cuDNN demands."""
    seen, real = [], jax.nn.dot_product_attention

    def strict(queries, keys, values, *, mask=None, **options):
        assert mask is None or mask.shape == (len(queries), 1, queries.shape[1], keys.shape[1])
        assert queries.shape[1] % 2 == keys.shape[1] % 2 == 0
        assert queries.shape[-1] == values.shape[-1] and values.shape[-1] % 8 == 0
        assert queries.dtype == keys.dtype == values.dtype == jnp.bfloat16
        seen.append(mask)
        return real(queries, keys, values, mask=mask, **options)

    monkeypatch.setattr(fused, "kernel", lambda: "xla")
    monkeypatch.setattr(jax.nn, "dot_product_attention", strict)
    return seen


def _layer(dtype=jnp.bfloat16, **options):
    layer = MultiHeadAttention(**{"features": 32, "heads": 4} | options, rngs=nnx.Rngs(0))
    return jax.tree.map(lambda x: x.astype(dtype), layer)


def _inputs(dtype=jnp.bfloat16):
    return jnp.asarray(np.random.default_rng(0).normal(size=(2, 7, 32)), dtype)


@pytest.mark.parametrize(
    "options", [{"heads": 8}, {"score": "dot", "key_value_heads": 2, "rotary": True}]
)
@pytest.mark.parametrize("causal", [False, True])
def test_outputs_and_gradients_equal_the_plain_path(calls, options, causal):
    @jax.jit
    def run(layer, inputs):
        mask = segment_mask(SEGMENTS, SEGMENTS)
        output, back = jax.vjp(lambda x: layer(x, mask=mask, causal=causal).output, inputs)
        return output.astype(jnp.float32), back(inputs)[0].astype(jnp.float32)

    got = run(_layer(**options), _inputs())
    wanted = run(_layer(jnp.float32, **options, fused=False), _inputs(jnp.float32))
    assert len(calls) == 1
    for rough, exact in zip(got, wanted, strict=True):
        assert np.linalg.norm(rough - exact) < 0.04 * np.linalg.norm(exact)
        assert not rough[SEGMENTS == 0].any()


@pytest.mark.parametrize(
    ("options", "call", "reason"),
    [
        ({}, {}, "fused (cuDNN, without a mask)"),
        ({}, {"mask": np.ones((1, 7, 7), bool)}, "fused (cuDNN)"),
        ({"dropout": 0.1}, {}, "fused"),
        ({"dropout": 0.1}, {"dropout_key": 0}, "dropout"),
        ({"fused": False}, {}, "turned off"),
        ({"score": "bilinear"}, {}, "score"),
        ({"head_features": 136}, {}, "over 128"),
        ({"dtype": jnp.float32}, {}, "dtype"),
        ({}, {"bias": np.zeros((1, 1, 7, 7))}, "bias"),
    ],
)
def test_the_path_is_chosen_and_named(calls, options, call, reason):
    call = {"dropout_key": jax.random.key(0)} if "dropout_key" in call else call
    layer, inputs = _layer(**options), _inputs(options.get("dtype", jnp.bfloat16))
    with paths_taken() as paths:
        jax.eval_shape(lambda: layer(inputs, **call))
    (path,) = paths
    assert reason in path
    assert bool(calls) == path.startswith("fused")


def _assert_equals_the_plain_path(visibility):
    (batch, length), random = visibility.key_segments.shape, np.random.default_rng(0)
    arrays = [random.normal(size=(batch, heads, length, 16)) for heads in (2, 1, 1)]

    def run(dtype, is_fused):
        core = AttentionCore(ScaledDotScore(16, 16, rngs=None), Softmax(rngs=None), fused=is_fused)
        own = [jnp.asarray(x, dtype) for x in arrays]
        heads, back = jax.vjp(lambda *x: core.attend(*x, visibility)[0], *own)
        return [x.astype(jnp.float32) for x in (heads, *back(heads))]

    with paths_taken() as paths:
        got = jax.jit(lambda: run(jnp.bfloat16, True))()
    for rough, exact in zip(got, jax.jit(lambda: run(jnp.float32, False))(), strict=True):
        assert np.linalg.norm(rough - exact) < 0.02 * np.linalg.norm(exact)
    return paths


@pytest.mark.parametrize("rules", [{}, {"causal": True}, {"causal": True, "window": 3}])
def test_cudnn_needs_no_mask_for_padding_causality_and_a_window(calls, rules):
    padded = jnp.array([[1] * 7, [1] * 4 + [0] * 3, [0] * 7])
    _assert_equals_the_plain_path(Visibility.within(padded, packed=False, **rules))
    assert calls == [None]


@pytest.mark.parametrize("rules", [{"causal": True}, {"window": 40}])
def test_splash_attention(monkeypatch, rules):
    monkeypatch.setattr(fused, "kernel", lambda: "splash")
    monkeypatch.setattr(fused, "_SPLASH_BLOCK", 128)
    segments = np.repeat([[1, 2, 0], [1, 1, 1]], [70, 180, 9], axis=1)
    paths = _assert_equals_the_plain_path(Visibility.within(jnp.array(segments), **rules))
    assert paths == {"fused (splash attention)"}
