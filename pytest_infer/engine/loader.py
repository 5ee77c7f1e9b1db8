"""Loads builds in engine processes, and closes them when the test ends."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_infer.devices.allocator import Allocator
from pytest_infer.engine import binding
from pytest_infer.engine.client import LoadedEngine
from pytest_infer.engine.environment import Environment
from pytest_infer.engine.pool import Pool, ProcessKind
from pytest_infer.engine.session import Session
from pytest_infer.engine.site import Locate
from pytest_infer.engine.spec import Build
from pytest_infer.models import batch_axes
from pytest_infer.models.factory import is_factory
from pytest_infer.settings import Settings


class Loader:
    """Makes the loads of one test, and chooses the process for each. `note` adds a note to the result."""

    def __init__(
        self,
        session: Session,
        allocator: Allocator,
        settings: Settings,
        locate: Locate,
        note: Callable[[str], None],
    ) -> None:
        self._session = session
        self._allocator = allocator
        self._settings = settings
        self._locate = locate
        self._note = note
        self._engines = ExitStack()
        self._frameworks: set[str] = set()

    def load(self, build: Build, *, new_process: bool = False) -> LoadedEngine:
        """Loads the build, and checks that its inputs suit the spec's batch size and shapes.

        With `new_process`, nothing else is loaded in its process, before it or after it.
        """
        return _checked(build, self.load_unchecked(build, new_process=new_process))

    def load_afresh(self, build: Build) -> LoadedEngine:
        """Loads the build so that it shares no state with an earlier load, as each side of a pair must.

        A runtime forgets a file that it has unloaded. Code leaves its imports, so it needs a new process.
        """
        if not build.has_code:
            return self.load(build)
        environment, kind = build.environment, self._kind(build)
        # A GPU's driver does not survive a fork, and nor do the system libraries of macOS.
        on_cpu = self._session.inventory.backend(kind.backend).device_kind == "cpu"
        if not (on_cpu and self._session.has_linux_children and environment.forkable):
            return self.load(build, new_process=True)
        # Both sides fork from the same processes in turn, so that neither keeps one process's bias.
        kind = replace(kind, purpose="fork", environment=Environment(environment.python))
        fork = {"preload": list(self._frameworks), "environment": environment.for_a_fork(kind.threads)}
        return _checked(build, self._open(build, kind, fork=fork))

    def load_unchecked(self, build: Build, *, new_process: bool = False) -> LoadedEngine:
        """Loads the build, whatever batch size its inputs take."""
        return self._open(build, self._kind(build), new_process=new_process)

    def load_on(self, backend: str, build: Build) -> LoadedEngine:
        """Loads the build with this backend, which runs here even if the case runs on a board."""
        spec = replace(build.spec, is_reference=bool(self._settings.remotes))
        return self._open(replace(build, spec=spec), ProcessKind(backend, self._settings.threads, "run"))

    def close(self) -> None:
        self._engines.close()

    def _kind(self, build: Build) -> ProcessKind:
        """The kind of process for a build. Code leaves state, so only loads of the same code share one."""
        purpose = str(build.path) if build.is_code else "run"
        if pipeline := build.spec.model.pipeline:
            purpose += f" {pipeline}"
        if is_factory(build.path):
            # A callable may return the same module each time, and a lower precision rounds its weights.
            purpose += f" {build.spec.precision}"
        backend = self._allocator.stand_in(build.spec.backend)
        return ProcessKind(backend, self._settings.threads, purpose, build.environment)

    def _open(self, build: Build, kind: ProcessKind, **how: Any) -> LoadedEngine:
        site = self._locate(build.spec)
        pool: Pool = self._session.pool
        path = str(build.path)
        if site.board:
            sent = site.board.send(build.path, build.environment, build.spec.model.pipeline)
            pool, path = sent.pool, sent.path
            if not build.owner:
                for note in sent.notes:
                    self._note(note)
        engine = LoadedEngine(
            pool,
            kind,
            build,
            site,
            path=path,
            timeout_s=self._settings.timeout_s,
            progress=self._session.progress.show,
            allows_infinity=partial(self._allows_infinity, build),
            **how,
        )
        self._engines.callback(engine.close)
        self._frameworks.update(engine.reported.runtime)
        return engine

    def _allows_infinity(self, build: Build, name: str, values: NDArray[Any]) -> bool:
        if self._settings.allow_infinity:
            return True
        if build.is_code or np.isposinf(values).any() or name not in build.masked_outputs:
            return False
        self._note(f"output {name!r} holds minus infinity, which the model puts there as a mask")
        return True


def _checked(build: Build, engine: LoadedEngine) -> LoadedEngine:
    spec = build.spec
    if not (build.owner or spec.model.pipeline):
        batch_axes.require_known_names(engine.axes.signature, spec.model.batch_axis)
    binding.require_batch(engine.info.inputs, engine.axes, spec.batch, spec.model.name)
    return engine
