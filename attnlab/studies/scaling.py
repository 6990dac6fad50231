"""Compares variants across sizes, by how much training compute each of them saves."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from attnlab.evaluation.metrics import label_of
from attnlab.evaluation.significance import ALPHA, make_systems
from attnlab.studies.comparison import Findings, Variant
from attnlab.studies.tables import Table, score_cell


class Multiplier(NamedTuple):
    """How many times the variant's FLOPs the baseline needs to reach the variant's score."""

    value: float
    low: float
    high: float
    is_extrapolated: bool  # whether the score lies outside those of the baseline's sizes


class Point(NamedTuple):
    """One variant at one size."""

    size: str
    variant: Variant
    flops: float
    multiplier: Multiplier | None  # None for the baseline, or if it does not improve with size


class Scaling:
    def __init__(self, by_size: Mapping[str, Findings]) -> None:
        self.by_size = by_size
        self.comparison = next(iter(by_size.values())).comparisons[0]
        self._baseline = self.comparison.variants[0].name
        points = [
            Point(size, variant, variant.median("flops") or np.nan, None)
            for size, findings in by_size.items()
            for variant in findings.comparisons[0].variants
        ]
        self.points = self._with_multipliers(points)

    def _with_multipliers(self, points: list[Point]) -> list[Point]:
        sign = -1 if self.comparison.scorer.higher_is_better else 1
        losses = sign * np.array([point.variant.scores.mean() for point in points])
        draws, log_flops = sign * self._draws(points), np.log([point.flops for point in points])
        curve = [i for i in np.argsort(log_flops) if points[i].variant.name == self._baseline]
        if len(curve) < 2 or not (np.diff(losses[curve]) < 0).all():
            return points

        def multiplier(index: int) -> Multiplier:
            def under(scores: np.ndarray) -> float:
                needed = _log_flops_for(scores[index], scores[curve], log_flops[curve])
                return float(np.exp(np.clip(needed - log_flops[index], -50, 50)))

            # A draw in which the baseline does not improve with size counts against both ends.
            values = np.array(list(map(under, draws.T)))
            low = np.quantile(np.nan_to_num(values, nan=0), ALPHA / 2, method="lower")
            high = np.quantile(np.nan_to_num(values, nan=np.inf), 1 - ALPHA / 2, method="higher")
            is_inside = losses[curve].min() <= losses[index] <= losses[curve].max()
            return Multiplier(under(losses), float(low), float(high), not is_inside)

        return [
            point if index in curve else point._replace(multiplier=multiplier(index))
            for index, point in enumerate(points)
        ]

    def _draws(self, points: list[Point]) -> np.ndarray:
        """Draws each point's mean score as other test items and other seeds might give it.

        The items are resampled, alike for all points. Resampling two or three seeds would
        understate their noise, so that is drawn from Student's t, with each size's pooled variance.
        """
        counts = [point.variant.counts for point in points]
        systems = make_systems(counts, self.comparison.scorer.score)
        draws, random = np.array([x.resampled for x in systems]), np.random.default_rng(0)
        for row, point in zip(draws, points, strict=True):
            peers = [other.variant.scores for other in points if other.size == point.size]
            if free := sum(len(scores) - 1 for scores in peers):
                variance = sum(len(scores) * scores.var() for scores in peers) / free
                row += random.standard_t(free, len(row)) * np.sqrt(
                    variance / len(point.variant.runs)
                )
        return draws

    def table(self) -> Table:
        metric = self.comparison.metric
        head = ["variant", "size", "parameters", "tokens", "FLOPs", label_of(metric), "verdict"]
        rows = [
            [
                point.variant.name,
                point.size,
                f"{point.variant.runs[0].parameters:,}",
                f"{point.variant.median('tokens') or 0:,.0f}",
                f"{point.flops:.2e}",
                score_cell(point.variant, metric),
                point.variant.verdict_text,
                *_multiplier_cells(point.multiplier),
            ]
            for point in self.points
        ]
        notes = [
            f"A verdict compares a variant with {self._baseline} at the same size. The compute "
            f"multiplier says how many times a variant's FLOPs {self._baseline} needs for the same "
            f"score, so above 1 the variant saves compute. Its {1 - ALPHA:.0%} interval covers the "
            f"test items and the seeds, and is not corrected for the number of rows."
        ]
        multipliers = [point.multiplier for point in self.points if point.multiplier]
        if not multipliers:
            notes.append(
                f"There is no multiplier, since {self._baseline} does not improve with size."
            )
        if any(multiplier.is_extrapolated for multiplier in multipliers):
            notes.append(
                f"* The score lies outside the range of {self._baseline}, whose curve was extended."
            )
        if any(len(point.variant.runs) == 1 for point in self.points):
            notes.append("With one seed, an interval may cover only the test items.")
        head += ["compute multiplier", "interval"]
        return Table("Scores against compute", [head, *rows], (0, 1, 6), notes)

    def records(self) -> list[dict[str, object]]:
        return [
            {
                "variant": variant.name,
                "size": size,
                "metric": self.comparison.metric,
                "score": float(variant.scores.mean()),
                "verdict": variant.verdict_text,
                "parameters": variant.runs[0].parameters,
                "steps": variant.median("steps"),
                "tokens": variant.median("tokens"),
                "flops": flops,
                "multiplier": multiplier and multiplier.value,
                "multiplier_low": multiplier and multiplier.low,
                "multiplier_high": multiplier and _finite(multiplier.high),
                "extrapolated": multiplier and multiplier.is_extrapolated,
            }
            for size, variant, flops, multiplier in self.points
        ]


def _log_flops_for(loss: float, losses: np.ndarray, log_flops: np.ndarray) -> float:
    """Reads a falling curve backwards. Beyond its ends, it extends the nearest segment."""
    first = int(np.clip(np.sum(losses >= loss) - 1, 0, len(losses) - 2))
    fall, run = losses[first] - losses[first + 1], log_flops[first + 1] - log_flops[first]
    return log_flops[first] + (losses[first] - loss) / fall * run if fall > 0 else np.nan


def _finite(value: float) -> float | None:
    return value if value < 1e6 else None


def _multiplier_cells(multiplier: Multiplier | None) -> list[str]:
    if multiplier is None:
        return ["", ""]
    high = f"{multiplier.high:.2f}" if _finite(multiplier.high) else "∞"
    mark = "*" if multiplier.is_extrapolated else ""
    return [f"{multiplier.value:.2f}{mark}", f"{multiplier.low:.2f} to {high}"]
