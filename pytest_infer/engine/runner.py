"""Builds and loads engines for one test, and supplies their inputs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from pytest_infer.backends.protocol import Arrays, Case, Tensor
from pytest_infer.backends.python import is_code
from pytest_infer.child.server import Message
from pytest_infer.datasets.dataset import Dataset
from pytest_infer.datasets.samples import Samples
from pytest_infer.engine import binding
from pytest_infer.engine.allocator import Place, Seat
from pytest_infer.engine.client import LoadedEngine
from pytest_infer.engine.launchers import request
from pytest_infer.engine.pool import HostKind
from pytest_infer.engine.session import Workbench
from pytest_infer.errors import InputError, Unsupported
from pytest_infer.models import model_files
from pytest_infer.models.model import Model
from pytest_infer.models.onnx.outline import read_outline
from pytest_infer.settings import Settings

_CALIBRATION_SAMPLES = 64
_TIMED_BATCHES = 8


@dataclass(frozen=True)
class Subject:
    """A model, and how it is to run."""

    model: Model
    backend: str
    precision: str
    batch: int
    options: Mapping[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.model.name} ({self.backend}, {self.precision}, batch {self.batch})"


@dataclass(frozen=True)
class Build:
    subject: Subject
    path: Path
    build_ms: float = 0.0
    notes: Sequence[str] = ()
    python: str | None = None
    """The interpreter to load it in, if not this one."""
    owner: str = ""

    def __str__(self) -> str:
        return f"{self.owner}{self.subject}"

    def onnx_file(self) -> Path | None:
        """The graph that runs or, where that is compiled, the one that it was compiled from."""
        model = self.subject.model
        source = model_files.locate(model.variants.get(self.subject.precision) or model.path)
        return next(filter(is_onnx, (self.path, source)), None)


def is_onnx(path: Path) -> bool:
    return path.is_file() and read_outline(path) is not None


@contextmanager
def comparable(variant: Subject) -> Iterator[None]:
    try:
        yield
    except Unsupported as error:
        # The case itself can run, so a skip would hide that its check was not made.
        raise InputError(f"{variant} cannot be compared with. {error}") from None


class Rig:
    def __init__(
        self,
        workbench: Workbench,
        seat: Seat,
        settings: Settings,
        dataset: Dataset | None,
        calibration: Dataset | None,
    ) -> None:
        self.workbench = workbench
        self.seat = seat
        self.settings = settings
        self.dataset = dataset
        self.progress = workbench.progress.show
        self._calibration = calibration
        self._engines = ExitStack()

    def build(self, subject: Subject) -> Build:
        offered = self.workbench.backend(subject.backend).precisions
        if subject.precision not in offered:
            raise Unsupported(
                f"Backend {subject.backend} has no {subject.precision}; it has {', '.join(offered)}."
            )
        self.progress(f"building {subject}")
        variant = (subject.model.variants or {}).get(subject.precision)
        path = model_files.locate(variant or subject.model.path)
        notes: list[str] = []
        job = {
            "op": "build",
            "cpus": self._place(subject).cpus,
            "case": asdict(self._case(subject)),
            "model": str(path),
            "model_sha256": model_files.sha256_of(path),
            "is_variant": variant is not None,
            "shapes": dict(subject.model.shapes or {}),
            "cache": str(self.workbench.cache_folder),
        }
        timeout_s = self.settings.timeout_s
        link = self.workbench.pool.take(
            HostKind(self.seat.stand_in(subject.backend), self.settings.threads, "build"), timeout_s
        )
        try:
            built = request(link, job, f"building {subject}", timeout_s, lambda q: self._answer(q, notes))
        finally:
            self.workbench.pool.give_back(link)
        return Build(subject, Path(built["path"]), built["build_ms"], notes)

    def _answer(self, question: Message, notes: list[str]) -> Message:
        if "claim" in question:
            self.workbench.claim(question["claim"])
            return {}
        return self._calibrate(question, notes)

    def _calibrate(self, question: Message, notes: list[str]) -> Message:
        dataset, count = self._calibration, None
        if dataset is None:
            dataset, count = self.dataset, _CALIBRATION_SAMPLES
        if dataset is None:
            raise InputError(
                "Quantising this model needs samples. Give the infer marker calibration= or dataset=, "
                'or give a quantised file with Model(variants={"int8": ...}).'
            )
        samples = self.workbench.samples(dataset)
        if count is not None:
            notes.append(
                f"calibrated on {min(count, len(samples))} samples of the dataset that is also scored; "
                "calibration= keeps them apart"
            )
        inputs = [Tensor(**item) for item in question["inputs"]]
        return self.workbench.calibration(samples, count, inputs, question["batch"])

    def load(self, build: Build) -> LoadedEngine:
        """A fresh engine. It is closed at the end of the test, if not before."""
        subject = build.subject
        purpose = str(build.path) if is_code(build.path) else "run"
        engine = LoadedEngine(
            self.workbench.pool,
            HostKind(self.seat.stand_in(subject.backend), self.settings.threads, purpose, build.python),
            build.path,
            self._case(subject),
            title=str(build),
            cpus=self._place(subject).cpus,
            timeout_s=self.settings.timeout_s,
        )
        self._engines.callback(engine.close)
        engine.info = replace(
            engine.info, inputs=binding.sized(engine.info.inputs, subject.model.shapes or {})
        )
        binding.require_batch(engine.info.inputs, subject.batch, subject.model.name)
        return engine

    def _place(self, subject: Subject) -> Place:
        return self.seat.place(subject.backend, subject.options)

    def _case(self, subject: Subject) -> Case:
        return Case(
            batch=subject.batch,
            precision=subject.precision,
            device=self._place(subject).device,
            threads=self.settings.threads,
            options=dict(subject.options),
        )

    def samples(self) -> Samples | None:
        return None if self.dataset is None else self.workbench.samples(self.dataset)

    def timing_inputs(self, engine: LoadedEngine, model: Model, given: object = None) -> list[Arrays]:
        """The batches to time: those given, else the dataset's first ones, else random floats."""
        tensors, size = engine.info.inputs, engine.batch
        if given is not None:
            if not (isinstance(given, list | tuple) and given and isinstance(given[0], Mapping)):
                given = [given]
            batches = [binding.bind(inputs, tensors) for inputs in given]
            for inputs in batches:
                leading = [len(values) for values in inputs.values() if values.ndim]
                if leading and size not in leading:
                    raise InputError(
                        f"inputs= holds {leading[0]} samples, and this case's batch size is {size}, so its "
                        "QPS would be wrong. Size them by the infer_batch fixture, or set batches=."
                    )
            return batches
        if (samples := self.samples()) is None:
            return [binding.random_inputs(tensors, model.shapes or {}, size)]
        count = size * max(1, min(_TIMED_BATCHES, len(samples) // size))
        first = samples.batches(range(min(count, len(samples))), size)
        return [binding.bind_batch(batch.inputs, tensors) for batch in first]

    def close(self) -> None:
        self._engines.close()
