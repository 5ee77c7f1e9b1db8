"""What a passing run changes in an entry, on plain values."""

import pytest
from result_rows import changed, result_of

from pytest_infer.comparison.folder import store, update
from pytest_infer.comparison.folder.store import BaselineFolder
from pytest_infer.results.schema import Check
from pytest_infer.verdicts import stored

OLD, NEW = "a" * 64, "b" * 64


def result(
    qps=100, top1=0.9, *, model=OLD, data="d1", paired=None, stored="ok", score="ok", more=None, **fields
):
    verdicts = [("qps", "paired", paired), ("qps", "stored", stored), ("top1", "stored", score)]
    row = {
        "id": "t",
        "batch": 1,
        "metrics": {"qps": qps, "top1": top1, **(more or {})},
        "better": {"top1": "higher"},
        "scored_on": {"top1": {"dataset": data, "samples": 100}},
        "scored_by": {"top1": {"model": model}},
        "timed_on": {"": "1x4"},
        "model_sha256": model,
        "checks": [Check(metric=m, kind=kind, verdict=verdict) for m, kind, verdict in verdicts if verdict],
    }
    return result_of(**row | fields)


def after(*runs, first=None):
    entry = update.accepted(first or result())
    for run in runs:
        entry = update.advanced(entry, run, entry)
    return entry


def test_a_gain_in_one_metric_does_not_let_a_loss_in_another_through():
    faster = after(result(200, 0.899, model=NEW, paired="improved"))
    assert (faster.metrics, faster.model_sha256, faster.kept_models) == (
        {"qps": 200, "top1": 0.9},
        NEW,
        {OLD, NEW},
    )
    better = after(result(97, 0.95, model=NEW, paired="ok", score="improved"))
    assert (better.metrics, better.model_sha256) == ({"qps": 100, "top1": 0.95}, OLD)
    assert better.scores["top1"].by.model == NEW


def test_a_gain_with_a_worse_tail_does_not_lower_the_bar():
    run = result(200, model=NEW, paired="improved")
    run.checks.append(Check(metric="p99_ms", kind="paired", verdict="ok", low=0.1))
    assert after(run).metrics["qps"] == 100


def test_a_gain_in_speed_does_not_raise_the_memory_that_passes():
    first = result(more={"peak_rss_mb": 100})
    assert (
        after(result(200, paired="improved", more={"peak_rss_mb": 125}), first=first).metrics["peak_rss_mb"]
        == 100
    )


def test_an_older_entry_gains_the_new_metrics_and_a_model_to_score():
    entry = after(result(more={"rss_growth_mb": 0.1}), first=result(scored_by={}))
    assert (entry.metrics["rss_growth_mb"], entry.scores["top1"].by.model) == (0.1, OLD)


def test_slow_runs_that_pass_do_not_widen_the_stored_tolerance():
    entry = after(*(result(qps) for qps in (101, 99, 100, 102)))
    assert stored.default_tolerance(entry.timings[""].history) == 0.3
    for qps in [78, 100] * 15:
        entry = update.advanced(entry, result(qps), entry)
        assert stored.default_tolerance(entry.timings[""].history) == 0.3
    assert stored.default_tolerance(after(*(result(qps) for qps in [68, 100] * 9)).timings[""].history) <= 0.5


def test_on_new_data_the_bar_is_what_the_old_model_scores():
    entry = after(result(top1=0.79, model=NEW, data="d2", rescored={"top1": {"baseline": 0.8}}))
    assert (entry.metrics["top1"], entry.scores["top1"].on.dataset) == (0.8, "d2")
    assert (entry.scores["top1"].by.model, "rescored" in entry.to_json()) == (OLD, False)


def test_what_could_not_be_judged_is_renewed():
    entry = after(
        result(
            50,
            0.5,
            model=NEW,
            data="d2",
            paired="ok",
            stored="unjudged",
            score="unjudged",
            machine={"cpu": "b"},
        )
    )
    assert (entry.metrics, entry.machine, entry.to_json()["history"]) == (
        {"qps": 50, "top1": 0.5},
        {"cpu": "b"},
        {"qps": [50]},
    )
    # The paired check could judge, so its model is still the bar.
    assert entry.model_sha256 == OLD
    assert after(result(model=NEW, paired="unjudged")).model_sha256 == NEW


def test_a_varying_score_is_stored_as_its_mean():
    assert (
        after(result(top1=0.99, score="improved", rescored={"top1": {"mean": 0.95}})).metrics["top1"] == 0.95
    )


@pytest.mark.parametrize("verdict", ["improved", "new"])
def test_a_run_does_not_undo_a_better_one_that_saved_meanwhile(verdict):
    judged = update.accepted(result(100, 0.5))
    best = update.advanced(judged, result(300, 1.0, model=NEW, paired="improved", score="improved"), judged)
    late = result(200, 0.6, model="c" * 64, paired=verdict, score=verdict)
    assert update.advanced(best, late, judged if verdict == "improved" else None) == best


def saved_to(folder, results, against=None, drop=None):
    results = [changed(each, model_sha256=None, scored_by={}) for each in results]
    saving = store.Saving(folder, results, folder, drop or (), drops_unmeasured=drop is not None)
    store.save(saving, against and BaselineFolder.open(against))
    return {entry.id: entry for entry in BaselineFolder.open(folder).entries.values()}


def test_a_renamed_entry_moves_and_keeps_its_bar(tmp_path):
    saved_to(tmp_path, [result()])
    entries = saved_to(tmp_path, [result(97, 0.899, id="u", renamed_from="t")], tmp_path)
    assert {name: entry.metrics for name, entry in entries.items()} == {"u": {"qps": 100, "top1": 0.9}}


def test_saving_to_another_folder_keeps_failing_cases_and_what_other_runs_saved(tmp_path):
    base, other = tmp_path / "base", tmp_path / "next"
    saved_to(base, [result(id=name) for name in "abc"])
    saved_to(other, [result(200, id="a", paired="improved")], base)
    entries = saved_to(other, [result(id="b")], base)
    assert {name: entry.metrics["qps"] for name, entry in entries.items()} == {"a": 200, "b": 100, "c": 100}


def test_dropping_removes_entries_and_metrics_that_are_no_longer_measured(tmp_path):
    saved_to(tmp_path, [result(id=name) for name in "ab"])
    scored = changed(result(id="a"), metrics={"top1": 0.9}, timed_on={})
    assert saved_to(tmp_path, [scored], tmp_path)["a"].metrics == {"qps": 100, "top1": 0.9}
    entries = saved_to(tmp_path, [scored], tmp_path, drop=[result(id="b")])
    assert {name: entry.metrics for name, entry in entries.items()} == {"a": {"top1": 0.9}}


def test_a_failed_row_stands_for_what_it_was_compared_with():
    row = result(40, 0.1, outcome="failed", more={"min_ms": 25})
    row.checks = [
        Check(metric=m, kind="stored", verdict="regressed", baseline=v)
        for m, v in [("qps", 100), ("top1", 0.9)]
    ]
    assert update.restored(row).metrics == {"qps": 100, "top1": 0.9}
