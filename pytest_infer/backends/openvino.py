"""Backend `openvino`: ONNX and IR models on OpenVINO's CPU plugin."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from pytest_infer.backends.onnxruntime import build as onnx_build
from pytest_infer.backends.options import parse_options
from pytest_infer.backends.protocol import Arrays, BuildJob, Case, EngineInfo, Tensor
from pytest_infer.errors import EngineError, InputError, Unsupported
from pytest_infer.extras import import_optional
from pytest_infer.models import model_files
from pytest_infer.models.derive.recipes import SYMMETRIC_INT8
from pytest_infer.models.onnx.outline import read_outline
from pytest_infer.results.layers import Layer

_DEVICE = "CPU"
_IR_FILE = "model.xml"
_HINTS = {"fp32": "f32", "bf16": "bf16", "fp16": "f16", "int8": "f32"}
_NARROW_TYPES = {"u8": "int8", "i8": "int8", "bf16": "bf16", "f16": "fp16"}
_ARITHMETIC = ("Convolution", "Deconvolution", "FullyConnected", "MatMul")


@cache
def _import_runtime() -> tuple[Any, Any]:
    """The module, and the one Core that a process needs."""
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    openvino = import_optional("openvino", "OpenVINO", extra="openvino")
    return openvino, openvino.Core()


class OpenVinoBackend:
    """Runs ONNX and IR models on OpenVINO's CPU plugin. Its options are the plugin's properties."""

    precisions: Sequence[str] = ("fp32", "bf16", "fp16", "int8")
    device_kind = "cpu"
    reference: tuple[str, str, Mapping[str, Any]] = ("openvino", "fp32", {})

    def devices(self) -> Sequence[str]:
        _import_runtime()
        return ["0"]

    def build(self, job: BuildJob) -> Path:
        precision = job.case.precision
        _properties(job.case)
        offered = _import_runtime()[1].get_property(_DEVICE, "OPTIMIZATION_CAPABILITIES")
        if precision.upper() not in offered:
            raise Unsupported(f"OpenVINO has no {precision} on this CPU; it has {', '.join(offered)}.")
        outline = read_outline(job.model) if job.model.is_file() else None
        if outline is None:
            return _as_ir(job)
        if precision == "int8":
            # OpenVINO would run a dynamically quantised model in float.
            return onnx_build.model_for(job, int8=None if "Conv" in outline.operators else SYMMETRIC_INT8)
        onnx_build.is_stored_as_asked(job)
        return job.model

    def load(self, built: Path, case: Case) -> OpenVinoEngine:
        return OpenVinoEngine(built / _IR_FILE if built.is_dir() else built, case)


def _as_ir(job: BuildJob) -> Path:
    """Copies an IR's graph and weights into one folder, so that a baseline keeps both."""
    openvino, _ = _import_runtime()
    weights = job.model.with_suffix(".bin")
    key = {
        "openvino": openvino.__version__,
        "model": job.model_sha256,
        "weights": model_files.sha256_of(weights) if weights.is_file() else None,
    }
    return job.cached(key, lambda folder: openvino.save_model(_read(job.model), folder / _IR_FILE, False))


def _read(path: Path) -> Any:
    try:
        return _import_runtime()[1].read_model(str(path))
    except RuntimeError as error:
        raise InputError(
            f"OpenVINO cannot read {path}. Give it an ONNX file, or an IR .xml beside its .bin. "
            f"It says: {_reason(error)}"
        ) from None


def _reason(error: Exception) -> str:
    """The error's message, without the lines that point into OpenVINO's source."""
    return " ".join(line for line in str(error).splitlines() if not line.startswith("Exception from")).strip()


def _properties(case: Case) -> dict[str, str]:
    supported = _import_runtime()[1].get_property(_DEVICE, "SUPPORTED_PROPERTIES")
    # A property that sets the number of threads would use cores that the test has not leased.
    writable = [name for name, access in supported.items() if access != "RO" and "THREADS" not in name]
    properties = {
        # By default, OpenVINO computes an fp32 model in bf16 wherever the CPU can.
        "INFERENCE_PRECISION_HINT": _HINTS[case.precision],
        "INFERENCE_NUM_THREADS": str(case.threads),
        "PERFORMANCE_HINT": "LATENCY",
        # The process is already pinned to its leased cores.
        "ENABLE_CPU_PINNING": "NO",
    }
    options = {key.upper(): value for key, value in case.options.items()}
    return properties | parse_options(options, dict.fromkeys(writable, _property_value), "Backend openvino")


def _property_value(value: object) -> str:
    return ("NO", "YES")[value] if isinstance(value, bool) else str(value)


def _compiled(path: Path, properties: Mapping[str, str]) -> Any:
    model = _read(path)
    try:
        return _import_runtime()[1].compile_model(model, _DEVICE, dict(properties))
    except RuntimeError as error:
        raise EngineError(f"OpenVINO cannot compile {path}: {_reason(error)}") from None


def _kernels(compiled: Any) -> list[tuple[Any, dict[str, str]]]:
    wanted = ("layerType", "originalLayersNames")
    return [
        (node, {key: str(node.get_rt_info()[key].astype(str)) for key in wanted})
        for node in compiled.get_runtime_model().get_ordered_ops()
    ]


def _precision_of(compiled: Any, asked: str) -> str:
    """The precision of the compiled convolutions and matrix products, or the hint if there are none."""
    # A kernel's runtimePrecision can be that of its weights, which an IR file holds in fp16 by default.
    types = {
        node.input(0).get_element_type().get_type_name()
        for node, facts in _kernels(compiled)
        if facts["layerType"] in _ARITHMETIC
    }
    types = types or {compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()}
    narrow = [name for kind, name in _NARROW_TYPES.items() if kind in types]
    return asked if asked in narrow else (narrow or ["fp32"])[0]


def _name(port: Any, position: int) -> str:
    """The name that the model gave a tensor. OpenVINO adds those of the layers that it folds into it."""
    own = port.get_node().get_friendly_name().removesuffix("/sink_port_0")
    return str(own if own in port.get_names() else min(port.get_names(), default=f"tensor{position}"))


def _tensor(port: Any, position: int) -> Tensor:
    import numpy as np

    shape = port.get_partial_shape()
    sizes = None if shape.rank.is_dynamic else [dim.get_length() if dim.is_static else None for dim in shape]
    return Tensor(_name(port, position), np.dtype(port.get_element_type().to_dtype()).name, sizes)


class OpenVinoEngine:
    """A model compiled for the CPU, with one inference request."""

    def __init__(self, path: Path, case: Case) -> None:
        self._path, self._properties = path, _properties(case)
        compiled = _compiled(path, self._properties)
        self._request = compiled.create_infer_request()
        self._inputs = [_tensor(port, position) for position, port in enumerate(compiled.inputs)]
        self._outputs = [_name(port, position) for position, port in enumerate(compiled.outputs)]
        outline = read_outline(path) if case.precision == "int8" else None
        self.info = EngineInfo(
            device=case.device,
            precision=_precision_of(compiled, case.precision),
            inputs=self._inputs,
            outputs=[_tensor(port, position) for position, port in enumerate(compiled.outputs)],
            coverage=1.0,
            runtime={"openvino": _import_runtime()[0].__version__.partition("-")[0]},
            quantised_share=outline.quantised_share(case.precision) if outline else None,
        )

    def _ordered(self, inputs: Arrays) -> list[Any]:
        return [inputs[tensor.name].copy(order="C") for tensor in self._inputs]

    def bind(self, inputs: Arrays) -> Callable[[], object]:
        return partial(self._request.infer, self._ordered(inputs), share_inputs=True, share_outputs=True)

    def run(self, inputs: Arrays) -> Arrays:
        try:
            outputs = self._request.infer(self._ordered(inputs))
        except RuntimeError as error:
            raise EngineError(f"OpenVINO failed: {_reason(error)}") from None
        return {name: outputs[position] for position, name in enumerate(self._outputs)}

    def profile(self, inputs: Arrays, calls: int) -> list[Layer]:
        compiled = _compiled(self._path, {**self._properties, "PERF_COUNT": "YES"})
        request, ordered = compiled.create_infer_request(), self._ordered(inputs)
        request.infer(ordered)
        cold = {each.node_name: each.real_time.total_seconds() for each in request.profiling_info}
        for _ in range(calls):
            request.infer(ordered)
        fused = {node.get_friendly_name(): facts["originalLayersNames"] for node, facts in _kernels(compiled)}
        return [
            Layer(
                name=" + ".join(dict.fromkeys([each.node_name, *fused.get(each.node_name, "").split(",")])),
                type=each.node_type,
                # The counters are means over all calls, so the slow first call is subtracted.
                ms=max(0, each.real_time.total_seconds() * (calls + 1) - cold[each.node_name]) * 1e3 / calls,
                device="cpu",
            )
            for each in request.profiling_info
            # A kernel that takes under a microsecond is reported as not run.
            if each.status.name == "EXECUTED" or each.node_type in _ARITHMETIC
        ]

    def close(self) -> None:
        del self._request
