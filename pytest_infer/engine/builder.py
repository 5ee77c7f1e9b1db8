"""Has a backend build a model, after exporting it to ONNX if the backend cannot read it."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from pytest_infer.backends import registry, selection
from pytest_infer.backends.protocol import Tensor
from pytest_infer.child.server import Ask, Message
from pytest_infer.datasets import examples
from pytest_infer.devices.allocator import Allocator
from pytest_infer.engine.calibration import BuildData
from pytest_infer.engine.pool import Pool, ProcessKind
from pytest_infer.engine.session import Session
from pytest_infer.engine.site import Locate, Site
from pytest_infer.engine.spec import Build, CaseSpec
from pytest_infer.errors import InputError, Unsupported
from pytest_infer.models import batch_axes, model_files
from pytest_infer.models.batch_axes import Signature
from pytest_infer.models.calibrators import MINMAX
from pytest_infer.models.factory import Factory
from pytest_infer.models.model import changed, is_address, is_tensorrt_engine
from pytest_infer.models.onnx.signature import read_signature
from pytest_infer.models.service import ServiceAddress, is_service
from pytest_infer.settings import Settings

_EXAMPLES = 16
_BUILD = "build"
"""The purpose of the processes that build. An export runs the user's code, so it has a process of its own."""


class Builder:
    """Makes the builds of one test. It exports each PyTorch model once."""

    def __init__(self, session: Session, allocator: Allocator, settings: Settings, locate: Locate) -> None:
        self._session = session
        self._allocator = allocator
        self._settings = settings
        self._locate = locate
        self._exports: dict[Path | str, Build] = {}

    def build(self, spec: CaseSpec, data: BuildData, cache: Path | None = None) -> Build:
        """Builds the spec. Its `build_ms` includes any export."""
        offered = self._session.inventory.backend(spec.backend).precisions
        if spec.precision not in offered:
            raise Unsupported(f"Backend {spec.backend} has no {spec.precision}; it has {', '.join(offered)}.")
        self._require_one_precision(spec)
        spec, export_ms = self.exported(spec, data)
        if rebatched := self._rebatched(spec, data):
            spec, export_ms = _with_source(spec, rebatched.path), export_ms + rebatched.build_ms
        kind = ProcessKind(self._allocator.stand_in(spec.backend), self._settings.threads, _BUILD)
        built = self._run(kind, spec, self._locate(spec), data, cache)
        notes = list(built.notes)
        lowers = spec.precision != "fp32" and spec.precision not in spec.model.variants
        if spec.model.keep_float and lowers and not built.derived:
            notes.append(
                f"keep_float has no effect: this {spec.precision} model is not derived by rewriting ONNX"
            )
        if spec.model.calibrator != MINMAX and spec.precision == "int8" and not built.takes_calibrator:
            notes.append("calibrator has no effect: this int8 model is not calibrated by one of our recipes")
        size = rebatched.spec.batch if rebatched else None
        return replace(built, build_ms=built.build_ms + export_ms, notes=notes, rebatched_from=size)

    def _require_one_precision(self, spec: CaseSpec) -> None:
        shared = [each for each in self._settings.precisions or () if each not in spec.model.variants]
        if is_tensorrt_engine(spec.model.path) and spec.precision in shared and len(shared) > 1:
            raise InputError(
                f"{spec.model.name} is a built engine, so it cannot be both {' and '.join(shared)}. Give "
                f"each precision its own file, as in Model(..., variants={{{shared[-1]!r}: PATH}})."
            )

    def _rebatched(self, spec: CaseSpec, data: BuildData) -> Build | None:
        """The model with its batch axis freed, if the case needs that. Its spec has the model's own size."""
        if not self._settings.rebatch or is_address(spec.source):
            return None
        axes = batch_axes.find(
            read_signature(spec.model_file()) or Signature(), spec.model.batch_axis, spec.batch
        )
        if axes.is_unbatched or axes.question or (size := axes.fixed_size) in (None, spec.batch):
            return None
        if spec.model.pipeline:
            # What a pipeline passes to its model could be had only from the rebatched model itself.
            spec = replace(spec, model=changed(spec.model, pipeline=None))
            data = replace(data, calibration=None, dataset=None, given_inputs=None)
        kind = ProcessKind(registry.REBATCHER, self._settings.threads, _BUILD)
        built = self._run(kind, spec, self._here(spec, spec.options), data)
        return replace(built, spec=replace(spec, batch=size or 1))

    def _here(self, spec: CaseSpec, options: Mapping[str, Any]) -> Site:
        """A site on this machine, even if the case runs on a board, whose CPUs are not this machine's."""
        site = self._locate(spec)
        return Site(replace(site.case, options=options), () if site.board else site.cpus)

    def exported(self, spec: CaseSpec, data: BuildData) -> tuple[CaseSpec, float]:
        """The spec with an ONNX file for a PyTorch model, if its backend needs one, and the export's ms."""
        if not selection.needs_export(spec.backend, spec.source):
            return spec, 0.0
        if spec.source not in self._exports:
            self._exports[spec.source] = self._export(spec, data)
        export = self._exports[spec.source]
        return _with_source(spec, export.path), export.build_ms

    def _export(self, spec: CaseSpec, data: BuildData) -> Build:
        stated = batch_axes.BatchAxes(stated=spec.model.batch_axis)
        samples = None if data.dataset is None else self._session.samples(data.dataset)
        given = data.given_inputs
        if spec.model.pipeline and (samples or given is not None):
            samples, given = (
                None,
                list(data.through_pipeline(spec, data.for_pipeline(data.dataset, _EXAMPLES, 1))),
            )
        inputs, axes = examples.for_export(samples, given, spec.model.shapes, stated)
        batched = {name: stated.of_input(name, values.ndim)[0] for name, values in inputs.items()}
        options = {"examples": inputs, "dynamic_axes": axes, "batch_axes": batched}
        kind = ProcessKind(registry.ONNX_EXPORTER, self._settings.threads, str(spec.source))
        return self._run(kind, spec, self._here(spec, options), data)

    def _run(
        self, kind: ProcessKind, spec: CaseSpec, site: Site, data: BuildData, cache: Path | None = None
    ) -> Build:
        """Sends the job to a process of this kind, and answers its questions."""
        self._session.progress.show(f"building {spec}")
        path = spec.model_file()
        source_sha256 = None if is_address(path) else model_files.sha256_of(path)
        client = ServiceAddress.parse(path).function if is_service(path) else None
        for code in (spec.source, spec.model.pipeline, client):
            if isinstance(code, Factory):
                _make_importable(code)
        notes: list[str] = []
        calibrations: list[Message] = []
        signature = None if is_address(path) else read_signature(path)
        axes = batch_axes.find(signature or Signature(), spec.model.batch_axis, spec.batch)
        job: Message = {
            "op": "build",
            "cpus": site.cpus,
            "case": asdict(site.case),
            "model": str(path),
            "model_sha256": source_sha256 or "",
            "is_variant": spec.precision in spec.model.variants,
            "shapes": dict(spec.model.shapes),
            "batch_axes": {name: axis for name, axis in axes.likeliest.items() if axis != 0},
            "kept_float": list(spec.model.keep_float),
            "chosen_calibrator": spec.model.calibrator,
            "cache": str(cache or self._session.cache_folder),
        }

        def answer(question: Message) -> Message:
            if "claim" in question:
                self._session.claim(question["claim"])
                return {}
            tensors = [Tensor(**item) for item in question["inputs"]]
            found = spec.batch_axes(signature, tensors, None)
            calibrations.append(data.for_calibration(spec, tensors, found, question["batch"], notes))
            return calibrations[-1]

        if site.board:
            # This machine may lack the case's runtime, so its steps run in a backend that needs none.
            here = partial(
                self._request, spec, replace(kind, backend=registry.DEFAULT_FOR_CODE), self._session.pool
            )
            built = site.board.build(job, answer, here, partial(self._request, spec, kind))
        else:
            built = self._request(spec, kind, self._session.pool, job, answer)
        return Build(
            spec,
            Path(built["path"]),
            built["build_ms"],
            notes,
            source_sha256=source_sha256,
            derived=built["derived"],
            is_calibrated=bool(calibrations),
            takes_calibrator=built["takes_calibrator"],
        )

    def _request(self, spec: CaseSpec, kind: ProcessKind, pool: Pool, job: Message, answer: Ask) -> Message:
        connection = pool.take(kind, self._settings.timeout_s)
        try:
            return dict(connection.request(job, f"building {spec}", self._settings.build_timeout_s, answer))
        finally:
            pool.give_back(connection)


def _with_source(spec: CaseSpec, path: Path) -> CaseSpec:
    variants = {spec.precision: path} if spec.precision in spec.model.variants else {}
    return replace(spec, model=changed(spec.model, path, variants=variants))


def _make_importable(factory: Factory) -> None:
    """Puts the callable's folder on `sys.path`, which pytest does not do with --import-mode=importlib."""
    if (root := factory.import_root()) and root not in sys.path:
        sys.path.append(root)
