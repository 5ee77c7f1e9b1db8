"""The tests of a score's change, against scipy's."""

import numpy as np
import pytest
from prerequisites import import_required

from pytest_infer.measure.scores.per_sample import SampleValues, by_formula
from pytest_infer.verdicts.scores import chance
from pytest_infer.verdicts.scores.pair import ScorePair


def pair_of(formula, ours, theirs, better="lower"):
    sides = (SampleValues.of(formula, *side) for side in (ours, theirs))
    return ScorePair.of_rows(*sides, range(len(ours[0])), better, by_formula)


def error_rates(rng, count=120, worse=0.0):
    words, hardness = rng.integers(3, 30, count), rng.beta(1, 8, count)
    return [(rng.binomial(words, np.minimum(1, hardness * factor)), words) for factor in (1 + worse, 1)]


@pytest.mark.parametrize(("lost", "gained"), [(7, 0), (37, 32), (3, 9), (5, 5), (260, 200), (26_000, 25_000)])
def test_mcnemars_p_value_is_scipys(lost, gained):
    stats = import_required("scipy.stats")
    expected = stats.binomtest(max(lost, gained), lost + gained, alternative="greater").pvalue
    assert chance.mcnemar(lost, gained, 100_000).p_value == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_the_permutation_tests_p_value_is_scipys(seed):
    stats = import_required("scipy.stats")
    ours, theirs = error_rates(np.random.default_rng(seed), worse=0.08 * seed)
    sign = np.sign(ours[0].sum() - theirs[0].sum())
    expected = stats.permutation_test(
        (ours[0], theirs[0]),
        lambda a, b, axis: sign * (a - b).sum(axis),
        permutation_type="samples",
        alternative="greater",
        n_resamples=100_000,
        batch=10_000,
        random_state=0,
    ).pvalue
    assert pair_of("wer", ours, theirs).chance.p_value == pytest.approx(expected, rel=0.35, abs=5e-4)


def test_equal_error_rates_are_rarely_shown_to_differ():
    rng = np.random.default_rng(0)
    pairs = (pair_of("wer", *error_rates(rng, 2000)) for _ in range(100))
    assert sum(pair.chance.p_value < 0.01 and pair.values[0] > pair.values[1] for pair in pairs) <= 2


def test_a_p_value_repeats():
    sides = error_rates(np.random.default_rng(0))
    assert pair_of("wer", *sides).chance == pair_of("wer", *sides).chance


@pytest.mark.parametrize("flips", range(8, 200, 13))
def test_the_interval_leaves_out_zero_where_the_test_shows_the_change(flips):
    found = [
        (lost - (flips - lost), chance.mcnemar(lost, flips - lost, 1))
        for lost in range(flips // 2, flips + 1)
    ]
    assert sum((net > each.half_interval(0.01)) != (each.p_value < 0.01) for net, each in found) <= 1


def test_the_samples_that_would_settle_a_drop_do_so():
    needed = chance.mcnemar(30, 20, 1000).samples_needed(0.01, 1000, 0.01)
    draws = np.random.default_rng(0).multinomial(needed, [0.03, 0.02, 0.95], 300)
    shown = np.mean([chance.mcnemar(lost, gained, needed).p_value < 0.01 for lost, gained, _ in draws])
    assert 0.75 < shown < 0.92


@pytest.mark.parametrize(
    ("differing", "tests"),
    [([], 1), ([40], 1), ([40, 0], 1), ([40, 6], 1), ([40, 7], 2), ([40, 40, 40, 9], 4)],
)
def test_only_tests_that_could_fail_share_the_level(differing, tests):
    assert chance.corrected(0.01, differing) == 0.01 / tests
