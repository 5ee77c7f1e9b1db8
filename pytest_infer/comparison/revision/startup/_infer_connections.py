"""Logs where a Python process of the other revision connects to. `sitecustomize` installs it.

It must work in any interpreter, so it imports only the standard library.
"""

from __future__ import annotations

import json
import os
import sys
from contextlib import suppress
from typing import Any

VARIABLE = "PYTEST_INFER_CONNECTIONS"
_SOCK_STREAM = 1


def install() -> None:
    """Has each address appended to the file that `VARIABLE` names, as a line of JSON."""
    if not (log := os.environ.get(VARIABLE)):
        return

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "socket.connect" and arguments[0].type == _SOCK_STREAM:
            # The user's code must not fail for a log, which a daemon may outlive.
            with suppress(OSError, TypeError, ValueError), open(log, "a", encoding="ascii") as file:  # noqa: PTH123
                file.write(json.dumps(_fields(arguments[1])) + "\n")

    sys.addaudithook(audit)


def _fields(address: Any) -> list[object]:
    if isinstance(address, tuple):
        return [os.fsdecode(address[0]), int(address[1])]
    path = os.fsdecode(address)
    # Linux shows a name that is in no folder with this sign.
    return ["@" + path[1:] if path.startswith("\0") else os.path.abspath(path)]  # noqa: PTH100
