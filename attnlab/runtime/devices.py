"""Where arrays live. Each device takes a share of a batch's rows."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from attnlab.errors import UserError, first_line
from attnlab.runtime.process import release_freed_memory

log = logging.getLogger(__name__)

AXIS = "data"
WHOLE = PartitionSpec()
BY_ROWS = PartitionSpec(AXIS)
_DEVICE_FILES = Path("/dev")
_LITTLE_WORK = 7e6


def make_mesh(devices: Sequence[Any] | None = None) -> Mesh:
    """A line of devices, host by host: all local ones by default."""
    line = sorted(devices or jax.local_devices(), key=lambda device: device.process_index)
    return Mesh(line, (AXIS,), axis_types=(AxisType.Auto,))


def split_axis(shape: tuple[int, ...], devices: int) -> int | None:
    """The axis along which a sharded array is cut: the first that the devices divide."""
    return next((axis for axis, size in enumerate(shape) if size % devices == 0), None)


def shardings(tree: Any, mesh: Mesh, sharded: bool = False) -> Any:
    """For each array: whole on every device, or if `sharded`, a part on each where it can be."""

    def of(array: Any) -> NamedSharding:
        axis = split_axis(array.shape, mesh.size) if sharded else None
        return NamedSharding(mesh, WHOLE if axis is None else PartitionSpec(*[None] * axis, AXIS))

    return jax.tree.map(of, tree)


def place(tree: Any, mesh: Mesh, sharded: bool = False) -> Any:
    """Puts arrays on the devices. Every host must give the same ones."""
    wanted = shardings(tree, mesh, sharded)
    if not mesh.is_multi_process:
        return jax.device_put(tree, wanted)

    def put(array: Any, sharding: NamedSharding) -> jax.Array:
        return jax.make_array_from_callback(array.shape, sharding, np.asarray(array).__getitem__)

    return jax.tree.map(put, tree, wanted)


def join_rows(tree: Any, mesh: Mesh) -> Any:
    """Arrays whose rows are those of all hosts, from this host's own."""
    if not mesh.is_multi_process:
        return tree
    return jax.make_array_from_process_local_data(NamedSharding(mesh, BY_ROWS), tree)


def fetch(tree: Any) -> Any:
    """Whole NumPy arrays, on every host. One at a time, so that no device holds them all."""

    def whole(array: jax.Array) -> np.ndarray:
        if array.is_fully_addressable or array.is_fully_replicated:
            return np.array(array)
        return multihost_utils.process_allgather(array, tiled=True)

    return jax.tree.map(whole, tree)


def run_steps_in_turn() -> None:
    """For a process that only trains, before it uses a device.

    On a CPU, a step that is queued ahead gains nothing, and takes a running one's memory.
    """
    jax.config.update("jax_cpu_enable_async_dispatch", False)


def describe(mesh: Mesh) -> str:
    hosts = len({device.process_index for device in mesh.devices.flat})
    return f"{mesh.size} x {mesh.devices.flat[0].device_kind}" + f" on {hosts} hosts" * (hosts > 1)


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
    try:
        yield
    except (MemoryError, RuntimeError, ValueError) as error:
        signs = ("RESOURCE_EXHAUSTED", "Out of memory")
        ran_out = isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)
        if isinstance(error, UserError) or not ran_out:
            raise
        raise UserError(f"Out of memory ({first_line(error)}). {remedy}") from error


def total_memory() -> int:
    """The host's, in bytes."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def cpu_options(once: bool = False, **more: Any) -> dict[str, Any]:
    """Compiler options for `jax.jit` that shorten compilation on a CPU, and `more` of them.

    A small program that runs only `once` is not optimised: it compiles up to five times as fast,
    and runs a third as fast. Options that `$XLA_FLAGS` sets, or that XLA lacks, are left out.
    """
    if jax.default_backend() != "cpu":
        return {}
    options = more | {
        # With it, a jitted function that is called several times, as a layer is, is optimised once.
        "xla_cpu_opt_preset": "CPU_OPT_PRESET_FAST_COMPILE",
        "xla_backend_optimization_level": 0 if once else 1,
        "xla_llvm_disable_expensive_passes": True,
    }
    if once:
        options |= {"xla_cpu_use_fusion_emitters": False, "xla_cpu_parallel_codegen_split_count": 1}
    flags = os.environ.get("XLA_FLAGS", "")
    return {key: x for key, x in options.items() if key not in flags and _is_known(key, x)}


def is_little(tokens: float, parameters: int) -> bool:
    """Whether a model's program for so many tokens is done sooner if it is not optimised.

    Optimising takes about as long for any size of model. It speeds up all but the matrix products,
    and that rest grows about as the model's width.
    """
    return jax.default_backend() == "cpu" and tokens * parameters**0.5 < _LITTLE_WORK


@functools.cache
def _is_known(option: str, value: Any) -> bool:
    try:
        jax.jit(lambda: 0, compiler_options={option: value}).lower().compile()
    except (ValueError, RuntimeError):
        return False
    return True


def within_memory(jitted: Any) -> Callable[..., Any]:
    """The function, but raising MemoryError for shapes that need more than the machine has.

    An accelerator says so itself. On a CPU, the system would kill the process without a word.
    """
    checked: set[Any] = set()

    def call(*inputs: Any) -> Any:
        arrays = jax.tree.leaves(inputs[1:])  # the first is the model, whose shapes are fixed
        shapes = tuple(map(np.shape, arrays))
        if shapes not in checked and not any(isinstance(x, jax.core.Tracer) for x in arrays):
            sizes = jitted.lower(*inputs).compile().memory_analysis()  # the call below reuses it
            needed = sizes.temp_size_in_bytes + sizes.argument_size_in_bytes
            needed += sizes.output_size_in_bytes - sizes.alias_size_in_bytes
            if (needed := needed * jax.local_device_count()) > total_memory():
                has = f"this machine has {total_memory() / 1e9:,.1f}"
                raise MemoryError(f"this needs {needed / 1e9:,.1f} GB, and {has}")
            checked.add(shapes)
            release_freed_memory()
        return jitted(*inputs)

    return call if jax.default_backend() == "cpu" else jitted
