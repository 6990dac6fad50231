"""The rules of `data.paragraphs`: from a book as it was downloaded to its paragraphs."""

import itertools
import re
import unicodedata
from collections.abc import Iterable

from attnlab.data.readers.text import tidy

_START = re.compile(r"\*{3} ?START OF TH(E|IS) PROJECT GUTENBERG|\*END\*.*SMALL PRINT", re.I)
_END = re.compile(r"(\*{3} ?)?END OF (TH(E|IS) )?PROJECT GUTENBERG", re.I)
_STOP = re.compile(r"[.!?,;:。！？…][\"'”’»)」』]*$")
_WRAP_WIDTHS = range(40, 121)


def book_paragraphs(book: str) -> list[str]:
    lines = unicodedata.normalize("NFC", book).split("\n" if "\n" in book else "\r")
    return paragraphs(_without_licence([line.lstrip("\ufeff") for line in lines]))


def paragraphs(lines: Iterable[str]) -> list[str]:
    """In hard-wrapped text a blank line ends a paragraph. In any other, each line is one."""
    runs = itertools.groupby((line.rstrip() for line in lines), bool)
    blocks = [list(block) for has_text, block in runs if has_text]
    if _is_wrapped(blocks):
        return [tidy(" ".join(block)) for block in blocks]
    return [tidy(line) for block in blocks for line in block]


def _is_wrapped(blocks: list[list[str]]) -> bool:
    """Whether most lines end because the next word did not fit, and not at a punctuation mark."""
    breaks = [pair for block in blocks for pair in itertools.pairwise(block)]
    if not breaks:
        return False
    width = sorted(len(line) for line, _ in breaks)[len(breaks) * 95 // 100]
    full = sum(len(line) + 1 + len(after.split()[0][:15]) > 0.8 * width for line, after in breaks)
    stops = sum(bool(_STOP.search(line)) for line, _ in breaks)
    return width in _WRAP_WIDTHS and full >= 0.6 * len(breaks) and stops <= len(breaks) / 2


def _without_licence(lines: list[str]) -> list[str]:
    """What stands between Project Gutenberg's marks, of one book or several in a row."""
    kept, inside = [], not any(map(_START.match, lines))
    for line in lines:
        if _START.match(line) or _END.match(line):
            inside = bool(_START.match(line))
            kept.append("")
        elif inside:
            kept.append(line)
    return kept
