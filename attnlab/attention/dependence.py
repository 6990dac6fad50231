"""Finds out which inputs a user's part of attention reads, by trying it on random arrays.

The part's parameters are drawn at random too, since one that starts at zero could hide a
dependence. The trials run while JAX traces the model, and add nothing to the compiled program.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from attnlab.attention.heads import WithExtras
from attnlab.attention.masks import distances

Tree = TypeVar("Tree")
# From the part's parameters, queries, keys and distances to (batch, heads, query, key).
Part = Callable[[Tree, WithExtras, WithExtras, Array], Array]

_QUERIES, _BLOCK_KEYS, _FEWEST_KEYS, _MOST_KEYS = 24, 26, 96, 4096


def is_pairwise(scores: Part[Tree], parameters: Tree, q: WithExtras, k: WithExtras) -> bool:
    """Tests whether each score depends only on its query and key, as blockwise attention needs.

    Blocks of scores from the far past, the diagonal and the far future are each computed alone,
    and compared with their places in whole rows. The rows are about as long as the real ones, so
    that a rule such as "keep the best 256" shows.
    """
    key_count = min(max(k.vectors.shape[2], _FEWEST_KEYS), _MOST_KEYS)
    with computed_now():
        parameters, q, k, distance = _random_inputs(parameters, q, k, key_count)

        def block_equals_its_place(whole: Array, first_key: int) -> bool:
            rows, columns = slice(_QUERIES // 3, None), slice(first_key, first_key + _BLOCK_KEYS)
            q_block = jax.tree.map(lambda x: x[:, :, rows], q)
            k_block = jax.tree.map(lambda x: x[:, :, columns], k)
            block = scores(parameters, q_block, k_block, distance[:, rows, columns])
            return np.allclose(block, whole[:, :, rows, columns], rtol=1e-3, atol=1e-4)

        first_keys = 0, key_count // 2 - 10, key_count - _BLOCK_KEYS
        try:
            whole = scores(parameters, q, k, distance)
            return all(block_equals_its_place(whole, first_key) for first_key in first_keys)
        except (TypeError, ValueError):  # the part needs square scores, or rows of some length
            return False


def is_rowwise(weights: Part[Tree], parameters: Tree, q: WithExtras, k: WithExtras) -> bool:
    """Tests whether a query's weights are the same without the other queries beside it.

    The first and the last queries are each computed alone, and compared with their rows among all.
    """
    key_count = min(max(k.vectors.shape[2], _FEWEST_KEYS), _MOST_KEYS)
    with computed_now():
        parameters, q, k, distance = _random_inputs(parameters, q, k, key_count)

        def block_equals_its_rows(whole: Array, rows: slice) -> bool:
            q_block = jax.tree.map(lambda x: x[:, :, rows], q)
            block = weights(parameters, q_block, k, distance[:, rows])
            return np.allclose(block, whole[:, :, rows], rtol=1e-3, atol=1e-5 * np.abs(whole).max())

        try:
            whole = weights(parameters, q, k, distance)
            halves = slice(_QUERIES // 2), slice(_QUERIES // 2, None)
            return all(block_equals_its_rows(whole, rows) for rows in halves)
        except (TypeError, ValueError):  # the part needs square scores, or rows of some length
            return False


def mixes_key_heads(weights: Part[Tree], parameters: Tree, q: WithExtras, k: WithExtras) -> bool:
    """Whether the keys of one key-value head change the weights of another, as in talking heads."""
    group_size = q.vectors.shape[1] // k.vectors.shape[1]
    with computed_now():
        parameters, q, k, distance = _random_inputs(parameters, q, k, _FEWEST_KEYS)
        first_head_changed = k._replace(vectors=k.vectors.at[:, 0].multiply(-1))
        before, after = (
            weights(parameters, q, keys, distance)[:, group_size:]
            for keys in (k, first_head_changed)
        )
        return not np.allclose(before, after, atol=1e-6, equal_nan=True)


@contextlib.contextmanager
def computed_now() -> Iterator[None]:
    """Lets a trial compute its results, at full precision, while JAX traces the model."""
    with jax.ensure_compile_time_eval(), jax.default_matmul_precision("highest"):
        yield


def _random_inputs(
    parameters: Tree, q: WithExtras, k: WithExtras, key_count: int
) -> tuple[Tree, WithExtras, WithExtras, Array]:
    """Draws a batch of one row, whose queries stand in the middle of its keys."""
    random = np.random.default_rng(0)

    def draw(like: Array, shape: tuple[int, ...], low: float, high: float) -> Array:
        if jnp.issubdtype(like.dtype, jnp.floating):
            return jnp.asarray(random.uniform(low, high, shape), jnp.float32)
        return jnp.asarray(random.integers(0, 3, shape), like.dtype)

    def tokens(like: WithExtras, count: int) -> WithExtras:
        def resized(x: Array, low: float) -> Array:
            return draw(x, (1, x.shape[1], count, x.shape[3]), low, 1.5)

        # Extras are positive, since a part may take their logarithm or their root.
        extras = {name: resized(x, 0.1) for name, x in like.extras.items()}
        return WithExtras(resized(like.vectors, -1.5), extras)

    parameters = jax.tree.map(
        lambda x: x if callable(x) else draw(x, x.shape, -0.5, 0.5), parameters
    )
    query_positions = key_count // 2 + jnp.arange(_QUERIES)
    distance = distances(query_positions[None], jnp.arange(key_count)[None])
    return parameters, tokens(q, _QUERIES), tokens(k, key_count), distance
