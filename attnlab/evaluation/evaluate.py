"""Scores a model on a test set. Each host takes a share of it, and all get the same result."""

import dataclasses
import itertools
import logging
from collections.abc import Sequence
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np
from ml_collections import ConfigDict

from attnlab.data.builtin import token_weights
from attnlab.data.corpora import for_other_files
from attnlab.data.examples import Example, Item
from attnlab.errors import UserError
from attnlab.evaluation.metrics import METRICS, Bleu, Scores, Units, metrics_for
from attnlab.inference.windows import score_in_windows
from attnlab.kinds.base import CorpusKind, evenly_spaced
from attnlab.runtime import hosts
from attnlab.runtime.progress import Progress
from attnlab.search.options import SearchOptions
from attnlab.trained.model import TrainedModel

log = logging.getLogger(__name__)

TOO_SHORT_FOR_BLEU = "BLEU cannot work here: it counts 4-grams, and the references are shorter."
# On a single item, BLEU is mostly 0 and the sequence error rate 0 or 100. These are finer.
_ITEM_METRICS = {"bleu": "chrf", "sequence_error_rate": "token_error_rate"}


class ScoredSet(NamedTuple):
    """The examples that a model is scored on."""

    examples: list[Example]
    split: str = ""  # "dev" or "test" if they are the run's
    corpus: str = ""  # or else the corpus that the user named

    @property
    def name(self) -> str:
        return self.corpus or f"{self.split} set"

    def split_entry(self) -> Scores:
        return {"split": self.split} if self.split else {}


class ItemRecord(TypedDict):
    """A line of `outputs.jsonl`."""

    source: str
    reference: str
    references: NotRequired[list[str]]  # only if there are several
    output: str
    metric: str
    score: float
    log_prob: float | None
    length: int


@dataclasses.dataclass(frozen=True)
class Evaluation:
    metrics: Scores
    items: list[Item]
    units: Units

    def records(self, metric: str) -> list[ItemRecord]:
        """Describes each item, with its score by this metric or by one that suits single items."""
        name = next(iter(self.metrics))
        if metric in self.metrics:
            name = _ITEM_METRICS.get(metric, metric)
        scorer = METRICS[name](self.units)
        return [
            {
                "source": item.source,
                "reference": item.references[0],
                **({"references": item.references} if len(item.references) > 1 else {}),  # type: ignore[typeddict-item]
                "output": item.output,
                "metric": name,
                "score": scorer.score(counts),
                "log_prob": item.log_prob,
                "length": item.length,
            }
            for item, counts in zip(self.items, scorer.counts(self.items), strict=True)
        ]


def named_test_set(
    model: TrainedModel, name: str | None, data: ConfigDict | None = None
) -> ScoredSet:
    """Reads a corpus under the settings `data`, or the run's "dev" or (by default) "test" set."""
    if name and name not in ("dev", "test"):
        data = data or for_other_files(model.config.data)
        return ScoredSet(model.kind.read_examples(name, data), corpus=name)
    for split in [name] if name else ["test", "dev"]:
        if rows := model.workdir and model.workdir.read_split(split):
            if split == "dev" and not name:
                log.warning("The run has no test set. Scoring dev, which chose the model.")
            return ScoredSet(model.kind.examples(rows, model.config.data), split)
    raise UserError(
        f"{model.workdir} has no {name or 'test'} set. Name one: "
        f"--corpus={model.kind.example_corpus}."
    )


def final_test_set(model: TrainedModel, corpus: str = "") -> ScoredSet:
    """Chooses the examples of a run's final score, for `train`, `report` and studies alike.

    They come from the `corpus`, or else from the run's test set, or else from its dev set.
    """
    data, train, workdir = model.config.data, model.config.train, model.workdir
    if corpus:
        examples = evenly_spaced(model.kind.read_examples(corpus, data), data, train.test_items)
        return ScoredSet(examples, "test", corpus)
    if workdir and train.test_items != 0 and (rows := workdir.read_split("test")):
        return ScoredSet(model.kind.examples(rows, data, train.test_items), "test")
    if workdir and (rows := workdir.read_split("dev")):
        return ScoredSet(
            model.kind.examples(rows, data, train.test_items or train.dev_items), "dev"
        )
    raise UserError(f"{workdir} has no dev or test set. Name one with --corpus.")


def units_of(data: ConfigDict, references: Sequence[str]) -> Units:
    units = Units(data.target_lang, data.tokenized, data.target_tokenizer == "character")
    return units.for_script(references)


def evaluate(
    model: TrainedModel,
    examples: list[Example],
    options: SearchOptions | None,
    *,
    verbose: bool = False,
    carries_state: bool = True,
) -> Evaluation:
    """Computes every metric that suits the examples.

    There is no search without `options`, or for a run that is judged by its accuracy.
    Without `carries_state`, a recurrent language model gets only the context that others get.
    """
    kind, verbose = model.kind.for_examples(examples), verbose and hosts.is_first()
    options = options if kind.writes_outputs and model.config.train.metric != "accuracy" else None
    items, loss_by_position = _teacher_forced(
        model, kind, examples, carries_state, shows_progress=verbose and not options
    )
    if options:
        items = _with_outputs(model, items, options, shows_progress=verbose)
    items, facts = kind.for_metrics(items, loss_by_position)
    if (note := facts.pop("note", None)) and verbose:
        log.info("%s", note)
    if any(len(steps) > 1 for steps in model.steps):
        by_member = [sorted(steps) for steps in model.steps]
        facts["averaged_steps"] = by_member[0] if len(by_member) == 1 else by_member

    references = [item.references[0] for item in items]
    units, scores = units_of(model.config.data, references), Scores()
    for name in metrics_for(kind.name):
        if METRICS[name].reads_outputs and kind.writes_outputs and not options:
            continue
        if name == "repeats" and not facts["far_repeats"]:
            continue
        metric = METRICS[name](units)
        scores[name] = metric.score(metric.counts(items).sum(axis=0))
        if signature := metric.signature():
            scores[f"{name}_signature"] = signature
        if isinstance(metric, Bleu) and not metric.suits(references):
            scores["bleu_note"] = TOO_SHORT_FOR_BLEU
    if options:
        scores["cut_outputs"] = sum(item.cut for item in items)
    scores["loss"] = mean_loss(items)
    return Evaluation(scores | {"items": len(items)} | facts, items, units)


def mean_loss(items: Sequence[Item]) -> float:
    return sum(item.loss for item in items) / max(sum(item.tokens for item in items), 1e-9)


def _teacher_forced(
    model: TrainedModel,
    kind: CorpusKind,
    examples: list[Example],
    carries_state: bool,
    shows_progress: bool,
) -> tuple[list[Item], list[float]]:
    """Scores the references. Also returns the mean loss at each position of a window."""
    with_owners = kind.example_requests(examples)
    requests = [request for request, _ in with_owners]
    windows = [kind.example_windows(request, carries_state) for request in requests]
    owners = np.concatenate([owners for _, owners in with_owners])  # each token's example
    tokens = np.concatenate([np.array(request.continuation, int) for request in requests])
    weights = token_weights(model.config.data.train, model.vocabulary.target)[tokens]

    def sum_by_example(values: np.ndarray | float) -> list[float]:
        return np.bincount(owners, values * weights.astype(float), len(examples)).tolist()

    is_repeat = np.concatenate(list(map(kind.far_repeats, requests, windows)))

    def score_share() -> tuple[list[list[float]], list[list[float]]]:
        by_request, by_position = score_in_windows(
            model.compiled,
            requests,
            windows,
            scores_overlap=kind.has_loss_by_position,
            shared_by_hosts=True,
            shows_progress=shows_progress,
        )
        log_probs, likeliest = map(np.concatenate, zip(*by_request, strict=True))
        by_token = -log_probs, likeliest, np.where(is_repeat, -log_probs, 0)
        return list(map(sum_by_example, by_token)), by_position.tolist()

    shares = hosts.gather(hosts.together(score_share))
    by_example, by_position = (np.sum(x, axis=0).tolist() for x in zip(*shares, strict=True))
    (losses, right, repeat_losses), repeats = by_example, sum_by_example(is_repeat)
    lengths, counts = kind.example_lengths(with_owners, len(examples)), sum_by_example(1.0)
    items = [
        Item(
            source,
            references,
            length=lengths[i],
            loss=losses[i],
            tokens=counts[i],
            right_tokens=right[i],
            repeat_loss=repeat_losses[i],
            repeat_tokens=repeats[i],
        )
        for i, (source, references, _) in enumerate(examples)
    ]
    return items, [loss / count for loss, count in by_position]


def _with_outputs(
    model: TrainedModel, items: list[Item], options: SearchOptions, shows_progress: bool
) -> list[Item]:
    share = hosts.share(len(items))

    def search_share() -> list[tuple[str, float, bool]]:
        encode = model.vocabulary.target.encode_all
        expected_lengths = [max(map(len, encode(item.references))) for item in items[share]]
        sources = [item.source for item in items[share]]
        with Progress("item", len(sources), hidden=not shows_progress) as progress:
            n_bests = model.hypotheses(
                sources, options, None, share.start + 1, progress.update, expected_lengths
            )
        return [(best.text, best.log_prob, best.finished) for best, *_ in n_bests]

    outputs = itertools.chain(*hosts.gather(hosts.together(search_share)))
    return [
        dataclasses.replace(item, output=text, log_prob=log_prob, cut=not finished)
        for item, (text, log_prob, finished) in zip(items, outputs, strict=True)
    ]
