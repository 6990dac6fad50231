"""The rows of a corpus, and splits of them that depend on the source's text alone."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple


class Pair(NamedTuple):
    """A row of a corpus. A document is a target without a source."""

    source: str
    target: str

    def to_bytes(self) -> bytes:
        return f"{self.source}\0{self.target}\0".encode()  # no text holds a NUL


class Continued(Pair):
    """A further piece of the document in the row before. A document may not fit in memory."""

    def to_bytes(self) -> bytes:
        return b"\1" + super().to_bytes()


def joined(rows: Iterable[Pair]) -> Iterator[Pair]:
    """Joins the pieces of each document into one row."""
    parts: list[Pair] = []
    for row in itertools.chain(rows, [Pair("", "")]):
        if parts and not isinstance(row, Continued):
            yield Pair(parts[0].source, "".join(part.target for part in parts))
            parts = []
        parts.append(row)


def stable_fraction(text: str) -> float:
    """A number in [0, 1) that is the same for this text in every process and release."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=6).digest()) / 2**48


def split_of(source: str) -> str:
    """The split of a built-in corpus that a source belongs to: 90% train, 2% dev, 8% test."""
    fraction = stable_fraction(source)
    return "dev" if fraction < 0.02 else "test" if fraction < 0.1 else "train"


def fingerprint(pairs: Iterable[Pair]) -> str:
    """Hashes the text of the rows, whichever files it came from."""
    digest = hashlib.sha256()
    for pair in pairs:
        digest.update(pair.to_bytes())
    return digest.hexdigest()
