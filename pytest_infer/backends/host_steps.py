"""Marks the steps of a build that stay on pytest's machine when the engine runs on a board.

A board has only numpy and its runtime, so it can neither quantise a model nor rewrite an ONNX file.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any, TypeVar, cast

from pytest_infer.backends.protocol import BuildJob
from pytest_infer.errors import EngineError

_Step = TypeVar("_Step", bound=Callable[..., Any])
_steps: dict[str, Callable[..., Any]] = {}


def on_host(step: _Step) -> _Step:
    """The step takes the job and JSON values. It returns a JSON value, or a path, whose files are sent."""
    name = f"{step.__module__}:{step.__name__}"
    _steps[name] = step

    @wraps(step)
    def wherever_it_can_run(job: BuildJob, *arguments: object) -> Any:
        # These are no members of the public protocol.
        if getattr(job, "on_board", False):
            return cast(Any, job).ask_host(name, arguments)
        return step(job, *arguments)

    return cast(_Step, wherever_it_can_run)


def find(name: str) -> Callable[..., Any]:
    """A board may ask for a marked step, and for nothing else."""
    if name.startswith("pytest_infer.backends."):
        import_module(name.partition(":")[0])
    if name not in _steps:
        raise EngineError(f"The board asked for {name}, which is no step of a build.")
    return _steps[name]
