"""Mixers built on linear attention. Their state is one matrix for each head, at any length."""

from functools import partial
from typing import Annotated, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from attnlab.attention.heads import HeadOutputs, join_heads
from attnlab.attention.kernels.linear_attention import linear_attention
from attnlab.attention.kernels.matmul import Linear
from attnlab.attention.mixers import (
    Mixed,
    Mixer,
    MixerContext,
    MixerSpec,
    States,
    Tokens,
    register_mixer,
)
from attnlab.attention.precision import Float32Param
from attnlab.attention.registry import setting

Decay = Annotated[Literal["head", "channel"], "One decay for each head, or for each key channel."]
Kernel = Annotated[int, setting("The short convolution's kernel size. 1: none.", at_least=1)]
_DECAY_RANK = 16


class LinearState(NamedTuple):
    matrices: Float[Array, "batch heads key value"]
    recent: Float[Array, "batch kernel-1 channels"]  # the convolution's last inputs


@register_mixer("gated_linear")
class GatedLinearAttention(Mixer):
    """GLA (Yang et al., 2023), or with a decay for each head the rule of Mamba-2.

    q, k, v = SiLU(causal convolution(W x));  g = -softplus(W_g x + b)
    output = W_o (RMSNorm(linear_attention(q, k, v, g)) * SiLU(W_r x))

    In an encoder, the results of both directions are added.
    """

    has_scores = False
    delta_rule: ClassVar[bool] = False
    largest_beta = 1

    def __init__(
        self,
        features: int,
        spec: MixerSpec,
        *,
        decay: Decay = "channel",
        kernel: Kernel = 4,
        rngs: nnx.Rngs,
    ) -> None:
        self.heads, self.size, self.causal = spec.heads, spec.head_features(features), spec.causal
        self.decay_shape = (self.heads, self.size) if decay == "channel" else (self.heads,)
        inner, linear = self.heads * self.size, partial(Linear, use_bias=False, rngs=rngs)
        decays = inner if decay == "channel" else self.heads
        self.inputs = linear(features, 3 * inner)
        self.taps = nnx.Param(
            nnx.initializers.normal(kernel**-0.5)(rngs.params(), (kernel, 3 * inner))
        )
        rank = min(decays, _DECAY_RANK)
        self.decay_down = linear(features, rank)
        self.decay_up = linear(rank, decays) if rank < decays else None
        # At first, memories last for 10 to 1,000 positions.
        self.decay_bias = Float32Param(jnp.linspace(jnp.log(1e-3), jnp.log(1e-1), decays))
        self.beta = linear(features, self.heads) if self.delta_rule else None
        self.norm = nnx.RMSNorm(self.size, rngs=rngs)
        self.gate = linear(features, inner)
        self.head_outputs = HeadOutputs(self.heads)
        self.output = Linear(inner, features, use_bias=spec.use_bias, rngs=rngs)

    def initial_state(self, batch: int, capacity: int, dtype: DTypeLike) -> LinearState:
        kernel, channels = self.taps.shape
        matrices = jnp.zeros((batch, self.heads, self.size, self.size), jnp.float32)
        return LinearState(matrices, jnp.zeros((batch, kernel - 1, channels), dtype))

    def mix(
        self,
        x: States,
        segments: Tokens,
        positions: Tokens,
        state: LinearState | None,
        context: MixerContext,
    ) -> Mixed:
        batch, length, _ = x.shape
        matrices, recent = state or self.initial_state(batch, 0, x.dtype)
        convolved, recent = short_convolution(self.inputs(x), self.taps[...], segments, recent)
        q, k, v = jnp.unstack(
            jax.nn.silu(convolved).reshape(batch, length, 3, self.heads, -1), axis=2
        )
        rate = self.decay_down(x)
        rate = (self.decay_up(rate) if self.decay_up else rate) + self.decay_bias[...]
        real = (segments != 0)[..., None]  # padding neither decays the state nor writes to it
        g = jnp.where(real, -jax.nn.softplus(rate.astype(jnp.float32)), 0)
        beta = None
        if self.beta:
            q, k, beta = _unit(q), _unit(k), self.largest_beta * jax.nn.sigmoid(self.beta(x))
        k *= real[..., None]

        def one_way(
            segments: Array, q: Array, k: Array, v: Array, g: Array, beta: Array | None
        ) -> tuple[Array, Array]:
            is_new = (jnp.diff(segments, prepend=segments[:, :1]) != 0) & (segments != 0)
            g = jnp.where(is_new[..., None], -jnp.inf, g).reshape(batch, length, *self.decay_shape)
            return linear_attention(q, k, v, g, beta, matrices if state else None)

        def attend(v: Array) -> tuple[Array, Array]:
            output, last = one_way(*(inputs := (segments, q, k, v, g, beta)))
            if not self.causal:
                output += one_way(*jax.tree.map(lambda y: y[:, ::-1], inputs))[0][:, ::-1]
            return output, last

        output, matrices = attend(v)
        gate = jax.nn.silu(self.gate(x)).reshape(output.shape)
        heads = self.head_outputs((self.norm(output) * gate).swapaxes(1, 2), positions)
        weights = None
        if state is None and context.dropout_key is None:
            # The output is linear in the values, so one-hot values give each position's weight.
            one_hot = jnp.broadcast_to(jnp.eye(length)[:, None], (*q.shape[:3], length))
            weights = attend(one_hot)[0].swapaxes(1, 2)
        return Mixed(
            self.output(join_heads(heads)), state and LinearState(matrices, recent), weights
        )


@register_mixer("gated_delta")
class GatedDeltaNet(GatedLinearAttention):
    """Gated DeltaNet (Yang et al., 2024), or with a decay for each channel Kimi's KDA.

    Queries and keys have length 1, and the delta rule writes with beta = sigmoid(W_b x). A step
    multiplies the state by I - beta k k^T, with the eigenvalue 1 - beta. Doubling beta lets that
    be negative, which parity needs (Grazzi et al., 2024).
    """

    delta_rule = True

    def __init__(
        self,
        features: int,
        spec: MixerSpec,
        *,
        decay: Decay = "head",
        kernel: Kernel = 4,
        negative_eigenvalues: Annotated[
            bool, "Let beta reach 2, so that a step can flip the state's sign."
        ] = False,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(features, spec, decay=decay, kernel=kernel, rngs=rngs)
        self.largest_beta = 2 if negative_eigenvalues else 1


def _unit(x: Array) -> Array:
    squares = jnp.sum(x * x, axis=-1, keepdims=True, dtype=jnp.float32)
    return x * jax.lax.rsqrt(squares + 1e-6)


def short_convolution(
    x: States, taps: Float[Array, "kernel channels"], segments: Tokens, recent: Array
) -> tuple[States, Array]:
    """Applies a causal depthwise convolution within each sequence.

    Also returns the last real inputs, which are `recent` in the next call.
    """
    length, history = x.shape[1], len(taps) - 1
    extended = jnp.concatenate([recent, x], axis=1)
    extended_segments = jnp.pad(segments, [(0, 0), (history, 0)], constant_values=1)
    total = 0
    for offset, tap in enumerate(taps):
        same_sequence = extended_segments[:, offset : offset + length] == segments
        shifted = jnp.where(same_sequence[..., None], extended[:, offset : offset + length], 0)
        total += shifted.reshape(-1, len(tap)) * tap  # XLA sums a tap's gradient faster in 2-D
    last = jnp.count_nonzero(segments, axis=1)[:, None] + jnp.arange(history)
    return jnp.reshape(total, x.shape), jnp.take_along_axis(extended, last[..., None], axis=1)
