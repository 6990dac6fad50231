"""attnlab's wrapper of `jax.jit`. All compiler options are chosen here, and only for CPUs."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Literal

import jax
import numpy as np

from attnlab.runtime.devices import total_memory
from attnlab.runtime.process import release_freed_memory

Purpose = Literal["training", "inference", "single_call"]

# With this preset, XLA optimises a function that is called several times, such as a layer, only
# once. A first run of a Transformer with 16 layers then waits 13% less, and its steps are about 3%
# slower.
_FAST_COMPILATION = {
    "xla_cpu_opt_preset": "CPU_OPT_PRESET_FAST_COMPILE",
    "xla_backend_optimization_level": 1,
    "xla_llvm_disable_expensive_passes": True,
}
_CPU_OPTIONS: dict[Purpose, dict[str, object]] = {
    "training": _FAST_COMPILATION,
    # Otherwise XLA fuses the output layer with the softmax, which slows each step by a tenth.
    "inference": _FAST_COMPILATION
    | {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"},
    # A small program that runs once is not optimised, which halves the wait for it.
    "single_call": _FAST_COMPILATION
    | {
        "xla_backend_optimization_level": 0,
        "xla_cpu_use_fusion_emitters": False,
        "xla_cpu_parallel_codegen_split_count": 1,
    },
}


def jit(
    function: Callable[..., object],
    purpose: Purpose = "training",
    *,
    donate_argnums: Sequence[int] = (),
    out_shardings: object = None,
) -> jax.stages.Wrapped:
    """Calls `jax.jit` with the compiler options for this purpose.

    An option is left out if `$XLA_FLAGS` sets it, or if the installed XLA does not know it.
    """
    wanted = _CPU_OPTIONS[purpose] if jax.default_backend() == "cpu" else {}
    options = {
        name: value
        for name, value in wanted.items()
        if name not in os.environ.get("XLA_FLAGS", "") and _xla_accepts(name, value)
    }
    return jax.jit(
        function,
        donate_argnums=donate_argnums,
        out_shardings=out_shardings,
        compiler_options=options,
    )


@functools.cache
def _xla_accepts(option: str, value: object) -> bool:
    try:
        jax.jit(lambda: 0, compiler_options={option: value}).lower().compile()
    except (ValueError, RuntimeError):
        return False
    return True


def with_memory_check(jitted: jax.stages.Wrapped) -> Callable:
    """Wraps a jitted function so that it raises MemoryError if the machine is too small for it.

    An accelerator reports that itself. On a CPU, the system would kill the process in silence.
    """
    checked_shapes: set[tuple[tuple[int, ...], ...]] = set()

    def call(params: object, *inputs: object) -> object:
        arrays = jax.tree.leaves(inputs)
        shapes = tuple(map(np.shape, arrays))
        is_traced = any(isinstance(array, jax.core.Tracer) for array in arrays)
        if shapes not in checked_shapes and not is_traced:
            _require_memory(jitted.lower(params, *inputs).compile())  # the call below reuses it
            checked_shapes.add(shapes)
            release_freed_memory()
        return jitted(params, *inputs)

    return call if jax.default_backend() == "cpu" else jitted


def _require_memory(program: jax.stages.Compiled) -> None:
    if sizes := program.memory_analysis():
        per_device = sizes.temp_size_in_bytes + sizes.argument_size_in_bytes
        per_device += sizes.output_size_in_bytes - sizes.alias_size_in_bytes
        if (needed := per_device * jax.local_device_count()) > total_memory():
            raise MemoryError(
                f"this needs {needed / 1e9:,.1f} GB, and this machine has "
                f"{total_memory() / 1e9:,.1f}"
            )
