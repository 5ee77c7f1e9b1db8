"""How much faster a suite of 24 cases is on two cores than on one, and how far its QPS figures move.

    python benchmarks/sharding.py [--rounds 3]

Nothing else may run on the machine meanwhile.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

MODEL = Path(__file__).resolve().parents[1] / "example_suite/models/fashion_cnn.onnx"
SUITE = f"""
import pytest

@pytest.mark.infer(model={str(MODEL)!r}, batches=range(1, 25))
def test_speed(infer):
    infer.benchmark()
"""


def run(folder, workers):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-p",
        "infer",
        "-p",
        "xdist",
        f"-n{workers}",
        "--infer-report=r.json",
    ]
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    start_s = time.perf_counter()
    subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)
    seconds = time.perf_counter() - start_s
    results = json.loads((folder / "r.json").read_text())["results"]
    assert len({result["device"] for result in results}) == max(1, workers)
    return seconds, [result["metrics"]["qps"] for result in results]


def movement(pairs):
    changes = [new / old - 1 for before, after in pairs for old, new in zip(before, after, strict=True)]
    sizes = sorted(map(abs, changes))
    return (
        f"median {statistics.median(changes):+.1%}; half of the cases within {statistics.median(sizes):.1%}, "
        f"nine in ten within {sizes[len(sizes) * 9 // 10]:.1%}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3, choices=range(2, 21), metavar="N")
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "test_speed.py").write_text(SUITE)
        runs = [(run(folder, 0), run(folder, 2)) for _ in range(rounds)]
    one_s, two_s = (statistics.median(each[side][0] for each in runs) for side in (0, 1))
    one_qps, two_qps = ([each[side][1] for each in runs] for side in (0, 1))
    print(f"One core {one_s:.1f} s, two cores {two_s:.1f} s: {one_s / two_s:.2f} times faster.")
    print("QPS, two cores against one:", movement(zip(one_qps, two_qps, strict=True)))
    print("QPS, one core against itself:", movement(pairwise(one_qps)))


if __name__ == "__main__":
    main()
