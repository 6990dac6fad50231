"""Scores a model on a corpus."""

import contextlib
import dataclasses
import math
from typing import Any

from attnlab.data.pairs import Pair
from attnlab.evaluation.metrics import text_metrics
from attnlab.inference.translator import Translator
from attnlab.progress import Progress
from attnlab.search.options import SearchOptions


@dataclasses.dataclass(frozen=True)
class Item:
    source: str
    references: list[str]
    output: str


@dataclasses.dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, Any]
    items: list[Item]


def group_references(pairs: list[Pair], lexicon: bool) -> list[tuple[str, list[str]]]:
    """One item for each row; in a lexicon, one for each source."""
    if not lexicon:
        return [(source, [target]) for source, target in pairs]
    grouped: dict[str, list[str]] = {}
    for source, target in pairs:
        grouped.setdefault(source, []).append(target)
    return list(grouped.items())


def evaluate(
    translator: Translator,
    pairs: list[Pair],
    options: SearchOptions,
    *,
    show_progress: bool = False,
) -> Evaluation:
    """Every row counts. Perplexity is per target token, end tokens included, without smoothing."""
    data = translator.config.data
    scored = dataclasses.replace(translator, notes=None).score(pairs)  # search gives the notes
    loss = -sum(one.log_prob for one in scored) / sum(len(one.tokens) for one in scored)

    sources, references = map(list, zip(*group_references(pairs, data.lexicon), strict=True))
    with contextlib.closing(Progress("line", len(sources), hidden=not show_progress)) as progress:
        n_bests = translator.search(sources, options, on_progress=progress.advance)
    outputs = [n_best[0].text for n_best in n_bests]
    metrics = text_metrics(
        outputs,
        references,
        target_lang=data.target_lang,
        by_character=data.target_tokenizer == "character",
    )
    metrics |= {"perplexity": math.exp(min(loss, 700)), "loss": loss, "items": len(outputs)}
    return Evaluation(metrics, list(map(Item, sources, references, outputs)))
