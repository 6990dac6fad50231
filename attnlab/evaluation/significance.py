"""Tells whether a difference is real. Another test set or other seeds would change it."""

import bisect
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

ALPHA = 0.05
_RESAMPLES = 1000
_LEAST_P = 1e-12
_FEW_ITEMS = 100
_UNLIKE = 1e-4  # the level of the test that keeps a noisy variant out of a pool
_JUMP_LEVEL = 1e-3  # the level of the test that tells a jump between seeds from ordinary noise
_JUMP_SHARE = 0.25  # a gap of this share of a bounded metric's range is always a jump
_NOTABLE_SHARE = 0.05  # a jump under this share of the range is not success against failure
_DOWN, _UP = -1, 1  # the directions from a difference to the two ends of its interval
MOST_SEEDS = 100

Variance = tuple[float, float]  # an estimate, and its degrees of freedom
Pools = list[list[np.ndarray]]  # groups of variants, each given by its runs' scores


@dataclasses.dataclass(frozen=True)
class System:
    """The runs of one variant, which differ in their seeds."""

    scores: np.ndarray  # each run's score
    resampled: np.ndarray  # the runs' mean score on each resampled test set
    counts: np.ndarray  # the runs' mean counts, with a row for each item


@dataclasses.dataclass(frozen=True)
class Difference:
    """A variant's mean score minus the baseline's.

    The interval and the p-value are corrected for the number of comparisons.
    """

    mean: float
    low: float
    high: float
    p_value: float
    covers_seeds: bool  # False if neither side has more than one
    # About how many seeds on each side would settle it, if the difference is as measured. It is
    # None if no number would, because the test set is too small.
    seeds_needed: int | None = None
    by_seed_counts: bool = False  # seeds succeed or fail here, so the counts of each kind decided

    @property
    def is_real(self) -> bool:
        return self.p_value < ALPHA


def make_systems(
    counts: Sequence[Sequence[np.ndarray]], score: Callable[[np.ndarray], float]
) -> list[System]:
    """Bootstraps the variants' scores. `counts[variant][run]` has a row for each item.

    All variants get the same resampled test sets, which makes the bootstrap a paired one.
    """
    random, items = np.random.default_rng(0), len(counts[0][0])
    stacks = [np.stack(runs, dtype=float) for runs in counts]
    resampled = np.empty((len(stacks), _RESAMPLES))
    for column in resampled.T:
        times = np.bincount(random.integers(items, size=items), minlength=items).astype(float)
        column[:] = [sum(map(score, times @ stack)) / len(stack) for stack in stacks]
    return [
        System(
            np.array([score(run.sum(axis=0)) for run in stack]),
            variant_resampled,
            stack.mean(axis=0),
        )
        for stack, variant_resampled in zip(stacks, resampled, strict=True)
    ]


def differences(
    systems: Sequence[System],
    planned: int = 0,
    span: float = math.inf,
    margin: float = 0.0,
    item_span: float | None = None,
) -> list[Difference]:
    """Compares each system with the first, with Holm's correction for at least `planned` tests.

    Each interval has the level at which Holm's procedure tests it, so it agrees with its p-value.
    No difference exceeds the metric's `span`, and one within the `margin` is of no interest.
    `item_span` is the distance between the scores of a right and a wrong item. By default it is
    the span of a bounded metric, and 0 for a loss, whose items are neither right nor wrong.
    """
    if item_span is None:
        item_span = span if math.isfinite(span) else 0.0
    baseline, *others = systems
    all_scores = [system.scores for system in systems]
    pools = _alike(all_scores)
    tests = [
        _Test(
            mean=float(other.scores.mean() - baseline.scores.mean()),
            item_noise=_ItemNoise(baseline, other, item_span),
            seed_variance=_seed_variance(baseline.scores, other.scores, pools),
            seeds=2 / (1 / len(baseline.scores) + 1 / len(other.scores)),
            seed_counts=_seed_counts(baseline.scores, other.scores, all_scores, item_span),
        )
        for other in others
    ]
    results, remaining, p_value, level = {}, max(planned, len(tests)), 0.0, ALPHA
    for test in sorted(tests, key=lambda test: test.p_value):
        level = ALPHA / remaining if p_value < ALPHA else level  # it stops at the first failure
        p_value, remaining = min(max(p_value, remaining * test.p_value), 1.0), remaining - 1
        results[test] = Difference(
            mean=test.mean,
            low=max(test.mean - test.half_width(level, _DOWN), -span),
            high=min(test.mean + test.half_width(level, _UP), span),
            p_value=p_value,
            covers_seeds=test.seed_variance is not None,
            seeds_needed=test.seeds_needed(level, margin),
            by_seed_counts=bool(
                test.seed_counts and test.seed_counts.distance > _NOTABLE_SHARE * item_span
            ),
        )
    return [results[test] for test in tests]


def _exact_margin(count: float, total: float, alpha: float) -> float:
    """How far above count / total the true share may lie, by Clopper and Pearson's exact bound."""
    if count >= total:
        return 0.0
    return float(special.betaincinv(count + 1, total - count, 1 - alpha / 2)) - count / total


class _ItemNoise:
    """How much a difference would change on another test set."""

    def __init__(self, baseline: System, other: System, item_span: float) -> None:
        self._mean = float(other.scores.mean() - baseline.scores.mean())
        self._items = items = len(other.counts)
        variance = float(np.var(other.resampled - baseline.resampled, ddof=1))
        # A bootstrap's variance is too small by a factor of (n - 1) / n, and is itself an estimate.
        self.variance = variance * items / max(items - 1, 1), min(items, len(other.resampled)) - 1
        differing = int((other.counts != baseline.counts).any(axis=1).sum())
        # If only a few items differ, the difference moves in steps of one item's usual effect.
        self.step = math.sqrt(variance / differing) if 0 < differing < _FEW_ITEMS else 0.0
        if items == 1:  # one item says nothing about another
            self.variance, self.step = (0.0, 0), math.inf
        # An item that the test set lacks is taken to differ by the average of the items that do
        # differ and of one that is right on one side and wrong on the other.
        summed_sizes = items * math.sqrt(differing * (variance + self._mean**2 / items))
        unseen_size = (summed_sizes + item_span) / (differing + 1)
        self._unseen_size = min(unseen_size, item_span)

    def exact_bound(self, alpha: float, direction: int) -> float:
        """How far the items that the test set happens to lack could move the difference.

        A bootstrap only draws the items that it has: if two variants tie on all 16, it sees no
        noise at all. Yet a kind of item that makes up 20% of all items can be missing from 16.
        """
        if not self._unseen_size:
            return 0.0
        lead = direction * self._mean
        seen = max(math.floor(self._items * lead / self._unseen_size + 1e-9), 0)
        return _exact_margin(seen, self._items, alpha) * max(self._unseen_size - lead, 0.0)


class _SeedCounts(NamedTuple):
    """Two variants whose seeds each end at a high score or at a low one."""

    # The share of high-scoring seeds in the baseline, and in the other variant.
    high_shares: tuple[float, float]
    seeds: tuple[float, float]
    distance: float  # the gap between the low scores and the high scores

    def half_width(self, alpha: float, direction: int, seeds: float | None) -> float:
        """Newcombe's interval for a difference of two shares, from each share's exact bounds."""
        baseline_share, other_share = self.high_shares
        # The difference rises with the other variant's high seeds and the baseline's low ones.
        shares = [1 - baseline_share, other_share]
        if direction == _DOWN:
            shares = [baseline_share, 1 - other_share]
        totals = (seeds, seeds) if seeds else self.seeds
        margins = (
            _exact_margin(share * total, total, alpha)
            for share, total in zip(shares, totals, strict=True)
        )
        return self.distance * math.hypot(*margins)


def _seed_counts(
    baseline: np.ndarray, other: np.ndarray, all_scores: Sequence[np.ndarray], item_span: float
) -> _SeedCounts | None:
    """The counts of high and low seeds, if luck could have put seeds on either side of the pair.

    Where a seed solves a task or fails by a coin's toss, three seeds agree a quarter of the time,
    and their tiny variance then says nothing. The sign of such a task is a variant in the study
    whose own seeds lie on both sides of the jump that parts the pair's seeds.
    """
    pair = np.concatenate([baseline, other])
    if len(pair) == 2:
        return None
    # The chance that coin tosses make each variant unanimous, but not all variants alike.
    unanimous = 0.5 ** sum(len(scores) - 1 for scores in all_scores)
    could_hide = unanimous * (1 - 0.5 ** (len(all_scores) - 1)) > ALPHA
    for witness in all_scores:
        is_in_pair = witness is baseline or witness is other
        variants = [baseline, other] if is_in_pair else [baseline, other, witness]
        ordered = np.sort(np.concatenate(variants))
        widest = int(np.argmax(np.diff(ordered)))
        jump, threshold = ordered[widest + 1] - ordered[widest], ordered[widest]
        is_high = pair > threshold
        if is_high.all() or not is_high.any() or jump < abs(other.mean() - baseline.mean()) / 2:
            continue
        is_split = witness.min() <= threshold < witness.max()
        is_wide = 0 < _JUMP_SHARE * item_span < jump
        if (is_wide and (is_split or could_hide)) or (
            is_split and _exceeds_noise(jump, threshold, variants)
        ):
            return _SeedCounts(
                high_shares=(np.mean(baseline > threshold), np.mean(other > threshold)),
                seeds=(len(baseline), len(other)),
                distance=pair[is_high].mean() - pair[~is_high].mean(),
            )
    return None


def _exceeds_noise(jump: float, threshold: float, variants: Sequence[np.ndarray]) -> bool:
    """Whether the jump is far wider than the scatter of seeds on the same side of it."""
    sides = [side for x in variants for side in (x[x <= threshold], x[x > threshold])]
    if not (groups := [side for side in sides if len(side) > 1]):
        return False
    variance, free = _pooled(groups)
    return bool(jump > -special.stdtrit(free, _JUMP_LEVEL / 2) * math.sqrt(2 * variance))


@dataclasses.dataclass(frozen=True, eq=False)
class _Test:
    """half-width^2 = t_items^2 x variance from the items + t_seeds^2 x variance from the seeds

    The first variance is a paired bootstrap's. Each keeps its own t: pooling their degrees of
    freedom would trust three seeds as if they were hundreds. A run's noise on single items is in
    both terms, which errs towards "cannot tell". Where an exact bound on the items or on the counts
    of seeds is wider than its term, it takes the term's place.
    """

    mean: float
    item_noise: _ItemNoise
    seed_variance: Variance | None  # None if neither side has more than one seed
    seeds: float  # the harmonic mean of the two sides' numbers of seeds
    seed_counts: _SeedCounts | None

    @functools.cached_property
    def p_value(self) -> float:
        """The level at which the interval just reaches 0."""
        towards_zero = _DOWN if self.mean > 0 else _UP

        def overshoot(alpha: float) -> float:
            return self.half_width(alpha, towards_zero) - abs(self.mean)

        if overshoot(1.0) >= 0:
            return 1.0
        if overshoot(_LEAST_P) <= 0:
            return _LEAST_P
        return optimize.brentq(overshoot, _LEAST_P, 1)

    def half_width(self, alpha: float, direction: int, seeds: float | None = None) -> float:
        """The distance from the mean to one end of the interval, with `seeds` on each side."""
        from_seeds = 0.0
        if self.seed_variance:
            (variance, free), count = self.seed_variance, seeds or self.seeds
            scaled = variance * self.seeds / count, free * (count - 1) / (self.seeds - 1)
            from_seeds = _t_half_width(scaled, alpha)
        if self.seed_counts:
            from_seeds = max(from_seeds, self.seed_counts.half_width(alpha, direction, seeds))
        items = self.item_noise
        return max(
            math.hypot(_t_half_width(items.variance, alpha), from_seeds) + items.step,
            math.hypot(items.exact_bound(alpha, direction), from_seeds),
        )

    def seeds_needed(self, alpha: float, margin: float) -> int | None:
        """The fewest seeds a side whose interval would exclude 0, or lie within the margin."""

        def settles(seeds: float) -> bool:
            low = self.mean - self.half_width(alpha, _DOWN, seeds)
            high = self.mean + self.half_width(alpha, _UP, seeds)
            return low > 0 or high < 0 or (-margin < low and high < margin)

        if not self.seed_variance or not settles(1e6):
            return None
        counts = range(int(self.seeds) + 1, MOST_SEEDS + 1)
        return counts.start + bisect.bisect(counts, False, key=settles)


def _t_half_width(estimate: Variance, alpha: float) -> float:
    variance, free = estimate
    return -special.stdtrit(free, alpha / 2) * math.sqrt(variance) if variance else 0.0


def _pooled(variants: Sequence[np.ndarray]) -> Variance:
    free = sum(len(scores) - 1 for scores in variants)
    return sum((len(x) - 1) * float(x.var(ddof=1)) for x in variants) / free, free


def _alike(variants: Sequence[np.ndarray]) -> Pools:
    """Pools the variants whose seeds vary about equally. An F test keeps the pools apart.

    A variant whose seeds either solve a task or stay at chance would blur the verdicts on the rest.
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
    """Estimates how much the difference of two means varies with the seeds.

    A side with one seed is taken to vary as the other side does. Two variants in different pools
    get Welch's test, with each side's variance from its pool.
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
        _with_pool(part, pool, 1 / len(x))
        for part, pool, x in zip(parts, homes, known, strict=True)
    ]
    total = sum(part for part, _ in parts)
    return total, total**2 / sum(part**2 / free for part, free in parts)


def _with_pool(estimate: Variance, pool: list[np.ndarray], weight: float) -> Variance:
    """Takes the greater of a pair's variance and its pool's.

    The pool lends its degrees of freedom, which three seeds lack.
    """
    variance, free = _pooled(pool)
    if estimate[0] <= variance * weight or math.isclose(estimate[0], variance * weight):
        return variance * weight, free
    # One very noisy variant would else be trusted as far as the whole pool.
    return estimate[0], (3 * free + estimate[1]) / 4
