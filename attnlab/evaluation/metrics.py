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
from attnlab.data.readers.languages import language_code
from attnlab.errors import UserError

_HAN = re.compile("[\u3400-\u9fff]")
# Thai and Lao, Tibetan, Myanmar, Khmer, and Japanese kana.
_UNSPACED = re.compile("[\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff]")


@dataclasses.dataclass(frozen=True)
class Item:
    """One example that was scored. A section of a document has no source and no output."""

    source: str
    references: list[str]
    output: str = ""
    log_prob: float | None = None  # of the output
    length: int = 0  # of the source in tokens, or of the section
    # Of the references under teacher forcing, where each token counts with its loss weight:
    loss: float = 0.0  # in nats
    tokens: float = 0.0
    right_tokens: float = 0.0  # those that were the model's first choice
    bits: float = 0.0  # of a section: the loss, and the spelling of unknown tokens
    cut: bool = False  # the output reached its length limit


@dataclasses.dataclass(frozen=True)
class Units:
    """How text is cut up for scoring."""

    target_lang: str = ""
    tokenized: bool = False
    by_character: bool = False
    bleu_tokenizer: str | None = None  # None: sacreBLEU's choice for the language

    def for_script(self, references: Sequence[str]) -> "Units":
        """sacreBLEU splits at spaces unless it knows the language, and some scripts have none."""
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

    label: ClassVar[str] = ""  # for people; by default its name
    higher_is_better: ClassVar[bool] = False
    corpus: ClassVar[str | None] = "pairs"  # or "text" or "prompts" for a language model, or None
    reads_outputs: ClassVar[bool] = True  # False if teacher forcing is all that it needs
    decimals: ClassVar[int] = 2
    span: ClassVar[float] = math.inf  # from its least to its greatest possible score

    def __init__(self, units: Units) -> None:
        self.units = units

    def count(self, item: Item) -> Sequence[float]:
        """The item's share of the totals."""
        raise NotImplementedError

    def score(self, totals: np.ndarray) -> float:
        """From the sum of any items' counts."""
        return float(100 * totals[0] / totals[1]) if totals[1] else 0.0

    def counts(self, items: Sequence[Item]) -> np.ndarray:
        """A row for each item."""
        return np.array([self.count(item) for item in items])

    def signature(self) -> str | None:
        """What must be equal for two scores to be compared. It is asked after `counts`."""
        return None


METRICS = Registry(Metric)
register_metric = METRICS.register


class _SacreMetric(Metric):
    """Uses the methods that sacreBLEU's own significance tests do; it has no public ones."""

    higher_is_better, span = True, 100
    _metric: Any

    def counts(self, items: Sequence[Item]) -> np.ndarray:
        # sacreBLEU takes one stream for each reference, with None where an item has fewer.
        streams = [
            [item.references[rank] if rank < len(item.references) else None for item in items]
            for rank in range(max(len(item.references) for item in items))
        ]
        return np.array(self._metric._extract_corpus_statistics([i.output for i in items], streams))

    def score(self, totals: np.ndarray) -> float:
        return self._metric._compute_score_from_stats(totals.tolist()).score

    def signature(self) -> str:
        return str(self._metric.get_signature())


@register_metric("bleu")
class Bleu(_SacreMetric):
    label = "BLEU"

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
        """BLEU counts 4-grams, and is 0 without any."""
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
        return int(all(item.output.split() != one.split() for one in item.references)), 1


@register_metric("token_error_rate")
class TokenErrorRate(Metric):
    """Edits to the closest reference, per word of it, or per character if those are the tokens."""

    label = "token error rate, %"

    def count(self, item: Item) -> Sequence[float]:
        said, *wanted = (
            " ".join(text.split()) if self.units.by_character else text.split()
            for text in (item.output, *item.references)
        )
        return min((Levenshtein.distance(said, one), len(one)) for one in wanted)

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


@register_metric("exact_match")
class ExactMatch(Metric):
    """The share of prompts that greedy search would continue with just their reference."""

    label, corpus, higher_is_better, reads_outputs = "exact match, %", "prompts", True, False
    span = 100

    def count(self, item: Item) -> Sequence[float]:
        return item.right_tokens == item.tokens, 1


@register_metric("perplexity")
class Perplexity(Metric):
    """Per target token, end tokens included, without label smoothing."""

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


def metrics_for(corpus: str) -> list[str]:
    return [name for name, cls in METRICS.classes.items() if cls.corpus in (corpus, None)]


def label_of(name: str) -> str:
    return METRICS[name].label or name


def format_score(name: str, value: float) -> str:
    return f"{value:.{METRICS[name].decimals}f}"


def shown_metrics(scores: dict[str, Any], chosen: str, lexicon: bool) -> list[str]:
    """Those that suit the task, whose `train.metric` is `chosen`.

    BLEU and chrF are for sentences, and not for tasks that have one exact answer.
    """
    hidden = {"accuracy"}
    if lexicon or chosen.endswith("error_rate"):
        hidden |= {"bleu", "chrf"}
    return [name for name in METRICS.names() if name in scores and name not in hidden - {chosen}]


def format_size(scores: dict[str, Any]) -> str:
    unit = "characters" if "characters" in scores else "items"
    cut = f" ({count:,} cut at the length limit)" if (count := scores.get("cut_outputs")) else ""
    context = f", read {count:,} tokens at a time" if (count := scores.get("context")) else ""
    return f"{scores[unit]:,} {unit}{cut}{context}"


def format_metrics(scores: dict[str, Any], chosen: str, lexicon: bool) -> str:
    lines = []
    for name in shown_metrics(scores, chosen, lexicon):
        note = scores.get(f"{name}_note")
        score, remark = "-" if note else format_score(name, scores[name]), f"{name}_signature"
        lines.append(f"{label_of(name):<23} {score:>8}  {note or scores.get(remark, '')}".rstrip())
    return "\n".join(lines)
