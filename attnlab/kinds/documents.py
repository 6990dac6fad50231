"""Corpora of documents, which a language model reads through a window."""

import dataclasses
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from ml_collections import ConfigDict

from attnlab.batch import END
from attnlab.config.settings import MAX_TOKENS
from attnlab.data.batching import WINDOWS_IN_A_RUN, BatchLayout, StreamBatcher, stream_count
from attnlab.data.builtin import is_task
from attnlab.data.corpora import open_corpus, read_references, text_lines
from attnlab.data.examples import Example, Item
from attnlab.data.pairs import Pair
from attnlab.data.prepare import DocumentPreparation, PreparedData
from attnlab.data.readers.text import require_unicode
from attnlab.data.spelling import spelling_bits
from attnlab.data.tokenizers import Tokenizer
from attnlab.data.vocabulary import Vocabulary
from attnlab.errors import UserError
from attnlab.inference.requests import Request
from attnlab.inference.windows import Window, far_repeats, sliding_windows
from attnlab.kinds.base import CorpusKind, ExampleRequest, Facts, reference_requests
from attnlab.models.graph import GraphDefinition

# A document is scored whole, and reported in sections that end at a line's end or else at a space.
_SECTION = re.compile(r".{500,1500}?\S\n(?=\S)|.{1500,3000}?\S(?= )|.{1,3000}", re.DOTALL)
_RANDOM_BATCHES = 20


class Documents(CorpusKind):
    """The model predicts each token of a text from the tokens before it."""

    name = "text"
    preparation = DocumentPreparation
    example_corpus = "BOOK.txt"
    how_to_shorten = "Lower data.window"
    has_loss_by_position = True

    @property
    def window(self) -> int:
        return self.config.data.window

    @property
    def tokenizer(self) -> Tokenizer:
        return self.vocabulary.target

    # Settings

    @classmethod
    def fitted_window(cls, config: ConfigDict, graph: GraphDefinition) -> int:
        return min(config.data.window, graph.max_positions or config.data.window)

    @classmethod
    def require_tokenizer(cls, vocabulary: Vocabulary, data: ConfigDict) -> None:
        if vocabulary.target.normalises_spaces and not data.paragraphs:
            raise UserError(
                "This model's tokenizer normalises spaces, so data.paragraphs must stay True."
            )

    # Test sets

    @classmethod
    def _all_examples(cls, rows: Sequence[Pair], data: ConfigDict) -> list[Example]:
        if data.paragraphs:  # all rows together are one text
            return [Example("", [f"{row.target}\n"], index > 0) for index, row in enumerate(rows)]
        return [
            Example("", [section], index > 0)
            for row in rows
            for index, section in enumerate(_SECTION.findall(row.target))
        ]

    @classmethod
    def read_examples(cls, corpus: str, data: ConfigDict) -> list[Example]:
        """The sources of a generated task serve as prompts."""
        if not is_task(corpus):
            return cls.examples(open_corpus(corpus, data).load(), data)
        rows = read_references(corpus, data)
        return [Example(prompt, [f" {text}" for text in answers]) for prompt, answers in rows]

    @classmethod
    def overlapping_tests(cls, corpora: list[str]) -> list[str]:
        return [name for name in corpora if not is_task(name)]  # generated prompts are in no book

    def for_examples(self, examples: Sequence[Example]) -> CorpusKind:
        return Prompts(**vars(self)) if examples[0].source else self

    def example_requests(self, examples: Sequence[Example]) -> list[ExampleRequest]:
        """Makes one request for each document, however many sections it has."""
        starts = [i for i, example in enumerate(examples) if i == 0 or not example.continues]
        requests = []
        for start, end in itertools.pairwise([*starts, len(examples)]):
            sections = [example.references[0] for example in examples[start:end]]
            if self.config.data.paragraphs:
                section_ids = self.tokenizer.encode_paragraphs([text[:-1] for text in sections])
                request = Request(None, [self.start_token], [*itertools.chain(*section_ids)])
                lengths = list(map(len, section_ids))
            else:
                request = text_request(self.tokenizer, "".join(sections))
                lengths = [1]
                if len(sections) > 1:
                    lengths = [len(self.tokenizer.encode_text(text)) for text in sections]
            # A token may span two sections, so each section gets its share of the whole's tokens.
            ends, count = np.cumsum(lengths), len(request.continuation)
            owners = start + np.searchsorted(ends * count, np.arange(count) * ends[-1], "right")
            requests.append((request, owners))
        return requests

    def example_lengths(self, requests: Sequence[ExampleRequest], count: int) -> list[int]:
        owners = np.concatenate([owners for _, owners in requests])
        return np.bincount(owners, minlength=count).tolist()

    def example_windows(self, request: Request, carries_state: bool) -> list[Window]:
        """Uses windows even if the model could read the text whole, so that models compare."""
        return self._overlapping_windows(request, carries_state)

    def _overlapping_windows(self, request: Request, carries_state: bool) -> list[Window]:
        """A window moves on by half its size.

        With `carries_state`, a recurrent model reads as many windows in a row as in training.
        """
        size, overlap = self.window, self.window // 2
        if carries_state and all(graph.carries_state for graph in self.graphs):
            size, overlap = WINDOWS_IN_A_RUN * self.window, self.window
        self._require_aligned_patches(request)
        if len(windows := sliding_windows(len(request.tokens), size, overlap)) > 1:
            self._require_no_patch()
        return windows

    def far_repeats(self, request: Request, windows: Sequence[Window]) -> np.ndarray:
        return far_repeats(request.tokens, windows)[len(request.prompt) :]

    def for_metrics(
        self, items: list[Item], loss_by_position: list[float]
    ) -> tuple[list[Item], Facts]:
        """Adds each section's bits. Unlike perplexity, they pay for spelling unknown tokens."""
        texts = [item.references[0] for item in items]
        unknown_texts = list(map(self.tokenizer.unknown_texts, texts))
        spelling = spelling_bits(unknown_texts, self.tokenizer).tolist()
        items = [
            dataclasses.replace(item, bits=item.loss / math.log(2) + bits)
            for item, bits in zip(items, spelling, strict=True)
        ]
        return items, {
            "characters": sum(map(len, texts)),
            "bytes": sum(len(text.encode()) for text in texts),
            "tokens": sum(item.length for item in items),
            "unknown_tokens": sum(map(len, unknown_texts)),
            "far_repeats": int(sum(item.repeat_tokens for item in items)),
            "context": len(loss_by_position),
            "loss_by_position": loss_by_position[: self.window],
        }

    def decode_lengths(self, items: Sequence[Item]) -> tuple[int, int]:
        return 0, self.window

    # Training

    @classmethod
    def training_length(cls, config: ConfigDict) -> int:
        return config.data.window

    def mean_lengths(self, rows: Sequence[Pair]) -> tuple[int, int]:
        return 0, self.window

    def positions_needed(self, data: PreparedData) -> int:
        return self.window

    def within_reach(self, data: PreparedData) -> PreparedData:
        if (longest := self.graphs[0].longest_output(0)) is not None and longest < self.window:
            raise UserError(
                f"This decoder writes at most {longest} tokens without a source. Lower "
                f"data.window to that, or raise model.unfolding.margin."
            )
        return data

    def batcher(self, data: PreparedData, layout: BatchLayout) -> StreamBatcher:
        train = self.config.train

        def share(step: int) -> float:
            return train.repeated_rows * max(1 - step / train.steps, 0)

        return StreamBatcher(data.target.tokens, window=self.window, repeated_rows=share, **layout)

    @classmethod
    def random_batcher(
        cls, config: ConfigDict, graph: GraphDefinition, layout: BatchLayout
    ) -> StreamBatcher:
        count = _RANDOM_BATCHES * max(layout["batch_tokens"], config.data.window)
        tokens = np.random.default_rng(0).integers(1, config.data.vocab_size, count)
        return StreamBatcher(tokens, window=config.data.window, **layout)

    def carried_streams(self, data: PreparedData) -> int:
        if not self.graphs[0].carries_state:
            return 0
        return stream_count(len(data.target.tokens), self.config.train.batch_tokens, self.window)

    def training_requests(self, examples: Sequence[Example]) -> Iterator[Request]:
        tokens = [self.start_token]
        for example in examples:
            if len(tokens) > 1 and not example.continues:
                tokens.append(END)
            tokens += self.tokenizer.encode_text(example.source + example.references[0])
        for start in range(0, len(tokens) - 1, self.window):
            yield Request(None, [tokens[start]], tokens[start + 1 : start + self.window + 1])

    # A user's texts

    def cleaned(self, texts: list[str]) -> list[str]:
        return texts  # every character counts

    def input_ids(self, text: str) -> list[int]:
        return self.tokenizer.encode_prompt(text)

    @property
    def start_token(self) -> int:
        return self.tokenizer.start

    def rows_to_score(self, corpus: str, data: ConfigDict) -> tuple[Iterable[Pair], int | None]:
        """Each line of a text file is scored alone. In other corpora, each document is."""
        if lines := text_lines(corpus, data):
            return (Pair("", line) for line in lines), None
        return open_corpus(corpus, data, keep_every_row=True), None

    def texts_and_targets(self, rows: Sequence[Pair]) -> tuple[list[str], list[str] | None]:
        return [row.target for row in rows], None

    def scoring_requests(
        self,
        texts: list[str],
        targets: list[str] | None,
        first_line: int = 1,
        truncate_prompt: bool = False,
    ) -> list[Request]:
        if targets is not None:
            return self.prompt_requests(texts, targets, first_line, truncate_prompt)
        # Each paragraph ends with a line break, unless the tokenizer writes that as an end token.
        if self.config.data.paragraphs and not self.tokenizer.normalises_spaces:
            texts = [text.removesuffix("\n") + "\n" for text in texts]
        return self._text_requests(texts, first_line)

    def _text_requests(self, texts: list[str], first_line: int) -> list[Request]:
        requests = [text_request(self.tokenizer, text) for text in texts]
        if self.warnings:
            self.warnings.check_input("text", [x.continuation for x in requests], first_line)
        return requests

    def prompt_requests(
        self,
        prompts: list[str],
        continuations: list[str] | None = None,
        first_line: int = 1,
        truncate_prompt: bool = False,
    ) -> list[Request]:
        requests = []
        pairs = zip(prompts, continuations or [""] * len(prompts), strict=True)
        for number, (prompt, continuation) in enumerate(pairs, first_line):
            request = prompt_request(self.tokenizer, prompt, continuation)
            length = len(request.prompt)
            limit = self.window if self._exceeds_context(length) else MAX_TOKENS
            if length > limit:
                self._require_no_patch()
                if not truncate_prompt:
                    raise self._prompt_too_long(number, length, limit)
                request = request._replace(prompt=request.prompt[-limit:])
            self._require_aligned_patches(request)
            requests.append(request)
        if self.warnings:
            self.warnings.check_input("prompt", [x.tokens for x in requests], first_line)
        return requests

    def _prompt_too_long(self, number: int, length: int, limit: int) -> UserError:
        can_widen = length <= MAX_TOKENS and not self.graphs[0].max_positions
        widen = f", or widen it with --config.data.window={length}" if can_widen else ""
        return UserError(
            f"Prompt {number} has {length:,} tokens, and the model's context holds {limit:,}. Add "
            f"--truncate_prompt (in Python, truncate_prompt=True) to read only its end{widen}."
        )

    def logit_requests(self, texts: list[str], targets: list[str] | None = None) -> list[Request]:
        if any(targets or ()):
            raise UserError("A language model reads one text. Join the two.")
        requests = [prompt_request(self.tokenizer, text) for text in texts]
        return [self._in_one_window(request._replace(continuation=[END])) for request in requests]

    def attention_requests(
        self, texts: list[str], targets: list[str] | None, first_line: int = 1
    ) -> list[Request]:
        if targets is not None:
            self.require_pairs()
        end = [] if self.tokenizer.normalises_spaces else [END]  # else `text_request` adds it
        return [
            self._in_one_window(request._replace(continuation=[*request.continuation, *end]))
            for request in self._text_requests(texts, first_line)
        ]

    def answer_ids(self, text: str, target_prefix: str, word: str) -> tuple[Sequence[int], bool]:
        request = prompt_request(self.tokenizer, text, word)
        return request.continuation, request.prompt == self.input_ids(text)

    def windows(self, request: Request) -> list[Window]:
        """A model reads the text whole if it can, and else in the windows of evaluation."""
        length = len(request.tokens)
        if length > MAX_TOKENS or self._exceeds_context(length - 1):
            return self._overlapping_windows(request, carries_state=True)
        self._require_aligned_patches(request)
        return super().windows(request)

    def sliding_window(self, positions: int) -> int | None:
        if not self._exceeds_context(positions):
            return None
        self._require_no_patch()
        return self.window

    def has_start_token(self, request: Request) -> bool | None:
        return request.prompt[0] == self.start_token

    def _exceeds_context(self, positions: int) -> bool:
        return positions > self.window and not all(x.reads_any_length for x in self.graphs)

    def _in_one_window(self, request: Request) -> Request:
        self._require_aligned_patches(request)
        if self._exceeds_context(request.length):
            raise UserError(
                f"A text has {request.length:,} tokens, and the model's context holds "
                f"{self.window:,}. Shorten the text, or raise --config.data.window."
            )
        return request

    def _require_aligned_patches(self, request: Request) -> None:
        """GPT-2 reads a start token before a whole text, but none before a prompt."""
        has_start = self.has_start_token(request)
        patches = (patch for by_site in self.patches for patch in by_site.values())
        if any(getattr(patch, "after_start", None) == (not has_start) for patch in patches):
            method = "head_outputs" if has_start else "activations"
            raise UserError(
                f"This call reads {'a' if has_start else 'no'} start token before the text, and "
                f"the patch was taken {'without' if has_start else 'with'} one, so it would land "
                f"on other tokens. Take it with model.{method}."
            )

    def _require_no_patch(self) -> None:
        if any(self.patches):
            raise UserError(
                f"This goes past the context of {self.window:,} tokens, where a patch "
                f"would land on other tokens. Shorten the text or max_length, or widen data.window."
            )


class Prompts(Documents):
    """A language model's test set of prompts, each with the answer that should follow it."""

    name = "prompts"
    has_loss_by_position = False

    def example_requests(self, examples: Sequence[Example]) -> list[ExampleRequest]:
        return reference_requests(self, examples)

    def example_lengths(self, requests: Sequence[ExampleRequest], count: int) -> list[int]:
        return CorpusKind.example_lengths(self, requests, count)

    def example_windows(self, request: Request, carries_state: bool) -> list[Window]:
        return self.windows(request)

    def for_metrics(
        self, items: list[Item], loss_by_position: list[float]
    ) -> tuple[list[Item], Facts]:
        return items, {}

    def decode_lengths(self, items: Sequence[Item]) -> tuple[int, int]:
        return 0, max(item.length + int(item.tokens) for item in items)

    def window_needed(self, examples: Sequence[Example]) -> int | None:
        graph = self.graphs[0]
        if (
            graph.reads_any_length or graph.max_positions
        ):  # it needs no wider window, or allows none
            return None
        longest = max(len(self.input_ids(x.source + x.references[0])) for x in examples)
        return longest if longest > self.window else None


def text_request(tokenizer: Tokenizer, text: str) -> Request:
    """Makes a request that scores a whole text after one start token.

    If the tokenizer normalises spaces, the text is a paragraph, and its end token is scored too.
    """
    require_unicode(text, "The text")
    ids = tokenizer.encode_text(text)
    if tokenizer.normalises_spaces:
        ids = ids if ids[-1:] == [END] else [*ids, END]
    elif ids[:1] == [tokenizer.start]:  # the text spells the start token out
        ids = ids[1:]
    return Request(None, [tokenizer.start], ids)


def prompt_request(tokenizer: Tokenizer, prompt: str, continuation: str = "") -> Request:
    """Tokenises a prompt and its continuation joined, as lm-evaluation-harness does.

    Space at the end of the prompt goes to the continuation, and so does a token that spans the cut.
    """
    require_unicode(prompt + continuation, "The prompt")
    whole = tokenizer.encode_prompt(prompt + continuation)
    if not continuation:
        return Request(None, whole)
    alone, shared = tokenizer.encode_prompt(prompt.rstrip()), 0
    while shared < min(len(alone), len(whole)) and alone[shared] == whole[shared]:
        shared += 1
    return Request(None, whole[:shared] or [tokenizer.start], whole[shared:])
