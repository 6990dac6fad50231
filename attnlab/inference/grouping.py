"""Sorts inputs by length into batches of a few shapes, so that few programs are compiled."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from attnlab.data.batches import Rows, fill_rows, round_up

_NARROWEST = 16
_FULL_BATCH_WIDTH = 64  # wider batches have fewer rows, to keep memory in bounds


class Group(NamedTuple):
    indices: list[int]
    height: int
    width: int

    def rows(self, sequences: Sequence[Sequence[int]], width: int | None = None) -> Rows:
        return fill_rows([[sequences[i]] for i in self.indices], self.height, width or self.width)

    def column(self, values: Sequence[int]) -> np.ndarray:
        column = np.zeros(self.height, np.int32)
        column[: len(self.indices)] = [values[index] for index in self.indices]
        return column


def group_by_length(lengths: dict[int, int], batch_size: int, devices: int) -> Iterator[Group]:
    """Batches of the indices in `lengths`. Widths are powers of 2, and small heights of 4."""
    by_width: dict[int, list[int]] = {}
    for index in sorted(lengths, key=lengths.__getitem__):
        width = max(_NARROWEST, 1 << (lengths[index] - 1).bit_length())
        by_width.setdefault(width, []).append(index)
    for width, indices in by_width.items():
        most = max(batch_size * _FULL_BATCH_WIDTH // max(width, _FULL_BATCH_WIDTH), 1)
        enough = 1 << round_up((len(indices) - 1).bit_length(), 2)
        height = round_up(min(most, enough), devices)
        for start in range(0, len(indices), height):
            yield Group(indices[start : start + height], height, width)
