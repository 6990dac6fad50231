"""Differential attention (Ye et al., 2024): the difference of two softmax maps cancels noise.

    head = (1 - lambda_0) RMSNorm((A_1 - lambda A_2) V), each map from one half of q and k
    lambda = exp(a . b) - exp(c . d) + lambda_0, with learned vectors a, b, c and d
    lambda_0 = 0.8 - 0.6 exp(-0.3 layer)

The halves are the even and the odd features, so that rotary positions turn each within itself.
"""

import math

import jax
import jax.numpy as jnp
from flax import nnx

from attnlab.attention import (
    Attend,
    Float32Param,
    Heads,
    MixerSpec,
    SelfAttention,
    Weights,
    register_mixer,
)


@register_mixer("differential")
class Differential(SelfAttention):
    def __init__(self, features: int, spec: MixerSpec, *, rngs: nnx.Rngs) -> None:
        super().__init__(features, spec, rngs=rngs)
        size = self.head_features
        if size % 4:
            raise ValueError(f"differential needs a head size that 4 divides, not {size}.")
        self.lambda_0 = 0.8 - 0.6 * math.exp(-0.3 * spec.layer)
        self.lambdas = Float32Param(0.1 * jax.random.normal(rngs.params(), (2 * size,)))
        self.norm = nnx.RMSNorm(size, rngs=rngs)

    def combine(self, attend: Attend, q: Heads, k: Heads, v: Heads) -> tuple[Heads, Weights]:
        # Zeros drop the other half from q . k, and sqrt(2) gives the scale of half a head.
        is_even, q = jnp.arange(self.head_features) % 2 == 0, q * math.sqrt(2)
        first, second = attend(q * is_even, k, v), attend(q * ~is_even, k, v)
        a, b, c, d = jnp.split(self.lambdas[...], 4)
        factor = jnp.exp(a @ b) - jnp.exp(c @ d) + self.lambda_0
        heads, weights = (plus - factor * minus for plus, minus in zip(first, second, strict=True))
        return (1 - self.lambda_0) * self.norm(heads), weights
