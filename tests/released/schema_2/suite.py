"""The tests that wrote the files beside them in schema 2, as test_model.py. They are never written again.

Their models and data are those of schema_1_operations. The baseline and report.json come from one run.
judged.json is a later run against that baseline, with other options and a tolerance that a slowdown broke.
"""

import numpy as np
import pytest

# Timings vary between machines, and these tests are about which checks are made.
pytestmark = pytest.mark.infer(
    duration=0.05, max_duration=2, tolerance="90000%", tail_tolerance="90000%", stored_tolerance="900000%"
)
cnn = pytest.mark.infer(model="cnn.onnx", dataset="data.npz", batches=[2], accuracy_tolerance=0.2)


def misses(predictions, labels):
    return float((np.argmax(predictions, axis=-1) != np.asarray(labels)).mean())


@cnn
@pytest.mark.infer(precisions=["fp32", "fp16", "int8"])
@pytest.mark.infer_limits(max_top1_drop=0.3)
def test_scores(infer):
    infer.accuracy("top1", "f1")
    infer.accuracy(misses, better="lower", label="own")
    infer.agreement()
    infer.record("prepare_ms", 2.5)
    infer.record("seed", 7, better="neither")


@cnn
def test_timings(infer):
    infer.benchmark()
    infer.benchmark(label="two", concurrency=2)
    infer.benchmark(label="two_offline", scenario="offline")
    infer.benchmark(label="served", scenario="server", queries_per_s=400)


@cnn
def test_compared(infer):
    infer.compare(precision="int8")
    infer.profile()


@cnn
@pytest.mark.infer(backends=["dla"], precisions=["fp16"], options={"gpu_fallback": True})
def test_emulated(infer):
    infer.accuracy("top1")
    infer.benchmark()


@pytest.mark.infer(model="bigram.py", dataset="prompts.txt")
def test_generated(infer):
    infer.generate(max_tokens=4)
    infer.generate("Hello", max_tokens=3, concurrency=2, label="busy")


def test_imported(infer):
    infer.ingest("trtexec.log")
    infer.ingest("trtexec.log", label="again")


def test_estimated(infer):
    infer.ingest("kneron.txt")


@cnn
def test_slices_and_capacity(infer):
    infer.accuracy("top1", by=lambda meta: meta["index"] % 2)
    infer.capacity(max_p50_ms=500)
