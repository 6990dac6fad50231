"""A model as lm-evaluation-harness sees one. It needs the extra `harness`."""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from lm_eval import utils
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.api.task import Task
from lm_eval.tasks import TaskManager

from attnlab.batch import UNKNOWN, in_chunks
from attnlab.config.settings import MAX_TOKENS
from attnlab.errors import UserError
from attnlab.evaluation.evaluate import spelling_bits
from attnlab.evaluation.harness_settings import GenerationSettings, generation_settings
from attnlab.inference import teacher_forcing
from attnlab.inference.encoding import prompt_request, text_request
from attnlab.inference.requests import Request
from attnlab.runtime.progress import Progress
from attnlab.search.options import SearchOptions

if TYPE_CHECKING:
    from attnlab.model import Model

_FIRST_TOKENS = 32  # most answers have reached their stop sequence by then


class TaskLoader(TaskManager):
    """Remembers the tasks that the harness loads, since a request does not say its shots."""

    loaded_tasks: dict[str, Task]

    def load(self, task_list: list[str]) -> object:
        loaded = super().load(task_list)
        self.loaded_tasks = loaded["tasks"]
        return loaded

    def shots(self, task: str) -> int:
        return int(self.loaded_tasks[task].config.num_fewshot or 0)


class HarnessModel(LM):
    """Answers the harness's three kinds of request. A model for pairs reads the context as source.

    A context that is too long for the window loses its start, as in the harness's own models.
    That is refused if the task has solved examples, since they would be the part that is lost.

    Args:
        shots: from a task's name to its number of solved examples.
        truncates: whether solved examples may be cut off too.
    """

    window: int | None  # None if the model reads each context whole
    cut_requests: collections.Counter[str]  # by task, the requests whose context lost its start

    def __init__(
        self, model: "Model", shots: Callable[[str], int] = lambda task: 0, truncates: bool = False
    ) -> None:
        super().__init__()
        self._model, self._tokenizer = model.without_warnings(), model.vocabulary.target
        self._shots, self._truncates = shots, truncates
        self._is_language_model = model.requests.is_text
        self.window = model.requests.window_for(MAX_TOKENS) if self._is_language_model else None
        self._most_tokens = self.window or MAX_TOKENS
        self.cut_requests = collections.Counter()

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        """The log-probability of each continuation, and whether greedy search would write it."""
        if not self._is_language_model:
            sources, targets = ([request.args[at].strip() for request in requests] for at in (0, 1))
            pairs = self._model.requests.for_scoring(sources, targets)
            # A continuation may be only the start of a target, so its end token is not scored.
            return self._scores([x._replace(continuation=x.continuation[:-1]) for x in pairs])
        encoded = []
        for request in requests:
            _, prompt, continuation = prompt_request(self._tokenizer, *request.args)
            if len(continuation) > self._most_tokens:
                raise UserError(
                    f"A continuation has {len(continuation):,} tokens, and the model's context "
                    f"holds {self._most_tokens:,}. Widen it with --config.data.window."
                )
            room = self._most_tokens + 1 - len(continuation)  # the last token is not read
            encoded.append(Request(None, self._fitted(request, prompt, room), continuation))
        texts = ["".join(request.args) for request in requests]
        spelling = self._spelling_costs(texts, [request.continuation for request in encoded])
        return [
            (log_prob - cost, is_greedy)
            for (log_prob, is_greedy), cost in zip(self._scores(encoded), spelling, strict=True)
        ]

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        """The log-probability of each document, in the harness's windows, which do not overlap."""
        if not self._is_language_model:
            raise UserError("This task scores whole documents, which needs a language model.")
        texts = [request.args[0] for request in requests]
        documents = [text_request(self._tokenizer, text) for text in texts]
        windows_by_document = [
            [
                Request(None, *utils.make_disjoint_window(window))
                for window in utils.get_rolling_token_windows(
                    list(ids), start, self._most_tokens, 1
                )
            ]
            for _, (start,), ids in documents
        ]
        scores = iter(self._scores([x for windows in windows_by_document for x in windows]))
        spelling = self._spelling_costs(texts, [document.continuation for document in documents])
        return [
            sum(next(scores)[0] for _ in windows) - cost
            for windows, cost in zip(windows_by_document, spelling, strict=True)
        ]

    def generate_until(self, requests: list[Instance]) -> list[str]:
        """Each context's continuation, up to its task's first stop sequence."""
        settings = [generation_settings(str(x.task_name), x.args[1]) for x in requests]
        prompts = list(map(self._prompt, requests, settings))
        indices_by_settings, answers = collections.defaultdict(list), dict[int, str]()
        for index, request in enumerate(requests):
            indices_by_settings[repr(request.args[1])].append(index)
        chunks = (chunk for x in indices_by_settings.values() for chunk in in_chunks(x, 256))
        with contextlib.closing(Progress("request", len(requests))) as progress:
            for indices in chunks:
                first = indices[0]
                texts = self._answers([prompts[at] for at in indices], settings[first], first + 1)
                answers.update(zip(indices, texts, strict=True))
                progress.advance(len(indices))
        return [answers[index] for index in range(len(requests))]

    def _prompt(self, request: Instance, settings: GenerationSettings) -> Request | str:
        """What is read before the answer: a language model's tokens, or else a source's text."""
        if not self._is_language_model:
            return str(request.args[0]).strip()
        # The harness keeps room for the answer. A small context keeps half of itself instead.
        room = max(self._most_tokens - settings.options.max_length, self._most_tokens // 2)
        ids = self._tokenizer.encode_prompt(request.args[0])
        return Request(None, self._fitted(request, ids, room))

    def _fitted(self, request: Instance, prompt: Sequence[int], room: int) -> Sequence[int]:
        """The prompt's last `room` tokens. A cut is counted, or refused if it drops examples."""
        if len(prompt) > room:
            task = str(request.task_name)
            if (shots := self._shots(task)) and not self._truncates:
                can_widen = self.window and not self._model.compiled.graphs[0].max_positions
                widen = "widen --config.data.window, " if can_widen else ""
                raise UserError(
                    f"The {shots} solved examples of {task} would be cut off: a prompt has "
                    f"{len(prompt):,} tokens, and the window of {self._most_tokens:,} tokens has "
                    f"room for {room:,} beside the answer. Lower --num_fewshot, {widen}or add "
                    f"--truncate_prompt to read only each prompt's end."
                )
            self.cut_requests[task] += 1
        return prompt[-room:]

    def _answers(
        self, prompts: list[Request | str], settings: GenerationSettings, first: int
    ) -> list[str]:
        """Greedy search writes a few tokens first, and more only where it has not yet stopped."""
        options, stops = settings.options, settings.stops
        is_greedy = options.width == 1 and not options.sample
        if is_greedy and stops and options.min_length <= _FIRST_TOKENS < options.max_length:
            texts = self._write(prompts, dataclasses.replace(options, max_length=_FIRST_TOKENS))
            unstopped = [at for at, text in enumerate(texts) if not any(x in text for x in stops)]
            longer = self._write([prompts[at] for at in unstopped], options)
            for at, text in zip(unstopped, longer, strict=True):
                texts[at] = text
        else:
            texts = self._write(prompts, options, first)
        for stop in stops:
            texts = [text.partition(stop)[0] for text in texts]
        return texts

    def _write(
        self, prompts: list[Request | str], options: SearchOptions, first: int = 1
    ) -> list[str]:
        """`first` is the number of the first prompt, which seeds its samples."""
        if not self._is_language_model:
            sources = list(map(str, prompts))
            return [best.text for best, *_ in self._model.hypotheses(sources, options, None, first)]
        requests = [prompt for prompt in prompts if isinstance(prompt, Request)]
        return [best.text for best, *_ in self._model.continuations(requests, options, first)]

    def _spelling_costs(self, texts: list[str], scored: list[Sequence[int]]) -> list[float]:
        """What the unknown tokens among each text's last, `scored` ids cost to spell, in nats.

        `evaluate` charges the same. Else a model would gain by knowing fewer words.
        """
        counts = [list(ids).count(UNKNOWN) for ids in scored]
        unknown_words = [
            self._tokenizer.unknown_texts(text)[-count:] if count else []
            for text, count in zip(texts, counts, strict=True)
        ]
        return [
            bits * math.log(2) for bits in spelling_bits(unknown_words, self._tokenizer).tolist()
        ]

    def _scores(self, requests: list[Request]) -> list[tuple[float, bool]]:
        with contextlib.closing(Progress("request", len(requests))) as progress:
            scores = teacher_forcing.score(self._model.compiled, requests, progress.advance)
        return [(float(log_probs.sum()), bool(likeliest.all())) for log_probs, likeliest in scores]
