"""Runs a module through torch.compile, and fails where that would fall back to eager mode."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any
from weakref import WeakSet

import torch

from pytest_infer.errors import EngineError, InputError

_LIVE: WeakSet[CompiledModule] = WeakSet()


class CompiledModule:
    """Is called as the module is. It compiles on its first call, and again for a new shape."""

    def __init__(self, module: torch.nn.Module, arguments: Mapping[str, Any]) -> None:
        from torch._dynamo import config, exc

        if not _LIVE:
            # The shapes of an earlier load would make this one's code dynamic, and slower.
            torch.compiler.reset()
        _LIVE.add(self)
        config.suppress_errors = False
        config.fail_on_recompile_limit_hit = True
        self._graph_break = exc.Unsupported

        def forward(*args: Any, **kwargs: Any) -> tuple[Any, bool]:
            return module(*args, **kwargs), torch.compiler.is_compiling()

        try:
            self._forward = torch.compile(forward, **arguments)
        except RuntimeError as error:
            raise InputError(f"torch.compile refuses the options {dict(arguments)}: {error}") from None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            result, was_compiled = self._forward(*args, **kwargs)
        except self._graph_break as error:
            raise EngineError(
                "torch.compile cannot trace the whole model, so a part would run in eager mode. Change that "
                f"part, or accept it with the option compile.fullgraph=false.\n{error}"
            ) from None
        if not was_compiled:
            raise EngineError(
                "The option compile is set, and the model ran in eager mode. Check that nothing switches "
                "torch.compile off, such as TORCHDYNAMO_DISABLE or torch.compiler.set_stance."
            )
        return result
