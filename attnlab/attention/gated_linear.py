"""`gated_linear`: linear attention with a decay and without erasing, in a plain layer."""

from flax import nnx

from attnlab.attention.linear import Decay, Kernel, LinearAttention
from attnlab.attention.mixers import MixerSpec, register_mixer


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
        self.use_gated_linear_block(spec, rngs)
