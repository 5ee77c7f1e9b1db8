import ast
import json
import shutil
from pathlib import Path

import numpy as np
import onnx_models
import pytest
from command import command, refusal
from faulty_server import serving
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto
from onnx.helper import make_node
from onnx_models import save, tensor
from prerequisites import require_module

from pytest_infer.cli.init import template
from pytest_infer.cli.init.dummy_inputs import GuessedInput
from pytest_infer.cli.init.smoke_run import Fit
from pytest_infer.devices import locks

pytestmark = pytest.mark.usefixtures("forked_engines")

WORKLOAD = {"model": "net-onnx", "test_perf": True, "test_accuracy": True, "test_numeric": True, "clients": 3}


@pytest.fixture(autouse=True)
def own_leases(suite, monkeypatch, tmp_path):
    monkeypatch.setattr(locks, "default_folder", lambda: tmp_path / "leases")


def init(*arguments):
    said = command("init", *arguments)
    assert said.status == 0, said.text
    return said.text


def passing(suite):
    run = suite.run()
    assert run.ret == 0, run.text
    return {name: row for name, row in run.rows.items() if row["outcome"] == "passed"}


def any_image(path):
    nodes = [make_node("Conv", ["image", "w"], ["y"])]
    weights = {"w": np.ones((1, 3, 1, 1), np.float32)}
    return save(path, nodes, [tensor("image", ["N", "C", "H", "W"])], [tensor("y", None)], weights)


def of_every_type(path):
    inputs = [
        tensor("ids", ["N", "length"], TensorProto.INT64),
        tensor("mask", ["N", "length"], TensorProto.BOOL),
        tensor("pixels", ["N", 4, 4, 3], TensorProto.UINT8),
        tensor("words", ["N"], TensorProto.STRING),
        tensor("scale", []),
    ]
    # Like a transformer with 20 positions, it fails on anything longer.
    nodes = [
        make_node("Shape", ["ids"], ["length"], start=1),
        make_node("Gather", ["positions", "length"], ["y"]),
        make_node("Where", ["mask", "ids", "ids"], ["z"]),
    ]
    outputs = [tensor("y", None), tensor("z", None, TensorProto.INT64)]
    return save(path, nodes, inputs, outputs, {"positions": np.zeros(20, np.float32)})


def half(path):
    x, y = (tensor(name, ["N", 4], TensorProto.FLOAT16) for name in "xy")
    return save(path, [make_node("Mul", ["x", "w"], ["y"])], [x], [y], {"w": np.ones(4, np.float16)})


def test_the_tests_pass_with_no_edit(suite):
    init(onnx_models.mlp('it\'s "é".v1.onnx'))
    assert "fixed at 3" in init(onnx_models.mlp("fixed.onnx", batch=3), "-o", "deep/test_fixed.py")
    assert "fails at batch size 4" in init(onnx_models.baked_batch("baked.onnx"))
    assert "guessed: image (3, 224, 224)" in init(any_image("models/image.onnx").absolute())
    assert "guessed" not in init("models/image.onnx", "--shape=image=3x8x8", "-o", "test_sized.py")
    assert "ids (16,), mask (16,)" in init(of_every_type("types.onnx"))
    init(half("half.onnx"))
    init(
        suite.write("pipeline.py", "def load(case): return lambda inputs: {'y': inputs['x']}"), "--shape=x=2"
    )
    assert str(suite.path) not in Path("test_image.py").read_text()
    assert 'shapes={"image": (3, 8, 8)}' in Path("test_sized.py").read_text()
    assert passing(suite).keys() == {
        *(f"test_{name}[cpu-fp32-b{n}]" for name in ("it_s_e_v1", "image", "types") for n in (1, 4)),
        *(f"test_{name}-b{n}]" for name in ("half[cpu-fp16", "pipeline[python-fp32") for n in (1, 4)),
        "test_fixed[cpu-fp32-b3]",
        "test_baked[cpu-fp32-b1]",
    }


def test_a_model_that_fails_on_made_up_inputs_gets_a_test_and_a_warning(suite):
    model = suite.write("picky.py", "def load(case): return lambda inputs: inputs['prompt']")
    assert "needs an edit before it passes" in init(model)
    assert Path("test_picky.py").exists()


def test_refusals_write_nothing(suite):
    onnx_models.mlp("m.onnx")
    suite.write("test_m.py", "mine")
    suite.write("cut.onnx", "not a model")
    suite.write("other.json", "[1]")
    suite.write("sizes.json", json.dumps({"model": "n", "batch_sizes": [0]}))
    before = sorted(suite.path.iterdir())
    for arguments, words in [
        (["m.onnx"], "test_m.py exists already"),
        (["mm.onnx"], "Did you mean 'm.onnx'"),
        (["cut.onnx"], "not an ONNX model"),
        (["m.onnx", "-o", "test.txt"], "pytest cannot run"),
        (["m.onnx", "-o", "test_n.py", "--backend=cpuu"], "Did you mean 'cpu'?"),
        (["m.onnx", "-o", "test_n.py", "--shape=16"], "--shape cannot be '16'"),
        (["m.onnx", "-o", "test_n.py", "--shape=z=16"], "'z', which is no input"),
        (["m.onnx", "--model=m.onnx"], "--model goes with"),
        (["other.json"], "not a ByteMLPerf workload"),
        (["sizes.json"], "batch_sizes in sizes.json"),
        (["absent.json"], "absent.json: No such file"),
    ]:
        assert words in refusal("init", *arguments)
    assert "In a test, relative paths" in refusal("init", "nowhere")
    assert sorted(suite.path.iterdir()) == before
    assert Path("test_m.py").read_text() == "mine"


def test_workloads(suite):
    any_image("perf/general_perf/model_zoo/regular/net.onnx")
    entry = {"model_path": "general_perf/model_zoo/regular/net.onnx", "input_shape": {"image": [1, 3, 8, 8]}}
    suite.write("perf/general_perf/model_zoo/net-onnx.json", json.dumps(entry))
    workload = suite.write("perf/general_perf/workloads/net-onnx.json", "")
    workload.write_text(json.dumps(WORKLOAD | {"batch_sizes": [2, 8]}), encoding="utf-16")
    assert "clients are left out" in init(workload)
    suite.write("lone.json", json.dumps(WORKLOAD | {"model": "lone", "compile_only": True}))
    init("lone.json", f"--model={onnx_models.embedding('words.onnx')}")
    rows = passing(suite)
    assert rows.keys() == {
        *(f"test_{name}[cpu-fp32-b{n}]" for name in ("speed", "agreement") for n in (2, 8)),
        "test_compiles[cpu-fp32-b1]",
    }
    assert rows["test_speed[cpu-fp32-b2]"]["model"] == "net-onnx"
    assert "(3, 8, 8)" in Path("test_net_onnx.py").read_text()


def test_a_workload_whose_model_is_not_at_hand(shared):
    assert "run init with --model" in init(shared / "logs" / "bytemlperf-workload-resnet50-tf.json")
    assert "batches=[4, 8, 16, 32, 64]" in Path("test_resnet50_tf_fp32.py").read_text()


def test_tflite(suite, shared):
    require_module("ai_edge_litert")
    for model in (shared / "data" / "tflite").glob("*.tflite"):
        assert "needs an edit" not in init(shutil.copy(model, "."))
    cases = {(row["backend"], row["precision"]) for row in passing(suite).values()}
    assert cases == {("litert", "fp32"), ("litert", "int8")}


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.text(min_size=1), st.sampled_from(["random", "ones"]))
def test_users_text_stays_text_in_the_source(text, fill):
    fit = Fit(batches=(1,), inputs=(GuessedInput(text, "float32", (None, 2), fill, sized=True),))
    tree = ast.parse(template.render(text, text, text, fit, None).encode())
    assert sum(isinstance(node, ast.Constant) and node.value == text for node in ast.walk(tree)) >= 3


def test_batch_axes_lengths_and_caches(suite):
    def written(name, text, *arguments, **weights):
        said = init(onnx_models.parsed(f"{name}.onnx", text, **weights), *arguments)
        return said + Path(f"test_{name}.py").read_text()

    text = "g (float[time,{},8] x) => (float[?,8] y) {{ y = ReduceMax<axes=[0], keepdims=0>(x) }}"
    assert "x on axis 1" in written("named", text.format("batch"))
    assert "batch_axis=1" in written("told", text.format("?"), "--batch-axis=1")
    assert "Run init again with --batch-axis" in written("doubt", text.format("?"))
    Path("test_doubt.py").unlink()
    assert "batch_axis=None" in written(
        "picture", "g (float[3,h,w] x) => (float y) { y = ReduceMax<keepdims=0>(x) }"
    )
    text = """g (float[?,8] x, float[2,?,8] h, int64 sr) => (float[?,16] y) {
        a = Gather(h, i) y = Concat<axis=1>(x, a) }"""
    source = written("state", text, i=np.int64(0))
    assert all(words in source for words in ('batch_axis={"h": 1}', "(2, batch, 8)", "np.full((), 16000"))
    text = """g (float[N,80,T] audio, int64[N] audio_lens, int64[N,40] text, int32[N] text_length,
        float[N,2,past_length,4] past) => (float[N,80,T] y) { y = Relu(audio) }"""
    source = written("lengths", text)
    assert all(words in source for words in ("(batch,), 128, np.int64", "(batch,), 40, np.int32", "2, 0, 4)"))
    shapes = {
        name.partition("[")[0] + name[-3:-1]: row["timed_on"][""] for name, row in passing(suite).items()
    }
    assert len(shapes) == 9
    assert shapes["test_namedb4"] == shapes["test_toldb4"] == "128x4x8"
    assert shapes["test_pictureb1"] == "3x224x224"


def test_options_and_int8_with_no_dataset(suite):
    init(onnx_models.small_cnn("cnn.onnx"), "--option=graph_optimization=extended")
    assert 'options={"graph_optimization": "extended"}' in Path("test_cnn.py").read_text()
    run = suite.run("--infer-precisions=fp32,int8")
    run.assert_outcomes(passed=4)
    assert "calibrated on the test's inputs alone" in run.text
    assert "has no option 'spining'" in refusal("init", "cnn.onnx", "-o", "test_2.py", "--option=spining=0")
    assert "--batch-axis cannot be" in refusal("init", "cnn.onnx", "-o", "test_2.py", "--batch-axis=first")


def test_a_server_gets_a_test_that_generates(suite):
    require_module("httpx")
    with serving() as server:
        assert "does not load a language model" in init(server.url)
        (row,) = passing(suite).values()
    assert row["metrics"]["ttft_ms"] > 0


def test_init_writes_no_test_of_generation_for_a_kind_that_it_does_not_know(tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": ["DistilBertForTokenClassification"]}')
    (tmp_path / "model.safetensors").touch()
    said = command("init", tmp_path, "-o", tmp_path / "test_a.py")
    assert (said.status, "DistilBertForTokenClassification" in said.text) == (2, True)
    assert not (tmp_path / "test_a.py").exists()
