"""Keeps the text of dev and test sets out of a language model's training text.

Texts are compared in a compact form: UTF-8 bytes without whitespace, with A to Z in lower case. An
excerpt is therefore found even if its lines were wrapped anew. Three things are left out:

- a document that is a copy of a scored document, however short;
- a long passage that a scored text has too;
- a whole line of a scored text, if it is too long to be a common phrase.

The training text streams past hash tables of the scored text. It is hashed only at every eighth
byte, as an array of 64-bit words, and each match of hashes is then checked on the bytes.
"""

import dataclasses
import itertools
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from attnlab.data.pairs import Continued, Pair

Span = tuple[int, int]  # a start and an end, in a compact text

_WORD = 8  # bytes. The training text is hashed at every multiple of this
_LINE_WINDOW, _PASSAGE_WINDOW = 32, 128  # bytes that are hashed together
# The scored text is hashed at every third byte. As 3 and 8 have no common factor, a window of each
# text starts at the same byte within the first 24 bytes of a shared passage.
_SCORED_STEP = 3
LONG_PASSAGE = _PASSAGE_WINDOW + _WORD * _SCORED_STEP - 1  # bytes that are always found
LONG_LINE = _LINE_WINDOW + _WORD
_BATCH_CHARACTERS = 1 << 18  # small enough for the processor's cache

_WHITESPACE = b" \t\n\r\f\v"
_IS_KEPT = np.isin(np.arange(256), list(_WHITESPACE), invert=True)
_LOWER_CASE = bytes(range(256)).lower()
_LETTER_OR_DIGIT = re.compile(r"[^\W_]")
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # odd, so that multiplying by it loses no bits


@dataclasses.dataclass
class LeftOut:
    """Counts what was left out of the training corpus."""

    rows: int = 0  # whole pairs, documents or paragraphs
    passages: int = 0  # parts of documents or paragraphs
    characters: int = 0  # the characters in those rows and passages
    checksum: int = 0  # a checksum of the text that was left out

    def add_text(self, text: str) -> None:
        self.characters += len(text)
        self.checksum = zlib.crc32(text.encode(), self.checksum)


def compact(text: str) -> bytes:
    return text.encode().translate(_LOWER_CASE, _WHITESPACE)


def repeats_the_start(text: str, corpus_start: str) -> bool:
    """Whether the text is one passage over and over, and the corpus starts with that passage."""
    content = compact(text)
    repeats = len(content) >= LONG_LINE and content.find(content[: len(content) // 2 + 1], 1) > 0
    return repeats and compact(corpus_start)[: len(content) // 2] in content


class ScoredText:
    """The text of the dev and test sets, indexed so that it can be found in the training text.

    `documents` must not be trained on whole, and `texts` neither whole nor in part. Under
    `paragraphs` the rows are paragraphs, and a short one such as "Yes." that recurs is no copy.
    """

    def __init__(self, documents: Iterable[str], texts: Sequence[str], paragraphs: bool) -> None:
        self._documents = set(map(compact, () if paragraphs else documents))
        self._paragraphs = paragraphs
        self._text = b"".join(map(compact, texts))
        self._passage_windows = _HashTable(*_scored_windows(self._text))
        lines = (line for text in texts for line in {text, *text.splitlines()})
        self._lines = {
            content
            for line in lines
            if LONG_LINE <= len(content := compact(line)) < LONG_PASSAGE
            and _LETTER_OR_DIGIT.search(line)  # a rule of dashes is no one's text
        }
        self._line_windows = _HashTable(*_line_windows(list(self._lines)))

    def removed_from(self, rows: Iterable[Pair], left_out: LeftOut) -> Iterator[Pair]:
        """Yields the rows without the scored text. What follows a cut starts a new document."""
        no_batch: list[tuple[Pair, bytes]] = []
        batches = itertools.chain(_in_batches(self._without_copies(rows, left_out)), [no_batch])
        before, follows_cut = b"", False
        for batch, next_batch in itertools.pairwise(batches):
            # A passage may reach into the neighbouring batches, so their edges are searched too.
            after = b"".join(content[:LONG_PASSAGE] for _, content in next_batch[:LONG_PASSAGE])
            text = b"".join([before, *(content for _, content in batch)])
            is_scored = self._scored_bytes(text + after[:LONG_PASSAGE])
            start = len(before)
            for row, content in batch:
                row_is_scored = is_scored[start : start + len(content)]
                start += len(content)
                if follows_cut:
                    row = Pair(*row)
                follows_cut = row_is_scored.endswith(b"\1")
                if 1 in row_is_scored:
                    parts = _cut(row, row_is_scored, left_out)
                    yield from _trimmed(parts) if self._paragraphs else parts
                else:
                    yield row
            before = text[-LONG_PASSAGE:]

    def _without_copies(
        self, rows: Iterable[Pair], left_out: LeftOut
    ) -> Iterator[tuple[Pair, bytes]]:
        """Yields each row that is no copy of a scored document, with its compact text."""
        follows_copy = False
        for row in rows:
            content = compact(row.target)
            is_copy = bool(content) and content in self._documents
            if is_copy:
                left_out.rows += not isinstance(row, Continued)
                left_out.add_text(row.target)
            else:
                yield Pair(*row) if follows_copy else row, content
            follows_copy = is_copy

    def _scored_bytes(self, text: bytes) -> bytearray:
        """Marks each byte of a compact training text with 1 if it must be left out, and else 0."""
        line_hashes = _window_hashes(_words(text), _WORD, _LINE_WINDOW)
        passage_hashes = _window_hashes(line_hashes, _LINE_WINDOW, _PASSAGE_WINDOW)
        passages = self._shared_passages(text, passage_hashes)
        is_scored = bytearray(len(text))
        for start, end in itertools.chain(passages, self._shared_lines(text, line_hashes)):
            is_scored[start:end] = b"\1" * (end - start)
        return is_scored

    def _shared_passages(self, text: bytes, hashes: np.ndarray) -> Iterator[Span]:
        """Extends each matching window in both directions, as far as the two texts agree."""
        indices, scored_starts = self._passage_windows.first_matches(hashes)
        starts, match = indices * _WORD, 0
        while match < len(starts):
            start, scored_start = int(starts[match]), int(scored_starts[match])
            length = _shared_length(text, start, self._text, scored_start)
            if length < _PASSAGE_WINDOW:  # only the hashes were equal
                match += 1
                continue
            reach = min(start, scored_start, LONG_PASSAGE)
            backwards = text[start - reach : start][::-1]
            scored_backwards = self._text[scored_start - reach : scored_start][::-1]
            yield start - _shared_length(backwards, 0, scored_backwards, 0), start + length
            match = int(np.searchsorted(starts, start + length - _PASSAGE_WINDOW, side="right"))

    def _shared_lines(self, text: bytes, hashes: np.ndarray) -> Iterator[Span]:
        for index, code in self._line_windows.all_matches(hashes):
            length, offset = divmod(code, _WORD)
            start = index * _WORD - offset
            if start >= 0 and text[start : start + length] in self._lines:
                yield start, start + length


class _HashTable:
    """Maps hashes to numbers, in sorted arrays. A hash may have several numbers."""

    def __init__(self, hashes: np.ndarray, numbers: np.ndarray) -> None:
        order = np.argsort(hashes, kind="stable")
        self._hashes, self._numbers = hashes[order], numbers[order]
        # One look-up of a hash's first bits rules out most hashes, far sooner than a search does.
        bits = min(len(hashes).bit_length() + 4, 28)
        self._shift = np.uint64(64 - bits)
        self._may_have = np.zeros(1 << bits, bool)
        self._may_have[hashes >> self._shift] = True

    def first_matches(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the indices of the `hashes` that the table has, and the first number of each."""
        indices, places = self._find(hashes)
        return indices, self._numbers[places]

    def all_matches(self, hashes: np.ndarray) -> Iterator[tuple[int, int]]:
        """Yields the index of each of the `hashes` that the table has, with each of its numbers."""
        indices, firsts = self._find(hashes)
        counts = np.searchsorted(self._hashes, hashes[indices], side="right") - firsts
        places = np.arange(counts.sum()) + np.repeat(firsts + counts - counts.cumsum(), counts)
        return zip(np.repeat(indices, counts).tolist(), self._numbers[places].tolist(), strict=True)

    def _find(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        indices = np.flatnonzero(self._may_have[(hashes >> self._shift).view(np.int64)])
        places = np.searchsorted(self._hashes, hashes[indices]).clip(max=len(self._hashes) - 1)
        is_found = self._hashes[places] == hashes[indices]
        return indices[is_found], places[is_found]


def _words(text: bytes) -> np.ndarray:
    return np.frombuffer(text, "<u8", len(text) // _WORD)


def _window_hashes(hashes: np.ndarray, width: int, wanted_width: int) -> np.ndarray:
    """Joins the hashes of windows of `width` bytes into those of wider windows, by doubling.

    Along the last axis, a window starts at every word.
    """
    while width < wanted_width:
        left, right = hashes[..., : -width // _WORD], hashes[..., width // _WORD :]
        mixed = left * _MULTIPLIER
        hashes = (mixed ^ (mixed >> np.uint64(32)) ^ right) * _MULTIPLIER
        width *= 2
    return hashes


def _scored_windows(text: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Returns the hashes of the scored text's windows, and where each window starts."""
    hashes, starts = [], []
    for offset in range(0, _WORD * _SCORED_STEP, _SCORED_STEP):
        every_word = _window_hashes(_words(text[offset:]), _WORD, _PASSAGE_WINDOW)
        hashes.append(every_word[::_SCORED_STEP].copy())
        starts.append(offset + _WORD * _SCORED_STEP * np.arange(len(hashes[-1])))
    return np.concatenate(hashes), np.concatenate(starts)


def _line_windows(lines: list[bytes]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the hashes of the windows that start in each line's first word, with a code each.

    The code holds the line's length and the window's offset in the line. Lines that start alike
    share their entries, so a match costs little even where thousands of lines follow one template.
    """
    lengths, entries = np.array([len(line) for line in lines], np.uint64), []
    for offset in range(_WORD):
        words = _words(b"".join(line[offset : offset + _LINE_WINDOW] for line in lines))
        hashes = _window_hashes(words.reshape(-1, _LINE_WINDOW // _WORD), _WORD, _LINE_WINDOW)
        entries.append(np.unique(np.c_[hashes, lengths * _WORD + offset], axis=0))
    hashes, codes = np.concatenate(entries).T
    return hashes, codes


def _shared_length(text: bytes, start: int, other: bytes, other_start: int) -> int:
    """Counts the bytes for which the two texts agree, from these places on."""
    most, length = min(len(text) - start, len(other) - other_start), 0
    while length < most:
        count = min(most - length, 4096)
        differs = np.frombuffer(text, np.uint8, count, start + length) != np.frombuffer(
            other, np.uint8, count, other_start + length
        )
        if differs[first := int(differs.argmax())]:
            return length + first
        length += count
    return length


def _in_batches(rows: Iterable[tuple[Pair, bytes]]) -> Iterator[list[tuple[Pair, bytes]]]:
    batch, characters = [], 0
    for row, content in rows:
        batch.append((row, content))
        characters += len(row.target)
        if characters >= _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _cut(row: Pair, is_scored: bytearray, left_out: LeftOut) -> list[Pair]:
    """Returns the parts of a row that remain. `is_scored` marks the bytes of its compact text."""
    if 0 not in is_scored:
        left_out.rows += not isinstance(row, Continued)
        left_out.add_text(row.target)
        return []
    content = row.target.encode()
    places = np.flatnonzero(_IS_KEPT.take(np.frombuffer(content, np.uint8)))
    parts, kept_from = [], 0
    for passage in re.finditer(b"\1+", is_scored):
        start = places[passage.start()] if passage.start() else 0
        end = places[passage.end() - 1] + 1 if passage.end() < len(places) else len(content)
        # A match may end inside a character, which then goes with the passage.
        while _is_inside_character(content, start):
            start -= 1
        while _is_inside_character(content, end):
            end += 1
        parts.append(content[kept_from:start].decode())
        left_out.passages += 1
        left_out.add_text(content[max(start, kept_from) : end].decode())
        kept_from = end
    first, *others = *parts, content[kept_from:].decode()
    return [part for part in [type(row)("", first), *(Pair("", x) for x in others)] if part.target]


def _is_inside_character(utf_8: bytes, place: int) -> bool:
    return place < len(utf_8) and utf_8[place] & 0b1100_0000 == 0b1000_0000


def _trimmed(paragraphs: list[Pair]) -> list[Pair]:
    return [Pair("", text) for row in paragraphs if (text := row.target.strip())]
