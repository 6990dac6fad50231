"""The training step: written for one device, and spread over all by `shard_map` or `pmap`."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int
from ml_collections import ConfigDict

from attnlab.batch import Batch
from attnlab.models.graph import GraphDefinition, Params
from attnlab.models.seq2seq import Carry
from attnlab.runtime.compilation_cache import reused
from attnlab.runtime.devices import (
    AXIS,
    BY_ROWS,
    WHOLE,
    cpu_options,
    is_little,
    join_rows,
    shardings,
    split_axis,
    within_memory,
)
from attnlab.training.loss import summed_loss
from attnlab.training.optimizer import frozen_names

_FEW_STEPS = 20  # a longer run's tokens a second must be the usual ones


class TrainState(NamedTuple):
    step: Int[Array, ""]
    params: Params
    optimizer: Any
    carry: Carry | None = None  # of a recurrent language model; sharded as a batch's rows are


class StepMetrics(NamedTuple):
    loss: Float[Array, ""]  # the cross-entropy, summed over the tokens
    terms: dict[str, Float[Array, ""]]  # what parts add to it, by name, and summed likewise
    weight: Float[Array, ""]  # of all those tokens
    tokens: Int[Array, ""]
    gradient_norm: Float[Array, ""]


TrainStep = Callable[[TrainState, Batch], tuple[TrainState, StepMetrics]]


def make_train_step(
    graph: GraphDefinition,
    optimizer: optax.GradientTransformation,
    mesh: Mesh,
    *,
    seed: int = 0,
    learning_rate: float | None = None,
    label_smoothing: float = 0.0,
    microbatches: int = 1,
    dtype: DTypeLike = jnp.float32,
    precision: str = "default",
    parallelism: str = "shard_map",
    shard_state: bool = False,
    frozen: Collection[str] = (),
    once: bool = False,
) -> TrainStep:
    """A compiled step, which consumes its state and takes this host's rows of the batch.

    Devices x microbatches must divide the rows. The state is placed on `state_mesh(...)`.
    `cpu_options` explains `once`.
    """
    # The axis along which each parameter is spread over the devices, or None if each has it whole.
    axes = {
        name: split_axis(array.shape, mesh.size) if shard_state else None
        for name, array in graph.shapes.items()
    }

    @partial(jax.grad, has_aux=True)
    def differentiate(params: Params, totals: Any, batch: Batch, carry: Any, key: Array) -> Any:
        weight, *tokens = (jnp.maximum(total, 1) for total in totals)
        params = params | {name: jax.lax.stop_gradient(params[name]) for name in frozen}
        model = graph.bind(params, dtype, packed=batch.source is not None)
        loss, carry = summed_loss(model, batch, label_smoothing, key, carry)
        terms = {name: weight * term for name, term in model.pop_loss_terms(*tokens).items()}
        return sum(terms.values(), loss), ((loss, terms), carry)

    def accumulate(params: Params, totals: Any, batch: Batch, carry: Any, key: Array) -> Any:
        """Gradient accumulation. Returns (gradients, (losses, carry)), as `differentiate` does."""
        if microbatches == 1:
            return differentiate(params, totals, batch, carry, key)

        def add(total: Params, part: Any) -> tuple[Params, Any]:
            gradients, rest = differentiate(params, totals, *part)
            return optax.tree.add(total, gradients), rest

        parts = *_split_rows((batch, carry), microbatches), jax.random.split(key, microbatches)
        gradients, (losses, carry) = jax.lax.scan(add, optax.tree.zeros_like(params), parts)
        return gradients, (jax.tree.map(jnp.sum, losses), _merge_rows(carry))

    def sum_gradients(
        params: Params, seed_and_step: Any, batch: Batch, carry: Any
    ) -> tuple[Any, ...]:
        """The gradients and the metrics, each summed over all devices, and the next carry."""
        seed, step = seed_and_step
        key = jax.random.fold_in(jax.random.key(seed), step)
        key = jax.random.fold_in(key, jax.lax.axis_index(AXIS))
        counts = [jnp.count_nonzero(side.segments) if side else 0 for side in batch[:2]]
        weight, _, tokens = totals = jax.lax.psum((batch.weights.sum(), *counts), AXIS)
        whole = {name: _gather(part, axes[name]) for name, part in params.items()}
        with jax.default_matmul_precision(precision):
            gradients, (losses, carry) = accumulate(whole, totals, batch, carry, key)
        gradients = {name: _sum(gradient, axes[name]) for name, gradient in gradients.items()}
        return gradients, (*jax.lax.psum(losses, AXIS), weight, tokens), carry

    def update(
        state: TrainState, gradients: Params, sums: Any, rate: Any
    ) -> tuple[TrainState, StepMetrics]:
        loss, terms, weight, tokens = sums
        # Divide once, after all sums: a mean of the devices' means would give more weight to the
        # tokens of an emptier device.
        gradients = optax.tree.scale(1 / jnp.maximum(weight, 1), gradients)
        updates, optimizer_state = optimizer.update(
            gradients, state.optimizer, state.params, **rate
        )
        params = optax.apply_updates(state.params, updates)
        metrics = StepMetrics(loss, terms, weight, tokens, optax.tree.norm(gradients))
        return TrainState(state.step + 1, params, optimizer_state), metrics

    def take_step(
        sum_gradients: Any, update: Any, state: TrainState, batch: Batch, scalars: Any
    ) -> tuple[TrainState, StepMetrics]:
        seed, rate = scalars
        *sums, carry = sum_gradients(state.params, (seed, state.step), batch, state.carry)
        state, metrics = update(state._replace(carry=None), *sums, rate)
        return state._replace(carry=carry), metrics

    # As arguments and not constants, they let runs with other values use the compilation cache.
    scalars = np.uint32(seed), {} if learning_rate is None else {"peak": np.float32(learning_rate)}
    if parallelism == "pmap":
        state_axes: Any = TrainState._make([None, None, None, 0])
        mapped = jax.pmap(
            partial(take_step, sum_gradients, update),
            AXIS,
            in_axes=(state_axes, 0, None),
            out_axes=(state_axes, None),
            devices=list(mesh.devices),
            donate_argnums=0,
        )

        def step_with_pmap(state: TrainState, batch: Batch) -> tuple[TrainState, StepMetrics]:
            batch, carry = _split_rows((batch, state.carry), mesh.local_mesh.size)
            state, metrics = mapped(state._replace(carry=carry), batch, scalars)
            return state._replace(carry=_merge_rows(state.carry)), metrics

        return step_with_pmap

    layout = shardings(state_shapes(graph.shapes, optimizer), mesh, shard_state)
    specs = {name: sharding.spec for name, sharding in layout.params.items()}
    # With check_vma, JAX would sum the gradient of replicated parameters itself, and the psum
    # that pmap needs would then count it once per device.
    spread = jax.shard_map(
        sum_gradients,
        mesh=mesh,
        in_specs=(specs, WHOLE, BY_ROWS, BY_ROWS),
        out_specs=(specs, WHOLE, BY_ROWS),
        check_vma=False,
    )
    # The update stands outside shard_map, where a norm is of the whole array and not of a shard.
    # As a program of its own, it is compiled once for all shapes of batch. It gets XLA's own
    # options: ours save it little time, and on some CPUs slow an optimizer's products a lot.
    outputs, options = (layout, NamedSharding(mesh, WHOLE)), cpu_options(once)
    summing = within_memory(jax.jit(spread, compiler_options=options))
    updating = jax.jit(
        update, donate_argnums=0, out_shardings=outputs, compiler_options=options if once else {}
    )
    both = graph, mesh, shard_state, once
    settings = label_smoothing, microbatches, jnp.dtype(dtype), precision, *sorted(frozen)
    programs = (
        reused(("sum_gradients", *both, *settings), lambda: summing),
        reused(("update", *both, optimizer), lambda: updating),
    )
    return lambda state, batch: take_step(*programs, state, join_rows(batch, mesh), scalars)


def configured_step(
    train: ConfigDict,
    seed: int,
    graph: GraphDefinition,
    optimizer: optax.GradientTransformation,
    mesh: Mesh,
) -> TrainStep:
    names = ("label_smoothing", "microbatches", "dtype", "precision", "parallelism", "shard_state")
    options = {name: train[name] for name in names}
    options["frozen"] = frozen_names(train.freeze, graph.shapes)
    options["once"] = is_brief(train, graph)
    return make_train_step(
        graph, optimizer, mesh, seed=seed, learning_rate=train.learning_rate, **options
    )


def is_brief(train: ConfigDict, graph: GraphDefinition) -> bool:
    """Whether all steps together take less time than optimising their code would."""
    tokens = train.steps * train.batch_tokens
    return train.steps <= _FEW_STEPS and is_little(tokens, graph.parameter_count)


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


def _split_rows(tree: Any, parts: int) -> Any:
    return jax.tree.map(lambda rows: rows.reshape(parts, -1, *rows.shape[1:]), tree)


def _merge_rows(tree: Any) -> Any:
    return jax.tree.map(lambda parts: parts.reshape(-1, *parts.shape[2:]), tree)
