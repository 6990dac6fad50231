"""First weights. The numbers are JAX's own, but arrays of many shapes share a compiled program."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

_SIZES = 2**13, 2**18
_TRUNCATED_STDDEV = np.float32(0.87962566103423978)  # of a standard normal, cut at 2


def normal(key: PRNGKeyArray, shape: Sequence[int], stddev: float) -> Array:
    return _drawn(lambda size: jax.random.normal(key, size), shape, np.float32(stddev))


def lecun_normal(key: PRNGKeyArray, shape: Sequence[int], dtype: Any = jnp.float32) -> Array:
    """Flax's default for a kernel: a truncated normal with the variance 1 / inputs."""
    scale = np.sqrt(np.float32(1 / max(shape[0], 1))) / _TRUNCATED_STDDEV
    drawn = _drawn(lambda size: jax.random.truncated_normal(key, -2, 2, size), shape, scale)
    return drawn.astype(dtype)


def _drawn(draw: Callable[[Any], Array], shape: Sequence[int], scale: Any) -> Array:
    """A small array is the start of a longer draw: an element depends only on its flat index."""
    count = math.prod(shape)
    drawn = draw((next((size for size in _SIZES if count <= size), count),))
    if isinstance(drawn, jax.core.Tracer):
        return drawn[:count].reshape(shape) * scale
    return jax.device_put(np.asarray(drawn)[:count].reshape(shape) * scale)
