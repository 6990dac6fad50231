"""Masks and distances between positions. True means "may attend"."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int


def causal_mask(length: int) -> Bool[Array, "1 length length"]:
    """Each position sees itself and those before it."""
    return jnp.tri(length, dtype=bool)[None]


def segment_mask(
    query_segments: Int[Array, "batch query"], key_segments: Int[Array, "batch key"]
) -> Bool[Array, "batch query key"]:
    """Each position sees its own sentence. Segment 0 is padding, and neither sees nor is seen."""
    keys = key_segments[:, None, :]
    return (query_segments[:, :, None] == keys) & (keys != 0)


def distances(
    query_positions: Int[Array, "#batch query"], key_positions: Int[Array, "#batch key"]
) -> Int[Array, "#batch query key"]:
    """The key's position minus the query's: negative for the past."""
    return key_positions[:, None, :] - query_positions[:, :, None]


def checked_mask(mask: Array | None, batch: int, queries: int, keys: int) -> Array:
    """A caller's mask with three axes; all True if there is none."""
    if mask is None:
        return jnp.ones((1, 1, keys), bool)
    mask, full = jnp.asarray(mask), (batch, queries, keys)
    if mask.dtype != bool:
        raise ValueError(f"A mask must be boolean, with True for 'may attend', not {mask.dtype}.")
    # Two axes are refused: (batch, key) and (query, key) cannot be told apart.
    if mask.ndim != 3 or any(got not in (1, n) for got, n in zip(mask.shape, full, strict=True)):
        raise ValueError(
            f"A mask needs the axes (batch, query, key) = {full}, where any may have length 1, "
            f"but its shape is {mask.shape}."
        )
    return mask
