"""Rotary positions (Su et al., 2021)."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int


def position_angles(positions: Int[Array, "*shape"], pairs: int) -> Float[Array, "*shape pairs"]:
    """theta_{p,i} = p / 10000^(i / pairs)"""
    return positions[..., None] * 10000.0 ** (-jnp.arange(pairs) / pairs)


def rotate(
    inputs: Float[Array, "batch heads length features"], positions: Int[Array, "#batch length"]
) -> Float[Array, "batch heads length features"]:
    """Turns features i and i + features/2 by theta_{p,i}: dot products then see only distance."""
    angles = position_angles(positions, inputs.shape[-1] // 2)[:, None]
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    x, y = jnp.split(inputs, 2, axis=-1)
    return jnp.concatenate([x * cos - y * sin, x * sin + y * cos], axis=-1).astype(inputs.dtype)
