"""Bucketing: one pair to a row, in a few widths chosen for the corpus."""

import numpy as np

MAX_BUCKETS = 12  # each is one compilation
_ENOUGH_FILL = 0.9
_GRID = 40  # widths considered on each side


def bucket_widths(lengths: np.ndarray, batch_tokens: int) -> np.ndarray:
    """(source, target) widths, narrowest first, that leave little padding.

    Adds the bucket that saves most, then lets each bucket move to its best place given the others.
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
    while len(chosen) < MAX_BUCKETS and lengths.sum() < _ENOUGH_FILL * total:
        bucket, new_total = best_beside(chosen)
        if total - new_total < 2 * batch_tokens:  # its last, part-filled batch would eat the gain
            break
        chosen.append(bucket)
        for index in [*range(1, len(chosen))] * 2:
            chosen[index], total = best_beside(chosen[:index] + chosen[index + 1 :])
    return np.array(sorted(cells[chosen].tolist(), key=sum))


def _grid(lengths: np.ndarray) -> np.ndarray:
    """The lengths that occur, thinned evenly on a log scale if there are many."""
    distinct = np.unique(lengths)
    if len(distinct) <= _GRID:
        return distinct
    wanted = np.geomspace(distinct[0], distinct[-1], _GRID).round()
    return np.unique(distinct[np.searchsorted(distinct, wanted)])
