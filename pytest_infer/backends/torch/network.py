"""Makes or reads a user's module, and fits named inputs and outputs to its `forward`."""

from __future__ import annotations

import dataclasses
import inspect
import warnings
from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module
from inspect import Parameter
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch

from pytest_infer.backends.protocol import Tensor
from pytest_infer.backends.torch.files import format_of
from pytest_infer.backends.torch.pretrained import open_encoder
from pytest_infer.errors import InputError
from pytest_infer.models.factory import Factory, is_factory
from pytest_infer.models.pretrained import task_of

Tensors = dict[str, torch.Tensor]
Matched = dict[str, str | int]
Arguments = tuple[Sequence[Any], dict[str, Any]]

SEED = 0
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class Network:
    """A module in evaluation mode, with the parameters of its `forward`. Get one from `open_network`."""

    inputs: Sequence[Tensor] | None = None
    """What the model declares of its inputs, if anything."""

    def __init__(self, module: torch.nn.Module, parameters: Sequence[Parameter]) -> None:
        self.module = module
        self._parameters = parameters

    def matched(self, names: Sequence[str]) -> Matched:
        """For each input that `forward` takes, its parameter's name, or its position if it has none."""
        kinds = {each.kind for each in self._parameters}
        plain = [each for each in self._parameters if each.kind not in _VARIADIC]
        known = [each.name for each in plain]
        found: Matched = {name: name for name in known if name in names}
        spare = [name for name in names if name not in found]
        missing = [each.name for each in plain if each.default is each.empty and each.name not in found]
        if not missing and (found or kinds == {Parameter.VAR_KEYWORD}):
            return found | {name: name for name in spare if Parameter.VAR_KEYWORD in kinds}
        if found and len(spare) == len(missing):
            return found | dict(zip(spare, missing, strict=True))
        if not found and len(missing) <= len(names):
            if len(names) <= len(known):
                return dict(zip(names, known, strict=False))
            if Parameter.VAR_POSITIONAL in kinds:
                return {name: position for position, name in enumerate(names)}
        raise InputError(
            f"The model's forward takes ({', '.join(known)}), and the data has {list(names)}. Give an array "
            "for each, under its name or in that order, with dataset=, inputs= or Model(shapes=)."
        )

    def arguments(self, tensors: Tensors, matched: Matched | None = None) -> Arguments:
        matched = matched or self.matched(list(tensors))
        args = [tensors[name] for name, target in matched.items() if isinstance(target, int)]
        kwargs = {target: tensors[name] for name, target in matched.items() if isinstance(target, str)}
        # Hooks of the user's own may expect the leading inputs by position.
        for each in self._parameters:
            if each.kind > Parameter.POSITIONAL_OR_KEYWORD or each.name not in kwargs:
                break
            args.append(kwargs.pop(each.name))
        return args, kwargs


class ExportedNetwork(Network):
    """The program in a `.pt2` file, which takes its arguments exactly as they were exported."""

    def __init__(self, program: Any) -> None:
        self.program = program
        specs = program.graph_signature.input_specs
        self._leaves = [each.arg for each in specs if each.kind.name == "USER_INPUT"]
        self._structure = program.call_spec.in_spec
        names = [leaf.name for leaf in self._leaves if not hasattr(leaf, "value")]
        super().__init__(program.module(), [Parameter(name, Parameter.KEYWORD_ONLY) for name in names])
        # Several inputs that were declared would have to go by name, and could not go by position.
        if len(names) == 1:
            example = next(node for node in program.graph.nodes if node.name == names[0]).meta["val"]
            dtype = "float32" if example.is_floating_point() else str(example.dtype).removeprefix("torch.")
            shape = [size if isinstance(size, int) else None for size in example.shape]
            self.inputs = [Tensor(names[0], dtype, shape)]

    def arguments(self, tensors: Tensors, matched: Matched | None = None) -> Arguments:
        named = super().arguments(tensors, matched)[1]
        leaves = [leaf.value if hasattr(leaf, "value") else named[leaf.name] for leaf in self._leaves]
        args, kwargs = self._structure.unflatten(leaves)
        return args, kwargs


def open_network(source: Path, device: torch.device, dtype: torch.dtype) -> Network:
    if is_factory(source):
        network = _network_of(_made_by(Factory(source)))
    elif task := task_of(source):
        network = _network_of(open_encoder(source, task))
    elif format_of(source) == "torchscript":
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            network = _network_of(torch.jit.load(source, map_location=device))
    else:
        from torch.export.passes import move_to_device_pass

        with source.open("rb") as file:
            network = ExportedNetwork(move_to_device_pass(torch.export.load(file), device))
    # `to(dtype)` would also drop the imaginary part of complex buffers, and TorchScript hides `bfloat16`.
    cast = {torch.float32: "float", torch.bfloat16: "bfloat16", torch.float16: "half"}[dtype]
    getattr(torch.nn.Module, cast)(network.module).to(device)
    return network


def _made_by(factory: Factory) -> torch.nn.Module:
    # A file may make its module while it is imported, which happens only on a process's first load.
    torch.manual_seed(SEED)
    module = import_module(factory.module)
    try:
        make = attrgetter(factory.qualname)(module)
    except AttributeError:
        raise InputError(
            f"The engine's process imports {factory.module} from {module.__file__}, which has no "
            f"{factory.qualname}. Define it there, or move it to a module with a name of its own."
        ) from None
    try:
        inspect.signature(make).bind()
    except TypeError as error:
        raise InputError(
            f"The model {factory} is called with no arguments, and is {error}. Write "
            f"`def build(): return {factory.qualname}(...)`, and give model=build."
        ) from None
    torch.manual_seed(SEED)
    made = make()
    if not isinstance(made, torch.nn.Module):
        raise InputError(
            f"The model {factory} returned {type(made).__name__}. Return an nn.Module, or use a .py model."
        )
    return made


def _network_of(module: torch.nn.Module) -> Network:
    module.eval()
    # torch.compile wraps a module in one that takes any arguments.
    forward = getattr(module, "_orig_mod", module).forward
    if not hasattr(forward, "schema"):
        return Network(module, list(inspect.signature(forward).parameters.values()))
    kind = Parameter.POSITIONAL_OR_KEYWORD
    return Network(
        module,
        [
            Parameter(each.name, kind, default=None if each.has_default_value() else Parameter.empty)
            for each in forward.schema.arguments[1:]
        ],
    )


def named_outputs(result: object) -> Tensors:
    """The tensors in what `forward` returned. Anything else in it, such as None or a cache, is left out."""
    outputs = dict(_tensors_in(result, ""))
    if not outputs:
        raise InputError(
            f"The model returned {type(result).__name__}, which holds no tensor. Return a tensor, or a tuple "
            "or dict of them."
        )
    return outputs


def _tensors_in(value: Any, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield name or "output", value
        return
    items: Any = ()
    if isinstance(value, Mapping):
        items = value.items()
    elif hasattr(value, "_asdict"):
        items = value._asdict().items()
    elif dataclasses.is_dataclass(value):
        items = [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    elif isinstance(value, tuple | list):
        items = [(index if name else f"output_{index}", item) for index, item in enumerate(value)]
    for key, item in items:
        yield from _tensors_in(item, f"{name}.{key}" if name else str(key))
