"""The plugin beside other plugins, without xdist, and on a system that is not Linux."""

import json
import os
import sys

import onnx_models
import pytest

SUITE = """
    def preprocess(row):
        return row.astype(np.float32)

    rows = np.random.default_rng(0).random((8, 16))
    pytestmark = pytest.mark.infer(
        model="mlp.onnx", dataset=Dataset.from_arrays(rows, [0] * 8, preprocess=preprocess)
    )

    @pytest.mark.infer(precisions=["fp32", "fp16", "int8"])
    def test_measures(infer):
        infer.accuracy()
        infer.benchmark()
"""
# Takes away what macOS lacks. Only an engine is told the platform's name, once its libraries have loaded.
NOT_LINUX = """
    import os, sys

    del os.sched_getaffinity, os.sched_setaffinity

    def hide(event, arguments):
        if event in ("open", "os.listdir", "os.scandir") and str(arguments[0]).startswith(("/proc", "/sys")):
            # stat() still sees these, and glob() then takes only this error for an empty folder.
            raise PermissionError(13, "Permission denied")
        if event == "ctypes.dlsym" and arguments[1] in ("prctl", "malloc_trim"):
            raise AttributeError(arguments[1])

    if any(word.endswith("boot.py") for word in sys.orig_argv):
        import ctypes, numpy, onnxruntime, socket, subprocess
        sys.platform = "darwin"
    sys.addaudithook(hide)
"""


@pytest.fixture
def suite(suite, monkeypatch):
    # A parent that measures coverage, or is an xdist worker, must not reach into these runs.
    for name in [name for name in os.environ if name.startswith(("COV_CORE_", "COVERAGE_", "PYTEST_XDIST_"))]:
        monkeypatch.delenv(name)
    onnx_models.mlp(suite.path / "mlp.onnx")
    return suite


def test_beside_cov_timeout_rerunfailures_and_benchmark_with_warnings_as_errors(suite, workers):
    suite.test(f"""{SUITE}
    @pytest.mark.infer_limits(min_tries=2)
    def test_is_rerun(infer, request):
        infer.record("tries", request.node.execution_count)

    def test_uses_both(infer, benchmark):
        assert benchmark.pedantic(infer.run, (rows[:1],), rounds=2)["y"].shape == (1, 10)
    """)
    run = suite.run(
        workers,
        *("-p", "pytest_cov", "--cov=.", "--cov-report=json", "-p", "timeout", "--timeout=300"),
        *("-p", "rerunfailures", "--reruns=1", "-p", "benchmark"),
        # pytest-benchmark warns that it turns itself off under xdist.
        *("-W", "error", *(["--benchmark-disable"] if workers != "-n0" else [])),
    )
    assert (run.ret, run.parseoutcomes()) == (0, {"passed": 5, "rerun": 1})
    assert [row["outcome"] for row in run.results if "is_rerun" in row["id"]] == ["rerun", "passed"]
    assert run.rows["test_measures[cpu-int8-b1]"]["metrics"]["qps"] > 0
    coverage = json.loads((suite.path / "coverage.json").read_text())
    assert coverage["files"]["test_model.py"]["missing_lines"] == []


def test_pytest_timeout_ends_a_hung_engine_and_the_next_case_runs(suite):
    suite.write(
        "hangs.py",
        """
        import os, pathlib, signal, time

        def load(case):
            def call(inputs):
                if inputs["x"] == 1:
                    pathlib.Path("pid").write_text(str(os.getpid()))
                    # Rings pytest-timeout's alarm now, so that the test need not wait for it.
                    os.kill(os.getppid(), signal.SIGALRM)
                    time.sleep(600)
                return inputs
            return call
        """,
    )
    suite.test("""
        import os, pathlib
        pytestmark = pytest.mark.infer(model="hangs.py")

        def test_hangs(infer): infer.run({"x": 1})

        def test_next(infer):
            assert infer.run({"x": 2})["x"] == 2
            with pytest.raises(ProcessLookupError):
                os.kill(int(pathlib.Path("pid").read_text()), 0)
    """)
    run = suite.run("-p", "timeout", "--timeout=300", "-W", "error")
    run.assert_outcomes(failed=1, passed=1)
    assert "Timeout" in run.rows["test_hangs[python-fp32-b1]"]["message"]


@pytest.mark.full_tier
def test_without_xdist_and_with_warnings_as_errors(suite):
    suite.arguments[suite.arguments.index("xdist")] = "no:xdist"
    suite.test(f"""{SUITE}
    def test_xdist_is_absent():
        import sys
        assert "xdist" not in sys.modules
    """)
    suite.run("-W", "error", "--infer-save-baseline=base", new_interpreter=True).assert_outcomes(passed=4)
    run = suite.run(
        "-W", "error", "--infer-baseline=base", "--infer-stored-tolerance=10000%", new_interpreter=True
    )
    run.assert_outcomes(passed=4)
    assert all(row["checks"] for row in run.results)


@pytest.mark.skipif(sys.platform != "linux", reason="there is nothing to take away")
@pytest.mark.usefixtures("workers_in_full_tier")
def test_without_what_only_linux_has(suite, workers, monkeypatch):
    suite.write("other/sitecustomize.py", NOT_LINUX)
    monkeypatch.setenv("PYTHONPATH", str(suite.path / "other"), prepend=os.pathsep)
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    suite.test("""
        @pytest.mark.infer(model="mlp.onnx", max_duration=1)
        def test_times(infer):
            infer.benchmark()
            infer.compare(options={"graph_optimization": "basic"})
    """)
    run = suite.run(workers)
    run.assert_outcomes(passed=1)
    metrics = run.results[0]["metrics"]
    assert metrics.keys() & {"qps", "speedup", "peak_rss_mb", "cpu_wait"} == {"qps", "speedup"}
