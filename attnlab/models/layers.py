"""Small layers, and loops over positions, that several families use."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PyTree

from attnlab.attention.dropout import DropoutKey, dropout
from attnlab.attention.kernels.matmul import Linear

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": jax.nn.relu,
    "gelu": jax.nn.gelu,  # the tanh approximation
    "exact_gelu": partial(jax.nn.gelu, approximate=False),
    "silu": jax.nn.silu,
}


class Resize(nnx.Module):
    """A linear map between two sizes, or nothing if they are equal."""

    def __init__(self, in_features: int, out_features: int, *, rngs: nnx.Rngs) -> None:
        differ = in_features != out_features
        self.linear = Linear(in_features, out_features, rngs=rngs) if differ else None

    def __call__(self, inputs: Array) -> Array:
        return inputs if self.linear is None else self.linear(inputs)


class FeedForward(nnx.Module):
    """y = W_2 f(W_1 x), or, gated, y = W_2 (f(W_1 x) * W_g x)"""

    def __init__(
        self, features: int, hidden: int, activation: str, gated: bool, bias: bool, rngs: nnx.Rngs
    ) -> None:
        self.activation = activation
        self.expand = Linear(features, hidden, use_bias=bias, rngs=rngs)
        self.gate = Linear(features, hidden, use_bias=bias, rngs=rngs) if gated else None
        self.contract = Linear(hidden, features, use_bias=bias, rngs=rngs)

    def __call__(self, inputs: Array, rate: float = 0.0, dropout_key: DropoutKey = None) -> Array:
        """Applies the net, with dropout at `rate` on the hidden units."""
        hidden = ACTIVATIONS[self.activation](self.expand(inputs))
        hidden = hidden if self.gate is None else hidden * self.gate(inputs)
        return self.contract(dropout(hidden, rate, dropout_key))


def mean_of_real(
    states: Float[Array, "batch length features"], segments: Int[Array, "batch length"]
) -> Float[Array, "batch features"]:
    """Returns the mean over each row's real positions, and zeros for an empty row."""
    real = (segments != 0)[..., None]
    total = jnp.sum(states, axis=1, where=real, dtype=jnp.float32)
    return (total / jnp.maximum(real.sum(axis=1), 1)).astype(states.dtype)


def scan(
    advance: Callable[[PyTree, PyTree], tuple[PyTree, PyTree]],
    first: PyTree,
    steps: PyTree,
    remat: bool,
    reverse: bool = False,
) -> tuple[PyTree, PyTree]:
    """Runs `jax.lax.scan`, and saves only each step's state and matrix products for the gradient.

    The rest is computed again, which compiles sooner. With `remat`, only the state is saved.
    """
    policy = None if remat else jax.checkpoint_policies.dots_saveable
    advance = jax.checkpoint(advance, prevent_cse=False, policy=policy)
    return jax.lax.scan(advance, first, steps, reverse=reverse)
