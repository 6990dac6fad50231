"""The rules of `data.paragraphs`: from a book as it was downloaded to its paragraphs."""

import itertools
import re
import unicodedata
from collections.abc import Iterable

from attnlab.data.readers.text import normalise_spaces

_START = re.compile(r"\*{3} ?START OF TH(E|IS) PROJECT GUTENBERG|\*END\*.*SMALL PRINT", re.I)
_END = re.compile(r"(\*{3} ?)?END OF (TH(E|IS) )?PROJECT GUTENBERG", re.I)
_STOP = re.compile(r"[.!?,;:。！？…][\"'”’»)」』]*$")
_WRAP_WIDTHS = range(40, 121)


def book_paragraphs(book: str) -> list[str]:
    lines = unicodedata.normalize("NFC", book).split("\n" if "\n" in book else "\r")
    return paragraphs(_without_licence([line.lstrip("\ufeff") for line in lines]))


def paragraphs(lines: Iterable[str]) -> list[str]:
    """Splits hard-wrapped text at its blank lines. In other text, each line is a paragraph."""
    runs = itertools.groupby((line.rstrip() for line in lines), bool)
    blocks = [list(block) for has_text, block in runs if has_text]
    if _is_wrapped(blocks):
        return [normalise_spaces(" ".join(block)) for block in blocks]
    return [normalise_spaces(line) for block in blocks for line in block]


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
    """Returns the lines between Project Gutenberg's marks, for one book or several in a row."""
    kept, inside = [], not any(map(_START.match, lines))
    for line in lines:
        if _START.match(line) or _END.match(line):
            inside = bool(_START.match(line))
            kept.append("")
        elif inside:
            kept.append(line)
    return kept
