"""The training step: written for one device, and spread over all by `shard_map` or `pmap`."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int
from ml_collections import ConfigDict

from attnlab.data.batches import Batch
from attnlab.devices import AXIS, BY_ROWS, WHOLE, join_rows, shardings, split_axis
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
    shard_state: bool = False,
) -> TrainStep:
    """A compiled step, which consumes its state and takes this host's rows of the batch.

    Devices x microbatches must divide the rows. The state is placed on `state_mesh(...)`.
    """
    # The axis along which each parameter is spread over the devices, or None if each has it whole.
    axes = {
        name: split_axis(array.shape, mesh.size) if shard_state else None
        for name, array in blueprint.shapes.items()
    }

    def loss_of(params: Params, batch: Batch, dropout_key: Array) -> Array:
        return summed_loss(blueprint.bind(params, dtype), batch, label_smoothing, dropout_key)

    def accumulate(params: Params, batch: Batch, dropout_key: Array) -> tuple[Array, Params]:
        if microbatches == 1:
            return jax.value_and_grad(loss_of)(params, batch, dropout_key)

        def add(total: Any, part: tuple[Batch, Array]) -> tuple[Any, None]:
            return optax.tree.add(total, jax.value_and_grad(loss_of)(params, *part)), None

        parts = _split_rows(batch, microbatches), jax.random.split(dropout_key, microbatches)
        return jax.lax.scan(add, (jnp.zeros(()), optax.tree.zeros_like(params)), parts)[0]

    def on_device(params: Params, step: Array, batch: Batch) -> tuple[Params, Array, Array]:
        """The sums over all devices: of the gradients, the loss and the number of tokens."""
        key = jax.random.fold_in(jax.random.key(seed), step)
        key = jax.random.fold_in(key, jax.lax.axis_index(AXIS))
        whole = {name: _gather(part, axes[name]) for name, part in params.items()}
        loss, gradients = accumulate(whole, batch, key)
        gradients = {name: _sum(gradient, axes[name]) for name, gradient in gradients.items()}
        loss, tokens = jax.lax.psum((loss, jnp.count_nonzero(batch.target.segments)), AXIS)
        return gradients, loss, tokens

    def take_step(
        sums: Callable[..., Any], state: TrainState, batch: Batch
    ) -> tuple[TrainState, StepMetrics]:
        gradients, loss, tokens = sums(state.params, state.step, batch)
        # Divide once, after all sums: a mean of the devices' means would give more weight to the
        # tokens of an emptier device.
        gradients = optax.tree.scale(1 / jnp.maximum(tokens, 1), gradients)
        updates, optimizer_state = optimizer.update(gradients, state.optimizer, state.params)
        params = optax.apply_updates(state.params, updates)
        metrics = StepMetrics(loss, tokens, optax.tree.norm(gradients))
        return TrainState(state.step + 1, params, optimizer_state), metrics

    if parallelism == "pmap":
        mapped = jax.pmap(
            partial(take_step, on_device),
            AXIS,
            in_axes=(None, 0),
            out_axes=None,
            devices=list(mesh.devices),
            donate_argnums=0,
        )
        return lambda state, batch: mapped(state, _split_rows(batch, mesh.local_mesh.size))

    layout = shardings(state_shapes(blueprint.shapes, optimizer), mesh, shard_state)
    specs = {name: sharding.spec for name, sharding in layout.params.items()}
    # With check_vma, JAX would sum the gradient of replicated parameters itself, and the psum
    # that pmap needs would then count it once per device.
    sums = jax.shard_map(
        on_device,
        mesh=mesh,
        in_specs=(specs, WHOLE, BY_ROWS),
        out_specs=(specs, WHOLE, WHOLE),
        check_vma=False,
    )
    # The update stands outside shard_map, where a norm is of the whole array and not of a shard.
    outputs = layout, NamedSharding(mesh, WHOLE)
    step = jax.jit(partial(take_step, sums), donate_argnums=0, out_shardings=outputs)
    return lambda state, batch: step(state, join_rows(batch, mesh))


def configured_step(
    config: ConfigDict, blueprint: Blueprint, optimizer: optax.GradientTransformation, mesh: Mesh
) -> TrainStep:
    names = ("label_smoothing", "microbatches", "dtype", "parallelism", "shard_state")
    options = {name: config.train[name] for name in names}
    return make_train_step(blueprint, optimizer, mesh, seed=config.seed, **options)


def state_shapes(params: Any, optimizer: optax.GradientTransformation) -> TrainState:
    step: Any = jax.ShapeDtypeStruct((), jnp.int32)
    return TrainState(step, params, jax.eval_shape(optimizer.init, params))


def state_mesh(mesh: Mesh, parallelism: str) -> Mesh:
    """pmap takes each host's own copy of the state, and shard_map one that spans the hosts."""
    return mesh.local_mesh if parallelism == "pmap" else mesh


def _gather(part: Array, axis: int | None) -> Array:
    return part if axis is None else jax.lax.all_gather(part, AXIS, axis=axis, tiled=True)


def _sum(whole: Array, axis: int | None) -> Array:
    """Over the devices, each of which keeps only its own part."""
    if axis is None:
        return jax.lax.psum(whole, AXIS)
    return jax.lax.psum_scatter(whole, AXIS, scatter_dimension=axis, tiled=True)


def _split_rows(batch: Batch, parts: int) -> Batch:
    return jax.tree.map(lambda rows: rows.reshape(parts, -1, *rows.shape[1:]), batch)
