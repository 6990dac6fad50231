"""Metrics. Each is a function of counts that add up over items, so that it can be bootstrapped."""

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from rapidfuzz.distance import Levenshtein
from sacrebleu.metrics import BLEU, CHRF

from attnlab.attention.registry import Registry
from attnlab.data.examples import Item
from attnlab.data.readers.languages import language_code
from attnlab.errors import UserError

# An evaluation's results by name, as in `results.json`: numbers, signatures and lists.
Scores = dict[str, Any]

# The losses of distillation, by their names in `metrics.jsonl`, each with its label.
DISTILLATION_LOSSES = {"kl": "KL from the teacher", "layer_error": "error of the new mixers"}

_HAN = re.compile("[\u3400-\u9fff]")
# Thai and Lao, Tibetan, Myanmar, Khmer, and Japanese kana.
_UNSPACED = re.compile("[\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff]")


@dataclasses.dataclass(frozen=True)
class Units:
    """How text is cut up for scoring."""

    target_lang: str = ""
    tokenized: bool = False
    by_character: bool = False
    bleu_tokenizer: str | None = None  # None: sacreBLEU's choice for the language

    def for_script(self, references: Sequence[str]) -> "Units":
        """Picks BLEU's tokenizer for a script without spaces, if the language is not named."""
        if self.tokenized or self.language in ("zh", "ja", "ko"):
            return self
        text = "".join(references[:1000])
        han, others = len(_HAN.findall(text)), len(_UNSPACED.findall(text))
        if han + others <= len(text) / 2:
            return self
        return dataclasses.replace(self, bleu_tokenizer="char" if others > han / 10 else "zh")

    @property
    def language(self) -> str:
        return language_code(self.target_lang) or re.split("[-_]", self.target_lang.lower())[0]


class Metric:
    """A score of a test set. By default it is 100 x the first count / the second."""

    label: ClassVar[str] = ""  # what tables call the metric; by default its name
    higher_is_better: ClassVar[bool] = False
    # What it scores: "pairs", a language model's "text" or "prompts", or with None all of them.
    corpus: ClassVar[str | None] = "pairs"
    reads_outputs: ClassVar[bool] = True  # False if teacher forcing is all that it needs
    decimals: ClassVar[int] = 2
    span: ClassVar[float] = math.inf  # the distance from the least to the greatest possible score

    def __init__(self, units: Units) -> None:
        self.units = units

    def count(self, item: Item) -> Sequence[float]:
        """Returns the item's counts, which are summed over the test set."""
        raise NotImplementedError

    def score(self, totals: np.ndarray) -> float:
        """Computes the score from the summed counts of any set of items."""
        return float(100 * totals[0] / totals[1]) if totals[1] else 0.0

    def counts(self, items: Sequence[Item]) -> np.ndarray:
        """Returns an array with each item's counts in a row."""
        return np.array([self.count(item) for item in items])

    def signature(self) -> str | None:
        """Describes what must be equal for two scores to compare. It is called after `counts`."""
        return None


METRICS = Registry(Metric)
register_metric = METRICS.register


class _SacreMetric(Metric):
    """Uses the methods that sacreBLEU's own significance tests do; it has no public ones."""

    higher_is_better, span = True, 100
    _metric: BLEU | CHRF

    def counts(self, items: Sequence[Item]) -> np.ndarray:
        # sacreBLEU takes one stream for each reference, with None where an item has fewer.
        streams = [
            [item.references[rank] if rank < len(item.references) else None for item in items]
            for rank in range(max(len(item.references) for item in items))
        ]
        outputs = [item.output for item in items]
        return np.array(self._metric._extract_corpus_statistics(outputs, streams))  # type: ignore[arg-type]

    def score(self, totals: np.ndarray) -> float:
        return self._metric._compute_score_from_stats(totals.tolist()).score

    def signature(self) -> str:
        return str(self._metric.get_signature())


@register_metric("bleu")
class Bleu(_SacreMetric):
    label = "BLEU"
    _metric: BLEU

    def __init__(self, units: Units) -> None:
        tokenizer = "none" if units.tokenized else units.bleu_tokenizer
        language = "" if tokenizer else units.language
        try:  # force: no warning on tokenised text
            self._metric = BLEU(tokenize=tokenizer, trg_lang=language, force=True)
        except (RuntimeError, ImportError) as error:
            raise UserError(
                f"BLEU for {units.target_lang} needs a tokenizer: "
                f"pip install 'sacrebleu[{language}]'"
            ) from error

    def suits(self, references: Sequence[str]) -> bool:
        """Whether enough references have a 4-gram. Without any, BLEU is 0."""
        lengths = [len(self._metric.tokenizer(text).split()) for text in references[:1000]]
        return sum(length >= 4 for length in lengths) >= len(lengths) / 10


@register_metric("chrf")
class ChrF(_SacreMetric):
    label = "chrF"

    def __init__(self, units: Units) -> None:
        self._metric = CHRF()


@register_metric("sequence_error_rate")
class SequenceErrorRate(Metric):
    label, span = "sequence error rate, %", 100

    def count(self, item: Item) -> Sequence[float]:
        return int(
            all(item.output.split() != reference.split() for reference in item.references)
        ), 1


@register_metric("token_error_rate")
class TokenErrorRate(Metric):
    """The edit distance to the closest reference, per word of it.

    If the model writes characters, it is per character.
    """

    label = "token error rate, %"

    def count(self, item: Item) -> Sequence[float]:
        output, *references = (
            " ".join(text.split()) if self.units.by_character else text.split()
            for text in (item.output, *item.references)
        )
        return min(
            (Levenshtein.distance(output, reference), len(reference)) for reference in references
        )

    def score(self, totals: np.ndarray) -> float:
        return float(100 * totals[0] / max(totals[1], 1))


@register_metric("bits_per_character")
class BitsPerCharacter(Metric):
    label, corpus, reads_outputs, decimals = "bits per character", "text", False, 3

    def count(self, item: Item) -> Sequence[float]:
        return item.bits, len(item.references[0])

    def score(self, totals: np.ndarray) -> float:
        return super().score(totals) / 100


@register_metric("bits_per_byte")
class BitsPerByte(BitsPerCharacter):
    label = "bits per byte"

    def count(self, item: Item) -> Sequence[float]:
        return item.bits, len(item.references[0].encode())


@register_metric("repeats")
class FarRepeats(BitsPerCharacter):
    """The loss on the tokens that complete a trigram which stands far back in the context."""

    label = "far repeats, nats"

    def count(self, item: Item) -> Sequence[float]:
        return item.repeat_loss, item.repeat_tokens


@register_metric("exact_match")
class ExactMatch(Metric):
    """The share of prompts that greedy search would continue with just their reference."""

    label, corpus, higher_is_better, reads_outputs = "exact match, %", "prompts", True, False
    span = 100

    def count(self, item: Item) -> Sequence[float]:
        return item.right_tokens == item.tokens, 1


@register_metric("perplexity")
class Perplexity(Metric):
    """The perplexity per target token, with end tokens and without label smoothing."""

    corpus, reads_outputs = None, False

    def count(self, item: Item) -> Sequence[float]:
        return item.loss, item.tokens

    def score(self, totals: np.ndarray) -> float:
        return math.exp(min(super().score(totals) / 100, 700))


@register_metric("accuracy")
class Accuracy(Metric):
    """The share of target tokens that are the model's first choice under teacher forcing."""

    label, higher_is_better, reads_outputs = "teacher-forced accuracy, %", True, False
    span = 100

    def count(self, item: Item) -> Sequence[float]:
        return item.right_tokens, item.tokens


@register_metric("harness")
class HarnessScore(Accuracy):
    """The mean of the items' scores in a task of lm-evaluation-harness."""

    label, corpus = "score, %", "harness"


def metrics_for(corpus: str) -> list[str]:
    return [name for name, cls in METRICS.classes.items() if cls.corpus in (corpus, None)]


def label_of(name: str) -> str:
    return METRICS[name].label or name


def format_score(name: str, value: float) -> str:
    return f"{value:.{METRICS[name].decimals}f}"


def shown_metrics(scores: Scores, chosen: str, lexicon: bool) -> list[str]:
    """Picks the metrics that suit a task whose `train.metric` is `chosen`.

    BLEU and chrF are for sentences, and not for tasks that have one exact answer.
    """
    hidden = {"accuracy"}
    if lexicon or chosen.endswith("error_rate"):
        hidden |= {"bleu", "chrf"}
    return [name for name in METRICS.names() if name in scores and name not in hidden - {chosen}]


def format_size(scores: Scores) -> str:
    unit = "characters" if "characters" in scores else "items"
    cut = f" ({count:,} cut at the length limit)" if (count := scores.get("cut_outputs")) else ""
    context = f", read {count:,} tokens at a time" if (count := scores.get("context")) else ""
    return f"{scores[unit]:,} {unit}{cut}{context}"


def format_metrics(scores: Scores, chosen: str, lexicon: bool) -> str:
    lines = []
    for name in shown_metrics(scores, chosen, lexicon):
        note = scores.get(f"{name}_note")
        score, remark = "-" if note else format_score(name, scores[name]), f"{name}_signature"
        lines.append(f"{label_of(name):<23} {score:>8}  {note or scores.get(remark, '')}".rstrip())
    return "\n".join(lines)
