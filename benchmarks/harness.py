"""Runs a file of suites/ under pytest, in a scratch folder, and prints what it found.

It is also a plugin of that run, which notes the time of each stage and the peak memory.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.metadata import entry_points
from pathlib import Path

import pytest
from tabulate import tabulate

HERE = Path(__file__).resolve().parent
_FIGURES = Path("figures.jsonl")
_stamps_s = {}


def run_pytest(folder, *arguments, plugins=("infer", "harness"), statuses=(0,)):
    """The seconds that it took."""
    paths = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {
        "ORT_DISABLE_TELEMETRY": "1",
        "PYTHONPATH": paths,
        "XDG_CACHE_HOME": str(folder / "cache"),
    }
    for name in "PYTHONDONTWRITEBYTECODE", "PYTEST_DISABLE_PLUGIN_AUTOLOAD":
        environment.pop(name, None)
    # Plugins load by themselves, as a user's do: each `-p NAME` would search all packages again.
    installed = {entry.name for entry in entry_points(group="pytest11")}
    flags = [
        f"-pno:{name}" if name in installed else f"-p{name}" for name in sorted(installed ^ set(plugins))
    ]
    command = [sys.executable, "-m", "pytest", "-q", *flags, *arguments]
    start_s = time.perf_counter()
    run = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if run.returncode not in statuses:
        sys.exit(run.stdout[-4000:] + run.stderr[-4000:])
    return time.perf_counter() - start_s


def run_suite(folder, test, settings, *arguments, **options):
    """Runs `file::test`, which gets `settings` from `job()`. Returns, by name, every value that it noted."""
    file, _, name = test.partition("::")
    shutil.copyfile(HERE / "suites" / f"{file}.py", folder / "test_it.py")
    (folder / "job.json").write_text(json.dumps(settings, default=str))
    (folder / _FIGURES).write_text("")
    selection = f"test_it.py::{name}" if name else "test_it.py"
    figures = {"wall_s": [run_pytest(folder, selection, *arguments, **options)]}
    for line in (folder / _FIGURES).read_text().splitlines():
        for key, value in json.loads(line).items():
            figures.setdefault(key, []).append(value)
    return figures


def pooled(runs):
    return {key: [value for run in runs for value in run[key]] for key in runs[0]}


def job():
    return json.loads(Path("job.json").read_text())


def note(**figures):
    with _FIGURES.open("a") as file:
        print(json.dumps(figures), file=file)


def peak_rss_mb():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def pytest_collection():
    _stamps_s["start"] = time.perf_counter()


@pytest.hookimpl(wrapper=True)
def pytest_runtestloop():
    _stamps_s["collect_s"] = time.perf_counter()
    outcome = yield
    _stamps_s["run_s"] = time.perf_counter()
    return outcome


def pytest_unconfigure():
    _stamps_s["finish_s"] = time.perf_counter()
    stamps_s = list(_stamps_s.values())
    stages = {name: stamps_s[at] - stamps_s[at - 1] for at, name in enumerate(_stamps_s) if at}
    note(**stages, pytest_mb=peak_rss_mb())


def row(title, values, baselines, target="", *, difference=False):
    """Medians, and the median change within a pair, with the middle half of the changes."""
    changes = [a - b if difference else a / b for a, b in zip(values, baselines, strict=True)]
    form = "{:+.1f}" if difference else "x{:.3f}"
    spread = ""
    if len(changes) > 1:
        low, _, high = statistics.quantiles(changes, method="inclusive")
        spread = f"{form.format(low)} to {form.format(high)}"
    medians = (f"{statistics.median(each):.4g}" for each in (values, baselines))
    return [title, *medians, form.format(statistics.median(changes)), spread, len(changes), target]


def parser_of(description, parts):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    return parser


def print_parts(parts, arguments):
    """Each part gets a folder and the arguments, and yields rows."""
    rows = []
    for name in arguments.parts:
        start_s = time.perf_counter()
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "pytest.ini").touch()
            rows += parts[name](Path(folder), arguments)
        print(f"{name}: {time.perf_counter() - start_s:.0f} s", file=sys.stderr)
    headers = ["figure", "measured", "baseline", "change", "middle half", "pairs", "target"]
    print(tabulate(rows, headers, tablefmt="github", disable_numparse=True))
