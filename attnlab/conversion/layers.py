"""How well a fitted mixer stands in for each layer of its parent."""

from collections.abc import Sequence
from typing import TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from attnlab.analysis.heads import head_scores
from attnlab.batch import Batch
from attnlab.conversion.plan import layer_path
from attnlab.inference.requests import Request, batch_of
from attnlab.models.graph import GraphDefinition, Params
from attnlab.runtime.compiling import jit
from attnlab.runtime.progress import Progress
from attnlab.trained.model import TrainedModel
from attnlab.training.distillation import Distillation, taught_records


class LayerFit(TypedDict):
    layer: int
    error: float  # the mixer's squared error, over the variance of the parent's mixer's output
    kl: float  # KL from the parent, in nats a token, when only this layer is converted
    induction: float  # the highest induction score among the parent's heads in this layer


def layer_fits(
    fitted: TrainedModel, parent: TrainedModel, layers: Sequence[int], windows: Sequence[Request]
) -> list[LayerFit]:
    """Measures each of these layers, all of which have the new mixer in `fitted`."""
    paths = tuple(map(layer_path, layers))
    both = fitted.compiled.with_second(parent.compiled)
    errors = Distillation(parent.graph, paths).mean_losses(both, windows, fitted.kind)

    def divergences(params: Sequence[Params], batch: Batch) -> Float[Array, "layers"]:
        return _divergences_alone([fitted.graph, parent.graph], params, paths, batch)

    program, sums = jit(divergences, "inference"), np.zeros(len(layers))
    with Progress("window", len(windows)) as progress:
        for window in windows:
            sums += program(both.params, batch_of([[window]], 1, windows[0].length))
            progress.update()
    kls = sums / sum(window.length for window in windows)
    induction = head_scores(parent).scores["decoder"]["induction"]
    return [
        LayerFit(
            layer=n, error=float(error), kl=float(kl), induction=float(np.nanmax(induction[n]))
        )
        for n, error, kl in zip(layers, errors, kls, strict=True)
    ]


def _divergences_alone(
    graphs: Sequence[GraphDefinition], params: Sequence[Params], paths: Sequence[str], batch: Batch
) -> Float[Array, "layers"]:
    """Sums the KL from the parent over one row, for each layer converted alone.

    The layers below a converted one are the parent's. So its mixer writes what it wrote on the
    parent's input, and patching that into the parent gives the converted model.
    """
    (fitted_graph, graph), (fitted_params, parent_params) = graphs, params
    records = taught_records(
        fitted_graph.bind(fitted_params, packed=False),
        graph.bind(parent_params, packed=False),
        batch,
    )
    log_p = jax.nn.log_softmax(graph.bind(parent_params, packed=False)(batch))

    def divergence(converted: Array) -> Float[Array, ""]:
        patches = {  # a site keeps its outputs where its patch is NaN
            f"{path}.to_mixer.patch": jnp.where(
                index == converted, records[path][0].mixer_output, jnp.nan
            )
            for index, path in enumerate(paths)
        }
        log_q = jax.nn.log_softmax(graph.bind(parent_params | patches, packed=False)(batch))
        return jnp.sum(batch.weights * jnp.sum(jnp.exp(log_p) * (log_p - log_q), axis=-1))

    return jax.lax.map(divergence, jnp.arange(len(paths)))
