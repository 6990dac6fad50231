"""The attention weights of one sentence pair, and what can be read from them."""

import bisect
import dataclasses
import itertools
import operator
import re
from collections.abc import Sequence

import numpy as np

from attnlab.batch import END, START
from attnlab.data.tokenizers import Tokenizer
from attnlab.errors import UserError
from attnlab.inference import teacher_forcing
from attnlab.inference.requests import Request
from attnlab.search.options import SearchOptions
from attnlab.trained.model import TrainedModel

KINDS = ("cross", "encoder", "decoder")
PATTERNS = ("previous_token", "duplicate_token", "induction")
START_LABEL = "<s>"
# What the rows and the columns of each kind of map stand for.
AXIS_NAMES = {
    "cross": ("query: target token being written", "key: source token"),
    "encoder": ("query: token that attends", "key: token attended to"),
    "decoder": ("query: token that attends", "key: token attended to"),
}
MAX_INSPECTED_TOKENS = 1024  # the number of weights grows with the square of the length


@dataclasses.dataclass(frozen=True)
class Side:
    """The source or the target of a sentence pair."""

    text: str
    tokens: list[str]
    words: list[int | None]  # for each token, the number of its space-separated word
    ids: list[int] = dataclasses.field(default_factory=list)  # tokens may differ under one label

    @classmethod
    def of(cls, text: str, ids: Sequence[int], tokenizer: Tokenizer) -> "Side":
        return cls(text, tokenizer.pieces(ids), _word_numbers(text, ids, tokenizer), list(ids))

    def membership(self) -> np.ndarray:
        """Returns an array (words, tokens) that is 1 where the token is part of the word."""
        numbers = np.array([-1 if word is None else word for word in self.words])
        return (np.arange(numbers.max() + 1)[:, None] == numbers).astype(float)


def _word_numbers(text: str, ids: Sequence[int], tokenizer: Tokenizer) -> list[int | None]:
    """Numbers each token by the word of `text` that it belongs to.

    A tokenizer may drop a word (U+200B) or split one at an accent. So a word is taken to end where
    the tokens of the text up to that word stop agreeing with the tokens of the whole text.
    """
    numbers, stops = tokenizer.word_numbers(ids), [word.end() for word in re.finditer(r"\S+", text)]
    whole, *starts = tokenizer.encode_all([text, *(text[:stop] for stop in stops[:-1])])
    if whole[:-1] != list(ids[: len(whole) - 1]):  # a model may spell its output in other tokens
        return numbers
    shared = (
        sum(itertools.takewhile(bool, map(operator.eq, start_ids[:-1], whole)))
        for start_ids in starts
    )
    ends = list(itertools.accumulate(shared, max))
    return [None if n is None else bisect.bisect(ends, index) for index, n in enumerate(numbers)]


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
    model_name: str = ""  # the name of the model's workdir

    @property
    def text(self) -> str:
        """The text that the model was given: the source, or a language model's text."""
        return (self.source if self.source.tokens else self.target).text

    @property
    def first_kind(self) -> str:
        return next((kind for kind in KINDS if kind in self.weights), KINDS[0])

    def labels(self, kind: str) -> tuple[list[str], list[str]]:
        """Returns the tokens of the queries and of the keys. In self-attention they are equal."""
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

    def start_position(self, kind: str) -> int | None:
        """Finds the start token among the keys. Only a decoder's self-attention has one."""
        if kind != "decoder" or self.has_labels:
            return None
        return len(self.source.tokens) if self._has_prompt else 0

    @property
    def _has_prompt(self) -> bool:
        weights = self.weights.get("decoder")
        return weights is not None and weights.shape[-1] > len(self.target.tokens)

    @property
    def source_kind(self) -> str:
        """The kind of attention by which the target sees the source."""
        return "decoder" if self._has_prompt or self.has_labels else "cross"

    def to_source(self, layer: int | None = None, head: int | None = None) -> np.ndarray:
        """Returns the weights (target, source) by which the target attends to the source.

        In a decoder-only model, these are its weights on the prompt.
        """
        if self._has_prompt:
            count = len(self.source.tokens)
            return self.select("decoder", layer, head)[count:, :count]
        return self.select(self.source_kind, layer, head)

    def select(self, kind: str, layer: int | None = None, head: int | None = None) -> np.ndarray:
        """Returns one map (queries, keys): by default the mean of the heads in `default_layer`."""
        layers, heads = self.of_kind(kind).shape[:2]
        for name, index, count in (("layer", layer, layers), ("head", head, heads)):
            if index is not None and not 0 <= index < count:
                raise UserError(f"There is no {name} {index}. Choose from 0 to {count - 1}.")
        layer = self.default_layer(kind) if layer is None else layer
        by_head = self.weights[kind][layer]
        if head is not None:
            return by_head[head]
        return by_head.sum(axis=0) / self.head_counts(kind)[layer]

    def head_counts(self, kind: str) -> list[int]:
        """Counts each layer's heads. A layer with fewer than another is filled up with zeros."""
        used_heads = (np.flatnonzero(layer.any(axis=(1, 2))) for layer in self.of_kind(kind))
        return [int(heads.max(initial=0)) + 1 for heads in used_heads]

    def of_kind(self, kind: str) -> np.ndarray:
        if kind not in self.weights:
            other = f" It has: {', '.join(self.weights)}." if self.weights else ""
            raise UserError(f"This model has no {kind} attention.{other}")
        return self.weights[kind]

    def default_layer(self, kind: str) -> int:
        """Picks the last layer, or of three or more the one before, which tends to align best."""
        layers = np.flatnonzero(self.of_kind(kind).any(axis=(1, 2, 3))).tolist() or [0]
        return layers[-2 if len(layers) >= 3 else -1]

    def entropy(self, kind: str | None = None) -> np.ndarray:
        """Returns each head's mean entropy in bits, as (layers, heads). 0 is all weight on one key.

        A head that gives no weights has NaN.
        """
        weights = self.of_kind(kind or self.first_kind)
        return np.where(weights.any(axis=(2, 3)), entropy(weights).mean(axis=-1), np.nan)

    def pattern_scores(self, kind: str) -> dict[str, np.ndarray]:
        """Returns each self-attention head's mean weight on certain keys, as (layers, heads).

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
        """Links each target word to the source word that it attends to most: (source, target).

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
        """Writes the alignment in the Pharaoh format, as in "0-0 1-2"."""
        return pharaoh(self.alignment(layer, head))


def pharaoh(links: Sequence[tuple[int, int]]) -> str:
    return " ".join(f"{source}-{target}" for source, target in links)


def entropy(weights: np.ndarray) -> np.ndarray:
    """The entropy in bits over the last axis. Signed weights count by their absolute size."""
    sizes = np.abs(weights, dtype=float)
    shares = sizes / np.maximum(sizes.sum(axis=-1, keepdims=True), 1e-30)
    return (shares * np.log2(1 / np.maximum(shares, 1e-30))).sum(axis=-1)


def attention_maps(
    model: TrainedModel,
    lines: list[str],
    targets: list[str] | None,
    options: SearchOptions,
    first_line: int = 1,
) -> list[SentenceAttention]:
    """Records the weights while the model writes `targets`, or else its best outputs.

    A language model reads the `lines` themselves.
    """
    model.single_graph("attention weights")
    if targets is None and model.kind.writes_outputs:
        sources = model.without_warnings().kind.source_ids(lines, first_line)
        _require_inspectable(list(map(len, sources)), first_line)
        n_bests = model.kind.search(model.compiled, lines, options, None, first_line)
        outputs = [best.ids or [END] for best, *_ in n_bests]
        requests = [Request(x, [START], y) for x, y in zip(sources, outputs, strict=True)]
        targets = list(map(model.as_line, outputs))
    else:
        requests = model.kind.attention_requests(lines, targets, first_line)
    _require_inspectable([request.length for request in requests], first_line)
    if targets is None:  # the lines are a language model's texts, which have no source
        lines, targets = [""] * len(lines), lines
    return maps_of(model, requests, lines, targets)


def maps_of(
    model: TrainedModel, requests: list[Request], sources: Sequence[str], targets: Sequence[str]
) -> list[SentenceAttention]:
    vocabulary, all_weights = model.vocabulary, teacher_forcing.attention(model.compiled, requests)
    return [
        SentenceAttention(
            Side.of(source, request.source or (), vocabulary.source),
            Side.of(target, request.continuation, vocabulary.target),
            weights,
            model.graph.labels,
            model.workdir.path.name if model.workdir else "",
        )
        for request, source, target, weights in zip(
            requests, sources, targets, all_weights, strict=True
        )
    ]


def require_attention(model: TrainedModel) -> None:
    if not teacher_forcing.attention_kinds(model.single_graph("attention weights")):
        decoder, score = model.config.model.decoder, model.config.model.attention.score
        cause = f"This model's {decoder.kind} decoder has no attention"
        if score == "none":
            cause = "This model has no attention, as model.attention.score is none"
        raise UserError(f"{cause}, so there are no weights to show.")


def _require_inspectable(lengths: list[int], first_line: int) -> None:
    for number, length in enumerate(lengths, start=first_line):
        if length > MAX_INSPECTED_TOKENS:
            raise UserError(
                f"Line {number} has {length:,} tokens, and attention weights are given for up to "
                f"{MAX_INSPECTED_TOKENS:,}. Split it into sentences."
            )


class EntropyTable:
    """Each head's mean entropy over all queries. Blank lines have one key, and are left out."""

    def __init__(self) -> None:
        self._sums: dict[str, np.ndarray] = {}
        self._queries: dict[str, int] = {}

    def add(self, sentence: SentenceAttention) -> None:
        for kind, weights in sentence.weights.items() if sentence.text else ():
            queries = weights.shape[2]
            self._sums[kind] = self._sums.get(kind, 0) + queries * sentence.entropy(kind)
            self._queries[kind] = self._queries.get(kind, 0) + queries

    def lines(self) -> list[str]:
        """Formats the table with tabs and a header."""
        return ["kind\tlayer\thead\tentropy"] + [
            f"{kind}\t{layer}\t{head}\t{total / self._queries[kind]:.4f}".replace("nan", "-")
            for kind, sums in self._sums.items()
            for (layer, head), total in np.ndenumerate(sums)
        ]
