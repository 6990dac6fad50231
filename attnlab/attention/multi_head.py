"""Multi-head attention (Vaswani et al., 2017) with any score and a KV cache."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from attnlab.attention.cache import KeyValueCache
from attnlab.attention.core import PositionBias, Weights
from attnlab.attention.dropout import DropoutKey
from attnlab.attention.heads import Heads
from attnlab.attention.layer import AttentionLayer, Positions
from attnlab.attention.masks import Visibility, checked_mask
from attnlab.attention.scores import Score


class MultiHeadOutput(NamedTuple):
    output: Float[Array, "batch query features"]
    cache: KeyValueCache | None  # if one was given
    weights: Float[Array, "batch heads query key"] | None  # if asked for; before dropout


class MultiHeadAttention(AttentionLayer):
    """Attention between any two sequences. `AttentionLayer` has the constructor's arguments."""

    def __call__(
        self,
        queries: Float[Array, "batch query features"],
        keys: Float[Array, "batch new key_features"] | None = None,
        values: Float[Array, "batch new key_features"] | None = None,
        *,
        mask: Bool[Array, "#batch #query key"] | None = None,
        causal: bool = False,
        bias: Float[Array, "#batch #heads query key"] | None = None,
        cache: KeyValueCache | None = None,
        positions: Positions | None = None,
        key_positions: Positions | None = None,
        dropout_key: DropoutKey = None,
        return_weights: bool = False,
    ) -> MultiHeadOutput:
        """Attends from the queries to the keys, which default to the queries.

        The values default to the keys.

        With a `cache`, the new keys and values are written after the earlier ones, positions go on
        from there, and the key axis of `mask`, `bias` and the weights is the cache's capacity.
        `causal` hides later positions, and takes the queries to be at the last keys' positions.
        `bias` is added to the scores. `positions` and `key_positions` are for any other case, such
        as packed rows, where each sentence counts from 0.
        """
        in_order = all(given is None for given in (keys, cache, positions, key_positions))
        start = jnp.zeros((1, 1), jnp.int32) if cache is None else cache.length[:, None]
        if key_positions is None and keys is not None:
            key_positions = start + jnp.arange(keys.shape[1])
        if positions is None and causal and key_positions is not None:
            positions = _last_positions(key_positions, queries.shape[1])
        elif positions is None:
            positions = start + jnp.arange(queries.shape[1])
        if key_positions is None:
            key_positions = positions
        memory = self.project(queries if keys is None else keys, values, key_positions)
        if cache is not None:
            memory = cache = cache.append(memory.keys, memory.values)
            key_positions = jnp.arange(cache.capacity)[None]
        if mask is not None:
            mask = checked_mask(mask, len(queries), queries.shape[1], memory.capacity)
        segments = jnp.ones_like(positions), memory.filled().astype(jnp.int32)
        visibility = Visibility(positions, key_positions, *segments, mask, causal)
        output, weights = self.attend_visible(
            queries,
            positions,
            memory.keys,
            memory.values,
            dataclasses.replace(visibility, in_order=in_order, packed=False),
            bias=bias,
            dropout_key=dropout_key,
            return_weights=return_weights,
            is_self_attention=keys is None,
        )
        return MultiHeadOutput(output, cache, weights if return_weights else None)

    def empty_cache(
        self, batch: int, capacity: int, dtype: DTypeLike = jnp.float32
    ) -> KeyValueCache:
        inputs = jax.ShapeDtypeStruct((batch, capacity, self.key.in_features), dtype)
        full = jax.eval_shape(MultiHeadAttention.project, self, inputs)
        return KeyValueCache(
            jnp.zeros(full.keys.shape, dtype),
            jnp.zeros(full.values.shape, dtype),
            jnp.zeros(batch, jnp.int32),
        )

    def project(
        self,
        keys: Float[Array, "batch key key_features"],
        values: Float[Array, "batch key key_features"] | None = None,
        positions: Positions | None = None,
    ) -> KeyValueCache:
        """Projects keys and values into a full cache. A fixed source needs this only once."""
        batch, length, _ = keys.shape
        values = self.split_heads(self.value(keys if values is None else values))
        positions = jnp.arange(length)[None] if positions is None else positions
        keys = self._placed_keys(self.split_heads(self.key(keys)), positions)
        return KeyValueCache(keys, values, jnp.full(batch, length, jnp.int32))

    def attend_visible(
        self,
        queries: Float[Array, "batch query features"],
        positions: Positions,
        keys: Heads,
        values: Heads,
        visibility: Visibility,
        *,
        bias: Float[Array, "#batch #heads query key"] | None = None,
        position_bias: PositionBias | None = None,
        dropout_key: DropoutKey = None,
        return_weights: bool = True,
        is_self_attention: bool = False,
    ) -> tuple[Float[Array, "batch query features"], Weights | None]:
        """Attends to keys and values from `project`. Returns the output and the weights."""
        q = self._placed_queries(self.split_heads(self.query(queries)), positions)
        core = dataclasses.replace(
            self._core(),
            position_bias=position_bias,
            bias=bias,
            dropout_key=dropout_key,
            is_self_attention=is_self_attention,
        )
        heads, weights = core.attend(q, keys, values, visibility, return_weights)
        return self._joined(heads, queries, positions), weights


def _last_positions(key_positions: Positions, queries: int) -> Positions:
    keys = key_positions.shape[1]
    if queries > keys:
        raise ValueError(
            f"With causal=True, {queries} queries cannot be the last of {keys} keys. Give their "
            f"`positions`."
        )
    return key_positions[:, keys - queries :]


def depends_on_distance_alone(score: Callable[..., Score], head_features: int) -> bool:
    """Whether a score keeps the promise of rotary positions: moving a sequence changes nothing."""

    @jax.jit
    def change() -> Array:
        layer = MultiHeadAttention(head_features, 1, score=score, rotary=True, rngs=nnx.Rngs(0))
        x = jax.random.normal(jax.random.key(0), (1, 4, head_features))
        here, there = (layer(x, positions=at + jnp.arange(4)[None]).output for at in (0, 7))
        return jnp.abs(here - there).max()

    with jax.default_matmul_precision("highest"):
        return bool(change() < 1e-3)
