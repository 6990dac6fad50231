"""How a Transformer learns where each token stands."""

import bisect
from typing import Annotated

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int
from ml_collections import ConfigDict

from attnlab.attention.registry import setting
from attnlab.attention.rotary import position_angles
from attnlab.config.settings import corpus_kind


def training_length(config: ConfigDict) -> int:
    """Returns the most positions that a sequence has in training."""
    sides = 2 if config.model.encoder.kind == "none" else 1
    lengths = {"pairs": sides * config.data.max_length, "text": config.data.window}
    return lengths[corpus_kind(config)]


MaxPositions = Annotated[
    int | None,
    setting(
        "Learned positions. None: as many as training needs.", at_least=1, follows=training_length
    ),
]


def sinusoids(positions: Int[Array, "*shape"], features: int) -> Float[Array, "*shape features"]:
    """[sin(theta_p); cos(theta_p)]"""
    angles = position_angles(positions, (features + 1) // 2)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)[..., :features]


class AbsolutePositions(nnx.Module):
    """Adds a sinusoidal or a learned vector to each token, or nothing for the other kinds."""

    def __init__(
        self,
        kind: str,
        features: int,
        max_positions: int | None,
        rngs: nnx.Rngs,
        scaled: bool = True,
    ) -> None:
        self.kind, self.scale = kind, features**0.5 if scaled else 1.0
        self.table = None
        if kind == "learned":
            assert max_positions, "The config resolves max_positions before a model is built."
            self.table = nnx.data(nnx.Embed(max_positions, features, rngs=rngs))

    def __call__(
        self, vectors: Float[Array, "batch length features"], positions: Int[Array, "batch length"]
    ) -> Float[Array, "batch length features"]:
        if self.table is not None:
            # Callers refuse a longer sequence, unless model.share_last_position is set.
            last = self.table.num_embeddings - 1
            learned = self.table(jnp.minimum(positions, last)) * self.scale
            return vectors + learned.astype(vectors.dtype)  # nnx.Embed always gives float32
        if self.kind == "sinusoidal":
            return vectors + sinusoids(positions, vectors.shape[-1]).astype(vectors.dtype)
        return vectors


class Alibi(nnx.Module):
    """ALiBi (Press et al., 2021): head h of H, from 1, adds -2^(-8h/H) |distance| to its scores."""

    def __init__(self, heads: int) -> None:
        self.heads = heads

    def __call__(
        self, distance: Int[Array, "batch query key"]
    ) -> Float[Array, "batch heads query key"]:
        slopes = 2.0 ** (-8 * jnp.arange(1, self.heads + 1) / self.heads)
        return -slopes[:, None, None] * jnp.abs(distance)[:, None]


class RelativeBias(nnx.Module):
    """A learned score for each head and bucket of distances (Raffel et al., 2020).

    Half of the buckets hold one short distance each. The others widen logarithmically up to
    `max_distance`. Unless `causal`, past and future each get half of all the buckets.
    """

    def __init__(
        self, heads: int, buckets: int, max_distance: int, causal: bool, rngs: nnx.Rngs
    ) -> None:
        if max_distance <= buckets // 2:
            raise ValueError(
                f"relative_max_distance ({max_distance}) must be more than half of "
                f"relative_buckets ({buckets})."
            )
        self.table = nnx.Embed(buckets, heads, rngs=rngs)
        self.max_distance = max_distance
        self.causal = causal

    def __call__(
        self, distance: Int[Array, "batch query key"]
    ) -> Float[Array, "batch heads query key"]:
        buckets = self.table.num_embeddings // (1 if self.causal else 2)
        size = jnp.maximum(-distance, 0) if self.causal else jnp.abs(distance)
        bucket = jnp.sum(size[..., None] >= np.array(bucket_starts(buckets, self.max_distance)), -1)
        if not self.causal:
            bucket += buckets * (distance > 0)
        return jnp.moveaxis(self.table(bucket), -1, 1)


def bucket_starts(buckets: int, max_distance: int) -> list[int]:
    """Returns the least distance in each bucket after the first.

    With e exact buckets and w wide ones, wide bucket k starts at e (max_distance / e)^(k / w). It
    is found in whole numbers: a logarithm's rounding would differ from device to device.
    """
    exact = buckets // 2
    wide, distances = buckets - exact, range(max_distance + 1)
    powers = (max_distance**k * exact ** (wide - k) for k in range(1, wide))
    starts = (bisect.bisect_left(distances, power, key=lambda n: n**wide) for power in powers)
    return [*range(1, exact + 1), *starts]
