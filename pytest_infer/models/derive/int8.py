"""Quantises a model, and leaves in float the layers that must be."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, helper, version_converter
from onnxruntime.quantization import QuantFormat, QuantType, quantize, quantize_dynamic, quantize_static

from pytest_infer.models.derive import float_layers, weights
from pytest_infer.models.onnx import files
from pytest_infer.models.onnx.dataflow import (
    CONVOLUTIONS,
    DENSE,
    WEIGHTED,
    Dataflow,
    all_nodes,
    graphs,
    name_of,
    nested_nodes,
    sort_for_branches,
)

_PER_CHANNEL_OPSET = 13
_PER_CHANNEL_IR_VERSION = 7
_INSPECTED_BATCHES = 16
_BEFORE_ROUNDING = "_QuantizeLinear_Input"

Batches = Callable[[], Iterable[Mapping[str, Any]]]


@dataclass(frozen=True)
class Quantiser:
    """Quantises the private copy of a model at `path`, and writes its steps beside that file's folder."""

    path: Path
    is_large: bool
    batches: Batches
    keep_float: Sequence[str]

    def dynamically(self) -> ModelProto:
        model = self._load()
        excluded = float_layers.named_by_user(model, self.keep_float)
        flow = Dataflow(model)
        excluded += [flow.nodes[at] for at in float_layers.masking(model, flow) if flow.type(at) == "Gather"]
        return self._dynamic_pass(model, excluded=excluded)

    def statically(self, *, symmetric: bool) -> ModelProto:
        model = self._load()
        has_convolutions = any(node.op_type in CONVOLUTIONS for node in all_nodes(model))
        kept = float_layers.named_by_user(model, self.keep_float)
        chosen = float_layers.for_static(model, kept, partial(self._peaks, model))
        later = [] if symmetric else _needing_dynamic_scales(model, kept)
        excluded, later_names = _named([*chosen.nodes, *later]), _named(later)
        settings: dict[str, Any] = {
            # With signed activations, the CPU provider silently runs many convolutions in float.
            "activation_type": QuantType.QUInt8
        }
        if symmetric:
            settings = {
                "activation_type": QuantType.QInt8,
                # Quantising every operator costs a transformer several points of accuracy.
                "op_types_to_quantize": None if has_convolutions else list(DENSE),
                # TensorRT takes neither zero points nor quantised biases.
                "extra_options": {"ActivationSymmetric": True, "QuantizeBias": False},
            }
        result = self.path.parent.with_name("static.onnx")
        quantize_static(
            self._saved(model, "prepared.onnx"),
            result,
            _Reader(self.batches()),
            quant_format=QuantFormat.QDQ,
            weight_type=QuantType.QInt8,
            per_channel=True,
            # 7-bit weights cost ResNet-18 four points of accuracy. The cpu backend handles saturation.
            reduce_range=False,
            nodes_to_exclude=excluded,
            use_external_data_format=self.is_large,
            **settings,
        )
        model = onnx.load(result)
        _skip_rounding(model, set(excluded), chosen.exact)
        if later:
            sort_for_branches(model.graph)
        only = [node for node in all_nodes(model) if node.name in later_names]
        return self._dynamic_pass(model, only=only) if only else model

    def for_qnn(self) -> ModelProto:
        """uint8 throughout, with the ranges that Qualcomm's NPU demands of some operators."""
        from onnxruntime.quantization.execution_providers.qnn import get_qnn_qdq_config, qnn_preprocess_model

        prepared, fused = self._saved(self._load(), "prepared.onnx"), self.path.parent.with_name("fused.onnx")
        # This joins the pieces of a GELU, which the NPU has only as a whole.
        if qnn_preprocess_model(prepared, fused, save_as_external_data=self.is_large):
            prepared = fused
        model = files.load(prepared)
        kept = float_layers.named_by_user(model, self.keep_float)
        excluded, result = _named(kept), self.path.parent.with_name("static.onnx")
        prepared = self._saved(model, "named.onnx")
        config = get_qnn_qdq_config(
            prepared, _Reader(self.batches()), activation_type=QuantType.QUInt8, weight_type=QuantType.QUInt8
        )
        config.nodes_to_exclude, config.use_external_data_format = excluded, self.is_large
        # The tool merges a ReLU into a rounding, so a float layer that skips the rounding would lose it.
        config.extra_options["QDQKeepRemovableActivations"] = bool(excluded)
        quantize(prepared, result, config)
        model = onnx.load(result)
        _skip_rounding(model, set(excluded), {name for node in kept for name in (*node.input, *node.output)})
        return model

    def _load(self) -> ModelProto:
        model = files.load(self.path)
        if any(o.domain in ("", "ai.onnx") and o.version < _PER_CHANNEL_OPSET for o in model.opset_import):
            model = version_converter.convert_version(model, _PER_CHANNEL_OPSET)
            model.ir_version = max(model.ir_version, _PER_CHANNEL_IR_VERSION)
        weights.fold_weights(model)
        return model

    def _saved(self, model: ModelProto, name: str) -> Path:
        path = self.path.parent.with_name(name)
        if self.is_large:
            # Saving with external data takes the weights out of the model that is saved.
            model, original = ModelProto(), model
            model.CopyFrom(original)
        files.save(model, path, self.is_large)
        return path

    def _dynamic_pass(
        self, model: ModelProto, excluded: Sequence[NodeProto] = (), only: Sequence[NodeProto] = ()
    ) -> ModelProto:
        result = self.path.parent.with_name("dynamic.onnx")
        has_convolutions = any(node.op_type == "Conv" for node in only or all_nodes(model))
        # The tool splits each Gemm, and names the product after it.
        names, only_names = (
            [n + end for n in _named(nodes) for end in ("", "_MatMul")] for nodes in (excluded, only)
        )
        quantize_dynamic(
            self._saved(model, "for_dynamic.onnx"),
            result,
            # Most releases of ONNX Runtime have no ConvInteger for signed weights.
            weight_type=QuantType.QUInt8 if has_convolutions else QuantType.QInt8,
            per_channel=_multiplies_by_matrices_only(model),
            nodes_to_quantize=only_names,
            nodes_to_exclude=names,
            use_external_data_format=self.is_large,
            extra_options={"EnableSubgraph": True},
        )
        return onnx.load(result)

    def _peaks(self, model: ModelProto, axes: Mapping[str, int | None]) -> dict[str, NDArray[Any]]:
        import onnxruntime

        if not axes:
            return {}
        declared, added = {value.name for value in model.graph.output}, len(model.graph.output)
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in axes if name not in declared)
        path = self._saved(model, "inspected.onnx")
        del model.graph.output[added:]
        options = onnxruntime.SessionOptions()
        session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
        peaks: dict[str, NDArray[Any]] = {}
        for inputs in islice(self.batches(), _INSPECTED_BATCHES):
            for (name, axis), values in zip(axes.items(), session.run(list(axes), dict(inputs)), strict=True):
                if isinstance(values, np.ndarray) and values.dtype.kind == "f" and values.size:
                    channels = (
                        values.reshape(1, -1)
                        if axis is None or values.ndim < 2
                        else np.moveaxis(values, axis, 0)
                    )
                    found = np.abs(channels).reshape(len(channels), -1).max(axis=1)
                    known = peaks.get(name, found)
                    peaks[name] = np.maximum(known, found) if known.shape == found.shape else known
        return peaks


def _needing_dynamic_scales(model: ModelProto, kept: Sequence[NodeProto]) -> list[NodeProto]:
    """Calibration does not reach into branches, and a transformer's ranges vary too much between samples."""
    flow = Dataflow(model)
    layers = [inner for node in flow.nodes for inner in nested_nodes(node) if inner.op_type in WEIGHTED]
    if float_layers.has_attention(flow):
        layers += [flow.nodes[at] for at in sorted(flow.weighted & flow.of_type(*DENSE))]
    results = {node.output[0] for node in kept}
    return [node for node in layers if node.output[0] not in results]


def _named(nodes: Iterable[NodeProto]) -> list[str]:
    """The tools choose layers by name, so each of these gets one."""
    names = []
    for node in nodes:
        node.name = name_of(node)
        names.append(node.name)
    return names


def _skip_rounding(model: ModelProto, float_names: set[str], exact: set[str]) -> None:
    """Hands float layers and outputs the `exact` tensors as they were before a quantise and dequantise pair.

    The tool rounds a tensor for all of its readers if any one needs that. ONNX Runtime would then even
    quantise a float layer's weights as it loads the model.
    """
    graph = model.graph
    rounded = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "QuantizeLinear"}
    originals = {
        node.output[0]: rounded[node.input[0]]
        for node in graph.node
        if node.op_type == "DequantizeLinear"
        and rounded.get(node.input[0], "").removesuffix(_BEFORE_ROUNDING) in exact
    }
    renamed = {value.name: f"{value.name}.rounded" for value in graph.output if value.name in originals}
    for node in all_nodes(model) if originals else ():
        sources = originals if node.name in float_names else renamed
        node.input[:] = [sources.get(name, name) for name in node.input]
        node.output[:] = [renamed.get(name, name) for name in node.output]
    graph.node.extend(helper.make_node("Identity", [originals[name]], [name]) for name in renamed)
    weights.remove_unused(model, {*originals, *renamed.values()})


def _multiplies_by_matrices_only(model: ModelProto) -> bool:
    """Whether every MatMul weight is 2-D. ONNX Runtime cannot run per-channel scales on other ranks."""
    others = {each.name for graph in graphs(model.graph) for each in graph.initializer if len(each.dims) != 2}
    return not any(node.op_type == "MatMul" and node.input[1] in others for node in all_nodes(model))


class _Reader:
    """Calibration data in the form that the quantiser reads."""

    def __init__(self, batches: Iterable[Mapping[str, Any]]) -> None:
        self._batches = iter(batches)

    def get_next(self) -> Mapping[str, Any] | None:
        return next(self._batches, None)
