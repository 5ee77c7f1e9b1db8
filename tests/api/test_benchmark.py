from itertools import chain, cycle, repeat
from types import SimpleNamespace

import numpy as np
import pytest

from pytest_infer.api.timings import measure_until_settled
from pytest_infer.measure.batches import TimedInputs
from pytest_infer.measure.benchmark_plan import BenchmarkPlan
from pytest_infer.verdicts.limits import LimitSet


class FakeEngine:
    """Its calls take the given times, in ms."""

    batch = 1
    self_timed = summarises = has_fixed_kernels = False

    def __init__(self, times_ms):
        self._times_ms = repeat(times_ms) if np.isscalar(times_ms) else times_ms

    def run(self, inputs):
        next(self._times_ms)

    def prepare(self, batches, largest):
        pass

    def watch_power(self):
        return None

    def usage(self):
        return {}

    def finite_batches(self):
        return []

    def time(self, seconds, batch=None):
        latencies_ns = []
        while not latencies_ns or sum(latencies_ns) < seconds * 1e9:
            latencies_ns.append(int(next(self._times_ms) * 1e6))
        return {"latencies_ns": np.array(latencies_ns), "wall_s": sum(latencies_ns) / 1e9}

    warm_up = time


def measure(*loads, max_s=60, prefix="", **limits):
    """Benchmarks on exactly these loads, and gives the metrics, the notes and the verdicts by metric."""
    engines = map(FakeEngine, loads)
    settings = SimpleNamespace(duration_s=1, max_duration_s=max_s)
    parsed = LimitSet.parse(limits).limits if limits else ()
    plan = BenchmarkPlan(
        TimedInputs.of([{"x": np.ones(1)}]), settings, lambda text: None, prefix.removesuffix("_")
    )
    measured, checks = measure_until_settled(plan, parsed, next(engines), lambda: next(engines))
    assert next(engines, None) is None
    verdicts = {limit.metric: check.verdict for limit, check in checks.items()}
    return SimpleNamespace(metrics=measured.metrics, notes=measured.notes, verdicts=verdicts)


def test_a_slow_first_call_is_in_no_metric():
    metrics = measure(chain([4500], repeat(10))).metrics
    assert (metrics["max_ms"], metrics["qps"], metrics["calls"]) == (10, 100, 100)


def test_the_time_lost_to_a_cold_plateau_is_measured_again():
    metrics = measure(chain([50] * 12, repeat(10))).metrics
    assert metrics["max_ms"] == 10
    assert metrics["calls"] >= 100


def test_a_slow_model_gets_several_calls():
    assert measure(2000).metrics["calls"] == 5


def test_measuring_goes_on_until_a_percentile_is_settled():
    reading = measure(10, max_p99_ms=20)
    assert reading.verdicts == {"p99_ms": "ok"}
    assert 662 <= reading.metrics["calls"] < 700


def test_measuring_on_ends_at_the_longest_duration():
    reading = measure(10, max_s=3, max_p99_ms=20, max_p90_ms=20)
    assert reading.verdicts == {"p99_ms": "inconclusive", "p90_ms": "ok"}
    assert reading.metrics["calls"] == 300


def test_a_limit_on_the_true_percentile_is_inconclusive():
    assert measure(cycle([10] * 9 + [15]), max_s=10, max_p90_ms=12).verdicts == {"p90_ms": "inconclusive"}


def test_a_percentile_beyond_its_limit_gets_more_time_and_never_passes_as_open():
    reading = measure(cycle([25] * 49 + [100]), max_s=2, max_p99_ms=50)
    assert (reading.verdicts, reading.metrics["p99_ms"]) == ({"p99_ms": "unjudged"}, 100)
    assert 5.9 < reading.metrics["calls"] * reading.metrics["mean_ms"] / 1e3 < 6.2
    once = measure(chain([25] * 20, [100], repeat(25)), max_s=1, max_p99_ms=50)
    assert (once.verdicts, once.metrics["p99_ms"]) == ({"p99_ms": "inconclusive"}, 25)


def test_periodic_stalls_breach_the_tail_and_not_the_median():
    loads = [cycle([10] * 19 + [50]) for _ in range(2)]
    assert measure(*loads, max_p50_ms=20, max_p99_ms=20).verdicts == {"p50_ms": "ok", "p99_ms": "breached"}


def test_a_breach_on_two_loads_stands():
    assert measure(20, 20, min_qps=90).verdicts == {"qps": "breached"}


def test_a_breach_that_a_fresh_load_lacks_is_only_noted():
    reading = measure(20, 10, min_qps=90)
    assert (reading.verdicts, reading.metrics["qps"]) == ({"qps": "ok"}, 100)
    assert "did not confirm" in reading.notes[0]


def test_a_breach_first_seen_on_the_last_load_is_inconclusive():
    reading = measure(20, 40, 80, max_mean_ms=15, max_min_ms=30, max_max_ms=60)
    assert reading.verdicts == {"mean_ms": "breached", "min_ms": "breached", "max_ms": "inconclusive"}


def test_a_breach_that_comes_back_is_not_noted_as_unconfirmed():
    reading = measure(20, 5, 20, max_mean_ms=15, min_min_ms=8)
    assert reading.verdicts == {"mean_ms": "breached", "min_ms": "ok"}
    assert [note.split()[0] for note in reading.notes] == ["min_ms"]


@pytest.mark.parametrize(("prefix", "judged"), [("", "p90_ms"), ("long_", "long_p90_ms")])
def test_a_label_keeps_limits_apart(prefix, judged):
    assert measure(10, prefix=prefix, max_p90_ms=20, max_long_p90_ms=20).verdicts == {judged: "ok"}


def test_a_real_breach_is_confirmed_on_a_fresh_load(suite):
    suite.write(
        "sleepy.py",
        """
        import time
        from pathlib import Path

        def load(case):
            log = Path(case.options["log"])
            is_first = not log.exists()
            with log.open("a") as file:
                file.write("x")
            slow = is_first or log.name == "always"
            return lambda inputs: time.sleep(0.1 if slow else 0) or {}
        """,
    )
    suite.test("""
        pytestmark = [pytest.mark.infer(model="sleepy.py"), pytest.mark.infer_limits(max_min_ms=99)]

        @pytest.mark.infer(options={"log": "always"})
        def test_always(infer):
            infer.benchmark()

        @pytest.mark.infer(options={"log": "once"})
        def test_once(infer):
            infer.benchmark()
    """)
    run = suite.run("--infer-max-duration=0.2")
    run.assert_outcomes(passed=1, failed=1)
    assert "above the limit max_min_ms=99" in run.rows["test_always[python-fp32-b1]"]["message"]
    assert "did not confirm" in str(run.rows["test_once[python-fp32-b1]"]["notes"])
    assert (suite.path / "always").read_text() == (suite.path / "once").read_text() == "xx"


def test_any_percentile_can_be_limited_and_too_few_calls_are_stated(suite):
    suite.write("sleepy.py", "import time\nload = lambda case: lambda inputs: time.sleep(0.002) or {}")
    suite.test("""
        @pytest.mark.infer(model="sleepy.py", max_duration=0.2)
        @pytest.mark.infer_limits(max_p99_9_ms=60_000)
        def test_it(infer):
            timing = infer.benchmark()
            assert 2 <= timing.min_ms <= timing.p75_ms <= timing.p99_9_ms == timing.max_ms
    """)
    run = suite.run()
    run.assert_outcomes(passed=1)
    (check,) = run.results[0]["checks"]
    assert check["verdict"] == "inconclusive"
    assert "at least 6636 calls" in check["message"]
    assert "inconclusive" in run.text
    suite.run("--infer-strict").assert_outcomes(failed=1)


def test_the_slow_first_call_of_each_shape_is_not_timed(suite):
    suite.write(
        "compiling.py",
        """
        from pytest_infer.child import sequential, server, trackers

        def load(case):
            # The engine's clock moves only as this model says, whatever the machine does.
            now_ns, seen = [0], set()
            for module in (sequential, server, trackers):
                module.perf_counter_ns = lambda: now_ns[0]

            def call(inputs):
                now_ns[0] += 10_000_000 if inputs["x"].shape in seen else 4_500_000_000
                seen.add(inputs["x"].shape)
                return inputs

            return call
        """,
    )
    suite.test("""
        @pytest.mark.infer(model="compiling.py", batches=[2])
        def test_it(infer):
            infer.benchmark([{"x": np.ones((2, length))} for length in (3, 5, 7)])
    """)
    metrics = suite.run().results[0]["metrics"]
    assert (metrics["first_ms"], metrics["max_ms"], metrics["qps"]) == pytest.approx(
        (4500, 10, 200), rel=0.05
    )
