"""Pairs of texts, and splits of them that depend on the source's text alone."""

import hashlib
import json
from typing import NamedTuple


class Pair(NamedTuple):
    source: str
    target: str


def stable_fraction(text: str) -> float:
    """A number in [0, 1) that is the same for this text in every process and release."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=6).digest()) / 2**48


def split_of(source: str) -> str:
    """The split of a built-in corpus that a source belongs to: 90% train, 2% dev, 8% test."""
    fraction = stable_fraction(source)
    return "dev" if fraction < 0.02 else "test" if fraction < 0.1 else "train"


def hold_out(pairs: list[Pair], sources: int) -> tuple[list[Pair], list[Pair]]:
    """Splits off every pair of `sources` sources. Returns the rest, then those."""
    usable = {pair.source for pair in pairs if pair.source and pair.target}
    held = set(sorted(usable, key=lambda source: (stable_fraction(source), source))[:sources])
    return [p for p in pairs if p.source not in held], [p for p in pairs if p.source in held]


def fingerprint(pairs: list[Pair]) -> str:
    """A hash of the text, whichever files it came from."""
    digest = hashlib.sha256()
    for pair in pairs:
        digest.update(json.dumps(pair).encode())
    return digest.hexdigest()
