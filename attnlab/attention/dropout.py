"""Dropout as a pure function of a random key. Without a key there is none."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

DropoutKey = PRNGKeyArray | None


def split_key(key: DropoutKey, count: int) -> Sequence[DropoutKey]:
    if key is None:
        return [None] * count
    data = _random_bits(key, flat_indices((count, 2)))
    return [jax.random.wrap_key_data(data[index], impl="threefry2x32") for index in range(count)]


def dropout(inputs: Array, rate: float, key: DropoutKey, indices: Array | None = None) -> Array:
    """Zeroes each element with probability `rate`, and scales the rest to keep the mean.

    If `inputs` is a part of a larger array, `indices` are its elements' flat indices in that array,
    as uint32. The part then loses the same elements as the whole would.
    """
    if key is None or rate == 0:
        return inputs
    indices = flat_indices(inputs.shape) if indices is None else indices
    kept = _random_bits(key, indices) >= jnp.uint32(rate * 2**32)
    return jnp.where(kept, inputs * (1 / (1 - rate)), 0)


def flat_indices(shape: tuple[int, ...]) -> Array:
    return jax.lax.iota(jnp.uint32, math.prod(shape)).reshape(shape)


def _random_bits(key: PRNGKeyArray, indices: Array) -> Array:
    """Hashes the key with each element's index, by two rounds of MurmurHash3's finaliser.

    Unlike JAX's own generator it is a few operations, which compile quickly and fuse into their
    reader, so that no mask is ever stored.
    """
    bits, words = indices, jax.random.key_data(key)
    for word in (words[0], words[-1]):
        bits ^= word
        bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
        bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
        bits ^= bits >> 16
    return bits


def checked_rate(rate: float) -> float:
    if not 0 <= rate < 1:
        raise ValueError(f"Dropout must be at least 0 and below 1, not {rate}.")
    return rate
