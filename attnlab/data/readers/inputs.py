"""The lines that a trained model is given, in chunks of bounded size."""

import io
import logging
import select
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import cast

from ml_collections import ConfigDict

from attnlab.batch import in_chunks
from attnlab.data.readers.documents import column_texts
from attnlab.data.readers.formats import format_of
from attnlab.data.readers.markup import TEST_SET_SUFFIXES, read_sources
from attnlab.data.readers.tables import TABLE_SUFFIXES, open_table
from attnlab.data.readers.text import (
    open_binary,
    require_downloaded,
    require_encoding,
    require_file_encoding,
    stream_blocks,
    warn_of_lost_letters,
)
from attnlab.errors import UserError

log = logging.getLogger(__name__)

_PAUSE = 0.05  # seconds without input, after which what has come is answered


def input_chunks(
    path: Path | None, data: ConfigDict, size: int, *, as_table: bool = False
) -> Iterator[list[str]]:
    """Yields a file's lines, a table's source column, or without a path standard input's lines.

    A pause in the input also ends a chunk, so that a person or a program gets an answer to each
    line before giving the next.
    """
    name = "standard input" if path is None else str(path)
    as_table = as_table or bool(data.separator)
    if path is None and as_table:
        raise UserError("A table cannot come from standard input. Name its file with --input.")
    suffix = ""
    if path is not None:
        require_downloaded(path)
        require_file_encoding(path, data.encoding)
        suffix = format_of(path, data, trust_name=True)
    if path is not None and suffix in TEST_SET_SUFFIXES:
        chunks = in_chunks(read_sources(path, data), size)
    elif path is not None and (as_table or suffix in TABLE_SUFFIXES):
        chunks = in_chunks(_source_column(path, data), size)
    else:
        chunks = _line_chunks(path, name, data, size)
    for index, chunk in enumerate(chunks):
        if index == 0:
            warn_of_lost_letters(name, chunk)
            split = ["\t" in line.strip() or "|||" in line for line in chunk if line]
            if len(chunk) > 1 and split and all(split):
                log.warning(
                    "Every line of %s has a tab or |||, and is read whole. If it is a table, give "
                    "it as --input with --source_column.",
                    name,
                )
        yield chunk


def _source_column(path: Path, data: ConfigDict) -> Iterator[str]:
    """Yields a table's sources. A language model's prompts keep their spaces and line breaks."""
    if data.running_text and (texts := column_texts(path, data)):
        return texts
    return (row[0] for row in open_table(path, data, ["source"], keep_every_row=True).rows())


def _line_chunks(path: Path | None, name: str, data: ConfigDict, size: int) -> Iterator[list[str]]:
    """Yields chunks of lines: unchanged for a language model, and stripped for other models."""
    stream = cast(io.BufferedReader, sys.stdin.buffer) if path is None else open_binary(path)
    waiting: list[str] = []
    try:
        if path is None or not path.is_file():  # a pipe can be checked only at its start
            require_encoding([stream.peek()], name, data.encoding)
        for lines in stream_blocks(stream, name, data.encoding, verbatim=data.running_text):
            waiting += lines if data.running_text else map(str.strip, lines)
            while len(waiting) >= size or (waiting and _pauses(stream)):
                yield waiting[:size]
                waiting = waiting[size:]
    finally:
        if path is not None:
            stream.close()
    if waiting:
        yield waiting


def _pauses(stream: io.BufferedReader) -> bool:
    try:
        return not select.select([stream], [], [], _PAUSE)[0]
    except (OSError, ValueError):  # no file of the system's
        return False
