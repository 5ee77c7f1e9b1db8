"""Runs an ONNX graph one node at a time, so that each node's result can be checked before the next runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, ValueInfoProto, helper

from pytest_infer.models.onnx.dataflow import nested_nodes

Values = dict[str, Any]
"""Arrays by the name of their tensor. A sequence is a list of arrays."""


class StepFailed(Exception):
    """ONNX Runtime refused some nodes, or their inputs."""


def inputs_of(node: NodeProto) -> list[str]:
    """The tensors that a node reads, also from inside its branches."""
    return list(dict.fromkeys(name for each in (node, *nested_nodes(node)) for name in each.input if name))


def run_nodes(
    model: ModelProto, nodes: Sequence[NodeProto], feeds: Sequence[Mapping[str, Any]]
) -> list[Values]:
    """What the last of these nodes gives for each feed. `model` has their versions and functions."""
    names = [name for name in dict.fromkeys(n for node in nodes for n in inputs_of(node)) if name in feeds[0]]
    outputs = [name for name in nodes[-1].output if name]
    graph = helper.make_graph(
        nodes,
        "step",
        [_declared(name, feeds[0][name]) for name in names],
        [ValueInfoProto(name=n) for n in outputs],
    )
    step = helper.make_model(
        graph, opset_imports=model.opset_import, ir_version=model.ir_version, functions=model.functions
    )
    return run_model(step.SerializeToString(), [{name: feed[name] for name in names} for feed in feeds])


def run_model(model: bytes | str, feeds: Sequence[Mapping[str, Any]]) -> list[Values]:
    """The outputs of a serialised model, or of the file at a path, for each feed."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Many failures are expected, and would each be logged.
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        names = [output.name for output in session.get_outputs()]
        return [dict(zip(names, session.run(None, dict(feed)), strict=True)) for feed in feeds]
    except Exception as error:  # ONNX Runtime's exceptions have no narrower base class.
        raise StepFailed(" ".join(str(error).split())[-200:]) from None


def _declared(name: str, value: Any) -> ValueInfoProto:
    if isinstance(value, list):
        kind = helper.np_dtype_to_tensor_dtype(value[0].dtype if value else np.dtype("f"))
        return helper.make_tensor_sequence_value_info(name, kind, None)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), None)
