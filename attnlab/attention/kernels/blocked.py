"""Blockwise softmax attention, for any score, in memory that is linear in the length.

This is the algorithm of FlashAttention (Dao et al., 2022) in plain JAX. The forward pass keeps a
running maximum and sum for each query (an online softmax), and the backward pass computes each
block's scores again. Both skip the blocks that are wholly hidden.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from attnlab.attention.dropout import DropoutKey, dropout, flat_indices
from attnlab.attention.heads import Heads, WithExtras, grouped
from attnlab.attention.masks import HIDDEN_SCORE, Visibility

LogSums = Float[Array, "batch heads query"]
_size: contextvars.ContextVar[int] = contextvars.ContextVar("size")
_dot = partial(jnp.einsum, preferred_element_type=jnp.float32)


def block_size(window: int = 0) -> int:
    """Returns the side of a block. A narrow window gets smaller blocks, with fewer hidden keys."""
    size = _size.get(512 if jax.default_backend() == "cpu" else 1024)
    return size // 2 if 0 < window < size else size


@contextlib.contextmanager
def blocks_of(size: int) -> Iterator[None]:
    """Sets the block size for what is traced inside, so that a check's short rows use blocks."""
    token = _size.set(size)
    try:
        yield
    finally:
        _size.reset(token)


def is_worthwhile(queries: int, keys: int, window: int) -> bool:
    return min(queries, keys) >= 4 * block_size(window)


class _Plan(NamedTuple):
    """The parts of blockwise attention that are fixed when it is traced."""

    scores: Callable[..., Array]  # a function of (queries, keys, distance, *params)
    size: int
    rate: float
    counts: tuple[int, int]  # the numbers of queries and of keys, before padding

    def block(self, arrays: PyTree, index: Array, axis: int = 2) -> PyTree:
        cut = partial(jax.lax.dynamic_slice_in_dim, start_index=index * self.size, axis=axis)
        return jax.tree.map(
            lambda x: x if x.shape[axis] == 1 else cut(x, slice_size=self.size), arrays
        )

    def masked_scores(
        self,
        visibility: Visibility,
        i: Array,
        j: Array,
        q: WithExtras,
        k: WithExtras,
        params: PyTree,
    ) -> Array:
        block_visibility = _along_axes(
            visibility, partial(self.block, index=i), partial(self.block, index=j)
        )
        scores = self.scores(q, k, block_visibility.distance(), *params).astype(jnp.float32)
        return jnp.where(block_visibility.mask()[:, None], scores, HIDDEN_SCORE)

    def drop(self, weights: Array, i: Array, j: Array, key: DropoutKey) -> Array:
        """Applies dropout to block (i, j). It drops the same weights as the plain path does."""
        rows, columns = (jnp.uint32(n * self.size + jnp.arange(self.size)) for n in (i, j))
        rows += flat_indices(weights.shape[:2])[..., None] * self.counts[0]
        return dropout(weights, self.rate, key, rows[..., None] * self.counts[1] + columns)


def attend(
    scores: Callable[[WithExtras, WithExtras, Array], Array],
    queries: WithExtras,
    keys: WithExtras,
    values: Heads,
    visibility: Visibility,
    dropout_rate: float,
    dropout_key: DropoutKey,
    is_product: bool,
) -> tuple[Heads, LogSums]:
    """Returns softmax(scores(queries, keys, distance)) values, and the log of its denominator.

    Gradients also reach the parameters that `scores` closes over. A score that is not a matrix
    product may hold a vector for each pair of query and key, so it gets smaller blocks.
    """
    size, counts = block_size(visibility.window), (queries.vectors.shape[2], values.shape[2])
    size = size if is_product else max(size // 4, 2)

    def pad(x: Array, axis: int = 2, mode: str = "constant") -> Array:
        padding = -x.shape[axis] % size if x.shape[axis] > 1 else 0
        return jnp.pad(x, [(0, padding if index == axis else 0) for index in range(x.ndim)], mode)

    # Extras are padded with real values: at 0, `scores` might have no finite gradient.
    queries, keys = (
        WithExtras(pad(x.vectors), jax.tree.map(partial(pad, mode="edge"), x.extras))
        for x in (queries, keys)
    )
    values = pad(values)
    visibility = _along_axes(visibility, pad, pad)
    rows = max(len(visibility.query_positions), len(visibility.key_positions))
    first = jax.tree.map(lambda x: x[:, :, :size], (queries, keys))
    example = *first, jnp.zeros((rows, size, size), jnp.int32)
    # A fresh function, since JAX remembers what it has traced for one that it knows.
    scores, params = jax.closure_convert(lambda *arrays: scores(*arrays), *example)
    plan = _Plan(scores, size, dropout_rate, counts)
    heads, log_sums = _attend(plan, queries, keys, values, params, visibility, dropout_key)
    return heads[:, :, : counts[0]], log_sums[:, :, : counts[0]]


def _along_axes(
    visibility: Visibility, on_queries: Callable[..., Array], on_keys: Callable[..., Array]
) -> Visibility:
    allowed = visibility.allowed
    return dataclasses.replace(
        visibility,
        query_positions=on_queries(visibility.query_positions, axis=1),
        key_positions=on_keys(visibility.key_positions, axis=1),
        query_segments=on_queries(visibility.query_segments, axis=1),
        key_segments=on_keys(visibility.key_segments, axis=1),
        allowed=allowed if allowed is None else on_keys(on_queries(allowed, axis=1), axis=2),
    )


def key_block_ranges(visibility: Visibility, size: int) -> Int[Array, "query_blocks 2"]:
    """Returns the range of key blocks that each block of queries may see."""

    def bounds(x: Array, segments: Array, axis: int) -> tuple[Array, Array]:
        """Returns the least and the greatest real value in each block, as (batch, query, key)."""
        blocks = (y.reshape(len(y), -1, size) for y in jnp.broadcast_arrays(x, segments))
        x, segments = (jnp.expand_dims(y, 3 - axis) for y in blocks)
        real = segments != 0
        return x.min(-1, where=real, initial=2**29), x.max(-1, where=real, initial=-(2**29))

    queries, keys = visibility.query_segments, visibility.key_segments
    (q_low, q_high), (k_low, k_high) = bounds(queries, queries, 1), bounds(keys, keys, 2)
    seen = (k_low <= q_high) & (q_low <= k_high)
    q_low, q_high = bounds(visibility.query_positions, queries, 1)
    k_low, k_high = bounds(visibility.key_positions, keys, 2)
    if visibility.causal:
        seen &= k_low <= q_high
    if visibility.window:
        seen &= (k_low - q_high < visibility.window) & (q_low - k_high < visibility.window)
    seen, numbers = seen.any(axis=0), jnp.arange(seen.shape[-1])
    first = jnp.where(seen, numbers, len(numbers)).min(axis=1)
    return jnp.stack([first, jnp.where(seen, numbers + 1, 0).max(axis=1)], axis=1)


def _joined(blocks: Array) -> Array:
    """Reshapes (blocks, batch, heads, size, ...) to (batch, heads, length, ...)."""
    return jnp.moveaxis(blocks, 0, 2).reshape(*blocks.shape[1:3], -1, *blocks.shape[4:])


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(
    plan: _Plan,
    queries: WithExtras,
    keys: WithExtras,
    values: Heads,
    params: PyTree,
    visibility: Visibility,
    key: DropoutKey,
) -> tuple[Heads, LogSums]:
    ranges = key_block_ranges(visibility, plan.size)
    in_groups = partial(grouped, key_heads=values.shape[1])

    def query_block(i: Array) -> tuple[Heads, LogSums]:
        q = plan.block(queries, i)

        def add_keys(j: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            top, total, heads = sums
            scores = plan.masked_scores(visibility, i, j, q, plan.block(keys, j), params)
            new_top = jnp.maximum(top, scores.max(axis=-1, keepdims=True))
            exps, rescale = jnp.exp(scores - new_top), jnp.exp(top - new_top)
            kept = in_groups(plan.drop(exps, i, j, key).astype(values.dtype))
            more = _dot("bhqk,bhkf->bhqf", kept, plan.block(values, j)).reshape(heads.shape)
            return new_top, rescale * total + exps.sum(-1, keepdims=True), rescale * heads + more

        # The maximum starts above the hidden keys' score, so that their exponentials are 0.
        zeros = jnp.zeros((*q.vectors.shape[:3], 1), jnp.float32)
        first = zeros + HIDDEN_SCORE / 2, zeros, zeros.repeat(values.shape[-1], axis=-1)
        top, total, heads = jax.lax.fori_loop(ranges[i, 0], ranges[i, 1], add_keys, first)
        total = jnp.maximum(total, 1)  # it is less only where all keys are hidden
        return heads / total, (top + jnp.log(total))[..., 0]

    return jax.tree.map(_joined, jax.lax.map(query_block, jnp.arange(len(ranges))))


def _forward(plan: _Plan, *inputs: PyTree) -> PyTree:
    return (outputs := _attend(plan, *inputs)), (inputs, outputs)


def _backward(plan: _Plan, saved: PyTree, d_outputs: tuple[Heads, LogSums]) -> PyTree:
    """Computes the gradients block by block. `dx` names the loss's gradient by x.

    With the weights p, d_scores = p (dp - sum over keys of p dp).
    """
    (queries, keys, values, params, visibility, key), (heads, log_sums) = saved
    ranges = key_block_ranges(visibility, plan.size)
    in_groups = partial(grouped, key_heads=values.shape[1])
    d_heads, d_log_sums = d_outputs
    means = jnp.sum(d_heads * heads, axis=-1) - d_log_sums
    d_heads = d_heads.astype(values.dtype)

    def add_at(totals: PyTree, j: Array, parts: PyTree) -> PyTree:
        write = partial(jax.lax.dynamic_update_slice_in_dim, start_index=j * plan.size, axis=2)
        return jax.tree.map(write, totals, _add(plan.block(totals, j), parts))

    def query_block(totals: PyTree, i: Array) -> tuple[PyTree, WithExtras]:
        q, dh, log_sum, mean = plan.block((queries, d_heads, log_sums, means), i)

        def add_keys(j: Array, sums: PyTree) -> PyTree:
            dq, (dk, dv, d_params) = sums
            score = partial(plan.masked_scores, visibility, i, j)
            scores, back = jax.vjp(score, q, plan.block(keys, j), params)
            p = jnp.exp(scores - log_sum[..., None])
            dp = _dot("bhqf,bhkf->bhqk", in_groups(dh), plan.block(values, j)).reshape(p.shape)
            more_q, more_k, more = back(p * (plan.drop(dp, i, j, key) - mean[..., None]))
            kept = in_groups(plan.drop(p, i, j, key).astype(values.dtype))
            more_v = _dot("bhqk,bhqf->bhkf", kept, in_groups(dh))
            dk, dv = add_at((dk, dv), j, (more_k, more_v))
            return _add(dq, more_q), (dk, dv, _add(d_params, more))

        dq, totals = jax.lax.fori_loop(ranges[i, 0], ranges[i, 1], add_keys, (_zeros(q), totals))
        return totals, dq

    totals, dq = jax.lax.scan(query_block, _zeros((keys, values, params)), jnp.arange(len(ranges)))

    def typed(dx: Array, x: Array) -> Array | None:
        return dx.astype(x.dtype) if jnp.issubdtype(x.dtype, jnp.floating) else None

    gradients = jax.tree.map(_joined, dq), *totals
    return *jax.tree.map(typed, gradients, (queries, keys, values, params)), None, None


def _add(totals: PyTree, parts: PyTree) -> PyTree:
    """Adds gradients. It skips those of integer extras, which have the empty type float0."""
    return jax.tree.map(lambda a, b: a if b.dtype == jax.dtypes.float0 else a + b, totals, parts)


def _zeros(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), tree)


_attend.defvjp(_forward, _backward)
