"""`benchmark()` and a bare loop take turns on one core, each on a fresh load."""

import os

import numpy as np
import pytest
from harness import job, note
from workloads import Bare

JOB = job()


def time_bare(core):
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [core])
    bare = Bare(JOB["model"])
    for _ in range(3):
        bare.latencies_ms(0.01)
    latencies_ms = bare.latencies_ms(JOB["duration_s"])
    os.sched_setaffinity(0, allowed)
    note(bare_us=np.median(latencies_ms) * 1e3, bare_qps=1e3 / latencies_ms.mean())


@pytest.mark.infer(model=JOB["model"], duration=JOB["duration_s"])
@pytest.mark.parametrize("pair", range(JOB["pairs"]))
def test_pair(infer, infer_device, pair):
    if pair % 2:
        time_bare(int(infer_device))
    timed = infer.benchmark()
    note(us=timed.p50_ms * 1e3, qps=timed.qps)
    if not pair % 2:
        time_bare(int(infer_device))
