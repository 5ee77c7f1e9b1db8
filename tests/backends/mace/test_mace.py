"""Backend mace, against doubles of adb, the converter and mace_run."""

import hashlib
import json
import sys
from pathlib import Path

import onnx
import pytest
from locations import DOUBLES
from prerequisites import require_full_tier

from pytest_infer.backends.mace import adb
from pytest_infer.backends.mace.backend import MaceBackend
from pytest_infer.errors import Unavailable
from pytest_infer.tiny_models import models

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the double of adb needs Linux")

BOARDS = DOUBLES / "boards"
SERIALS = ("A1", "wifi-7:5555")
PROPERTIES = """\
[ro.board.platform]: [msmnile]
[ro.build.version.release]: [10]
[ro.product.cpu.abilist]: [arm64-v8a,armeabi-v7a]
[ro.product.model]: [Double 9]
"""
HEADER = """
    from pathlib import Path
    from pytest_infer.tiny_models.models import IMAGE

    images = np.random.default_rng(0).random((4, *IMAGE), np.float32)
    pytestmark = pytest.mark.infer(
        model="net.yml", dataset=Dataset.from_arrays(images), backends=["mace"], batches=[4]
    )
"""
# The double's clock, for a batch of 4 through eight layers.
MEAN_MS = 8 * 0.125 + 4 * 16 * 16 * 9 * 64 * (3 + 64 + 64 + 4) / 1e6


@pytest.fixture
def phones(tmp_path, monkeypatch, quick_python):
    """The folder of two phones, on a machine with a checkout of MACE."""
    programs = {
        "tools/python/convert.py": "fake_mace_convert",
        "build/cmake-build/armeabi-v7a/install/bin/mace_run": "fake_mace_run",
    }
    for name, module in programs.items():
        program = tmp_path / "mace" / name
        program.parent.mkdir(parents=True)
        program.write_text(
            f"#!{quick_python}\nimport sys\nsys.path.append({str(BOARDS)!r})\n"
            f"import {module}\n{module}.main()\n"
        )
    (program.parents[1] / "lib").mkdir()
    (program.parents[1] / "lib/libc++_shared.so").write_bytes(b"The NDK's C++ library.")
    for serial in SERIALS:
        (tmp_path / "phones" / serial / "tmp").mkdir(parents=True)
        (tmp_path / "phones" / serial / "state").write_text("device")
        (tmp_path / "phones" / serial / "properties").write_text(PROPERTIES)
    monkeypatch.setenv("FAKE_PHONES", str(tmp_path / "phones"))
    monkeypatch.setenv("ADB", str(BOARDS / "adb"))
    monkeypatch.setenv("MACE_ROOT", str(tmp_path / "mace"))
    monkeypatch.setenv("MACE_PYTHON", quick_python)
    for variable in ("MACE_RUN", "ANDROID_SERIAL"):
        monkeypatch.delenv(variable, raising=False)
    return tmp_path / "phones"


def deploy(suite, name="net", *, source="net.onnx", runtime="cpu", abis="[armeabi-v7a]", x="x", more=""):
    return suite.write(
        f"{name}.yml",
        f"""
        library_name: net
        target_abis: {abis}
        model_graph_format: code
        models:
          net:
            platform: onnx
            model_file_path: {source}
            model_sha256_checksum: {hashlib.sha256((suite.path / source).read_bytes()).hexdigest()}
            subgraphs:
              - input_tensors: {json.dumps(x)}
                input_shapes: 1,3,16,16
                input_data_formats: NCHW
                output_tensors: y
                output_shapes: 1,4,16,16
                output_data_formats: NCHW
            runtime: {runtime}
            {more}
        """,
    )


@pytest.fixture
def mace(suite, phones):
    models.stack(suite.path / "net.onnx", rare=True)
    deploy(suite)
    return suite


def calls(phone):
    return [json.loads(line) for line in (phone / "calls").read_text().splitlines()]


def is_running(pid):
    try:
        # A process that has ended, and waits for its parent, has no command line.
        return bool(Path(f"/proc/{pid}/cmdline").read_bytes())
    except OSError:
        return False


def test_the_conformance_kit(suite, phones):
    require_full_tier()
    run = suite.run_kit(
        "--infer-backend=mace", "-k", "not (outputs_are_right and (b1 or b3)) and not waits_for"
    )
    run.assert_outcomes(passed=9, skipped=1)
    assert {row["source"] for row in run.results} == {"measured"}
    assert not list(phones.glob("*/tmp/pytest-infer/*"))


@pytest.mark.full_tier
def test_figures_fallbacks_and_a_profile_on_the_chosen_phone(mace, phones):
    deploy(mace, runtime="cpu+gpu")
    mace.test(
        HEADER
        + """
    @pytest.mark.infer(precisions=["fp16", "int8"], threads=2, duration=1, options={"cpu_affinity_policy": 2})
    def test_gpu(infer):
        infer.agreement()
        infer.benchmark()
        infer.profile()

    @pytest.mark.infer(precisions=["fp16"], options={"runtime": "cpu"})
    @pytest.mark.infer_limits(max_p99_ms=1000)
    def test_cpu(infer):
        infer.benchmark()
    """
    )
    run = mace.run(f"--infer-devices={SERIALS[1]}")
    run.assert_outcomes(passed=1, skipped=1, failed=1)
    gpu, int8, cpu = (
        run.rows[f"test_{name}-b4]"] for name in ("gpu[mace-fp16", "gpu[mace-int8", "cpu[mace-fp16")
    )
    metrics = gpu["metrics"]
    # The host is no part of the machine, so stored timings follow the phone.
    assert (gpu["device"], gpu["machine"]) == (SERIALS[1], {"device": "Double 9 msmnile GPU"})
    assert gpu["runtime"] == {"mace": "v1.1.1-0-double", "android": "10"}
    assert [metrics[name] for name in ("mean_ms", "first_ms", "load_ms", "qps")] == pytest.approx(
        [MEAN_MS, 3 * MEAN_MS, 6.625, 4000 / MEAN_MS], rel=1e-4
    )
    assert {name for name in metrics if name.endswith("_ms")} == {
        "mean_ms",
        "first_ms",
        "load_ms",
        "build_ms",
    }
    assert metrics["calls"] * MEAN_MS >= 1000
    assert 45 < metrics["sqnr_db"] < 90
    assert (list(gpu["fallbacks"]), metrics["coverage"]) == ([models.RARE_LAYER], 7 / 8)
    assert [layer["name"] for layer in gpu["layers"] if layer["device"] == "cpu"] == [models.RARE_LAYER]
    assert sum(layer["ms"] for layer in gpu["layers"]) == pytest.approx(MEAN_MS, rel=1e-3)
    assert "runtime gpu has no int8" in int8["message"]
    assert (cpu["computed_in"], "computed_in" in gpu) == ("fp32", False)
    assert "p99_ms" in cpu["message"]
    assert not (phones / SERIALS[0] / "calls").exists()
    first = calls(phones / SERIALS[1])[0]
    assert (first["num_threads"], first["cpu_affinity_policy"]) == (2, 2)


def verdicts(run):
    return {(check["metric"], check["kind"]): check["verdict"] for check in run.results[0]["checks"]}


@pytest.mark.full_tier
def test_a_mean_is_held_to_its_limits_and_its_baseline(mace, phones):
    mace.test(
        HEADER
        + """
    @pytest.mark.infer_limits(max_mean_ms=100, max_load_ms=7)
    def test_it(infer):
        infer.benchmark()
    """
    )
    limits = {("mean_ms", "limit"): "ok", ("load_ms", "limit"): "ok"}
    mace.run("--infer-save-baseline=base", "--infer-cache=first").assert_outcomes(passed=1)
    same = mace.run("--infer-baseline=base", "--infer-cache=first", "--infer-strict")
    same.assert_outcomes(passed=1)
    stored = {(metric, "stored"): "ok" for metric in ("qps", "first_ms", "load_ms", "model_mb")}
    assert verdicts(same) == limits | stored

    # Pairing cannot see a phone that slows both sides.
    (phones / "A1/fault").write_text("throttled")
    throttled = mace.run("--infer-baseline=base", "--infer-cache=first", "--infer-devices=A1")
    throttled.assert_outcomes(failed=1)
    slower = {("mean_ms", "limit"): "breached", ("qps", "stored"): "regressed"}
    slower["first_ms", "stored"] = "regressed"
    assert verdicts(throttled) == limits | stored | slower
    (phones / "A1/fault").unlink()

    # The baseline pairs with its own copy of the converted model.
    (mace.path / "first").rename(mace.path / "gone")
    models.stack(mace.path / "net.onnx", rare=True, depth=3)
    deploy(mace)
    deeper = mace.run("--infer-baseline=base", "--infer-max-duration=0.1")
    deeper.assert_outcomes(failed=1)
    assert {key: verdict for key, verdict in verdicts(deeper).items() if key[1] == "paired"} == {
        ("qps", "paired"): "regressed"
    }


def test_a_new_range_file_is_a_new_build(mace):
    names = [node.output[0] for node in onnx.load(mace.path / "net.onnx").graph.node]
    deploy(mace, more="quantize_range_file: ranges")
    mace.test(
        HEADER
        + f"""
    @pytest.mark.parametrize("peak", [6, 0.1])
    @pytest.mark.infer(precisions=["int8"])
    def test_it(infer, peak):
        Path("ranges").write_text("".join(f"{{name}}@@-{{peak}},{{peak}}\\n" for name in {names}))
        infer.agreement("net.onnx")
    """
    )
    rows = mace.run().rows
    wide, narrow = (rows[f"test_it[mace-int8-b4-{peak}]"]["metrics"]["sqnr_db"] for peak in (6, 0.1))
    assert wide > 15 > narrow


def test_accuracy_comes_from_pulled_outputs(mace):
    mace.test(
        HEADER
        + """
    import onnxruntime

    images = np.random.default_rng(1).random((6, *IMAGE), np.float32)
    labels = onnxruntime.InferenceSession("net.onnx").run(None, {"x": images})[0][:, :, 0, 0].argmax(1)
    labels[-1] = (labels[-1] + 1) % 4

    @pytest.mark.infer(dataset=Dataset.from_arrays(images, labels))
    def test_it(infer):
        infer.accuracy(postprocess=lambda outputs, meta: outputs["y"][:, 0, 0])
    """
    )
    metrics = mace.run().results[0]["metrics"]
    assert (metrics["top1"], metrics["samples"]) == (5 / 6, 6)


def test_a_tensors_name_reaches_the_phone_as_text(mace, phones):
    name = "a b'; touch hit; \"$(touch hit)`touch hit`é"
    model = onnx.load(mace.path / "net.onnx")
    model.graph.input[0].name = model.graph.node[0].input[0] = name
    onnx.save(model, mace.path / "net.onnx")
    deploy(mace, x=name)
    mace.test(HEADER + "\n    def test_it(infer):\n        assert infer.agreement('net.onnx').sqnr_db > 80\n")
    mace.run("--infer-devices=A1").assert_outcomes(passed=1)
    assert calls(phones / "A1")[0]["input_node"] == name
    assert not list(phones.rglob("hit"))


@pytest.mark.full_tier
def test_failures_are_explained_and_leave_nothing_running(mace, phones):
    deploy(mace, "wrong_abi", abis="[x86]")
    deploy(mace, "unbuilt", abis="[arm64-v8a]")
    model = onnx.load(mace.path / "net.onnx")
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    model.graph.node[1].op_type = "Softplus"
    onnx.save(model, mace.path / "odd.onnx")
    deploy(mace, "odd", source="odd.onnx")
    cases = [
        ("silent", "", "names do not match"),
        ("abort", "", "Check failed: filter->dim(2) == input->dim(3) 7 != 1024"),
        ("retry", "", "errcode: Out of resources"),
        ("full-disk", "", "wrote 4095 values for output 'y'"),
        ("no-kernels", 'options={"runtime": "gpu"}', "no operator runs on the GPU of A1"),
        ("hang", "timeout=3", "The engine hung"),
        ("", 'options={"runtme": "gpu"}', "Did you mean 'runtime'?"),
        ("", 'model="net.onnx"', "takes a deployment YAML"),
        ("", 'model="wrong_abi.yml"', "the device runs arm64-v8a, armeabi-v7a"),
        ("", 'model="unbuilt.yml"', "has no mace_run for arm64-v8a"),
        ("", 'model="odd.yml", batches=[1]', "undefined op [Softplus]"),
        ("", 'model="odd.yml"', "fixes the batch size at 1"),
        ("", "", ""),
    ]
    tests = [
        f"""
    @pytest.mark.infer({marker})
    def test_{index:02}(infer):
        Path({str(phones / "A1/fault")!r}).write_text({fault!r})
        infer.run(images)
    """
        for index, (fault, marker, _) in enumerate(cases)
    ]
    mace.test(HEADER + "".join(tests))
    run = mace.run("--infer-devices=A1")
    for row, (_, _, words) in zip(run.results, cases, strict=True):
        assert words in row.get("message", "")
    assert [row["outcome"] for row in run.results] == ["failed"] * 11 + ["skipped", "passed"]
    assert not [call for call in calls(phones / "A1") if is_running(call["pid"])]
    assert not list(phones.glob("*/tmp/pytest-infer/*"))


def test_each_ready_serial_is_a_device(phones, monkeypatch):
    assert MaceBackend().devices() == list(SERIALS)
    monkeypatch.setenv("ANDROID_SERIAL", "A1")
    assert adb.serials() == ["A1"]
    (phones / "A1/state").write_text("unauthorized")
    with pytest.raises(Unavailable, match="A1 is unauthorized: accept the prompt"):
        adb.serials()
    monkeypatch.delenv("ANDROID_SERIAL")
    assert adb.serials() == [SERIALS[1]]
    monkeypatch.setenv("ADB", str(phones / "absent"))
    with pytest.raises(Unavailable, match="There is no adb"):
        MaceBackend().devices()
    monkeypatch.delenv("MACE_ROOT")
    with pytest.raises(Unavailable, match="MACE_ROOT is not set"):
        MaceBackend().devices()


def test_emulation_skips(mace, monkeypatch):
    monkeypatch.delenv("MACE_ROOT")
    mace.test(HEADER + "\n    def test_it(infer):\n        infer.benchmark()\n")
    run = mace.run("--infer-missing=emulate")
    run.assert_outcomes(skipped=1)
    assert "cannot be emulated" in run.results[0]["message"]
