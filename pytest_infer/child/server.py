"""The engine's side of the protocol: it builds, loads, runs and times on request.

A request is `{"op": name, ...}`. Its answer is `{"value": ...}` or `{"error": kind, "message": ...}`.
An error's `cause` is "memory" if memory ran out, or "exit" if the model asked to end the process.
Before it answers a build, the server may send `{"ask": ...}` for calibration data, to claim a cache entry,
or, on a board, for a step that only pytest's machine can do. While it generates, it reports its progress so.
"""

from __future__ import annotations

import gc
import os
import re
import socket
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import filterfalse
from pathlib import Path
from threading import get_ident
from time import perf_counter_ns
from typing import Any

import numpy as np

from pytest_infer import processes
from pytest_infer.backends import abilities, drivers, host_steps, registry
from pytest_infer.backends.abilities import has
from pytest_infer.backends.protocol import Arrays, Backend, Calibration, Case, Engine, Tensor
from pytest_infer.backends.served import Client
from pytest_infer.backends.text_generator import Prompt, Request
from pytest_infer.child import file_log, forking, linux, loadgen, trackers
from pytest_infer.child.concurrent import Concurrent, Stream
from pytest_infer.child.feed import Feed, binder
from pytest_infer.child.generation import Generations, TokenSeries, WarmUp
from pytest_infer.child.import_time import imports_timed
from pytest_infer.child.pipeline import PipelineEngine
from pytest_infer.child.power import Power
from pytest_infer.child.queries import Queries
from pytest_infer.child.scenario import Scenario, Series
from pytest_infer.child.sensors import Sensors
from pytest_infer.child.sequential import Sequential
from pytest_infer.child.tools import ToolLoop, ToolSummary
from pytest_infer.child.traffic import Traffic
from pytest_infer.errors import InferError, InputError, causes, public_name
from pytest_infer.models.service import is_service
from pytest_infer.storage import frames, full_disk

PROTOCOL = 1
_MIN_PROFILED_CALLS, _MAX_PROFILED_CALLS = 3, 50
_BATCHES_IN_PEAK = 8
OUT_OF_MEMORY = re.compile(r"bad_alloc|out.?of.?memory|failed to allocate|resource.?exhausted", re.IGNORECASE)
"""How runtimes say that memory ran out. Most of them have no exception type for it."""

Message = dict[str, Any]
Ask = Callable[[Message], Message]


@dataclass
class _Job:
    """The `BuildJob` that a backend is given."""

    case: Case
    model: Path
    model_sha256: str
    is_variant: bool
    shapes: Mapping[str, Sequence[int]]
    batch_axes: Mapping[str, int | None]
    kept_float: Sequence[str]
    chosen_calibrator: str
    cache: Path
    ask: Ask
    on_board: bool = False
    earlier_ms: float = 0.0
    honours_keep_float: bool = False
    honours_calibrator: bool = False

    @property
    def calibrator(self) -> str:
        self.honours_calibrator = True
        return self.chosen_calibrator

    @property
    def honoured(self) -> Message:
        return {"derived": self.honours_keep_float, "takes_calibrator": self.honours_calibrator}

    @property
    def keep_float(self) -> Sequence[str]:
        self.honours_keep_float = True
        return self.kept_float

    def calibration(self, inputs: Sequence[Tensor], batch: int) -> Calibration:
        answer = self.ask({"inputs": [asdict(tensor) for tensor in inputs], "batch": batch})
        return Calibration(answer["sha256"], partial(frames.read_all, Path(answer["path"])))

    def ask_host(self, step: str, arguments: Sequence[object]) -> Any:
        answer = self.ask({"step": step, "arguments": list(arguments)})
        self.honours_keep_float |= answer["derived"]
        self.honours_calibrator |= answer["takes_calibrator"]
        return Path(answer["path"]) if "path" in answer else answer["value"]

    def cached(self, key: Mapping[str, object], make: Callable[[Path], object]) -> Path:
        from pytest_infer.settings import secrets
        from pytest_infer.storage.cache import Cache

        # The entry lists its key, which a backend may have made of the options.
        secrets.remember(self.case.options)
        start_ns = perf_counter_ns()
        entry = Cache(self.cache, claim=lambda name: self.ask({"claim": name})).entry(key, make)
        # A build costs what it cost when it was made, whoever made it and however long we waited.
        self.earlier_ms += entry.build_ms - _ms_since(start_ns)
        return entry.folder


class EngineServer:
    """Answers the requests of pytest's process, one `op_` method each.

    It holds one backend, and at most one loaded engine.
    """

    _backend: Backend
    _engine: Engine

    def __init__(self, ask: Ask) -> None:
        self._ask = ask
        self._loop: Sequential | ToolLoop | ToolSummary | None = None
        self._trackers: list[trackers.Tracker] = []
        self._power: Power | None = None
        self._streams: list[Stream] = []
        self._generations: Generations | None = None
        self._client: Client | None = None
        """The engine, if it only calls a server."""
        self._batches: list[Arrays] = []
        self._once_ms: dict[str, float] = {}
        self._import_ms = self._peak_mb = self._inputs_mb = self._before_inputs_mb = 0.0

    def handle(self, request: Message) -> Any:
        arguments = dict(request)
        try:
            return getattr(self, "op_" + arguments.pop("op"))(**arguments)
        except Exception:
            if self._client:
                self._client.explain_failure()
            raise

    @contextmanager
    def _timing_once(self, metric: str) -> Iterator[Callable[[], int]]:
        """Times what happens once in a load, less its waits for other processes. It gives those so far."""
        waits_ns = 0
        with linux.foreign_waits() as since_last_ns:

            def waited_ns() -> int:
                nonlocal waits_ns
                waits_ns += since_last_ns() if get_ident() == thread else 0
                return waits_ns

            thread, start_ns = get_ident(), perf_counter_ns()
            yield waited_ns
            self._once_ms[metric] = max(0.0, _ms_since(start_ns) - waited_ns() / 1e6)

    def op_start(self, protocol: int, backend: str, backend_paths: list[str]) -> None:
        if protocol != PROTOCOL:
            raise InferError("pytest-infer was upgraded during this run. Start the run again.")
        sys.path.extend(path for path in backend_paths if path not in sys.path)
        self._backend = registry.create(backend)

    def op_fork(self, environment: Message | None) -> None:
        if environment:
            forking.enter(**environment)

    def op_module_files(self) -> list[str]:
        return module_files()

    def op_loaded_files(self) -> list[str]:
        return sorted({*file_log.read(), *filterfalse(file_log.is_installed, module_files())})

    def op_devices(self) -> list[str]:
        return [str(device) for device in self._backend.devices()]

    def op_build(
        self, cpus: list[int], case: Message, model: str, cache: str, step: Message | None = None, **rest: Any
    ) -> Message:
        """With `step`, it does only that part of a board's build."""
        linux.pin(cpus)
        job = _Job(case=Case(**case), model=Path(model), cache=Path(cache), ask=self._ask, **rest)
        start_ns = perf_counter_ns()
        built = host_steps.find(step["step"])(job, *step["arguments"]) if step else self._backend.build(job)
        if step and not isinstance(built, Path):
            return {"value": built, **job.honoured}
        build_ms = _ms_since(start_ns) + job.earlier_ms
        return {"path": str(built), "build_ms": build_ms, **job.honoured}

    def op_load(
        self, cpus: list[int], case: Message, path: str, has_code: bool, pipeline: str | None
    ) -> Message:
        """With `has_code`, the process loads no other model, and what this one imports counts in its load."""
        linux.pin(cpus)
        linux.reset_peak_rss()
        file_log.restart()
        self._once_ms, self._peak_mb, self._inputs_mb, self._client = {}, 0.0, 0.0, None
        self._built, self._case, self._pipeline = Path(path), Case(**case), pipeline
        with (
            self._timing_once("load_ms") as waited_ns,
            imports_timed(waited_ns if has_code else None) as imports_ns,
        ):
            self._engine = self._load(self._case)
        if has_code:
            # A later load finds its modules imported, and a service that starts afresh would not.
            self._once_ms["load_ms"] += self._import_ms
            self._once_ms["import_ms"] = self._import_ms + sum(imports_ns) / 1e6
            self._import_ms = self._import_ms or self._once_ms["import_ms"]
        own = self._engine.engine if isinstance(self._engine, PipelineEngine) else self._engine
        self._client = own if isinstance(own, Client) else None
        linux.serves_itself = self._client is None
        is_gpu = self._backend.device_kind == "gpu" and self._case.device.isdecimal()
        advice = drivers.exclusive_mode_advice(int(self._case.device)) if is_gpu else None
        return {
            "info": asdict(replace(own.info, notes=[*own.info.notes, advice]) if advice else own.info),
            "summarises": has(own, abilities.SupportsFigures),
            "times_itself": has(own, abilities.SupportsTime),
            "profiles": has(own, abilities.SupportsProfile),
            "generates": has(self._engine, abilities.HasTextGenerator),
            "ignores_precision": self.op_ignores_precision(),
        }

    def _load(self, case: Case) -> Engine:
        engine = self._client.new_client() if self._client else self._backend.load(self._built, case)
        return PipelineEngine(engine, self._pipeline) if self._pipeline else engine

    def op_ignores_precision(self) -> bool:
        return has(self._engine, abilities.WatchesPrecision) and self._engine.ignores_precision()

    def op_run(self, inputs: Arrays) -> Arrays:
        with nullcontext() if "first_ms" in self._once_ms else self._timing_once("first_ms"):
            outputs = self._engine.run(inputs)
        return {name: np.asarray(value) for name, value in outputs.items()}

    def op_inputs_of_runs(self, inputs: Arrays) -> list[Arrays]:
        assert isinstance(self._engine, PipelineEngine)
        return self._engine.inputs_of_runs(inputs)

    def op_time_stages(self, batch: int) -> Message:
        """One call's ms in each stage. Without a pipeline, all of it is the model's."""
        assert isinstance(self._loop, Sequential)
        self._loop.time_net(0, batch)
        (call_ns,) = self._loop.time_net(1, batch)
        return self._engine.last_ms if isinstance(self._engine, PipelineEngine) else {"model": call_ns / 1e6}

    def op_release_batches(self) -> None:
        """Lets go of the prepared batches, and notes the peak of memory before others arrive."""
        self._peak_mb = self._peak_without_inputs_mb() or 0.0
        self._stop_watching_power()
        self._loop, self._trackers, self._batches, self._inputs_mb = None, [], [], 0.0
        linux.release_memory()
        linux.reset_peak_rss()
        self._before_inputs_mb = linux.memory_mb("VmRSS") or 0.0

    def op_prepare(self, batches: list[Arrays], largest: Arrays | None) -> None:
        """`largest` comes after the batches, and no loop goes through it."""
        engine, self._batches = self._engine, batches
        self._cpu_wait, self._growth = trackers.CpuWait(), trackers.MemoryGrowth()
        if has(engine, abilities.SupportsFigures):
            self._loop, self._trackers = ToolSummary(engine, batches), []
        elif has(engine, abilities.SupportsTime):
            self._loop, self._trackers = (
                ToolLoop(engine, batches),
                [trackers.ToolThroughput(self._case.batch)],
            )
        else:
            feed = Feed(binder(engine), [*batches, largest] if largest else batches)
            self._loop, self._trackers = Sequential(feed, len(batches)), [self._cpu_wait]
            if len(batches) > _BATCHES_IN_PEAK:
                held_mb = max(0.0, (linux.memory_mb("VmRSS") or 0.0) - self._before_inputs_mb)
                self._inputs_mb = held_mb * (1 - _BATCHES_IN_PEAK / len(batches))
            if self._backend.device_kind == "cpu":
                self._trackers.append(trackers.CoreSpeed(len(batches)))
            self._trackers.append(self._growth)
        if has(engine, abilities.SupportsTotals):
            self._trackers.append(trackers.CallParts(engine))

    def _peak_without_inputs_mb(self) -> float | None:
        """The peak of memory, which is not to depend on how many batches are timed."""
        peak_mb = linux.memory_mb("VmHWM")
        return None if peak_mb is None else max(self._peak_mb, peak_mb - self._inputs_mb)

    def op_watch_power(self) -> Message | None:
        """Starts to read the device's sensors. Gives the `title` and the `least_s` of its meter, if any."""
        sensors = Sensors(self._backend.device_kind, self._case.device)
        if not isinstance(self._loop, Sequential):
            # A tool's run also starts it and loads the model, which no sensor can tell from its calls.
            sensors.meter = None
        self._power = Power(sensors)
        return {"title": meter.title, "least_s": meter.least_s} if (meter := sensors.meter) else None

    def _stop_watching_power(self) -> None:
        if self._power:
            self._power.close()
        self._power = None

    def _with_power(self, others: Sequence[trackers.Tracker]) -> list[trackers.Tracker]:
        return [*others[:1], *filter(None, [self._power]), *others[1:]]

    def op_warm_up(self, seconds: float, batch: int) -> Series:
        assert isinstance(self._loop, Sequential)
        return self._loop.warm_up(seconds, batch)

    def op_time(self, seconds: float) -> Series:
        assert isinstance(self._loop, Sequential | ToolLoop)
        if isinstance(self._loop, Sequential) and self._loop.has_cold_shapes:
            # A runtime keeps memory for each new shape, which is no leak.
            with self._growth.excused():
                self._loop.warm_ahead(seconds)
        return trackers.run_tracked(self._loop, seconds, self._with_power(self._trackers))

    def op_time_net(self, calls: int, batch: int) -> list[int]:
        assert self._loop
        return self._loop.time_net(calls, batch)

    def op_time_on_cpu(self, batch: int) -> tuple[int, int]:
        assert isinstance(self._loop, Sequential)
        return self._loop.time_on_cpu(batch)

    def op_watch_waits(self) -> None:
        assert isinstance(self._loop, Sequential)
        self._loop.watching = True

    def op_finite_batches(self) -> list[int]:
        return self._loop.finite_batches if isinstance(self._loop, Sequential) else []

    def op_waited_ns(self) -> int:
        return sum(linux.cpu_waits_ns().values())

    def op_summary(self, seconds: float) -> Message:
        assert isinstance(self._loop, ToolSummary)
        return dict(self._loop.metrics(seconds))

    def op_time_traffic(self, traffic: Message, seconds: float, seed: int) -> Series:
        load = Traffic(**traffic)
        scenario: Scenario = Concurrent(self._streams)
        if load.scenario:
            loadgen.import_loadgen()
            scenario = loadgen.LoadGenScenario(self._streams, load, self._case.batch, seed)
        self._open_streams(load.streams)
        # A server idles between queries, so a share of its wall clock says little.
        watching = self._with_power([] if load.scenario == "server" else [self._cpu_wait])
        return trackers.run_tracked(scenario, seconds, watching)

    def op_time_queries(self, queries: Message) -> Series:
        asked = Queries(**queries)
        self._open_streams(asked.streams)
        return asked.send(self._streams)

    def _open_streams(self, count: int) -> None:
        # The streams share the case's cores.
        load_engine = partial(self._load, replace(self._case, threads=max(1, self._case.threads // count)))
        while len(self._streams) < count:
            warm = self._streams[0] if self._client and self._streams else None
            self._streams.append(stream := Stream())
            stream.start(partial(stream.load, load_engine, self._batches, warm)).result()

    def op_answer(self, prompt: str, max_tokens: int, timeout_s: float) -> list[object]:
        assert has(self._engine, abilities.HasTextGenerator)
        return list(self._engine.text_generator.answer(Request(Prompt.parse(prompt), max_tokens, timeout_s)))

    def op_prepare_prompts(self, prompts: list[str], max_tokens: int, timeout_s: float) -> WarmUp:
        """Also warms up, on the longest prompt."""
        assert has(self._engine, abilities.HasTextGenerator)
        generator = self._engine.text_generator
        self._generations = Generations(
            generator, prompts, max_tokens, timeout_s, lambda ended: self._ask({"ended": ended})
        )
        self._trackers = [trackers.CpuWait(), trackers.MemoryGrowth()]
        return self._generations.untimed(prompts.index(max(prompts, key=len)), generator.warm_up_requests)

    def op_generate_text(self, prompt: int) -> str:
        assert self._generations
        return self._generations.untimed(prompt)["text"]

    def op_time_tokens(self, prompts: list[int], streams: int, net: bool) -> TokenSeries:
        assert self._generations
        run = partial(self._generations.run, prompts, streams, net=net)
        return trackers.tracked(run, () if net else self._trackers)

    def op_close_streams(self) -> None:
        while self._streams:
            self._streams.pop().close()

    def op_profile(self, inputs: Arrays, seconds: float, calls: int | None) -> list[Message]:
        # The prepared calls would keep a runtime's session in memory, beside the one that it profiles.
        self._loop, self._trackers = None, []
        engine = self._engine.engine if isinstance(self._engine, PipelineEngine) else self._engine
        if calls is None:
            for _ in range(2):
                start_ns = perf_counter_ns()
                engine.run({name: values.copy() for name, values in inputs.items()})
            calls = int(seconds * 1e3 / max(_ms_since(start_ns), 1e-3))
            calls = min(_MAX_PROFILED_CALLS, max(_MIN_PROFILED_CALLS, calls))
        assert has(engine, abilities.SupportsProfile)
        return [asdict(layer) for layer in engine.profile(inputs, calls)]

    def op_usage(self) -> Message:
        if self._client:
            stages = (each.metrics() for each in self._trackers if isinstance(each, trackers.CallParts))
            return {
                **next(stages, {}),
                "first_ms": self._once_ms.get("first_ms"),
                **self._client.server_usage(),
            }
        watching = self._with_power(self._trackers)
        tracked = {name: value for tracker in watching for name, value in tracker.metrics().items()}
        if has(self._engine, abilities.SupportsDeviceMemory):
            tracked |= {"peak_device_mb": peak_mb} if (peak_mb := self._engine.peak_device_mb()) else {}
        return {**self._once_ms, "peak_rss_mb": self._peak_without_inputs_mb(), **tracked}

    def op_footprint(self) -> Message:
        return linux.footprint()

    def op_unload(self) -> float | None:
        self._loop, self._trackers, self._batches, self._generations = None, [], [], None
        self._stop_watching_power()
        self.op_close_streams()
        self._client, linux.serves_itself = None, True
        self._engine.close()
        del self._engine
        gc.collect()
        linux.release_memory()
        return linux.memory_mb("VmRSS")


def module_files() -> list[str]:
    """The file of each module that this process has imported."""
    # Asking a lazy module for an attribute could make it import, so its namespace is read directly.
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    return [file for file in files if isinstance(file, str)]


def _ms_since(start_ns: int) -> float:
    return (perf_counter_ns() - start_ns) / 1e6


def describe(error: BaseException) -> Message:
    """An exception as an answer. It keeps the frames in the user's own code."""
    ours = str(Path(__file__).parents[1]) + os.sep
    theirs = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((ours, "<")) and "-packages" + os.sep not in frame.filename
    ]
    # Outside the cache, our backends write only to the temporary folder. A user's code may write anywhere.
    standard = sysconfig.get_path("stdlib") + os.sep
    users_code = any(not frame.filename.startswith(standard) for frame in theirs)
    if not isinstance(error, InputError):
        error = full_disk.explain(error, full_disk.temporary_folder(), by_name_only=users_code) or error
    cause = "exit" if isinstance(error, SystemExit) else "memory" if _lacked_memory(error) else None
    if isinstance(error, InferError):
        return {"error": public_name(error), "message": str(error), "cause": cause}
    lines = traceback.format_exception_only(type(error), error) + traceback.format_list(theirs[-5:])
    return {"error": "foreign", "message": "".join(lines).strip(), "cause": cause}


def _lacked_memory(error: BaseException) -> bool:
    return any(
        isinstance(cause, MemoryError) or OUT_OF_MEMORY.search(f"{type(cause).__name__}: {cause}")
        for cause in causes(error)
        if not isinstance(cause, InferError)
    )


def serve(descriptor: int) -> None:
    """Answers requests on a socket until it closes."""
    os.set_inheritable(descriptor, False)
    channel = socket.socket(fileno=descriptor)
    channel.setblocking(True)
    source = channel.makefile("rb")

    def ask(question: Message) -> Message:
        frames.write(channel.sendall, {"ask": question})
        return dict(frames.read(source))

    server, is_fork = EngineServer(ask), False
    while True:
        try:
            request = frames.read(source)
        except (EOFError, OSError):
            return
        if request["op"] == "fork" and not (is_fork := forking.fork(request.pop("preload"))):
            # The fork has answered every request up to its "unload", which is left for this process to
            # answer.
            frames.write(channel.sendall, {"value": None})
            continue
        try:
            if request["op"] == "load" and is_service(request["path"]):
                processes.adopt_orphans()
            value = server.handle(request)
            if is_fork and request["op"] == "unload":
                forking.leave()
            frames.write(channel.sendall, {"value": value})
        except BaseException as error:
            frames.write(channel.sendall, describe(error))
        if request["op"] == "devices":
            # The runtime is imported by now. Collections after each unload need not walk it again.
            gc.freeze()
