"""The parameters of multi-head attention, and the fixed steps before and after its core."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from attnlab.attention.core import AttentionCore
from attnlab.attention.dropout import checked_rate
from attnlab.attention.heads import HeadOutputs, Heads, join_heads, split_heads
from attnlab.attention.kernels.matmul import Linear
from attnlab.attention.normalisers import NORMALISERS, Normaliser
from attnlab.attention.rotary import Base, rotate
from attnlab.attention.scores import SCORES, Score, StatefulScore, per_head, score_all_heads

Positions = Int[Array, "#batch length"]
States = Float[Array, "batch length features"]


class AttentionLayer(nnx.Module):
    """output = W_o [head_1; ...; head_h], where head_i = attention(W_q^i q, W_k^i k, W_v^i v).

    `MultiHeadAttention` and `SelfAttention` are its two ways of being called.

    Args:
        features: the size of the queries and of the output.
        heads: the number of query heads.
        key_features: the size of the keys and values; `features` by default.
        key_value_heads: fewer than `heads` gives grouped-query attention. Each key-value head has
            its own copy of the score's parameters.
        head_features: `features / heads` by default.
        score, normaliser: registered names, or constructors.
        dropout: the rate on the weights. It applies in calls that pass a `dropout_key`.
        rotary: whether to rotate queries and keys by their positions.
        rotary_base: the base of the rotation's wavelengths.
        rotate_first: whether keys are rotated before the score prepares them, even if that makes
            the score depend on their positions.
        qk_norm: RMSNorm over each head's queries and keys, before they are rotated.
        soft_cap: with c > 0, scores become c tanh(score / c).
        sink: one learned score for each head joins the softmax, and has no value.
        output_gate: each head's output is multiplied by sigmoid(W_g q).
        fused: whether to use a fast path where one applies: an accelerator's kernel, or blockwise
            attention. Those have no forward-mode derivatives.
    """

    def __init__(
        self,
        features: int,
        heads: int,
        *,
        key_features: int | None = None,
        key_value_heads: int | None = None,
        head_features: int | None = None,
        score: str | Callable[..., Score] = "scaled_dot",
        normaliser: str | Callable[..., Normaliser] = "softmax",
        dropout: float = 0.0,
        use_bias: bool = True,
        rotary: bool = False,
        rotary_base: Base = 10000.0,
        rotate_first: bool = False,
        qk_norm: bool = False,
        soft_cap: float = 0.0,
        sink: bool = False,
        output_gate: bool = False,
        fused: bool = True,
        rngs: nnx.Rngs,
    ) -> None:
        if heads < 1 or (head_features is None and features % heads):
            raise ValueError(
                f"{heads} heads do not divide {features} features. Change one of the two."
            )
        self.heads = heads
        self.key_value_heads = key_value_heads or heads
        self.head_features = size = head_features or features // heads
        self.dropout = checked_rate(dropout)
        self.rotary = rotary
        self.rotary_base = rotary_base if rotary else None
        self.fused = fused
        if heads % self.key_value_heads:
            raise ValueError(f"key_value_heads ({key_value_heads}) must divide heads ({heads}).")
        if rotary and size % 2:
            raise ValueError(f"Rotary positions need an even head size, not {size}.")

        linear = partial(Linear, use_bias=use_bias, rngs=rngs)
        self.query = linear(features, heads * size)
        self.key = linear(key_features or features, self.key_value_heads * size)
        self.value = linear(key_features or features, self.key_value_heads * size)
        self.output = linear(heads * size, features)
        self.normaliser = NORMALISERS.factory(normaliser)(rngs=rngs)

        make_score = SCORES.factory(score)
        scores = [make_score(size, size, rngs=rngs) for _ in range(self.key_value_heads)]
        if isinstance(scores[0], StatefulScore):
            raise ValueError(
                f"{type(scores[0]).__name__} carries state from step to step, which multi-head "
                f"attention cannot do. Use it as the score of a recurrent or convs2s decoder."
            )
        self.rotate_first = rotate_first or not scores[0].rotates_prepared_keys
        self.score = jax.tree.map(lambda *copies: jnp.stack(copies), *scores)

        self.query_norm = nnx.RMSNorm(size, rngs=rngs) if qk_norm else None
        self.key_norm = nnx.RMSNorm(size, rngs=rngs) if qk_norm else None
        self.soft_cap = soft_cap
        self.sink = nnx.Param(jnp.zeros(heads)) if sink else None
        self.gate = linear(features, heads * size) if output_gate else None
        self.head_outputs = HeadOutputs(heads)

    def split_heads(self, x: Float[Array, "batch length heads*head_features"]) -> Heads:
        return split_heads(x, self.head_features)

    def scores(self, queries: Heads, keys: Heads) -> Float[Array, "batch heads query key"]:
        """Applies the layer's score function to every pair, without a cap, a bias or a mask."""
        return score_all_heads(self.score, queries, keys)

    def rotated(self, x: Heads, positions: Positions) -> Heads:
        """Applies rotary positions to queries or keys. Override it to rotate only a part."""
        return rotate(x, positions, self.rotary_base)

    def _placed_queries(self, queries: Heads, positions: Positions) -> Heads:
        return self.rotated(self.query_norm(queries) if self.query_norm else queries, positions)

    def _placed_keys(self, keys: Heads, positions: Positions) -> Heads:
        return self._rotated_and_prepared(self._normed_keys(keys), positions)

    def _normed_keys(self, keys: Heads) -> Heads:
        return self.key_norm(keys) if self.key_norm else keys

    def _rotated_and_prepared(self, keys: Heads, positions: Positions) -> Heads:
        prepare = partial(per_head, self.score, type(self.score).prepare)
        if self.rotate_first:
            return prepare(self.rotated(keys, positions))
        return self.rotated(prepare(keys), positions)

    def _core(self) -> AttentionCore:
        """Returns the core with the layer's settings. A call adds its own biases and keys."""
        return AttentionCore(
            self.score,
            self.normaliser,
            soft_cap=self.soft_cap,
            sink=None if self.sink is None else self.sink[...],
            dropout=self.dropout,
            fused=self.fused,
        )

    def _joined(self, heads: Heads, x: States, positions: Positions) -> States:
        if self.gate:
            heads *= jax.nn.sigmoid(self.split_heads(self.gate(x)))
        return self.output(join_heads(self.head_outputs(heads, positions)))
