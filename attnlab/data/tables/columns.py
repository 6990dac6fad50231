"""Finds a table's header, and the columns that hold the source and the target."""

import collections
import logging
import re
from collections.abc import Sequence
from typing import NamedTuple

from ml_collections import ConfigDict

from attnlab.data.tables.languages import language_code
from attnlab.data.tables.rows import Row
from attnlab.errors import UserError

log = logging.getLogger(__name__)

_USUAL = {
    "source": re.compile(r"(source|src|inputs?)([ _-]?(text|sentence))?"),
    "target": re.compile(r"(targets?|tgt|trg|outputs?|reference)([ _-]?(text|sentence))?"),
}
_OTHER_LABELS = {"id", "index", "text", "sentence", "translation", "note", "notes", "comment"}
_LABEL = re.compile(r"[^\W\d][\w-]{0,24}( [\w()-]{1,24})?")
_MOST_TITLE_ROWS = 20
_ASK = (
    "Name the columns, by header or by number from 1: --config.data.source_column and "
    "--config.data.target_column for train and prepare, --source_column and --target_column "
    "elsewhere."
)


class Layout(NamedTuple):
    columns: list[int]  # for each side that was asked for
    header: Row | None  # it, and all above it, is not data
    width: int  # cells in a row


def find_layout(name: str, head: list[Row], data: ConfigDict, sides: Sequence[str]) -> Layout:
    """From the first rows that are not empty. What is ambiguous is refused."""
    header = _find_header(head, data)
    body = head[head.index(header) + 1 :] if header else head
    if header:
        width = len(header.cells)
        return Layout(choose_columns(name, header.cells, body, data, sides), header, width)
    widths = collections.Counter(len(row.cells) for row in head)
    # Between equals, two cells or more beat one, and then fewer beat more.
    width = max(widths, key=lambda cells: (widths[cells], cells > 1, -cells))
    return Layout(choose_columns(name, [""] * width, body, data, sides), None, width)


def choose_columns(
    name: str, labels: list[str], body: list[Row], data: ConfigDict, sides: Sequence[str]
) -> list[int]:
    """`labels` are blank if there is no header."""
    used = [at for at, label in enumerate(labels) if label or any(_cell(r, at) for r in body)]
    if len(used) < len(sides):
        raise UserError(
            f"{name}, line {body[0].line if body else 1}: has no second column. A row needs a "
            f"source and a target. Give two line-aligned files as SOURCE,TARGET."
        )
    shown = f"Its header is {labels}." if any(labels) else "It has no header."
    chosen = {side: at for side in _USUAL if (at := _by_label(labels, side, data)) is not None}
    if len(used) == 1 and chosen.get("target") != used[0]:
        return used
    for side in sides:
        wanted = data[f"{side}_column"].strip()
        if wanted.isdecimal() and wanted not in labels and 1 <= int(wanted) <= len(labels):
            chosen[side] = int(wanted) - 1
        elif wanted and _fold(wanted) not in map(_fold, labels):
            raise UserError(f"{name} has no {side} column {wanted!r}. {shown} {_ASK}")

    free = [at for at in used if at not in chosen.values()]
    if missing := [side for side in sides if side not in chosen]:
        numbered = body and all(_cell(row, free[0]).isdecimal() for row in body) if free else False
        if not free or (len(used) > 2 and (chosen or numbered or any(labels))):
            raise UserError(f"{name} has {len(used)} columns: which to read? {shown} {_ASK}")
        if numbered and len(sides) == 1:
            raise UserError(f"{name} starts with a column of numbers: which to read? {_ASK}")
        if len(used) > 2:
            log.info("%s has %d columns. Reading the first two as the pair.", name, len(used))
        for side, at in zip(missing, free, strict=False):
            chosen[side] = at
            wanted, found = (language_code(x) for x in (data[f"{side}_lang"], labels[at]))
            if wanted and found and wanted != found:
                raise UserError(f"{name} has no column for {data[f'{side}_lang']}. {shown} {_ASK}")
    columns = [chosen.get(side, -1) for side in sides]
    if len(set(columns) - {-1}) < len(sides):
        raise UserError(f"{name}: the source and the target need a column each. {_ASK}")
    if any(labels):
        log.info("%s: reading %s.", name, " -> ".join(repr(labels[at]) for at in columns))
    return columns


def _cell(row: Row, at: int) -> str:
    return row.cells[at] if at < len(row.cells) else ""


def _fold(label: str) -> str:
    return " ".join(label.casefold().split())


def _by_label(labels: list[str], side: str, data: ConfigDict) -> int | None:
    """By the column's setting if it has one; else by the language, else by a usual name."""
    folded = list(map(_fold, labels))
    if wanted := _fold(data[f"{side}_column"]):
        return folded.index(wanted) if wanted in folded and not wanted.isdecimal() else None
    language = _fold(data[f"{side}_lang"])
    code = language_code(language)
    for matches in (
        [at for at, label in enumerate(folded) if language and label == language],
        [at for at, label in enumerate(folded) if code and language_code(label) == code],
        [at for at, label in enumerate(folded) if _USUAL[side].fullmatch(label)],
    ):
        if len(matches) == 1:
            return matches[0]
    return None


def _find_header(head: list[Row], data: ConfigDict) -> Row | None:
    """The first row, or the first under titles, which fill fewer cells than a header does."""
    named = {_fold(data[f"{side}_{key}"]) for side in _USUAL for key in ("column", "lang")}
    asked = {_fold(data[f"{side}_column"]) for side in _USUAL}

    def is_known(cell: str) -> bool:
        label = _fold(cell)
        usual = label in _OTHER_LABELS or any(name.fullmatch(label) for name in _USUAL.values())
        return not label.isdecimal() and bool(usual or label in named or language_code(label))

    widest = max(row.filled for row in head)
    for index, row in enumerate(head[:_MOST_TITLE_ROWS]):
        cells = [cell for cell in row.cells if cell]
        if len(cells) < min(widest, 2):
            continue
        # One known word could be chance: "de" and "source" are words too.
        known = {_fold(cell) for cell in cells if is_known(cell)}
        if widest == 1:
            found = any(_by_label(row.cells, side, data) is not None for side in _USUAL)
            return row if found else None
        if len(known) > 1 or known & asked:
            return row
        # In two columns, a short first pair looks like labels, unless it stands under a title.
        if (widest > 2 or index > 0) and _stands_out(row, head[index + 1 :]):
            return row
        if len(cells) == widest or widest == 2:
            return None
    return None


def _stands_out(row: Row, body: list[Row]) -> bool:
    """Whether this row is of labels and those below it are not."""

    def all_labels(one: Row) -> bool:
        return all(_LABEL.fullmatch(cell) for cell in one.cells if cell)

    if not body or not all_labels(row):
        return False
    recurs = any(
        a and a == b for other in body for a, b in zip(row.cells, other.cells, strict=False)
    )
    full = row.filled >= max(other.filled for other in body) - (not row.cells[0])  # pandas' index
    return full and not recurs and 2 * sum(map(all_labels, body)) < len(body)
