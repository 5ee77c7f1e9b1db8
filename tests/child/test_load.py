"""Benchmarks under load. The model sleeps, and limits are far from its latencies."""

import re
from functools import partial

import numpy as np
import pytest
from stored_check import stored_checks

from pytest_infer import InputError
from pytest_infer.child import loadgen
from pytest_infer.child.concurrent import Stream
from pytest_infer.child.traffic import Traffic
from pytest_infer.measure.timing import keeps_rising, percentile

SLEEPER = """
import itertools, threading, time

def load(case):
    count = itertools.count()

    def call(inputs):
        in_stream = threading.current_thread().name != "MainThread"
        if next(count) > 20 and case.options.get("breaks") and in_stream:
            raise RuntimeError("broke under load")
        time.sleep(case.options.get("ms", 2) / 1e3)
        return {}

    return call
"""


@pytest.fixture
def sleeper(suite):
    suite.write("sleeper.py", SLEEPER)
    return suite


@pytest.mark.full_tier
def test_a_server_fails_above_its_capacity_and_passes_well_below(sleeper):
    sleeper.test("""
        pytestmark = [
            pytest.mark.infer(model="sleeper.py", duration=0.5),
            pytest.mark.infer_limits(max_p99_ms=500),
        ]

        @pytest.mark.infer(options={"ms": 10})
        def test_above(infer):
            infer.benchmark(scenario="server", queries_per_s=400)

        @pytest.mark.infer(options={"ms": 0.1})
        def test_below(infer):
            infer.benchmark(scenario="server", queries_per_s=400)
    """)
    above, below = sleeper.run().results
    assert [check["verdict"] for row in (above, below) for check in row["checks"]] == ["breached", "ok"]
    assert above["metrics"]["qps"] <= 100
    assert below["metrics"]["calls"] >= 662


def test_a_short_run_does_not_let_an_overloaded_server_pass(sleeper):
    sleeper.test("""
        @pytest.mark.infer(model="sleeper.py", options={"ms": 2}, duration=0.3, max_duration=2)
        @pytest.mark.infer_limits(max_p90_ms=60_000)
        def test_it(infer):
            infer.benchmark(scenario="server", queries_per_s=1000)
    """)
    (check,) = sleeper.run().results[0]["checks"]
    assert check["verdict"] == "inconclusive"
    assert "faster than they are answered" in check["message"]


@pytest.mark.parametrize(("utilisation", "grows"), [(0.3, False), (0.6, False), (1.2, True), (3, True)])
def test_a_growing_queue_is_told_from_a_steady_one(utilisation, grows):
    for seed in range(20):
        waits = [0.0]
        for gap in np.random.default_rng(seed).exponential(1 / utilisation, 2000):
            waits.append(max(0, waits[-1] + 1 - gap))
        assert keeps_rising(((np.array(waits) + 1) * 1e6).astype(np.int64)) == grows


@pytest.mark.full_tier
def test_a_servers_baseline_judges_latency_since_its_qps_is_fixed(sleeper):
    source = """
        @pytest.mark.infer(model="sleeper.py", options={{"ms": {ms}}}, duration=0.5)
        def test_it(infer):
            infer.benchmark(scenario="server", queries_per_s=20)
    """
    sleeper.test(source.format(ms=1))
    sleeper.run("--infer-save-baseline=base").assert_outcomes(passed=1)
    sleeper.test(source.format(ms=25))
    assert "p50_ms regressed" in sleeper.run("--infer-baseline=base").text


def test_a_slow_median_alone_does_not_fail_a_server():
    saved = {"p50_ms": 2, "min_ms": 1}

    def verdict(today):
        (check,) = stored_checks(today | {"qps": 50}, saved | {"qps": 50}, 0.5, "1x4, scenario server")
        return check.verdict

    assert verdict({"p50_ms": 20, "min_ms": 1.1}) == "inconclusive"
    assert verdict(saved) == "ok"


def test_the_wording_that_baselines_store_stays():
    assert str(Traffic(2, "server", 200.0)) == "scenario server, 200 queries a second, 2 streams"


@pytest.mark.usefixtures("workers_in_full_tier")
def test_every_kind_of_load_goes_into_a_baseline_and_leaves_no_files(sleeper, workers):
    sleeper.write("audit.config", "*.*.min_query_count = 1000000")
    source = """
        @pytest.mark.infer(model="sleeper.py", batches=[2], stored_tolerance="9000%")
        def test_load(infer):
            streams = infer.benchmark(concurrency={streams}, label="streams")
            assert streams.qps * streams.mean_ms / 1e3 > 2 * 1.5, "the calls did not overlap"
            assert infer.benchmark(scenario="SingleStream", label="single").min_ms >= 2
            assert infer.benchmark(scenario="multi-stream", label="multi").min_ms >= 4 * 2
            offline = infer.benchmark(scenario="offline", concurrency=2, label="offline")
            assert set(offline) == {{"qps", "calls", "cpu_wait"}}
            assert offline.calls > 2 and offline.qps > 20, "each call counts, not the one query"
            assert "cpu_wait" in streams
    """
    sleeper.test(source.format(streams=4))
    sleeper.run(workers, "--infer-save-baseline=base").assert_outcomes(passed=1)
    sleeper.test(source.format(streams=10))
    run = sleeper.run(workers, "--infer-baseline=base")
    run.assert_outcomes(failed=1)
    verdicts = {
        each["metric"]: each["verdict"] for each in run.results[0]["checks"] if "qps" in each["metric"]
    }
    assert verdicts == {"streams_qps": "unjudged", "single_qps": "ok", "multi_qps": "ok", "offline_qps": "ok"}
    assert not list(sleeper.path.rglob("mlperf*"))


def test_an_error_under_load_fails_the_test_and_does_not_hang(sleeper):
    sleeper.test("""
        @pytest.mark.infer(model="sleeper.py", options={"breaks": True}, duration=0.5, timeout=60)
        @pytest.mark.parametrize(
            "load",
            [{"concurrency": 2}, {"scenario": "offline"}, {"scenario": "server", "queries_per_s": 200}],
        )
        def test_load(infer, load):
            infer.benchmark(**load)
    """)
    assert ["broke under load" in row["message"] for row in sleeper.run().results] == [True] * 3


@pytest.mark.parametrize("traffic", [Traffic(2, "server", 2000), Traffic(1, "multi-stream")], ids=str)
def test_latencies_are_those_of_loadgens_own_summary(monkeypatch, traffic):
    class Engine:
        run = close = partial(lambda *_: np.sort(np.arange(1000)))

    summaries, read_trace = [], loadgen._read_trace

    def reading_both(path, **arguments):
        summaries.append(path.with_name("mlperf_log_summary.txt").read_text())
        return read_trace(path, **arguments)

    monkeypatch.setattr(loadgen, "_read_trace", reading_both)
    streams = [Stream() for _ in range(traffic.streams)]
    for stream in streams:
        stream.load(Engine, [{}])
    latencies_ns = loadgen.LoadGenScenario(streams, traffic, batch=1, seed=1).run(0.1)["latencies_ns"]
    for stream in streams:
        stream.close()
    stated = {
        name: int(ns) for name, ns in re.findall(r"(Min|Max|Mean) latency \(ns\) *: (\d+)", summaries[0])
    }
    assert (latencies_ns.min(), percentile(latencies_ns, 100)) == (stated["Min"], stated["Max"])
    assert latencies_ns.mean() == pytest.approx(stated["Mean"], abs=1)


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ((0, None, None), "at least 1"),
        ((1, "sever", 5), "Did you mean 'server'"),
        ((1, "server", None), "go together"),
        ((1, "offline", 5), "go together"),
        ((1, "server", -5), "above 0"),
    ],
)
def test_a_wrong_load_is_explained(arguments, advice):
    with pytest.raises(InputError, match=advice):
        Traffic.parse(*arguments)
