import subprocess
import sys

import numpy as np
import onnx
import onnx_models
import onnxruntime
import pytest
from build_job import Job, case
from onnx import TensorProto, helper
from prerequisites import import_required

from pytest_infer.backends.onnxruntime.cpu import CpuBackend
from pytest_infer.backends.onnxruntime.engine import SessionSettings, import_runtime, open_session
from pytest_infer.backends.protocol import EngineInfo, Tensor
from pytest_infer.errors import EngineError, InputError, Unavailable

BACKEND = CpuBackend()
X = np.float32([[1, 2, 3, 4], [5, 6, 7, 8]])


def test_runs_several_inputs_and_outputs(tmp_path):
    path = onnx_models.two_by_two(tmp_path / "m.onnx")
    assert BACKEND.build(Job(path, tmp_path / "cache")) == path
    engine = BACKEND.load(path, case())
    assert engine.info == EngineInfo(
        device="3",
        precision="fp32",
        inputs=[Tensor("a", "float32", ("N", 4)), Tensor("b", "float32", ("N", 4))],
        coverage=1.0,
        runtime={"onnxruntime": import_runtime().__version__},
        notes=[],
    )
    inputs = {"a": X, "b": 3 * X}
    np.testing.assert_equal(engine.run(inputs), {"sum": 4 * X, "difference": -2 * X})
    np.testing.assert_equal(engine.bind(inputs)(), [4 * X, -2 * X])
    engine.close()


def test_loads_without_onnx_or_filelock(tmp_path):
    code = """
import os, pathlib, sys
sys.modules.update(onnx=None, filelock=None)
os.environ.pop("ORT_DISABLE_TELEMETRY", None)
from pytest_infer.backends.onnxruntime.cpu import Case, CpuBackend
case = Case(batch=1, precision="int8", device="0", threads=1, options={})
print(CpuBackend().load(pathlib.Path(sys.argv[1]), case).info.precision, os.environ["ORT_DISABLE_TELEMETRY"])
"""
    built = BACKEND.build(Job(onnx_models.mlp(tmp_path / "m.onnx"), tmp_path, precision="int8"))
    assert subprocess.check_output([sys.executable, "-c", code, built], text=True) == "int8 1\n"


def test_options_reach_the_session(tmp_path):
    given = {"graph_optimization": "BASIC", "spinning": "false", "memory_arena": 0}
    settings = SessionSettings.from_options({**given, "session.disable_prepacking": True})
    session = open_session(onnx_models.identity(tmp_path / "m.onnx"), "CPUExecutionProvider", 2, settings)
    options = session.get_session_options()
    assert (options.intra_op_num_threads, options.inter_op_num_threads) == (2, 1)
    assert (options.graph_optimization_level.name, options.enable_cpu_mem_arena) == (
        "ORT_ENABLE_BASIC",
        False,
    )
    assert options.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    assert options.get_session_config_entry("session.disable_prepacking") == "1"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"graph_optimisation": "all"}, "Did you mean 'graph_optimization'"),
        ({"graph_optimization": "disabled"}, "Did you mean 'disable'"),
        ({"spinning": "maybe"}, "true or false"),
        ({"intra_op_num_threads": 2}, "--infer-threads=N"),
    ],
)
def test_bad_options(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        BACKEND.build(Job(onnx_models.identity(tmp_path / "m.onnx"), tmp_path, options=options))


def test_absent_provider_is_no_fallback(tmp_path):
    with pytest.raises(Unavailable, match="lacks ImaginaryExecutionProvider"):
        open_session(
            onnx_models.identity(tmp_path / "m.onnx"), "ImaginaryExecutionProvider", 1, SessionSettings()
        )


@pytest.mark.parametrize(
    ("name", "cure"), [("m.onnx", "cut short"), ("m.pt", "Export it to ONNX"), ("m.py", "backend python")]
)
def test_not_onnx(tmp_path, name, cure):
    (tmp_path / name).write_text("def load(case): ...")
    with pytest.raises(InputError, match=f"not an ONNX model.*{cure}"):
        BACKEND.build(Job(tmp_path / name, tmp_path))


def test_a_model_that_the_runtime_refuses(tmp_path):
    x, y = onnx_models.tensor("x", [4]), onnx_models.tensor("y", [4])
    path = onnx_models.save(tmp_path / "m.onnx", [helper.make_node("Imaginary", ["x"], ["y"])], [x], [y])
    with pytest.raises(EngineError, match=r"cannot load.*Imaginary"):
        BACKEND.load(path, case())


def test_a_baked_batch_size_is_explained(tmp_path):
    engine = BACKEND.load(onnx_models.baked_batch(tmp_path / "m.onnx"), case())
    assert engine.run({"x": X[:1]})["y"].tolist() == [[1, 2, 3, 4]]
    with pytest.raises(EngineError, match=r"batches=\[1\]"):
        engine.run({"x": X})


def test_zipmap_gives_scores_in_label_order(tmp_path):
    node = helper.make_node("ZipMap", ["x"], ["y"], domain="ai.onnx.ml", classlabels_int64s=[10, 2, 30, 40])
    scores = helper.make_map_type_proto(
        TensorProto.INT64, helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    )
    output = helper.make_value_info("y", helper.make_sequence_type_proto(scores))
    path = onnx_models.save(tmp_path / "m.onnx", [node], [onnx_models.tensor("x", ["N", 4])], [output])
    model = onnx.load(path)
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    onnx.save(model, path)
    assert BACKEND.load(path, case()).run({"x": X})["y"].tolist() == [[2, 1, 3, 4], [6, 5, 7, 8]]


def test_sequence_output_is_refused(tmp_path):
    node = helper.make_node("SequenceConstruct", ["x", "x"], ["y"])
    output = helper.make_tensor_sequence_value_info("y", TensorProto.FLOAT, None)
    path = onnx_models.save(tmp_path / "m.onnx", [node], [onnx_models.tensor("x", ["N", 4])], [output])
    with pytest.raises(EngineError, match="output 'y' is not a tensor"):
        BACKEND.load(path, case()).run({"x": X})


def test_a_library_of_custom_operators_serves_the_reference_and_the_quantiser(suite):
    library = import_required("onnxruntime_extensions").get_library_path()
    text = """g (float[N,2,4,4] x) => (float[N,2,4,4] y) {
        c = Conv(x, w) minus, plus = ai.onnx.contrib.NegPos(c) y = Conv(plus, w) }"""
    onnx_models.parsed("m.onnx", text, domains=', "ai.onnx.contrib" : 1', w=(2, 2, 1, 1))
    suite.test("""
        @pytest.mark.infer(model="m.onnx", precisions=["fp32", "int8"])
        def test_it(infer):
            assert infer.agreement().cosine > 0.99
    """)
    suite.run(f"--infer-option=custom_ops={library}").assert_outcomes(passed=2)
    assert "with the option custom_ops=PATH" in suite.run().text
    assert "which is no file" in suite.run("--infer-option=custom_ops=absent.so").text
    assert "as a library of custom operators" in suite.run("--infer-option=custom_ops=m.onnx").text


def test_an_ort_file_is_measured_kept_and_paired(suite):
    def convert(seed):
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath = "m.ort"
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        onnxruntime.InferenceSession(onnx_models.mlp("m.onnx", seed), options)

    suite.test("""
        @pytest.mark.infer(model="m.ort", batches=[4], tolerance="300%")
        def test_it(infer):
            infer.benchmark()
    """)
    convert(0)
    suite.run("--infer-save-baseline=base").assert_outcomes(passed=1)
    convert(1)
    (row,) = suite.run("--infer-baseline=base").results
    assert ("qps", "paired", "ok") in [
        (each["metric"], each["kind"], each["verdict"]) for each in row["checks"]
    ]
