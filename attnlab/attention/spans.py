"""Runs the steps of a causal linear mixer on one span of a long row at a time.

Each span continues from the decode state of the one before, and the backward pass computes each
span again. So only one span's intermediate arrays exist at a time, and on a CPU they stay in the
cache. The result is that of the steps on the whole row.
"""

from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from attnlab.attention.call import Call
from attnlab.attention.dependence import computed_now
from attnlab.attention.heads import HeadOutputs, Heads, join_heads, split_heads
from attnlab.attention.kernels.recurrence import span_length
from attnlab.attention.layer import States
from attnlab.attention.mixers import MIXERS


class _Steps(Protocol):
    def _read(self, x: States, call: Call) -> tuple[Heads, object]: ...


def read_in_spans(mixer: _Steps, x: States, call: Call) -> Heads:
    """Returns the heads' outputs, and updates the state and the shared arrays of `call`."""
    (batch, length, _), size = x.shape, span_length()

    def split(y: Array, axis: int = 1, mode: str = "edge") -> Array:
        padding = [(0, -length % size if n == axis else 0) for n in range(y.ndim)]
        y = jnp.pad(y, padding, mode=mode)
        return jnp.moveaxis(y.reshape(*y.shape[:axis], -1, size, *y.shape[axis + 1 :]), axis, 0)

    def joined(spans: Array, axis: int) -> Array:
        whole = jax.lax.collapse(jnp.moveaxis(spans, 0, axis), axis, axis + 2)
        return jax.lax.slice_in_dim(whole, 0, length, axis=axis)

    def one_span(state: PyTree, span: PyTree) -> tuple[PyTree, PyTree]:
        x, segments, positions, shared = span
        span_call = Call(segments, positions, state, dict(shared), call.packed, capacity=0)
        heads = mixer._read(x, span_call)[0]
        new = {name: y for name, y in span_call.shared.items() if y is not shared.get(name)}
        if not _are_per_token(new, batch, size):
            raise ValueError("The steps share an array that cannot be joined from spans.")
        head_sizes.append(heads.shape[-1])
        return span_call.state, (join_heads(heads), new)

    head_sizes: list[int] = []
    tokens = split(x), split(call.segments, mode="constant"), split(call.positions)
    spans = *tokens, jax.tree.map(lambda y: split(y, axis=2), call.shared)
    first = call.state
    if first is None:
        shapes = jax.eval_shape(one_span, {}, jax.tree.map(lambda y: y[0], spans))[0]
        first = jax.tree.map(jnp.zeros_like, shapes)
    last, (heads, new) = jax.lax.scan(jax.checkpoint(one_span, prevent_cse=False), first, spans)
    call.state = None if call.state is None else last
    call.shared.update(jax.tree.map(lambda y: joined(y, axis=2), new))
    return split_heads(joined(heads, axis=1), head_sizes[0])


def goes_in_spans(mixer: _Steps, x: States, call: Call) -> bool:
    """Whether the rows are long, and spans give the right result for this mixer."""
    if x.shape[1] <= 2 * span_length() or not _are_per_token(call.shared, *x.shape[:2]):
        return False
    return type(mixer) in MIXERS.built_in().values() or _spans_equal_the_whole(mixer, x, call)


def _are_per_token(arrays: PyTree, batch: int, length: int) -> bool:
    shapes = map(jnp.shape, jax.tree.leaves(arrays))
    return all(len(shape) == 4 and shape[::2] == (batch, length) for shape in shapes)


def _spans_equal_the_whole(mixer: _Steps, x: States, call: Call) -> bool:
    """Tries a user's steps on a random row, with random parameters.

    They differ if a step looks back along the text by itself, and not through `call`.
    """
    random, length = np.random.default_rng(0), 2 * span_length() + 1

    def draw(like: Array, shape: tuple[int, ...], scale: float = 1) -> Array:
        if jnp.issubdtype(like.dtype, jnp.floating):
            return jnp.asarray(scale * random.uniform(-1, 1, shape), jnp.float32)
        return jnp.asarray(random.integers(0, 3, shape), like.dtype)

    def parameter(like: Array | HeadOutputs) -> Array | None:
        if isinstance(like, HeadOutputs):  # it acts after the steps
            return None
        return draw(like, like.shape, len(like) ** -0.5 if like.ndim > 1 else 0.5)

    with computed_now():
        mixer = jax.tree.map(parameter, mixer, is_leaf=lambda y: isinstance(y, HeadOutputs))
        shared = jax.tree.map(lambda y: draw(y, (1, y.shape[1], length, y.shape[3])), call.shared)
        try:
            whole, in_spans = _both_ways(mixer, draw(x, (1, length, x.shape[2])), shared)
        except (TypeError, ValueError):  # a step needs rows of some length, or shares a total
            return False
    pairs = zip(jax.tree.leaves(whole), jax.tree.leaves(in_spans), strict=True)
    return all(a.shape == b.shape and np.allclose(a, b, 1e-3, 1e-4) for a, b in pairs)


@jax.jit
def _both_ways(mixer: _Steps, x: States, shared: dict[str, PyTree]) -> tuple[PyTree, PyTree]:
    segments, positions = jnp.ones(x.shape[:2], jnp.int32), jnp.arange(x.shape[1])[None]
    whole, in_spans = (Call(segments, positions, None, dict(shared), True, 0) for _ in range(2))
    return (
        (mixer._read(x, whole)[0], whole.shared),
        (read_in_spans(mixer, x, in_spans), in_spans.shared),
    )
