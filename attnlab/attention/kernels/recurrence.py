"""The one rule of linear recurrences: as a plain loop, and in chunks of matrix products."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from attnlab.attention.heads import Heads
from attnlab.attention.kernels.matmul import times
from attnlab.attention.precision import in_float32

State = Float[Array, "batch heads key value"]
Segments = Int[Array, "batch length"]
Flags = Bool[Array, "batch 1 length 1"]
# The heads stand in groups that share their queries and keys.
Chunks = Float[Array, "chunks batch groups #heads chunk features"]
Pairs = Float[Array, "chunks batch groups heads chunk chunk"]

_FORGET_ALL = -1e4  # a log-decay that empties the state. Unlike -inf, it can be multiplied by 0.


class Write(NamedTuple):
    """What each token does to its head's state S, a matrix of keys by values.

        S <- diag(exp log_decay) S
        S <- S + key (value - S^T erase)^T

    Each array has the axes (batch, heads, length, n). An array with fewer heads than the values
    serves a group of heads with each of its own, as in grouped-query attention.
    """

    key: Float[Array, "batch heads length key"]
    value: Float[Array, "batch heads length value"]
    # At most 0. Its last axis has size 1, for one decay a head, or the size of a key.
    log_decay: Float[Array, "batch heads length #key"] | None = None
    erase: Float[Array, "batch heads length key"] | None = None

    def with_delta_rule(self, beta: Float[Array, "batch heads length 1"]) -> "Write":
        """Returns the write that moves what S holds under the key a share beta towards the value.

        That is `Write(key, beta * value, log_decay, erase=beta * key)`.
        """
        return self._replace(value=times(self.value, beta), erase=times(self.key, beta))


@in_float32()
def read_in_a_loop(
    queries: Heads, writes: Sequence[Write], state: State, segments: Segments
) -> tuple[Heads, State]:
    """Makes each token's writes in order, and then reads S^T q / sqrt(key size).

    S starts as `state`, and as zeros in each further sequence of a row. Padding, which has the
    segment 0, leaves S as it is. Returns what the tokens read, and the last S.
    """

    def step(s: State, token: PyTree) -> tuple[State, Array]:
        q, token_writes = token
        for k, v, g, erase in token_writes:
            # S is large, so the query and `erase` read it together, and before it is changed.
            readers = jnp.exp(g) * jnp.stack([q] if erase is None else [q, erase])
            reads = jnp.einsum("bhkv,nbhk->nbhv", s, readers)
            written = v if erase is None else v - reads[1]
            output = reads[0] + jnp.sum(q * k, axis=-1, keepdims=True) * written
            s = jnp.exp(g)[..., None] * s + k[..., None] * written[..., None, :]
        return s, output

    tokens = _prepared(queries, writes, *_real_and_restarts(segments), state)
    tokens = jax.tree.map(lambda x: jnp.moveaxis(_repeated(x, state.shape[1]), 2, 0), tokens)
    state, outputs = jax.lax.scan(step, state, tokens)
    return jnp.moveaxis(outputs, 0, 2), state


@in_float32()
def read_in_chunks(
    queries: Heads, writes: Sequence[Write], state: State, segments: Segments
) -> tuple[Heads, State]:
    """Computes what `read_in_a_loop` computes, with matrix products over chunks of tokens.

    A long row is cut into spans of several chunks. The backward pass computes each span again, so
    only one span's intermediate arrays exist at a time.
    """
    length, span = queries.shape[2], span_length()
    if length <= 1:
        return read_in_a_loop(queries, writes, state, segments)
    tokens = queries, list(writes), *_real_and_restarts(segments)
    if length <= span:
        state, outputs = _read_span(state, tokens)
        return outputs, state
    spans = jax.tree.map(partial(_split, size=span), tokens)
    state, outputs = jax.lax.scan(jax.checkpoint(_read_span, prevent_cse=False), state, spans)
    return _joined(outputs)[:, :, :length], state


def span_length() -> int:
    """A CPU's span fits its cache. An accelerator needs a long span to have enough work at once."""
    return 128 if jax.default_backend() == "cpu" else 2048


def _chunk_length(is_plain: bool, is_by_head: bool) -> int:
    """The more a pair of tokens costs, the shorter the chunk that is fastest on a CPU."""
    if is_plain:
        return 64
    return 32 if is_by_head or jax.default_backend() != "cpu" else 16


def _read_span(state: State, tokens: PyTree) -> tuple[State, Heads]:
    queries, writes, is_real, restarts = tokens
    queries, writes = _prepared(queries, writes, is_real, restarts, state)
    (batch, heads, *matrix), count, length = state.shape, len(writes), queries.shape[2]
    # Several writes of a token are a longer sequence, in which only each token's last write reads.
    q = _interleaved([None] * (count - 1) + [queries], heads)
    k, v, g, erase = (_interleaved(arrays, heads) for arrays in zip(*writes, strict=True))
    assert q is not None and k is not None and g is not None

    # Without erasing and with one decay a head, a group of heads shares its products q . k.
    is_by_head = g.shape[-1] == 1
    is_plain = is_by_head and erase is None
    groups = k.shape[1] if is_plain and q.shape[1] == k.shape[1] else heads
    chunk = min(_chunk_length(is_plain, is_by_head), count * length)

    def in_chunks(x: Heads, own_heads: int) -> Chunks:
        x = _split(_repeated(x, own_heads), chunk)
        return x.reshape(len(x), batch, groups, -1, *x.shape[-2:])

    q, k = jax.tree.map(partial(in_chunks, own_heads=groups), (q, k))
    v, g, erase = jax.tree.map(partial(in_chunks, own_heads=heads), (v, g, erase))
    i, j = np.ogrid[:chunk, :chunk]
    from_start, to_end = _decay(g, j <= i), _decay(g, j > i)
    decayed_pairs = _pairs_by_head if is_by_head else _pairs_by_channel
    weights, *overlaps = decayed_pairs([q] if erase is None else [q, erase], k, g)

    # Token i writes u_i = v_i - S^T e_i - sum_{j<i} (e_i . k_j) u_j, decays aside, where S is the
    # chunk's first state. That triangular system gives u = (I + overlaps)^-1 (v - e S).
    inverse = None if erase is None else _unit_lower_inverse(*overlaps)

    def step(s: State, now: PyTree) -> tuple[State, Array]:
        q, k, v, erase, inverse, weights, from_start, to_end = now
        written = v if erase is None else inverse @ (v - times(erase, from_start) @ s)
        if groups < heads:  # the heads of a group decay differently, so their values take the decay
            read, added = times(q @ s, from_start), k.mT @ times(written, to_end)
        else:
            read, added = times(q, from_start) @ s, times(k, to_end).mT @ written
        return times(s, from_start[..., -1, :, None]) + added, read + weights @ written

    steps = q, k, v, erase, inverse, weights, from_start, to_end
    last, outputs = jax.lax.scan(step, state.reshape(batch, groups, -1, *matrix), steps)
    outputs = _joined(outputs.reshape(len(outputs), batch, heads, chunk, -1))
    return last.reshape(state.shape), outputs[:, :, count - 1 : count * length : count]


def _decay(g: Chunks, tokens: np.ndarray) -> Chunks:
    """Returns, for each token i, the decay over the tokens that `tokens[i]` marks.

    Each sum of log-decays is taken on its own. After a strong decay, a difference of two running
    sums would have lost its digits.
    """
    return jnp.exp(jnp.einsum("it,...tf->...if", tokens.astype(g.dtype), g, precision="highest"))


def _pairs_by_head(readers: list[Chunks], k: Chunks, g: Chunks) -> list[Pairs]:
    """Computes (x_i . k_j) exp(g_{j+1} + ... + g_i) for each x in `readers`, and 0 where j > i."""
    i, j = np.ogrid[: g.shape[-2], : g.shape[-2]]
    decay = _decay(times(g, jnp.expand_dims(j < i, range(g.ndim - 2))), j <= i) * (j <= i)
    return [times(decay, x @ k.mT) for x in readers]


def _pairs_by_channel(readers: list[Chunks], k: Chunks, g: Chunks) -> list[Pairs]:
    """Computes the pairs of `_pairs_by_head`, where each channel of a key has its own decay.

    Take two neighbouring blocks of tokens, with j in the first and i in the second. The decay from
    j to i is that from j to their border, times that from the border to i. So the keys and the
    readers can each take their own part, which is at most 1, and one matrix product gives all
    such pairs. Blocks of 1, 2, 4, ... tokens cover every pair once.
    """
    size = g.shape[-2]
    i, j = np.ogrid[:size, :size]
    pairs = [x @ k.mT * (i == j) for x in readers]
    for block in (2**n for n in range((size - 1).bit_length())):
        is_second = i // block % 2 == 1
        to_border = _decay(g, (i // block == j // block) & np.where(is_second, j <= i, j > i))
        are_neighbours = is_second & (j // block == i // block - 1)
        pairs = [
            so_far + (x * to_border) @ (k * to_border).mT * are_neighbours
            for so_far, x in zip(pairs, readers, strict=True)
        ]
    return pairs


@jax.custom_jvp
def _unit_lower_inverse(a: Float[Array, "*batch size size"]) -> Float[Array, "*batch size size"]:
    """(I + A)^-1, with A the part of `a` below its diagonal.

    The inverted blocks on the diagonal double in size, by [[P, 0], [C, Q]]^-1 = [[P^-1, 0],
    [-Q^-1 C P^-1, Q^-1]]. JAX's own solver can deadlock on a CPU when two calls run at once.
    """
    i, j = np.ogrid[: a.shape[-1], : a.shape[-1]]
    inverse = (i == j) - jnp.where((i % 2 == 1) & (j == i - 1), a, 0)
    for size in (2**n for n in range(1, (a.shape[-1] - 1).bit_length())):
        corners = jnp.where((i // size % 2 == 1) & (j // size == i // size - 1), a, 0)
        inverse -= jnp.einsum(
            "...ij,...jk,...kl->...il", inverse, corners, inverse, precision="highest"
        )
    return inverse


@_unit_lower_inverse.defjvp
def _derivative(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """d(M^-1) = -M^-1 dM M^-1, which is far fewer products than the loop's own derivative."""
    inverse, product = _unit_lower_inverse(*primals), partial(jnp.matmul, precision="highest")
    return inverse, -product(product(inverse, jnp.tril(*tangents, -1)), inverse)


def _real_and_restarts(segments: Segments) -> tuple[Flags, Flags]:
    """Marks the tokens that are no padding, and those that begin a further sequence of a row."""
    is_real = segments != 0
    restarts = is_real & (jnp.diff(segments, prepend=segments[:, :1]) != 0)
    return is_real[:, None, :, None], restarts[:, None, :, None]


def _prepared(
    queries: Heads, writes: Sequence[Write], is_real: Flags, restarts: Flags, state: State
) -> tuple[Heads, list[Write]]:
    """Scales the queries, gives every write a log-decay, and converts all to the state's dtype.

    Padding becomes zeros, which leave the state as it is. A restart becomes a total decay.
    """
    prepared = []
    for number, write in enumerate(writes):
        g = jnp.zeros(is_real.shape) if write.log_decay is None else write.log_decay
        g = jnp.where(restarts & (number == 0), _FORGET_ALL, jnp.maximum(g, _FORGET_ALL))
        prepared.append(write._replace(log_decay=g))
    queries, prepared = jax.tree.map(
        lambda x: jnp.where(is_real, x.astype(state.dtype), 0), (queries, prepared)
    )
    return queries / queries.shape[-1] ** 0.5, prepared


def _repeated(x: Heads, heads: int) -> Heads:
    return x if x.shape[1] == heads else x.repeat(heads // x.shape[1], axis=1)


def _interleaved(arrays: Sequence[Heads | None], heads: int) -> Heads | None:
    """Lets the arrays take turns along the length. None counts as zeros, unless all are None."""
    given = [x for x in arrays if x is not None]
    if len(arrays) == 1 or not given:
        return arrays[0]
    filled = (_repeated(jnp.zeros_like(given[0]) if x is None else x, heads) for x in arrays)
    stacked = jnp.stack(jnp.broadcast_arrays(*filled), axis=3)
    return stacked.reshape(*stacked.shape[:2], -1, stacked.shape[-1])


def _split(x: Array, size: int) -> Float[Array, "parts batch heads size features"]:
    """Cuts the length into parts, and pads the last with zeros."""
    x = jnp.pad(x, [(0, 0), (0, 0), (0, -x.shape[2] % size), (0, 0)])
    return jnp.moveaxis(x.reshape(*x.shape[:2], -1, size, x.shape[-1]), 2, 0)


def _joined(parts: Float[Array, "parts batch heads size features"]) -> Heads:
    return jnp.moveaxis(parts, 0, 2).reshape(*parts.shape[1:3], -1, parts.shape[-1])


# The rule as a function, with the axes of flash-linear-attention


def linear_attention(
    queries: Float[Array, "batch length heads key"],
    keys: Float[Array, "batch length heads key"],
    values: Float[Array, "batch length heads value"],
    log_decay: Float[Array, "batch length heads"] | Float[Array, "batch length heads key"],
    beta: Float[Array, "batch length heads"] | None = None,
    state: Float[Array, "batch heads key value"] | None = None,
    segments: Int[Array, "batch length"] | None = None,
) -> tuple[Float[Array, "batch length heads value"], Float[Array, "batch heads key value"]]:
    """Runs a linear recurrence in chunks. Returns the outputs, and each head's last matrix S.

        S <- diag(exp g_t) S
        S <- S + k_t u_t^T,  where u_t = v_t, or with `beta`, beta_t (v_t - S^T k_t)
        o_t = S^T q_t / sqrt(key size)

    The outputs have the shape of the values. S is (batch, heads, key, value), in float32.

    Args:
        queries, keys: (batch, length, heads, key).
        values: (batch, length, heads, value).
        log_decay: g <= 0. It is (batch, length, heads), or has the shape of the keys.
        beta: the delta rule's step size, (batch, length, heads). Keys should then have length 1.
        state: the first S, (batch, heads, key, value); by default zeros.
        segments: (batch, length), with 1, 2, ... for the sequences in a row and 0 for padding.
            Each sequence after a row's first starts from zeros. Padding leaves S as it is.
    """
    return _run(read_in_chunks, queries, keys, values, log_decay, beta, state, segments)


def linear_attention_recurrence(
    queries: Float[Array, "batch length heads key"],
    keys: Float[Array, "batch length heads key"],
    values: Float[Array, "batch length heads value"],
    log_decay: Float[Array, "batch length heads"] | Float[Array, "batch length heads key"],
    beta: Float[Array, "batch length heads"] | None = None,
    state: Float[Array, "batch heads key value"] | None = None,
    segments: Int[Array, "batch length"] | None = None,
) -> tuple[Float[Array, "batch length heads value"], Float[Array, "batch heads key value"]]:
    """Computes what `linear_attention` computes, one position at a time."""
    return _run(read_in_a_loop, queries, keys, values, log_decay, beta, state, segments)


def _run(
    read: Callable[[Heads, Sequence[Write], State, Segments], tuple[Heads, State]],
    queries: Array,
    keys: Array,
    values: Array,
    log_decay: Array,
    beta: Array | None,
    state: State | None,
    segments: Segments | None,
) -> tuple[Array, State]:
    shape, leading = queries.shape, queries.shape[:3]
    state_shape = shape[0], *shape[2:], values.shape[-1]
    fits = len(shape) == 4 and keys.shape == shape and values.shape[:-1] == leading
    fits &= log_decay.shape in (leading, shape) and (beta is None or beta.shape == leading)
    fits &= segments is None or segments.shape == shape[:2]
    if not (fits and (state is None or state.shape == state_shape)):
        given = jax.tree.map(jnp.shape, [queries, keys, values, log_decay, beta, state, segments])
        raise ValueError(
            f"Queries, keys and values need the axes (batch, length, heads, features), log_decay "
            f"those of the keys or their first three, beta the first three, the state (batch, "
            f"heads, key, value), and segments (batch, length). The shapes are {given}."
        )
    wide = jnp.promote_types(queries.dtype, jnp.float32)
    q, k, v, g, beta = jax.tree.map(
        lambda x: jnp.asarray(x if x.ndim == 4 else x[..., None], wide).swapaxes(1, 2),
        (queries, keys, values, log_decay, beta),
    )
    write = Write(k, v, g) if beta is None else Write(k, v, g).with_delta_rule(beta)
    state = jnp.zeros(state_shape, wide) if state is None else jnp.asarray(state, wide)
    outputs, state = read(q, [write], state, jnp.ones(shape[:2]) if segments is None else segments)
    return outputs.swapaxes(1, 2).astype(values.dtype), state
