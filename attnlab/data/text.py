"""Bytes to lines: the one place that knows of compression, encodings and line ends."""

import codecs
import gzip
import io
import itertools
import unicodedata
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from attnlab.errors import UserError

MAX_LINE_CHARACTERS = 1_000_000
_CHUNK = 1 << 16
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def open_binary(path: Path) -> io.BufferedReader:
    try:
        return path.open("rb")
    except FileNotFoundError:
        raise UserError(f"There is no file {path}. Check the path.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


def read_lines(path: Path, encoding: str = "utf-8") -> list[str]:
    with open_binary(path) as stream:
        return list(stream_lines(stream, str(path), encoding))


def stream_lines(stream: Any, name: str, encoding: str = "utf-8") -> Iterator[str]:
    """The lines of a buffered binary stream, plain or gzipped, each as soon as it has arrived.

    Only a line feed ends a line, so that a stray carriage return or U+2028 cannot shift one side
    of a corpus against the other. A file without any line feed is split at carriage returns.
    """
    pending, line_end, count = "", "", 0
    try:
        for text in itertools.chain(_decode(stream, name, encoding), [None]):
            pending += text or ""
            if not line_end and "\n" in pending:
                line_end = "\n"
            elif not line_end and (text is None or len(pending) > MAX_LINE_CHARACTERS):
                line_end = "\r"
            if not line_end:
                continue
            *lines, pending = pending.split(line_end)
            for line in lines + ([pending] if text is None and pending else []):
                count += 1
                yield _clean(line, f"{name}, line {count}")
            if len(pending) > MAX_LINE_CHARACTERS:
                _clean(pending, f"{name}, line {count + 1}")
    except UnicodeDecodeError as error:
        before = pending + error.object[: error.start].decode(error.encoding, "replace")
        number = count + before.count(line_end or "\n") + 1
        raise UserError(
            f"{name}, line {number}: not {error.encoding} text. Save the file as UTF-8, or name "
            f"its encoding: --config.data.encoding=cp1252 for train, --encoding=cp1252 elsewhere."
        ) from None


def _clean(line: str, place: str) -> str:
    if "\0" in line:
        raise UserError(f"{place}: holds a NUL, so this is not text. Save the file as UTF-8 text.")
    if len(line) > MAX_LINE_CHARACTERS:
        raise UserError(
            f"{place}: more than {MAX_LINE_CHARACTERS:,} characters. Put one sentence on a line."
        )
    line = line.lstrip("\ufeff").rstrip("\r").replace("\r", " ").replace("\n", " ")
    return unicodedata.normalize("NFC", line)


def _decode(stream: Any, name: str, encoding: str) -> Iterator[str]:
    if stream.peek(2)[:2] == b"\x1f\x8b":
        stream = gzip.GzipFile(fileobj=stream)
    try:
        chunk = stream.read1(_CHUNK)
        encoding = next((codec for mark, codec in _MARKS if chunk.startswith(mark)), encoding)
        decoder = codecs.getincrementaldecoder(encoding)()
        while chunk:
            yield decoder.decode(chunk)
            chunk = stream.read1(_CHUNK)
        yield decoder.decode(b"", final=True)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UserError(f"{name} is a damaged gzip file ({error}). Get it again.") from None
    except LookupError:
        raise UserError(f"{encoding!r} is no known encoding. Try utf-8 or cp1252.") from None
