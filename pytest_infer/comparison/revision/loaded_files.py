"""Which files make up the model that one side of a case ran."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import filterfalse
from pathlib import Path
from typing import Any

from pytest_infer.child import file_log
from pytest_infer.comparison.revision import isolation
from pytest_infer.comparison.revision.file_watch import is_weights
from pytest_infer.comparison.revision.startup import _infer_script_reads
from pytest_infer.engine.runner import Runner
from pytest_infer.errors import InputError
from pytest_infer.models import model_files
from pytest_infer.models.model import is_python_file
from pytest_infer.models.service import ServiceAddress, is_service

SAMPLE = re.compile(r".*\.(jpe?g|png|bmp|webp|tiff?|wav|flac|mp3|ogg|mp4)", re.IGNORECASE)
# Arrays and archives may be weights or samples.
_ARRAYS = (
    ".npy",
    ".npz",
    ".pkl",
    ".pickle",
    ".bin",
    ".msgpack",
    ".zip",
    ".tar",
    ".tar.gz",
    ".tgz",
    ".tar.xz",
)
# A build writes a version file, and a hub keeps each file under its digest, in a folder of this name.
_NO_MODEL = re.compile(r".*/(_?_?version_?_?\.py|\.env(\.\w+)?|[^/]+\.(egg|dist)-info/.*|models--[^/]+/.*)")


def of_other_side(runner: Runner | None, originals: Iterable[str] = ()) -> dict[str, Any]:
    """What the other side's pytest has loaded so far, with the files of its present case.

    `originals` are the files that the case's model is a copy of.
    """
    folders = isolation.guarded_folders(os.environ)
    kept = (*folders["own"], *folders["caches"])
    written = set(file_log.written())
    by_scripts = _without_samples(runner, filterfalse(file_log.is_installed, _infer_script_reads.read()))
    found = {
        "named": list(originals) or (named(runner) if runner else []),
        "engine": of_engine(runner) if runner else [],
        "test": _without_samples(runner, {*file_log.read(), *by_scripts} - written),
    }
    read = {file for files in found.values() for file in files}
    return {
        **found,
        "scripts": by_scripts,
        "is_code": bool(
            runner and runner.has_model and (is_python_file(runner.spec.source) or runner.spec.model.pipeline)
        ),
        "written": [file for file in written if not any(map(Path(file).resolve().is_relative_to, kept))],
        "outside": sorted(file for file in read - written if _may_change(file, kept)),
    }


def _may_change(file: str, kept: Iterable[Path]) -> bool:
    """True for a file of the user's. Those of the commit and of a cache stay as they are."""
    real = Path(file).resolve()
    return not (real.is_dir() or any(map(real.is_relative_to, kept)))


def named(runner: Runner) -> list[str]:
    """The files that `model=` names, with their external data. A hub model or an address has none."""
    if not runner.has_model or not isinstance(source := runner.spec.source, Path):
        return []
    files = [source]
    with suppress(InputError, OSError):
        files = model_files.files_of(source)
    if source.suffix.lower() == ".xml":
        files.append(source.with_suffix(".bin"))
    return [str(file.absolute()) for file in files if file.is_file()]


def of_engine(runner: Runner) -> list[str]:
    """What the case's engine imported, opened or mapped, and the files in its options or its command."""
    options = runner.spec.options.values() if runner.has_model else ()
    paths = (str(value) for value in options if isinstance(value, str | Path) and os.path.isfile(value))  # noqa: PTH113
    source = runner.spec.source if runner.has_model else ""
    given = ServiceAddress.parse(source).named_files() if is_service(source) else []
    return _without_samples(runner, {*runner.loaded_files, *map(os.path.abspath, (*paths, *given))})


def weights_among(runner: Runner, opened: Iterable[str]) -> list[str]:
    """Those of the files that a test has opened which may be weights, as for an export in a fixture."""
    # Where code makes the samples, they may have come from any file of arrays.
    arrays = _ARRAYS if runner.dataset is None or runner.dataset._paths else ()
    return _without_samples(runner, {file for file in opened if is_weights(file) or file.endswith(arrays)})


def real_files(files: Iterable[str]) -> set[Path]:
    """The files that exist and can be part of a model, with their links resolved."""
    real = (os.path.realpath(file) for file in files)
    return {
        Path(file)
        for file in real
        if os.path.isfile(file) and not (file_log.is_installed(file) or _NO_MODEL.fullmatch(file))  # noqa: PTH113
    }


def _without_samples(runner: Runner | None, files: Iterable[str]) -> list[str]:
    # The log of a pytest also has what its earlier tests read.
    datasets = set(runner.session.dataset_paths if runner else ())
    datasets.update(runner.dataset._paths if runner and runner.dataset else ())
    return sorted(
        file
        for file in files
        if not SAMPLE.fullmatch(file) and not any(map(Path(file).resolve().is_relative_to, datasets))
    )
