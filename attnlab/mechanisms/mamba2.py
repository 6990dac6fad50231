"""Mamba-2 (Dao and Gu, 2024): a state-space layer, which is linear attention with a decay.

    C, B, u = SiLU(causal convolution(W x) + bias);  dt = softplus(W_dt x + b)
    S <- exp(-exp(A) dt) S + B (dt u)^T
    output = W_o RMSNorm((S^T C + D u) * SiLU(W_z x))

C is the query, B the key and u the value. A group of heads shares B, C and the norm. The paper's
stack has no feed-forward nets: set `model.transformer.feed_forward=0`.
"""

import math
from typing import Annotated

import jax
import jax.numpy as jnp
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
    times,
)

Expand = Annotated[int, setting("The values total this many times the width.", at_least=1)]
HeadSize = Annotated[
    int | None, setting("The size of a head. None: 64, or a divisor of it that fits.", at_least=1)
]
StateSize = Annotated[int, setting("The size of B and C, the key and the query.", at_least=1)]
Groups = Annotated[int, setting("The groups of heads, each with its own B and C.", at_least=1)]
Kernel = Annotated[int, setting("The short convolution's kernel size. 1: none.", at_least=1)]
Epsilon = Annotated[float, setting("The heads' norm adds this to the variance.", at_least=1e-30)]


@register_mixer("mamba2")
class Mamba2(LinearAttention):
    has_unit_keys = False

    def __init__(
        self,
        features: int,
        spec: MixerSpec,
        *,
        expand: Expand = 2,
        head_size: HeadSize = None,
        state_size: StateSize = 128,
        groups: Groups = 1,
        kernel: Kernel = 4,
        norm_epsilon: Epsilon = 1e-5,
        rngs: nnx.Rngs,
    ) -> None:
        inner = expand * features
        size = head_size or math.gcd(inner, 64)
        if inner % (size * groups):
            raise ValueError(
                f"mamba2 cannot split {inner} features into {groups} groups of heads, with "
                f"{size} features in a head."
            )
        super().__init__(
            features,
            spec,
            key_size=state_size,
            value_size=size,
            value_heads=inner // size,
            key_heads=groups,
            kernel=kernel,
            rngs=rngs,
        )
        first_bias = rngs.uniform(self.taps.shape[1:], minval=-1) / math.sqrt(kernel)
        self.taps_bias = nnx.Param(first_bias)
        self.log_rate = self.first_log_rate(1, 16, rngs)
        self.skip = nnx.Param(jnp.ones(self.heads))
        self.norm = nnx.RMSNorm(inner // groups, epsilon=norm_epsilon, use_scale=False, rngs=rngs)
        self.norm_gain = nnx.Param(jnp.ones(inner))

    def queries(self, x: States, call: Call) -> Heads:
        # One head of each group is enough. Mamba-2 does not divide by the root of the key size.
        return super().queries(x, call)[:, :: self.heads // self.key_heads] * self.key_size**0.5

    def writes(self, x: States, call: Call) -> Write:
        key, value, log_decay, _ = self.plain_write(x, call)
        return Write(
            key[:, :: self.heads // self.key_heads], times(value, self.step_sizes(x)), log_decay
        )

    def read_out(self, heads: Heads, x: States, call: Call) -> Heads:
        assert call.values is not None
        with_skip = heads + times(call.values, self.skip[None, :, None, None])
        gated = self.join_heads(with_skip) * jax.nn.silu(self.gate(x))
        normed = self.norm(gated.reshape(-1, self.norm.num_features)).reshape(gated.shape)
        return self.split_heads(times(normed, self.norm_gain[None, None]))
