"""Chooses the layers that an int8 model leaves in float, because a shared scale would ruin them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto

from pytest_infer.errors import InputError, suggest
from pytest_infer.models.onnx.dataflow import DENSE, Dataflow, all_nodes, name_of, range_of, stored_tensors
from pytest_infer.models.onnx.graph import plain_name

_FUSED = ("Relu", "Clip")
_SOFTMAX = ("Softmax", "LogSoftmax")
_SQUASHING = (*_SOFTMAX, "Sigmoid", "Exp")
_NEVER_QUANTISED = (*_SOFTMAX, "LayerNormalization", "Where", "CumSum", "TopK")
# A large constant of these is a bound or a statistic, and does not reach the result.
_ABSORBING = (
    "Clip",
    "BatchNormalization",
    "Resize",
    "Shape",
    "Sigmoid",
    "Tanh",
    "Equal",
    "Less",
    "Greater",
    *_SOFTMAX,
)
_MIN_MASK = 1000
# A quantity that is this many times smaller than its neighbour gets at most 8 of int8's 256 steps.
_UNLIKE_RATIO = 32
# Over a wider range, one step of int8 changes a probability by more than a tenth of itself.
_MAX_LOGIT_RANGE = 25

Peaks = Callable[[Mapping[str, int | None]], Mapping[str, NDArray[Any]]]
"""Gives these tensors' largest magnitudes on calibration data, by channel where an axis is given."""


@dataclass
class FloatLayers:
    """What the quantiser must leave alone."""

    nodes: list[NodeProto] = field(default_factory=list)
    exact: set[str] = field(default_factory=set)
    """The tensors that those layers, and the model's outputs, get without rounding."""


def named_by_user(model: ModelProto, keep_float: Sequence[str]) -> list[NodeProto]:
    """The layers that `keep_float` names, in any graph."""
    nodes, chosen = all_nodes(model), []
    for wanted in keep_float:
        found = [node for node in nodes if wanted in (name_of(node), plain_name(node))]
        found = found or [node for node in nodes if wanted.lower() == node.op_type.lower()]
        if not found:
            known = [*dict.fromkeys(node.op_type for node in nodes), *map(name_of, nodes)]
            raise InputError(
                f"Model(keep_float=) names {wanted!r}, which is no layer or operator type of the model. "
                + suggest(wanted, known)
            )
        chosen += found
    return chosen


def masking(model: ModelProto, flow: Dataflow) -> set[int]:
    """The layers that add a mask, or that carry one until a softmax takes it in."""
    stored = stored_tensors(model)
    read = {name for at, node in enumerate(flow.nodes) if flow.is_unweighted(at) for name in node.input}
    huge = {name for name in read & stored.keys() if max(map(abs, range_of(stored[name]))) >= _MIN_MASK}
    computed = flow.weighted | flow.downstream(flow.weighted)
    results = {name for at in computed for name in flow.nodes[at].output}
    layers = set()
    for at, node in enumerate(flow.nodes):
        if at in flow.weighted or node.op_type in _ABSORBING:
            layers |= {at} if at not in flow.weighted and huge.intersection(flow.inputs(at)) else set()
            continue
        # What comes straight from an input, and is added to a layer's result, may be a mask of any size.
        adds_input = node.op_type == "Add" and at in computed and not results.issuperset(flow.inputs(at))
        if adds_input or huge.intersection(node.input):
            huge.update(node.output)
            layers.add(at)
    return layers


def has_attention(flow: Dataflow) -> bool:
    products = flow.of_type("MatMul", "Einsum") - flow.weighted
    return bool(products & flow.downstream(flow.of_type("Softmax"), flow.is_unweighted))


def for_static(model: ModelProto, kept: Sequence[NodeProto], peaks: Peaks) -> FloatLayers:
    flow = Dataflow(model)
    kept_results = {node.output[0] for node in kept}
    exact_layers = {at for at in flow.layers if flow.nodes[at].output[0] in kept_results}
    needed = flow.weighted | flow.upstream(flow.weighted)
    heads = flow.weighted - flow.upstream(flow.weighted)
    dense = flow.weighted & flow.of_type(*DENSE)
    after_dense = flow.downstream(dense, flow.is_unweighted)
    softmaxes = flow.of_type(*_SOFTMAX) & needed
    chosen = (set(flow.layers) - needed) | after_dense | flow.upstream(softmaxes, flow.is_unweighted)
    chosen |= (flow.of_type(*_NEVER_QUANTISED, *DENSE) - flow.weighted) | masking(model, flow)
    joins = {at for at in flow.of_type("Concat") & needed if len(flow.inputs(at)) > 1}

    axes: dict[str, int | None] = {name: None for at in joins for name in flow.inputs(at)}
    axes |= {flow.nodes[at].output[0]: -1 if at in dense else 1 for at in heads if flow.type(at) != "If"}
    seen = peaks(axes)
    coarse_heads = {at for at in heads if _is_too_coarse(flow, at, seen.get(flow.nodes[at].output[0]))}
    unlike = [
        at for at in joins if _are_unlike([seen[name].max() for name in flow.inputs(at) if name in seen])
    ]
    if flow.weighted - (readers := flow.next_weighted(unlike)) - exact_layers:
        exact_layers |= readers

    # The quantiser merges an activation into the layer before it, and so spends no steps on what it cuts off.
    merging = flow.weighted - coarse_heads - exact_layers
    chosen -= {
        at for at in flow.of_type(*_FUSED) if len(flow.before[at]) == 1 and flow.before[at][0] in merging
    }

    def is_link(at: int) -> bool:
        return flow.is_unweighted(at) and (len(flow.inputs(at)) == 1 or flow.type(at) == "Concat")

    feeding = exact_layers | flow.upstream(exact_layers, is_link)
    chosen |= feeding | flow.downstream(exact_layers, is_link)
    # A dense layer gives a float result at no cost in speed, which a convolution does not.
    unrounded = coarse_heads | (dense - heads) | chosen
    exact = {name for at in feeding for name in flow.inputs(at)}
    exact |= {name for at in unrounded for name in flow.nodes[at].output}
    return FloatLayers([flow.nodes[at] for at in sorted(chosen)], exact)


def _are_unlike(peaks: Sequence[float] | NDArray[Any]) -> bool:
    sizes = [float(peak) for peak in peaks if peak > 0]
    return bool(sizes) and max(sizes) > _UNLIKE_RATIO * min(sizes)


def _is_too_coarse(flow: Dataflow, head: int, peaks: NDArray[Any] | None) -> bool:
    """True for a last layer whose channels are unlike, or whose logits are too wide for 256 steps."""
    if peaks is None or not peaks.size:
        return False
    is_squashed = bool(flow.downstream([head]) & flow.of_type(*_SQUASHING))
    return _are_unlike(peaks) or (is_squashed and 2 * float(np.max(peaks)) > _MAX_LOGIT_RANGE)
