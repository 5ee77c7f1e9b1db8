"""Turns one of the tiny ONNX models into what a backend takes."""

from __future__ import annotations

from pathlib import Path

from pytest_infer.backends import registry
from pytest_infer.backends.abilities import SupportsFromOnnx, has
from pytest_infer.backends.info import Takes
from pytest_infer.backends.protocol import Backend
from pytest_infer.models.model import Model
from pytest_infer.tiny_models import models, to_litert, to_tensorflow, to_torch

_TRANSLATORS = {Takes.SAVED_MODEL: to_tensorflow.convert, Takes.TFLITE: to_litert.convert}
_AS_CODE = """
import onnxruntime

def load(case):
    session = onnxruntime.InferenceSession({path!r})
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(names, inputs)))
"""


def for_backend(backend: Backend, path: Path) -> Model:
    takes = _taken_by(backend)
    if takes is Takes.TORCH:
        return Model(to_torch.convert(path), shapes={"x": models.LARGE_IMAGE})
    if takes is Takes.CODE:
        path.with_suffix(".py").write_text(_AS_CODE.format(path=str(path)))
        return Model(path.with_suffix(".py"), shapes={"x": models.LARGE_IMAGE})
    if has(backend, SupportsFromOnnx):
        return Model(backend.from_onnx(path))
    return Model(_TRANSLATORS[takes](path) if takes in _TRANSLATORS else path)


def _taken_by(backend: Backend) -> Takes:
    """The kind of model for a built-in backend, or for a user's subclass of one."""
    addresses = {f"{each.__module__}:{each.__name__}" for each in type(backend).__mro__}
    return next(
        (row.takes for row in registry.built_in().values() if row.address in addresses), Takes.UNKNOWN
    )
