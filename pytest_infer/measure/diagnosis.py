"""After a wrong or non-finite output, runs the model again with every layer's result exposed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_infer.backends.fitting import bind_batch
from pytest_infer.backends.protocol import Arrays
from pytest_infer.engine.binding import some_samples
from pytest_infer.engine.client import LoadedEngine, NonFiniteOutput
from pytest_infer.engine.runner import Runner
from pytest_infer.engine.spec import Build
from pytest_infer.errors import EngineError, InferError, Unsupported
from pytest_infer.measure.agreement import divergence
from pytest_infer.models import batch_axes
from pytest_infer.models.batch_axes import Signature
from pytest_infer.models.model import changed

if TYPE_CHECKING:
    from pytest_infer.models.onnx.taps import Tap

_NAMED = 3


@dataclass(frozen=True)
class _Exposed:
    """An engine whose outputs include the result of every layer."""

    engine: LoadedEngine
    taps: Sequence[Tap]

    def run(self, inputs: Arrays, sample: int) -> Arrays:
        """One sample where the model allows it, since every layer's result for a whole batch is large."""
        engine = self.engine
        names = [tensor.name for tensor in engine.info.inputs or ()]
        if len(names) == len(inputs) == 1:
            inputs = dict(zip(names, inputs.values(), strict=True))
        part = some_samples(inputs, engine.axes, sample, engine.batch)
        return engine.run_unchecked(bind_batch(part, engine.info.inputs))


@contextmanager
def _exposed(runner: Runner, build: Build, batch: int | None = None) -> Iterator[_Exposed]:
    source = build.onnx_file()
    if source is None or runner.allocator.source(build.spec.backend) == "estimated":
        raise Unsupported(f"the layers of {build} are not accessible")
    from pytest_infer.models.onnx.taps import write_tapped

    runner.progress(f"looking into the layers of {build}")
    with runner.session.temporary_folder() as folder:
        path = Path(folder, "tapped.onnx")
        try:
            taps = write_tapped(source, path)
        except Exception as error:  # onnx's and protobuf's exceptions share no other base.
            raise Unsupported(f"{source} cannot be rewritten: {error}") from None
        axes = batch_axes.find(build.signature or Signature(), build.spec.model.batch_axis, build.spec.batch)
        model = changed(build.spec.model, pipeline=None)
        spec = replace(build.spec, model=model, batch=batch or (build.spec.batch if axes.fixed_size else 1))
        if source == build.path:
            copy = replace(build, spec=spec, path=path)
        else:
            copy = runner.build(replace(spec, model=changed(spec.model, path, variants=None)))
        with closing(runner.load(copy)) as engine:
            yield _Exposed(engine, taps)


def steps_from(runner: Runner, reference: Build, inputs: Arrays) -> list[divergence.Step]:
    """How much each layer of the case differs from the reference's, on the first sample."""
    inputs = _of_the_model(runner, inputs)
    with (
        _exposed(runner, runner.own_build) as ours,
        _exposed(runner, reference, ours.engine.batch) as theirs,
    ):
        return divergence.steps(ours.taps, ours.run(inputs, 0), theirs.taps, theirs.run(inputs, 0))


def _of_the_model(runner: Runner, inputs: Arrays) -> Arrays:
    return runner.engine().inputs_of_model(inputs) if runner.spec.model.pipeline else inputs


def diverging_layers(runner: Runner, reference: Build, inputs: Arrays) -> str:
    """A note on the first layer at which the case differs from the reference."""
    try:
        steps = steps_from(runner, reference, inputs)
    except InferError as error:
        return f"no layer can be named: {str(error).splitlines()[0]}"
    if (first := divergence.first_to_diverge(steps)) is None:
        return "no layer can be named: those that the two models share agree on the first sample"
    worst = sorted((step for step in steps if step.loss_db > 0), key=lambda step: -step.loss_db)[:_NAMED]
    listed = ", ".join(f"{step.layer} ({step.loss_db:.1f} dB)" for step in worst)
    return (
        f"the first layer to diverge from the reference is {first.layer} ({first.type}), whose signal to "
        f"noise is {first.sqnr_db:.1f} dB; those that lose most are {listed}"
    )


@contextmanager
def explaining_non_finite(runner: Runner) -> Iterator[None]:
    """Adds the first layer that is not finite to a failure of the case's own engine."""
    try:
        yield
    except NonFiniteOutput as error:
        if error.title != str(runner.own_build):
            raise
        layers = _non_finite_layers(runner, runner.own_build, error.inputs)
        raise EngineError(error.problem + layers + error.last_output) from None


def _non_finite_layers(runner: Runner, build: Build, inputs: Arrays) -> str:
    """A sentence for the failure, or nothing."""
    try:
        inputs = _of_the_model(runner, inputs)
        with _exposed(runner, build) as ours:
            for sample in range(0, build.spec.batch, ours.engine.batch):
                if affected := divergence.not_finite(ours.taps, ours.run(inputs, sample)):
                    later = ", ".join(tap.layer for tap in affected[1 : _NAMED + 1])
                    spread = (
                        f" It spreads to {len(affected) - 1} more, starting with {later}." if later else ""
                    )
                    first = affected[0]
                    return f" The first layer that is not finite is {first.layer} ({first.type}).{spread}"
    except InferError:
        pass
    return ""
