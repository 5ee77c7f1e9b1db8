"""Ranks the layers of a model by how likely each is to be the one that a lower precision spoils."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from pytest_infer.models.derive.weights import with_functions_inlined
from pytest_infer.models.onnx.dataflow import WEIGHTED, Dataflow, name_of, nested_nodes
from pytest_infer.models.onnx.graph import plain_name


def ranked_layers(path: Path, loss_db: Mapping[str, float]) -> list[str]:
    """The weighted layers and the embeddings. `loss_db` has the signal to noise that each layer loses."""
    model = with_functions_inlined(path)
    stored = {tensor.name for tensor in model.graph.initializer}
    for value in [value for value in model.graph.input if value.name in stored]:
        model.graph.input.remove(value)
    flow = Dataflow(model)
    tables = {tensor.name for tensor in model.graph.initializer if len(tensor.dims) > 1}
    layers = flow.weighted | {at for at in flow.of_type("Gather") if flow.nodes[at].input[0] in tables}

    def loss_at(at: int) -> float:
        node = flow.nodes[at]
        return max(
            loss_db.get(name, 0) for name in (name_of(node), plain_name(node), f"{name_of(node)}_MatMul")
        )

    def is_link(at: int) -> bool:
        return flow.is_unweighted(at) and len(flow.inputs(at)) == 1

    def suspicion(at: int) -> float:
        # A layer's input is rounded where it is made, so that loss shows before the layer that needs it.
        feeding = {at} | flow.upstream([at], is_link)
        before = (loss_at(source) for each in feeding for source in flow.before[each])
        return max(max(map(loss_at, {at} | flow.downstream([at], is_link))), 0.9 * max(before, default=0))

    names: list[str] = []
    for at in sorted(layers, key=lambda at: (-suspicion(at), at)):
        inner = [node for node in nested_nodes(flow.nodes[at]) if node.op_type in WEIGHTED]
        names += map(name_of, inner or [flow.nodes[at]])
    return names
