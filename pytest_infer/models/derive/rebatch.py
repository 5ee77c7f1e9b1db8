"""Frees the batch axis of an ONNX model that was exported at one batch size.

An exporter writes the batch size into reshapes and constants, where nothing marks it as such. So the graph is
run node by node: as it is, once for each of a few inputs, and rewritten, on all of those together. A node
gets the first rewrite with which the batch gives what the single calls gave. A reshape can have several that
fit, and only a later node shows which was meant. The search then starts again with the next one.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, helper, numpy_helper

from pytest_infer.errors import InputError
from pytest_infer.models.derive import weights
from pytest_infer.models.derive.batch_rewrites import BATCH, Rewriter
from pytest_infer.models.onnx import files
from pytest_infer.models.onnx.dataflow import name_of
from pytest_infer.models.onnx.graph import activations
from pytest_infer.models.onnx.stepping import StepFailed, Values, inputs_of, run_model, run_nodes

# Raise it when the same model would be rewritten to other bytes.
REVISION = 1
SEARCH_CALLS = 3
_MAX_SEARCHES = 24
# A batch may add its numbers in another order. Over a whole model, rounding to fewer bits magnifies that.
_NODE_ERROR, _MODEL_ERROR, _ROUNDED_ERROR = 1e-4, 1e-3, 5e-2
_MASK_VALUE = 1e4
_FIX = "Export the model with a dynamic batch axis, or run it at its own batch size."

Axes = Mapping[str, int | None]


class _Prevented(Exception):
    """No rewrite of a node gives the single calls' values."""


def free_batch(source: Path, target: Path, axes: Axes, size: int, calls: Sequence[Values]) -> None:
    """Writes the model with a dynamic batch. `calls` are different inputs, each of its fixed `size`."""
    model = files.load(source)
    # For each kind of node with several rewrites that fit, how many of those to pass over.
    skips: dict[object, int] = {}
    furthest = (-1, "")
    for _ in range(_MAX_SEARCHES):
        search = _Search(model, axes, size, calls, skips)
        try:
            search.run()
        except _Prevented as error:
            furthest = max(furthest, (search.done, str(error)))
            if not (open_choices := [kind for kind, has_more in search.choices.items() if has_more]):
                break
            kinds = list(search.choices)
            skips = {kind: skips.get(kind, 0) for kind in kinds[: kinds.index(open_choices[-1]) + 1]}
            skips[open_choices[-1]] += 1
        else:
            files.save(search.rewritten(), target)
            return
    raise InputError(f"{source.name} cannot be rebatched, because of {furthest[1]}. {_FIX}")


def require_same_outputs(source: Path, freed: Path, axes: Axes, calls: Sequence[Values], batch: int) -> None:
    """Raises unless one batch of the first samples of `calls` gives what the calls give by themselves."""
    model = files.load(freed)
    is_rounded = any("Quantize" in node.op_type for node in model.graph.node) or any(
        each.data_type == each.FLOAT16 for each in model.graph.initializer
    )
    try:
        singly = run_model(str(source), calls)
        (together,) = run_model(str(freed), [_first(_joined(calls, axes), axes, batch)])
    except StepFailed as error:
        raise InputError(
            f"{source.name} fails at batch {batch} once it is rebatched: {error}. {_FIX}"
        ) from None
    for output in model.graph.output:
        names = [dim.dim_param for dim in output.type.tensor_type.shape.dim]
        axis = {output.name: names.index("batch") if "batch" in names else None}
        parts = [{output.name: np.asarray(each[output.name])} for each in singly]
        if parts[0][output.name].ndim < len(names):
            parts = [{output.name: each[output.name][None]} for each in parts]
        (expected,) = _first(_joined(parts, axis), axis, batch).values()
        if not _is_close(
            np.asarray(together[output.name]), expected, _ROUNDED_ERROR if is_rounded else _MODEL_ERROR
        ):
            layer = next(name_of(node) for node in model.graph.node if output.name in node.output)
            raise InputError(
                f"{source.name} cannot be rebatched: at batch {batch}, layer {layer!r} gives other values "
                f"for {output.name!r} than the same samples give one by one. {_FIX}"
            )


def different_calls(given: Sequence[Values], axes: Axes, count: int) -> list[Values]:
    """Inputs of one shape, in which no array repeats. Equal samples would hide a layer that mixes them."""
    alike = [each for each in given if all(each[name].shape == a.shape for name, a in given[0].items())]
    alike = list({tuple(a.tobytes() for a in each.values()): each for each in alike}.values())
    calls = [dict(alike[at % len(alike)]) for at in range(count)]
    rng, seen = np.random.default_rng(0), set()
    for at, call in enumerate(calls):
        for name, values in call.items():
            if axes[name] is None:
                call[name] = calls[0][name]
            elif (name, values.tobytes()) in seen and values.dtype.kind == "f":
                noise = rng.normal(0, values.std() / 4 or 0.25, values.shape)
                call[name] = np.asarray(values + noise, values.dtype)
            elif (name, values.tobytes()) in seen and values.dtype.kind in "iub" and values.size > 4:
                # Zeros at the end are padding, for tokens and for a mask.
                call[name] = values.copy()
                call[name].flat[max(1, np.count_nonzero(values) * at // (count + 1)) :] = 0
            seen.add((name, values.tobytes()))
    if len({tuple(a.tobytes() for a in call.values()) for call in calls}) == 1 < count:
        raise InputError(
            "The model cannot be rebatched on these inputs: they are all equal, which would hide a layer "
            "that mixes samples. Give it a dataset of different ones."
        )
    return calls


class _Search:
    """One pass over the graph."""

    def __init__(
        self, model: ModelProto, axes: Axes, size: int, calls: Sequence[Values], skips: Mapping[object, int]
    ) -> None:
        self._model, self._axes, self._size, self._skips = model, axes, size, skips
        self.done = 0
        self.choices: dict[object, bool] = {}
        """Each kind of node that was rewritten, and whether a further rewrite fits it."""
        self._live, self._nodes = activations(model), list[NodeProto]()
        self._found_axes: dict[str, int] = {}
        stored = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
        self._singles = [stored | each for each in calls]
        self._batch = stored | _joined(calls, axes) | {BATCH: np.array([size * len(calls)], np.int64)}
        dims = (dim for value in model.graph.input for dim in value.type.tensor_type.shape.dim)
        self._is_static = all(dim.dim_value > 0 for dim in dims)

    def run(self) -> None:
        graph = self._model.graph
        readers = Counter(
            [*(name for node in graph.node for name in inputs_of(node)), *(v.name for v in graph.output)]
        )
        for node in graph.node:
            self._step(node)
            self.done += 1
            readers.subtract(inputs_of(node))
            for values in (self._batch, *self._singles):
                for name in inputs_of(node):
                    if not readers[name]:
                        values.pop(name, None)

    def _step(self, node: NodeProto) -> None:
        layer = f"layer {name_of(node)!r} ({node.op_type})"
        try:
            results = run_nodes(self._model, [node], self._singles)
            for values, result in zip(self._singles, results, strict=True):
                values |= result
            if self._live.isdisjoint(node.output):
                self._nodes.append(node)
                self._batch |= run_nodes(self._model, [node], [self._batch])[0]
                return
        except StepFailed as error:
            raise _Prevented(f"{layer}, which ONNX Runtime cannot run by itself: {error}") from None
        fitting, skip = self._fitting(node, results), 0
        found = list(islice(fitting, None if node.op_type == "Reshape" else 1))
        if not found:
            raise _Prevented(f"{layer}, which mixes the samples of a batch or holds its size")
        if node.op_type == "Reshape":
            # The likeliest result has the batch on an axis of its own.
            found.sort(key=lambda each: not self._has_row_for_each_sample(node.output[0], *each[1:]))
            # The reshapes of a repeated block have equal shapes, and so are decided together.
            kind = (self._batch[node.input[0]].shape, results[0][node.output[0]].shape)
            skip = min(self._skips.get(kind, 0), len(found) - 1)
            self.choices.setdefault(kind, len(found) > skip + 1)
        nodes, values, axes = found[skip]
        for name in {value.name for value in self._model.graph.output}.intersection(axes):
            if axes[name] >= 0 and not self._has_row_for_each_sample(name, values, axes):
                raise _Prevented(f"{layer}, whose output has no row for each sample")
        self._nodes += nodes
        self._batch |= values
        self._found_axes |= axes

    def _has_row_for_each_sample(self, name: str, values: Values, axes: Mapping[str, int]) -> bool:
        return axes[name] >= 0 and bool(values[name].shape[axes[name]] == self._batch[BATCH][0])

    def _fitting(
        self, node: NodeProto, results: Sequence[Values]
    ) -> Iterator[tuple[list[NodeProto], Values, dict[str, int]]]:
        """The rewrites that give `results` in other shapes, each with its values and their batch axes."""
        seen = set()
        for nodes in Rewriter(node, self._singles[0], self._live, self._size, self._is_static).candidates():
            try:
                (values,) = run_nodes(self._model, nodes, [self._batch])
            except StepFailed:
                continue
            places = {
                name: _place_of_batch(values[name], [each[name] for each in results]) for name in values
            }
            if (
                None not in places.values()
                and (shapes := repr(list(map(_shape, values.values())))) not in seen
            ):
                seen.add(shapes)
                # Going on from the single calls' own values keeps rounding from adding up.
                exact = {name: place[1] for name, place in places.items() if place}
                yield nodes, exact, {name: place[0] for name, place in places.items() if place}

    def rewritten(self) -> ModelProto:
        graph = self._model.graph
        first = next(value.name for value in graph.input if self._axes[value.name] is not None)
        index = numpy_helper.from_array(np.array([self._axes[first]], np.int64))
        size = [
            helper.make_node("Shape", [first], [f"{BATCH}.shape"], f"{BATCH}.shape"),
            helper.make_node("Constant", [], [f"{BATCH}.axis"], f"{BATCH}.axis", value=index),
            helper.make_node("Gather", [f"{BATCH}.shape", f"{BATCH}.axis"], [BATCH], BATCH),
        ]
        nodes = [*(size if any(BATCH in node.input for node in self._nodes) else ()), *self._nodes]
        before = {name for node in graph.node for name in node.input}
        del graph.node[:], graph.value_info[:]
        graph.node.extend(nodes)
        weights.remove_unused(self._model, before)
        for value in graph.input:
            if (axis := self._axes[value.name]) is not None:
                value.type.tensor_type.shape.dim[axis].dim_param = "batch"
        for value in graph.output:
            if (axis := self._found_axes.get(value.name, -1)) >= 0 and value.type.HasField("tensor_type"):
                dims, shape = value.type.tensor_type.shape.dim, self._batch[value.name].shape
                if len(dims) != len(shape):
                    del dims[:]
                    for each in shape:
                        dims.add(dim_value=each) if self._is_static else dims.add()
                dims[axis].dim_param = "batch"
        return self._model


def _place_of_batch(together: Any, singles: Sequence[Any]) -> tuple[int, Any] | None:
    """The axis along which `together` holds the single calls' values, and those values in its layout.

    The axis is -1 for a value that is the same in every call. None means that they are not in it.
    """
    if isinstance(together, list):
        is_whole = all(len(each) == len(together) for each in singles)
        parts = [
            _place_of_batch(part, [each[at] for each in singles])
            for at, part in enumerate(together)
            if is_whole
        ]
        return (-1, [part[1] for part in parts if part]) if is_whole and None not in parts else None
    shape, count = singles[0].shape, len(singles)
    if any(each.shape != shape for each in singles):
        return None
    error = _ROUNDED_ERROR / 10 if together.dtype == np.float16 else _NODE_ERROR
    if together.shape == shape:
        return (-1, singles[0]) if all(_is_close(together, each, error) for each in singles) else None
    if together.shape == (count, *shape):
        return (0, np.stack(singles)) if _is_close(together, np.stack(singles), error) else None
    for axis, size in enumerate(shape):
        if together.shape == (*shape[:axis], size * count, *shape[axis + 1 :]):
            # An axis may merge the batch with others, which come before it or after it.
            for outer in (each for each in range(1, max(1, size) + 1) if size % each == 0):
                split = [
                    each.reshape(*shape[:axis], outer, size // outer, *shape[axis + 1 :]) for each in singles
                ]
                expected = np.stack(split, axis + 1).reshape(together.shape)
                if _is_close(together, expected, error):
                    return axis, expected
    return None


def _is_close(actual: NDArray[Any], expected: NDArray[Any], error: float) -> bool:
    if actual.shape != expected.shape or expected.dtype.kind != "f":
        return bool(np.array_equal(actual, expected))
    sizes = np.abs(expected, dtype=np.float32)
    # A mask's values are so large that they would excuse any error in the others.
    scale = sizes.max(initial=0, where=sizes < _MASK_VALUE)
    return np.allclose(actual, expected, error, error * scale, equal_nan=True)


def _shape(value: Any) -> object:
    return list(map(_shape, value)) if isinstance(value, list) else value.shape


def _joined(calls: Sequence[Values], axes: Axes) -> Values:
    return {
        name: calls[0][name] if axis is None else np.concatenate([each[name] for each in calls], axis)
        for name, axis in axes.items()
    }


def _first(values: Values, axes: Axes, count: int) -> Values:
    return {
        name: a if (axis := axes[name]) is None else a.take(range(count), axis) for name, a in values.items()
    }
