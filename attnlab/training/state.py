"""The state that training starts from: a checkpoint, another run's weights, or new ones."""

import jax
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jaxtyping import PyTree

from attnlab.batch import round_up
from attnlab.models.graph import Params
from attnlab.runs import checkpoints
from attnlab.runs.checkpoints import History
from attnlab.runs.workdir import Workdir
from attnlab.runtime import hosts
from attnlab.runtime.compiling import jit
from attnlab.runtime.devices import BY_ROWS, fetch, join_rows, place, shardings
from attnlab.training.configuring import parent_params
from attnlab.training.parent import inherited_params
from attnlab.training.setup import Run
from attnlab.training.step import TrainState, state_mesh, state_shapes


def first_state(run: Run, mesh: Mesh) -> tuple[History, TrainState]:
    optimizer = run.programs.optimizer
    shapes, sharded = state_shapes(run.graph.shapes, optimizer), run.config.train.shard_state
    home, carry = state_mesh(mesh, run.config.train.parallelism), zero_carry(run)
    if not run.workdir.steps():
        state = new_state(hosts.together(lambda: _first_params(run)), optimizer, home, sharded)
        return History(), state._replace(carry=place_carry(carry, run, mesh))

    def restore() -> tuple[History, dict]:
        wanted = {"params": shapes.params, "optimizer": shapes.optimizer}
        wanted |= {"carry": carry} if carry else {}
        return checkpoints.restore(run.workdir, wanted, set_aside=hosts.is_first())

    restored = hosts.on_first(restore, slow=True)  # host 0 goes first, as it renames damaged ones
    history, arrays = hosts.together(lambda: restored or restore())
    hosts.require_same(history.step, f"Not every host can read the newest step in {run.workdir}.")
    step = np.int32(history.step)
    state = place(
        TrainState._make([step, arrays["params"], arrays["optimizer"], None]), home, sharded
    )
    return history, state._replace(carry=place_carry(arrays.get("carry"), run, mesh))


def new_state(
    params: Params, optimizer: optax.GradientTransformation, mesh: Mesh, sharded: bool
) -> TrainState:
    """Makes the state of step 0. The optimizer's part is created sharded, never whole."""
    params = place(params, mesh, sharded)
    layout = shardings(state_shapes(params, optimizer).optimizer, mesh, sharded)
    zeros = jit(optimizer.init, "single_call", out_shardings=layout)
    return TrainState._make([place(np.int32(0), mesh), params, zeros(params), None])


def _first_params(run: Run) -> Params:
    if run.config.train.init_from:
        return inherited_params(run)
    return run.graph.initialise(run.config.seed)


def place_teacher(run: Run, state: TrainState, mesh: Mesh) -> tuple[Params, Params]:
    """Puts the teacher's weights on the devices. Returns all of them, and those of its own.

    A weight that the student has too, frozen and equal, is the student's array and not a copy.
    """
    train = run.config.train
    weights = hosts.together(lambda: parent_params(Workdir(train.teacher)))
    shared = {
        name: state.params[name]
        for name in sorted(run.programs.frozen & weights.keys())
        if np.array_equal(fetch(state.params[name]), weights[name])
    }
    unshared = {name: array for name, array in weights.items() if name not in shared}
    unshared = place(unshared, state_mesh(mesh, train.parallelism), train.shard_state)
    return shared | unshared, unshared


def zero_carry(run: Run) -> list[np.ndarray] | None:
    """Makes the first recurrent state as a checkpoint holds it, with a row for each stream."""
    return run.graph.zero_carry(_streams(run)) if _streams(run) else None


def place_carry(carry: list[np.ndarray] | None, run: Run, mesh: Mesh) -> PyTree:
    """Pads the recurrent state to the rows of a batch, and puts it on the devices."""
    train = run.config.train
    batch_size = round_up(_streams(run), mesh.size * train.microbatches)
    sharding = NamedSharding(state_mesh(mesh, train.parallelism), BY_ROWS)

    def place(rows: np.ndarray) -> jax.Array:
        rows = np.pad(rows, [(0, batch_size - len(rows))] + [(0, 0)] * (rows.ndim - 1))
        return jax.make_array_from_process_local_data(sharding, rows[hosts.share(batch_size)])

    return jax.tree.map(place, carry)


def fetch_carry(carry: PyTree, run: Run, mesh: Mesh) -> PyTree:
    if run.config.train.parallelism == "pmap":  # each host holds only its own rows
        carry = jax.tree.map(lambda rows: jax.numpy.asarray(join_rows(np.array(rows), mesh)), carry)
    return jax.tree.map(lambda rows: rows[: _streams(run)], fetch(carry))


def _streams(run: Run) -> int:
    return run.kind.carried_streams(run.data)
