"""A language model's corpus: each text file, or each row of a table, is a document.

The text stays as it is. Only a file's byte-order mark is dropped, and in a text file CRLF becomes a
line feed.
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from ml_collections import ConfigDict

from attnlab.data.readers import formats
from attnlab.data.readers.formats import DELIMITED_SUFFIXES, RECORD_SUFFIXES, Number, Records
from attnlab.data.readers.tables import (
    has_header,
    is_row_id,
    names_a_pair,
    names_a_side,
)
from attnlab.data.readers.text import read_chunks, warn_of_lost_letters
from attnlab.errors import UserError

# The pieces of one text, so that it need not fit in memory. An empty text has none.
Document = Iterator[str]

PIECE_CHARACTERS = 1 << 18  # at most 1 MB as UTF-8
# The last place for a cut, best kind first. At the first two, tokenizers end a token anyway.
_CUTS = [re.compile(f".*{cut}", re.DOTALL) for cut in (r"\S(?= )", r"\S\n(?=\S)", r"\n(?=.)")]
_OTHER_TEXT_COLUMNS = ("content", "body", "document")
_CHATS = ("messages", "conversations")  # the usual names of a column that holds a chat


def read_documents(
    corpus: str, sources: Iterable[Path | Records], data: ConfigDict
) -> Iterator[Document]:
    """Yields the documents of `sources`. `corpus` is the user's name for them, for messages."""
    has_text = False
    for document in itertools.chain.from_iterable(_documents(source, data) for source in sources):
        if not has_text and (start := next(document, "")):
            has_text, document = True, itertools.chain([start], document)
            warn_of_lost_letters(corpus, start.split("\n")[:1000])
        yield document
    if not has_text:
        raise UserError(f"The corpus {corpus} holds no text. Check that it is the right one.")


def _documents(source: Path | Records, data: ConfigDict) -> Iterator[Document]:
    column = _column(data)
    if isinstance(source, Records):
        yield from (_pieces([text]) for text in _texts(source, column))
    elif records := _file_records(source, data, column):
        yield from _documents(records, data)
    else:
        yield _pieces(_without_crlf(read_chunks(source, data.encoding)))


def _file_records(path: Path, data: ConfigDict, column: str) -> Records | None:
    """Returns the rows of a file, or None if it is a text file."""
    suffix = formats.format_of(path, data)
    if suffix in RECORD_SUFFIXES:
        return formats.file_records(path, data.encoding, suffix, only=column)
    if suffix in DELIMITED_SUFFIXES and not data.legacy_reading:
        return formats.delimited_records(path, data, suffix, column)
    return None


def column_texts(path: Path, data: ConfigDict) -> Iterator[str] | None:
    """Yields a table's prompts or documents unchanged. Returns None if no header names them."""
    column = data.source_column.strip().casefold() or _column(data)
    records = _file_records(path, data, column) if path.is_file() else None
    if records and column in map(str.casefold, _labels(records)):
        return _texts(records, column)
    return None


def _labels(records: Records) -> list[str]:
    return next((list(record) for _, record in records.read()), [])


def _column(data: ConfigDict) -> str:
    return data.target_column.strip().casefold() or "text"


def _texts(records: Records, column: str) -> Iterator[str]:
    for number, record in records.read():
        yield _text(record, column, f"{records.name}, {records.unit} {number}")


def _text(record: Mapping[str, object], column: str, place: str) -> str:
    key = column if column in record else next((k for k in record if k.casefold() == column), None)
    value = None if key is None else record[key]
    if not isinstance(value, str) and any(isinstance(record.get(name), list) for name in _CHATS):
        raise UserError(
            f"{place}: holds a chat's messages, and a language model reads one text from each row. "
            f"Write each chat as the model should see it, into a column named 'text'. If a column "
            f"has that text already, name it in data.target_column or --target_column."
        )
    if key is None:
        raise UserError(
            f"{place}: has no column {column!r}, only {[label[:40] for label in record][:20]}. "
            f"Which column holds the text? Name it: --config.data.target_column for train and "
            f"prepare, --target_column elsewhere. To train on pairs instead, set "
            f"--config.data.running_text=False."
        )
    if isinstance(value, Number) or not isinstance(value, str | bytes):
        shown = "null" if value is None else str(value)[:40]
        raise UserError(f"{place}: {key!r} is {shown}, which is not text. Mend it or remove it.")
    try:  # JSON can spell half of a surrogate pair, which no tokenizer takes
        return (value if isinstance(value, bytes) else value.encode()).decode()
    except UnicodeError:
        raise UserError(f"{place}: {key!r} is not valid Unicode. Mend it or remove it.") from None


def _without_crlf(chunks: Iterable[str]) -> Iterator[str]:
    held = ""  # a carriage return whose line feed may start the next chunk
    for chunk in chunks:
        text, held = held + chunk.removesuffix("\r"), "\r" if chunk.endswith("\r") else ""
        yield text.replace("\r\n", "\n")
    yield held


def _pieces(chunks: Iterable[str]) -> Document:
    """Cuts a text into pieces, where tokenising the pieces equals tokenising the whole."""
    rest = ""
    for chunk in chunks:
        text, start = rest + chunk, 0
        while (limit := start + PIECE_CHARACTERS) < len(text):
            match = next(filter(None, (cut.match(text, start, limit + 1) for cut in _CUTS)), None)
            end = match.end() if match else limit
            yield text[start:end]
            start = end
        rest = text[start:]
    if rest:
        yield rest


def files_hold_documents(paths: Sequence[Path], data: ConfigDict) -> bool | None:
    """Returns True for documents, False for pairs, and None if the files are unclear."""
    verdicts = {_file_holds_documents(path, data) for path in paths} or {True}
    if verdicts == {False, None}:  # a table of pairs settles what the tabbed files beside it are
        return False
    return verdicts.pop() if len(verdicts) == 1 else None


def _file_holds_documents(path: Path, data: ConfigDict) -> bool | None:
    suffix = formats.format_of(path, data)
    if suffix in RECORD_SUFFIXES:
        records = _file_records(path, data, _column(data)) if path.is_file() else None
        return rows_are_documents(records, data)
    if suffix in DELIMITED_SUFFIXES and not data.legacy_reading:
        return _table_holds_documents(path, data)
    if data.source_column or data.separator:
        return False
    # A pipe is not looked into, as it can be read only once.
    start = next(read_chunks(path, data.encoding), "") if path.is_file() else ""
    lines = [line.strip() for line in start.splitlines()]  # a tab that indents splits nothing
    split = ["\t" in line or "|||" in line for line in lines if line and line[0] != "#"]
    return None if split and sum(split) >= 0.8 * len(split) else True


def _table_holds_documents(path: Path, data: ConfigDict) -> bool | None:
    """Whether a CSV or TSV file holds documents. Only its header can show that it does."""
    records = _file_records(path, data, _column(data)) if path.is_file() else None
    labels = [label for label in _labels(records) if label] if records else []
    if data.source_column or not labels:
        return False
    text_columns = [label for label in labels if not is_row_id(label)]
    if _column(data) in map(str.casefold, labels):
        if len(text_columns) > 1 and names_a_pair(labels, data):
            return False
        # Two columns such as text,summary could be a pair.
        return None if len(labels) == len(text_columns) == 2 else True
    if len(text_columns) == 1:
        return has_header(labels, data)
    has_texts = any(label.casefold() in _OTHER_TEXT_COLUMNS for label in labels)
    return has_texts and not names_a_pair(labels, data)


def rows_are_documents(records: Records | None, data: ConfigDict) -> bool | None:
    """Whether rows are documents, judging by the first row, or without rows by the settings.

    Rows that are not clearly pairs count as documents, whose reader asks for the text's column.
    """
    if data.source_column:
        return False
    if records is None:
        return False if data.source_lang else None
    if _column(data) not in map(str.casefold, labels := _labels(records)):
        return not (data.legacy_reading or names_a_pair(labels, data))
    return None if names_a_side(_column(data)) else True
