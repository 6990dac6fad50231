"""Attention on blocks of queries against all keys, in memory that is linear in the length.

It serves the mechanisms that need a query's whole row of scores at once: any normaliser but
softmax, and a `score_mod` that counts or ranks along the row. The backward pass computes each
block again.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from attnlab.attention.dropout import DropoutKey, dropout, flat_indices
from attnlab.attention.heads import Heads, WithExtras, weighted_sum
from attnlab.attention.kernels import blocked
from attnlab.attention.masks import Visibility


def map_query_blocks(
    function: Callable[[PyTree, Visibility], Array], queries: PyTree, visibility: Visibility
) -> Array:
    """Computes `function(queries, visibility)` for a block of queries at a time, if there are many.

    A function that scores its queries against all keys then never holds the whole matrix.

    Args:
        function: returns (batch, heads, query, n) for the queries and the visibility that it gets.
        queries: an array (batch, heads, query, n), or a pytree of them.
    """
    count, size = visibility.query_positions.shape[1], max(blocked.block_size() // 16, 4)
    if not blocked.is_worthwhile(count, visibility.key_segments.shape[-1], visibility.window):
        return function(queries, visibility)

    @jax.checkpoint
    def one_block(first: Array) -> Array:
        # The last block repeats the last query. Zeros instead might have no finite gradient.
        indices = jnp.minimum(first + jnp.arange(size), count - 1)

        def take(x: Array, axis: int) -> Array:
            return x if x.shape[axis] == 1 else jnp.take(x, indices, axis, mode="clip")

        block_visibility = dataclasses.replace(
            visibility,
            query_positions=take(visibility.query_positions, 1),
            query_segments=take(visibility.query_segments, 1),
            allowed=None if visibility.allowed is None else take(visibility.allowed, 1),
            in_order=False,
        )
        return function(jax.tree.map(lambda x: take(x, 2), queries), block_visibility)

    blocks = jax.lax.map(one_block, jnp.arange(0, count, size))
    return jax.lax.collapse(jnp.moveaxis(blocks, 0, 2), 2, 4)[:, :, :count]


def attend(
    weights: Callable[[WithExtras, Visibility], Float[Array, "batch heads query key"]],
    queries: WithExtras,
    values: Heads,
    visibility: Visibility,
    dropout_rate: float,
    dropout_key: DropoutKey,
) -> Heads:
    """Sums the values by `weights(queries, visibility)`. It drops what the plain path drops."""
    key_count = values.shape[2]

    def one_block(block: tuple[WithExtras, Array], block_visibility: Visibility) -> Heads:
        q, row_numbers = block
        indices = row_numbers * key_count + flat_indices((key_count,))
        kept = dropout(weights(q, block_visibility), dropout_rate, dropout_key, indices)
        return weighted_sum(kept, values)

    row_numbers = flat_indices((*queries.vectors.shape[:3], 1))
    return map_query_blocks(one_block, (queries, row_numbers), visibility)
