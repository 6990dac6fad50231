"""The probes of a scorecard: small studies that each ask one thing of a mixer."""

import collections
import dataclasses
import glob
import math
import statistics
import sysconfig
from collections.abc import Callable, Sequence

from attnlab.attention.mixers import MIXERS
from attnlab.attention.normalisers import NORMALISERS
from attnlab.config.resolve import names_in
from attnlab.data.builtin import task_of
from attnlab.errors import UserError, did_you_mean
from attnlab.runs.config import parse_overrides
from attnlab.studies.design import Settings, Study
from attnlab.studies.outcomes import Outcome

BASELINE = "attention"
_SAME_ACCURACY, _SAME_LOSS = 2.0, 0.05  # the margins of the verdict "same"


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


def _recall_by_chance(run: Outcome) -> float:
    """A model that reads the answers so far can rule those out. One that only labels cannot."""
    labels = task_of(run.corpus).labels
    return _guessing_the_commonest(run) if labels else _guessing_among_the_rest(run)


PROBES = {
    "recall": Probe(
        "Does it look up the value that followed a key, and among how many pairs?",
        "recall",
        _recall_by_chance,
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
    "repeats": Probe(
        "Does that model predict the tokens that it could copy from far back in its context?",
        "text",
        _unigram_bits,
        "repeats",
    ),
    "length": Probe(
        "Does that model still predict far repeats in a window four times as long?",
        "text",
        _unigram_bits,
        "length",
    ),
}
SCALING = "scaling"  # this probe runs only if it is asked for
SCALING_QUESTION = "How much training compute does it save, at three sizes of the language model?"
LONG_TEXT = "all tokens in the long window"  # a test that stands beside `length`

_MODEL = {
    # Without it, a model spends thousands of steps on finding the token before each position.
    "model.transformer.mixer_convolution": 4,
    "train.optimizer": "muon",
    "train.weight_decay": 0.01,
    "train.log_every": 100,
    "train.checkpoint_every": 100_000,  # the best step is saved all the same
    "train.keep": 1,
    "train.keep_best": 1,
}


def _size(features: int, layers: int, heads: int, feed_forward: int) -> dict[str, object]:
    return {
        "model.features": features,
        "model.decoder.layers": layers,
        "model.attention.heads": heads,
        "model.transformer.feed_forward": feed_forward,
    }


# The feed-forward net is wide, so that a larger mixer can be matched by narrowing it.
_TASK = _MODEL | _size(32, 2, 2, 160)
_TASK |= {
    "model.attention.head_features": 32,
    "train.steps": 2000,
    "train.batch_tokens": 512,
    "train.label_smoothing": 0.0,
    "train.curriculum": 80.0,
    "train.stop_at": 97.0,
    "train.eval_every": 100,
    "train.patience": 4,
    "train.cooldown_steps": 200,
    "train.min_delta": 2.0,
    "train.dev_items": 128,
    "train.test_items": 256,
}
_LARGE = {"train.dtype": "bfloat16", "train.batch_tokens": 16_384, "train.steps": 10_000}
_LARGE_TASK = _LARGE | _size(128, 2, 2, 688) | {"model.attention.head_features": 64}
_RATES, _LARGE_RATES = (0.003, 0.007, 0.015), (0.001, 0.003, 0.008)
_TEXT = _MODEL | {"data.vocab_size": 512, "train.repeated_rows": 0.7, "train.batch_tokens": 1024}
_TEXT |= {"train.dev_items": 16, "train.test_items": 64}
_LARGE_TEXT = _LARGE | {"train.dev_items": 256, "train.test_items": 1024}
_SIZES = {
    "small": _size(32, 2, 2, 160) | {"train.steps": 600},
    "medium": _size(64, 2, 2, 256) | {"train.steps": 1200},
    "large": _size(96, 3, 2, 384) | {"train.steps": 2400},
}
# Each of these trains on 20 tokens for each parameter.
_LARGE_SIZES = {
    "42M": _size(512, 8, 8, 1408) | {"train.steps": 3200},
    "110M": _size(768, 12, 12, 2048) | {"train.steps": 8400},
    "340M": _size(1024, 24, 16, 2816) | {"train.steps": 26_000},
}


def studies(text: str | None, large: bool, window: int | None = None) -> dict[str, Study]:
    """Designs the probes' studies, which still lack their variants.

    Without a `text`, the language model reads a part of Python's standard library.
    """
    shared = Study(base="transformer_lm", match="parameters", tune={"train.learning_rate": _RATES})

    def task(corpus: str, large_corpus: str, test: str | None = None) -> Study:
        # A rule that is nearly right on the training lengths drifts on longer lines. So a task
        # that is tested on those is solved only when all of dev is right.
        longer_test = {"data.test": test, "train.stop_at": 100.0} if test else {}
        return dataclasses.replace(
            shared,
            settings=_TASK | {"data.train": corpus} | longer_test,
            large=_LARGE_TASK | {"data.train": large_corpus, "train.eval_every": 250},
            margin=_SAME_ACCURACY,
            beyond_training=bool(test),
            most_seeds=10,
        )

    library = f"{glob.escape(sysconfig.get_path('stdlib'))}/{'*' if large else '[a-m]*'}.py"
    reading = _TEXT | {"data.train": text or library, "data.window": window or 128}
    on_text = dataclasses.replace(shared, metric="bits_per_byte", margin=_SAME_LOSS)
    long_window = {"data.window": 4 * (window or (512 if large else 128))}
    return {
        "recall": task("dense_recall/2-64:train", "dense_recall/2-128:train"),
        "fuzzy_recall": task("fuzzy_recall/2-8:train", "fuzzy_recall/2-32:train"),
        "selective_copy": task("selective_copy/3-12:train", "selective_copy/4-64:train"),
        "parity": task("parity/8-32:train", "parity/8-32:train", "parity/64-128:test"),
        "text": dataclasses.replace(
            on_text,
            settings=reading | _size(64, 2, 2, 176) | {"train.steps": 1000},
            large=_LARGE_TEXT
            | _size(256, 6, 4, 1024)
            | {"data.window": window or 512, "model.dropout": 0.1, "train.steps": 3000},
            tests={
                "repeats": {"metric": "repeats"},
                "length": long_window | {"metric": "repeats"},
                LONG_TEXT: long_window,
            },
            cost_at=[2048, 8192, 32_768] if large else [256, 1024, 4096],
        ),
        SCALING: dataclasses.replace(
            on_text,
            settings=reading,
            large=_LARGE_TEXT
            | {"data.window": window or 2048, "data.vocab_size": 32_000}
            | {"train.batch_tokens": 262_144, "train.microbatches": 16, "train.repeated_rows": 0.0},
            sizes=_LARGE_SIZES if large else _SIZES,
            tune={"train.learning_rate": _LARGE_RATES if large else _RATES},
        ),
    }


def paper_settings(variant: Settings) -> Settings:
    """Collects the settings that the papers of a variant's parts prescribe.

    In a hybrid, a setting counts only if all its mixers name it, since it reaches every layer.
    """
    first, *others = (MIXERS[x].paper_settings for x in names_in(variant["model.decoder.mixers"]))
    agreed = {key: x for key, x in first.items() if all((key, x) in y.items() for y in others)}
    normaliser = NORMALISERS[str(variant.get("model.attention.self_normaliser", "softmax"))]
    return {**agreed, **normaliser.paper_settings}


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
