"""One sentence pair's attention weights, and what is read off them."""

import bisect
import dataclasses
import itertools
import operator
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from attnlab.batch import END, START
from attnlab.data.tokenizers import Tokenizer
from attnlab.errors import UserError
from attnlab.inference import teacher_forcing
from attnlab.inference.requests import Request
from attnlab.search.options import SearchOptions

if TYPE_CHECKING:
    from attnlab.model import Model

KINDS = ("cross", "encoder", "decoder")
PATTERNS = ("previous_token", "duplicate_token", "induction")
START_LABEL = "<s>"
# What the rows and the columns of each kind of map stand for.
AXIS_NAMES = {
    "cross": ("query: target token being written", "key: source token"),
    "encoder": ("query: token that attends", "key: token attended to"),
    "decoder": ("query: token that attends", "key: token attended to"),
}
MAX_INSPECTED_TOKENS = 1024  # each head's weights grow with its square


@dataclasses.dataclass(frozen=True)
class Side:
    text: str
    tokens: list[str]
    words: list[int | None]  # for each token, the number of its space-separated word
    ids: list[int] = dataclasses.field(default_factory=list)  # tokens may differ under one label

    @classmethod
    def of(cls, text: str, ids: Sequence[int], tokenizer: Tokenizer) -> "Side":
        return cls(text, tokenizer.pieces(ids), _word_numbers(text, ids, tokenizer), list(ids))

    def membership(self) -> np.ndarray:
        """(words, tokens): 1 where the token is part of the word."""
        numbers = np.array([-1 if word is None else word for word in self.words])
        return (np.arange(numbers.max() + 1)[:, None] == numbers).astype(float)


def _word_numbers(text: str, ids: Sequence[int], tokenizer: Tokenizer) -> list[int | None]:
    """By the words of `text`, though a tokenizer may drop one (U+200B) or split one at an accent.

    A word ends where the tokens of the text up to it part from those of the whole.
    """
    numbers, stops = tokenizer.word_numbers(ids), [word.end() for word in re.finditer(r"\S+", text)]
    whole, *starts = tokenizer.encode_all([text, *(text[:stop] for stop in stops[:-1])])
    if whole[:-1] != list(ids[: len(whole) - 1]):  # a model may spell its output in other tokens
        return numbers
    shared = (sum(itertools.takewhile(bool, map(operator.eq, one[:-1], whole))) for one in starts)
    ends = list(itertools.accumulate(shared, max))
    return [None if n is None else bisect.bisect(ends, at) for at, n in enumerate(numbers)]


@dataclasses.dataclass(frozen=True)
class SentenceAttention:
    """`weights[kind]` has the shape (layers, heads, queries, keys), for each kind the model has.

    Both axes of "decoder" hold the tokens that the decoder reads: the start token, and the target
    without its last token. In a decoder-only model, the source's tokens come before those. In
    "cross", query t is the step that writes target token t. `labels` gives each axis's tokens.
    Layers and heads count from 0, and those that give no weights hold zeros.
    """

    source: Side
    target: Side
    weights: dict[str, np.ndarray] = dataclasses.field(repr=False)
    has_labels: bool = False  # then step t reads source token t, and the target is never read

    @property
    def text(self) -> str:
        """What the model was given. A language model's source has no tokens."""
        return (self.source if self.source.tokens else self.target).text

    @property
    def first_kind(self) -> str:
        return next((kind for kind in KINDS if kind in self.weights), KINDS[0])

    def labels(self, kind: str) -> tuple[list[str], list[str]]:
        """The tokens of the queries and of the keys. In self-attention the two are the same."""
        if kind == "cross":
            return self.target.tokens, self.source.tokens
        tokens = self._tokens_read(kind, self.source.tokens, self.target.tokens)
        return tokens, tokens

    def _tokens_read(self, kind: str, source: list[str], target: list[str]) -> list[str]:
        """The token at each position of the encoder or of the decoder."""
        if kind == "encoder" or self.has_labels:
            return source
        prompt = source if self._has_prompt else []
        return [*prompt, START_LABEL, *target[:-1]]

    @property
    def _has_prompt(self) -> bool:
        weights = self.weights.get("decoder")
        return weights is not None and weights.shape[-1] > len(self.target.tokens)

    @property
    def source_kind(self) -> str:
        """The kind of attention by which the target sees the source."""
        return "decoder" if self._has_prompt or self.has_labels else "cross"

    def to_source(self, layer: int | None = None, head: int | None = None) -> np.ndarray:
        """(target, source): cross-attention, or a decoder-only model's attention to its prompt."""
        if self._has_prompt:
            count = len(self.source.tokens)
            return self.select("decoder", layer, head)[count:, :count]
        return self.select(self.source_kind, layer, head)

    def select(self, kind: str, layer: int | None = None, head: int | None = None) -> np.ndarray:
        """One map: of `default_layer`, and the mean of its heads, unless told otherwise."""
        layers, heads = self.of_kind(kind).shape[:2]
        for name, index, count in (("layer", layer, layers), ("head", head, heads)):
            if index is not None and not 0 <= index < count:
                raise UserError(f"There is no {name} {index}. Choose from 0 to {count - 1}.")
        by_head = self.weights[kind][self.default_layer(kind) if layer is None else layer]
        return by_head.mean(axis=0) if head is None else by_head[head]

    def of_kind(self, kind: str) -> np.ndarray:
        if kind not in self.weights:
            other = f" It has: {', '.join(self.weights)}." if self.weights else ""
            raise UserError(f"This model has no {kind} attention.{other}")
        return self.weights[kind]

    def default_layer(self, kind: str) -> int:
        """The last, or with three or more the one before it, which tends to align best."""
        layers = np.flatnonzero(self.of_kind(kind).any(axis=(1, 2, 3))).tolist() or [0]
        return layers[-2 if len(layers) >= 3 else -1]

    def entropy(self, kind: str | None = None) -> np.ndarray:
        """(layers, heads): the mean over queries, in bits. 0 means all weight on one key.

        A head that gives no weights has NaN.
        """
        weights = self.of_kind(kind or self.first_kind)
        return np.where(weights.any(axis=(2, 3)), entropy(weights).mean(axis=-1), np.nan)

    def pattern_scores(self, kind: str) -> dict[str, np.ndarray]:
        """Each head's mean weight on certain keys, as (layers, heads), in self-attention.

        `previous_token` counts the position before the query, `duplicate_token` the earlier copies
        of the query's token, and `induction` the positions after those. The means are over the
        queries that have such keys, and a score that none has is left out.
        """
        if kind == "cross":
            return {}
        source, target = (list(map(str, x.ids or x.tokens)) for x in (self.source, self.target))
        read = np.array(self._tokens_read(kind, source, target))
        copies = np.tril(read[:, None] == read, -1)
        targets = np.eye(len(read), k=-1, dtype=bool), copies, np.roll(copies, 1, axis=1)
        return {
            name: self.weights[kind][..., keys].sum(axis=-1) / keys.any(axis=1).sum()
            for name, keys in zip(PATTERNS, targets, strict=True)
            if keys.any()
        }

    def alignment(
        self, layer: int | None = None, head: int | None = None, shift: int = 0
    ) -> list[tuple[int, int]]:
        """(source word, target word): each target word with the source word it attends to most.

        Weights are summed over the pieces of both words. End tokens take no part. With a `shift`
        of 1, a token's weights are those of the step that reads it, not of the one that writes it.
        """
        weights = self.to_source(layer, head)
        weights = weights[np.minimum(np.arange(len(weights)) + shift, len(weights) - 1)]
        in_source, in_target = self.source.membership(), self.target.membership()
        # A word without tokens has no weights, and so no link.
        sources, targets = (np.flatnonzero(side.any(axis=1)) for side in (in_source, in_target))
        by_word = in_target[targets] @ weights @ in_source[sources].T
        if not by_word.size:
            return []
        return sorted(zip(sources[by_word.argmax(axis=1)].tolist(), targets.tolist(), strict=True))

    def pharaoh(self, layer: int | None = None, head: int | None = None) -> str:
        """The alignment as in "0-0 1-2"."""
        return pharaoh(self.alignment(layer, head))


def pharaoh(links: Sequence[tuple[int, int]]) -> str:
    return " ".join(f"{source}-{target}" for source, target in links)


def entropy(weights: np.ndarray) -> np.ndarray:
    """In bits, over the last axis. Signed weights count by their share of the total size."""
    sizes = np.abs(weights, dtype=float)
    shares = sizes / np.maximum(sizes.sum(axis=-1, keepdims=True), 1e-30)
    return (shares * np.log2(1 / np.maximum(shares, 1e-30))).sum(axis=-1)


def attention_maps(
    model: "Model",
    lines: list[str],
    targets: list[str] | None,
    options: SearchOptions,
    first: int = 1,
) -> list[SentenceAttention]:
    """The weights while the model writes `targets`, or else its own best outputs.

    A language model reads the `lines` themselves.
    """
    model.only_graph("attention weights")
    if model.requests.is_text and targets is None:
        requests = model.requests.for_attention(lines, None, first)
        lines, targets = [""] * len(lines), lines
    elif targets is None:
        sources = model.without_warnings().requests.sources(lines, first)
        _require_inspectable(list(map(len, sources)), first)
        written = [best.ids or [END] for best, *_ in model.search_ids(lines, options, None, first)]
        requests = list(map(Request, sources, itertools.repeat([START]), written))
        targets = list(map(model.line, written))
    else:
        model.require_pairs()
        requests = model.requests.for_attention(lines, targets, first)
    _require_inspectable([one.length for one in requests], first)
    return maps_of(model, requests, lines, targets)


def maps_of(
    model: "Model", requests: list[Request], sources: Sequence[str], targets: Sequence[str]
) -> list[SentenceAttention]:
    vocabulary, found = model.vocabulary, teacher_forcing.attention(model.compiled, requests)
    return [
        SentenceAttention(
            Side.of(source, one.source or (), vocabulary.source),
            Side.of(target, one.continuation, vocabulary.target),
            weights,
            model.compiled.graphs[0].labels,
        )
        for one, source, target, weights in zip(requests, sources, targets, found, strict=True)
    ]


def require_attention(model: "Model") -> None:
    if not teacher_forcing.attention_kinds(model.only_graph("attention weights")):
        decoder, score = model.config.model.decoder, model.config.model.attention.score
        cause = f"This model's {decoder.kind} decoder has no attention"
        if score == "none":
            cause = "This model has no attention, as model.attention.score is none"
        raise UserError(f"{cause}, so there are no weights to show.")


def _require_inspectable(lengths: list[int], first: int) -> None:
    for number, length in enumerate(lengths, start=first):
        if length > MAX_INSPECTED_TOKENS:
            raise UserError(
                f"Line {number} has {length:,} tokens, and attention weights are given for up to "
                f"{MAX_INSPECTED_TOKENS:,}. Split it into sentences."
            )


class EntropyTable:
    """The mean over all queries, in bits. Blank lines, which have only one key, are left out."""

    def __init__(self) -> None:
        self._sums: dict[str, np.ndarray] = {}
        self._queries: dict[str, int] = {}

    def add(self, sentence: SentenceAttention) -> None:
        for kind, weights in sentence.weights.items() if sentence.text else ():
            queries = weights.shape[2]
            self._sums[kind] = self._sums.get(kind, 0) + queries * sentence.entropy(kind)
            self._queries[kind] = self._queries.get(kind, 0) + queries

    def lines(self) -> list[str]:
        """Tab-separated, with a header."""
        return ["kind\tlayer\thead\tentropy"] + [
            f"{kind}\t{layer}\t{head}\t{total / self._queries[kind]:.4f}".replace("nan", "-")
            for kind, sums in self._sums.items()
            for (layer, head), total in np.ndenumerate(sums)
        ]
