"""From the outcomes of runs to each variant's score, its difference and the verdict."""

import dataclasses
import statistics
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from attnlab.errors import UserError
from attnlab.evaluation.metrics import METRICS, Metric, label_of, metrics_for
from attnlab.evaluation.significance import ALPHA, Difference, difference, make_systems
from attnlab.studies.outcomes import Outcome
from attnlab.studies.tuning import Tuning


@dataclasses.dataclass(frozen=True)
class Variant:
    name: str
    runs: Sequence[Outcome]
    counts: list[np.ndarray]  # for each run, a row for each item
    scores: np.ndarray  # of each run
    difference: Difference | None  # from the baseline
    verdict: str

    @property
    def spread(self) -> float | None:
        """The standard deviation over seeds."""
        return float(self.scores.std(ddof=1)) if len(self.scores) > 1 else None

    def median(self, fact: str) -> float | None:
        values = [value for run in self.runs if (value := getattr(run, fact)) is not None]
        return statistics.median(values) if values else None


@dataclasses.dataclass(frozen=True)
class Comparison:
    name: str  # of the test set; blank for the runs' own
    metric: str
    variants: list[Variant]  # the baseline first
    notes: list[str]

    @property
    def sample(self) -> Outcome:
        """For what all runs share."""
        return self.variants[0].runs[0]

    @property
    def scorer(self) -> Metric:
        return METRICS[self.metric](self.sample.units)


@dataclasses.dataclass(frozen=True)
class Findings:
    """All that a study reports."""

    question: str
    comparisons: list[Comparison]  # for each test set
    notes: list[str]  # that hold for all of them
    tuning: Tuning | None = None

    def tables(self) -> Iterator[tuple[Comparison, list[str]]]:
        """Each comparison with the notes to print below it, none of them twice."""
        seen: set[str] = set()
        for comparison in self.comparisons:
            notes = [note for note in comparison.notes + self.notes if note not in seen]
            seen.update(notes)
            yield comparison, notes


def chosen_metric(asked: str | None, of_training: str, is_text: bool) -> str:
    """Perplexity is per token, and so would not compare variants with different vocabularies."""
    offered = [name for name in metrics_for(is_text) if name != "perplexity"]
    if asked and asked not in offered:
        raise UserError(f"The metric must be one of {', '.join(offered)}, not {asked!r}.")
    return asked or (of_training if of_training in offered else offered[0])


def compare(
    outcomes: Mapping[str, Sequence[Outcome]], metric: str | None = None, test: str = ""
) -> Comparison:
    """The first variant is the baseline, and must have a run. Others without one are left out."""
    comparisons = len(outcomes) - 1  # as planned, whatever failed
    outcomes = {name: runs for name, runs in outcomes.items() if runs}
    (baseline, (sample, *_)), *_ = outcomes.items()
    for name, runs in outcomes.items():
        if any(_examples(run) != _examples(sample) for run in runs):
            raise UserError(
                f"The runs of {name!r} and the first of {baseline!r} have different test sets, so "
                f"they cannot be compared. Name one for all with --corpus."
            )
    metric = chosen_metric(metric, sample.metric, "characters" in sample.metrics)
    if metric == "accuracy" and not all(
        metric in r.metrics for own in outcomes.values() for r in own
    ):
        raise UserError("Some runs were scored without their accuracy. Delete their outcome.json.")
    if METRICS[metric].reads_outputs and any(
        r.metric == "accuracy" for own in outcomes.values() for r in own
    ):
        raise UserError(f"Runs that are judged by their accuracy have no outputs for {metric}.")
    scorer = METRICS[metric](sample.units)  # every run is counted in the baseline's units
    counts = [[scorer.counts(run.items) for run in runs] for runs in outcomes.values()]
    first, *_ = systems = make_systems(counts, scorer.score)
    variants = []
    for (name, runs), own, system in zip(outcomes.items(), counts, systems, strict=True):
        gap = None if system is first else difference(first, system, comparisons, scorer.span)
        variants.append(Variant(name, runs, own, system.scores, gap, _verdict(gap, metric)))
    return Comparison(test, metric, variants, _notes(variants, metric, comparisons))


def _examples(run: Outcome) -> list[tuple[str, list[str]]]:
    return [(item.source, item.references) for item in run.items]


def _verdict(gap: Difference | None, metric: str) -> str:
    if gap is None:
        return "baseline"
    better = (gap.mean > 0) == METRICS[metric].higher_is_better
    word = ("better" if better else "worse") if gap.is_real else "cannot tell"
    return word if gap.covers_seeds else f"{word} (one seed)"


def _notes(variants: list[Variant], metric: str, comparisons: int) -> list[str]:
    sample, runs = variants[0].runs[0], [run for variant in variants for run in variant.runs]
    searches = sorted({run.search for run in runs if run.search})
    signature = sample.metrics.get(f"{metric}_signature")
    corrected = f", and are corrected for {comparisons} comparisons" * (comparisons > 1)
    gaps = [variant.difference for variant in variants if variant.difference]
    of_seeds = " and of seeds" * any(gap.covers_seeds for gap in gaps)
    direction = "higher" if METRICS[metric].higher_is_better else "lower"
    notes = [
        f"{label_of(metric)} ({direction} is better) on "
        f"the {sample.split} set of {len(sample.items):,} items"
        + f", {' or '.join(searches)}" * bool(searches)
        + f" ({signature})" * bool(signature)
        + ": mean ± standard deviation over seeds.",
        f"The {1 - ALPHA:.0%} intervals and p-values cover the choice of test items{of_seeds}"
        f'{corrected}. "Cannot tell" does not mean equal: see the interval.',
    ]
    sizes = {variant.name: variant.runs[0].parameters for variant in variants}
    least, most = min(sizes, key=sizes.__getitem__), max(sizes, key=sizes.__getitem__)
    if sizes[most] > 1.1 * sizes[least]:
        notes.append(
            f"Warning: the parameter counts differ by over 10%: {most} has "
            f"{sizes[most] / sizes[least] - 1:.0%} more than {least}. Size may explain a gap."
        )
    if sample.split == "dev":
        notes.append("The dev set also chose the checkpoints. Give data.test for unbiased scores.")
    cut = {v.name: sum(item.cut for run in v.runs for item in run.items) for v in variants}
    if counts := [f"{name}: {count:,}" for name, count in cut.items() if count]:
        notes.append(
            f"Outputs that were cut at the length limit, in all seeds: {'; '.join(counts)}."
        )
    if not all(gap.covers_seeds for gap in gaps):
        notes.append(
            "With one seed a side, an interval covers only the test items. Its verdict is about "
            "these two models, and another seed may reverse it."
        )
    if lone := [v.name for v in variants if len(v.runs) == 1] * bool(of_seeds):
        notes.append(
            f"One seed only: {'; '.join(lone)}. Against several, it is taken to vary as they do."
        )
    return notes
