"""Has MLPerf's LoadGen send queries to streams. One of its samples is one call, at the case's batch size."""

from __future__ import annotations

import math
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np

from pytest_infer.child.concurrent import Stream
from pytest_infer.child.scenario import Series
from pytest_infer.child.traffic import Traffic
from pytest_infer.errors import EngineError, InputError
from pytest_infer.extras import import_optional

# Past capacity the queue only grows. With this much work in it, no more queries are sent.
_MAX_BACKLOG_S = 10
_SAMPLE = re.compile(r'"name":"Sample".*"ph":"b".*"ts":([\d.e+]+).*"query_seq":(\d+).*"complete_ns":(-?\d+)')


def import_loadgen() -> Any:
    return import_optional(
        "mlperf_loadgen", "MLPerf's LoadGen", extra="loadgen", needed_by="scenario=", error=InputError
    )


class _Server:
    """LoadGen waits for every sample, so after an error the rest are answered without a call."""

    def __init__(self, loadgen: Any) -> None:
        self._loadgen = loadgen
        self.queue: SimpleQueue[tuple[int, int] | None] = SimpleQueue()
        self.errors: list[BaseException] = []

    def answer(self, stream: Stream, sample_id: int, index: int) -> None:
        try:
            if not self.errors:
                stream.calls[index]()
        except BaseException as error:
            self.errors.append(error)
        self._loadgen.QuerySamplesComplete([self._loadgen.QuerySampleResponse(sample_id, 0, 0)])

    def answer_at_once(self, stream: Stream, samples: Sequence[Any]) -> None:
        for sample in samples:
            self.answer(stream, sample.id, sample.index)

    def enqueue(self, samples: Sequence[Any]) -> None:
        for sample in samples:
            self.queue.put((sample.id, sample.index))

    def serve(self, stream: Stream) -> None:
        while sample := self.queue.get():
            self.answer(stream, *sample)


@dataclass(frozen=True)
class LoadGenScenario:
    """One of MLPerf's scenarios. A query's latency counts from the moment for which it was scheduled."""

    streams: Sequence[Stream]
    traffic: Traffic
    batch: int
    seed: int

    def run(self, seconds: float) -> Series:
        streams, traffic = self.streams, self.traffic
        loadgen = import_loadgen()
        server, settings = (
            _Server(loadgen),
            _settings(loadgen, streams, traffic, self.batch, seconds, self.seed),
        )
        with tempfile.TemporaryDirectory() as name:
            test = partial(_test, loadgen, settings, len(streams[0].calls), Path(name))
            if len(streams) == 1 and traffic.scenario != "server":
                # With nothing to overlap, handing queries to another thread would only add to their latency.
                streams[0].start(partial(test, partial(server.answer_at_once, streams[0]))).result()
            else:
                serving = [stream.start(partial(server.serve, stream)) for stream in streams]
                try:
                    test(server.enqueue)
                finally:
                    for _ in serving:
                        server.queue.put(None)
                    for each in serving:
                        each.result()
            if server.errors:
                raise server.errors[0]
            # Offline, all the samples are one query.
            return _read_trace(Path(name, "mlperf_log_trace.json"), by_query=traffic.scenario != "offline")


def _settings(
    loadgen: Any, streams: Sequence[Stream], traffic: Traffic, batch: int, seconds: float, seed: int
) -> Any:
    call_ns = min(stream.call_ns for stream in streams)
    calls = traffic.calls_per_query(batch)
    settings = loadgen.TestSettings()
    settings.scenario = getattr(loadgen.TestScenario, str(traffic.scenario).title().replace("-", ""))
    settings.mode = loadgen.TestMode.PerformanceOnly
    settings.min_duration_ms = max(1, math.ceil(seconds * 1e3))
    settings.min_query_count = 1
    settings.schedule_rng_seed = settings.sample_index_rng_seed = seed
    settings.single_stream_expected_latency_ns = call_ns
    settings.multi_stream_expected_latency_ns = max(1, call_ns * calls // len(streams))
    settings.multi_stream_samples_per_query = calls
    settings.offline_expected_qps = 1e9 / call_ns
    settings.server_target_qps = traffic.queries_per_s or 1
    settings.server_max_async_queries = math.ceil(_MAX_BACKLOG_S * 1e9 / call_ns) + 100
    return settings


def _test(loadgen: Any, settings: Any, batches: int, folder: Path, issue: Any) -> None:
    logs = loadgen.LogSettings()
    logs.log_output.outdir = str(folder)
    logs.log_output.copy_summary_to_stdout = False
    # Only the trace has each query's latency.
    logs.enable_trace = True
    system = loadgen.ConstructSUT(issue, lambda: None)
    library = loadgen.ConstructQSL(batches, batches, lambda _: None, lambda _: None)
    try:
        # By default an audit.config in the working folder would override the settings.
        loadgen.StartTestWithLogSettings(system, library, settings, logs, str(folder / "audit.config"))
    finally:
        loadgen.DestroyQSL(library)
        loadgen.DestroySUT(system)


def _read_trace(path: Path, *, by_query: bool) -> Series:
    latencies_ns: dict[int, int] = {}
    first_ns, last_ns = math.inf, 0.0
    with path.open(encoding="utf-8", errors="replace") as lines:
        for match in filter(None, (_SAMPLE.search(line.replace(" ", "")) for line in lines)):
            scheduled_ns, latency_ns = float(match[1]) * 1e3, max(1, int(match[3]))
            query = int(match[2]) if by_query else len(latencies_ns)
            latencies_ns[query] = max(latency_ns, latencies_ns.get(query, 0))
            first_ns, last_ns = min(first_ns, scheduled_ns), max(last_ns, scheduled_ns + latency_ns)
    if not latencies_ns:
        raise EngineError("LoadGen's trace holds no query. This release of it may write another format.")
    return Series(
        latencies_ns=np.array(list(latencies_ns.values()), np.int64), wall_s=(last_ns - first_ns) / 1e9
    )
