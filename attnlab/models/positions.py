"""How a Transformer learns where each token stands."""

import math

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from attnlab.attention.rotary import position_angles


def sinusoids(positions: Int[Array, "*shape"], features: int) -> Float[Array, "*shape features"]:
    """[sin(theta_p); cos(theta_p)]"""
    angles = position_angles(positions, (features + 1) // 2)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)[..., :features]


class AbsolutePositions(nnx.Module):
    """Adds a sinusoidal or a learned vector to each token, or nothing for the other kinds."""

    def __init__(self, kind: str, features: int, max_positions: int, rngs: nnx.Rngs) -> None:
        self.kind = kind
        self.table = nnx.Embed(max_positions, features, rngs=rngs) if kind == "learned" else None

    def __call__(
        self, vectors: Float[Array, "batch length features"], positions: Int[Array, "batch length"]
    ) -> Float[Array, "batch length features"]:
        if self.table is not None:
            # Positions past the table share its last vector, so that any line can be scored.
            last = self.table.num_embeddings - 1
            return vectors + self.table(jnp.minimum(positions, last)) * vectors.shape[-1] ** 0.5
        if self.kind == "sinusoidal":
            return vectors + sinusoids(positions, vectors.shape[-1]).astype(vectors.dtype)
        return vectors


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
        exact = buckets // 2
        share = jnp.log(jnp.maximum(size, 1) / exact) / math.log(self.max_distance / exact)
        wide = jnp.minimum(exact + (share * (buckets - exact)).astype(jnp.int32), buckets - 1)
        bucket = jnp.where(size < exact, size, wide)
        if not self.causal:
            bucket += buckets * (distance > 0)
        return jnp.moveaxis(self.table(bucket), -1, 1)
