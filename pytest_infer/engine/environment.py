"""Where one side of a comparison runs."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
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

    @property
    def executable(self) -> str:
        return self.python or sys.executable

    def variables(self, threads: int) -> dict[str, str]:
        # PYTHONPATH and PYTHONHOME would hand another interpreter this one's runtime.
        withheld = {"PYTEST_CURRENT_TEST", *(("PYTHONPATH", "PYTHONHOME") if self.python else ())}
        inherited = {name: value for name, value in os.environ.items() if name not in withheld}
        return inherited | dict.fromkeys(_THREAD_VARIABLES, str(threads)) | NO_TELEMETRY

    def import_paths(self, backend_address: str) -> list[str]:
        """pytest's own paths. Another interpreter gets only the one that holds a user's backend."""
        if self.python is None:
            return [str(path) for path in sys.path]
        package = backend_address.partition(":")[0].partition(".")[0]
        file = Path(import_module(package).__file__ or "")
        folder = file.parents[1] if file.stem == "__init__" else file.parent
        return [] if package == "pytest_infer" or folder.name.endswith("-packages") else [str(folder)]
