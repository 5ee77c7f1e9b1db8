"""How `--infer-against` judges changes to a PyTorch module's code, and what it costs beside a saved baseline.

    pip install -e ".[benchmarks,torch]"
    python benchmarks/against.py [--runs 20] [--rounds 5]

It makes a git repository with an editable install. Nothing else may run on the machine meanwhile.
"""

import argparse
import json
import os
import site
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import gate_models
from tabulate import tabulate

NETWORK = """
from torch import nn


class Block(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.index, self.conv = index, nn.Conv2d(32, 32, 3, padding=1)

    def forward(self, x):
        # Marker.
        return self.conv(x).relu()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*map(Block, range(10)))

    def forward(self, x):
        return self.blocks(x)
"""
CHANGES = {
    "a comment": "# Another comment.",
    "one of ten blocks runs twice": "x = self.conv(x).relu() if self.index == 6 else x",
}
TESTS = """
import pytest
from pytest_infer import Model
from network import Net

@pytest.mark.infer(model=Model(Net, shapes={"x": (32, 28, 28)}))
def test_torch(infer):
    infer.benchmark()
"""
ONNX_TESTS = """
import pytest

@pytest.mark.infer(model="net.onnx")
def test_onnx(infer):
    infer.benchmark()
"""


class Project:
    def __init__(self, folder):
        self.root, self.python = folder / "project", folder / "venv/bin/python"
        self.cache = folder / "cache"
        self.variants, _ = gate_models.make_variants(gate_models.convolutions(), 1)
        files = {
            "pyproject.toml": '[project]\nname = "network"\nversion = "1"\n',
            ".gitignore": "*.egg-info/\n__pycache__/\n",
            "src/network/__init__.py": NETWORK,
            "tests/test_torch.py": TESTS,
            "tests/test_onnx.py": ONNX_TESTS,
        }
        for name, text in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(text)
        self.set_onnx("old")
        identity = ["-c", "user.name=Benchmark", "-c", "user.email=benchmark@example.invalid"]
        for arguments in (["init", "-q", "-b", "main"], ["add", "."], [*identity, "commit", "-qm", "Start"]):
            subprocess.run(["git", *arguments], cwd=self.root, check=True)
        # The new environment sees this one's packages, and gets the project as its only install.
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "venv"], check=True)
        (packages,) = folder.glob("venv/lib/*/site-packages")
        (packages / "outer.pth").write_text(
            "".join(f"import site; site.addsitedir({p!r})\n" for p in site.getsitepackages())
        )
        subprocess.run([self.python, "-m", "pip", "install", "--quiet", "-e", self.root], check=True)

    def set_onnx(self, variant):
        (self.root / "tests/net.onnx").write_bytes(self.variants[variant])

    def set_marker(self, line):
        (self.root / "src/network/__init__.py").write_text(NETWORK.replace("# Marker.", line))

    def pytest(self, file, *arguments):
        """The case's result, and the seconds of the whole run."""
        report = self.cache.with_name("report.json")
        command = [self.python, "-m", "pytest", "-p", "infer", f"tests/{file}", f"--infer-cache={self.cache}"]
        environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        start_s = time.perf_counter()
        run = subprocess.run(
            [*command, f"--infer-report={report}", *arguments],
            cwd=self.root,
            env=environment,
            capture_output=True,
            text=True,
        )
        if run.returncode not in (0, 1):
            sys.exit(run.stdout + run.stderr)
        return json.loads(report.read_text())["results"][0], time.perf_counter() - start_s


def verdicts(project, runs):
    for title, line in CHANGES.items():
        project.set_marker(line)
        found = [project.pytest("test_torch.py", "--infer-against=main") for _ in range(runs)]
        paired = [
            next(c for c in result["checks"] if c["kind"] == "paired" and c["pairs"]) for result, _ in found
        ]
        red = [result["message"] for result, _ in found if result["outcome"] == "failed"]
        named = sum("largest first:\n    blocks.6" in message for message in red)
        slowdown = statistics.median(1 / (1 + check["change"]) - 1 for check in paired)
        unsettled = sum(check["verdict"] == "inconclusive" for check in paired)
        seconds = statistics.median(each for _, each in found)
        yield [
            title,
            f"{slowdown:+.1%}",
            f"{len(red)}/{runs}",
            unsettled,
            f"{named}/{len(red)}",
            f"{seconds:.1f}",
        ]


def costs(project, rounds):
    project.set_marker("# Marker.")
    baseline = project.cache.with_name("baseline")
    for title, file in (("unchanged module", "test_torch.py"), ("another ONNX file, paired", "test_onnx.py")):
        project.set_onnx("old")
        project.pytest(file, f"--infer-save-baseline={baseline}")
        project.set_onnx("unchanged" if "onnx" in file else "old")
        project.pytest(file, "--infer-against=main")
        flags = ("--infer-against=main", f"--infer-baseline={baseline}")
        times_s = [[project.pytest(file, flag)[1] for flag in flags] for _ in range(rounds)]
        against_s, saved_s = map(statistics.median, zip(*times_s, strict=True))
        yield [
            title,
            f"{against_s:.1f}",
            f"{saved_s:.1f}",
            f"x{statistics.median(a / b for a, b in times_s):.2f}",
        ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=20, help="runs of each change")
    parser.add_argument("--rounds", type=int, default=5, help="rounds of the comparison of costs")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        project = Project(Path(folder))
        tables = [
            (
                verdicts,
                arguments.runs,
                ["Change", "Median slowdown", "Red", "Inconclusive", "Named first", "Median s"],
            ),
            (
                costs,
                arguments.rounds,
                ["Case", "Second run against main, s", "Against a baseline, s", "Ratio"],
            ),
        ]
        for part, count, headers in tables:
            if count:
                print(
                    tabulate(part(project, count), headers, tablefmt="github", disable_numparse=True),
                    end="\n\n",
                    flush=True,
                )


if __name__ == "__main__":
    main()
