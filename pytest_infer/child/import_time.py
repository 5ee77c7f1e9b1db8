"""Times the imports that a model's own code makes, which a process pays for only once."""

from __future__ import annotations

import builtins
import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter_ns
from typing import Any


@contextmanager
def imports_timed(waited_ns: Callable[[], int] | None) -> Iterator[list[int]]:
    """Gives a list that gains the ns of each import, less what `waited_ns` says that other processes took.

    Only the outermost import of a chain goes through this code, so a large package loads as it always does.
    With no `waited_ns`, nothing is timed.
    """
    spent_ns: list[int] = []
    if waited_ns is None:
        yield spent_ns
        return
    originals: dict[tuple[Any, str], Any] = {
        (builtins, "__import__"): builtins.__import__,
        (importlib, "import_module"): importlib.import_module,
    }
    is_on = True

    def install(functions: dict[tuple[Any, str], Any]) -> None:
        for (owner, name), function in functions.items():
            setattr(owner, name, function)

    def timed(original: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*arguments: Any, **named: Any) -> Any:
            nonlocal is_on
            # The model may have kept this function, or may import on another thread.
            if not is_on:
                return original(*arguments, **named)
            is_on, before_ns, start_ns = False, waited_ns(), perf_counter_ns()
            install(originals)
            try:
                return original(*arguments, **named)
            finally:
                spent_ns.append(max(0, perf_counter_ns() - start_ns - (waited_ns() - before_ns)))
                if wrappers:
                    is_on = True
                    install(wrappers)

        return wrapper

    wrappers = {place: timed(original) for place, original in originals.items()}
    install(wrappers)
    try:
        yield spent_ns
    finally:
        is_on = False
        wrappers.clear()
        install(originals)
