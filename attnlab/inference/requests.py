"""What a model is asked, as token ids, and the batches of similar length that answer it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from attnlab.batch import Batch, Rows, fill_rows, round_up
from attnlab.errors import UserError
from attnlab.models.graph import GraphDefinition

_NARROWEST = 16
_FULL_BATCH_WIDTH = 64  # wider batches have fewer rows, to keep memory in bounds


class Request(NamedTuple):
    """A prompt, a continuation, and perhaps a source. After a source, the prompt is START."""

    source: Sequence[int] | None
    prompt: Sequence[int]  # The model only reads the prompt, which has at least one token.
    continuation: Sequence[int] = ()  # The model scores these tokens, or in search must write them.

    @property
    def tokens(self) -> list[int]:
        return [*self.prompt, *self.continuation]

    @property
    def length(self) -> int:
        """The number of positions on the longer side under teacher forcing."""
        return max(len(self.source or ()), len(self.prompt) + len(self.continuation) - 1)


def batch_of(rows: Sequence[Sequence[Request]], batch_size: int, width: int) -> Batch:
    """Makes a batch for teacher forcing. A row with several requests is packed."""
    target = fill_rows([[request.tokens[1:] for request in row] for row in rows], batch_size, width)
    previous_tokens = fill_rows(
        [[request.tokens[:-1] for request in row] for row in rows], batch_size, width
    ).tokens
    source = None
    if rows[0][0].source is not None:
        source = fill_rows(
            [[request.source or () for request in row] for row in rows], batch_size, width
        )
    return Batch.of(source, target)._replace(before=previous_tokens)


def require_positions(graphs: Sequence[GraphDefinition], requests: Sequence[Request]) -> None:
    """Refuses a request that is longer than a model's table of learned positions."""
    for graph in (graph for graph in graphs if graph.max_positions):
        for source, prompt, continuation in requests:
            lengths = len(source or ()), len(prompt) + len(continuation) - 1
            needed = sum(lengths) if graph.reads_source_first else max(lengths)
            if needed > (graph.max_positions or needed):
                raise UserError(
                    f"An input has {needed:,} tokens, and the model has learned only "
                    f"{graph.max_positions:,} positions. Split it into shorter ones."
                )


class Bucket(NamedTuple):
    """A length bucket: the inputs that are run in batches of one shape."""

    indices: list[int]  # -1 for an empty row
    batch_size: int
    width: int

    def rows(self, sequences: Sequence[Sequence[int]], width: int | None = None) -> Rows:
        """Lays out the bucket's sequences, one in each row."""
        rows = [[sequences[index]] if index >= 0 else [] for index in self.indices]
        return fill_rows(rows, self.batch_size, width or self.width)

    def column(self, values: Sequence[int]) -> np.ndarray:
        """Picks the bucket's values, one for each row."""
        column = np.zeros(self.batch_size, np.int32)
        column[: len(self.indices)] = [values[index] if index >= 0 else 0 for index in self.indices]
        return column

    def batches(self) -> Iterator["Bucket"]:
        for start in range(0, len(self.indices), self.batch_size):
            yield self._replace(indices=self.indices[start : start + self.batch_size])


def bucket_by_length(lengths: dict[int, int], batch_size: int, devices: int) -> Iterator[Bucket]:
    """Sorts the indices in `lengths` into buckets, whose widths are powers of 2.

    Each width costs a compilation. So below `_FULL_BATCH_WIDTH`, a bucket joins the next wider one
    if that holds more inputs.
    """
    by_width: dict[int, list[int]] = {}
    for index in sorted(lengths, key=lengths.__getitem__):
        width = max(_NARROWEST, 1 << (lengths[index] - 1).bit_length())
        by_width.setdefault(width, []).append(index)
    for width in list(by_width):
        indices = by_width[width]
        if width < _FULL_BATCH_WIDTH and len(indices) < len(by_width.get(2 * width, ())):
            by_width[2 * width] = indices + by_width[2 * width]
            continue
        most = max(batch_size * _FULL_BATCH_WIDTH // max(width, _FULL_BATCH_WIDTH), 1)
        yield Bucket(indices, round_up(min(most, _batch_size(len(indices))), devices), width)


def batches_by_length(
    requests: Sequence[Request], batch_size: int, devices: int
) -> Iterator[Batch]:
    """Makes batches for teacher forcing, with one request in each row and in no fixed order."""
    lengths = {index: request.length for index, request in enumerate(requests)}
    for bucket in bucket_by_length(lengths, batch_size, devices):
        for indices, rows, width in bucket.batches():
            yield batch_of([[requests[index]] for index in indices], rows, width)


def _batch_size(count: int) -> int:
    """Rounds a small count up to 1, 4 or 16 rows, and a larger one down to a power of 2."""
    return next((rows for rows in (1, 4, 16) if count <= rows), 1 << (count.bit_length() - 1))
