"""Checks an fp16 case for the overflow that a CPU hides when it computes in fp32."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

from pytest_infer.api.recorder import Recorder
from pytest_infer.backends import selection
from pytest_infer.backends.fitting import bind
from pytest_infer.backends.protocol import Arrays
from pytest_infer.engine.answers import digest_of
from pytest_infer.engine.client import LoadedEngine
from pytest_infer.engine.runner import Runner
from pytest_infer.errors import EngineError, Unsupported


class OverflowCheck:
    """Runs the case's inputs again, on a copy of its model that watches every layer.

    The copy has a process of its own, and runs only between measurements, so that it changes none of them.
    """

    def __init__(self, runner: Runner, recorder: Recorder) -> None:
        self._runner, self._recorder = runner, recorder
        self._checked: set[bytes] = set()

    def check(self, batches: Iterable[tuple[str, Arrays]]) -> None:
        """Fails at the first batch that overflows. Each comes with a clause that names its samples."""
        info = self._runner.own_loads[-1].info
        if (info.precision, info.computed_in) != ("fp16", "fp32") or (engine := self._engine) is None:
            return
        for place, inputs in batches:
            if (digest := digest_of(inputs)) not in self._checked:
                self._runner.progress(f"checking for overflow{place}")
                try:
                    engine.run_unchecked(bind(inputs, engine.info.inputs))
                except EngineError as error:
                    del self._engine
                    raise type(error)(str(error).replace(engine.title, engine.title + place, 1)) from None
                self._checked.add(digest)
        engine.suspend()

    @cached_property
    def _engine(self) -> LoadedEngine | None:
        build = self._runner.own_build
        try:
            backend, path = selection.overflow_check_for(build.spec.backend, build.path, build.onnx_file())
            return self._runner.load_on(backend, replace(build, path=path))
        except Unsupported as error:
            self._recorder.note(f"fp16 is not checked for overflow: {str(error).splitlines()[0]}")
            return None
