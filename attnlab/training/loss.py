"""The output layer and cross-entropy in one, without ever holding a whole batch's logits."""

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
    return _summed_logsumexp(states, table, bias, weights) - wanted, carry


@jax.custom_vjp
def _summed_logsumexp(states: States, table: Table, bias: Bias, weights: Array) -> Array:
    return _with_gradients(states, table, bias, weights)[0]


def _with_gradients(
    states: States, table: Table, bias: Bias, weights: Array
) -> tuple[Array, PyTree]:
    """Sums logsumexp(z) chunk by chunk, and takes each chunk's gradients while z is at hand.

    The gradient of logsumexp(z) by z is softmax(z).
    """
    count, features = states.shape
    most = _CPU_CHUNK if jax.default_backend() == "cpu" else _ACCELERATOR_CHUNK
    chunks = -(-count // max(most // len(table), _FEWEST_TOKENS))
    padding = -count % chunks
    dtype = states.dtype
    rounded = table.astype(dtype)
    transposed = rounded.T

    def add(sums: PyTree, chunk: tuple[Array, Array]) -> tuple[PyTree, Array]:
        states, weights = chunk
        # With the vocabulary as the first axis, no product needs the logits transposed.
        logits = product(rounded, states.T) + bias[:, None]
        highest = logits.max(axis=0)
        exps = jnp.exp(logits - highest)
        total = exps.sum(axis=0)
        scale = weights / total  # exps x scale is the softmax; it is cheaper to scale the others
        parts = (
            jnp.sum(weights * (highest + jnp.log(total)), where=weights != 0),
            product(exps.astype(dtype), (states * scale[:, None]).astype(dtype)),
            exps @ scale,
        )
        d_states = product(transposed, exps.astype(dtype)) * scale
        return jax.tree.map(jnp.add, sums, parts), d_states.T

    zeros = jnp.zeros(()), jnp.zeros_like(table), jnp.zeros_like(bias)
    steps = (
        jnp.pad(states, [(0, padding), (0, 0)]).reshape(chunks, -1, features),
        jnp.pad(weights, (0, padding)).reshape(chunks, -1),
    )
    (value, d_table, d_bias), d_states = jax.lax.scan(add, zeros, steps)
    d_states = d_states.reshape(-1, features)[:count].astype(states.dtype)
    return value, (d_states, d_table, d_bias)


def _scaled(gradients: PyTree, factor: Array) -> PyTree:
    return *((factor * gradient).astype(gradient.dtype) for gradient in gradients), None


_summed_logsumexp.defvjp(_with_gradients, _scaled)
