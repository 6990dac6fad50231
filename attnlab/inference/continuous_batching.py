"""Continuous batching: inputs are sorted into a few shapes, and as searches end, others begin.

The result is that of searching each input alone, which a test checks.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from ml_collections import ConfigDict

from attnlab.batch import power_of_2, round_up
from attnlab.config.settings import MAX_TOKENS
from attnlab.inference import compiled
from attnlab.inference.compiled import TO_SAVE_MEMORY, Compiled, DecodeState
from attnlab.inference.requests import Bucket, Request, bucket_by_length, require_positions
from attnlab.runtime.devices import memory_errors
from attnlab.search.loop import Requests, SearchResult
from attnlab.search.options import SearchOptions

Ids = Sequence[Sequence[int]]
Item = TypeVar("Item")

_INTAKE = 8  # new inputs are admitted as soon as one row in eight is free
# A large model's encoder is also compiled for narrower inputs, if they fill this many batches.
_ROUNDS_FOR_NARROW = 3
_FIRST_RATIO = 1.5  # the first KV cache's capacity, as a multiple of the source's length
_LARGE_MODEL = 2e7  # parameters
_SMALLEST_TEXT = 128  # a language model's KV cache has room for at least this many tokens


class TokenHypothesis(NamedTuple):
    ids: list[int]
    token_log_probs: list[float]
    log_prob: float
    score: float
    finished: bool


class Queue(NamedTuple):
    """The inputs of a search. Each field has an entry for each input."""

    sources: Ids | None  # None for a language model, whose prefixes are its prompts
    prefixes: Ids
    limits: Sequence[int]  # the most tokens that each output may have
    numbers: Sequence[int]  # these are folded into the seed of sampling

    def length(self, index: int) -> int:
        return len((self.sources or self.prefixes)[index])


def search(
    model: Compiled,
    requests: Sequence[Request],
    options: SearchOptions,
    settings: ConfigDict,
    *,
    numbers: Sequence[int] | None = None,
    expected: Sequence[int] | None = None,
    window: int | None = None,
    on_progress: Callable[[int], object] | None = None,
    on_step: Callable[[TokenHypothesis], object] | None = None,
) -> list[list[TokenHypothesis]]:
    """Finds the n best outputs for each request. A prompt gets `options.max_length` tokens.

    Args:
        settings: the config's section `search`.
        numbers: a number for each request, which fixes its samples together with the seed.
        expected: the lengths of the references. The usual limit is raised to cover them.
        window: the model never sees more tokens than that.
        on_step: is given each row's best hypothesis so far, after every step.
    """

    def limit(source: int, forced: int, expected: int = 0) -> int:
        usual = max(math.ceil(settings.length_ratio * source), expected) + settings.length_margin
        asked = options.max_length or min(max(forced, options.min_length) + usual, MAX_TOKENS)
        bounds = [graph.longest_output(source) for graph in model.graphs]
        for graph in model.graphs:
            if graph.max_positions:  # without an encoder, the source uses up positions too
                bounds.append(graph.max_positions - (0 if graph.has_encoder else source))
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
    if sources := [request.source for request in requests if request.source]:
        require_positions(model.graphs, requests)
        forced = [request.continuation for request in requests]
        lengths = map(len, sources), map(len, forced), expected or itertools.repeat(0)
        queue = Queue(sources, forced, list(map(limit, *lengths)), numbers)
    else:
        limits = [len(request.prompt) + options.max_length for request in requests]
        queue = Queue(None, [request.prompt for request in requests], limits, numbers)
        options = dataclasses.replace(options, max_length=0)  # another length then compiles nothing
    rows, devices = model.given_batch_size or _usual_rows(model, options.width), model.mesh.size
    # XLA leaves a CPU's cores idle between a step's many small operations, which a second search
    # fills.
    threads = 2 if _is_large_for_a_cpu(model) and devices == 1 else 1
    n_bests: list[list[TokenHypothesis]] = [[] for _ in requests]
    for intervened, indices in model.by_intervention(len(requests)):
        # A step costs in proportion to the KV cache's capacity, and few outputs come near their
        # limit. So rows are searched in a small cache, and those that outgrow it in a larger one.
        waiting, ratio = {index: queue.length(index) for index in indices}, _FIRST_RATIO
        while waiting:
            jobs = [
                search_bucket(
                    intervened,
                    queue,
                    part,
                    capacity(bucket, ratio),
                    devices,
                    options,
                    window,
                    bool(on_step),
                )
                for bucket in bucket_by_length(waiting, rows, devices)
                for part in _parts(bucket, threads)
            ]
            with memory_errors(TO_SAVE_MEMORY):
                for index, result, row in _side_by_side(jobs[::-1], threads):
                    start = 0 if sources else waiting[index]
                    if on_step:
                        on_step(_hypotheses(result, row, start)[0])
                    if result.complete[row]:
                        n_bests[index] = _hypotheses(result, row, start)
                        del waiting[index]
                        if on_progress:
                            on_progress(1)
            ratio *= 4
    return n_bests


def _parts(bucket: Bucket, most: int) -> list[Bucket]:
    """Deals a bucket's inputs out to at most `most` searches, as long as each has enough work."""
    count = max(min(most, len(bucket.indices) // (2 * bucket.batch_size)), 1)
    return [bucket._replace(indices=bucket.indices[offset::count]) for offset in range(count)]


def _side_by_side(jobs: Sequence[Iterator[Item]], threads: int) -> Iterator[Item]:
    """Yields the items of all jobs, running `threads` of the jobs at a time."""
    if min(threads, len(jobs)) == 1:
        yield from itertools.chain(*jobs)
        return
    waiting, running = collections.deque(jobs), dict[futures.Future, Iterator[Item]]()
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


def _is_large(model: Compiled) -> bool:
    return sum(graph.parameter_count for graph in model.graphs) > _LARGE_MODEL


def _is_large_for_a_cpu(model: Compiled) -> bool:
    return _is_large(model) and jax.default_backend() == "cpu"


def _usual_rows(model: Compiled, width: int) -> int:
    """A large model keeps a CPU busy with few hypotheses, and more would only cost memory."""
    if _is_large_for_a_cpu(model):
        return max(model.batch_size // width, 1)
    return model.batch_size * (2 if width == 1 else 1)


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
    model: Compiled,
    queue: Queue,
    bucket: Bucket,
    capacity: int,
    devices: int,
    options: SearchOptions,
    window: int | None,
    every_step: bool,
) -> Iterator[tuple[int, SearchResult, int]]:
    """Searches one bucket, and refills rows as their searches end.

    It yields an input's index, the batch's results and the input's row in them. It does so when the
    input's search has ended, or with `every_step` after each step.
    """
    batch_size = bucket.batch_size // devices
    intake = batch_size if len(bucket.indices) <= bucket.batch_size else -(-batch_size // _INTAKE)
    narrows = _is_large(model) and len(bucket.indices) >= _ROUNDS_FOR_NARROW * bucket.batch_size
    # The longest go first, so that the last rows to run are soon done.
    waiting = collections.deque(sorted(bucket.indices, key=lambda i: -queue.length(i)))
    occupants = np.full((devices, batch_size), -1)  # the sentence in each row
    decoding, static = None, {"options": options, "window": window}

    def admit() -> DecodeState:
        free = [np.flatnonzero(device_rows < 0)[:intake] for device_rows in occupants]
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
        columns = new.column(queue.limits), prefixes.tokens, new.column(queue.numbers), prompted
        inputs = queue.sources and new.rows(queue.sources), Requests._make(columns)
        started = model(compiled.start_rows, *inputs, width=bucket.width, **static)
        if decoding is None and intake == batch_size:
            return started
        into = (
            model(compiled.empty_state, started, batch_size=batch_size)
            if decoding is None
            else decoding
        )
        return model(compiled.admit_rows, into, started, rows.ravel())

    while waiting or (occupants >= 0).any():
        while waiting and (occupants < 0).sum(axis=1).max() >= intake:
            decoding = admit()
        until = np.full((devices, 2), [batch_size - intake if waiting else 0, every_step], np.int32)
        decoding, report = model(compiled.search_rows, decoding, until, **static)
        running, results = jax.device_get(report)
        for row in np.flatnonzero((occupants.ravel() >= 0) & (~running | every_step)).tolist():
            yield int(occupants.flat[row]), results, row
        occupants.flat[~running] = -1
