"""Runs the conformance kit and the gate on a PyTorch backend, straight from this checkout.

    python .ci/check_torch.py [torch-cuda | torch]

It needs torch and the dependencies in pyproject.toml, and pytest-infer itself need not be installed.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
NETWORK = """
from torch import nn

def build():
    width = {width}
    return nn.Sequential(
        nn.Conv2d(3, width, 3), nn.ReLU(), nn.Conv2d(width, width, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    )
"""
# A baseline keeps a file and no code, so it pairs only the file. --infer-against pairs the code.
TEST = """
import pytest
import torch
from network import build
from pytest_infer import Model

SHAPES = {{"x": (3, {side}, {side})}}
torch.manual_seed(0)
torch.jit.script(build()).save("network.pt")
pytestmark = pytest.mark.infer(batches=[{batch}])

@pytest.mark.infer(model=Model("network.pt", shapes=SHAPES))
def test_file(infer):
    infer.benchmark()

@pytest.mark.infer(model=Model(build, shapes=SHAPES))
def test_code(infer):
    infer.benchmark()

@pytest.mark.infer(model=Model(build, shapes=SHAPES), precisions=["fp32", "fp16"])
@pytest.mark.infer_limits(precision="fp32", min_sqnr_db=90)
@pytest.mark.infer_limits(precision="fp16", min_sqnr_db=40)
def test_callable(infer):
    infer.agreement("network.pt")
    assert "2" in [layer.name for layer in infer.profile()]
"""


def run_pytest(folder, backend, *arguments, status=0):
    """Returns the metrics that regressed."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "PYTHONDONTWRITEBYTECODE": "1",
        # If the package is installed as well, its entry point would load the plugin a second time.
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_PLUGINS": "pytest_infer.plugin",
    }
    flags = [f"--infer-backend={backend}", "--infer-missing=error", "--infer-report=report.json"]
    command = [sys.executable, "-m", "pytest", "-q", *flags, *arguments]
    if (ended := subprocess.run(command, cwd=folder, env=environment).returncode) != status:
        sys.exit(f"pytest {' '.join(arguments)} ended with status {ended}, and {status} was expected.")
    results = json.loads((folder / "report.json").read_text())["results"]
    checks = (check for row in results for check in row["checks"])
    return {check["metric"] for check in checks if check["verdict"] == "regressed"}


def check_gate(folder, backend):
    on_gpu = backend == "torch-cuda"
    # On a GPU, the arithmetic must outweigh the copies and the launches.
    width, side, batch = (128, 128, 16) if on_gpu else (16, 32, 2)
    (folder / "test_gate.py").write_text(TEST.format(side=side, batch=batch))
    (folder / "network.py").write_text(NETWORK.format(width=width))
    gates = [("--infer-baseline=baseline", "-k", "test_file")]
    if shutil.which("git"):
        author = ["-c", "user.name=check", "-c", "user.email=check@example.org", "-c", "commit.gpgsign=false"]
        for command in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "Add the network"]):
            subprocess.run(["git", *command], cwd=folder, check=True)
        gates.append(("--infer-against=HEAD", "-k", "test_code"))
    else:
        print("There is no git, so --infer-against is not checked.", flush=True)
    run_pytest(folder, backend, "--infer-save-baseline=baseline", "-k", "not test_code")
    run_pytest(folder, backend, *gates[0])

    print("From here on the network is three times as wide, and each run must fail.", flush=True)
    (folder / "network.py").write_text(NETWORK.format(width=3 * width))
    for gate in gates:
        if missed := {"qps", *["peak_device_mb"] * on_gpu} - run_pytest(folder, backend, *gate, status=1):
            sys.exit(f"{gate[0]} missed the regression of {', '.join(sorted(missed))}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("backend", nargs="?", default="torch-cuda", choices=["torch-cuda", "torch"])
    backend = parser.parse_args().backend
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "pytest.ini").touch()
        (folder / ".gitignore").write_text("report.json\n")
        run_pytest(folder, backend, "--pyargs", "pytest_infer.conformance")
        check_gate(folder, backend)
    print(f"Backend {backend} passed the kit and the gate.")


if __name__ == "__main__":
    main()
