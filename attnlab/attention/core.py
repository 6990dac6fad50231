"""Score, normalise, sum, for all heads at once, and the choice of an equal fast path."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from attnlab.attention.dropout import DropoutKey, dropout
from attnlab.attention.heads import Extras, Heads, WithExtras, weighted_sum
from attnlab.attention.kernels import blocked, fused
from attnlab.attention.masks import HIDDEN_SCORE, Visibility
from attnlab.attention.normalisers import Normaliser, Softmax, normalise, soft_capped
from attnlab.attention.scores import DotScore, ScaledDotScore, Score, is_pairwise, of_all_heads

Weights = Float[Array, "batch heads query key"]
Distances = Int[Array, "#batch query key"]
PositionBias = Callable[[Distances], Float[Array, "#batch heads query key"]]
ScoreMod = Callable[[Weights, Extras, Extras, Distances], Weights]

_paths: contextvars.ContextVar[set[str]] = contextvars.ContextVar("paths")


@dataclasses.dataclass(frozen=True)
class AttentionCore:
    """All that lies between the projections of queries, keys and values, and that of the output."""

    score: Score  # its parameters are stacked, with a copy for each head of keys
    normaliser: Normaliser
    soft_cap: float = 0.0
    sink: Float[Array, "heads"] | None = None
    position_bias: PositionBias | None = None
    bias: Float[Array, "#batch #heads query key"] | None = None
    dropout: float = 0.0
    dropout_key: DropoutKey = None
    fused: bool = True
    score_mod: ScoreMod | None = None
    query_extras: Extras = dataclasses.field(default_factory=dict)  # for `score_mod`
    key_extras: Extras = dataclasses.field(default_factory=dict)

    def scores(self, q: WithExtras, k: WithExtras, distance: Distances) -> Weights:
        scores = soft_capped(of_all_heads(self.score, q.vectors, k.vectors), self.soft_cap)
        if self.position_bias:
            scores += self.position_bias(distance)
        if self.score_mod:
            scores = _modified(self.score_mod, scores, q.extras, k.extras, distance)
        return scores if self.bias is None else scores + self.bias

    def weights(self, q: WithExtras, k: WithExtras, visibility: Visibility) -> Weights:
        mask, distance = visibility.mask()[:, None], visibility.distance()
        scores = self.scores(q, k, distance)
        if self.score_mod:  # it hides a key with -inf
            mask &= ~(scores < HIDDEN_SCORE / 2)
        return normalise(self.normaliser, scores, mask, distance[:, None], self.sink)

    def attend(
        self,
        queries: Heads,
        keys: Heads,
        values: Heads,
        visibility: Visibility,
        return_weights: bool = True,
    ) -> tuple[Heads, Weights | None]:
        """Under `jit`, a fast path never makes weights that nobody reads."""
        q, k = WithExtras(queries, self.query_extras), WithExtras(keys, self.key_extras)
        heads = self._fast_path(q, k, values, visibility)
        if heads is not None and not return_weights:
            return heads, None
        weights = self.weights(q, k, visibility)
        if heads is None:
            heads = weighted_sum(dropout(weights, self.dropout, self.dropout_key), values)
        return heads, weights

    def _fast_path(
        self, q: WithExtras, k: WithExtras, values: Heads, visibility: Visibility
    ) -> Heads | None:
        paths, kind, queries, keys = _paths.get(set()), type(self.score), q.vectors, k.vectors
        to_both = {
            "fused attention is turned off": not self.fused,
            "the normaliser is not softmax": type(self.normaliser) is not Softmax,
            "the scores have a bias for each query and key": self.bias is not None,
        }
        to_kernel = {
            "the score is not dot or scaled_dot": kind not in (DotScore, ScaledDotScore),
            "the weights have dropout": self.dropout > 0 and self.dropout_key is not None,
            "the scores have a bias by distance": self.position_bias is not None,
            "the mixer has a score_mod": self.score_mod is not None,
            "there is a sink or a soft cap": self.sink is not None or self.soft_cap > 0,
        }
        reason = _first(to_both | fused.obstacles(queries, keys, values, visibility) | to_kernel)
        if reason is None:
            paths.add(f"fused ({fused.describe(visibility)})")
            scale = queries.shape[-1] ** -0.5 if kind is ScaledDotScore else 1.0
            return fused.attend(queries, keys, values, visibility, scale)

        is_long = blocked.pays(queries.shape[2], keys.shape[2], visibility.window)
        if is_long and not (reason := _first(to_both)):
            if is_pairwise(self.score, queries.shape[-1], keys.shape[-1]):
                paths.add("in blocks")
                is_product = issubclass(kind, DotScore) or kind.rotates_prepared_keys
                drop = self.dropout, self.dropout_key
                heads, log_sum = blocked.attend(
                    self.scores, q, k, values, visibility, *drop, is_product
                )
                if self.sink is not None:  # the keys' share is sum / (sum + exp(sink))
                    heads *= jax.nn.sigmoid(log_sum - self.sink[:, None])[..., None]
                return jnp.asarray(heads, values.dtype)
            reason = "the score depends on more than its own query and key"
        paths.add(f"plain, because {reason}")
        return None


def _modified(
    score_mod: ScoreMod, scores: Weights, q: Extras, k: Extras, distance: Distances
) -> Weights:
    def for_each_head(x: Array) -> Array:
        """An array for each key-value head serves the query heads of its group."""
        group, rest = divmod(scores.shape[1], x.shape[1])
        return x if x.shape[1] == 1 or group == 1 or rest else x.repeat(group, axis=1)

    def one_row(*arrays: Any) -> Array:
        return score_mod(*jax.tree.map(lambda x: x[None], arrays))[0]

    q, k = jax.tree.map(for_each_head, (q, k))
    # Row by row if they differ in their distances, whose batch axis would else meet the heads.
    result = (score_mod if len(distance) == 1 else jax.vmap(one_row))(scores, q, k, distance)
    if result.shape != scores.shape:
        raise ValueError(
            f"score_mod must keep the shape of the scores, {scores.shape}, not {result.shape}."
        )
    return result


def _first(obstacles: dict[str, bool]) -> str | None:
    return next((name for name, holds in obstacles.items() if holds), None)


@contextlib.contextmanager
def paths_taken() -> Iterator[set[str]]:
    """Collects, in words, the paths of the attention layers that are traced inside."""
    paths: set[str] = set()
    token = _paths.set(paths)
    try:
        yield paths
    finally:
        _paths.reset(token)
