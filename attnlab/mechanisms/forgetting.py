"""Forgetting attention (Lin et al., 2025): each token decides how much of the past fades.

    f_t = sigmoid(w . x_t + b), one for each head
    z_ij += log f_{j+1} + ... + log f_i = c_i - c_j, where c is the running sum of log f

In an encoder, a later key fades by the gates between the two as well.
"""

from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

from attnlab.attention import (
    Call,
    Distances,
    Extras,
    Float32Param,
    Heads,
    MixerSpec,
    SelfAttention,
    States,
    Weights,
    register_mixer,
)


@register_mixer("forgetting")
class Forgetting(SelfAttention):
    paper_settings: ClassVar = {"model.transformer.positions": "none"}

    def __init__(self, features: int, spec: MixerSpec, *, rngs: nnx.Rngs) -> None:
        super().__init__(features, spec, rngs=rngs)
        self.forget = nnx.Linear(features, spec.heads, use_bias=False, rngs=rngs)
        self.forget_bias = Float32Param(jnp.zeros(spec.heads))

    def keys_values(self, x: States, call: Call) -> tuple[Heads, Heads]:
        log_f = jax.nn.log_sigmoid(self.forget(x) + self.forget_bias[...])
        call.extras["c"] = call.cumsum("c", log_f.mT[..., None])
        return super().keys_values(x, call)

    def score_mod(self, scores: Weights, q: Extras, k: Extras, distance: Distances) -> Weights:
        between = q["c"] - k["c"].mT
        return scores + jnp.where(distance <= 0, between, -between)
