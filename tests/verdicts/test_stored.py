"""The stored check, on values."""

import pytest
from stored_check import stored_checks

from pytest_infer.verdicts import stored


def test_the_stored_tolerance_starts_wide_and_follows_the_spread_within_bounds():
    assert stored.default_tolerance([100]) == 0.5
    assert stored.default_tolerance([100, 101, 99, 100, 102]) == 0.3
    assert 0.3 < stored.default_tolerance([100, 110, 90, 108, 92]) < 0.5
    assert stored.default_tolerance([100, 30, 200, 50, 100]) == 0.75


@pytest.mark.parametrize(
    ("today", "verdict"),
    [
        ({"qps": 600, "min_ms": 1.65, "relative_time": 20.5}, "inconclusive"),
        ({"qps": 600, "min_ms": 1.65, "relative_time": 33}, "regressed"),
        ({"qps": 700, "min_ms": 1.55, "relative_time": 20.5}, "ok"),
        ({"qps": 600, "min_ms": 1.65}, "regressed"),
        ({"qps": 1100, "min_ms": 0.9, "relative_time": 33}, "ok"),
    ],
)
def test_a_core_that_is_slow_today_is_not_a_slow_model(today, verdict):
    saved = {"qps": 1000, "min_ms": 1, "relative_time": 20}
    assert stored_checks(today, saved, 0.5)[0].verdict == verdict


@pytest.mark.parametrize(
    ("qps", "doubt"),
    [
        (800, "a call, relative to the core's speed, got much slower, and the fastest call did not"),
        (550, "the fastest call did not slow by as much"),
    ],
)
def test_a_yardstick_that_is_fast_today_is_not_a_slow_model(qps, doubt):
    saved = {"qps": 1000, "min_ms": 1, "relative_time": 20}
    check = stored_checks({"qps": qps, "min_ms": 1.05, "relative_time": 45}, saved, 0.5)[0]
    assert check.verdict == "inconclusive"
    assert check.message.endswith(doubt)
