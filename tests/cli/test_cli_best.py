"""`pytest-infer best`."""

import pytest
from command import command
from report_samples import timed
from result_rows import changed

from pytest_infer.reports import files
from pytest_infer.results.run import Run

CASES = [
    timed(precision="int8", batch=16, ms=40, top1=0.74),
    timed(precision="int8", batch=4, ms=11, top1=0.74),
    timed(batch=16, ms=60),
    timed(batch=4, ms=16),
    timed(batch=1, ms=5),
]


@pytest.fixture
def best(tmp_path):
    def run(results, *limits):
        files.write(tmp_path / "results.json", Run(results))
        return command("best", tmp_path / "results.json", *limits)

    return run


def test_it_names_the_best_the_runners_up_and_why_each_faster_case_lost(best):
    said = best(CASES, "max_p99_ms=25", "min_top1=0,75")
    assert said.status == 0
    for text in (
        "net: 2 of 5 cases kept the limits best test_model[net-cpu-fp32-b4]: qps 250.0",
        "runner-up test_model[net-cpu-fp32-b1]",
        "top1 0.7400 top1 is 0.7400, below the limit min_top1=0.75 excluded test_model[net-cpu-fp32-b16]",
    ):
        assert text in said.text
    assert said.text.count("above the limit max_p99_ms=25") == 2


def test_it_exits_1_if_any_model_has_no_such_case(best):
    said = best([*CASES, timed("other", top1=0.5)], "min_top1=0.75")
    assert (said.status, "other: none of 1 case kept" in said.text) == (1, True)


def test_selectors_and_any_whole_percentile_work(best):
    assert "best test_model[net-cpu-int8-b4]" in best(CASES, "batch=1,4", "max_p75_ms=20").text


def test_a_score_may_come_from_another_test_of_the_same_configuration(best):
    speeds = [changed(each, metrics={"qps": each.metrics["qps"]}, better={}) for each in CASES]
    scores = [
        changed(each, id=f"t.py::score{at}", metrics={"top1": 0.8}) for at, each in enumerate(CASES[2:4])
    ]
    said = best(
        [*speeds, *scores, changed(scores[0], id="t.py::hard", metrics={"top1": 0.6})], "min_top1=0.75"
    )
    assert "best test_model[net-cpu-fp32-b4]" in said.text
    assert (said.text.count("top1 was not measured for it"), "top1 is 0.6000" in said.text) == (2, True)


@pytest.mark.parametrize("fields", [{"outcome": "failed"}, {"source": "emulated"}, {"source": "estimated"}])
def test_a_case_that_failed_or_was_not_measured_never_beats_a_measured_one(best, fields):
    said = best([timed(batch=2, ms=0.1, **fields), timed()])
    assert (said.status, "best test_model[net-cpu-fp32-b4]" in said.text) == (0, True)


@pytest.mark.parametrize(
    ("limit", "advice"),
    [
        ("min_topp1=0.7", "Did you mean 'top1'?"),
        ("p99_ms=3", "min_<metric>"),
        ("max_p99_ms", "without spaces"),
        ("max_p99_ms=nan", "give a number"),
        ("min_top1=75", "fraction"),
        ("batch=3", "no timed case that these selectors cover. It has batch=1,16,4"),
    ],
)
def test_a_faulty_limit_is_an_error_and_not_a_no(best, limit, advice):
    said = best(CASES, limit)
    assert (said.status, advice in said.text) == (2, True)


def test_a_score_comes_from_no_other_file_of_the_same_name_and_from_no_failed_test(best):
    good = timed(source_sha256="a")
    bad = changed(good, id="t.py::test_bad[b4]", source_sha256="b", metrics={"qps": 1e6}, better={})
    said = best([good, bad], "min_top1=0.5")
    assert (said.status, "net of t.py::test_bad: none of 1 case" in said.text) == (1, True)
    said = best(
        [changed(good, outcome="failed", metrics={"top1": 1}), changed(bad, source_sha256="a")],
        "min_top1=0.5",
    )
    assert (said.status, "which measured its top1, failed" in said.text) == (1, True)


def test_a_model_whose_cases_all_crashed_has_no_best(best):
    said = best(
        [*CASES, changed(timed("other"), outcome="failed", metrics={}, better={}, quantiles_ms={}, checks=[])]
    )
    assert (said.status, "other: none of 1 case kept" in said.text) == (1, True)
