"""What a benchmark is timed on, and what each call gets. The models' calls advance a fake clock."""

import random

import numpy as np
import pytest
from repository import Repository

from pytest_infer import Dataset
from pytest_infer.child.feed import Feed
from pytest_infer.datasets.timing_order import raw_size, spread
from pytest_infer.measure.paired.totals import strata

CLOCKED = """
    import time
    from contextlib import nullcontext

    import numpy as np
    from pytest_infer.child import linux, sequential, trackers

    now_ns, waited_ns = [0], [0]

    def spend(ms, waiting_ms=0):
        now_ns[0] += round((ms + waiting_ms) * 1e6)
        waited_ns[0] += round(waiting_ms * 1e6)

    def watch():
        last_ns = [waited_ns[0]]

        def since_last_ns():
            before_ns, last_ns[0] = last_ns[0], waited_ns[0]
            return last_ns[0] - before_ns

        return nullcontext(since_last_ns)

    def load(case):
        sequential.perf_counter_ns = trackers.perf_counter_ns = lambda: now_ns[0]
        trackers.process_time_ns, linux.foreign_waits = (lambda: now_ns[0] - waited_ns[0]), watch
        linux.cpu_waits_ns, linux.cpu_count = (lambda: {"main": waited_ns[0]}), (lambda: 1)
        return call
"""


def of_lengths(lengths):
    return Dataset.from_samples([{"x": np.ones(length, "f")} for length in lengths])


@pytest.fixture
def by_length(case):
    case.clocked(ms=0, ms_per_value=1)
    return case


@pytest.mark.parametrize("count", [1, 2, 7, 100])
def test_the_timing_order_has_each_rank_once(count):
    assert sorted(spread(count)) == list(range(count))


def test_a_raw_samples_size_counts_its_numbers_and_characters():
    assert raw_size({"text": "four", "ids": [1, 2, 3], "image": np.ones((2, 5)), "label": 3}) == 18


@pytest.mark.parametrize("seed", range(3))
def test_percentiles_weigh_samples_as_the_dataset_does_in_any_order(by_length, seed):
    lengths = [1] * 200 + [40] * 790 + [300] * 10
    by_length.dataset = of_lengths(lengths)
    in_order = by_length.run().result
    by_length.dataset = of_lengths(random.Random(seed).sample(lengths, len(lengths)))
    shuffled = by_length.run().result
    assert [in_order.metrics[name] for name in ("min_ms", "p50_ms", "max_ms")] == [1, 40, 300]
    assert in_order.metrics["mean_ms"] == pytest.approx(np.mean(lengths), rel=0.1)
    assert (in_order.metrics["qps"], in_order.timings[""].timed_on) == (
        shuffled.metrics["qps"],
        shuffled.timings[""].timed_on,
    )


def test_a_limit_on_the_tail_sees_rare_large_samples(by_length):
    by_length.dataset, by_length.limits = of_lengths([1] * 980 + [30] * 20), {"max_p99_ms": 10}
    assert by_length.run().verdicts["p99_ms", "limit"] == "breached"


def test_samples_whose_equal_shapes_lie_together_need_no_collate(by_length):
    by_length.dataset, by_length.batch = of_lengths([1] * 4 + [3] * 4), 4
    assert by_length.run().result.metrics["max_ms"] in (4, 12)


def test_a_stored_check_outlives_the_growth_of_its_dataset(by_length):
    by_length.dataset = of_lengths(range(1, 21))
    baseline = by_length.save()
    baseline.models, by_length.dataset = None, of_lengths(range(1, 61))
    assert by_length.run(baseline).verdicts["qps", "stored"] == "ok"
    by_length.clocked(ms=0, ms_per_value=2)
    assert by_length.run(baseline).verdicts["qps", "stored"] == "regressed"


def test_a_failure_names_the_inputs_that_got_slower(by_length):
    by_length.dataset = of_lengths(range(1, 9))
    baseline = by_length.save()
    by_length.clocked(ms=0, ms_per_value=1, slow_length=2, slow_ms=9)
    outcome = by_length.run(baseline)
    assert "qps regressed: -20% against" in outcome.text
    assert "Only some inputs got slower: sample #1 (1x2), 2.000 to 11.00 ms." in outcome.text


def test_batches_that_took_as_long_share_one_in_the_pairs():
    times_ns = np.array([1, 1, 9, *[1] * 61]) * 10**6
    counts = strata(np.tile(np.roll(times_ns, -1), 3), (1, 64), ["one shape"] * 64)
    assert (counts[2], sum(counts.values()), len(counts) <= 17) == (1, 64, True)


@pytest.mark.parametrize(
    "change",
    [lambda inputs: inputs["x"].fill(0), lambda inputs: inputs.pop("x"), lambda inputs: inputs.update(x=0)],
)
def test_each_call_gets_the_input_as_it_was_given(change):
    seen, binds = [], []

    def bind(inputs):
        binds.append(inputs)
        return lambda: [seen.append(int(inputs["x"][0])), seen[-1] == 2 and change(inputs)]

    feed = Feed(bind, [{"x": np.array([1])}, {"x": np.array([2])}])
    for batch in (0, 1) * 3:
        feed.call(batch)()
        feed.check(batch)
    assert (seen, len(binds), feed.is_plain(0)) == ([1, 2] * 3, 4, True)
    assert [call() and seen[-1] for call in feed.calls_under_load() * 2] == [1, 2] * 2


def run_clocked(suite, call, limits="", *arguments):
    suite.write("net.py", CLOCKED + call)
    suite.test(f"""
        @pytest.mark.infer(model="net.py", dataset=Dataset.from_arrays(np.full((4, 2), 255.0)))
        {limits}
        def test_it(infer):
            infer.benchmark()
    """)
    return suite.run(*arguments)


def test_work_on_an_input_that_is_changed_in_place_and_on_a_lazy_output_is_timed(suite):
    call = """
    class Lazy:
        def __array__(self, *_, **__):
            spend(2)
            return np.ones(1)

    def call(inputs):
        inputs["input"] /= 255
        spend(5 * (inputs["input"] > 0.5).any())
        return {"y": Lazy()}
    """
    assert run_clocked(suite, call).results[0]["metrics"]["min_ms"] == 7


@pytest.mark.parametrize(("ms", "passes"), [(1, True), (10, True), (20, False)])
def test_a_neighbour_breaches_no_limit_that_the_model_keeps(suite, ms, passes):
    limits = "@pytest.mark.infer_limits(max_mean_ms=15, max_p90_ms=15, min_qps=60)"
    run = run_clocked(suite, f"    def call(inputs): return spend({ms}, 30) or inputs", limits)
    (row,) = run.results
    assert (row["metrics"]["mean_ms"], {each["verdict"] for each in row["checks"]}) == (
        ms + 30,
        {"ok" if passes else "breached"},
    )


def test_a_baseline_from_a_busy_machine_excuses_no_doubling(suite):
    run_clocked(
        suite, "    def call(inputs): return spend(5, 25) or inputs", "", "--infer-save-baseline=base"
    )
    for ms, outcome in (5, "passed"), (10, "failed"):
        run = run_clocked(
            suite, f"    def call(inputs): return spend({ms}) or inputs", "", "--infer-baseline=base"
        )
        run.assert_outcomes(**{outcome: 1})


def test_every_load_counts_what_the_models_code_imports(suite):
    suite.write("heavy.py", "import time; time.sleep(0.2)")
    suite.write("net.py", "import heavy\ndef load(case): return lambda inputs: inputs")
    suite.test("""
        @pytest.mark.infer(model=Model("net.py", shapes={"x": (1,)}), batches=[1, 2])
        def test_it(infer):
            timed = infer.benchmark()
            assert timed.load_ms >= timed.import_ms >= 200
    """)
    suite.run().assert_outcomes(passed=2)


def test_the_largest_of_many_samples_counts_in_max_ms(by_length):
    by_length.dataset = of_lengths([1] * 1999 + [200])
    assert by_length.run().result.metrics["max_ms"] == 200


def test_a_sorted_list_of_inputs_is_timed_in_whole_passes(suite):
    suite.write(
        "model.py", CLOCKED + "\n    def call(inputs):\n        spend(inputs['ms'][0])\n        return inputs"
    )
    suite.test("""
        @pytest.mark.infer(model="model.py")
        @pytest.mark.parametrize(("first", "later"), [(8, 30), (30, 8)])
        def test_it(infer, first, later):
            timed = infer.benchmark([{"ms": [ms]} for ms in [first] * 40 + [later] * 160])
            assert (timed.p50_ms, timed.calls) == (later, 200)
    """)
    suite.run().assert_outcomes(passed=2)


def test_both_sides_of_a_pair_time_the_same_samples_of_a_grown_dataset(suite):
    repository = Repository(suite)
    call = "\n    def call(inputs):\n        spend(inputs['input'][0, 0])\n        return inputs"
    repository.write("tests/model.py", CLOCKED + call)
    suite.test(
        """
        COSTS = [10] * 30
        DATA = Dataset.from_samples([np.array([ms, at]) for at, ms in enumerate(COSTS)])

        @pytest.mark.infer(model="model.py", dataset=DATA)
        def test_it(infer):
            infer.benchmark()
        """,
        "project/tests/test_net.py",
    )
    repository.branch()
    repository.edit("tests/test_net.py", "[10] * 30", "[10] * 30 + [1] * 30")
    (row,) = repository.run().results
    assert [each["change"] for each in row["checks"] if each["metric"] == "qps"] == [0]
