"""What each head does: its pattern on repeated random tokens, and the loss without it."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from attnlab.analysis.maps import PATTERNS, SentenceAttention, maps_of, require_attention
from attnlab.batch import END, START, UNKNOWN
from attnlab.data.tokenizers import Tokenizer
from attnlab.inference.interventions import head_names
from attnlab.inference.requests import Request
from attnlab.inference.teacher_forcing import attention_kinds
from attnlab.runtime.progress import Progress

if TYPE_CHECKING:
    from attnlab.model import Model

Scores = dict[str, dict[str, np.ndarray]]
_TOKENS, _SAMPLES = 25, 8


@dataclasses.dataclass(frozen=True)
class HeadScores:
    """By kind and then by name, each score is an array (layers, heads), with NaN for none."""

    scores: Scores
    example: SentenceAttention | None  # the weights on one of the random sequences

    def records(self) -> list[dict[str, Any]]:
        """One for each head. A score that does not apply to it is None."""
        names = [*PATTERNS, "entropy"]
        names += ["loss_increase"] * any("loss_increase" in own for own in self.scores.values())
        records = []
        for kind, own in self.scores.items():
            for layer, head in np.argwhere(~np.isnan(list(own.values())).all(axis=0)):
                values = {n: float(own[n][layer, head]) if n in own else np.nan for n in names}
                known = {name: None if np.isnan(x) else x for name, x in values.items()}
                records.append({"head": f"{kind}:{layer}.{head}", **known})
        return records


def head_scores(model: "Model", loss: Callable[["Model"], float] | None = None) -> HeadScores:
    """With a function that gives a model's `loss`, also its rise when each head is removed."""
    graph = model.only_graph("heads")
    names = head_names(graph) if loss else []
    if not names:
        require_attention(model)
    probes = _probes(model) if attention_kinds(graph) else []
    scores: Scores = {}
    for kind, weights in probes[0].weights.items() if probes else ():
        each = [probe.pattern_scores(kind) | {"entropy": probe.entropy(kind)} for probe in probes]
        means = {name: np.mean([own[name] for own in each], axis=0) for name in each[0]}
        scores[kind] = {n: np.where(weights.any(axis=(2, 3)), x, np.nan) for n, x in means.items()}

    if loss:
        _add_loss_increases(scores, model, names, loss)
    return HeadScores(scores, probes[0] if probes else None)


def _add_loss_increases(
    scores: Scores, model: "Model", names: list[str], loss: Callable[["Model"], float]
) -> None:
    with contextlib.closing(Progress("head", len(names))) as progress:
        whole = loss(model)
        for name in names:
            kind, place = name.split(":")
            layer, head = map(int, place.split("."))
            own = scores[kind] = _with_room(scores.get(kind, {}), layer + 1, head + 1)
            own["loss_increase"][layer, head] = loss(model.intervene(without_heads=name)) - whole
            progress.advance()


def _with_room(scores: dict[str, np.ndarray], *least: int) -> dict[str, np.ndarray]:
    """A head that shows no weights has no place yet."""
    scores = scores | {"loss_increase": scores.get("loss_increase", np.zeros((0, 0)))}
    shape = np.max([least, *(x.shape for x in scores.values())], axis=0)
    return {
        name: np.pad(x, [(0, n) for n in shape - x.shape], constant_values=np.nan)
        for name, x in scores.items()
    }


def _probes(model: "Model") -> list[SentenceAttention]:
    """The weights on a start token, some distinct random tokens, and the same again."""
    random, vocabulary, data = np.random.default_rng(0), model.vocabulary, model.config.data
    longest = data.window if data.running_text else data.max_length

    def repeated(tokenizer: Tokenizer) -> list[list[int]]:
        tokens = np.arange(UNKNOWN + 1, tokenizer.size - tokenizer.spare)
        count = max(min(_TOKENS, len(tokens), (longest - 1) // 2), 1)
        return [[*2 * random.choice(tokens, count, False).tolist(), END] for _ in range(_SAMPLES)]

    targets = sources = repeated(vocabulary.target)
    if model.compiled.graphs[0].reads_source_first:
        sources = [[]] * _SAMPLES
    elif not vocabulary.shared:
        sources = repeated(vocabulary.source)
    start = vocabulary.target.start if data.running_text else START
    requests = [Request(x or None, [start], y) for x, y in zip(sources, targets, strict=True)]
    texts = (
        list(map(vocabulary.source.decode, sources)),
        list(map(vocabulary.target.decode, targets)),
    )
    return maps_of(model, requests, *texts)
