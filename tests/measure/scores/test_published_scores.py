"""Real models on real data give their known scores, through the plugin."""

import gzip
import json
import subprocess
import sys

import numpy as np
import onnx_models
import pytest
from onnx import TensorProto, helper
from prerequisites import absent, require_downloads, require_module


@pytest.fixture(scope="module")
def models(shared, tmp_path_factory):
    require_downloads()
    folder = tmp_path_factory.mktemp("models")
    build = subprocess.run(
        [sys.executable, shared / "tools" / "build_models.py", folder], capture_output=True, text=True
    )
    if "LocalEntryNotFoundError" in build.stderr:
        absent("the Hugging Face hub cannot be reached")
    assert build.returncode == 0, build.stderr
    return folder


def right(row, metric):
    return round(row["metrics"][metric] * row["metrics"]["samples"], 6), row["metrics"]["samples"]


@pytest.mark.full_tier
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


def test_coco(suite, shared):
    folder = shared / "data/coco"
    images = json.loads((folder / "instances_val2014_100.json").read_text())["images"]
    found = json.loads((folder / "instances_val2014_fakebbox100_results.json").read_text())
    table = np.zeros((len(images), 100, 6))
    for rows, image in zip(table, images, strict=True):
        for row, each in enumerate(each for each in found if each["image_id"] == image["id"]):
            rows[row] = [*each["bbox"], each["score"], each["category_id"]]
    # The published figures are for given detections, so the model looks them up.
    onnx_models.save(
        suite.path / "detector.onnx",
        [helper.make_node("Gather", ["table", "image"], ["rows"])],
        [onnx_models.tensor("image", ["N"], TensorProto.INT64)],
        [onnx_models.tensor("rows", ["N", 100, 6], TensorProto.DOUBLE)],
        {"table": table},
    )
    names = ["map", "map50", "map75", "map_small", "map_medium", "map_large"]
    names += ["mar1", "mar10", "mar100", "mar_small", "mar_medium", "mar_large"]
    suite.test(f"""
        import json
        from pathlib import Path

        coco = json.loads(Path("{folder}/instances_val2014_100.json").read_text())
        images = Dataset.from_samples([
            (index, [each for each in coco["annotations"] if each["image_id"] == image["id"]])
            for index, image in enumerate(coco["images"])
        ])

        def records(outputs, meta):
            return [dict(bbox=row[:4], score=row[4], category_id=row[5]) for row in outputs["rows"] if row[5]]

        @pytest.mark.infer(model="detector.onnx", dataset=images, batches=[1, 8])
        def test_coco(infer):
            infer.accuracy(*{names}, postprocess=records)
    """)
    run = suite.run()
    run.assert_outcomes(passed=2)
    published = json.loads((folder / "pycocotools_bbox_stats.json").read_text())
    for row in run.results:
        assert round(row["metrics"]["map"], 6) == 0.504581
        assert [row["metrics"][name] for name in names] == pytest.approx(published, abs=1e-9)


def test_resnets(suite, shared, models):
    require_module("openvino")
    suite.test(f"""
        images = Dataset.from_images(
            "{shared}/data/imagenet125/labels.tsv",
            preprocess=imagenet_preprocess(resize=235, interpolation="bicubic"),
        )
        zoo = [Model(f"{models}/{{name}}.a1_in1k.onnx", name=name) for name in ("resnet18", "resnet50")]

        @pytest.mark.infer(models=zoo, dataset=images, batches=[1, 8])
        def test_float(infer):
            infer.accuracy()

        @pytest.mark.infer(model=zoo[0], backends=["cpu", "openvino"])
        def test_arithmetic(infer):
            assert infer.profile().by_type()["Conv"].macs == 1_813_561_344

        @pytest.mark.infer(model=zoo[0], dataset=images, precisions=["int8"])
        def test_int8(infer):
            infer.accuracy()
    """)
    run = suite.run("-n2")
    run.assert_outcomes(passed=7)
    for name, top1, top5 in [("resnet18", 100, 117), ("resnet50", 118, 124)]:
        for batch in (1, 8):
            row = run.rows[f"test_float[{name}-cpu-fp32-b{batch}]"]
            assert (right(row, "top1"), right(row, "top5")) == ((top1, 125), (top5, 125))
    assert run.rows["test_int8[cpu-int8-b1]"]["metrics"]["top1"] >= 100 / 125 - 0.03


def test_sst2(suite, shared, models):
    require_module("tokenizers")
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

        rows = Dataset.from_table(
            "{shared}/data/sst2/dev.tsv",
            preprocess=lambda row: tokenizer.encode(row["sentence"]).ids,
            collate=pad,
        )

        @pytest.mark.infer(model="{models}/distilbert-sst2.onnx", dataset=rows, batches=[1, 5])
        def test_sst2(infer):
            infer.accuracy("top1", "f1")
    """)
    run = suite.run("-n2")
    run.assert_outcomes(passed=2)
    for row in run.results:
        assert right(row, "top1") == (794, 872)
        assert row["metrics"]["f1"] == pytest.approx(0.913717, abs=1e-6)
