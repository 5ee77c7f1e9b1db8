"""Backend `python`: a `.py` file whose `load(case)` returns a callable from inputs to outputs."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from pytest_infer.backends.protocol import Arrays, BuildJob, Case, EngineInfo
from pytest_infer.errors import InputError
from pytest_infer.models.model import PRECISIONS, is_python_file

_FRAMEWORKS = ("torch", "jax", "tensorflow", "onnxruntime", "openvino", "numpy")
_CONTRACT = "It needs `def load(case)`, returning a callable from a dict of inputs to a dict of outputs."


class PythonBackend:
    """Runs any framework through a `.py` file. The file's `load(case)` must honour the case itself."""

    precisions = PRECISIONS
    device_kind = "cpu"

    def devices(self) -> Sequence[str]:
        return ()

    def build(self, job: BuildJob) -> Path:
        if not is_python_file(job.model):
            raise InputError(f"Backend python runs .py files, and {job.model.name} is not one.")
        return job.model

    def load(self, built: Path, case: Case) -> PythonEngine:
        if str(built.parent) not in sys.path:
            sys.path.insert(0, str(built.parent))
        # The file is run again for each load, so that no state passes from one case to the next.
        module = types.ModuleType(f"infer_model_{built.stem}")
        module.__file__ = str(built)
        sys.modules[module.__name__] = module
        exec(compile(built.read_bytes(), built, "exec", dont_inherit=True), vars(module))
        if not callable(getattr(module, "load", None)):
            raise InputError(f"{built} has no function `load`. {_CONTRACT}")
        call = module.load(case)
        if not callable(call):
            raise InputError(f"load() in {built} returned {type(call).__name__}. {_CONTRACT}")
        return PythonEngine(module, call, case)


class PythonEngine:
    """The callable that a `.py` model's `load` returned."""

    def __init__(self, module: types.ModuleType, call: Callable[[Arrays], Any], case: Case) -> None:
        self._module = module
        self._call = call
        loaded = (sys.modules[name] for name in _FRAMEWORKS if name in sys.modules)
        self.info = EngineInfo(
            device=case.device,
            precision=case.precision,
            runtime={library.__name__: str(getattr(library, "__version__", "")) for library in loaded},
        )

    def run(self, inputs: Arrays) -> Arrays:
        import numpy as np

        outputs = self._call(inputs)
        if not isinstance(outputs, Mapping):
            raise InputError(
                f"The model in {self._module.__file__} returned {type(outputs).__name__}. "
                'Return a dict of arrays, such as {"logits": scores}.'
            )
        return {str(name): np.asarray(value) for name, value in outputs.items()}

    def bind(self, inputs: Arrays) -> Callable[[], object]:
        return partial(self._call, inputs)

    def close(self) -> None:
        sys.modules.pop(self._module.__name__, None)
        del self._call, self._module
