"""Scores and recorded metrics against stored ones, on plain values."""

import random

import pytest
from result_rows import result_of

from pytest_infer import InputError
from pytest_infer import settings as options
from pytest_infer.results.measurement import Score, ScoredOn
from pytest_infer.verdicts.directions import direction
from pytest_infer.verdicts.limits import LimitSet
from pytest_infer.verdicts.scores import checks as scores
from pytest_infer.verdicts.tolerances import Tolerances, require_sensible


def row(metric, value, better, samples):
    behind = {metric: {"samples": samples}} if samples else {}
    directions = {metric: better} | ({"cosine": "higher"} if metric == "sqnr_db" else {})
    return result_of(id="", metrics=dict.fromkeys(directions, value), better=directions, scored_on=behind)


def check(metric, before, value, better="higher", samples=None, own=None, **tolerances):
    tolerances = Tolerances(by_metric=options.tolerances(own or {}), **tolerances)
    return stored_check(metric, *(row(metric, v, better, samples) for v in (value, before)), tolerances)


def stored_check(metric, candidate, saved, tolerances):
    return scores.check_stored(metric, candidate, saved, saved.scores[metric], tolerances, same_data=True)


@pytest.mark.parametrize(
    ("metric", "verdict"),
    [("top1", "ok"), ("val_f1", "ok"), ("cosine", "regressed"), ("map", "regressed"), ("ssim", "regressed")],
)
def test_one_sample_is_forgiven_only_in_a_counted_share(metric, verdict):
    assert check(metric, 1.0, 0.875, samples=8).verdict == verdict


def test_the_only_sample_is_not_forgiven():
    assert check("top1", 1.0, 0.0, samples=1).verdict == "regressed"


@pytest.mark.parametrize(
    ("metric", "better", "values"),
    [
        ("prepare_ms", "lower", {29: "ok", 31: "regressed", 13: "improved"}),
        ("export_s", "lower", {29: "ok", 31: "regressed"}),
        ("tokens_per_s", "higher", {14: "ok", 13: "regressed", 31: "improved"}),
        ("size_mb", "lower", {24: "ok", 26: "regressed"}),
        ("errors", "lower", {20: "ok", 20.5: "regressed", 19: "improved"}),
    ],
)
def test_a_recorded_timing_or_size_is_compared_relatively(metric, better, values):
    assert {value: check(metric, 20, value, better).verdict for value in values} == values


def test_the_accuracy_tolerance_neither_loosens_nor_tightens_a_timing():
    assert check("prepare_ms", 1, 2, "lower", accuracy=5).verdict == "regressed"
    assert check("prepare_ms", 100, 110, "lower", accuracy=0).verdict == "ok"
    assert check("prepare_ms", 1, 2, "lower", stored=1.5).verdict == "ok"


def test_a_score_is_no_timing_for_being_in_ms():
    assert check("onset_error_ms", 20, 22, "lower", samples=50).verdict == "regressed"


def test_a_metrics_own_tolerance_is_absolute_or_relative_and_loosens_no_other():
    own = {"wer": 0.01, "size_mb": "100%"}
    assert [check("wer", 0.1, value, "lower", own=own).verdict for value in (0.109, 0.112)] == [
        "ok",
        "regressed",
    ]
    assert [check("size_mb", 10, value, "lower", own=own).verdict for value in (19, 21)] == [
        "ok",
        "regressed",
    ]
    assert check("cer", 0.1, 0.105, "lower", own=own).verdict == "regressed"
    assert check("wer", 0.1, 0.112, "lower", own=own).passing == "0.012"


@pytest.mark.parametrize("loose", [{"accuracy": 1}, {"accuracy": 0.96}, {"own": {"top1": "100%"}}])
def test_a_tolerance_that_could_never_fail_fails(loose):
    failed = check("top1", 0.95, 0.95, samples=100, **loose)
    assert (failed.verdict, "would let it fall to 0" in failed.message) == ("regressed", True)


def test_a_tolerance_of_all_of_a_low_score_fails():
    assert check("map", 0.37, 0, own={"map": "100%"}).verdict == "regressed"
    assert check("map", 0.37, 0.3, own={"map": "50%"}).verdict == "ok"


def test_a_large_tolerance_suits_a_score_that_is_no_fraction():
    assert check("mae", 30, 31, "lower", samples=100, accuracy=2).verdict == "ok"
    assert check("top1", 0.002, 0.002, samples=1000, accuracy=0.005).verdict == "ok"


@pytest.mark.parametrize("own", [{"top1": 1}, {"qps": 0.1}, {"cold_qps": 5}])
def test_a_senseless_tolerance_is_refused(own):
    with pytest.raises(InputError, match="cannot give"):
        require_sensible(options.tolerances(own))


@pytest.mark.parametrize(
    ("before_db", "today_db", "verdict"),
    [(200, 120, "ok"), (45, 38, "ok"), (200, 20, "regressed"), (45, -6, "regressed"), (10, 45, "improved")],
)
def test_a_change_of_scale_is_a_regression_and_rounding_is_not(before_db, today_db, verdict):
    assert check("sqnr_db", before_db, today_db).verdict == verdict


@pytest.mark.parametrize(
    ("metric", "stated", "limits", "expected"),
    [
        ("p99_ms", None, {}, "lower"),
        ("mae", "higher", {}, "lower"),
        ("top1", "lower", {"max_top1": 1}, "higher"),
        ("mae", "neither", {}, "neither"),
        ("prepare_ms", None, {}, "lower"),
        ("headroom_ms", "higher", {}, "higher"),
        ("misses", None, {"max_misses": 1}, "lower"),
        ("drop_top1", None, {"max_drop_top1": 1}, "lower"),
        ("mean_output", None, {"min_mean_output": 0, "max_mean_output": 1}, "higher"),
        ("misses", None, {"max_other": 1}, "higher"),
    ],
)
def test_directions(metric, stated, limits, expected):
    parsed = LimitSet.parse(limits).limits if limits else ()
    assert direction("", metric, stated, parsed, recorded=True) == expected


def test_todays_direction_beats_the_baselines():
    today, saved = row("misses", 0.9, "lower", 10), row("misses", 0.1, "higher", 10)
    assert stored_check("misses", today, saved, Tolerances()).verdict == "regressed"


def test_a_stored_score_with_two_fingerprints_matches_an_older_one_and_a_new_one_is_exact():
    both = ScoredOn(dataset="new", alias="old", samples=4)
    assert both.is_same(ScoredOn(dataset="old", samples=4))
    assert ScoredOn(dataset="old", samples=4).is_same(both)
    assert not both.is_same(ScoredOn(dataset="reordered", alias="old", samples=4))
    assert not both.is_same(ScoredOn(dataset="new", samples=5))


@pytest.mark.parametrize(("drop", "fewest", "most"), [(0, 0, 1), (0.1, 990, 1000)])
def test_varying_answers_are_judged_against_their_spread(drop, fewest, most):
    rng, result, red = random.Random(0), row("ssim", 0.8, "higher", 500), 0
    for _ in range(1000):
        repeats = [rng.gauss(0.8 - drop, 0.008) for _ in range(10)]
        sides = Score(value=repeats[0]), Score(value=rng.gauss(0.8, 0.008))
        red += (
            scores.check("ssim", result, result, *sides, Tolerances(), repeats=repeats).verdict == "regressed"
        )
    assert fewest <= red <= most
