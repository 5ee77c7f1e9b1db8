"""What a result of the other side depends on besides its commit, and whether a change can reach a model."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path, PurePosixPath

from pytest_infer.comparison.revision.untracked import Stamps

# A run's own reports and logs have these suffixes, so such a file counts only if the code names it.
_TEXT_SUFFIXES = (
    "",
    ".txt",
    ".log",
    ".out",
    ".json",
    ".xml",
    ".html",
    ".md",
    ".csv",
    ".pdf",
    ".journal",
    ".lock",
)
_RUNTIME_VARIABLES = re.compile(
    r"(OMP|MKL|KMP|OPENBLAS|ONEDNN|DNNL|CUDA|HIP|ROCR|TORCH|PYTORCH|ORT|TF|HF|LD)_.*|PYTHONPATH"
)
_VOLATILE_VARIABLES = re.compile(r"PYTEST_(XDIST_.*|CURRENT_TEST)|_")
_PROSE_SUFFIXES = (".md", ".rst")


def digest(sources: Sequence[Path], files: Stamps, variables: Mapping[str, str]) -> str:
    """Of the untracked files and the variables that code in these source files may have read."""
    words = _words_in(tuple(sources))
    inputs = {
        name: stamp
        for name, stamp in files.items()
        if (path := PurePosixPath(name)).suffix.lower() not in _TEXT_SUFFIXES
        or not words.isdisjoint(path.parts)
    }
    read = {
        name: value
        for name, value in variables.items()
        if (name in words or _RUNTIME_VARIABLES.fullmatch(name)) and not _VOLATILE_VARIABLES.fullmatch(name)
    }
    return hashlib.sha256(json.dumps([inputs, read], sort_keys=True).encode()).hexdigest()


def can_reach(changed: Iterable[str], used: Iterable[str], checkout: Path) -> bool:
    """False only if no changed file can be part of an engine that has imported the `used` files.

    Native code reads weights unseen, and code can run a script or import late. So any change to something
    other than Python or prose counts, and so does one to a Python file whose name the used code mentions.
    """
    used = set(used)
    words = _words_in(tuple(sorted(checkout / name for name in used)))
    return any(
        path.suffix not in _PROSE_SUFFIXES
        and (path.suffix != ".py" or str(path) in used or path.stem in words)
        for path in map(PurePosixPath, changed)
    )


@cache
def _words_in(sources: tuple[Path, ...]) -> set[str]:
    """The names in these files, both with and without what a dot or a dash joins to them."""
    texts = [
        path.read_bytes().decode(errors="replace")
        for path in sources
        if path.suffix != ".so" and path.is_file()
    ]
    return {word for text in texts for pattern in (r"\w+", r"[\w.-]+") for word in re.findall(pattern, text)}
