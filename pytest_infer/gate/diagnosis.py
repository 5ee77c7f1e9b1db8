"""After a wrong or non-finite output, runs the model again with every layer's result exposed."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_infer.backends.protocol import Arrays
from pytest_infer.engine.binding import bind_batch
from pytest_infer.engine.client import LoadedEngine
from pytest_infer.engine.runner import Build, Rig
from pytest_infer.errors import InferError, Unsupported
from pytest_infer.measure import divergence
from pytest_infer.models.model import Model

if TYPE_CHECKING:
    from pytest_infer.models.onnx.taps import Tapped

_NAMED = 3


@dataclass(frozen=True)
class _Exposed:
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
def _exposed(rig: Rig, build: Build, batch: int | None = None) -> Iterator[_Exposed]:
    source = build.onnx_file()
    if source is None or rig.seat.source(build.subject.backend) == "estimated":
        raise Unsupported(f"the layers of {build} are not accessible")
    from pytest_infer.models.onnx.taps import write_tapped

    rig.progress(f"looking into the layers of {build}")
    with tempfile.TemporaryDirectory(dir=rig.workbench.scratch_folder) as folder:
        path = Path(folder, "tapped.onnx")
        try:
            tapped = write_tapped(source, path)
        except Exception as error:  # onnx's and protobuf's exceptions share no other base.
            raise Unsupported(f"{source} cannot be rewritten: {error}") from None
        subject = replace(
            build.subject, batch=batch or (1 if tapped.takes_any_batch else build.subject.batch)
        )
        if source == build.path:
            copy = replace(build, subject=subject, path=path)
        else:
            copy = rig.build(replace(subject, model=Model(path, shapes=subject.model.shapes)))
        with closing(rig.load(copy)) as engine:
            yield _Exposed(engine, tapped)


def diverging_layers(rig: Rig, build: Build, reference: Build, inputs: Arrays) -> str:
    """A note on where the two part ways."""
    try:
        with _exposed(rig, build) as ours, _exposed(rig, reference, ours.engine.batch) as theirs:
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


def non_finite_layers(rig: Rig, build: Build, inputs: Arrays) -> str:
    """A sentence for the failure, or nothing."""
    try:
        with _exposed(rig, build) as ours:
            for sample in range(0, build.subject.batch, ours.engine.batch):
                if spoilt := divergence.not_finite(ours.tapped.taps, ours.run(inputs, sample)):
                    later = ", ".join(tap.layer for tap in spoilt[1 : _NAMED + 1])
                    spread = f" It spreads to {len(spoilt) - 1} more, starting with {later}." if later else ""
                    first = spoilt[0]
                    return f" The first layer that is not finite is {first.layer} ({first.type}).{spread}"
    except InferError:
        pass
    return ""
