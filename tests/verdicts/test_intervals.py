"""The paired statistics, by seeded simulation on a fake clock."""

import math
import random
from collections import Counter

import numpy as np
import pytest
from prerequisites import import_required
from stored_check import stored_checks

from pytest_infer.measure.pairing import Pairing
from pytest_infer.verdicts import intervals, stored
from pytest_infer.verdicts.intervals import Pair

NOISES = {
    "a bias per load": lambda rng, index: rng.gauss(0, 0.02),
    "heavy tails": lambda rng, index: 0.007 * math.tan(math.pi * (rng.random() - 0.5)),
    "bursts": lambda rng, index: rng.gauss(0, 0.1 if index // 4 % 5 == 0 else 0.01),
}


def verdicts(noise, slowdown, runs, budget_pairs=200):
    rng = random.Random(1)

    def pairs():
        start = rng.randrange(20)
        for index in range(1, budget_pairs + 1):
            yield Pair({"qps": math.log1p(slowdown) + noise(rng, start + index)}, index / budget_pairs)

    return Counter(intervals.settle(pairs(), {"qps": 0.02})["qps"].verdict for _ in range(runs))


@pytest.mark.parametrize("noise", NOISES.values(), ids=NOISES)
def test_a_suite_of_a_thousand_unchanged_cases_stays_green(noise):
    seen = verdicts(noise, 0, 1000)
    assert seen["regressed"] == 0
    assert seen["ok"] >= 990


@pytest.mark.parametrize("noise", NOISES.values(), ids=NOISES)
def test_five_percent_slower_is_red(noise):
    assert verdicts(noise, 0.05, 300)["regressed"] >= 297


def test_a_slowdown_right_at_the_tolerance_is_seldom_red():
    assert verdicts(NOISES["a bias per load"], 0.02, 600)["regressed"] <= 6


def test_a_slow_model_with_few_pairs_can_still_go_red():
    assert verdicts(NOISES["a bias per load"], 0.5, 100, budget_pairs=6)["regressed"] == 100


def test_a_slowdown_that_fresh_pairs_do_not_confirm_is_not_red():
    pairs = (Pair({"qps": (0.2 if index < 6 else 0) + index * 1e-4}, 0) for index in range(12))
    assert intervals.settle(pairs, {"qps": 0.02})["qps"].verdict == "ok"


@pytest.mark.parametrize("count", [3, 4, 5, 6, 7, 12, 25, 96])
def test_the_interval_is_yuens(count):
    stats = import_required("scipy.stats")
    values = np.random.default_rng(count).normal(size=count)
    cut = int(count * 0.2)
    kept = count - 2 * cut
    winsorized = np.clip(values, np.sort(values)[cut], np.sort(values)[-cut - 1])
    reach = stats.t.ppf(0.99, kept - 1) * math.sqrt(winsorized.var(ddof=1) * (count - 1) / kept / (kept - 1))
    seen = intervals.interval(values.tolist())
    assert math.log(seen.ratio) == pytest.approx(stats.trim_mean(values, 0.2))
    assert math.log(seen.high / seen.ratio) == pytest.approx(reach)


class Machine:
    """Its speed swings by 30% over seconds, neighbours take slices of it, and a second runner pays extra."""

    def __init__(self, seed):
        self.rng, self.now_s = random.Random(seed), seed * 1.7

    def loader(self, call_s, stall_every=None):
        return lambda: Engine(self, call_s * self.rng.lognormvariate(0, 0.01), stall_every)


class Engine:
    self_timed = False

    def __init__(self, machine, call_s, stall_every):
        self.machine, self.call_s, self.stall_every, self.calls = machine, call_s, stall_every, 0

    def time_net(self, calls, only):
        machine, latencies_s = self.machine, []
        for _ in range(calls):
            self.calls += 1
            latency_s = self.call_s * (1 + only) * (1.15 + 0.15 * math.sin(machine.now_s))
            latency_s *= 1 if latencies_s else 1.5
            latency_s += 0.002 * (machine.rng.random() < 0.05)
            latency_s += 0.01 * (self.stall_every is not None and self.calls % self.stall_every == 0)
            latencies_s.append(latency_s)
            machine.now_s += latency_s
        return [round(latency_s * 1e9) for latency_s in latencies_s]

    def suspend(self):
        pass

    close = suspend


def reds(call_s, stall_every=None, batches=1):
    counts = Counter()
    for seed in range(15):
        machine = Machine(seed)
        loads = (machine.loader(call_s, stall_every), machine.loader(0.001))
        pairing = Pairing(loads, batches, 60, lambda machine=machine: machine.now_s)
        findings = intervals.settle((Pair(*pair) for pair in pairing.pairs()), {"qps": 0.02, "p99_ms": 0.5})
        counts.update(metric for metric, finding in findings.items() if finding.verdict == "regressed")
    return counts


@pytest.mark.parametrize("batches", [1, 3])
def test_drift_and_unequal_batches_do_not_turn_the_same_model_red(batches):
    assert reds(0.001, batches=batches) == {}


def test_through_drift_a_slowdown_shows_in_qps_and_a_stall_in_the_tail():
    assert reds(0.00105) == {"qps": 15}
    assert reds(0.001, stall_every=20) == {"p99_ms": 15}


def test_the_stored_tolerance_starts_wide_and_follows_the_spread_within_bounds():
    assert stored.default_tolerance([100]) == 0.5
    assert stored.default_tolerance([100, 101, 99, 100, 102]) == 0.3
    assert 0.3 < stored.default_tolerance([100, 110, 90, 108, 92]) < 0.5
    assert stored.default_tolerance([100, 30, 200, 50, 100]) == 0.75


def test_a_model_too_slow_for_the_budget_gets_spare_pairs_to_confirm_in():
    machine = Machine(1)
    pairing = Pairing((machine.loader(8), machine.loader(2)), 1, 60, lambda: machine.now_s)
    pairs = (Pair(*pair) for pair in pairing.pairs(spare=intervals.MIN_PAIRS))
    assert intervals.settle(pairs, {"qps": 0.05})["qps"].verdict == "regressed"


@pytest.mark.parametrize(
    ("today", "verdict"),
    [
        ({"qps": 600, "min_ms": 1.65, "relative_time": 20.5}, "inconclusive"),
        ({"qps": 600, "min_ms": 1.65, "relative_time": 33}, "regressed"),
        ({"qps": 600, "min_ms": 1.65}, "regressed"),
        ({"qps": 1100, "min_ms": 0.9, "relative_time": 33}, "ok"),
    ],
)
def test_a_core_that_is_slow_today_is_not_a_slow_model(today, verdict):
    saved = {"qps": 1000, "min_ms": 1, "relative_time": 20}
    assert stored_checks(today, saved, 0.5)[0].verdict == verdict
