"""The engine's side of the protocol: it builds, loads, runs and times on request.

A request is `{"op": name, ...}`. Its answer is `{"value": ...}` or `{"error": kind, "message": ...}`.
Before it answers a build, the host may send `{"ask": ...}` for calibration data, or to claim a cache entry.
"""

from __future__ import annotations

import gc
import os
import socket
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from time import perf_counter_ns
from typing import Any

import numpy as np

from pytest_infer.backends import registry
from pytest_infer.backends.protocol import Arrays, Backend, Calibration, Case, Engine, Tensor
from pytest_infer.child import linux, loadgen
from pytest_infer.child.concurrent import Stream, bound_calls, run_flat_out
from pytest_infer.child.sequential import Stopwatch, SummaryStopwatch, ToolStopwatch
from pytest_infer.child.traffic import Traffic
from pytest_infer.errors import InferError
from pytest_infer.storage import frames

PROTOCOL = 1
_MIN_PROFILED_CALLS, _MAX_PROFILED_CALLS = 3, 50

Message = dict[str, Any]
Ask = Callable[[Message], Message]


@dataclass
class _Job:
    case: Case
    model: Path
    model_sha256: str
    is_variant: bool
    shapes: Mapping[str, Sequence[int]]
    cache: Path
    ask: Ask
    earlier_ms: float = 0.0

    def calibration(self, inputs: Sequence[Tensor], batch: int) -> Calibration:
        answer = self.ask({"inputs": [asdict(tensor) for tensor in inputs], "batch": batch})
        return Calibration(answer["sha256"], partial(frames.read_all, Path(answer["path"])))

    def cached(self, key: Mapping[str, object], make: Callable[[Path], object]) -> Path:
        from pytest_infer.storage.cache import Cache

        start_ns = perf_counter_ns()
        entry = Cache(self.cache, claim=lambda name: self.ask({"claim": name})).entry(key, make)
        # A build costs what it cost when it was made, whoever made it and however long we waited.
        self.earlier_ms += entry.build_ms - _ms_since(start_ns)
        return entry.folder


class Host:
    """Holds one backend, and at most one loaded engine."""

    _backend: Backend
    _engine: Engine

    def __init__(self, ask: Ask) -> None:
        self._ask = ask
        self._stopwatch: Stopwatch | ToolStopwatch | SummaryStopwatch = Stopwatch([])
        self._streams: list[Stream] = []
        self._first_ms: float | None = None

    def handle(self, request: Message) -> Any:
        arguments = dict(request)
        return getattr(self, "op_" + arguments.pop("op"))(**arguments)

    def op_start(self, protocol: int, backend: str, import_paths: list[str]) -> None:
        if protocol != PROTOCOL:
            raise InferError("pytest-infer was upgraded during this run. Start the run again.")
        sys.path.extend(path for path in import_paths if path not in sys.path)
        self._backend = registry.create(backend)

    def op_devices(self) -> list[str]:
        return [str(device) for device in self._backend.devices()]

    def op_build(self, cpus: list[int], case: Message, model: str, cache: str, **rest: Any) -> Message:
        linux.pin(cpus)
        job = _Job(case=Case(**case), model=Path(model), cache=Path(cache), ask=self._ask, **rest)
        start_ns = perf_counter_ns()
        built = self._backend.build(job)
        return {"path": str(built), "build_ms": _ms_since(start_ns) + job.earlier_ms}

    def op_load(self, cpus: list[int], case: Message, path: str) -> Message:
        linux.pin(cpus)
        linux.reset_peak_rss()
        self._first_ms = None
        start_ns = perf_counter_ns()
        self._built, self._case = Path(path), Case(**case)
        self._engine = self._backend.load(self._built, self._case)
        load_ms = _ms_since(start_ns)
        return {
            "load_ms": load_ms,
            "info": asdict(self._engine.info),
            "members": [name for name in ("time", "figures", "profile") if _member(self._engine, name)],
        }

    def op_run(self, inputs: Arrays) -> Arrays:
        start_ns = perf_counter_ns()
        outputs = self._engine.run(inputs)
        if self._first_ms is None:
            self._first_ms = _ms_since(start_ns)
        return {name: np.asarray(value) for name, value in outputs.items()}

    def op_prepare(self, batches: list[Arrays]) -> None:
        self._batches = batches
        if summary := _member(self._engine, "figures"):
            self._stopwatch = SummaryStopwatch([partial(summary, inputs) for inputs in batches])
        elif timer := _member(self._engine, "time"):
            self._stopwatch = ToolStopwatch([partial(timer, inputs) for inputs in batches], self._case.batch)
        else:
            on_cpu = self._backend.device_kind == "cpu"
            self._stopwatch = Stopwatch(bound_calls(self._engine, batches), on_cpu=on_cpu)
        self._timed_calls = 0
        self._parts_ms: dict[str, float] = {}

    def op_time(self, seconds: float, min_calls: int, only: int | None) -> Any:
        totals_ms: Callable[[], dict[str, float]] = getattr(self._engine, "totals_ms", dict)
        before_ms = totals_ms()
        assert not isinstance(self._stopwatch, SummaryStopwatch)
        latencies_ns = self._stopwatch.wall(seconds, min_calls, only)
        if only is None:
            self._timed_calls += len(latencies_ns)
            for part, total_ms in totals_ms().items():
                self._parts_ms[part] = self._parts_ms.get(part, 0) + total_ms - before_ms.get(part, 0)
        return latencies_ns

    def op_time_net(self, calls: int, only: int) -> list[int]:
        return self._stopwatch.net(calls, only)

    def op_figures(self, seconds: float) -> Message:
        assert isinstance(self._stopwatch, SummaryStopwatch)
        return dict(self._stopwatch.summaries[0](seconds))

    def op_time_traffic(self, traffic: Message, seconds: float, seed: int) -> list[Any]:
        load = Traffic(**traffic)
        if load.scenario:
            loadgen.import_loadgen()
        # The streams share the case's cores.
        case = replace(self._case, threads=max(1, self._case.threads // load.streams))
        while len(self._streams) < load.streams:
            self._streams.append(stream := Stream())
            stream.start(
                partial(stream.load, partial(self._backend.load, self._built, case), self._batches)
            ).result()
        assert isinstance(self._stopwatch, Stopwatch)
        # A server idles between queries, so a share of its wall clock says little.
        with nullcontext() if load.scenario == "server" else self._stopwatch.counting_waits():
            if load.scenario:
                return list(loadgen.run_scenario(self._streams, load, case.batch, seconds, seed))
            return list(run_flat_out(self._streams, seconds))

    def op_close_streams(self) -> None:
        while self._streams:
            self._streams.pop().close()

    def op_profile(self, inputs: Arrays, seconds: float) -> list[Message]:
        for _ in range(2):
            start_ns = perf_counter_ns()
            self._engine.run(inputs)
        calls = int(seconds * 1e3 / max(_ms_since(start_ns), 1e-3))
        calls = min(_MAX_PROFILED_CALLS, max(_MIN_PROFILED_CALLS, calls))
        return [asdict(layer) for layer in _member(self._engine, "profile")(inputs, calls)]

    def op_usage(self) -> Message:
        parts = {f"{part}_ms": total_ms / self._timed_calls for part, total_ms in self._parts_ms.items()}
        return {
            "first_ms": self._first_ms,
            "peak_rss_mb": linux.memory_mb("VmHWM"),
            **self._stopwatch.metrics(),
            **parts,
        }

    def op_footprint(self) -> Message:
        return linux.footprint()

    def op_unload(self) -> float | None:
        self._stopwatch, self._batches = Stopwatch([]), []
        self.op_close_streams()
        self._engine.close()
        del self._engine
        gc.collect()
        linux.release_memory()
        return linux.memory_mb("VmRSS")


def _member(engine: Engine, name: str) -> Any:
    """An optional method, or None. An engine's own attribute of that name is not one."""
    member = getattr(engine, name, None)
    return member if callable(member) else None


def _ms_since(start_ns: int) -> float:
    return (perf_counter_ns() - start_ns) / 1e6


def describe(error: BaseException) -> Message:
    """An exception as an answer. It keeps the frames in the user's own code."""
    if isinstance(error, InferError):
        return {"error": type(error).__name__, "message": str(error)}
    ours = str(Path(__file__).parents[1]) + os.sep
    theirs = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((ours, "<")) and "-packages" + os.sep not in frame.filename
    ]
    lines = traceback.format_exception_only(error) + traceback.format_list(theirs[-5:])
    return {"error": "foreign", "message": "".join(lines).strip()}


def serve(descriptor: int) -> None:
    """Answers requests on a socket until it closes."""
    os.set_inheritable(descriptor, False)
    channel = socket.socket(fileno=descriptor)
    channel.setblocking(True)
    source = channel.makefile("rb")

    def ask(question: Message) -> Message:
        frames.write(channel.sendall, {"ask": question})
        return dict(frames.read(source))

    host = Host(ask)
    while True:
        try:
            request = frames.read(source)
        except (EOFError, OSError):
            return
        try:
            frames.write(channel.sendall, {"value": host.handle(request)})
        except (Exception, SystemExit) as error:
            frames.write(channel.sendall, describe(error))
        if request["op"] == "devices":
            # The runtime is imported by now. Collections after each unload need not walk it again.
            gc.freeze()
