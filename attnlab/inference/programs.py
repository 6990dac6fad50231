"""The compiled programs that run trained models. Several models act as one ensemble."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float

from attnlab.data.batches import Batch, Rows
from attnlab.devices import BY_ROWS, WHOLE
from attnlab.models.blueprint import Blueprint, Params
from attnlab.models.interfaces import DecoderState, Weights
from attnlab.models.seq2seq import Seq2Seq
from attnlab.search.loop import Requests, SearchResult, search
from attnlab.search.options import SearchOptions

Models = Sequence[Seq2Seq]


def compile_program(
    program: Callable[..., Any],
    blueprints: Sequence[Blueprint],
    mesh: Mesh,
    dtype: str,
    **static: Any,
) -> Callable[..., Any]:
    """`program(models, *inputs)` as a function of `(params, inputs)`, with rows over devices."""

    def on_device(params: Sequence[Params], inputs: tuple[Any, ...]) -> Any:
        models = [b.bind(p, dtype) for b, p in zip(blueprints, params, strict=True)]
        return program(models, *inputs, **static)

    spread = partial(jax.shard_map, mesh=mesh, in_specs=(WHOLE, BY_ROWS), out_specs=BY_ROWS)
    return jax.jit(spread(on_device, check_vma=False))


def _mix(log_probs: Sequence[Array]) -> Array:
    """The log of the models' mean probability."""
    if len(log_probs) == 1:
        return log_probs[0]
    return jax.nn.logsumexp(jnp.stack(log_probs), axis=0) - math.log(len(log_probs))


def search_rows(
    models: Models, source: Rows, requests: Requests, *, options: SearchOptions
) -> SearchResult:
    first = [model.start(source, requests.prefixes.shape[1]) for model in models]

    def step(moving: list[Any], previous: Array) -> tuple[Array, list[Any]]:
        steps = [
            model.step(DecoderState(state.fixed, own), previous)
            for model, state, own in zip(models, first, moving, strict=True)
        ]
        log_probs = _mix([jax.nn.log_softmax(logits) for logits, _ in steps])
        return log_probs, [state.moving for _, state in steps]

    return search(step, [state.moving for state in first], requests, options)


def score_rows(models: Models, batch: Batch) -> Float[Array, "batch target"]:
    def of_target(logits: Array) -> Array:
        chosen = jnp.take_along_axis(logits, batch.target.tokens[..., None], axis=-1)[..., 0]
        return chosen - jax.nn.logsumexp(logits, axis=-1)

    return _mix([of_target(model(batch)) for model in models])


def attend_rows(models: Models, batch: Batch) -> dict[str, Weights]:
    (model,) = models
    memory = model.encode(batch.source)
    decoded = model.decode(batch.target, memory)
    return {
        "cross": decoded.cross_weights,
        "encoder": memory.weights,
        "decoder": decoded.self_weights,
    }


def embed_rows(models: Models, source: Rows) -> Float[Array, "batch features"]:
    (model,) = models
    return model.encode(source).summary.astype(jnp.float32)
