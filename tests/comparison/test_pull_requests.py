"""Ordinary pull requests against a baseline, with one real run for each outcome."""

import json

import pytest
from pull_requests import MAIN, PULL_REQUEST, classifier, one_hot


def accuracy_tests(**models):
    marker = "@pytest.mark.infer(model='{}.onnx', dataset='data.npz', batches=[2, 4])"
    return "".join(
        f"{marker.format(m)}\ndef {name}(infer):\n    infer.accuracy()\n" for name, m in models.items()
    )


@pytest.fixture
def saved(suite):
    for name in ("net", "other"):
        classifier(suite.path / f"{name}.onnx")
    one_hot(suite.path / "data.npz")
    suite.test(accuracy_tests(test_net="net"))
    suite.test(accuracy_tests(test_other="other"), "test_other.py")
    suite.run(*MAIN).assert_outcomes(passed=4)
    return suite


def entries(suite):
    return json.loads((suite.path / "base/results.json").read_text())["results"]


def verdicts(run, kind="stored"):
    return {
        name: {check["metric"]: check["verdict"] for check in row["checks"] if check["kind"] == kind}
        for name, row in run.rows.items()
    }


def test_a_renamed_model_and_test_are_compared_and_their_entries_move(saved, workers):
    saved.test(accuracy_tests(test_v2="net_v2"))
    classifier(saved.path / "net_v2.onnx", ruined=True)
    run = saved.run(*MAIN, workers)
    run.assert_outcomes(passed=2, failed=2)
    assert "compared with the baseline's entry test_model.py::test_net[cpu-fp32-b2] of model net" in run.text
    assert run.missing == []
    classifier(saved.path / "net_v2.onnx", scale=2)
    saved.run(*MAIN, workers).assert_outcomes(passed=4)
    assert sorted(entry["model"] for entry in entries(saved)) == ["net_v2", "net_v2", "other", "other"]


@pytest.mark.parametrize("saved_with_git", [True, False])
def test_a_copy_of_the_project_without_git_is_compared(suite, saved_with_git):
    suite.test(accuracy_tests(test_net="net"), "tests/test_model.py")
    classifier(suite.path / "tests/net.onnx")
    one_hot(suite.path / "tests/data.npz")
    git = suite.path / ".git"
    if saved_with_git:
        git.mkdir()
    suite.run(*MAIN).assert_outcomes(passed=2)
    git.rmdir() if saved_with_git else git.mkdir()
    run = suite.run(*PULL_REQUEST, "--infer-strict")
    assert (run.ret, run.missing) == (0, [])
    classifier(suite.path / "tests/net.onnx", ruined=True)
    suite.run(*PULL_REQUEST).assert_outcomes(failed=2)


def test_a_case_that_can_no_longer_run_fails(saved):
    classifier(saved.path / "net.onnx", batch=2)
    run = saved.run(*PULL_REQUEST)
    run.assert_outcomes(passed=3, failed=1)
    assert (
        "The baseline measured this case, and it cannot run any more: net has its batch size fixed"
        in run.text
    )


def test_entries_with_no_test_are_missing_until_they_are_dropped(saved, workers):
    (saved.path / "test_other.py").unlink()
    saved.test(accuracy_tests(test_net="net").replace("[2, 4]", "[2]"))
    run = saved.run(*MAIN, workers)
    assert "give the run that saves the baseline --infer-drop-missing" in run.text
    assert (run.ret, [(each["model"], each["batch"]) for each in run.missing]) == (
        1,
        [("net", 4), ("other", 2), ("other", 4)],
    )
    assert len(entries(saved)) == 4
    run = saved.run(*MAIN, "--infer-drop-missing", workers)
    assert (run.ret, "3 dropped" in run.text) == (0, True)
    assert len(entries(saved)) == 1


@pytest.mark.parametrize(
    "skip", ["pytestmark = pytest.mark.skip('later')", "pytest.importorskip('absent_module')"]
)
def test_a_skipped_test_is_missing(saved, skip):
    saved.test(f"{skip}\n{accuracy_tests(test_other='other')}", "test_other.py")
    assert [each["model"] for each in saved.run(*PULL_REQUEST).missing] == ["other", "other"]


def test_deselecting_is_no_fault(saved):
    for selection in (["-k", "other"], ["test_model.py::test_net[cpu-fp32-b2]"], ["--infer-batches=4"]):
        run = saved.run(*PULL_REQUEST, "--infer-strict", *selection)
        assert (run.ret, run.missing) == (0, [])


def test_on_changed_data_the_baselines_model_is_scored_again(saved):
    one_hot(saved.path / "data.npz", 50, start=7)
    classifier(saved.path / "net.onnx", ruined=True)
    run = saved.run(*MAIN, "--infer-strict")
    run.assert_outcomes(passed=2, failed=2)
    assert "top1 regressed: 0 against the baseline's 1.000 on the candidate's data" in run.text
    assert "50 of 50 samples went from right to wrong" in run.text
    assert [entry["metrics"]["samples"] for entry in entries(saved)] == [40, 40, 50, 50]


def test_a_failed_case_in_a_report_does_not_pass_as_new(saved):
    classifier(saved.path / "net.onnx", ruined=True)
    saved.run(*PULL_REQUEST, "--infer-report=red.json").assert_outcomes(passed=2, failed=2)
    saved.run("--infer-baseline=red.json").assert_outcomes(passed=2, failed=2)
    classifier(saved.path / "net.onnx")
    saved.run("--infer-baseline=red.json").assert_outcomes(passed=4)


def test_an_emulated_case_is_scored_again_from_its_source(laptop):
    classifier(laptop.path / "net.onnx")
    one_hot(laptop.path / "data.npz")
    laptop.test("""
        @pytest.mark.infer(model="net.onnx", dataset="data.npz", backends=["tensorrt"], precisions=["fp32"])
        @pytest.mark.infer_limits(max_p75_ms=1e-9, max_compute_ms=1e-9, max_prepare_ms=1)
        def test_net(infer):
            infer.accuracy()
            infer.benchmark()
            infer.record("prepare_ms", 5)
    """)
    run = laptop.run(*MAIN, "--infer-missing=emulate")
    assert (run.ret, {*verdicts(run, "limit")["test_net[tensorrt-fp32-b1]"].values()}) == (0, {"unjudged"})
    classifier(laptop.path / "net.onnx", ruined=True)
    one_hot(laptop.path / "data.npz", start=1)
    assert "top1 regressed" in laptop.run(*PULL_REQUEST, "--infer-missing=emulate").text


def test_agreement_compares_two_different_things(suite):
    suite.write(
        "model.py",
        """
        def load(case):
            sign = -1 if case.options.get("mode") == "compiled" else 1
            return lambda inputs: {"y": sign * next(iter(inputs.values()))}
        """,
    )
    suite.write("sized.py", "load = lambda case: case.options['size'] and case.precision and dict")
    one_hot(suite.path / "data.npz")
    suite.test("""
        limits = pytest.mark.infer_limits(min_cosine=0.9)
        pytestmark = [pytest.mark.infer(model="model.py", dataset="data.npz"), limits]

        @pytest.mark.infer(options={"mode": "compiled"})
        def test_negated(infer):
            infer.agreement()

        def test_itself(infer):
            infer.agreement()

        @pytest.mark.infer(model="sized.py", options={"size": 1}, precisions=["fp32", "int8"])
        def test_needs_options(infer):
            infer.agreement()

        @pytest.mark.infer(model="sized.py", options={"size": 1})
        def test_own_options(infer):
            infer.agreement(options={"size": 2})
    """)
    run = suite.run()
    assert {name: checks.get("cosine") for name, checks in verdicts(run, "limit").items()} == {
        "test_negated[python-fp32-b1]": "breached",
        "test_itself[python-fp32-b1]": "unjudged",
        "test_needs_options[python-fp32-b1]": None,
        "test_needs_options[python-int8-b1]": "ok",
        "test_own_options[python-fp32-b1]": "ok",
    }
    assert "it would be the case itself" in run.rows["test_needs_options[python-fp32-b1]"]["message"]


def test_a_teardown_cannot_measure_and_a_built_in_name_cannot_be_recorded(suite):
    classifier(suite.path / "net.onnx")
    one_hot(suite.path / "data.npz")
    suite.test("""
        pytestmark = pytest.mark.infer(model="net.onnx", dataset="data.npz")

        @pytest.fixture
        def late(infer):
            yield infer
            infer.run(np.ones((1, 10), "f"))
            infer.accuracy()

        def test_late(late):
            pass

        def test_own(infer):
            assert infer.benchmark().model_mb < 1
            with pytest.raises(InputError, match="Loading the model records model_mb"):
                infer.record("model_mb", 7)
            infer.accuracy()
    """)
    run = suite.run()
    run.assert_outcomes(passed=2, errors=1)
    assert "The test has ended and has its verdict" in run.text


GREEDY = """
    import os, time

    def load(case):
        fault = case.options["fault"] if os.environ.get("FAULTY") else None
        time.sleep(0.5 if fault == "load_ms" else 0)
        held = [b"x" * 200_000_000 if fault == "peak_rss_mb" else b""]

        def call(inputs):
            time.sleep(0.001)
            held.append(os.urandom(1) * 1_000_000 if fault == "rss_growth_mb" else b"")
            return {}

        return call
"""


@pytest.mark.full_tier
def test_memory_leaks_and_load_time_are_gated(suite, monkeypatch):
    suite.write("greedy.py", GREEDY)
    suite.test("""
        pytestmark = pytest.mark.infer(model="greedy.py", stored_tolerance="90000%")

        def case(fault, **more):
            @pytest.mark.infer(options={"fault": fault}, **more)
            def test(infer):
                infer.benchmark()

            return test

        test_peak_rss_mb = case("peak_rss_mb")
        test_rss_growth_mb = case("rss_growth_mb")
        test_load_ms = case("load_ms")
        test_allowed = case("peak_rss_mb", tolerances={"peak_rss_mb": 300})
    """)
    suite.run(*MAIN).assert_outcomes(passed=4)
    monkeypatch.setenv("FAULTY", "1")
    run = suite.run(*PULL_REQUEST)
    red = {
        name[5:].partition("[")[0]: [m for m, v in checks.items() if v == "regressed"]
        for name, checks in verdicts(run).items()
    }
    assert all(name in red[name] for name in ("peak_rss_mb", "rss_growth_mb", "load_ms"))
    assert red["allowed"] == []
    run.stdout.re_match_lines([r".* peak_rss_mb +stored +\+\d+% +\+\d+% +ok"])
    assert "no paired check was made" in run.text


def test_a_model_exported_again_for_another_batch_size_is_compared_with_the_stored_score(suite):
    one_hot(suite.path / "data.npz")
    classifier(suite.path / "net.onnx", batch=2)
    suite.test(accuracy_tests(test_net="net").replace("[2, 4]", "[2]"))
    suite.run(*MAIN).assert_outcomes(passed=1)
    suite.test(accuracy_tests(test_net="net").replace("[2, 4]", "[4]"))
    classifier(suite.path / "net.onnx", batch=4, ruined=True)
    run = suite.run(*PULL_REQUEST)
    run.assert_outcomes(failed=1)
    assert "at batch size 2" in run.text
    assert suite.run(*PULL_REQUEST, "-k", "not b4").missing == []
    classifier(suite.path / "net.onnx", batch=4)
    suite.run(*MAIN).assert_outcomes(passed=1)
    assert [entry["metrics"]["top1"] for entry in entries(suite) if entry["batch"] == 4] == [1]
