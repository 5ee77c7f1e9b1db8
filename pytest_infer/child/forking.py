"""Gives one load a process of its own, without the seconds that it takes to import a framework again.

The fork takes over the socket while its parent waits, so pytest still talks to one process group.
"""

from __future__ import annotations

import gc
import os
import runpy
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import import_module, invalidate_caches

from pytest_infer.child import linux

# Importing these starts no thread, so a fork can use them. TensorFlow and JAX make no such promise.
_SAFE_TO_PRELOAD = ("torch", "onnxruntime")
# A model that exits by itself is unlikely to choose this status.
_UNLOADED = 119


def fork(preload: Sequence[str]) -> bool:
    """Returns True in the fork, and False in the parent once the fork has ended in good order."""
    for name in set(preload) & set(_SAFE_TO_PRELOAD):
        with suppress(ImportError):
            import_module(name)
    # A collection would touch every object, and so make the fork copy the pages that it shares.
    gc.freeze()
    parent = os.getpid()
    if (pid := os.fork()) == 0:
        linux.end_with_parent(parent)
        return True
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if status == _UNLOADED:
        return False
    # pytest watches this process, so it has to end as the fork did.
    if status < 0:
        with suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(parent, -status)
    os._exit(status)


def enter(variables: Mapping[str, str], import_paths: Sequence[str], folder: str, startup: str) -> None:
    """Makes the fork what a process that had started in another revision's environment would be."""
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(folder)
    sys.path[:] = import_paths
    invalidate_caches()
    runpy.run_path(startup)


def leave() -> None:
    os._exit(_UNLOADED)
