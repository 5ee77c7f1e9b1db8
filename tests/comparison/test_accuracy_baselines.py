"""Accuracy and recorded metrics against a baseline, on ONNX Runtime."""

import json

import numpy as np
import onnx_models
import pytest

SUITE = """
    import os

    def spoil(sample):
        index, scores = int(sample[0]), sample[1:]
        return np.roll(scores, 1) if str(index) in os.environ.get("WRONG", "").split() else scores

    def mistakes(predictions, labels):
        return sum(p != l for p, l in zip(predictions, labels))

    labels = np.arange(40) % 4
    rows = np.column_stack([np.arange(len(labels)), np.eye(4)[labels]]).astype(np.float32)
    dataset = Dataset.from_arrays(rows, labels, preprocess=spoil)
    pytestmark = pytest.mark.infer(model="model.onnx", dataset=dataset)

    @pytest.mark.infer(batches=[1, 8])
    def test_top1(infer):
        infer.accuracy()

    def test_own(infer):
        infer.accuracy(mistakes, better="lower")
"""


@pytest.fixture
def saved(suite, monkeypatch):
    onnx_models.identity(suite.path / "model.onnx")
    suite.test(SUITE)
    monkeypatch.setenv("WRONG", "5")
    suite.run("--infer-save-baseline=base").assert_outcomes(passed=3)
    return suite


def test_a_drop_names_the_samples_and_a_missing_instruction_set(saved, monkeypatch, workers):
    file = saved.path / "base/results.json"
    file.write_text(file.read_text().replace('"instruction_sets": "', '"instruction_sets": "avx9_vnni '))
    monkeypatch.setenv("WRONG", "3 17 29 38")
    run = saved.run("--infer-baseline=base", workers)
    run.assert_outcomes(failed=3)
    assert "top1 regressed: 0.9000 against the baseline's 0.9750" in run.text
    assert "4 of 40 samples went from right to wrong, and 1 the other way." in run.text
    assert "#17: label 1, baseline 1, candidate 2" in run.text
    assert "instruction_sets lacks avx9_vnni" in run.text
    assert "mistakes regressed: 4 against the baseline's 1" in run.text
    saved.run("--infer-baseline=base", "--infer-accuracy-tolerance=0.075", "-k", "top1").assert_outcomes(
        passed=2
    )


def test_the_derived_int8_model_is_kept_with_its_external_data(suite):
    onnx_models.with_external_data(onnx_models.small_cnn(suite.path / "model.onnx"))
    np.savez(suite.path / "data.npz", x=np.random.default_rng(0).random((8, 3, 8, 8), np.float32))
    suite.test("""
        @pytest.mark.infer(model="model.onnx", dataset="data.npz", precisions=["fp32", "int8"],
                           tolerance="900%", tail_tolerance="9000%", stored_tolerance="9000%")
        def test_it(infer):
            infer.benchmark()
    """)
    suite.run("--infer-save-baseline=base").assert_outcomes(passed=2)
    fp32, int8 = json.loads((suite.path / "base/results.json").read_text())["results"]
    assert (suite.path / "base/models" / fp32["model_sha256"] / "model.onnx.data").is_file()
    assert b"QuantizeLinear" in (suite.path / "base/models" / int8["model_sha256"]).read_bytes()
    (suite.path / "model.onnx.data").unlink()
    onnx_models.small_cnn(suite.path / "model.onnx", seed=1)
    run = suite.run("--infer-baseline=base")
    run.assert_outcomes(passed=2)
    assert all(any("pairs" in check for check in row["checks"]) for row in run.results)
