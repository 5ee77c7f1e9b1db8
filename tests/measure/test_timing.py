from contextlib import nullcontext
from functools import partial
from itertools import chain, repeat

import numpy as np
import pytest

from pytest_infer.child import sequential
from pytest_infer.child.feed import Feed
from pytest_infer.measure import timing


class Scripted:
    """The engine's real timing loop on a fake clock. Each shape's calls take its listed times, in ms."""

    def __init__(self, monkeypatch, *scripts):
        self.now_ns = 0
        self.order = []
        self.outputs = [np.ones(2)]
        self._scripts = [chain(script, repeat(script[-1])) for script in scripts]
        monkeypatch.setattr(sequential, "perf_counter_ns", lambda: self.now_ns)
        batches = [{"x": np.array(shape)} for shape in range(len(scripts))]
        feed = Feed(lambda inputs: partial(self._run, int(inputs["x"])), batches)
        self.loop = sequential.Sequential(feed, len(scripts))

    def _run(self, shape):
        self.order.append(shape)
        self.now_ns += int(next(self._scripts[shape]) * 1e6)
        return self.outputs

    def warm_up(self, seconds, batch):
        return self.loop.warm_up(seconds, batch)

    def time(self, seconds):
        return self.loop.run(seconds)


def timed(engine, seconds=1, batch=1):
    result = timing.Timing(engine, batch, lambda text: None)
    result.extend(seconds)
    return result


@pytest.mark.parametrize("script", [[4500, 10], [4500, 300, 80, 40, 20, 12, 10]])
def test_warm_up_outlasts_slow_first_calls(monkeypatch, script):
    engine = Scripted(monkeypatch, script)
    assert timing.warm_up(engine, [0], 30)
    result = timed(engine)
    result.drop_cold_start()
    assert result.metrics()["max_ms"] == 10


def test_a_long_call_is_warmed_up_once_and_gives_its_waits_and_its_outputs_for_free(monkeypatch):
    engine = Scripted(monkeypatch, [900, 600])
    monkeypatch.setattr(sequential.linux, "foreign_waits", lambda: nullcontext(lambda: 100_000_000))
    assert timing.warm_up(engine, [0], 30)
    result = timed(engine)
    assert result.metrics()["max_ms"] == 600
    assert (len(engine.order), result.net_ns.tolist()) == (3, [500_000_000] * 2)
    assert engine.loop.finite_batches == [0, 0]
    for unchecked in ([np.float32([np.nan])], {"y": np.float32([np.inf])}, object(), []):
        engine.outputs = unchecked
        timed(engine, 0)
        assert engine.loop.finite_batches == []


def test_each_shape_is_warmed_up(monkeypatch):
    engine = Scripted(monkeypatch, [100, 10], [200, 20])
    assert timing.warm_up(engine, [0, 1], 30)
    assert set(timed(engine).latencies_ns) == {10e6, 20e6}


def test_batches_of_one_shape_share_a_warm_up():
    batches = [{"x": np.ones((1, length))} for length in (3, 5, 3)]
    assert sorted(batches[index]["x"].size for index in timing.distinct_shapes(batches)) == [3, 5]


def test_warm_up_gives_up_when_its_time_is_spent(monkeypatch):
    engine = Scripted(monkeypatch, [1000 * 0.8**call for call in range(20)], [1])
    assert not timing.warm_up(engine, [0, 1], 4)
    assert engine.order.count(0) == 3


def test_a_plateau_that_fooled_the_warm_up_is_dropped(monkeypatch):
    engine = Scripted(monkeypatch, [50] * 10 + [10])
    timing.warm_up(engine, [0], 30)
    result = timed(engine)
    assert result.metrics()["max_ms"] == 50
    result.drop_cold_start()
    assert result.metrics()["max_ms"] == 10


def test_a_later_stall_is_kept(monkeypatch):
    result = timed(Scripted(monkeypatch, [10, 10, 300, 10]))
    result.drop_cold_start()
    assert result.metrics()["max_ms"] == 300


def test_qps_is_samples_per_second_of_wall_clock(monkeypatch):
    engine = Scripted(monkeypatch, [10], [40])
    metrics = timed(engine, batch=8).metrics()
    assert engine.now_ns == 1e9
    assert (metrics["qps"], metrics["mean_ms"], metrics["calls"]) == (320, 25, 40)


def test_batches_are_cycled_across_blocks(monkeypatch):
    engine = Scripted(monkeypatch, [300], [300], [300])
    timed(engine, 2)
    assert engine.order == [0, 1, 2, 0, 1, 2, 0]


@pytest.mark.parametrize(
    ("count", "percent", "rank"),
    [(1, 99, 1), (4, 50, 2), (5, 50, 3), (10, 99, 10), (100, 99, 99), (100, 7, 7), (1000, 99.9, 999)],
)
def test_percentiles_are_nearest_rank(count, percent, rank):
    assert timing.percentile(np.random.default_rng(0).permutation(count) + 1, percent) == rank


def test_paired_calls_leave_out_waits_for_other_processes(monkeypatch):
    engine = Scripted(monkeypatch, [1, 5, 1, 0.01])
    waits_ns = iter([0, 0, 0, 4_000_000, 3_000_000])
    monkeypatch.setattr(sequential.linux, "foreign_waits", lambda: nullcontext(lambda: next(waits_ns)))
    assert engine.loop.time_net(4, 0) == [1_000_000, 1_000_000, 1_000_000, 10_000]
