"""The cache of what the other side's pytest has answered."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from pytest_infer.child.server import Message
from pytest_infer.comparison.revision import dependencies, recording
from pytest_infer.engine.session import Session
from pytest_infer.models.service import is_service
from pytest_infer.storage import atomic, frames, full_disk


@dataclass(frozen=True, kw_only=True)
class Records:
    """Keeps records in `folder`. One serves until a file or one of the `variables` that it read changes."""

    session: Session
    folder: Path
    tree: Path
    checkout: Path
    variables: Mapping[str, str]

    def get(
        self, key: object, make: Callable[[], Message], options: Mapping[str, Any], *, afresh: bool
    ) -> Message:
        """The record for a key of JSON values. The candidate's `options` give the secrets that it lacks.

        One that an earlier run made has `is_cached`.
        """
        self.folder.mkdir(exist_ok=True)
        file = self.folder / hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:32]
        # Another worker that needs the same record waits for this one's.
        with FileLock(file.with_suffix(".lock")):
            if not afresh and (record := self._read(file, options)):
                return record
            record = make()
            # A failure may have been an accident, so it is tried again next time. So is a service, whose
            # command may hold a key.
            paths = (side["path"] for side in record.get("timed", {}).values())
            if not (record.get("failed") or any(map(is_service, paths))):
                self._write(file, record)
            return record

    def _read(self, file: Path, options: Mapping[str, Any]) -> Message | None:
        with suppress(OSError, EOFError, ValueError):
            (record,) = frames.read_all(file)
            is_fresh = record["inputs"] == self._inputs_of(record) and all(
                map(os.path.exists, record["needs"])
            )
            if is_fresh and (whole := recording.with_secrets(record, options, self.tree, self.checkout)):
                return whole | {"is_cached": record["run"] != self.session.run_id}
        return None

    def _write(self, file: Path, record: Message) -> None:
        pieces: list[bytes] = []
        notes = {"inputs": self._inputs_of(record), "run": self.session.run_id}
        frames.write(lambda piece: pieces.append(bytes(piece)), recording.without_secrets(record) | notes)
        with full_disk.explained(full_disk.cache_folder(self.session.cache_folder)):
            atomic.write_bytes(file, b"".join(pieces))

    def _inputs_of(self, record: Message) -> str:
        sources = [self.checkout / name for name in record["sources"]]
        return dependencies.digest(sources, record["files"]["outside"], self.variables)
