"""What fails for want of evidence, and what the user asked for and so passes."""

from dataclasses import replace

import onnx_models
import pytest
from pull_requests import classifier, one_hot

from pytest_infer import Infer, LimitBreached, Regressed, Unjudged
from pytest_infer.settings import tolerances
from pytest_infer.verdicts.acceptance import Acceptances
from pytest_infer.verdicts.tolerances import Tolerances


@pytest.fixture
def scored(case):
    classifier(case.model)
    one_hot(case.folder / "data.npz")
    case.body, case.dataset = lambda infer: infer.accuracy("top1"), "data.npz"
    return case


def accept(case, baseline):
    """Commits the line that the case prints, and runs it again."""
    baseline.acceptances = Acceptances.in_messages("")
    baseline.acceptances = Acceptances.in_messages(case.run(baseline).result.to_accept)
    return case.run(baseline)


@pytest.mark.parametrize(
    "body",
    [
        lambda infer: infer.accuracy("f1_macro"),
        lambda infer: infer.accuracy("top1", label="other"),
        lambda infer: infer.record("top1", 0.1, better="neither"),
        lambda infer: None,
    ],
)
def test_a_score_that_is_no_longer_gated_fails_until_a_commit_accepts_that(scored, body):
    baseline = scored.save()
    scored.body = body
    failure = scored.run(baseline).failure
    assert (type(failure), str(failure).startswith("the baseline has top1, and this run did")) == (
        Unjudged,
        True,
    )
    assert baseline.advance(accept(scored, baseline)).passed
    baseline.acceptances = None
    assert scored.run(baseline).passed


def test_turning_a_scores_direction_round_does_not_make_a_loss_a_gain(scored):
    scored.body = lambda infer: infer.record("quality", 0.9)
    baseline = scored.save()
    scored.body = lambda infer: infer.record("quality", 0.1, better="lower")
    assert isinstance(scored.run(baseline).failure, Unjudged)


def test_a_speed_fails_only_if_neither_check_could_judge_it(case):
    case.clocked(1)
    baseline = case.save()
    machine = baseline.entry.machine
    baseline.edit(machine=machine | {"cpu": "a laptop's"})
    assert case.run(baseline, strict=True).verdicts["qps", "paired"] == "ok"
    case.clocked(1.001)
    assert case.run(baseline, strict=True).passed
    baseline.models = None
    assert isinstance(case.run(baseline).failure, Unjudged)
    baseline.edit(machine=machine)
    assert case.run(baseline, strict=True).passed


@pytest.mark.parametrize("ms", [1.3, 4])
def test_one_commit_accepts_a_slowdown_and_the_main_branch_takes_it_in(case, ms):
    case.clocked(1)
    baseline = case.save()
    case.clocked(ms)
    assert baseline.advance(accept(case, baseline)).passed
    assert baseline.entry.metrics["qps"] == pytest.approx(1000 / ms, rel=1e-4)
    baseline.acceptances = None
    assert case.run(baseline).passed


def test_accepting_what_could_not_be_judged_accepts_no_regression(scored):
    baseline = scored.save()
    baseline.acceptances = Acceptances.in_messages("Infer-Accept: top1=unjudged case=missing t.py::test")
    classifier(scored.model, ruined=True)
    assert type(scored.run(baseline).failure) is Regressed


def test_a_failure_is_of_each_of_its_kinds(scored):
    baseline = scored.save()
    scored.body, scored.limits = lambda infer: infer.accuracy("f1_macro"), {"max_f1_macro": 0.5}
    failure = scored.run(baseline).failure
    assert [isinstance(failure, kind) for kind in (LimitBreached, Unjudged, Regressed)] == [True, True, False]


@pytest.mark.parametrize("limit", ["min_cosine", "max_top1_drop"])
def test_a_limit_on_a_model_that_is_its_own_reference_fails(scored, limit):
    scored.body, scored.limits = lambda infer: (infer.accuracy(), infer.agreement()), {limit: 0.5}
    failure = scored.run().failure
    assert (type(failure), "this case is its own reference" in str(failure)) == (Unjudged, True)


def test_the_stricter_of_the_two_sides_tolerances_applies(case):
    def body(infer):
        infer.benchmark()
        infer.record("quality", quality)

    case.clocked(1)
    case.body, quality = body, 0.9
    baseline = case.save()
    case.clocked(1.2)
    quality, loose = 0.7, {"qps": "50%", "quality": 0.3}
    assert case.run(baseline, loose).passed
    baseline.is_stored, baseline.tolerances = False, Tolerances()
    run = case.run(baseline, loose, tolerance=0.5, accuracy_tolerance=0.3)
    assert (run.verdicts["qps", "paired"], run.verdicts["quality", "stored"]) == ("regressed", "regressed")
    assert "A change does not set its own bar" in run.text
    baseline.tolerances = replace(baseline.tolerances, by_metric=tolerances(loose))
    assert case.run(baseline, loose).passed
    assert not case.run(baseline).passed
    assert accept(case, baseline).passed


def test_small_growths_of_a_model_file_add_up(case):
    case.body, passed = Infer.agreement, []
    onnx_models.mlp(case.model, hidden=40_000)
    baseline = case.save()
    for hidden in (48_000, 56_000):
        onnx_models.mlp(case.model, hidden=hidden)
        passed.append(baseline.advance(case.run(baseline)).passed)
    assert passed == [True, False]


FIXED = """
    pytestmark = pytest.mark.infer(model="net.onnx", dataset="data.npz")

    @pytest.mark.infer(batches=[4, 8])
    def test_none_runs(infer):
        infer.accuracy()

    @pytest.mark.infer(batches=[1, 8])
    @pytest.mark.infer_limits(batch=8, min_top1=0.95)
    def test_limit(infer):
        infer.accuracy()

    @pytest.mark.infer(batches=[1, 8], precisions=["fp32", "int8"])
    @pytest.mark.infer_limits(min_cosine=0.9)
    def test_some_run(infer):
        infer.agreement()

    @pytest.mark.infer(backends=["tensorrt"], precisions=["fp32"])
    @pytest.mark.infer_limits(min_qps=1)
    def test_reads_a_timing(infer):
        assert infer.benchmark().qps
"""


def test_a_test_or_a_limit_whose_cases_all_skip_as_unsupported_fails_the_run(laptop, workers):
    classifier(laptop.path / "net.onnx", batch=1)
    one_hot(laptop.path / "data.npz")
    laptop.test(FIXED)
    run = laptop.run("--infer-missing=emulate", "--infer-report=page.md", workers)
    run.assert_outcomes(passed=3, skipped=6)
    assert (run.ret, "infer: Failed: 3 of 9 cases passed (1 emulated), 2 unjudged" in run.text) == (1, True)
    for text in (run.text, (laptop.path / "page.md").read_text().replace("`", "")):
        assert "test_none_runs measured nothing, since each of its selected cases skipped. net has" in text
        assert "was never judged, since each selected case that it covers skipped" in text
    selection = ["-k", "some_run or timing or (limit and b1)", "--infer-precisions=fp32"]
    assert laptop.run("--infer-missing=skip", *selection, workers).ret == 0
