"""Logs the files that a script reads, if a test of the other revision has started it, as for an export.

`sitecustomize` installs it, so it must work in any interpreter.
"""

from __future__ import annotations

import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

VARIABLE = "PYTEST_INFER_SCRIPT_READS"


def install() -> None:
    """Has each path appended to the file that `VARIABLE` names, as a line of JSON."""
    log, seen = os.environ.get(VARIABLE), set()

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        # The plugin's own processes keep their own logs.
        if event != "open" or arguments[2] & os.O_WRONLY or "pytest_infer.child" in sys.modules:
            return
        with suppress(OSError, TypeError, ValueError):
            file = os.path.abspath(os.fsdecode(arguments[0]))  # noqa: PTH100 - It must not follow links.
            if log and file not in seen and not file.endswith((".py", ".pyc")):
                seen.add(file)
                with Path(log).open("a", encoding="ascii") as lines:
                    lines.write(json.dumps(file) + "\n")

    if log:
        sys.addaudithook(audit)


def read() -> set[str]:
    with suppress(FileNotFoundError):
        return set(map(json.loads, Path(os.environ[VARIABLE]).read_bytes().split(b"\n")[:-1]))
    return set()
