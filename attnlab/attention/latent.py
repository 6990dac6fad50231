"""Multi-head latent attention (DeepSeek-V2, 2024), which caches one narrow vector a position."""

from functools import partial
from typing import Annotated

import jax.numpy as jnp
from flax import nnx

from attnlab.attention.call import Call
from attnlab.attention.core import Weights
from attnlab.attention.heads import HeadOutputs, Heads, split_heads
from attnlab.attention.kernels.matmul import Linear
from attnlab.attention.layer import Positions, States
from attnlab.attention.mixers import Attend, MixerSpec, SelfAttention, register_mixer
from attnlab.attention.registry import setting
from attnlab.attention.rotary import rotate
from attnlab.attention.scores import DotScore


@register_mixer("latent")
class LatentAttention(SelfAttention):
    """c = RMSNorm(W_c x), and one rotary key r = rotate(W_r x) that all heads share.

    Head h has the key [U_h c; r] and the value V_h c. The cache holds only c and r. A decoding step
    builds neither: it applies U_h to the query, and V_h to the weighted sum.
    """

    def __init__(
        self,
        features: int,
        spec: MixerSpec,
        *,
        rank: Annotated[
            int | None, setting("The size of the latent vector. None: width / 2.", at_least=1)
        ] = None,
        rotary_features: Annotated[
            int | None, setting("The size of the shared key. None: half a head.", at_least=2)
        ] = None,
        rngs: nnx.Rngs,
    ) -> None:
        # This layer has other projections than `SelfAttention`, so it does not call that __init__.
        heads, size, attention = spec.heads, spec.head_features(features), spec.attention
        self.features, self.heads, self.head_features = features, heads, size
        self.rank = rank or -(-features // 2)
        self.rotary_features = rotary = rotary_features or 2 * -(-size // 4)
        if rotary % 2:
            raise ValueError(f"rotary_features must be even, not {rotary}.")
        self.causal, self.fused = spec.causal, attention.fused
        self.dropout, self.soft_cap = attention.dropout, attention.soft_cap
        self.rotary_base = spec.rotary_base
        self.query_norm, self.key_norm, self.rotate_first = None, None, True

        linear = partial(Linear, use_bias=spec.use_bias, rngs=rngs)
        self.query = linear(features, heads * (size + rotary))
        self.down = linear(features, self.rank + rotary)
        self.norm = nnx.RMSNorm(self.rank, rngs=rngs)
        up = nnx.initializers.normal(self.rank**-0.5)(rngs.params(), (2, heads, self.rank, size))
        self.key_kernel, self.value_kernel = nnx.Param(up[0]), nnx.Param(up[1])
        self.score = DotScore(size, size, rngs=rngs)
        self.normaliser = attention.self_normaliser(rngs=rngs)
        self.sink = nnx.Param(jnp.zeros(heads)) if attention.sink else None
        self.gate = linear(features, heads * size) if attention.output_gate else None
        self.head_outputs = HeadOutputs(heads)
        self.output = linear(heads * size, features)

    def queries(self, x: States, call: Call) -> Heads:
        q = split_heads(self.query(x), self.head_features + self.rotary_features)
        return q * q.shape[-1] ** -0.5

    def keys_values(self, x: States, call: Call) -> tuple[Heads, Heads]:
        """Returns one head with the key [c; r], and empty values: c serves as the value too."""
        c, r = jnp.split(self.down(x)[:, None], [self.rank], axis=-1)
        keys = jnp.concatenate([self.norm(c), r], axis=-1)
        return keys, keys[..., :0]

    def rotated(self, x: Heads, positions: Positions) -> Heads:
        """Only r, and the part of a query that meets r, is rotated."""
        fixed, r = jnp.split(x, [x.shape[-1] - self.rotary_features], axis=-1)
        return jnp.concatenate([fixed, rotate(r, positions, self.rotary_base)], axis=-1)

    def combine(self, attend: Attend, q: Heads, k: Heads, v: Heads) -> tuple[Heads, Weights]:
        c, r = jnp.split(k, [self.rank], axis=-1)
        up_keys, up_values = self.key_kernel[...], self.value_kernel[...]
        if q.shape[2] > 1:  # many queries as wide as c would outweigh the heads' keys and values
            keys = jnp.concatenate([c @ up_keys, r.repeat(self.heads, axis=1)], axis=-1)
            return attend(q, keys, c @ up_values)
        for_c, for_r = jnp.split(q, [self.head_features], axis=-1)
        sums, weights = attend(jnp.concatenate([for_c @ up_keys.mT, for_r], axis=-1), k, c)
        return sums @ up_values, weights
