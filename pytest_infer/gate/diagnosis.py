"""After a wrong or non-finite output, runs the model again with every layer's result exposed."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_infer.backends.protocol import Arrays
from pytest_infer.engine.binding import bind_batch
from pytest_infer.engine.client import LoadedEngine, NonFiniteOutput
from pytest_infer.engine.runner import Runner
from pytest_infer.engine.spec import Build
from pytest_infer.errors import EngineError, InferError, Unsupported
from pytest_infer.measure import divergence
from pytest_infer.models.model import Model

if TYPE_CHECKING:
    from pytest_infer.models.onnx.taps import Tapped

_NAMED = 3


@dataclass(frozen=True)
class _Exposed:
    """An engine whose outputs include the result of every layer."""

    engine: LoadedEngine
    tapped: Tapped

    def run(self, inputs: Arrays, sample: int) -> Arrays:
        """One sample where the model allows it, since every layer's result for a whole batch is large."""
        size = self.engine.batch
        part = {
            name: values[sample : sample + size] if values.ndim else values for name, values in inputs.items()
        }
        return self.engine.run_unchecked(bind_batch(part, self.engine.info.inputs))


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
            tapped = write_tapped(source, path)
        except Exception as error:  # onnx's and protobuf's exceptions share no other base.
            raise Unsupported(f"{source} cannot be rewritten: {error}") from None
        spec = replace(build.spec, batch=batch or (1 if tapped.takes_any_batch else build.spec.batch))
        if source == build.path:
            copy = replace(build, spec=spec, path=path)
        else:
            copy = runner.build(replace(spec, model=Model(path, shapes=spec.model.shapes)))
        with closing(runner.load(copy)) as engine:
            yield _Exposed(engine, tapped)


def diverging_layers(runner: Runner, reference: Build, inputs: Arrays) -> str:
    """A note on the first layer at which the case differs from the reference."""
    try:
        with (
            _exposed(runner, runner.own_build) as ours,
            _exposed(runner, reference, ours.engine.batch) as theirs,
        ):
            steps = divergence.steps(
                ours.tapped.taps, ours.run(inputs, 0), theirs.tapped.taps, theirs.run(inputs, 0)
            )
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
        with _exposed(runner, build) as ours:
            for sample in range(0, build.spec.batch, ours.engine.batch):
                if affected := divergence.not_finite(ours.tapped.taps, ours.run(inputs, sample)):
                    later = ", ".join(tap.layer for tap in affected[1 : _NAMED + 1])
                    spread = (
                        f" It spreads to {len(affected) - 1} more, starting with {later}." if later else ""
                    )
                    first = affected[0]
                    return f" The first layer that is not finite is {first.layer} ({first.type}).{spread}"
    except InferError:
        pass
    return ""
