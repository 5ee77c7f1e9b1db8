"""Follows tensors from layer to layer in an ONNX model."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from graphlib import TopologicalSorter

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from pytest_infer.models.onnx.graph import activations

CONVOLUTIONS = ("Conv", "ConvTranspose")
DENSE = ("MatMul", "Gemm")
WEIGHTED = (*CONVOLUTIONS, *DENSE, "LSTM", "Attention")


def branches(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def graphs(graph: GraphProto) -> Iterator[GraphProto]:
    """The graph, and all that are nested in it."""
    yield graph
    for node in graph.node:
        for branch in branches(node):
            yield from graphs(branch)


def nested_nodes(node: NodeProto) -> list[NodeProto]:
    return [inner for branch in branches(node) for graph in graphs(branch) for inner in graph.node]


def all_nodes(model: ModelProto) -> list[NodeProto]:
    return [node for graph in graphs(model.graph) for node in graph.node]


def sort_for_branches(graph: GraphProto) -> None:
    """Puts each node after those that its branches read from, which ONNX Runtime's tools overlook."""
    if not any(map(branches, graph.node)):
        return
    producers = {name: at for at, node in enumerate(graph.node) for name in node.output if name}
    needs = {
        at: sorted(
            {
                producers[name]
                for each in (node, *nested_nodes(node))
                for name in each.input
                if name in producers
            }
        )
        for at, node in enumerate(graph.node)
    }
    nodes = [copy.deepcopy(graph.node[at]) for at in TopologicalSorter(needs).static_order()]
    del graph.node[:]
    graph.node.extend(nodes)


def name_of(node: NodeProto) -> str:
    """The layer's own name, or else its type and its result, as profiles show it."""
    return str(node.name or f"{node.op_type}_{node.output[0]}")


def stored_tensors(model: ModelProto) -> dict[str, TensorProto]:
    """The weights and the constants of every graph, with the value that a ConstantOfShape repeats."""
    stored = {tensor.name: tensor for graph in graphs(model.graph) for tensor in graph.initializer}
    for node in all_nodes(model):
        for attribute in node.attribute if node.op_type in ("Constant", "ConstantOfShape") else ():
            if attribute.name == "value":
                stored[node.output[0]] = attribute.t
            elif attribute.name in ("value_float", "value_floats"):
                values = list(attribute.floats) or [attribute.f]
                stored[node.output[0]] = helper.make_tensor("", TensorProto.FLOAT, [len(values)], values)
    return stored


def range_of(tensor: TensorProto) -> tuple[float, float]:
    """The least and the greatest value of a float32 tensor that is in memory, with 0 between them."""
    if tensor.data_type != TensorProto.FLOAT or tensor.external_data:
        return 0.0, 0.0
    values = numpy_helper.to_array(tensor)
    return float(values.min(initial=0)), float(values.max(initial=0))


class Dataflow:
    """The layers of a model's main graph, by position, with the layers before and after each.

    Only tensors that depend on the inputs' values link two layers.
    """

    def __init__(self, model: ModelProto) -> None:
        self.nodes = list(model.graph.node)
        self.live = activations(model)
        self.layers = [at for at, node in enumerate(self.nodes) if self.live.intersection(node.output)]
        producers = {name: at for at in self.layers for name in self.nodes[at].output}
        self.before: dict[int, list[int]] = {}
        self.after: dict[int, list[int]] = defaultdict(list)
        for at in self.layers:
            self.before[at] = [producers[name] for name in self.inputs(at) if name in producers]
            for source in self.before[at]:
                self.after[source].append(at)
        self.weighted = {at for at in self.layers if self._has_weights(self.nodes[at])}

    def type(self, at: int) -> str:
        return str(self.nodes[at].op_type)

    def of_type(self, *types: str) -> set[int]:
        return {at for at in self.layers if self.type(at) in types}

    def inputs(self, at: int) -> list[str]:
        """What a layer reads apart from constants, with what its branches read from outside."""
        nodes = [self.nodes[at], *nested_nodes(self.nodes[at])]
        return list(dict.fromkeys(name for node in nodes for name in node.input if name in self.live))

    def upstream(self, starts: Iterable[int], through: Callable[[int], bool] = lambda at: True) -> set[int]:
        """The layers that feed `starts`, as far as each one on the way passes `through`."""
        return _reached(starts, self.before, through)

    def downstream(self, starts: Iterable[int], through: Callable[[int], bool] = lambda at: True) -> set[int]:
        return _reached(starts, self.after, through)

    def is_unweighted(self, at: int) -> bool:
        return at not in self.weighted

    def next_weighted(self, starts: Iterable[int]) -> set[int]:
        """The first weighted layer on each path from `starts`."""
        starts = set(starts)
        reached = starts | self.downstream(starts, self.is_unweighted)
        return {later for at in reached for later in self.after[at]} & self.weighted

    def _has_weights(self, node: NodeProto) -> bool:
        if node.op_type in DENSE:
            return not self.live.issuperset(node.input[:2])
        return any(each.op_type in (*WEIGHTED, "GRU", "RNN") for each in (node, *nested_nodes(node)))


def _reached(starts: Iterable[int], links: dict[int, list[int]], through: Callable[[int], bool]) -> set[int]:
    reached: set[int] = set()
    waiting = list(starts)
    while waiting:
        for other in links.get(waiting.pop(), ()):
            if other not in reached and through(other):
                reached.add(other)
                waiting.append(other)
    return reached
