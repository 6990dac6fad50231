"""What a scorecard reads from a probe's runs, beyond a study's own verdicts."""

import dataclasses
import statistics

import numpy as np

from attnlab.data.builtin import task_of
from attnlab.studies.comparison import Comparison, Findings, Variant, Verdict
from attnlab.studies.outcomes import Outcome
from attnlab.studies.probes import PROBES

PLATEAU = 0.15  # a score under this share of the way from chance to perfect is on the plateau
SOLVED_ACCURACY, HELD_ACCURACY = 95, 90


def revised(study: str, findings: Findings) -> Findings:
    """Revises the verdicts that would mislead in a probe.

    The plateau is judged by the study's first test, since a model that fails only on longer inputs
    has learnt.
    """
    first = findings.comparisons[0]
    chance, perfect = PROBES[study].chance(first.sample), 100 * first.scorer.higher_is_better
    stuck = [np.sum((x.scores - chance) / (perfect - chance) < PLATEAU) for x in first.variants]
    recall_less = {
        variant.name
        for comparison in findings.comparisons
        for variant in comparison.variants
        if comparison.name == "repeats" and variant.verdict == Verdict.WORSE
    }

    def judged(comparison: Comparison, variant: Variant, stuck_seeds: int) -> Variant:
        if stuck_seeds:
            return _on_the_plateau(variant, int(stuck_seeds))
        if variant.difference and _has_solved(variant) and _has_solved(comparison.variants[0]):
            # Each run stopped when it had solved the task, so the gap that is left means nothing.
            return dataclasses.replace(variant, verdict=Verdict.ALSO_SOLVES, remarks=())
        is_better_when_long = comparison.name == "length" and variant.verdict == Verdict.BETTER
        if is_better_when_long and variant.name in recall_less:
            return dataclasses.replace(variant, verdict=Verdict.RECALLS_LESS)
        return variant

    comparisons = [
        dataclasses.replace(
            comparison,
            variants=[judged(comparison, *x) for x in zip(comparison.variants, stuck, strict=True)],
        )
        for comparison in findings.comparisons
    ]
    return dataclasses.replace(findings, comparisons=comparisons)


def _has_solved(variant: Variant) -> bool:
    has_stopping_rule = variant.runs[0].ending is not None
    return has_stopping_rule and bool((variant.scores >= SOLVED_ACCURACY).all())


def _on_the_plateau(variant: Variant, stuck: int) -> Variant:
    """Revises the verdict of a variant that has `stuck` seeds on the plateau.

    To call it "worse" would blame the mixer's limits too soon. To call it "better" while most of
    its seeds are on the plateau would praise it for a luckier kind of guessing.
    """
    seeds = len(variant.scores)
    verdict = Verdict.PARTLY_ON_PLATEAU if stuck < seeds else Verdict.ON_PLATEAU
    if variant.verdict == Verdict.BASELINE or (
        variant.verdict == Verdict.BETTER and stuck <= seeds / 2
    ):
        verdict = variant.verdict
    return dataclasses.replace(variant, verdict=verdict, on_plateau=stuck)


def tokens_to_solve(variant: Variant) -> float | None:
    """Returns the median training tokens of the seeds that have solved the training task."""
    tokens = [run.tokens for run in variant.runs if run.ending == "solved" and run.tokens]
    return statistics.median(tokens) if tokens else None


def pairs_held(variant: Variant) -> int:
    """Finds the most pairs up to which the median seed gets 90% of the answers right."""
    return statistics.median_low(map(_pairs_held_by, variant.runs))


def pair_counts(run: Outcome) -> np.ndarray:
    return np.array([item.length for item in run.items]) // task_of(run.corpus).tokens_per_unit


def _pairs_held_by(run: Outcome) -> int:
    sizes, held = pair_counts(run), 0
    counts = np.array([[item.right_tokens, item.tokens] for item in run.items])
    for size in np.unique(sizes):
        right, asked = counts[sizes == size].sum(axis=0)
        if 100 * right < HELD_ACCURACY * asked:
            break
        held = int(size)
    return held
