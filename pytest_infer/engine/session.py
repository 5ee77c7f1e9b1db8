"""What the tests of one pytest process share: engine processes, builds and preprocessed samples."""

from __future__ import annotations

import hashlib
import sys
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from pytest_infer.backends.protocol import Arrays
from pytest_infer.child.server import Message
from pytest_infer.datasets.dataset import Dataset
from pytest_infer.datasets.samples import Samples, SampleStore
from pytest_infer.devices.allocator import Allocator
from pytest_infer.engine.host import EngineHost
from pytest_infer.engine.progress import Progress
from pytest_infer.results.layer_changes import Culprits
from pytest_infer.settings import Settings
from pytest_infer.storage import frames
from pytest_infer.storage.cache import Cache

if TYPE_CHECKING:
    from pytest_infer.engine.boards.roster import Boards


class Session(EngineHost):
    """The state that outlasts a test: idle engine processes, known devices, the cache, and samples.

    Each pytest process has one, from `stash.session_of`. A command makes its own.
    """

    def __init__(self, settings: Settings, run_id: str, progress: Progress) -> None:
        super().__init__(settings, run_id, progress)
        self.remotes, self.timeout_s = settings.remotes, settings.timeout_s
        self._shared_names: WeakKeyDictionary[Dataset, str] = WeakKeyDictionary()
        self.dataset_paths: set[Path] = set()
        """The files and folders of each dataset that has been opened."""
        self.culprits: dict[str, Culprits] = {}
        """The layers that have explained a slowdown, by the family of cases that had it."""
        self._calibrations: WeakKeyDictionary[Samples, dict[str, Message]] = WeakKeyDictionary()

    @property
    def has_linux_children(self) -> bool:
        """True if engines are child processes here, on Linux, so that they can be forked and suspended."""
        return sys.platform == "linux" and not (self._settings.in_process or self.remotes)

    @cached_property
    def boards(self) -> Boards:
        from pytest_infer.engine.boards.roster import Boards

        return Boards(self._settings, Cache(self.cache_folder, claim=self.claim), self.progress)

    @contextmanager
    def temporary_folder(self) -> Iterator[Path]:
        """A folder inside the run's own, which is removed on leaving."""
        with self._scratch.writing(), tempfile.TemporaryDirectory(dir=self.scratch_folder) as folder:
            yield Path(folder)

    @cached_property
    def _store(self) -> SampleStore:
        return SampleStore(self.scratch_folder)

    def allocator(self, settings: Settings, backend: str, *, confine: bool = False) -> Allocator:
        """The allocator for one test on this backend."""
        if not self._settings.remotes:
            return self.device_allocator(settings, backend, confine=confine)
        from pytest_infer.engine.boards.allocator import BoardAllocator

        return BoardAllocator(self.boards, self.inventory, settings, backend)

    def share(self, dataset: Dataset, name: str) -> None:
        """Declares that every worker's dataset of this name is the same, so that one preprocesses it."""
        self._shared_names.setdefault(dataset, name)

    def samples(self, dataset: Dataset) -> Samples:
        self.dataset_paths.update(dataset._paths)
        return self._store.open(dataset, self._shared_names.get(dataset))

    def calibration(self, samples: Samples | None, key: str, batches: Iterable[Arrays]) -> Message:
        """Writes calibration batches where a build can read them, and digests them.

        Those of the same samples and key are written once.
        """
        known = {} if samples is None else self._calibrations.setdefault(samples, {})
        if key not in known:
            path = self.scratch_folder / f"{uuid.uuid4().hex}.calibration"
            digest = hashlib.sha256()
            try:
                with self._scratch.writing(), path.open("wb") as file:

                    def send(data: bytes) -> None:
                        digest.update(data)
                        file.write(data)

                    for inputs in batches:
                        frames.write(send, inputs)
                        self.progress.show("preparing calibration data")
            except BaseException:
                # The remains would keep the disk full for the tests that follow.
                path.unlink(missing_ok=True)
                raise
            known[key] = {"sha256": digest.hexdigest(), "path": str(path)}
        return known[key]

    def close(self) -> None:
        if "boards" in vars(self):
            self.boards.close()
        if "_store" in vars(self):
            self._store.close()
        super().close()
