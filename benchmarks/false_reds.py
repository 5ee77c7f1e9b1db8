"""How often the paired check's statistics fail an unchanged model, on simulated machines.

    python benchmarks/false_reds.py [--cases 30000]

No model runs. Seeded timings with drift, heavy tails and a bias for each load go through the real rules.
"""

import argparse
import math
import statistics
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import numpy as np
from tabulate import tabulate

from pytest_infer.measure.paired.pair import WHOLE, Pair, deviation, middle_mean
from pytest_infer.measure.paired.stalls import tails_of
from pytest_infer.results.measurement import RawTimings, Timings
from pytest_infer.verdicts.paired.trial import Trial

MAX_S = 60
CHUNK = 500


@dataclass(frozen=True)
class Machine:
    title: str
    tolerance: float
    call_ms: float
    load_ms: float
    bias: float
    """The standard deviation of a load's own speed. It has the heavy tails of Student's t with 4 degrees."""
    noise: float
    rounds: int
    calls: int
    slowdown: float
    """The real slowdown that it should catch."""


MACHINES = [
    Machine("1 ms, 2% allowed", 0.02, 1, 10, 0.015, 0.02, 6, 3, 0.05),
    Machine("50 ms, 5% allowed", 0.05, 50, 400, 0.01, 0.01, 4, 1, 0.09),
    Machine("750 ms, 5% allowed", 0.05, 750, 2000, 0.01, 0.005, 1, 1, 0.09),
]


def timings_ns(machine, generator, stall_share, rounds, factors):
    """The speed swings by a quarter, and up to 3 calls in 100 take three times as long, on either side."""
    shape = (rounds, len(factors), machine.calls)
    moments_s = np.arange(math.prod(shape)).reshape(shape) * min(machine.call_ms, 30) / 1e3
    drift = 1 + 0.125 * np.sin(moments_s + generator.uniform(0, 2 * math.pi))
    # The sides go first in turn, so neither always meets the earlier moment.
    drift[1::2] = drift[1::2, ::-1]
    noise = np.exp(machine.noise * generator.standard_t(3, shape) / math.sqrt(3))
    stalls = 1 + 2 * (generator.random(shape) < stall_share)
    loads = np.exp(machine.bias * generator.standard_t(4, len(factors)) / math.sqrt(2)) * factors
    return (machine.call_ms * 1e6 * drift * noise * stalls * loads[:, None]).astype(np.int64)


def verdict(machine, generator, slowdown):
    """The outcome, and the pairs that it took."""
    stall_share = generator.uniform(0, 0.03) / (1 + machine.call_ms / 10)
    alone = max(5, int(1000 / machine.call_ms)) // machine.calls
    latencies_ns = timings_ns(machine, generator, stall_share, alone, [1 + slowdown]).ravel()
    own = tails_of(Timings(operation="benchmark", raw=RawTimings(series_ns={"": latencies_ns})), [0], None)
    trial = Trial({WHOLE: machine.tolerance, "p99_ms": 0.5, "mean_ms": 0.5}, own)
    elapsed_s = pairs = 0
    while trial.is_open:
        affordable = int(MAX_S / 24 / 2 / machine.call_ms * 1e3)
        rounds = max(machine.rounds, math.ceil(min(trial.calls_wanted, affordable) / machine.calls))
        turns_ns = timings_ns(machine, generator, stall_share, rounds, [1 + slowdown, 1])
        log_ratios = np.log(turns_ns[:, 0] / turns_ns[:, 1])
        elapsed_s, pairs = elapsed_s + turns_ns.sum() / 1e9 + 2 * machine.load_ms / 1e3, pairs + 1
        late, error = elapsed_s * (1 + 1 / pairs) > MAX_S, deviation(log_ratios) / math.sqrt(rounds)
        trial.add(
            {WHOLE: Pair(middle_mean(log_ratios), error, turns_ns, elapsed_s, late, machine.call_ms >= 30)}
        )
    verdicts = {trial.findings[WHOLE].verdict, *(each.verdict for each in trial.tails.values())}
    return next((each for each in ("regressed", "inconclusive") if each in verdicts), "ok"), pairs


def chunk(job):
    machine, slowdown, seed = job
    generator = np.random.default_rng(seed)
    return [verdict(machine, generator, slowdown) for _ in range(CHUNK)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cases", type=int, default=30_000, help="unchanged cases on each machine")
    cases, lines = parser.parse_args().cases, []
    with ProcessPoolExecutor() as pool:
        for machine in MACHINES:
            for slowdown, count in (0, cases), (machine.slowdown, 2 * CHUNK):
                jobs = [(machine, slowdown, seed) for seed in range(math.ceil(count / CHUNK))]
                verdicts, pairs = zip(*(each for done in pool.map(chunk, jobs) for each in done), strict=True)
                counts = (verdicts.count(each) for each in ("regressed", "inconclusive"))
                lines.append(
                    [machine.title, f"{slowdown:+.0%}", len(verdicts), *counts, statistics.median(pairs)]
                )
    headers = ["Simulated model", "Change", "Cases", "Red", "Inconclusive", "Median pairs"]
    print(tabulate(lines, headers, tablefmt="github"))


if __name__ == "__main__":
    main()
