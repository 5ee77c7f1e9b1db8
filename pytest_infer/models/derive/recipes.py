"""Derives fp16 and int8 models from an fp32 ONNX model, with ONNX Runtime's tools."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_infer.errors import EngineError, InferError
from pytest_infer.extras import import_optional
from pytest_infer.models.onnx import files
from pytest_infer.models.onnx.outline import NOTE_KEY, OnnxOutline, read_outline
from pytest_infer.storage.cache import copy_files

if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto

DERIVED_FILE = "model.onnx"

_REVISION = 3  # Raise it when a recipe changes, so that cached models are derived again.
_CONVOLUTIONS = {"Conv", "ConvTranspose"}
_PER_CHANNEL_OPSET = 13
_PER_CHANNEL_IR_VERSION = 7

Batches = Callable[[], Iterable[Mapping[str, Any]]]


@dataclass(frozen=True)
class Recipe:
    """One way to derive a lower precision. Its `note` is shown with the results."""

    name: str
    precision: str
    note: str = ""
    calibrated: bool = False

    def cache_key(self) -> dict[str, object]:
        """Everything that affects the derived model, apart from the model and the calibration data."""
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        versions = {
            name: import_optional(
                name, name, advice="Install it.", needed_by=f"Deriving {self.precision}"
            ).__version__
            for name in ("onnx", "onnxruntime")
        }
        return {"recipe": self.name, "revision": _REVISION, **versions}


FP16 = Recipe("fp16", "fp16")
STATIC_INT8 = Recipe("static int8", "int8", "int8 derived by static quantisation", calibrated=True)
SYMMETRIC_INT8 = Recipe("symmetric int8", "int8", "int8 derived by symmetric quantisation", calibrated=True)
DYNAMIC_INT8 = Recipe("dynamic int8", "int8", "int8 derived by dynamic quantisation, without calibration")


def recipe_for(precision: str, outline: OnnxOutline, *, symmetric: bool = False) -> Recipe:
    if precision == "fp16":
        return FP16
    if symmetric:
        return SYMMETRIC_INT8
    # Dynamic quantisation makes convolutions several times slower; static costs transformers accuracy.
    return STATIC_INT8 if outline.operators & _CONVOLUTIONS else DYNAMIC_INT8


def derive(source: Path, recipe: Recipe, folder: Path, batches: Batches = tuple) -> None:
    """Writes DERIVED_FILE into `folder`. Only a calibrated recipe reads the calibration `batches`."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnx

    fix = f"Give a file of your own with Model(..., variants={{{recipe.precision!r}: PATH}})."
    outline = read_outline(source)
    originals = {
        name: source.parent / name for name in (source.name, *(outline.external_data if outline else ()))
    }
    is_large = sum(file.stat().st_size for file in originals.values()) > files.INLINE_LIMIT_BYTES
    # The tools write beside their input, which may be read-only or in use by another worker.
    with tempfile.TemporaryDirectory(dir=folder) as temporary:
        copy = Path(temporary, "source", source.name)
        copy_files(originals, copy.parent)
        try:
            if recipe == FP16:
                model = _to_fp16(copy)
            else:
                quantised = Path(temporary, DERIVED_FILE)
                if recipe == STATIC_INT8:
                    _quantise_statically(copy, quantised, batches, is_large)
                elif recipe == SYMMETRIC_INT8:
                    _quantise_symmetrically(copy, quantised, batches, is_large)
                else:
                    _quantise_dynamically(copy, quantised, is_large)
                model = onnx.load(quantised)
        except (InferError, OSError):
            raise
        except Exception as error:
            raise EngineError(
                f"Cannot derive {recipe.precision} from {source}: {type(error).__name__}: {error}\n{fix}"
            ) from error

    properties = {entry.key: entry.value for entry in model.metadata_props}
    onnx.helper.set_model_props(model, properties | {NOTE_KEY: recipe.note})
    files.save(model, folder / DERIVED_FILE, is_large)
    outline = read_outline(folder / DERIVED_FILE)
    if outline is None or recipe.precision not in outline.precisions:
        raise EngineError(
            f"Deriving {recipe.precision} from {source} converted nothing: it has no layer that the "
            f"converter handles, so it would still run in fp32. {fix} Or leave out this precision."
        )


def _to_fp16(path: Path) -> ModelProto:
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    # Above 2 GiB, shape inference works only on a path.
    onnx.shape_inference.infer_shapes_path(str(path))
    model: ModelProto = convert_float_to_float16(
        files.load(path), keep_io_types=True, disable_shape_infer=True
    )
    OnnxModel(model).topological_sort()  # The converter appends its casts, which onnx.checker refuses.
    return model


def _prepare_for_int8(path: Path, is_large: bool) -> Path:
    from onnx import version_converter

    model = files.load(path)
    if any(o.domain in ("", "ai.onnx") and o.version < _PER_CHANNEL_OPSET for o in model.opset_import):
        model = version_converter.convert_version(model, _PER_CHANNEL_OPSET)
        model.ir_version = max(model.ir_version, _PER_CHANNEL_IR_VERSION)
    prepared = path.parent.with_name("prepared.onnx")
    files.save(model, prepared, is_large)
    return prepared


def _graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for attribute in (each for node in graph.node for each in node.attribute if each.HasField("g")):
        yield from _graphs(attribute.g)


def _multiplies_by_matrices_only(path: Path) -> bool:
    """Whether every MatMul weight is 2-D. ONNX Runtime cannot run per-channel scales on other ranks."""
    import onnx

    graphs = list(_graphs(onnx.load(path, format="protobuf", load_external_data=False).graph))
    others = {tensor.name for graph in graphs for tensor in graph.initializer if len(tensor.dims) != 2}
    return not any(node.op_type == "MatMul" and node.input[1] in others for g in graphs for node in g.node)


def _quantise_dynamically(path: Path, result: Path, is_large: bool) -> None:
    from onnxruntime.quantization import QuantType, quantize_dynamic

    quantize_dynamic(
        _prepare_for_int8(path, is_large),
        result,
        weight_type=QuantType.QInt8,
        per_channel=_multiplies_by_matrices_only(path),
        use_external_data_format=is_large,
        extra_options={"EnableSubgraph": True},
    )


def _quantise_statically(path: Path, result: Path, batches: Batches, is_large: bool) -> None:
    from onnxruntime.quantization import QuantFormat, QuantType, quantize_static

    quantize_static(
        _prepare_for_int8(path, is_large),
        result,
        _Reader(batches()),
        quant_format=QuantFormat.QDQ,
        # With signed activations, the CPU provider silently runs many convolutions in float.
        activation_type=QuantType.QUInt8,
        weight_type=QuantType.QInt8,
        per_channel=True,
        # 7-bit weights cost ResNet-18 four points of accuracy. The cpu backend handles saturation.
        reduce_range=False,
        use_external_data_format=is_large,
    )


def _quantise_symmetrically(path: Path, result: Path, batches: Batches, is_large: bool) -> None:
    from onnxruntime.quantization import QuantFormat, QuantType, quantize_static

    outline = read_outline(path)
    quantize_static(
        _prepare_for_int8(path, is_large),
        result,
        _Reader(batches()),
        quant_format=QuantFormat.QDQ,
        activation_type=QuantType.QInt8,
        weight_type=QuantType.QInt8,
        per_channel=True,
        # Quantising every operator costs a transformer several points of accuracy.
        op_types_to_quantize=None if outline and outline.operators & _CONVOLUTIONS else ["MatMul", "Gemm"],
        use_external_data_format=is_large,
        # TensorRT takes neither zero points nor quantised biases.
        extra_options={"ActivationSymmetric": True, "QuantizeBias": False},
    )


class _Reader:
    """Calibration data in the form that the quantiser reads."""

    def __init__(self, batches: Iterable[Mapping[str, Any]]) -> None:
        self._batches = iter(batches)

    def get_next(self) -> Mapping[str, Any] | None:
        return next(self._batches, None)
