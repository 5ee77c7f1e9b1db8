"""A LiteRT interpreter on one model, with its delegate and the scaling of quantised inputs and outputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_infer import settings
from pytest_infer.backends.litert.model import LiteRtTensor, Subgraph, import_part
from pytest_infer.backends.options import Parsers, parse_options, with_prefix
from pytest_infer.backends.protocol import Arrays, Case, EngineInfo
from pytest_infer.errors import EngineError, InputError, Unavailable

if TYPE_CHECKING:
    from numpy.typing import NDArray

_PREFIX = "delegate."
_PARSERS: Parsers = {
    "delegate": str,
    "raw_io": settings.switch,
    "signature": str,
    f"{_PREFIX}*": lambda value: str(value).lower() if isinstance(value, bool) else str(value),
}
_BUILT_IN = ("xnnpack", "none")
_DELEGATED = "DELEGATE"

Shapes = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class LiteRtOptions:
    """The options of backend `litert`."""

    delegate: str = "xnnpack"
    delegate_options: Mapping[str, str] = field(default_factory=dict)
    raw_io: bool = False
    signature: str | None = None

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> LiteRtOptions:
        parsed = parse_options(options, _PARSERS, "Backend litert")
        passed = with_prefix(parsed, _PREFIX)
        delegate = parsed.get("delegate", cls.delegate).strip() or "none"
        delegate = delegate.lower() if delegate.lower() in _BUILT_IN else delegate
        if passed and delegate == "xnnpack":
            raise InputError(
                f"The option {_PREFIX}{next(iter(passed))} is for a delegate's library. "
                "Name one with the option delegate."
            )
        return cls(delegate, passed, parsed.get("raw_io", False), parsed.get("signature"))

    @property
    def library(self) -> str | None:
        return None if self.delegate in _BUILT_IN else self.delegate


class LiteRtEngine:
    """An interpreter on one signature. It quantises the caller's real numbers if the model needs that."""

    info: EngineInfo
    keeps_tensors = False
    """True if every layer's result can be read after a call."""

    def __init__(self, path: Path, subgraph: Subgraph, options: LiteRtOptions, case: Case) -> None:
        self._path, self._subgraph, self._options, self._case = path, subgraph, options, case
        self._has_run = False
        self._open()
        self._shapes: Shapes | None = None
        self._checked: set[Shapes] = set()
        declared = [port.shape for port in subgraph.inputs]
        if all(shape and None not in shape[1:] for shape in declared):
            self._resize(tuple(tuple(size or case.batch for size in shape or ()) for shape in declared))

    def _open(self) -> None:
        runtime, options = import_part("interpreter"), self._options
        # The old interpreter goes first, since a device may take only one at a time.
        self._interpreter: Any = None
        delegates = [_opened(runtime, options)] if options.library else []
        # XNNPACK is off beside another delegate, because their parts of the graph look the same.
        kernels = "AUTO" if options.delegate == "xnnpack" else "BUILTIN_WITHOUT_DEFAULT_DELEGATES"
        try:
            self._interpreter = runtime.Interpreter(
                model_path=str(self._path),
                experimental_delegates=delegates,
                num_threads=self._case.threads,
                experimental_op_resolver_type=runtime.OpResolverType[kernels],
                experimental_preserve_all_tensors=self.keeps_tensors,
            )
        except (RuntimeError, ValueError) as error:
            raise EngineError(f"LiteRT cannot load {self._path}: {error}") from error

    def placement(self) -> tuple[float, dict[str, str]]:
        """The share of the operators that the delegate has taken, and the others by name."""
        nodes = self._interpreter._get_ops_details()
        operators = [node for node in nodes if node["op_name"] != _DELEGATED]
        makers = {int(tensor): node for node in operators for tensor in node["outputs"]}
        # An operator stays in the list when a delegate takes it, so walk each delegated part from its ends.
        taken = set()
        for part in (node for node in nodes if node["op_name"] == _DELEGATED):
            given, waiting = set(map(int, part["inputs"])), list(map(int, part["outputs"]))
            while waiting:
                maker = None if (tensor := waiting.pop()) in given else makers.get(tensor)
                if maker and maker["index"] not in taken:
                    taken.add(maker["index"])
                    waiting += map(int, maker["inputs"])
        computed = makers.keys() | {port.index for port in self._subgraph.inputs}
        own = [node for node in operators if node["op_name"] != "DEQUANTIZE" or node["inputs"][0] in computed]
        fallbacks = {
            f"{node['op_name']}_{node['index']}": f"{node['op_name']} runs on the CPU"
            for node in own
            if node["index"] not in taken
        }
        return 1 - len(fallbacks) / max(1, len(own)), fallbacks

    def bind(self, inputs: Arrays) -> Callable[[], object]:
        """Timed calls carry resource variables on, as a stream would, since a reset is a whole load."""
        return partial(self._invoke, *self._fed(inputs))

    def run(self, inputs: Arrays) -> Arrays:
        if self._subgraph.has_resources and self._has_run:
            self._open()
            self._shapes = None
        try:
            outputs = self._invoke(*self._fed(inputs))
        except (RuntimeError, ValueError) as error:
            raise EngineError(f"LiteRT failed: {error}") from error
        return {
            port.name: dequantised(values, port) if self.scales(port) else values
            for port, values in zip(self._subgraph.outputs, outputs, strict=True)
        }

    def scales(self, port: LiteRtTensor) -> bool:
        """True if the user sees real numbers where the model has integers."""
        return bool(port.scale) and not self._options.raw_io

    def close(self) -> None:
        self._interpreter = None

    def _fed(self, inputs: Arrays) -> tuple[list[NDArray[Any]], Shapes]:
        arrays = [
            quantised(inputs[port.name], port) if self.scales(port) else inputs[port.name]
            for port in self._subgraph.inputs
        ]
        return arrays, tuple(values.shape for values in arrays)

    def _invoke(self, arrays: Sequence[NDArray[Any]], shapes: Shapes) -> list[NDArray[Any]]:
        # This uses the private API. The public one reaches only the first subgraph, or is slow on every call.
        core, subgraph = self._interpreter._interpreter, self._subgraph
        if shapes != self._shapes:
            self._resize(shapes)
            self._require_same_placement(shapes)
        if subgraph.stateful:  # An LSTM would carry one sample's state into the next.
            core.ResetVariableTensors()
        for port, values in zip(subgraph.inputs, arrays, strict=True):
            core.SetTensor(port.index, values, subgraph.index)
        self._has_run = True
        core.Invoke(subgraph.index)
        return [core.GetTensor(port.index, subgraph.index) for port in subgraph.outputs]

    def _resize(self, shapes: Shapes) -> None:
        import numpy as np

        core, index = self._interpreter._interpreter, self._subgraph.index
        self._shapes = None
        try:
            for port, shape in zip(self._subgraph.inputs, shapes, strict=True):
                core.ResizeInputTensor(port.index, np.array(shape, np.int32), False, index)
            core.AllocateTensors(index)
        except (RuntimeError, ValueError) as error:
            advice = (
                "Name the delegate that provides it, with the option delegate."
                if "custom op" in str(error).lower()
                else "If the export fixed a size inside the model, export it again with that axis dynamic."
            )
            raise EngineError(
                f"LiteRT cannot prepare the model for shapes {[list(s) for s in shapes]}: {error}\n{advice}"
            ) from error
        self._shapes = shapes

    def _require_same_placement(self, shapes: Shapes) -> None:
        if self._options.library and shapes not in self._checked:
            if lost := self.placement()[1].keys() - self.info.fallbacks.keys():
                raise EngineError(
                    f"With shapes {[list(shape) for shape in shapes]}, the delegate leaves "
                    f"{', '.join(sorted(lost))} to the CPU. Export the model with fixed shapes."
                )
            self._checked.add(shapes)


def quantised(values: NDArray[Any], port: LiteRtTensor) -> NDArray[Any]:
    import numpy as np

    if not np.isfinite(values).all():
        raise InputError(f"Input {port.name!r} has NaN or infinity, which {port.dtype} cannot hold.")
    limits = np.iinfo(np.dtype(port.dtype).name)
    steps = np.rint(values.astype(np.float64) / port.scale) + port.zero_point
    return np.asarray(np.clip(steps, limits.min, limits.max), port.dtype)


def dequantised(values: NDArray[Any], port: LiteRtTensor) -> NDArray[Any]:
    import numpy as np

    return np.asarray((values.astype(np.float32) - port.zero_point) * port.scale, np.float32)


def _opened(runtime: Any, options: LiteRtOptions) -> Any:
    try:
        return runtime.load_delegate(options.library, dict(options.delegate_options))
    except OSError as error:
        raise Unavailable(
            f"The delegate {options.library} cannot be loaded: {error}. Give the option delegate the path "
            "of its library, or xnnpack, or none."
        ) from None
    except AttributeError:
        raise InputError(
            f"{options.library} is not a LiteRT delegate: it lacks tflite_plugin_create_delegate."
        ) from None
    except ValueError as error:
        raise EngineError(f"{error}\nCheck that its device is present, and its options.") from None
