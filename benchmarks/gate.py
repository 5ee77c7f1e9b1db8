"""How often the gate goes red and how soon, beside its first release and pytest-benchmark.

    pip install -e ".[benchmarks]"
    SENTENCES=dev.tsv python benchmarks/gate.py [--parts networks small] [--runs 5] [--lanes 1]

It needs a clone with its history. Each tool saves a new baseline every few runs, under the load of those
runs. Nothing else may run on the machine meanwhile.
"""

import argparse
import compileall
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from queue import SimpleQueue
from xml.etree import ElementTree

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

from gate_cases import PARTS
from tabulate import tabulate

HERE = Path(__file__).resolve().parent
RUNS_PER_BASELINE = 5
TODAY, RELEASE, PEER = "this version", "56b03ec", "pytest-benchmark"
RELEASE_RUNS = 3
INFER_SUITE = """
import json, numpy as np, pytest
from pathlib import Path
from pytest_infer import Dataset, Model

def marked(case, marker):
    tokens = "distilbert" in marker["model"]
    inputs = {"x": np.random.default_rng(0).integers(0, 30_000, (1, 128))} if tokens else None
    if lengths := marker.pop("lengths", None):
        inputs, rng = None, np.random.default_rng(0)
        marker["dataset"] = Dataset.from_samples([{"x": rng.integers(0, 30_000, each)} for each in lengths])

    @pytest.mark.infer(**marker | {"model": Model(marker["model"], name=case)})
    def test(infer):
        infer.benchmark(inputs=inputs)

    return test

for case, marker in json.loads(Path("cases.json").read_text()).items():
    globals()[f"test_{case}"] = marked(case, marker)
"""
PEER_SUITE = """
import json, pytest, gate_models
from pathlib import Path

CASES = json.loads(Path("cases.json").read_text())

@pytest.mark.parametrize("case", CASES)
def test_case(benchmark, case):
    benchmark(gate_models.bare_call(CASES[case]["model"], 1))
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


class Series:
    """One tool's baseline of one workload, and a few runs against it, in a folder of their own."""

    def __init__(self, folder, workload, tool, package, cpu):
        self.folder, self.workload, self.tool = folder, workload, tool
        self.prefix = [] if cpu is None else ["taskset", "-c", str(cpu)]
        self.environment = {
            **os.environ,
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "PYTHONPATH": os.pathsep.join(map(str, [package, HERE])),
        }
        (folder / "pytest.ini").write_text(f"[pytest]\npythonpath = {HERE}\n")
        (folder / "test_it.py").write_text(PEER_SUITE if tool == PEER else INFER_SUITE)

    def pytest(self, side, cases, *arguments):
        """Its output, and the seconds that it took. Side 1 is the baseline's, and 2 today's."""
        markers = {
            "it" if self.workload.whole_runs else case: self.workload.changes[case][side] for case in cases
        }
        (self.folder / "cases.json").write_text(json.dumps(markers))
        own = ["-p", "pytest_infer.plugin", f"--infer-threads={self.workload.threads}"]
        plugin = ["-p", "pytest_benchmark.plugin"] if self.tool == PEER else own
        command = [*self.prefix, sys.executable, "-m", "pytest", *plugin, *arguments]
        start_s = time.perf_counter()
        run = subprocess.run(command, cwd=self.folder, env=self.environment, capture_output=True, text=True)
        if run.returncode not in (0, side - 1):
            sys.exit(run.stdout + run.stderr)
        return run.stdout + run.stderr, time.perf_counter() - start_s

    def rows(self, runs):
        cases = list(self.workload.changes)
        if self.tool == PEER:
            yield from self._peer_rows([case for case in cases if not case.endswith("_again")], runs)
            return
        flags = self.workload.flags
        # Whole runs share a test's name, and so one baseline entry.
        saved = cases[:1] if self.workload.whole_runs else cases
        saving = [flag for flag in flags if "baseline" not in flag]
        _, seconds = self.pytest(1, saved, *saving, "--infer-save-baseline=baseline")
        if self.workload.whole_runs:
            yield {"change": "saving the baseline", "red": False, "inconclusive": False, "seconds": seconds}
        paired = not any("unkept" in change[1]["model"] for change in self.workload.changes.values())
        if not paired:
            shutil.rmtree(self.folder / "baseline/models")
        for _ in range(runs):
            for group in [[case] for case in cases] if self.workload.whole_runs else [cases]:
                yield from self._infer_rows(group, paired)

    def _infer_rows(self, cases, paired):
        reports = ["--infer-report=r.json", "--junitxml=j.xml"]
        _, whole_s = self.pytest(2, cases, *self.workload.flags, "--infer-baseline=baseline", *reports)
        tests = ElementTree.parse(self.folder / "j.xml").iter("testcase")
        times_s = {each.get("name"): float(each.get("time")) for each in tests}
        for result in json.loads((self.folder / "r.json").read_text())["results"]:
            case = cases[0] if self.workload.whole_runs else result["model"]
            case_s = times_s[result["id"].partition("::")[2]]
            checks, red = result["checks"], result["outcome"] == "failed"
            assert any("pairs" in check for check in checks) == paired, result
            assert red == any(check["verdict"] == "regressed" for check in checks), result
            deciding = [check for check in checks if not paired or check["kind"] == "paired"]
            yield {
                "change": self.workload.changes[case][0],
                "red": red,
                "inconclusive": not red and any(check["verdict"] == "inconclusive" for check in deciding),
                "seconds": whole_s if self.workload.whole_runs else case_s,
                "checks": checks,
            }

    def _peer_rows(self, cases, runs):
        self.pytest(1, cases, "--benchmark-save=old")
        for _ in range(runs):
            log, _ = self.pytest(2, cases, "--benchmark-compare", "--benchmark-compare-fail=median:2%")
            assert "Comparing against benchmarks from" in log, log
            red = re.findall(r"test_case\[(\w+)\].* - Field 'median' has failed", log)
            yield from ({"change": self.workload.changes[case][0], "red": case in red} for case in cases)


def unpack_release(folder):
    archive = subprocess.run(
        ["git", "archive", RELEASE, "pytest_infer"], cwd=HERE.parent, capture_output=True
    )
    if archive.returncode:
        sys.exit(f"Commit {RELEASE} is not in this clone. Run `git fetch --unshallow`.")
    folder.mkdir(exist_ok=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def series_of(workload, load, arguments):
    """The tool and the count of runs of each series."""
    counts = {
        RELEASE: RELEASE_RUNS * (load in workload.release_loads),
        TODAY: workload.runs,
        PEER: workload.peer_runs,
    }
    for tool in arguments.tools:
        runs = counts[tool] and min(counts[tool], arguments.runs or counts[tool])
        for done in range(0, runs, RUNS_PER_BASELINE):
            yield tool, min(RUNS_PER_BASELINE, runs - done)


def measure(workloads, load, packages, arguments, record):
    cpus = sorted(os.sched_getaffinity(0))
    threaded = any(workload.threads > 1 for workload in workloads)
    alone = load == "quiet" and not any(workload.quiet_lanes for workload in workloads)
    lanes = [None] if threaded or alone or arguments.lanes == 1 else cpus[: arguments.lanes]
    free = SimpleQueue()
    for cpu in lanes:
        free.put(cpu)

    def run(job):
        workload, tool, runs = job
        cpu = free.get()
        try:
            with tempfile.TemporaryDirectory() as folder:
                for row in Series(Path(folder), workload, tool, packages[tool], cpu).rows(runs):
                    record({"workload": workload.title, "load": load, "tool": tool, **workload.facts, **row})
        finally:
            free.put(cpu)

    jobs = [
        (each, *series)
        for each in workloads
        if load in each.loads
        for series in series_of(each, load, arguments)
    ]
    # The longest series start first, so that the lanes end together.
    jobs.sort(key=lambda job: -job[0].facts["call_ms"])
    with neighbours(len(cpus) if load == "busy" and jobs else 0), ThreadPoolExecutor(len(lanes)) as pool:
        list(pool.map(run, jobs))


def table(rows):
    cells = {}
    for row in rows:
        title = f"{row['workload']} ({row['call_ms']:.3g} ms, {row['slowdown']:+.1%})"
        cells.setdefault((title, row["load"], row["change"]), {}).setdefault(row["tool"], []).append(row)
    lines = []
    for key, tools in sorted(cells.items()):
        red = {tool: f"{sum(row['red'] for row in each)}/{len(each)}" for tool, each in tools.items()}
        seconds = {
            tool: statistics.median(row["seconds"] for row in each)
            for tool, each in tools.items()
            if tool != PEER
        }
        shown = {tool: f"{each:.1f}" for tool, each in seconds.items()}
        sooner = f"{seconds[RELEASE] / seconds[TODAY]:.1f}" if len(seconds) == 2 else ""
        unsettled = sum(row["inconclusive"] for row in tools.get(TODAY, ()))
        lines.append(
            [*key, red.get(TODAY), unsettled, shown.get(TODAY), red.get(RELEASE), shown.get(RELEASE)]
        )
        lines[-1] += [sooner, red.get(PEER)]
    headers = ["Model (call, slowdown)", "Machine", "Change", "Red", "Inconclusive", "Median s"]
    headers += [f"{RELEASE} red", f"{RELEASE} s", "Times sooner", f"{PEER} red"]
    return tabulate(lines, headers, tablefmt="github", disable_numparse=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parts", nargs="*", choices=list(PARTS), default=list(PARTS))
    parser.add_argument("--runs", type=int, help="at most this many runs in a cell")
    parser.add_argument("--loads", nargs="+", choices=["quiet", "busy"], default=["quiet", "busy"])
    parser.add_argument("--tools", nargs="+", choices=[RELEASE, TODAY, PEER], default=[RELEASE, TODAY, PEER])
    parser.add_argument(
        "--lanes", type=int, default=2, help="series that run at once, each on a core (default: 2)"
    )
    parser.add_argument("--folder", type=Path, help="keep the generated models here, for another run")
    parser.add_argument(
        "--log", type=Path, help="add each case to this JSON Lines file, and show all that it has"
    )
    arguments = parser.parse_args()
    known = arguments.log.read_text().splitlines() if arguments.log and arguments.log.exists() else []
    rows = list(map(json.loads, known))

    def record(row):
        rows.append(row)
        if arguments.log:
            with arguments.log.open("a") as log:
                print(json.dumps(row), file=log)

    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.folder or Path(scratch)).resolve()
        packages = {TODAY: HERE.parent, PEER: HERE.parent, RELEASE: unpack_release(Path(scratch, "release"))}
        for package in {packages[TODAY], packages[RELEASE]}:
            compileall.compile_dir(package / "pytest_infer", quiet=1)
        for part in arguments.parts:
            workloads = list(PARTS[part](folder))
            for load in arguments.loads:
                measure(workloads, load, packages, arguments, record)
    print(table(rows))


if __name__ == "__main__":
    main()
