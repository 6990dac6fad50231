"""Training batches: packed pairs, length buckets, or windows of text.

Their order depends only on the seed, the epoch and the lengths, not on the number of devices.
"""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypedDict, TypeVar

import numpy as np

from attnlab.batch import Batch, fill_rows, round_up, text_batch
from attnlab.config.settings import SETTINGS
from attnlab.data.token_store import Sequences

MAX_BUCKETS = SETTINGS["train.buckets"].default


class BatchLayout(TypedDict):
    """The arguments that both batchers take. `Batcher` explains them."""

    batch_tokens: int
    seed: int
    row_multiple: int
    host: int
    hosts: int


class Cursor(NamedTuple):
    """Where the next batch comes from."""

    epoch: int = 0
    batch: int = 0


class PlannedBatch(NamedTuple):
    shape: int  # an index into the batcher's widths
    pairs: np.ndarray  # indices into the corpus, row by row
    row_sizes: np.ndarray  # how many of them each row holds


class Batcher:
    """Cuts a corpus into batches of about `batch_tokens` tokens, in a few fixed shapes.

    Empty rows pad each batch to a multiple of `row_multiple`, which leaves the plan as it is: a
    run sees the same pairs on any number of devices. If several `hosts` share each batch, this
    `host` gets its slice of the rows, and reads no other tokens. `token_weights` has the loss
    weight of each target id.
    """

    def __init__(
        self,
        source: Sequences,
        target: Sequences,
        *,
        batch_tokens: int,
        packed: bool,
        seed: int,
        row_multiple: int = 1,
        host: int = 0,
        hosts: int = 1,
        token_weights: np.ndarray | None = None,
        buckets: int = MAX_BUCKETS,
    ) -> None:
        self._sides, self._token_weights = (source, target), token_weights
        self._lengths = np.stack([source.lengths, target.lengths], axis=1, dtype=np.int32)
        self._packed, self._seed, self._row_multiple = packed, seed, math.lcm(row_multiple, hosts)
        self._host, self._hosts, self._longest_source = host, hosts, math.inf
        self._latest_plan: tuple[int, list[PlannedBatch]] = -1, []
        widths = packed_widths if packed else functools.partial(bucket_widths, most=buckets)
        self.widths = widths(self._lengths, batch_tokens)
        # Each pair goes to the narrowest shape that holds it.
        shape = (self._lengths[:, None] <= self.widths).all(axis=2).argmax(axis=1)
        self._members = [np.flatnonzero(shape == index) for index in range(len(self.widths))]
        self._batch_sizes = [
            self._batch_size(members, width, max(1, round(batch_tokens / width.max())))
            for members, width in zip(self._members, self.widths, strict=True)
        ]

    def limit_sources(self, longest: int) -> None:
        """Leaves out the pairs with a longer source, end token aside. The shapes stay the same."""
        self._longest_source, self._latest_plan = longest + 1, (-1, [])

    def _batch_size(self, members: np.ndarray, width: np.ndarray, most: int) -> int:
        """Chooses the number of rows, so that a batch is never much larger than the corpus."""
        if not (pairs := len(members)):
            return 1
        if not self._packed:  # a bucket is cut into equal, full batches
            return -(-pairs // -(-pairs // most))
        if (self._lengths[members].sum(axis=0) / width).max() > most:
            return min(most, pairs)
        rows = int(pack(self._lengths[members], width).max()) + 1
        return min(most, pairs, rows + rows // 20 + 1)  # another order may pack a little worse

    def plan(self, epoch: int) -> list[PlannedBatch]:
        """Plans an epoch's batches, which hold every pair exactly once."""
        if self._latest_plan[0] != epoch:
            self._latest_plan = epoch, self._make_plan(epoch)
        return self._latest_plan[1]

    def _make_plan(self, epoch: int) -> list[PlannedBatch]:
        random = np.random.default_rng([self._seed, epoch])
        batches = []
        for shape, all_members in enumerate(self._members):
            members = all_members[self._lengths[all_members, 0] <= self._longest_source]
            if not len(members):
                continue
            pairs = random.permutation(members)
            rows = np.arange(len(pairs))
            if self._packed:
                rows = pack(self._lengths[pairs], self.widths[shape])
                rows = random.permutation(rows.max() + 1)[rows]  # packing sorts them by length
            pairs, sizes = pairs[np.argsort(rows, kind="stable")], np.bincount(rows)
            row_sizes = np.array_split(sizes, -(-len(sizes) // self._batch_sizes[shape]))
            ends = np.cumsum([part.sum() for part in row_sizes])
            parts = zip(np.split(pairs, ends[:-1]), row_sizes, strict=True)
            batches += [PlannedBatch(shape, *part) for part in parts]
        return [batches[index] for index in random.permutation(len(batches))]

    def make(self, planned: PlannedBatch) -> Batch:
        rows = np.split(planned.pairs, np.cumsum(planned.row_sizes)[:-1])
        batch_size = round_up(self._batch_sizes[planned.shape], self._row_multiple) // self._hosts
        rows = rows[self._host * batch_size : (self._host + 1) * batch_size]
        batch = Batch.of(
            *(
                fill_rows([[side[pair] for pair in row] for row in rows], batch_size, width)
                for side, width in zip(self._sides, self.widths[planned.shape], strict=True)
            )
        )
        if self._token_weights is None:
            return batch
        return batch._replace(weights=batch.weights * self._token_weights[batch.target.tokens])

    def batches(self, start: Cursor) -> Iterator[tuple[Batch, Cursor]]:
        """Yields batches without end, each with the cursor from which to resume after it."""
        for epoch in itertools.count(start.epoch):
            plan = self.plan(epoch)
            for index in range(start.batch if epoch == start.epoch else 0, len(plan)):
                yield self.make(plan[index]), Cursor(epoch, index + 1)
                for side in self._sides:
                    side.release()

    def describe(self, epoch: int) -> str:
        source, target = self.fill(epoch)
        shapes = "1 shape" if len(self.widths) == 1 else f"{len(self.widths)} shapes"
        return (
            f"{len(self.plan(epoch))} an epoch, {'packed' if self._packed else 'bucketed'}, "
            f"{shapes}; real tokens: {source:.1%} source, {target:.1%} target"
        )

    def fill(self, epoch: int = 0) -> tuple[float, float]:
        """The share of real tokens in an epoch's batches: source, then target."""
        batch_sizes = [round_up(batch_size, self._row_multiple) for batch_size in self._batch_sizes]
        slots = sum(
            batch_sizes[batch.shape] * self.widths[batch.shape] for batch in self.plan(epoch)
        )
        source, target = self._lengths.sum(axis=0) / slots
        return float(source), float(target)


_ENOUGH_FILL = 0.9
_GRID = 40  # widths considered on each side


def bucket_widths(lengths: np.ndarray, batch_tokens: int, most: int = MAX_BUCKETS) -> np.ndarray:
    """Chooses the buckets' (source, target) widths, narrowest first, to leave little padding.

    It adds the bucket that saves most, and then moves each bucket to its best place given the rest.
    """
    grids = [_grid(side) for side in lengths.T]
    source, target = (np.searchsorted(g, side) for g, side in zip(grids, lengths.T, strict=True))
    cells = np.stack(np.meshgrid(*grids, indexing="ij"), axis=-1).reshape(-1, 2)
    counts = np.bincount(source * len(grids[1]) + target, minlength=len(cells))
    used, counts = cells[counts > 0], counts[counts > 0]
    # cost[bucket, cell]: the slots that the cell's pairs take up in that bucket.
    fits = (used[None] <= cells[:, None]).all(axis=2)
    cost = np.where(fits, cells.sum(axis=1)[:, None] * counts, np.inf)

    def best_beside(others: list[int]) -> tuple[int, float]:
        totals = np.minimum(cost, cost[others].min(axis=0)).sum(axis=1)
        return int(totals.argmin()), totals.min()

    chosen = [len(cells) - 1]  # holds the longest pair
    total = cost[chosen].sum()
    while len(chosen) < most and lengths.sum() < _ENOUGH_FILL * total:
        bucket, new_total = best_beside(chosen)
        if total - new_total < 2 * batch_tokens:  # its last, part-filled batch would eat the gain
            break
        chosen.append(bucket)
        for index in [*range(1, len(chosen))] * 2:
            chosen[index], total = best_beside(chosen[:index] + chosen[index + 1 :])
    return np.array(sorted(cells[chosen].tolist(), key=sum))


def _grid(lengths: np.ndarray) -> np.ndarray:
    """Lists the lengths that occur. If there are many, it thins them out evenly on a log scale."""
    distinct = np.unique(lengths)
    if len(distinct) <= _GRID:
        return distinct
    wanted = np.geomspace(distinct[0], distinct[-1], _GRID).round()
    return np.unique(distinct[np.searchsorted(distinct, wanted)])


_PAIRS_PER_ROW = 4  # fewer pairs fill a row badly, and more make quadratic attention slow
_WIDEST_USUAL_ROW = 512
_CHUNK = 512  # pairs that are packed together


def packed_widths(lengths: np.ndarray, batch_tokens: int) -> np.ndarray:
    """Chooses a (source, target) row width, and a second one if some pairs are far longer.

    `lengths` has the shape (pairs, 2). The widths keep the corpus's ratio of source to target
    tokens, so that both sides fill up together.
    """
    mean, longest = lengths.mean(axis=0), lengths.max(axis=0)
    longer = min(round_up(_PAIRS_PER_ROW * mean.max(), 8), _WIDEST_USUAL_ROW, batch_tokens)
    usual = np.array([round_up(max(round(longer * side / mean.max()), 1), 2) for side in mean])
    widest = np.maximum(usual, [round_up(side, 2) for side in longest])
    return np.array([widest] if (widest <= 1.5 * usual).all() else [usual, widest])


def pack(lengths: np.ndarray, width: np.ndarray) -> np.ndarray:
    """Assigns each pair a row, numbered from 0, by first-fit decreasing within chunks of pairs.

    All chunks advance together, so the Python loop is short however large the corpus is.
    """
    count = len(lengths)
    size = min(_CHUNK, count)
    chunks = np.pad(lengths, [(0, -count % size), (0, 0)]).astype(np.int32).reshape(-1, size, 2)
    order = np.argsort(-(chunks / width).sum(axis=2), axis=1, kind="stable")
    chunk_index = np.arange(len(chunks))
    free = np.tile(width.astype(np.int32), (len(chunks), size, 1))
    rows = np.zeros((len(chunks), size), np.int64)
    opened = 0
    for pair in order.T:
        need, room = chunks[chunk_index, pair], free[:, : opened + 1]
        row = ((room[..., 0] >= need[:, :1]) & (room[..., 1] >= need[:, 1:])).argmax(axis=1)
        free[chunk_index, row] -= need
        rows[chunk_index, pair] = chunk_index * size + row
        opened = max(opened, row.max() + 1)
    return np.unique(rows.ravel()[:count], return_inverse=True)[1]


# A carried state is reset after this many windows, or the model would never learn to begin a text.
WINDOWS_IN_A_RUN = 32


def stream_count(tokens: int, batch_tokens: int, window: int) -> int:
    return max(min(batch_tokens, tokens) // window, 1)


class StreamBatcher:
    """Reads the text as a ring, from evenly spaced places: row i of each batch follows the last's.

    The places depend on the seed, not on the number of devices. `Batcher` explains the arguments.
    `repeated_rows` gives, for a step, the share of the rows that only repeat their first tokens.
    """

    def __init__(
        self,
        tokens: np.ndarray,
        *,
        batch_tokens: int,
        window: int,
        seed: int,
        row_multiple: int = 1,
        host: int = 0,
        hosts: int = 1,
        repeated_rows: Callable[[int], float] = lambda step: 0.0,
    ) -> None:
        self._tokens, self._window, self._seed = tokens, window, seed
        self._streams = streams = stream_count(len(tokens), batch_tokens, window)
        self._per_epoch = -(-len(tokens) // (streams * window))
        self._batch_size = round_up(streams, np.lcm(row_multiple, hosts)) // hosts
        self._host_streams = np.arange(streams)[
            host * self._batch_size : (host + 1) * self._batch_size
        ]
        offset = np.random.default_rng(seed).integers(len(tokens))
        self._starts = offset + self._host_streams * len(tokens) // streams
        self._repeated_rows = repeated_rows

    def _periods(self, step: int) -> np.ndarray:
        """Draws the number of tokens after which each of this host's rows starts again."""
        periods = np.full(self._streams, self._window + 1)
        if share := self._repeated_rows(step):
            random = np.random.default_rng([self._seed, step])
            count = int(share * self._streams + random.random())
            # Short periods are the likelier, since a model learns to copy from nearby first.
            periods[:count] = 2 * (self._window / 4) ** random.random(count)
        return periods[self._host_streams]

    def batches(self, start: Cursor) -> Iterator[tuple[Batch, Cursor]]:
        for step in itertools.count(start.epoch * self._per_epoch + start.batch):
            periods = self._periods(step)
            offsets = np.arange(self._window + 1) % periods[:, None]
            places = self._starts[:, None] + step * self._window + offsets
            goes_on = ((step + self._host_streams) % WINDOWS_IN_A_RUN != 0) & (step > 0)
            goes_on &= self._periods(max(step - 1, 0)) > self._window
            windows = self._tokens[places % len(self._tokens)].tolist()
            epoch, index = divmod(step, self._per_epoch)
            batch = text_batch(windows, self._batch_size, self._window)
            batch.continues[: len(goes_on)] = goes_on
            yield batch, Cursor(epoch, index + 1)

    def describe(self, epoch: int) -> str:
        return f"{self._per_epoch} an epoch, of {self._streams} streams x {self._window} tokens"


Item = TypeVar("Item")


def prefetch(items: Iterator[Item], depth: int = 4) -> Generator[Item, None, None]:
    """Yields the items, which a thread makes ahead of time. No item may be None.

    If making an item fails, the error is raised when that item is due.
    """
    with ThreadPoolExecutor(1, thread_name_prefix="prefetch") as worker:
        pending = collections.deque(worker.submit(next, items, None) for _ in range(depth))
        while (item := pending.popleft().result()) is not None:
            pending.append(worker.submit(next, items, None))
            yield item
