"""Multi-head latent attention (DeepSeek-V2, 2024), which caches one narrow vector a position."""

from functools import partial
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from attnlab.attention.cache import KeyValueCache
from attnlab.attention.core import AttentionCore
from attnlab.attention.heads import HeadOutputs, join_heads, split_heads
from attnlab.attention.kernels.matmul import Linear
from attnlab.attention.mixers import (
    Mixed,
    Mixer,
    MixerContext,
    MixerSpec,
    States,
    Tokens,
    register_mixer,
    visible_keys,
)
from attnlab.attention.registry import setting
from attnlab.attention.rotary import rotate
from attnlab.attention.scores import DotScore


@register_mixer("latent")
class LatentAttention(Mixer):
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
        heads, size, attention = spec.heads, spec.head_features(features), spec.attention
        self.size, self.rank = size, rank or -(-features // 2)
        self.shared = rotary_features or 2 * -(-size // 4)
        if self.shared % 2:
            raise ValueError(f"rotary_features must be even, not {self.shared}.")
        self.causal, self.rotary_base = spec.causal, spec.rotary_base
        self.dropout, self.soft_cap = attention.dropout, attention.soft_cap

        linear = partial(Linear, use_bias=spec.use_bias, rngs=rngs)
        self.query = linear(features, heads * (size + self.shared))
        self.down = linear(features, self.rank + self.shared)
        self.norm = nnx.RMSNorm(self.rank, rngs=rngs)
        up = jax.random.normal(rngs.params(), (2, heads, self.rank, size)) * self.rank**-0.5
        self.key_kernel, self.value_kernel = nnx.Param(up[0]), nnx.Param(up[1])
        self.score, self.fused = DotScore(size, size, rngs=rngs), attention.fused
        self.normaliser = attention.self_normaliser(rngs=rngs)
        self.sink = nnx.Param(jnp.zeros(heads)) if attention.sink else None
        self.gate = linear(features, heads * size) if attention.output_gate else None
        self.head_outputs = HeadOutputs(heads)
        self.output = linear(heads * size, features)

    def initial_state(self, batch: int, capacity: int, dtype: DTypeLike) -> Any:
        """The keys are [c; r]. The values are empty, since c serves as those too."""
        both = (jnp.zeros((batch, 1, capacity, n), dtype) for n in (self.rank + self.shared, 0))
        return KeyValueCache._make([*both, jnp.zeros(batch, jnp.int32)])

    def mix(
        self, x: States, segments: Tokens, positions: Tokens, state: Any, context: MixerContext
    ) -> Mixed:
        c, r = jnp.split(self.down(x)[:, None], [self.rank], axis=-1)
        keys = jnp.concatenate([self.norm(c), rotate(r, positions, self.rotary_base)], axis=-1)
        keys, _, visibility, state = visible_keys(
            keys, keys[..., :0], segments, positions, state, self.causal
        )
        queries = split_heads(self.query(x), self.size + self.shared)
        for_c, for_r = jnp.split(queries * queries.shape[-1] ** -0.5, [self.size], axis=-1)
        for_r = rotate(for_r, positions, self.rotary_base)
        core = AttentionCore(
            self.score,
            self.normaliser,
            soft_cap=self.soft_cap,
            sink=None if self.sink is None else self.sink[...],
            position_bias=context.position_bias,
            dropout=self.dropout,
            dropout_key=context.dropout_key,
            fused=self.fused,
        )
        c, r = jnp.split(keys, [self.rank], axis=-1)
        up_keys, up_values = self.key_kernel[...], self.value_kernel[...]
        if x.shape[1] == 1:
            queries = jnp.concatenate([for_c @ up_keys.mT, for_r], axis=-1)
            sums, weights = core.attend(queries, keys, c, visibility)
            heads = sums @ up_values
        else:  # many queries as wide as c would outweigh the heads' own keys and values
            keys = jnp.concatenate([c @ up_keys, r.repeat(len(up_keys), axis=1)], axis=-1)
            queries = jnp.concatenate([for_c, for_r], axis=-1)
            heads, weights = core.attend(queries, keys, c @ up_values, visibility)
        if self.gate:
            heads *= jax.nn.sigmoid(split_heads(self.gate(x), self.size))
        return Mixed(self.output(join_heads(self.head_outputs(heads, positions))), state, weights)
