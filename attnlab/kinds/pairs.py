"""Corpora of pairs: a source and a target, or a source and a label for each of its tokens."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from ml_collections import ConfigDict

from attnlab.batch import END, START
from attnlab.data.batching import Batcher, BatchLayout
from attnlab.data.builtin import token_weights
from attnlab.data.corpora import open_corpus, read_references
from attnlab.data.examples import Example, Item
from attnlab.data.pairs import Pair
from attnlab.data.prepare import PairPreparation, PreparedData
from attnlab.data.readers.text import clean
from attnlab.data.token_store import Selection, Sequences
from attnlab.data.tokenizers import encode_lines
from attnlab.errors import UserError
from attnlab.inference import continuous_batching, teacher_forcing
from attnlab.inference.compiled import Compiled
from attnlab.inference.continuous_batching import TokenHypothesis
from attnlab.inference.requests import Request
from attnlab.inference.teacher_forcing import OnProgress
from attnlab.kinds.base import CorpusKind, ExampleRequest, Facts, reference_requests
from attnlab.models.graph import GraphDefinition
from attnlab.search.options import SearchOptions

_RANDOM_SENTENCE_TOKENS = 25
_BPE_NOTE = "The references are in BPE pieces, as in sou@@ vent. Scoring whole words."
_BLANK = TokenHypothesis([], [], 0.0, 0.0, True)


class Pairs(CorpusKind):
    """The model reads a source, and writes a target. Each is one line."""

    name = "pairs"
    preparation = PairPreparation
    example_corpus = "SOURCE_FILE,TARGET_FILE or PAIRS.tsv"
    how_to_shorten = "Shorten the pairs"
    writes_outputs = True

    # Test sets

    @classmethod
    def _all_examples(cls, rows: Sequence[Pair], data: ConfigDict) -> list[Example]:
        """Each pair is an example. In a lexicon, the pairs that share a source are one."""
        grouped: dict[str | int, Example] = {}
        for index, (source, target) in enumerate(rows):
            key = source if data.lexicon and source else index
            grouped.setdefault(key, Example(source, [])).references.append(target)
        return list(grouped.values())

    @classmethod
    def read_examples(cls, corpus: str, data: ConfigDict) -> list[Example]:
        rows = read_references(corpus, data)
        if not data.lexicon:
            return [Example(source, list(references)) for source, references in rows]
        pairs = [Pair(source, text) for source, references in rows for text in references]
        return cls.examples(pairs, data)

    def example_requests(self, examples: Sequence[Example]) -> list[ExampleRequest]:
        return reference_requests(self, examples)

    def for_metrics(
        self, items: list[Item], loss_by_position: list[float]
    ) -> tuple[list[Item], Facts]:
        if not any("@@ " in text for item in items for text in item.references):
            return items, {}
        return list(map(_without_bpe, items)), {"note": _BPE_NOTE}

    def decode_lengths(self, items: Sequence[Item]) -> tuple[int, int]:
        targets = self.vocabulary.target.encode_all([item.references[0] for item in items])
        return max(item.length for item in items) + 1, max(map(len, targets))

    # Training

    @classmethod
    def training_length(cls, config: ConfigDict) -> int:
        return config.data.max_length

    def mean_lengths(self, rows: Sequence[Pair]) -> tuple[int, int]:
        sources = self.vocabulary.source.encode_all([row.source for row in rows])
        targets = self.vocabulary.target.encode_all([row.target for row in rows])
        return sum(map(len, sources)) // len(rows), sum(map(len, targets)) // len(rows)

    def positions_needed(self, data: PreparedData) -> int:
        source, target = self.vocabulary.source, self.vocabulary.target
        lengths = [np.stack([data.source.lengths, data.target.lengths], axis=1)] + [
            np.array([[len(source.encode(x)), len(target.encode(y))] for x, y in pairs])
            for pairs in data.splits.values()
        ]
        if self.graphs[0].reads_source_first:  # and then the target, in one sequence
            return int(max(split.sum(axis=1).max() for split in lengths))
        return int(max(split.max() for split in lengths))

    def within_reach(self, data: PreparedData) -> PreparedData:
        if (longest := self.graphs[0].longest_output(data.source.lengths)) is None:
            return data
        kept = np.flatnonzero(data.target.lengths <= longest)
        if not len(kept):
            raise UserError(
                "Every target is longer than the model can write for its source. Raise "
                "model.unfolding.ratio or model.unfolding.margin."
            )
        return dataclasses.replace(
            data,
            source=Selection.among(data.source, kept),
            target=Selection.among(data.target, kept),
            summary=dataclasses.replace(data.summary, beyond_model=len(data.target) - len(kept)),
        )

    def batcher(self, data: PreparedData, layout: BatchLayout) -> Batcher:
        return Batcher(
            data.source,
            data.target,
            packed=self.graphs[0].takes_packed_rows,
            buckets=self.config.train.buckets,
            token_weights=token_weights(self.config.data.train, self.vocabulary.target),
            **layout,
        )

    @classmethod
    def random_batcher(
        cls, config: ConfigDict, graph: GraphDefinition, layout: BatchLayout
    ) -> Batcher:
        count = 8 * -(-layout["batch_tokens"] // _RANDOM_SENTENCE_TOKENS)
        shape = count, _RANDOM_SENTENCE_TOKENS
        tokens = np.random.default_rng(0).integers(1, config.data.vocab_size, shape)
        side = Sequences.of(tokens.tolist())
        return Batcher(side, side, packed=graph.takes_packed_rows, **layout)

    def training_requests(self, examples: Sequence[Example]) -> Iterator[Request]:
        source, target = self.vocabulary.source, self.vocabulary.target
        for example in examples:
            yield Request(
                source.encode(example.source), [START], target.encode(example.references[0])
            )

    # A user's texts

    def cleaned(self, texts: list[str]) -> list[str]:
        return [clean(text, "The input", number).strip() for number, text in enumerate(texts, 1)]

    def input_ids(self, text: str) -> list[int]:
        return self.vocabulary.source.encode(text)

    @property
    def start_token(self) -> int:
        return START

    def rows_to_score(self, corpus: str, data: ConfigDict) -> tuple[Iterable[Pair], int | None]:
        rows = open_corpus(corpus, data, keep_every_row=True)
        return rows, rows.check()

    def texts_and_targets(self, rows: Sequence[Pair]) -> tuple[list[str], list[str] | None]:
        return [row.source for row in rows], [row.target for row in rows]

    def scoring_requests(
        self,
        texts: list[str],
        targets: list[str] | None,
        first_line: int = 1,
        truncate_prompt: bool = False,
    ) -> list[Request]:
        if targets is None:
            raise UserError("This model scores a target for a source. Give both.")
        source_ids = self.source_ids(texts, first_line)
        target_ids = encode_lines(self.vocabulary.target, targets, "The target of line", first_line)
        self._check_input("target", target_ids, first_line)
        return [Request(x, [START], y) for x, y in zip(source_ids, target_ids, strict=True)]

    def logit_requests(self, texts: list[str], targets: list[str] | None = None) -> list[Request]:
        return self.scoring_requests(texts, targets or [""] * len(texts))

    def attention_requests(
        self, texts: list[str], targets: list[str] | None, first_line: int = 1
    ) -> list[Request]:
        return self.scoring_requests(texts, targets, first_line)

    def answer_ids(self, text: str, target_prefix: str, word: str) -> tuple[Sequence[int], bool]:
        encode = self.vocabulary.target.encode
        before, whole = encode(target_prefix)[:-1], encode(f"{target_prefix} {word}")[:-1]
        return whole[len(before) :], whole[: len(before)] == before

    def require_pairs(self) -> None:
        pass

    def source_ids(self, lines: list[str], first_line: int = 1) -> list[list[int]]:
        ids = encode_lines(self.vocabulary.source, lines, "The source of line", first_line)
        self._check_input("source", ids, first_line)
        return ids

    def _check_input(self, side: str, lines: list[list[int]], first_line: int) -> None:
        if self.warnings:
            self.warnings.check_input(side, lines, first_line, self.config.data.max_length)

    def search(
        self,
        model: Compiled,
        sources: list[str],
        options: SearchOptions,
        prefixes: list[str] | None = None,
        first_line: int = 1,
        on_progress: OnProgress | None = None,
        expected_lengths: Sequence[int] | None = None,
    ) -> list[list[TokenHypothesis]]:
        source_ids = self.source_ids(sources, first_line)
        prefixes = prefixes or [""] * len(sources)
        forced = encode_lines(self.vocabulary.target, prefixes, "Prefix", first_line)
        for number, prefix in enumerate(forced, start=first_line):
            if 0 < options.max_length < len(prefix) - 1:
                raise UserError(f"The prefix of line {number} is longer than max_length. Raise it.")
        not_blank = [index for index, ids in enumerate(source_ids) if ids != [END]]
        if on_progress:
            on_progress(len(sources) - len(not_blank))
        n_bests = continuous_batching.search(
            model,
            [Request(source_ids[index], [START], forced[index][:-1]) for index in not_blank],
            options,
            self.config.search,
            numbers=[first_line + index for index in not_blank],
            expected=expected_lengths and [expected_lengths[index] for index in not_blank],
            on_progress=on_progress,
        )
        by_line = dict(zip(not_blank, n_bests, strict=True))
        for index, n_best in by_line.items():
            if self.warnings and n_best and not n_best[0].finished:
                self.warnings.unfinished(first_line + index)
        return [by_line.get(index) or [_BLANK] for index in range(len(sources))]


class LabelledTokens(Pairs):
    """The target has a label for each source token. The model predicts it, and never reads it."""

    def scoring_requests(
        self,
        texts: list[str],
        targets: list[str] | None,
        first_line: int = 1,
        truncate_prompt: bool = False,
    ) -> list[Request]:
        requests = super().scoring_requests(texts, targets, first_line)
        for number, (source, _, labels) in enumerate(requests, first_line):
            if source and len(source) != len(labels):
                raise UserError(
                    f"Line {number} has {len(source) - 1} tokens and {len(labels) - 1} labels. "
                    f"Give one for each token."
                )
        return requests

    def logit_requests(self, texts: list[str], targets: list[str] | None = None) -> list[Request]:
        if targets:
            return super().logit_requests(texts, targets)
        return [Request(ids, [START], [END] * len(ids)) for ids in self.source_ids(texts)]

    def search(
        self,
        model: Compiled,
        sources: list[str],
        options: SearchOptions,
        prefixes: list[str] | None = None,
        first_line: int = 1,
        on_progress: OnProgress | None = None,
        expected_lengths: Sequence[int] | None = None,
    ) -> list[list[TokenHypothesis]]:
        if any(prefixes or ()) or options.sample or options.n_best > 1:
            raise UserError(
                "This model gives each token its likeliest label. Drop the prefix, sampling and "
                "n_best."
            )
        source_ids = self.source_ids(sources, first_line)
        return [[labels] for labels in teacher_forcing.likeliest_labels(model, source_ids)]


def _without_bpe(item: Item) -> Item:
    """Joins BPE pieces such as "sou@@ vent", so that the metrics count whole words."""
    output, *references = (
        text.replace("@@ ", "").removesuffix("@@") for text in (item.output, *item.references)
    )
    return dataclasses.replace(item, output=output, references=references)
