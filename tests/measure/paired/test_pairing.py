"""Pairing and its verdicts, on a simulated machine with a fake clock."""

import math
import random
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

import numpy as np
import pytest

from pytest_infer.measure.paired.calls import Calls
from pytest_infer.measure.paired.pair import WHOLE, Pair
from pytest_infer.measure.paired.pairing import Pairing
from pytest_infer.measure.paired.stalls import Tail, tails_of
from pytest_infer.results.measurement import RawTimings, Timings
from pytest_infer.verdicts.paired.trial import Trial


@dataclass(frozen=True)
class Model:
    call_s: float
    stall_every: int = 10**9
    stall_s: float = 0.01
    first_stall: int = 0
    sleep_s: float = 0
    polls: bool = False
    refill_s: tuple = ()
    """What the first calls after the other side's turn take more."""
    slow_batch: float = 1
    load_s: float = 0.005


class Machine:
    """Its speed swings by 30% over seconds, and neighbours take slices of it."""

    def __init__(self, seed, hiccups=0.05, crowded=False):
        self.rng, self.now_s = random.Random(seed), seed * 1.7
        self.hiccups, self.crowded, self.last, self.sliced, self.loads = hiccups, crowded, None, 0, 0

    def speed(self):
        return 1.15 + 0.15 * math.sin(self.now_s / 3)


class Engine:
    self_timed = False

    def __init__(self, machine, model):
        self.machine, self.model, self.calls, self.waited = machine, model, 0, 0
        self.bias = machine.rng.lognormvariate(0, 0.01 if model.call_s < 0.03 else 0.003)
        machine.now_s += model.load_s
        machine.loads += 1

    def time_net(self, calls, batch):
        machine, model, latencies_s = self.machine, self.model, []
        refills_s = iter(model.refill_s if machine.last is not self else ())
        machine.last = self
        for _ in range(calls):
            self.calls += 1
            latency_s = self.work_s(batch) * machine.speed() + model.sleep_s + next(refills_s, 0)
            latency_s += 0.002 * (machine.rng.random() < machine.hiccups)
            latency_s += model.stall_s * (
                self.calls % model.stall_every == 0 and self.calls >= model.first_stall
            )
            if machine.crowded and machine.rng.random() < 0.65:
                latency_s *= 1 + (wait := machine.rng.uniform(0.1, 3))
                self.waited += wait * model.call_s * 1e9
            latencies_s.append(latency_s)
            machine.now_s += latency_s
        return [round(latency_s * 1e9) for latency_s in latencies_s]

    def work_s(self, batch):
        return self.model.call_s * self.bias * (1 + batch) * (self.model.slow_batch if batch == 2 else 1)

    def time_in_slices(self, batch, slice_s):
        machine, used_s, left_s = self.machine, 0, self.work_s(batch) / (2 if self.model.polls else 1)
        machine.sliced += 1
        for stops in count():
            step_s = min(slice_s, left_s * machine.speed())
            left_s -= step_s / machine.speed()
            used_s, machine.now_s = used_s + step_s, machine.now_s + step_s
            if left_s < 1e-9:
                yield round(used_s * 1e9), stops + bool(self.model.sleep_s)
                return
            yield None

    def waited_ns(self):
        return self.waited

    def suspend(self):
        pass

    close = suspend


def judged(machine, candidate, other, tolerance=0.02, batches=1, max_s=60, loaded=(None, 0), **how):
    alone = Engine(machine, candidate)
    calls = max(5, min(1000, int(1 / candidate.call_s)))
    latencies_ns = np.array([alone.time_net(1, index % batches)[0] for index in range(calls)])
    tails = tails_of(
        Timings(operation="benchmark", raw=RawTimings(series_ns={"": latencies_ns})), range(batches), None
    )
    trial = Trial({WHOLE: tolerance, "p99_ms": 0.5, "mean_ms": 0.5}, tails)
    models, calls = (
        (candidate, other),
        Calls(batches, known_call_ns=loaded[1], counts=dict.fromkeys(range(batches), 1), **how),
    )
    pairing = Pairing(
        lambda side: Engine(machine, models[side]), calls, max_s, lambda: machine.now_s, loaded[0]
    )
    while trial.is_open:
        trial.add(pairing.pair(trial.calls_wanted))
    trial.elapsed_s, trial.typical = pairing.elapsed_s, trial.findings[WHOLE]
    trial.slower = calls.totals[WHOLE].slower() if calls.totals else []
    return trial


def reds(candidate, other, runs=10, machine=Machine, **how):
    """How often each metric was the first to regress."""
    counts = Counter()
    for seed in range(runs):
        trial = judged(machine(seed), candidate, other, **how)
        verdicts = {"qps": trial.typical.verdict} | {name: each.verdict for name, each in trial.tails.items()}
        counts.update([name for name, verdict in verdicts.items() if verdict == "regressed"][:1])
    return counts


SHORT, LONG = Model(0.001), Model(0.75, load_s=1.5)
FILES = {"computes_only": True, "are_files": True, "tolerance": 0.05}


@pytest.mark.parametrize("batches", [1, 3])
def test_drift_and_unequal_batches_do_not_turn_the_same_model_red(batches):
    assert reds(SHORT, SHORT, batches=batches) == {}


def test_through_drift_a_slowdown_shows_in_qps_and_a_stall_in_the_tail():
    assert reds(Model(0.00105), SHORT) == {"qps": 10}
    assert reds(Model(0.001, stall_every=20), SHORT) == {"p99_ms": 10}


def test_stalls_that_start_late_in_each_load_are_found():
    def quiet(seed):
        return Machine(seed, hiccups=0)

    assert reds(Model(0.001, stall_every=20, first_stall=110), SHORT, 3, quiet) == {"p99_ms": 3}


def test_stalls_that_both_sides_have_pass_until_they_grow_or_come_more_often():
    stalling = Model(0.001, stall_every=50, stall_s=0.03)
    assert reds(stalling, stalling, 5) == {}
    assert reds(replace(stalling, stall_s=0.09), stalling, 5) == {"p99_ms": 5}
    assert reds(replace(stalling, stall_every=9), stalling, 5).total() == 5


def test_a_model_without_stalls_pays_for_no_tail():
    trial = judged(Machine(0, hiccups=0), SHORT, SHORT, 0.05)
    assert {each.verdict for each in trial.tails.values()} == {"ok"}
    assert trial.elapsed_s < 0.3


def test_one_hiccup_does_not_leave_a_slow_model_unsettled():
    trial = Trial({WHOLE: 0.05, "p99_ms": 0.5}, {"p99_ms": Tail(1.05, 2, 5)})
    for count_of_pairs, candidate_ns in enumerate([(200, 100), (100, 100), (100, 100)], 1):
        assert trial.is_open
        turns = [(np.array([call_ns]), np.array([100])) for call_ns in candidate_ns]
        trial.add({WHOLE: Pair(0, turns=turns, out_of_time=count_of_pairs == 3)})
    assert (trial.is_open, trial.tails["p99_ms"].verdict) == (False, "ok")


def test_a_tail_that_grew_within_the_tolerance_is_known_to_have_grown():
    candidate, other = (Model(0.001, stall_every=20, stall_s=stall_s) for stall_s in (0.014, 0.01))
    found = judged(Machine(0), candidate, other, 0.005).tails["p99_ms"].finding()
    assert found.verdict == "ok"
    assert 1 < found.low <= found.ratio < 1.5


def test_long_calls_are_timed_in_slices_and_one_pair_clears_them():
    machine = Machine(0)
    found = judged(machine, LONG, LONG, **FILES).typical
    assert (found.verdict, found.interval.pairs, machine.sliced) == ("ok", 1, 2)
    found = judged(Machine(1), replace(LONG, call_s=0.75 * 1.09), LONG, **FILES).typical
    assert (found.verdict, found.interval.pairs) == ("regressed", 3)
    assert found.interval.ratio == pytest.approx(1.09, abs=0.01)


def test_what_may_poll_is_never_sliced():
    machine = Machine(0)
    assert judged(machine, LONG, LONG, 0.05).typical.verdict == "ok"
    assert machine.sliced == 0


@pytest.mark.parametrize(
    ("candidate", "other", "verdict"),
    [
        (Model(0.2, sleep_s=0.025), Model(0.2), "regressed"),
        (Model(0.2), Model(0.2, sleep_s=0.025), "improved"),
        (Model(0.22, polls=True), Model(0.2), "regressed"),
    ],
)
def test_a_model_that_sleeps_or_polls_gets_whole_calls(candidate, other, verdict):
    machine = Machine(0)
    assert judged(machine, candidate, other, **FILES).typical.verdict == verdict
    assert machine.sliced == 2


def test_a_model_that_lives_in_the_cache_gets_turns_long_enough_to_win_it_back():
    small = Model(0.005, refill_s=(0.004, 0.0015, 0.0007))
    large = Model(0.0055, refill_s=(0.002, 0.0005))
    assert reds(large, small, 3, tolerance=0.05) == {"qps": 3}
    assert reds(Model(0.005), small, 3, tolerance=0.05) == {}


def test_every_shape_is_timed_before_a_slow_model_passes():
    trial = judged(Machine(0), Model(0.1, slow_batch=3), Model(0.1), batches=3, shapes=(0, 1, 2), **FILES)
    assert (trial.typical.verdict, trial.typical.interval.ratio) == ("regressed", pytest.approx(2, rel=0.03))


@pytest.mark.parametrize(("call_s", "batches"), [(0.001, 8), (0.02, 12)])
def test_one_slow_input_counts_by_its_share_of_the_time(call_s, batches):
    trial = judged(Machine(0), Model(call_s, slow_batch=5), Model(call_s), 0.05, batches)
    expected = 1 + 4 * 3 / sum(range(batches + 1))
    assert (trial.typical.verdict, trial.typical.interval.ratio) == (
        "regressed",
        pytest.approx(expected, rel=0.04),
    )
    assert [each.position for each in trial.slower] == [2]


def test_many_inputs_and_a_noisy_machine_do_not_turn_the_same_model_red():
    assert not reds(Model(0.005), Model(0.005), 6, partial(Machine, hiccups=0.2), batches=24, tolerance=0.05)


def test_crowded_threads_are_compared_by_their_undisturbed_calls():
    def crowded(seed):
        return Machine(seed, crowded=True)

    assert reds(Model(0.00105), SHORT, 5, crowded, threads=2, max_s=20) == {"qps": 5}
    assert reds(SHORT, SHORT, 5, crowded, threads=2, max_s=20) == {}


def test_a_costly_load_gets_more_calls_than_a_cheap_one():
    def calls(load_s):
        machine, model = Machine(0), Model(0.004, load_s=load_s)
        machine.speed = lambda: machine.rng.lognormvariate(0, 0.03)
        pairing = Pairing(lambda side: Engine(machine, model), Calls(1), 60, lambda: machine.now_s)
        return len(pairing.pair()[WHOLE].turns)

    assert calls(1) > 3 * calls(0.001)


def test_the_time_allowed_is_kept_to_once_there_are_six_pairs():
    trial = judged(Machine(0), Model(0.0102), Model(0.01), max_s=3)
    assert trial.typical.verdict == "inconclusive"
    assert 2.5 < trial.elapsed_s < 3.1


def test_a_model_too_slow_for_the_budget_gets_spare_pairs_to_confirm_in():
    found = judged(Machine(1), Model(8), Model(2), 0.05).typical
    assert (found.verdict, found.interval.pairs) == ("regressed", 6)
