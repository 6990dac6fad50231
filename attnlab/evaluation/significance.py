"""Is a difference real? Another test set and other seeds would each give another one."""

import bisect
import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np
from scipy import optimize, special

ALPHA = 0.05
_RESAMPLES = 1000
_LEAST_P = 1e-12
_FEW_ITEMS = 100
_UNLIKE = 1e-4  # the level of the test that keeps a noisy variant out of a pool
MOST_SEEDS = 100

Variance = tuple[float, float]  # an estimate, and its degrees of freedom
Pools = list[list[np.ndarray]]  # of the variants' scores


@dataclasses.dataclass(frozen=True)
class System:
    """The runs of one variant, which differ in their seeds."""

    scores: np.ndarray  # of each run
    resampled: np.ndarray  # their mean on each resampled test set
    counts: np.ndarray  # their mean, with a row for each item


@dataclasses.dataclass(frozen=True)
class Difference:
    """The interval and the p-value are corrected for the number of comparisons."""

    mean: float
    low: float
    high: float
    p_value: float
    covers_seeds: bool  # False if neither side has more than one
    # About how many a side would settle it if the difference is as measured. None if no number
    # would, as the test set is too small.
    seeds_needed: int | None = None

    @property
    def is_real(self) -> bool:
        return self.p_value < ALPHA


def make_systems(
    counts: Sequence[Sequence[np.ndarray]], score: Callable[[np.ndarray], float]
) -> list[System]:
    """`counts[variant][run]` has a row for each item. All are resampled alike, which pairs them."""
    random, items = np.random.default_rng(0), len(counts[0][0])
    stacks = [np.stack(runs, dtype=float) for runs in counts]
    resampled = np.empty((len(stacks), _RESAMPLES))
    for column in resampled.T:
        times = np.bincount(random.integers(items, size=items), minlength=items).astype(float)
        column[:] = [sum(map(score, times @ stack)) / len(stack) for stack in stacks]
    return [
        System(np.array([score(run.sum(axis=0)) for run in stack]), own, stack.mean(axis=0))
        for stack, own in zip(stacks, resampled, strict=True)
    ]


def differences(
    systems: Sequence[System], planned: int = 0, span: float = math.inf, margin: float = 0.0
) -> list[Difference]:
    """Of each system from the first, with Holm's correction for at least `planned` comparisons.

    Each interval has the level at which Holm's procedure tests it, so it agrees with its p-value.
    No difference exceeds the metric's `span`, and one within the `margin` is of no interest.
    """
    baseline, *others = systems
    pools = _alike([one.scores for one in systems])
    tests = [_Test(baseline, other, pools) for other in others]
    found, remaining, p_value, level = {}, max(planned, len(tests)), 0.0, ALPHA
    for test in sorted(tests, key=lambda test: test.p_value):
        level = ALPHA / remaining if p_value < ALPHA else level  # it stops at the first failure
        p_value, remaining = min(max(p_value, remaining * test.p_value), 1.0), remaining - 1
        mean, half = test.mean, test.half_width(level)
        ends = max(mean - half, -span), min(mean + half, span)
        needed = test.seeds_needed(level, max(abs(mean), margin - abs(mean)))
        found[test] = Difference(mean, *ends, p_value, test.from_seeds is not None, needed)
    return [found[test] for test in tests]


class _Test:
    """half-width^2 = t_items^2 x variance from the items + t_seeds^2 x variance from the seeds

    The first variance is a paired bootstrap's. Each keeps its own t: pooling their degrees of
    freedom would trust three seeds as if they were hundreds. A run's noise on single items is in
    both terms, which errs towards "cannot tell".
    """

    def __init__(self, baseline: System, other: System, pools: Pools) -> None:
        self.mean = float(other.scores.mean() - baseline.scores.mean())
        # A bootstrap's variance is too small by a factor of (n - 1) / n, and is itself an estimate.
        variance = float(np.var(other.resampled - baseline.resampled, ddof=1))
        items, differing = len(other.counts), (other.counts != baseline.counts).any(axis=1).sum()
        # If only a few differ, the difference moves in steps of one item's usual effect.
        self._step = math.sqrt(variance / differing) if 0 < differing < _FEW_ITEMS else 0.0
        self._step += 0 if items > 1 else math.inf
        free = min(items, len(other.resampled)) - 1
        self._from_items = variance * items / max(items - 1, 1), free
        self.from_seeds = _seed_variance(baseline.scores, other.scores, pools)
        self._seeds = 2 / (1 / len(baseline.scores) + 1 / len(other.scores))
        if abs(self.mean) <= self._step:
            self.p_value = 1.0
        elif self.half_width(_LEAST_P) <= abs(self.mean):
            self.p_value = _LEAST_P
        else:
            self.p_value = optimize.brentq(
                lambda p: self.half_width(p) - abs(self.mean), _LEAST_P, 1
            )

    def half_width(self, alpha: float, seeds: float | None = None) -> float:
        """With so many `seeds` a side, or else the present ones."""
        parts: list[Variance] = [self._from_items]
        if self.from_seeds:
            (variance, free), count = self.from_seeds, seeds or self._seeds
            parts.append((variance * self._seeds / count, free * (count - 1) / (self._seeds - 1)))
        squares = (special.stdtrit(free, alpha / 2) ** 2 * x for x, free in parts if x)
        return math.sqrt(sum(squares)) + self._step

    def seeds_needed(self, alpha: float, half_width: float) -> int | None:
        if not self.from_seeds or self.half_width(alpha, 1e9) >= half_width:
            return None
        counts = range(int(self._seeds) + 1, MOST_SEEDS + 1)
        return counts.start + bisect.bisect(
            counts, False, key=lambda count: self.half_width(alpha, count) < half_width
        )


def _pooled(variants: Sequence[np.ndarray]) -> Variance:
    free = sum(len(scores) - 1 for scores in variants)
    return sum((len(x) - 1) * float(x.var(ddof=1)) for x in variants) / free, free


def _alike(variants: Sequence[np.ndarray]) -> Pools:
    """In groups whose seeds vary about as much as each other's. An F test parts them.

    One whose seeds either solve a task or stay at chance would blur the verdicts on the rest.
    """
    pools: Pools = []
    for scores in sorted((x for x in variants if len(x) > 1), key=lambda x: x.var(ddof=1)):
        if not pools or _is_noisier(scores, pools[-1]):
            pools.append([])
        pools[-1].append(scores)
    return pools


def _is_noisier(scores: np.ndarray, pool: list[np.ndarray]) -> bool:
    variance, free = _pooled(pool)
    return scores.var(ddof=1) > variance * special.fdtri(len(scores) - 1, free, 1 - _UNLIKE)


def _seed_variance(first: np.ndarray, second: np.ndarray, pools: Pools) -> Variance | None:
    """That of the difference of two means. A side with one seed is taken to vary as the other does.

    A pair in two pools gets Welch's test, with each side's variance from its own pool.
    """
    if not (known := [scores for scores in (first, second) if len(scores) > 1]):
        return None
    homes = [next(pool for pool in pools if any(x is scores for x in pool)) for scores in known]
    parts: list[Variance] = [(float(x.var(ddof=1)) / len(x), len(x) - 1) for x in known]
    if homes[0] is homes[-1]:
        weight = 1 / len(first) + 1 / len(second)
        total = sum(part for part, _ in parts) if len(known) == 2 else _pooled(known)[0] * weight
        return _with_pool((total, sum(free for _, free in parts)), homes[0], weight)
    parts = [
        _with_pool(own, pool, 1 / len(x)) for own, pool, x in zip(parts, homes, known, strict=True)
    ]
    total = sum(part for part, _ in parts)
    return total, total**2 / sum(part**2 / free for part, free in parts)


def _with_pool(own: Variance, pool: list[np.ndarray], weight: float) -> Variance:
    """The greater of the two. The pool lends its degrees of freedom, which three seeds lack."""
    variance, free = _pooled(pool)
    if own[0] <= variance * weight or math.isclose(own[0], variance * weight):
        return variance * weight, free
    # One very noisy variant would else be trusted as far as the whole pool.
    return own[0], (3 * free + own[1]) / 4
