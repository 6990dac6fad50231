"""Packing: several pairs share a row, so that almost nothing is padding."""

import numpy as np

from attnlab.data.batches import round_up

_PAIRS_PER_ROW = 4  # fewer fill a row badly; more make attention, which is quadratic, dear
_WIDEST_USUAL_ROW = 512
_CHUNK = 512  # pairs that are packed together


def packed_widths(lengths: np.ndarray, batch_tokens: int) -> np.ndarray:
    """One (source, target) row width, and a second if some pairs are far longer than most.

    `lengths` has the shape (pairs, 2). The widths keep the corpus's ratio of source to target
    tokens, so that both sides fill up together.
    """
    mean, longest = lengths.mean(axis=0), lengths.max(axis=0)
    longer = min(round_up(_PAIRS_PER_ROW * mean.max(), 8), _WIDEST_USUAL_ROW, batch_tokens)
    usual = np.array([round_up(max(round(longer * side / mean.max()), 1), 2) for side in mean])
    widest = np.maximum(usual, [round_up(side, 2) for side in longest])
    return np.array([widest] if (widest <= 1.5 * usual).all() else [usual, widest])


def pack(lengths: np.ndarray, width: np.ndarray) -> np.ndarray:
    """The row of each pair, numbered from 0: first-fit decreasing within chunks of pairs.

    All chunks advance together, so the Python loop is short however large the corpus is.
    """
    count = len(lengths)
    size = min(_CHUNK, count)
    chunks = np.pad(lengths, [(0, -count % size), (0, 0)]).astype(np.int32).reshape(-1, size, 2)
    order = np.argsort(-(chunks / width).sum(axis=2), axis=1, kind="stable")
    each = np.arange(len(chunks))
    free = np.tile(width.astype(np.int32), (len(chunks), size, 1))
    rows = np.zeros((len(chunks), size), np.int64)
    opened = 0
    for pair in order.T:
        need, room = chunks[each, pair], free[:, : opened + 1]
        row = ((room[..., 0] >= need[:, :1]) & (room[..., 1] >= need[:, 1:])).argmax(axis=1)
        free[each, row] -= need
        rows[each, pair] = each * size + row
        opened = max(opened, row.max() + 1)
    return np.unique(rows.ravel()[:count], return_inverse=True)[1]
