"""Gives a build the data that it calibrates a quantised model on."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pytest_infer.backends import fitting
from pytest_infer.backends.protocol import Arrays, Tensor
from pytest_infer.child.server import Message
from pytest_infer.datasets import examples
from pytest_infer.datasets.dataset import Dataset
from pytest_infer.engine import binding
from pytest_infer.engine.session import Session
from pytest_infer.engine.spec import CaseSpec
from pytest_infer.errors import InputError
from pytest_infer.models.batch_axes import BatchAxes

CALIBRATION_SAMPLES = 64


@dataclass(frozen=True)
class BuildData:
    """The data that a test can give a build."""

    session: Session
    calibration: Dataset | None
    dataset: Dataset | None
    given_inputs: object
    through_pipeline: Callable[[CaseSpec, Iterable[Arrays]], Iterator[Arrays]]
    """Turns batches into what a spec's pipeline passes to its model."""

    def for_pipeline(self, dataset: Dataset | None, count: int | None, size: int) -> Iterator[Arrays]:
        """Batches of a dataset as a pipeline gets them, or else the test's own inputs."""
        if dataset is None:
            return (fitting.bind(each, None) for each in examples.batches_in(self.given_inputs))
        samples = self.session.samples(dataset)
        return (fitting.bind(each.inputs, None) for each in samples.batches(samples.subset(count), size))

    def for_calibration(
        self, spec: CaseSpec, tensors: Sequence[Tensor], axes: BatchAxes, batch: int, notes: list[str]
    ) -> Message:
        """Writes the batches to calibrate on, and returns their path and digest. It adds to `notes`.

        They come from the first there is of `calibration`, `dataset` and `given_inputs`, or are random.
        """
        size = 1 if axes.is_unbatched else batch
        dataset, count = self.calibration, None
        if dataset is None:
            dataset, count = self.dataset, CALIBRATION_SAMPLES
        if dataset is None:
            notes.append(
                "calibrated on the test's inputs alone, which serves for timing; "
                "for answers that count, give the infer marker calibration= or dataset="
            )
            if spec.model.pipeline and self.given_inputs is not None:
                return self.session.calibration(
                    None, "", self._passed_to_run(spec, None, None, tensors, axes, size)
                )
            return self.session.calibration(None, "", self._inputs(spec, tensors, axes, size))
        samples = self.session.samples(dataset)
        if count is not None:
            notes.append(
                f"calibrated on {min(count, len(samples))} samples of the dataset that is also scored; "
                "calibration= keeps them apart"
            )
        if spec.model.pipeline:
            key = repr((count, tensors, size, spec.batch, spec.model.pipeline, spec.model.path))
            return self.session.calibration(
                samples, key, self._passed_to_run(spec, dataset, count, tensors, axes, size)
            )
        batches = (
            binding.bind_samples(each, tensors, axes) for each in samples.batches(samples.subset(count), size)
        )
        return self.session.calibration(samples, repr((count, tensors, size, axes)), batches)

    def _passed_to_run(
        self,
        spec: CaseSpec,
        dataset: Dataset | None,
        count: int | None,
        tensors: Sequence[Tensor],
        axes: BatchAxes,
        size: int,
    ) -> Iterator[Arrays]:
        passed = self.through_pipeline(spec, self.for_pipeline(dataset, count, spec.batch))
        if all(axes.of_input(tensor.name) == (0,) for tensor in tensors) and not axes.fixed_size:
            passed = _in_batches_of(size, passed)
        return (fitting.bind_batch(inputs, tensors) for inputs in passed)

    def _inputs(self, spec: CaseSpec, tensors: Sequence[Tensor], axes: BatchAxes, size: int) -> list[Arrays]:
        if self.given_inputs is not None:
            given = (fitting.bind(each, None) for each in examples.batches_in(self.given_inputs))
            names = [tensor.name for tensor in tensors]
            given = (
                dict(zip(names, e.values(), strict=True)) if len(e) == len(names) == 1 else e for e in given
            )
            return [fitting.bind(binding.some_samples(each, axes, 0, size), tensors) for each in given]
        shapes = spec.model.shapes
        try:
            return [binding.random_inputs(binding.sized(tensors, shapes, axes), shapes, axes, size)]
        except InputError:
            raise InputError(
                "Quantising or rebatching this model needs samples. Give the infer marker calibration= or "
                "dataset=, "
                'or give a quantised file with Model(variants={"int8": ...}).'
            ) from None


def _in_batches_of(size: int, batches: Iterable[Arrays]) -> Iterator[Arrays]:
    """Cuts or repeats each batch along its first axis, where a calibration wants one size."""
    for inputs in batches:
        counts = {len(values) if values.ndim else 0 for values in inputs.values()}
        if len(counts) > 1 or not (count := counts.pop()):
            yield inputs
            continue
        for start in range(0, count, size):
            yield {name: values[np.arange(start, start + size) % count] for name, values in inputs.items()}
