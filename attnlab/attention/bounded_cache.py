"""A KV cache with a budget of slots. Once it is full, each token takes an evicted one's slot."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from attnlab.attention.cache import AttentionCache, AttentionMemory
from attnlab.attention.eviction import CachedKeys, Eviction
from attnlab.attention.heads import Extras, Heads
from attnlab.attention.masks import Visibility


class BoundedCache(NamedTuple):
    """The cache of one layer.

    A *group* is a set of heads that keep the same tokens. If the policy lets each key-value head
    choose, each of those is a group. Otherwise the whole layer is one group.
    """

    slots: tuple[Heads, Heads, Extras]  # keys, values and extras, with the slots as axis 2
    length: Int[Array, "batch"]  # the tokens that each row has read
    positions: Int[Array, "batch groups budget"]  # the position in the text of each slot's token
    last_weights: Float[Array, "batch groups budget"]
    summed_weights: Float[Array, "batch groups budget"]

    @classmethod
    def like(
        cls, new: AttentionMemory, budget: int, policy: Eviction, query_heads: int
    ) -> "BoundedCache":
        """Returns an empty cache for keys, values and extras shaped like those in `new`."""
        (keys, values, extras), length = empty = AttentionCache.like(new, budget)
        groups = keys.shape[1] if _chooses_by_head(policy, keys, values) else 1
        # An extra that all heads share needs copies once the heads hold different tokens.
        extras = {
            name: x.repeat(query_heads // x.shape[1], axis=1) if x.shape[1] % groups else x
            for name, x in extras.items()
        }
        zeros = jnp.zeros((len(keys), groups, empty.capacity))
        return cls((keys, values, extras), length, zeros.astype(jnp.int32), zeros, zeros)

    def extend(
        self, new: AttentionMemory, position: Int[Array, "batch 1"], policy: Eviction
    ) -> tuple[AttentionMemory, "BoundedCache"]:
        """Adds one token. Returns the memory that the token attends to, and the new cache."""
        batch, groups, budget = self.positions.shape
        length = self.length[:, None]
        evicted = self._slot_to_evict(position, policy, new.visibility.window)
        slot = jnp.where(length < budget, length, evicted)  # (batch, groups)

        def write(held: Array, token: Array) -> Array:
            heads = held.shape[1]
            token = token[:, :, 0].repeat(heads // token.shape[1], axis=1)
            slot_by_head = slot.repeat(heads // groups, axis=1)
            return held.at[jnp.arange(batch)[:, None], jnp.arange(heads), slot_by_head].set(token)

        slots = jax.tree.map(write, self.slots, new[:3])
        is_new = jnp.arange(budget) == slot[..., None]
        positions = jnp.where(is_new, position[..., None], self.positions)
        summed_weights = jnp.where(is_new, 0, self.summed_weights)
        cache = BoundedCache(slots, self.length + 1, positions, self.last_weights, summed_weights)

        # Every filled slot is visible: none is in the future, and none is outside the window.
        is_filled = jnp.arange(budget) <= length
        if policy.renumbers:  # the kept keys close up behind the query, and leave no gaps
            ages = jnp.where(is_filled[:, None], position[..., None] - positions, 2**30)
            newer_count = jnp.argsort(jnp.argsort(ages, axis=-1), axis=-1)
            positions = position[..., None] - newer_count
        visibility = Visibility(
            query_positions=position,
            key_positions=positions if groups > 1 else positions[:, 0],
            query_segments=jnp.ones_like(position),
            key_segments=is_filled.astype(jnp.int32),
            shuffled=True,
        )
        return AttentionMemory._make([*slots, visibility]), cache

    def weighted(self, weights: Float[Array, "batch heads 1 budget"]) -> "BoundedCache":
        """Records the new token's attention weights. A negative weight counts by its magnitude."""
        batch, groups, budget = self.positions.shape
        sizes = jnp.abs(jax.lax.stop_gradient(weights)).reshape(batch, groups, -1, budget)
        last = sizes.mean(axis=2, dtype=jnp.float32)
        return self._replace(last_weights=last, summed_weights=self.summed_weights + last)

    def _slot_to_evict(
        self, position: Int[Array, "batch 1"], policy: Eviction, window: int
    ) -> Int[Array, "batch groups"]:
        """Returns the slot with the policy's lowest score, or one that has left the window."""
        batch, groups, budget = self.positions.shape
        ages = position[..., None] - self.positions
        keys, values = (
            x.reshape(batch, groups, x.shape[1] // groups, *x.shape[2:]) for x in self.slots[:2]
        )
        cached = CachedKeys(
            keys, values, self.positions, ages, self.last_weights, self.summed_weights
        )

        def score_one_group(group: CachedKeys) -> Float[Array, "budget"]:
            # In a batch of one row, arrays with and without a head axis broadcast together.
            return policy.score(jax.tree.map(lambda x: x[None], group)).reshape(budget)

        scores = jax.vmap(jax.vmap(score_one_group))(cached)
        if window:
            scores = jnp.where(ages >= window, -jnp.inf, scores)
        is_lowest = scores == scores.min(axis=-1, keepdims=True)
        return jnp.where(is_lowest, ages, 0).argmax(axis=-1)


def _chooses_by_head(policy: Eviction, keys: Heads, values: Heads) -> bool:
    """Whether the policy's scores have a head axis."""
    _, heads, budget, _ = keys.shape
    integers, floats = (
        jax.ShapeDtypeStruct((1, budget), dtype) for dtype in (jnp.int32, jnp.float32)
    )
    example = CachedKeys._make([keys[:1], values[:1], integers, integers, floats, floats])
    shape = jax.eval_shape(lambda cached: policy.score(cached), example).shape
    if shape not in [(1, budget), (1, 1, budget), (1, heads, budget)]:
        raise ValueError(
            f"An eviction policy must give one score a key, as (batch, budget) = {(1, budget)} or "
            f"(batch, heads, budget) = {(1, heads, budget)}, not as {shape}."
        )
    return len(shape) == 3
