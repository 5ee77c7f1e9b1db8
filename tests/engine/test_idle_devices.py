"""A pass uses idle devices and stored answers, and gives what one engine would."""

import random
import threading
import time
from contextlib import closing

import numpy as np
import pytest

from pytest_infer.engine import answers, spread
from pytest_infer.errors import EngineError


class Doubler:
    """An engine, and the copy that holds it."""

    load_s, board_machine = 0.0, {"cpu": "any"}

    def __init__(self, *, fails_at=None, wanted_after=None):
        self.engine, self.seen, self.closed = self, [], threading.Event()
        self._fails_at, self._wanted_after = fails_at, wanted_after

    def run_unchecked(self, inputs):
        if len(self.seen) == self._fails_at:
            raise EngineError("It broke.")
        self.seen.append(int(inputs["x"][0]))
        time.sleep(random.Random(self.seen[-1]).uniform(0.002, 0.006))
        return {"y": inputs["x"] * 2}

    def is_wanted(self):
        return len(self.seen) == self._wanted_after

    def close(self):
        self.closed.set()


def work(count, start=0):
    return ((at, {"x": np.array([at])}) for at in range(start, count))


def results_of(own, copies, monkeypatch):
    monkeypatch.setattr(spread, "_START_S", 0.001)
    spare = iter(copies)
    with closing(spread.spread(own, lambda: next(spare, None), work(60), 60, lambda: None)) as results:
        return [(tag, int(outputs["y"][0])) for tag, _, outputs in results]


@pytest.mark.parametrize("fault", [{}, {"fails_at": 3}, {"wanted_after": 3}], ids=str)
def test_outputs_come_in_order_whatever_becomes_of_a_copy(fault, monkeypatch):
    own, copy = Doubler(), Doubler(**fault)
    assert results_of(own, [copy], monkeypatch) == [(at, 2 * at) for at in range(60)]
    assert sorted(own.seen + copy.seen) == list(range(60))
    assert copy.closed.is_set()
    assert len(copy.seen) == 3 if fault else copy.seen


def test_a_fault_of_the_tests_own_engine_ends_the_pass_and_frees_the_copy(monkeypatch):
    copy = Doubler()
    with pytest.raises(EngineError, match="It broke"):
        results_of(Doubler(fails_at=5), [copy], monkeypatch)
    assert copy.closed.is_set()


@pytest.mark.parametrize(
    ("error", "changed_from", "computed"),
    [(0, 9, [0]), (0, 3, [0, 3, 4]), (1, 9, [0, 0, 1, 2, 3, 4])],
    ids=["the same", "other batches", "other outputs"],
)
def test_stored_answers_serve_only_while_they_are_the_engines_own(error, changed_from, computed):
    engine = Doubler()
    stored = (
        (
            answers.digest_of({"x": np.array([at + (at >= changed_from)])}).hex(),
            {"y": np.array([2 * at + error])},
        )
        for at in range(5)
    )

    def run(batches, _):
        return ((tag, inputs, engine.run_unchecked(inputs)) for tag, inputs in batches)

    served = answers._served(engine, run, stored, work(5), 5)
    assert [int(outputs["y"][0]) for *_, outputs in served] == [0, 2, 4, 6, 8]
    assert engine.seen == computed


@pytest.mark.full_tier
def test_a_long_run_says_what_it_does_under_q(suite):
    suite.write(
        "conftest.py",
        "from pytest_infer.fixtures import progress\nprogress._FIRST_LINE_S = "
        "progress.LoggedProgress._period_s = 0",
    )
    suite.write("net.py", "load = lambda case: lambda x: {'y': x['input']}")
    suite.test("""
        @pytest.mark.infer(model="net.py", dataset=Dataset.from_arrays(np.eye(4, dtype="f"), [0, 1, 2, 3]))
        def test_net(infer):
            infer.accuracy()
    """)
    assert "infer: test_net[python-fp32-b1]: ran 2 of 4 samples, about 1 s left" in suite.run("-q").text
