"""A loaded engine, as the test's process sees it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from pytest_infer.backends.protocol import Arrays, Case, EngineInfo, Tensor
from pytest_infer.child.traffic import Traffic
from pytest_infer.engine.launchers import request
from pytest_infer.engine.pool import HostKind, HostPool
from pytest_infer.errors import EngineError, InferError, Unsupported
from pytest_infer.results.layers import Layer

_T = TypeVar("_T")


class LoadedEngine:
    """`title` names the model and its case in failures."""

    def __init__(
        self,
        pool: HostPool,
        kind: HostKind,
        built: Path,
        case: Case,
        *,
        title: str,
        cpus: Sequence[int],
        timeout_s: float,
    ) -> None:
        self.title = title
        self.batch = case.batch
        self.closed = False
        self._pool = pool
        self._timeout_s = timeout_s
        self._link = pool.take(kind, timeout_s)
        self.isolated = self._link.isolated
        loaded = self._request("load", "loading", path=str(built), case=asdict(case), cpus=list(cpus))
        inputs = loaded["info"].pop("inputs")
        self.info = EngineInfo(inputs=inputs and [Tensor(**item) for item in inputs], **loaded["info"])
        self.load_ms: float = loaded["load_ms"]
        self._members: list[str] = loaded["members"]
        self.summarises = "figures" in self._members
        """True for a tool that gives no call's time, only a summary."""
        self.explain_non_finite: Callable[[Arrays], str] = lambda inputs: ""
        self._traffic_runs = 0
        self.self_timed = self.summarises or "time" in self._members
        """True for a tool that warms up and times by itself, and that is slow to start."""
        for aspect, asked, active in [
            ("device", case.device, self.info.device),
            ("precision", case.precision, self.info.precision),
        ]:
            if active != asked:
                self._abandon(
                    f"The runtime fell back: {title} asked for {aspect} {asked} and got {active}. "
                    f"Nothing was measured. Mend the runtime's set-up, or ask for a {aspect} that it has."
                )

    def run(self, inputs: Arrays) -> Arrays:
        return self._finite(inputs, self.run_unchecked(inputs), "")

    def run_unchecked(self, inputs: Arrays) -> Arrays:
        return dict(self._request("run", "running", inputs=inputs))

    def run_each(
        self, work: Iterable[tuple[_T, Arrays]], describe: Callable[[_T], str]
    ) -> Iterator[tuple[_T, Arrays]]:
        """Runs each batch while the next one is being prepared."""
        upcoming = iter(work)
        current = next(upcoming, None)
        while current is not None:
            tag, inputs = current
            try:
                self._link.send({"op": "run", "inputs": inputs}, f"running {self.title}", self._timeout_s)
                current = next(upcoming, None)
                outputs = self._link.receive()
            except BaseException:
                self.close()
                raise
            yield tag, self._finite(inputs, outputs, f", on {describe(tag)}")

    def prepare(self, batches: Sequence[Arrays]) -> None:
        """Hands over the inputs that `time` cycles through."""
        self._request("prepare", "preparing", batches=list(batches))

    def time(self, seconds: float, min_calls: int = 1, only: int | None = None) -> NDArray[np.int64]:
        """Latencies in ns of calls made for this long, on every prepared batch or `only` on one."""
        wait_s = self._timeout_s * min_calls + seconds
        return np.asarray(
            self._request("time", "timing", wait_s, seconds=seconds, min_calls=min_calls, only=only)
        )

    def time_net(self, calls: int, only: int) -> list[int]:
        """Latencies in ns of calls on one prepared batch, less the waits for other processes."""
        return list(self._request("time_net", "timing", self._timeout_s * calls, calls=calls, only=only))

    def figures(self, seconds: float) -> dict[str, float]:
        """The summary of a tool that has no more to give."""
        return dict(self._request("figures", "timing", self._timeout_s + seconds, seconds=seconds))

    def time_traffic(self, traffic: Traffic, seconds: float) -> tuple[NDArray[np.int64], float]:
        """Latencies in ns of queries on the prepared batches, and their wall clock in seconds."""
        if self.self_timed:
            raise Unsupported(f"{self.title} is timed by a tool's own loop, so it cannot be put under load.")
        self._traffic_runs += 1
        arguments = {"traffic": asdict(traffic), "seconds": seconds, "seed": self._traffic_runs}
        latencies_ns, wall_s = self._request("time_traffic", "timing", self._timeout_s + seconds, **arguments)
        return np.asarray(latencies_ns), wall_s

    def traffic_usage(self) -> dict[str, float]:
        """The one figure of the host's that describes the streams, and not the idle engine beside them."""
        return {name: value for name, value in self.usage().items() if name == "cpu_wait"}

    def close_streams(self) -> None:
        self._request("close_streams", "closing the streams of")

    def profile(self, inputs: Arrays, seconds: float) -> list[Layer]:
        """The runtime's kernels, under its own names."""
        if "profile" not in self._members:
            raise Unsupported(f"The backend of {self.title} gives no profile.")
        return [Layer(**row) for row in self._request("profile", "profiling", inputs=inputs, seconds=seconds)]

    def usage(self) -> dict[str, float]:
        """The host's metrics, less those that would describe another process than the engine's."""
        usage = {"load_ms": self.load_ms, **self._request("usage", "running")}
        foreign = (
            ("load_ms", "first_ms", "peak_rss_mb")
            if self.self_timed
            else ()
            if self.isolated
            else ("peak_rss_mb",)
        )
        return {name: value for name, value in usage.items() if value is not None and name not in foreign}

    def footprint(self) -> dict[str, int]:
        """The host's `pid`, and its counts of `threads` and open `files`."""
        return dict(self._request("footprint", "running"))

    def suspend(self) -> None:
        """Keeps the engine off its cores until the next request."""
        if not self.closed:
            self._link.suspend()

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        rss_mb = None
        try:
            if self._link.reusable and hasattr(self, "info"):
                rss_mb = request(self._link, {"op": "unload"}, f"closing {self.title}", self._timeout_s)
        finally:
            self._pool.give_back(self._link, rss_mb)

    def _request(self, op: str, verb: str, wait_s: float | None = None, **arguments: Any) -> Any:
        try:
            return request(
                self._link, {"op": op, **arguments}, f"{verb} {self.title}", wait_s or self._timeout_s
            )
        except InferError:
            self.close()
            raise

    def _finite(self, inputs: Arrays, outputs: Arrays, where: str) -> Arrays:
        for name, values in outputs.items():
            if values.dtype.kind in "fc" and not np.isfinite(values).all():
                nans, infinities = int(np.isnan(values).sum()), int(np.isinf(values).sum())
                self._abandon(
                    f"Output {name!r} of {self.title} is not finite{where}: "
                    f"{nans} NaN and {infinities} infinite of {values.size} values. Check the range of the "
                    "inputs, and whether this precision overflows." + self.explain_non_finite(inputs)
                )
        return outputs

    def _abandon(self, message: str) -> None:
        message += self._link.last_output()
        self.closed = True
        self._pool.discard(self._link)
        raise EngineError(message)
