"""Each head's effect on a logit difference, by patching or by its first-order estimate.

    exact:     metric(corrupt text, with the head's clean output) - metric(corrupt text)
    estimate:  (clean output - corrupt output) . gradient of the metric by the corrupt output

The estimate is attribution patching (Nanda, 2023; Syed et al., 2023).
"""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from attnlab.batch import Batch, power_of_2
from attnlab.errors import UserError
from attnlab.inference import interventions
from attnlab.inference.interventions import Patches
from attnlab.inference.requests import Request, batch_of
from attnlab.models.graph import GraphDefinition, Params
from attnlab.runtime.compiling import jit
from attnlab.runtime.progress import Progress
from attnlab.trained.model import TrainedModel


class Case(NamedTuple):
    clean: str
    corrupt: str
    answer: str
    wrong: str
    target_prefix: str


class _Question(NamedTuple):
    """The inputs of the compiled metric."""

    batch: Batch
    position: np.int32  # where the answer is predicted
    tokens: np.ndarray  # the answer and the wrong token


def head_effects(
    model: TrainedModel, cases: list[Case], exact: bool
) -> tuple[dict[str, float], float, float]:
    """Returns each head's effect, and the metric on the clean and on the corrupt text.

    All three are means over the cases.
    """
    if not (heads := interventions.head_names(model.single_graph("heads"))):
        raise UserError("This model has no heads.")
    if any(model.kind.patches) or not cases:
        raise UserError("attribution needs a text, and a model without a patch: it makes its own.")
    with Progress("head", len(cases) * len(heads), hidden=not exact) as progress:
        by_case = [_effects(model, case, heads, exact, progress) for case in cases]
    *effects, clean, corrupt = np.mean(by_case, axis=0).tolist()
    return dict(zip(heads, effects, strict=True)), clean, corrupt


def _effects(
    model: TrainedModel, case: Case, heads: list[str], exact: bool, progress: Progress
) -> list[float]:
    """Lists each head's effect in one case, and then the clean and the corrupt metric."""
    graph, compiled = model.graph, model.compiled
    requests = model.kind.logit_requests([case.clean, case.corrupt], [case.target_prefix] * 2)
    lengths = [len(request.source or request.prompt) for request in requests]
    if lengths[0] != lengths[1]:
        raise UserError(
            f"{case.clean!r} has {lengths[0]} tokens and {case.corrupt!r} has {lengths[1]}, so "
            f"their positions do not match. Reword one: model.tokenize shows the tokens."
        )
    tokens = np.array([_token(model, case, word) for word in (case.answer, case.wrong)], np.int32)
    metric, with_gradients = _compiled_metric(graph, compiled.dtype)
    params = interventions.on_one_device(compiled.params[0] | compiled.interventions[0])
    width = power_of_2(max(16, requests[0].length))

    def question(request: Request) -> _Question:
        return _Question(batch_of([[request]], 1, width), np.int32(len(request.tokens) - 2), tokens)

    on_clean, on_corrupt = map(question, requests)
    clean, corrupt = model.site_outputs(requests, heads)
    if exact:

        def patched(patch: Patches, asked: _Question) -> float:
            return float(
                metric(interventions.as_arrays(graph, (), patch, 2 * width) | params, {}, asked)
            )

        no_patch = {heads[0]: clean[heads[0]] * np.nan}  # this runs the same compiled program
        clean_metric, corrupt_metric = patched(no_patch, on_clean), patched(no_patch, on_corrupt)
        effects = []
        for head in heads:
            effects.append(patched({head: clean[head]}, on_corrupt) - corrupt_metric)
            progress.update()
        return [*effects, clean_metric, corrupt_metric]

    # The gradient by a head's output is the gradient by a zero that is added to it.
    sites = {f"{name}.perturbation": x for name, x in graph.sites.items() if x.label == "heads"}
    zeros = {
        name: np.zeros((site.heads, 2 * width, clean[site.names[0]].shape[1]), np.float32)
        for name, site in sites.items()
    }
    clean_metric, _ = with_gradients(params, zeros, on_clean)
    corrupt_metric, gradients = with_gradients(params, zeros, on_corrupt)
    effects = [
        float(np.vdot(clean[head] - corrupt[head], gradient[: len(clean[head])]))
        for name, site in sites.items()
        for head, gradient in zip(site.names, np.asarray(gradients[name]), strict=True)
    ]
    return [*effects, float(clean_metric), float(corrupt_metric)]


def _token(model: TrainedModel, case: Case, word: str) -> int:
    ids, keeps_earlier_tokens = model.kind.answer_ids(case.clean, case.target_prefix, word)
    if len(ids) != 1 or not keeps_earlier_tokens:
        raise UserError(
            f"An answer must be one token of its own, and {word!r} is "
            f"{model.vocabulary.target.pieces(ids)}. Choose another, and give a word the space "
            f"before it, as in ' Mary'."
        )
    return ids[0]


@lru_cache(8)
def _compiled_metric(graph: GraphDefinition, dtype: str) -> tuple[Callable, Callable]:
    """Compiles the logit difference, alone and with its gradients by the perturbations."""

    def metric(params: Params, perturbations: Params, question: _Question) -> jax.Array:
        batch, position, tokens = question
        with jax.default_matmul_precision("highest"):
            model = graph.bind(params | perturbations, dtype, packed=False)
            table, bias = model.output_layer()
            state = model.states(batch)[0][0, position].astype(jnp.float32)
            logits = table[tokens] @ state + bias[tokens]
        return logits[0] - logits[1]

    return jit(metric), jit(jax.value_and_grad(metric, argnums=1))
