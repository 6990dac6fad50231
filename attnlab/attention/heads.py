"""The heads axis, and the place where each head's output can be read, removed or replaced."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, Shaped

Heads = Float[Array, "batch heads length head_features"]
Extras = dict[str, Shaped[Array, "batch #heads length features"]]


class WithExtras(NamedTuple):
    """Queries or keys, and the arrays that travel with them. In all, the length is axis 2."""

    vectors: Heads
    extras: Extras


class HeadOutputs(nnx.Module):
    """Passes the outputs of `count` heads on as they are, unless an analysis intervenes.

    A mixer that sends its heads through one of these works with `--without_heads`, `attnlab heads`
    and patching.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self.keep: Any = nnx.data(None)  # (heads,): 0 removes a head
        self.patch: Any = nnx.data(None)  # (heads, positions, features): NaN where there is none
        self.perturbation: Any = nnx.data(None)  # as `patch`, and added: a gradient is taken by it
        self.observe: Any = nnx.data(None)  # is called with the outputs and their positions

    def __call__(self, heads: Heads, positions: Int[Array, "#batch length"]) -> Heads:
        def at_positions(x: Array, elsewhere: float) -> Heads:
            taken = jnp.take(x, positions, axis=1, fill_value=elsewhere)
            return taken.swapaxes(0, 1).astype(heads.dtype)

        if self.keep is not None:
            heads *= self.keep.astype(heads.dtype)[:, None, None]
        if self.patch is not None:
            patch = at_positions(self.patch, jnp.nan)
            heads = jnp.where(jnp.isnan(patch), heads, patch)
        if self.perturbation is not None:
            heads += at_positions(self.perturbation, 0)
        if self.observe is not None:
            self.observe(heads, positions)
        return heads


def split_heads(x: Float[Array, "batch length heads*head_features"], head_features: int) -> Heads:
    return x.reshape(*x.shape[:2], -1, head_features).swapaxes(1, 2)


def grouped(x: Heads, key_heads: int) -> Float[Array, "batch key_heads group*length features"]:
    """Query heads that share a key head, laid end to end, so that its keys are never copied."""
    return x.reshape(len(x), key_heads, -1, x.shape[-1])


def weighted_sum(weights: Float[Array, "batch heads query key"], values: Heads) -> Heads:
    """There may be fewer heads of values than of weights."""
    sums = grouped(weights.astype(values.dtype), values.shape[1]) @ values
    return sums.reshape(*weights.shape[:3], -1)


def join_heads(heads: Heads) -> Float[Array, "batch length heads*head_features"]:
    return heads.swapaxes(1, 2).reshape(len(heads), heads.shape[2], -1)
