"""`gated_linear`: linear attention with a decay and without erasing, in a plain layer."""

import jax.numpy as jnp
from flax import nnx

from attnlab.attention.kernels.matmul import Linear
from attnlab.attention.linear import Decay, Kernel, LinearAttention
from attnlab.attention.mixers import MixerSpec, register_mixer
from attnlab.attention.precision import Float32Param

_DECAY_RANK = 16


@register_mixer("gated_linear")
class GatedLinearAttention(LinearAttention):
    """The recurrence of GLA (Yang et al., 2023), with a short convolution that GLA lacks.

    S <- diag(exp g) S + k v^T,  with g = -softplus(W_g x + b), where W_g has rank 16 at most
    """

    has_unit_keys = False

    def __init__(
        self,
        features: int,
        spec: MixerSpec,
        *,
        decay: Decay = "channel",
        kernel: Kernel = 4,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(features, spec, decay=decay, kernel=kernel, rngs=rngs)
        use_plain_layer(self, spec, rngs)


def use_plain_layer(layer: LinearAttention, spec: MixerSpec, rngs: nnx.Rngs) -> None:
    """Gives a layer the convolution, the decay, the norm and the output bias of `gated_linear`."""
    normal = nnx.initializers.normal(len(layer.taps) ** -0.5)
    layer.taps = nnx.Param(normal(rngs.params(), layer.taps.shape))
    decays = len(layer.decay_bias)
    rank = min(decays, _DECAY_RANK)
    layer.decay_down = Linear(layer.features, rank, use_bias=False, rngs=rngs)
    layer.decay_up = Linear(rank, decays, use_bias=False, rngs=rngs) if rank < decays else None
    # At first, memories last for 10 to 1,000 positions.
    layer.decay_bias = Float32Param(jnp.linspace(jnp.log(1e-3), jnp.log(1e-1), decays))
    layer.log_rate = None
    layer.norm.epsilon = 1e-6
    all_values = layer.heads * layer.value_size
    layer.output = Linear(all_values, layer.features, use_bias=spec.use_bias, rngs=rngs)
