"""How the gate judges a FastAPI service under load, and how close a capacity is to queueing theory.

    python benchmarks/services.py [--runs 20] [--parts gate capacity]

Nothing else may run on the machine meanwhile.
"""

import argparse
import json
import math
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import harness
from tabulate import tabulate

APP = """
import asyncio, time
from fastapi import Body, FastAPI

PASS_MS, BATCHING = 8, False
app, waiting = FastAPI(), []

def compute():
    end_s = time.thread_time() + PASS_MS / 1e3
    while time.thread_time() < end_s:
        pass

@app.get("/health")
async def health():
    return "ok"

@app.post("/predict")
async def predict(rows: list = Body()):
    if not BATCHING:
        compute()
        return rows
    waiting.append(done := asyncio.Event())
    if len(waiting) == 1:
        await asyncio.sleep(0.004)
        compute()
        while waiting:
            waiting.pop().set()
    await done.wait()
    return rows
"""
SERVICE = """
import httpx, numpy as np, pytest
from pytest_infer import Service

HTTP = httpx.Client(trust_env=False)

def predict(inputs, url):
    return HTTP.post(f"{url}/predict", json=inputs["input"].tolist()).raise_for_status().json()

@pytest.mark.infer(model=Service(["uvicorn", "app:app", "--port", "{port}"], client=predict))
def test_service(infer):
    infer.benchmark(np.ones((1, 16)), concurrency=4)
"""
FIXED = """
import time

def load(case):
    def call(inputs):
        end_s = time.perf_counter() + case.options["ms"] / 1e3
        while time.perf_counter() < end_s:
            pass
        return {"y": 0}
    return call
"""
CAPACITY = """
import pytest

@pytest.mark.infer(model="fixed.py")
def test_capacity(infer):
    infer.capacity({}, max_p99_ms=100)
"""


def result_of(folder, test, *flags):
    start_s = time.monotonic()
    harness.run_pytest(folder, test, "--infer-report=r.json", *flags, statuses=(0, 1))
    return json.loads((folder / "r.json").read_text())["results"][0], time.monotonic() - start_s


def gate(folder, runs):
    # A call takes about 2 ms beside the pass, in HTTP and in the client, which shares the core.
    changes = {
        "a comment": (APP + "# A comment.\n", runs),
        "15% less throughput": (APP.replace("= 8,", "= 9.7,"), runs),
        "batching": (APP.replace("8, False", "8, True"), max(1, runs // 4)),
    }
    rows = []
    for title, (app, count) in changes.items():
        (folder / "app.py").write_text(app)
        found = [result_of(folder, "test_service.py", "--infer-against=main") for _ in range(count)]
        checks = [next(each for each in row["checks"] if each["kind"] == "paired") for row, _ in found]
        seconds = [each for _, each in found]
        rows.append(
            {
                "Change": title,
                "Red": f"{sum(row['outcome'] == 'failed' for row, _ in found)}/{count}",
                **{
                    name: sum(each["verdict"] == name for each in checks)
                    for name in ("improved", "inconclusive")
                },
                "QPS read as": f"{statistics.median(each['change'] for each in checks):+.1%}",
                "Seconds": f"{statistics.median(seconds):.0f}, at most {max(seconds):.0f}",
            }
        )
        print(rows[-1], flush=True)
    return rows


def theory_per_s(service_ms, bound_ms=100, share=0.99):
    """The highest rate of an M/D/1 queue that keeps the bound, by Erlang's formula for its waits."""

    def share_within(load, wait):
        terms = ((load * (k - wait), k) for k in range(math.floor(wait) + 1))
        return (1 - load) * math.fsum(x**k / math.factorial(k) * math.exp(-x) for x, k in terms)

    loads = (step / 1000 for step in range(1, 990))
    return max(x for x in loads if share_within(x, bound_ms / service_ms - 1) >= share) * 1e3 / service_ms


def capacity(folder):
    rows = []
    for service_ms in (5, 10, 20):
        row, seconds = result_of(folder, "test_capacity.py", f"--infer-option=ms={service_ms}")
        found = {name: round(value, 1) for name, value in row["metrics"].items() if "capacity" in name}
        ratio = row["metrics"]["capacity_qps"] / theory_per_s(service_ms)
        rows.append(
            {"Service ms": service_ms, **found, "Over theory": f"x{ratio:.2f}", "Seconds": round(seconds)}
        )
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--parts", nargs="+", choices=["gate", "capacity"], default=["gate", "capacity"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        files = {"app.py": APP, "test_service.py": SERVICE, "fixed.py": FIXED, "test_capacity.py": CAPACITY}
        for file, text in {**files, "pytest.ini": "", ".gitignore": "cache\n*.json*\n__*__"}.items():
            (folder / file).write_text(text)
        git = ["git", "-c", "user.name=Benchmark", "-c", "user.email=benchmark@example.invalid"]
        for words in (["init", "-qb", "main"], ["add", "."], ["commit", "-qm", "Start"]):
            subprocess.run([*git, *words], cwd=folder, check=True)
        for part in arguments.parts:
            rows = gate(folder, arguments.runs) if part == "gate" else capacity(folder)
            print(tabulate(rows, "keys", tablefmt="github"))


if __name__ == "__main__":
    main()
