"""Reads a SavedModel's signature and operators, and the graphs that TensorFlow makes of them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from pytest_infer.backends.protocol import Tensor
from pytest_infer.errors import InputError, suggest

ENGINE = "TRTEngineOp"
_DEFAULT_SIGNATURE = "serving_default"
_ARITHMETIC = re.compile(r"Conv[23][Dd]|^Conv$|MatMul|Einsum|RNN")
_BOOKKEEPING = re.compile(
    r"(Host)?Const|Identity(N)?|NoOp|Placeholder.*|(Stateful)?PartitionedCall|Variable(V2)?|VarHandleOp"
    r"|(Disable)?(CopyOnRead|ReadVariables?Op)|_(Device)?(Arg|Retval)|_(Host)?(Send|Recv)|_ReadVariablesOp"
)
# The keys are TensorFlow's DataType numbers, narrowest first. A mixed model counts as its narrowest type.
_PRECISIONS = {11: "int8", 12: "int8", 19: "fp16", 14: "bf16", 1: "fp32", 2: "fp64"}
_NUMPY_NAMES = {"string": "object", "bfloat16": "float32"}


@dataclass(frozen=True)
class PlacedNode:
    """A node that computes, and where it runs."""

    node: Any
    device: str
    in_engine: bool = False
    """True inside a TensorRT engine."""


@dataclass(frozen=True)
class SavedModel:
    """One signature of a SavedModel."""

    folder: Path
    tags: Sequence[str]
    signature: str
    inputs: Sequence[Tensor]
    feeds: Mapping[str, str]
    """The graph's tensor for each input."""
    fetches: Mapping[str, str]
    operators: Sequence[PlacedNode]

    @property
    def engines(self) -> list[Any]:
        return [operator.node for operator in self.operators if operator.node.op == ENGINE]


def read(folder: Path, signature: str | None) -> SavedModel:
    graph = _served(_parsed(folder), folder)
    key = _chosen([key for key in graph.signature_def if not key.startswith("__")], signature, folder)
    chosen = graph.signature_def[key]
    for name, port in (*chosen.inputs.items(), *chosen.outputs.items()):
        if not port.name:
            raise InputError(
                f"{name!r} of {folder} is a sparse or ragged tensor. Export the model with dense inputs "
                "and outputs, or wrap it in a .py model."
            )
    feeds, fetches = ({n: side[n].name for n in sorted(side)} for side in (chosen.inputs, chosen.outputs))
    nodes = _between(graph.graph_def, feeds.values(), fetches.values())
    return SavedModel(
        folder,
        list(graph.meta_info_def.tags),
        key,
        [_tensor(name, chosen.inputs[name]) for name in feeds],
        feeds,
        fetches,
        list(operators_of(nodes, graph.graph_def.library)),
    )


def fix_shapes(folder: Path, signature: str, shapes: Mapping[str, Sequence[int]]) -> None:
    """Rewrites a signature so that it declares these shapes for its inputs."""
    whole = _parsed(folder)
    for name, port in _served(whole, folder).signature_def[signature].inputs.items():
        if name in shapes:
            port.tensor_shape.Clear()
            for size in shapes[name]:
                port.tensor_shape.dim.add(size=size)
    (folder / "saved_model.pb").write_bytes(whole.SerializeToString(deterministic=True))


def operators_of(nodes: Iterable[Any], library: Any) -> Iterator[PlacedNode]:
    """The nodes that compute, with those of the functions that they call."""
    functions = {function.signature.name: function for function in library.function}

    def walk(
        body: Iterable[Any], device: str, in_engine: bool, callers: Sequence[str]
    ) -> Iterator[PlacedNode]:
        for node in body:
            if not _BOOKKEEPING.fullmatch(node.op):
                yield PlacedNode(node, device or node.device, in_engine)
            for key in sorted(node.attr):
                for called in (node.attr[key].func, *node.attr[key].list.func):
                    if called.name in functions and called.name not in callers:
                        yield from walk(
                            functions[called.name].node_def,
                            device or node.device,
                            in_engine or node.op == ENGINE,
                            [*callers, called.name],
                        )

    return walk(nodes, "", False, [])


def precision_of(operators: Sequence[PlacedNode]) -> str:
    """The precision of the convolutions and matrix products or, if there are none, of all operators."""
    heavy = [operator for operator in operators if _ARITHMETIC.search(operator.node.op)]
    types = {
        operator.node.attr[key].type
        for operator in heavy or operators
        for key in ("T", "T1", "Tin", "Tinput")
        if key in operator.node.attr
    }
    return next((precision for number, precision in _PRECISIONS.items() if number in types), "fp32")


def rounds_to_fp16(operators: Sequence[PlacedNode]) -> bool:
    casts = (operator.node for operator in operators if operator.node.op == "Cast")
    return any(_PRECISIONS.get(node.attr["DstT"].type) == "fp16" for node in casts)


def placement(placed: Sequence[tuple[PlacedNode, bool]], elsewhere: str) -> tuple[float, dict[str, str]]:
    """The share of the operators that are marked True, and the others by name."""
    fallbacks: dict[str, str] = {}
    for index, (operator, on_device) in enumerate(placed):
        if not on_device:
            # Names repeat from one function to the next.
            name = operator.node.name + (f"#{index}" if operator.node.name in fallbacks else "")
            fallbacks[name] = f"{operator.node.op} runs {elsewhere}"
    return 1 - len(fallbacks) / max(1, len(placed)), fallbacks


def _parsed(folder: Path) -> Any:
    whole = import_module("tensorflow.core.protobuf.saved_model_pb2").SavedModel()
    binary, text = folder / "saved_model.pb", folder / "saved_model.pbtxt"
    if not (binary.is_file() or text.is_file()):
        raise InputError(f"{folder} is not a SavedModel, which this backend needs. {_advice(folder)}")
    try:
        if binary.is_file():
            whole.ParseFromString(binary.read_bytes())
        else:
            import_module("google.protobuf.text_format").Parse(text.read_text(encoding="utf-8-sig"), whole)
    except Exception as error:  # Each of protobuf's parsers raises its own type.
        raise InputError(
            f"The SavedModel {folder} is damaged ({error}). Export or download it again; if it is kept in "
            "Git LFS, run `git lfs pull`."
        ) from None
    return whole


def _advice(path: Path) -> str:
    if path.is_dir():
        inner = sorted(file.parent for file in path.glob("*/saved_model.pb*"))
        return f"Did you mean {inner[-1]}?" if inner else "It holds no saved_model.pb."
    if path.stem == "saved_model":
        return f"Name its folder, {path.parent}."
    keras = "Load it in Keras, and write one with model.export(folder)."
    return {
        ".keras": keras,
        ".h5": keras,
        ".tflite": "Run it on backend litert.",
        ".onnx": "Run it on backend cpu.",
        ".py": "Run it on backend python.",
    }.get(path.suffix.lower(), "Write one with tf.saved_model.save, or wrap the model in a .py model.")


def _served(whole: Any, folder: Path) -> Any:
    if not whole.meta_graphs:
        raise InputError(f"The SavedModel {folder} holds no graph. Export or download it again.")
    return min(
        whole.meta_graphs,
        key=lambda graph: ("serve" not in graph.meta_info_def.tags, len(graph.meta_info_def.tags)),
    )


def _chosen(keys: Sequence[str], wanted: str | None, folder: Path) -> str:
    if not keys:
        raise InputError(f"{folder} has no signature. Save it with signatures=, or Keras's model.export().")
    if wanted is None and len(keys) == 1:
        return keys[0]
    if (key := wanted or _DEFAULT_SIGNATURE) not in keys:
        raise InputError(
            f"{folder} has no signature {key!r}. Name one with the option signature. {suggest(key, keys)}"
        )
    return key


def _between(graph: Any, feeds: Iterable[str], fetches: Iterable[str]) -> list[Any]:
    """The nodes that a call runs, which leaves out those for training, saving and other signatures."""

    def node_of(tensor: str) -> str:
        return tensor.lstrip("^").partition(":")[0]

    sources = {node.name: node.input for node in graph.node}
    fed, waiting = set(map(node_of, feeds)), list(map(node_of, fetches))
    needed: set[str] = set()
    while waiting:
        if (name := waiting.pop()) not in needed and name not in fed:
            needed.add(name)
            waiting += map(node_of, sources.get(name, ()))
    return [node for node in graph.node if node.name in needed]


def _tensor(name: str, port: Any) -> Tensor:
    dtype = import_module("tensorflow").as_dtype(port.dtype).name
    shape = [dim.size if dim.size >= 0 else None for dim in port.tensor_shape.dim]
    return Tensor(name, _NUMPY_NAMES.get(dtype, dtype), None if port.tensor_shape.unknown_rank else shape)
