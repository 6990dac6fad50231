"""Attention in blocks against the plain path, which the other tests hold to the equations."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from attnlab.attention import MultiHeadAttention, Normaliser, Score, make_mixer
from attnlab.attention.core import paths_taken
from attnlab.attention.kernels.blocked import blocks_of, key_block_ranges
from attnlab.attention.masks import Visibility
from attnlab.models.positions import RelativeBias

SEGMENTS = np.repeat([[1, 2, 3, 0], [1, 1, 1, 1], [0, 0, 0, 0]], [5, 20, 9, 3], axis=1)
X = np.float32(np.random.default_rng(0).normal(size=(*SEGMENTS.shape, 16)))


class Distance(Score):
    def __init__(self, query_features, key_features, *, rngs):
        self.sharpness = nnx.Param(jnp.ones(()))

    def __call__(self, queries, keys):
        return -self.sharpness[...] * jnp.abs(queries[..., None, :] - keys[..., None, :, :]).sum(-1)


class ByIndex(Distance):
    """It is not pairwise, which its first parameters hide."""

    def __call__(self, queries, keys):
        return queries @ keys.mT + (self.sharpness[...] - 1) * jnp.arange(keys.shape[-2])


class Sigmoid(Normaliser):
    def __call__(self, scores, mask, distance):
        return jax.nn.sigmoid(scores)


class Sinkhorn(Normaliser):
    """It normalises each key's column too, so a query's weights depend on the other queries."""

    def __call__(self, scores, mask, distance):
        return jax.nn.softmax(jax.nn.log_softmax(scores, axis=-2), axis=-1)


def _results(options, rules, fused):
    """The output, and the gradient by everything."""
    layer = MultiHeadAttention(16, 4, **options, fused=fused, rngs=nnx.Rngs(0))
    visibility = dataclasses.replace(Visibility.within(jnp.array(SEGMENTS)), **rules)

    def run(layer, bias, x):
        keys, values, _ = layer.project(x)
        more = {"position_bias": bias, "dropout_key": jax.random.key(1)}
        return layer.attend_visible(
            x, visibility.query_positions, keys, values, visibility, **more
        )[0]

    def with_gradients(*inputs):
        output, back = jax.vjp(run, *inputs)
        return output, back(inputs[-1])

    with blocks_of(8), paths_taken() as paths:
        results = jax.jit(with_gradients)(layer, RelativeBias(4, 8, 16, False, nnx.Rngs(1)), X)
    return jax.tree.leaves(results), paths


@pytest.mark.parametrize(
    ("options", "rules"),
    [
        ({"key_value_heads": 2, "dropout": 0.3, "sink": True}, {"causal": True}),
        ({"score": "bilinear", "soft_cap": 2.0, "rotary": True}, {"window": 6}),
        ({"score": "mlp"}, {"allowed": np.random.default_rng(0).random((1, 37, 37)) < 0.7}),
        ({"score": Distance}, {"causal": True, "window": 11}),
    ],
)
def test_outputs_and_gradients_equal_the_plain_path(options, rules):
    (got, paths), (wanted, _) = (_results(options, rules, fused) for fused in (True, False))
    assert paths == {"in blocks"}
    for ours, plain in zip(got, wanted, strict=True):
        np.testing.assert_allclose(ours, plain, atol=5e-5, rtol=1e-4, equal_nan=False)


@pytest.mark.parametrize(
    ("options", "rules"),
    [
        ({"score": ByIndex, "key_value_heads": 2, "sink": True}, {"causal": True}),
        ({"normaliser": Sigmoid, "dropout": 0.3}, {"window": 6}),
        (
            {"normaliser": "stick_breaking"},
            {"allowed": np.random.default_rng(0).random((1, 37, 37)) < 0.7},
        ),
    ],
)
def test_a_part_that_reads_whole_rows_gets_them_in_blocks(options, rules):
    (got, paths), (wanted, _) = (_results(options, rules, fused) for fused in (True, False))
    assert paths == {"in blocks of whole rows"}
    for ours, plain in zip(got, wanted, strict=True):
        np.testing.assert_allclose(ours, plain, atol=5e-5, rtol=1e-4, equal_nan=False)


def test_a_part_that_reads_columns_keeps_the_plain_path_with_a_note():
    layer = MultiHeadAttention(16, 4, normaliser=Sinkhorn, rngs=nnx.Rngs(0))
    with blocks_of(8), paths_taken() as paths:
        jax.eval_shape(lambda layer: layer(X), layer)
    assert paths == {"plain, because a query's weights depend on the other queries"}


@pytest.mark.parametrize(
    "rules", [{}, {"causal": True}, {"window": 3}, {"causal": True, "window": 9}]
)
def test_just_the_blocks_that_hold_a_visible_key_are_visited(rules):
    visibility = Visibility.within(jnp.array(SEGMENTS[:1, :36]), **rules)
    needed = np.asarray(visibility.mask()).reshape(9, 4, 9, 4).any(axis=(1, 3))
    visited = [list(range(*own)) for own in np.asarray(key_block_ranges(visibility, 4))]
    assert visited == [np.flatnonzero(row).tolist() for row in needed]
    hidden = dataclasses.replace(visibility, key_segments=0 * visibility.key_segments)
    assert (np.diff(key_block_ranges(hidden, 4)) <= 0).all()


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("name", ["attention", "cope", "stick_breaking", "block_sparse", "kda"])
def test_memory_is_linear_in_the_length(name):
    layer = make_mixer(name, 16, 2, rngs=nnx.Rngs(0))
    gradient = jax.jit(jax.grad(lambda layer, x: layer(x).sum()))
    short, long = (
        gradient.lower(layer, jax.ShapeDtypeStruct((1, n, 16), "float32"))
        .compile()
        .memory_analysis()
        for n in (8192, 32768)
    )
    assert long.temp_size_in_bytes < 4.5 * short.temp_size_in_bytes
    assert short.temp_size_in_bytes < 8192**2 * 4 / 4
