"""The time mixing of RWKV-7 (Peng et al., 2025): a delta rule with a rate for each channel.

    S <- diag(w) S - (a * kappa) (S^T kappa)^T + k' v^T
    w = exp(-exp(-1/2) sigmoid(.));  a = sigmoid(.);  kappa = unit(xi * k)
    k' = k (1 + (a - 1) alpha)
    output = W_o ((LayerNorm(S^T r) + (r . (rho * k')) v) * g)

Each of r, w, k, v, a and g reads its own mix of the token and the token before, and w, a and g pass
through bottlenecks. Later layers mix their values with those of the first `rwkv7` layer.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from attnlab.attention import (
    Call,
    Float32Param,
    Heads,
    LinearAttention,
    MixerSpec,
    States,
    Write,
    register_mixer,
    unit_length,
)

# The exponent that sets the first values of each mix.
_MIXES = {"r": 0.2, "w": 0.9, "k": 0.7, "v": 0.7, "a": 0.9, "g": 0.2}


class Bottleneck(nnx.Module):
    """y = W_up f(W_down x) + bias. Its rank is about `rank`, and W_down starts at zero."""

    def __init__(
        self, features: int, size: int, rank: float, bias: np.ndarray | None, rngs: nnx.Rngs
    ) -> None:
        rank = max(32, 32 * round(rank / 32))
        self.down = _linear(features, rank, 0, rngs)
        self.up = _linear(rank, size, 0.1 * max(size / rank, 1) ** 0.5, rngs)
        self.bias = None if bias is None else Float32Param(jnp.float32(bias))

    def __call__(self, x: States, f: Callable[[States], States] = lambda x: x) -> States:
        return self.up(f(self.down(x))) + (0 if self.bias is None else self.bias[...])


def _linear(inputs: int, outputs: int, gain: float, rngs: nnx.Rngs) -> nnx.Linear:
    first = nnx.initializers.orthogonal(gain) if gain else nnx.initializers.zeros
    return nnx.Linear(inputs, outputs, use_bias=False, kernel_init=first, rngs=rngs)


@register_mixer("rwkv7")
class RWKV7(LinearAttention):
    def __init__(self, features: int, spec: MixerSpec, *, rngs: nnx.Rngs) -> None:
        super().__init__(features, spec, rngs=rngs)
        del self.inputs, self.taps, self.decay_down, self.decay_bias, self.log_rate, self.gate
        head, size = self.key_size, self.heads * self.key_size

        # The first values vary with the channel, with its place in its head, and with the depth.
        ramp, in_head = np.linspace(0, 1, size), np.tile(np.linspace(-1, 1, head), self.heads)
        centred, zigzag = ramp - 0.5, in_head * np.abs(in_head)
        layers = max(spec.layers, spec.layer + 1)
        depth = spec.layer / max(layers - 1, 1)
        powers = np.array([*_MIXES.values()])[:, None] * (1 - spec.layer / layers)
        self.shift_gain = nnx.Param(jnp.float32(1 - (np.arange(features) / features) ** powers))
        self.query, self.key, self.value = (_linear(features, size, x, rngs) for x in (1, 0.1, 1))
        rank, first_decay = features**0.5 * head / 64, 6 * ramp ** (1 + depth**0.3) - 5.5
        self.decay = Bottleneck(features, size, 2.5 * rank, first_decay + 2.5 * zigzag, rngs)
        self.rate = Bottleneck(
            features, size, 2.5 * rank, 0.3 * zigzag + 0.4 * centred - 0.19, rngs
        )
        self.first_share = (
            Bottleneck(features, size, 1.7 * rank, 0.73 - 0.4 * centred, rngs)
            if spec.layer
            else None
        )
        self.output_gate = Bottleneck(features, size, 5 * features**0.5, None, rngs)
        self.xi = nnx.Param(jnp.float32(0.71 - 0.1 * centred))
        self.alpha, self.rho = nnx.Param(jnp.full(size, 1.02)), nnx.Param(jnp.full(size, -0.04))
        gain = nnx.initializers.constant(((spec.layer + 1) / layers) ** 0.7)
        self.head_norm = nnx.GroupNorm(
            size, self.heads, epsilon=head * 1e-5, scale_init=gain, rngs=rngs
        )
        del self.norm
        self.output = _linear(size, features, 0, rngs)

    def mixed(self, name: str, x: States, call: Call) -> States:
        """Returns the mix of each token and the token before that r, w, k, v, a or g reads."""
        if "before" not in call.extras:
            call.extras["before"] = call.shift("x", x[:, None])
        return x + self.shift_gain[[*_MIXES].index(name)] * (call.extras["before"][:, 0] - x)

    def queries(self, x: States, call: Call) -> Heads:
        # RWKV-7 does not divide by the root of the key size.
        return self.split_heads(self.query(self.mixed("r", x, call))) * self.key_size**0.5

    def writes(self, x: States, call: Call) -> list[Write]:
        for_w, for_k, for_v, for_a = (self.mixed(name, x, call) for name in "wkva")
        log_w = -np.exp(-0.5) * jax.nn.sigmoid(self.decay(for_w, jnp.tanh))
        k, v, a = self.key(for_k), self.value(for_v), jax.nn.sigmoid(self.rate(for_a))
        first_values = call.shared.setdefault("rwkv7 values", v[:, None])[:, 0]
        if self.first_share:
            v += jax.nn.sigmoid(self.first_share(for_v)) * (first_values - v)
        kappa = unit_length(self.split_heads(self.xi[...] * k))
        k *= 1 + (a - 1) * self.alpha[...]
        log_w, k, v, a = map(self.split_heads, (log_w, k, v, a))
        call.extras["key"], call.values = k, v
        # RWKV-7 erases from the state before its decay. The division is safe, since w > 0.54.
        return [Write(a * kappa, 0 * v, log_w, erase=kappa / jnp.exp(log_w)), Write(k, v)]

    def read_out(self, heads: Heads, x: States, call: Call) -> Heads:
        assert call.values is not None
        r, rho = call.queries / self.key_size**0.5, self.rho[...].reshape(self.heads, 1, -1)
        bonus = jnp.sum(r * rho * call.extras["key"], axis=-1, keepdims=True) * call.values
        joined = self.join_heads(heads)
        normed = self.head_norm(joined.reshape(-1, joined.shape[-1])).reshape(joined.shape)
        gate = self.output_gate(self.mixed("g", x, call), jax.nn.sigmoid)
        return (self.split_heads(normed) + bonus) * self.split_heads(gate)
