"""From a config's corpora to a vocabulary, dev and test sets, and training tokens on disk."""

import collections
import contextlib
import dataclasses
import itertools
import logging
import random
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from attnlab.batch import END, UNKNOWN
from attnlab.data.corpora import SIDES
from attnlab.data.hold_out import LowestSources
from attnlab.data.pairs import Continued, Pair, fingerprint
from attnlab.data.readers.text import tidy
from attnlab.data.splits import Splits, TrainingRows
from attnlab.data.summary import Summary
from attnlab.data.token_store import Sequences, TokenWriter
from attnlab.data.tokenizers import Tokenizer, encode_lines
from attnlab.data.vocabulary import Vocabulary
from attnlab.errors import UserError

log = logging.getLogger(__name__)

_CHUNK_ROWS, _CHUNK_CHARACTERS = 2048, 1 << 21  # that are tokenised at once
_LONGEST_HELD_OUT = 4096  # tokens: a stray longer pair would slow every dev score
# SentencePiece cannot learn from very long words, so a document is sampled in such parts.
_SAMPLED_PART = re.compile(r".{1,2000}(?=\s|\Z)|.{1,2000}", re.DOTALL)


class Preparation:
    """Streams the training corpus: first to survey it, then in `tokenise` to write its tokens."""

    def __init__(self, data: ConfigDict) -> None:
        self._data, self._rows = data, TrainingRows(data)
        self._given, self._held = self._rows.named_splits, self._rows.held_out
        rows = self._rows.read("read", {name: [] for name in self._held})
        self._survey = survey(rows, data, self._held)
        if not self._survey.sample:
            raise UserError(
                f"{data.train} has too little: nothing is left to train on. Give more, and check "
                f"that both sides of each pair have text."
            )
        # Of the text, by the setting that names it.
        given = {f"data.{name}": fingerprint(self._given.get(name, [])) for name in ("dev", "test")}
        self.hashes = {"data.train": self._rows.digest, **given}

    def make_vocabulary(self) -> Vocabulary:
        log.info("Making the vocabulary.")
        sample, self._survey.sample = self._survey.sample, []  # frees its memory afterwards
        return Vocabulary.make(sample, self._data)

    def tokenise(self, vocabulary: Vocabulary, folder: Path) -> tuple[Splits, Summary]:
        """Writes train's tokens into `folder`, and returns the other splits."""
        data, tokenizers = self._data, (vocabulary.source, vocabulary.target)
        held: Splits = {name: [] for name in self._held}
        summary = Summary(max_length=data.max_length, held_out=self._held)
        with contextlib.ExitStack() as stack:
            writers = [
                stack.enter_context(contextlib.closing(TokenWriter(folder / side, tokenizer.size)))
                for side, tokenizer in zip(SIDES, tokenizers, strict=True)
            ]
            for chunk in _in_chunks(self._training_rows(vocabulary, held, summary)):
                if data.running_text:
                    sides = [[], _stream([row for _, row in chunk], vocabulary.target, data)]
                else:
                    sides = _fitting(chunk, vocabulary, summary)
                for at, (writer, sequences) in enumerate(zip(writers, sides, strict=True)):
                    writer.write(sequences)
                    summary.unknown[at] += sum(one.count(UNKNOWN) for one in sequences)
        if not writers[1].lengths.any():
            raise UserError(
                f"Every pair is longer than data.max_length={data.max_length} tokens. Raise it."
            )
        splits = held | self._given
        for name, rows in splits.items():  # a row that cannot be scored must not wait for the end
            if not rows:
                raise UserError(f"No pair that was held out is short enough. Give data.{name}.")
            for at, side in () if data.running_text else enumerate(SIDES):
                encode_lines(tokenizers[at], [row[at] for row in rows], f"In {name}, {side}")
            for row in rows * data.running_text:
                summary.add_text(name, row, data.paragraphs)
        left_out, summary.repeating = self._rows.left_out, self._rows.repeating
        summary.left_out, summary.left_out_passages = left_out.rows, left_out.passages
        summary.left_out_characters = left_out.characters
        summary.finish([writer.lengths for writer in writers], splits, vocabulary.sizes)
        return splits, summary

    def _training_rows(
        self, vocabulary: Vocabulary, held: Splits, summary: Summary
    ) -> Iterator[tuple[int, Pair]]:
        """With their numbers. Blank pairs are counted, and held-out rows go to `held`."""
        data, watched = self._data, {row.source for rows in self._given.values() for row in rows}
        seen: dict[str, set[str]] = collections.defaultdict(set)
        is_text, source_key = data.running_text, _source_key(data)
        held_out_sources = self._survey.held_out
        for kept, row in enumerate(self._rows.read("tokenised", held), start=1):
            number = kept + self._rows.left_out.rows  # as in the corpus
            if is_text:
                summary.add_text("train", row, data.paragraphs)
                yield number, row
                continue
            summary.examples += [list(row)] * (kept <= 3)
            split = held_out_sources.get(source_key(row.source)) if held_out_sources else None
            if not all(row):
                summary.drop("blank", number)
            elif split and _can_be_scored(row, vocabulary, data.max_length):
                held[split].append(row)
            else:
                if row.source in watched:
                    seen[row.source].add(row.target)
                yield number, row
        if self._rows.digest != self.hashes["data.train"]:
            raise UserError(f"{data.train} changed while it was read. Run the command again.")
        for name, rows in self._given.items():
            found = [target in seen[source] for source, target in rows if source in seen]
            summary.overlap[name] = [len(found), sum(found)]


def _in_chunks(rows: Iterable[tuple[int, Pair]]) -> Iterator[list[tuple[int, Pair]]]:
    chunk, characters = [], 0
    for number, row in rows:
        chunk.append((number, row))
        characters += len(row.target)
        if len(chunk) == _CHUNK_ROWS or characters > _CHUNK_CHARACTERS:
            yield chunk
            chunk, characters = [], 0
    yield from filter(None, [chunk])


def _fitting(
    chunk: list[tuple[int, Pair]], vocabulary: Vocabulary, summary: Summary
) -> list[list[list[int]]]:
    """The ids of each side, of the pairs that are short enough."""
    tokenizers = vocabulary.source, vocabulary.target
    sides = [one.encode_all([row[at] for _, row in chunk]) for at, one in enumerate(tokenizers)]
    fits = np.max([list(map(len, side)) for side in sides], axis=0) <= summary.max_length
    for index in np.flatnonzero(~fits):
        summary.drop("long", chunk[index][0])
    return [list(itertools.compress(side, fits)) for side in sides]


def _stream(rows: list[Pair], tokenizer: Tokenizer, data: ConfigDict) -> list[list[int]]:
    """Sequences that join into one text, with the end token between documents."""
    if data.paragraphs:
        return tokenizer.encode_paragraphs([row.target for row in rows])
    if tokenizer.tidies:
        raise UserError("The parent's tokenizer tidies its text, so set data.paragraphs=True.")
    sequences = tokenizer.encode_all([row.target for row in rows])
    for row, ids in zip(rows, sequences, strict=True):
        ids.pop()
        ids[:0] = [] if isinstance(row, Continued) else dict.fromkeys([END, tokenizer.start])
    return sequences


def _can_be_scored(pair: Pair, vocabulary: Vocabulary, max_length: int) -> bool:
    source, target = vocabulary.source.encode(pair.source), vocabulary.target.encode(pair.target)
    return max(len(source), len(target)) <= max(_LONGEST_HELD_OUT, max_length)


def length_ratio(source: Sequences, target: Sequences, margin: int) -> float:
    """A ratio for which ratio x source + margin leaves room for nearly every training target."""
    needed = np.quantile((target.lengths - margin) / source.lengths, 0.999)
    return round(max(1.2 * float(needed), 1.5), 2)


_SAMPLE_CHARACTERS = 300  # the mean for a row, beyond which the sample has fewer rows


@dataclasses.dataclass
class Survey:
    held_out: dict[str, str]  # of pairs: source -> "dev" or "test"
    sample: list[Pair]  # of the complete rows that are not held out, in their order


def survey(rows: Iterable[Pair], data: ConfigDict, hold_out: list[str]) -> Survey:
    """Takes bounded memory. The result does not depend on `seed`, so runs share a vocabulary."""
    lowest, sample = LowestSources(data), _Sample(data.tokenizer_sample)
    is_text, source_key = data.running_text, _source_key(data)
    for row in rows:
        if is_text:
            for part in _SAMPLED_PART.findall(row.target):
                sample.offer(Pair("", part))
        elif all(row):
            sample.offer(row)
            if hold_out:
                lowest.offer(source_key(row.source))
    held = lowest.splits(hold_out)
    return Survey(held, [row for _, row in sample.pairs if source_key(row.source) not in held])


def _source_key(data: ConfigDict) -> Callable[[str], str]:
    """Sources that differ only in their spaces are one source, and are held out together."""
    return str if data.legacy_reading else tidy


class _Sample:
    """An even sample: each pair draws a number, and stays while that is under a falling limit."""

    def __init__(self, size: int) -> None:
        self.pairs: list[tuple[float, Pair]] = []
        self._size, self._limit, self._characters = size, 1.0, 0
        self._random = random.Random(0)

    def offer(self, pair: Pair) -> None:
        if (drawn := self._random.random()) >= self._limit:
            return
        self.pairs.append((drawn, pair))
        self._characters += len(pair.source) + len(pair.target)
        too_long = self._characters > _SAMPLE_CHARACTERS * self._size and len(self.pairs) > 100
        if len(self.pairs) > self._size or too_long:
            self._limit *= 0.9
            self.pairs = [entry for entry in self.pairs if entry[0] < self._limit]
            self._characters = sum(len(s) + len(t) for _, (s, t) in self.pairs)
