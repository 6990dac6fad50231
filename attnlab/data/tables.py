"""Tab-separated files: their quoting, header and columns."""

import collections
import logging
import re
from pathlib import Path

from ml_collections import ConfigDict

from attnlab.data.pairs import Pair
from attnlab.data.text import read_lines
from attnlab.errors import UserError

log = logging.getLogger(__name__)

_QUOTED = re.compile(r'"(?:[^"]|"")*"')
_USUAL_HEADERS = {
    "source": ("source", "src", "input"),
    "target": ("target", "tgt", "trg", "output"),
}
_ASK = "Name them with data.source_column and data.target_column, by header or number from 1."

Row = tuple[int, list[str]]  # a line's number and its cells


def read_tsv(path: Path, data: ConfigDict) -> list[Pair]:
    lines = enumerate(read_lines(path, data.encoding), start=1)
    rows = _unquoted([(number, line.split("\t")) for number, line in lines if line.strip()])
    if not rows:
        return []
    _check_widths(path, rows)
    source, target, has_header = _columns(path, rows, data)
    return [Pair(cells[source].strip(), cells[target].strip()) for _, cells in rows[has_header:]]


def _unquoted(rows: list[Row]) -> list[Row]:
    """Undoes a spreadsheet's quoting. One bare quote anywhere shows that there was none."""
    if any('"' in cell and not _QUOTED.fullmatch(cell) for _, cells in rows for cell in cells):
        return rows
    return [
        (number, [cell[1:-1].replace('""', '"') if '"' in cell else cell for cell in cells])
        for number, cells in rows
    ]


def _check_widths(path: Path, rows: list[Row]) -> None:
    usual = collections.Counter(len(cells) for _, cells in rows).most_common(1)[0][0]
    if usual < 2:
        number = next(number for number, cells in rows if len(cells) < 2)
        raise UserError(
            f"{path}, line {number}: no tab. Each line needs a source, a tab and a target. Give "
            f"two line-aligned files as SOURCE,TARGET."
        )
    for number, cells in rows:
        if len(cells) < usual or any(cell.strip() for cell in cells[usual:]):
            raise UserError(
                f"{path}, line {number}: {len(cells)} tab-separated columns, where most lines have "
                f"{usual}. Mend that line."
            )


def _columns(path: Path, rows: list[Row], data: ConfigDict) -> tuple[int, int, bool]:
    """The source's column, the target's, and whether the first row is a header."""
    first = [cell.strip().casefold() for cell in rows[0][1]]
    chosen, by_header = {}, {}
    for side, usual in _USUAL_HEADERS.items():
        wanted = data[f"{side}_column"].strip().casefold()
        names = [wanted, data[f"{side}_lang"].casefold(), *usual]
        by_header[side] = next((first.index(n) for n in names if n and n in first), None)
        if wanted.isdecimal() and 1 <= int(wanted) <= len(first):
            chosen[side] = int(wanted) - 1
        elif wanted and wanted in first:
            chosen[side] = first.index(wanted)
        elif wanted:
            raise UserError(
                f"{path} has no column {wanted!r} (data.{side}_column). Its first row is "
                f"{rows[0][1]}."
            )
    # One match could be chance: "de" and "source" are words too.
    named = any(not data[f"{side}_column"].strip().isdecimal() for side in chosen)
    has_header = named or len(set(by_header.values()) - {None}) == 2
    if has_header:
        chosen = {side: at for side, at in by_header.items() if at is not None} | chosen

    filled = [at for at in range(len(first)) if any(at < len(c) and c[at].strip() for _, c in rows)]
    free = [at for at in filled if at not in chosen.values()]
    if len(chosen) < 2 and len(filled) > 2:
        numbered = all(cells[filled[0]].strip().isdecimal() for _, cells in rows[1:])
        if chosen or numbered:
            raise UserError(f"{path} has {len(filled)} columns: which are the pair? {_ASK}")
        log.info("%s has %d columns. The first two are the pair.", path, len(filled))
    for side in _USUAL_HEADERS:
        if side not in chosen and free:
            chosen[side] = free.pop(0)
    if len(set(chosen.values())) < 2:
        raise UserError(f"{path}: the source and the target need a column each. {_ASK}")
    return chosen["source"], chosen["target"], has_header
