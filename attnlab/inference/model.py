"""A trained model on text: a vocabulary around an engine."""

import collections
import dataclasses
import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from attnlab.batch import END, UNKNOWN
from attnlab.data.pairs import Pair
from attnlab.data.readers.text import clean
from attnlab.data.tokenizers import encode_lines
from attnlab.data.vocabulary import Vocabulary
from attnlab.errors import UserError
from attnlab.inference.engine import Engine, Found, OnProgress, TokenScores
from attnlab.inference.next_words import NextWord, next_words
from attnlab.search.options import SearchOptions

log = logging.getLogger(__name__)

DEFAULT_TOKENS = 100
MAX_NEXT_WORDS = 1000


@dataclasses.dataclass(frozen=True)
class Scored:
    """A target and its natural log-probability. `tokens` has the end token, if there is one."""

    text: str
    tokens: list[str]
    token_log_probs: list[float]
    log_prob: float


@dataclasses.dataclass(frozen=True)
class Hypothesis(Scored):
    """An output of search."""

    score: float  # log_prob, normalised by length
    finished: bool  # False if it reached the length limit


class LineWarnings:
    """Warnings about single lines, few enough to be read."""

    _MOST = 10  # of each kind

    def __init__(self, trained_length: int) -> None:
        self._trained_length = trained_length
        self._counts: collections.Counter[str] = collections.Counter()

    def check_input(self, side: str, encoded: Sequence[Sequence[int]], first: int) -> None:
        for number, ids in enumerate(encoded, start=first):
            if len(ids) > self._trained_length:
                self._warn(
                    "long lines",
                    f"Line {number}: the {side} has {len(ids)} tokens, and training saw at most "
                    f"{self._trained_length}. It is read whole, but expect a poor result.",
                )
            if UNKNOWN in ids:
                self._warn(
                    "unknown symbols",
                    f"Line {number}: the {side} has symbols that the vocabulary lacks, which are "
                    f"read as <unk>.",
                )

    def unfinished(self, number: int) -> None:
        self._warn(
            "unfinished outputs",
            f"Line {number}: the output reached its length limit unfinished. max_length sets it.",
        )

    def _warn(self, kind: str, message: str) -> None:
        self._counts[kind] += 1
        if self._counts[kind] <= self._MOST:
            last = f" Further {kind} are not reported." * (self._counts[kind] == self._MOST)
            log.warning("%s%s", message, last)


@dataclasses.dataclass(frozen=True)
class TrainedModel:
    """One model or an ensemble, trained on pairs or on running text.

    `first` is the number of the first line given, for messages and for seeding samples. Running
    text is read as if a paragraph had just ended.
    """

    config: ConfigDict
    vocabulary: Vocabulary
    engine: Engine
    warnings: LineWarnings | None = None
    steps: Sequence[Sequence[int]] = ()  # of the checkpoints that each model was loaded from

    @property
    def running_text(self) -> bool:
        return self.config.data.running_text

    def encode(self, side: str, lines: Sequence[str], first: int = 1) -> list[list[int]]:
        ids = encode_lines(getattr(self.vocabulary, side), lines, f"The {side} of line", first)
        if self.warnings:
            self.warnings.check_input(side, ids, first)
        return ids

    def encode_text(self, paragraphs: Sequence[str]) -> list[int]:
        """The ids of running text, after the token from which the model starts."""
        tokenizer = self.vocabulary.target
        return [tokenizer.start, *itertools.chain(*tokenizer.encode_paragraphs(paragraphs))]

    def decode(self, ids: list[int]) -> str:
        """As one line."""
        return " ".join(self.vocabulary.target.decode(ids).splitlines()).replace("\t", " ")

    # Search

    def search(
        self,
        sources: list[str],
        options: SearchOptions,
        prefixes: list[str] | None = None,
        first: int = 1,
        on_progress: OnProgress | None = None,
        expected: Sequence[int] | None = None,
    ) -> list[list[Hypothesis]]:
        """The n best for each line. A blank line gives one blank hypothesis."""
        self.require_pairs()
        ids, pieces = self.encode("source", sources, first), self.vocabulary.target.pieces
        return [
            [Hypothesis(self.decode(found.ids), pieces(found.ids), *found[1:]) for found in n_best]
            for n_best in self.search_ids(ids, options, prefixes, first, on_progress, expected)
        ]

    def search_ids(
        self,
        ids: list[list[int]],
        options: SearchOptions,
        prefixes: list[str] | None = None,
        first: int = 1,
        on_progress: OnProgress | None = None,
        expected: Sequence[int] | None = None,
    ) -> list[list[Found]]:
        forced = encode_lines(self.vocabulary.target, prefixes or [""] * len(ids), "Prefix", first)
        for number, prefix in enumerate(forced, start=first):
            if 0 < options.max_length < len(prefix) - 1:
                raise UserError(f"The prefix of line {number} is longer than max_length. Raise it.")
        real = [index for index, source in enumerate(ids) if source != [END]]
        if on_progress:
            on_progress(len(ids) - len(real))
        found = self.engine.search(
            [ids[index] for index in real],
            options,
            [forced[index][:-1] for index in real],
            [first + index for index in real],
            on_progress,
            expected=expected and [expected[index] for index in real],
        )
        by_line = dict(zip(real, found, strict=True))
        for index, n_best in by_line.items():
            if self.warnings and n_best and not n_best[0].finished:
                self.warnings.unfinished(first + index)
        return [by_line.get(index) or [Found([], [], 0.0, 0.0, True)] for index in range(len(ids))]

    def generate(
        self,
        prompts: Sequence[str],
        options: SearchOptions,
        first: int = 1,
        on_text: Callable[[str], Any] | None = None,
    ) -> list[list[Scored]]:
        """The n best. Each has the prompt in its `text`, and only what is new in its `tokens`.

        With a single prompt, `on_text` is given the text so far after each token.
        """
        encoded, tokenizer = list(map(self.encode_prompt, prompts)), self.vocabulary.target
        count = options.max_length or max(DEFAULT_TOKENS, options.min_length)
        goes_on = tokenizer.line_break == END  # else END closes the whole text
        options = dataclasses.replace(
            options, max_length=count, running_text=goes_on, other_ends=tokenizer.other_ends
        )

        def scored(index: int, found: Found) -> Scored:
            prompt = prompts[index].rstrip(" \t") if tokenizer.tidies else prompts[index]
            written = [END if token in tokenizer.other_ends else token for token in found.ids]
            text = prompt + tokenizer.continuation(encoded[index], written)
            return Scored(text, tokenizer.pieces(found.ids), found.token_log_probs, found.log_prob)

        on_step = (lambda found: on_text(scored(0, found).text)) if on_text else None
        numbers = range(first - 1, first + len(prompts))
        n_bests = self.engine.search(None, options, encoded, numbers, on_step=on_step)
        return [[scored(index, found) for found in own] for index, own in enumerate(n_bests)]

    def next_words(self, prompt: str, count: int) -> list[NextWord]:
        ids = self.encode_prompt(prompt)
        if not 1 <= count <= MAX_NEXT_WORDS:
            raise UserError(f"Ask for 1 to {MAX_NEXT_WORDS:,} next words, not {count}.")
        return next_words(self.engine, ids, self.vocabulary.target, count)

    def encode_prompt(self, prompt: str) -> list[int]:
        if not self.running_text:
            raise UserError(
                "This model needs a source, so use translate. A language model is trained with "
                "--config=language_model."
            )
        lines = [clean(line, "The prompt", n) for n, line in enumerate(prompt.split("\n"), start=1)]
        ids = self.vocabulary.target.encode_prompt(lines)
        if UNKNOWN in ids and self.warnings:
            log.warning("The prompt has symbols that the vocabulary lacks, read as <unk>.")
        return ids

    # Teacher forcing

    def score(self, pairs: Sequence[Pair], first: int = 1) -> list[Scored]:
        """A language model takes each target as a paragraph on its own."""
        targets, scores = self.score_tokens(pairs, first)
        return [
            Scored(pair.target, self.vocabulary.target.pieces(ids), own.tolist(), float(own.sum()))
            for pair, ids, (own, _) in zip(pairs, targets, scores, strict=True)
        ]

    def score_tokens(
        self, pairs: Sequence[Pair], first: int = 1
    ) -> tuple[list[list[int]], list[TokenScores]]:
        """The targets' ids, and their scores."""
        if self.running_text:
            texts = [self.encode_text([pair.target]) for pair in pairs]
            return [ids[1:] for ids in texts], self.score_texts(texts)
        sources = self.encode("source", [pair.source for pair in pairs], first)
        targets = self.encode("target", [pair.target for pair in pairs], first)
        return targets, self.engine.score(sources, targets)

    def score_texts(self, texts: Sequence[Sequence[int]]) -> list[TokenScores]:
        """Of each token but the first, in texts of any length."""
        parts = [self.engine.passages(len(ids)) for ids in texts]
        passages = [ids[part] for ids, own in zip(texts, parts, strict=True) for part, _ in own]
        scores = iter(self.engine.score(None, passages))
        joined = (np.hstack([np.array(next(scores))[:, skip:] for _, skip in own]) for own in parts)
        return [TokenScores(both[0].astype(float), both[1] > 0) for both in joined]

    def embed(self, sources: list[str]) -> np.ndarray:
        self.require_pairs()
        self.require_one_model("sentence embedding")
        if not self.engine.graphs[0].has_encoder:
            raise UserError("This model has no encoder, and so no sentence embedding.")
        return self.engine.embed(self.encode("source", sources))

    # Interventions

    def intervened(self, without: Sequence[str], patches: Mapping[str, Any]) -> "TrainedModel":
        return dataclasses.replace(self, engine=self.engine.intervened(without, patches))

    def head_outputs(self, pair: Pair) -> dict[str, np.ndarray]:
        self.require_one_model("heads")
        if self.running_text:
            (ids,) = self.encode("target", [pair.target])
            return self.engine.head_outputs(None, [self.vocabulary.target.start, *ids])
        (source,), (target,) = (
            self.encode("source", [pair.source]),
            self.encode("target", [pair.target]),
        )
        return self.engine.head_outputs(source, target)

    def require_pairs(self) -> None:
        if self.running_text:
            raise UserError("This is a language model, which has no source to read. Use generate.")

    def require_one_model(self, what: str) -> None:
        if len(self.engine.graphs) > 1:
            raise UserError(f"An ensemble has no {what} of its own. Give one workdir.")
