"""The heads axis, and the place where each head's output can be read, removed or replaced."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, Shaped

Heads = Float[Array, "batch heads length head_features"]
Extras = dict[str, Shaped[Array, "batch #heads length features"]]


class WithExtras(NamedTuple):
    """Queries or keys, and the arrays that travel with them. Axis 2 is always the length."""

    vectors: Heads
    extras: Extras


class HeadOutputs(nnx.Module):
    """Passes the outputs of `count` heads on as they are, unless an analysis intervenes.

    A mixer that sends its heads through one of these works with `--without_heads`, `attnlab heads`
    and patching.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        # A head's output is multiplied by its entry, so 0 removes the head.
        self.keep: Float[Array, "heads"] | None = nnx.data(None)
        # The patch replaces the outputs wherever it is not NaN.
        self.patch: Float[Array, "heads positions features"] | None = nnx.data(None)
        # The perturbation is added to the outputs, so that an analysis can differentiate by it.
        self.perturbation: Float[Array, "heads positions features"] | None = nnx.data(None)
        # The observer is called with the outputs and their positions.
        self.observe: Callable[[Heads, Array], None] | None = nnx.data(None)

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
    """Lays the query heads of each key head end to end, so that the keys are never copied."""
    return x.reshape(len(x), key_heads, -1, x.shape[-1])


def weighted_sum(weights: Float[Array, "batch heads query key"], values: Heads) -> Heads:
    """Sums the values by the weights. Several heads of weights may share a head of values."""
    sums = grouped(weights.astype(values.dtype), values.shape[1]) @ values
    return sums.reshape(*weights.shape[:3], -1)


def join_heads(heads: Heads) -> Float[Array, "batch length heads*head_features"]:
    return heads.swapaxes(1, 2).reshape(len(heads), heads.shape[2], -1)
