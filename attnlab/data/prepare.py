"""From a config's corpora to a vocabulary, dev and test sets, and training tokens on disk."""

import collections
import contextlib
import dataclasses
import hashlib
import itertools
import logging
import random
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from attnlab.batch import UNKNOWN, in_chunks
from attnlab.data.corpora import SIDES, Corpus, corpus_files, open_corpus, read_references
from attnlab.data.pairs import Pair, fingerprint, stable_fraction
from attnlab.data.readers.tables import require_rereadable
from attnlab.data.summary import Summary
from attnlab.data.token_store import Sequences, TokenWriter
from attnlab.data.tokenizers import encode_lines
from attnlab.data.vocabulary import Vocabulary
from attnlab.errors import UserError
from attnlab.runtime.progress import Progress

log = logging.getLogger(__name__)

_CHUNK = 2048  # pairs

_LONGEST_HELD_OUT = 4096  # tokens: a stray longer pair would slow every dev score


class Preparation:
    """Two passes over the training corpus. Making one is the first, which writes nothing."""

    def __init__(self, data: ConfigDict) -> None:
        for name in ("train", "dev", "test"):
            for path in corpus_files(data[name]):
                require_rereadable(path)
        self._data = data
        self._corpus = open_corpus(data.train, data)
        others = {name: open_corpus(data[name], data) for name in ("dev", "test") if data[name]}
        for other in others.values():
            _require_same_direction(self._corpus, other)
        self._given = {name: corpus.load() for name, corpus in others.items()}
        more = (
            Pair(s, t)
            for name in data.leave_out
            for s, own in read_references(name, data)
            for t in own
        )
        scored = () if data.keep_overlap else itertools.chain(more, *self._given.values())
        self._scored, self._left_out = set(scored), 0
        wanted = ("dev", "test") if data.hold_out_test else ("dev",)
        self._held = [name for name in wanted if name not in self._given]
        self._survey = survey(self._read("pair read"), data, self._held)
        if self._left_out and not self._survey.sample:
            raise UserError(
                f"All of {data.train} is in the dev or test set too, so nothing is left to train "
                f"on. Give other pairs, or set data.keep_overlap=True."
            )
        if not self._survey.sample:
            raise UserError(
                f"{data.train} has too few complete pairs: none is left to train on. Check that "
                f"both sides have text."
            )

    @property
    def hashes(self) -> dict[str, str]:
        """Of the text, by the setting that names it."""
        given = {f"data.{name}": fingerprint(self._given.get(name, [])) for name in ("dev", "test")}
        return {"data.train": self._survey.fingerprint, **given}

    def make_vocabulary(self) -> Vocabulary:
        log.info("Making the vocabulary from %s pairs.", f"{len(self._survey.sample):,}")
        return Vocabulary.make(self._survey.sample, self._data)

    def tokenise(
        self, vocabulary: Vocabulary, folder: Path
    ) -> tuple[dict[str, list[Pair]], Summary]:
        """The second pass. Writes train's tokens into `folder`, and returns the other splits."""
        tokenizers = vocabulary.source, vocabulary.target
        splits: dict[str, list[Pair]] = {name: [] for name in self._held} | self._given
        summary = Summary(max_length=self._data.max_length, held_out=self._held)
        lengths = np.zeros((2, self._data.max_length + 1), np.int64)
        with contextlib.ExitStack() as stack:
            writers = [
                stack.enter_context(contextlib.closing(TokenWriter(folder / side, tokenizer.size)))
                for side, tokenizer in zip(SIDES, tokenizers, strict=True)
            ]
            for chunk in in_chunks(self._training_pairs(vocabulary, splits, summary), _CHUNK):
                ids = [t.encode_all([p[at] for _, p in chunk]) for at, t in enumerate(tokenizers)]
                fits = np.max([list(map(len, side)) for side in ids], axis=0) <= summary.max_length
                for index in np.flatnonzero(~fits):
                    summary.drop("long", chunk[index][0])
                for at, writer in enumerate(writers):
                    kept = [ids[at][index] for index in np.flatnonzero(fits)]
                    writer.write(kept)
                    np.add.at(lengths[at], list(map(len, kept)), 1)
                    summary.unknown[at] += sum(one.count(UNKNOWN) for one in kept)
        if not lengths.any():
            raise UserError(
                f"Every pair is longer than data.max_length={summary.max_length} tokens. Raise it."
            )
        for name, pairs in splits.items():  # a row that cannot be scored must not wait for the end
            if not pairs:
                raise UserError(f"No pair that was held out is short enough. Give data.{name}.")
            for at, side in enumerate(SIDES):
                encode_lines(tokenizers[at], [pair[at] for pair in pairs], f"In {name}, {side}")
        summary.left_out = self._left_out
        summary.finish(lengths, splits, vocabulary.sizes)
        return splits, summary

    def _training_pairs(
        self, vocabulary: Vocabulary, splits: dict[str, list[Pair]], summary: Summary
    ) -> Iterator[tuple[int, Pair]]:
        """With their numbers. Blank pairs are counted, and held-out ones go to `splits`."""
        watched = {pair.source for pairs in self._given.values() for pair in pairs}
        seen: dict[str, set[str]] = collections.defaultdict(set)
        digest = hashlib.sha256()
        for number, pair in enumerate(self._read("pair tokenised", self._survey.pairs), start=1):
            digest.update(pair.to_bytes())
            if number <= 3:
                summary.examples.append(list(pair))
            if not (pair.source and pair.target):
                summary.drop("blank", number)
            elif (split := self._survey.held_out.get(pair.source)) and _can_be_scored(
                pair, vocabulary, self._data.max_length
            ):
                splits[split].append(pair)
            else:
                if pair.source in watched:
                    seen[pair.source].add(pair.target)
                yield number, pair
        if digest.hexdigest() != self._survey.fingerprint:
            raise UserError(f"{self._data.train} changed while it was read. Run the command again.")
        for name, pairs in self._given.items():
            found = [target in seen[source] for source, target in pairs if source in seen]
            summary.overlap[name] = [len(found), sum(found)]

    def _read(self, unit: str, total: int | None = None) -> Iterator[Pair]:
        """The training corpus, without the pairs that a dev or test set has."""
        self._left_out = 0
        with contextlib.closing(Progress(unit, total)) as progress:
            for chunk in in_chunks(self._corpus, _CHUNK):
                kept = [pair for pair in chunk if pair not in self._scored]
                self._left_out += len(chunk) - len(kept)
                yield from kept
                progress.advance(len(kept))


def _require_same_direction(train: Corpus, other: Corpus) -> None:
    ours, theirs = ([label.casefold() for label in corpus.labels] for corpus in (train, other))
    if ours != theirs and ours == theirs[::-1]:
        raise UserError(
            f"{train.name} has the columns {ours}, and {other.name} has them the other way round. "
            f"Set data.source_column and data.target_column to their names."
        )


def _can_be_scored(pair: Pair, vocabulary: Vocabulary, max_length: int) -> bool:
    source, target = vocabulary.source.encode(pair.source), vocabulary.target.encode(pair.target)
    return max(len(source), len(target)) <= max(_LONGEST_HELD_OUT, max_length)


def length_ratio(source: Sequences, target: Sequences, margin: int) -> float:
    """A ratio for which ratio x source + margin leaves room for nearly every training target."""
    needed = np.quantile((target.lengths - margin) / source.lengths, 0.999)
    return round(max(1.2 * float(needed), 1.5), 2)


_SAMPLE_CHARACTERS = 300  # the mean for a pair, beyond which the sample has fewer pairs


@dataclasses.dataclass(frozen=True)
class Survey:
    fingerprint: str
    pairs: int
    held_out: dict[str, str]  # source -> "dev" or "test"
    sample: list[Pair]  # of the complete pairs that are not held out, in their order


def survey(pairs: Iterable[Pair], data: ConfigDict, hold_out: list[str]) -> Survey:
    """Takes bounded memory. The result does not depend on `seed`, so runs share a vocabulary.

    Each split in `hold_out` gets the sources with the next lowest hashes: `data.hold_out` of them,
    or a tenth of all if that is less.
    """
    digest, count = hashlib.sha256(), 0
    lowest, sample = _LowestSources(10 * data.hold_out), _Sample(data.tokenizer_sample)
    for pair in pairs:
        count += 1
        digest.update(pair.to_bytes())
        if pair.source and pair.target:
            sample.offer(pair)
            if hold_out:
                lowest.offer(pair.source)
    sources = lowest.sorted()
    each = max(len(sources) // 10, 1)
    held = {s: name for i, name in enumerate(hold_out) for s in sources[i * each : (i + 1) * each]}
    kept = [pair for _, pair in sample.pairs if pair.source not in held]
    return Survey(digest.hexdigest(), count, held, kept)


class _LowestSources:
    """The `count` different sources with the lowest hashes."""

    def __init__(self, count: int) -> None:
        self._count, self._limit = count, 1.0
        self._found: set[tuple[float, str]] = set()

    def offer(self, source: str) -> None:
        if (fraction := stable_fraction(source)) <= self._limit:
            self._found.add((fraction, source))
        if len(self._found) > 2 * self._count:
            kept = sorted(self._found)[: self._count]
            self._found, self._limit = set(kept), kept[-1][0]

    def sorted(self) -> list[str]:
        return [source for _, source in sorted(self._found)[: self._count]]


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
