"""Chooses the files that may be on a board only while the run lasts, such as a `.env` that git ignores."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from pytest_infer.engine.boards.needed_files import with_weights

_WEIGHTS = re.compile(
    r"\.(onnx|ort|tflite|pb|pt2?|pth|ckpt|safetensors|gguf|bin|np[yz]|h5|hdf5|keras|msgpack|joblib|pkl"
    r"|engine|plan|trt|weights|params|pdiparams|data-\d+-of-\d+)",
    re.IGNORECASE,
)


def among(files: Sequence[Path]) -> set[Path]:
    """Those of a model's files that are neither weights nor tracked by git."""
    weights = {each for file in files if _WEIGHTS.fullmatch(file.suffix) for each in with_weights(file)}
    return {file for file in files if file not in weights and not _is_tracked(file.resolve())}


def _is_tracked(file: Path) -> bool:
    """Outside a repository, only code is taken to be."""
    names = _tracked_in(file.parent)
    return file.suffix == ".py" if names is None else file.name in names


@cache
def _tracked_in(folder: Path) -> set[str] | None:
    """The names of the folder's own tracked files, or None if git knows no repository there."""
    # A git hook sets variables that name its own repository.
    variables = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    command = ["git", "-C", str(folder), "ls-files", "-z", "--", ":(glob)*"]
    try:
        done = subprocess.run(command, env=variables, stdin=subprocess.DEVNULL, capture_output=True)
    except OSError:
        return None
    return None if done.returncode else set(os.fsdecode(done.stdout).split("\0"))
