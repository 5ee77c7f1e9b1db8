"""Memory, leaks and load times against stored ones, on plain values."""

import pytest
from result_rows import result_of

from pytest_infer import settings
from pytest_infer.results.measurement import Timings
from pytest_infer.verdicts import resources
from pytest_infer.verdicts.tolerances import Tolerances

USUAL = {"peak_rss_mb": 100, "rss_growth_mb": 0, "load_ms": 500, "first_ms": 5, "calls": 1000}


def red(*loads, saved=None, own=None, machine=None):
    today, entry = result_of(id="", machine=machine or {}), result_of(id="", metrics=USUAL | (saved or {}))
    measured = [Timings(operation="benchmark", metrics=USUAL | load) for load in loads]
    checks = resources.checks(measured, today, entry, Tolerances(by_metric=settings.tolerances(own or {})))
    return [check.metric for check in checks if check.verdict == "regressed"]


@pytest.mark.parametrize(
    ("today", "expected"),
    [
        ({"peak_rss_mb": 200}, ["peak_rss_mb"]),
        ({"peak_rss_mb": 160}, []),
        ({"load_ms": 1000}, ["load_ms"]),
        ({"load_ms": 850}, []),
        ({"first_ms": 50}, []),
        ({"first_ms": 500}, ["first_ms"]),
        ({"rss_growth_mb": 100, "peak_rss_mb": 200}, ["rss_growth_mb"]),
        ({"rss_growth_mb": 2, "calls": 20}, ["rss_growth_mb"]),
        ({"rss_growth_mb": 3, "calls": 100_000}, []),
    ],
)
def test_a_doubling_that_matters_is_red(today, expected):
    assert red(today) == expected


def test_one_good_load_clears_a_suspicion():
    assert red({"load_ms": 2000}, {"load_ms": 600}, {"load_ms": 2000}) == []


def test_a_known_leak_that_ran_for_longer_is_not_new():
    longer = {"rss_growth_mb": 500, "peak_rss_mb": 600, "calls": 5000}
    assert red(longer, saved={"rss_growth_mb": 100, "peak_rss_mb": 200}) == []


def test_another_machine_is_judged_on_memory_alone():
    assert red({"load_ms": 5000, "peak_rss_mb": 170}, machine={"cpu": "other"}) == []
    assert red({"peak_rss_mb": 300}, machine={"cpu": "other"}) == ["peak_rss_mb"]


def test_a_resources_own_tolerance_replaces_its_default():
    assert red({"peak_rss_mb": 125, "load_ms": 1400}, own={"peak_rss_mb": "20%", "load_ms": 1000}) == [
        "peak_rss_mb"
    ]


@pytest.mark.parametrize(
    ("before", "now", "own", "verdict"),
    [
        (10, 30, {}, "regressed"),
        (10, 12.9, {}, "ok"),
        (0.2, 1.1, {}, "ok"),
        (0.2, 1.3, {}, "regressed"),
        (10, 11, {"model_mb": "5%"}, "regressed"),
        (10, 30, {"model_mb": 25}, "ok"),
    ],
)
def test_a_model_file_fails_when_it_grows_by_30_percent_and_a_megabyte(before, now, own, verdict):
    candidate, saved = (result_of(metrics={"model_mb": value}) for value in (now, before))
    (check,) = resources.model_size(candidate, saved, Tolerances(by_metric=settings.tolerances(own)))
    assert (check.verdict, check.change) == (verdict, pytest.approx(now / before - 1))
    assert resources.moved(check) == (now > 1.1 * before)


@pytest.mark.parametrize(
    ("load_ms", "import_ms", "saved", "expected"),
    [
        (5500, 5000, {"load_ms": 2500, "import_ms": 2000}, ["load_ms"]),
        (3500, 2000, {"load_ms": 2500, "import_ms": 2000}, ["load_ms"]),
        (3000, 2500, {"load_ms": 2500, "import_ms": 2000}, []),
        (2500, 2000, {"load_ms": 500}, []),
    ],
)
def test_a_load_is_judged_with_its_imports_and_without(load_ms, import_ms, saved, expected):
    assert red({"load_ms": load_ms, "import_ms": import_ms}, saved=saved) == expected
