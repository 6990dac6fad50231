"""What the steps of a mixer know of one call, and how they look back along the text."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from attnlab.attention.heads import Extras, Heads, join_heads, split_heads

PerToken = Float[Array, "batch heads length features"]
Channels = Float[Array, "batch length channels"]
Segments = Int[Array, "batch length"]
_SCAN_SPAN = 32  # a long scan saves one state in this many for its gradient


class Call:
    """One call of one layer: a pass over whole sequences, a prefill or a decoding step.

    The methods that look back along the text start again at each sequence of a packed row, skip
    padding, and keep what they need for decoding under their `name`.
    """

    segments: Int[Array, "batch length"]  # 1, 2, ... for the sequences in a row; 0 for padding
    positions: Int[Array, "batch length"]  # from 0 in each sequence
    # Arrays that travel with their tokens, through the KV cache and the blocks, to `score_mod`.
    extras: Extras
    shared: dict[str, PyTree]  # arrays that a layer passes to the layers above it
    queries: Heads  # for the later steps to read; in attention, after QK-norm and rotation
    values: Heads | None  # in linear attention: the default write's values, before any gate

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
        self.extras, self.shared, self.packed, self.values = {}, shared, packed, None
        # An entry that the decode state lacks starts as zeros. A new cache gets `capacity` slots.
        self.state, self.capacity = None if state is None else dict(state), capacity
        self._names: set[str] = set()
        self._results: list[tuple[object, Array, Array]] = []

    def shift(self, name: str, x: PerToken) -> PerToken:
        """Returns x at the previous position, and zeros at a sequence's first position."""
        with_previous = self._after_previous(name, x)
        self._keep_last(name, with_previous)
        return jnp.where(self._is_first(), 0, with_previous[:, :, :-1])

    def cumsum(self, name: str, x: PerToken) -> PerToken:
        """Returns the sum of x from the start of its sequence up to each position, in float32."""
        x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        with_previous = self._after_previous(name, x)
        restarts = jnp.pad(self._is_first(), [(0, 0), (0, 0), (1, 0), (0, 0)])

        # Subtracting the earlier sequences' total instead would cost a later one its last digits.
        def join(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
            (left_restarts, left_sum), (right_restarts, right_sum) = left, right
            total = right_sum + jnp.where(right_restarts, 0, left_sum)
            return left_restarts | right_restarts, total

        _, sums = jax.lax.associative_scan(join, (restarts, with_previous), axis=2)
        self._keep_last(name, sums)
        return sums[:, :, 1:]

    def convolve(self, name: str, x: Array, taps: Float[Array, "kernel ..."]) -> Array:
        """Applies a short causal convolution to each channel of x, and returns x's shape.

        Args:
            x: (batch, heads, length, n), or (batch, length, n).
            taps: (kernel, n), or to give each head its own, (kernel, heads, n). The last tap
                multiplies the current position, the one before it the previous position.
        """
        taps, heads = jnp.asarray(taps[...]), 1
        if jnp.ndim(x) != 3 or x.shape[:2] != self.segments.shape:
            self._check(f"The array for {name!r}", x)
            heads = x.shape[1]
        size, channels = x.shape[-1], x if x.ndim == 3 else join_heads(x)
        if taps.ndim == 0 or taps[0].size not in (1, size, heads * size):
            raise ValueError(
                f"The taps for {name!r} need the shape (kernel, {size}) or (kernel, {heads}, "
                f"{size}), not {taps.shape}."
            )
        taps = jnp.tile(taps.reshape(len(taps), -1), (1, heads * size // taps[0].size))
        zeros = jnp.zeros((len(x), len(taps) - 1, heads * size), x.dtype)
        recent = self.recall(name, zeros)
        result, recent = short_convolution(channels, taps, self.segments, self.positions, recent)
        self.keep(name, recent)
        return result if x.ndim == 3 else split_heads(result, size)

    def scan(
        self,
        name: str,
        step: Callable[[PyTree, PyTree], tuple[PyTree, PyTree]],
        first: PyTree,
        inputs: PyTree,
    ) -> PyTree:
        """Runs any recurrence, one position at a time. Returns its outputs at all positions.

        Args:
            step: `step(state, input)` returns the next state and the position's output. `input`
                and the output are (batch, heads, n).
            first: the state at a sequence's start, with the batch as its first axis. It is
                broadcast to the shape that `step` returns, and kept in float32.
            inputs: (batch, heads, length, n). It, the state and the output may be tuples.
        """
        for x in jax.tree.leaves(inputs):
            self._check(f"The input of the scan {name!r}", x)
        batch, length = self.segments.shape
        by_position = jax.tree.map(lambda x: jnp.moveaxis(x, 2, 0), inputs)
        first = _as_state(name, step, first, jax.tree.map(lambda x: x[0], by_position), batch)

        def advance(state: PyTree, position: PyTree) -> tuple[PyTree, PyTree]:
            is_first, is_real, x = position
            new_state, output = step(keep_where(is_first, first, state), x)
            new_state = jax.tree.map(lambda new, old: new.astype(old.dtype), new_state, state)
            return keep_where(is_real, new_state, state), output

        positions = self.positions.T == 0, self.segments.T != 0, by_position
        state, outputs = _scan_in_spans(advance, self.recall(name, first), positions, length)
        self.keep(name, state)
        return jax.tree.map(lambda y: jnp.moveaxis(y, 0, min(y.ndim - 1, 2)), outputs)

    # For attnlab's own layers

    def recall(self, name: str, first: PyTree) -> PyTree:
        """Returns what the previous call kept under `name`, or else `first`."""
        if name in self._names:
            raise ValueError(
                f"Two calls of shift, cumsum, convolve or scan are named {name!r}. Rename one, or "
                f"call its step only once."
            )
        self._names.add(name)
        return (self.state or {}).get(f"last {name}", first)

    def keep(self, name: str, value: PyTree) -> None:
        """Puts a value into the decode state, for the next call to recall."""
        if self.state is not None:
            self.state[f"last {name}"] = value

    def once(self, layer: Callable[[Array], Array], x: Array) -> Array:
        """Returns layer(x), and computes it only once if several steps ask for it."""
        for known_layer, known_x, result in self._results:
            if known_layer is layer and known_x is x:
                return result
        self._results.append((layer, x, result := layer(x)))
        return result

    def again(self, backwards: bool = False) -> "Call":
        """Returns a call for another pass over the same whole rows, perhaps from their ends."""
        order = slice(None, None, -1 if backwards else 1)
        segments = self.segments[:, order]
        call = Call(segments, positions_in(segments), None, self.shared, self.packed, capacity=0)
        per_token = self.queries, self.values, self.extras
        call.queries, call.values, call.extras = jax.tree.map(lambda x: x[:, :, order], per_token)
        return call

    def _checked_extras(self) -> Extras:
        for name, x in self.extras.items():
            self._check(f"call.extras[{name!r}]", x)
        return dict(self.extras)

    def _is_first(self) -> Bool[Array, "batch 1 length 1"]:
        return (self.positions == 0)[:, None, :, None]

    def _after_previous(self, name: str, x: PerToken) -> Float[Array, "batch heads 1+length n"]:
        self._check(f"The array for {name!r}", x)
        return jnp.concatenate([self.recall(name, jnp.zeros_like(x[:, :, :1])), x], axis=2)

    def _keep_last(self, name: str, with_previous: Float[Array, "batch heads 1+length n"]) -> None:
        last_real = jnp.count_nonzero(self.segments, axis=1)[:, None, None, None]
        self.keep(name, jnp.take_along_axis(with_previous, last_real, axis=2))

    def _check(self, what: str, x: Array) -> None:
        if jnp.ndim(x) != 4 or x.shape[::2] != self.segments.shape:
            batch, length = self.segments.shape
            raise ValueError(
                f"{what} needs the axes (batch, heads, length, features), here ({batch}, any, "
                f"{length}, any), but its shape is {jnp.shape(x)}."
            )


def positions_in(segments: Segments) -> Int[Array, "batch length"]:
    """Numbers the tokens of each sequence from 0."""
    slots = jnp.arange(segments.shape[1])
    starts = jax.lax.cummax(jnp.where(segments != jnp.roll(segments, 1, axis=1), slots, 0), axis=1)
    return slots - starts


def keep_where(real: Bool[Array, "batch"], new: PyTree, old: PyTree) -> PyTree:
    """Returns the new state for rows at a real token, and the old one for rows at padding."""
    return jax.tree.map(
        lambda a, b: jnp.where(real.reshape(-1, *[1] * (a.ndim - 1)), a, b), new, old
    )


def short_convolution(
    x: Channels,
    taps: Float[Array, "kernel channels"],
    segments: Segments,
    positions: Int[Array, "#batch length"],
    recent: Float[Array, "batch kernel-1 channels"],
) -> tuple[Channels, Array]:
    """Applies a causal depthwise convolution within each sequence.

    Also returns the last real inputs, which are `recent` in the next call.
    """
    history = len(taps) - 1
    extended = jnp.concatenate([recent, x], axis=1)
    padded_positions = jnp.pad(positions, [(0, 0), (history, history)])[..., None]
    total = jnp.zeros((), x.dtype)
    for lag, tap in enumerate(taps[::-1]):
        # XLA computes the gradients faster if each product is in 2-D, and is padded and not sliced.
        weighted = (extended.reshape(-1, len(tap)) * tap).reshape(extended.shape)
        delayed = jnp.pad(weighted, [(0, 0), (lag, history - lag), (0, 0)])
        total += jnp.where(padded_positions >= lag, delayed, 0)
    last = jnp.count_nonzero(segments, axis=1)[:, None] + jnp.arange(history)
    result = total[:, history : history + x.shape[1]]
    return result, jnp.take_along_axis(extended, last[..., None], axis=1)


def _as_state(name: str, step: Callable, first: PyTree, example: PyTree, batch: int) -> PyTree:
    """Widens a scan's first state to float32, and to the shapes that its step returns."""

    def widened(x: Array) -> Array:
        x = jnp.asarray(x)
        is_float = jnp.issubdtype(x.dtype, jnp.floating)
        return x.astype(jnp.promote_types(x.dtype, jnp.float32)) if is_float else x

    def like(x: Array, after: jax.ShapeDtypeStruct) -> Array:
        if after.shape[:1] != (batch,):
            raise ValueError(
                f"The state of the scan {name!r} needs the batch, of size {batch}, as its first "
                f"axis, but its shape is {after.shape}."
            )
        return widened(jnp.broadcast_to(x, after.shape).astype(jnp.result_type(x, after.dtype)))

    first = jax.tree.map(widened, first, is_leaf=lambda x: hasattr(x, "shape"))
    return jax.tree.map(like, first, jax.eval_shape(step, first, example)[0])


def _scan_in_spans(advance: Callable, state: PyTree, steps: PyTree, length: int) -> PyTree:
    """Runs `jax.lax.scan`. For the gradient, it computes each span of a long row again."""
    if length < 4 * _SCAN_SPAN:
        return jax.lax.scan(advance, state, steps)
    in_spans = length - length % _SCAN_SPAN
    spans = jax.tree.map(lambda x: x[:in_spans].reshape(-1, _SCAN_SPAN, *x.shape[1:]), steps)
    span = jax.checkpoint(lambda *inputs: jax.lax.scan(advance, *inputs), prevent_cse=False)
    state, by_span = jax.lax.scan(span, state, spans)
    state, rest = jax.lax.scan(advance, state, jax.tree.map(lambda x: x[in_spans:], steps))
    return state, jax.tree.map(
        lambda a, b: jnp.concatenate([jax.lax.collapse(a, 0, 2), b]), by_span, rest
    )
