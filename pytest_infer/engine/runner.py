"""Builds and loads the engines of one test."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from pytest_infer.backends import registry
from pytest_infer.backends.protocol import Case, Tensor
from pytest_infer.child.server import Ask, Message
from pytest_infer.datasets import examples
from pytest_infer.datasets.dataset import Dataset
from pytest_infer.datasets.samples import Samples
from pytest_infer.devices.allocator import Allocator, Place
from pytest_infer.engine import binding
from pytest_infer.engine.calibration import Calibrator
from pytest_infer.engine.client import LoadedEngine
from pytest_infer.engine.environment import Environment
from pytest_infer.engine.pool import Pool, ProcessKind
from pytest_infer.engine.session import Session
from pytest_infer.engine.spec import Build, CaseSpec
from pytest_infer.errors import InputError, Unsupported
from pytest_infer.models import batch_axes, model_files
from pytest_infer.models.batch_axes import Signature
from pytest_infer.models.factory import Factory, is_factory
from pytest_infer.models.model import changed, is_address
from pytest_infer.models.onnx.signature import read_signature
from pytest_infer.settings import Settings

if TYPE_CHECKING:
    from pytest_infer.engine.boards.board import Board


class Runner:
    """Gives one test its engines, on the devices that it has leased, and closes them when it ends.

    `engine()` is the test's own case. `load(build(spec))` is any other, such as a reference.
    """

    def __init__(
        self,
        session: Session,
        allocator: Allocator,
        settings: Settings,
        spec: CaseSpec | None = None,
        dataset: Dataset | None = None,
        calibration: Dataset | None = None,
    ) -> None:
        self.session = session
        self.allocator = allocator
        self.settings = settings
        self.dataset = dataset
        self.progress = session.progress.show
        self.notes: list[str] = []
        """What a reader should know about how the datasets and the outputs were read."""
        self.given_inputs: object = None
        """The `inputs=` of the test's current call, which an export takes for examples."""
        self.board_name: str | None = None
        self._exports: dict[Path | str, Build] = {}
        self._spec = spec
        self._calibration = calibration
        self._engine: LoadedEngine | None = None
        self._engines = ExitStack()
        self._frameworks: set[str] = set()

    @property
    def spec(self) -> CaseSpec:
        if self._spec is None:
            raise InputError(
                'This test has no model. Add @pytest.mark.infer(model="model.onnx"), or override infer_model.'
            )
        return self._spec

    @property
    def has_model(self) -> bool:
        return self._spec is not None

    @cached_property
    def own_build(self) -> Build:
        return self.build(self.spec)

    def engine(self) -> LoadedEngine:
        """The case's own engine, loaded if it is not already."""
        if self._engine is None or self._engine.closed:
            self._engine = self.load(self.own_build)
        return self._engine

    def reload(self) -> LoadedEngine:
        self.unload()
        return self.engine()

    def unload(self) -> None:
        if self._engine:
            self._engine.close()

    def samples(self) -> Samples | None:
        return None if self.dataset is None else self._open(self.dataset)

    def build(self, spec: CaseSpec, cache: Path | None = None) -> Build:
        """`cache` is a folder to use in place of the session's, for a build that is not worth keeping."""
        offered = self.session.inventory.backend(spec.backend).precisions
        if spec.precision not in offered:
            raise Unsupported(f"Backend {spec.backend} has no {spec.precision}; it has {', '.join(offered)}.")
        spec, export_ms = self.exported(spec)
        built = self._built_by(self.allocator.stand_in(spec.backend), "build", spec, self._case(spec), cache)
        return replace(built, build_ms=built.build_ms + export_ms)

    def exported(self, spec: CaseSpec) -> tuple[CaseSpec, float]:
        """The spec with an ONNX file for a PyTorch model, if its backend needs one, and the export's ms."""
        if not registry.needs_export(spec.backend, spec.source):
            return spec, 0.0
        model = spec.model
        if spec.source not in self._exports:
            stated = batch_axes.BatchAxes(stated=model.batch_axis)
            inputs, axes = examples.for_export(self.samples(), self.given_inputs, model.shapes, stated)
            batched = {name: stated.of_input(name, values.ndim)[0] for name, values in inputs.items()}
            options = {"examples": inputs, "dynamic_axes": axes, "batch_axes": batched}
            case = replace(self._case(spec), options=options)
            self._exports[spec.source] = self._built_by(registry.ONNX_EXPORTER, str(spec.source), spec, case)
        export = self._exports[spec.source]
        variants = {spec.precision: export.path} if spec.precision in model.variants else {}
        return replace(spec, model=changed(model, export.path, variants=variants)), export.build_ms

    def _built_by(
        self, backend: str, purpose: str, spec: CaseSpec, case: Case, cache: Path | None = None
    ) -> Build:
        self.progress(f"building {spec}")
        path = spec.model_file()
        source_sha256 = None if is_address(path) else model_files.sha256_of(path)
        if isinstance(spec.source, Factory):
            _make_importable(spec.source)
        notes: list[str] = []
        signature = read_signature(path)
        axes = batch_axes.find(signature or Signature(), spec.model.batch_axis, spec.batch)
        job: Message = {
            "op": "build",
            "cpus": self._place(spec).cpus,
            "case": asdict(case),
            "model": str(path),
            "model_sha256": source_sha256 or "",
            "is_variant": spec.precision in spec.model.variants,
            "shapes": dict(spec.model.shapes),
            "batch_axes": {name: axis for name, axis in axes.likeliest.items() if axis != 0},
            "kept_float": list(spec.model.keep_float),
            "cache": str(cache or self.session.cache_folder),
        }
        answer = partial(self._answer, spec, signature, notes)
        board = self._board(spec)
        if board and purpose == "build":
            # This machine may lack the case's runtime, and backend python needs none.
            here = partial(self._request_build, self.session.pool, "python", purpose, spec)
            built = board.build(
                job,
                answer,
                here,
                lambda pool, *rest: self._request_build(pool, backend, purpose, spec, *rest),
            )
        else:
            job |= {"cpus": []} if board else {}
            built = self._request_build(self.session.pool, backend, purpose, spec, job, answer)
        lowers = purpose == "build" and spec.precision != "fp32" and spec.precision not in spec.model.variants
        if spec.model.keep_float and lowers and not built["derived"]:
            notes.append(
                f"keep_float has no effect: this {spec.precision} model is not derived by rewriting ONNX"
            )
        return Build(
            spec,
            Path(built["path"]),
            built["build_ms"],
            notes,
            source_sha256=source_sha256,
            derived=built["derived"],
        )

    def _request_build(
        self, pool: Pool, backend: str, purpose: str, spec: CaseSpec, job: Message, answer: Ask
    ) -> Message:
        connection = pool.take(ProcessKind(backend, self.settings.threads, purpose), self.settings.timeout_s)
        try:
            return dict(connection.request(job, f"building {spec}", self.settings.build_timeout_s, answer))
        finally:
            pool.give_back(connection)

    def load(self, build: Build, *, new_process: bool = False) -> LoadedEngine:
        """A fresh engine, whose inputs suit the spec's batch size and shapes.

        With `new_process`, nothing else is loaded in its process, before it or after it.
        """
        return self._checked(build, self.load_unchecked(build, new_process=new_process))

    def load_afresh(self, build: Build) -> LoadedEngine:
        """A load that shares no state with an earlier one, as each side of each pair must be.

        A runtime forgets a file that it has unloaded. Code leaves its imports, so it needs a new process.
        """
        if not build.is_code:
            return self.load(build)
        environment, backend = build.environment, self.allocator.stand_in(build.spec.backend)
        # A GPU's driver does not survive a fork, and nor do the system libraries of macOS.
        on_cpu = self.session.inventory.backend(backend).device_kind == "cpu"
        if not (on_cpu and self.session.has_linux_children and environment.forkable):
            return self.load(build, new_process=True)
        # Both sides fork from the same processes in turn, so that neither keeps one process's bias.
        kind = ProcessKind(backend, self.settings.threads, "fork", Environment(environment.python))
        fork = {
            "preload": list(self._frameworks),
            "environment": environment.for_a_fork(self.settings.threads),
        }
        return self._checked(build, self._open_engine(build, kind, fork=fork))

    def load_unchecked(self, build: Build, *, new_process: bool = False) -> LoadedEngine:
        """A fresh engine. It is closed at the end of the test, if not before."""
        backend = self.allocator.stand_in(build.spec.backend)
        kind = ProcessKind(backend, self.settings.threads, _purpose(build), build.environment)
        return self._open_engine(build, kind, new_process=new_process)

    def _open_engine(self, build: Build, kind: ProcessKind, **how: Any) -> LoadedEngine:
        board = self._board(build.spec)
        sent = board.send(build.path, build.environment) if board else None
        if sent and not build.owner:
            self.notes += sent.notes
        engine = LoadedEngine(
            sent.pool if sent else self.session.pool,
            kind,
            sent.path if sent else build.path,
            self._case(build.spec),
            title=str(build),
            cpus=self._place(build.spec).cpus,
            timeout_s=self.settings.timeout_s,
            **how,
        )
        self._engines.callback(engine.close)
        engine.board_machine = board.machine if board else None
        self._frameworks.update(engine.info.runtime)
        engine.axes = _axes_of(build.spec, build.signature, engine.info.inputs, engine.info.outputs)
        engine.progress = self.progress
        engine.classes = lambda: build.classes
        engine.allows_infinity = partial(self._allows_infinity, build)
        return engine

    def _checked(self, build: Build, engine: LoadedEngine) -> LoadedEngine:
        spec = build.spec
        if not build.owner:
            batch_axes.require_known_names(engine.axes.signature, spec.model.batch_axis)
        engine.info = replace(
            engine.info, inputs=binding.sized(engine.info.inputs, spec.model.shapes, engine.axes)
        )
        binding.require_batch(engine.info.inputs, engine.axes, spec.batch, spec.model.name)
        return engine

    def _allows_infinity(self, build: Build, name: str, values: NDArray[Any]) -> bool:
        if self.settings.allow_infinity:
            return True
        if build.is_code or np.isposinf(values).any() or name not in build.masked_outputs:
            return False
        self.notes.append(f"output {name!r} holds minus infinity, which the model puts there as a mask")
        return True

    def close(self) -> None:
        self._engines.close()

    def _open(self, dataset: Dataset) -> Samples:
        return self.session.samples(dataset)

    def _answer(
        self, spec: CaseSpec, signature: Signature | None, notes: list[str], question: Message
    ) -> Message:
        """Replies to a build, which asks to claim a cache entry or for calibration data."""
        if "claim" in question:
            self.session.claim(question["claim"])
            return {}
        tensors = [Tensor(**item) for item in question["inputs"]]
        calibrator = Calibrator(self.session, self._open, self._calibration, self.dataset, self.given_inputs)
        return calibrator.data(
            spec, tensors, _axes_of(spec, signature, tensors, None), question["batch"], notes
        )

    def _place(self, spec: CaseSpec) -> Place:
        # A reference takes no lease: it is not timed, and a test that holds a board could wait for ever.
        return Place("0", ()) if spec.is_reference else self.allocator.place(spec.backend, spec.options)

    def _board(self, spec: CaseSpec) -> Board | None:
        if not (name := self._place(spec).board):
            return None
        self.board_name = name
        from pytest_infer.engine.boards.allocator import BoardAllocator

        assert isinstance(self.allocator, BoardAllocator)
        self.notes += self.allocator.notes
        return self.allocator.board

    def _case(self, spec: CaseSpec) -> Case:
        return Case(
            batch=spec.batch,
            precision=spec.precision,
            device=self._place(spec).device,
            threads=self.settings.threads,
            options=dict(spec.options),
        )


def _axes_of(
    spec: CaseSpec,
    declared: Signature | None,
    inputs: Sequence[Tensor] | None,
    outputs: Sequence[Tensor] | None,
) -> batch_axes.BatchAxes:
    """The ONNX graph's own declarations serve if they are those of the inputs that the engine takes."""
    found = Signature(
        {each.name: each.shape for each in inputs or ()}, {each.name: each.shape for each in outputs or ()}
    )
    if declared and declared.inputs.keys() == found.inputs.keys():
        ranks = ((shape, declared.inputs[name]) for name, shape in found.inputs.items())
        if all(ours is None or len(ours) == len(theirs or ()) for ours, theirs in ranks):
            found = declared
    return batch_axes.find(found, spec.model.batch_axis, spec.batch)


def _purpose(build: Build) -> str:
    """Code leaves state in a process, so only loads of the same code share one."""
    if is_factory(build.path):
        # A callable may return the same module each time, and a lower precision rounds its weights for good.
        return f"{build.path} {build.spec.precision}"
    return str(build.path) if build.is_code else "run"


def _make_importable(factory: Factory) -> None:
    """With --import-mode=importlib, pytest imports a test file that `sys.path` does not find."""
    if (root := factory.import_root()) and root not in sys.path:
        sys.path.append(root)
