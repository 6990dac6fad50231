"""A model as lm-evaluation-harness sees one. It needs the extra `harness`."""

import collections
import contextlib
from typing import TYPE_CHECKING, Any

from lm_eval import utils
from lm_eval.api.model import LM

from attnlab.batch import in_chunks
from attnlab.errors import UserError
from attnlab.inference import teacher_forcing
from attnlab.inference.encoding import prompt_request, text_request
from attnlab.inference.requests import Request
from attnlab.runtime.progress import Progress
from attnlab.search.options import search_options

if TYPE_CHECKING:
    from attnlab.model import Model

_NEW_TOKENS = 256  # unless a task says otherwise, as in the harness
_FIRST_TOKENS = 32  # most answers have reached their stop sequence by then


class HarnessModel(LM):
    """It follows the harness's own rules for a context that is too long: that loses its start.

    To a model for pairs, the context is the source.
    """

    def __init__(self, model: "Model") -> None:
        super().__init__()
        self._model, self._tokenizer = model.without_warnings(), model.vocabulary.target
        self._window = model.requests.window

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        contexts, continuations = ([one.args[at] for one in requests] for at in (0, 1))
        if not self._model.requests.is_text:
            return self._scores(self._model.requests.for_scoring(contexts, continuations))
        found = []
        for _, prompt, own in map(
            prompt_request, [self._tokenizer] * len(requests), contexts, continuations
        ):
            if len(own) > self._window:
                raise UserError(
                    f"A continuation has {len(own):,} tokens, and the model's context holds "
                    f"{self._window:,}. Widen it with --config.data.window."
                )
            found.append(Request(None, prompt[len(own) - self._window - 1 :], own))
        return self._scores(found)

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        """In the harness's windows, which do not overlap."""
        if not self._model.requests.is_text:
            raise UserError("This task scores whole documents, which needs a language model.")
        each = []
        for one in requests:
            _, (start,), ids = text_request(self._tokenizer, one.args[0])
            windows = utils.get_rolling_token_windows(list(ids), start, self._window, 1)
            each.append([Request(None, *utils.make_disjoint_window(pair)) for pair in windows])
        scores = iter(self._scores([request for own in each for request in own]))
        return [sum(next(scores)[0] for _ in own) for own in each]

    def generate_until(self, requests: list[Any]) -> list[str]:
        alike, answers = collections.defaultdict(list), dict[int, str]()
        for index, one in enumerate(requests):
            alike[repr(one.args[1])].append(index)
        with contextlib.closing(Progress("request", len(requests))) as progress:
            for indices in (chunk for own in alike.values() for chunk in in_chunks(own, 256)):
                contexts, wanted = (
                    [requests[at].args[0] for at in indices],
                    requests[indices[0]].args[1],
                )
                answers |= dict(
                    zip(indices, self._answers(contexts, wanted, indices[0] + 1), strict=True)
                )
                progress.advance(len(indices))
        return [answers[index] for index in range(len(requests))]

    def _answers(self, contexts: list[str], wanted: dict[str, Any], first: int) -> list[str]:
        until = wanted.get("until") or []
        stops = [stop for stop in ([until] if isinstance(until, str) else until) if stop]
        count = wanted.get("max_gen_toks") or wanted.get("max_new_tokens") or _NEW_TOKENS
        given = {"beam_size": wanted.get("num_beams", 1)}
        if wanted.get("do_sample", bool(wanted.get("temperature"))):
            given = {"sample": True} | {
                n: wanted.get(n) or None for n in ("temperature", "top_k", "top_p")
            }

        def write(contexts: list[str], count: int) -> list[str]:
            options = search_options(max_length=count, **given)
            if not self._model.requests.is_text:
                return [
                    best.text for best, *_ in self._model.hypotheses(contexts, options, None, first)
                ]
            prompts = (self._tokenizer.encode_prompt(text)[-room:] for text in contexts)
            found = self._model.continuations([Request(None, x) for x in prompts], options, first)
            return [best.text for best, *_ in found]

        # The harness keeps room for the answer. A small context keeps half of itself instead.
        room = max(self._window - count, self._window // 2)
        is_quick = given == {"beam_size": 1} and stops and count > _FIRST_TOKENS
        texts = write(contexts, _FIRST_TOKENS if is_quick else count)
        if is_quick and (
            open_ := [at for at, x in enumerate(texts) if not any(s in x for s in stops)]
        ):
            for at, text in zip(open_, write([contexts[at] for at in open_], count), strict=True):
                texts[at] = text
        for stop in stops:
            texts = [text.partition(stop)[0] for text in texts]
        return texts

    def _scores(self, requests: list[Request]) -> list[tuple[float, bool]]:
        with contextlib.closing(Progress("request", len(requests))) as progress:
            scores = teacher_forcing.score(self._model.compiled, requests, progress.advance)
        return [(float(own.sum()), bool(likeliest.all())) for own, likeliest in scores]
