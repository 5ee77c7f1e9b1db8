"""Backend kneron, against a double of the toolchain."""

import ast
import shutil
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
import pytest
from locations import DOUBLES
from prerequisites import require_full_tier

from pytest_infer.backends.kneron import script
from pytest_infer.backends.kneron.backend import KneronBackend
from pytest_infer.backends.kneron.toolchain import Toolchain
from pytest_infer.errors import Unavailable
from pytest_infer.tiny_models import models

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the double is started by a shell script")

BOARDS = DOUBLES / "boards"
HEADER = """
    from pytest_infer.tiny_models.models import IMAGE

    images = np.random.default_rng(0).random((6, *IMAGE), np.float32)
    dataset = Dataset.from_arrays(images)
    pytestmark = pytest.mark.infer(model="model.onnx", dataset=dataset, backends=["kneron"])
"""


@pytest.fixture
def workspace(tmp_path, monkeypatch, quick_python):
    """An interpreter that has ktc, behind a wrapper that talks."""
    for name in ("ktc.py", "fake_arithmetic.py"):
        shutil.copy(BOARDS / name, tmp_path)
    (tmp_path / "version.txt").write_text("kneron/toolchain:v0.27.0\n")
    wrapper = tmp_path / "python"
    wrapper.write_text(f"#!/bin/sh\nprintf Welcome\nPYTHONPATH='{tmp_path}' exec '{quick_python}' \"$@\"\n")
    wrapper.chmod(0o755)
    monkeypatch.setenv("KNERON_PYTHON", str(wrapper))
    return tmp_path


@pytest.fixture
def kneron(suite, workspace):
    models.stack(suite.path / "model.onnx", rare=True)
    return suite


def test_the_conformance_kit(suite, workspace):
    require_full_tier()
    run = suite.run_kit("--infer-backend=kneron", "-k", "not (outputs_are_right and b8)")
    run.assert_outcomes(passed=10, skipped=5)
    assert {row["source"] for row in run.results} == {"estimated"}


def test_stages_and_their_estimates(kneron):
    kneron.test(
        HEADER
        + """
    @pytest.mark.infer(precisions=["fp32", "int8", "int16"], batches=[4], options={"platform": "KL720"})
    def test_fixed(infer):
        infer.agreement()
        infer.benchmark()

    @pytest.mark.infer(options={"platform": 720, "stage": "simulator"})
    @pytest.mark.infer_limits(min_qps=10, min_coverage=0.8)
    def test_simulator(infer):
        infer.agreement()
        infer.benchmark()

    @pytest.mark.infer(options={"platform": 720, "analysis.percentage": 0.5})
    def test_clipped(infer):
        infer.agreement()
    """
    )
    run = kneron.run("--infer-cache=cache")
    run.assert_outcomes(passed=4, skipped=1)
    rows = [run.rows[f"test_fixed[kneron-{precision}-b4]"] for precision in ("fp32", "int8", "int16")]
    rows += [run.rows[f"test_{name}[kneron-int8-b1]"] for name in ("simulator", "clipped")]
    floating, int8, int16, simulator, clipped = (row["metrics"] for row in rows)
    assert floating["sqnr_db"] > int16["sqnr_db"] > 60 > int8["sqnr_db"] > 15 > clipped["sqnr_db"]
    assert simulator["sqnr_db"] == pytest.approx(int8["sqnr_db"], abs=0.01)
    assert "the float stage has no speed" in rows[0]["message"]

    ms = 1 + 16 * 16 * 9 * 64 * (3 + 64 + 64 + 4) / 1e6
    assert (simulator["mean_ms"], int8["mean_ms"]) == pytest.approx((ms, 4 * ms), rel=1e-4)
    assert (simulator["qps"], int8["qps"]) == pytest.approx((1000 / ms, 1000 / ms), rel=1e-4)
    assert {name for name in simulator if name.endswith("_ms")} == {"mean_ms", "build_ms"}
    row = rows[3]
    assert (row["source"], row["machine"]["device"], row["runtime"]) == (
        "estimated",
        "KL720",
        {"kneron": "0.27.0"},
    )
    assert (list(row["fallbacks"]), simulator["coverage"]) == ([models.RARE_LAYER], 7 / 8)
    assert any("hardware simulator" in note for note in row["notes"])
    # Stages and batch sizes share a build.
    assert len(list((kneron.path / "cache").rglob("*.nef"))) == 3


def verdicts(row):
    return {(check["metric"], check["kind"]): check["verdict"] for check in row["checks"]}


def test_an_estimate_is_held_to_its_limits_and_its_baseline(kneron):
    kneron.test(
        HEADER
        + """
    @pytest.mark.infer_limits(min_qps=40, max_mean_ms=25)
    def test_it(infer):
        infer.benchmark()
    """
    )
    # The model has a layer on the chip's CPU, which the estimate leaves out.
    limits = {("qps", "limit"): "inconclusive", ("mean_ms", "limit"): "inconclusive"}
    kneron.run("--infer-save-baseline=base").assert_outcomes(passed=1)
    assert not list(kneron.path.glob("base/models/*"))
    same = kneron.run("--infer-baseline=base", "--infer-save-baseline=base")
    same.assert_outcomes(passed=1)
    assert verdicts(same.results[0]) == limits | {("qps", "stored"): "ok"}

    # 46% slower, which the wide tolerance of a measured figure would let through.
    models.stack(kneron.path / "model.onnx", rare=True, depth=3)
    slower = kneron.run("--infer-baseline=base")
    slower.assert_outcomes(failed=1)
    assert verdicts(slower.results[0]) == dict.fromkeys(limits, "breached") | {("qps", "stored"): "regressed"}


def test_accuracy_at_each_stage_and_no_figure_from_the_clock(kneron):
    kneron.test(
        HEADER
        + """
    import onnxruntime

    labels = onnxruntime.InferenceSession("model.onnx").run(None, {"x": images})[0][:, :, 0, 0].argmax(1)

    def score(infer):
        infer.accuracy(postprocess=lambda outputs, meta: outputs["y"][:, 0, 0])

    @pytest.mark.infer(dataset=Dataset.from_arrays(images, labels))
    class TestScored:
        @pytest.mark.infer(precisions=["fp32", "int8"], batches=[4])
        def test_fixed(self, infer):
            score(infer)

        @pytest.mark.infer(options={"stage": "simulator"})
        def test_simulator(self, infer):
            score(infer)

        @pytest.mark.infer(precisions=["fp32"])
        @pytest.mark.infer_limits(max_top1=0.5)
        def test_a_skip_hides_no_breach(self, infer):
            score(infer)
            infer.benchmark()

    @pytest.mark.infer_limits(max_p99_ms=1e6, max_load_ms=1e6, max_first_ms=1e6)
    def test_limits(infer):
        infer.benchmark()

    def test_under_load(infer):
        infer.benchmark(concurrency=2)

    def test_against_a_measurement(infer):
        infer.compare(backend="cpu")
    """
    )
    run = kneron.run()
    rows = {name.removeprefix("TestScored::").replace("kneron-", ""): row for name, row in run.rows.items()}
    for name in ("test_fixed[fp32-b4]", "test_fixed[int8-b4]", "test_simulator[int8-b1]"):
        assert (rows[name]["metrics"]["top1"], rows[name]["metrics"]["samples"]) == (1, 6)
    assert rows["test_a_skip_hides_no_breach[fp32-b1]"]["outcome"] == "failed"
    assert rows["test_limits[int8-b1]"]["outcome"] == "failed"
    assert set(verdicts(rows["test_limits[int8-b1]"]).values()) == {"breached"}
    assert "cannot be put under load" in rows["test_under_load[int8-b1]"]["message"]
    assert "cannot be compared" in rows["test_against_a_measurement[int8-b1]"]["message"]
    timings = {name for row in run.results for name in row["metrics"] if name.endswith("_ms")}
    assert timings == {"build_ms", "mean_ms"}


def test_what_goes_wrong_is_explained(kneron):
    model = onnx.load(kneron.path / "model.onnx")
    model.graph.node[1].op_type = "Softplus"
    onnx.save(model, kneron.path / "odd.onnx")
    model = onnx.load(kneron.path / "model.onnx")
    for size in (1, 2):
        model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = size
        onnx.save(model, kneron.path / f"fixed{size}.onnx")
    cases = {
        'options={"platfrom": 720}': ("failed", "Did you mean 'platform'?"),
        'options={"platform": 999}': ("failed", "The option platform cannot be 999"),
        'options={"analysis.weight_bitwidth_mode": "int4"}': ("failed", "Choose widths with precisions="),
        'options={"analysis.nonsense": 1}': (
            "failed",
            "could not quantise: AssertionError: unexpected keyword",
        ),
        'precisions=["int16"]': ("skipped", "The KL520 has no int16"),
        'model="odd.onnx"': ("failed", "undefined op [Softplus]"),
        'model="fixed1.onnx", batches=[2]': ("skipped", "fixed at 1"),
        'model="fixed2.onnx", batches=[2]': ("skipped", "export it at batch 1"),
    }
    faults = {
        'options={"stage": "simulator"}': ("crash", "csim: bad command"),
        'options={"stage": "fixed"}': ("cut", "may have cut layers off its end"),
        'precisions=["int16"], options={"platform": 720}': (
            "narrow",
            "asked for precision int16 and got int8",
        ),
    }
    tests = [
        f"""
    @pytest.mark.infer({marker})
    def test_{index:02}(infer, monkeypatch):
        {f"monkeypatch.setenv('FAKE_KTC', {faults[marker][0]!r})" if marker in faults else ""}
        infer.agreement()
    """
        for index, marker in enumerate([*cases, *faults])
    ]
    kneron.test(HEADER + "".join(tests))
    run = kneron.run()
    expected = [*cases.values(), *(("failed", words) for _, words in faults.values())]
    for row, (outcome, words) in zip(run.results, expected, strict=True):
        assert row["outcome"] == outcome
        assert words in row["message"]
    assert "Traceback" not in run.text


def test_an_absent_or_old_toolchain_is_unavailable(workspace, monkeypatch):
    (workspace / "version.txt").write_text("kneron/toolchain:v0.20.2")
    with pytest.raises(Unavailable, match=r"is at 0\.20\.2"):
        KneronBackend().devices()
    for python, words in [
        (sys.executable, "No module named 'ktc'"),
        ("false", "status 1"),
        ("/no/python", "no Kn"),
    ]:
        monkeypatch.setenv("KNERON_PYTHON", python)
        with pytest.raises(Unavailable, match=f"(?s){words}.*set KNERON_PYTHON"):
            KneronBackend().devices()


def test_the_newer_optimiser_is_preferred_and_nothing_is_left_behind(workspace):
    (workspace / "kneronnxopt.py").write_text("def optimize(m):\n    m.doc_string = 'new'\n    return m\n")
    with closing(Toolchain()) as toolchain:
        models.stack(toolchain.folder / "in.onnx")
        toolchain.ask("optimise", source="in.onnx", target="out.onnx")
        assert onnx.load(toolchain.folder / "out.onnx").doc_string == "new"
    assert not toolchain.folder.exists()


def test_the_script_suits_python_3_7():
    tree = ast.parse(Path(script.__file__).read_text(), feature_version=(3, 7))
    imported = {alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names}
    imported |= {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    assert {name.partition(".")[0] for name in imported} - sys.stdlib_module_names == {np.__name__}
    assert "pickle" not in imported
