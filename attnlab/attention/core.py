"""Score, normalise, sum, for all heads at once, and the choice of an equal fast path."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from attnlab.attention.dependence import is_pairwise, is_rowwise, mixes_key_heads
from attnlab.attention.dropout import DropoutKey, dropout
from attnlab.attention.heads import Extras, Heads, WithExtras, weighted_sum
from attnlab.attention.kernels import blocked, fused, rows
from attnlab.attention.masks import HIDDEN_SCORE, Visibility
from attnlab.attention.normalisers import NORMALISERS, Normaliser, Softmax, normalise, soft_capped
from attnlab.attention.scores import SCORES, DotScore, ScaledDotScore, Score, score_all_heads

Weights = Float[Array, "batch heads query key"]
Distances = Int[Array, "#batch query key"]
PositionBias = Callable[[Distances], Float[Array, "#batch heads query key"]]
ScoreMod = Callable[[Weights, Extras, Extras, Distances], Weights]
# The parts of a core that a user may have written.
Parts = tuple[Score, Normaliser, ScoreMod | None]

_paths: contextvars.ContextVar[set[str]] = contextvars.ContextVar("paths")


@dataclasses.dataclass(frozen=True)
class AttentionCore:
    """Attention between its input projections and its output projection."""

    score: Score  # its parameters are stacked, with a copy for each head of keys
    normaliser: Normaliser
    soft_cap: float = 0.0
    sink: Float[Array, "heads"] | None = None
    position_bias: PositionBias | None = None
    bias: Float[Array, "#batch #heads query key"] | None = None
    dropout: float = 0.0
    dropout_key: DropoutKey = None
    fused: bool = True
    is_self_attention: bool = False  # then the key at distance 0 is the query's own
    score_mod: ScoreMod | None = None  # as a pytree, if it has parameters
    query_extras: Extras = dataclasses.field(default_factory=dict)  # for `score_mod`
    key_extras: Extras = dataclasses.field(default_factory=dict)

    def scores(
        self, q: WithExtras, k: WithExtras, distance: Distances, shuffled: bool = False
    ) -> Weights:
        """Scores all pairs. `shuffled` says that the keys are not in the order of the text."""
        scores = soft_capped(score_all_heads(self.score, q.vectors, k.vectors), self.soft_cap)
        if self.position_bias:
            scores += self.position_bias(distance)
        if self.score_mod:
            modify = _modified_in_order if shuffled else _modified
            scores = modify(self.score_mod, scores, q.extras, k.extras, distance)
        return scores if self.bias is None else scores + self.bias

    def weights(self, q: WithExtras, k: WithExtras, visibility: Visibility) -> Weights:
        if visibility.differs_by_head:
            return self._weights_by_head(q, k, visibility)
        distance = visibility.distance()
        scores = self.scores(q, k, distance, visibility.shuffled)
        return self._normalised(scores, visibility.mask()[:, None], distance)

    def _normalised(self, scores: Weights, mask: Array, distance: Distances) -> Weights:
        if self.score_mod:  # it hides a key with -inf
            mask &= ~(scores < HIDDEN_SCORE / 2)
        if self.is_self_attention and self.normaliser.hides_own_key:
            mask &= distance[:, None] != 0
        return normalise(self.normaliser, scores, mask, distance[:, None], self.sink)

    def _weights_by_head(self, q: WithExtras, k: WithExtras, visibility: Visibility) -> Weights:
        """Computes the weights when each key-value head has kept different tokens.

        A position bias, a score_mod and a normaliser expect distances that all heads share. So
        they run once with each key-value head's distances, and that head's weights are kept.
        """
        if self._mixes_key_heads(q, k):
            raise ValueError(
                "This attention mixes the scores of its heads, so all heads must hold the same "
                "tokens. Choose the eviction recent, streaming or tova."
            )

        def with_positions(key_positions: Array) -> Weights:
            return self.weights(q, k, dataclasses.replace(visibility, key_positions=key_positions))

        by_key_head = jax.vmap(with_positions, in_axes=1, out_axes=1)(visibility.key_positions)
        key_heads, heads = by_key_head.shape[1:3]
        return by_key_head[:, jnp.arange(heads) // (heads // key_heads), jnp.arange(heads)]

    def _is_pairwise(self, q: WithExtras, k: WithExtras) -> bool:
        if self._has_built_in_scores():
            return True

        def scores(parts: Parts, q: WithExtras, k: WithExtras, distance: Distances) -> Weights:
            return _core_of(parts).scores(q, k, distance)

        return is_pairwise(scores, (self.score, self.normaliser, self.score_mod), q, k)

    def _is_rowwise(self, q: WithExtras, k: WithExtras) -> bool:
        is_built_in = type(self.normaliser) in NORMALISERS.built_in().values()
        if is_built_in and self._has_built_in_scores():
            return True
        return is_rowwise(_weights_of, (self.score, self.normaliser, self.score_mod), q, k)

    def _has_built_in_scores(self) -> bool:
        return not self.score_mod and type(self.score) in SCORES.built_in().values()

    def _mixes_key_heads(self, q: WithExtras, k: WithExtras) -> bool:
        if not self.score_mod and type(self.normaliser) in NORMALISERS.built_in().values():
            return False
        return mixes_key_heads(_weights_of, (self.score, self.normaliser, self.score_mod), q, k)

    def attend(
        self,
        queries: Heads,
        keys: Heads,
        values: Heads,
        visibility: Visibility,
        return_weights: bool = True,
    ) -> tuple[Heads, Weights | None]:
        """Returns the heads' outputs and the attention weights.

        Under `jit`, weights that the caller does not read are never computed.
        """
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
        """Returns the heads from a fused kernel or from blocks, or None if neither applies."""
        paths, score_class, queries, keys = (
            _paths.get(set()),
            type(self.score),
            q.vectors,
            k.vectors,
        )
        is_softmax = type(self.normaliser) is Softmax
        obstacles_to_all = {
            "fused attention is turned off": not self.fused,
            "the scores have a bias for each query and key": self.bias is not None,
        }
        obstacles_to_kernel = {
            "the score is not dot or scaled_dot": score_class not in (DotScore, ScaledDotScore),
            "the weights have dropout": self.dropout > 0 and self.dropout_key is not None,
            "the scores have a bias by distance": self.position_bias is not None,
            "the mixer has a score_mod": self.score_mod is not None,
            "there is a sink or a soft cap": self.sink is not None or self.soft_cap > 0,
        }
        reason = _first_obstacle(
            obstacles_to_all
            | {"the normaliser is not softmax": not is_softmax}
            | fused.obstacles(queries, keys, values, visibility)
            | obstacles_to_kernel
        )
        if reason is None:
            paths.add(f"fused ({fused.describe(visibility)})")
            scale = queries.shape[-1] ** -0.5 if score_class is ScaledDotScore else 1.0
            return fused.attend(queries, keys, values, visibility, scale)

        is_long = blocked.is_worthwhile(queries.shape[2], keys.shape[2], visibility.window)
        if is_long and not (reason := _first_obstacle(obstacles_to_all)):
            drop = self.dropout, self.dropout_key
            if is_softmax and self._is_pairwise(q, k):
                paths.add("in blocks")
                is_product = issubclass(score_class, DotScore) or score_class.rotates_prepared_keys
                heads, log_sum = blocked.attend(
                    self.scores, q, k, values, visibility, *drop, is_product
                )
                if self.sink is not None:  # the keys' share is sum / (sum + exp(sink))
                    heads *= jax.nn.sigmoid(log_sum - self.sink[:, None])[..., None]
                return jnp.asarray(heads, values.dtype)
            if self._is_rowwise(q, k):
                paths.add("in blocks of whole rows")
                return rows.attend(
                    lambda block, seen: self.weights(block, k, seen), q, values, visibility, *drop
                )
            reason = "a query's weights depend on the other queries"
        paths.add(f"plain, because {reason}")
        return None


def _core_of(parts: Parts) -> AttentionCore:
    score, normaliser, score_mod = parts
    return AttentionCore(score, normaliser, score_mod=score_mod)


def _weights_of(parts: Parts, q: WithExtras, k: WithExtras, distance: Distances) -> Weights:
    """Computes the weights that these parts give, with some keys on each side of a query seen."""
    core = _core_of(parts)
    return core._normalised(core.scores(q, k, distance), distance[:, None] <= 8, distance)


def _modified_in_order(
    score_mod: ScoreMod, scores: Weights, q: Extras, k: Extras, distance: Distances
) -> Weights:
    """Sorts the keys by position for `score_mod`, which may count along a row as CoPE does."""
    order = jnp.argsort(distance[:, :1], axis=-1)  # (batch, 1, key)
    scores = jnp.take_along_axis(scores, order[:, None], axis=-1)
    k = {name: jnp.take_along_axis(x, order[..., None], axis=2) for name, x in k.items()}
    scores = _modified(score_mod, scores, q, k, jnp.take_along_axis(distance, order, axis=-1))
    return jnp.take_along_axis(scores, jnp.argsort(order, axis=-1)[:, None], axis=-1)


def _modified(
    score_mod: ScoreMod, scores: Weights, q: Extras, k: Extras, distance: Distances
) -> Weights:
    def for_each_head(x: Array) -> Array:
        """Repeats a key-value head's array for each query head of its group."""
        group, rest = divmod(scores.shape[1], x.shape[1])
        return x if x.shape[1] == 1 or group == 1 or rest else x.repeat(group, axis=1)

    def one_row(*arrays: PyTree) -> Array:
        """Applies `score_mod` to a single row of the batch."""
        return score_mod(*jax.tree.map(lambda x: x[None], arrays))[0]

    q, k = jax.tree.map(for_each_head, (q, k))
    # Rows with different distances run one by one: the distances' batch axis would otherwise
    # broadcast against the scores' head axis.
    result = (score_mod if len(distance) == 1 else jax.vmap(one_row))(scores, q, k, distance)
    if result.shape != scores.shape:
        raise ValueError(
            f"score_mod must keep the shape of the scores, {scores.shape}, not {result.shape}."
        )
    return result


def _first_obstacle(obstacles: dict[str, bool]) -> str | None:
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
