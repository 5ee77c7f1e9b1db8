"""Real models on real data give their known scores, through the plugin."""

import gzip
import subprocess
import sys

import numpy as np
import pytest


@pytest.fixture(scope="module")
def models(shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    build = subprocess.run(
        [sys.executable, shared / "tools" / "build_models.py", folder], capture_output=True, text=True
    )
    if "LocalEntryNotFoundError" in build.stderr:
        pytest.skip("the Hugging Face hub cannot be reached")
    assert build.returncode == 0, build.stderr
    return folder


def right(row, metric):
    return round(row["metrics"][metric] * row["metrics"]["samples"], 6), row["metrics"]["samples"]


def test_mnist(suite, shared):
    def read(name, offset):
        return np.frombuffer(gzip.decompress((shared / "data/mnist" / name).read_bytes()), np.uint8)[offset:]

    images = read("t10k-images-idx3-ubyte.gz", 16).reshape(-1, 1, 28, 28).astype(np.float32) / 255
    np.savez(suite.path / "mnist.npz", images=images, labels=read("t10k-labels-idx1-ubyte.gz", 8))
    suite.test(f"""
        @pytest.mark.infer(model="{shared}/data/mnist/mnist-12.onnx", dataset="mnist.npz", batches=[1, 4])
        def test_mnist(infer):
            infer.accuracy()
    """)
    run = suite.run()
    run.assert_outcomes(passed=1, skipped=1)
    assert right(run.rows["test_mnist[cpu-fp32-b1]"], "top1") == (9890, 10_000)


def test_resnets(suite, shared, models):
    suite.test(f"""
        images = Dataset.from_images(
            "{shared}/data/imagenet125/labels.tsv",
            preprocess=imagenet_preprocess(resize=235, interpolation="bicubic"),
        )
        zoo = [Model(f"{models}/{{name}}.a1_in1k.onnx", name=name) for name in ("resnet18", "resnet50")]

        @pytest.mark.infer(models=zoo, dataset=images, batches=[1, 8])
        def test_float(infer):
            infer.accuracy()

        @pytest.mark.infer(model=zoo[0], dataset=images, precisions=["int8"])
        def test_int8(infer):
            infer.accuracy()
    """)
    run = suite.run("-n2")
    run.assert_outcomes(passed=5)
    for name, top1, top5 in [("resnet18", 100, 117), ("resnet50", 118, 124)]:
        for batch in (1, 8):
            row = run.rows[f"test_float[{name}-cpu-fp32-b{batch}]"]
            assert (right(row, "top1"), right(row, "top5")) == ((top1, 125), (top5, 125))
    assert run.rows["test_int8[cpu-int8-b1]"]["metrics"]["top1"] >= 100 / 125 - 0.03


def test_sst2(suite, shared, models):
    from huggingface_hub import hf_hub_download

    vocabulary = hf_hub_download("distilbert/distilbert-base-uncased", "tokenizer.json")
    suite.test(f"""
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file("{vocabulary}")

        def pad(rows):
            ids = np.zeros((len(rows), max(map(len, rows))), np.int64)
            for padded, row in zip(ids, rows):
                padded[: len(row)] = row
            return {{"input_ids": ids, "attention_mask": ids != 0}}

        def f1(predictions, labels):
            hits = sum(p == l == 1 for p, l in zip(predictions, labels))
            return 2 * hits / (sum(predictions) + sum(labels))

        rows = Dataset.from_table(
            "{shared}/data/sst2/dev.tsv",
            preprocess=lambda row: tokenizer.encode(row["sentence"]).ids,
            collate=pad,
        )

        @pytest.mark.infer(model="{models}/distilbert-sst2.onnx", dataset=rows, batches=[1, 5])
        def test_sst2(infer):
            infer.accuracy("top1", f1)
    """)
    run = suite.run("-n2")
    run.assert_outcomes(passed=2)
    for row in run.results:
        assert right(row, "top1") == (794, 872)
        assert row["metrics"]["f1"] == pytest.approx(0.913717, abs=1e-6)
