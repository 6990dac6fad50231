"""Value residuals (Zhou et al., 2024): every layer can read the first layer's values.

v = s v_own + (1 - s) v_first, where each later layer learns its s, from 1/2
"""

import jax.numpy as jnp
from flax import nnx

from attnlab.attention import (
    Call,
    Float32Param,
    Heads,
    MixerSpec,
    SelfAttention,
    States,
    register_mixer,
)


@register_mixer("value_residual")
class ValueResidual(SelfAttention):
    def __init__(self, features: int, spec: MixerSpec, *, rngs: nnx.Rngs) -> None:
        super().__init__(features, spec, rngs=rngs)
        self.own_share = Float32Param(jnp.full(1, 0.5)) if spec.layer else None

    def keys_values(self, x: States, call: Call) -> tuple[Heads, Heads]:
        k, v = super().keys_values(x, call)
        if self.own_share is None:
            call.shared["first values"] = v
            return k, v
        if "first values" not in call.shared:
            raise ValueError("value_residual reads layer 0. Make that value_residual too.")
        share = self.own_share[...]
        return k, share * v + (1 - share) * call.shared["first values"]
