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

    labels = np.arange(int(os.environ.get("COUNT", 40))) % 4
    rows = np.column_stack([np.arange(len(labels)), np.eye(4)[labels]]).astype(np.float32)
    dataset = Dataset.from_arrays(rows, labels, preprocess=spoil)
    pytestmark = pytest.mark.infer(model="model.onnx", dataset=dataset)

    @pytest.mark.infer(batches=[1, 8])
    def test_top1(infer):
        infer.accuracy()

    def test_own(infer):
        infer.accuracy(mistakes, better="lower")
        infer.record("size", float(os.environ.get("SIZE", 10)), better="lower")
        infer.record("seed", len(os.environ.get("SIZE", "")), better="neither")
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
    monkeypatch.setenv("WRONG", "3 17 38")
    run = saved.run("--infer-baseline=base", workers)
    run.assert_outcomes(failed=3)
    assert "top1 regressed: 0.9250 against the baseline's 0.9750" in run.text
    assert (
        "3 of 40 samples went from right to wrong, and 1 the other way. Now wrong: #3, #17, #38." in run.text
    )
    assert "instruction_sets lacks avx9_vnni" in run.text
    assert "mistakes regressed: 3 against the baseline's 1" in run.text
    assert "--infer-accuracy-tolerance=0.05 would pass" in run.text
    saved.run("--infer-baseline=base", "--infer-accuracy-tolerance=0.05", "-k", "top1").assert_outcomes(
        passed=2
    )


def test_one_sample_is_forgiven_by_default_and_does_not_add_up(saved, monkeypatch):
    both = ("--infer-baseline=base", "--infer-save-baseline=base", "-k", "top1")
    monkeypatch.setenv("WRONG", "5 6")
    saved.run(*both).assert_outcomes(passed=2)
    saved.run(*both, "--infer-accuracy-tolerance=0").assert_outcomes(failed=2)
    monkeypatch.setenv("WRONG", "5 6 7")
    saved.run(*both).assert_outcomes(failed=2)


def test_a_recorded_metric_regresses_in_its_own_direction(saved, monkeypatch):
    monkeypatch.setenv("SIZE", "9")
    run = saved.run("--infer-baseline=base", "-k", "own")
    assert {check["metric"]: check["verdict"] for check in run.results[0]["checks"]} == {
        "mistakes": "ok",
        "size": "improved",
        "model_mb": "ok",
    }
    monkeypatch.setenv("SIZE", "11")
    assert "Regressed: size regressed" in saved.run("--infer-baseline=base", "-k", "own", "-vv").text


def test_a_change_in_preprocess_shows_on_the_samples_that_both_sides_scored(saved, monkeypatch):
    monkeypatch.setenv("COUNT", "44")
    saved.run("--infer-baseline=base", "--infer-strict", "-k", "top1").assert_outcomes(passed=2)
    monkeypatch.setenv("WRONG", " ".join(map(str, range(20))))
    run = saved.run("--infer-baseline=base", "-k", "top1")
    run.assert_outcomes(failed=2)
    assert (
        "top1 regressed: 0.5000 against the baseline's 0.9750 on the 40 samples that both scored" in run.text
    )
    monkeypatch.setenv("COUNT", "40")
    saved.run("--infer-baseline=base", "--infer-samples=20", "-k", "top1").assert_outcomes(failed=2)


def test_a_recorded_metric_on_other_data_is_unjudged_until_the_main_branch_renews_it(saved, monkeypatch):
    monkeypatch.setenv("COUNT", "44")
    run = saved.run("--infer-baseline=base", "--infer-strict", "-k", "own")
    run.assert_outcomes(failed=1)
    assert "scores are not compared, since the data is not the baseline's" in run.text
    saved.run("--infer-baseline=base", "--infer-save-baseline=base", "-k", "own").assert_outcomes(passed=1)
    monkeypatch.setenv("SIZE", "11")
    assert "size regressed" in saved.run("--infer-baseline=base", "-k", "own").text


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
