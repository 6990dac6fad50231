"""Score, normalise, sum, for all heads at once, and the choice of an equal fast path."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from attnlab.attention.dropout import DropoutKey, dropout
from attnlab.attention.heads import Heads, grouped, weighted_sum
from attnlab.attention.kernels import blocked, fused
from attnlab.attention.masks import Visibility
from attnlab.attention.normalisers import Normaliser, Softmax, normalise, soft_capped
from attnlab.attention.scores import DotScore, ScaledDotScore, Score, is_pairwise, per_head

Weights = Float[Array, "batch heads query key"]
Distances = Int[Array, "#batch query key"]
PositionBias = Callable[[Distances], Float[Array, "#batch heads query key"]]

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

    def scores(self, queries: Heads, keys: Heads, distance: Distances) -> Weights:
        by_group = grouped(queries, keys.shape[1])
        scores = per_head(self.score, type(self.score).__call__, by_group, keys)
        scores = soft_capped(scores.reshape(*queries.shape[:3], -1), self.soft_cap)
        if self.position_bias:
            scores += self.position_bias(distance)
        return scores if self.bias is None else scores + self.bias

    def weights(self, queries: Heads, keys: Heads, visibility: Visibility) -> Weights:
        mask, distance = visibility.mask(), visibility.distance()
        scores = self.scores(queries, keys, distance)
        return normalise(self.normaliser, scores, mask[:, None], distance[:, None], self.sink)

    def attend(
        self,
        queries: Heads,
        keys: Heads,
        values: Heads,
        visibility: Visibility,
        return_weights: bool = True,
    ) -> tuple[Heads, Weights | None]:
        """Under `jit`, a fast path never makes weights that nobody reads."""
        heads = self._fast_path(queries, keys, values, visibility)
        if heads is not None and not return_weights:
            return heads, None
        weights = self.weights(queries, keys, visibility)
        if heads is None:
            heads = weighted_sum(dropout(weights, self.dropout, self.dropout_key), values)
        return heads, weights

    def _fast_path(
        self, queries: Heads, keys: Heads, values: Heads, visibility: Visibility
    ) -> Heads | None:
        paths, kind = _paths.get(set()), type(self.score)
        to_both = {
            "fused attention is turned off": not self.fused,
            "the normaliser is not softmax": type(self.normaliser) is not Softmax,
            "the scores have a bias for each query and key": self.bias is not None,
        }
        to_kernel = {
            "the score is not dot or scaled_dot": kind not in (DotScore, ScaledDotScore),
            "the weights have dropout": self.dropout > 0 and self.dropout_key is not None,
            "the scores have a bias by distance": self.position_bias is not None,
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
                    self.scores, queries, keys, values, visibility, *drop, is_product
                )
                if self.sink is not None:  # the keys' share is sum / (sum + exp(sink))
                    heads *= jax.nn.sigmoid(log_sum - self.sink[:, None])[..., None]
                return jnp.asarray(heads, values.dtype)
            reason = "the score depends on more than its own query and key"
        paths.add(f"plain, because {reason}")
        return None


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
