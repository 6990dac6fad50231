"""Kimi Delta Attention (Kimi Linear, 2025): the delta rule with a decay for each key channel.

    S <- diag(exp g) S;  S <- S + beta k (v - S^T k)^T,  with beta = sigmoid(W_b x)
    g = -exp(A) softplus(W_up W_down x + b)
    output = W_o (RMSNorm(S^T q / sqrt(key size)) * sigmoid(G_up G_down x))

Both bottlenecks are as wide as a head, and values are as wide as keys.
"""

from typing import Annotated

import jax
from flax import nnx

from attnlab.attention import (
    Call,
    Heads,
    LinearAttention,
    MixerSpec,
    States,
    Write,
    register_mixer,
    setting,
)

KeySize = Annotated[int | None, setting("The size of a key. None: as in attention.", at_least=1)]
ValueSize = Annotated[int | None, setting("The size of a value. None: as a key.", at_least=1)]
Kernel = Annotated[int, setting("The short convolution's kernel size. 1: none.", at_least=1)]


@register_mixer("kda")
class KimiDeltaAttention(LinearAttention):
    def __init__(
        self,
        features: int,
        spec: MixerSpec,
        *,
        key_size: KeySize = None,
        value_size: ValueSize = None,
        kernel: Kernel = 4,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(
            features,
            spec,
            key_size=key_size,
            value_size=value_size,
            decay="channel",
            kernel=kernel,
            rngs=rngs,
        )
        size = self.value_size
        self.log_rate = self.first_log_rate(1, 16, rngs)
        self.beta = nnx.Linear(features, self.heads, use_bias=False, rngs=rngs)
        self.gate_down = nnx.Linear(features, size, use_bias=False, rngs=rngs)
        self.gate = nnx.Linear(size, self.heads * size, use_bias=False, rngs=rngs)

    def writes(self, x: States, call: Call) -> Write:
        beta = jax.nn.sigmoid(self.split_heads(self.beta(x)))
        return self.plain_write(x, call).with_delta_rule(beta)

    def read_out(self, heads: Heads, x: States, call: Call) -> Heads:
        return self.normed(heads) * jax.nn.sigmoid(self.split_heads(self.gate(self.gate_down(x))))
