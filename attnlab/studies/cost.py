"""What a model costs against the length of one sequence: time, memory and decode state."""

import time
from typing import NotRequired, TypedDict

import jax
import numpy as np
from ml_collections import ConfigDict

from attnlab.attention.core import paths_taken
from attnlab.batch import Batch, text_batch
from attnlab.models.graph import GraphDefinition, Params
from attnlab.runtime.compiling import jit
from attnlab.runtime.devices import total_memory
from attnlab.training.loss import summed_loss

_LEAST_SECONDS, _LEAST_PASSES = 0.8, 2  # the first passes are slow, as memory is paged in


class Cost(TypedDict):
    length: int
    tokens_per_second: float | None  # None if the pass was too large to time
    memory_bytes: int
    state_bytes: int
    attention_path: NotRequired[str]


def cost_at(graph: GraphDefinition, params: Params, config: ConfigDict, length: int) -> Cost:
    """Measures a language model's forward and backward pass on one row of random tokens.

    The memory is the compiler's count of temporary arrays. A pass that would fill over a quarter of
    the device is not timed.
    """

    def loss(params: Params, batch: Batch) -> jax.Array:
        return summed_loss(graph.bind(params, config.train.dtype, packed=False), batch, 0.0)[0]

    tokens = np.random.default_rng(0).integers(len(params["target_table"]), size=length + 1)
    inputs = jax.device_put((params, text_batch([tokens.tolist()], 1, length)))
    with paths_taken() as paths:
        program = jit(jax.grad(loss)).lower(*inputs).compile()
    memory_bytes = analysis.temp_size_in_bytes if (analysis := program.memory_analysis()) else 0
    room = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", total_memory())
    seconds: list[float] = []
    while memory_bytes < room / 4 and (
        sum(seconds) < _LEAST_SECONDS or len(seconds) < _LEAST_PASSES
    ):
        started = time.perf_counter()
        jax.block_until_ready(program(*inputs))
        seconds.append(time.perf_counter() - started)
    return {
        "length": length,
        "tokens_per_second": length / min(seconds) if seconds else None,
        "memory_bytes": memory_bytes,
        "state_bytes": graph.state_bytes(0, length),
        "attention_path": "; ".join(sorted({path.partition(",")[0] for path in paths})),
    }
