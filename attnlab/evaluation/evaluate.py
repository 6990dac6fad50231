"""Scores a model on a corpus. Each host takes a share of it, and all get the same result."""

import contextlib
import dataclasses
import itertools
import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from attnlab.batch import UNKNOWN
from attnlab.data.builtin import token_weights
from attnlab.data.corpora import read_references, read_text
from attnlab.data.pairs import Pair
from attnlab.data.tokenizers import Tokenizer
from attnlab.evaluation.metrics import METRICS, Bleu, Item, Units, metrics_for
from attnlab.inference.engine import OnProgress
from attnlab.inference.model import TrainedModel
from attnlab.runtime import hosts
from attnlab.runtime.progress import Progress
from attnlab.search.options import SearchOptions

log = logging.getLogger(__name__)

Example = tuple[str, list[str]]  # a source and its references
TOO_SHORT_FOR_BLEU = "BLEU cannot work here: it counts 4-grams, and the references are shorter."
# On a single item, BLEU is mostly 0 and the sequence error rate 0 or 100.
_FINER = {"bleu": "chrf", "sequence_error_rate": "token_error_rate"}
_EDGE = 256  # stands before and after a spelling's bytes


@dataclasses.dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, Any]
    items: list[Item]
    units: Units

    def records(self, metric: str) -> list[dict[str, Any]]:
        """The items as `outputs.jsonl` has them, each with its own score by a metric like this."""
        name = _FINER.get(metric, metric)
        scorer = METRICS[name](self.units)
        return [
            {
                "source": item.source,
                "reference": item.references[0],
                **({"references": item.references} if len(item.references) > 1 else {}),
                "output": item.output,
                "metric": name,
                "score": scorer.score(counts),
                "log_prob": item.log_prob,
                "length": item.length,
            }
            for item, counts in zip(self.items, scorer.counts(self.items), strict=True)
        ]


def examples_of(pairs: Sequence[Pair], lexicon: bool, limit: int | None = None) -> list[Example]:
    """One for each row; in a lexicon, one for each source. A `limit` takes evenly spaced ones."""
    grouped: dict[object, Example] = {}
    for row, (source, target) in enumerate(pairs):
        grouped.setdefault(source if lexicon and source else row, (source, []))[1].append(target)
    return evenly_spaced(list(grouped.values()), limit)


def evenly_spaced(examples: list[Example], limit: int | None) -> list[Example]:
    count = min(limit or len(examples), len(examples))
    return [examples[index * len(examples) // count] for index in range(count)]


def read_examples(corpus: str, data: ConfigDict) -> list[Example]:
    if data.running_text:
        return [("", [paragraph]) for paragraph in read_text(corpus, data.encoding)]
    rows = read_references(corpus, data)
    if not data.lexicon:
        return rows
    return examples_of([Pair(source, one) for source, own in rows for one in own], lexicon=True)


def units_of(data: ConfigDict, references: Sequence[str]) -> Units:
    units = Units(data.target_lang, data.tokenized, data.target_tokenizer == "character")
    return units.for_script(references)


def evaluate(
    model: TrainedModel,
    examples: list[Example],
    options: SearchOptions | None,
    *,
    verbose: bool = False,
) -> Evaluation:
    """Every example counts once. Without `options`, or for a run judged by accuracy, no search."""
    searches = options and not model.running_text and model.config.train.metric != "accuracy"
    with contextlib.closing(Progress("item", hidden=not (verbose and hosts.is_first()))) as bar:
        if model.running_text:
            items, facts = _score_text(model, [text for _, (text,) in examples], bar.advance)
        else:
            items, facts = _score_pairs(model, examples, options if searches else None, bar), {}
    if any("@@ " in text for item in items for text in item.references):
        items = list(map(_without_bpe, items))
        if verbose:
            log.info("The references are in BPE pieces, as in sou@@ vent. Scoring whole words.")

    references = [item.references[0] for item in items]
    units, scores = units_of(model.config.data, references), dict[str, Any]()
    for name in metrics_for(model.running_text):
        if METRICS[name].reads_outputs and not (searches or model.running_text):
            continue
        metric = METRICS[name](units)
        scores[name] = metric.score(metric.counts(items).sum(axis=0))
        if signature := metric.signature():
            scores[f"{name}_signature"] = signature
        if isinstance(metric, Bleu) and not metric.suits(references):
            scores["bleu_note"] = TOO_SHORT_FOR_BLEU
    if searches:
        scores["cut_outputs"] = sum(item.cut for item in items)
    scores["loss"] = sum(item.loss for item in items) / sum(item.tokens for item in items)
    return Evaluation(scores | {"items": len(items)} | facts, items, units)


def _score_pairs(
    model: TrainedModel, examples: list[Example], options: SearchOptions | None, bar: Progress
) -> list[Item]:
    share = hosts.share(len(examples))
    own, first = examples[share], share.start + 1
    sources = [source for source, _ in own]
    weights = token_weights(model.config.data.train, model.vocabulary.target)

    def score_own() -> list[dict[str, Any]]:
        quiet = dataclasses.replace(model, warnings=None)  # search gives the warnings
        rows: list[dict[str, Any]]
        rows = [{"length": len(ids) - 1} for ids in quiet.encode("source", sources, first)]
        pairs = [Pair(source, text) for source, references in own for text in references]
        scored = zip(*quiet.score_tokens(pairs, first), strict=True)
        for row, (_, references) in zip(rows, own, strict=True):
            sums = np.zeros(3)
            for _, (ids, (log_probs, likeliest)) in zip(references, scored, strict=False):
                sums += np.array([-log_probs, np.ones(len(ids)), likeliest]) @ weights[ids]
            row |= dict(zip(("loss", "tokens", "right_tokens"), sums.tolist(), strict=True))
        if options:
            bar.expect(len(own))
            encode = model.vocabulary.target.encode_all
            expected = [max(map(len, encode(references))) for _, references in own]
            n_bests = model.search(sources, options, None, first, bar.advance, expected)
            for row, (best, *_) in zip(rows, n_bests, strict=True):
                row |= {"output": best.text, "log_prob": best.log_prob, "cut": not best.finished}
        return rows

    rows = [row for part in hosts.gather(hosts.together(score_own)) for row in part]
    return [Item(*example, **row) for example, row in zip(examples, rows, strict=True)]


def _score_text(
    model: TrainedModel, text: list[str], on_progress: OnProgress
) -> tuple[list[Item], dict[str, int]]:
    """An unknown token is one token to perplexity. Bits per character also pay for its spelling:
    else a model would gain by knowing fewer words.
    """
    tokenizer = model.vocabulary.target
    encoded = tokenizer.encode_paragraphs(text)
    ids = [tokenizer.start, *itertools.chain(*encoded)]
    paragraph = np.repeat(np.arange(len(text)), list(map(len, encoded)))  # of each token predicted
    passages = model.engine.passages(len(ids))
    own = passages[hosts.share(len(passages))]

    def score_own() -> list[list[float]]:
        sums = np.zeros((len(text), 2))
        scores = model.engine.score(None, [ids[part] for part, _ in own], on_progress)
        for (part, skip), (log_probs, likeliest) in zip(own, scores, strict=True):
            places = paragraph[part.start + skip : part.start + len(log_probs)]
            np.add.at(sums, places, np.array([-log_probs, likeliest]).T[skip:])
        return sums.tolist()

    sums = np.sum(hosts.gather(hosts.together(score_own)), axis=0).tolist()
    unknown = [tokenizer.unknown_texts(part) for part in text]
    columns = (
        text,
        sums,
        np.bincount(paragraph).tolist(),
        spelling_bits(unknown, tokenizer).tolist(),
    )
    items = [
        Item("", [part], "", None, count - 1, loss, count, right, loss / math.log(2) + spelling)
        for part, (loss, right), count, spelling in zip(*columns, strict=True)
    ]
    return items, {
        "characters": sum(len(part) + 1 for part in text),
        "tokens": len(ids) - 1,
        "unknown_tokens": sum(map(len, unknown)),
    }


def _without_bpe(item: Item) -> Item:
    output, *references = (
        text.replace("@@ ", "").removesuffix("@@") for text in (item.output, *item.references)
    )
    return dataclasses.replace(item, output=output, references=references)


def spelling_bits(groups: Sequence[Sequence[str]], tokenizer: Tokenizer) -> np.ndarray:
    """The cost of each group of texts, by a model of the byte pairs in the vocabulary's symbols."""
    if not any(groups):
        return np.zeros(len(groups))
    counts = np.full((_EDGE + 1, _EDGE + 1), 0.05)
    np.add.at(counts, _byte_pairs(tokenizer.pieces(range(UNKNOWN + 1, tokenizer.size))), 1)
    bits = -np.log2(counts / counts.sum(axis=1, keepdims=True))
    return np.array([bits[_byte_pairs(texts)].sum() for texts in groups])


def _byte_pairs(texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    codes = np.array([_EDGE, *(code for text in texts for code in (*text.encode(), _EDGE))])
    return codes[:-1], codes[1:]
