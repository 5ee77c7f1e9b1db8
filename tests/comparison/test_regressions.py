"""The gate on speed, through the plugin, on a fake clock."""

import shutil
from xml.etree import ElementTree

import pytest

PAIRED, STORED = ("qps", "paired"), ("qps", "stored")


def test_each_kind_of_change_gets_its_verdict(clocked, workers):
    clocked.models(same=1, equal=1, slower=1, stalling=1, rare=0.01, faster=1, gone=1, lost=1)
    clocked.save(workers).assert_outcomes(passed=8)
    clocked.models(
        same=1,
        equal={"ms": 1, "noise": 0.005},
        slower=1.1,
        stalling={"ms": 1, "stall_every": 70, "stall_ms": 3},
        rare={"ms": 0.01, "stall_every": 500, "stall_ms": 20},
        faster=0.5,
        added=1,
    )
    run = clocked.check(workers, "--junitxml=junit.xml")
    run.assert_outcomes(passed=4, failed=3)
    assert {name: checks.get(PAIRED) for name, checks in run.verdicts.items()} == {
        "same": None,
        "equal": "ok",
        "slower": "regressed",
        "stalling": "ok",
        "rare": "ok",
        "faster": "improved",
        "added": None,
    }
    assert run.verdicts["stalling"]["p99_ms", "paired"] == "regressed"
    assert run.verdicts["rare"]["mean_ms", "paired"] == "regressed"
    assert run.verdicts["same"][STORED] == "ok"
    # Either of two entries could be its predecessor, so neither is.
    assert run.verdicts["added"] == {STORED: "new"}
    assert [entry["model"] for entry in run.missing] == ["gone", "lost"]
    assert "qps regressed: -9.1% against the baseline, and -4.8% is allowed" in run.text
    assert "the baseline is stale" in run.text
    run.stdout.re_match_lines([r".* qps +paired +-9\.1% +-4\.8% +-10\.\.-7\.9% +±1\.2% +REGRESSED"])
    run.stdout.re_match_lines(
        [r".* p99_ms +paired +\S+ +\+50% +1 in 3\d\d +ok", "resolved: the smallest change.*"]
    )
    assert ElementTree.parse(clocked.suite.path / "junit.xml").find("testsuite").get("failures") == "3"


def test_a_marker_overrides_the_tolerance_and_a_flag_overrides_both(clocked):
    clocked.models(model=1)
    clocked.save()
    clocked.models("tolerance='20%'", model=1.1)
    clocked.check("-o", "infer_tolerance=1%").assert_outcomes(passed=1)
    run = clocked.check("--infer-tolerance=0.02")
    assert "and -2.0% is allowed (tolerance 2%)" in run.text


def test_a_gain_replaces_the_entry_and_its_model(clocked):
    clocked.models(model=1)
    clocked.save()
    clocked.models(model=0.8)
    clocked.check("--infer-save-baseline=base")
    entry = clocked.entries()["model"]
    assert entry["metrics"]["qps"] == 1250
    assert [path.name for path in (clocked.baseline / "models").iterdir()] == [entry["model_sha256"]]


def test_a_failing_case_keeps_its_old_entry_in_another_folder(clocked):
    clocked.models(model=1, other=1)
    clocked.save()
    clocked.models(model=1.2, other=1)
    clocked.check("--infer-save-baseline=next").assert_outcomes(passed=1, failed=1)
    assert clocked.run("--infer-baseline=next").verdicts["model"][PAIRED] == "regressed"


def test_a_baseline_without_its_models_or_a_report_gives_stored_checks(clocked):
    clocked.models(model=1)
    clocked.save("--infer-report=report.json")
    shutil.rmtree(clocked.baseline / "models")
    clocked.models(model={"ms": 2, "stall_every": 20, "stall_ms": 3})
    for baseline in ("base", "report.json"):
        verdicts = clocked.run(f"--infer-baseline={baseline}").verdicts["model"]
        assert (verdicts[STORED], verdicts[PAIRED]) == ("regressed", "unjudged")
        assert verdicts["p99_ms", "stored"] == "regressed"


def test_engines_that_do_not_fit_together_take_turns(clocked):
    clocked.models(model={"ms": 1, "hog": True})
    clocked.save()
    clocked.models(model={"ms": 1.2, "hog": True})
    run = clocked.check()
    assert run.verdicts["model"][PAIRED] == "regressed"
    assert "their loads alternated" in run.text


def test_compare_gives_the_speed_up_over_a_variant(clocked):
    clocked.models(model=1, large=3)
    clocked.suite.test("""
        pytestmark = pytest.mark.infer(model="model.json", precisions=["int8"])

        @pytest.mark.infer_limits(min_speedup=1.5)
        def test_pays_off(infer):
            gain = infer.compare(precision="fp32")
            assert gain.speedup_low <= gain.speedup <= gain.speedup_high
            assert gain.speedup == pytest.approx(2)
            assert infer.compare("large.json", label="large").speedup == pytest.approx(3)
            assert infer.compare(options={"cost": 4}, label="option").speedup == pytest.approx(4)

        @pytest.mark.xfail(raises=LimitBreached, strict=True)
        @pytest.mark.infer_limits(min_speedup=2.5)
        def test_not_enough(infer):
            infer.compare(precision="fp32")

        def test_no_variant(infer):
            with pytest.raises(InputError, match="needs a variant"):
                infer.compare()
            with pytest.raises(InputError, match="has no fp16"):
                infer.compare(precision="fp16")
    """)
    clocked.run().assert_outcomes(passed=2, xfailed=1)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--infer-save-baseline=base", "--infer-target=typo"], "matches no case"),
        (["--infer-report=base/results.json"], "would overwrite the baseline"),
        (["--infer-option=cpuu:cost=2"], "Did you mean 'cpu'"),
        (["--infer-precisions=fp16"], "No selected test runs on backend"),
    ],
)
def test_a_run_that_would_judge_nothing_is_an_error(clocked, arguments, cause):
    clocked.models(model=1)
    clocked.save()
    before = clocked.entries()
    run = clocked.check(*arguments)
    assert (run.ret, cause in run.text) == (4, True)
    assert clocked.entries() == before
