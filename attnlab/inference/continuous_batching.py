"""Continuous batching: inputs are sorted into a few shapes, and as searches end, others begin.

The result is that of searching each input alone, which a test checks.
"""

import collections
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from attnlab.batch import Rows, fill_rows, round_up
from attnlab.inference import compiled
from attnlab.search.loop import Requests, SearchResult
from attnlab.search.options import SearchOptions

Item = TypeVar("Item")
Ids = Sequence[Sequence[int]]
_INTAKE = 8  # inputs are admitted when one row in so many is free
_ROUNDS_FOR_NARROW = 3  # in a shorter queue, a narrower encoder would not repay its compilation
_NARROWEST = 16
_FULL_BATCH_WIDTH = 64  # wider batches have fewer rows, to keep memory in bounds


class Bucket(NamedTuple):
    """A length bucket: the inputs that are run in batches of one shape."""

    indices: list[int]  # -1 for an empty row
    batch_size: int
    width: int

    def rows(self, sequences: Sequence[Sequence[int]], width: int | None = None) -> Rows:
        rows = [[sequences[index]] if index >= 0 else [] for index in self.indices]
        return fill_rows(rows, self.batch_size, width or self.width)

    def column(self, values: Sequence[int]) -> np.ndarray:
        column = np.zeros(self.batch_size, np.int32)
        column[: len(self.indices)] = [values[index] if index >= 0 else 0 for index in self.indices]
        return column

    def batches(self) -> Iterator["Bucket"]:
        for start in range(0, len(self.indices), self.batch_size):
            yield self._replace(indices=self.indices[start : start + self.batch_size])


def bucket_by_length(lengths: dict[int, int], batch_size: int, devices: int) -> Iterator[Bucket]:
    """The indices in `lengths`, by the shape of their batches.

    Widths are powers of 2. Up to `_FULL_BATCH_WIDTH`, one that fewer need than the next joins that.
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


def _batch_size(count: int) -> int:
    """1, 4 or 16 rows for so few. Else rounded down, since rows are used again."""
    return next((rows for rows in (1, 4, 16) if count <= rows), 1 << (count.bit_length() - 1))


class Queue(NamedTuple):
    """What is known of each input, by its index."""

    sources: Ids | None  # None for running text, whose prefixes are its prompts
    prefixes: Ids
    limits: Sequence[int]
    numbers: Sequence[int]

    def length(self, index: int) -> int:
        return len((self.sources or self.prefixes)[index])


def split_for_threads(bucket: Bucket, threads: int) -> list[Bucket]:
    """Parts with like lengths, as many as can each keep their rows busy."""
    parts = max(min(threads, len(bucket.indices) // (2 * bucket.batch_size)), 1)
    return [bucket._replace(indices=bucket.indices[part::parts]) for part in range(parts)]


def in_threads(jobs: Sequence[Iterator[Item]], threads: int) -> Iterator[Item]:
    """The items of all jobs, of which `threads` run at a time, each in a thread."""
    if min(threads, len(jobs)) == 1:
        yield from itertools.chain(*jobs)
        return
    waiting = collections.deque(jobs)
    with futures.ThreadPoolExecutor(threads) as executor:
        running: dict[futures.Future[Item | None], Iterator[Item]] = {}
        while waiting or running:
            while waiting and len(running) < threads:
                job = waiting.popleft()
                running[executor.submit(next, job, None)] = job
            for future in futures.wait(running, return_when=futures.FIRST_COMPLETED).done:
                job = running.pop(future)
                if (item := future.result()) is not None:
                    waiting.appendleft(job)
                    yield item


def search_bucket(
    run: Callable[..., Any],
    queue: Queue,
    bucket: Bucket,
    capacity: int,
    devices: int,
    options: SearchOptions,
    window: int | None,
    every_step: bool,
) -> Iterator[tuple[int, SearchResult, int]]:
    """For each index as it ends, or after `every_step`: the results, and its row in them.

    `run(function, *inputs, **static)` calls one of `compiled` on all devices.
    """
    batch_size = bucket.batch_size // devices
    intake = batch_size if len(bucket.indices) <= bucket.batch_size else -(-batch_size // _INTAKE)
    narrows = len(bucket.indices) >= _ROUNDS_FOR_NARROW * bucket.batch_size
    # The longest go first, so that the last rows to run are soon done.
    waiting = collections.deque(sorted(bucket.indices, key=lambda i: -queue.length(i)))
    occupants = np.full((devices, batch_size), -1)  # the sentence in each row
    pool, static = None, {"options": options, "window": window}

    def admit() -> Any:
        free = [np.flatnonzero(own < 0)[:intake] for own in occupants]
        rows, indices = np.full((devices, intake), batch_size, np.int32), np.full((devices, intake), -1)
        for slot, device in np.ndindex(intake, devices):
            if waiting and slot < len(free[device]):
                rows[device, slot], indices[device, slot] = free[device][slot], waiting.popleft()
                occupants[device, rows[device, slot]] = indices[device, slot]
        longest = max(queue.length(index) for index in indices[indices >= 0])
        width = round_up(longest, bucket.width // 4) if narrows else bucket.width
        new = Bucket(indices.ravel().tolist(), indices.size, max(width, bucket.width // 2))
        prefixes = new.rows(queue.prefixes, capacity)
        prompted = prefixes.segments.sum(axis=1, dtype=np.int32) * (queue.sources is None)
        own: Any = new.column(queue.limits), prefixes.tokens, new.column(queue.numbers), prompted
        inputs = queue.sources and new.rows(queue.sources), Requests(*own)
        started = run(compiled.start_rows, *inputs, width=bucket.width, **static)
        if pool is None and intake == batch_size:
            return started
        into = run(compiled.empty_pool, started, batch_size=batch_size) if pool is None else pool
        return run(compiled.admit_rows, into, started, rows.ravel())

    while waiting or (occupants >= 0).any():
        while waiting and (occupants < 0).sum(axis=1).max() >= intake:
            pool = admit()
        until = np.full((devices, 2), [batch_size - intake if waiting else 0, every_step], np.int32)
        pool, report = run(compiled.search_rows, pool, until, **static)
        running, results = jax.device_get(report)
        for row in np.flatnonzero((occupants.ravel() >= 0) & (~running | every_step)).tolist():
            yield int(occupants.flat[row]), results, row
        occupants.flat[~running] = -1
