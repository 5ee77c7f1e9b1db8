"""A backend whose calls advance a fake clock, so that verdicts on speed do not depend on this machine.

A model is a JSON file: `ms` for a call, `stall_every` and `stall_ms`, `noise` as the spread between loads,
`ms_per_value` of input, `slow_ms` more on inputs of `slow_length`, a fixed input `length`,
and `hog` to die beside another engine.
FAKE_SLOWNESS scales all calls; FAKE_CPU_WAIT is the share of time
spent waiting for the CPU; FAKE_RUNTIME is the runtime's version.
After FAKE_HOT_AFTER_S seconds of a load's calls, each takes three times as long.
"""

import json
import os
import random
import signal
from contextlib import nullcontext
from pathlib import Path

from pytest_infer import EngineInfo, Tensor
from pytest_infer.child import linux, sequential, trackers

now_ns = 0
loads = random.Random(0)


class FakeClock:
    precisions = ("fp32", "int8")
    device_kind = "cpu"

    def devices(self):
        sequential.perf_counter_ns = trackers.perf_counter_ns = lambda: now_ns
        linux.foreign_waits = lambda: nullcontext(lambda: 0)
        linux.cpu_waits_ns = lambda: {"main": int(now_ns * float(os.environ.get("FAKE_CPU_WAIT", 0)))}
        return []

    def build(self, job):
        return job.model

    def load(self, built, case):
        return Engine(json.loads(built.read_text()), case)


class Engine:
    def __init__(self, model, case):
        self.model, self.calls = model, 0
        runtime = {"fake": os.environ.get("FAKE_RUNTIME", "1.0")}
        inputs = [Tensor("x", "float32", [None, model["length"]])] if "length" in model else None
        self.info = EngineInfo(device=case.device, precision=case.precision, runtime=runtime, inputs=inputs)
        self.ms = model["ms"] * float(os.environ.get("FAKE_SLOWNESS", 1)) * case.options.get("cost", 1)
        self.ms *= (0.5 if case.precision == "int8" else 1) * loads.lognormvariate(0, model.get("noise", 0))
        if model.get("hog"):
            if Path("loaded").exists():
                os.kill(os.getpid(), signal.SIGKILL)
            Path("loaded").touch()

    def run(self, inputs):
        global now_ns
        self.calls += 1
        stalls = self.calls % self.model.get("stall_every", 10**9) == 0
        now_ns += round(self.model.get("ms_per_value", 0) * sum(each.size for each in inputs.values()) * 1e6)
        is_hot = self.calls * self.ms > 1000 * float(os.environ.get("FAKE_HOT_AFTER_S", "inf"))
        now_ns += round(2e6 * self.ms) if is_hot else 0
        now_ns += round((self.ms + (self.model["stall_ms"] if stalls else 0)) * 1e6)
        if any(each.shape[1:] == (self.model.get("slow_length"),) for each in inputs.values()):
            now_ns += round(self.model["slow_ms"] * 1e6)
        return inputs

    def close(self):
        if self.model.get("hog"):
            Path("loaded").unlink()
