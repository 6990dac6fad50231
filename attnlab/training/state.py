"""The state that training starts from: a checkpoint, another run's weights, or new ones."""

from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding

from attnlab.batch import round_up
from attnlab.data.batching import stream_count
from attnlab.models.graph import Params
from attnlab.runs import checkpoints
from attnlab.runs.checkpoints import History
from attnlab.runtime import hosts
from attnlab.runtime.devices import BY_ROWS, cpu_options, fetch, join_rows, place, shardings
from attnlab.training.parent import inherited_params
from attnlab.training.setup import Run
from attnlab.training.step import TrainState, state_mesh, state_shapes


def first_state(run: Run, mesh: Mesh) -> tuple[History, TrainState]:
    optimizer = run.optimizer
    shapes, sharded = state_shapes(run.graph.shapes, optimizer), run.config.train.shard_state
    home, carry = state_mesh(mesh, run.config.train.parallelism), zero_carry(run)
    if not run.workdir.steps():
        state = new_state(hosts.together(lambda: _first_params(run)), optimizer, home, sharded)
        return History(), state._replace(carry=place_carry(carry, run, mesh))

    def restore() -> tuple[History, dict]:
        wanted = {"params": shapes.params, "optimizer": shapes.optimizer}
        wanted |= {"carry": carry} if carry else {}
        return checkpoints.restore(run.workdir, wanted, set_aside=hosts.is_first())

    restored = hosts.on_first(restore, slow=True)  # first, since it may rename damaged ones
    history, arrays = hosts.together(lambda: restored or restore())
    hosts.require_same(history.step, f"Not every host can read the newest step in {run.workdir}.")
    step: Any = np.int32(history.step)
    state = place(TrainState(step, arrays["params"], arrays["optimizer"]), home, sharded)
    return history, state._replace(carry=place_carry(arrays.get("carry"), run, mesh))


def new_state(
    params: Params, optimizer: optax.GradientTransformation, mesh: Mesh, sharded: bool
) -> TrainState:
    """The optimizer's part is made in place, so that no device ever holds all of it."""
    params = place(params, mesh, sharded)
    layout = shardings(state_shapes(params, optimizer).optimizer, mesh, sharded)
    zeros = jax.jit(optimizer.init, out_shardings=layout, compiler_options=cpu_options(once=True))
    return TrainState(place(np.int32(0), mesh), params, zeros(params))


def _first_params(run: Run) -> Params:
    if run.config.train.init_from:
        return inherited_params(run)
    return run.graph.initialise(run.config.seed)


def zero_carry(run: Run) -> list[Any] | None:
    """As a checkpoint holds it: with a row for each stream, whatever the devices."""
    carries = run.config.data.running_text and run.graph.carries_state
    return run.graph.zero_carry(_streams(run)) if carries else None


def place_carry(carry: list[Any] | None, run: Run, mesh: Mesh) -> Any:
    train = run.config.train
    batch_size = round_up(_streams(run), mesh.size * train.microbatches)
    sharding = NamedSharding(state_mesh(mesh, train.parallelism), BY_ROWS)

    def place(rows: np.ndarray) -> jax.Array:
        rows = np.pad(rows, [(0, batch_size - len(rows))] + [(0, 0)] * (rows.ndim - 1))
        return jax.make_array_from_process_local_data(sharding, rows[hosts.share(batch_size)])

    return jax.tree.map(place, carry)


def fetch_carry(carry: Any, run: Run, mesh: Mesh) -> Any:
    if run.config.train.parallelism == "pmap":  # each host holds only its own rows
        carry = jax.tree.map(lambda rows: jax.numpy.asarray(join_rows(np.array(rows), mesh)), carry)
    return jax.tree.map(lambda rows: rows[: _streams(run)], fetch(carry))


def _streams(run: Run) -> int:
    config = run.config
    return stream_count(len(run.data.target.tokens), config.train.batch_tokens, config.data.window)
