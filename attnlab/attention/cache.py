"""KV caches: earlier keys and values, in arrays of fixed size."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, PyTree

from attnlab.attention.heads import Extras, Heads
from attnlab.attention.masks import Visibility


class KeyValueCache(NamedTuple):
    """Projected keys and values, split into heads. Each row has filled its first `length` slots."""

    keys: Float[Array, "batch heads capacity key_features"]
    values: Float[Array, "batch heads capacity value_features"]
    length: Int[Array, "batch"]

    @classmethod
    def empty(
        cls, batch: int, heads: int, capacity: int, features: int, dtype: DTypeLike = jnp.float32
    ) -> "KeyValueCache":
        shape = batch, heads, capacity, features
        return cls(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), jnp.zeros(batch, jnp.int32))

    @property
    def capacity(self) -> int:
        return self.keys.shape[2]

    def filled(self) -> Bool[Array, "batch capacity"]:
        return jnp.arange(self.capacity) < self.length[:, None]

    def overflowed(self) -> Bool[Array, "batch"]:
        return self.length > self.capacity

    def append(
        self,
        keys: Float[Array, "batch heads new key_features"],
        values: Float[Array, "batch heads new value_features"],
        count: Int[Array, "batch"] | None = None,
    ) -> "KeyValueCache":
        """Appends keys and values. In each row, the positions past `count` are padding.

        Raises ValueError if they do not fit. Inside `jit` the length is unknown and nothing can be
        raised: there `overflowed` turns true, and attention over the cache gives NaN.
        """
        new = keys.shape[2]
        written = _appended((self.keys, self.values), (keys, values), self.length)
        return KeyValueCache._make([*written, self.length + (new if count is None else count)])


class AttentionMemory(NamedTuple):
    """The keys, values and extras that the queries of one `SelfAttention` call attend to."""

    keys: Heads  # after QK-norm and rotation
    values: Heads
    extras: Extras  # the extras of the keys' tokens
    visibility: Visibility  # which keys each query may see


class AttentionCache(NamedTuple):
    """The KV cache of `SelfAttention`. A token's key, value and extras always share a slot.

    Position p is in slot p. A cache as large as the layer's window is a ring, and never full: there
    p is in slot p mod the capacity.
    """

    slots: tuple[Heads, Heads, Extras]  # keys, values and extras, with the slots as axis 2
    length: Int[Array, "batch"]  # the positions that each row has read

    @classmethod
    def like(cls, new: AttentionMemory, capacity: int) -> "AttentionCache":
        """Returns an empty cache for `capacity` keys and values shaped like those in `new`."""
        size = min(capacity, new.visibility.window or capacity)
        slots = jax.tree.map(lambda x: jnp.zeros_like(x, shape=_resized(x, size)), new[:3])
        return cls(slots, jnp.zeros(len(new.keys), jnp.int32))

    @property
    def capacity(self) -> int:
        return self.slots[0].shape[2]

    def extend(
        self, new: AttentionMemory, positions: Int[Array, "batch new"]
    ) -> tuple[AttentionMemory, "AttentionCache"]:
        """Adds tokens. Returns the memory that the new tokens attend to, and the new cache."""
        window, indices = new.visibility.window, jnp.arange(self.capacity)[None]
        length = self.length + jnp.count_nonzero(new.visibility.key_segments, axis=1)
        if window and window == self.capacity:
            # The new tokens attend to the ring and to each other, and only then take their slots.
            attended_slots = jax.tree.map(
                lambda *both: jnp.concatenate(both, axis=2), self.slots, new[:3]
            )
            start = self.length[:, None]
            key_positions = jnp.hstack(
                [self._in_ring(self.length), start + jnp.arange(positions.shape[1])]
            )
            index_among_new = self._in_ring(length) - start
            kept_indices = jnp.where(
                index_among_new >= 0, self.capacity + index_among_new, indices
            )[:, None, :, None]
            slots = jax.tree.map(
                lambda x: jnp.take_along_axis(x, kept_indices, axis=2), attended_slots
            )
        else:
            attended_slots = slots = _appended(self.slots, new[:3], self.length)
            key_positions, window = indices, 0
        segments = jnp.ones_like(positions), (key_positions >= 0).astype(jnp.int32)
        visibility = Visibility(
            positions, key_positions, *segments, causal=True, window=window, shuffled=bool(window)
        )
        return AttentionMemory._make([*attended_slots, visibility]), AttentionCache(slots, length)

    def _in_ring(self, length: Int[Array, "batch"]) -> Int[Array, "batch capacity"]:
        """Returns each slot's position after `length` tokens. An empty slot's is negative."""
        last = length[:, None] - 1
        return last - (last - jnp.arange(self.capacity)) % self.capacity


def _resized(x: Array, length: int) -> tuple[int, ...]:
    return *x.shape[:2], length, *x.shape[3:]


def _appended(old: PyTree, new: PyTree, length: Int[Array, "batch"]) -> PyTree:
    """Writes each array of `new` after the first `length` slots of its partner in `old`."""
    capacity, count = old[0].shape[2], new[0].shape[2]
    used = 0 if isinstance(length, jax.core.Tracer) else max(length.tolist())
    if used + count > capacity:
        raise ValueError(
            f"The cache holds {capacity} positions and {used + count} are needed. "
            f"Make it with a larger capacity."
        )

    @jax.vmap
    def write(row: Array, update: Array, start: Array) -> Array:
        # JAX moves a write past the end back inside, which would give plausible, wrong numbers.
        if jnp.issubdtype(row.dtype, jnp.floating):
            update = jnp.where(start + count > capacity, jnp.nan, update)
        return jax.lax.dynamic_update_slice_in_dim(row, update.astype(row.dtype), start, axis=1)

    return jax.tree.map(lambda rows, updates: write(rows, updates, length), old, new)
