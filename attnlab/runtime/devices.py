"""Where arrays live. Each device takes a share of a batch's rows."""

import contextlib
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from attnlab.errors import UserError, first_line

log = logging.getLogger(__name__)

AXIS = "data"
WHOLE = PartitionSpec()
BY_ROWS = PartitionSpec(AXIS)
_DEVICE_FILES = Path("/dev")
Tree = TypeVar("Tree")  # a pytree of arrays


def make_mesh(devices: Sequence[jax.Device] | None = None) -> Mesh:
    """Lines the devices up on one axis, host by host. By default it takes all local devices."""
    ordered = sorted(devices or jax.local_devices(), key=lambda device: device.process_index)
    return Mesh(ordered, (AXIS,), axis_types=(AxisType.Auto,))


def split_axis(shape: tuple[int, ...], devices: int) -> int | None:
    """The axis along which an array is sharded: the first whose size the devices divide."""
    return next((axis for axis, size in enumerate(shape) if size % devices == 0), None)


def shardings(tree: PyTree, mesh: Mesh, sharded: bool = False) -> PyTree:
    """Gives each array a sharding: replicated, or with `sharded`, split wherever that works."""

    def sharding_of(array: jax.ShapeDtypeStruct) -> NamedSharding:
        axis = split_axis(array.shape, mesh.size) if sharded else None
        return NamedSharding(mesh, WHOLE if axis is None else PartitionSpec(*[None] * axis, AXIS))

    return jax.tree.map(sharding_of, tree)


def place(tree: Tree, mesh: Mesh, sharded: bool = False) -> Tree:
    """Puts arrays on the devices. Every host must give the same ones."""
    wanted = shardings(tree, mesh, sharded)
    if not mesh.is_multi_process:
        return jax.device_put(tree, wanted)

    def put(array: np.ndarray, sharding: NamedSharding) -> jax.Array:
        return jax.make_array_from_callback(array.shape, sharding, np.asarray(array).__getitem__)

    return jax.tree.map(put, tree, wanted)


def join_rows(tree: Tree, mesh: Mesh) -> Tree:
    """Turns this host's rows into global arrays that hold the rows of all hosts."""
    if not mesh.is_multi_process:
        return tree
    return jax.make_array_from_process_local_data(NamedSharding(mesh, BY_ROWS), tree)


def fetch(tree: Tree) -> Tree:
    """Copies whole arrays to every host, one at a time, so that no device holds them all."""

    def whole(array: jax.Array) -> np.ndarray:
        if array.is_fully_addressable or array.is_fully_replicated:
            return np.array(array)
        return multihost_utils.process_allgather(array, tiled=True)

    return jax.tree.map(whole, tree)


def run_steps_in_turn() -> None:
    """Stops JAX from queueing steps ahead on a CPU. Call it before any device is used.

    A queued step gains nothing there, and takes as much memory as the step that is running.
    """
    jax.config.update("jax_cpu_enable_async_dispatch", False)


def describe(mesh: Mesh) -> str:
    devices = f"{mesh.size} x {mesh.devices.flat[0].device_kind}"
    hosts = len({device.process_index for device in mesh.devices.flat})
    return f"{devices} on {hosts} hosts" if hosts > 1 else devices


def warn_of_unused_gpu() -> None:
    hidden = os.getenv("CUDA_VISIBLE_DEVICES") in ("", "-1")
    asked_for = hidden or os.getenv("JAX_PLATFORMS") == "cpu"
    if jax.default_backend() == "cpu" and not asked_for and any(_DEVICE_FILES.glob("nvidia[0-9]*")):
        log.warning(
            "This machine has an NVIDIA GPU that JAX cannot use, so this runs on the CPU. Install "
            'attnlab\'s extra, as in pip install ".[cuda]", and check the driver with nvidia-smi.'
        )


@contextlib.contextmanager
def memory_errors(remedy: str) -> Iterator[None]:
    """Turns an out-of-memory error into a UserError that gives the `remedy`."""
    try:
        yield
    except (MemoryError, RuntimeError, ValueError) as error:
        signs = ("RESOURCE_EXHAUSTED", "Out of memory")
        ran_out = isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)
        if isinstance(error, UserError) or not ran_out:
            raise
        raise UserError(f"Out of memory ({first_line(error)}). {remedy}") from error


def total_memory() -> int:
    """The host's memory, in bytes."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
