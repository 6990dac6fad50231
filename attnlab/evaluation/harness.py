"""Presents a model to lm-evaluation-harness. This file needs the extra `harness`."""

import abc
import collections
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM

from attnlab.batch import UNKNOWN, in_chunks
from attnlab.config.settings import MAX_TOKENS
from attnlab.data.spelling import spelling_bits
from attnlab.errors import UserError
from attnlab.evaluation.harness_settings import GenerationSettings, generation_settings
from attnlab.inference.requests import Request
from attnlab.inference.windows import Window, disjoint_windows, score_in_windows
from attnlab.kinds.documents import prompt_request, text_request
from attnlab.runtime.progress import Progress
from attnlab.search.options import SearchOptions
from attnlab.trained.model import TrainedModel

Prompt = TypeVar("Prompt")  # what a model reads before it writes an answer
_FIRST_TOKENS = 32  # most answers have reached their stop sequence by then


class HarnessModel(LM, Generic[Prompt]):
    """Answers the harness's three kinds of request.

    Args:
        shots: gives a task's number of solved examples, by the task's name.
        truncate_prompt: whether solved examples may be cut off to fit the window.
    """

    def __init__(
        self, model: TrainedModel, shots: Callable[[str], int], truncate_prompt: bool
    ) -> None:
        super().__init__()
        self._model, self._tokenizer = model.without_warnings(), model.vocabulary.target
        self._shots, self._truncate_prompt = shots, truncate_prompt
        self.window = model.kind.sliding_window(MAX_TOKENS)  # None if each context is read whole
        # For each task, the number of requests whose context lost its start.
        self.cut_requests: collections.Counter[str] = collections.Counter()

    def generate_until(self, requests: list[Instance]) -> list[str]:
        """Continues each context up to its task's first stop sequence."""
        settings = [generation_settings(str(x.task_name), x.args[1]) for x in requests]
        prompts = list(map(self._prompt, requests, settings))
        indices_by_settings, answers = collections.defaultdict(list), dict[int, str]()
        for index, request in enumerate(requests):
            indices_by_settings[repr(request.args[1])].append(index)
        chunks = (chunk for x in indices_by_settings.values() for chunk in in_chunks(x, 256))
        with Progress("request", len(requests)) as progress:
            for indices in chunks:
                first = indices[0]
                texts = self._answers([prompts[i] for i in indices], settings[first], first + 1)
                answers.update(zip(indices, texts, strict=True))
                progress.update(len(indices))
        return [answers[index] for index in range(len(requests))]

    def _answers(
        self, prompts: list[Prompt], settings: GenerationSettings, first_line: int
    ) -> list[str]:
        """Greedy search writes a few tokens first, and more only where it has not yet stopped."""
        options, stops = settings.options, settings.stops
        is_greedy = options.width == 1 and not options.sample
        if is_greedy and stops and options.min_length <= _FIRST_TOKENS < options.max_length:
            texts = self._write(prompts, dataclasses.replace(options, max_length=_FIRST_TOKENS), 1)
            unstopped = [i for i, text in enumerate(texts) if not any(x in text for x in stops)]
            longer = self._write([prompts[index] for index in unstopped], options, 1)
            for index, text in zip(unstopped, longer, strict=True):
                texts[index] = text
        else:
            texts = self._write(prompts, options, first_line)
        for stop in stops:
            texts = [text.partition(stop)[0] for text in texts]
        return texts

    @abc.abstractmethod
    def _prompt(self, request: Instance, settings: GenerationSettings) -> Prompt: ...

    @abc.abstractmethod
    def _write(
        self, prompts: list[Prompt], options: SearchOptions, first_line: int
    ) -> list[str]: ...

    def _scores(
        self, requests: list[Request], windows: list[list[Window]] | None = None
    ) -> list[tuple[float, bool]]:
        """Returns each continuation's log-probability, and whether greedy search would write it."""
        windows = windows or [[Window(0, 1, len(request.tokens))] for request in requests]
        scores, _ = score_in_windows(self._model.compiled, requests, windows, shows_progress=True)
        return [(float(log_probs.sum()), bool(likeliest.all())) for log_probs, likeliest in scores]


class _ModelForPairs(HarnessModel[str]):
    """Reads a request's context as its source."""

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        sources, targets = ([x.args[side].strip() for x in requests] for side in (0, 1))
        pairs = self._model.kind.scoring_requests(sources, targets)
        # A continuation may be only the start of a target, so its end token is not scored.
        return self._scores([x._replace(continuation=x.continuation[:-1]) for x in pairs])

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        raise UserError("This task scores whole documents, which needs a language model.")

    def _prompt(self, request: Instance, settings: GenerationSettings) -> str:
        return str(request.args[0]).strip()

    def _write(self, prompts: list[str], options: SearchOptions, first_line: int) -> list[str]:
        n_bests = self._model.hypotheses(prompts, options, None, first_line)
        return [best.text for best, *_ in n_bests]


class _LanguageModel(HarnessModel[Request]):
    """A context that is too long for the window loses its start, as in the harness's models.

    That is refused if the task has solved examples, since they would be the part that is lost.
    """

    @property
    def _max_tokens(self) -> int:
        return self.window or MAX_TOKENS

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        encoded = []
        for request in requests:
            _, prompt, continuation = prompt_request(self._tokenizer, *request.args)
            if len(continuation) > self._max_tokens:
                raise UserError(
                    f"A continuation has {len(continuation):,} tokens, and the model's context "
                    f"holds {self._max_tokens:,}. Widen it with --config.data.window."
                )
            room = self._max_tokens + 1 - len(continuation)  # the last token is not read
            encoded.append(Request(None, self._fitted(request, prompt, room), continuation))
        costs = self._spelling_costs(["".join(request.args) for request in requests], encoded)
        return [
            (log_prob - cost, is_greedy)
            for (log_prob, is_greedy), cost in zip(self._scores(encoded), costs, strict=True)
        ]

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        texts = [request.args[0] for request in requests]
        documents = [text_request(self._tokenizer, text) for text in texts]
        windows = [disjoint_windows(len(x.tokens), self._max_tokens) for x in documents]
        scores, costs = self._scores(documents, windows), self._spelling_costs(texts, documents)
        return [log_prob - cost for (log_prob, _), cost in zip(scores, costs, strict=True)]

    def _prompt(self, request: Instance, settings: GenerationSettings) -> Request:
        # The harness keeps room for the answer. A small context keeps half of itself instead.
        room = max(self._max_tokens - settings.options.max_length, self._max_tokens // 2)
        ids = self._tokenizer.encode_prompt(request.args[0])
        return Request(None, self._fitted(request, ids, room))

    def _write(self, prompts: list[Request], options: SearchOptions, first_line: int) -> list[str]:
        return [best.text for best, *_ in self._model.continuations(prompts, options, first_line)]

    def _fitted(self, request: Instance, prompt: Sequence[int], room: int) -> Sequence[int]:
        """Keeps the prompt's last `room` tokens. A cut is counted, or refused if it drops shots."""
        if len(prompt) > room:
            task = str(request.task_name)
            if (shots := self._shots(task)) and not self._truncate_prompt:
                can_widen = self.window and not self._model.graph.max_positions
                widen = "widen --config.data.window, " if can_widen else ""
                raise UserError(
                    f"The {shots} solved examples of {task} would be cut off: a prompt has "
                    f"{len(prompt):,} tokens, and the window of {self._max_tokens:,} tokens has "
                    f"room for {room:,} beside the answer. Lower --num_fewshot, {widen}or add "
                    f"--truncate_prompt to read only each prompt's end."
                )
            self.cut_requests[task] += 1
        return prompt[-room:]

    def _spelling_costs(self, texts: list[str], requests: list[Request]) -> list[float]:
        """What spelling each continuation's unknown tokens costs in nats, as in `evaluate`."""
        counts = [list(request.continuation).count(UNKNOWN) for request in requests]
        unknown_words = [
            self._tokenizer.unknown_texts(text)[-count:] if count else []
            for text, count in zip(texts, counts, strict=True)
        ]
        return (spelling_bits(unknown_words, self._tokenizer) * math.log(2)).tolist()


def harness_model(
    model: TrainedModel, shots: Callable[[str], int] = lambda task: 0, truncate_prompt: bool = False
) -> HarnessModel:
    adapters: dict[str, type[HarnessModel]] = {"pairs": _ModelForPairs, "text": _LanguageModel}
    return adapters[model.kind.name](model, shots, truncate_prompt)
