"""How often the checks on memory, leaks and load time go red, on models with known faults.

    python benchmarks/resources.py [--runs 100] [--faulty-runs 20]

The model is a convolutional network of about 1 ms on ONNX Runtime, wrapped in code that can hold more
memory, leak or load slowly. The unchanged runs also time the plain ONNX file. Half of all runs have busy
neighbours, and a new baseline is saved every five runs. Nothing else may run on the machine meanwhile.
"""

import argparse
import json
import os
import tempfile
from collections import Counter
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import gate
import gate_models
import harness
import onnx
from tabulate import tabulate

from pytest_infer.results.metrics import built_in

FAULTS = {
    "peak_rss_mb": "holds 200 MB more",
    "rss_growth_mb": "leaks 100 kB a call",
    "load_ms": "loads 1 s longer",
}
MODEL = """
import os, time
import gate_models

def load(case):
    fault = os.environ.get("FAULTY") and case.options["fault"]
    call = gate_models.bare_call("net.onnx", 1)
    time.sleep(1 if fault == "load_ms" else 0)
    held = [b"x" * 200_000_000 if fault == "peak_rss_mb" else b""]

    def run(inputs):
        call()
        if fault == "rss_growth_mb":
            held.append(os.urandom(1) * 100_000)
        return {}

    return run
"""
SUITE = """
import pytest

@pytest.mark.infer(model="net.onnx")
def test_unchanged(infer):
    infer.benchmark()
"""
CASE = """
@pytest.mark.infer(model="net.py", options={{"fault": "{0}"}})
def test_{0}(infer):
    infer.benchmark()
"""


def red_checks(folder, selection):
    """Runs against the baseline, and gives each case's failed checks on resources."""
    arguments = ("--infer-baseline=baseline", "--infer-report=r.json", "-k", selection)
    harness.run_pytest(folder, *arguments, plugins=["infer"], statuses=(0, 1))
    found = {}
    for result in json.loads((folder / "r.json").read_text())["results"]:
        checks = [check for check in result["checks"] if built_in(check["metric"]).kind == "resource"]
        assert {check["metric"] for check in checks} >= FAULTS.keys(), result
        name = result["id"].partition("::test_")[2].partition("[")[0]
        found[name] = {check["metric"] for check in checks if check["verdict"] == "regressed"}
    return found


def series(folder, runs, faulty_runs):
    red = Counter()
    for index in range(runs):
        is_faulty = index * faulty_runs // runs != (index + 1) * faulty_runs // runs
        if index % gate.RUNS_PER_BASELINE == 0:
            harness.run_pytest(folder, "--infer-save-baseline=baseline", plugins=["infer"])
        red["unchanged"] += any(red_checks(folder, "unchanged or load_ms").values())
        if is_faulty:
            os.environ["FAULTY"] = "1"
            red.update(
                fault for fault, found in red_checks(folder, "not unchanged").items() if fault in found
            )
            del os.environ["FAULTY"]
    return red


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=100, help="unchanged runs")
    parser.add_argument("--faulty-runs", type=int, default=20, help="runs with each fault")
    parser.add_argument("--loads", nargs="+", choices=["quiet", "busy"], default=["quiet", "busy"])
    arguments = parser.parse_args()
    runs, faulty_runs, rows = arguments.runs // 2, arguments.faulty_runs // 2, []
    for load in arguments.loads:
        neighbours = len(os.sched_getaffinity(0)) if load == "busy" else 0
        with tempfile.TemporaryDirectory() as name, gate.neighbours(neighbours):
            folder = Path(name)
            onnx.save(gate_models.convolutions(), folder / "net.onnx")
            (folder / "net.py").write_text(MODEL)
            # The speed has a benchmark of its own, and confirming its checks would only take time here.
            (folder / "pytest.ini").write_text(
                "[pytest]\ninfer_duration = 0.3\ninfer_stored_tolerance = 900%\n"
            )
            (folder / "test_it.py").write_text(SUITE + "".join(map(CASE.format, FAULTS)))
            red = series(folder, runs, faulty_runs)
        rows.append([load, "unchanged", f"{red['unchanged']}/{runs}"])
        rows += [[load, title, f"{red[fault]}/{faulty_runs}"] for fault, title in FAULTS.items()]
    print(tabulate(rows, ["Machine", "Model", "Red"], tablefmt="github", disable_numparse=True))


if __name__ == "__main__":
    main()
