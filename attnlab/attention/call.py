"""What the steps of `SelfAttention` know of one call, and how they look back along the text."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from attnlab.attention.heads import Extras, Heads

PerToken = Float[Array, "batch heads length features"]


class Call:
    """One call of one layer: a pass over whole sequences, a prefill or a decoding step."""

    segments: Int[Array, "batch length"]  # 1, 2, ... for the sequences in a row; 0 for padding
    positions: Int[Array, "batch length"]  # from 0 in each sequence
    # Arrays that travel with their tokens, through the KV cache and the blocks, to `score_mod`.
    extras: Extras
    shared: dict[str, PyTree]  # arrays that a layer passes to the layers above it
    queries: Heads  # after QK-norm and rotation, for `keys_values` and `memory` to read

    def __init__(
        self,
        segments: Int[Array, "batch length"],
        positions: Int[Array, "#batch length"],
        state: dict[str, PyTree] | None,
        shared: dict[str, PyTree],
        packed: bool,
        capacity: int,
    ) -> None:
        self.segments, self.positions = segments, jnp.broadcast_to(positions, segments.shape)
        self.extras, self.shared, self.packed = {}, shared, packed
        # An entry that the decode state lacks starts as zeros. A new cache gets `capacity` slots.
        self.state, self.capacity = None if state is None else dict(state), capacity
        self._names: set[str] = set()

    def shift(self, name: str, x: PerToken) -> PerToken:
        """Returns x at the previous position, and zeros at a sequence's first position.

        The decode state keeps the last x under `name`.
        """
        with_previous = jnp.concatenate([self._recall(name, x), x], axis=2)
        self._remember(name, with_previous)
        return jnp.where(self._is_first(), 0, with_previous[:, :, :-1])

    def cumsum(self, name: str, x: PerToken) -> PerToken:
        """Returns the sum of x from the start of its sequence up to each position, in float32.

        The decode state keeps the last sum under `name`.
        """
        x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        with_previous = jnp.concatenate([self._recall(name, x), x], axis=2)
        restarts = jnp.pad(self._is_first(), [(0, 0), (0, 0), (1, 0), (0, 0)])

        # Subtracting the earlier sequences' total instead would cost a later one its last digits.
        def join(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
            (left_restarts, left_sum), (right_restarts, right_sum) = left, right
            total = right_sum + jnp.where(right_restarts, 0, left_sum)
            return left_restarts | right_restarts, total

        _, sums = jax.lax.associative_scan(join, (restarts, with_previous), axis=2)
        self._remember(name, sums)
        return sums[:, :, 1:]

    def _checked_extras(self) -> Extras:
        for name, x in self.extras.items():
            self._check(f"call.extras[{name!r}]", x)
        return dict(self.extras)

    def _is_first(self) -> Bool[Array, "batch 1 length 1"]:
        return (self.positions == 0)[:, None, :, None]

    def _recall(self, name: str, x: PerToken) -> Float[Array, "batch heads 1 features"]:
        self._check(f"The array for {name!r}", x)
        if name in self._names:
            raise ValueError(f"Two calls of shift or cumsum are named {name!r}. Rename one.")
        self._names.add(name)
        return (self.state or {}).get(f"last {name}", jnp.zeros_like(x[:, :, :1]))

    def _remember(
        self, name: str, with_previous: Float[Array, "batch heads 1+length features"]
    ) -> None:
        if self.state is not None:
            last_real = jnp.count_nonzero(self.segments, axis=1)[:, None, None, None]
            self.state[f"last {name}"] = jnp.take_along_axis(with_previous, last_real, axis=2)

    def _check(self, what: str, x: Array) -> None:
        if jnp.ndim(x) != 4 or x.shape[::2] != self.segments.shape:
            batch, length = self.segments.shape
            raise ValueError(
                f"{what} needs the axes (batch, heads, length, features), here ({batch}, any, "
                f"{length}, any), but its shape is {jnp.shape(x)}."
            )
