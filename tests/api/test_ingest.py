"""infer.ingest(), from the test file to the verdict."""

import re
import shutil

import log_samples as samples
from locations import ROOT

from pytest_infer.results import results_file


def test_limits_crashes_and_choices(suite, workers):
    suite.write("board/logs/trt.log", samples.trtexec_10(more=samples.PROFILE))
    suite.write("board/logs/times.json", samples.trtexec_times())
    suite.write("board/logs/byte.log", samples.BYTEMLPERF)
    suite.write("board/logs/phones.log", samples.mace_run() + samples.mace_run("sm8250", 12.5))
    suite.write("board/logs/crash.log", samples.MACE_CRASHED)
    suite.write("board/logs/npu.log", samples.KNERON_NEW)
    suite.test(
        """
        @pytest.mark.infer_limits(min_qps=3900, max_p99_ms=3.1)
        def test_holds(infer):
            assert infer.ingest("logs/trt.log").mean_ms == 2

        @pytest.mark.infer_limits(min_f1=0.9, min_qps=100)
        def test_breached(infer):
            infer.ingest("logs/byte.log", batch=1)

        @pytest.mark.infer_limits(max_p99_ms=100)
        def test_no_percentiles(infer):
            infer.ingest("logs/phones.log", select="sm8250")

        @pytest.mark.infer_limits(batch=16, min_qps=1000)
        @pytest.mark.parametrize("size", [1, 16])
        def test_selector(infer, size):
            infer.ingest("logs/byte.log", batch=size)

        def test_labels(infer):
            old = infer.ingest("logs/phones.log", select=1, label="old")
            assert infer.ingest("logs/phones.log", select=2, label="new").qps == 2 * old.qps

        def test_batch(infer):
            assert infer.ingest("logs/times.json", format="trtexec", batch=4).qps == 2000

        def test_estimate(infer):
            infer.ingest("logs/npu.log")

        def test_several(infer):
            infer.ingest("logs/phones.log")

        def test_crash(infer):
            infer.ingest("logs/crash.log")
        """,
        "board/test_logs.py",
    )
    run = suite.run(workers)
    failed = {name for name, row in run.rows.items() if row["outcome"] == "failed"}
    assert failed == {
        "test_breached",
        "test_no_percentiles",
        "test_selector[16]",
        "test_several",
        "test_crash",
    }
    row = run.rows["test_holds"]
    assert [row[key] for key in ("source", "model", "precision", "batch")] == ["imported", "birds", "fp16", 8]
    assert (row["machine"], row["runtime"], len(row["layers"])) == (
        {"device": "Orin"},
        {"tensorrt": "10.3.0"},
        2,
    )
    assert run.rows["test_labels"]["metrics"]["new_mean_ms"] == 12.5
    assert len(run.rows["test_batch"]["quantiles_ms"][""]) == 101
    row = run.rows["test_estimate"]
    assert (row["source"], list(row["fallbacks"])) == ("estimated", ["grow"])
    assert run.rows["test_crash"]["metrics"] == {}
    for words in (
        "f1 is 0.8850, below the limit min_f1=0.9",
        "p99_ms was never measured",
        "2. sm8250 birds gpu",
        "Check failed: channels match 3 != 4",
    ):
        assert words in run.text
    assert "importers/" not in run.text


def test_stored_checks(suite, workers):
    before = {
        **dict.fromkeys(["same", "slower", "moved"], samples.trtexec_10()),
        "phone": samples.mace_run(),
        "worse": samples.BYTEMLPERF_JSON,
        "estimate": samples.KNERON_OLD,
        "no_batch": samples.trtexec_times(),
    }
    after = {
        "same": samples.trtexec_10(ms=2.1),
        "slower": samples.trtexec_10(ms=5),
        "moved": samples.trtexec_10(ms=5).replace("Orin", "Xavier"),
        "phone": samples.mace_run(ms=100),
        "worse": samples.BYTEMLPERF_JSON.replace("0.625", "0.6"),
        "estimate": samples.KNERON_OLD.replace("62.5", "12.5").replace("16 ms", "80 ms"),
    }
    suite.test(f"""
        @pytest.mark.parametrize("name", {list(before)})
        def test_log(infer, name):
            infer.ingest(name + ".log")
    """)
    for name, log in before.items():
        suite.write(f"{name}.log", log)
    suite.run(workers, "--infer-save-baseline=base").assert_outcomes(passed=7)
    saved = results_file.read(suite.path / "base/results.json").results
    assert {row.machine["device"] for row in saved} == {"Orin", "sdm845", "NPU", "unknown"}
    for name, log in after.items():
        suite.write(f"{name}.log", log)
    run = suite.run(workers, "--infer-baseline=base")
    verdicts = {
        name: {check["metric"]: check["verdict"] for check in run.rows[f"test_log[{name}]"]["checks"]}
        for name in after
    }
    assert {name: each["qps"] for name, each in verdicts.items()} == {
        **dict.fromkeys(["slower", "phone", "estimate"], "regressed"),
        **{"same": "ok", "moved": "unjudged", "worse": "ok"},
    }
    assert verdicts["worse"]["top1"] == "regressed"
    run.assert_outcomes(passed=2, failed=5)


def test_a_log_of_another_model_is_still_held_against_the_tests_entry(suite):
    suite.test("""
        def test_log(infer):
            infer.ingest("run.log")
    """)
    suite.write("run.log", samples.mace_run())
    model = suite.run("--infer-save-baseline=base").results[0]["model"]
    suite.write("run.log", samples.mace_run(ms=100).replace(model, "renamed"))
    (row,) = suite.run("--infer-baseline=base").results
    assert (row["model"], row["checks"][0]["verdict"]) == ("renamed", "regressed")


def test_a_percentile_of_few_calls_does_not_settle_a_limit(suite):
    suite.write("times.json", samples.trtexec_times())
    suite.test("""
        @pytest.mark.infer_limits(max_p99_ms=1000)
        def test_log(infer):
            infer.ingest("times.json", format="trtexec", batch=1)
    """)
    assert "it takes at least 662 calls" in suite.run("--infer-strict").results[0]["message"]


def recipe(suite):
    page = (ROOT / "docs/logs.md").read_text(encoding="utf-8")
    suite.write("test_recipe.py", re.search(r"## Your own timings.*?```python\n(.*?)```", page, re.S)[1])


def test_the_recipe_for_own_timings(suite):
    def prints(seconds):
        suite.write("predict.log", "".join(f"Batch time {each} 16\n" for each in [4.5, *seconds]))

    recipe(suite)
    prints([0.010, 0.012, 0.011])
    run = suite.run("--infer-save-baseline=base")
    assert run.results[0]["metrics"] == {"first_ms": 4500, "p50_ms": 11}
    assert run.results[0]["source"] == "imported"
    prints([0.012])
    suite.run("--infer-baseline=base").assert_outcomes(passed=1)
    prints([0.014])
    assert "p50_ms regressed" in suite.run("--infer-baseline=base").text


def test_the_recipe_on_a_real_script(suite, shared):
    recipe(suite)
    shutil.copy(shared / "logs/tftrt-batch16.log", suite.path / "predict.log")
    (row,) = suite.run().results
    assert (row["outcome"], round(row["metrics"]["first_ms"]), round(row["metrics"]["p50_ms"])) == (
        "passed",
        4508,
        10,
    )
