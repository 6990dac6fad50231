"""The first pass over a training corpus: all that must be known before it is tokenised."""

import dataclasses
import hashlib
import random
from collections.abc import Iterable

from ml_collections import ConfigDict

from attnlab.data.pairs import Pair, stable_fraction

_SAMPLE_CHARACTERS = 300  # the mean for a pair, beyond which the sample has fewer pairs


@dataclasses.dataclass(frozen=True)
class Survey:
    fingerprint: str
    pairs: int
    held_out: dict[str, str]  # source -> "dev" or "test"
    sample: list[Pair]  # of the complete pairs that are not held out, in their order


def survey(pairs: Iterable[Pair], data: ConfigDict, hold_out: list[str]) -> Survey:
    """Takes bounded memory. The result does not depend on `seed`, so runs share a vocabulary.

    Each split in `hold_out` gets the sources with the next lowest hashes: `data.hold_out` of them,
    or a tenth of all if that is less.
    """
    digest, count = hashlib.sha256(), 0
    lowest, sample = _LowestSources(10 * data.hold_out), _Sample(data.tokenizer_sample)
    for pair in pairs:
        count += 1
        digest.update(pair.to_bytes())
        if pair.source and pair.target:
            sample.offer(pair)
            if hold_out:
                lowest.offer(pair.source)
    sources = lowest.sorted()
    each = max(len(sources) // 10, 1)
    held = {s: name for i, name in enumerate(hold_out) for s in sources[i * each : (i + 1) * each]}
    kept = [pair for _, pair in sample.pairs if pair.source not in held]
    return Survey(digest.hexdigest(), count, held, kept)


class _LowestSources:
    """The `count` different sources with the lowest hashes."""

    def __init__(self, count: int) -> None:
        self._count, self._limit = count, 1.0
        self._found: set[tuple[float, str]] = set()

    def offer(self, source: str) -> None:
        if (fraction := stable_fraction(source)) <= self._limit:
            self._found.add((fraction, source))
        if len(self._found) > 2 * self._count:
            kept = sorted(self._found)[: self._count]
            self._found, self._limit = set(kept), kept[-1][0]

    def sorted(self) -> list[str]:
        return [source for _, source in sorted(self._found)[: self._count]]


class _Sample:
    """An even sample: each pair draws a number, and stays while that is under a falling limit."""

    def __init__(self, size: int) -> None:
        self.pairs: list[tuple[float, Pair]] = []
        self._size, self._limit, self._characters = size, 1.0, 0
        self._random = random.Random(0)

    def offer(self, pair: Pair) -> None:
        if (drawn := self._random.random()) >= self._limit:
            return
        self.pairs.append((drawn, pair))
        self._characters += len(pair.source) + len(pair.target)
        too_long = self._characters > _SAMPLE_CHARACTERS * self._size and len(self.pairs) > 100
        if len(self.pairs) > self._size or too_long:
            self._limit *= 0.9
            self.pairs = [entry for entry in self.pairs if entry[0] < self._limit]
            self._characters = sum(len(s) + len(t) for _, (s, t) in self.pairs)
