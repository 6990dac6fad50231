"""Linear attention with a decay, and optionally the delta rule: as a recurrence, and in chunks."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from attnlab.attention.precision import in_float32

Keys = Float[Array, "batch length heads key"]
Values = Float[Array, "batch length heads value"]
LogDecay = Float[Array, "batch length heads"] | Keys
Beta = Float[Array, "batch length heads"]
State = Float[Array, "batch heads key value"]

# A decay for each channel makes an array of chunk x chunk x key, so its chunks are shorter.
_CHUNK, _CHANNEL_CHUNK = 32, 8


@in_float32()
def linear_attention_recurrence(
    queries: Keys,
    keys: Keys,
    values: Values,
    log_decay: LogDecay,
    beta: Beta | None = None,
    state: State | None = None,
) -> tuple[Values, State]:
    """Computes what `linear_attention` computes, one position at a time."""

    def step(s: State, now: PyTree) -> tuple[State, Array]:
        q, k, v, g, beta = now
        # S is large, so the key and the query read it together, and before it is changed.
        decay = jnp.exp(g)
        stored, output = jnp.einsum("bhkv,nbhk->nbhv", s, decay * jnp.stack([k, q]))
        u = v if beta is None else beta * (v - stored)
        output += jnp.sum(q * k, axis=-1, keepdims=True) * u
        return decay[..., None] * s + k[..., None] * u[..., None, :], output / q.shape[-1] ** 0.5

    inputs, state = _checked(queries, keys, values, log_decay, beta, state)
    state, output = jax.lax.scan(step, state, jax.tree.map(lambda x: x.swapaxes(0, 1), inputs))
    return output.swapaxes(0, 1).astype(values.dtype), state


@in_float32()
def linear_attention(
    queries: Keys,
    keys: Keys,
    values: Values,
    log_decay: LogDecay,
    beta: Beta | None = None,
    state: State | None = None,
) -> tuple[Values, State]:
    """Each head keeps a matrix S. Returns the outputs, and the last S in float32.

        S <- diag(exp g_t) S
        S <- S + k_t u_t^T,  where u_t = v_t, or with `beta`, beta_t (v_t - S^T k_t)
        o_t = S^T q_t / sqrt(key size)

    It works on chunks of positions with matrix products, and only S passes from chunk to chunk.

    Args:
        log_decay: g <= 0, one number for each head or for each channel of its keys.
        beta: the delta rule's step size. The keys should then have length 1.
        state: the first S; by default zeros.
    """
    inputs, state = _checked(queries, keys, values, log_decay, beta, state)
    batch, length, heads, size = queries.shape
    if length <= 1:
        return linear_attention_recurrence(queries, keys, values, log_decay, beta, state)
    per_head = inputs[3].shape[-1] == 1
    chunk = min(_CHUNK if per_head else _CHANNEL_CHUNK, length)

    def in_chunks(x: Array) -> Float[Array, "chunks batch heads chunk features"]:
        """Splits the length into chunks. It pads with zeros, which leave the state as it is."""
        x = jnp.pad(x, [(0, 0), (0, -length % chunk), (0, 0), (0, 0)])
        return x.reshape(batch, -1, chunk, heads, x.shape[-1]).transpose(1, 0, 3, 2, 4)

    q, k, v, g, beta = jax.tree.map(in_chunks, inputs)
    q /= size**0.5

    # The decay from position j to i, exp(g_{j+1} + ... + g_i). Each sum is taken on its own: after
    # a strong decay, a difference of two running sums would have lost its digits.
    i, j, t = jnp.ogrid[:chunk, :chunk, :chunk]
    between = ((j < t) & (t <= i)).astype(g.dtype)
    decay = jnp.exp(jnp.einsum("ijt,...tf->...ijf", between, g, precision="highest")) * (j <= i)
    from_start, to_end = jnp.exp(g[..., :1, :]) * decay[..., 0, :], decay[..., -1, :, :]

    def pairs(x: Array) -> Float[Array, "chunks batch heads chunk chunk"]:
        """x_i . k_j, with k_j decayed up to position i."""
        if per_head:
            return x @ k.mT * decay[..., 0]
        return jnp.sum(x[..., None, :] * k[..., None, :, :] * decay, axis=-1)

    # Under the delta rule, u_i = beta_i (v_i - S^T k_i - sum_{j<i} (k_i . k_j) u_j), decays aside,
    # with the chunk's first S. That triangular system gives u = v' - w S.
    w = None
    if beta is not None:
        inverse = _unit_lower_inverse(beta * pairs(k))
        v, w = inverse @ (beta * v), inverse @ (beta * k * from_start)

    def step(s: State, now: PyTree) -> tuple[State, Array]:
        q, k, v, w, weights, whole_decay = now
        u = v if w is None else v - w @ s
        return whole_decay[..., None] * s + k.mT @ u, q @ s + weights @ u

    steps = q * from_start, k * to_end, v, w, pairs(q), from_start[..., -1, :]
    state, output = jax.lax.scan(step, state, steps)
    output = output.transpose(1, 0, 3, 2, 4).reshape(batch, -1, *values.shape[2:])
    return output[:, :length].astype(values.dtype), state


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


def _checked(
    queries: Keys,
    keys: Keys,
    values: Values,
    log_decay: LogDecay,
    beta: Beta | None,
    state: State | None,
) -> tuple[PyTree, State]:
    """Checks the shapes, and returns the inputs in float32 with four axes, and the first state."""
    shape, leading = queries.shape, queries.shape[:3]
    state_shape = shape[0], *shape[2:], values.shape[-1]
    fits = len(shape) == 4 and keys.shape == shape and values.shape[:-1] == leading
    fits &= log_decay.shape in (leading, shape) and (beta is None or beta.shape == leading)
    if not (fits and (state is None or state.shape == state_shape)):
        given = jax.tree.map(jnp.shape, [queries, keys, values, log_decay, beta, state])
        raise ValueError(
            f"Queries, keys and values need the axes (batch, length, heads, features), log_decay "
            f"those of the keys or their first three, beta the first three, and the state (batch, "
            f"heads, key, value). The shapes are {given}."
        )
    wide = jnp.promote_types(queries.dtype, jnp.float32)
    inputs = queries, keys, values, jnp.maximum(log_decay, -1e4), beta  # 0 x -inf would be NaN
    inputs = jax.tree.map(lambda x: jnp.asarray(x if x.ndim == 4 else x[..., None], wide), inputs)
    return inputs, jnp.zeros(state_shape, wide) if state is None else jnp.asarray(state, wide)
