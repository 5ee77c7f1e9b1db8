"""Puts each layer's weights where the quantiser looks for them: in its own graph's initializers."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from pytest_infer.models.onnx.dataflow import WEIGHTED, all_nodes, branches, graphs

_Source = TensorProto | NodeProto
_Scope = Mapping[str, _Source]
"""For each constant tensor, the weight that holds it or the operator that computes it."""
_NOT_CONSTANT = ("Random", "Multinomial", "Bernoulli", "Dropout", "QuantizeLinear", "DequantizeLinear")


def with_functions_inlined(path: Path) -> ModelProto:
    """The model without its external data. The converters do not look into functions."""
    from onnx import inliner

    model = onnx.load(path, format="protobuf", load_external_data=False)
    return inliner.inline_local_functions(model, convert_version=True) if model.functions else model


def fold_weights(model: ModelProto) -> None:
    """Stores the weights that a Constant holds, that operators compute, or that an outer graph has."""
    if replaced := _fold(model, model.graph, {}):
        remove_unused(model, replaced)


def remove_unused(model: ModelProto, names: set[str]) -> None:
    """Removes those of these tensors that nothing reads, and then what only they needed."""
    while True:
        used = {name for node in all_nodes(model) for name in node.input}
        used |= {value.name for graph in graphs(model.graph) for value in graph.output}
        if not (unused := names - used):
            return
        names = set()
        for graph in list(graphs(model.graph)):
            for at in reversed(range(len(graph.node))):
                if unused.intersection(graph.node[at].output) and used.isdisjoint(graph.node[at].output):
                    names.update(filter(None, graph.node[at].input))
                    del graph.node[at]
            for values in (graph.initializer, graph.value_info):
                for at in reversed(range(len(values))):
                    if values[at].name in unused:
                        del values[at]


def _fold(model: ModelProto, graph: GraphProto, outer: _Scope) -> set[str]:
    own = {tensor.name for tensor in graph.initializer}
    inputs = {value.name for value in graph.input}
    scope: dict[str, _Source] = {name: source for name, source in outer.items() if name not in inputs}
    scope |= {tensor.name: tensor for tensor in graph.initializer}
    replaced: set[str] = set()
    for node in graph.node:
        for branch in branches(node):
            replaced |= _fold(model, branch, scope)
        if all(name in scope for name in node.input if name):
            if not (
                branches(node) or node.domain not in ("", "ai.onnx") or node.op_type.startswith(_NOT_CONSTANT)
            ):
                scope |= dict.fromkeys(node.output, node)
            continue
        # An embedding's table is the first input of a Gather.
        positions = range(1, len(node.input)) if node.op_type in WEIGHTED else range(node.op_type == "Gather")
        for at in positions:
            if (
                (name := node.input[at]) in scope
                and name not in own
                and (weight := _computed(model, name, scope))
            ):
                weight.name = node.input[at] = f"{node.output[0]}.weight{at}"
                graph.initializer.append(weight)
                replaced.add(name)
    return replaced


def _computed(model: ModelProto, name: str, scope: _Scope) -> TensorProto | None:
    """None for what is not a float, or cannot be computed here. Such a layer stays as it is."""
    from onnx.reference import ReferenceEvaluator

    needed, waiting = set(), [name]
    while waiting:
        if (each := waiting.pop()) not in needed:
            needed.add(each)
            waiting += filter(None, getattr(scope[each], "input", ()))
    sources = list({id(source): source for key, source in scope.items() if key in needed}.values())
    nodes = [source for source in sources if isinstance(source, NodeProto)]
    weights = [source for source in sources if isinstance(source, TensorProto)]
    graph = helper.make_graph(nodes, "weight", [], [onnx.ValueInfoProto(name=name)], weights)
    try:
        (values,) = ReferenceEvaluator(helper.make_model(graph, opset_imports=model.opset_import)).run(
            None, {}
        )
    except Exception:  # The reference operators raise whatever numpy does.
        return None
    return (
        numpy_helper.from_array(values)
        if isinstance(values, np.ndarray) and values.dtype == np.float32
        else None
    )
