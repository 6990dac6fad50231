"""Recurrent cells.

A cell's input projection stands apart from its step, so that it can be one large product before
the loop. Flax's cells keep it inside.
"""

from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from attnlab.attention.linear import Linear

# (h,) or (h, c): the output comes first.
CellState = tuple[Float[Array, "batch features"], ...]
Projected = Float[Array, "batch gates*features"]


class Cell(nnx.Module):
    """`cell(cell.input(x), state)` is the next state. `input` is W x + b, `recurrent` is U h."""

    gates: ClassVar[int]
    state_arrays: ClassVar[int] = 1

    def __init__(self, input_features: int, features: int, *, rngs: nnx.Rngs) -> None:
        self.features = features
        self.input = Linear(input_features, self.gates * features, rngs=rngs)
        # Gain below 1, so that a state fades rather than turns chaotic before training shapes it.
        init = nnx.initializers.variance_scaling(0.5, "fan_in", "uniform")
        self.recurrent = Linear(
            features, self.gates * features, use_bias=False, kernel_init=init, rngs=rngs
        )

    def __call__(self, projected: Projected, state: CellState) -> CellState:
        raise NotImplementedError


class TanhCell(Cell):
    """h' = tanh(W x + U h + b)"""

    gates = 1

    def __call__(self, projected: Projected, state: CellState) -> CellState:
        return (jnp.tanh(projected + self.recurrent(state[0])),)


class GRUCell(Cell):
    """r, z = sigmoid(W x + U h + b); n = tanh(W_n x + b_n + r * U_n h); h' = (1 - z) * n + z * h"""

    gates = 3

    def __call__(self, projected: Projected, state: CellState) -> CellState:
        x_reset, x_update, x_new = jnp.split(projected, 3, axis=-1)
        h_reset, h_update, h_new = jnp.split(self.recurrent(state[0]), 3, axis=-1)
        reset = jax.nn.sigmoid(x_reset + h_reset)
        update = jax.nn.sigmoid(x_update + h_update)
        return ((1 - update) * jnp.tanh(x_new + reset * h_new) + update * state[0],)


class LSTMCell(Cell):
    """i, f, g, o = W x + U h + b
    c' = sigmoid(f + 1) * c + sigmoid(i) * tanh(g); h' = sigmoid(o) * tanh(c')

    The 1 makes a new cell remember rather than forget.
    """

    gates = 4
    state_arrays = 2

    def __call__(self, projected: Projected, state: CellState) -> CellState:
        h, c = state
        i, f, g, o = jnp.split(projected + self.recurrent(h), 4, axis=-1)
        c = jax.nn.sigmoid(f + 1) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        return jax.nn.sigmoid(o) * jnp.tanh(c), c
