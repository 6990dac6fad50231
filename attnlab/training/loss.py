"""Cross-entropy with label smoothing."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from attnlab.data.batches import Rows


def summed_loss(
    logits: Float[Array, "batch target vocab"], target: Rows, smoothing: float
) -> Float[Array, ""]:
    """The sum over real tokens of -(1 - e) log p(y) - e mean_v log p(v), for smoothing e."""
    right = jnp.take_along_axis(logits, target.tokens[..., None], axis=-1)[..., 0]
    loss = jax.nn.logsumexp(logits, axis=-1) - (1 - smoothing) * right
    loss -= smoothing * logits.mean(axis=-1)
    return jnp.sum(loss, where=target.segments != 0)
