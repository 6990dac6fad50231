"""The settings under `model.transformer`, which an encoder and a decoder share."""

import dataclasses
import math
from typing import Annotated, Literal

from flax import nnx

from attnlab.attention.registry import setting
from attnlab.attention.rotary import Base, ScaledBase
from attnlab.models.positions import MaxPositions


@dataclasses.dataclass(frozen=True)
class TransformerSettings:
    feed_forward: Annotated[
        int | None,
        setting("The feed-forward hidden size. None: 4 times the width. 0: no net.", at_least=0),
    ] = None
    activation: Annotated[
        Literal["relu", "gelu", "exact_gelu", "silu"],
        "The feed-forward net's activation. gelu is the tanh approximation.",
    ] = "relu"
    gated: Annotated[bool, "A gated feed-forward net, as in GLU and SwiGLU."] = False
    inner_dropout: Annotated[
        bool, "model.dropout also acts in the feed-forward net and after the last norm, as in T5."
    ] = False
    convolution: Annotated[
        int,
        setting(
            "The kernel of a short convolution on a decoder's embeddings. 0: none.", at_least=0
        ),
    ] = 0
    mixer_convolution: Annotated[
        int,
        setting(
            "The kernel of a residual causal convolution before each mixer. 0: none.", at_least=0
        ),
    ] = 0
    norm: Annotated[Literal["pre", "post"], "Pre-norm or post-norm."] = "pre"
    parallel_residual: Annotated[
        bool, "The feed-forward net reads the layer's input, beside the mixer, as in GPT-NeoX."
    ] = False
    norm_kind: Annotated[Literal["layer", "rms"], "LayerNorm or RMSNorm."] = "layer"
    norm_epsilon: Annotated[float, setting("A norm adds this to the variance.", at_least=1e-30)] = (
        1e-6
    )
    bias: Annotated[bool, "Biases in projections and norms."] = True
    positions: Annotated[
        Literal["sinusoidal", "learned", "rotary", "relative", "alibi", "none"],
        "The position encoding.",
    ] = "sinusoidal"
    max_positions: MaxPositions = None
    scale_positions: Annotated[bool, "Multiply learned positions by the root of the width."] = True
    rotary_base: Annotated[float, setting("The base of the rotary wavelengths.", at_least=1)] = (
        10000.0
    )
    rotary_fraction: Annotated[
        float, setting("The share of a head's features that is rotated.", at_least=1e-6, at_most=1)
    ] = 1.0
    rotary_scaling: Annotated[
        Literal["none", "linear", "llama3", "yarn"],
        "How rotary positions stretch to a longer context.",
    ] = "none"
    rotary_factor: Annotated[
        float, setting("The factor by which rotary positions stretch.", at_least=1)
    ] = 1.0
    rotary_length: Annotated[
        int, setting("llama3 and yarn: the context length before the stretch.", at_least=1)
    ] = 2048
    rotary_slow_turns: Annotated[
        float,
        setting(
            "A pair of features with fewer turns in rotary_length is stretched.", at_least=1e-6
        ),
    ] = 1.0
    rotary_fast_turns: Annotated[
        float | None,
        setting("A pair with more turns is not stretched. None: 4, or 32 in yarn.", at_least=1e-6),
    ] = None
    rotary_gain: Annotated[
        float | None,
        setting("yarn: multiplies queries and keys. None: 1 + 0.1 ln(factor).", at_least=0),
    ] = None
    relative_buckets: Annotated[int, setting("Buckets of relative positions.", at_least=4)] = 32
    relative_max_distance: Annotated[
        int, setting("The distance at which the last bucket begins.", at_least=1)
    ] = 128

    def rotary(self) -> Base:
        base, kind, fraction = self.rotary_base, self.rotary_scaling, self.rotary_fraction
        if kind == "none":
            return base if fraction == 1 else ScaledBase(base, "linear", 1, fraction=fraction)
        if kind == "linear":
            return ScaledBase(base, kind, self.rotary_factor, fraction=fraction)
        turns = self.rotary_slow_turns, self.rotary_fast_turns or (32.0 if kind == "yarn" else 4.0)
        if turns[0] >= turns[1]:
            raise ValueError("rotary_fast_turns must be more than rotary_slow_turns.")
        gain = self.rotary_gain or 1 + 0.1 * math.log(self.rotary_factor) if kind == "yarn" else 1.0
        return ScaledBase(base, kind, self.rotary_factor, self.rotary_length, turns, gain, fraction)

    def make_norm(self, features: int, rngs: nnx.Rngs) -> nnx.LayerNorm | nnx.RMSNorm:
        if self.norm_kind == "rms":
            return nnx.RMSNorm(features, epsilon=self.norm_epsilon, rngs=rngs)
        return nnx.LayerNorm(features, epsilon=self.norm_epsilon, use_bias=self.bias, rngs=rngs)
