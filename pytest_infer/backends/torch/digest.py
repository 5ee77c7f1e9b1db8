"""Digests what a callable's module computes, which is the key of its export in the cache."""

from __future__ import annotations

import hashlib
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map

from pytest_infer.backends.torch.network import Network, Tensors
from pytest_infer.models.factory import Factory


class _Trace(torch.overrides.TorchFunctionMode):
    """Digests each operation of a call, with its settings and its constants, wherever they came from.

    A setting may come from a file of YAML or from a variable, which no digest of the code would see.
    """

    def __init__(self, inputs: Tensors) -> None:
        super().__init__()
        self.digest = hashlib.sha256()
        # The tensors are held, so that no id is used twice.
        self._known = {id(each): (number, each) for number, each in enumerate(inputs.values())}

    def add(self, value: Any) -> Any:
        """What stands for a value in the digest. A tensor that no operation made is digested in full."""
        if isinstance(value, np.ndarray):
            return value.shape, value.dtype, hashlib.sha256(value.tobytes()).hexdigest()
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in self._known:
            self._known[id(value)] = len(self._known), value
            self.digest.update(repr((value.dtype, value.shape)).encode())
            dense = value.detach().to_dense().reshape(-1).clone(memory_format=torch.contiguous_format)
            self.digest.update(dense.view(torch.uint8).numpy())
        return "tensor", self._known[id(value)][0]

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.digest.update(repr((function.__name__, tree_map(self.add, (args, kwargs)))).encode())
        result = function(*args, **(kwargs or {}))
        for each in tree_leaves(result):
            if isinstance(each, torch.Tensor):
                self._known.setdefault(id(each), (len(self._known), each))
        return result


def sha256_of(factory: Factory, network: Network, examples: Tensors) -> str:
    """It follows the weights, the operations and the user's code, and not the examples' values."""
    inputs = {name: each.clone() for name, each in examples.items()}
    (args, kwargs), module = network.arguments(inputs), network.module
    trace = _Trace(inputs)
    with torch.no_grad(), trace:
        module(*args, **kwargs)
    weights = [
        (name, trace.add(each)) for name, each in (*module.named_parameters(), *module.named_buffers())
    ]
    trace.digest.update(repr((weights, [name for name, _ in module.named_modules()])).encode())
    # One call cannot show how the code treats other shapes.
    classes = {type(each).__module__ for each in module.modules()}
    for name, file in _users_code({each.partition(".")[0] for each in (factory.module, *classes)}):
        trace.digest.update(name.encode() + hashlib.sha256(file.read_bytes()).digest())
    return trace.digest.hexdigest()


def _users_code(packages: set[str]) -> list[tuple[str, Path]]:
    """The imported modules that belong to one of these packages, or to no installed one."""
    installed = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    found = []
    for name, module in sorted(sys.modules.items()):
        package, file = name.partition(".")[0], getattr(module, "__dict__", {}).get("__file__")
        if package in ("torch", "pytest_infer", "__main__") or not isinstance(file, str):
            continue
        is_installed = file.startswith(installed) or "-packages" in file
        if (package in packages or not is_installed) and Path(file).is_file():
            found.append((name, Path(file)))
    return found
