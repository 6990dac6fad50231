"""What a study keeps of one trained run: enough for the report, without the model."""

import dataclasses
import json
import logging
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NotRequired, TypedDict

import numpy as np
from ml_collections import ConfigDict

from attnlab.analysis.maps import SentenceAttention, Side, attention_maps
from attnlab.data.examples import Example, Item
from attnlab.errors import UserError
from attnlab.evaluation.evaluate import Evaluation, evaluate, final_test_set, mean_loss
from attnlab.evaluation.harness_names import harness_task
from attnlab.evaluation.metrics import METRICS, Scores, Units
from attnlab.inference.teacher_forcing import attention_kinds
from attnlab.models.flops import flops_per_token
from attnlab.models.graph import GraphDefinition
from attnlab.runs.checkpoints import History, load_history
from attnlab.runs.metrics_log import MetricsRow, read_metrics
from attnlab.runs.workdir import Workdir
from attnlab.runtime.storage import Json, write_atomically
from attnlab.search.options import search_options
from attnlab.trained.loading import load_trained
from attnlab.trained.model import TrainedModel
from attnlab.training.stopping import SOLVED, has_stalled, stop_reason

log = logging.getLogger(__name__)

_LONGEST_EXAMPLE = 100  # characters
Ending = Literal["solved", "stopped improving", "still learning"]


class AttentionExample(TypedDict):
    """An attention map. All variants of a study get the same example."""

    kind: str
    weights: list[list[float]]
    labels: NotRequired[bool]  # whether the task is one with labels
    source: Json  # the fields of a `Side`
    target: Json


@dataclasses.dataclass(frozen=True)
class Outcome:
    metric: str  # the metric that chose the checkpoint
    search: str | None
    units: Units  # how the metrics split texts into tokens
    split: str
    metrics: Scores
    items: list[Item]
    parameters: int
    tokens_per_second: float | None
    seconds: float | None
    curve: list[MetricsRow]  # the dev rows of metrics.jsonl
    attention: AttentionExample | None
    state_bytes: int | None = None  # the decode state of one hypothesis, on the longest item
    corpus: str = ""  # the training corpus
    # The rest describes the training. Outcomes up to format 3 lack it.
    features: int | None = None
    layers: int | None = None  # the decoder's
    steps: int | None = None
    tokens: int | None = None  # the target tokens that the run has trained on
    flops: float | None = None
    attention_path: str | None = None
    # How a run with `train.stop_at` ended.
    ending: Ending | None = None

    @property
    def corpus_kind(self) -> str:
        """Infers the kind of test set, as in `Metric.corpus`, from the metrics that are present."""
        if "harness_metric" in self.metrics:
            return "harness"
        if "characters" in self.metrics:
            return "text"
        return "prompts" if "exact_match" in self.metrics else "pairs"

    def write(self, path: Path) -> None:
        write_atomically(path, json.dumps(dataclasses.asdict(self), ensure_ascii=False))

    @classmethod
    def read(cls, path: Path) -> "Outcome":
        try:
            stored = json.loads(path.read_bytes())
            stored = stored if "items" in stored else _from_format_1(stored)
            items, units = [Item(**item) for item in stored["items"]], Units(**stored["units"])
            return cls(**stored | {"items": items, "units": units})
        except (ValueError, TypeError, KeyError) as error:
            raise UserError(f"{path} is damaged. Delete it, and it is made again.") from error

    def example(self) -> SentenceAttention | None:
        """Returns the stored attention map in the form that figures take."""
        if not self.attention:
            return None
        source, target = (
            Side(**side) for side in (self.attention["source"], self.attention["target"])
        )
        weights = np.array(self.attention["weights"])[None, None]
        return SentenceAttention(
            source, target, {self.attention["kind"]: weights}, self.attention.get("labels", False)
        )


def _from_format_1(stored: Json) -> Json:
    """Converts an outcome of format 1. That has no counts of tokens, so lengths are in words."""
    settings, bits = stored.pop("settings"), stored.pop("bits")
    texts = zip(*map(stored.pop, ("sources", "references", "outputs")), strict=True)
    items = [
        {
            "source": source,
            "references": references,
            "output": output,
            "bits": bits[index] if bits else 0,
        }
        | {"length": len((source or references[0]).split())}
        for index, (source, references, output) in enumerate(texts)
    ]
    units = {name: settings[name] for name in ("target_lang", "tokenized", "by_character")}
    return (
        stored
        | {name: settings[name] for name in ("metric", "search")}
        | {"items": items, "units": units}
    )


def is_current(path: Path) -> bool:
    """Whether a file of scores exists, is complete, and follows the current scoring rules."""
    content = path.read_bytes() if path.exists() else b""
    if not content.rstrip().endswith(b"}"):  # a power cut can leave a file empty or cut short
        return False
    # Formats 1 and 2 scored a recurrent language model with more context than other models. Their
    # language models' files are those with unknown_tokens and without loss_by_position.
    return b'"unknown_tokens":' not in content or b'"loss_by_position":' in content


def measure(
    workdir: Workdir,
    trust_code: bool,
    corpus: str = "",
    overrides: Mapping[str, object] | None = None,
    skipped_positions: int = 0,
    graph: GraphDefinition | None = None,
) -> Outcome:
    """Scores the best checkpoint on a `corpus`, or else on the run's test or dev set.

    In a task with labels, the first `skipped_positions` of each line do not count. `graph` is the
    run's model, if the caller has built it already.
    """
    overrides = overrides or {}
    model = load_trained(
        [workdir], trust_code=trust_code, precision="highest", overrides=overrides, graph=graph
    ).without_warnings()
    if task := harness_task(corpus):
        from attnlab.evaluation.harness_tasks import score_task  # lm-eval is an optional extra

        evaluation = score_task(model, task, model.config.train.test_items or None)
        outcome = _outcome(model, workdir, evaluation, "test")
        return dataclasses.replace(outcome, metric=next(iter(evaluation.metrics)))
    config, (examples, split, _) = model.config, final_test_set(model, corpus)
    kind = model.kind.for_examples(examples)
    if "data.window" not in overrides and (window := kind.window_needed(examples)):
        log.warning(
            "The prompts of %s have up to %d tokens. They are not cut, so they exceed the window "
            "of %d tokens in training.",
            *(corpus or "the test set", window, config.data.window),
        )
        overrides = {**overrides, "data.window": window}
        return measure(workdir, trust_code, corpus, overrides, skipped_positions, graph)
    options = search_options(config.search)
    # A recurrent model gets the same context as the other variants, and so carries no state.
    evaluation = evaluate(model, examples, options, verbose=True, carries_state=False)
    if skipped_positions:
        evaluation = _without_first_positions(evaluation, model, skipped_positions)
    items = evaluation.items
    return dataclasses.replace(
        _outcome(model, workdir, evaluation, split),
        search=None if items[0].log_prob is None else options.describe(),
        attention=_attention(model, items),
        state_bytes=model.graph.state_bytes(*kind.decode_lengths(items)),
    )


def _outcome(model: TrainedModel, workdir: Workdir, evaluation: Evaluation, split: str) -> Outcome:
    """Puts the scores together with what the workdir says of the training."""
    config, rows, history = model.config, read_metrics(workdir), load_history(workdir)
    train_rows = [row for row in rows if row["split"] == "train"]
    speeds = [row["target_tokens_per_second"] for row in train_rows]
    tokens = flops = None
    if train_rows and all("target_tokens" in row for row in train_rows):
        tokens = sum(row["target_tokens"] for row in train_rows)
        lengths = model.kind.mean_lengths(workdir.read_split("dev"))
        flops = tokens * flops_per_token(model.graph, *lengths)
    paths = {path.partition(",")[0] for path in workdir.manifest().get("attention_paths", ())}
    return Outcome(
        metric=config.train.metric,
        search=None,
        units=evaluation.units,
        split=split,
        metrics=evaluation.metrics,
        items=evaluation.items,
        parameters=model.graph.parameter_count,
        tokens_per_second=statistics.median(speeds) if speeds else None,
        seconds=round(history.seconds, 1) or None,
        curve=[row for row in rows if row["split"] == "dev"],
        attention=None,
        corpus=config.data.train,
        features=config.model.decoder.features,
        layers=config.model.decoder.layers,
        steps=history.step,
        tokens=tokens,
        flops=flops,
        attention_path="; ".join(sorted(paths)) or None,
        ending=_ending(config.train, history),
    )


def _ending(train: ConfigDict, history: History) -> Ending | None:
    if train.stop_at is None:
        return None
    if stop_reason(train, history) == SOLVED:
        return "solved"
    return "stopped improving" if has_stalled(train, history) else "still learning"


def _without_first_positions(whole: Evaluation, model: TrainedModel, count: int) -> Evaluation:
    """Leaves the first `count` positions of each line out of a labelling task's scores.

    It scores each line's prefix alone, and subtracts those counts. That is valid because a causal
    model gives a prefix the same labels whatever follows it.
    """

    def start_of(line: str) -> str:
        return " ".join(line.split()[:count])

    starts = [Example(start_of(x.source), list(map(start_of, x.references))) for x in whole.items]
    items = [
        dataclasses.replace(
            item,
            loss=item.loss - start.loss,
            tokens=item.tokens - start.tokens,
            right_tokens=item.right_tokens - start.right_tokens,
        )
        for item, start in zip(whole.items, evaluate(model, starts, None).items, strict=True)
    ]
    scorers = {
        name: METRICS[name](whole.units) for name in whole.metrics if name in METRICS.classes
    }
    scores = {name: x.score(x.counts(items).sum(axis=0)) for name, x in scorers.items()}
    scores["loss"] = mean_loss(items)
    return Evaluation(whole.metrics | scores | {"skipped_positions": count}, items, whole.units)


def _attention(model: TrainedModel, items: list[Item]) -> AttentionExample | None:
    """Records an attention map under teacher forcing, so that all variants show the same words."""
    kind = "cross" if model.graph.has_encoder else "decoder"
    # A language model gets a prefix that fits its window even at 4 tokens for each character.
    if not model.kind.writes_outputs:
        size = min(_LONGEST_EXAMPLE // 2, max(model.config.data.window // 4 - 1, 1))
        items = [Item("", [(item.source or item.references[0])[:size]]) for item in items]
    sizes = [max(len(item.source), len(item.references[0])) for item in items]
    short = sorted((size, index) for index, size in enumerate(sizes) if size <= _LONGEST_EXAMPLE)
    if kind not in attention_kinds(model.graph) or not short:
        return None
    item = items[short[len(short) // 2][1]]
    lines, targets = (
        ([item.source], item.references[:1]) if item.source else (item.references[:1], None)
    )
    (sentence,) = attention_maps(model, lines, targets, search_options())
    return AttentionExample(
        kind=kind,
        weights=sentence.select(kind).astype(float).round(4).tolist(),
        labels=sentence.has_labels,
        source=dataclasses.asdict(sentence.source),
        target=dataclasses.asdict(sentence.target),
    )
