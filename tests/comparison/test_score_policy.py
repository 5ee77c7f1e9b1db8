"""What a score is compared with, against a fake baseline."""

import numpy as np
import onnx_models
import pytest
from pull_requests import classifier, one_hot

from pytest_infer import Dataset, Infer, Unjudged
from pytest_infer.verdicts.acceptance import Acceptances

TOP1 = ("top1", "stored")


def samples(count=40, wrong=()):
    """Rows of class scores, of which `preprocess` spoils those at the `wrong` positions."""

    def spoil(sample):
        return np.roll(sample[1:], int(sample[0] in wrong))

    labels = np.arange(count) % 4
    rows = np.column_stack([np.arange(count), np.eye(4)[labels]]).astype(np.float32)
    return Dataset.from_arrays(rows, labels, preprocess=spoil)


@pytest.fixture
def scored(case):
    onnx_models.identity(case.model)
    case.body, case.dataset = Infer.accuracy, samples(wrong=[5])
    return case


def recording(size):
    def mistakes(predictions, labels):
        return sum(one != other for one, other in zip(predictions, labels, strict=True))

    def body(infer):
        infer.accuracy(mistakes, better="lower")
        infer.record("size", size, better="lower")
        infer.record("seed", size, better="neither")

    return body


@pytest.mark.parametrize("batch", [1, 8])
def test_one_sample_is_forgiven_by_default_and_does_not_add_up(scored, batch):
    scored.batch = batch
    baseline = scored.save()
    scored.dataset = samples(wrong=[5, 6])
    assert baseline.advance(scored.run(baseline)).passed
    assert not scored.run(baseline, accuracy_tolerance=0).passed
    scored.dataset = samples(wrong=[5, 6, 7])
    assert not scored.run(baseline).passed


def test_a_recorded_metric_regresses_in_its_own_direction(scored):
    scored.body = recording(10)
    baseline = scored.save()
    scored.body = recording(9)
    verdicts = {metric: verdict for (metric, _), verdict in scored.run(baseline).verdicts.items()}
    assert verdicts == {"mistakes": "ok", "worst_class": "ok", "size": "improved", "model_mb": "ok"}
    scored.body = recording(11)
    assert str(scored.run(baseline).failure).startswith("size regressed")


@pytest.mark.parametrize("batch", [1, 8])
def test_a_change_in_preprocess_shows_on_the_samples_that_both_sides_scored(scored, batch):
    scored.batch = batch
    baseline = scored.save()
    scored.dataset = samples(44, wrong=[5])
    assert scored.run(baseline, strict=True).passed
    scored.dataset = samples(44, wrong=range(20))
    expected = "top1 regressed: 0.5000 against the baseline's 0.9750 on the 40 samples that both scored"
    assert expected in str(scored.run(baseline).failure)
    scored.dataset = samples(wrong=range(20))
    assert not scored.run(baseline, samples=20).passed


def test_a_recorded_metric_on_other_data_is_unjudged_until_a_commit_accepts_it(scored):
    scored.body = recording(10)
    baseline = scored.save()
    scored.dataset = samples(44, wrong=[5])
    expected = "scores are not compared, since the data is not the baseline's"
    failure = scored.run(baseline).failure
    assert (type(failure), expected in str(failure)) == (Unjudged, True)
    baseline.acceptances = Acceptances.in_messages("")
    baseline.acceptances = Acceptances.in_messages(scored.run(baseline).result.to_accept)
    assert baseline.advance(scored.run(baseline)).passed
    scored.body = recording(11)
    assert "size regressed" in scored.run(baseline).text


def test_a_baseline_that_had_the_candidates_samples_needs_no_fingerprint(scored):
    scored.body = recording(10)
    baseline = scored.save()
    baseline.same_samples, baseline.is_stored = True, False
    scored.body, scored.dataset = recording(11), samples(44, wrong=[5])
    assert scored.run(baseline).verdicts["size", "stored"] == "regressed"


NOISY = """
import numpy as np

def load(case):
    with open({loads!r}, "ab") as loads:
        rng = np.random.default_rng(loads.tell() + loads.write(b"x"))
    return lambda inputs: {{"y": (x := next(iter(inputs.values()))) + rng.normal(0, {spread}, x.shape)}}
"""


def test_varying_answers_are_scored_again_and_judged_against_their_spread(case):
    def write(spread):
        case.model = case.folder / f"noisy_{spread * 10:.0f}.py"
        case.model.write_text(NOISY.format(loads=str(case.folder / "loads"), spread=spread))

    one_hot(case.folder / "data.npz", 500)
    case.backend, case.dataset, case.batch = "python", "data.npz", 100
    case.body = lambda infer: infer.accuracy("top1")
    write(0.3)
    baseline = case.save()
    runs = [baseline.advance(case.run(baseline)) for _ in range(3)]
    assert all(run.passed for run in runs)
    assert any("the model's answers vary" in run.text for run in runs)
    write(1)
    assert "that is the mean of" in str(case.run(baseline).failure)


def test_a_change_of_scale_is_red_also_on_other_data(case):
    def body(infer):
        infer.agreement("reference.onnx")
        infer.agreement(label="own")

    for path in (case.model, case.folder / "reference.onnx"):
        classifier(path)
    one_hot(case.folder / "data.npz")
    case.body, case.dataset = body, "data.npz"
    baseline = case.save()
    classifier(case.model, scale=3)
    for start in (0, 1):
        one_hot(case.folder / "data.npz", start=start)
        verdicts = case.run(baseline).verdicts
        assert {metric: each for (metric, _), each in verdicts.items() if each != "ok"} == {
            "sqnr_db": "regressed"
        }
