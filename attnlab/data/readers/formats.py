"""The formats of tables. Delimited text and Excel give rows; JSON and Parquet give records."""

import collections
import contextlib
import csv
import datetime
import decimal
import io
import itertools
import json
import logging
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ml_collections import ConfigDict

from attnlab.data.readers.text import (
    clean,
    format_suffix,
    is_source_code,
    open_seekable,
    read_chunks,
    read_lines,
    without_compression,
)
from attnlab.errors import UserError, first_line

if TYPE_CHECKING:  # openpyxl is slow to import
    from _csv import Reader

    from openpyxl import Workbook
    from openpyxl.cell import Cell
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet

log = logging.getLogger(__name__)

# A row's line number, or its position in an array, and its cells.
Record = tuple[int, Mapping[str, object]]
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
_EXCEL_HINT = re.compile(r'"?sep=([,;\t|])"?[,;\t|]*')
_MOST_LINES_IN_A_ROW = 100
_NUMBER_FORMAT = re.compile(r"(?P<commas>#,##)?(?P<whole>0+)(\.(?P<places>0+))?(?P<percent>%?)")
_PARQUET_ROWS = 256  # a row may be a whole book
MAX_RECORD_CHARACTERS = 100_000_000
RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet")
DELIMITED_SUFFIXES = (".tsv", ".tab", ".csv")
# A format's suffix before a shard's number, as in docs.jsonl.00 or c4.json-00000-of-01024.gz.
_SHARD = re.compile(r".*(\.(?:jsonl|ndjson|json|parquet|tsv|csv))[-._](?:part|of|[-._\d]|a[a-z])+")
_JSON_OBJECT_START = re.compile(r'\s*\{\s*"[^"\n]*"\s*:')
_NEVER_JSON = (".xlsx", ".xlsm", ".tmx", ".sgm", ".sgml", ".xml")
MOST_TITLE_ROWS = 20


class Records(NamedTuple):
    """Rows that name their cells."""

    name: str  # the name of the file or the data set
    read: Callable[[], Iterator[Record]]  # anew each time
    unit: str = "line"  # what their numbers count


class Number(str):
    """A number in JSON, as it was written."""


class Unshown(str):
    """A cell's value that Excel shows in another form. Reading such a cell is refused."""

    refusal: str


class Row(NamedTuple):
    line: int  # where it starts in its file, from 1
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def format_of(path: Path, data: ConfigDict, trust_name: bool = False) -> str:
    """Returns the suffix of a file's format, such as ".jsonl" for JSON Lines in docs.jsonl.00.

    With `trust_name`, only a file without any suffix is looked into.
    """
    suffix = format_suffix(path)
    if data.legacy_reading or suffix in (*RECORD_SUFFIXES, *DELIMITED_SUFFIXES):
        return suffix
    if shard := _SHARD.fullmatch(without_compression(path).lower()):
        return shard[1]
    is_named = (
        suffix in _NEVER_JSON or is_source_code(path) or (trust_name and suffix[1:].isalpha())
    )
    return ".jsonl" if not is_named and _starts_as_json(path, data.encoding) else suffix


def _starts_as_json(path: Path, encoding: str) -> bool:
    """Whether a file holds JSON objects, on its lines or in an array. A pipe is not looked into."""
    start = next(read_chunks(path, encoding), "").strip() if path.is_file() else ""
    if start.startswith("[") and _JSON_OBJECT_START.match(start, 1):
        return True
    # A tab shows a table whose first column is JSON. The first line may be the rest of an object,
    # if a large file was cut by size.
    lines = [line for line in start.split("\n", 6)[:6] if line.strip()]
    objects = [line for line in lines if _JSON_OBJECT_START.match(line) and "}\t" not in line]
    return 2 * len(objects) > len(lines)


def open_delimited(path: Path, data: ConfigDict, suffix: str) -> Callable[[], Iterator[Row]]:
    """Returns a function that reads the rows of a CSV or TSV file."""
    separator, is_quoted = _dialect(path, data, suffix)
    return partial(_csv_rows if is_quoted else _split_rows, path, data.encoding, separator)


def _dialect(path: Path, data: ConfigDict, suffix: str) -> tuple[str, bool]:
    """Returns the cells' separator, and whether quotes enclose the cells."""
    is_csv = suffix == ".csv"
    separator = find_separator(path, data.encoding, data.separator, is_csv)
    separator = separator or ("," if is_csv else "\t")
    return separator, len(separator) == 1 and (is_csv or _is_quoted(path, data.encoding, separator))


def find_separator(path: Path, encoding: str, wanted: str = "", is_csv: bool = False) -> str:
    """Returns the separator of the first lines, or "" if most of them have one column."""
    lines = list(itertools.islice(filter(str.strip, read_lines(path, encoding)), 200))
    head = list(itertools.dropwhile(lambda line: line.startswith("#"), lines)) or lines
    wanted = "\t" if wanted in ("tab", r"\t") else wanted
    if wanted and any(wanted in line for line in head):  # the setting may be for another corpus
        return wanted
    if not (is_csv or format_suffix(path) == ".csv"):
        counts = {
            separator: sum(separator in line.strip() for line in head)
            for separator in ("\t", "|||")
        }
        best = max(counts, key=counts.__getitem__)
        return best if 2 * counts[best] > len(head) else ""
    if head and (hint := _EXCEL_HINT.fullmatch(head[0])):
        return hint[1]
    best = max("\t;|,", key=partial(_regularity, head))
    return best if _regularity(head, best) else ""


def _regularity(lines: list[str], separator: str) -> int:
    """Counts the rows that have the usual number of cells, or returns 0 if that number is 1."""
    widths: collections.Counter[int] = collections.Counter()
    with contextlib.suppress(csv.Error):  # the wrong separator, or the lines end inside a cell
        widths.update(map(len, _csv_reader(lines, separator)))
    rows = max((count for width, count in widths.items() if width > 1), default=0)
    return rows if rows >= widths[1] else 0


def _is_quoted(path: Path, encoding: str, separator: str) -> bool:
    """Whether all quotes stand where a spreadsheet puts them. One bare quote shows they do not.

    Text has quotes too, and taking them for quoting would swallow separators and whole lines.
    """
    cell = rf'(?:{_QUOTED.pattern}|[^"{re.escape(separator)}]*+)'
    spreadsheet_row = re.compile(rf"{cell}(?:{re.escape(separator)}{cell})*+")
    lines, any_quote = read_lines(path, encoding), False
    for line in lines:
        if '"' not in line or (line.startswith("#") and separator not in line):
            continue
        any_quote, row = True, [line]
        if line.count('"') % 2:
            for following in itertools.islice(lines, _MOST_LINES_IN_A_ROW):
                row.append(following)
                if following.count('"') % 2:
                    break
        text = "\n".join(row)
        # A quotation that opens in one pair and closes in another looks like one cell.
        if not spreadsheet_row.fullmatch(text) or any(
            separator in quoted and ("\n" in quoted or quoted == text)
            for quoted in _QUOTED.findall(text)
        ):
            return False
    return any_quote


def _split_rows(path: Path, encoding: str, separator: str) -> Iterator[Row]:
    for number, line in enumerate(read_lines(path, encoding), start=1):
        yield Row(number, [_unquote(cell).strip() for cell in line.split(separator)])


def _unquote(cell: str) -> str:
    """Removes a spreadsheet's quotes from a cell that has doubled quotes inside."""
    doubled = '""' in cell and len(cell) > 2 and _QUOTED.fullmatch(cell)
    return cell[1:-1].replace('""', '"') if doubled else cell


def _csv_reader(lines: Iterable[str], separator: str, skip_spaces: bool = True) -> "Reader":
    ended = (line + "\n" for line in lines)
    return csv.reader(ended, delimiter=separator, strict=True, skipinitialspace=skip_spaces)


def _csv_rows(path: Path, encoding: str, separator: str) -> Iterator[Row]:
    lines = read_lines(path, encoding)
    reader, start = _csv_reader(lines, separator), 1
    try:
        for cells in reader:
            if start > 1 or not _EXCEL_HINT.fullmatch(separator.join(cells)):
                yield Row(start, [cell.replace("\n", " ").strip() for cell in cells])
            start = reader.line_num + 1
    except csv.Error as error:
        raise _unmatched_quotes(path, start, error) from None


def _unmatched_quotes(path: Path, line: int, error: csv.Error) -> UserError:
    return UserError(
        f"{path}, line {line}: a cell is too long, or its quotes do not match ({error}). A cell "
        f"that starts with a quote must end with one, and double those inside."
    )


def delimited_records(path: Path, data: ConfigDict, suffix: str, column: str) -> Records:
    """Returns the rows below a table's header, with every character of their cells.

    The header is the first row near the top that names `column`. If none does, the table's first
    row lends its cells as names, for a message. An empty row between others gives empty cells.
    """
    separator, is_quoted = _dialect(path, data, suffix)

    def rows(skip_spaces: bool) -> Iterator[Row]:
        lines = (line for _, line in _numbered_lines(path, data.encoding))
        if is_quoted:
            return _long_csv_rows(path, lines, separator, skip_spaces)
        return (Row(at, line.split(separator)) for at, line in enumerate(lines, start=1))

    def read() -> Iterator[Record]:
        top = list(itertools.islice((row for row in rows(True) if row.filled), MOST_TITLE_ROWS))
        named = [row for row in top if column in (cell.strip().casefold() for cell in row.cells)]
        for header in (named or top)[:1]:
            labels = [cell.strip() for cell in header.cells]
            width = max((at + 1 for at, label in enumerate(labels) if label), default=0)
            start = header.line + 1 if named else header.line
            # Only if the header is typed as "id, text" is a space after a comma no part of a cell.
            as_typed = next(row.cells for row in rows(False) if row.line == header.line)
            body = (row for row in rows(as_typed != header.cells) if row.line >= start)
            for line, cells in without_empty_end(body):
                if "".join(cells).strip() and (len(cells) < width or any(cells[len(labels) :])):
                    raise wrong_width(str(path), line, len(cells), len(labels))
                yield line, dict(itertools.zip_longest(labels, cells[:width], fillvalue=""))

    return Records(str(path), read)


def _long_csv_rows(
    path: Path, lines: Iterable[str], separator: str, skip_spaces: bool
) -> Iterator[Row]:
    reader = _csv_reader(lines, separator, skip_spaces)
    while True:
        # A cell may be a whole document. The limit is the whole process's, so it is put back.
        start, usual_limit = reader.line_num + 1, csv.field_size_limit(MAX_RECORD_CHARACTERS)
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise _unmatched_quotes(path, start, error) from None
        finally:
            csv.field_size_limit(usual_limit)
        if cells is None:
            return
        yield Row(start, cells)


def without_empty_end(rows: Iterable[Row]) -> Iterator[Row]:
    """Yields the rows up to the last one that has any text."""
    empty_rows: list[Row] = []
    for row in rows:
        if "".join(row.cells).strip():
            yield from empty_rows
            yield row
            empty_rows = []
        else:
            empty_rows.append(row)


def wrong_width(name: str, line: int, cells: int, width: int) -> UserError:
    columns = "1 column" if cells == 1 else f"{cells} columns"
    return UserError(
        f"{name}, line {line}: has {columns}, where the table has {width}. "
        f"Mend that line: a separator is missing, or stands in the text."
    )


def file_records(path: Path, encoding: str, suffix: str, only: str = "") -> Records:
    """Opens a JSON or Parquet file. If the column `only` exists, the others may be left out."""
    if suffix == ".parquet":
        return Records(str(path), partial(_parquet_records, path, only), "row")
    start = next(filter(None, map(str.lstrip, read_chunks(path, encoding))), "")
    unit = "item" if start.startswith("[") else "line"
    return Records(str(path), partial(_json_records, path, encoding, unit), unit)


def _json_records(path: Path, encoding: str, unit: str) -> Iterator[Record]:
    """Yields the object on each line, or the objects of an array, which is held in memory."""
    parse = json.JSONDecoder(parse_int=Number, parse_float=Number, parse_constant=Number).decode
    items: Iterable[tuple[int, object]]
    number, cause = 0, ""
    try:
        if unit == "item":
            items = enumerate(parse("".join(read_chunks(path, encoding))), start=1)
        else:
            items = _json_lines(path, encoding)
        for number, item in items:
            record = item if unit == "item" else parse(str(item))
            if not isinstance(record, dict):
                break
            yield number, record
        else:
            return
    except (json.JSONDecodeError, RecursionError) as error:
        number, unit = number or getattr(error, "lineno", 1), "line"
        cause = f" ({getattr(error, 'msg', 'nested too deeply')})"
    raise UserError(
        f"{path}, {unit} {number}: not a JSON object{cause}. Give one array of objects, or an "
        f'object on each line, such as {{"source": "...", "target": "..."}} or {{"text": "..."}}.'
    )


def _json_lines(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    """Yields the lines that are not blank, with their numbers."""
    for number, line in _numbered_lines(path, encoding):
        if line := line.lstrip("\ufeff").strip():
            yield number, line


def _numbered_lines(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    """Yields numbered lines unchanged. Unlike in `read_lines`, a line may be a whole document."""
    line_ends, number = io.IncrementalNewlineDecoder(None, True), 1
    pending: list[str] = []  # the start of a line that earlier chunks held
    pending_length = 0
    for chunk in itertools.chain(read_chunks(path, encoding), ["\n"]):
        *ends, rest = line_ends.decode(chunk).split("\n")
        for end in ends:
            yield number, "".join([*pending, end]) if pending else end
            pending, pending_length, number = [], 0, number + 1
        pending.append(rest)
        if (pending_length := pending_length + len(rest)) > MAX_RECORD_CHARACTERS:
            raise UserError(
                f"{path}, line {number}: more than {MAX_RECORD_CHARACTERS:,} characters. Put each "
                f"row on a line of its own, or save so long a text as a text file."
            )


def _parquet_records(path: Path, only: str) -> Iterator[Record]:
    import pyarrow as pa  # slow to import
    from pyarrow.parquet import ParquetFile

    with open_seekable(path, b"PAR1", "is no Parquet file. Check its name.") as file:
        try:  # with these options, a row group is not read whole
            table = ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            wanted = [name for name in table.schema_arrow.names if name.casefold() == only]
            batches = table.iter_batches(_PARQUET_ROWS, columns=wanted or None, use_threads=False)
            yield from enumerate((row for batch in batches for row in batch.to_pylist()), start=1)
        except (pa.ArrowException, OSError, ValueError) as error:
            raise UserError(
                f"{path} is damaged or cut short ({first_line(error)}). Get it again."
            ) from None


def choose_sheet(path: Path, wanted: str) -> str:
    """Returns the sheet of that name, or the only visible sheet that holds a table."""
    with _workbook(path) as book:
        if wanted in book.sheetnames:
            return wanted
        sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        widths = {sheet.title: _width(sheet) for sheet in sheets}
        candidates = [title for title, width in widths.items() if width > 1]
        candidates = (
            candidates or [title for title, width in widths.items() if width] or book.sheetnames[:1]
        )
    if len(candidates) > 1:
        raise UserError(
            f"{path} has the sheets {', '.join(map(repr, candidates))}"
            f"{f', and no {wanted!r}' if wanted else ''}. Name one: --config.data.sheet for train "
            f"and prepare, --sheet elsewhere."
        )
    if len(widths) > 1:
        log.info("%s: reading the sheet %r.", path, candidates[0])
    return candidates[0]


def sheet_rows(path: Path, title: str) -> Iterator[Row]:
    with _workbook(path) as book:
        sheet = book[title]
        sheet.reset_dimensions()  # some programs store wrong ones, which would cut rows off
        for number, cells in enumerate(sheet.iter_rows(), start=1):
            yield Row(number, [_shown(cell, path, number) for cell in cells])


def _width(sheet: "ReadOnlyWorksheet") -> int:
    sheet.reset_dimensions()
    rows = sheet.iter_rows(max_row=100, values_only=True)
    return max((sum(value is not None for value in row) for row in rows), default=0)


def _shown(cell: "Cell", path: Path, line: int) -> str:
    """Returns a cell's text as Excel shows it, for the formats that typing can bring about."""
    value, style = cell.value, cell.number_format or "General"
    if isinstance(value, str):  # the format's escapes, such as _x000D_ for a carriage return
        text = re.sub(r"_x(00[0-9A-F]{2})_", lambda match: chr(int(match[1], 16)), value)
        return clean(text, str(path), line).strip()
    if value is None or isinstance(value, bool):
        return "" if value is None else str(value).upper()
    if isinstance(value, int | float):
        number = decimal.Decimal(f"{value:.15g}" if isinstance(value, float) else value)
        if style.lower() in ("general", "@"):
            return f"{number:f}"
        if form := _NUMBER_FORMAT.fullmatch(style):
            places = len(form["places"] or "")
            width = len(form["whole"]) + bool(places) + places + (number < 0) + len(form["percent"])
            spec = f"0{width}{',' if form['commas'] else ''}.{places}{form['percent'] or 'f'}"
            with decimal.localcontext(rounding=decimal.ROUND_HALF_UP):
                return format(number, spec)
    if isinstance(value, datetime.date) and style.lower().replace("\\", "") == "yyyy-mm-dd":
        return f"{value:%Y-%m-%d}"
    unshown = Unshown(value)
    unshown.refusal = (
        f"{path}, cell {cell.coordinate}: Excel stores {value} and shows it in the format "
        f"{style!r}, which is not read. Format the cell as Text and type it again, or save the "
        f"sheet as CSV UTF-8."
    )
    return unshown


@contextlib.contextmanager
def _workbook(path: Path) -> Iterator["Workbook"]:
    import openpyxl  # slow to import

    refusal = "is no Excel workbook. If it is text, name it .csv or .tsv."
    with open_seekable(path, b"PK", refusal) as file:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # openpyxl warns of styles, which play no part here
                book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            with contextlib.closing(book):
                yield book
        except UserError:
            raise
        except Exception as error:  # the zip and XML readers raise many types
            raise UserError(
                f"{path} is a damaged workbook ({error}). Save it again, or as .csv."
            ) from error
