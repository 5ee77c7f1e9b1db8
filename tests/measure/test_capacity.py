"""The search for a capacity, and pairs under load, on a simulated queue."""

import heapq
import math

import numpy as np
import pytest

from pytest_infer import InputError, LimitBreached, Unjudged
from pytest_infer.api.capacity import bound_of
from pytest_infer.measure.arrivals import random_arrivals, waits
from pytest_infer.measure.capacity import Search
from pytest_infer.measure.paired.pair import WHOLE
from pytest_infer.measure.paired.pairing import PairContext
from pytest_infer.measure.paired.traffic import MEAN, Arrivals, Capacities, Throughput


class Simulated:
    """`workers` take `cost_ms(batch)` for each query. `delay_ms` is added, and holds up no other query."""

    def __init__(self, cost_ms, workers=1, delay_ms=0):
        self.cost_ms = cost_ms if callable(cost_ms) else lambda batch: cost_ms
        self.workers, self.delay_ms, self.spent_s, self.sent = workers, delay_ms, 0, []

    def time_queries(self, queries):
        streams, workers, latencies_s = [0.0] * queries.streams, [0.0] * self.workers, []
        self.sent.append(queries)
        for at, batch in enumerate(queries.batches):
            due_s = streams[0] if queries.arrivals_s is None else queries.arrivals_s[at]
            done_s = max(due_s, streams[0], workers[0]) + self.cost_ms(batch) / 1e3
            heapq.heapreplace(workers, done_s)
            heapq.heapreplace(streams, done_s + self.delay_ms / 1e3)
            latencies_s.append(done_s + self.delay_ms / 1e3 - due_s)
        self.spent_s += max(streams)
        latencies_ns = (np.array(latencies_s) * 1e9).astype(np.int64)
        return {"latencies_ns": latencies_ns, "wall_s": max(streams), "busy_share": 0}

    def suspend(self):
        pass


def theory_per_s(service_ms, bound_ms, percent):
    """By Erlang's formula for the waits of an M/D/1 queue."""

    def share_within(load, wait):
        terms = ((load * (k - wait), k) for k in range(math.floor(wait) + 1))
        return (1 - load) * math.fsum(x**k / math.factorial(k) * math.exp(-x) for x, k in terms)

    loads = np.arange(0.01, 0.99, 0.001)
    return (
        max(x for x in loads if share_within(x, bound_ms / service_ms - 1) >= percent / 100)
        * 1e3
        / service_ms
    )


def search(engine, streams=1, max_s=60, **bound):
    return Search(engine, bound_of(bound), 1, streams, max_s).run()


@pytest.mark.parametrize(
    ("service_ms", "bound_ms", "percent"),
    [(10, 100, 99), (5, 100, 99), (20, 100, 99), (2, 10, 99), (20, 60, 90)],
)
def test_a_fixed_service_time_gives_the_capacity_of_queueing_theory(service_ms, bound_ms, percent):
    engine = Simulated(service_ms)
    found = search(engine, **{f"max_p{percent}_ms": bound_ms})
    assert found.kept_per_s == pytest.approx(theory_per_s(service_ms, bound_ms, percent), rel=0.15)
    assert 0 < found.low_per_s <= found.kept_per_s < found.high_per_s <= 1.001e3 / service_ms
    assert found.kept_per_s in [probe.per_s for probe in found.probes]
    assert engine.spent_s < 61


def test_a_loose_bound_never_gives_a_rate_whose_queue_grows():
    assert 170 < search(Simulated(5), max_p99_ms=60_000).kept_per_s < 200


def test_a_server_with_several_workers_is_not_held_to_one():
    assert 650 < search(Simulated(10, workers=8), 64, max_p99_ms=50).kept_per_s < 800


def test_no_capacity_is_made_up():
    with pytest.raises(LimitBreached, match="takes at least 150"):
        search(Simulated(150))
    with pytest.raises(LimitBreached, match="No rate that was tried"):
        Search(Simulated(lambda batch: 2 if batch < 19 else 150), bound_of({}), 20, 1, 60).run()
    with pytest.raises(Unjudged, match="662 queries"):
        search(Simulated(300), max_p99_ms=1000)


@pytest.mark.parametrize(
    "bound", [{"p99_ms": 1}, {"max_mean_ms": 1}, {"max_p99_ms": 0}, {"max_p9_ms": 1, "a": 1}]
)
def test_a_bad_bound_is_refused(bound):
    with pytest.raises(InputError, match="capacity"):
        bound_of(bound)


@pytest.mark.parametrize("seed", range(5))
def test_the_waits_are_those_of_a_queue(seed):
    arrivals, free, expected = random_arrivals(200, seed), 0, []
    for arrival in arrivals:
        expected.append(max(0, free - arrival))
        free = max(free, arrival) + 0.8
    assert waits(arrivals, 0.8) == pytest.approx(expected, abs=1e-9)


def ratios(workload, candidate, other):
    pairs = workload.side_by_side({0: candidate, 1: other}, PairContext(0, 0, 1))
    assert candidate.sent == other.sent
    return {name: math.exp(pair.log_ratio) for name, pair in pairs.items()}


def test_pairs_under_load_judge_throughput_and_not_a_lone_call():
    assert ratios(Throughput(1, 4, 100), Simulated(15, workers=4), Simulated(10)) == {
        WHOLE: pytest.approx(0.375)
    }
    one_slow_input = Simulated(lambda batch: 10 + 80 * (batch == 31))
    assert ratios(Throughput(32, 4, 100), one_slow_input, Simulated(10))[WHOLE] == pytest.approx(1.25)


def test_pairs_on_the_same_arrivals_judge_latency():
    assert ratios(Arrivals(1, 64, 20), Simulated(10), Simulated(10)) == {WHOLE: 1, MEAN: 1}
    assert ratios(Arrivals(1, 64, 20), Simulated(10, delay_ms=5), Simulated(10))[WHOLE] == pytest.approx(1.5)


def test_pairs_see_a_capacity_that_a_delay_lowers_at_the_same_throughput():
    workload = Capacities(1, 32, 100, bound_of({}))
    assert ratios(workload, Simulated(10, delay_ms=50), Simulated(10))[WHOLE] > 1.2
