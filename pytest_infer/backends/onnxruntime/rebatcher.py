"""Builds a model with a dynamic batch from an ONNX file whose batch is fixed, for `--infer-rebatch`."""

from __future__ import annotations

from itertools import islice
from pathlib import Path

from pytest_infer.backends.onnxruntime.build import calibration_for, declared_inputs
from pytest_infer.backends.onnxruntime.cpu import CpuBackend
from pytest_infer.backends.onnxruntime.engine import CUSTOM_OPS, custom_ops_everywhere, libraries
from pytest_infer.backends.protocol import Arrays, BuildJob

_FILE = "model.onnx"


class Rebatcher(CpuBackend):
    """Stands in for a backend in the process that rebatches. One file serves every batch size."""

    def build(self, job: BuildJob) -> Path:
        from pytest_infer.models.derive import rebatch

        inputs, data, batch = declared_inputs(job), calibration_for(job), job.case.batch
        axes = {each.name: job.batch_axes.get(each.name, 0) for each in inputs}
        size = int(next(e.shape[axis] or 1 for e in inputs if e.shape and (axis := axes[e.name]) is not None))

        def calls(count: int) -> list[Arrays]:
            return rebatch.different_calls(list(islice(data.batches(), count)), axes, count)

        def free(folder: Path) -> None:
            rebatch.free_batch(job.model, folder / _FILE, axes, size, calls(rebatch.SEARCH_CALLS))

        def check(folder: Path) -> None:
            rebatch.require_same_outputs(job.model, freed, axes, calls(-(-batch // size)), batch)

        key = {"rebatched": job.model_sha256, "revision": rebatch.REVISION, "axes": axes, "on": data.sha256}
        with custom_ops_everywhere(libraries(job.case.options.get(CUSTOM_OPS, ()))):
            freed = job.cached(key, free) / _FILE
            job.cached(key | {"checked at batch": batch}, check)
        return freed
