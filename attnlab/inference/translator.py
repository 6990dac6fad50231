"""Text in, text out: a vocabulary around an engine."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from attnlab.data.pairs import Pair
from attnlab.data.prepare import encode_lines
from attnlab.data.tokenizers import END
from attnlab.data.vocabulary import Vocabulary
from attnlab.errors import UserError
from attnlab.inference.engine import Engine, Found
from attnlab.inspection.maps import SentenceAttention, Side
from attnlab.search.options import SearchOptions


@dataclasses.dataclass(frozen=True)
class Scored:
    """A target and its natural log-probability. `tokens` includes the end token, if there is one."""

    text: str
    tokens: list[str]
    token_log_probs: list[float]
    log_prob: float


@dataclasses.dataclass(frozen=True)
class Hypothesis(Scored):
    score: float  # log_prob, normalised by length
    finished: bool  # False if it reached the length limit


@dataclasses.dataclass(frozen=True)
class Translator:
    """`first` is the number of the first line given, for messages and for seeding samples."""

    config: ConfigDict
    vocabulary: Vocabulary
    engine: Engine

    def search(
        self,
        sources: list[str],
        options: SearchOptions,
        prefixes: list[str] | None = None,
        first: int = 1,
        on_progress: Callable[[int], Any] | None = None,
    ) -> list[list[Hypothesis]]:
        """The n best for each line. A blank line gives one blank hypothesis."""
        return [
            [self._hypothesis(found) for found in n_best]
            for n_best in self._search_ids(sources, options, prefixes, first, on_progress)
        ]

    def score(self, pairs: Sequence[Pair], first: int = 1) -> list[Scored]:
        sources = encode_lines(self.vocabulary.source, [p.source for p in pairs], "Source", first)
        targets = encode_lines(self.vocabulary.target, [p.target for p in pairs], "Target", first)
        return [
            Scored(
                pair.target, self.vocabulary.target.pieces(ids), each.tolist(), float(each.sum())
            )
            for pair, ids, each in zip(
                pairs, targets, self.engine.score(sources, targets), strict=True
            )
        ]

    def attention(
        self,
        sources: list[str],
        targets: list[str] | None,
        options: SearchOptions,
        first: int = 1,
    ) -> list[SentenceAttention]:
        """The weights while the model writes `targets`, or else its own best outputs."""
        self._require_one_model("attention weights")
        source, target = self.vocabulary.source, self.vocabulary.target
        source_ids = encode_lines(source, sources, first=first)
        if targets is None:
            n_bests = self._search_ids(sources, options, None, first, None)
            target_ids = [n_best[0].ids or [END] for n_best in n_bests]
            targets = [self._text(ids) for ids in target_ids]
        else:
            target_ids = encode_lines(target, targets, "Target", first)
        weights = self.engine.attention(source_ids, target_ids)
        return [
            SentenceAttention(
                Side.of(sources[index], source_ids[index], source),
                Side.of(targets[index], target_ids[index], target),
                weights[index],
            )
            for index in range(len(sources))
        ]

    def embed(self, sources: list[str]) -> np.ndarray:
        self._require_one_model("sentence embedding")
        return self.engine.embed(encode_lines(self.vocabulary.source, sources))

    def _search_ids(
        self,
        sources: list[str],
        options: SearchOptions,
        prefixes: list[str] | None,
        first: int,
        on_progress: Callable[[int], Any] | None,
    ) -> list[list[Found]]:
        ids = encode_lines(self.vocabulary.source, sources, first=first)
        forced = encode_lines(self.vocabulary.target, prefixes or [""] * len(ids), "Prefix", first)
        for number, prefix in enumerate(forced, start=first):
            if 0 < options.max_length < len(prefix) - 1:
                raise UserError(f"The prefix of line {number} is longer than max_length. Raise it.")
        real = [index for index, text in enumerate(sources) if text.strip()]
        if on_progress:
            on_progress(len(sources) - len(real))
        found = self.engine.search(
            [ids[index] for index in real],
            options,
            [forced[index][:-1] for index in real],
            [first + index for index in real],
            on_progress,
        )
        by_line = dict(zip(real, found, strict=True))
        return [by_line.get(index) or [Found([], [], 0.0, 0.0, True)] for index in range(len(ids))]

    def _text(self, ids: list[int]) -> str:
        return " ".join(self.vocabulary.target.decode(ids).splitlines())

    def _hypothesis(self, found: Found) -> Hypothesis:
        pieces = self.vocabulary.target.pieces(found.ids)
        return Hypothesis(self._text(found.ids), pieces, *found[1:])

    def _require_one_model(self, what: str) -> None:
        if len(self.engine.blueprints) > 1:
            raise UserError(f"An ensemble has no {what} of its own. Give one workdir.")
