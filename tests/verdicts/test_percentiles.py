import numpy as np
import pytest
from prerequisites import import_required

from pytest_infer.verdicts.percentiles import calls_needed, judge


@pytest.mark.parametrize(
    ("percent", "needed"),
    [
        (50, [11, 14, 22, 35]),
        (90, [64, 81, 127, 197]),
        (95, [130, 165, 259, 398]),
        (99, [662, 838, 1307, 2010]),
        (99.9, [6636, 8403, 13105, 20140]),
    ],
)
def test_calls_needed_are_those_of_mlperf_loadgen(percent, needed):
    assert [calls_needed(percent, slow_calls) for slow_calls in (1, 2, 5, 10)] == needed
    assert calls_needed(percent) == needed[0]
    assert judge(needed[0] - 1, 0, percent) == "inconclusive"


@pytest.mark.parametrize("percent", [1, 50, 90, 99, 99.9])
@pytest.mark.parametrize("calls", [3, 64, 662, 10_000, 5_000_000])
def test_verdicts_agree_with_scipy(calls, percent):
    law = import_required("scipy.stats").binom(calls, 1 - percent / 100)
    edges = law.ppf([0.01, 0.5, 0.99]).astype(int)
    for slow in {0, calls, *np.clip(edges[:, None] + [-1, 0, 1], 0, calls).ravel().tolist()}:
        expected = "inconclusive"
        if law.cdf(max(slow, 1)) < 0.01:
            expected = "ok"
        elif law.sf(slow - 1) < 0.01:
            expected = "breached"
        assert judge(calls, slow, percent) == expected, slow


def test_a_plain_breach_needs_few_calls():
    assert judge(5, 5, 99) == "breached"
