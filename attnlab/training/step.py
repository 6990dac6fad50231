"""The training step: written for one device, and spread over all by `shard_map` or `pmap`."""

import dataclasses
from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PyTree

from attnlab.batch import Batch
from attnlab.models.graph import GraphDefinition, Params
from attnlab.models.seq2seq import Carry
from attnlab.runtime.compiling import jit, with_memory_check
from attnlab.runtime.devices import AXIS, BY_ROWS, WHOLE, join_rows, shardings, split_axis
from attnlab.training.distillation import Distillation
from attnlab.training.loss import summed_loss


class TrainState(NamedTuple):
    step: Int[Array, ""]
    params: Params
    optimizer: optax.OptState
    carry: Carry | None = None  # a recurrent language model's state, sharded like a batch's rows


class _Constants(NamedTuple):
    """The weights that a step only reads. It neither copies them nor takes their gradients."""

    frozen: Params
    teacher: Params


class StepMetrics(NamedTuple):
    loss: Float[Array, ""]  # the cross-entropy or the distillation loss, summed over the tokens
    terms: dict[str, Float[Array, ""]]  # the auxiliary losses by name, summed likewise
    weight: Float[Array, ""]  # the summed loss weights of the tokens
    tokens: Int[Array, ""]
    gradient_norm: Float[Array, ""]


@dataclasses.dataclass(frozen=True, eq=False)
class TrainStep:
    """A compiled step. It consumes the state that it is given, and takes this host's rows.

    The seed and the peak learning rate are arguments of the program, so it serves any of them.
    """

    program: Callable[[TrainState, _Constants, Batch, PyTree], tuple[TrainState, StepMetrics]]
    frozen: Collection[str] = ()
    teacher: Params = dataclasses.field(default_factory=dict)  # placed as the state is
    seed: int = 0
    learning_rate: float | None = None  # None for an optimizer that has its own

    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, StepMetrics]:
        rate = {} if self.learning_rate is None else {"peak": np.float32(self.learning_rate)}
        frozen = {name: state.params[name] for name in self.frozen}
        trained = {name: x for name, x in state.params.items() if name not in frozen}
        state, metrics = self.program(
            state._replace(params=trained),
            _Constants(frozen, self.teacher),
            batch,
            (np.uint32(self.seed), rate),
        )
        return state._replace(params=state.params | frozen), metrics


def make_train_step(
    graph: GraphDefinition,
    optimizer: optax.GradientTransformation,
    mesh: Mesh,
    *,
    label_smoothing: float = 0.0,
    microbatches: int = 1,
    dtype: DTypeLike = jnp.float32,
    precision: str = "default",
    parallelism: str = "shard_map",
    shard_state: bool = False,
    frozen: Collection[str] = (),
    distillation: Distillation | None = None,
) -> TrainStep:
    """Builds the step. Its state must be placed on `state_mesh(...)`.

    The rows of a batch must be a multiple of devices x microbatches.
    """
    trained_shapes = {name: x for name, x in graph.shapes.items() if name not in frozen}
    constant_shapes: PyTree = _Constants._make(
        [
            {name: graph.shapes[name] for name in frozen},
            distillation.teacher.shapes if distillation else {},
        ]
    )

    def axis_of(array: jax.ShapeDtypeStruct) -> int | None:
        """The axis along which a weight is spread over the devices, or None if each has it all."""
        return split_axis(array.shape, mesh.size) if shard_state else None

    @partial(jax.grad, has_aux=True)
    def differentiate(
        params: Params,
        constants: _Constants,
        totals: PyTree,
        batch: Batch,
        carry: PyTree,
        key: Array,
    ) -> PyTree:
        weight, *tokens = (jnp.maximum(total, 1) for total in totals)
        packed = batch.source is not None
        model = graph.bind(params | constants.frozen, dtype, packed=packed)
        if distillation:
            teacher = distillation.teacher.bind(constants.teacher, dtype, packed=packed)
            losses, carry = distillation.summed_losses(model, teacher, batch, key, carry)
            loss = losses.mean()
        else:
            loss, carry = summed_loss(model, batch, label_smoothing, key, carry)
        terms = {name: weight * term for name, term in model.pop_loss_terms(*tokens).items()}
        return sum(terms.values(), loss), ((loss, terms), carry)

    def accumulate(
        params: Params,
        constants: _Constants,
        totals: PyTree,
        batch: Batch,
        carry: PyTree,
        key: Array,
    ) -> PyTree:
        """Accumulates gradients over microbatches, and returns what `differentiate` does."""
        if microbatches == 1:
            return differentiate(params, constants, totals, batch, carry, key)

        def add(total: Params, part: PyTree) -> tuple[Params, PyTree]:
            gradients, rest = differentiate(params, constants, totals, *part)
            return optax.tree.add(total, gradients), rest

        parts = *_split_rows((batch, carry), microbatches), jax.random.split(key, microbatches)
        gradients, (losses, carry) = jax.lax.scan(add, optax.tree.zeros_like(params), parts)
        return gradients, (jax.tree.map(jnp.sum, losses), _merge_rows(carry))

    def sum_gradients(
        params: Params, constants: _Constants, seed_and_step: PyTree, batch: Batch, carry: PyTree
    ) -> tuple[PyTree, ...]:
        """Returns the gradients and the metrics, summed over all devices, and the next carry."""
        seed, step = seed_and_step
        key = jax.random.fold_in(jax.random.key(seed), step)
        key = jax.random.fold_in(key, jax.lax.axis_index(AXIS))
        counts = [jnp.count_nonzero(side.segments) if side else 0 for side in batch[:2]]
        weight, _, tokens = totals = jax.lax.psum((batch.weights.sum(), *counts), AXIS)
        params, constants = jax.tree.map(
            lambda part, whole: _gather(part, axis_of(whole)),
            (params, constants),
            (trained_shapes, constant_shapes),
        )
        with jax.default_matmul_precision(precision):
            gradients, (losses, carry) = accumulate(params, constants, totals, batch, carry, key)
        gradients = {name: _sum(x, axis_of(trained_shapes[name])) for name, x in gradients.items()}
        return gradients, (*jax.lax.psum(losses, AXIS), weight, tokens), carry

    def update(
        state: TrainState, gradients: Params, sums: PyTree, rate: PyTree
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
        sum_gradients: Callable,
        update: Callable,
        state: TrainState,
        constants: _Constants,
        batch: Batch,
        scalars: PyTree,
    ) -> tuple[TrainState, StepMetrics]:
        seed, rate = scalars
        *sums, carry = sum_gradients(
            state.params, constants, (seed, state.step), batch, state.carry
        )
        state, metrics = update(state._replace(carry=None), *sums, rate)
        return state._replace(carry=carry), metrics

    if parallelism == "pmap":
        state_axes: PyTree = TrainState._make([None, None, None, 0])
        mapped = jax.pmap(
            partial(take_step, sum_gradients, update),
            AXIS,
            in_axes=(state_axes, None, 0, None),
            out_axes=(state_axes, None),
            devices=list(mesh.devices),
            donate_argnums=0,
        )

        def step_with_pmap(
            state: TrainState, constants: _Constants, batch: Batch, scalars: PyTree
        ) -> tuple[TrainState, StepMetrics]:
            batch, carry = _split_rows((batch, state.carry), mesh.local_mesh.size)
            state, metrics = mapped(state._replace(carry=carry), constants, batch, scalars)
            return state._replace(carry=_merge_rows(state.carry)), metrics

        return TrainStep(step_with_pmap, frozen)

    layout = shardings(state_shapes(trained_shapes, optimizer), mesh, shard_state)
    specs, constant_specs = jax.tree.map(
        lambda sharding: sharding.spec,
        (layout.params, shardings(constant_shapes, mesh, shard_state)),
    )
    # With check_vma, JAX would sum the gradient of replicated parameters itself, and the psum
    # that pmap needs would then count it once per device.
    spread = jax.shard_map(
        sum_gradients,
        mesh=mesh,
        in_specs=(specs, constant_specs, WHOLE, BY_ROWS, BY_ROWS),
        out_specs=(specs, WHOLE, BY_ROWS),
        check_vma=False,
    )
    # The update stands outside shard_map, where a norm is of the whole array and not of a shard.
    # As a separate program, it is compiled once for all shapes of batch. It keeps XLA's default
    # options, since on some CPUs attnlab's would slow an optimizer's matrix products a lot.
    outputs = layout, NamedSharding(mesh, WHOLE)
    programs: tuple[Callable, Callable] = (
        with_memory_check(jit(spread)),
        jax.jit(update, donate_argnums=0, out_shardings=outputs),
    )

    def step_with_shard_map(
        state: TrainState, constants: _Constants, batch: Batch, scalars: PyTree
    ) -> tuple[TrainState, StepMetrics]:
        return take_step(*programs, state, constants, join_rows(batch, mesh), scalars)

    return TrainStep(step_with_shard_map, frozen)


def state_shapes(params: PyTree, optimizer: optax.GradientTransformation) -> TrainState:
    step: PyTree = jax.ShapeDtypeStruct((), jnp.int32)
    return TrainState(step, params, jax.eval_shape(optimizer.init, params))


def state_mesh(mesh: Mesh, parallelism: str) -> Mesh:
    """pmap takes each host's own copy of the state, and shard_map one that spans the hosts."""
    return mesh.local_mesh if parallelism == "pmap" else mesh


def _gather(part: Array, axis: int | None) -> Array:
    return part if axis is None else jax.lax.all_gather(part, AXIS, axis=axis, tiled=True)


def _sum(whole: Array, axis: int | None) -> Array:
    """Sums an array over the devices. If it is sharded, each device keeps only its part."""
    if axis is None:
        return jax.lax.psum(whole, AXIS)
    return jax.lax.psum_scatter(whole, AXIS, scatter_dimension=axis, tiled=True)


def _split_rows(tree: PyTree, parts: int) -> PyTree:
    return jax.tree.map(lambda rows: rows.reshape(parts, -1, *rows.shape[1:]), tree)


def _merge_rows(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda parts: parts.reshape(-1, *parts.shape[2:]), tree)
