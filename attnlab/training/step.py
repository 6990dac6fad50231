"""The training step: written for one device, and spread over all by `shard_map` or `pmap`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from attnlab.data.batches import Batch
from attnlab.devices import AXIS, BY_ROWS, WHOLE
from attnlab.models.blueprint import Blueprint, Params
from attnlab.training.loss import summed_loss


class TrainState(NamedTuple):
    step: Int[Array, ""]
    params: Params
    optimizer: Any


class StepMetrics(NamedTuple):
    loss: Float[Array, ""]  # summed over the tokens
    tokens: Int[Array, ""]
    gradient_norm: Float[Array, ""]


TrainStep = Callable[[TrainState, Batch], tuple[TrainState, StepMetrics]]


def make_train_step(
    blueprint: Blueprint,
    optimizer: optax.GradientTransformation,
    mesh: Mesh,
    *,
    seed: int = 0,
    label_smoothing: float = 0.0,
    microbatches: int = 1,
    dtype: DTypeLike = jnp.float32,
    parallelism: str = "shard_map",
) -> TrainStep:
    """A compiled step, which consumes its state. Devices x microbatches must divide the rows."""

    def loss_of(params: Params, batch: Batch, dropout_key: Array) -> Array:
        logits = blueprint.bind(params, dtype)(batch, dropout_key)
        return summed_loss(logits, batch.target, label_smoothing)

    def accumulate(params: Params, batch: Batch, dropout_key: Array) -> tuple[Array, Params]:
        if microbatches == 1:
            return jax.value_and_grad(loss_of)(params, batch, dropout_key)

        def add(total: Any, part: tuple[Batch, Array]) -> tuple[Any, None]:
            return optax.tree.add(total, jax.value_and_grad(loss_of)(params, *part)), None

        parts = _split_rows(batch, microbatches), jax.random.split(dropout_key, microbatches)
        return jax.lax.scan(add, (jnp.zeros(()), optax.tree.zeros_like(params)), parts)[0]

    def device_step(state: TrainState, batch: Batch) -> tuple[TrainState, StepMetrics]:
        key = jax.random.fold_in(jax.random.key(seed), state.step)
        key = jax.random.fold_in(key, jax.lax.axis_index(AXIS))
        loss, gradients = accumulate(state.params, batch, key)
        # Sum everywhere and divide once: a mean of the devices' means would give more weight to
        # the tokens of an emptier device.
        tokens = jnp.count_nonzero(batch.target.segments)
        loss, gradients, tokens = jax.lax.psum((loss, gradients, tokens), AXIS)
        gradients = optax.tree.scale(1 / jnp.maximum(tokens, 1), gradients)
        updates, optimizer_state = optimizer.update(gradients, state.optimizer, state.params)
        params = optax.apply_updates(state.params, updates)
        metrics = StepMetrics(loss, tokens, optax.tree.norm(gradients))
        return TrainState(state.step + 1, params, optimizer_state), metrics

    if parallelism == "pmap":
        mapped = jax.pmap(
            device_step,
            AXIS,
            in_axes=(None, 0),
            out_axes=None,
            devices=list(mesh.devices),
            donate_argnums=0,
        )
        return lambda state, batch: mapped(state, _split_rows(batch, mesh.size))
    # With check_vma, JAX would sum the gradient of replicated parameters itself, and the psum
    # that pmap needs would then count it once per device.
    sharded = jax.shard_map(
        device_step, mesh=mesh, in_specs=(WHOLE, BY_ROWS), out_specs=WHOLE, check_vma=False
    )
    return jax.jit(sharded, donate_argnums=0)


def _split_rows(batch: Batch, parts: int) -> Batch:
    return jax.tree.map(lambda rows: rows.reshape(parts, -1, *rows.shape[1:]), batch)
