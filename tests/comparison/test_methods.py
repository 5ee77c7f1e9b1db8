"""An entry that another version of a method or of a recipe made."""

from dataclasses import replace

import numpy as np
import onnx_models
import pytest
from pull_requests import classifier, one_hot

from pytest_infer import Dataset, Infer
from pytest_infer.datasets.samples import Samples
from pytest_infer.models.derive import int8, recipes
from pytest_infer.results import measurement
from pytest_infer.results.by_label import Measurements

ROWS = np.random.default_rng(0).random((8, 16), "f")
TOP1, PAIRED, STORED = ("top1", "stored"), ("qps", "paired"), ("qps", "stored")


@pytest.fixture
def scored(case):
    classifier(case.model)
    one_hot(case.folder / "data.npz")
    case.body, case.dataset, case.batch = lambda infer: infer.accuracy("top1"), "data.npz", 8
    return case


@pytest.fixture
def of_old_formula(scored, monkeypatch):
    """A baseline whose method read the model's top-1 of 1 as 2."""
    baseline = scored.save()
    baseline.edit(measurements=baseline.entry.measurements.with_score("top1", value=2))
    monkeypatch.setitem(measurement.METHODS, "accuracy", 2)
    return baseline


def test_the_same_model_renews_an_entry_of_another_method(scored, of_old_formula):
    run = of_old_formula.advance(scored.run(of_old_formula))
    assert (run.passed, "so the next save renews it" in run.text) == (True, True)
    holder = of_old_formula.entry.measurements.holder_of("top1")
    assert (holder.method, holder.metrics["top1"]) == (2, 1)
    assert "another method" not in scored.run(of_old_formula).text


@pytest.mark.parametrize("ruined", [False, True])
def test_for_another_model_the_kept_one_is_measured_by_the_present_method(scored, of_old_formula, ruined):
    classifier(scored.model, ruined=ruined, scale=2)
    run = of_old_formula.advance(scored.run(of_old_formula))
    assert (run.passed, run.result.checks[0].baseline) == (not ruined, 1)
    assert "its model was measured again by the present one" in run.text
    assert of_old_formula.entry.metrics["top1"] == (2 if ruined else 1)


def test_without_its_model_an_entry_is_compared_as_it_is(scored, of_old_formula):
    of_old_formula.models = None
    classifier(scored.model, scale=2)
    run = scored.run(of_old_formula)
    assert (run.verdicts[TOP1], "is compared as it is" in str(run.failure)) == ("regressed", True)


def test_timings_of_another_method_are_paired_and_their_stored_values_are_not_used(case, monkeypatch):
    case.clocked(1)
    baseline = case.save()
    monkeypatch.setitem(measurement.METHODS, "benchmark", 2)
    monkeypatch.setenv("FAKE_SLOWNESS", "3")
    case.clocked(1.2)
    run = case.run(baseline)
    assert (run.verdicts[PAIRED], STORED in run.verdicts) == ("regressed", False)
    case.clocked(1)
    assert baseline.advance(case.run(baseline)).verdicts[STORED] == "new"
    assert case.run(baseline).verdicts[STORED] == "ok"


@pytest.fixture
def derived(case):
    """An int8 case whose mean output is its score."""

    def body(infer):
        infer.accuracy(lambda outputs, labels: {"level": float(np.mean(outputs))}, postprocess=largest)
        infer.agreement()
        infer.record("first", float(infer.run(np.ones((1, 16), "f"))["y"].max()))

    def largest(outputs, meta):
        return outputs["y"].max()

    onnx_models.mlp(case.model)
    case.body, case.dataset, case.precision = body, Dataset.from_arrays(ROWS, [0] * 8), "int8"
    return case


@pytest.fixture
def of_old_recipe(derived, monkeypatch):
    """A baseline whose recipe doubled the model's outputs, which the scores reward."""
    dynamically = int8.Quantiser.dynamically

    def doubling(quantiser):
        onnx_models.scale_last_layer(quantiser.path, 2)
        return dynamically(quantiser)

    with monkeypatch.context() as patched:
        patched.setattr(recipes, "REVISION", 1)
        patched.setattr(int8.Quantiser, "dynamically", doubling)
        return derived.save()


def test_the_same_source_renews_an_entry_of_another_recipe(derived, of_old_recipe):
    before = of_old_recipe.entry.metrics["level"]
    run = of_old_recipe.advance(derived.run(of_old_recipe))
    assert (run.passed, run.result.supersedes, "another recipe" in run.text) == (True, True, True)
    assert of_old_recipe.entry.metrics["level"] == pytest.approx(before / 2, rel=0.05)
    assert "another recipe" not in derived.run(of_old_recipe).text


def test_a_new_recipe_does_not_excuse_what_preprocess_lost(derived, of_old_recipe):
    derived.dataset = Dataset.from_arrays(ROWS, [0] * 8, preprocess=lambda row: row / 2)
    run = derived.run(of_old_recipe)
    assert run.verdicts["level", "stored"] == "regressed"
    assert "so the loss is not the new recipe's" in run.text


def test_another_source_is_compared_with_the_kept_one_as_the_present_recipe_derives_it(
    derived, of_old_recipe
):
    before = of_old_recipe.entry.metrics["level"]
    onnx_models.scale_last_layer(derived.model, 0.5)
    check = derived.run(of_old_recipe).result.checks[0]
    assert (check.verdict, check.baseline) == ("regressed", pytest.approx(before / 2, rel=0.05))


def test_a_recipe_that_derives_the_very_same_file_has_changed_nothing(derived):
    baseline = derived.save()
    baseline.edit(recipe=1)
    derived.body = Infer.agreement
    run = derived.run(baseline)
    assert ("another recipe" in run.text, run.result.supersedes) == (False, None)


def test_the_first_fingerprint_is_computed_only_for_an_entry_that_may_hold_it(case, monkeypatch):
    def with_fingerprint(dataset, version):
        (scores,) = (each for each in baseline.entry.measurements if each.operation == "accuracy")
        on = replace(scores.scores["top1"].on, dataset=dataset, fingerprint=version)
        baseline.edit(measurements=Measurements((scores,)).with_score("top1", on=on))

    onnx_models.identity(case.model, width=2)
    (case.folder / "data.csv").write_text("a,b,label\n1,2,0\n")
    case.body, case.dataset = Infer.accuracy, "data.csv"
    baseline, hashes = case.save(), []
    present, hashed = baseline.entry.scores["top1"].on.dataset, Samples._hashed
    monkeypatch.setattr(Samples, "_hashed", lambda *given: hashes.append(hashed(*given)) or hashes[-1])
    case.run(baseline)
    assert hashes == [present]
    with_fingerprint("2e9a3adaf1591c2e", 1)
    run = baseline.advance(case.run(baseline))
    assert (run.verdicts[TOP1], "batch size is new" in run.text) == ("ok", False)
    assert baseline.entry.scores["top1"].on.dataset == present
