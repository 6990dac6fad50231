"""Convolution along a sentence: over a whole row, or causally one step at a time."""

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from attnlab.attention.kernels.matmul import Linear

States = Float[Array, "batch length features"]
Segments = Int[Array, "batch length"]
# A layer's latest inputs. The input at position p is in slot p mod reach.
Ring = Float[Array, "batch reach features"]


def shifted(rows: Array, offset: int) -> Array:
    """result[:, i] = rows[:, i + offset], and zeros past either end."""
    length = rows.shape[1]
    offset = max(min(offset, length), -length)
    padding = [(0, 0), (max(-offset, 0), max(offset, 0))] + [(0, 0)] * (rows.ndim - 2)
    return jnp.pad(rows[:, max(offset, 0) : length + min(offset, 0)], padding)


def centred_offsets(kernel: int) -> range:
    if kernel % 2 == 0:
        raise ValueError(f"A kernel that looks both ways needs an odd size, not {kernel}.")
    return range(-(kernel // 2), kernel // 2 + 1)


class Convolution(nnx.Module):
    """y_i = b + sum_j W_j x_{i + dilation * j}, with x = 0 outside position i's own sentence.

    j is centred on 0, or if `causal` ends there. It is one matrix product, which on a CPU is
    faster than XLA's convolution, and lets sentences share a row.
    """

    def __init__(
        self,
        input_features: int,
        features: int,
        *,
        kernel: int,
        dilation: int = 1,
        causal: bool,
        gain: float = 1.0,
        rngs: nnx.Rngs,
    ) -> None:
        taps = range(1 - kernel, 1) if causal else centred_offsets(kernel)
        self.offsets = tuple(dilation * tap for tap in taps)
        self.reach = -self.offsets[0]
        self.input_features = input_features
        init = nnx.initializers.variance_scaling(gain, "fan_in", "normal")
        self.linear = Linear(kernel * input_features, features, kernel_init=init, rngs=rngs)

    def __call__(self, x: States, segments: Segments) -> States:
        taps = [
            jnp.where((shifted(segments, offset) == segments)[..., None], shifted(x, offset), 0)
            for offset in self.offsets
        ]
        return self.linear(jnp.concatenate(taps, axis=-1))

    def empty_ring(self, batch: int, dtype: DTypeLike) -> Ring:
        return jnp.zeros((batch, self.reach, self.input_features), dtype)

    def ring_after(self, x: States, segments: Segments) -> Ring:
        """Returns the ring that stepping through each row would leave. Rows are not packed."""
        last = jnp.count_nonzero(segments, axis=1)[:, None] - 1
        slot_positions = (last - (last - jnp.arange(self.reach)) % self.reach)[..., None]
        return jnp.where(
            slot_positions >= 0, jnp.take_along_axis(x, jnp.maximum(slot_positions, 0), axis=1), 0
        )

    def step(
        self, x: Float[Array, "batch 1 features"], ring: Ring, position: Int[Array, "batch"]
    ) -> tuple[Float[Array, "batch 1 features"], Ring]:
        rows = jnp.arange(len(x))
        earlier = [ring[rows, (position + offset) % self.reach] for offset in self.offsets[:-1]]
        output = self.linear(jnp.concatenate([*earlier, x[:, 0]], axis=-1))
        return output[:, None], ring.at[rows, position % self.reach].set(x[:, 0])
