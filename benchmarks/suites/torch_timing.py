"""`benchmark()` of a PyTorch module and a bare loop take turns on one core, each on a fresh load."""

import os
from time import perf_counter_ns

import numpy as np
import pytest
import torch
from harness import job, note
from torch import nn

JOB = job()
IMAGE = np.random.default_rng(0).random((1, 3, 32, 32), np.float32)


def build():
    blocks = [each for _ in range(3) for each in (nn.Conv2d(32, 32, 3, padding=1), nn.ReLU())]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)]
    return nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), *blocks, *head)


def time_bare(core):
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [core])
    torch.set_num_threads(1)
    torch.manual_seed(0)
    module, image = build().eval(), torch.tensor(IMAGE)
    with torch.inference_mode():
        # The first round warms up.
        for seconds in (0.05, JOB["duration_s"]):
            stamps_ns = [perf_counter_ns()]
            while stamps_ns[-1] - stamps_ns[0] < seconds * 1e9:
                module(image)
                stamps_ns.append(perf_counter_ns())
    os.sched_setaffinity(0, allowed)
    note(bare_us=np.median(np.diff(stamps_ns)) / 1e3)


@pytest.mark.infer(model=build, duration=JOB["duration_s"])
@pytest.mark.parametrize("pair", range(JOB["pairs"]))
def test_pair(infer, infer_device, pair):
    infer.run(IMAGE)
    if pair % 2:
        time_bare(int(infer_device))
    note(us=infer.benchmark(IMAGE).p50_ms * 1e3)
    if not pair % 2:
        time_bare(int(infer_device))
