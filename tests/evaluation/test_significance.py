"""The statistics, by simulation and against sacreBLEU and SciPy."""

import numpy as np
import pytest
from sacrebleu.metrics import BLEU, CHRF
from sacrebleu.significance import PairedTest
from scipy import special, stats

from attnlab.evaluation import significance
from attnlab.evaluation.metrics import METRICS, Units
from attnlab.evaluation.significance import ALPHA, System, differences, make_systems
from tests.support import items_of

ITEMS, TRIALS = 200, 300


def difference(*systems, **options):
    return differences(systems, **options)[0]


def _without_items(*scores):
    return [System(np.array(own), np.zeros(9), np.ones((2, 2))) for own in scores]


def scorer(name):
    return METRICS[name](Units()).score


def _found(monkeypatch, seeds, seed_spread, taste=0.0, planted=0.0, rivals=1):
    """The share of simulated studies in which some rival is called different from the baseline.

    An error's log-odds are a sum: of the item, of the variant on that item, and of the seed.
    """
    monkeypatch.setattr(significance, "_RESAMPLES", 100)
    random, found = np.random.default_rng(0), 0
    for _ in range(TRIALS):
        items, counts = random.normal(-1, 1.5, ITEMS), []
        for shift in [0] + [planted] * rivals:
            odds = items + shift + random.normal(0, taste, ITEMS)
            odds = odds + random.normal(0, seed_spread, (seeds, 1))
            wrong = random.random(odds.shape) < special.expit(odds)
            counts.append(np.stack([wrong, np.ones_like(wrong)], axis=-1))
        gaps = differences(make_systems(counts, scorer("sequence_error_rate")))
        assert all(gap.is_real == (not gap.low <= 0 <= gap.high) for gap in gaps)
        found += any(gap.is_real for gap in gaps)
    return found / TRIALS


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    "world",
    [
        {"seeds": 1, "seed_spread": 0},
        {"seeds": 2, "seed_spread": 0.5},
        {"seeds": 3, "seed_spread": 1.5},  # the seeds are nearly all of the chance
        {"seeds": 3, "seed_spread": 0, "taste": 5},  # the test items are
        {"seeds": 1, "seed_spread": 0, "rivals": 4},
    ],
    ids=str,
)
def test_equal_systems_are_rarely_called_different(monkeypatch, world):
    # The bound leaves room for the chance in so few trials.
    assert _found(monkeypatch, **world) <= stats.binom.ppf(0.99, TRIALS, ALPHA) / TRIALS


def test_one_seed_would_mislead_where_seeds_matter(monkeypatch):
    assert _found(monkeypatch, seeds=1, seed_spread=0.5) > 5 * ALPHA


def test_a_planted_difference_is_found(monkeypatch):
    assert _found(monkeypatch, seeds=3, seed_spread=0.1, planted=1) > 0.9


def test_without_chance_in_the_items_two_variants_get_students_test():
    sides = [30.1, 30.9, 30.4], [31.0, 33.2, 32.4]
    gap, wanted = difference(*_without_items(*sides)), stats.ttest_ind(*sides[::-1])
    assert gap.p_value == pytest.approx(wanted.pvalue)
    assert (gap.low, gap.high) == pytest.approx(wanted.confidence_interval())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("means", "spreads", "least", "most"),
    [
        ([0, 3, 0, 0], [1, 1, 1, 1], 0.6, 1),
        ([0, 0, 0, 0], [1, 1, 1, 1], 0, 0.05),
        ([0, 0, 0, 0], [1, 4, 1, 1], 0, 0.09),
        ([0, 0, 0, 0], [4, 1, 1, 1], 0, 0.09),
    ],
)
def test_power_and_false_verdicts_with_four_variants_and_three_seeds(means, spreads, least, most):
    studies = np.random.default_rng(0).normal(means, spreads, (6000, 3, 4)).swapaxes(1, 2)
    real = np.array([[x.is_real for x in differences(_without_items(*one))] for one in studies])
    assert least <= (real[:, 0] if any(means) else real.any(axis=1)).mean() <= most


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variants", "seeds", "failed", "noise", "span"),
    [
        (2, 3, 25, 1, 100),
        (4, 3, 25, 0, 100),
        (4, 3, 25, 1, 100),
        (13, 3, 25, 1, 100),
        (13, 3, 25, 8, 100),
        (2, 2, 25, 1, 100),
        (4, 5, 25, 1, 100),
        (13, 3, 85, 0.5, 100),  # a failure is not far below a success
        (13, 3, 25, 1, np.inf),  # as for a loss
    ],
)
def test_seeds_that_solve_a_task_by_a_coins_toss_give_few_false_verdicts(
    variants, seeds, failed, noise, span
):
    random, shape = np.random.default_rng(0), (2400 // variants, variants, seeds)
    solved, failures = random.normal(99.5, noise / 10, shape), random.normal(failed, noise, shape)
    false_verdicts = []
    for scores in np.where(random.random(shape) < 0.5, solved, failures):
        systems = [System(row, np.zeros(9), np.ones((1000, 2))) for row in scores]
        gaps = differences(systems, span=span)
        assert all(gap.is_real == (not gap.low <= 0 <= gap.high) for gap in gaps)
        false_verdicts.append(any(gap.is_real for gap in gaps))
    assert np.mean(false_verdicts) <= ALPHA


@pytest.mark.parametrize(("solved", "seeds"), [(0, 3), (1, 3), (0, 6), (4, 6), (2, 10), (8, 10)])
def test_where_seeds_solve_a_task_or_fail_their_counts_decide_as_in_fishers_test(solved, seeds):
    def variant(count):
        return np.where(np.arange(seeds) < count, 99.5, 25) + np.arange(seeds) / 100

    gap = difference(*_without_items(variant(seeds), variant(solved), variant(1)))
    exact = stats.fisher_exact([[seeds, 0], [solved, seeds - solved]]).pvalue
    assert gap.by_seed_counts
    assert gap.is_real == (2 * exact < ALPHA)


def test_a_wide_gap_is_real_if_no_variant_has_seeds_on_both_sides():
    errors = [41.9, 46.7, 44.5], [1.3, 2.0, 1.2], [2.2, 2.5, 1.3], [0.05, 0.1, 0.15]
    systems = [System(np.array(row), np.zeros(9), np.ones((1000, 2))) for row in errors]
    assert all(gap.high < -35 for gap in differences(systems, span=100))


def _right_or_wrong(*wrong_counts, items):
    rows = [np.arange(items) < count for count in wrong_counts]
    counts = [[np.stack([wrong, np.ones_like(wrong)], axis=1)] for wrong in rows]
    return difference(*make_systems(counts, scorer("sequence_error_rate")), span=100)


@pytest.mark.parametrize("items", [4, 16, 200])
def test_items_that_all_tie_or_all_differ_get_exact_bounds(items):
    bound = 100 * stats.binomtest(0, items).proportion_ci().high
    for wrong in (0, items // 2, items):
        tie = _right_or_wrong(wrong, wrong, items=items)
        assert (tie.low, tie.high) == pytest.approx((-bound, bound))
    mended = _right_or_wrong(items, 0, items=items)
    assert mended.high == pytest.approx(-100 + 2 * bound)
    assert mended.p_value == pytest.approx(stats.binomtest(0, items).pvalue, abs=1e-9)


@pytest.mark.parametrize("items", [8, 16, 64])
def test_the_interval_of_a_small_test_set_covers_the_true_difference(items):
    gaps = [_right_or_wrong(0, wrong, items=items) for wrong in range(items + 1)]
    for share in np.linspace(0.01, 0.99, 50):
        covers = [gap.low <= 100 * share <= gap.high for gap in gaps]
        assert stats.binom.pmf(range(items + 1), items, share) @ covers >= 0.94


def test_holms_correction_and_a_variant_that_either_solves_the_task_or_not():
    steady = [50.0, 50.2, 50.1], [50.6, 50.8, 50.7], [50.3, 50.5, 50.4]
    first, second, wild = differences(_without_items(*steady, [2.0, 99.0, 100.0]))
    alone = [2 * stats.t.sf(gap / (0.1 * (2 / 3) ** 0.5), 6) for gap in (0.6, 0.3)]
    assert [first.p_value, second.p_value] == pytest.approx([3 * alone[0], 2 * alone[1]])
    assert second.is_real and not wild.is_real


def test_noisy_variants_of_every_degree_blur_no_verdict_between_quiet_ones():
    noise = np.array([-1.0, 0.0, 1.0])
    others = [100 + spread * noise for spread in (0.03, 0.06, 0.15, 0.5, 2, 8, 17, 50)]
    assert differences(_without_items(100 + 0.02 * noise, 97 + 0.1 * noise, *others))[0].is_real


@pytest.mark.slow
def test_many_equal_variants_are_rarely_called_different():
    studies = np.random.default_rng(0).normal(size=(300, 13, 3))
    found = [any(x.is_real for x in differences(_without_items(*one))) for one in studies]
    assert np.mean(found) < 0.05


def test_so_many_seeds_would_settle_it():
    random = np.random.default_rng(0)

    def gap(seeds):
        noise = stats.zscore(random.normal(size=(2, seeds)), axis=1, ddof=1)
        return difference(*_without_items(noise[0], noise[1] + 1))

    needed = gap(3).seeds_needed
    assert gap(needed).is_real and not gap(needed - 1).is_real


@pytest.mark.parametrize(("mended", "broken"), [(1, 0), (4, 0), (5, 0), (7, 0), (9, 2), (12, 3)])
def test_a_few_differing_items_give_about_the_exact_p_value(mended, broken):
    rows = [[1, 0]] * mended + [[0, 1]] * broken + [[0, 0]] * 1000
    counts = [[np.stack([wrong, np.ones_like(wrong)], axis=1)] for wrong in np.array(rows).T]
    gap = difference(*make_systems(counts, scorer("sequence_error_rate")))
    exact = stats.binomtest(mended, mended + broken).pvalue
    assert gap.p_value == pytest.approx(exact, abs=0.03)
    assert gap.is_real == (exact < ALPHA)


def _translations(*error_rates):
    random = np.random.default_rng(1)
    rows = [random.integers(50, size=random.integers(5, 20)) for _ in range(300)]
    return [
        [" ".join(f"w{n + 50 * (random.random() < rate)}" for n in row) for row in rows]
        for rate in (0, *error_rates)
    ]


@pytest.mark.parametrize(("name", "metric"), [("bleu", BLEU), ("chrf", CHRF)])
def test_one_seed_agrees_with_sacrebleus_paired_test(name, metric):
    references, *outputs = _translations(0.3, 0.3, 0.29, 0.28, 0.24)
    named = [(str(index), lines) for index, lines in enumerate(outputs)]
    test = PairedTest(named, {name: metric()}, [references], test_type="ar", n_samples=3000)
    _, results = test()[1].values()
    counts = [
        [METRICS[name](Units()).counts(items_of(lines, zip(references)))] for lines in outputs
    ]
    systems = make_systems(counts, scorer(name))
    assert [system.scores[0] for system in systems] == pytest.approx([r.score for r in results])
    p_values = [difference(systems[0], system).p_value for system in systems[1:]]
    assert p_values == pytest.approx([result.p_value for result in results[1:]], abs=0.03)
    assert min(p_values) < ALPHA < max(p_values)


def test_one_item_settles_nothing():
    counts = [[np.array([[bits + seed / 7, 3]]) for seed in range(3)] for bits in (1.1, 9.3)]
    gap = difference(*make_systems(counts, scorer("bits_per_byte")))
    assert (gap.low, gap.high, gap.p_value) == (-np.inf, np.inf, 1)


def test_an_interval_stays_within_the_metrics_range():
    sides = np.array([0.0, 0.0, 0.0]), np.array([5.0, 38.0, 97.0])
    systems = [System(scores, np.zeros(9), np.ones((1000, 2))) for scores in sides]
    assert difference(*systems, planned=50).low < -100
    gap = difference(*systems, planned=50, span=METRICS["sequence_error_rate"].span)
    assert (gap.low, gap.high) == (-100, 100)
