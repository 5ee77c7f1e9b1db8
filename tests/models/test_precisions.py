import gzip
import shutil

import numpy as np
import onnx
import onnx_models
import pytest
from build_job import Job, case

from pytest_infer.backends.onnxruntime import cpu
from pytest_infer.errors import EngineError, InputError
from pytest_infer.models.derive import recipes as onnx_precision
from pytest_infer.models.model_files import files_of
from pytest_infer.models.onnx.outline import read_outline

IMAGES = np.random.default_rng(0).standard_normal((16, 3, 8, 8), np.float32)
ROWS = np.random.default_rng(0).standard_normal((16, 16), np.float32)
BACKEND = cpu.CpuBackend()


@pytest.fixture
def job(tmp_path):
    return lambda model, precision, **more: Job(model, tmp_path / "cache", precision=precision, **more)


def relative_error(built, precision, source, x):
    engine = BACKEND.load(built, case(precision))
    assert engine.info.precision == precision
    expected = BACKEND.load(source, case()).run({"x": x})["y"]
    return np.linalg.norm(engine.run({"x": x})["y"] - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("storage", ["inline", "external", "too large for one file"])
@pytest.mark.parametrize(("precision", "most_error"), [("fp16", 0.005), ("int8", 0.05)])
@pytest.mark.parametrize(("builder", "x"), [(onnx_models.small_cnn, IMAGES), (onnx_models.mlp, ROWS)])
def test_a_copy_of_a_derived_model_is_near_its_source(
    tmp_path, job, monkeypatch, builder, x, precision, most_error, storage
):
    source = builder(tmp_path / "models" / "m.onnx")
    if storage != "inline":
        onnx_models.with_external_data(source, "weights/all.bin")
    if storage == "too large for one file":
        monkeypatch.setattr(onnx_precision.files, "INLINE_LIMIT_BYTES", 0)
    before = source.parent.stat().st_mtime_ns
    built = BACKEND.build(job(source, precision, samples=x))
    assert source.parent.stat().st_mtime_ns == before
    assert sorted(built.parent.iterdir()) == files_of(built)
    onnx.checker.check_model(built)
    moved = built.parent.rename(tmp_path / "moved") / built.name
    assert 0 < relative_error(moved, precision, source, x) < most_error


def product(path, weights):
    nodes = [onnx.helper.make_node("MatMul", ["x", "w"], ["y"])]
    shape = np.matmul(ROWS, weights).shape
    ends = [onnx_models.tensor("x", ROWS.shape)], [onnx_models.tensor("y", shape)]
    return onnx_models.save(path, nodes, *ends, {"w": weights})


def test_one_large_channel_does_not_wipe_out_the_others(tmp_path, job):
    weights = ROWS * np.float32([1000] + [1] * 15)
    built = BACKEND.build(job(product(tmp_path / "m.onnx", weights), "int8"))
    found = BACKEND.load(built, case("int8")).run({"x": ROWS})["y"]
    assert np.abs(found - ROWS @ weights)[:, 1:].max() < 0.5


@pytest.mark.parametrize("shape", [(16,), (2, 16, 8)])
def test_weights_that_are_no_matrix(tmp_path, job, shape):
    source = product(tmp_path / "m.onnx", np.resize(ROWS, shape))
    assert relative_error(BACKEND.build(job(source, "int8")), "int8", source, ROWS) < 0.05


@pytest.mark.parametrize("opset", [9, 12])
def test_old_opsets(tmp_path, job, opset):
    source = onnx_models.small_cnn(tmp_path / "m.onnx", opset=opset)
    assert relative_error(BACKEND.build(job(source, "int8", samples=IMAGES)), "int8", source, IMAGES) < 0.05


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_mnist_keeps_its_accuracy(job, precision, shared):
    mnist = shared / "data/mnist"
    pixels = np.frombuffer(gzip.decompress((mnist / "t10k-images-idx3-ubyte.gz").read_bytes())[16:], np.uint8)
    labels = np.frombuffer(gzip.decompress((mnist / "t10k-labels-idx1-ubyte.gz").read_bytes())[8:], np.uint8)
    images = pixels.reshape(-1, 1, 28, 28).astype(np.float32) / 255
    engine = BACKEND.load(
        BACKEND.build(job(mnist / "mnist-12.onnx", precision, samples=images[-64:])), case()
    )
    scores = [engine.run({"Input3": image[None]})["Plus214_Output_0"] for image in images[:1000]]
    assert engine.info.precision == precision
    assert np.mean(np.concatenate(scores).argmax(1) == labels[:1000]) > 0.98


def test_without_convolutions_no_calibration_is_asked_for(tmp_path, job):
    built = BACKEND.build(job(onnx_models.mlp(tmp_path / "m.onnx"), "int8"))
    assert "MatMulInteger" in read_outline(built).operators
    info = BACKEND.load(built, case("int8")).info
    assert (info.computed_in, "without calibration" in info.notes[0]) == (None, True)


def test_cache_key_has_content_and_calibration_but_no_batch_size(tmp_path, job):
    def reused(path, samples=IMAGES, batch=1):
        build = job(path, "int8", samples=samples, batch=batch)
        BACKEND.build(build)
        return build.entry.reused

    source = onnx_models.small_cnn(tmp_path / "m.onnx")
    assert not reused(source)
    assert reused(source, batch=8)
    assert reused(shutil.copy(source, tmp_path / "copy.onnx"))
    assert not reused(source, samples=IMAGES * 2)
    assert not reused(onnx_models.small_cnn(source, seed=1))


def test_calibrates_at_a_fixed_batch_size(tmp_path, job):
    build = job(onnx_models.small_cnn(tmp_path / "m.onnx", batch=4), "int8", samples=IMAGES, batch=4)
    assert read_outline(BACKEND.build(build)).precisions == ["int8"]
    assert build.calibration_batch == 4


def test_calibration_data_that_does_not_fit(tmp_path, job):
    with pytest.raises(EngineError, match=r"(?s)Cannot derive int8.*variants="):
        BACKEND.build(job(onnx_models.small_cnn(tmp_path / "m.onnx"), "int8", samples=ROWS))


def test_quantising_nothing_fails(tmp_path, job):
    with pytest.raises(EngineError, match="converted nothing"):
        BACKEND.build(job(onnx_models.two_by_two(tmp_path / "m.onnx"), "int8"))


def test_a_model_without_weights_converts_to_fp16(tmp_path, job):
    built = BACKEND.build(job(onnx_models.identity(tmp_path / "m.onnx"), "fp16"))
    engine = BACKEND.load(built, case("fp16"))
    assert engine.info.precision == "fp16"
    assert engine.run({"x": np.float32([[1, 2, 3, 4]])})["y"].tolist() == [[1, 2, 3, 4]]


@pytest.mark.parametrize(("precision", "other"), [("fp16", "int8"), ("int8", "fp16")])
def test_a_file_is_measured_only_as_what_it_holds(tmp_path, job, precision, other):
    source = onnx_models.mlp(tmp_path / "m.onnx")
    with pytest.raises(EngineError, match=f"given as the {precision} variant, but it is stored in"):
        BACKEND.build(job(source, precision, is_variant=True))
    assert BACKEND.load(source, case(precision)).info.precision == "fp32"

    stored = BACKEND.build(job(source, precision))
    assert BACKEND.build(job(stored, precision)) == stored
    assert BACKEND.build(job(stored, precision, is_variant=True)) == stored
    for wrong in ("fp32", other):
        with pytest.raises(InputError, match=rf'precisions=\["{precision}"\]'):
            BACKEND.build(job(stored, wrong))


def test_says_where_it_computes_in_fp32(tmp_path, job, monkeypatch):
    monkeypatch.setattr(cpu.platform, "machine", lambda: "x86_64")
    source = onnx_models.small_cnn(tmp_path / "m.onnx")
    fp16, int8 = (BACKEND.build(job(source, precision, samples=IMAGES)) for precision in ("fp16", "int8"))
    assert BACKEND.load(fp16, case("fp16")).info.computed_in == "fp32"
    assert BACKEND.load(int8, case("int8")).info.computed_in is None
    assert (
        BACKEND.load(int8, case("int8", options={"graph_optimization": "basic"})).info.computed_in == "fp32"
    )


def test_only_derived_int8_is_guarded_against_saturation(tmp_path, job, monkeypatch):
    monkeypatch.setattr(cpu, "_int8_can_saturate", lambda: True)

    def guard(path, **options):
        session = BACKEND.load(path, case("int8", options=options))._session
        return session.get_session_options().get_session_config_entry("session.x64quantprecision")

    built = BACKEND.build(job(onnx_models.small_cnn(tmp_path / "m.onnx"), "int8", samples=IMAGES))
    assert guard(built) == "1"
    assert guard(built, **{"session.x64quantprecision": False}) == "0"
    own = onnx.load(built)
    own.ClearField("metadata_props")
    onnx.save(own, tmp_path / "own.onnx")
    with pytest.raises(RuntimeError, match="does not have"):
        guard(tmp_path / "own.onnx")


def test_shared_weights_load_where_int8_can_saturate(tmp_path, job, monkeypatch):
    monkeypatch.setattr(cpu, "_int8_can_saturate", lambda: True)
    nodes = [onnx.helper.make_node("Conv", [x, "w"], [y], y) for x, y in ("xa", "ay")]
    x, y = (onnx_models.tensor(name, ["N", 3, 8, 8]) for name in "xy")
    weights = {"w": np.eye(3, dtype=np.float32).reshape(3, 3, 1, 1)}
    source = onnx_models.save(tmp_path / "m.onnx", nodes, [x], [y], weights)
    assert relative_error(BACKEND.build(job(source, "int8", samples=IMAGES)), "int8", source, IMAGES) < 0.05
