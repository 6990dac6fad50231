"""Attention with one head and no projections, as a recurrent decoder uses it."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PyTree

from attnlab.attention.dropout import DropoutKey, checked_rate, dropout
from attnlab.attention.heads import HeadOutputs
from attnlab.attention.masks import checked_mask, distances
from attnlab.attention.normalisers import NORMALISERS, Normaliser, normalise
from attnlab.attention.scores import SCORES, Score, StatefulScore


class Attended(NamedTuple):
    output: Float[Array, "batch query value_features"]
    weights: Float[Array, "batch query key"]  # before dropout
    state: PyTree  # a stateful score's, else None


class Attention(nnx.Module):
    """c = sum_j alpha_j v_j, where alpha = normalise(score(k_j, q)).

    `score` and `normaliser` are registered names, or constructors such as
    `functools.partial(MLPScore, mlp_features=32)`.
    """

    def __init__(
        self,
        query_features: int,
        key_features: int,
        *,
        score: str | Callable[..., Score] = "scaled_dot",
        normaliser: str | Callable[..., Normaliser] = "softmax",
        dropout: float = 0.0,
        rngs: nnx.Rngs,
    ) -> None:
        self.score = SCORES.factory(score)(query_features, key_features, rngs=rngs)
        self.normaliser = NORMALISERS.factory(normaliser)(rngs=rngs)
        self.dropout = checked_rate(dropout)
        self.head_outputs = HeadOutputs(1)

    def __call__(
        self,
        queries: Float[Array, "batch query query_features"],
        keys: Float[Array, "batch key key_features"],
        values: Float[Array, "batch key value_features"] | None = None,
        *,
        mask: Bool[Array, "#batch #query key"] | None = None,
        dropout_key: DropoutKey = None,
    ) -> Attended:
        """Attends in one call. The values default to the keys."""
        prepared, state = self.start(keys)
        values = keys if values is None else values
        return self.attend(
            queries, prepared, values, mask=mask, state=state, dropout_key=dropout_key
        )

    def start(self, keys: Float[Array, "batch key key_features"]) -> tuple[Array, PyTree]:
        """Returns the prepared keys and the score's first state. A source needs this only once."""
        prepared = self.score.prepare(keys)
        if isinstance(self.score, StatefulScore):
            return prepared, self.score.start(prepared)
        return prepared, None

    def attend(
        self,
        queries: Float[Array, "batch query query_features"],
        prepared_keys: Float[Array, "batch key features"],
        values: Float[Array, "batch key value_features"],
        *,
        mask: Bool[Array, "#batch #query key"] | None = None,
        positions: Int[Array, "#batch query"] | None = None,
        key_positions: Int[Array, "#batch key"] | None = None,
        state: PyTree = None,
        dropout_key: DropoutKey = None,
    ) -> Attended:
        """Attends to keys from `start`. Positions count from 0 unless they are given.

        A stateful score takes the queries one after another.
        """
        (batch, count, _), length = queries.shape, values.shape[1]
        mask = checked_mask(mask, batch, count, length)
        positions = jnp.arange(count)[None] if positions is None else positions
        key_positions = jnp.arange(length)[None] if key_positions is None else key_positions
        distance, score = distances(positions, key_positions), self.score

        if isinstance(score, StatefulScore):

            def step(state: PyTree, one_query: list[Array]) -> tuple[PyTree, Array]:
                query, mask, distance = (array[:, None] for array in one_query)
                scores = score.step(query, prepared_keys, state)
                weights = normalise(self.normaliser, scores, mask, distance)
                return score.update(state, weights.astype(values.dtype)), weights[:, 0]

            by_query = [queries, jnp.broadcast_to(mask, (batch, count, length)), distance]
            state, weights = jax.lax.scan(step, state, [array.swapaxes(0, 1) for array in by_query])
            weights = weights.swapaxes(0, 1)
        else:
            weights = normalise(self.normaliser, score(queries, prepared_keys), mask, distance)
        output = dropout(weights, self.dropout, dropout_key).astype(values.dtype) @ values
        return Attended(self.head_outputs(output[:, None], positions)[:, 0], weights, state)
