"""Stick-breaking attention (Tan et al., 2024): each key takes a share of what nearer ones left.

    alpha_ij = sigmoid(z_ij) prod_{j < l < i} (1 - sigmoid(z_il)), for the keys j < i

The paper uses no other positions: set `model.transformer.positions=none`. In an encoder, the
earlier of two keys at one distance goes first.
"""

from typing import Annotated, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

from attnlab.attention import Distances, Mask, Normaliser, Scores, register_normaliser

OwnKey = Annotated[bool, "Let a query attend to its own key, which the paper leaves out."]


@register_normaliser("stick_breaking")
class StickBreaking(Normaliser):
    paper_settings: ClassVar = {"model.transformer.positions": "none"}

    def __init__(self, *, own_key: OwnKey = False, rngs: nnx.Rngs) -> None:
        self.hides_own_key = not own_key

    def __call__(self, scores: Scores, mask: Mask, distance: Distances) -> Scores:
        # By distance and not by index, since a ring cache holds its keys out of order.
        nearest_first = jnp.argsort(2 * jnp.abs(distance) + (distance > 0), axis=-1)
        z = jnp.take_along_axis(scores, nearest_first, axis=-1)
        # sigmoid(z) = exp(z) (1 - sigmoid(z)), and a hidden key, at z = -1e30, takes nothing.
        weights = jnp.exp(z + jnp.cumsum(jax.nn.log_sigmoid(-z), axis=-1))
        return jnp.take_along_axis(weights, jnp.argsort(nearest_first, axis=-1), axis=-1)
