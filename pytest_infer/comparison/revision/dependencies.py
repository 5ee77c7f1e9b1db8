"""What a cached result of the other side depends on besides its commit: other files, and variables."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path

_RUNTIME_VARIABLES = re.compile(
    r"(OMP|MKL|KMP|OPENBLAS|ONEDNN|DNNL|CUDA|HIP|ROCR|TORCH|PYTORCH|ORT|TF|HF|LD)_.*|PYTHONPATH"
)
_VOLATILE_VARIABLES = re.compile(r"PYTEST_(XDIST_.*|CURRENT_TEST)|_")


def stamp(file: str) -> tuple[int, ...]:
    """What changes when a file is written or replaced. It is empty for a file that does not exist."""
    try:
        status = os.stat(file)  # noqa: PTH116
    except (OSError, ValueError):
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ino


def digest(sources: Sequence[Path], files: Iterable[str], variables: Mapping[str, str]) -> str:
    """Of the files that the other side read, and the variables that a runtime or its sources may read."""
    words = _words_in(tuple(sources))
    read = {
        name: value
        for name, value in variables.items()
        if (name in words or _RUNTIME_VARIABLES.fullmatch(name)) and not _VOLATILE_VARIABLES.fullmatch(name)
    }
    return hashlib.sha256(json.dumps([list(map(stamp, files)), read], sort_keys=True).encode()).hexdigest()


@cache
def _words_in(sources: tuple[Path, ...]) -> set[str]:
    texts = (path.read_bytes() for path in sources if path.suffix != ".so" and path.is_file())
    return {word.decode() for text in texts for word in re.findall(rb"\w+", text)}
