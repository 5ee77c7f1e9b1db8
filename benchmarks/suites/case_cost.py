"""The same cases with the plugin, and written by hand."""

import pytest
from harness import job, note

JOB = job()
pytestmark = pytest.mark.parametrize("case", range(JOB["cases"]))


@pytest.mark.infer(model=JOB["model"], duration=JOB["duration_s"])
@pytest.mark.infer_limits(min_qps=1)
def test_plugin(infer, case):
    timed = infer.benchmark()
    note(timed_s=timed.calls / timed.qps)


def test_by_hand(case):
    from workloads import Bare

    note(timed_s=Bare(JOB["model"]).latencies_ms(JOB["duration_s"]).sum() / 1e3)
