"""Workers, leases and deaths, with real processes."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx_models
import pytest
from prerequisites import require_full_tier

from pytest_infer.devices.cores import usable_cores

CORES = list(usable_cores())
two_cores = pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

RECORDER = """
    import os, time

    def load(case):
        def call(inputs):
            start = time.time_ns()
            time.sleep(0.01)
            with open("calls", "a") as calls:
                print(case.device, start, time.time_ns(), f"{os.getpid()}-{case.batch}", file=calls)
            return {}

        return call
"""


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def start(suite, *arguments):
    command = [sys.executable, "-m", "pytest", *suite.arguments, *arguments]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    # A shell that runs the tests in the background leaves SIGINT ignored.
    heed = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    return subprocess.Popen(command, cwd=suite.path, start_new_session=True, preexec_fn=heed, **output)


@pytest.mark.full_tier
def test_any_number_of_workers_gives_the_same_rows_keys_and_work(suite):
    onnx_models.small_cnn(suite.path / "model.onnx")
    rng = np.random.default_rng(0)
    np.savez(suite.path / "data.npz", x=rng.random((30, 3, 8, 8), np.float32), labels=rng.integers(0, 10, 30))
    suite.test("""
        def logged(name):
            def preprocess(sample):
                with open(name, "a") as log:
                    log.write("x")
                return sample
            return Dataset.from_npz("data.npz", preprocess=preprocess)

        pytestmark = pytest.mark.infer(model="model.onnx", batches=[1, 4, 16], precisions=["fp32", "int8"])

        @pytest.mark.infer(dataset=logged("marker.log"))
        def test_marker(infer):
            infer.accuracy()
            infer.benchmark()
            infer.record("numpy", np.float32(0.5))
            infer.record("negative", np.int64(-2**40))

        class TestFixture:
            @pytest.fixture(scope="class")
            @staticmethod
            def infer_dataset():
                return logged("fixture.log")

            @pytest.mark.xdist_group("together")
            def test_it(self, infer):
                infer.accuracy()
    """)
    seen = []
    for count, mode in [(0, "load"), (2, "loadgroup"), (4, "load")]:
        run = suite.run(
            f"-n{count}", f"--dist={mode}", f"--infer-save-baseline=b{count}", f"--infer-cache=c{count}"
        )
        run.assert_outcomes(passed=12)
        assert run.text.count("= infer =") == 1
        assert all(row["host"] and row["device"] in CORES for row in run.results)
        entries = json.loads((suite.path / f"b{count}/results.json").read_text())["results"]
        seen.append(
            (
                [(row["id"], row["metrics"]["top1"], row["metrics"].get("negative")) for row in run.results],
                [
                    (entry["id"], entry["precision"], entry["batch"], entry.get("model_sha256"))
                    for entry in entries
                ],
            )
        )
        for log in ("marker.log", "fixture.log"):
            assert len((suite.path / log).read_text()) == 30
            (suite.path / log).unlink()
        assert len(list((suite.path / f"c{count}").rglob("model.onnx"))) == 1
    assert seen[0] == seen[1] == seen[2]
    assert seen[0][0][-1][2] == -(2**40)


def test_settings_have_the_same_effect_on_workers(suite):
    onnx_models.identity(suite.path / "model.onnx")
    suite.write("pytest.ini", "[pytest]\ninfer_batches = 2\ninfer_samples = 6")
    suite.test("""
        @pytest.mark.infer(model="model.onnx", dataset=Dataset.from_arrays(np.eye(4)[[0] * 9], [0] * 9))
        @pytest.mark.infer_limits(target="board", max_p99_99_ms=1e6)
        def test_it(infer):
            infer.accuracy()
            infer.benchmark()
    """)
    flags = ["--infer-target=board", "--infer-option=spinning=false", f"--infer-devices={CORES[-1]}"]
    for count in (0, 2):
        run = suite.run(
            f"-n{count}", *flags, "--infer-strict", "--infer-max-duration=0.001", "--infer-duration=0"
        )
        run.assert_outcomes(failed=1)
        (row,) = run.results
        assert (row["batch"], row["metrics"]["samples"], row["device"]) == (2, 6, CORES[-1])
        assert (row["options"], row["checks"][0]["verdict"]) == ({"spinning": False}, "inconclusive")


@two_cores
@pytest.mark.full_tier
def test_timed_sections_on_a_device_never_overlap_even_between_two_runs(suite, quick_commands):
    suite.write("model.py", RECORDER)
    suite.test("""
        pytestmark = pytest.mark.infer(model="model.py", duration=0.2, timeout=1)

        @pytest.mark.infer(batches=range(1, 7))
        def test_one_core(infer):
            infer.benchmark()

        @pytest.mark.infer(batches=[7, 8], threads=2)
        def test_two_cores(infer):
            infer.benchmark()
    """)
    flags = ["-n3", f"--infer-devices={CORES[0]},{CORES[1]}", "--infer-timeout=20"]
    command = [quick_commands / "pytest", *suite.arguments, *flags]
    runs = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    assert all("8 passed" in run.communicate(timeout=300)[0] for run in runs)
    sections = {}
    for line in (suite.path / "calls").read_text().splitlines():
        devices, start_ns, end_ns, section = line.split()
        for device in devices.split(","):
            sections.setdefault(device, {}).setdefault(section, [int(start_ns), 0])[1] = int(end_ns)
    assert sorted(sections) == sorted(CORES[:2])
    assert sum(map(len, sections.values())) == 2 * (6 + 2 * 2)
    for intervals in sections.values():
        assert all(earlier[1] <= later[0] for earlier, later in pairwise(sorted(intervals.values())))


def test_waiting_for_a_device_is_not_a_hang(suite):
    suite.write("model.py", "def load(case):\n    return lambda inputs: {}")
    suite.test("""
        import os, time

        @pytest.mark.infer(model="model.py", batches=[1, 2], timeout=2)
        def test_it(infer):
            infer.benchmark()
            if not os.path.exists("held"):
                os.mkdir("held")
                time.sleep(2.5)
    """)
    suite.run("-n2", f"--infer-devices={CORES[0]}").assert_outcomes(passed=2)


def test_a_dead_worker_costs_one_test_and_frees_its_device(suite):
    suite.write("model.py", RECORDER)
    suite.test("""
        import os

        @pytest.mark.infer(model="model.py", batches=[1, 2, 3])
        def test_it(infer, infer_batch):
            infer.benchmark()
            if infer_batch == 2:
                os._exit(1)
    """)
    run = suite.run("-n1", f"--infer-devices={CORES[0]}")
    run.assert_outcomes(passed=2, failed=1)
    assert [(row["outcome"], "qps" in row["metrics"]) for row in run.results] == [
        ("passed", True),
        ("failed", False),
        ("passed", True),
    ]
    assert "crashed" in run.results[1]["message"]
    run.stdout.re_match_lines([r"test_it\[python-fp32-b2\] +FAILED"])


def test_rows_of_each_worker_and_of_reruns_stay_apart(suite, workers):
    suite.write("model.py", RECORDER)
    suite.test("""
        attempts = []

        @pytest.mark.infer(model="model.py")
        @pytest.mark.infer_limits(min_attempt=2)
        def test_it(infer):
            attempts.append(1)
            infer.record("attempt", len(attempts))
    """)
    each = ["--dist=each"] if workers == "-n2" else []
    run = suite.run(workers, *each, "-p", "rerunfailures", "--reruns=1", "--infer-save-baseline=base")
    assert [(row.get("worker"), row.get("attempt"), row["outcome"]) for row in run.results] == [
        (worker, *attempt)
        for worker in (["gw0", "gw1"] if each else [None])
        for attempt in [(None, "rerun"), (2, "passed")]
    ]
    (entry,) = json.loads((suite.path / "base/results.json").read_text())["results"]
    assert entry["metrics"] == {"attempt": 2}


STUCK = """
    import os, time

    def load(case):
        with open("pids", "a") as pids:
            print(os.getpid(), file=pids)
        if case.batch == 2 and "other" in case.options:
            open("stuck", "w").close()
            time.sleep(600)
        return lambda inputs: {}
"""
STUCK_SUITE = """
    @pytest.mark.infer(model="model.py", batches=[1, 2])
    def test_it(infer, infer_batch):
        infer.benchmark()
        if infer_batch == 2:
            infer.compare(options={"other": 1})
"""


@pytest.mark.parametrize("count", [0, 1])
def test_after_ctrl_c_the_finished_rows_are_reported(suite, count):
    suite.write("model.py", STUCK)
    suite.test(STUCK_SUITE)
    run = start(suite, f"-n{count}", "--infer-report=r.json")
    wait_until((suite.path / "stuck").exists)
    os.killpg(run.pid, signal.SIGINT)
    output = run.communicate(timeout=60)[0]
    assert run.returncode == 2
    assert "test_it[python-fp32-b1]" in output.partition("= infer =")[2]
    assert "Traceback" not in output
    assert json.loads((suite.path / "r.json").read_text())["results"][0]["outcome"] == "passed"


def state_of(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except OSError:
        return "Z"


def descendants_of(pid):
    parents = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            parents[stat.parent.name] = stat.read_text().rpartition(")")[2].split()[1]
    family = [str(pid)]
    for member in family:
        family += [child for child, parent in parents.items() if parent == member]
    return family[1:]


@linux
@pytest.mark.parametrize("count", [0, 1])
def test_after_kill_9_no_engine_and_no_lease_is_left(suite, count):
    if count:
        # execnet gives a worker 5 s to end by itself once its controller is gone.
        require_full_tier()
    suite.write("model.py", STUCK)
    suite.test(STUCK_SUITE)
    run = start(suite, f"-n{count}", f"--infer-devices={CORES[0]}")
    wait_until((suite.path / "stuck").exists)
    engines = descendants_of(run.pid)
    assert {"T", "S"} <= set(map(state_of, engines))
    run.kill()
    run.wait()
    run.stdout.close()
    wait_until(lambda: all(state_of(pid) in "ZX" for pid in engines))
    suite.run(f"--infer-devices={CORES[0]}", "-k", "b1").assert_outcomes(passed=1)
