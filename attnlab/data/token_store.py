"""Tokenised text on disk, which training maps into memory instead of loading."""

import dataclasses
import itertools
import mmap
from collections.abc import Sequence
from pathlib import Path

import numpy as np


@dataclasses.dataclass(frozen=True)
class Sequences:
    """Sequences of token ids, end to end. Number i is `tokens[offsets[i]:offsets[i + 1]]`."""

    tokens: np.ndarray
    offsets: np.ndarray

    @classmethod
    def of(cls, sequences: Sequence[Sequence[int]]) -> "Sequences":
        tokens = np.fromiter(itertools.chain.from_iterable(sequences), np.int32)
        return cls(tokens, np.cumsum([0, *map(len, sequences)]))

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    def release(self) -> None:
        """Drops the pages that were read from a file from this process's memory."""

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        return self.tokens[self.offsets[index] : self.offsets[index + 1]]


@dataclasses.dataclass(frozen=True)
class Selection(Sequences):
    """Some of the sequences of `whole`, without a copy."""

    whole: Sequences
    chosen: np.ndarray

    @classmethod
    def among(cls, whole: Sequences, chosen: np.ndarray) -> "Selection":
        return cls(whole.tokens, np.pad(whole.lengths[chosen].cumsum(), (1, 0)), whole, chosen)

    def release(self) -> None:
        self.whole.release()

    def __getitem__(self, index: int) -> np.ndarray:
        return self.whole[self.chosen[index]]


_LENGTH = np.dtype("<u2")
MAX_SEQUENCE = np.iinfo(_LENGTH).max


def _token_type(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 1 << 16 else "<u4")


def _paths(stem: Path) -> tuple[Path, Path]:
    return stem.with_suffix(".tokens"), stem.with_suffix(".lengths")


class TokenWriter:
    """Writes STEM.tokens, all sequences end to end, and STEM.lengths."""

    def __init__(self, stem: Path, vocab_size: int) -> None:
        stem.parent.mkdir(parents=True, exist_ok=True)
        self._type = _token_type(vocab_size)
        self._tokens, self._lengths = (path.open("wb") for path in _paths(stem))
        self.lengths = np.zeros(MAX_SEQUENCE + 1, np.int64)  # how often each was written

    def write(self, sequences: Sequence[Sequence[int]]) -> None:
        """Appends sequences. A document longer than MAX_SEQUENCE is written as several."""
        self._tokens.write(np.fromiter(itertools.chain.from_iterable(sequences), self._type).data)
        rests = (rest for sequence in sequences for rest in range(len(sequence), 0, -MAX_SEQUENCE))
        lengths = np.fromiter((min(rest, MAX_SEQUENCE) for rest in rests), _LENGTH)
        self._lengths.write(lengths.data)
        np.add.at(self.lengths, lengths, 1)

    def close(self) -> None:
        with self._tokens, self._lengths:
            pass


@dataclasses.dataclass(frozen=True)
class _MappedSequences(Sequences):
    mapping: mmap.mmap

    def release(self) -> None:
        self.mapping.madvise(mmap.MADV_DONTNEED)


def map_tokens(stem: Path, vocab_size: int, count: int) -> Sequences | None:
    """Maps stored tokens into memory. Returns None unless they are exactly `count` sequences."""
    if not count:
        return Sequences.of([])
    tokens_path, lengths_path = _paths(stem)
    try:
        lengths = np.fromfile(lengths_path, _LENGTH)
        with tokens_path.open("rb") as file:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        tokens = np.frombuffer(mapping, _token_type(vocab_size))
    except (OSError, ValueError):
        return None
    offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    whole = len(lengths) == count and offsets[-1] == len(tokens)
    return _MappedSequences(tokens, offsets, mapping) if whole else None
