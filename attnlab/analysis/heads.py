"""What each head does: its pattern on repeated random tokens, and the loss without it."""

import dataclasses
from collections.abc import Callable
from typing import NotRequired, TypedDict, cast

import numpy as np

from attnlab.analysis.maps import PATTERNS, SentenceAttention, maps_of, require_attention
from attnlab.batch import END, UNKNOWN
from attnlab.data.tokenizers import Tokenizer
from attnlab.inference.interventions import head_names
from attnlab.inference.requests import Request
from attnlab.inference.teacher_forcing import attention_kinds
from attnlab.runtime.progress import Progress
from attnlab.trained.model import TrainedModel

# By the kind of attention and then by the score's name: an array (layers, heads).
ScoreGrids = dict[str, dict[str, np.ndarray]]
Loss = Callable[[TrainedModel], float]
_TOKENS, _SAMPLES = 25, 8


class HeadRecord(TypedDict):
    """One head's scores. A score that does not apply to the head is None."""

    head: str  # the head's name, such as "decoder:5.1"
    previous_token: float | None
    duplicate_token: float | None
    induction: float | None
    entropy: float | None
    loss_increase: NotRequired[float | None]


@dataclasses.dataclass(frozen=True)
class HeadScores:
    scores: ScoreGrids  # NaN where a head has no such score
    example: SentenceAttention | None  # the weights on one of the random sequences

    def records(self) -> list[HeadRecord]:
        names = [*PATTERNS, "entropy"]
        if any("loss_increase" in grids for grids in self.scores.values()):
            names.append("loss_increase")
        records = []
        for kind, grids in self.scores.items():
            for layer, head in np.argwhere(~np.isnan(list(grids.values())).all(axis=0)):
                values = {n: float(grids[n][layer, head]) if n in grids else np.nan for n in names}
                known = {name: None if np.isnan(x) else x for name, x in values.items()}
                records.append(cast(HeadRecord, {"head": f"{kind}:{layer}.{head}", **known}))
        return records


def head_scores(model: TrainedModel, loss: Loss | None = None) -> HeadScores:
    """Scores each head's pattern. With a `loss`, it also measures the rise without each head."""
    graph = model.single_graph("heads")
    heads = head_names(graph) if loss else []
    if not heads:
        require_attention(model)
    samples = _attention_on_repeats(model) if attention_kinds(graph) else []
    scores: ScoreGrids = {}
    for kind, weights in samples[0].weights.items() if samples else ():
        by_sample = [x.pattern_scores(kind) | {"entropy": x.entropy(kind)} for x in samples]
        has_loss_weights = weights.any(axis=(2, 3))
        scores[kind] = {
            name: np.where(has_loss_weights, np.mean([x[name] for x in by_sample], axis=0), np.nan)
            for name in by_sample[0]
        }
    if loss:
        _add_loss_increases(scores, model, heads, loss)
    return HeadScores(scores, samples[0] if samples else None)


def _add_loss_increases(
    scores: ScoreGrids, model: TrainedModel, heads: list[str], loss: Loss
) -> None:
    with Progress("head", len(heads)) as progress:
        loss_with_all = loss(model)
        for name in heads:
            kind, place = name.split(":")
            layer, head = map(int, place.split("."))
            scores[kind] = _padded(scores.get(kind, {}), layer + 1, head + 1)
            scores[kind]["loss_increase"][layer, head] = (
                loss(model.intervene([name])) - loss_with_all
            )
            progress.update()


def _padded(grids: dict[str, np.ndarray], layers: int, heads: int) -> dict[str, np.ndarray]:
    """Pads the grids with NaN to at least this shape. A head without weights has no place yet."""
    grids = grids | {"loss_increase": grids.get("loss_increase", np.zeros((0, 0)))}
    shape = np.max([(layers, heads), *(grid.shape for grid in grids.values())], axis=0)
    return {
        name: np.pad(grid, [(0, n) for n in shape - grid.shape], constant_values=np.nan)
        for name, grid in grids.items()
    }


def _attention_on_repeats(model: TrainedModel) -> list[SentenceAttention]:
    """Runs the model on a start token, some distinct random tokens, and the same tokens again."""
    random, vocabulary = np.random.default_rng(0), model.vocabulary
    longest = model.kind.training_length(model.config)

    def repeats(tokenizer: Tokenizer) -> list[list[int]]:
        tokens = np.arange(UNKNOWN + 1, tokenizer.size - tokenizer.spare)
        count = max(min(_TOKENS, len(tokens), (longest - 1) // 2), 1)
        return [[*2 * random.choice(tokens, count, False).tolist(), END] for _ in range(_SAMPLES)]

    targets = sources = repeats(vocabulary.target)
    if model.graph.reads_source_first:
        sources = [[]] * _SAMPLES
    elif not vocabulary.shared:
        sources = repeats(vocabulary.source)
    start = [model.kind.start_token]
    requests = [Request(x or None, start, y) for x, y in zip(sources, targets, strict=True)]
    source_texts = list(map(vocabulary.source.decode, sources))
    return maps_of(model, requests, source_texts, list(map(vocabulary.target.decode, targets)))
