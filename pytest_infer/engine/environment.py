"""Where one side of a comparison runs."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import sysconfig
from collections import Counter
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
NO_TELEMETRY = {
    "ORT_DISABLE_TELEMETRY": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
}


@dataclass(frozen=True)
class Environment:
    """The interpreter, import paths and variables of an engine's process.

    `Environment()` is pytest's own, as it stands when the process starts.
    """

    python: str | None = None
    """Another interpreter than pytest's."""
    fixed_variables: tuple[tuple[str, str], ...] | None = None
    """All the variables of another revision. These and the next three replace what pytest has."""
    fixed_paths: tuple[str, ...] | None = None
    folder: str | None = None
    startup: str | None = None
    """The file that Python runs first under those variables. A fork has to be told to run it."""
    forkable: bool = True
    """False if its variables could change how a runtime starts, so that it needs a process of its own."""

    @property
    def executable(self) -> str:
        return self.python or sys.executable

    def variables(self, threads: int) -> dict[str, str]:
        # PYTHONPATH and PYTHONHOME would hand another interpreter this one's runtime.
        withheld = {"PYTEST_CURRENT_TEST", *(("PYTHONPATH", "PYTHONHOME") if self.python else ())}
        inherited = {name: value for name, value in os.environ.items() if name not in withheld}
        inherited = inherited if self.fixed_variables is None else dict(self.fixed_variables)
        return inherited | dict.fromkeys(_THREAD_VARIABLES, str(threads)) | NO_TELEMETRY

    def import_paths(self) -> list[str]:
        """What comes before the interpreter's own paths, in the order that the test has them.

        Another interpreter gets only the project's paths, since it has a runtime of its own.
        """
        if self.fixed_paths is not None:
            return list(self.fixed_paths)
        return list(dict.fromkeys(_project_paths() if self.python else map(str, sys.path)))

    def project_paths(self) -> list[Path]:
        """The import paths that hold the project's own code, an editable install's too."""
        paths = (Path(path).absolute() for path in self.import_paths())
        return [path for path in paths if path.is_dir() and not _belongs_to_interpreter(path.resolve())]

    def for_a_fork(self, threads: int) -> dict[str, object] | None:
        """What a fork of an ordinary process of this interpreter must take on."""
        if self.startup is None:
            return None
        variables, paths = self.variables(threads), self.import_paths()
        return {"variables": variables, "import_paths": paths, "folder": self.folder, "startup": self.startup}

    def backend_paths(self, backend_address: str) -> list[str]:
        """The folder of a user's backend, which another interpreter searches last, wherever it came from."""
        if self.python is None or self.fixed_paths is not None:
            return []
        package = backend_address.partition(":")[0].partition(".")[0]
        file = Path(import_module(package).__file__ or "")
        folder = file.parents[1] if file.stem == "__init__" else file.parent
        return [] if package == "pytest_infer" or folder.name.endswith("-packages") else [str(folder)]


def _project_paths() -> list[str]:
    """What pytest and the tests added to sys.path: `pythonpath`, and the folders of conftests and tests."""
    # A folder that is both on PYTHONPATH and added by pytest is in sys.path twice, and stays once.
    added = Counter(map(str, sys.path)) - Counter(_startup_paths())
    return [path for path in added if not _belongs_to_interpreter(Path(path).resolve())]


@cache
def _startup_paths() -> list[str]:
    """The paths that this interpreter starts with, from its installation, `.pth` files and PYTHONPATH."""
    # A project's json.py must not be found, so the working folder is dropped before the import.
    code = (
        "import sys; sys.path[:] = filter(None, sys.path); import json; print(); print(json.dumps(sys.path))"
    )
    done = subprocess.run(
        [sys.executable, "-c", code], stdin=subprocess.DEVNULL, capture_output=True, check=True
    )
    return list(json.loads(done.stdout.splitlines()[-1]))


def _belongs_to_interpreter(path: Path) -> bool:
    standard, scripts = (Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "scripts"))
    installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return installed or path == scripts or path.is_relative_to(standard)
