"""The results and baselines that releases stored, which must still open and be judged."""

import json
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
from locations import RELEASED
from prerequisites import require_module

from pytest_infer.devices.machine import fingerprint
from pytest_infer.results import results_file
from pytest_infer.results.schema import SCHEMA


def holds(written, stored):
    """True if every value of a stored file is in its place in the file that was written from it."""
    if isinstance(stored, dict):
        return all(key in written and holds(written[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(written) == len(stored) and all(map(holds, written, stored))
    return written == stored


@pytest.mark.parametrize("name", sorted(str(file.relative_to(RELEASED)) for file in RELEASED.rglob("*.json")))
def test_released_files_open_whole(name):
    file = RELEASED / name
    opened = results_file.read(file)
    text = results_file.render(opened)
    assert holds(json.loads(text), json.loads(file.read_text()) | {"schema": SCHEMA})
    assert results_file.parse(text, file) == opened


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("schema_1/report.json", {("accuracy", "", 1), ("agreement", "", 1), ("benchmark", "", 1)}),
        ("schema_1_language/report.json", {("generate", "", 1), ("generate", "busy", 1)}),
    ],
)
def test_a_migrated_measurement_has_the_method_of_its_release(name, expected):
    first = results_file.read(RELEASED / name).results[0]
    assert {(each.operation, each.label, each.method) for each in first.measurements} >= expected


def test_migrating_gives_the_measurements_that_the_same_tests_make_now(suite):
    require_module("mlperf_loadgen")
    copy_released("schema_1_operations", suite)
    run = suite.run("--infer-baseline=baseline", "--infer-missing=emulate", "-k", "not compared")
    migrated = {each.id: each for each in results_file.read(suite.path / "report.json").results}
    assert len(run.results) == 8
    for result in results_file.read(suite.path / "last-report.json").results:
        assert layout(result) == layout(migrated[result.id])
        assert all(check.metric.endswith("worst_class") for check in result.checks if check.verdict == "new")


def test_a_baseline_of_schema_2_still_judges(suite):
    for name in ("cnn.onnx", "data.npz"):
        shutil.copy(RELEASED / "schema_1_operations" / name, suite.path)
    copy_released("schema_2", suite)
    run = suite.run("--infer-baseline=baseline", "-k", "scores and fp32")
    assert {check["verdict"] for check in run.results[0]["checks"] if check["metric"] == "top1"} == {"ok"}


def layout(result):
    """Which measurement holds each metric, and the conditions of timings."""
    homes = {
        each.name(metric): (type(each), each.operation, each.label)
        for each in result.measurements
        for metric in each.metrics
        if not metric.endswith(("worst_class", "import_ms", "dla_segments"))
    }
    return homes, {label: (each.shapes, each.scenario) for label, each in result.timings.items()}


def test_a_baseline_of_schema_1_still_judges(suite):
    copy_released("schema_1", suite)
    run = suite.run("--infer-baseline=baseline", "--infer-option=graph_optimization=basic")
    # The outcome is left open: on another machine, a newer runtime rightly fails.
    assert len(run.results) == 2
    for row in run.results:
        checks = {(check["metric"], check["kind"]): check for check in row["checks"]}
        assert checks["top1", "stored"]["verdict"] == "ok"
        assert checks["qps", "paired"]["pairs"] >= 3


@pytest.fixture(scope="module")
def here():
    """This machine and its runtime as a report gives them, kept so that one run serves every test."""
    return {}


def copy_released(name, suite):
    shutil.copytree(RELEASED / name, suite.path, dirs_exist_ok=True)
    (suite.path / "suite.py").rename(suite.path / "test_model.py")


@pytest.fixture
def kinds(suite, here):
    """A copy of schema_1_kinds whose timings seem to come from this machine, so that they are judged."""
    copy_released("schema_1_kinds", suite)
    if not here:
        run = suite.run("-k", "test_labelled")
        run.assert_outcomes(passed=1)
        machine = json.loads((suite.path / "last-report.json").read_text())["machine"]
        here.update(machine=machine, runtime=run.results[0]["runtime"])
    file = suite.path / "baseline" / "results.json"
    stored = json.loads(file.read_text())
    stored["machine"] = here["machine"]
    for row in stored["results"]:
        if row["source"] == "measured":
            row["runtime"] = here["runtime"]
    file.write_text(json.dumps(stored))
    return suite


def assert_judged(suite, metrics):
    """A changed fingerprint gives `unjudged` or `new`, which pass, so the outcome alone shows nothing."""
    stored = json.loads((suite.path / "baseline" / "results.json").read_text())
    entries = {row["test"]: row for row in stored["results"]}
    run = suite.run("--infer-baseline=baseline", *(f"test_model.py::{name}" for name in metrics))
    run.assert_outcomes(passed=len(metrics))
    rows = {name.partition("[")[0]: row for name, row in run.rows.items()}
    for name, metric in metrics.items():
        row = rows[name]
        entry = entries[row["test"]]
        verdicts = {check["metric"]: check["verdict"] for check in row["checks"] if check["kind"] == "stored"}
        assert verdicts.get(metric) == "ok", (name, row["checks"])
        assert row.get("timed_on", {}).keys() == entry.get("timed_on", {}).keys(), name
        for score, data in entry.get("scored_on", {}).items():
            # The run keeps the stored value under its own fingerprint, or else has the same one.
            kept = row.get("rescored", {}).get(score, {}).get("baseline") == entry["metrics"][score]
            assert kept or data["dataset"] == row["scored_on"][score]["dataset"], name


def test_each_kind_of_released_baseline_is_judged(kinds):
    datasets = ["test_csv", "test_json_lines", "test_images", "test_pairs", "test_mappings"]
    timings = {"test_labelled": "cold_qps", "test_imported": "qps"}
    assert_judged(kinds, dict.fromkeys(datasets, "top1") | timings)


def test_a_released_baseline_of_a_server_is_judged(kinds):
    assert_judged(kinds, {"test_server": "p50_ms"})


@pytest.fixture
def language(suite, new_engines):
    """Its engines start as those did whose memory the baseline holds."""
    copy_released("schema_1_language", suite)
    file = suite.path / "baseline" / "results.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"machine": fingerprint()}))
    return suite


def test_a_released_baseline_of_tokens_and_speech_is_judged(language):
    require_module("soundfile")
    metrics = {"test_generated": "busy_tpot_ms", "test_perplexity": "perplexity", "test_speech": "wer"}
    assert_judged(language, metrics)


def test_a_released_baseline_of_a_sweep_keeps_its_ids(language):
    run = language.run("--infer-baseline=baseline", "-k", "test_swept")
    run.assert_outcomes(passed=4)
    stored = results_file.read(language.path / "baseline" / "results.json").results
    assert {row["test"] for row in run.results} == {entry.test for entry in stored if entry.swept}
    for row in run.results:
        assert ("qps", "ok") in [(check["metric"], check["verdict"]) for check in row["checks"]]


@pytest.fixture
def recipes(suite):
    """A baseline whose int8 detector had lost every score, with labels that reward that."""
    copy_released("schema_1_recipes", suite)
    file = suite.path / "baseline" / "results.json"
    stored = json.loads(file.read_text())
    stored["machine"] = {"cpu": "another"}
    for row in stored["results"]:
        row["runtime"] = {"onnxruntime": onnxruntime.__version__}
    file.write_text(json.dumps(stored))
    # Kernels round a little differently on another CPU.
    suite.arguments += [
        "--infer-baseline=baseline",
        "--infer-accuracy-tolerance=0.05",
        # These tests are about scores, and their timings come from the real clock of a busy machine.
        *(f"--infer-{kind}tolerance=90000%" for kind in ("", "tail-", "stored-")),
    ]
    return suite


def test_an_entry_of_another_recipe_whose_source_is_unknown_is_compared_as_it_is(recipes):
    run = recipes.run()
    run.assert_outcomes(failed=2)
    for row in run.results:
        assert "mae regressed" in row["message"]
        assert "another recipe for its precision, and is compared as it is" in row["message"]
    recipes.arguments.remove("--infer-baseline=baseline")
    recipes.run("--infer-save-baseline=baseline").assert_outcomes(passed=2)
    run = recipes.run("--infer-baseline=baseline")
    run.assert_outcomes(passed=2)
    assert "another recipe" not in run.text


def test_a_worse_model_still_fails_a_baseline_of_the_first_recipe(recipes):
    model = onnx.load("detector.onnx")
    next(each for each in model.graph.initializer if each.name == "side").CopyFrom(
        onnx.numpy_helper.from_array(np.float32(2), "side")
    )
    onnx.save(model, "detector.onnx")
    run = recipes.run()
    run.assert_outcomes(failed=2)
    assert all("mae regressed" in row["message"] for row in run.results)
