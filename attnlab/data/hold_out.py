"""Which part of a training corpus becomes a dev or a test set. It takes bounded memory."""

import collections
import dataclasses
import math
from collections.abc import Iterable, Iterator

from ml_collections import ConfigDict

from attnlab.data.pairs import Continued, Pair, joined, stable_fraction
from attnlab.errors import UserError

# A held-out split's size, unless data.hold_out_share is set.
_USUAL_SHARE, _MOST_CHARACTERS = 0.05, 1_000_000


class LowestSources:
    """Holds out pairs: each split gets the sources with the next lowest hashes.

    The choice does not depend on the rows' order. A split has `data.hold_out` sources, or a tenth
    of all sources if that is less.
    """

    def __init__(self, data: ConfigDict) -> None:
        self._count, self._limit = 10 * data.hold_out, 1.0
        self._lowest: set[tuple[float, str]] = set()

    def offer(self, source: str) -> None:
        if (fraction := stable_fraction(source)) <= self._limit:
            self._lowest.add((fraction, source))
        if len(self._lowest) > 2 * self._count:
            kept = sorted(self._lowest)[: self._count]
            self._lowest, self._limit = set(kept), kept[-1][0]

    def splits(self, names: list[str]) -> dict[str, str]:
        """Maps each held-out source to the name of its split."""
        sources = [source for _, source in sorted(self._lowest)[: self._count]]
        size = max(len(sources) // 10, 1)
        return {s: name for i, name in enumerate(names) for s in sources[i * size : (i + 1) * size]}


@dataclasses.dataclass
class HeldOutText:
    """The splits that were cut from the end of a text."""

    splits: dict[str, list[Pair]]
    uncut_rows: list[Pair] = dataclasses.field(default_factory=list)  # the rows before the cuts


def without_the_end(rows: Iterable[Pair], data: ConfigDict, held: HeldOutText) -> Iterator[Pair]:
    """Yields the training rows, and fills `held`. Its last split gets the very end of the text."""
    splits = held.splits
    share, most = data.hold_out_share, math.inf
    if share is None:
        share, most = _USUAL_SHARE, _MOST_CHARACTERS
    gap = int(data.paragraphs)  # a paragraph's end counts as a character
    tail, in_tail, total, size = collections.deque[Pair](), 0, 0, 0
    for row in rows:
        tail.append(row)
        in_tail, total = in_tail + len(row.target) + gap, total + len(row.target) + gap
        size = int(min(share * total, most))
        while in_tail - len(tail[0].target) - gap > 1.3 * len(splits) * (size + 2):
            in_tail -= len(tail[0].target) + gap
            yield tail.popleft()
    rest = list(tail)
    for name in reversed(splits):
        rest, end = cut_off_end(rest, size, data.paragraphs)
        splits[name] = list(joined(end))
    if not all(splits.values()):
        raise UserError(
            f"{data.train} is too short to hold out a share of {share}. Give more text, or change "
            f"data.hold_out_share."
        )
    is_last_row_cut = bool(rest) and rest[-1] != tail[len(rest) - 1]
    held.uncut_rows = list(tail)[len(rest) - is_last_row_cut :]
    yield from rest


def cut_off_end(
    rows: list[Pair], characters: int, paragraphs: bool = False
) -> tuple[list[Pair], list[Pair]]:
    """Splits the rows in two, so that the second part has about this many characters.

    The cut is between two rows if it can be, else at a line's end, else at a space.
    """
    total = sum(len(row.target) + paragraphs for row in rows) - paragraphs
    wanted, leeway, at = max(total - characters, 0), characters // 4, 0
    while at < len(rows) and wanted >= len(rows[at].target) + paragraphs:
        wanted, at = wanted - len(rows[at].target) - paragraphs, at + 1
    if at == len(rows):
        return rows, []
    text = rows[at].target
    gaps = (text.rfind(gap, max(wanted - leeway, 0), wanted + 1) for gap in "\n ")
    cut = next((place + (text[place] == "\n") for place in gaps if place >= 0), wanted)
    if wanted == len(text) or (at and wanted + paragraphs <= leeway):
        cut = wanted * (wanted == len(text))
    before, end = (part.strip() if paragraphs else part for part in (text[:cut], text[cut:]))
    ends = [(Continued if cut and not paragraphs else type(rows[at]))("", end)] if end else []
    starts = [type(rows[at])("", before)] if before else []
    return rows[:at] + starts, ends + rows[at + 1 :]
