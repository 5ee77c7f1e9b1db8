"""A function or class that makes a PyTorch module, named so that another process can import it."""

from __future__ import annotations

import re
import sys
from contextlib import suppress
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import Any

from pytest_infer.errors import InputError

_MODULE = "torch.nn.modules.module.Module"
_ADDRESS = re.compile(r"[^/\\:]+:[\w.]+")


class Factory(str):
    """The `module:qualname` of a callable that returns an nn.Module. Get one from `Factory.of`.

    It names no folder, so it means the code of whichever checkout a process has on its `sys.path`.
    """

    @classmethod
    def of(cls, value: object) -> Factory:
        if any(f"{kind.__module__}.{kind.__name__}" == _MODULE for kind in type(value).__mro__):
            name = type(value).__name__
            raise InputError(
                f"A model cannot be an instance of {name}, since the engine's own process must make it. "
                f"Write `def build(): return {name}(...)` at the top level of a file, and give model=build."
            )
        owner = getattr(value, "__self__", None)
        module, name = getattr(value, "__module__", ""), getattr(value, "__qualname__", "")
        if isinstance(owner, type):
            # An inherited class method has its base's name, and makes its subclass.
            module, name = owner.__module__, f"{owner.__qualname__}.{name.rpartition('.')[2]}"
        with suppress(KeyError, AttributeError):
            if module != "__main__" and attrgetter(name)(sys.modules[module]) == value:
                return cls(f"{module}:{name}")
        raise InputError(
            f"The model {name or type(value).__name__} cannot be imported by its name, as a lambda, a local "
            "function or a partial cannot, and the engine's own process must import it. Write "
            "`def build(): return ...` at the top level of a test file or module, and give model=build."
        )

    @property
    def module(self) -> str:
        return self.partition(":")[0]

    @property
    def qualname(self) -> str:
        return self.partition(":")[2]

    def imported(self, role: str) -> Any:
        """The callable itself, in the engine's process. `role` says what it is, as in "the pipeline"."""
        try:
            return attrgetter(self.qualname)(import_module(self.module))
        except (ImportError, AttributeError) as error:
            raise InputError(
                f"The engine's process cannot import {role} {self}: {error}. Put it in a module of its own, "
                "which is not named like one of Python's, and imports only what the engine's machine has."
            ) from None

    def import_root(self) -> str | None:
        """The folder that `sys.path` needs in order to find the module that this process has imported."""
        file = getattr(sys.modules.get(self.module), "__file__", None)
        if file is None:
            return None
        depth = self.module.count(".") + (Path(file).stem == "__init__")
        return str(Path(file).parents[depth])


def is_factory(path: Path | str) -> bool:
    """True for a `Factory`, also as the path of a build. A file's path is absolute there, so it is none."""
    return _ADDRESS.fullmatch(str(path)) is not None
