"""Contextual position encoding, CoPE (Golovneva et al., 2024): a query counts the keys it chooses.

    p_ij = sigmoid(z_ij) + ... + sigmoid(z_ii), over the keys from j to i
    z_ij += q_i . e[p_ij], interpolated between the two nearest of the learned vectors e

All heads share e. CoPE replaces other positions: set `model.transformer.positions=none`. In an
encoder, later keys are counted in the same way.
"""

from typing import Annotated, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

from attnlab.attention import (
    AttentionMemory,
    Call,
    Distances,
    Extras,
    MixerSpec,
    SelfAttention,
    States,
    Weights,
    register_mixer,
    setting,
)

Positions = Annotated[int, setting("The learned vectors. Larger counts get the last.", at_least=2)]


@register_mixer("cope")
class ContextualPositions(SelfAttention):
    paper_settings: ClassVar = {"model.transformer.positions": "none"}

    def __init__(
        self, features: int, spec: MixerSpec, *, positions: Positions = 64, rngs: nnx.Rngs
    ) -> None:
        super().__init__(features, spec, rngs=rngs)
        self.position_vectors = nnx.Param(jnp.zeros((self.head_features, positions)))

    def memory(self, x: States, call: Call) -> AttentionMemory:
        memory = super().memory(x, call)  # extras that are set after this are not cached
        q = self.split_heads(self.query(x))  # call.queries may be rotated
        q = self.query_norm(q) if self.query_norm else q
        call.extras["by_count"] = q @ self.position_vectors[...]
        return memory

    def score_mod(self, scores: Weights, q: Extras, k: Extras, distance: Distances) -> Weights:
        gates = jax.nn.sigmoid(scores)
        counts = jax.lax.cumsum(gates * (distance <= 0), axis=3, reverse=True)
        if not self.causal:
            counts = jnp.where(distance <= 0, counts, jnp.cumsum(gates * (distance >= 0), axis=3))
        counts = jnp.minimum(counts, q["by_count"].shape[-1] - 1)
        below, above = (
            jnp.take_along_axis(q["by_count"], rounded(counts).astype(int), axis=-1)
            for rounded in (jnp.floor, jnp.ceil)
        )
        return scores + below + (counts - jnp.floor(counts)) * (above - below)
