"""The probes of a scorecard: small studies that each ask one thing of a mixer."""

import collections
import dataclasses
import glob
import math
import statistics
import sysconfig
from collections.abc import Callable, Sequence
from typing import Any

from attnlab.attention.mixers import MIXERS
from attnlab.attention.normalisers import NORMALISERS
from attnlab.data.builtin import task_of
from attnlab.errors import UserError, did_you_mean
from attnlab.runs.config import parse_overrides
from attnlab.studies.design import Settings, Study
from attnlab.studies.outcomes import Outcome

BASELINE = "attention"
_SAME_ACCURACY, _SAME_BITS = 2.0, 0.05  # the margins of the verdict "same"


@dataclasses.dataclass(frozen=True)
class Probe:
    question: str
    study: str  # the study's name in `studies`
    chance: Callable[[Outcome], float]  # the score of a model that has not found the rule
    test: str = ""  # the name of the study's test that answers the question


def _answers(run: Outcome) -> list[list[str]]:
    weight = task_of(run.corpus).weight
    return [list(filter(weight, item.references[0].split())) for item in run.items]


def _commonest(symbols: Sequence[str]) -> int:
    return max(collections.Counter(symbols).values())


def _guessing_among_the_rest(run: Outcome) -> float:
    """The score of a model that knows the values, and which were asked, but ignores the keys."""
    rests = (answers[start:] for answers in _answers(run) for start in range(len(answers)))
    return 100 * statistics.fmean(_commonest(rest) / len(rest) for rest in rests)


def _guessing_the_commonest(run: Outcome) -> float:
    """The score of a model that knows the symbols, but not their order."""
    answers = _answers(run)
    return 100 * sum(map(_commonest, answers)) / sum(map(len, answers))


def _unigram_bits(run: Outcome) -> float:
    counts = collections.Counter("".join(item.references[0] for item in run.items).encode())
    return sum(n * math.log2(counts.total() / n) for n in counts.values()) / counts.total()


PROBES = {
    "recall": Probe(
        "Does it look up the value that followed a key, among many pairs?",
        "recall",
        _guessing_among_the_rest,
    ),
    "fuzzy_recall": Probe(
        "Does it recall when keys and values are runs of 1 to 3 tokens?",
        "fuzzy_recall",
        _guessing_the_commonest,
    ),
    "selective_copy": Probe(
        "Does it keep symbols in their order, and skip the blanks between them?",
        "selective_copy",
        _guessing_the_commonest,
    ),
    "parity": Probe(
        "Does it track a state past the training length, to 4 times that length?",
        "parity",
        lambda run: 50.0,
    ),
    "text": Probe("How good is a small language model with it?", "text", _unigram_bits),
    "length": Probe(
        "Does that model keep its loss in a window four times as long?",
        "text",
        _unigram_bits,
        "length",
    ),
}

_SMALL = {
    "model.features": 32,
    "model.attention.heads": 2,
    "model.decoder.layers": 2,
    "model.transformer.feed_forward": 64,
    "train.optimizer": "muon",
    "train.steps": 1200,
    "train.batch_tokens": 512,
    "train.eval_every": 100_000,
    "train.log_every": 100,
    "train.weight_decay": 0.01,
}
_TASK = _SMALL | {"train.label_smoothing": 0.0, "train.dev_items": 128, "train.test_items": 256}
# Without a convolution, attention must first learn that a value belongs to the key before it, and
# stays on the plateau for thousands of steps. Zoology (Arora et al., 2023) adds one too.
_AFTER_A_CONVOLUTION = {"model.transformer.convolution": 3}
_LARGE = {
    "model.features": 128,
    "model.transformer.feed_forward": 344,
    "train.batch_tokens": 16_384,
    "train.steps": 10_000,
}


def _study(
    settings: Settings, large: Settings, rates: Sequence[float] = (0.005, 0.012, 0.03), **more: Any
) -> Study:
    more.setdefault("margin", _SAME_ACCURACY)
    more["tune"] = {"train.learning_rate": rates}
    return Study(base="transformer_lm", settings=settings, large={**_LARGE, **large}, **more)


def studies(text: str | None, large: bool, window: int | None = None) -> dict[str, Study]:
    """Designs the probes' studies, which still lack their variants.

    Without a `text`, the language model reads a part of Python's standard library.
    """
    window = window or (512 if large else 64)
    library = f"{glob.escape(sysconfig.get_path('stdlib'))}/{'*' if large else '[a-c]*'}.py"
    return {
        "recall": _study(
            _TASK
            | _AFTER_A_CONVOLUTION
            | {
                "data.train": "recall/1-16:train",
                "data.test": "recall/16:test",
                "train.steps": 1400,
                "train.batch_tokens": 384,
                "model.attention.heads": 1,
            },
            {"data.train": "recall/1-128:train", "data.test": "recall/128:test"},
            rates=[0.003, 0.007, 0.015],
            tests={"4 pairs": "recall/4:test"},
        ),
        "fuzzy_recall": _study(
            _TASK | _AFTER_A_CONVOLUTION | {"data.train": "fuzzy_recall:train"},
            {"data.train": "fuzzy_recall/2-16:train"},
        ),
        "selective_copy": _study(
            _TASK | {"data.train": "selective_copy/12:train", "train.batch_tokens": 256},
            {"data.train": "selective_copy/64:train"},
        ),
        "parity": _study(
            _TASK
            | {
                "data.train": "parity:train",
                "data.test": "parity/64-128:test",
                "train.steps": 400,
                "train.batch_tokens": 256,
            },
            {},
            beyond_training=True,
        ),
        "text": _study(
            _SMALL
            | {
                "data.train": text or library,
                "data.tokenizer": "character",
                "data.window": window,
                "train.dev_items": 32,
                "train.test_items": 48,
            },
            {
                "model.decoder.layers": 6,
                "model.dropout": 0.1,
                "train.steps": 3000,
                "train.dev_items": None,
                "train.test_items": None,
            },
            metric="bits_per_byte",
            margin=_SAME_BITS,
            tests={"length": {"data.window": 4 * window}},
            cost_at=[2048, 8192, 32_768] if large else [256, 1024, 4096],
        ),
    }


def variant_of(mixer: str) -> Settings:
    """Turns NAME or NAME,NAME into settings. Each name may be followed by :KEYWORD=VALUE."""
    names, settings = [], {}
    for part in mixer.split(","):
        name, *keywords = (word.strip() for word in part.split(":"))
        if name not in (known := [*MIXERS.classes, *NORMALISERS.classes]):
            raise UserError(
                f"There is no mixer {name!r}.{did_you_mean(name, known)} Name its file with "
                f"--plugins, or choose from {', '.join(known)}."
            )
        names.append(name)
        for keyword in keywords:
            key, equals, value = keyword.partition("=")
            settings[f"model.{name}.{key}"] = value if equals else "True"
    normalisers = [name for name in names if name not in MIXERS.classes]
    if normalisers and len(names) > 1:
        raise UserError(f"{normalisers[0]} is a normaliser, which all layers share. Give it alone.")
    if normalisers:
        settings["model.attention.self_normaliser"], names = names[0], [BASELINE]
    return parse_overrides(settings | {"model.decoder.mixers": ",".join(names)})
