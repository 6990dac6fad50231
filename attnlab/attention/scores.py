"""Score functions: how well each key answers each query."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PyTree

from attnlab.attention.heads import Heads, grouped
from attnlab.attention.kernels.matmul import Linear
from attnlab.attention.registry import Registry, setting

Queries = Float[Array, "*batch query features"]
Keys = Float[Array, "*batch key features"]
Scores = Float[Array, "*batch query key"]


class Score(nnx.Module):
    """A score function for one head. Any number of batch axes may lead its arguments."""

    # Set it if `__call__` is a dot product with keys that `prepare` has mapped. Rotary positions
    # then rotate the prepared keys, so that the score depends on the distance alone.
    rotates_prepared_keys: ClassVar[bool] = False

    def __init__(self, query_features: int, key_features: int, *, rngs: nnx.Rngs) -> None:
        """A subclass's further keyword-only arguments are its settings."""

    def prepare(self, keys: Keys) -> Keys:
        """Does the work that needs no query. It runs once per key, and the result is cached."""
        return keys

    def __call__(self, queries: Queries, keys: Keys) -> Scores:
        """Scores every query against every key that `prepare` returned."""
        raise NotImplementedError


class StatefulScore(Score):
    """A single head's score that remembers earlier output steps, as coverage does.

    The state is any pytree whose arrays keep their shapes and lead with the batch axis.
    """

    def start(self, keys: Keys) -> PyTree:
        """Returns the state before the first step."""
        raise NotImplementedError

    def step(self, queries: Queries, keys: Keys, state: PyTree) -> Scores:
        """Scores one query against the keys, in place of `__call__`."""
        raise NotImplementedError

    def update(self, state: PyTree, weights: Scores) -> PyTree:
        """Returns the state after a step that attended with `weights`."""
        raise NotImplementedError


SCORES = Registry(Score)
register_score = SCORES.register


def per_head(score: Score, method: Callable[..., Array], *arrays: Array) -> Array:
    """Applies a score's method to each head (axis 1), with that head's copy of the parameters."""
    if not jax.tree.leaves(score):
        return method(score, *arrays)
    return jax.vmap(method, (0, *[1] * len(arrays)), 1)(score, *arrays)


def score_all_heads(
    stacked: Score, queries: Heads, keys: Heads
) -> Float[Array, "batch heads query key"]:
    """Scores all heads. Several heads of queries may share a head of keys."""
    scores = per_head(stacked, type(stacked).__call__, grouped(queries, keys.shape[1]), keys)
    return scores.reshape(*queries.shape[:3], -1)


def _dot(queries: Queries, keys: Keys) -> Scores:
    # Sums of 16-bit products overflow or lose their small differences, so they land in float32.
    return jnp.einsum(
        "...qf,...kf->...qk",
        queries,
        keys,
        preferred_element_type=jnp.promote_types(queries.dtype, jnp.float32),
    )


@register_score("dot")
class DotScore(Score):
    """a = h . s"""

    def __init__(self, query_features: int, key_features: int, *, rngs: nnx.Rngs) -> None:
        if query_features != key_features:
            raise ValueError(
                f"The dot and scaled_dot scores need queries and keys of one size, but the queries "
                f"(decoder) have {query_features} features and the keys (encoder) {key_features}. "
                f"Make them equal, or use the bilinear or mlp score."
            )

    def __call__(self, queries: Queries, keys: Keys) -> Scores:
        return _dot(queries, keys)


@register_score("scaled_dot")
class ScaledDotScore(DotScore):
    """a = h . s / sqrt(d)"""

    def __call__(self, queries: Queries, keys: Keys) -> Scores:
        return _dot(queries * queries.shape[-1] ** -0.5, keys)


@register_score("bilinear")
class BilinearScore(Score):
    """a = h^T W_a s"""

    rotates_prepared_keys = True

    def __init__(self, query_features: int, key_features: int, *, rngs: nnx.Rngs) -> None:
        # Scores start with the variance of scaled_dot's, so the softmax is not saturated.
        init = nnx.initializers.normal((query_features * key_features) ** -0.5)
        self.key_layer = Linear(
            key_features, query_features, use_bias=False, kernel_init=init, rngs=rngs
        )

    def prepare(self, keys: Keys) -> Keys:
        return self.key_layer(keys)

    def __call__(self, queries: Queries, keys: Keys) -> Scores:
        return _dot(queries, keys)


@register_score("mlp")
class MLPScore(Score):
    """a = w_a2^T tanh(W_a1 [s; h]), with W_a1 split into a query half and a key half."""

    def __init__(
        self,
        query_features: int,
        key_features: int,
        *,
        mlp_features: Annotated[
            int | None,
            setting("The mlp score's hidden size. None: the query's.", at_least=1, flat=True),
        ] = None,
        rngs: nnx.Rngs,
    ) -> None:
        hidden = mlp_features or query_features
        self.query_layer = Linear(query_features, hidden, use_bias=False, rngs=rngs)
        self.key_layer = Linear(key_features, hidden, use_bias=False, rngs=rngs)
        self.vector = nnx.Param(nnx.initializers.normal(hidden**-0.5)(rngs.params(), (hidden,)))

    def prepare(self, keys: Keys) -> Keys:
        return self.key_layer(keys)

    def __call__(self, queries: Queries, keys: Keys) -> Scores:
        return _additive(self.query_layer(queries), keys, self.vector[...])


@partial(jax.checkpoint, prevent_cse=False)  # the hidden units of all pairs are too many to keep
def _additive(queries: Queries, keys: Keys, vector: Float[Array, "features"]) -> Scores:
    hidden = jnp.tanh(queries[..., :, None, :] + keys[..., None, :, :])
    return jnp.sum(hidden * vector, axis=-1, dtype=jnp.promote_types(keys.dtype, jnp.float32))
