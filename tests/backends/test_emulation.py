"""The CPU standing in for an accelerator, on the real ONNX Runtime."""

import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import onnx_models
import pytest
from locations import ROOT
from onnx import helper
from onnx_models import tensor

from pytest_infer.backends.tensorrt import dla_rules
from pytest_infer.models.onnx import graph as onnx_graph
from pytest_infer.tiny_models import models

GOOGLENET = Path(onnx.__file__).parent / "backend/test/data/light/light_inception_v1.onnx"
EMULATE = ("--infer-backend=dla", "--infer-missing=emulate")


def test_the_headline_command_works_in_a_clone_with_no_dla(laptop):
    shutil.copytree(ROOT / "example_suite", laptop.path / "example_suite")
    for name in ("conftest.py", "pyproject.toml"):
        shutil.copy(ROOT / name, laptop.path)
    laptop.write("tests/test_unrelated.py", "def test_it():\n    assert False")
    run = laptop.run("--infer-backend=dla", "--infer-batches=4,8,16")
    run.assert_outcomes(passed=15, skipped=6)
    run.stdout.re_match_lines(
        [
            rf".*\[dla-{precision}-b{batch}\] +0\.9\d+ .*\d\* +emulated$"
            for precision in ("fp16", "int8")
            for batch in (4, 8, 16)
        ]
    )
    assert "nothing here ran on the device" in run.text


def test_in_a_users_repo_an_absent_device_is_an_error(laptop):
    models.stack(laptop.path / "model.onnx")
    laptop.test("@pytest.mark.infer(model='model.onnx')\ndef test_it(infer):\n    infer.benchmark()")
    run = laptop.run("--infer-backend=dla,cuda,dcu,tensorrt")
    run.assert_outcomes(errors=4)
    assert "Backend dla is not available. TensorRT cannot be imported" in run.text
    assert "--infer-missing=emulate" in run.text
    laptop.run("--infer-backend=dla", "--infer-missing=skip").assert_outcomes(skipped=1)
    run = laptop.run("--infer-backend=cuda,trtexec", "--infer-missing=emulate")
    assert [(row["source"], "coverage" in row["metrics"]) for row in run.results] == [("emulated", False)] * 2


def test_a_limit_on_coverage_is_unjudged_where_placement_is_not_emulated(laptop):
    models.stack(laptop.path / "model.onnx")
    laptop.test("""
        @pytest.mark.infer(model="model.onnx")
        @pytest.mark.infer_limits(min_coverage=1)
        def test_it(infer):
            infer.agreement()
    """)
    run = laptop.run("--infer-backend=cuda", "--infer-missing=emulate")
    run.assert_outcomes(passed=1)
    assert [check["verdict"] for check in run.results[0]["checks"]] == ["unjudged"]


def test_on_xavier_only_googlenets_last_pooling_and_softmax_fall_back(laptop):
    laptop.test(f"""
        @pytest.mark.infer(model={str(GOOGLENET)!r}, options={{"gpu_fallback": True}})
        def test_it(infer):
            # Its weights are all one made-up constant, so its activations do pass 65504.
            with pytest.raises(EngineError, match="fp16 overflows at layer"):
                infer.benchmark()
    """)
    (row,) = laptop.run(*EMULATE, "--infer-option=chip=xavier").results
    reasons = ["Xavier's DLA averages only with count_include_pad=1", "Xavier's DLA has no Softmax"]
    assert (row["outcome"], list(row["fallbacks"].values())) == ("passed", reasons)
    # trtexec lists 140 layers on the DLA for the Caffe form, whose pooling counts its padding.
    assert row["metrics"]["coverage"] == pytest.approx(139 / 141)
    assert laptop.run(*EMULATE).results[0]["metrics"]["coverage"] == 1


def scaled(path, dtype=np.float32):
    """Grows its input a thousandfold and squashes it, so that no output shows an overflow."""
    nodes = [
        helper.make_node("MatMul", ["x", "up"], ["large"], "grow"),
        helper.make_node("Tanh", ["large"], ["y"], "squash"),
    ]
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    tensors = [tensor("x", ["N", 2], kind)], [tensor("y", ["N", 2], kind)]
    return onnx_models.save(path, nodes, *tensors, {"up": np.eye(2, dtype=dtype) * 1000})


@pytest.mark.parametrize("backend", ["dla", "cuda"])
def test_fp16_rounds_activations_and_names_the_layer_that_overflows(laptop, backend):
    scaled(laptop.path / "grows.onnx")
    scaled(laptop.path / "half.onnx", np.float16)
    nodes = [helper.make_node("Add", ["x", "big"], ["sum"]), helper.make_node("Sub", ["sum", "big"], ["y"])]
    tensors = [tensor("x", ["N", 2])], [tensor("y", ["N", 2])]
    onnx_models.save(laptop.path / "absorbs.onnx", nodes, *tensors, {"big": np.float32([2048])})
    laptop.test("""
        pytestmark = pytest.mark.infer(precisions=["fp16"])

        @pytest.mark.infer(models=["grows.onnx", "half.onnx"])
        def test_overflow(infer):
            assert infer.run([[65.0, -65.0]])["y"].tolist() == [[1, -1]]
            infer.run([[1.0, -70.0]])

        @pytest.mark.infer(model="absorbs.onnx")
        def test_rounding(infer):
            assert infer.run([[0.5, 3.25]])["y"].tolist() == [[0, 4]]
    """)
    run = laptop.run(f"--infer-backend={backend}", "--infer-missing=emulate")
    run.assert_outcomes(passed=1, failed=2)
    for row in run.results[:2]:
        assert "fp16 overflows at layer grow (MatMul): it reaches 70000" in row["message"]


@pytest.mark.usefixtures("workers_in_full_tier")
def test_nobody_can_take_an_emulated_row_for_a_measured_one(laptop, workers):
    onnx_models.identity(laptop.path / "model.onnx")
    laptop.test("""
        dataset = Dataset.from_arrays(np.eye(4), [0, 1, 2, 0])
        pytestmark = pytest.mark.infer(model="model.onnx", dataset=dataset)

        @pytest.mark.infer_limits(min_qps=1e12, max_p99_ms=1e9, min_top1=0.5)
        def test_limits(infer):
            infer.accuracy()
            infer.benchmark()

        def test_reads(infer):
            assert infer.benchmark().qps > 0

        @pytest.mark.infer_limits(min_top1=0.9)
        def test_breaches_and_reads(infer):
            infer.accuracy()
            assert infer.benchmark().p99_ms > 0
    """)
    run = laptop.run(*EMULATE, workers, "--junitxml=junit.xml", "--infer-save-baseline=base")
    run.assert_outcomes(passed=1, skipped=1, failed=1)
    checks = run.rows["test_limits[dla-fp16-b1]"]["checks"]
    assert [check["verdict"] for check in checks] == ["unjudged", "unjudged", "ok"]
    assert "emulated, BREACHED" in run.text
    names = [item.get("name") for item in ElementTree.parse(laptop.path / "junit.xml").iter("property")]
    assert "infer.emulated.qps" in names
    assert all(name.startswith("infer.emulated.") for name in names)

    file = laptop.path / "base/results.json"
    (entry,) = json.loads(file.read_text())["results"]
    assert (entry["source"], set(entry["metrics"])) == (
        "emulated",
        {"top1", "worst_class", "samples", "coverage", "dla_segments"},
    )
    file.write_text(file.read_text().replace('"emulated"', '"measured"'))
    run = laptop.run(*EMULATE, "-k", "test_limits", "--infer-baseline=base", "--infer-save-baseline=base")
    assert {check["verdict"] for check in run.results[0]["checks"] if check["kind"] == "stored"} == {
        "unjudged"
    }
    assert [row["source"] for row in json.loads(file.read_text())["results"]] == ["emulated", "measured"]
    laptop.run(*EMULATE, "-k", "test_limits", "--infer-strict").assert_outcomes(failed=1)


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.mark.parametrize(
    ("kind", "constants", "attributes", "reason"),
    [
        ("Conv", [ones(4, 4, 3, 3)], {"pads": [2] * 4, "strides": [8, 8]}, None),
        ("Conv", [ones(4, 4, 33, 1)], {}, "a kernel of 33, above 32"),
        ("Conv", [ones(4, 4, 3, 3)], {"strides": [9, 1]}, "a stride of 9"),
        ("Conv", [ones(4, 4, 3, 3)], {"pads": [0, 0, 0, 3]}, "padding that is not less"),
        ("Conv", [ones(8193, 4, 1, 1)], {}, "an axis of 8193"),
        ("ConvTranspose", [ones(4, 4, 2, 2)], {"strides": [2, 2]}, None),
        ("ConvTranspose", [ones(4, 4, 3, 3)], {"pads": [1] * 4}, "padding of 1"),
        ("ConvTranspose", [ones(4, 1, 2, 2)], {"group": 4}, "a group count of 4"),
        ("MaxPool", [], {"kernel_shape": [8, 8]}, None),
        ("AveragePool", [], {"kernel_shape": [9, 9]}, "a window of 9"),
        ("GlobalAveragePool", [], {}, "has no GlobalAveragePool"),
        ("Clip", [np.float32(0), np.float32(6)], {}, None),
        ("Clip", [np.float32(-1), np.float32(1)], {}, "must clip from 0"),
        ("LRN", [], {"size": 11}, "a window of 3, 5, 7 or 9"),
        ("Concat", [ones(2, 1, 40, 40)], {"axis": -3}, None),
        ("Concat", [ones(2, 4, 1, 40)], {"axis": 2}, "along the channels only"),
        ("Resize", [None, np.float32([1, 1, 8, 8])], {}, None),
        ("Resize", [None, np.float32([1, 1, 8, 8])], {"mode": "linear"}, "a scale of 8, above 4"),
        ("Resize", [None, np.float32([1, 1, 1.5, 1.5])], {}, "whole scales"),
        ("Transpose", [], {"perm": [0, 2, 3, 1]}, None),
        ("Reshape", [np.int64([8, 1, 40, 40])], {}, "cannot change the batch axis"),
        ("Reshape", [np.int64([2, 4, 1600])], {}, "needs 4-D tensors"),
        ("MatMul", [ones(40, 3)], {}, "needs a 2-D input"),
        ("Softmax", [], {"axis": 1}, None),
    ],
)
def test_the_documented_restrictions(tmp_path, kind, constants, attributes, reason):
    weights = {f"w{index}": np.asarray(each) for index, each in enumerate(constants) if each is not None}
    inputs = ["x", *(f"w{index}" * (each is not None) for index, each in enumerate(constants))]
    node = helper.make_node(kind, inputs, ["y"], "it", **attributes)
    onnx_models.save(
        tmp_path / "m.onnx", [node], [tensor("x", ["N", 4, 40, 40])], [tensor("y", None)], weights
    )
    graph = onnx_graph.make_static(tmp_path / "m.onnx", tmp_path / "static.onnx", 2, {})
    found = dla_rules.fallbacks(graph.operators, "orin", "fp16")
    assert len(graph.operators) == 1
    assert reason in found["it"] if reason else found == {}
