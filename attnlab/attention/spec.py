"""The settings under `model.attention`, and the attention layers that they describe."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Protocol, TypedDict, Unpack

from flax import nnx

from attnlab.attention.eviction import Eviction, Streaming
from attnlab.attention.multi_head import MultiHeadAttention
from attnlab.attention.normalisers import Normaliser
from attnlab.attention.registry import setting
from attnlab.attention.rotary import Base
from attnlab.attention.scores import Score
from attnlab.attention.single_head import Attention


class LayerOptions(TypedDict, total=False):
    """The keywords of `AttentionLayer`, whose docstring explains them."""

    heads: int
    key_features: int | None
    key_value_heads: int | None
    head_features: int | None
    score: Callable[..., Score]
    normaliser: Callable[..., Normaliser]
    dropout: float
    use_bias: bool
    rotary: bool
    rotary_base: Base
    rotate_first: bool
    qk_norm: bool
    soft_cap: float
    sink: bool
    output_gate: bool
    fused: bool


class HasFeatures(Protocol):
    @property
    def features(self) -> int: ...


@dataclasses.dataclass(frozen=True)
class AttentionSpec:
    """Builds the attention layers that `model.attention` describes."""

    score: Callable[..., Score] | None  # None: no cross-attention
    normaliser: Callable[..., Normaliser]
    self_score: Callable[..., Score]
    self_normaliser: Callable[..., Normaliser]
    heads: Annotated[
        int, setting("In a Transformer. Other decoders have one head.", at_least=1)
    ] = 4
    key_value_heads: Annotated[
        int | None, setting("Fewer give grouped-query attention. None: as heads.", at_least=1)
    ] = None
    head_features: Annotated[
        int | None, setting("The size of a head. None: width / heads.", at_least=1)
    ] = None
    dropout: Annotated[float, setting("Dropout on the attention weights.", at_least=0, below=1)] = (
        0.0
    )
    fused: Annotated[
        bool, setting("Use fast paths: an accelerator's kernel, or blocks.", resumable=True)
    ] = True
    use_bias: bool = True
    qk_norm: Annotated[bool, "RMSNorm over each head's queries and keys."] = False
    soft_cap: Annotated[
        float, setting("With c > 0, scores become c tanh(score / c). 0: no cap.", at_least=0)
    ] = 0.0
    sink: Annotated[bool, "An attention sink: one learned score a head joins the softmax."] = False
    output_gate: Annotated[bool, "Multiply each head's output by a sigmoid gate."] = False
    cache_budget: Annotated[
        int,
        setting("The most keys that a decoder's query sees, its own included. 0: all.", at_least=0),
    ] = 0
    eviction: Callable[..., Eviction] = Streaming
    rotate_first: Annotated[
        bool | None,
        setting(
            "Rotate keys before the bilinear map, as workdirs of format 1 do. None: after it.",
        ),
    ] = None

    def single_head(self, features: int, memory: HasFeatures, rngs: nnx.Rngs) -> Attention | None:
        if self.score is None:
            return None
        return Attention(
            features,
            memory.features,
            score=self.score,
            normaliser=self.normaliser,
            dropout=self.dropout,
            rngs=rngs,
        )

    def cross_attention(
        self, features: int, memory: HasFeatures, rngs: nnx.Rngs, **options: Unpack[LayerOptions]
    ) -> MultiHeadAttention | None:
        """Builds a decoder's attention to `memory`. `options` override the layer's keywords."""
        if self.score is None:
            return None
        keywords = self._shared_options()
        keywords |= {"score": self.score, "normaliser": self.normaliser}
        keywords["key_features"] = memory.features
        return MultiHeadAttention(features, **keywords | options, rngs=rngs)

    def self_attention(
        self, features: int, rngs: nnx.Rngs, rotary: bool = False
    ) -> MultiHeadAttention:
        return MultiHeadAttention(features, **self.self_options() | {"rotary": rotary}, rngs=rngs)

    def self_options(self) -> LayerOptions:
        """Returns the keywords of `MultiHeadAttention` for self-attention."""
        return self._shared_options() | {
            "score": self.self_score,
            "normaliser": self.self_normaliser,
            "rotate_first": bool(self.rotate_first),
        }

    def _shared_options(self) -> LayerOptions:
        return LayerOptions(
            heads=self.heads,
            key_value_heads=self.key_value_heads,
            head_features=self.head_features,
            dropout=self.dropout,
            use_bias=self.use_bias,
            fused=self.fused,
            qk_norm=self.qk_norm,
            soft_cap=self.soft_cap,
            sink=self.sink,
            output_gate=self.output_gate,
        )
