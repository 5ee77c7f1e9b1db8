"""The engine's process needs numpy and its runtime, and nothing else."""

import subprocess
import sysconfig
import venv
from importlib.metadata import distribution
from pathlib import Path

import pytest

MODEL = """
import sys
from importlib.util import find_spec
from pathlib import Path

def load(case):
    found = [name for name in ("numpy", "onnx", "onnxruntime", "filelock", "pytest") if find_spec(name)]
    with Path(__file__).with_name("loads.txt").open("a") as file:
        print(sys.prefix, *found, file=file)
    return lambda inputs: {}
"""


@pytest.fixture
def numpy_only(tmp_path):
    """A virtual environment with links to this one's numpy."""
    folder = tmp_path / "numpy_only"
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("platlib", vars={"platbase": folder}))
    numpy = distribution("numpy")
    for name in {file.parts[0] for file in numpy.files} - {".."}:
        (packages / name).symlink_to(numpy.locate_file(name))
    return folder


@pytest.mark.full_tier
def test_a_python_model_runs_where_only_numpy_is_installed(suite, numpy_only):
    python = numpy_only / "bin/python"
    assert subprocess.run([python, "-I", "-c", "import pytest_infer"], capture_output=True).returncode == 1
    suite.write("model.py", MODEL)
    suite.test("""
        @pytest.mark.infer(model="model.py", tolerance="9000%", tail_tolerance="90000%", max_duration=2,
                           stored_tolerance="90000%")
        def test_it(infer):
            infer.benchmark()
    """)
    suite.run("--infer-save-baseline=base").assert_outcomes(passed=1)
    run = suite.run("--infer-baseline=base", f"--infer-baseline-python={python}")
    run.assert_outcomes(passed=1)
    assert any(check["kind"] == "paired" for check in run.results[0]["checks"])
    assert f"{numpy_only} numpy" in (suite.path / "loads.txt").read_text().splitlines()
