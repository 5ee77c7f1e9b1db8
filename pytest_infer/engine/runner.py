"""Holds what one test runs: its case, its data, its devices and its engines."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

from pytest_infer.backends.protocol import Arrays, Case
from pytest_infer.datasets.dataset import Dataset
from pytest_infer.datasets.processor import Processor, processor_for
from pytest_infer.datasets.samples import Samples
from pytest_infer.devices.allocator import Allocator, Place
from pytest_infer.engine import copies, variants
from pytest_infer.engine.answers import Answers
from pytest_infer.engine.builder import Builder
from pytest_infer.engine.calibration import BuildData
from pytest_infer.engine.client import LoadedEngine
from pytest_infer.engine.copies import SpareCopy
from pytest_infer.engine.loader import Loader
from pytest_infer.engine.session import Session
from pytest_infer.engine.site import Site
from pytest_infer.engine.spec import Build, CaseSpec
from pytest_infer.engine.spread import spread
from pytest_infer.errors import EngineError, InputError
from pytest_infer.settings import Settings

_T = TypeVar("_T")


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
        """What a reader should know about how the engines ran."""
        self.given_inputs: object = None
        """The `inputs=` of the test's current call, which an export takes for examples."""
        self.board_name: str | None = None
        self.own_loads: list[LoadedEngine] = []
        """Each load that `engine()` has made. All but the last are closed."""
        self.loaded_files: set[str] = set()
        """The files that those loads had read at each `note_loaded_files()`."""
        self.answers: Answers | None = None
        """What the other side of a comparison computed, or where to leave that for it."""
        self._spec = spec
        self._calibration = calibration
        self._builder = Builder(session, allocator, settings, self._locate)
        self._loader = Loader(session, allocator, settings, self._locate, self.notes.append)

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
    def processor(self) -> Processor | None:
        """The tokeniser or image processor that the case's model brings. Its datasets go through it."""
        return processor_for(self._spec.model) if self._spec else None

    @cached_property
    def own_build(self) -> Build:
        return self.build(self.spec)

    @property
    def is_loaded(self) -> bool:
        return bool(self.own_loads) and not self.own_loads[-1].closed

    def engine(self) -> LoadedEngine:
        """The case's own engine, loaded if it is not already."""
        if not self.is_loaded:
            self.own_loads.append(self.load(self.own_build))
        return self.own_loads[-1]

    def note_loaded_files(self) -> None:
        if self.is_loaded:
            # A test may have expected its engine to crash.
            with suppress(EngineError):
                self.loaded_files.update(self.engine().loaded_files())

    def reload(self) -> LoadedEngine:
        self.unload()
        return self.engine()

    def unload(self) -> None:
        if self.own_loads:
            self.own_loads[-1].close()

    def samples(self) -> Samples | None:
        return None if self.dataset is None else self.session.samples(self.dataset)

    def build(self, spec: CaseSpec, cache: Path | None = None) -> Build:
        """Builds a spec. `cache` is a folder in place of the session's, for a build not worth keeping."""
        return self._builder.build(spec, self._build_data(), cache)

    def exported(self, spec: CaseSpec) -> tuple[CaseSpec, float]:
        """The spec with an ONNX file for a PyTorch model, if its backend needs one, and the export's ms."""
        return self._builder.exported(spec, self._build_data())

    def load(self, build: Build, *, new_process: bool = False) -> LoadedEngine:
        """Loads a build, and checks its inputs. With `new_process`, its process loads nothing else."""
        return self._loader.load(build, new_process=new_process)

    def load_afresh(self, build: Build) -> LoadedEngine:
        """Like `load`, but it shares no state with an earlier load."""
        return self._loader.load_afresh(build)

    def load_unchecked(self, build: Build, *, new_process: bool = False) -> LoadedEngine:
        """Like `load`, but it does not check the inputs."""
        return self._loader.load_unchecked(build, new_process=new_process)

    def load_on(self, backend: str, build: Build) -> LoadedEngine:
        """Loads a build with another backend than its own, on this machine and under the case's lease."""
        return self._loader.load_on(backend, build)

    def run_each(
        self, engine: LoadedEngine, work: Iterable[tuple[_T, Arrays]], batches: int
    ) -> Generator[tuple[_T, Arrays, Arrays], None, None]:
        """As the engine's own `run_each`, with the help of idle devices where that changes no answer.

        Close the result, since threads work for it until then.
        """
        spec = engine.build.spec
        is_alone = (
            spec.is_reference or not engine.isolated or self.allocator.source(spec.backend) == "estimated"
        )
        is_stateless = batches > 1 and copies.is_stateless(engine.build)

        def run(
            rest: Iterable[tuple[_T, Arrays]], count: int
        ) -> Generator[tuple[_T, Arrays, Arrays], None, None]:
            if is_alone or not is_stateless:
                yield from engine.run_each(rest)
            else:
                yield from spread(
                    engine, partial(self._copy_of, engine), rest, count, self.session.progress.tick
                )

        if self.answers and is_stateless:
            return self.answers.run_each(engine, run, work, batches)
        return run(work, batches)

    def _copy_of(self, engine: LoadedEngine) -> SpareCopy | None:
        """Another load on a spare device. Raises if that device is not of the same make."""
        spec = engine.build.spec
        if (allocator := self.allocator.spare(spec.backend, spec.options)) is None:
            return None
        helper = Runner(self.session, allocator, self.settings, spec)
        copy = SpareCopy.loaded(partial(helper.load, engine.build), allocator, spec.backend)
        if (copy.engine.reported.device_name, copy.engine.reported.runtime) != (
            engine.reported.device_name,
            engine.reported.runtime,
        ):
            copy.close()
            raise EngineError("The spare device is of another make, so its answers may differ.")
        return copy

    def close(self) -> None:
        self._loader.close()

    def _build_data(self) -> BuildData:
        return BuildData(
            self.session, self._calibration, self.dataset, self.given_inputs, self._through_pipeline
        )

    def _through_pipeline(self, spec: CaseSpec, batches: Iterable[Arrays]) -> Iterator[Arrays]:
        """Runs the pipeline around the fp32 model, since one `run` may depend on an earlier one's outputs."""
        has_run = False
        with closing(self.load_afresh(self.build(variants.reference(self, spec.model, None)))) as engine:
            for passed in (each for inputs in batches for each in engine.inputs_of_runs(inputs)):
                has_run = True
                yield passed
        if not has_run:
            raise InputError(
                f"The pipeline of {spec.model.name} never called `run` on these samples. Give it others."
            )

    def _locate(self, spec: CaseSpec) -> Site:
        # A reference takes no lease: it is not timed, and a test that holds a board could wait for ever.
        place = Place("0", ()) if spec.is_reference else self.allocator.place(spec.backend, spec.options)
        case = Case(
            batch=spec.batch,
            precision=spec.precision,
            device=place.device,
            threads=self.settings.threads,
            options=dict(spec.options),
        )
        if not place.board:
            return Site(case, place.cpus)
        from pytest_infer.engine.boards.allocator import BoardAllocator

        assert isinstance(self.allocator, BoardAllocator)
        self.board_name = place.board
        self.notes += self.allocator.notes
        return Site(case, place.cpus, self.allocator.board)
