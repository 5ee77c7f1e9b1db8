"""Backends `python` and `python-gpu`: a `.py` file whose `load(case)` returns what to call."""

from __future__ import annotations

import ast
import gc
import sys
import traceback
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from pytest_infer.backends import drivers, jetson
from pytest_infer.backends.protocol import Arrays, BuildJob, Case, EngineInfo
from pytest_infer.backends.text_generator import Answer, Request, TextGenerator
from pytest_infer.errors import InputError
from pytest_infer.models.model import PRECISIONS, is_python_file

_FRAMEWORKS = ("torch", "jax", "tensorflow", "onnxruntime", "openvino", "numpy")
_GENERATE = "`generate(prompt, max_tokens)`, which yields one token at a time"
_CONTRACT = (
    "It needs `def load(case)`, returning a callable from a dict of inputs to a dict of outputs, or an "
    f"object with {_GENERATE}."
)


def uses_gpu(path: Path | str) -> bool:
    """True if the file says `INFER_DEVICE = "gpu"`. It is parsed and not run, since pytest's process asks."""
    try:
        statements = ast.parse(Path(path).read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        # Loading the model explains these.
        return False
    for each in statements:
        if isinstance(each, ast.Assign | ast.AnnAssign):
            target = each.targets[0] if isinstance(each, ast.Assign) else each.target
            if getattr(target, "id", None) == "INFER_DEVICE":
                if (device := getattr(each.value, "value", None)) not in ("cpu", "gpu"):
                    raise InputError(f'INFER_DEVICE in {path} must be written out as "gpu" or "cpu".')
                return bool(device == "gpu")
    return False


class _UnreadCase(Case):
    """A case that turns into a plain `Case` when its precision is read, so that later reads cost nothing."""

    __qualname__ = Case.__qualname__

    def __getattribute__(self, name: str) -> Any:
        # `vars` takes the second, and copying or pickling the third.
        if name in ("precision", "__dict__", "__reduce_ex__"):
            object.__setattr__(self, "__class__", Case)
        return object.__getattribute__(self, name)

    def __repr__(self) -> str:
        text = Case.__repr__(self)
        # To log the case is no use of its precision.
        object.__setattr__(self, "__class__", _UnreadCase)
        return text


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
        given = case if case.precision == "fp32" else _UnreadCase(**vars(case))
        call = module.load(given)
        if not (callable(call) or _generates(call)):
            raise InputError(f"load() in {built} returned {type(call).__name__}. {_CONTRACT}")
        engine = self._engine(module, call, case)
        engine.given_case = given
        return engine

    def _engine(self, module: types.ModuleType, call: Callable[[Arrays], Any], case: Case) -> PythonEngine:
        return PythonEngine(module, call, case)


class PythonGpuBackend(PythonBackend):
    """As `PythonBackend`, with `case.device` the index of a leased NVIDIA GPU."""

    device_kind = "gpu"
    visibility_variables = ("CUDA_VISIBLE_DEVICES",)
    emulator = "pytest_infer.backends.python:PythonBackend"

    def devices(self) -> Sequence[str]:
        return drivers.CUDA.devices()

    def _engine(self, module: types.ModuleType, call: Callable[[Arrays], Any], case: Case) -> PythonEngine:
        return PythonGpuEngine(module, call, case)


class PythonGenerator(TextGenerator):
    """The `generate` of what a `.py` model's `load` returned."""

    def __init__(self, model: Any, file: str | None) -> None:
        self._model, self._file = model, file
        self.caches_prompts = getattr(model, "caches_prompts", True) is not False

    def stream(self, request: Request) -> Iterator[Any]:
        tokens = self._model.generate(request.prompt.content, request.max_tokens, **request.prompt.fields)
        if isinstance(tokens, Sized) or not isinstance(tokens, Iterable):
            raise InputError(
                f"generate() in {self._file} returned {type(tokens).__name__}, so its tokens cannot be timed "
                f"one by one. Write a plain generator function {_GENERATE}."
            )
        return iter(tokens)

    def answer(self, request: Request) -> Answer:
        stream, end = self.stream(request), getattr(self._model, "eos_token", None)
        tokens = list(takewhile(lambda token: token != end, islice(stream, request.max_tokens)))
        getattr(stream, "close", int)()
        return Answer(self.text_of(tokens), len(tokens) == request.max_tokens)


def _generates(model: object) -> bool:
    return callable(getattr(model, "generate", None))


class PythonEngine:
    """What a `.py` model's `load` returned."""

    given_case: Case
    """The object that `load` was given."""

    def __init__(self, module: types.ModuleType, call: Callable[[Arrays], Any], case: Case) -> None:
        self._module = module
        self._call = call
        self.text_generator = PythonGenerator(call, module.__file__) if _generates(call) else None
        loaded = (sys.modules[name] for name in _FRAMEWORKS if name in sys.modules)
        self.info = EngineInfo(
            device=case.device,
            precision=case.precision,
            runtime={library.__name__: str(getattr(library, "__version__", "")) for library in loaded},
            only_generates=not callable(call),
        )

    def run(self, inputs: Arrays) -> Arrays:
        import numpy as np

        if self.info.only_generates:
            raise InputError(
                f"The model in {self._module.__file__} only generates, so time it with infer.generate(). To "
                "call it too, give it `__call__(self, inputs)`, returning a dict of arrays."
            )
        try:
            outputs = self._call(inputs)
        except KeyError as error:
            raise self._naming_inputs(error, inputs) from None
        if not isinstance(outputs, Mapping):
            raise InputError(
                f"The model in {self._module.__file__} returned {type(outputs).__name__}. "
                'Return a dict of arrays, such as {"logits": scores}.'
            )
        return {str(name): np.asarray(value) for name, value in outputs.items()}

    def _naming_inputs(self, error: KeyError, inputs: Arrays) -> InputError:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return InputError(
            f"The model raised KeyError: {error}, at {place.filename}, line {place.lineno}. Its inputs are "
            f"named {list(inputs)}. If it wants others, return a dict from preprocess=, or give one as "
            f"inputs=."
        )

    def ignores_precision(self) -> bool:
        return type(self.given_case) is _UnreadCase

    def bind(self, inputs: Arrays) -> Callable[[], object]:
        import numpy as np

        model, to_host = self._call, np.asarray

        def call() -> object:
            # A lazy array, such as JAX gives, is still being computed until it is read.
            try:
                return [to_host(value) for value in model(inputs).values()]
            except KeyError as error:
                raise self._naming_inputs(error, inputs) from None

        return call

    def close(self) -> None:
        sys.modules.pop(self._module.__name__, None)
        del self._call, self._module, self.text_generator


class PythonGpuEngine(PythonEngine):
    """Names its GPU. If the model uses PyTorch there, it also reports the device's memory."""

    def __init__(self, module: types.ModuleType, call: Callable[[Arrays], Any], case: Case) -> None:
        super().__init__(module, call, case)
        self._index = int(case.device)
        self.info = replace(
            self.info,
            device_name=drivers.CUDA.name(self._index),
            power_mode=jetson.power_mode(),
            runtime={**self.info.runtime, **drivers.CUDA.version()},
        )

    def peak_device_mb(self) -> float | None:
        cuda = _torch_cuda()
        return int(cuda.max_memory_allocated(self._index)) / 1e6 if cuda else None

    def close(self) -> None:
        super().close()
        if cuda := _torch_cuda():
            gc.collect()
            cuda.empty_cache()
            cuda.reset_peak_memory_stats(self._index)


def _torch_cuda() -> Any:
    cuda = sys.modules.get("torch.cuda")
    return cuda if cuda and cuda.is_initialized() else None
