"""Scores a model on a corpus. Each host takes a share of it, and all get the same result."""

import contextlib
import dataclasses
import itertools
import logging
import math
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from attnlab.batch import UNKNOWN
from attnlab.data.builtin import is_task, token_weights
from attnlab.data.corpora import for_other_files, open_corpus, read_references
from attnlab.data.pairs import Pair
from attnlab.data.tokenizers import Tokenizer
from attnlab.errors import UserError
from attnlab.evaluation.metrics import METRICS, Bleu, Item, Units, metrics_for
from attnlab.inference import teacher_forcing
from attnlab.inference.encoding import text_request
from attnlab.inference.requests import Request
from attnlab.runs.workdir import Workdir
from attnlab.runtime import hosts
from attnlab.runtime.progress import Progress
from attnlab.search.options import SearchOptions

if TYPE_CHECKING:
    from attnlab.model import Model

log = logging.getLogger(__name__)

TOO_SHORT_FOR_BLEU = "BLEU cannot work here: it counts 4-grams, and the references are shorter."
# On a single item, BLEU is mostly 0 and the sequence error rate 0 or 100.
_FINER = {"bleu": "chrf", "sequence_error_rate": "token_error_rate"}
_EDGE = 256  # stands before and after a spelling's bytes


# A document is scored whole, and reported in such sections: to a line's end, or else to a space.
_SECTION = re.compile(r".{500,1500}?\S\n(?=\S)|.{1500,3000}?\S(?= )|.{1,3000}", re.DOTALL)


class Example(NamedTuple):
    """A source and its references, or a section of a document, which has no source."""

    source: str
    references: list[str]
    continues: bool = False  # the text of the example before


@dataclasses.dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, Any]
    items: list[Item]
    units: Units

    def records(self, metric: str) -> list[dict[str, Any]]:
        """The items as `outputs.jsonl` has them, each with its own score by a metric like this."""
        name = _FINER.get(metric, metric) if metric in self.metrics else next(iter(self.metrics))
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


def examples_of(rows: Sequence[Pair], data: ConfigDict, limit: int | None = None) -> list[Example]:
    """One for each pair, or in a lexicon for each source. A `limit` takes evenly spaced ones."""
    if not data.running_text:
        grouped: dict[object, Example] = {}
        for at, (source, target) in enumerate(rows):
            key = source if data.lexicon and source else at
            grouped.setdefault(key, Example(source, [])).references.append(target)
        examples = list(grouped.values())
    elif data.paragraphs:  # they are one text
        examples = [Example("", [f"{row.target}\n"], at > 0) for at, row in enumerate(rows)]
    else:
        sections = (enumerate(_SECTION.findall(row.target)) for row in rows)
        examples = [Example("", [text], at > 0) for own in sections for at, text in own]
    return evenly_spaced(examples, data, limit)


def evenly_spaced(examples: list[Example], data: ConfigDict, limit: int | None) -> list[Example]:
    """A section whose predecessor is left out is read as a document of its own."""
    count = min(limit or len(examples), len(examples))
    chosen = [index * len(examples) // count for index in range(count)]
    return [
        examples[at]
        if data.paragraphs or before == at - 1
        else examples[at]._replace(continues=False)
        for before, at in itertools.pairwise([-1, *chosen])
    ]


def read_examples(corpus: str, data: ConfigDict) -> list[Example]:
    """To a language model, a generated task's sources are prompts."""
    if data.running_text and not is_task(corpus):
        return examples_of(open_corpus(corpus, data).load(), data)
    rows = read_references(corpus, data)
    if data.running_text or not data.lexicon:
        space = " " * data.running_text
        return [Example(source, [space + one for one in own]) for source, own in rows]
    return examples_of([Pair(source, one) for source, own in rows for one in own], data)


def named_examples(
    corpus: str | None, config: ConfigDict, workdir: Workdir | None, data: ConfigDict | None = None
) -> tuple[str, list[Example]]:
    """A corpus, which is read under `data`, or a run's "dev" or, by default, "test" set."""
    if corpus and corpus not in ("dev", "test"):
        return corpus, read_examples(corpus, data or for_other_files(config.data))
    for name in [corpus] if corpus else ["test", "dev"]:
        if rows := workdir and workdir.read_split(name):
            if name == "dev" and not corpus:
                log.warning("The run has no test set. Scoring dev, which chose the model.")
            return f"{name} set", examples_of(rows, config.data)
    example = "book.txt" if config.data.running_text else "a.de,a.en"
    raise UserError(f"{workdir} has no {corpus or 'test'} set. Name one: --corpus={example}.")


def stored_split(name: str) -> dict[str, str]:
    """For results: which of the run's own sets was scored, by the name from `named_examples`."""
    return {"split": name.removesuffix(" set")} if name in ("dev set", "test set") else {}


def units_of(data: ConfigDict, references: Sequence[str]) -> Units:
    units = Units(data.target_lang, data.tokenized, data.target_tokenizer == "character")
    return units.for_script(references)


def evaluate(
    model: "Model",
    examples: list[Example],
    options: SearchOptions | None,
    *,
    verbose: bool = False,
    carries: bool = True,
) -> Evaluation:
    """Every example counts once. Without `options`, or for a run judged by accuracy, no search.

    Unless it `carries` its state, a recurrent language model gets the context that others get.
    """
    kind = "pairs" if not model.requests.is_text else "prompts" if examples[0].source else "text"
    options = options if kind == "pairs" and model.config.train.metric != "accuracy" else None
    hidden = not (verbose and hosts.is_first())
    with contextlib.closing(Progress("item", hidden=hidden or bool(options))) as bar:
        items, by_position = _teacher_forced(model, examples, bar, carries)
    if options:
        with contextlib.closing(Progress("item", hidden=hidden)) as bar:
            items = _with_outputs(model, items, options, bar)
    if kind == "pairs" and any("@@ " in text for item in items for text in item.references):
        items = list(map(_without_bpe, items))
        if verbose:
            log.info("The references are in BPE pieces, as in sou@@ vent. Scoring whole words.")
    references, facts = [item.references[0] for item in items], dict[str, Any]()
    if kind == "text":
        items, facts = _with_bits(items, model.vocabulary.target)
        facts |= {
            "context": len(by_position),
            "loss_by_position": by_position[: model.requests.window],
        }
    if any(len(steps) > 1 for steps in model.steps):
        by_member = [sorted(steps) for steps in model.steps]
        facts["averaged_steps"] = by_member[0] if len(by_member) == 1 else by_member
    units, scores = units_of(model.config.data, references), dict[str, Any]()
    for name in metrics_for(kind):
        if METRICS[name].reads_outputs and kind == "pairs" and not options:
            continue
        metric = METRICS[name](units)
        scores[name] = metric.score(metric.counts(items).sum(axis=0))
        if signature := metric.signature():
            scores[f"{name}_signature"] = signature
        if isinstance(metric, Bleu) and not metric.suits(references):
            scores["bleu_note"] = TOO_SHORT_FOR_BLEU
    if options:
        scores["cut_outputs"] = sum(item.cut for item in items)
    scores["loss"] = sum(item.loss for item in items) / max(
        sum(item.tokens for item in items), 1e-9
    )
    return Evaluation(scores | {"items": len(items)} | facts, items, units)


def _requests(model: "Model", examples: list[Example]) -> Iterator[tuple[Request, np.ndarray]]:
    """One for each reference or document, with the index of the example of each of its tokens."""
    if examples[0].source or not model.requests.is_text:
        rows = [
            (one.source, text, at) for at, one in enumerate(examples) for text in one.references
        ]
        sources, targets, owners = map(list, zip(*rows, strict=True))
        requests = model.without_warnings().requests.for_scoring(sources, targets)  # search warns
        yield from (
            (x, np.full(len(x.continuation), at)) for x, at in zip(requests, owners, strict=True)
        )
        return
    tokenizer = model.vocabulary.target
    starts = [at for at, one in enumerate(examples) if not (at and one.continues)]
    for start, end in itertools.pairwise([*starts, len(examples)]):
        texts = [one.references[0] for one in examples[start:end]]
        if model.config.data.paragraphs:
            each = tokenizer.encode_paragraphs([text[:-1] for text in texts])
            request = Request(None, [tokenizer.start], [*itertools.chain(*each)])
        else:
            request = text_request(tokenizer, "".join(texts))
            each = list(map(tokenizer.encode_text, texts)) if len(texts) > 1 else [[0]]
        # Where a token spans two sections, each gets its share of the whole's tokens.
        ends, count = np.cumsum(list(map(len, each))), len(request.continuation)
        yield request, start + np.searchsorted(ends * count, np.arange(count) * ends[-1], "right")


def _teacher_forced(
    model: "Model", examples: list[Example], bar: Progress, carries: bool
) -> tuple[list[Item], list[float]]:
    """The items, and the mean loss at each position of the windows that were read."""
    is_text = model.requests.is_text and not examples[0].source
    parts, lengths = [], np.zeros(len(examples), int)
    for request, owners in _requests(model, examples):
        given, tokens = len(request.prompt), np.array(request.tokens)
        if is_text:
            np.add.at(lengths, owners, 1)
        else:
            lengths[owners[:1]] = len(request.source or request.prompt) - 1
        for span, repeats in model.requests.windows(request, not is_text, carries):
            # A window's repeated predictions count for no item, but show the loss at its start.
            start = max(given, span.start + 1)
            own = owners[start - given : span.stop - given].copy()
            own[: max(span.start + repeats + 1 - start, 0)] = -1
            read, scored = tokens[span.start : start], tokens[start : span.stop]
            parts.append((Request(request.source, read.tolist(), scored.tolist()), own))
    longest, parts = max(len(own) for _, own in parts), parts[hosts.share(len(parts))]
    weights = token_weights(model.config.data.train, model.vocabulary.target)

    def score_own() -> list[Any]:
        bar.expect(len(parts))
        scores = teacher_forcing.score(model.compiled, [one for one, _ in parts], bar.advance)
        sums, by_position = np.zeros((len(examples) + 1, 3)), np.zeros((longest, 2))
        for (request, owners), (log_probs, likeliest) in zip(parts, scores, strict=True):
            each = np.array([-log_probs, np.ones(len(owners)), likeliest]).T
            np.add.at(sums, owners, each * weights[list(request.continuation), None])
            by_position[: len(each)] += each[:, :2]
        return [sums[:-1].tolist(), by_position.tolist()]

    totals, by_position = (
        np.sum(x, axis=0) for x in zip(*hosts.gather(hosts.together(score_own)), strict=True)
    )
    items = [
        Item(one.source, one.references, "", None, length, *own)
        for one, length, own in zip(examples, lengths.tolist(), totals.tolist(), strict=True)
    ]
    return items, [loss / count for loss, count in by_position.tolist()]


def _with_outputs(
    model: "Model", items: list[Item], options: SearchOptions, bar: Progress
) -> list[Item]:
    share = hosts.share(len(items))

    def search_own() -> list[dict[str, Any]]:
        bar.expect(len(own := items[share]))
        encode = model.vocabulary.target.encode_all
        expected = [max(map(len, encode(item.references))) for item in own]
        sources = [item.source for item in own]
        n_bests = model.hypotheses(sources, options, None, share.start + 1, bar.advance, expected)
        return [
            {"output": x.text, "log_prob": x.log_prob, "cut": not x.finished} for x, *_ in n_bests
        ]

    found = itertools.chain(*hosts.gather(hosts.together(search_own)))
    return [dataclasses.replace(item, **own) for item, own in zip(items, found, strict=True)]


def _with_bits(items: list[Item], tokenizer: Tokenizer) -> tuple[list[Item], dict[str, Any]]:
    """An unknown token is one token to perplexity. Bits per character also pay for its spelling:
    else a model would gain by knowing fewer words.
    """
    texts = [item.references[0] for item in items]
    unknown = list(map(tokenizer.unknown_texts, texts))
    spelt = zip(items, spelling_bits(unknown, tokenizer).tolist(), strict=True)
    return [dataclasses.replace(x, bits=x.loss / math.log(2) + bits) for x, bits in spelt], {
        "characters": sum(map(len, texts)),
        "bytes": sum(len(text.encode()) for text in texts),
        "tokens": sum(item.length for item in items),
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
