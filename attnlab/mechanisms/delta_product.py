"""Gated DeltaProduct (Siems et al., 2025): each token takes several steps of the delta rule.

    S <- exp(g) S;  then for i = 1 ... n:  S <- S + beta_i k_i (v_i - S^T k_i)^T

With beta_i = 2 sigmoid(W_i x), a step can be a reflection, and two reflections make a rotation.
The rest, and the sizes, are those of Gated DeltaNet.
"""

from typing import Annotated

import jax
import jax.numpy as jnp
from flax import nnx

from attnlab.attention import (
    Call,
    LinearAttention,
    MixerSpec,
    States,
    Write,
    register_mixer,
    setting,
)

KeySize = Annotated[int | None, setting("The size of a key. None: 3/4 of a head.", at_least=1)]
ValueSize = Annotated[int | None, setting("The size of a value. None: two keys.", at_least=1)]
Kernel = Annotated[int, setting("The short convolution's kernel size. 1: none.", at_least=1)]
Steps = Annotated[int, setting("The steps of the delta rule that each token takes.", at_least=1)]


@register_mixer("delta_product")
class DeltaProduct(LinearAttention):
    def __init__(
        self,
        features: int,
        spec: MixerSpec,
        *,
        steps: Steps = 2,
        key_size: KeySize = None,
        value_size: ValueSize = None,
        kernel: Kernel = 4,
        rngs: nnx.Rngs,
    ) -> None:
        key_size = key_size or max(3 * spec.head_features(features) // 4, 1)
        super().__init__(
            features,
            spec,
            key_size=key_size,
            value_size=value_size or 2 * key_size,
            writes_per_token=steps,
            kernel=kernel,
            rngs=rngs,
        )
        self.beta = nnx.Linear(features, self.heads * steps, use_bias=False, rngs=rngs)

    def writes(self, x: States, call: Call) -> list[Write]:
        betas = jnp.split(
            2 * jax.nn.sigmoid(self.split_heads(self.beta(x))), self.writes_per_token, -1
        )
        return [self.plain_write(x, call, n).with_delta_rule(beta) for n, beta in enumerate(betas)]
