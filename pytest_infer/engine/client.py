"""A loaded engine, as the test's process sees it."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from pytest_infer.backends import registry
from pytest_infer.backends.protocol import Arrays, EngineInfo, Tensor
from pytest_infer.backends.text_generator import Answer
from pytest_infer.child.generation import TokenSeries, WarmUp
from pytest_infer.child.queries import Queries, QuerySeries
from pytest_infer.child.scenario import Series
from pytest_infer.child.server import Ask
from pytest_infer.child.traffic import Traffic
from pytest_infer.engine import binding
from pytest_infer.engine.launchers import Receive
from pytest_infer.engine.pool import Pool, ProcessKind
from pytest_infer.engine.site import Site
from pytest_infer.engine.spec import Build
from pytest_infer.errors import EngineError, InferError, InputError, Unsupported
from pytest_infer.models import batch_axes
from pytest_infer.models.batch_axes import BatchAxes, Signature
from pytest_infer.results.layers import Layer
from pytest_infer.results.metrics import SENSED

_T = TypeVar("_T")
# An engine that gives up on a stalled server says why, so it gets this long to do that before it is killed.
_GRACE_S = 2
_SHUTDOWN_S = 5


class NonFiniteOutput(EngineError):
    """An output holds NaN or infinity. The parts are kept, so that the gate can name the layer."""

    def __init__(self, title: str, inputs: Arrays, problem: str, last_output: str) -> None:
        super().__init__(problem + last_output)
        self.title = title
        self.inputs = inputs
        self.problem = problem
        self.last_output = last_output


class LoadedEngine:
    """One load of a build in an engine process. Get one from `Runner.load`."""

    def __init__(
        self,
        pool: Pool,
        kind: ProcessKind,
        build: Build,
        site: Site,
        *,
        path: str,
        timeout_s: float,
        progress: Callable[[str], None] = lambda text: None,
        allows_infinity: Callable[[str, NDArray[Any]], bool] = lambda name, values: False,
        new_process: bool = False,
        fork: Mapping[str, Any] | None = None,
    ) -> None:
        """Loads the build from `path`, which is its place on the site's machine.

        `allows_infinity` says whether the infinities in an output are no fault. With `fork`, the arguments of
        that request, the load has a fork of the process to itself.
        """
        case = site.case
        self.title = str(build)
        """Names the model and its case in failures."""
        self.batch = case.batch
        self.closed = False
        self.board_machine: Mapping[str, str] | None = site.board.machine if site.board else None
        self.build = build
        self._pool = pool
        self._timeout_s = timeout_s
        self._progress = progress
        self._allows_infinity = allows_infinity
        self._connection = pool.take(kind, timeout_s, new=new_process)
        self.isolated = self._connection.isolated
        if fork is not None:
            self._request("fork", "loading", **fork)
        self.pipeline = build.spec.model.pipeline
        code: dict[str, Any] = {"has_code": build.has_code, "pipeline": self.pipeline}
        self.is_server, verb = build.is_server, "starting" if build.is_service else "loading"
        self._connection.follow_service(running=build.is_service)
        start_s = time.monotonic()
        loaded = self._request("load", verb, path=path, case=asdict(case), cpus=list(site.cpus), **code)
        self.load_s = time.monotonic() - start_s
        self._connection.follow_service(running=build.is_service)
        for role in ("inputs", "outputs"):
            if declared := loaded["info"].get(role):
                loaded["info"][role] = [Tensor(**item) for item in declared]
        self.reported = EngineInfo(**loaded["info"])
        """What the runtime says of the load."""
        self._profiles: bool = loaded["profiles"]
        self.generates: bool = loaded["generates"]
        self.summarises: bool = loaded["summarises"]
        """True for a tool that gives no call's time, only a summary."""
        self._ignores_precision: bool = loaded["ignores_precision"]
        self._traffic_runs = 0
        self.self_timed: bool = self.summarises or loaded["times_itself"]
        """True for a tool that warms up and times by itself, and that is slow to start."""
        for aspect, asked, active in [
            ("device", case.device, self.reported.device),
            ("precision", case.precision, self.reported.precision),
        ]:
            if active != asked:
                raise EngineError(
                    f"The runtime fell back: {self.title} asked for {aspect} {asked} and got {active}. "
                    f"Nothing was measured. Fix the runtime's set-up, or ask for a {aspect} that it has."
                    + self._discard()
                )

    @cached_property
    def axes(self) -> BatchAxes:
        """The batch axis of each input and output. A pipeline has its samples first."""
        return batch_axes.find(Signature(), "auto", self.batch) if self.pipeline else self._model_axes

    @cached_property
    def _model_axes(self) -> BatchAxes:
        return self.build.spec.batch_axes(self.build.signature, self.reported.inputs, self.reported.outputs)

    @cached_property
    def _model_inputs(self) -> Sequence[Tensor] | None:
        return binding.sized(self.reported.inputs, self.build.spec.model.shapes, self._model_axes)

    @cached_property
    def info(self) -> EngineInfo:
        """What the runtime reported, with the sizes of `Model(shapes=)` filled in. A pipeline has none."""
        if self.pipeline:
            return replace(self.reported, inputs=None, outputs=None, takes_text=False)
        return replace(self.reported, inputs=self._model_inputs)

    def random_inputs(self) -> Arrays:
        return binding.random_inputs(
            self._model_inputs, self.build.spec.model.shapes, self._model_axes, self.batch
        )

    def inputs_of_runs(self, inputs: Arrays) -> list[Arrays]:
        """What the model itself gets for these inputs. A pipeline may run it any number of times."""
        return list(self._request("inputs_of_runs", "running", inputs=inputs)) if self.pipeline else [inputs]

    def inputs_of_model(self, inputs: Arrays) -> Arrays:
        """What the model itself gets first."""
        if not (runs := self.inputs_of_runs(inputs)):
            raise InputError(f"The pipeline of {self.title} did not call `run`, so no layer ran.")
        return runs[0]

    def classes(self) -> Mapping[str, Sequence[Any]]:
        """The class of each column, for the outputs that name them."""
        return self.build.classes

    def run(self, inputs: Arrays) -> Arrays:
        return self.require_finite(inputs, self.run_unchecked(inputs))

    def run_unchecked(self, inputs: Arrays) -> Arrays:
        return dict(self._request("run", "running", inputs=inputs))

    def run_each(self, work: Iterable[tuple[_T, Arrays]]) -> Iterator[tuple[_T, Arrays, Arrays]]:
        """Runs each batch while the next is being prepared, and yields its inputs and unchecked outputs."""
        upcoming, connection = iter(work), self._connection
        posted: deque[tuple[_T, Arrays, Receive]] = deque()
        current = next(upcoming, None)
        while current is not None or posted:
            try:
                while current is not None and len(posted) < connection.depth:
                    message = {"op": "run", "inputs": current[1]}
                    posted.append(
                        (*current, connection.post(message, f"running {self.title}", self._timeout_s))
                    )
                    current = next(upcoming, None)
                tag, inputs, receive = posted.popleft()
                outputs = receive(None)
            except BaseException:
                self.close()
                raise
            yield tag, inputs, outputs

    def prepare(self, batches: Sequence[Arrays], largest: Arrays | None = None) -> None:
        """Hands over the inputs that `time` cycles through. To `time_net`, `largest` is one more."""
        if self.pipeline and self.self_timed:
            raise InputError(
                f"{self.title} is timed by its vendor's tool, which cannot run a pipeline. Time the model in "
                "a test without pipeline=."
            )
        self._request("release_batches", "preparing")
        self._request("prepare", "preparing", batches=list(batches), largest=largest)

    @property
    def has_fixed_kernels(self) -> bool:
        """True for a model file on the default runtime, which compiles and tunes nothing while it runs."""
        return self.build.spec.backend == registry.DEFAULT and not self.build.has_code

    def watch_power(self) -> tuple[str, float] | None:
        """Has sensors read during the timings. Says what a power meter covers, and its shortest run in s."""
        meter = None if self.is_server else self._request("watch_power", "preparing")
        return meter and (meter["title"], meter["least_s"])

    def warm_up(self, seconds: float, batch: int) -> Series:
        """Calls one prepared batch for this long. No tracker watches."""
        return self._series("warm_up", seconds, batch=batch)

    def time(self, seconds: float) -> Series:
        """Calls the prepared batches in turn for this long."""
        return self._series("time", seconds)

    def time_traffic(self, traffic: Traffic, seconds: float) -> Series:
        """Sends queries on the prepared batches for this long."""
        self._require_own_loop()
        self._traffic_runs += 1
        return self._series("time_traffic", seconds, traffic=asdict(traffic), seed=self._traffic_runs)

    def time_queries(self, queries: Queries) -> QuerySeries:
        """Sends these queries on the prepared batches."""
        self._require_own_loop()
        wait_s = self._timeout_s + max(queries.arrivals_s or [0])
        series: QuerySeries = self._request("time_queries", "timing", wait_s, queries=asdict(queries))
        return series

    def _require_own_loop(self) -> None:
        if self.self_timed:
            raise Unsupported(f"{self.title} is timed by a tool's own loop, so it cannot be put under load.")

    def time_net(self, calls: int, batch: int) -> list[int]:
        """Latencies in ns of calls on one prepared batch, less the waits for other processes."""
        return list(
            self._request("time_net", "timing", self._timeout_s * (calls + 2), calls=calls, batch=batch)
        )

    def time_in_slices(self, batch: int, slice_s: float) -> Iterator[tuple[int, int] | None]:
        """Makes one call, which is suspended after each slice, and then yields None.

        At its end it yields the call's CPU time in ns, and how often it blocked or was suspended.
        """
        receive = self._connection.post(
            {"op": "time_on_cpu", "batch": batch}, f"timing {self.title}", self._timeout_s
        )
        while not self._connection.run_for(slice_s):
            yield None
        used_ns, switches = receive(None)
        self.suspend()
        yield used_ns, switches

    def prepare_prompts(self, prompts: Sequence[str], max_tokens: int) -> WarmUp:
        """Hands over the prompts, and warms up on the longest."""
        self._require_generator()
        arguments = {"prompts": list(prompts), "max_tokens": max_tokens, "timeout_s": self._timeout_s}
        warm_up: WarmUp = self._generating("prepare_prompts", **arguments)
        return warm_up

    def answer(self, prompt: str, max_tokens: int) -> Answer:
        """The model's own answer to a prompt. It is not timed."""
        self._require_generator()
        return Answer(
            *self._generating("answer", prompt=prompt, max_tokens=max_tokens, timeout_s=self._timeout_s)
        )

    def _require_generator(self) -> None:
        if not self.generates:
            raise InputError(
                f"{self.title} cannot generate. That takes a language model on backend torch without the "
                "option compile, an OpenAI-compatible server, or a .py model with "
                "`generate(prompt, max_tokens)`."
            )

    def generate_text(self, prompt: int) -> str:
        """The text for one prepared prompt. It is not timed."""
        return str(self._generating("generate_text", prompt=prompt))

    def time_tokens(self, prompts: Sequence[int], streams: int, *, net: bool = False) -> TokenSeries:
        """Makes a request for each of these prepared prompts. `net` leaves out waits for other processes."""
        series: TokenSeries = self._generating("time_tokens", prompts=list(prompts), streams=streams, net=net)
        return series

    def _generating(self, op: str, **arguments: Any) -> Any:
        """Runs an operation that generates. The time limit starts again as each generation ends."""

        def answer(question: Mapping[str, Any]) -> dict[str, Any]:
            self._progress(f"{question['ended']} requests have ended")
            return {}

        return self._request(op, "generating with", self._timeout_s + _GRACE_S, answer, **arguments)

    def watch_waits(self) -> None:
        """From now on, `time` also gives each call's time less its waits for other processes."""
        self._request("watch_waits", "running")

    def finite_batches(self) -> list[int]:
        """If the timed calls were long, the batches whose outputs were seen to be finite."""
        return list(self._request("finite_batches", "running"))

    def time_stages(self, batch: int) -> dict[str, float]:
        """The ms of one call in each stage: "pre", "model" and "post"."""
        return dict(self._request("time_stages", "timing", self._timeout_s * 3, batch=batch))

    def waited_ns(self) -> int:
        """How long its threads have been ready to run without a core, in all."""
        return int(self._request("waited_ns", "running"))

    def summary(self, seconds: float) -> dict[str, float]:
        """The metrics of a tool that gives no call's own time."""
        return dict(self._request("summary", "timing", self._timeout_s + seconds, seconds=seconds))

    def _series(self, op: str, seconds: float, **arguments: Any) -> Series:
        series: Series = self._request(op, "timing", self._timeout_s + seconds, seconds=seconds, **arguments)
        return series

    def traffic_usage(self) -> dict[str, float]:
        """Most metrics describe the idle engine beside the streams. A service's are those of all its work."""
        kept = ("load_ms", "peak_rss_mb") if self.is_server else ("cpu_wait", *SENSED)
        return {name: value for name, value in self.usage().items() if name in kept}

    def close_streams(self) -> None:
        self._request("close_streams", "closing the streams of")

    def profile(self, inputs: Arrays, seconds: float = 0, *, calls: int | None = None) -> list[Layer]:
        """The runtime's kernels, under its own names. Give `calls` only for an engine that is warm."""
        if not self._profiles:
            raise Unsupported(f"The backend of {self.title} gives no profile.")
        rows = self._request("profile", "profiling", inputs=inputs, seconds=seconds, calls=calls)
        return [Layer(**row) for row in rows]

    def usage(self) -> dict[str, float]:
        """The process's metrics, less those that would describe something other than the engine."""
        usage = self._request("usage", "running")
        foreign = {"load_ms", "import_ms", "first_ms"} if self.self_timed else set()
        if self.self_timed or not (self.isolated or self.is_server):
            foreign |= {"peak_rss_mb", "rss_growth_mb"}
        return {name: value for name, value in usage.items() if value is not None and name not in foreign}

    def ignores_precision(self) -> bool:
        """True for a user's code that was loaded for a lower precision, and has not read which."""
        if self._ignores_precision and not self.closed:
            self._ignores_precision = self._request("ignores_precision", "running")
        return self._ignores_precision

    def module_files(self) -> list[str]:
        return list(self._request("module_files", "running"))

    def loaded_files(self) -> list[str]:
        """What it has imported, opened or mapped, besides the files of installed packages and the system."""
        return list(self._request("loaded_files", "running"))

    def footprint(self) -> dict[str, int]:
        """The process's `pid`, and its counts of `threads` and open `files`."""
        return dict(self._request("footprint", "running"))

    def suspend(self) -> None:
        """Keeps the engine off its cores until the next request."""
        if not self.closed:
            self._connection.suspend()

    def abort(self) -> None:
        """Ends its process now. Another thread's call on it then fails."""
        self.closed = True
        self._pool.discard(self._connection)

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        rss_mb = None
        try:
            if self._connection.usable and hasattr(self, "reported"):
                request = partial(self._connection.request, doing=f"closing {self.title}")
                if self._ignores_precision:
                    self._ignores_precision = request({"op": "ignores_precision"}, timeout_s=self._timeout_s)
                rss_mb = request({"op": "unload"}, timeout_s=self._timeout_s + _SHUTDOWN_S * self.is_server)
                self._connection.follow_service(running=False)
        finally:
            self._pool.give_back(self._connection, rss_mb)

    def _request(
        self, op: str, verb: str, wait_s: float | None = None, answer: Ask | None = None, **arguments: Any
    ) -> Any:
        message, doing = {"op": op, **arguments}, f"{verb} {self.title}"
        try:
            return self._connection.request(message, doing, wait_s or self._timeout_s, answer)
        except InferError:
            self.close()
            raise

    def require_finite(self, inputs: Arrays, outputs: Arrays, where: str = "") -> Arrays:
        for name, values in outputs.items():
            if values.dtype.hasobject and values.size and isinstance(values.flat[0], np.ndarray):
                values = np.concatenate([np.ravel(each) for each in values.flat])
            if values.dtype.kind not in "fc" or np.isfinite(values).all():
                continue
            nans, infinities = int(np.isnan(values).sum()), int(np.isinf(values).sum())
            if nans or not self._allows_infinity(name, values):
                problem = (
                    f"Output {name!r} of {self.title} is not finite{where}: "
                    f"{nans} NaN and {infinities} infinite of {values.size} values. Check the range of the "
                    "inputs, and whether this precision overflows."
                )
                if not nans:
                    problem += " If the model means to give infinities, "
                    problem += "set allow_infinity=True on the infer marker."
                raise NonFiniteOutput(self.title, inputs, problem, self._discard())
        return outputs

    def _discard(self) -> str:
        """Ends the process, and returns its last output."""
        output = self._connection.last_output()
        self.abort()
        return output
