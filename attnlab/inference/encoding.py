"""From the texts that a trained model is given to requests, with warnings about single lines."""

import collections
import dataclasses
import itertools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from attnlab.batch import END, START, UNKNOWN
from attnlab.config.settings import MAX_TOKENS
from attnlab.data.batching import WINDOWS_IN_A_RUN
from attnlab.data.readers.text import require_unicode
from attnlab.data.tokenizers import Tokenizer, encode_lines
from attnlab.data.vocabulary import Vocabulary
from attnlab.errors import UserError
from attnlab.inference.requests import Request
from attnlab.models.graph import GraphDefinition

log = logging.getLogger(__name__)


class LineWarnings:
    """Few enough to be read."""

    _MOST = 10  # of each kind

    def __init__(self, trained_length: int | None) -> None:
        self._trained_length = trained_length
        self._counts: collections.Counter[str] = collections.Counter()

    def check_input(self, side: str, encoded: Sequence[Sequence[int]], first: int) -> None:
        for number, ids in enumerate(encoded, start=first):
            if len(ids) > (self._trained_length or len(ids)):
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
class RequestMaker:
    """Refuses what the model cannot read. `first` is the number of the first line, for messages."""

    vocabulary: Vocabulary
    graphs: Sequence[GraphDefinition]
    is_text: bool  # whether it is a language model
    window: int
    paragraphs: bool = False
    warnings: LineWarnings | None = None
    patches: Sequence[Mapping[str, Any]] = ({},)  # for all texts, or for each

    def for_scoring(
        self, texts: list[str], targets: list[str] | None, first: int = 1, truncates: bool = False
    ) -> list[Request]:
        """To score the targets, or without any a language model's whole texts."""
        if self.is_text and targets is not None:
            return self.for_prompts(texts, targets, first, truncates)
        if self.is_text:
            ends = self.paragraphs and not self.vocabulary.target.tidies  # else it has an end token
            texts = [text.removesuffix("\n") + "\n" if ends else text for text in texts]
            requests = [text_request(self.vocabulary.target, text) for text in texts]
        elif targets is None:
            raise UserError("This model scores a target for a source. Give both.")
        else:
            sources = self.sources(texts, first)
            ids = encode_lines(self.vocabulary.target, targets, "The target of line", first)
            requests = list(map(Request, sources, itertools.repeat([START]), ids))
            for number, (source, own) in enumerate(zip(sources, ids, strict=True), first):
                if self.graphs[0].labels and len(source) != len(own):
                    raise UserError(
                        f"Line {number} has {len(source) - 1} tokens and {len(own) - 1} labels. "
                        f"Give one for each token."
                    )
        if self.warnings:
            side = "text" if self.is_text else "target"
            self.warnings.check_input(side, [one.continuation for one in requests], first)
        return requests

    def for_prompts(
        self,
        prompts: list[str],
        continuations: list[str] | None = None,
        first: int = 1,
        truncates: bool = False,
    ) -> list[Request]:
        if not self.is_text:
            raise UserError(
                "This model needs a source, so use translate. A language model is trained with "
                "--config=language_model."
            )
        requests, window = [], self.window
        for number, both in enumerate(
            zip(prompts, continuations or itertools.repeat(""), strict=False), first
        ):
            request = prompt_request(self.vocabulary.target, *both)
            limit = window if self._is_limited(length := len(request.prompt)) else MAX_TOKENS
            if length > limit:
                self._require_no_patch()
                if not truncates:
                    wider = f", or widen it with --config.data.window={length}"
                    can_widen = length <= MAX_TOKENS and not self.graphs[0].max_positions
                    raise UserError(
                        f"Prompt {number} has {length:,} tokens, and the model's context holds "
                        f"{limit:,}. Add --truncate_prompt (in Python, truncate_prompt=True) to "
                        f"read only its end{wider * can_widen}."
                    )
                request = request._replace(prompt=request.prompt[-limit:])
            self._require_aligned(request)
            requests.append(request)
        if self.warnings:
            self.warnings.check_input("prompt", [one.tokens for one in requests], first)
        return requests

    def for_logits(self, texts: list[str], targets: list[str] | None = None) -> list[Request]:
        """With a position for each token of a prompt, or for START and each token of a target."""
        if self.graphs[0].labels and not targets:
            return [Request(ids, [START], [END] * len(ids)) for ids in self.sources(texts)]
        if not self.is_text:
            return self.for_scoring(texts, targets or [""] * len(texts))
        if any(targets or ()):
            raise UserError("A language model reads one text. Join the two.")
        requests = [prompt_request(self.vocabulary.target, text) for text in texts]
        return [self._in_one_window(one._replace(continuation=[END])) for one in requests]

    def for_attention(
        self, texts: list[str], targets: list[str] | None, first: int = 1
    ) -> list[Request]:
        """As `for_scoring`, but a text's last token is read too."""
        as_given = dataclasses.replace(self, paragraphs=False)  # with no line break added
        requests = as_given.for_scoring(texts, targets, first)
        if not self.is_text:
            return requests
        end = [END] * (not self.vocabulary.target.tidies)
        return [
            self._in_one_window(one._replace(continuation=[*one.continuation, *end]))
            for one in requests
        ]

    def sources(self, lines: list[str], first: int = 1) -> list[list[int]]:
        ids = encode_lines(self.vocabulary.source, lines, "The source of line", first)
        if self.warnings:
            self.warnings.check_input("source", ids, first)
        return ids

    def windows(
        self, request: Request, reads_all: bool = False, carries: bool = True
    ) -> list[tuple[slice, int]]:
        """The parts in which a text is read, each with how many of its predictions are repeats.

        A window moves by half its length. With `reads_all`, only a model that must is given one.
        A model that `carries` a recurrent state reads as many windows at once as in training.
        """
        size, length = self.window, len(request.tokens)
        self._require_aligned(request)
        overlap = size // 2
        if request.source or (
            reads_all and length <= MAX_TOKENS and not self._is_limited(length - 1)
        ):
            size = max(length, size)
        elif carries and all(graph.carries_state for graph in self.graphs):
            size, overlap = WINDOWS_IN_A_RUN * size, size
        if len(windows := sliding_windows(length, size, overlap)) > 1:
            self._require_no_patch()
        return windows

    def window_for(self, positions: int) -> int | None:
        """The window that has to slide, if one does."""
        if not self._is_limited(positions):
            return None
        self._require_no_patch()
        return self.window

    def is_started(self, request: Request) -> bool | None:
        return request.prompt[0] == self.vocabulary.target.start if self.is_text else None

    def _in_one_window(self, request: Request) -> Request:
        self._require_aligned(request)
        if self._is_limited(request.length):
            raise UserError(
                f"A text has {request.length:,} tokens, and the model's context holds "
                f"{self.window:,}. Shorten it, or widen that with --config.data.window."
            )
        return request

    def _is_limited(self, positions: int) -> bool:
        """Whether it cannot read so many at once."""
        graphs = self.graphs
        return positions > self.window and not all(x.reads_any_length for x in graphs)

    def _require_aligned(self, request: Request) -> None:
        """GPT-2 reads a start token before a whole text, and none before a prompt."""
        marks = {getattr(x, "after_start", None) for one in self.patches for x in one.values()}
        if (started := self.is_started(request)) is not None and (not started) in marks:
            maker = "head_outputs" if started else "activations"
            raise UserError(
                f"This call reads {'a' if started else 'no'} start token before the text, and the "
                f"patch was taken {'without' if started else 'with'} one, so it would land on "
                f"other tokens. Take it with model.{maker}."
            )

    def _require_no_patch(self) -> None:
        if any(self.patches):
            raise UserError(
                f"This goes past the context of {self.window:,} tokens, where a patch "
                f"would land on other tokens. Shorten the text or max_length, or widen data.window."
            )


def text_request(tokenizer: Tokenizer, text: str) -> Request:
    """A whole text, after one start token. One that is tidied is a paragraph, and gets its end."""
    require_unicode(text, "The text")
    ids = tokenizer.encode_text(text)
    ids += [END] * (tokenizer.tidies and ids[-1:] != [END])
    is_started = ids[:1] == [tokenizer.start] and not tokenizer.tidies
    return Request(None, [tokenizer.start], ids[is_started:])


def prompt_request(tokenizer: Tokenizer, prompt: str, continuation: str = "") -> Request:
    """As in lm-evaluation-harness, the two are tokenised joined, and space at the end of the prompt
    goes to the continuation. A token that spans the cut is the continuation's too.
    """
    require_unicode(prompt + continuation, "The prompt")
    whole = tokenizer.encode_prompt(prompt + continuation)
    if not continuation:
        return Request(None, whole)
    own, shared = tokenizer.encode_prompt(prompt.rstrip()), 0
    while shared < min(len(own), len(whole)) and own[shared] == whole[shared]:
        shared += 1
    return Request(None, whole[:shared] or [tokenizer.start], whole[shared:])


def sliding_windows(length: int, size: int, overlap: int) -> list[tuple[slice, int]]:
    """Parts of a text that predict `size` tokens, each with how many of those are repeats."""
    starts = range(0, max(length - 1 - overlap, 1), size - overlap)
    return [(slice(start, start + size + 1), overlap if start else 0) for start in starts]
