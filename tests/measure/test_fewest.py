import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_infer.measure.fewest import OutOfTime, fewest

LAYERS = [f"layer{at}" for at in range(64)]


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.sets(st.sampled_from(LAYERS), min_size=1, max_size=4))
def test_exactly_the_needed_items_are_found_in_few_trials(needed):
    trials = []
    found, finished = fewest(LAYERS, lambda items: trials.append(items) or needed <= set(items))
    assert (set(found), finished) == (needed, True)
    assert len(trials) <= 6 + 11 * len(needed)


def test_a_good_ranking_takes_three_trials_for_two_items():
    trials = []
    fewest(LAYERS, lambda items: trials.append(items) or {"layer0", "layer1"} <= set(items))
    assert len(trials) == 3


@pytest.mark.parametrize(("trials", "expected"), [(2, None), (3, LAYERS[:4])])
def test_when_time_is_up_only_a_list_that_was_seen_to_pass_is_given(trials, expected):
    left = iter(range(trials))

    def passes(items):
        if next(left, None) is None:
            raise OutOfTime
        return "layer2" in items

    assert fewest(LAYERS, passes) == (expected, False)


@pytest.mark.parametrize("layers", [[], LAYERS[:1], LAYERS[:5]])
def test_everything_is_no_answer(layers):
    assert fewest(layers, lambda items: False) == (None, True)
