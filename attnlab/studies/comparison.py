"""Turns the outcomes of runs into each variant's score, its difference and the verdict."""

import dataclasses
import enum
import math
import statistics
from collections.abc import Mapping, Sequence

import numpy as np

from attnlab.errors import UserError
from attnlab.evaluation.metrics import METRICS, Metric, label_of, metrics_for
from attnlab.evaluation.significance import ALPHA, MOST_SEEDS, Difference, differences, make_systems
from attnlab.studies.cost import Cost
from attnlab.studies.outcomes import Outcome
from attnlab.studies.tuning import Tuning

DIFFERENT_REPEATS = (
    "Far repeats are other tokens under another tokenizer or window. Give all variants the same, "
    "or choose another metric."
)


class Verdict(enum.StrEnum):
    BASELINE = "baseline"
    BETTER = "better"
    WORSE = "worse"
    SAME = "same"
    CANNOT_TELL = "cannot tell"
    # A variant that would be worse, but whose steps ran out before it solved the task or stalled.
    STILL_LEARNING = "still learning"
    # A scorecard gives this to a mixer that wins in a long window, but loses on far repeats.
    RECALLS_LESS = "steadier, but recalls less"
    # A scorecard gives this if every seed on both sides has solved the task, and so has stopped.
    ALSO_SOLVES = "solves it too"
    # A scorecard gives these two to a mixer whose seeds have not begun to learn.
    ON_PLATEAU = "on the plateau"
    PARTLY_ON_PLATEAU = "partly on the plateau"


@dataclasses.dataclass(frozen=True)
class Variant:
    name: str
    runs: Sequence[Outcome]
    # For each run, the metric's counts (such as errors and words) for each item.
    counts: list[np.ndarray]
    scores: np.ndarray  # each run's score
    difference: Difference | None  # the difference from the baseline
    verdict: Verdict
    remarks: Sequence[str] = ()  # they qualify the verdict
    solved: int | None = None  # how many seeds solve the task, if some solve it and some fail
    on_plateau: int = 0  # how many seeds have not begun to learn. Only a scorecard counts them.

    @property
    def verdict_text(self) -> str:
        """The verdict with its remarks, as a table shows it."""
        plateau = str(Verdict.ON_PLATEAU)
        if self.on_plateau < len(self.scores):
            plateau = f"{self.on_plateau} of {len(self.scores)} {plateau}"
        if self.verdict in (Verdict.ON_PLATEAU, Verdict.PARTLY_ON_PLATEAU):
            return plateau
        text = f"{self.verdict} ({'; '.join(self.remarks)})" if self.remarks else str(self.verdict)
        return f"{text} ({plateau})" if self.on_plateau else text

    @property
    def spread(self) -> float | None:
        """The standard deviation over seeds."""
        return float(self.scores.std(ddof=1)) if len(self.scores) > 1 else None

    def median(self, fact: str) -> float | None:
        """Returns the median over the runs of a field of `Outcome`, such as "seconds"."""
        values = [value for run in self.runs if (value := getattr(run, fact)) is not None]
        return statistics.median(values) if values else None


@dataclasses.dataclass(frozen=True)
class Comparison:
    name: str  # the test set's name, which is blank for the runs' own test set
    metric: str
    variants: list[Variant]  # the baseline first
    notes: list[str]

    @property
    def sample(self) -> Outcome:
        """Returns one run's outcome, for the facts that all runs share."""
        return self.variants[0].runs[0]

    @property
    def scorer(self) -> Metric:
        return METRICS[self.metric](self.sample.units)


@dataclasses.dataclass(frozen=True)
class Findings:
    """All that a study reports."""

    question: str
    comparisons: list[Comparison]  # for each test set
    notes: list[str]  # these hold for all test sets
    tuning: Tuning | None = None
    one_model: bool = False  # whether the variants are settings for one trained model
    costs: Mapping[str, list[Cost]] = dataclasses.field(default_factory=dict)  # by variant
    warnings: Sequence[str] = ()  # notes on what could change a verdict

    def notes_on(self, comparison: Comparison) -> list[str]:
        return [*comparison.notes, *self.notes, *self.warnings]


def chosen_metric(
    asked: str | None, training_metric: str, corpus: str, one_vocabulary: bool = False
) -> str:
    """Chooses the metric that compares runs on a kind of corpus: "pairs", "text" or "prompts".

    Perplexity is per token, so it only compares variants that have `one_vocabulary`.
    """
    if corpus == "harness":
        return training_metric
    if corpus == "prompts" and asked not in ("exact_match", "accuracy"):
        return "exact_match"
    offered = [name for name in metrics_for(corpus) if one_vocabulary or name != "perplexity"]
    if asked and asked not in offered:
        reason = ""
        if asked == "perplexity":
            reason = (
                " Perplexity is per token, so it needs one fixed vocabulary for all variants, "
                "such as a shared data.pretrained_tokenizer."
            )
        raise UserError(f"The metric must be one of {', '.join(offered)}, not {asked!r}.{reason}")
    return asked or (training_metric if training_metric in offered else offered[0])


def compare(
    outcomes: Mapping[str, Sequence[Outcome]],
    metric: str | None = None,
    test: str = "",
    one_model: bool = False,
    margin: float = 0.0,
    untuned: bool = False,
    one_vocabulary: bool = False,
    diverged: Mapping[str, int] | None = None,
) -> Comparison:
    """Compares each variant with the first, which must have a run. One without runs is left out.

    Args:
        test: the name of the test set.
        one_model: whether the variants are settings for one trained model, and have no seeds.
        margin: a difference that is too small to matter. An interval within it is "same".
        untuned: whether the verdicts need the remark that nothing was tuned.
        one_vocabulary: whether all variants share a vocabulary, so that perplexity compares them.
        diverged: how many of each variant's seeds diverged, and so have no outcome.
    """
    comparisons = len(outcomes) - 1  # the correction also counts variants whose runs failed
    outcomes, diverged = {name: runs for name, runs in outcomes.items() if runs}, diverged or {}
    (baseline, (sample, *_)), *_ = outcomes.items()
    for name, runs in outcomes.items():
        if any(_examples(run) != _examples(sample) for run in runs):
            raise UserError(
                f"The runs of {name!r} and the first of {baseline!r} have different test sets, so "
                f"they cannot be compared. Name one for all with --corpus."
            )
    # Among trained variants, perplexity has to be asked for. A loss in bits is the default.
    allows_perplexity = one_model or (one_vocabulary and bool(metric))
    metric = chosen_metric(metric, sample.metric, sample.corpus_kind, allows_perplexity)
    if metric == "bleu" and "bleu_note" in sample.metrics:  # the references are too short for it
        metric = "chrf"
    lacks_repeats = metric == "repeats" and sample.metrics.get("far_repeats") == 0
    if lacks_repeats:
        metric = "bits_per_byte"
    _require_metric(metric, [run for runs in outcomes.values() for run in runs])
    scorer = METRICS[metric](sample.units)  # every run is counted in the baseline's units
    counts = [[scorer.counts(run.items) for run in runs] for runs in outcomes.values()]
    systems, variants = make_systems(counts, scorer.score), list[Variant]()
    gaps = [None, *differences(systems, comparisons, scorer.span, margin, _item_span(scorer))]
    for (name, runs), run_counts, system, gap in zip(
        outcomes.items(), counts, systems, gaps, strict=True
    ):
        verdict, remarks = _verdict(gap, scorer, margin)
        if _is_flattered(verdict, diverged.get(name, 0), diverged.get(baseline, 0)):
            verdict = Verdict.CANNOT_TELL
            if not diverged.get(name):
                remarks.append("the baseline diverged")
        cut_short = sum(run.ending == "still learning" for run in runs)
        is_behind = gap and (gap.mean < 0) == scorer.higher_is_better and verdict != Verdict.SAME
        if cut_short and is_behind:
            verdict, remarks = Verdict.STILL_LEARNING, []
            if cut_short < len(runs):
                remarks.append(f"{cut_short} of {len(runs)} seeds")
        elif cut_short and not gap:
            remarks.append(f"{cut_short} of {len(runs)} still learning")
        elif verdict == Verdict.BETTER and any(
            x.ending == "still learning" for x in variants[0].runs
        ):
            remarks.append("the baseline is still learning")
        if count := diverged.get(name):
            remarks.append(f"{count} of {count + len(runs)} diverged")
        if gap and not (gap.covers_seeds or one_model):
            remarks.append("one seed")
        if gap and untuned:
            remarks.append("untuned")
        solved = _solved(system.scores, scorer)
        variants.append(
            Variant(name, runs, run_counts, system.scores, gap, verdict, remarks, solved)
        )
    notes = _notes(variants, metric, comparisons, one_model)
    if lacks_repeats:
        notes.append("The test set has no far repeat in this window, so all tokens are scored.")
    if margin:
        notes.append(f'"Same" means that the interval lies within ±{margin:g}.')
    return Comparison(test, metric, variants, notes)


def _require_metric(metric: str, runs: Sequence[Outcome]) -> None:
    """Refuses a metric that some runs were not scored with."""
    if metric == "accuracy" and not all(metric in run.metrics for run in runs):
        raise UserError("Some runs were scored without their accuracy. Delete their outcome.json.")
    if metric == "repeats" and not all(metric in run.metrics for run in runs):
        raise UserError("Some runs were scored without far repeats. Delete their outcome.json.")
    if metric == "repeats" and len({tuple(x.repeat_tokens for x in run.items) for run in runs}) > 1:
        raise UserError(DIFFERENT_REPEATS)
    for run in runs:
        require_outputs(metric, run.metric)


def require_outputs(metric: str, training_metric: str) -> None:
    """A run whose `train.metric` is the accuracy is scored without a search."""
    if METRICS[metric].reads_outputs and training_metric == "accuracy":
        raise UserError(
            f"Runs that are judged by their accuracy have no outputs for {metric}. Compare them "
            f"with --metric=accuracy."
        )


def _item_span(metric: Metric) -> float:
    """Returns the gap between the scores of a wrong item and a right one, or 0 for a loss."""
    if math.isfinite(metric.span):
        return metric.span
    # A metric that keeps the default `score` is 100 x one count / another.
    is_percentage = metric.label.endswith("%") or type(metric).score is Metric.score
    return 100.0 if is_percentage else 0.0


def _is_flattered(verdict: Verdict, diverged: int, diverged_in_baseline: int) -> bool:
    """Whether the verdict may hold only because one side's worst seeds have no score."""
    return bool(
        (diverged and verdict in (Verdict.BETTER, Verdict.SAME))
        or (diverged_in_baseline and verdict in (Verdict.WORSE, Verdict.SAME))
    )


def _examples(run: Outcome) -> list[tuple[str, list[str]]]:
    return [(item.source, item.references) for item in run.items]


def _verdict(gap: Difference | None, metric: Metric, margin: float) -> tuple[Verdict, list[str]]:
    """The verdict, and for "cannot tell" a remark on what would settle it."""
    if gap is None:
        return Verdict.BASELINE, []
    if -margin < gap.low and gap.high < margin:
        return Verdict.SAME, []
    if gap.is_real:
        return Verdict.BETTER if (gap.mean > 0) == metric.higher_is_better else Verdict.WORSE, []
    if not gap.covers_seeds or not (gap.mean or margin):
        return Verdict.CANNOT_TELL, []
    if gap.seeds_needed is None:
        return Verdict.CANNOT_TELL, ["needs more test items"]
    count = f"over {MOST_SEEDS}" if gap.seeds_needed > MOST_SEEDS else f"about {gap.seeds_needed}"
    return Verdict.CANNOT_TELL, [f"needs {count} seeds"]


def _solved(scores: np.ndarray, metric: Metric) -> int | None:
    """Counts the seeds with over 95% right, if others have under 75%. Their mean says little."""
    wrong = 100 - scores if metric.higher_is_better else scores
    solved, failed = np.sum(wrong < 5), np.sum(wrong > 25)
    return int(solved) if metric.span == 100 and solved and failed else None


def _notes(variants: list[Variant], metric: str, comparisons: int, one_model: bool) -> list[str]:
    sample, runs = variants[0].runs[0], [run for variant in variants for run in variant.runs]
    searches = sorted({run.search for run in runs if run.search})
    signature = sample.metrics.get(f"{metric}_signature")
    corrected = f", and are corrected for {comparisons} comparisons" if comparisons > 1 else ""
    gaps = [variant.difference for variant in variants if variant.difference]
    of_seeds = " and of seeds" if any(gap.covers_seeds for gap in gaps) else ""
    direction = "higher" if METRICS[metric].higher_is_better else "lower"
    notes = [
        f"{label_of(metric)} ({direction} is better) on "
        f"the {sample.split} set of {len(sample.items):,} items"
        + (f", {' or '.join(searches)}" if searches else "")
        + (f" ({signature})" if signature else "")
        + ("." if one_model else ": mean ± standard deviation over seeds."),
        f"The {1 - ALPHA:.0%} intervals and p-values cover the choice of test items{of_seeds}"
        f'{corrected}. "Cannot tell" does not mean equal: see the interval.',
    ]
    if their_metric := sample.metrics.get("harness_metric"):
        notes.append(f"The score is the harness's {their_metric}.")
        if cut := max(run.metrics["cut_requests"] for run in runs):
            notes.append(f"In a run, up to {cut:,} requests lost their start to fit the window.")
    if skipped := sample.metrics.get("skipped_positions"):
        notes.append(f"Only the positions past the training length of {skipped} are scored.")
    if counted := [v.name for v in variants if v.difference and v.difference.by_seed_counts]:
        notes.append(
            f"A seed may either succeed or fail here, so the counts of successful seeds decide "
            f"for: {'; '.join(counted)}."
        )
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
    if contexts := {run.metrics["context"] for run in runs if "context" in run.metrics}:
        shown = " or ".join(f"{count:,}" for count in sorted(contexts))
        notes.append(f"Each model reads {shown} tokens at a time, in windows that overlap by half.")
    if not (one_model or all(gap.covers_seeds for gap in gaps)):
        notes.append(
            "With one seed a side, an interval covers only the test items. Its verdict is about "
            "these two models, and another seed may reverse it."
        )
    if lone := [v.name for v in variants if len(v.runs) == 1 and of_seeds]:
        notes.append(
            f"One seed only: {'; '.join(lone)}. Its seeds' variance is borrowed from the others."
        )
    return notes
