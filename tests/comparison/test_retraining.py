"""A worse model against one that is only different: overall, by class and by slice."""

import json

import numpy as np
import onnx_models
import pytest
from prerequisites import import_required, require_module

from pytest_infer import Dataset, InputError, Regressed, Unjudged
from pytest_infer.reports.pages import html
from pytest_infer.results import results_file
from pytest_infer.results.run import Run
from pytest_infer.verdicts.acceptance import Acceptances
from pytest_infer.verdicts.scores import between_files
from pytest_infer.verdicts.tolerances import Tolerances

COUNT = 1000
LABELS = [at % 5 for at in range(COUNT)]
WRONG = set(range(0, 200))


@pytest.fixture
def answering(case):
    """Call it to make the case's model give these predictions. A sample's region goes by its position."""
    onnx_models.identity(case.model)
    case.batch = 250

    def give(predictions, labels=LABELS, *metrics, order=None, **arguments):
        rows = [
            {"x": np.float32([at] * 4), "label": label, "region": ["north", "south"][at // 5 % 2]}
            for at, label in enumerate(labels)
        ]
        case.dataset = Dataset.from_samples(
            rows if order is None else [rows[at] for at in order], preprocess=lambda row: row["x"]
        )
        case.body = lambda infer: infer.accuracy(
            *metrics, postprocess=lambda outputs, meta: predictions[int(outputs["y"][0])], **arguments
        )
        return case

    return give


def guesses(wrong, labels=LABELS):
    return [(label + (at in wrong)) % 5 for at, label in enumerate(labels)]


def retrained(lost, gained):
    return guesses(set(range(gained, 200 + lost)))


def of_class(number, count, start=200):
    return set(range(start + number, COUNT, 5)[:count])


def check_of(outcome, metric):
    return next(each for each in outcome.result.checks if each.metric == metric and each.kind != "limit")


def accepted(case, baseline):
    """The run after the commit that its failure prints."""
    baseline.acceptances = Acceptances.in_messages("")
    baseline.acceptances = Acceptances.in_messages(case.run(baseline).result.to_accept)
    return case.run(baseline)


@pytest.mark.parametrize(
    ("lost", "gained", "verdict"),
    [
        (1, 0, "ok"),
        (2, 0, "regressed"),
        (2, 1, "ok"),
        (25, 20, "inconclusive"),
        (36, 20, "inconclusive"),
        (39, 20, "regressed"),
        (20, 25, "ok"),
        (20, 39, "improved"),
    ],
)
def test_a_drop_fails_only_if_it_is_no_chance(answering, lost, gained, verdict):
    baseline = answering(guesses(WRONG)).save()
    outcome = answering(retrained(lost, gained)).run(baseline)
    assert (outcome.verdicts["top1", "stored"], outcome.passed) == (verdict, verdict != "regressed")


def test_too_few_samples_excuse_no_large_drop(answering):
    baseline = answering(guesses({0}, LABELS[:20]), LABELS[:20]).save()
    assert not answering(guesses({1, 2, 3}, LABELS[:20]), LABELS[:20]).run(baseline).passed


def test_an_open_drop_has_an_interval_and_says_what_would_settle_it(answering):
    baseline = answering(guesses(WRONG)).save()
    check = check_of(answering(retrained(30, 20)).run(baseline), "top1")
    assert (check.low, check.high, check.p_value) == pytest.approx((-0.0274, 0.0074, 0.1013), abs=1e-4)
    assert "About 5,500 samples would settle" in check.message
    assert not answering(retrained(30, 20)).run(baseline, strict=True).passed


def test_a_tolerance_that_the_user_sets_is_exact_on_either_side(answering):
    baseline = answering(guesses(WRONG)).save()
    case = answering(retrained(30, 20))
    assert [case.run(baseline, accuracy_tolerance=each).passed for each in (0.01, 0.009)] == [True, False]
    assert not case.run(baseline, tolerances={"top1": 0.005}).passed
    baseline.tolerances = Tolerances(accuracy=0.005)
    assert not case.run(baseline).passed


def test_several_calls_share_the_risk(answering):
    def twice(case):
        once = case.body
        case.body = lambda infer: [once(infer), infer.accuracy("mae", postprocess=lambda *_: 0)]
        return case

    baseline = twice(answering(guesses(WRONG))).save()
    assert twice(answering(retrained(39, 20))).run(baseline).verdicts["top1", "stored"] == "inconclusive"


def test_open_drops_add_up_from_the_best_value(answering):
    baseline = answering(guesses(WRONG)).save()
    baseline.advance(answering(retrained(20, 25)).run(baseline))
    assert baseline.entry.metrics["top1"] == 0.805
    passed = [
        baseline.advance(answering(retrained(20 + lost, 30)).run(baseline)).passed for lost in (8, 14, 20)
    ]
    assert (passed, baseline.entry.metrics["top1"]) == ([True, True, False], 0.805)


def test_a_class_that_fell_is_named_although_the_whole_rose(answering):
    baseline = answering(guesses(WRONG)).save()
    case = answering(guesses(of_class(3, 80)))
    outcome = case.run(baseline)
    assert (outcome.verdicts["top1", "stored"], type(outcome.failure)) == ("improved", Regressed)
    assert "class 3: 0.6000 against the baseline's 0.8000 (-0.2), on 200 samples" in outcome.text
    assert "#203: label 3, baseline 3, candidate 4" in outcome.text
    assert outcome.result.metrics["worst_class"] == 0.6
    assert baseline.advance(accepted(case, baseline)).passed
    baseline.acceptances = None
    assert case.run(baseline).passed


@pytest.mark.parametrize("metric", ["top1", "f1_macro", "recall_weighted"])
def test_named_classes_are_judged_on_changed_data(answering, metric):
    names = np.array(["ant", "bee", "cat", "dog", "eel"])
    labels = names[LABELS].tolist()
    baseline = answering(names[guesses(WRONG)].tolist(), labels, metric, order=range(900)).save()
    order = [at for at in range(COUNT)[::-1] if at % 5]
    assert answering(names[guesses(WRONG)].tolist(), labels, metric, order=order).run(baseline).passed
    outcome = answering(names[guesses(of_class(3, 80))].tolist(), labels, metric, order=order).run(baseline)
    assert "class 'dog': 0.5556 against the baseline's 0.7778" in outcome.text


@pytest.mark.parametrize(("lost", "size"), [(10, 200), (4, 4)])
def test_a_class_needs_a_drop_of_five_points_that_is_shown(answering, lost, size):
    labels = [3 if at >= COUNT - size else at % 3 for at in range(COUNT)]
    baseline = answering(guesses(range(20), labels), labels).save()
    assert answering(guesses(range(COUNT - lost, COUNT), labels), labels).run(baseline).passed


def test_a_class_cannot_wear_away_behind_gains(answering):
    baseline = answering(guesses(of_class(0, 100))).save()
    steps = [guesses(of_class(0, 100 - 30 * step) | of_class(3, 8 * step)) for step in (1, 2)]
    first, second = (baseline.advance(answering(each).run(baseline)) for each in steps)
    assert (first.passed, "class 3: 0.9200 against the baseline's 1.000" in second.text) == (True, True)
    back = answering(guesses(of_class(0, 100) | of_class(3, 8))).run(baseline)
    assert "class 0: 0.5000 against the baseline's 0.6500" in back.text


def test_what_the_whole_may_lose_its_classes_may_lose(answering):
    baseline = answering(guesses(WRONG)).save()
    case = answering(guesses(set(range(300))))
    assert case.run(baseline, accuracy_tolerance=0.1).passed
    baseline.acceptances = Acceptances.in_messages("Infer-Accept: top1=-0.1 t.py::test")
    assert baseline.advance(case.run(baseline)).passed
    baseline.acceptances = None
    assert case.run(baseline).passed


def test_slices_are_scored_limited_and_judged(answering):
    south = {at for at in range(200, 600) if at // 5 % 2}
    baseline = answering(guesses(WRONG)).save()
    case = answering(guesses(south), by=["Region", lambda meta: meta["index"] < 0])
    case.limits = {"min_worst_slice_top1": 0.7}
    outcome = case.run(baseline)
    assert outcome.verdicts["top1", "stored"] == "ok"
    assert "slice Region='south': 0.6000 against the baseline's 0.8000 (-0.2), on 500 samples" in outcome.text
    assert "worst_slice_top1 is 0.6000, below the limit" in outcome.text


def test_slices_cannot_be_dropped_in_silence(answering):
    baseline = answering(guesses(WRONG), by="region").save()
    assert isinstance(answering(guesses(WRONG)).run(baseline).failure, Unjudged)


@pytest.mark.parametrize(
    ("by", "expected"),
    [
        ("regoin", "Did you mean 'region'"),
        (3, "by= cannot be 3"),
        ("index", None),
        (lambda meta: [1], "one name or number"),
    ],
)
def test_a_wrong_by_is_refused(answering, by, expected):
    with pytest.raises(InputError, match=expected or "over 1000 slices"):
        answering([0] * 1001, [0] * 1001, by=by).run()


def correlation(predictions, labels):
    return np.corrcoef(predictions, labels)[0, 1]


def pooled_match(predictions, labels):
    pairs = [
        each
        for two in zip(predictions, labels, strict=True)
        for each in zip(*map(str.split, two), strict=True)
    ]
    return sum(one == other for one, other in pairs) / len(pairs)


def nearness(predictions, labels):
    return 1 - np.mean([np.abs(one - other).mean() for one, other in zip(predictions, labels, strict=True)])


def number(data, own, noise):
    return (truth := data.normal()) + data.normal(0, 0.4) + own.normal(0, 0.1 * noise), truth


def vector(data, own, noise):
    return (truth := data.random(3)) + own.normal(0, 0.05 * noise, 3), truth


def score(data, own, noise):
    return (truth := int(data.integers(2))) + data.normal(0, 0.5) + own.normal(0, 0.2 * noise), truth


def text(data, own, noise):
    words = data.choice(list("abcdefg"), data.integers(3, 12))
    return " ".join(np.where(own.random(len(words)) < 0.04 * noise, "x", words)), " ".join(words)


def mask(data, own, noise):
    truth = data.integers(3, size=(4, 4))
    return np.where(own.random((4, 4)) < 0.04 * noise, own.integers(3, size=(4, 4)), truth), truth


def boxes(data, own, noise):
    truth, kinds = np.array([[0, 0, 40, 40], [50, 0, 90, 40]]), data.choice(["car", "bus"], 2).tolist()
    found = {"boxes": truth + own.normal(0, noise, (2, 4)), "labels": kinds, "scores": own.random(2)}
    return found, {"boxes": truth, "labels": kinds}


def embedding(data, own, noise):
    group = int(data.integers(12))
    return np.eye(12)[group] + own.normal(0, 0.14 * noise, 12), group


TASKS = {
    "mae": number,
    "auc": score,
    "wer": text,
    "squad_f1": text,
    "miou": mask,
    "map": boxes,
    "mrr": embedding,
    correlation: number,
    pooled_match: text,
    nearness: vector,
}


def drawn(metric, seed, noise=lambda at: 1, count=300):
    if metric in ("wer", "map"):
        require_module({"wer": "rapidfuzz", "map": "pycocotools"}[metric])
    data, own = np.random.default_rng(0), np.random.default_rng(1 + seed)
    return (*zip(*(TASKS[metric](data, own, noise(at)) for at in range(count)), strict=True), metric)


@pytest.mark.parametrize("metric", TASKS)
def test_every_score_tells_another_seed_from_a_worse_model(answering, metric):
    name = getattr(metric, "__name__", metric)
    baselines = [answering(*drawn(metric, seed), by="region").save() for seed in (0, 1)]
    seeds = [answering(*drawn(metric, 1 - at), by="region").run(each) for at, each in enumerate(baselines)]
    assert [outcome.passed for outcome in seeds] == [True, True]
    assert all(
        check.low < check.change < check.high for each in seeds if (check := check_of(each, name)).change
    )

    worse = answering(*drawn(metric, 1, lambda at: 7 if at // 5 % 2 else 1), by="region").run(baselines[0])
    whole, by_slice = check_of(worse, name), check_of(worse, f"worst_slice_{name}")
    assert (whole.verdict, by_slice.verdict) == ("regressed", "regressed")
    assert [each["title"] for each in by_slice.groups if each["verdict"] == "regressed"] == [
        "slice region='south'"
    ]
    assert sum(int(each["id"][1:]) // 5 % 2 for each in whole.lost) >= 4
    assert all(each["label"] or name == "nearness" for each in whole.lost)
    assert all(each["baseline"] != each["candidate"] for each in whole.lost)


@pytest.mark.parametrize("metric", [each for each in TASKS if each != "mrr"])
def test_three_samples_that_only_lose_are_no_chance(answering, metric):
    predictions, labels, _ = drawn(metric, 0, count=120)
    baseline = answering(predictions, labels, metric).save()
    ruined = {
        number: lambda truth: truth + 1.6,
        vector: lambda truth: truth + 0.4,
        score: lambda truth: 9.0 - 18 * truth,
        text: lambda truth: " ".join("x" for _ in truth.split()),
        mask: lambda truth: (truth + 1) % 3,
        boxes: lambda truth: [],
    }[TASKS[metric]]
    outcome = answering([*map(ruined, labels[:3]), *predictions[3:]], labels, metric).run(baseline)
    assert {each["id"] for each in outcome.result.checks[0].lost} == {"#0", "#1", "#2"}
    assert not outcome.passed


def test_accepting_one_class_leaves_the_bars_of_the_others(answering):
    baseline = answering(guesses(WRONG)).save()
    assert baseline.advance(
        accepted(answering(guesses(WRONG | of_class(3, 80) | of_class(2, 8))), baseline)
    ).passed
    baseline.acceptances = None
    outcome = answering(guesses(WRONG | of_class(3, 80) | of_class(2, 16))).run(baseline)
    assert "class 2: 0.7200 against the baseline's 0.8000" in outcome.text


def test_classes_are_unjudged_where_their_score_is(answering):
    case = answering(guesses(WRONG))
    baseline = case.save()
    baseline.models = None
    outcome = answering(guesses(WRONG), [(each + 1) % 5 for each in LABELS]).run(baseline)
    assert outcome.verdicts["top1", "stored"] == outcome.verdicts["worst_class", "stored"] == "unjudged"


def test_a_slice_that_loses_its_score_does_not_drop_out(answering):
    predictions, labels, _ = drawn(correlation, 0)
    baseline = answering(
        [each + 3 * (at % 3) for at, each in enumerate(predictions)], labels, correlation, by="region"
    ).save()
    flat = [0.0 if at // 5 % 2 else each for at, each in enumerate(predictions)]
    outcome = answering(flat, labels, correlation, by="region").run(baseline)
    assert "correlation has no value in slice region='south'" in str(outcome.failure)


def test_ranked_scores_add_up_by_slice_while_the_data_grows(answering):
    def after(steps):
        flipped = {at for at in range(400) if at % 80 == 5}
        mended = set(range(0, 60 * steps))
        answers = [
            at % 2 if at // 5 % 2 else (at % 2 if at in mended or at % 3 else 0.5) for at in range(440)
        ]
        answers = [0.0 if at in flipped and steps else float(each) for at, each in enumerate(answers)]
        return answering(
            answers, [at % 2 for at in range(440)], "auc", by="region", order=range(400 + 5 * steps)
        )

    baseline = after(0).save()
    assert baseline.advance(after(1).run(baseline)).passed
    assert baseline.entry.scores["worst_slice_auc"].on.samples == 400


def test_a_small_error_that_grows_many_times_fails(answering):
    baseline = answering([1e-5] * 20, [0.0] * 20, "mae").save()
    assert not answering([12e-5] * 20, [0.0] * 20, "mae").run(baseline).passed


def test_a_callable_may_take_the_meta(answering):
    def southern(predictions, labels, metas):
        return np.mean([meta["row"]["region"] == "south" for meta in metas])

    metrics = answering(guesses(WRONG), LABELS, southern, by="region").run().result.metrics
    assert (metrics["southern"], metrics["worst_slice_southern"]) == (0.5, 0)


def test_the_recall_of_each_class_is_scikit_learns(answering):
    recall_score = import_required("sklearn.metrics").recall_score
    rng = np.random.default_rng(1)
    old, new = (np.where(rng.random(COUNT) < 0.7, LABELS, rng.integers(5, size=COUNT)).tolist() for _ in "ab")
    baseline = answering(old).save()
    groups = sorted(
        check_of(answering(new).run(baseline), "worst_class").groups, key=lambda each: each["title"]
    )
    for key, side in ("baseline", old), ("value", new):
        assert [each[key] for each in groups] == pytest.approx(recall_score(LABELS, side, average=None))


def test_two_files_are_judged_as_the_gate_judges(answering):
    old = answering(guesses(WRONG), by="region").run().result
    for predictions in retrained(25, 20), retrained(39, 20), guesses(of_class(3, 80)):
        baseline = answering(guesses(WRONG), by="region").save()
        gate = answering(predictions, by="region").run(baseline)
        new, stored = results_file.parse(results_file.render(Run([gate.result, old], {})), "r.json").results
        found = {
            (each.metric, "stored"): each.verdict for each in between_files.checks(new, stored, Tolerances())
        }
        assert found | {("model_mb", "stored"): "ok"} == gate.verdicts


@pytest.mark.parametrize("is_shown", [False, True])
def test_a_samples_content_is_in_a_report_only_if_asked_for(case, is_shown):
    require_module("jinja2")
    onnx_models.identity(case.model)
    rows = [{"text": f"<b>private {at}", "image": np.eye(8), "at": at, "label": at % 2} for at in range(40)]
    case.dataset, wrong = (
        Dataset.from_samples(rows, preprocess=lambda row: np.float32([row["at"]] * 4)),
        set(),
    )
    case.body = lambda infer: infer.accuracy(
        postprocess=lambda _, meta: (meta["index"] + (meta["index"] in wrong)) % 2
    )
    baseline = case.save()
    wrong |= set(range(0, 30, 2))
    run = Run([case.run(baseline, show_samples=is_shown).result], {})
    page, report = html.render(run), json.dumps(json.loads(results_file.render(run)))
    assert "Change by class" in page
    assert ["&lt;b&gt;private 0" in page, "image/jpeg" in page, "private" in report] == [is_shown] * 3
