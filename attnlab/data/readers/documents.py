"""A language model's corpus: each text file, or each row of JSON, Parquet or TFDS, is a document.

The text stays as it is. Only a file's byte-order mark is dropped, and in a text file CRLF becomes a
line feed.
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from attnlab.data.readers.formats import RECORD_SUFFIXES, Number, Records, file_records
from attnlab.data.readers.tables import names_a_side
from attnlab.data.readers.text import format_suffix, read_chunks, warn_of_lost_letters
from attnlab.errors import UserError

# The pieces of one text, so that it need not fit in memory. An empty text has none.
Document = Iterator[str]

PIECE_CHARACTERS = 1 << 18  # at most 1 MB as UTF-8
# The last place for a cut, best kind first. At the first two, tokenizers end a token anyway.
_CUTS = [re.compile(f".*{cut}", re.DOTALL) for cut in (r"\S(?= )", r"\S\n(?=\S)", r"\n(?=.)")]
_SAMPLED_FILES = 20


def read_documents(
    corpus: str, sources: Sequence[Path | Records], data: ConfigDict
) -> Iterator[Document]:
    """`corpus` is the user's name for the files or data sets in `sources`."""
    has_text = False
    for document in (one for source in sources for one in _documents(source, data)):
        if not has_text and (start := next(document, "")):
            has_text, document = True, itertools.chain([start], document)
            warn_of_lost_letters(corpus, start.split("\n")[:1000])
        yield document
    if not has_text:
        raise UserError(f"The corpus {corpus} holds no text. Check that it is the right one.")


def _documents(source: Path | Records, data: ConfigDict) -> Iterator[Document]:
    if not isinstance(source, Records):
        if format_suffix(source) not in RECORD_SUFFIXES:
            yield _pieces(_without_crlf(read_chunks(source, data.encoding)))
            return
        source = file_records(source, data.encoding, only=_column(data))
    for number, record in source.read():
        yield _pieces([_text(record, _column(data), f"{source.name}, {source.unit} {number}")])


def _column(data: ConfigDict) -> str:
    return data.target_column.strip().casefold() or "text"


def _text(record: Mapping[str, Any], column: str, place: str) -> str:
    key = column if column in record else next((k for k in record if k.casefold() == column), None)
    if key is None:
        raise UserError(
            f"{place}: has no column {column!r}, only {list(record)[:20]}. Mend that, or name the "
            f"column that holds the text: --config.data.target_column for train and prepare, "
            f"--target_column elsewhere."
        )
    value = record[key]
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
        text, held = held + chunk.removesuffix("\r"), "\r" * chunk.endswith("\r")
        yield text.replace("\r\n", "\n")
    yield held


def _pieces(chunks: Iterable[str]) -> Document:
    """The same text, cut where tokenising the pieces equals tokenising the whole."""
    rest = ""
    for chunk in chunks:
        text, start = rest + chunk, 0
        while (limit := start + PIECE_CHARACTERS) < len(text):
            found = next(filter(None, (cut.match(text, start, limit + 1) for cut in _CUTS)), None)
            end = found.end() if found else limit
            yield text[start:end]
            start = end
        rest = text[start:]
    if rest:
        yield rest


def files_hold_documents(paths: Sequence[Path], data: ConfigDict) -> bool | None:
    """True for documents, False for pairs, and None if the first files are unclear or disagree."""
    verdicts = {_file_holds_documents(path, data) for path in paths[:_SAMPLED_FILES]} or {True}
    return verdicts.pop() if len(verdicts) == 1 else None


def _file_holds_documents(path: Path, data: ConfigDict) -> bool | None:
    if format_suffix(path) in RECORD_SUFFIXES:
        records = file_records(path, data.encoding, _column(data)) if path.is_file() else None
        return rows_are_documents(records, data)
    if data.source_column or data.separator:
        return False
    # A pipe is not looked into, as it can be read only once.
    start = next(read_chunks(path, data.encoding), "") if path.is_file() else ""
    lines = [line.strip() for line in start.splitlines()]  # a tab that indents splits nothing
    split = ["\t" in line or "|||" in line for line in lines if line and line[0] != "#"]
    return None if split and sum(split) >= 0.8 * len(split) else True


def rows_are_documents(records: Records | None, data: ConfigDict) -> bool | None:
    """By the first row, or by the settings alone if the rows are absent."""
    if data.source_column:
        return False
    if records is None or (first := next(records.read(), None)) is None:
        return False if data.source_lang else None
    if _column(data) not in map(str.casefold, first[1]):
        return False
    return None if names_a_side(_column(data)) else True
