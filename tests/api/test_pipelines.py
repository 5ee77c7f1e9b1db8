"""A model inside the user's own code, for `Model(pipeline=)`."""

import shutil

import numpy as np
import onnx_models
import pytest
from locations import ROOT
from prerequisites import require_module
from repository import Repository

from pytest_infer import InputError, Model
from pytest_infer.child.pipeline import _covered_ns

STAGES = """
    from contextlib import nullcontext

    import numpy as np
    from pytest_infer.child import linux, pipeline, sequential, trackers

    PRE_MS, POST_MS, SCALE = 2, 3, 100
    now_ns = [0]

    def staged(inputs, run):
        for module in (pipeline, sequential, trackers):
            module.perf_counter_ns = lambda: now_ns[0]
        linux.foreign_waits, linux.cpu_waits_ns = lambda: nullcontext(lambda: 0), dict
        now_ns[0] += PRE_MS * 10**6
        rows = np.float32([list(each[:4]) for each in inputs["input"]]) / SCALE
        once, again = run(rows), run({"x": rows})
        now_ns[0] += POST_MS * 10**6
        return {"y": once["y"] + again["y"]}
"""
FILES = """
    from stages import staged

    files = [bytes(np.roll([200, 0, 0, 0], at).tolist()) + bytes(at) for at in range(8)]
    FILES = Dataset.from_samples([(file, at % 4) for at, file in enumerate(files)])
"""


@pytest.fixture
def staged(suite):
    suite.write("stages.py", STAGES)
    onnx_models.mlp(suite.path / "model.onnx", width=4, classes=4)
    onnx_models.identity(suite.path / "plain.onnx")
    return suite


def test_every_operation_goes_through_it_and_its_stages_take_limits(staged):
    staged.test(
        FILES
        + """
    @pytest.mark.infer(model=Model("plain.onnx", pipeline=staged), dataset=FILES, batches=[2])
    @pytest.mark.infer_limits(max_pre_ms=2.5, max_post_ms=2.5)
    def test_it(infer):
        assert infer.accuracy().top1 == 1
        assert infer.agreement().cosine == 1
        assert [layer.type for layer in infer.profile()]
        timed = infer.benchmark()
        assert (timed.pre_ms, timed.model_ms, timed.post_ms, timed.qps) == (2, 0, 3, 400)
        assert infer.compare(options={"graph_optimization": "basic"}).speedup == 1
    """
    )
    (row,) = staged.run().results
    assert {each["metric"]: each["verdict"] for each in row["checks"]} == {
        "pre_ms": "ok",
        "post_ms": "breached",
    }
    assert row["message"].startswith("post_ms is 3.000, above")


def test_int8_is_calibrated_on_what_it_passes_to_run(staged):
    staged.test(
        FILES
        + """
    @pytest.mark.infer(model=Model("model.onnx", pipeline=staged), dataset=FILES, precisions=["int8"])
    @pytest.mark.infer_limits(min_sqnr_db=25, min_quantised_share=1)
    def test_it(infer):
        infer.agreement()
    """
    )
    staged.run().assert_outcomes(passed=1)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("return run(inputs)['y']", "returned ndarray, which lacks an output. Return a dict"),
        ("return {}", "returned dict, which lacks an output"),
        ("return run(inputs['image'])", "inputs are ['input'], and it asked for 'image'"),
        ("return run(inputs['x'][:, :2])", "has shape [1, 2], but the model expects"),
    ],
)
def test_a_faulty_pipeline_gets_a_clear_error(staged, body, expected):
    staged.write("faulty.py", f"def wrapped(inputs, run):\n    {body}")
    staged.test("""
        from faulty import wrapped

        DATA = Dataset.from_arrays(np.eye(4))

        @pytest.mark.infer(model=Model("plain.onnx", pipeline=wrapped), dataset=DATA)
        def test_it(infer):
            infer.benchmark()
    """)
    assert expected in staged.run().text


def test_a_pipeline_must_be_importable():
    with pytest.raises(InputError, match="top level of a module"):
        Model("model.onnx", pipeline=lambda inputs, run: run(inputs))


@pytest.mark.full_tier
@pytest.mark.parametrize("mode", ["revision", "saved"])
def test_a_slower_stage_is_paired_and_named(suite, mode):
    repository = Repository(suite)
    repository.write("tests/stages.py", STAGES)
    onnx_models.identity(repository.path / "tests/plain.onnx")
    suite.test(
        FILES
        + """
    @pytest.mark.infer(model=Model("plain.onnx", pipeline=staged), dataset=FILES)
    def test_net(infer):
        infer.benchmark()
    """,
        "project/tests/test_net.py",
    )
    repository.branch()
    base = suite.path / "base"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(repository.path)
        if mode == "saved":
            repository.write(".gitignore", "__pycache__")
            repository.commit()
            suite.run(f"--infer-save-baseline={base}", "-p", "no:cacheprovider").assert_outcomes(passed=1)
        repository.edit("tests/stages.py", "= 2, 3, 100", "= 2, 4, 100")
        flag = f"--infer-baseline={base}" if mode == "saved" else "--infer-against=main"
        run = suite.run(flag, "-p", "no:cacheprovider")
    assert "qps regressed: -17%" in run.text
    assert "The stage that got slower is post-processing: post_ms went from 3.000 to 4.000." in run.text
    assert "The layers behind it" not in run.text


@pytest.mark.full_tier
def test_a_pytorch_module_is_exported_on_what_it_passes_to_run(staged):
    require_module("torch")
    staged.write("net.py", "import torch\ndef build(): return torch.nn.Softmax(1)")
    staged.write(
        "stages.py",
        STAGES.replace('run({"x": rows})', "run(rows)").replace(
            'once["y"] + again["y"]', "[*once.values()][0]"
        ),
    )
    staged.test(
        FILES
        + """
    from net import build

    @pytest.mark.infer(model=Model(build, pipeline=staged), dataset=FILES, backends=["cpu", "torch"])
    def test_it(infer):
        assert infer.accuracy().top1 == 1
    """
    )
    staged.run().assert_outcomes(passed=2)


@pytest.mark.full_tier
def test_the_example_passes(suite):
    require_module("pycocotools")
    shutil.copytree(ROOT / "examples/detector", suite.path, dirs_exist_ok=True)
    file = suite.path / "test_tiles.py"
    file.write_text(file.read_text().replace("max_p90_ms=100", "max_mean_ms=10_000"))
    run = suite.run("test_tiles.py")
    run.assert_outcomes(passed=2)
    for metrics in (row["metrics"] for row in run.results):
        stages_ms = np.array([metrics[name] for name in ("pre_ms", "model_ms", "post_ms")])
        assert (stages_ms > 0).all()
        assert stages_ms.sum() == pytest.approx(metrics["mean_ms"], rel=0.1)


def test_runs_that_overlap_count_once():
    assert _covered_ns([(5, 15), (0, 10), (6, 7), (20, 21)]) == 16


def test_a_kept_model_is_not_paired_without_the_pipeline_that_it_had(staged):
    test = """
        from stages import staged

        @pytest.mark.infer(model=Model({}), dataset=Dataset.from_arrays(np.eye(4, dtype="f")))
        def test_it(infer):
            infer.benchmark()
    """
    staged.test(test.format('"plain.onnx", name="net", pipeline=staged'))
    staged.run("--infer-save-baseline=base").assert_outcomes(passed=1)
    staged.test(test.format('"model.onnx", name="net"'))
    (row,) = staged.run("--infer-baseline=base").results
    assert [(each["kind"], each["verdict"]) for each in row["checks"] if each["metric"] == "qps"] == [
        ("stored", "improved")
    ]
