"""Each head's effect on a logit difference, by patching or by its first-order estimate.

    exact:     metric(corrupt text, with the head's clean output) - metric(corrupt text)
    estimate:  (clean output - corrupt output) . gradient of the metric by the corrupt output

The estimate is attribution patching (Nanda, 2023; Syed et al., 2023).
"""

import contextlib
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from attnlab.batch import Batch, power_of_2
from attnlab.errors import UserError
from attnlab.inference import interventions
from attnlab.inference.encoding import prompt_request
from attnlab.inference.requests import Request, batch_of
from attnlab.models.graph import GraphDefinition, Params
from attnlab.runtime.devices import cpu_options
from attnlab.runtime.progress import Progress

if TYPE_CHECKING:
    from attnlab.model import Model

Case = tuple[str, str, str, str, str]  # clean, corrupt, answer, wrong, and the target's prefix


def head_effects(
    model: "Model", cases: list[Case], exact: bool
) -> tuple[dict[str, float], float, float]:
    """By head, and then the metric on the clean and on the corrupt text. All are means."""
    graph = model.only_graph("heads")
    if not (names := interventions.head_names(graph)):
        raise UserError("This model has no heads.")
    if any(model.requests.patches) or not cases:
        raise UserError("attribution needs a text, and a model without a patch: it makes its own.")
    with contextlib.closing(
        Progress("head", len(cases) * len(names), hidden=not exact)
    ) as progress:
        each = [_effects(model, case, names, exact, progress) for case in cases]
    *effects, clean, corrupt = np.mean(each, axis=0).tolist()
    return dict(zip(names, effects, strict=True)), clean, corrupt


def _effects(
    model: "Model", case: Case, names: list[str], exact: bool, progress: Progress
) -> list[float]:
    (*texts, answer, wrong, prefix), run = case, model.compiled
    graph, requests = run.graphs[0], model.requests.for_logits(texts, [prefix] * 2)
    lengths = [len(one.source or one.prompt) for one in requests]
    if lengths[0] != lengths[1]:
        raise UserError(
            f"{texts[0]!r} has {lengths[0]} tokens and {texts[1]!r} has {lengths[1]}, so their "
            f"positions do not match. Reword one: model.tokenize shows the tokens."
        )
    before = texts[0] if model.requests.is_text else prefix
    tokens = np.array([_token(model, before, word) for word in (answer, wrong)], np.int32)
    metric, with_gradients = _metric(graph, run.dtype)
    params = interventions.on_one_device(run.params[0] | run.interventions[0])
    width = power_of_2(max(16, requests[0].length))

    def inputs(request: Request) -> tuple[Batch, Any, Any]:
        return batch_of([[request]], 1, width), np.int32(len(request.tokens) - 2), tokens

    clean, corrupt = model.outputs(requests, names)
    if exact:

        def patched(patch: dict[str, Any], request: Request = requests[1]) -> float:
            arrays = interventions.arrays(graph, (), patch, 2 * width)
            return float(metric(arrays | params, {}, *inputs(request)))

        ends = [patched({names[0]: clean[names[0]] * np.nan}, request) for request in requests]
        effects = []
        for name in names:
            effects.append(patched({name: clean[name]}) - ends[1])
            progress.advance()
        return effects + ends
    sites = {key: site for key, site in graph.sites.items() if site.label == "heads"}
    zeros = {
        f"{key}.nudge": np.zeros((site.heads, 2 * width, clean[site.names[0]].shape[1]), np.float32)
        for key, site in sites.items()
    }
    (of_clean, _), (of_corrupt, gradients) = (
        with_gradients(params, zeros, *inputs(x)) for x in requests
    )
    effects = [
        float(np.vdot(clean[name] - corrupt[name], gradient[: len(clean[name])]))
        for key, site in sites.items()
        for name, gradient in zip(site.names, np.asarray(gradients[f"{key}.nudge"]), strict=True)
    ]
    return [*effects, float(of_clean), float(of_corrupt)]


def _token(model: "Model", before: str, word: str) -> int:
    tokenizer = model.vocabulary.target
    if model.requests.is_text:
        request = prompt_request(tokenizer, before, word)
        ids, is_apart = request.continuation, request.prompt == tokenizer.encode_prompt(before)
    else:
        known, whole = (tokenizer.encode(text)[:-1] for text in (before, f"{before} {word}"))
        ids, is_apart = whole[len(known) :], whole[: len(known)] == known
    if len(ids) != 1 or not is_apart:
        raise UserError(
            f"An answer must be one token of its own, and {word!r} is {tokenizer.pieces(ids)}. "
            f"Choose another, and give a word the space before it, as in ' Mary'."
        )
    return ids[0]


@lru_cache(8)
def _metric(graph: GraphDefinition, dtype: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The logit difference, and the same with its gradients by the nudges."""

    def metric(params: Params, nudges: Params, batch: Batch, at: Any, tokens: Any) -> jax.Array:
        with jax.default_matmul_precision("highest"):
            model = graph.bind(params | nudges, dtype, packed=False)
            table, bias = model.output_layer()
            logits = (
                table[tokens] @ model.states(batch)[0][0, at].astype(jnp.float32) + bias[tokens]
            )
        return logits[0] - logits[1]

    functions = metric, jax.value_and_grad(metric, argnums=1)
    plain, with_gradients = (jax.jit(one, compiler_options=cpu_options()) for one in functions)
    return plain, with_gradients
