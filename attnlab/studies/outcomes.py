"""What a study keeps of one trained run: enough for the report, without the model."""

import dataclasses
import json
import logging
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from attnlab.analysis.maps import SentenceAttention, Side, attention_maps
from attnlab.errors import UserError
from attnlab.evaluation.evaluate import (
    Evaluation,
    Example,
    evaluate,
    evenly_spaced,
    examples_of,
    read_examples,
)
from attnlab.evaluation.metrics import METRICS, Item, Units
from attnlab.inference.teacher_forcing import attention_kinds
from attnlab.model import Model, load
from attnlab.runs.checkpoints import load_history
from attnlab.runs.metrics_log import read_metrics
from attnlab.runs.workdir import Workdir
from attnlab.runtime.storage import write_atomically
from attnlab.search.options import search_options

log = logging.getLogger(__name__)

_LONGEST_EXAMPLE = 100  # characters


@dataclasses.dataclass(frozen=True)
class Outcome:
    metric: str  # that chose the checkpoint
    search: str | None
    units: Units
    split: str
    metrics: dict[str, Any]
    items: list[Item]
    parameters: int
    tokens_per_second: float | None
    seconds: float | None
    curve: list[dict[str, Any]]  # the dev rows of metrics.jsonl
    attention: dict[str, Any] | None  # on an example that depends only on the test set
    state_bytes: int | None = None  # of one hypothesis, on the longest test item
    corpus: str = ""  # that it was trained on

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
        if not self.attention:
            return None
        source, target = (Side(**self.attention[side]) for side in ("source", "target"))
        weights = np.array(self.attention["weights"])[None, None]
        return SentenceAttention(
            source, target, {self.attention["kind"]: weights}, self.attention.get("labels", False)
        )


def _from_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    """It has no counts of tokens, so lengths are in words."""
    settings, bits = stored.pop("settings"), stored.pop("bits")
    texts = zip(*map(stored.pop, ("sources", "references", "outputs")), strict=True)
    items = [
        {
            "source": source,
            "references": references,
            "output": output,
            "bits": bits[at] if bits else 0,
        }
        | {"length": len((source or references[0]).split())}
        for at, (source, references, output) in enumerate(texts)
    ]
    units = {name: settings[name] for name in ("target_lang", "tokenized", "by_character")}
    return (
        stored
        | {name: settings[name] for name in ("metric", "search")}
        | {"items": items, "units": units}
    )


def is_current(path: Path) -> bool:
    """Whether a file of scores exists, is whole, and was scored as today's are."""
    content = path.read_bytes() if path.exists() else b""
    if not content.rstrip().endswith(b"}"):  # a power cut can leave a file empty or cut short
        return False
    # In formats 1 and 2, a recurrent language model was scored with more context than others.
    return b'"unknown_tokens":' not in content or b'"loss_by_position":' in content


def measure(
    workdir: Workdir,
    trust_code: bool,
    corpus: str = "",
    overrides: Mapping[str, Any] | None = None,
    skipped_positions: int = 0,
) -> Outcome:
    """Scores the best checkpoint on a `corpus`, else on the run's test set, else on dev.

    In a task with labels, the first `skipped_positions` of each line count for nothing.
    """
    overrides = overrides or {}
    model = load(str(workdir), trust_code=trust_code, precision="highest", overrides=overrides)
    config = model.config
    split = "test" if workdir.read_split("test") and config.train.test_items != 0 else "dev"
    if corpus:
        split, examples = "test", read_examples(corpus, config.data)
    elif not (examples := examples_of(workdir.read_split(split), config.data)):
        raise UserError(f"{workdir} has no dev or test set. Name one with --corpus.")
    options = search_options(config.search)
    examples = evenly_spaced(examples, config.data, config.train[f"{split}_items"])
    if "data.window" not in overrides and (window := _window_for_prompts(model, examples)):
        log.warning(
            "The prompts of %s have up to %d tokens. They are read whole, which is past the "
            "window of %d tokens in training.",
            *(corpus, window, config.data.window),
        )
        return measure(workdir, trust_code, corpus, {**overrides, "data.window": window})
    model = model.without_warnings()
    evaluation = evaluate(model, examples, options, verbose=True, carries=False)
    if skipped_positions:
        evaluation = _without_first_positions(evaluation, model, skipped_positions)
    rows, items = read_metrics(workdir), evaluation.items
    speeds = [row["target_tokens_per_second"] for row in rows if row["split"] == "train"]
    return Outcome(
        metric=config.train.metric,
        search=None if items[0].log_prob is None else options.describe(),
        units=evaluation.units,
        split=split,
        metrics=evaluation.metrics,
        items=items,
        parameters=model.compiled.graphs[0].parameter_count,
        tokens_per_second=statistics.median(speeds) if speeds else None,
        seconds=round(load_history(workdir).seconds, 1) or None,
        curve=[row for row in rows if row["split"] == "dev"],
        attention=_attention(model, items),
        state_bytes=model.compiled.graphs[0].state_bytes(*_test_length(model, items)),
        corpus=config.data.train,
    )


def _window_for_prompts(model: Model, examples: list[Example]) -> int | None:
    """The window that a language model needs for these prompts, if its own is too short."""
    graph = model.compiled.graphs[0]
    if not (model.requests.is_text and examples[0].source):
        return None
    if graph.reads_any_length or graph.max_positions:  # it needs no wider window, or allows none
        return None
    encode = model.vocabulary.target.encode_prompt
    longest = max(len(encode(example.source + example.references[0])) for example in examples)
    return longest if longest > model.config.data.window else None


def _without_first_positions(whole: Evaluation, model: Model, count: int) -> Evaluation:
    """Takes away the counts of each line's start, which a causal model labels alike on its own."""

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
    scores["loss"] = sum(item.loss for item in items) / sum(item.tokens for item in items)
    return Evaluation(whole.metrics | scores | {"skipped_positions": count}, items, whole.units)


def _test_length(model: Model, items: list[Item]) -> tuple[int, int]:
    """The tokens of the longest source and of the longest reference, or the window of a text."""
    if model.requests.is_text:
        return 0, max(item.length + int(item.tokens) for item in items) if items[
            0
        ].source else model.requests.window
    targets = model.vocabulary.target.encode_all([item.references[0] for item in items])
    return max(item.length for item in items) + 1, max(map(len, targets))


def _attention(model: Model, items: list[Item]) -> dict[str, Any] | None:
    """While it reads the reference, so that every variant's map has the same words."""
    kind = "cross" if model.compiled.graphs[0].has_encoder else "decoder"
    if model.requests.is_text:  # the start of each, which fits any context
        size = min(_LONGEST_EXAMPLE // 2, max(model.requests.window // 4 - 1, 1))
        items = [Item("", [(one.source or one.references[0])[:size]]) for one in items]
    sizes = [max(len(item.source), len(item.references[0])) for item in items]
    short = sorted((size, at) for at, size in enumerate(sizes) if size <= _LONGEST_EXAMPLE)
    if kind not in attention_kinds(model.compiled.graphs[0]) or not short:
        return None
    item = items[short[len(short) // 2][1]]
    lines, targets = (
        ([item.source], item.references[:1]) if item.source else (item.references[:1], None)
    )
    model.compiled.once = True
    (sentence,) = attention_maps(model, lines, targets, search_options())
    sides = {side: dataclasses.asdict(getattr(sentence, side)) for side in ("source", "target")}
    return {
        "kind": kind,
        "weights": sentence.select(kind).astype(float).round(4).tolist(),
        "labels": sentence.has_labels,
        **sides,
    }
