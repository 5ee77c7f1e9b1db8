"""The engine of the case itself: loaded on demand, and described in the case's result."""

from __future__ import annotations

from functools import cached_property, partial

from pytest_infer.backends.python import is_code
from pytest_infer.devices import machine
from pytest_infer.engine.client import LoadedEngine
from pytest_infer.engine.runner import Build, Rig, Subject
from pytest_infer.errors import InputError
from pytest_infer.gate import diagnosis
from pytest_infer.models import model_files
from pytest_infer.results.layers import listed_fallbacks
from pytest_infer.results.schema import Result


class CaseEngine:
    def __init__(self, rig: Rig, subject: Subject | None, result: Result) -> None:
        self._rig = rig
        self._subject = subject
        self._result = result
        self._loaded: LoadedEngine | None = None
        self.replaced_by_log = False

    @property
    def subject(self) -> Subject:
        if self.replaced_by_log:
            raise InputError("This test's result is a log's, so it cannot also measure. Use another test.")
        if self._subject is None:
            raise InputError(
                'This test has no model. Add @pytest.mark.infer(model="model.onnx"), or override infer_model.'
            )
        return self._subject

    @cached_property
    def build(self) -> Build:
        return self._rig.build(self.subject)

    @cached_property
    def sha256(self) -> str | None:
        """Of the model as it runs, after any quantising. Code has none, since it is never kept."""
        return None if is_code(self.build.path) else model_files.sha256_of(self.build.path)

    def get(self) -> LoadedEngine:
        if self._loaded is None or self._loaded.closed:
            self._loaded = self._rig.load(self.build)
            self._loaded.explain_non_finite = partial(diagnosis.non_finite_layers, self._rig, self.build)
            self._describe(self._loaded)
        return self._loaded

    def reload(self) -> LoadedEngine:
        self.unload()
        return self.get()

    def unload(self) -> None:
        if self._loaded:
            self._loaded.close()

    def _describe(self, engine: LoadedEngine) -> None:
        result, info = self._result, engine.info
        result.device = info.device
        kind = self._rig.workbench.backend(self._rig.seat.stand_in(self.subject.backend)).device_kind
        device = {"device": info.device_name or (kind != "cpu" and kind), "power_mode": info.power_mode}
        # An estimate is the same whichever host works it out.
        host = {} if result.source == "estimated" else machine.fingerprint()
        result.machine = host | {key: str(value) for key, value in device.items() if value}
        result.fallbacks = dict(info.fallbacks)
        result.runtime = dict(info.runtime)
        result.metrics["build_ms"] = self.build.build_ms
        if info.coverage is not None:
            result.metrics["coverage"] = info.coverage
        result.note(*self.build.notes, *info.notes)
        if info.fallbacks:
            result.note(f"layers that fall back from the device: {listed_fallbacks(info.fallbacks)}")
        if info.computed_in not in (None, info.precision):
            result.computed_in = info.computed_in
            result.note(
                f"{info.precision} is computed in {info.computed_in} on this device: only the weights are "
                f"rounded, so neither an overflow nor a speed-up of real {info.precision} shows"
            )
        if not engine.isolated:
            result.note("ran inside pytest's process, with no guard against a crash or hang")
