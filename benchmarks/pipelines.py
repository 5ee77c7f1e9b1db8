"""What a pipeline costs, and how often the gate catches and names a slower post-processing step.

    python benchmarks/pipelines.py resnet18.onnx [--runs 20]

Nothing else may run on the machine meanwhile.
"""

import argparse
import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import harness
from tabulate import tabulate

STEPS = """
import time

POST_MS = 0

def only_run(inputs, run):
    return run(inputs)

def with_post(inputs, run):
    outputs, end_s = run(inputs), time.thread_time() + POST_MS / 1e3
    while time.thread_time() < end_s:
        pass
    return outputs
"""
SUITE = """
import pytest, steps
from pytest_infer import Model

@pytest.mark.infer(model=Model("model.onnx", pipeline=steps.only_run))
def test_cost(infer):
    infer.compare("model.onnx")

@pytest.mark.infer(model=Model("model.onnx", pipeline=steps.with_post))
def test_gate(infer):
    infer.benchmark()
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--runs", type=int, default=20)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copyfile(arguments.model, folder / "model.onnx")
        files = {
            "steps.py": STEPS,
            "test_it.py": SUITE,
            "pytest.ini": "",
            ".gitignore": "cache\n*.json*\n__*__",
        }
        for file, text in files.items():
            (folder / file).write_text(text)
        git = ["git", "-c", "user.name=Benchmark", "-c", "user.email=benchmark@example.invalid"]
        for words in (["init", "-qb", "main"], ["add", "."], ["commit", "-qm", "Start"]):
            subprocess.run([*git, *words], cwd=folder, check=True)

        def result_of(test, *flags):
            harness.run_pytest(
                folder, f"test_it.py::{test}", "--infer-report=r.json", *flags, statuses=(0, 1)
            )
            return json.loads((folder / "r.json").read_text())["results"][0]

        cost = result_of("test_cost")["metrics"]
        rows = [["a pipeline that only calls run, over the bare model", f"x{1 / cost['speedup']:.3f}"]]
        post_ms = 0.1 * result_of("test_gate")["metrics"]["p50_ms"]
        (folder / "steps.py").write_text(STEPS.replace("POST_MS = 0", f"POST_MS = {post_ms}"))
        messages = [
            result_of("test_gate", "--infer-against=main").get("message", "") for _ in range(arguments.runs)
        ]
        for title, words in ("red", "qps regressed"), ("named", "slower is post-processing"):
            rows.append(
                [
                    f"post-processing adds 10%: {title}",
                    f"{sum(words in each for each in messages)}/{len(messages)}",
                ]
            )
    print(tabulate(rows, tablefmt="github"))


if __name__ == "__main__":
    main()
