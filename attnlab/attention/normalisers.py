"""Normalisers, which turn scores into attention weights."""

from collections.abc import Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from attnlab.attention.masks import HIDDEN_SCORE
from attnlab.attention.registry import Registry
from attnlab.attention.scores import Scores

Mask = Bool[Array, "*#batch #query key"]
Distance = Int[Array, "*#batch query key"]


class Normaliser(nnx.Module):
    """Turns each query's scores into weights over the keys."""

    # If it is True, self-attention hides each query's own key from it. Cross-attention has none.
    hides_own_key: bool = False
    # Settings that its paper prescribes for the rest of the model. A scorecard uses them.
    paper_settings: ClassVar[Mapping[str, object]] = {}

    def __init__(self, *, rngs: nnx.Rngs) -> None:
        """A subclass's further keyword-only arguments are its settings."""

    def __call__(self, scores: Scores, mask: Mask, distance: Distance) -> Scores:
        """Returns finite weights, also for a row whose keys are all hidden.

        Args:
            scores: float32. Hidden keys already hold a very low score, and their weights are set
                to 0 afterwards.
            mask: True where a key may be attended to.
            distance: the key's position in its sentence minus the query's.
        """
        raise NotImplementedError


NORMALISERS = Registry(Normaliser)
register_normaliser = NORMALISERS.register


@register_normaliser("softmax")
class Softmax(Normaliser):
    """alpha = exp(a) / sum(exp(a))"""

    def __call__(self, scores: Scores, mask: Mask, distance: Distance) -> Scores:
        return jax.nn.softmax(scores, axis=-1)


def normalise(
    normaliser: Normaliser,
    scores: Scores,
    mask: Mask,
    distance: Distance,
    sink: Float[Array, "heads"] | None = None,
) -> Float[Array, "*batch query key"]:
    """Returns weights in float32. A hidden key gets exactly 0, whatever the normaliser does.

    A `sink` is each head's score for one more key, at distance 0, whose weight is dropped.
    """
    scores = scores.astype(jnp.promote_types(scores.dtype, jnp.float32))
    if sink is not None:
        last = [(0, 0)] * (scores.ndim - 1) + [(0, 1)]
        scores = jnp.pad(scores, last).at[..., -1].set(sink[:, None].astype(scores.dtype))
        mask = jnp.broadcast_to(mask, (*mask.shape[:-1], distance.shape[-1]))
        mask, distance = jnp.pad(mask, last, constant_values=True), jnp.pad(distance, last)
        return normalise(normaliser, scores, mask, distance)[..., :-1]
    weights = normaliser(jnp.where(mask, scores, HIDDEN_SCORE), mask, distance)
    return jnp.where(mask, weights, 0)


def soft_capped(scores: Scores, cap: float) -> Scores:
    """Returns cap * tanh(scores / cap). A cap of 0 leaves the scores as they are."""
    return cap * jnp.tanh(scores / cap) if cap else scores
