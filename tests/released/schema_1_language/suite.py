"""The tests that wrote the baseline and the report beside them, as test_model.py."""

import numpy as np
import pytest

from pytest_infer import Dataset

# Timings vary between machines, and these tests are about which checks are made.
pytestmark = pytest.mark.infer(model="bigram.py", duration=0.05, stored_tolerance="90000%")
TOKENS = Dataset.from_arrays({"input_ids": np.arange(24).reshape(4, 6) % 7})


@pytest.mark.infer(dataset="prompts.txt")
def test_generated(infer):
    infer.generate(max_tokens=4)
    infer.generate("Hello", max_tokens=3, concurrency=2, label="busy")


@pytest.mark.infer(dataset=TOKENS)
def test_perplexity(infer):
    infer.accuracy("perplexity")


@pytest.mark.infer(dataset="speech")
def test_speech(infer):
    infer.accuracy("wer", "cer")


@pytest.mark.infer(model="colours.onnx", threads=[1, 2], options={"graph_optimization": ["basic", "all"]})
def test_swept(infer):
    infer.benchmark(np.ones((1, 3), "f"))


@pytest.mark.skip(reason="A report keeps this reason.")
def test_skipped(infer):
    infer.benchmark()
