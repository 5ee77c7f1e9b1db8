"""Pairing with real processes and real runtimes."""

import subprocess
import sys
from itertools import pairwise

import numpy as np
import onnx
import onnx_models
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from prerequisites import absent, require_downloads

OLD_RUNTIME = "1.22.1"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_idle_side_is_stopped_so_that_it_cannot_spin(suite):
    suite.write(
        "model.py",
        """
        import os
        from pathlib import Path

        def load(case):
            Path(case.options["side"]).write_text(str(os.getpid()))
            other = Path("b" if case.options["side"] == "a" else "a")

            def call(inputs):
                # Each load has a process of its own, so the other side's last one may have ended.
                pid = int(other.read_text()) if other.exists() else os.getpid()
                if pid != os.getpid() and Path(f"/proc/{pid}").exists():
                    status = Path(f"/proc/{pid}/status").read_text()
                    # A stop that has been sent takes effect when the process next gets the CPU.
                    pending = int(status.split("ShdPnd:")[1].split()[0], 16) >> 18 & 1
                    with open("states", "a") as states:
                        print("stopped" if "(stopped)" in status or pending else "awake", file=states)
                return {}

            return call
        """,
    )
    suite.test("""
        @pytest.mark.infer(model="model.py", options={"side": "a"}, max_duration=0.5)
        def test_it(infer):
            infer.compare(options={"side": "b"})
    """)
    suite.run().assert_outcomes(passed=1)
    states = (suite.path / "states").read_text().split()
    assert states.count("stopped") > 0.95 * len(states)


@pytest.fixture(scope="module")
def old_python(tmp_path_factory):
    require_downloads()
    folder = tmp_path_factory.mktemp("old")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    python = folder / "bin/python"
    install = [sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", "--no-deps"]
    run = subprocess.run([*install, "numpy", f"onnxruntime=={OLD_RUNTIME}"], capture_output=True, text=True)
    if run.returncode:
        absent(f"onnxruntime {OLD_RUNTIME} cannot be installed: {run.stderr[-200:]}")
    return python


def test_an_older_onnxruntime_in_another_venv_runs_the_baselines_side(suite, old_python):
    onnx_models.small_cnn(suite.path / "model.onnx", size=32)
    suite.test("""
        @pytest.mark.infer(model="model.onnx", tolerance="900%", tail_tolerance="900%", max_duration=5)
        def test_it(infer):
            infer.benchmark()
    """)
    suite.run("--infer-save-baseline=base").assert_outcomes(passed=1)
    file = suite.path / "base/results.json"
    # As if saved before the upgrade, on another kind of machine.
    saved = file.read_text().replace(onnxruntime.__version__, OLD_RUNTIME)
    file.write_text(saved.replace('"cpu": "', '"cpu": "another '))
    assert "--infer-baseline-python=PATH" in suite.run("--infer-baseline=base").text

    run = suite.run("--infer-baseline=base", f"--infer-baseline-python={old_python}")
    run.assert_outcomes(passed=1)
    assert any(check.get("pairs", 0) >= 3 for check in run.results[0]["checks"])
    assert "is not the baseline's own runtime" not in run.text

    run = suite.run("--infer-baseline=base", f"--infer-baseline-python={sys.executable}")
    run.assert_outcomes(failed=1)
    assert f"onnxruntime is {onnxruntime.__version__} and was {OLD_RUNTIME}" in run.text


@pytest.mark.full_tier
def test_code_is_never_kept_and_is_paired_only_through_another_interpreter(suite, tmp_path):
    suite.write("model.py", "def load(case):\n    return lambda inputs: {}")
    suite.test("""
        @pytest.mark.infer(model="model.py", tolerance="900%", tail_tolerance="9000%", max_duration=2,
                           stored_tolerance="9000%")
        def test_it(infer):
            infer.benchmark()
    """)
    suite.run("--infer-save-baseline=base")
    assert not (suite.path / "base/models").exists()
    assert "no paired check was made of this model's code" in suite.run("--infer-baseline=base").text
    run = suite.run("--infer-baseline=base", f"--infer-baseline-python={sys.executable}")
    assert any(check["kind"] == "paired" for check in run.results[0]["checks"])

    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    run = suite.run("--infer-baseline=base", f"--infer-baseline-python={tmp_path}/bare/bin/python")
    run.assert_outcomes(failed=1)
    assert "with numpy and the baseline's runtime" in run.text


def slow_network(path, products):
    """Matrix products of about 5 ms each, on a batch of any size."""
    names = ["x", *(f"h{index}" for index in range(products - 1)), "y"]
    nodes = [helper.make_node("MatMul", [a, "w"], [b], f"product_{b}") for a, b in pairwise(names)]
    ends = [[helper.make_tensor_value_info(name, 1, ["N", 64, 512])] for name in "xy"]
    weights = [numpy_helper.from_array(np.eye(512, dtype=np.float32), "w")]
    graph = helper.make_graph(nodes, "slow", *ends, weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)


@pytest.mark.skipif(sys.platform != "linux", reason="slices need Linux")
@pytest.mark.full_tier
def test_real_calls_are_timed_in_slices_and_the_layer_is_named_at_a_smaller_batch(suite):
    # The lengths are lowered, so that every call counts as long on any machine.
    suite.write(
        "conftest.py",
        """
        from pytest_infer.comparison.paired import builds, layers
        from pytest_infer.measure.paired import calls, turns

        for module in builds, calls, turns:
            module.LONG_CALL_NS = 500_000
        layers._SINGLE_CALL_NS = 0
        in_slices = turns.Turns._in_slices

        def noted(*arguments):
            taken = in_slices(*arguments)
            print("sliced" if taken else "refused", file=open("rounds", "a"))
            return taken

        turns.Turns._in_slices = noted
        """,
    )
    suite.test("""
        @pytest.mark.infer(model="net.onnx", batches=[8], max_duration=20)
        def test_it(infer):
            infer.benchmark()
    """)
    slow_network(suite.path / "net.onnx", 6)
    suite.run("--infer-save-baseline=base").assert_outcomes(passed=1)
    slow_network(suite.path / "net.onnx", 14)
    run = suite.run("--infer-baseline=base")
    run.assert_outcomes(failed=1)
    assert "qps regressed: -" in run.text
    assert "(MatMul) added" in run.text
    assert "(profiled at batch 2, to save time)" in run.text
    assert (suite.path / "rounds").read_text()
