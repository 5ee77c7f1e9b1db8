"""Exports a PyTorch model to ONNX, once, into the cache."""

from __future__ import annotations

import ast
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import onnx
import torch

from pytest_infer.backends.protocol import BuildJob
from pytest_infer.backends.torch import digest
from pytest_infer.backends.torch.engine import as_tensors
from pytest_infer.backends.torch.network import ExportedNetwork, Network, Tensors, named_outputs, open_network
from pytest_infer.errors import InputError, Unavailable, causes
from pytest_infer.models.factory import Factory, is_factory
from pytest_infer.models.onnx import files

_FILE = "model.onnx"
# Raise it when the same model would be exported to other bytes.
_RECIPE = 1
# It is the oldest that PyTorch's exporter writes, so the most runtimes read it.
_OPSET = 18
_Axes = Mapping[str, Sequence[int]]


def export(job: BuildJob) -> Path:
    """The case's options are the `examples`, and the `dynamic_axes` and `batch_axes` of each."""
    network = open_network(job.model, torch.device("cpu"), torch.float32)
    given = as_tensors(job.case.options["examples"], torch.float32)
    if not given and not isinstance(network, ExportedNetwork):
        raise InputError(
            f"Exporting {job.model.name} to ONNX needs example inputs. Give the test a dataset=, pass "
            'inputs=, or size one sample with Model(shapes={"x": (3, 224, 224)}).'
        )
    matched = network.matched(list(given)) if given else {}
    examples = {name: given[name] for name in matched}
    axes = {name: job.case.options["dynamic_axes"][name] for name in examples}
    batch_axes = {name: job.case.options["batch_axes"][name] for name in examples}
    if job.model.is_dir():
        # A text that was no example may have any length.
        axes = {name: [0, 1] if each.ndim == 2 else axes[name] for name, each in examples.items()}
    key = {
        "batch_axes": batch_axes,
        "export": _RECIPE,
        "model": digest.sha256_of(Factory(job.model), network, examples)
        if is_factory(job.model)
        else job.model_sha256,
        "inputs": [[name, str(each.dtype), list(each.shape), axes[name]] for name, each in examples.items()],
        "torch": str(torch.__version__),
        "onnxscript": None if isinstance(network.module, torch.jit.ScriptModule) else _onnxscript_version(),
    }
    if job.model.is_dir():
        key["transformers"] = version("transformers")
    return job.cached(key, partial(_write, job.model.name, network, examples, axes, batch_axes)) / _FILE


def _onnxscript_version() -> str:
    try:
        return version("onnxscript")
    except PackageNotFoundError:
        raise Unavailable(
            "Exporting a PyTorch model to ONNX needs onnxscript. Install the extra `torch` of pytest-infer."
        ) from None


class _Flat(torch.nn.Module):
    """A module with its inputs and outputs in a row, under the names that backend torch gives them."""

    def __init__(self, network: Network, names: Sequence[str]) -> None:
        super().__init__()
        self.module = getattr(network.module, "_orig_mod", network.module)
        self._network, self._names = network, names
        self.eval()

    def named(self, *tensors: torch.Tensor) -> Tensors:
        args, kwargs = self._network.arguments(dict(zip(self._names, tensors, strict=True)))
        return named_outputs(self.module(*args, **kwargs))

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.named(*tensors).values())


def _write(
    title: str,
    network: Network,
    examples: Tensors,
    axes: _Axes,
    batch_axes: Mapping[str, int | None],
    folder: Path,
) -> None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            model = _to_onnx(network, examples, axes)
    except (InputError, OSError, MemoryError):
        raise
    except Exception as error:  # The exporters' exceptions share no other base.
        cause = "\n".join(str([*causes(error)][-1]).strip().splitlines()[:12])
        raise InputError(
            f"{title} cannot be exported to ONNX with the dynamic axes {dict(axes)}. Change what PyTorch "
            f"names below, or export it yourself and give that file as the model.\n{cause}"
        ) from None
    _name_layers(model.graph)
    _name_axes(model.graph, batch_axes)
    _drop_annotations(model)
    files.save(model, folder / _FILE)


def _to_onnx(network: Network, examples: Tensors, axes: _Axes) -> onnx.ModelProto:
    inputs, tensors = list(examples), tuple(examples.values())
    if isinstance(network, ExportedNetwork):
        program, structure = network.program, network.program.call_spec.out_spec
        outputs = list(named_outputs(structure.unflatten([torch.empty(0)] * structure.num_leaves)))
        order = {parameter: name for name, parameter in network.matched(inputs).items()} if inputs else {}
        inputs = [order[name] for name in program.graph_signature.user_inputs if name in order]
    else:
        flat = _Flat(network, inputs)
        with torch.no_grad():
            outputs = list(flat.named(*(each.clone() for each in tensors)))
        if isinstance(network.module, torch.jit.ScriptModule):
            return _script_to_onnx(flat, examples, axes, outputs)
        dynamic = tuple(dict.fromkeys(axes[name], torch.export.Dim.DYNAMIC) for name in inputs)
        program = torch.export.export(flat, tensors, dynamic_shapes=(dynamic,), strict=False)

    def exported(names: list[str]) -> onnx.ModelProto:
        options = {"opset_version": _OPSET, "dynamo": True, "verbose": False}
        model: onnx.ModelProto = torch.onnx.export(
            program, input_names=inputs, output_names=names, **options
        ).model_proto
        return model

    model = exported(outputs)
    made = Counter(name for node in model.graph.node for name in node.output)
    if any(made[name] > 1 for name in outputs):
        # The exporter names its values after their operators, such as `embedding`, even if an output is too.
        model = exported([f"output.{name}" for name in outputs])
        _rename(
            model.graph,
            {name: f"inner.{name}" for name in outputs} | {f"output.{name}": name for name in outputs},
        )
    return model


def _rename(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    for value in (*graph.output, *graph.value_info):
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        for side in (node.input, node.output):
            side[:] = [names.get(name, name) for name in side]
        for branch in (each.g for each in node.attribute if each.HasField("g")):
            _rename(branch, names)


def _script_to_onnx(flat: _Flat, examples: Tensors, axes: _Axes, outputs: list[str]) -> onnx.ModelProto:
    """torch.export cannot read TorchScript, so this takes PyTorch's older exporter."""
    tensors = tuple(examples.values())
    with tempfile.TemporaryDirectory() as folder:
        torch.onnx.export(
            torch.jit.trace(flat, tensors, check_trace=False),
            tensors,
            path := str(Path(folder, _FILE)),
            input_names=list(examples),
            output_names=outputs,
            dynamic_axes={name: list(each) for name, each in axes.items()},
            opset_version=_OPSET,
            dynamo=False,
        )
        return onnx.load(path)


def _name_layers(graph: onnx.GraphProto) -> None:
    """The exporter numbers its nodes, so that one edit would rename them all. A module's path stays."""
    counts: Counter[str] = Counter()
    for node in graph.node:
        notes = {entry.key: entry.value for entry in node.metadata_props}
        # The scopes are the enclosing modules, and then the operator.
        scopes = ast.literal_eval(notes.get("pkg.torch.onnx.name_scopes", "[]"))[:-1]
        if not scopes and not node.name.startswith("node_"):
            continue
        path = (scopes[-1] if scopes else "").removeprefix("module.")
        name = node.op_type if path in ("", "module") else f"{path}/{node.op_type}"
        node.name = f"{name}_{counts[name]}" if counts[name] else name
        counts[name] += 1


def _name_axes(graph: onnx.GraphProto, batch_axes: Mapping[str, int | None]) -> None:
    names: dict[str, str] = {}
    for port in graph.input:
        for axis, size in enumerate(port.type.tensor_type.shape.dim):
            if size.dim_param:
                is_batch = axis == batch_axes.get(port.name, 0)
                names.setdefault(size.dim_param, "batch" if is_batch else f"{port.name}_{axis}")
    for port in (*graph.input, *graph.output):
        for size in port.type.tensor_type.shape.dim:
            if size.dim_param in names:
                size.dim_param = names[size.dim_param]
    # These use the exporter's names for axes, and ONNX Runtime's quantiser trips over those of weights.
    del graph.value_info[:]


def _drop_annotations(model: onnx.ModelProto) -> None:
    """They hold stack traces, whose paths and line numbers would make an unchanged model's file differ."""
    for message in _messages(model):
        for field in {"doc_string", "metadata_props"}.intersection(message.DESCRIPTOR.fields_by_name):
            message.ClearField(field)


def _messages(message: Any) -> Iterator[Any]:
    yield message
    for field, value in [] if isinstance(message, onnx.TensorProto) else message.ListFields():
        if field.message_type:
            for each in [value] if hasattr(value, "DESCRIPTOR") else value:
                yield from _messages(each)
