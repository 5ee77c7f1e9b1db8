"""Keeps a run's report files truthful from its start, in case it is killed before it can write them."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from pytest_infer.errors import InputError
from pytest_infer.reports import files
from pytest_infer.results import journal
from pytest_infer.results.run import Origin, Run
from pytest_infer.results.schema import Result
from pytest_infer.storage import atomic


class PendingReports:
    """The reports of a run that is under way. Each says so, and has a journal of the finished results.

    Only `finish` raises if a file cannot be written, since a full disk is no reason to stop measuring.
    """

    def __init__(self, paths: Sequence[Path]) -> None:
        # A test may change the working folder.
        self._paths = list(dict.fromkeys(path.absolute() for path in paths))
        self._journals: list[Path] = []
        self._earlier: dict[Path, tuple[bytes, os.stat_result] | None] = {}

    def start(self, machine: Mapping[str, str], origin: Origin) -> None:
        for path in self._paths:
            rows = journal.beside(path)
            reason = (
                "pytest is still running, or was killed. To recover the results that finished, give "
                f"the file {rows.name} beside this report to pytest-infer show or pytest-infer report."
            )
            # The journal comes first, so that this report is never read with an earlier run's journal.
            with suppress(OSError):
                self._remember(rows)
                atomic.write_text(rows, journal.first_line(machine, origin))
                self._journals.append(rows)
            with suppress(OSError, InputError):
                self._remember(path)
                files.write(path, Run([], machine, incomplete=reason, origin=origin))

    def _remember(self, path: Path) -> None:
        self._earlier[path] = (path.read_bytes(), path.stat()) if path.exists() else None

    def add(self, result: Result, limits: Mapping[str, bool]) -> None:
        line = journal.line_for(result, limits)
        for path in list(self._journals):
            try:
                with path.open("a", encoding="ascii") as file:
                    file.write(line)
            except OSError:
                # Only a journal's last line may be torn.
                self._journals.remove(path)

    def finish(self, path: Path, run: Run) -> None:
        """Writes one report, and then removes its journal."""
        files.write(path, run)
        with suppress(OSError):
            journal.beside(path).unlink()

    def undo(self) -> None:
        """Puts back the files that `start` replaced."""
        for path, earlier in self._earlier.items():
            with suppress(OSError):
                if earlier is None:
                    path.resolve().unlink()
                else:
                    content, status = earlier
                    atomic.write_bytes(path, content)
                    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
