"""An ONNX Runtime session on one execution provider, and the Engine around it."""

from __future__ import annotations

import functools
import json
import os
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_infer.backends.onnxruntime import plugins
from pytest_infer.backends.onnxruntime.ort_format import is_ort_format
from pytest_infer.backends.options import Parsers, parse_options
from pytest_infer.backends.protocol import Arrays, EngineInfo, Tensor
from pytest_infer.errors import EngineError, InputError, Unavailable
from pytest_infer.extras import import_optional
from pytest_infer.results.layers import Layer, shapes_text
from pytest_infer.settings import choice, switch

if TYPE_CHECKING:
    from numpy.typing import NDArray

CPU_PROVIDER = "CPUExecutionProvider"
CUSTOM_OPS = "custom_ops"
_NEEDING_CUDA = ("CUDAExecutionProvider", "TensorrtExecutionProvider")
_LEVELS = {
    "disable": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}
_CONFIG_PREFIXES = ("session.", "optimization.", "mlas.")
_NUMPY_NAMES = {"float": "float32", "double": "float64", "string": "object"}
_KERNEL_SUFFIX = "_kernel_time"
# These operators only run other layers, which have events of their own in a trace.
_CONTAINERS = ("If", "Loop", "Scan")


def _config_value(value: object) -> str:
    """Turns true and false into "1" and "0", since ONNX Runtime reads anything but "1" as off."""
    return {"true": "1", "false": "0"}.get(str(value).lower(), str(value))


def libraries(value: object) -> tuple[str, ...]:
    """A path or a list of them. In text, several are separated as in PATH."""
    paths = value if isinstance(value, list | tuple) else str(value).split(os.pathsep)
    return tuple(str(Path(str(path)).expanduser().absolute()) for path in paths if str(path).strip())


_FIELD_PARSERS: Parsers = {
    CUSTOM_OPS: libraries,
    "graph_optimization": choice(*_LEVELS),
    **dict.fromkeys(("spinning", "memory_arena", "memory_pattern"), switch),
}
SESSION_PARSERS: Parsers = {**_FIELD_PARSERS, **{f"{prefix}*": _config_value for prefix in _CONFIG_PREFIXES}}


@dataclass(frozen=True)
class SessionSettings:
    """The options that configure an ONNX Runtime session, whichever provider it runs on."""

    graph_optimization: str = "all"
    spinning: bool = True
    memory_arena: bool = True
    memory_pattern: bool = True
    custom_ops: tuple[str, ...] = ()
    config_entries: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> SessionSettings:
        return cls.from_parsed(parse_options(options, SESSION_PARSERS, "ONNX Runtime"))

    @classmethod
    def from_parsed(cls, parsed: Mapping[str, Any]) -> SessionSettings:
        """Takes the session's settings from options that are already parsed, and ignores the others."""
        return cls(
            **{key: value for key, value in parsed.items() if key in _FIELD_PARSERS},
            config_entries={key: value for key, value in parsed.items() if key.startswith(_CONFIG_PREFIXES)},
        )


def import_runtime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return import_optional("onnxruntime", "ONNX Runtime", advice="Run `pip install onnxruntime`.")


def _with_libraries(options: Any, paths: Sequence[str]) -> Any:
    for path in paths:
        if not Path(path).is_file():
            raise InputError(
                f"The option {CUSTOM_OPS} names {path}, which is no file. "
                "A relative path starts at the working folder."
            )
        try:
            options.register_custom_ops_library(path)
        except Exception as error:  # ONNX Runtime's exceptions have no narrower base class.
            raise InputError(
                f"ONNX Runtime cannot use {path} as a library of custom operators: {error}\n"
                "Give one that was built for this machine and this ONNX Runtime."
            ) from None
    return options


@contextmanager
def custom_ops_everywhere(paths: Sequence[str]) -> Iterator[None]:
    """Gives the libraries to the sessions that the quantiser opens, which it has no argument for."""
    ort = import_runtime()
    plain = ort.SessionOptions
    if paths:
        ort.SessionOptions = lambda: _with_libraries(plain(), paths)
    try:
        yield
    finally:
        ort.SessionOptions = plain


def open_session(
    path: Path,
    provider: str,
    threads: int,
    settings: SessionSettings,
    provider_options: Mapping[str, str] = {},
    *,
    trace: Path | None = None,
    single_call: bool = False,
) -> Any:
    """Opens a session on `provider`. It raises an error where ONNX Runtime would fall back to another."""
    ort = import_runtime()
    plugin_devices = plugins.devices_of(provider)
    if not plugin_devices and provider not in (available := ort.get_available_providers()):
        raise Unavailable(f"This build of ONNX Runtime lacks {provider}. It has {', '.join(available)}.")
    if provider in _NEEDING_CUDA and hasattr(ort, "preload_dlls"):
        # ONNX Runtime does not look for the CUDA and cuDNN that pip installs unless it is told to.
        ort.preload_dlls()
    options = _with_libraries(ort.SessionOptions(), settings.custom_ops)
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    options.graph_optimization_level = getattr(
        ort.GraphOptimizationLevel, _LEVELS[settings.graph_optimization]
    )
    options.enable_cpu_mem_arena = settings.memory_arena
    # The pattern's memory is first touched in the second call, which a profile of a single call would time.
    options.enable_mem_pattern = settings.memory_pattern and not single_call
    if trace:
        options.enable_profiling, options.profile_file_prefix = True, str(trace)
    entries = {"session.intra_op.allow_spinning": str(int(settings.spinning)), **settings.config_entries}
    if is_ort_format(path):
        entries["session.load_model_format"] = "ORT"
    try:
        for key, value in entries.items():
            options.add_session_config_entry(key, value)
        # A plugin that is chosen by name, as a built-in provider is, silently takes no layer.
        if plugin_devices:
            options.add_provider_for_devices(plugin_devices, dict(provider_options))
        providers = None if plugin_devices else [(provider, dict(provider_options))]
        session = ort.InferenceSession(str(path), options, providers=providers, enable_fallback=0)
    except Exception as error:  # ONNX Runtime's exceptions have no narrower base class.
        message = f"ONNX Runtime {ort.__version__} cannot load {path}: {error}"
        if "is not a registered function/op" in str(error):
            message += f"\nName the library that has it, with the option {CUSTOM_OPS}=PATH."
        raise EngineError(message) from error
    session.disable_fallback()
    if (active := session.get_providers()[0]) != provider:
        raise EngineError(
            f"ONNX Runtime fell back from {provider} to {active} for {path}. A library that the provider "
            "needs may be missing, or of another version."
        )
    return session


def inputs_of(session: Any) -> list[Tensor]:
    """The inputs to feed. The graph's own list would include the weights of an old model."""
    inputs = []
    for value in session.get_inputs():
        if not value.type.startswith("tensor("):
            raise InputError(
                f"The model's input {value.name!r} is a {value.type}. Export it with tensors for inputs, "
                "or wrap it in a .py model."
            )
        element = value.type.removeprefix("tensor(").removesuffix(")")
        # ONNX Runtime gives [] both for a scalar and for an unknown rank.
        inputs.append(Tensor(value.name, _NUMPY_NAMES.get(element, element), tuple(value.shape) or None))
    return inputs


def _is_array(output: Any) -> bool:
    """True for a tensor, and for the dicts of scores from ZipMap, which ends scikit-learn's classifiers."""
    return bool(output.type.startswith(("tensor(", "seq(map(", "optional(tensor(")))


def outputs_of(session: Any) -> list[Tensor]:
    outputs = [
        (value, value.type.removeprefix("tensor(").removesuffix(")")) for value in session.get_outputs()
    ]
    return [
        Tensor(value.name, _NUMPY_NAMES.get(element, element), tuple(value.shape) or None)
        for value, element in outputs
        if value.type.startswith("tensor(")
    ]


def left_out_notes(session: Any) -> list[str]:
    others = (value for value in session.get_outputs() if not _is_array(value))
    return [
        f"output {value.name!r} is a {value.type}, so it is timed, and left out of all else"
        for value in others
    ]


class OrtEngine:
    """An open ONNX Runtime session, as an `Engine`."""

    def __init__(self, session: Any, info: EngineInfo) -> None:
        self.info = info
        self._session = session
        self._output_names = [value.name for value in session.get_outputs()]
        arrays = [value.name for value in session.get_outputs() if _is_array(value)]
        self._array_names = arrays or self._output_names

    def bind(self, inputs: Arrays) -> Callable[[], Any]:
        return functools.partial(self._session.run, self._output_names, inputs)

    def run(self, inputs: Arrays) -> Arrays:
        try:
            outputs = self._session.run(self._array_names, inputs)
        except Exception as error:
            message = f"ONNX Runtime failed: {str(error).strip()}"
            if "Reshape" in message:
                message += (
                    "\nIf the export fixed the batch size inside the model, export it again with a dynamic "
                    "batch axis, or list the size that works, as in Model(..., batches=[1])."
                )
            raise EngineError(message) from error
        return {name: _as_array(name, value) for name, value in zip(self._array_names, outputs, strict=True)}

    def close(self) -> None:
        self._session = None


class ProfilingOrtEngine(OrtEngine):
    """An engine that can also time each layer.

    Profiling cannot be turned on in an open session, so `reopen(trace=...)` opens another one like it.
    """

    def __init__(self, session: Any, info: EngineInfo, reopen: Callable[..., Any]) -> None:
        super().__init__(session, info)
        self._reopen = reopen

    def profile(self, inputs: Arrays, calls: int) -> list[Layer]:
        # Two sessions of a large model may not fit in memory.
        self.close()
        with tempfile.TemporaryDirectory() as folder:
            session = self._reopen(trace=Path(folder, "trace"), single_call=calls == 1)
            for _ in range(calls + 1):
                session.run(None, inputs)
            return _layers_of(Path(session.end_profiling()))


def _layers_of(trace: Path) -> list[Layer]:
    """Each kernel's median time in a trace. The first call is left out as a warm-up."""
    events = json.loads(trace.read_text(encoding="utf-8", errors="replace"), strict=False)
    calls: list[defaultdict[str, float]] = [defaultdict(float)]
    facts: dict[str, Mapping[str, Any]] = {}
    for event in events:
        if event.get("name") == "model_run":
            calls.append(defaultdict(float))
        elif event.get("cat") == "Node" and event["name"].endswith(_KERNEL_SUFFIX):
            name = event["name"].removesuffix(_KERNEL_SUFFIX)
            calls[-1][name] += event["dur"] / 1e3
            facts[name] = event["args"]
    timed = calls[1:-1] or calls[:1]
    return [
        Layer(
            name=name,
            type=args["op_name"],
            ms=statistics.median(call[name] for call in timed),
            device=args.get("provider", "").removesuffix("ExecutionProvider").lower() or None,
            shapes=shapes_text(_shapes(args, "input")[:1], _shapes(args, "output")),
        )
        for name, args in facts.items()
        if args["op_name"] not in _CONTAINERS
    ]


def _shapes(args: Mapping[str, Any], side: str) -> list[Sequence[int]]:
    return [shape for typed in args.get(f"{side}_type_shape", ()) for shape in typed.values()]


def _as_array(name: str, value: object) -> NDArray[Any]:
    import numpy as np

    if isinstance(value, np.ndarray):
        return value
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        return np.array([[item[label] for label in sorted(item)] for item in value], np.float32)
    raise EngineError(
        f"The model's output {name!r} is not a tensor, so it cannot be split into samples. "
        "Export the model with tensors for outputs, or wrap it in a .py model."
    )
