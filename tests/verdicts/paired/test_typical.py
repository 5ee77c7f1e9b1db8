"""The statistics of the typical call, by seeded simulation."""

import math
import random
from collections import Counter

import numpy as np
import pytest
from prerequisites import import_required

from pytest_infer.measure.paired.pair import WHOLE, Pair
from pytest_infer.verdicts.paired.intervals import Prior, Sample
from pytest_infer.verdicts.paired.trial import Trial

NOISES = {
    "a bias per load": lambda rng, index: rng.gauss(0, 0.02),
    "heavy tails": lambda rng, index: 0.007 * math.tan(math.pi * (rng.random() - 0.5)),
    "bursts": lambda rng, index: rng.gauss(0, 0.1 if index // 4 % 5 == 0 else 0.01),
}


def settled(log_ratios, tolerance=0.02, pair_s=0.3, steady=False):
    """The finding after as many of these pairs as it takes, with a minute allowed."""
    trial, count = Trial({WHOLE: tolerance}), 0
    while trial.is_open:
        count += 1
        late = (count + 1) * pair_s > 60
        trial.add({WHOLE: Pair(next(log_ratios), elapsed_s=count * pair_s, out_of_time=late, steady=steady)})
    return trial.findings[WHOLE]


def verdicts(noise, slowdown, runs, **how):
    rng = random.Random(1)

    def log_ratios():
        start = rng.randrange(20)
        return (math.log1p(slowdown) + noise(rng, start + index) for index in range(1000))

    return Counter(settled(log_ratios(), **how).verdict for _ in range(runs))


def constant(slowdown, **how):
    found = settled(iter(lambda: math.log1p(slowdown), None), **how)
    return found.verdict, found.interval.pairs


@pytest.mark.parametrize("noise", NOISES.values(), ids=NOISES)
def test_thousands_of_unchanged_cases_stay_green(noise):
    def steadier(rng, index):
        """Long calls on one core differ less: pairs of ResNet-50 do by about 0.5%."""
        return noise(rng, index) / 2

    seen = verdicts(noise, 0, 2000) + verdicts(steadier, 0, 10_000, tolerance=0.05, pair_s=5, steady=True)
    assert seen["regressed"] == 0
    assert seen["ok"] >= 0.98 * seen.total()


@pytest.mark.parametrize("noise", NOISES.values(), ids=NOISES)
def test_five_percent_slower_is_red(noise):
    assert verdicts(noise, 0.05, 300)["regressed"] >= 297


def test_a_slowdown_right_at_the_tolerance_is_seldom_red():
    assert verdicts(NOISES["a bias per load"], 0.02, 200)["regressed"] <= 5


def test_a_slow_model_with_few_pairs_can_still_go_red():
    assert verdicts(NOISES["a bias per load"], 0.5, 100, pair_s=40)["regressed"] == 100


def test_a_slowdown_that_fresh_pairs_do_not_confirm_is_not_red():
    log_ratios = ((0.2 if index < 6 else 0) + index * 1e-6 for index in range(200))
    assert settled(log_ratios).verdict == "ok"


@pytest.mark.parametrize(
    ("slowdown", "how", "expected"),
    [
        (0, {"pair_s": 5, "steady": True}, ("ok", 1)),
        (0, {"pair_s": 5}, ("ok", 3)),
        (0.09, {"pair_s": 5, "steady": True}, ("regressed", 3)),
        (0.5, {"pair_s": 5}, ("regressed", 6)),
        (0.5, {"pair_s": 0.1}, ("regressed", 8)),
        (-0.2, {"pair_s": 5, "steady": True}, ("improved", 3)),
        (0.04, {"pair_s": 100}, ("ok", 3)),
        (0.051, {"pair_s": 100}, ("inconclusive", 6)),
    ],
)
def test_the_pairs_that_each_verdict_takes(slowdown, how, expected):
    assert constant(slowdown, tolerance=0.05, **how) == expected


def test_the_running_interval_holds_the_truth_at_every_look():
    generator, prior, missed = np.random.default_rng(0), Prior(0.015, 4), 0
    for values in generator.normal(0, 0.015, (200, 40)).tolist():
        looks = (Sample.of(values[:count]).running(prior) for count in range(1, 41))
        missed += any(not seen.low < 1 < seen.high for seen in looks)
    assert missed <= 10


@pytest.mark.parametrize("count", [3, 4, 5, 6, 7, 12, 25, 96])
def test_the_fixed_interval_is_yuens(count):
    stats = import_required("scipy.stats")
    values = np.random.default_rng(count).normal(size=count)
    cut = int(count * 0.2)
    kept = count - 2 * cut
    winsorized = np.clip(values, np.sort(values)[cut], np.sort(values)[-cut - 1])
    reach = stats.t.ppf(0.99, kept - 1) * math.sqrt(winsorized.var(ddof=1) * (count - 1) / kept / (kept - 1))
    seen = Sample.of(values.tolist()).fixed()
    assert math.log(seen.ratio) == pytest.approx(stats.trim_mean(values, 0.2))
    assert math.log(seen.high / seen.ratio) == pytest.approx(reach)
