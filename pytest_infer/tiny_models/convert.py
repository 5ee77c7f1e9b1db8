"""Turns one of the tiny ONNX models into what a backend takes."""

from __future__ import annotations

from pathlib import Path

from pytest_infer.backends.abilities import SupportsFromOnnx, has
from pytest_infer.backends.litert.backend import LiteRtBackend
from pytest_infer.backends.protocol import Backend
from pytest_infer.backends.python import PythonBackend
from pytest_infer.backends.tensorflow.backend import SavedModelBackend
from pytest_infer.backends.torch.backend import TorchBackend
from pytest_infer.backends.vela.backend import VelaBackend
from pytest_infer.models.model import Model
from pytest_infer.tiny_models import models, to_litert, to_tensorflow, to_torch

_TRANSLATORS = {
    SavedModelBackend: to_tensorflow.convert,
    LiteRtBackend: to_litert.convert,
    VelaBackend: to_litert.convert,
}
_AS_CODE = """
import onnxruntime

def load(case):
    session = onnxruntime.InferenceSession({path!r})
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(names, inputs)))
"""


def for_backend(backend: Backend, path: Path) -> Model:
    if isinstance(backend, TorchBackend):
        return Model(to_torch.convert(path), shapes={"x": models.LARGE_IMAGE})
    if isinstance(backend, PythonBackend):
        path.with_suffix(".py").write_text(_AS_CODE.format(path=str(path)))
        return Model(path.with_suffix(".py"), shapes={"x": models.LARGE_IMAGE})
    if has(backend, SupportsFromOnnx):
        return Model(backend.from_onnx(path))
    translate = next((each for kind, each in _TRANSLATORS.items() if isinstance(backend, kind)), Path)
    return Model(translate(path))
