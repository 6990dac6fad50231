"""Continuous batching: inputs are sorted into a few shapes, and as searches end, others begin.

The result is that of searching each input alone, which a test checks.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import Any, NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from attnlab.batch import power_of_2, round_up
from attnlab.config.settings import MAX_TOKENS
from attnlab.inference import compiled
from attnlab.inference.compiled import TO_SAVE_MEMORY, Compiled
from attnlab.inference.requests import Bucket, Request, bucket_by_length, require_positions
from attnlab.runtime.devices import memory_errors
from attnlab.search.loop import Requests, SearchResult
from attnlab.search.options import SearchOptions

Ids = Sequence[Sequence[int]]

_INTAKE = 8  # inputs are admitted when one row in so many is free
_ROUNDS_FOR_NARROW = 3  # in a shorter queue, a narrower encoder would not repay its compilation
_FIRST_RATIO = 1.5  # of the first KV cache's capacity to the source's length
_LARGE_MODEL = 2e7  # parameters
_SMALLEST_TEXT = 128  # tokens that a language model's search has room for


class TokenHypothesis(NamedTuple):
    ids: list[int]
    token_log_probs: list[float]
    log_prob: float
    score: float
    finished: bool


class Queue(NamedTuple):
    """What is known of each input, by its index."""

    sources: Ids | None  # None for a language model, whose prefixes are its prompts
    prefixes: Ids
    limits: Sequence[int]
    numbers: Sequence[int]

    def length(self, index: int) -> int:
        return len((self.sources or self.prefixes)[index])


def search(
    run: Compiled,
    requests: Sequence[Request],
    options: SearchOptions,
    settings: ConfigDict,
    *,
    numbers: Sequence[int] | None = None,
    expected: Sequence[int] | None = None,
    window: int | None = None,
    on_progress: Callable[[int], Any] | None = None,
    on_step: Callable[[TokenHypothesis], Any] | None = None,
) -> list[list[TokenHypothesis]]:
    """The n best for each request. Without a source, up to `options.max_length` tokens follow.

    Args:
        settings: the config's section `search`.
        numbers: with its number, the seed fixes a request's samples.
        expected: lengths of output that the usual limit is raised to cover.
        window: the model never sees more tokens than that.
        on_step: is given each row's best hypothesis so far, after every step.
    """

    def limit(source: int, forced: int, expected: int = 0) -> int:
        usual = max(math.ceil(settings.length_ratio * source), expected) + settings.length_margin
        asked = options.max_length or min(max(forced, options.min_length) + usual, MAX_TOKENS)
        bounds = [graph.longest_output(source) for graph in run.graphs]
        bounds += [
            one.max_positions and one.max_positions - source * (not one.has_encoder)
            for one in run.graphs
        ]
        return min([asked, *(max(bound, forced, 1) for bound in bounds if bound is not None)])

    def capacity(bucket: Bucket, ratio: float) -> int:
        longest = max(queue.limits[index] for index in bucket.indices)
        if queue.sources is None:
            return power_of_2(max(_SMALLEST_TEXT, longest))
        forced = max(len(queue.prefixes[index]) for index in bucket.indices)
        forced = forced and power_of_2(forced)
        full = max(limit(bucket.width, forced), forced, longest)
        small = max(forced, options.min_length) + int(ratio * bucket.width) + 8
        return full if full <= 1.25 * small else small

    numbers = numbers or range(len(requests))
    if sources := [one.source for one in requests if one.source]:
        require_positions(run.graphs, requests)
        forced = [one.continuation for one in requests]
        lengths = map(len, sources), map(len, forced), expected or itertools.repeat(0)
        queue = Queue(sources, forced, list(map(limit, *lengths)), numbers)
    else:
        limits = [len(one.prompt) + options.max_length for one in requests]
        queue = Queue(None, [one.prompt for one in requests], limits, numbers)
        options = dataclasses.replace(options, max_length=0)  # so that it needs no compilation
    rows, devices = run.given_batch_size or _usual_rows(run, options.width), run.mesh.size
    # XLA leaves a CPU's cores idle between a step's many small operations, which a second search
    # fills.
    threads = 2 if _is_large_for_a_cpu(run) and devices == 1 else 1
    found: list[list[TokenHypothesis]] = [[] for _ in requests]
    for own, indices in run.groups(len(requests)):
        # A step costs in proportion to the KV cache's capacity, and few outputs come near their
        # limit. So rows are searched in a small cache, and those that outgrow it in a larger one.
        waiting, ratio = {index: queue.length(index) for index in indices}, _FIRST_RATIO
        while waiting:
            jobs = [
                search_bucket(
                    own, queue, part, capacity(x, ratio), devices, options, window, bool(on_step)
                )
                for x in bucket_by_length(waiting, rows, devices)
                for part in _parts(x, threads)
            ]
            with memory_errors(TO_SAVE_MEMORY):
                for index, result, row in _side_by_side(jobs[::-1], threads):
                    start = 0 if sources else waiting[index]
                    if on_step:
                        on_step(_hypotheses(result, row, start)[0])
                    if result.complete[row]:
                        found[index] = _hypotheses(result, row, start)
                        del waiting[index]
                        if on_progress:
                            on_progress(1)
            ratio *= 4
    return found


def _parts(bucket: Bucket, most: int) -> list[Bucket]:
    """With like lengths, and as many as can each keep their rows busy."""
    count = max(min(most, len(bucket.indices) // (2 * bucket.batch_size)), 1)
    return [bucket._replace(indices=bucket.indices[at::count]) for at in range(count)]


def _side_by_side(jobs: Sequence[Iterator[Any]], threads: int) -> Iterator[Any]:
    """The items of all jobs, of which so many run at a time."""
    if min(threads, len(jobs)) == 1:
        yield from itertools.chain(*jobs)
        return
    waiting, running = collections.deque(jobs), dict[futures.Future[Any], Iterator[Any]]()
    with futures.ThreadPoolExecutor(threads) as executor:
        while waiting or running:
            while waiting and len(running) < threads:
                job = waiting.popleft()
                running[executor.submit(next, job, None)] = job
            for future in futures.wait(running, return_when=futures.FIRST_COMPLETED).done:
                job = running.pop(future)
                if (item := future.result()) is not None:
                    waiting.appendleft(job)
                    yield item


def _is_large_for_a_cpu(run: Compiled) -> bool:
    size = sum(one.parameter_count for one in run.graphs)
    return size > _LARGE_MODEL and jax.default_backend() == "cpu"


def _usual_rows(run: Compiled, width: int) -> int:
    """A large model keeps a CPU busy with few hypotheses, and more would only cost memory."""
    if _is_large_for_a_cpu(run):
        return max(run.batch_size // width, 1)
    return run.batch_size * (2 if width == 1 else 1)


def _hypotheses(result: SearchResult, row: int, start: int) -> list[TokenHypothesis]:
    best = result.best
    return [
        TokenHypothesis(
            best.tokens[row, rank, start : start + length].tolist(),
            best.token_log_probs[row, rank, start : start + length].tolist(),
            float(best.log_probs[row, rank]),
            float(result.scores[row, rank]),
            bool(best.finished[row, rank]),
        )
        for rank, length in enumerate(best.lengths[row].tolist())
        if best.log_probs[row, rank] != -np.inf
    ]


def search_bucket(
    run: Compiled,
    queue: Queue,
    bucket: Bucket,
    capacity: int,
    devices: int,
    options: SearchOptions,
    window: int | None,
    every_step: bool,
) -> Iterator[tuple[int, SearchResult, int]]:
    """For each index as it ends, or after `every_step`: the results, and its row in them."""
    batch_size = bucket.batch_size // devices
    intake = batch_size if len(bucket.indices) <= bucket.batch_size else -(-batch_size // _INTAKE)
    read = len(bucket.indices) * bucket.width
    narrows = len(bucket.indices) >= _ROUNDS_FOR_NARROW * bucket.batch_size
    narrows &= not run.is_little(read / 6)
    # A step also reads all of a hypothesis's state, and so counts double.
    stepping = run.for_tokens(2 * options.width * sum(queue.limits[i] for i in bucket.indices))
    run = run.for_tokens(read)
    # The longest go first, so that the last rows to run are soon done.
    waiting = collections.deque(sorted(bucket.indices, key=lambda i: -queue.length(i)))
    occupants = np.full((devices, batch_size), -1)  # the sentence in each row
    decoding, static = None, {"options": options, "window": window}

    def admit() -> Any:
        free = [np.flatnonzero(own < 0)[:intake] for own in occupants]
        rows, indices = (
            np.full((devices, intake), batch_size, np.int32),
            np.full((devices, intake), -1),
        )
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
        if decoding is None and intake == batch_size:
            return started
        into = (
            run(compiled.empty_state, started, batch_size=batch_size)
            if decoding is None
            else decoding
        )
        return run(compiled.admit_rows, into, started, rows.ravel())

    while waiting or (occupants >= 0).any():
        while waiting and (occupants < 0).sum(axis=1).max() >= intake:
            decoding = admit()
        until = np.full((devices, 2), [batch_size - intake if waiting else 0, every_step], np.int32)
        decoding, report = stepping(compiled.search_rows, decoding, until, **static)
        running, results = jax.device_get(report)
        for row in np.flatnonzero((occupants.ravel() >= 0) & (~running | every_step)).tolist():
            yield int(occupants.flat[row]), results, row
        occupants.flat[~running] = -1
