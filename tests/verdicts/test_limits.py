import pytest

from pytest_infer.errors import InputError
from pytest_infer.verdicts.limits import Limit, LimitSet, judge, unmeasured

CASE = {"backend": "cpu", "precision": "int8", "batch": 4, "model": "Net", "target": None}


@pytest.mark.parametrize(
    ("selectors", "covered"),
    [
        ({}, True),
        ({"backend": "CPU", "batch": [4, 8], "precision": ("int8", "fp16"), "model": "Net"}, True),
        ({"backend": "cpu", "batch": 8}, False),
        ({"model": ["Net2"]}, False),
        ({"target": "orin"}, False),
    ],
)
def test_a_limit_covers_the_cases_that_match_every_selector(selectors, covered):
    assert LimitSet.parse({"min_qps": 1, **selectors}).covers(CASE) is covered


@pytest.mark.parametrize("value", [True, "0.5", None, float("inf"), [1]])
def test_a_limit_must_be_a_finite_number(value):
    with pytest.raises(InputError, match="give a finite number"):
        LimitSet.parse({"min_qps": value})


@pytest.mark.parametrize(("bound", "beyond"), [("min", 0.7599999), ("max", 0.7600001)])
def test_the_limit_itself_holds_and_a_hair_beyond_shows_its_digits(bound, beyond):
    limit = Limit(bound, "top1", 0.76)
    assert judge(limit, 0.76).verdict == "ok"
    assert judge(limit, beyond).verdict == "breached"
    assert f"top1 is {beyond}," in judge(limit, beyond).message


@pytest.mark.parametrize(
    ("metric", "measured", "advice"),
    [
        ("top1", ["qps"], "Call infer.accuracy()"),
        ("p99_ms", ["top1", "build_ms"], "Call infer.benchmark()"),
        ("top1_agreement", ["top1"], "Call infer.agreement()"),
        ("qsp", ["qps"], "Did you mean 'qps'?"),
        ("size", [], "measured nothing"),
    ],
)
def test_an_unmeasured_limit_says_how_to_measure_it(metric, measured, advice):
    check = unmeasured(Limit("min", metric, 1), measured)
    assert check.verdict == "breached"
    assert advice in check.message


def test_limits_decide_the_outcome(suite, workers):
    suite.test("""
        pytestmark = pytest.mark.infer_limits(min_score=1)
        limits = pytest.mark.infer_limits

        @limits(max_size=2)
        @limits(max_cost=3)
        def test_together(infer):
            for name, value in [("score", 0), ("size", 5), ("cost", 7)]:
                infer.record(name, value)

        def test_unmeasured(infer): pass

        def test_own_failure(infer): assert 1 == 2

        @pytest.mark.parametrize("x", [1, pytest.param(2, marks=limits(min_score=9))])
        def test_param(infer, x): infer.record("score", 5)

        @pytest.mark.infer(model="m.onnx", batches=[1, 2])
        @limits(batch=2, target="lab", min_score=9)
        @limits(backend="dla", min_score=9)
        def test_selected(infer): infer.record("score", 5)

        @pytest.mark.xfail(raises=LimitBreached, strict=True)
        def test_known(infer): infer.record("score", 0)

        @pytest.mark.xfail(raises=EngineError)
        def test_other_failure(infer): infer.record("score", 0)
    """)
    run = suite.run(workers, "--infer-target=lab")
    run.assert_outcomes(passed=2, failed=6, xfailed=1)
    assert {name: row["outcome"] for name, row in run.rows.items() if row["outcome"] != "failed"} == {
        "test_param[1]": "passed",
        "test_selected[cpu-fp32-b1]": "passed",
        "test_known": "xfailed",
    }
    assert sorted(run.rows["test_together"]["message"].splitlines()[:-1]) == [
        "cost is 7, above the limit max_cost=3",
        "score is 0, below the limit min_score=1",
        "size is 5, above the limit max_size=2",
    ]
    assert "score was never measured" in run.rows["test_unmeasured"]["message"]
    assert run.rows["test_own_failure"]["checks"] == []
    assert run.text.count("limit covered no case") == 1
    assert "that ran: infer_limits(backend=dla, min_score=9) on test_model.py::test_selected" in run.text


def test_a_breach_stops_at_x_and_is_rerun_by_lf(suite):
    suite.test("""
        @pytest.mark.infer(model="m.onnx", batches=[1, 2, 3])
        @pytest.mark.infer_limits(batch=2, min_score=9)
        def test_it(infer): infer.record("score", 5)
    """)
    suite.run("-x").assert_outcomes(passed=1, failed=1)
    assert list(suite.run("--lf").rows) == ["test_it[cpu-fp32-b2]"]


def test_an_inconclusive_limit_is_counted_and_fails_only_when_strict(suite):
    # At 5 ms or more a call, the time allowed cannot hold the calls that p99 needs.
    suite.write("m.py", "import time\ndef load(case): return lambda inputs: time.sleep(0.005) or {'y': [1]}")
    suite.test("""
        @pytest.mark.infer(model="m.py", max_duration=0.2)
        @pytest.mark.infer_limits(max_p99_ms=1e6)
        def test_it(infer): infer.benchmark()
    """)
    lenient, strict = suite.run(), suite.run("--infer-strict")
    lenient.assert_outcomes(passed=1)
    assert "checks: 1 inconclusive" in lenient.text
    strict.assert_outcomes(failed=1)
    assert "--infer-strict fails this" in strict.text
