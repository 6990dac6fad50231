"""Dropout as a pure function of a random key. Without a key there is none."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

DropoutKey = PRNGKeyArray | None


def split_key(key: DropoutKey, count: int) -> Sequence[DropoutKey]:
    return [None] * count if key is None else list(jax.random.split(key, count))


def dropout(inputs: Array, rate: float, key: DropoutKey) -> Array:
    if key is None or rate == 0:
        return inputs
    return jnp.where(jax.random.bernoulli(key, 1 - rate, inputs.shape), inputs / (1 - rate), 0)


def checked_rate(rate: float) -> float:
    if not 0 <= rate < 1:
        raise ValueError(f"Dropout must be at least 0 and below 1, not {rate}.")
    return rate
