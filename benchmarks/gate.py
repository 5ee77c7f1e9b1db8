"""How often the gate goes red, beside pytest-benchmark's, on models with known changes in speed.

    pip install -e ".[benchmarks]"
    python benchmarks/gate.py [--runs 50] [--threads 2] [--model resnet18.onnx]

A run is one pytest process for each tool, with a case for each change. Both tools save a new baseline
every few runs, under the load of those runs. Nothing else may run on the machine meanwhile.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from xml.etree import ElementTree

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import gate_models
import onnx
from tabulate import tabulate

RUNS_PER_BASELINE = 5
# Each case's model in the baseline, and then today. `old_unkept` is deleted, so it cannot be paired.
CASES = {
    "unchanged": ("old", "unchanged"),
    "slower": ("old", "slower"),
    "stalling": ("old", "stalling"),
    "stored_unchanged": ("old_unkept", "unchanged"),
    "stored_doubled": ("old_unkept", "doubled"),
}
TITLES = {
    "unchanged": "unchanged",
    "slower": "5% slower",
    "stalling": "1 call in 20 stalls",
    "stored_unchanged": "stored alone, unchanged",
    "stored_doubled": "stored alone, doubled",
}
INFER_SUITE = """
import pytest

@pytest.mark.infer(models={models!r})
def test_case(infer):
    infer.benchmark()
"""
PEER_SUITE = """
import pytest, gate_models

@pytest.mark.parametrize("case", {cases!r})
def test_case(benchmark, case):
    benchmark(gate_models.bare_call(case + ".onnx", {threads}))
"""
NEIGHBOUR = """
import os, random, time, numpy as np
random.seed(int(os.environ["SEED"]))
parent, matrix, block = os.getppid(), np.ones((256, 256), np.float32), np.ones(2**23, np.float32)
jobs = [lambda: matrix @ matrix, block.copy, lambda: sum(range(10_000)), lambda: time.sleep(0.005)]
while os.getppid() == parent:
    job, end = random.choice(jobs), time.monotonic() + random.uniform(0.05, 1)
    while time.monotonic() < end:
        job()
"""


@contextmanager
def neighbours(count):
    """Processes that each take turns, at random, at arithmetic, copying memory, plain Python and rest."""
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
    running = [
        subprocess.Popen([sys.executable, "-c", NEIGHBOUR], env={**environment, "SEED": str(seed)})
        for seed in range(count)
    ]
    try:
        yield
    finally:
        for process in running:
            process.kill()
            process.wait()


class Lane:
    """A folder in which both tools run in turn."""

    def __init__(self, folder, files, cases, threads, cpu):
        self.cases = cases
        self.folder, self.files, self.threads = folder, files, threads
        self.prefix = [] if cpu is None else ["taskset", "-c", str(cpu)]
        self.peer_cases = [case for case in cases if case != "stored_unchanged"]
        folder.mkdir()
        (folder / "pytest.ini").write_text(f"[pytest]\npythonpath = {Path(__file__).resolve().parent}\n")
        (folder / "test_infer.py").write_text(INFER_SUITE.format(models=[f"{case}.onnx" for case in cases]))
        (folder / "test_peer.py").write_text(PEER_SUITE.format(cases=self.peer_cases, threads=threads))

    def pytest(self, plugin, *arguments):
        command = [*self.prefix, sys.executable, "-m", "pytest", "-p", plugin, *arguments]
        environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        run = subprocess.run(command, cwd=self.folder, env=environment, capture_output=True, text=True)
        if run.returncode not in (0, 1):
            sys.exit(run.stdout + run.stderr)
        return run.stdout + run.stderr

    def infer(self, *arguments):
        return self.pytest("infer", "test_infer.py", f"--infer-threads={self.threads}", *arguments)

    def place_models(self, side):
        for case, names in CASES.items():
            (self.folder / f"{case}.onnx").write_bytes(self.files[names[side]])

    def save_baselines(self):
        self.place_models(0)
        self.infer("--infer-save-baseline=baseline")
        (self.folder / "baseline/models" / sha256(self.files["old_unkept"]).hexdigest()).unlink(
            missing_ok=True
        )
        self.pytest("benchmark", "test_peer.py", "--benchmark-save=old")
        self.place_models(1)

    def run(self):
        self.infer(
            "--infer-baseline=baseline", "--infer-tolerance=2%", "--infer-report=r.json", "--junitxml=j.xml"
        )
        times_s = {
            case.get("name"): float(case.get("time"))
            for case in ElementTree.parse(self.folder / "j.xml").iter("testcase")
        }
        log = self.pytest(
            "benchmark", "test_peer.py", "--benchmark-compare", "--benchmark-compare-fail=median:2%"
        )
        assert "Comparing against benchmarks from" in log, log
        peer_red = set(re.findall(r"test_case\[(\w+)\].* - Field 'median' has failed", log))
        for result in json.loads((self.folder / "r.json").read_text())["results"]:
            case, checks = result["model"], result["checks"]
            verdicts = {check["verdict"] for check in checks}
            assert any("pairs" in check for check in checks) != case.startswith("stored"), result
            assert (result["outcome"] == "failed") == ("regressed" in verdicts), result
            deciding = [check for check in checks if case.startswith("stored") or check["kind"] == "paired"]
            yield {
                "case": case,
                "red": result["outcome"] == "failed",
                "inconclusive": result["outcome"] == "passed"
                and any(check["verdict"] == "inconclusive" for check in deciding),
                "seconds": times_s[result["id"].partition("::")[2]],
                "peer_red": case in peer_red if case in self.peer_cases else None,
                "checks": checks,
            }

    def series(self, runs, record):
        for index in range(runs):
            if index % RUNS_PER_BASELINE == 0:
                self.save_baselines()
            for row in self.run():
                record(row)


def measure(load, files, arguments):
    cpus = sorted(os.sched_getaffinity(0))
    # A busy machine may as well be busy with further runs, one on each core.
    lanes = cpus if load == "busy" and arguments.threads == 1 else [None]
    rows = []

    def record(row):
        rows.append({"load": load, **row})
        if arguments.log:
            with arguments.log.open("a") as log:
                print(json.dumps(rows[-1]), file=log)

    with tempfile.TemporaryDirectory() as folder, neighbours(len(cpus) if load == "busy" else 0):

        def series(index):
            lane = Lane(Path(folder, str(index)), files, arguments.cases, arguments.threads, lanes[index])
            lane.series(len(range(index, arguments.runs, len(lanes))), record)

        with ThreadPoolExecutor(len(lanes)) as pool:
            list(pool.map(series, range(len(lanes))))
    return rows


def table(rows, cases):
    lines = []
    for load in dict.fromkeys(row["load"] for row in rows):
        for case in cases:
            cell = [row for row in rows if (row["load"], row["case"]) == (load, case)]
            red, inconclusive = (sum(row[key] for row in cell) for key in ("red", "inconclusive"))
            peer = (
                "" if cell[0]["peer_red"] is None else f"{sum(row['peer_red'] for row in cell)}/{len(cell)}"
            )
            seconds = statistics.median(row["seconds"] for row in cell)
            lines.append([load, TITLES[case], f"{red}/{len(cell)}", inconclusive, f"{seconds:.1f}", peer])
    headers = ["Machine", "Change", "Red", "Inconclusive", "Median s", "pytest-benchmark red"]
    return tabulate(lines, headers, tablefmt="github", disable_numparse=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=50, help="runs in each cell")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--model", type=Path, help="an ONNX file with one float input (default: about 1 ms)")
    parser.add_argument("--loads", nargs="+", choices=["quiet", "busy"], default=["quiet", "busy"])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--log", type=Path, help="append each case's checks to this JSON Lines file")
    arguments = parser.parse_args()
    base = onnx.load(arguments.model) if arguments.model else gate_models.convolutions()
    files, facts = gate_models.make_variants(base, arguments.threads)
    changes = ", ".join(f"{name} {change:+.1%}" for name, change in facts["median_change"].items())
    print(f"A call takes {facts['call_ms']:.2f} ms. Medians by a bare loop: {changes}.\n", flush=True)
    print(
        table([row for load in arguments.loads for row in measure(load, files, arguments)], arguments.cases)
    )


if __name__ == "__main__":
    main()
