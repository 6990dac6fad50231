"""Measures a language model against its parent, on held-out text and on needles."""

import itertools
import time
from collections.abc import Sequence
from typing import TypedDict

import jax
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from attnlab.batch import fill_rows
from attnlab.data.examples import Example
from attnlab.data.pairs import Pair
from attnlab.evaluation.evaluate import evaluate
from attnlab.inference.compiled import Models, prefill_copies, step_all
from attnlab.inference.requests import Request
from attnlab.kinds.base import CorpusKind
from attnlab.trained.model import TrainedModel
from attnlab.training.distillation import Distillation

NEEDLES = 16  # at each length
NEEDLE_SHARES = 0.25, 0.5, 1.0  # the needles' lengths, as shares of the window
_DECODED_TOKENS, _TIMINGS = 32, 3


class Measures(TypedDict):
    perplexity: float
    kl: float  # from the parent, in nats a token
    repeats: float | None  # the loss on far repeats, or None if the text has none
    needles: dict[str, int]  # how many are found, by the most tokens that a prompt has
    state_bytes: int  # for one sequence, after a whole window
    tokens_per_second: float  # in decoding one sequence, at the end of a window
    kl_by_window: list[float]


def held_out_tokens(training_tokens: int) -> int:
    """Says how much of the test text a report reads. A longer conversion can afford more."""
    return max(training_tokens // 12, 6000)


def first_examples(kind: CorpusKind, rows: Sequence[Pair], tokens: int) -> list[Example]:
    """Takes about this many tokens from the start of a split, in one piece."""
    examples, count = [], 0
    for example in kind.examples(rows, kind.config.data):
        if count >= tokens:
            break
        examples.append(example)
        count += len(kind.input_ids(example.references[0]))
    return examples


def whole_windows(kind: CorpusKind, examples: Sequence[Example]) -> list[Request]:
    """Cuts a text into windows. It drops a shorter last one, unless that is the only one."""
    first, *others = kind.training_requests(examples)
    return [first, *(window for window in others if window.length == first.length)]


class Yardstick:
    """The texts on which every model of one comparison is measured."""

    def __init__(self, parent: TrainedModel, examples: list[Example]) -> None:
        self._parent, self._examples = parent, examples
        self._window = parent.config.data.window
        self._windows = whole_windows(parent.kind, examples)
        lengths = (int(share * self._window) for share in NEEDLE_SHARES)
        self._needles = {n: prompts for n in lengths if (prompts := _needles(parent.kind, n))}

    def measure(self, model: TrainedModel) -> Measures:
        scores, kls = evaluate(model, self._examples, None).metrics, self._kl_by_window(model)
        return Measures(
            perplexity=scores["perplexity"],
            kl=float(np.mean(kls)),
            repeats=scores.get("repeats"),
            needles={
                str(length): round(evaluate(model, x, None).metrics["exact_match"] / 100 * len(x))
                for length, x in self._needles.items()
            },
            state_bytes=model.graph.state_bytes(0, self._window),
            tokens_per_second=self._decoding_speed(model),
            kl_by_window=kls,
        )

    def _kl_by_window(self, model: TrainedModel) -> list[float]:
        if model is self._parent:
            return [0.0] * len(self._windows)
        both, logits = (
            model.compiled.with_second(self._parent.compiled),
            Distillation(self._parent.graph),
        )
        return [float(logits.mean_losses(both, [x], model.kind)[0]) for x in self._windows]

    def _decoding_speed(self, model: TrainedModel) -> float:
        """Times the steps that fill the window. It feeds given tokens, so no output ends early."""
        count, devices = min(_DECODED_TOKENS, self._window // 2), model.compiled.mesh.size
        tokens = [*itertools.islice(itertools.cycle(self._windows[0].tokens), self._window)]
        prompt = fill_rows([[tokens[:-count]]], 1, self._window - count)
        states = model.compiled(prefill_copies, prompt, capacity=self._window, copies=devices)
        inputs, seconds = np.tile(np.array(tokens[-count:], np.int32), (devices, 1)), []
        for _ in range(_TIMINGS + 1):  # the first pass compiles, and is never the fastest
            started = time.perf_counter()
            model.compiled.fetch(_decode, states, inputs)
            seconds.append(time.perf_counter() - started)
        return count / min(seconds)


def _decode(
    models: Models, states: PyTree, tokens: Int[Array, "batch steps"]
) -> Float[Array, "batch steps"]:
    fixed, moving = states

    def step(moving: PyTree, previous: Int[Array, "batch"]) -> tuple[PyTree, Array]:
        log_probs, moving = step_all(models, fixed, moving, previous)
        return moving, log_probs.max(axis=-1)

    return jax.lax.scan(step, moving, tokens.T)[1].T


def _needles(kind: CorpusKind, tokens: int) -> list[Example]:
    """Makes the longest needle prompts that fit into so many tokens, if any do."""

    def examples(sentences: int) -> list[Example]:
        return kind.read_examples(f"needle/{sentences}:test", kind.config.data)[:NEEDLES]

    def longest(sentences: int) -> int:
        return max(len(kind.input_ids(x.source + x.references[0])) for x in examples(sentences))

    fewest, per_sentence = longest(1), (longest(21) - longest(1)) / 20
    counts = range(1 + int((tokens - fewest) // per_sentence), 0, -1)
    return next((examples(count) for count in counts if longest(count) <= tokens), [])
