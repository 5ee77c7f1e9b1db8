"""What TensorRT, trtexec and CUDA do that their help does not say. The doubles follow NVIDIA's sources."""

from dataclasses import replace
from types import SimpleNamespace

import build_job
import onnx
import onnx_models
import pytest

from pytest_infer.backends.onnxruntime import plugins, providers
from pytest_infer.backends.tensorrt import dla_rules
from pytest_infer.models.onnx.graph import make_static
from pytest_infer.tiny_models import models

BOARD = "fake_board:Board"
TEST = """
    images = Dataset.from_arrays(np.random.default_rng(0).random((4, 3, 16, 16), np.float32))

    @pytest.mark.infer(model="model.onnx", dataset=images, calibration=images)
    def test_it(infer):
        {}
"""


@pytest.fixture
def run(doubles):
    models.stack(doubles.path / "model.onnx", width=8)

    def with_body(body, *arguments):
        doubles.test(TEST.format(body))
        return doubles.run(*arguments)

    return with_body


@pytest.mark.parametrize("version", ["7.1.3", "8.2.1", "8.4.1"])
def test_every_trtexec_gets_our_inputs_and_gives_a_profile(run, monkeypatch, version):
    monkeypatch.setenv("FAKE_TRT", version)
    ran = run("assert infer.agreement().cosine > 0.999 and infer.profile().ms", "--infer-backend=trtexec")
    ran.assert_outcomes(passed=1)
    assert ("profiles the calls that it times" in str(ran.results[0].get("notes"))) == (version == "7.1.3")


def test_dla_opens_no_onnx_runtime_and_reports_its_memory(run, doubles):
    doubles.write(
        "alone.py",
        """
        from pytest_infer.backends.onnxruntime import engine
        from pytest_infer.backends.tensorrt.api import DlaBackend

        engine.import_runtime = None
        """,
    )
    ran = run("infer.benchmark()", "--infer-backend=alone:DlaBackend", "--infer-precisions=fp16,int8")
    ran.assert_outcomes(passed=2)
    assert 3 < ran.results[0]["metrics"]["peak_device_mb"] < 3.1


@pytest.mark.parametrize("backend", ["tensorrt", "trtexec"])
def test_a_later_build_times_only_the_new_layers(run, doubles, monkeypatch, backend):
    monkeypatch.setenv("FAKE_TIMED", str(doubles.path / "timed"))
    arguments = ("infer.benchmark()", f"--infer-backend={backend}", "--infer-cache=cache")
    run(*arguments, "--infer-batches=1,2").assert_outcomes(passed=2)
    (kept,) = (doubles.path / "cache").rglob("timings.cache")
    kept.write_bytes(b"damaged")
    run(*arguments, "--infer-batches=3").assert_outcomes(passed=1)
    assert (doubles.path / "timed").read_text().split() == ["7", "0", "7"]


def test_an_error_in_the_calibration_data_is_not_taken_for_its_end(doubles):
    models.stack(doubles.path / "model.onnx", width=8)
    doubles.write(
        "short.py",
        """
        from pytest_infer.backends.tensorrt import api, cuda

        class Dla(api.DlaBackend):
            def build(self, job):
                upload, count = cuda.CudaStream.upload, iter(range(2))
                cuda.CudaStream.upload = lambda *given: [{0: upload}[next(count)](*given)]
                return super().build(job)
        """,
    )
    doubles.test(TEST.format("infer.benchmark()"))
    ran = doubles.run("--infer-backend=short:Dla", "--infer-precisions=int8", "--infer-cache=cache")
    ran.assert_outcomes(failed=1)
    assert "KeyError: 1" in ran.text
    assert not list((doubles.path / "cache").rglob("engine.plan"))


@pytest.mark.parametrize(("backend", "version"), [("dla", "10.3.0"), ("dla", "11.4.1"), (BOARD, "7.1.3")])
def test_shuffles_constants_and_our_casts_are_no_fallbacks(doubles, monkeypatch, backend, version):
    monkeypatch.setenv("FAKE_TRT", version)
    onnx_models.parsed(
        doubles.path / "model.onnx",
        "net (float[N,4] x) => (float[N,4] y) { h = Gemm(x, w)  y = Relu(h) }",
        w=(4, 4),
    )
    doubles.test("""
        @pytest.mark.infer(model="model.onnx")
        @pytest.mark.infer_limits(min_coverage=1)
        def test_it(infer):
            infer.benchmark()
    """)
    doubles.run(f"--infer-backend={backend}").assert_outcomes(passed=1)


def test_orin_has_some_operators_only_from_jetpack_6_1(tmp_path):
    text = "net (float[N,4,2,2] x) => (float[N,4,1,1] y) { y = GlobalMaxPool(x) }"
    graph = make_static(onnx_models.parsed(tmp_path / "a.onnx", text), tmp_path / "b.onnx", 1, {})
    fallen = [
        each for each in dla_rules.JETPACKS if dla_rules.fallbacks(graph.operators, "orin", "fp16", each)
    ]
    assert fallen == ["6.0", "5"]


def test_sin_and_xaviers_average_follow_nvidias_restrictions(tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        g (float[1,1,4,4] x) => (float[1,1,3,3] y) { s = Sin(x)  y = AveragePool<kernel_shape=[2,2]>(s) }""")
    onnx.save(model, tmp_path / "m.onnx")
    operators = make_static(tmp_path / "m.onnx", tmp_path / "static.onnx", 1, {}).operators
    assert dla_rules.fallbacks(operators, "orin", "fp16") == {}
    assert list(dla_rules.fallbacks(operators, "orin", "fp16", "6.0")) == ["Sin_s"]
    assert "count_include_pad" in dla_rules.fallbacks(operators, "xavier", "fp16")["AveragePool_y"]


def test_a_tensorrt_with_no_dla_names_those_that_have_one(run, monkeypatch):
    monkeypatch.setenv("FAKE_DLA_CORES", "0")
    assert "8.5 to 10.7" in run("infer.benchmark()", "--infer-backend=dla").text


def test_dcu_takes_amds_plugin_on_the_leased_gpu(tmp_path, monkeypatch):
    (tmp_path / "plugin.so").touch()
    gpus = [
        SimpleNamespace(
            ep_name="MIGraphXExecutionProvider",
            device=SimpleNamespace(type=SimpleNamespace(name="GPU")),
            id=at,
        )
        for at in range(2)
    ]
    known = []
    ort = SimpleNamespace(
        get_ep_devices=lambda: known, register_execution_provider_library=lambda *_: known.extend(gpus)
    )
    package = SimpleNamespace(
        get_ep_name=lambda: gpus[0].ep_name, get_library_path=lambda: str(tmp_path / "plugin.so")
    )
    monkeypatch.setattr(providers, "import_runtime", lambda: ort)
    monkeypatch.setattr(plugins, "package_of", {"migraphx": package}.get)
    monkeypatch.setattr(plugins, "_devices", {})
    provider, _ = providers.DcuBackend()._provider(replace(build_job.case(), device="1"))
    assert [each.id for each in plugins.devices_of(provider)] == [1]


def test_a_dla_core_that_is_full_says_so(run, monkeypatch):
    monkeypatch.setenv("FAKE_OTHER_SEGMENTS", "15")
    ran = run("infer.benchmark(concurrency=2)", "--infer-backend=dla")
    ran.assert_outcomes(failed=1)
    assert "holds only 16 segments" in ran.text
