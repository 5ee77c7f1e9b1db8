"""Watches the untracked files for what an audit hook cannot see: native code, and other programs."""

from __future__ import annotations

import os
import re
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from pytest_infer.comparison.revision.untracked import TOOLS, Untracked

_WEIGHTS = re.compile(
    r"onnx|ort|tflite|pb|pt[2h]?|ckpt|safetensors|gguf|ggml|h5|keras|engine|plan|trt|weights|params"
    r"|pdiparams|caffemodel|cbm|ubj|joblib|data-\d+-of-\d+"
)
# Weights lie near the top, and not among a dataset's samples. These bounds keep those from costing time.
_MAX_FOLDERS, _MAX_ENTRIES_A_FOLDER = 1000, 200


def is_weights(file: str) -> bool:
    """True if the name shows that a file holds a model. OpenVINO's `.bin` has its `.xml` beside it."""
    stem, dot, suffix = file.rpartition("/")[2].lower().rpartition(".")
    if suffix == "bin":
        return "model" in stem or os.access(file[:-3] + "xml", os.F_OK)
    return bool(dot and _WEIGHTS.fullmatch(suffix))


class FileWatch:
    """Tells which untracked weights any process has opened, and which untracked files it has written.

    It uses inotify, so on other systems than Linux it sees nothing.
    """

    def __init__(self, untracked: Untracked) -> None:
        self._tree = untracked.tree
        self._names: dict[int, str] = {}
        self._inotify = None
        if sys.platform != "linux" or not untracked.entries:
            return
        from inotify_simple import INotify, flags

        # A user may have used up the system's watches.
        with suppress(OSError):
            self._inotify = INotify(nonblocking=True)
            for name, is_folder in _watched(untracked):
                with suppress(FileNotFoundError, PermissionError):
                    events = flags.CLOSE_WRITE | flags.MOVED_TO if is_folder else flags.OPEN
                    self._names[self._inotify.add_watch(self._tree / name, events)] = name

    def take(self) -> tuple[set[str], set[str]]:
        """The paths of the weights opened, and the names of the files written, since the last call."""
        opened, written = set(), set()
        for event in self._inotify.read(timeout=0) if self._inotify else ():
            if (name := self._names.get(event.wd)) is None:
                continue
            if event.name:
                written.add(Path(name, event.name).as_posix())
            elif is_weights(path := str(self._tree / name)):
                opened.add(path)
        return opened, written

    def close(self) -> None:
        if inotify := self._inotify:
            self._inotify = None
            inotify.close()


def _watched(untracked: Untracked) -> Iterator[tuple[str, bool]]:
    """Each file of weights, and each folder that has untracked files. True marks a folder."""
    tree = untracked.tree
    homes = sorted({name.rpartition("/")[0] or "." for name in untracked.entries})
    yield from ((name, True) for name in homes[:_MAX_FOLDERS])
    yield from ((name, False) for name in untracked.entries if is_weights(f"{tree}/{name}"))
    folders = deque(untracked.folders)
    for _ in range(_MAX_FOLDERS):
        if not folders:
            return
        yield (folder := folders.popleft()), True
        with suppress(OSError), os.scandir(tree / folder) as entries:
            for entry in islice(entries, _MAX_ENTRIES_A_FOLDER):
                if entry.is_dir() and not TOOLS.fullmatch(entry.name):
                    folders.append(f"{folder}/{entry.name}")
                elif is_weights(entry.path):
                    yield f"{folder}/{entry.name}", False
