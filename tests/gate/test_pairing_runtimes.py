"""Pairing with real processes and real runtimes."""

import subprocess
import sys

import onnx_models
import onnxruntime
import pytest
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
