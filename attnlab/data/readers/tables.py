"""Reads a table's sources and targets: finds the header, and chooses the columns."""

import collections
import itertools
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ml_collections import ConfigDict

from attnlab.data.readers import formats, markup
from attnlab.data.readers.formats import (
    DELIMITED_SUFFIXES,
    MOST_TITLE_ROWS,
    RECORD_SUFFIXES,
    Records,
    Row,
)
from attnlab.data.readers.languages import language_code
from attnlab.data.readers.text import clean, format_suffix
from attnlab.errors import UserError

log = logging.getLogger(__name__)

_WORKBOOKS = (".xlsx", ".xlsm")
_UNREAD = (".xls", ".ods", ".docx", ".tar", ".tgz")
NOT_LINES = (".tmx", *_WORKBOOKS, *RECORD_SUFFIXES)
TABLE_SUFFIXES = (*DELIMITED_SUFFIXES, *NOT_LINES, *markup.TEST_SET_SUFFIXES, *_UNREAD)
_HEAD = 1000  # rows that show the layout

_USUAL = {"source": "source|src|inputs?", "target": "targets?|tgt|trg|outputs?|reference"}
_FILLER = "text|sentences?|words?|translation"
_KNOWN_LABEL = re.compile("|".join([*_USUAL.values(), _FILLER, "id|index|notes?|comment"]))
_ROW_ID = re.compile(r"(\w+[ _-])?(id|idx|index|uuid)")
_QUESTION_AND_ANSWER = re.compile("(question|prompt|instruction) (answer|completion|response)")
_LABEL = re.compile(r"[^\W\d][\w-]{0,24}( [\w()-]{1,24})?")
_NUMBER = re.compile(r"#?[-+]?[\d.,]*\d(e[-+]?\d+)?", re.IGNORECASE)
_ASK = (
    "Name the columns, by header or by number from 1: --config.data.source_column and "
    "--config.data.target_column for train and prepare, --source_column and --target_column "
    "elsewhere."
)


class Table(NamedTuple):
    rows: Callable[[], Iterator[list[str]]]  # reads the table anew, and gives a text for each side
    labels: tuple[str, ...] = ()  # the source's and the target's header, if there is one


def open_table(
    path: Path, data: ConfigDict, sides: Sequence[str], keep_every_row: bool = False
) -> Table:
    """Opens a table in any format. A file without a known suffix is read as delimited text.

    Empty rows and repeats of the header are left out, unless a command must `keep_every_row` so
    that its outputs line up with the table.
    """
    require_rereadable(path)
    suffix, name = formats.format_of(path, data), str(path)
    if suffix in _UNREAD:
        raise UserError(f"Cannot read {suffix} files. Save {path} as .tsv, .csv, .xlsx or .jsonl.")
    if suffix in RECORD_SUFFIXES:
        return open_records(formats.file_records(path, data.encoding, suffix), data, sides)
    if suffix == ".tmx":
        units = Records(name, partial(markup.tmx_records, path, data.encoding))
        return open_records(units, data, sides, allow_missing=True)
    if suffix in _WORKBOOKS:
        rows = partial(formats.sheet_rows, path, formats.choose_sheet(path, data.sheet))
        return _open_rows(name, rows, data, sides, suffix, keep_every_row)
    delimited_rows = formats.open_delimited(path, data, suffix)
    return _open_rows(name, delimited_rows, data, sides, suffix, keep_every_row)


def holds_columns(path: Path, encoding: str) -> bool:
    """Whether a file is a table, and so not one side of a corpus. A pipe is not looked into."""
    if format_suffix(path) in NOT_LINES:
        return True
    return path.is_file() and bool(formats.find_separator(path, encoding))


def names_a_side(label: str) -> bool:
    """Whether a column's name is usual for one side of a pair, as `fr` and `target` are."""
    return bool(language_code(_core(label)) or re.fullmatch(_USUAL["target"], _core(label)))


def names_a_pair(labels: Sequence[str], data: ConfigDict) -> bool:
    """Whether the columns' names say that a row is a pair, as `de` and `en` do."""
    sides = [_columns_by_label(list(labels), side, data) for side in _USUAL]
    names = [_core(label) for label in labels if not is_row_id(label)]
    return (
        all(sides)
        or "translation" in names
        or sum(bool(language_code(name)) for name in names) > 1
        or _names_a_task(labels)
    )


def is_row_id(label: str) -> bool:
    return bool(_ROW_ID.fullmatch(_fold(label)))


def has_header(labels: Sequence[str], data: ConfigDict) -> bool:
    """Whether the cells of a table's first row are known names of columns."""
    return _is_known(Row(1, list(labels)), data) or _fold(labels[0]) in ("id", "idx", "uuid")


def require_rereadable(path: Path) -> None:
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise UserError(f"{path} is a pipe or a device, and must be read twice. Save it as a file.")


def _open_rows(
    name: str,
    rows: Callable[[], Iterator[Row]],
    data: ConfigDict,
    sides: Sequence[str],
    suffix: str,
    keep_every_row: bool,
) -> Table:
    head = list(itertools.islice((row for row in rows() if row.filled), _HEAD))
    if not head:
        return Table(lambda: iter(()))
    if ragged := suffix in _WORKBOOKS:  # a cell there cannot slip into another column
        width = max(len(row.cells) for row in head)
        head = [Row(line, cells + [""] * (width - len(cells))) for line, cells in head]
    body = _without_comments(head, data, suffix == ".csv")
    header = _find_header(name, body, data)
    start = (header or body[0]).line
    if title := [row for row in head if row.line < start]:
        level = logging.WARNING if any(row.filled > 1 for row in title) else logging.INFO
        log.log(level, "%s: skipping what stands above line %d, as a title.", name, start)
    body = [row for row in body if not header or row.line > start]
    labels = header.cells if header else [""] * _usual_width(body)
    columns = _choose_columns(name, labels, body, data, sides)
    width = least = len(labels)
    if header:  # a row may leave out later columns, such as notes, if that is usual in this table
        usual = sorted(len(row.cells) for row in body)[max(len(body) // 10, 1) :][:1]
        least = max(min([width, *usual]), max(map(max, columns)) + 1)
    if header or not title:  # without either, empty rows at the very top are rows too
        start = start + 1 if header else 1

    def read() -> Iterator[list[str]]:
        for line, cells in formats.without_empty_end(rows()) if keep_every_row else rows():
            if ragged:
                cells += [""] * (width - len(cells))
            if line < start or (not keep_every_row and (not any(cells) or cells == labels)):
                continue
            if not any(cells):
                cells = [""] * width
            if not ragged and (len(cells) < least or any(cells[width:])):
                raise formats.wrong_width(name, line, len(cells), width)
            for at in itertools.chain(*columns) if ragged else ():
                if isinstance(cell := cells[at], formats.Unshown):
                    raise UserError(cell.refusal)
            yield _join(cells, columns)

    return Table(read, tuple(_join(labels, columns)) if header else ())


def open_records(
    records: Records, data: ConfigDict, sides: Sequence[str], allow_missing: bool = False
) -> Table:
    """Opens JSON objects, Parquet rows, TMX units or the examples of TFDS as a table."""
    name, unit = records.name, records.unit
    head = [_text_fields(record) for _, record in itertools.islice(records.read(), _HEAD)]
    if not head:
        return Table(lambda: iter(()))
    keys = max(map(list, head), key=len)
    if allow_missing:
        keys = list(dict.fromkeys(key for fields in head for key in fields))
    body = [Row(1, [str(fields.get(key) or "") for key in keys]) for fields in head]
    columns = _choose_columns(name, keys, body, data, sides)

    def text(fields: dict[str, str | bytes | None], key: str, number: int) -> str:
        if key not in fields and not allow_missing:
            raise UserError(f"{name}, {unit} {number}: has no text for {key!r}. Mend that {unit}.")
        value = fields.get(key) or b""
        try:
            value = (value if isinstance(value, bytes) else value.encode()).decode()
        except UnicodeError:
            raise UserError(f"{name}, {unit} {number}: {key!r} is not valid Unicode.") from None
        # Here a NUL is no sign of a binary file, and a crawled corpus may hold one.
        return clean(value.replace("\0", " "), name, number).strip()

    def read() -> Iterator[list[str]]:
        for number, record in records.read():
            fields = _text_fields(record)
            cells = {at: text(fields, keys[at], number) for side in columns for at in side}
            yield _join(cells, columns)

    return Table(read, tuple(_join(keys, columns)))


def _text_fields(record: Mapping[str, object]) -> dict[str, str | bytes | None]:
    """Returns the fields that can be text. Fields under "translation", as on the hub, win."""
    inner = record.get("translation")
    fields = inner if isinstance(inner, Mapping) else record
    return {name: v for name, v in fields.items() if v is None or isinstance(v, str | bytes)}


def _join(cells: list[str] | dict[int, str], columns: list[list[int]]) -> list[str]:
    return [" ".join([cells[at] for at in side if cells[at]]) for side in columns]


def _usual_width(rows: list[Row]) -> int:
    widths = collections.Counter(len(row.cells) for row in rows)
    # Between equals, two cells or more beat one, and then fewer beat more.
    return max(widths, key=lambda cells: (widths[cells], cells > 1, -cells))


# The header


def _without_comments(head: list[Row], data: ConfigDict, is_csv: bool) -> list[Row]:
    """Drops leading comments. "#tag<TAB>#Tag" is data, and "# de<TAB>en" is a header."""
    marked = list(itertools.takewhile(lambda row: row.cells[0].startswith(("#", "//", "%")), head))
    table = head[len(marked) :]
    width = _usual_width(table or head)
    for index, row in enumerate(marked):
        # A comment may hold a comma, or be padded by a spreadsheet. It seldom holds a tab.
        is_prose = row.cells[0].lstrip("#")[:1] == " " and (is_csv or row.filled == 1)
        is_prose |= row.filled == 1 and not row.cells[0].strip("#")
        is_comment = len(row.cells) != width or (is_prose and width > 1 and bool(table))
        if not is_comment or (len(row.cells) >= width and _is_known(row, data)):
            return head[index:]
    return table or head


def _find_header(name: str, head: list[Row], data: ConfigDict) -> Row | None:
    """Finds the header among the first rows that are not empty. Rows above it are titles."""
    widest = max(row.filled for row in head)
    if widest == 1:
        return head[0] if _sides_named(head[0], data) else None
    rows = [(at, row) for at, row in enumerate(head[:MOST_TITLE_ROWS]) if row.filled > 1]
    for at, row in rows:
        below = head[at + 1 :]
        if _is_known(row, data) and not _recurs(row, below):
            return row
        if not data.legacy_reading and (_names_row_numbers(row, below) or _names_a_task(row.cells)):
            return row
        # In two columns a short first pair looks like labels too, unless a title is set off above.
        set_off = at > 0 and row.line > head[at - 1].line + 1
        if (widest > 2 or set_off) and _stands_out(row, below):
            log.warning("%s: taking line %d for a header: %s.", name, row.line, row.cells)
            return row
        if row.filled == widest:
            break
    # A title as wide as the table looks like data, so what follows it must name both sides.
    named = (row for _, row in rows if _sides_named(row, data) == 2)
    return next((row for row in named if not _recurs(row, head)), None)


def _names_row_numbers(row: Row, below: list[Row]) -> bool:
    """Whether the row starts with a label such as `id`, above a column of numbers."""
    cells = _column(below, 0)
    return is_row_id(row.cells[0]) and bool(cells) and all(map(_NUMBER.fullmatch, cells))


def _names_a_task(labels: Sequence[str]) -> bool:
    names = [_fold(label) for label in labels if label and not is_row_id(label)]
    return bool(_QUESTION_AND_ANSWER.fullmatch(" ".join(names)))


def _sides_named(row: Row, data: ConfigDict) -> int:
    return len({tuple(_columns_by_label(row.cells, side, data)) for side in _USUAL} - {()})


def _is_known(row: Row, data: ConfigDict) -> bool:
    """Whether a row names a requested column, or has two known labels. One could be chance."""
    asked = {
        column
        for side in _USUAL
        for column in _wanted(row.cells, side, data)
        if not column.isdecimal()
    }
    languages = {_fold(data[f"{side}_lang"]) for side in _USUAL}
    known = [
        label
        for label in set(map(_core, row.cells)) - {""}
        if label in languages or language_code(label) or _KNOWN_LABEL.fullmatch(label)
    ]
    return len(known) > 1 or not asked.isdisjoint(map(_fold, row.cells))


def _recurs(row: Row, body: list[Row]) -> bool:
    """Whether a row's values are what its columns usually hold, such as language codes."""
    others = [other for other in body if other.cells != row.cells]  # joined files repeat a header
    if not others:
        return len(row.cells) == 4 and [*map(_is_code, row.cells)] == [True, True, False, False]
    columns = [(cell, _column(others, at)) for at, cell in enumerate(row.cells)]
    same = [column.count(cell) for cell, column in columns]
    codes = [sum(map(_is_code, column)) for cell, column in columns if _is_code(cell)]
    half = len(others) / 2  # one match, or one column of short words, could be chance
    return sum(n for n in same if n > half) > 1 or sum(n > half for n in codes) > 1


def _stands_out(row: Row, body: list[Row]) -> bool:
    """Whether this row is of labels and those below it are not."""

    def all_labels(candidate: Row) -> bool:
        return all(_LABEL.fullmatch(cell) for cell in candidate.cells if cell)

    if not body or not all_labels(row) or _recurs(row, body):
        return False
    repeated = any(cell in _column(body, at) for at, cell in enumerate(row.cells))
    full = row.filled >= max(other.filled for other in body) - (not row.cells[0])  # pandas' index
    return full and not repeated and 2 * sum(map(all_labels, body)) < len(body)


# The columns


def _choose_columns(
    name: str, labels: list[str], body: list[Row], data: ConfigDict, sides: Sequence[str]
) -> list[list[int]]:
    """Returns the columns of each side. `labels` are blank if there is no header."""
    used = [at for at, label in enumerate(labels) if label or _column(body, at)]
    line, first = body[0] if body else (1, labels)
    first = [cell[:80] for cell in first[:8]]
    if len(used) < len(sides):
        raise UserError(
            f"{name}, line {line}: has no second column, in {' '.join(first)!r}. If something else "
            f"separates source and target, name it: --config.data.separator for train and prepare, "
            f"--separator elsewhere. Give two line-aligned files as SOURCE,TARGET."
        )
    shown = f"Its header is {labels}." if any(labels) else f"It has no header, and starts {first}."
    chosen = {
        side: side_columns
        for side in _USUAL
        if (side_columns := _columns_by_label(labels, side, data))
    }
    if len(used) == 1 and chosen.get("target") != used:
        return [used]
    folded = list(map(_fold, labels))
    numbers = {str(at + 1): at for at in range(len(labels))}
    places = numbers | {label: folded.index(label) for label in folded if label not in numbers}
    for side in sides:
        if wanted := _wanted(labels, side, data):
            if absent := [column for column in wanted if column not in places]:
                raise UserError(f"{name} has no {side} column {absent[0]!r}. {shown} {_ASK}")
            chosen[side] = [places[column] for column in wanted]

    free = [at for at in used if not any(at in side_columns for side_columns in chosen.values())]
    if missing := [side for side in sides if side not in chosen]:
        cells = _column(body, free[0]) if free else []
        numbered = sum(bool(_NUMBER.fullmatch(cell)) for cell in cells) > 0.8 * len(cells)
        if not free or (len(used) > 2 and (chosen or numbered or any(labels) or _has_tags(body))):
            raise UserError(f"{name} has {len(used)} columns: which to read? {shown} {_ASK}")
        if numbered and len(sides) == 1:
            raise UserError(f"{name} starts with a column of numbers: which to read? {_ASK}")
        if _holds_ids(labels[free[0]], cells) and not data.legacy_reading:
            raise UserError(f"{name} has a column of ids: which to read? {shown} {_ASK}")
        if len(sides) == 1 and not any(labels):
            log.warning("%s has %d columns and no header. Reading only the first.", name, len(used))
        elif len(used) > 2:
            log.info("%s has %d columns. Reading the first two as the pair.", name, len(used))
        for side, at in zip(missing, free, strict=False):
            chosen[side] = [at]
            if _is_other_language(labels[at], data[f"{side}_lang"]):
                raise UserError(f"{name} has no column for {data[f'{side}_lang']}. {shown} {_ASK}")
    columns = [chosen.get(side, []) for side in sides]
    if not all(columns) or (len(sides) == 2 and set(columns[0]) & set(columns[1])):
        raise UserError(f"{name}: the source and the target need a column each. {_ASK}")
    if any(labels):
        log.info("%s: reading %s.", name, " -> ".join(map(repr, _join(labels, columns))))
    return columns


def _holds_ids(label: str, cells: list[str]) -> bool:
    """Whether a column holds ids. The header `id` may also stand for Indonesian sentences."""
    return is_row_id(label) and bool(cells) and not any(" " in cell for cell in cells)


def _wanted(labels: list[str], side: str, data: ConfigDict) -> list[str]:
    """Returns the columns in a side's setting, such as "1,3". A label may itself hold a comma."""
    setting = _fold(data[f"{side}_column"])
    parts = [setting] if setting in map(_fold, labels) else map(str.strip, setting.split(","))
    return [part for part in parts if part]


def _columns_by_label(labels: list[str], side: str, data: ConfigDict) -> list[int]:
    """Finds a side's columns by its setting, else by its language, else by a usual name."""
    if wanted := _wanted(labels, side, data):
        folded = list(map(_fold, labels))
        return [
            folded.index(column) for column in wanted if column in folded and not column.isdecimal()
        ]
    language, cores = _fold(data[f"{side}_lang"]), list(map(_core, labels))
    code = language_code(language)
    matches = (
        [at for at, label in enumerate(cores) if language and label == language],
        [at for at, label in enumerate(cores) if code and language_code(label) == code],
        [at for at, label in enumerate(cores) if re.fullmatch(_USUAL[side], label)],
    )
    return next((columns for columns in matches if len(columns) == 1), [])


def _has_tags(body: list[Row]) -> bool:
    """Whether the rows start with language codes or other tags, and not with their text."""
    codes = [sum(map(_is_code, _column(body, at))) for at in (0, 1)]
    coded = 2 * max(codes) > len(body) and sum(codes) > 1
    constant = len({tuple(row.cells[:2]) for row in body}) == 1
    return coded or (constant and any(row.cells != body[0].cells for row in body))


def _is_other_language(label: str, language: str) -> bool:
    wanted, labelled = language_code(language), language_code(_core(label))
    if wanted and labelled:
        return wanted != labelled
    return bool(language and (labelled or re.fullmatch("[a-z]{2}", _core(label))))


def _is_code(cell: str) -> bool:
    return bool(re.match(r"[a-z]{2,3}($|[-_])", cell) and language_code(cell))


def _column(rows: list[Row], at: int) -> list[str]:
    """Returns a column's cells that are not empty."""
    return [cell for row in rows for cell in row.cells[at : at + 1] if cell]


def _fold(label: str) -> str:
    return " ".join(label.casefold().split())


def _core(label: str) -> str:
    """Strips filler words from a label: text_de gives "de", and German sentence "german"."""
    return re.sub(rf"^({_FILLER})[ _.-]|[ _.-]({_FILLER})$", "", _fold(label).lstrip("# "))
