"""LoadGen's summaries of language models."""

import pytest
from command import command

from pytest_infer.importers import logs

SUMMARY = """MLPerf Results Summary
SUT name : Demo
Scenario : {scenario}
{rates}
Result is : VALID
Min latency (ns) : 4000000
Mean latency (ns) : 5000000
99.00 percentile latency (ns) : 7000000
Mean First Token latency (ns) : {first_ns}
50.00 percentile first token latency (ns) : {first_ns}
99.00 percentile time to output token (ns) : 30000
No errors encountered during test.
"""
SERVER = {
    "scenario": "Server",
    "rates": "Completed samples per second : 4\nCompleted tokens per second: 1200",
}


@pytest.mark.parametrize("line_end", ["\n", " "])
def test_a_summary_gives_its_token_metrics(saved_log, line_end):
    metrics = logs.read_one(
        saved_log(SUMMARY.format(**SERVER, first_ns=2000000).replace("\n", line_end))
    ).metrics
    assert [metrics[name] for name in ("qps", "tokens_per_s", "ttft_ms", "tpot_p99_ms")] == [4, 1200, 2, 0.03]


def test_the_offline_scenario_gives_only_rates(saved_log):
    log = SUMMARY.format(
        scenario="Offline", rates="Samples per second: 4\nTokens per second: 900", first_ns=1
    )
    assert logs.read_one(saved_log(log)).metrics == {"qps": 4, "tokens_per_s": 900}


def test_a_later_first_token_fails_a_comparison(tmp_path):
    for name, first_ns in (("old", 1000000), ("new", 3000000)):
        (tmp_path / f"{name}.txt").write_text(SUMMARY.format(**SERVER, first_ns=first_ns))
    said = command("compare", tmp_path / "old.txt", tmp_path / "new.txt")
    assert (said.status, "ttft_ms regressed" in said.text, "ttft_mean_ms stored" in said.text) == (
        1,
        True,
        False,
    )


def test_a_published_summary(shared):
    metrics = logs.read_one(shared / "logs/mlperf_log_summary-v4.1-server-llm.txt").metrics
    found = [metrics[name] for name in ("qps", "tokens_per_s", "ttft_p99_ms", "tpot_p99_ms")]
    assert found == pytest.approx([8.59, 2520.27, 785.27, 190.30], abs=0.01)
