"""Scores on data that is not the baseline's, against a fake baseline."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from pull_requests import classifier

from pytest_infer import Dataset, InputError
from pytest_infer.results import results_file
from pytest_infer.results.run import Run
from pytest_infer.verdicts.scores import between_files
from pytest_infer.verdicts.tolerances import Tolerances

ALL = range(1000)


def samples(numbers=range(40), wrong=(), relabelled=(), **keys):
    """Rows of class scores, each with its number. `preprocess` spoils the `wrong` ones."""

    def spoil(sample):
        return np.roll(sample[1:], int(sample[0] in wrong))

    numbers = np.array(numbers)
    rows = np.column_stack([numbers, np.eye(10)[numbers % 10]]).astype(np.float32)
    return Dataset.from_arrays(rows, (numbers + np.isin(numbers, relabelled)) % 10, preprocess=spoil, **keys)


def plain(numbers, relabelled=()):
    """As `samples`, with no code."""
    numbers = np.array(numbers)
    rows = (np.eye(10)[numbers % 10] * (1 + numbers[:, None])).astype(np.float32)
    return Dataset.from_arrays(rows, (numbers + np.isin(numbers, relabelled)) % 10)


def share(predictions, labels):
    return float(np.mean(np.array(predictions) == np.array(labels)))


def scoring(*metrics):
    return lambda infer: infer.accuracy(*metrics)


def verdict(outcome, metric="top1"):
    return outcome.verdicts[metric, "stored"]


def write_code(case, sign=1):
    case.backend, case.model = "python", case.folder / f"net{sign + 1}.py"
    case.model.write_text(f"def load(case): return lambda i: {{'y': {sign} * i['input']}}")


@pytest.fixture
def scored(case):
    classifier(case.model)
    case.body, case.dataset = scoring("top1"), samples()
    return case


@pytest.mark.parametrize(
    "edit",
    [
        {"relabelled": [0, 1, 2]},
        {"numbers": range(39, -1, -1)},
        {"numbers": range(10, 60)},
        {"numbers": [*range(20), *range(20)]},
    ],
    ids=["labels", "order", "window", "copies"],
)
def test_an_edit_of_the_data_passes_and_does_not_hide_a_broken_preprocess(scored, edit):
    names = ("top1", "f1_macro", "share")
    scored.body = scoring("top1", "f1_macro", share)
    baseline = scored.save()
    scored.dataset = samples(**edit)
    sound = scored.run(baseline)
    assert [verdict(sound, name) for name in names] == ["ok"] * 3
    scored.dataset = samples(wrong=range(10, 20), **edit)
    broken = scored.run(baseline)
    assert [verdict(broken, name) for name in names] == ["regressed"] * 3
    assert "samples that both scored" in broken.text


def test_a_corrected_label_does_not_hide_broken_code_and_the_bar_stays(scored):
    write_code(scored)
    scored.dataset = plain(range(40), relabelled=[0])
    baseline = scored.save()
    write_code(scored, -1)
    scored.dataset = plain(range(40))
    outcome = baseline.advance(scored.run(baseline))
    assert "0 against the baseline's 1.000 on the 39 samples that both scored" in outcome.text
    assert "#1: label 1, baseline 1, candidate" in outcome.text
    assert baseline.entry.metrics["top1"] == 0.975


def test_a_new_model_is_compared_with_the_kept_one_unless_only_the_stored_answers_show_a_loss(scored):
    baseline = scored.save()
    classifier(scored.model, scale=2)
    scored.dataset = samples(range(50))
    assert "the baseline's model was scored again" in scored.run(baseline).text
    scored.dataset = samples(range(50), wrong=range(10))
    assert "0.7500 against the baseline's 1.000 on the 40 samples" in str(scored.run(baseline).failure)


@pytest.mark.parametrize("numbers", [range(40), range(5, 50)])
def test_another_batch_size_is_compared_with_the_stored_answers(scored, numbers):
    baseline = scored.save()
    scored.batch, scored.dataset = 8, samples(numbers, wrong=range(20))
    assert "at batch size 1" in str(scored.run(baseline).failure)
    scored.dataset = samples(numbers, wrong=[9])
    assert baseline.advance(scored.run(baseline)).passed
    assert (baseline.entry.batch, baseline.entry.metrics["top1"]) == (8, 1)


@pytest.mark.parametrize("numbers", [range(39, 42), range(38, 42), range(31, 500), range(100, 140)])
def test_with_too_few_shared_samples_a_lower_score_is_unjudged_if_code_could_be_the_cause(scored, numbers):
    baseline = scored.save()
    scored.dataset = samples(numbers)
    assert verdict(scored.run(baseline)) == "ok"
    scored.dataset = samples(numbers, wrong=range(39, 500))
    outcome = scored.run(baseline)
    assert verdict(outcome) == "unjudged"
    assert "whether the data or your code is the cause" in outcome.text


def test_with_no_code_the_same_model_needs_no_shared_samples(scored):
    scored.dataset = plain(range(40))
    baseline = scored.save()
    scored.dataset = plain(range(40, 80), relabelled=range(50))
    assert verdict(scored.run(baseline)) == "ok"


def test_a_model_that_is_code_is_unjudged_with_no_shared_samples(scored):
    write_code(scored)
    baseline = scored.save()
    scored.dataset = samples(range(40, 80))
    assert verdict(scored.run(baseline)) == "unjudged"


@pytest.mark.parametrize("new_model", [False, True])
def test_small_losses_add_up_over_changes_that_also_edit_the_data(scored, new_model):
    baseline = scored.save()
    classifier(scored.model, scale=1 + new_model)
    scored.dataset = samples(range(1, 44), wrong=[20])
    assert baseline.advance(scored.run(baseline)).passed
    assert (baseline.entry.scores["top1"].on.samples, baseline.entry.metrics["top1"]) == (43, 1)
    assert scored.run(baseline).passed
    scored.dataset = samples(range(2, 48), wrong=[20, 42])
    assert verdict(scored.run(baseline)) == "regressed"


def test_a_score_whose_samples_affect_each_other_is_compared_on_all_of_the_baselines_samples(scored):
    scored.body, allowed = scoring("mrr"), {"mrr": 0.1}
    baseline = scored.save()
    scored.dataset = samples(range(59, -1, -1), wrong=[3])
    assert baseline.advance(scored.run(baseline, allowed)).passed
    assert (baseline.entry.scores["mrr"].on.samples, baseline.entry.metrics["mrr"]) == (40, 1)
    scored.dataset = samples(range(70), wrong=[3, 4])
    assert "on the 40 samples that both scored" in str(scored.run(baseline, allowed).failure)


def test_agreement_is_compared_on_the_shared_samples(scored):
    def body(infer):
        infer.agreement("reference.onnx")

    classifier(scored.folder / "reference.onnx")
    write_code(scored)
    scored.body, scored.dataset = body, plain(range(40))
    baseline = scored.save()
    scored.dataset = plain(range(10, 50))
    assert verdict(scored.run(baseline), "cosine") == "ok"
    write_code(scored, -1)
    assert verdict(scored.run(baseline), "cosine") == "regressed"


def test_stored_predictions_are_not_scored_against_shifted_labels(scored):
    scored.body, scored.dataset = scoring(share), samples(wrong=ALL, label_offset=1)
    baseline = scored.save()
    scored.dataset = samples(range(1, 40), wrong=ALL)
    assert verdict(scored.run(baseline), "share") == "unjudged"


def with_hashes(entry, hashes):
    on = replace(entry.scores["top1"].on, hashes=hashes)
    return entry.measurements.with_score("top1", on=on)


def test_an_entry_with_no_hashes_is_found_by_its_fingerprint_and_gains_them(scored):
    baseline = scored.save()
    hashes = baseline.entry.scores["top1"].on.hashes
    baseline.edit(measurements=with_hashes(baseline.entry, None))
    scored.dataset = samples(range(50), wrong=range(5))
    assert verdict(scored.run(baseline)) == "regressed"
    scored.dataset = samples()
    baseline.advance(scored.run(baseline))
    assert baseline.entry.scores["top1"].on.hashes == hashes


def test_damaged_hashes_are_refused(scored):
    baseline = scored.save()
    baseline.edit(measurements=with_hashes(baseline.entry, "AAAA"))
    scored.dataset = samples(range(50))
    with pytest.raises(InputError, match="hashes of its samples are damaged"):
        scored.run(baseline)


def test_a_file_holds_the_hashes_once(scored):
    scored.body = scoring("top1", "f1_macro", "recall_macro")
    result = scored.run().result
    text = results_file.render(Run([result, replace(result, id="another")]))
    f1 = result.scores["f1_macro"]
    assert (text.count(f1.on.hashes), text.count(f1.per_sample.text)) == (1, 1)
    assert results_file.parse(text, Path()).results[1].scores == result.scores
    assert f1.on.hashes not in json.dumps(result.to_brief_json())


def test_the_compare_command_judges_the_shared_samples(scored):
    old = scored.run().result
    for wrong, expected in (((), "ok"), (range(20), "regressed")):
        scored.dataset = samples(range(5, 50), wrong=wrong, relabelled=range(40, 50))
        assert between_files.checks(scored.run().result, old, Tolerances())[0].verdict == expected
    classifier(scored.model, scale=2)
    for relabelled, expected in (((), "ok"), (range(40, 50), "unjudged")):
        scored.dataset = samples(range(5, 50), relabelled=relabelled)
        assert between_files.checks(scored.run().result, old, Tolerances())[0].verdict == expected
