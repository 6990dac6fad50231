"""Turns a file's bytes into its lines: compression, encodings and line ends."""

import codecs
import contextlib
import io
import itertools
import logging
import re
import tempfile
import unicodedata
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, cast

from charset_normalizer.utils import identify_sig_or_bom
from xopen import xopen

from attnlab.errors import UserError, first_line
from attnlab.runtime.storage import cloud_errors, open_buffered

log = logging.getLogger(__name__)

MAX_LINE_CHARACTERS = 1_000_000
_SURROGATE = re.compile("[\ud800-\udfff]")
_NAME_THE_ENCODING = (
    "Save the file as UTF-8 text, or name its encoding: --config.data.encoding=cp1252 for train "
    "and prepare, --encoding=cp1252 elsewhere."
)
_COMPRESSED = {".gz", ".bz2", ".xz", ".zst", ".zstd", ".zip"}
_CHUNK = 1 << 16
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_SOURCE_CODE = re.compile(
    r"\.(pyi?|typed|ipynb|[ch](pp)?|cc|cu|cs|java|kt|scala|go|rs|[jt]sx?|rb|php|pl|lua|r|jl|swift"
    r"|hs|ml|lean|sh|css)"
)
_REFUSED = {
    b"\xd0\xcf\x11\xe0": "is an old or encrypted Office file. Save it as .xlsx without a password",
    b"PAR1\x15": "is a Parquet file. Give it as one file named .parquet",
    b"%PDF-": "is a PDF, not text. Save its text as UTF-8",
}


def read_lines(path: Path, encoding: str = "utf-8", verbatim: bool = False) -> Iterator[str]:
    with open_binary(path) as stream:
        for lines in stream_blocks(stream, str(path), encoding, verbatim):
            yield from lines


def read_chunks(path: Path, encoding: str) -> Iterator[str]:
    """Yields the text unchanged but for a byte-order mark, in chunks that may end anywhere."""
    with open_binary(path) as stream:
        yield from filter(None, _decode(stream, str(path), encoding))


def stream_blocks(
    stream: io.BufferedReader, name: str, encoding: str = "utf-8", verbatim: bool = False
) -> Iterator[list[str]]:
    """Reads a buffered binary stream, and yields a list of complete lines after each read.

    Only a line feed ends a line, so that a stray carriage return or U+2028 cannot shift one side
    of a corpus against the other. A file without any line feed is split at carriage returns.
    The lines are cleaned, unless they are wanted `verbatim`.
    """
    pending, line_end, count = "", "", 0
    for text in itertools.chain(_decode(stream, name, encoding), [None]):
        pending += text or ""
        if not line_end and "\n" in pending:
            line_end = "\n"
        elif not line_end and (text is None or len(pending) > MAX_LINE_CHARACTERS):
            line_end = "\r"
        *lines, pending = pending.split(line_end or "\n")
        if (text is None and pending.lstrip("\ufeff")) or len(pending) > MAX_LINE_CHARACTERS:
            lines.append(pending)
        cleaned = [clean(line, name, number) for number, line in enumerate(lines, start=count + 1)]
        yield [line.removesuffix("\r") for line in lines] if verbatim else cleaned
        count += len(lines)


def clean(text: str, name: str, line: int) -> str:
    """Returns a line or a table's cell as one line, with composed accents."""
    if "\0" in text:
        raise _binary(name, line)
    if len(text) > MAX_LINE_CHARACTERS:
        raise UserError(
            f"{name}, line {line}: more than {MAX_LINE_CHARACTERS:,} characters. Put one sentence "
            f"on a line."
        )
    require_unicode(text, f"{name}, line {line}")
    text = text.lstrip("\ufeff").rstrip("\r").replace("\r\n", " ")
    return unicodedata.normalize("NFC", text.replace("\r", " ").replace("\n", " "))


def require_unicode(text: str, place: str) -> None:
    """Refuses a string that holds bytes which could not be decoded."""
    # Python turns a command-line argument's invalid bytes into surrogates.
    if _SURROGATE.search(text):
        raise UserError(f"{place}: not utf-8 text. Give it in that encoding.")


def _decode(stream: io.BufferedReader, name: str, encoding: str) -> Iterator[str]:
    """Decodes a stream in chunks. A byte-order mark overrules `encoding`."""
    try:
        "".encode(encoding)
    except (LookupError, ValueError):
        raise UserError(f"{encoding!r} is no known encoding. Try utf-8 or cp1252.") from None
    chunks, line = uncompressed_chunks(stream, name), 1
    first = next(chunks, b"")
    encoding = identify_sig_or_bom(first)[0] or encoding
    try:
        for at, text in enumerate(codecs.iterdecode(itertools.chain([first], chunks), encoding)):
            if "\0" in text:
                raise _binary(name, line + text.count("\n", 0, text.index("\0")))
            line += text.count("\n")
            yield text if at else text.removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line += error.object.count(b"\n", 0, error.start)
        expected = encoding if error.encoding == "charmap" else error.encoding
        raise UserError(f"{name}, line {line}: not {expected} text. {_NAME_THE_ENCODING}") from None
    except UnicodeError as error:  # such as UTF-16 without a byte-order mark
        raise UserError(f"{name}: {error}. {_NAME_THE_ENCODING}") from None


def _binary(name: str, line: int) -> UserError:
    reason = "holds a NUL byte, so it is binary or in another encoding"
    return UserError(f"{name}, line {line}: {reason}. {_NAME_THE_ENCODING}")


def require_downloaded(path: Path, is_shard: bool = False) -> None:
    """Refuses what an unfinished download leaves: a Git LFS pointer, or an empty shard."""
    if not path.is_file():  # a pipe can be read only once
        return
    with open_binary(path) as file:
        start = file.read(len(_LFS_POINTER))
    if start == _LFS_POINTER:
        raise UserError(
            f"{path} is a Git LFS pointer, and not the file that it stands for. Run `git lfs pull` "
            f"in its repository, or download the file itself."
        )
    if is_shard and not start and not is_source_code(path):
        raise UserError(
            f"{path} is an empty file. If its download or copy failed, get it again. Otherwise "
            f"delete it."
        )


def require_file_encoding(path: Path, encoding: str) -> None:
    """Applies `require_encoding` to the whole of a text file."""
    is_text = format_suffix(path) not in (".xlsx", ".xlsm", ".parquet")
    if encoding != "utf-8" and is_text and path.is_file():
        with open_binary(path) as file:
            require_encoding(uncompressed_chunks(file, str(path)), str(path), encoding)


def require_encoding(chunks: Iterable[bytes], name: str, encoding: str) -> None:
    """Refuses UTF-8 text if the user named another encoding, which would garble it.

    Text in other encodings is seldom valid UTF-8, so text that decodes as UTF-8 is taken to be
    UTF-8.
    """
    try:
        if codecs.lookup(encoding).name.startswith("utf-8"):
            return
        is_ascii, decoder = True, codecs.getincrementaldecoder("utf-8")()
        for index, chunk in enumerate(chunks):
            if index == 0 and identify_sig_or_bom(chunk)[0]:
                return
            is_ascii &= decoder.decode(chunk).isascii()
    except (LookupError, UnicodeDecodeError):
        return
    if not is_ascii:
        raise UserError(
            f"{name} is UTF-8 text, whose letters would be garbled if it were read as {encoding}. "
            f"data.encoding and --encoding apply to every file. Save the other files as UTF-8 too, "
            f"and leave that setting out."
        )


def is_source_code(path: Path) -> bool:
    return bool(_SOURCE_CODE.fullmatch(path.suffix.lower()))


def format_suffix(path: Path) -> str:
    """Returns the suffix under any compression: ".csv" for a.CSV.gz, or for a zip of a.csv."""
    if path.suffix.lower() == ".zip" and path.is_file():
        with contextlib.suppress(OSError, zipfile.BadZipFile), open_buffered(path) as file:
            return Path(_only_member(zipfile.ZipFile(file), str(path))).suffix.lower()
    suffixes = [suffix.lower() for suffix in path.suffixes if suffix.lower() not in _COMPRESSED]
    return suffixes[-1] if suffixes else ""


def without_compression(path: Path) -> str:
    """Returns the file's name without the suffix of its compression."""
    return path.stem if path.suffix.lower() in _COMPRESSED else path.name


def open_binary(path: Path) -> io.BufferedReader:
    try:
        return open_buffered(path)
    except FileNotFoundError:
        raise UserError(f"There is no file {path}. Check the path.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from None


def uncompressed_chunks(stream: io.BufferedReader, name: str) -> Iterator[bytes]:
    """Yields the uncompressed bytes of a buffered stream, each piece as soon as it arrives."""
    start = stream.peek(16)[:16]
    for magic, reason in _REFUSED.items():
        if start.startswith(magic):
            raise UserError(f"{name} {reason}.")
    try:
        with cloud_errors():
            if start.startswith(b"PK\x03\x04"):
                archive = zipfile.ZipFile(stream)
                stream = cast(io.BufferedReader, archive.open(_only_member(archive, name)))
            plain = cast(io.BufferedReader, xopen(stream, "rb", threads=0))
            while start and (chunk := plain.read1(_CHUNK)):
                yield chunk
    except UserError:
        raise
    except Exception as error:  # each compression has its own types
        raise UserError(
            f"{name} is damaged, cut short or not compressed as its name says "
            f"({first_line(error)}). Get it again, or rename it."
        ) from None


@contextlib.contextmanager
def open_seekable(path: Path, magic: bytes, refusal: str) -> Iterator[IO[bytes]]:
    """Opens a binary file that starts with `magic`. A compressed one is unpacked into a copy."""
    with open_binary(path) as file:
        if file.peek(len(magic)).startswith(magic) and path.suffix.lower() != ".zip":
            yield file
            return
        chunks = uncompressed_chunks(file, str(path))
        if not (first := next(chunks, b"")).startswith(magic):
            raise UserError(f"{path} {refusal}")
        with tempfile.TemporaryFile() as copy:
            copy.writelines(itertools.chain([first], chunks))
            yield copy


def _only_member(archive: zipfile.ZipFile, name: str) -> str:
    if "xl/workbook.xml" in archive.namelist():
        raise UserError(f"{name} is an Excel workbook. Give it as one file named .xlsx.")
    # Names that start with . or _ are metadata: macOS's __MACOSX/._a, or Tatoeba's _about.txt.
    members = [m for m in archive.namelist() if m.rpartition("/")[2][:1] not in ("", ".", "_")]
    if len(members) != 1:
        raise UserError(f"{name} holds {len(members)} files. Unpack it, and name the one to read.")
    return members[0]


_LOST_LETTER = re.compile(r"[^\W\d]\?+[^\W\d]|(^|\s)\?{2,}|\ufffd")
# How the two or three bytes of a UTF-8 letter look in Windows-1252, such as Ã¶ for ö.
_GARBLED = re.compile("[ÂÃÄÅÐÑ][\x80-\xbfŸœž€‚„†‡ˆ‰Š™š]|â€")


def warn_of_lost_letters(name: str, lines: list[str]) -> None:
    """Warns of question marks or garbled letters, which a wrong encoding leaves behind."""
    damaged = [line for line in lines if _LOST_LETTER.search(line) and "://" not in line]
    if len(damaged) >= max(2, len(lines) / 50):
        log.warning(
            "%s: %d of its first %d lines have ? in place of letters, as in %r. If they were lost "
            "on export, save it again as UTF-8 or .xlsx.",
            *(name, len(damaged), len(lines), damaged[0][:80]),
        )
    if len(damaged := list(filter(_GARBLED.search, lines))) > len(lines) / 200:
        log.warning(
            "%s has garbled letters, as in %r. Some program has read UTF-8 text in another "
            "encoding. Get the original file, and save it as UTF-8.",
            *(name, damaged[0][:80]),
        )


_SPACES = re.compile(r"[ \t\r\n]{2,}|[\t\r\n]")


def normalise_spaces(text: str) -> str:
    """Returns the text with composed accents, single spaces and no line breaks."""
    if "  " in text or "\t" in text or "\n" in text or "\r" in text:  # far quicker than the search
        text = _SPACES.sub(" ", text)
    return unicodedata.normalize("NFC", text.strip())
