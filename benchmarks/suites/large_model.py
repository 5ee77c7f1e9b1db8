"""A model too large for one protobuf file, with the plugin and without it."""

import time

import numpy as np
import pytest
from harness import job, note, peak_rss_mb
from workloads import Bare

from pytest_infer import Dataset

JOB = job()
SAMPLES = 4
ROWS = Dataset.from_arrays(
    np.eye(SAMPLES, JOB["width"], dtype=np.float32), np.arange(SAMPLES) + JOB["layers"]
)


@pytest.mark.infer(model=JOB["model"], dataset=ROWS)
@pytest.mark.infer_limits(min_top1=1)
def test_plugin(infer):
    start_s = time.perf_counter()
    infer.accuracy()
    scored_s = time.perf_counter() - start_s
    timed = infer.benchmark()
    note(scored_s=scored_s, qps=timed.qps, mb=timed.peak_rss_mb + peak_rss_mb())


def test_by_hand():
    start_s = time.perf_counter()
    bare = Bare(JOB["model"])
    for _ in range(SAMPLES):
        bare.session.run(None, bare.feed)
    note(scored_s=time.perf_counter() - start_s, qps=1e3 / bare.latencies_ms(1).mean(), mb=peak_rss_mb())
