"""The output layer and a loss in one, without ever holding a whole batch's logits."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from attnlab.attention.dropout import DropoutKey
from attnlab.attention.kernels.matmul import product
from attnlab.batch import Batch
from attnlab.models.seq2seq import Carry, Seq2Seq

States = Float[Array, "tokens features"]
Table = Float[Array, "vocab features"]
Bias = Float[Array, "vocab"]
# The logits in a chunk: few enough for a CPU's cache, or enough to keep an accelerator busy.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 2**22, 2**28
_FEWEST_TOKENS = 256  # each chunk reads all of W and adds to all of its gradient


class _Outputs(NamedTuple):
    """All that a model's logits W s + b are made of."""

    states: States
    table: Table
    bias: Bias


def summed_loss(
    model: Seq2Seq,
    batch: Batch,
    smoothing: float,
    dropout_key: DropoutKey = None,
    carry: Carry | None = None,
) -> tuple[Float[Array, ""], Carry | None]:
    """Sums -(1 - e) log p(y) - e mean_v log p(v) over weighted tokens. Also returns the carry.

    With logits z = W s + b and smoothing e, that is logsumexp(z) - (1 - e) z_y - e mean(z). Only
    the first term needs all of z.
    """
    table, bias = model.output_layer()
    states, carry = model.states(batch, dropout_key, carry)
    states = states.reshape(-1, table.shape[1])
    tokens, weights = batch.target.tokens.ravel(), jnp.ravel(batch.weights)
    vectors = (1 - smoothing) * table[tokens] + smoothing * table.mean(axis=0)
    biases = (1 - smoothing) * bias[tokens] + smoothing * bias.mean()
    wanted = jnp.sum(weights * ((states * vectors).sum(axis=1) + biases), where=weights != 0)
    return _summed_in_chunks(_Outputs(states, table, bias), weights, None) - wanted, carry


def summed_divergence(
    student: Seq2Seq,
    teacher: Seq2Seq,
    batch: Batch,
    dropout_key: DropoutKey = None,
    carry: Carry | None = None,
) -> tuple[Float[Array, ""], Carry | None]:
    """Sums KL(teacher || student) over weighted tokens. Also returns the student's carry."""

    def outputs(model: Seq2Seq, states: Array) -> _Outputs:
        return _Outputs(states.reshape(-1, states.shape[-1]), *model.output_layer())

    of_teacher = jax.lax.stop_gradient(outputs(teacher, teacher.states(batch)[0]))
    states, carry = student.states(batch, dropout_key, carry)
    return _summed_in_chunks(outputs(student, states), jnp.ravel(batch.weights), of_teacher), carry


@jax.custom_vjp
def _summed_in_chunks(outputs: _Outputs, weights: Array, teacher: _Outputs | None) -> Array:
    return _with_gradients(outputs, weights, teacher)[0]


def _with_gradients(
    outputs: _Outputs, weights: Array, teacher: _Outputs | None
) -> tuple[Array, _Outputs]:
    """Sums logsumexp(z) chunk by chunk, and takes each chunk's gradients while z is at hand.

    The gradient of logsumexp(z) by z is softmax(z). With a teacher, whose distribution is p, the
    sum is of KL = logsumexp(z) + p . (log p - z) instead, whose gradient is softmax(z) - p.
    """
    states, table, bias = outputs
    count, features = states.shape
    most = _CPU_CHUNK if jax.default_backend() == "cpu" else _ACCELERATOR_CHUNK
    chunks = -(-count // max(most // len(table), _FEWEST_TOKENS))
    dtype = states.dtype
    rounded = table.astype(dtype)
    transposed = rounded.T
    teacher_table = teacher and teacher.table.astype(dtype)

    def add(sums: PyTree, chunk: PyTree) -> tuple[PyTree, Array]:
        states, weights, teacher_states = chunk
        # With the vocabulary as the first axis, no product needs the logits transposed.
        logits = product(rounded, states.T) + bias[:, None]
        highest = logits.max(axis=0)
        exps = jnp.exp(logits - highest)
        total = exps.sum(axis=0)
        losses = highest + jnp.log(total)
        if teacher and teacher_table is not None:
            teacher_logits = product(teacher_table, teacher_states.T) + teacher.bias[:, None]
            log_p = jax.nn.log_softmax(teacher_logits, axis=0)
            losses += jnp.sum(jnp.exp(log_p) * (log_p - logits), axis=0)
            exps -= jnp.exp(log_p) * total
        scale = weights / total  # exps x scale is the gradient; it is cheaper to scale the others
        parts = (
            jnp.sum(weights * losses, where=weights != 0),
            product(exps.astype(dtype), (states * scale[:, None]).astype(dtype)),
            exps @ scale,
        )
        d_states = product(transposed, exps.astype(dtype)) * scale
        return jax.tree.map(jnp.add, sums, parts), d_states.T

    def split(rows: Array) -> Array:
        padding = [(0, -count % chunks)] + [(0, 0)] * (rows.ndim - 1)
        return jnp.pad(rows, padding).reshape(chunks, -1, *rows.shape[1:])

    zeros = jnp.zeros(()), jnp.zeros_like(table), jnp.zeros_like(bias)
    steps = jax.tree.map(split, (states, weights, teacher and teacher.states))
    (value, d_table, d_bias), d_states = jax.lax.scan(add, zeros, steps)
    d_states = d_states.reshape(-1, features)[:count].astype(states.dtype)
    return value, _Outputs(d_states, d_table, d_bias)


def _scaled(gradients: _Outputs, factor: Array) -> PyTree:
    return jax.tree.map(lambda x: (factor * x).astype(x.dtype), gradients), None, None


_summed_in_chunks.defvjp(_with_gradients, _scaled)
