"""Rotary positions (Su et al., 2021)."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int


@dataclasses.dataclass(frozen=True)
class ScaledBase:
    """A base whose wavelengths are stretched by `factor`, or that rotates a part of each head.

    "linear" stretches all. "llama3" and "yarn" (Peng et al., 2023) stretch those that turn less
    than `turns[0]` times in `length` positions, keep those that turn more than `turns[1]` times,
    and blend between: the first by the number of turns, the second by the pair's index.
    """

    base: float
    kind: str
    factor: float
    length: int = 1
    turns: tuple[float, float] = (1, 4)
    gain: float = 1.0  # multiplies what is rotated
    fraction: float = 1.0  # the share of the features that is rotated, counted from the first

    def frequencies(self, pairs: int) -> np.ndarray:
        index, kept = np.arange(pairs), np.zeros(pairs)
        plain = self.base ** (-index / pairs)
        if self.kind == "llama3":
            kept = np.interp(plain * self.length / (2 * np.pi), self.turns, (0, 1))
        elif self.kind == "yarn":
            slow, fast = (
                pairs * np.log(self.length / (2 * np.pi * np.array(self.turns))) / np.log(self.base)
            )
            low, high = max(np.floor(fast), 0), min(np.ceil(slow), 2 * pairs - 1)
            kept = 1 - np.clip((index - low) / (high - low or 1e-3), 0, 1)
        return np.float32(plain * (kept + (1 - kept) / self.factor))  # type: ignore[return-value]


Base = float | ScaledBase

_refusal: contextvars.ContextVar[str] = contextvars.ContextVar("refusal", default="")


@contextlib.contextmanager
def rotation_refused(message: str) -> Iterator[None]:
    """Inside this block, `rotate` raises a ValueError with the message."""
    token = _refusal.set(message)
    try:
        yield
    finally:
        _refusal.reset(token)


def position_angles(
    positions: Int[Array, "*shape"], pairs: int, base: Base = 10000.0
) -> Float[Array, "*shape pairs"]:
    """theta_{p,i} = p / base^(i / pairs)"""
    if isinstance(base, ScaledBase):
        return positions[..., None] * base.frequencies(pairs)
    return positions[..., None] * base ** (-jnp.arange(pairs) / pairs)


def rotate(
    inputs: Float[Array, "batch heads length features"],
    positions: Int[Array, "#batch length"],
    base: Base | None = 10000.0,
) -> Float[Array, "batch heads length features"]:
    """Rotates features i and i + features/2 by theta_{p,i}. With no `base`, it does nothing.

    The dot product of a rotated query and key depends on their distance, not on their positions.
    """
    if base is None:
        return inputs
    if message := _refusal.get():
        raise ValueError(message)
    size = inputs.shape[-1]
    rotated_size = int(size * base.fraction) if isinstance(base, ScaledBase) else size
    if rotated_size % 2 or not rotated_size:
        raise ValueError(
            f"Rotary positions turn pairs of features, and cannot turn {rotated_size} of {size}. "
            f"Change the head size or model.transformer.rotary_fraction."
        )
    angles = position_angles(positions, rotated_size // 2, base)[:, None]
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    if isinstance(base, ScaledBase):
        cos, sin = base.gain * cos, base.gain * sin
    x, y, unrotated = jnp.split(inputs, [rotated_size // 2, rotated_size], axis=-1)
    parts = [x * cos - y * sin, x * sin + y * cos, unrotated]
    return jnp.concatenate(parts, axis=-1).astype(inputs.dtype)
