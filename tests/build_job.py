"""A BuildJob for tests that drive a backend without the plugin."""

import hashlib

from pytest_infer.backends.protocol import Calibration, Case
from pytest_infer.models.model_files import sha256_of
from pytest_infer.storage.cache import Cache


def case(precision="fp32", batch=1, threads=1, options=None):
    return Case(batch=batch, precision=precision, device="3", threads=threads, options=options or {})


class Job:
    """`samples` is the calibration data of the model's only input."""

    def __init__(self, model, cache, samples=None, is_variant=False, keep_float=(), **case_arguments):
        self.batch_axes, self.keep_float = {}, keep_float
        self.model, self.is_variant, self.shapes = model, is_variant, {}
        self.model_sha256 = sha256_of(model)
        self.case = case(**case_arguments)
        self.entry = self.calibration_batch = None
        self._cache, self._samples = Cache(cache), samples

    def calibration(self, inputs, batch):
        assert self._samples is not None, "this build should need no calibration"
        self.calibration_batch = batch
        (tensor,) = inputs
        batches = [{tensor.name: self._samples[i : i + batch]} for i in range(0, len(self._samples), batch)]
        return Calibration(hashlib.sha256(self._samples.tobytes()).hexdigest(), lambda: batches)

    def cached(self, key, make):
        self.entry = self._cache.entry(key, make)
        return self.entry.folder
