"""Gated DeltaNet (Yang et al., 2024): a token replaces what the state holds under its key.

    S <- exp(g) S;  S <- S + beta k (v - S^T k)^T,  with beta = sigmoid(W_b x)

The rest is `LinearAttention`'s default. Keys total 3/4 of the width, and values twice as much.
A step multiplies S by I - beta k k^T, whose eigenvalue 1 - beta can be negative if beta is doubled.
Tracking parity needs that (Grazzi et al., 2024).
"""

from typing import Annotated, Literal

import jax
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
ValueHeads = Annotated[int | None, setting("The heads. None: as in attention.", at_least=1)]
KeyHeads = Annotated[int | None, setting("Fewer let heads share queries and keys.", at_least=1)]
Decay = Annotated[Literal["head", "channel"], "One decay for each head, or for each key channel."]
Kernel = Annotated[int, setting("The short convolution's kernel size. 1: none.", at_least=1)]
Epsilon = Annotated[float, setting("The heads' norm adds this to the variance.", at_least=1e-30)]
Negative = Annotated[bool, "Let beta reach 2, so that a step can flip the state's sign."]
Block = Annotated[
    Literal["published", "gated_linear"],
    "The layer around the rule: the paper's, or gated_linear's.",
]


@register_mixer("gated_delta")
class GatedDeltaNet(LinearAttention):
    def __init__(
        self,
        features: int,
        spec: MixerSpec,
        *,
        key_size: KeySize = None,
        value_size: ValueSize = None,
        value_heads: ValueHeads = None,
        key_heads: KeyHeads = None,
        decay: Decay = "head",
        kernel: Kernel = 4,
        norm_epsilon: Epsilon = 1e-5,
        negative_eigenvalues: Negative = False,
        block: Block = "published",
        rngs: nnx.Rngs,
    ) -> None:
        if block == "published":
            key_size = key_size or max(3 * spec.head_features(features) // 4, 1)
            value_size = value_size or 2 * key_size
        super().__init__(
            features,
            spec,
            key_size=key_size,
            value_size=value_size,
            value_heads=value_heads,
            key_heads=key_heads,
            decay=decay,
            kernel=kernel,
            norm_epsilon=norm_epsilon,
            rngs=rngs,
        )
        if block == "gated_linear":
            self.use_gated_linear_block(spec, rngs)
        self.beta = nnx.Linear(features, self.heads, use_bias=False, rngs=rngs)
        self.largest_beta = 2 if negative_eigenvalues else 1

    def writes(self, x: States, call: Call) -> Write:
        beta = self.largest_beta * jax.nn.sigmoid(self.split_heads(self.beta(x)))
        return self.plain_write(x, call).with_delta_rule(beta)
