"""The losses that a model's mixers add in training, measured on dev without dropout."""

import collections
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from attnlab.batch import Batch, fill_rows
from attnlab.data.examples import Example
from attnlab.inference.compiled import Models
from attnlab.inference.requests import batches_by_length
from attnlab.models.graph import GraphDefinition
from attnlab.models.transformer import Stack
from attnlab.trained.model import TrainedModel


def has_auxiliary_losses(graph: GraphDefinition) -> bool:
    if graph.is_built_in:  # no built-in mixer has one, and tracing a large model takes seconds
        return False
    batch, counts = Batch.of(*[fill_rows([], 1, 2)] * 2), jnp.ones((1, 2))
    return bool(jax.eval_shape(lambda p: _loss_terms([graph.bind(p)], batch, counts), graph.shapes))


def auxiliary_losses(model: TrainedModel, examples: Sequence[Example]) -> dict[str, float]:
    """Measures each `NAME_loss` as training does: a mean over tokens, summed over layers."""
    compiled, requests = model.compiled, list(model.kind.training_requests(examples))
    source_count = sum(len(request.source or ()) for request in requests)
    target_count = sum(len(request.continuation) for request in requests)
    token_counts = jnp.tile(jnp.array([source_count, target_count]), (compiled.mesh.size, 1))
    losses: dict[str, float] = collections.defaultdict(float)
    for batch in batches_by_length(requests, compiled.batch_size, compiled.mesh.size):
        for name, by_device in compiled.fetch(_loss_terms, batch, token_counts).items():
            losses[f"{name}_loss"] += float(by_device.sum())
    return dict(losses)


def _loss_terms(
    models: Models, batch: Batch, token_counts: Float[Array, "1 2"]
) -> dict[str, Float[Array, "1"]]:
    """Computes this batch's share of each loss, given the token counts of all batches."""
    (model,) = models
    for _, module in nnx.iter_modules(model):
        if isinstance(module, Stack):
            module.always_reports_losses = True
    model.run(batch)
    terms = model.pop_loss_terms(*token_counts[0])
    return {name: term[None] for name, term in terms.items()}
