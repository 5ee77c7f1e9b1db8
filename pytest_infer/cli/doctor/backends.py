"""Runs a tiny model on each backend, in child processes, so that a broken SDK spoils one line."""

from __future__ import annotations

import logging
import os
import re
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.metadata import distributions, entry_points
from pathlib import Path
from typing import Literal

import numpy as np

from pytest_infer.backends import registry
from pytest_infer.backends.abilities import HasReference, SupportsFromOnnx, has
from pytest_infer.backends.fitting import bind
from pytest_infer.backends.info import SERVERS
from pytest_infer.datasets.dataset import Dataset
from pytest_infer.engine.progress import Progress
from pytest_infer.engine.runner import Runner
from pytest_infer.engine.session import Session
from pytest_infer.engine.spec import CaseSpec
from pytest_infer.errors import (
    BackendUnavailable,
    EngineError,
    InferError,
    InputError,
    Unavailable,
    Unsupported,
)
from pytest_infer.extras import import_optional
from pytest_infer.settings import Settings, options_for
from pytest_infer.wording import listed

_AT_ONCE = 6
_TIMEOUT_S, _BUILD_TIMEOUT_S = 90, 600
# int8 is off by a few percent.
_MAX_ERROR = 0.2
# Converting may import a framework, which several threads must not do at once.
_CONVERTING = threading.Lock()
_NAMED_DEVICES = 8

State = Literal["ok", "found", "absent", "broken"]


@dataclass(frozen=True)
class BackendStatus:
    state: State
    text: str


def each(backends: Sequence[str], settings: Settings) -> Iterator[BackendStatus]:
    """Yields the status of each backend, in the order given, as soon as it is known."""
    # Converting the tiny model imports TensorFlow here, and its chatter would break up the list.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    logging.getLogger("tensorflow").setLevel(logging.ERROR)
    stop = threading.Event()
    with ThreadPoolExecutor(_AT_ONCE) as threads:
        try:
            yield from threads.map(partial(_probe, stop, settings), backends)
        finally:
            stop.set()


class _Deadline(Progress):
    """Progress that shows nothing, and gives up on a backend that hangs."""

    def __init__(self, stop: threading.Event) -> None:
        self._stop = stop
        self.allow(_TIMEOUT_S)

    def allow(self, seconds: float) -> None:
        self._allowed_s, self._deadline_s = seconds, time.monotonic() + seconds

    def tick(self) -> None:
        if self._stop.is_set() or time.monotonic() > self._deadline_s:
            raise EngineError(f"It gave no answer in {self._allowed_s:g} s. Check its driver and its device.")

    def waiting(self, text: str) -> None:
        self.tick()

    def show(self, text: str) -> None:
        self.tick()


def _probe(stop: threading.Event, settings: Settings, name: str) -> BackendStatus:
    deadline = _Deadline(stop)
    # The cache is new, so that the build is really made.
    with tempfile.TemporaryDirectory() as folder:
        settings = replace(settings, cache=Path(folder, "cache"))
        with closing(Session(settings, uuid.uuid4().hex, deadline)) as session:
            try:
                devices = _devices(session, settings, name)
                deadline.allow(_BUILD_TIMEOUT_S)
                state, remark = _try_model(session, settings, name, Path(folder))
                versions = "" if settings.remotes else _versions(name)
            except Unavailable as error:
                return BackendStatus(
                    "absent", error.reason if isinstance(error, BackendUnavailable) else str(error)
                )
            except InferError as error:
                return BackendStatus("broken", str(error))
            backend = session.inventory.backend(name)
    places = f"{'cores' if backend.device_kind == 'cpu' else 'devices'} {listed(devices, _NAMED_DEVICES)}"
    return BackendStatus(
        state, "; ".join(filter(None, [versions, places, " ".join(backend.precisions), remark]))
    )


def _devices(session: Session, settings: Settings, name: str) -> Sequence[str]:
    if settings.remotes:
        return session.allocator(settings, name).request_for(name).candidates
    return list(session.inventory.devices(name))


def _try_model(session: Session, settings: Settings, name: str, folder: Path) -> tuple[State, str]:
    """Runs a tiny model and checks its answer, since a runtime that imports may still not work."""
    info = registry.info(name)
    if info.takes in SERVERS:
        for module in info.client_modules:
            import_optional(module, module, extra=name)
        return "found", "no model was run, since that needs a server"
    import onnx
    from onnx.reference import ReferenceEvaluator

    from pytest_infer.tiny_models import models
    from pytest_infer.tiny_models.convert import for_backend

    backend, source = session.inventory.backend(name), models.stack(folder / "tiny.onnx", depth=0)
    inputs = {"x": np.random.default_rng(0).random((1, *models.IMAGE), np.float32)}
    (expected,) = ReferenceEvaluator(onnx.load(source)).run(None, inputs)
    options = options_for(name, settings.options)
    if (required := info.options.required) and required not in options:
        return "found", f"no model was run, since that needs --option={required}=NAME"
    with ExitStack() as stack:
        allocator = session.allocator(settings, name)
        stack.callback(allocator.release)
        with _CONVERTING:
            spec = CaseSpec(for_backend(backend, source), name, backend.precisions[0], 1, options)
        runner = stack.enter_context(
            closing(Runner(session, allocator, settings, spec, Dataset.from_arrays(inputs)))
        )
        try:
            engine = runner.engine()
        except InferError as error:
            takes_it = registry.is_built_in(name) or has(backend, SupportsFromOnnx)
            if takes_it or not (isinstance(error, InputError | Unsupported) or has(backend, HasReference)):
                raise
            return "found", "no model was run, since it takes no ONNX file and has no from_onnx"
        outputs = list(engine.run(bind(inputs, engine.info.inputs)).values())
    expected = np.asarray(expected)
    if [each.shape for each in outputs] != [expected.shape]:
        raise EngineError("A tiny model runs, and its output has the wrong shape. Install the runtime again.")
    if (error_share := np.linalg.norm(outputs[0] - expected) / np.linalg.norm(expected)) > _MAX_ERROR:
        raise EngineError(
            f"A tiny model runs, and its answers are off by {error_share:.0%}. Install the runtime again."
        )
    remarks = [", ".join(map(" ".join, engine.info.runtime.items()))] if settings.remotes else []
    if engine.info.simulated:
        remarks.append("on its simulator, so timings are not the device's")
    return "ok", "; ".join(filter(None, remarks))


def _versions(backend: str) -> str:
    """The installed versions of a backend's runtime, or of a third-party backend's own package."""
    info = registry.info(backend)
    if info.describe_version:
        return str(registry.resolve(info.describe_version)())
    if pattern := info.packages:
        return ", ".join(f"{name} {v}" for name, v in _installed().items() if re.fullmatch(pattern, name))
    points = (point for point in entry_points(group="pytest_infer.backends") if point.name.lower() == backend)
    return ", ".join(f"{point.dist.name} {point.dist.version}" for point in points if point.dist)


@cache
def _installed() -> dict[str, str]:
    records = reversed([each.metadata for each in distributions()])
    return {str(record["Name"]).lower().replace("_", "-"): record["Version"] for record in records}
