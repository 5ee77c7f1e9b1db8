"""Which checks a benchmark gets, and what they say, against a fake baseline on a fake clock."""

import numpy as np
import pytest

from pytest_infer import Dataset

PAIRED, STORED = ("qps", "paired"), ("qps", "stored")


@pytest.fixture
def baseline(case):
    case.clocked(1)
    return case.save()


def test_a_machine_that_is_26_percent_slower_fails_nothing(case, baseline, monkeypatch):
    case.clocked(1, noise=0.005)
    monkeypatch.setenv("FAKE_SLOWNESS", "1.26")
    assert set(case.run(baseline, strict=True).verdicts.values()) == {"ok"}


def test_the_stored_check_sees_what_slows_both_sides_unless_the_machine_is_busy(case, baseline, monkeypatch):
    monkeypatch.setenv("FAKE_SLOWNESS", "2")
    run = case.run(baseline)
    assert not run.passed
    assert "qps regressed: 500.0 against the stored 1000" in run.text
    assert "on each of 3 loads" in run.text
    assert case.run(baseline, stored_tolerance=1.5).passed
    monkeypatch.setenv("FAKE_CPU_WAIT", "0.5")
    run = case.run(baseline)
    assert (run.passed, run.verdicts[STORED]) == (True, "inconclusive")
    assert "waited for its cores 50% of the time" in run.text


def test_what_slows_both_sides_of_a_baseline_that_runs_now_is_not_the_changes_fault(
    case, baseline, monkeypatch
):
    baseline.is_stored = False
    case.clocked(1, noise=0.005)
    monkeypatch.setenv("FAKE_SLOWNESS", "2")
    run = case.run(baseline)
    assert (run.passed, run.verdicts[PAIRED], STORED in run.verdicts) == (True, "ok", False)


def test_noise_is_reported_apart_from_a_regression_and_only_strict_fails_it(case, baseline):
    case.clocked(1, noise=0.2)
    run = case.run(baseline, max_duration_s=0.001)
    assert (run.passed, run.verdicts[PAIRED]) == (True, "inconclusive")
    assert "The smallest change that could have failed is -" in run.text
    assert "--infer-strict fails this" in str(case.run(baseline, max_duration_s=0.001, strict=True).failure)


def test_small_slowdowns_that_are_each_saved_add_up_to_red(case, baseline):
    passed = []
    for step in range(1, 4):
        case.clocked(1.02**step if step < 3 else 1.08)
        passed.append(baseline.advance(case.run(baseline, max_duration_s=0.5)).passed)
    assert passed == [True, True, False]
    assert baseline.entry.metrics["qps"] == 1000
    assert baseline.entry.timings[""].history == pytest.approx([1000, 1000 / 1.02, 1000 / 1.02**2], rel=1e-4)
    assert case.run(case.save()).passed


def test_the_baselines_options_are_timed_against_the_candidates(case, baseline):
    case.options = {"cost": 1.2}
    assert case.run(baseline).verdicts[PAIRED] == "regressed"


def test_on_another_machine_pairing_still_judges_and_the_fields_are_named(case, baseline):
    baseline.edit(machine=baseline.entry.machine | {"cpu": "Xeon 8375C"})
    case.clocked(1.1)
    run = case.run(baseline)
    assert (run.verdicts[STORED], run.verdicts[PAIRED]) == ("unjudged", "regressed")
    assert "and was Xeon 8375C" in run.text


def test_a_new_runtime_that_no_check_could_judge_fails(case, baseline, monkeypatch):
    monkeypatch.setenv("FAKE_RUNTIME", "2.0")
    assert case.run(baseline).passed
    baseline.edit(machine=baseline.entry.machine | {"cpu": "another"})
    expected = "(fake is 2.0 and was 1.0), and no check could judge that. Give --infer-baseline-python"
    assert expected in str(case.run(baseline).failure)


def test_only_a_baseline_that_judges_later_changes_can_be_stale(case, baseline):
    case.clocked(0.5)
    assert "the baseline is stale" in case.run(baseline).text
    baseline.is_stored = False
    run = case.run(baseline)
    assert (run.verdicts[PAIRED], "stale" in run.text) == ("improved", False)


def test_the_baseline_is_prepared_once_before_the_first_measurement_that_is_judged(case, baseline):
    def body(infer):
        infer.run(np.ones(1))
        assert baseline.prepared == 0
        infer.benchmark()
        infer.benchmark(label="again")

    case.body = body
    assert case.run(baseline).verdicts["again_qps", "stored"] == "new"
    assert baseline.prepared == 1


def resized_to(length):
    return Dataset.from_samples([(1, 0), (2, 0)], preprocess=lambda _: np.ones(length, "f"))


def texts_of(length):
    return Dataset.from_samples([(length, 0)] * 2, preprocess=lambda size: np.ones(size, "f"))


def test_inputs_that_preprocess_made_larger_are_a_regression(case):
    case.clocked(0, ms_per_value=0.25)
    case.dataset = resized_to(4)
    baseline = case.save()
    case.dataset = resized_to(5)
    assert "The inputs grew from 1x4 to 1x5." in str(case.run(baseline).failure)


def test_inputs_that_the_models_own_shapes_made_larger_are_a_regression(case):
    case.clocked(0, ms_per_value=0.25, length=4)
    baseline = case.save()
    case.clocked(0, ms_per_value=0.25, length=5)
    assert "The inputs grew from 1x4 to 1x5." in str(case.run(baseline).failure)


def test_a_baseline_that_has_inputs_of_its_own_is_timed_on_those(case):
    case.clocked(0, ms_per_value=0.25)
    case.dataset = texts_of(5)
    baseline = case.save()
    baseline.inputs = [{"input": np.ones((1, 4), "f")}] * 2
    assert "The inputs grew from 1x4 to 1x5." in str(case.run(baseline).failure)


def test_other_data_is_no_regression_and_the_main_branch_renews_its_timings(case):
    case.clocked(0, ms_per_value=0.25)
    case.dataset = texts_of(4)
    baseline = case.save()
    case.dataset = texts_of(40)
    assert baseline.advance(case.run(baseline)).passed
    assert case.run(baseline, strict=True).passed
