"""Asks each backend for its devices, in a child process, so that a broken SDK spoils one line."""

from __future__ import annotations

import re
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import cache, partial
from importlib.metadata import distributions, entry_points
from pathlib import Path
from typing import Literal

import numpy as np

from pytest_infer.backends.protocol import Case
from pytest_infer.backends.tensorrt import trtexec_program
from pytest_infer.engine.client import LoadedEngine
from pytest_infer.engine.pool import ProcessKind
from pytest_infer.engine.progress import Progress
from pytest_infer.engine.session import Session
from pytest_infer.errors import BackendUnavailable, EngineError, InferError
from pytest_infer.settings import Settings
from pytest_infer.wording import listed

_AT_ONCE = 6
_TIMEOUT_S = 90
_NAMED_DEVICES = 8
# A runtime is packaged under several names, and which one is installed is worth knowing.
_PACKAGES = {
    ("cpu", "cuda", "dcu", "onnxruntime"): r"onnxruntime(-(?!extensions|genai|tools).+)?",
    ("dla", "tensorrt"): r"tensorrt(-cu\d+)?",
    ("litert",): r"ai-edge-litert|tflite-runtime",
    ("torch", "torch-cuda"): r"torch",
    ("openvino",): r"openvino",
    ("tensorflow", "tensorflow-gpu", "tftrt"): r"tensorflow(-(cpu|gpu|rocm|macos|aarch64))?|tf-nightly",
}


@dataclass(frozen=True)
class BackendStatus:
    state: Literal["ok", "absent", "broken"]
    text: str


def each(backends: Sequence[str]) -> Iterator[BackendStatus]:
    """In the order given, each as soon as it is known."""
    stop = threading.Event()
    with ThreadPoolExecutor(_AT_ONCE) as threads:
        try:
            yield from threads.map(partial(_probe, stop), backends)
        finally:
            stop.set()


class _Deadline(Progress):
    """Progress that shows nothing, and gives up on a backend that hangs."""

    def __init__(self, stop: threading.Event) -> None:
        self._stop = stop
        self._deadline_s = time.monotonic() + _TIMEOUT_S

    def tick(self) -> None:
        if self._stop.is_set() or time.monotonic() > self._deadline_s:
            raise EngineError(f"It gave no answer in {_TIMEOUT_S} s. Check its driver and its device.")

    def show(self, text: str) -> None:
        self.tick()


def _probe(stop: threading.Event, name: str) -> BackendStatus:
    with closing(Session(Settings(), uuid.uuid4().hex, _Deadline(stop))) as session:
        try:
            devices = list(session.inventory.devices(name))
            if name == "cpu":
                _compute(session)
            versions = _versions(name)
        except BackendUnavailable as error:
            return BackendStatus("absent", error.reason)
        except InferError as error:
            return BackendStatus("broken", str(error))
        backend = session.inventory.backend(name)
    places = f"{'cores' if backend.device_kind == 'cpu' else 'devices'} {listed(devices, _NAMED_DEVICES)}"
    return BackendStatus("ok", "; ".join(filter(None, [versions, places, " ".join(backend.precisions)])))


def _compute(session: Session) -> None:
    """An import can succeed where the first kernel crashes, so the default backend runs a model."""
    from onnx import TensorProto, helper, save

    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 1]) for name in "xy")
    graph = helper.make_graph([helper.make_node("MatMul", ["x", "x"], ["y"])], "square", [x], [y])
    case = Case(batch=1, precision="fp32", device="0", threads=1, options={})
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "square.onnx")
        save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8), path)
        # The process that looked for devices is idle, and has imported the runtime.
        kind = ProcessKind("cpu", 1, "build")
        engine = LoadedEngine(
            session.pool, kind, path, case, title="a tiny model", cpus=(), timeout_s=_TIMEOUT_S
        )
        square = engine.run({"x": np.full((1, 1), 3, np.float32)})["y"].item()
    if square != 9:
        raise EngineError(f"ONNX Runtime makes 3 times 3 come to {square}. Install it again.")


def _versions(backend: str) -> str:
    if backend.startswith("trtexec"):
        return f"tensorrt {trtexec_program.find().version}"
    for backends, pattern in _PACKAGES.items():
        if backend in backends:
            return ", ".join(f"{name} {v}" for name, v in _installed().items() if re.fullmatch(pattern, name))
    points = (point for point in entry_points(group="pytest_infer.backends") if point.name.lower() == backend)
    return ", ".join(f"{point.dist.name} {point.dist.version}" for point in points if point.dist)


@cache
def _installed() -> dict[str, str]:
    records = reversed([each.metadata for each in distributions()])
    return {str(record["Name"]).lower().replace("_", "-"): record["Version"] for record in records}
