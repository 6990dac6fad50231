"""From a config's corpora to a vocabulary, dev and test sets, and training tokens on disk."""

import abc
import collections
import contextlib
import dataclasses
import itertools
import logging
import random
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import ClassVar

import numpy as np
from ml_collections import ConfigDict

from attnlab.batch import END, UNKNOWN
from attnlab.data.corpora import SIDES
from attnlab.data.hold_out import LowestSources
from attnlab.data.pairs import Continued, Pair, fingerprint
from attnlab.data.readers.text import normalise_spaces
from attnlab.data.splits import DocumentRows, PairRows, Splits, TrainingRows
from attnlab.data.summary import Summary
from attnlab.data.token_store import Sequences, TokenWriter
from attnlab.data.tokenizers import encode_lines
from attnlab.data.vocabulary import Vocabulary
from attnlab.errors import UserError

log = logging.getLogger(__name__)

_CHUNK_ROWS, _CHUNK_CHARACTERS = 2048, 1 << 21  # the most that is tokenised at once
_LONGEST_HELD_OUT = 4096  # in tokens. One stray longer pair would slow every dev score.
# SentencePiece cannot learn from very long words, so a document is sampled in such parts.
_SAMPLED_PART = re.compile(r".{1,2000}(?=\s|\Z)|.{1,2000}", re.DOTALL)


NumberedRows = list[tuple[int, Pair]]  # each row with its number in the corpus


@dataclasses.dataclass(frozen=True)
class PreparedData:
    vocabulary: Vocabulary
    source: Sequences  # empty for a language model
    target: Sequences
    splits: Splits  # "dev", and "test" if there is one
    summary: Summary


class Preparation(abc.ABC):
    """Streams the training corpus twice: to sample it, and in `tokenise` to write its tokens.

    The sample takes bounded memory. It does not depend on `seed`, so runs share a vocabulary.
    """

    rows_class: ClassVar[type[TrainingRows]]

    def __init__(self, data: ConfigDict) -> None:
        self._data, self._rows = data, self.rows_class(data)
        self._named, self._held_out = self._rows.named_splits, self._rows.held_out
        self._sample = self._survey(self._rows.read("read", {x: [] for x in self._held_out}))
        if not self._sample:
            raise UserError(
                f"{data.train} has too little: nothing is left to train on. Give more, and check "
                f"that both sides of each pair have text."
            )
        self.some_rows = self._sample[:: -(-len(self._sample) // 200)]  # to show typical lengths
        # The hash of each corpus's text, by the setting that names the corpus.
        self.hashes = {"data.train": self._rows.digest} | {
            f"data.{name}": fingerprint(self._named.get(name, [])) for name in ("dev", "test")
        }

    def make_vocabulary(self) -> Vocabulary:
        log.info("Making the vocabulary.")
        sample, self._sample = self._sample, []  # frees the sample's memory afterwards
        return Vocabulary.make(sample, self._data)

    def tokenise(self, vocabulary: Vocabulary, folder: Path) -> tuple[Splits, Summary]:
        """Writes the training tokens into `folder`, and returns the other splits."""
        data, tokenizers = self._data, (vocabulary.source, vocabulary.target)
        held_out: Splits = {name: [] for name in self._held_out}
        summary = Summary(max_length=data.max_length, held_out=self._held_out)
        with contextlib.ExitStack() as stack:
            writers = [
                stack.enter_context(contextlib.closing(TokenWriter(folder / side, tokenizer.size)))
                for side, tokenizer in zip(SIDES, tokenizers, strict=True)
            ]
            rows = self._rows.read("tokenised", held_out)
            numbered = ((kept + self._rows.left_out.rows, row) for kept, row in enumerate(rows, 1))
            for chunk in _in_chunks(self._for_training(numbered, vocabulary, held_out, summary)):
                for side, sequences in enumerate(self._encode(chunk, vocabulary, summary)):
                    writers[side].write(sequences)
                    summary.unknown[side] += sum(ids.count(UNKNOWN) for ids in sequences)
        if self._rows.digest != self.hashes["data.train"]:
            raise UserError(f"{data.train} changed while it was read. Run the command again.")
        if not writers[1].lengths.any():
            raise UserError(
                f"Every pair is longer than data.max_length={data.max_length} tokens. Raise it."
            )
        splits = held_out | self._named
        for name, split in splits.items():
            if not split:
                raise UserError(f"No pair that was held out is short enough. Give data.{name}.")
            self._check_split(name, split, vocabulary, summary)
        left_out, summary.repeating = self._rows.left_out, self._rows.repeating
        summary.left_out, summary.left_out_passages = left_out.rows, left_out.passages
        summary.left_out_characters = left_out.characters
        summary.finish([writer.lengths for writer in writers], splits, vocabulary.sizes)
        return splits, summary

    @abc.abstractmethod
    def _survey(self, rows: Iterable[Pair]) -> list[Pair]:
        """Takes the first pass, and returns a sample from which a tokenizer can learn."""

    @abc.abstractmethod
    def _for_training(
        self,
        rows: Iterable[tuple[int, Pair]],
        vocabulary: Vocabulary,
        held_out: Splits,
        summary: Summary,
    ) -> Iterator[tuple[int, Pair]]:
        """Yields the rows that are trained on, and notes the others in the last two arguments."""

    @abc.abstractmethod
    def _encode(
        self, chunk: NumberedRows, vocabulary: Vocabulary, summary: Summary
    ) -> list[list[list[int]]]:
        """Returns the source's and the target's sequences of ids."""

    @abc.abstractmethod
    def _check_split(
        self, name: str, rows: list[Pair], vocabulary: Vocabulary, summary: Summary
    ) -> None:
        """Checks a dev or test set now, so that its faults show before training."""


class PairPreparation(Preparation):
    rows_class = PairRows

    def _survey(self, rows: Iterable[Pair]) -> list[Pair]:
        """Also chooses the sources that are held out. The sample lacks them."""
        lowest, sample = LowestSources(self._data), _Sample(self._data.tokenizer_sample)
        for row in filter(all, rows):
            sample.offer(row)
            if self._held_out:
                lowest.offer(self._source_key(row))
        self._split_of_source = lowest.splits(self._held_out)
        return [x for _, x in sample.pairs if self._source_key(x) not in self._split_of_source]

    def _source_key(self, row: Pair) -> str:
        """Sources that differ only in their spaces are one source, and are held out together."""
        return row.source if self._data.legacy_reading else normalise_spaces(row.source)

    def _for_training(
        self,
        rows: Iterable[tuple[int, Pair]],
        vocabulary: Vocabulary,
        held_out: Splits,
        summary: Summary,
    ) -> Iterator[tuple[int, Pair]]:
        scored_sources = {row.source for split in self._named.values() for row in split}
        # The training targets of those sources.
        trained_targets: dict[str, set[str]] = collections.defaultdict(set)
        for number, row in rows:
            if len(summary.examples) < 3:
                summary.examples.append(list(row))
            split = self._split_of_source and self._split_of_source.get(self._source_key(row))
            if not all(row):
                summary.drop("blank", number)
            elif split and _can_be_scored(row, vocabulary, self._data.max_length):
                held_out[split].append(row)
            else:
                if row.source in scored_sources:
                    trained_targets[row.source].add(row.target)
                yield number, row
        for name, pairs in self._named.items():
            has_target = [y in trained_targets[x] for x, y in pairs if x in trained_targets]
            summary.overlap[name] = [len(has_target), sum(has_target)]

    def _encode(
        self, chunk: NumberedRows, vocabulary: Vocabulary, summary: Summary
    ) -> list[list[list[int]]]:
        """Drops the pairs that are too long."""
        sides = [
            vocabulary.source.encode_all([row.source for _, row in chunk]),
            vocabulary.target.encode_all([row.target for _, row in chunk]),
        ]
        fits = np.max([list(map(len, side)) for side in sides], axis=0) <= summary.max_length
        for index in np.flatnonzero(~fits):
            summary.drop("long", chunk[index][0])
        return [list(itertools.compress(side, fits)) for side in sides]

    def _check_split(
        self, name: str, rows: list[Pair], vocabulary: Vocabulary, summary: Summary
    ) -> None:
        encode_lines(vocabulary.source, [row.source for row in rows], f"In {name}, source")
        encode_lines(vocabulary.target, [row.target for row in rows], f"In {name}, target")


class DocumentPreparation(Preparation):
    rows_class = DocumentRows

    def _survey(self, rows: Iterable[Pair]) -> list[Pair]:
        sample = _Sample(self._data.tokenizer_sample)
        for row in rows:
            for part in _SAMPLED_PART.findall(row.target):
                sample.offer(Pair("", part))
        return [row for _, row in sample.pairs]

    def _for_training(
        self,
        rows: Iterable[tuple[int, Pair]],
        vocabulary: Vocabulary,
        held_out: Splits,
        summary: Summary,
    ) -> Iterator[tuple[int, Pair]]:
        summary.overlap = {name: [0, 0] for name in self._named}
        for number, row in rows:
            summary.add_text("train", row, self._data.paragraphs)
            yield number, row

    def _encode(
        self, chunk: NumberedRows, vocabulary: Vocabulary, summary: Summary
    ) -> list[list[list[int]]]:
        """The target's sequences join into one text, with the end token between documents."""
        tokenizer, rows = vocabulary.target, [row for _, row in chunk]
        if self._data.paragraphs:
            return [[], tokenizer.encode_paragraphs([row.target for row in rows])]
        if tokenizer.normalises_spaces:
            raise UserError(
                "The parent's tokenizer normalises spaces, so set data.paragraphs=True."
            )
        sequences = tokenizer.encode_all([row.target for row in rows])
        for row, ids in zip(rows, sequences, strict=True):
            ids.pop()
            if not isinstance(row, Continued):
                ids[:0] = dict.fromkeys([END, tokenizer.start])
        return [[], sequences]

    def _check_split(
        self, name: str, rows: list[Pair], vocabulary: Vocabulary, summary: Summary
    ) -> None:
        for row in rows:
            summary.add_text(name, row, self._data.paragraphs)


def _in_chunks(rows: Iterable[tuple[int, Pair]]) -> Iterator[NumberedRows]:
    chunk, characters = [], 0
    for number, row in rows:
        chunk.append((number, row))
        characters += len(row.target)
        if len(chunk) == _CHUNK_ROWS or characters > _CHUNK_CHARACTERS:
            yield chunk
            chunk, characters = [], 0
    yield from filter(None, [chunk])


def _can_be_scored(pair: Pair, vocabulary: Vocabulary, max_length: int) -> bool:
    source, target = vocabulary.source.encode(pair.source), vocabulary.target.encode(pair.target)
    return max(len(source), len(target)) <= max(_LONGEST_HELD_OUT, max_length)


def length_ratio(source: Sequences, target: Sequences, margin: int) -> float:
    """Finds a ratio for which ratio x source + margin leaves room for nearly every target."""
    needed = np.quantile((target.lengths - margin) / source.lengths, 0.999)
    return round(max(1.2 * float(needed), 1.5), 2)


_SAMPLE_CHARACTERS = 300  # if rows are longer on average, the sample has fewer of them


class _Sample:
    """A uniform sample. Each pair draws a number, and stays while that is under a falling limit."""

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
