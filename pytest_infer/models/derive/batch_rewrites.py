"""The ways in which one node of a model with a fixed batch may be rewritten for any batch."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import NodeProto, helper, numpy_helper

BATCH = "rebatch.size"
"""The tensor of one element that holds the batch size, which the rewritten model reads from its input."""
# Which input of each operator is the shape of its result.
_SHAPE_INPUTS = {"Reshape": 1, "Expand": 1, "Resize": 3}
# A constant of these belongs to one sample, and is not broadcast: a class token, or a first state.
_NEED_COPIES = ("Concat", "LSTM", "GRU", "RNN", "GridSample", "GatherElements", "ScatterElements")


@dataclass
class Rewriter:
    """Rewrites one node. `values` are its tensors in one call of the model as it is."""

    node: NodeProto
    values: Mapping[str, Any]
    live: Set[str]
    """The tensors that depend on the values of the model's inputs."""
    fixed_size: int
    is_static: bool
    """True if no input has a dynamic axis, so that every shape is the one in `values`."""

    def candidates(self) -> Iterator[list[NodeProto]]:
        """Each is a list of nodes, whose last takes the node's place. The likeliest come first."""
        kind, inputs = self.node.op_type, self.node.input
        yield [self.node]
        if (at := _SHAPE_INPUTS.get(kind, len(inputs))) < len(inputs) and np.size(
            self.values.get(inputs[at], ())
        ):
            shape = self.values[self.node.output[0]].shape
            for axis in self._batch_axes(shape):
                self._nodes: list[NodeProto] = []
                yield self._with({at: self._shape(inputs[at], shape, axis)})
        constants = [at for at, name in enumerate(inputs) if name and name not in self.live]
        if kind in _NEED_COPIES:
            # Of a recurrent layer, only the lengths and the states have a batch.
            constants = [at for at in constants if kind not in ("LSTM", "GRU", "RNN") or at in (4, 5, 6)]
            for axis in range(max((self.values[inputs[at]].ndim for at in constants), default=0)):
                self._nodes = []
                yield self._with({at: self._copies(inputs[at], axis) for at in constants})
        if kind in ("Gather", "GatherND") and constants == [1] and self.values[inputs[1]].ndim:
            self._nodes = []
            yield self._with({1: self._indices_for_each_sample()})

    def _batch_axes(self, shape: tuple[int, ...]) -> list[int]:
        axes = [axis for axis, size in enumerate(shape) if size % self.fixed_size == 0]
        return sorted(axes, key=lambda axis: shape[axis] != self.fixed_size)

    def _shape(self, name: str, shape: tuple[int, ...], axis: int) -> str:
        """The shape input, with one axis grown by the batch."""
        if self.is_static and self.node.op_type == "Reshape":
            # A compiler for fixed shapes has nothing to fold in this form.
            return self._constant([*shape[:axis], -1, *shape[axis + 1 :]])
        given = self._constant(shape) if self.is_static else name
        return self._scaled(given, len(shape), axis)

    def _scaled(self, name: str, rank: int, axis: int) -> str:
        factors = self._along(axis, rank, BATCH)
        product = self._add("Mul", name, factors)
        if self.fixed_size == 1:
            return product
        return self._add("Div", product, self._along(axis, rank, self._constant([self.fixed_size])))

    def _along(self, axis: int, rank: int, value: str) -> str:
        """A list of `rank` ones, with `value` at one place."""
        parts = [value if at == axis else self._constant([1]) for at in range(rank)]
        return self._add("Concat", *parts, axis=0)

    def _copies(self, name: str, axis: int) -> str:
        """One sample's part of a constant, once for each sample."""
        rank = self.values[name].ndim
        axis = min(axis, rank - 1)
        if self.fixed_size > 1:
            name = self._add("Gather", name, self._constant([0]), axis=axis)
        return self._add("Tile", name, self._along(axis, rank, BATCH))

    def _indices_for_each_sample(self) -> str:
        """Constant indices point into the first sample, so each further sample gets them with an offset."""
        data, indices = (self.values[name] for name in self.node.input)
        step = np.zeros([1] * (indices.ndim - 1) + [indices.shape[-1]], np.int64)
        step[..., : 1 if self.node.op_type == "GatherND" else None] = len(data) // self.fixed_size
        count = self._add("Reshape", BATCH, self._constant(np.zeros(0, np.int64)))
        numbers = self._add("Range", self._constant(0), count, self._constant(1))
        column = self._add("Reshape", numbers, self._constant([-1] + [1] * (indices.ndim - 1)))
        return self._add(
            "Add", self._copies(self.node.input[1], 0), self._add("Mul", column, self._constant(step))
        )

    def _constant(self, values: Any) -> str:
        return self._add("Constant", value=numpy_helper.from_array(np.asarray(values, np.int64)))

    def _add(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"{self.node.output[0]}.rebatch{len(self._nodes)}"
        self._nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def _with(self, inputs: Mapping[int, str]) -> list[NodeProto]:
        node = copy.deepcopy(self.node)
        for at, name in inputs.items():
            node.input[at] = name
        return [*self._nodes, node]
