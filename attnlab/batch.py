"""The batch that `data` makes and `models` read, and the token ids that all vocabularies share."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

Item = TypeVar("Item")
# A NumPy array on the host, and a JAX array inside a compiled function. `data` imports no JAX.
BatchArray = Any

# These ids are the same in every vocabulary.
PAD, END, UNKNOWN = 0, 1, 2
START = PAD  # what a decoder reads before a target's first token


class Rows(NamedTuple):
    """One side of a batch: three int32 arrays of shape (batch, length), padded with 0."""

    tokens: BatchArray
    segments: BatchArray  # 1, 2, ... for the sentences of a row
    positions: BatchArray  # from 0 in each sentence


class Batch(NamedTuple):
    """The examples of one step, row by row. A language model's batch has no source."""

    source: Rows | None
    target: Rows
    weights: BatchArray  # (batch, length), float32: each target token's weight in the loss
    # What a sequence's first position reads: START, or in a text the token before it. It is
    # (batch,), or (batch, length) if the sequences of a row differ in it.
    before: BatchArray
    continues: BatchArray  # (batch,): whether a recurrent state goes on from the last batch

    @classmethod
    def of(cls, source: Rows | None, target: Rows) -> "Batch":
        """Makes a batch whose rows all start afresh, and whose real tokens have weight 1."""
        rows, weights = len(target.tokens), (target.segments != 0).astype(np.float32)
        return cls(source, target, weights, np.full(rows, START, np.int32), np.zeros(rows, bool))


def fill_rows(
    rows: Sequence[Sequence[Sequence[int] | np.ndarray]], batch_size: int, width: int
) -> Rows:
    """Lays out rows, each a list of token sequences, and adds empty ones up to `batch_size`."""
    tokens, segments, positions = np.zeros((3, batch_size, width), np.int32)
    for index, row in enumerate(rows):
        start = 0
        for segment, sequence in enumerate(row, start=1):
            end = start + len(sequence)
            tokens[index, start:end] = sequence
            segments[index, start:end] = segment
            positions[index, start:end] = np.arange(len(sequence))
            start = end
    return Rows(tokens, segments, positions)


def round_up(number: float, multiple: int) -> int:
    return int(-(-number // multiple) * multiple)


def in_chunks(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    remaining = iter(items)
    while chunk := list(itertools.islice(remaining, size)):
        yield chunk


def text_batch(windows: Sequence[Sequence[int]], batch_size: int, width: int) -> Batch:
    """Puts a stretch of text in each row. Its first token is only read, and not predicted."""
    batch = Batch.of(None, fill_rows([[window[1:]] for window in windows], batch_size, width))
    batch.before[: len(windows)] = [window[0] for window in windows]
    return batch


def power_of_2(least: int) -> int:
    """The smallest power of 2 that is at least this number."""
    return 1 << max(least - 1, 0).bit_length()
