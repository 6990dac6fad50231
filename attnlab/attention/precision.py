"""What stays in float32 when the rest of a model computes in bfloat16."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax
from flax import nnx


class Float32Param(nnx.Param):
    """A parameter that is not rounded to bfloat16, such as the bias of a decay.

    A decay is applied once for every position, so its rounding error grows with the distance.
    """


@contextmanager
def in_float32() -> Iterator[None]:
    """A context or decorator that marks float32 matrix products as intended. Profiles show it."""
    with jax.named_scope("in_float32"):
        yield
