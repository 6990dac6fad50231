"""Differential attention (Ye et al., 2024): the difference of two softmax maps cancels noise.

    head = (1 - lambda_0) RMSNorm((A_1 - lambda A_2) V)
    lambda = exp(a . b) - exp(c . d) + lambda_0, with learned vectors a, b, c and d
    lambda_0 = 0.8 - 0.6 exp(-0.3 layer)

Two of attention's heads make one head here. Each half of its query and key gives one map, and its
values are twice as wide. So the layer has attention's size, and half as many heads.
"""

import dataclasses
import math
from typing import Annotated

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int, PyTree

from attnlab.attention import (
    Attend,
    Float32Param,
    Heads,
    Mixed,
    MixerContext,
    MixerSpec,
    SelfAttention,
    States,
    Weights,
    register_mixer,
)

Tokens = Int[Array, "batch length"]
AllHeads = Annotated[bool, "Keep attention's heads, and give each map half of a head's features."]


@register_mixer("differential")
class Differential(SelfAttention):
    def __init__(
        self, features: int, spec: MixerSpec, *, all_heads: AllHeads = False, rngs: nnx.Rngs
    ) -> None:
        super().__init__(features, spec if all_heads else _paired(features, spec), rngs=rngs)
        self.all_heads, size = all_heads, self.head_features
        if size % 4 and (all_heads or self.rotary):
            raise ValueError(f"differential needs maps of an even size, not {size / 2:g}.")
        self.lambda_0 = 0.8 - 0.6 * math.exp(-0.3 * spec.layer)
        self.lambdas = Float32Param(0.1 * jax.random.normal(rngs.params(), (2 * size,)))
        self.norm = nnx.RMSNorm(size, epsilon=1e-6 if all_heads else 1e-5, rngs=rngs)

    def rotated(self, x: Heads, positions: Tokens) -> Heads:
        rotate, parts = super().rotated, jnp.split(x, 1 if self.all_heads else 2, axis=-1)
        return jnp.concatenate([rotate(part, positions) for part in parts], axis=-1)

    def combine(self, attend: Attend, q: Heads, k: Heads, v: Heads) -> tuple[Heads, Weights]:
        # A head that is rotated whole splits into its even and its odd features, which never mix.
        index = jnp.arange(self.head_features)
        is_first = index % 2 == 0 if self.all_heads else index < self.head_features // 2
        # Zeros drop the other half from q . k, and sqrt(2) gives the scale of half a head.
        q *= math.sqrt(2)
        first, second = attend(q * is_first, k, v), attend(q * ~is_first, k, v)
        a, b, c, d = jnp.split(self.lambdas[...], 4)
        factor = jnp.exp(a @ b) - jnp.exp(c @ d) + self.lambda_0
        heads, weights = (plus - factor * minus for plus, minus in zip(first, second, strict=True))
        return (1 - self.lambda_0) * self.norm(heads), weights

    def mix(
        self, x: States, segments: Tokens, positions: Tokens, state: PyTree, context: MixerContext
    ) -> Mixed:
        if (bias := context.position_bias) and not self.all_heads:
            # Every second head's bias: with ALiBi, those are the slopes for half as many heads.
            context = context._replace(position_bias=lambda distance: bias(distance)[:, 1::2])
        return super().mix(x, segments, positions, state, context)


def _paired(features: int, spec: MixerSpec) -> MixerSpec:
    """Returns the settings for half as many heads of twice the size."""
    key_heads = spec.attention.key_value_heads or spec.heads
    if key_heads % 2:
        raise ValueError(
            f"differential joins heads in pairs, so it needs an even number of heads and of "
            f"key-value heads, not {key_heads}."
        )
    attention = dataclasses.replace(
        spec.attention,
        heads=spec.heads // 2,
        key_value_heads=key_heads // 2,
        head_features=2 * spec.head_features(features),
    )
    return dataclasses.replace(spec, attention=attention)
