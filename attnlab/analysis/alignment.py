"""Word alignments from attention, and their error rate against gold links (Och and Ney, 2000)."""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy as np

from attnlab.analysis.maps import SentenceAttention, attention_maps
from attnlab.batch import in_chunks
from attnlab.data.pairs import Pair
from attnlab.data.readers.text import read_lines
from attnlab.errors import UserError
from attnlab.search.options import search_options
from attnlab.trained.model import TrainedModel

Links = set[tuple[int, int]]  # (source word, target word), from 0
_LINK = re.compile(r"(\d{1,6})([-p?])(\d{1,6})")
_CHUNK = 64  # sentences whose weights are held at once


class Choice(NamedTuple):
    """Says which attention weights are read. These are the arguments of `alignment`."""

    layer: int | None
    head: int | None  # None: the mean of the layer's heads
    shift: int


class Gold(NamedTuple):
    sure: Links
    possible: Links  # these include the sure links


class AlignmentScores(TypedDict):
    """The result of `choose_and_score`. Rates are in percent."""

    aer: float
    precision: float
    recall: float
    layer: int | None
    head: int | None
    shift: int
    chosen_on: int  # the number of pairs
    scored_on: int
    aer_chosen_on: float


def attention_on_pairs(
    model: TrainedModel, pairs: Iterable[Pair], prefix: str
) -> Iterator[SentenceAttention]:
    """Yields each pair's attention. The `prefix` is read before each source, but not aligned."""
    first, skipped = 1, len(prefix.split())
    for chunk in in_chunks(pairs, _CHUNK):
        # Any kind of space separates words, as it does for whoever reads the links.
        sources = [" ".join(f"{prefix} {pair.source}".split()) for pair in chunk]
        targets = [" ".join(pair.target.split()) for pair in chunk]
        for sentence in attention_maps(model, sources, targets, search_options(), first):
            words = [
                None if n is None or n < skipped else n - skipped for n in sentence.source.words
            ]
            source = dataclasses.replace(sentence.source, words=words)
            yield dataclasses.replace(sentence, source=source)
        first += len(chunk)


def read_gold(path: Path, pairs: Sequence[Pair], first_word: int | None = None) -> list[Gold]:
    """Reads a line of links for each pair. 3-4 is a sure link, and 3p4 or 3?4 a possible one.

    A line may start with an id and a tab. Without a `first_word`, the links must show whether words
    count from 0 or from 1.
    """
    lines = list(read_lines(path, "utf-8"))
    while len(lines) > len(pairs) and not lines[-1].strip():
        lines.pop()
    if len(lines) != len(pairs):
        raise UserError(f"{path} has {len(lines)} lines for {len(pairs)} pairs. Give one for each.")
    ids = [line.partition("\t")[0].strip() for line in lines if line.strip()]
    # An editor may have trimmed the tab after an id without links, so not every line needs one.
    if "\t" in "".join(lines) and not any(
        " " in line_id or _LINK.fullmatch(line_id) for line_id in ids
    ):
        lines = [line.partition("\t")[2] for line in lines]
    rows = []  # line, source word, target word, whether it is sure
    for line, text in enumerate(lines):
        for link in text.split():
            if not (parsed := _LINK.fullmatch(link)):
                raise UserError(
                    f"{path}, line {line + 1}: {link[:30]!r} is no link. Write 3-4 or 3p4."
                )
            rows.append((line, int(parsed[1]), int(parsed[3]), parsed[2] == "-"))
    links = np.array(rows, int).reshape(-1, 4)
    words = links[:, 1:3]
    sizes = np.array([[len(side.split()) for side in pair] for pair in pairs])[links[:, 0]]
    if first_word is None:
        first_word = int(words.all())
        if first_word and (words < sizes).all():
            raise UserError(
                f"The words in {path} may count from 0 or from 1. Say which, as --gold_from."
            )
    if (outside := ((words < first_word) | (words >= sizes + first_word)).any(axis=1)).any():
        line, source, target, _ = links[outside][0]
        raise UserError(
            f"{path}, line {line + 1}: counted from {first_word}, the link {source}-{target} lies "
            f"outside the pair. A link names the source's word first: check the corpus's order."
        )
    gold = [Gold(set(), set()) for _ in pairs]
    for line, source, target, is_sure in rows:
        for link_set in gold[line][not is_sure :]:
            link_set.add((source - first_word, target - first_word))
    return gold


def _counts(links: Iterable[tuple[int, int]], gold: Gold) -> np.ndarray:
    """Counts |A|, |S|, |A & S| and |A & P|, for the links A, the sure S and the possible P."""
    predicted = set(links)
    return np.array(
        [len(x) for x in (predicted, gold.sure, predicted & gold.sure, predicted & gold.possible)]
    )


def _rates(counts: np.ndarray) -> dict[str, float]:
    """Computes the rates in percent. AER = 1 - (|A & S| + |A & P|) / (|A| + |S|)"""
    predicted, sure, in_sure, in_possible = counts.tolist()
    return {
        "aer": 100 * (1 - (in_sure + in_possible) / max(predicted + sure, 1)),
        "precision": 100 * in_possible / max(predicted, 1),
        "recall": 100 * in_sure / max(sure, 1),
    }


def choose_and_score(
    sentences: Iterator[SentenceAttention], gold: Sequence[Gold], given: dict[str, int]
) -> AlignmentScores:
    """Picks the best `Choice` on the first half of the sentences, and scores it on the second.

    The fields of `Choice` that are `given` stay fixed.
    """
    half = len(gold) // 2
    if not half:
        raise UserError(
            "One half of the pairs chooses and the other is scored, so give two or more."
        )
    totals: dict[Choice, np.ndarray] = {}
    for links, sentence in zip(gold[:half], sentences, strict=False):
        totals = totals or {choice: np.zeros(4, int) for choice in _choices(sentence, given)}
        for choice in totals:
            totals[choice] += _counts(sentence.alignment(*choice), links)
    best = min(totals, key=lambda choice: _rates(totals[choice])["aer"])
    scored_counts = [
        _counts(sentence.alignment(*best), links)
        for links, sentence in zip(gold[half:], sentences, strict=True)
    ]
    rates = _rates(np.sum(scored_counts, axis=0))
    return AlignmentScores(
        aer=rates["aer"],
        precision=rates["precision"],
        recall=rates["recall"],
        layer=best.layer,
        head=best.head,
        shift=best.shift,
        chosen_on=half,
        scored_on=len(scored_counts),
        aer_chosen_on=_rates(totals[best])["aer"],
    )


def _choices(sentence: SentenceAttention, given: dict[str, int]) -> list[Choice]:
    layers, heads = sentence.of_kind(sentence.source_kind).shape[:2]
    every = (
        Choice(layer, head, shift)._replace(**given)
        for layer in range(layers)
        for head in (None, *range(heads))
        for shift in (0, 1)
    )
    return list(dict.fromkeys(every))
