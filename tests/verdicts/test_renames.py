"""Which entry stands for a case that the baseline lacks under its own id."""

import pytest

from pytest_infer.results.schema import Result
from pytest_infer.verdicts.match import Entries
from pytest_infer.verdicts.renames import Named, find


def case(file="test_a.py", function="test_net", model="net", batch=1, extra="", zoo=False):
    return Named(f"{file}::{function}[{f'{model}-' * zoo}cpu-fp32-b{batch}{extra}]", model, batch)


def matched(today, saved, gone=True):
    found = find(today, saved, lambda family: gone)
    return [
        next((each for each in saved if each.test == found[c.test].test), None) if c.test in found else None
        for c in today
    ]


@pytest.mark.parametrize(
    "renamed",
    [
        case(file="models/test_b.py"),
        case(function="test_network"),
        case(function="TestNets::test_net"),
        case(file="test_b.py", function="test_network"),
        case(file="test_b.py", model="net_v2"),
        case(zoo=True),
        case(batch=8),
        case(function="test_network", batch=8),
    ],
    ids=lambda each: each.test,
)
def test_one_clear_match_is_found_beside_an_unchanged_test(renamed):
    other = case(function="test_other", model="other")
    assert matched([renamed, other], [case(), other]) == [case(), None]
    assert find([renamed], [case()], lambda family: True)[renamed.test].by_name


def test_a_zoo_that_moves_keeps_each_model_with_its_own_entry():
    saved = [case(model=name, zoo=True, batch=batch) for name in ("a-1", "b") for batch in (1, 4)]
    today = [
        case(function="test_zoo", model=name, zoo=True, batch=batch)
        for name in ("a-1", "c")
        for batch in (1, 4)
    ]
    assert matched(today, saved) == saved


def test_two_equally_good_matches_are_none():
    saved = [case(model=name, zoo=True) for name in "ab"]
    assert matched([case(model="c", zoo=True)], saved) == [None]
    assert matched([case(model=name, zoo=True) for name in "cd"], saved[:1]) == [None, None]


@pytest.mark.parametrize(
    "today", [[case(extra="-long")], [case(), case(batch=4)], [case(), case(function="test_copy")]]
)
def test_an_added_case_takes_no_entry(today):
    assert matched(today, [case()]) == [None] * len(today)


def test_an_entry_whose_test_was_only_not_collected_is_left_alone():
    assert matched([case(file="test_b.py")], [case()], gone=False) == [None]


def test_a_match_by_elimination_asks_for_more_evidence():
    renamed = case(function="test_v2", model="v2")
    assert not find([renamed], [case()], lambda family: True)[renamed.test].by_name


@pytest.mark.parametrize(("saved", "expected"), [(["v1"], "v1"), (["v1", "v3"], "v3"), (["v1", "v2"], None)])
def test_a_renamed_model_gets_the_only_entry_of_its_test(saved, expected):
    entry = Entries(Result(id="t", model=name) for name in saved).match(Result(id="t", model="v3")).entry
    assert (entry and entry.model) == expected


def test_a_model_that_a_fixture_gives_is_known_by_its_name_in_the_id():
    def found(*today):
        return {test: each.test for test, each in find(today, [entry], lambda family: True).items()}

    entry = Named("a.py::test_net[cpu-fp32-b1-net]", "net", 1)
    added = Named("a.py::test_tiny[cpu-fp32-b1]", "tiny", 1)
    assert found(Named(entry.test, None, 1), added) == {}
    assert found(Named(entry.test, None, 1), Named("a.py::test_net[cpu-fp32-b1-tiny]", None, 1)) == {}
    for test, batch in [
        ("b.py::test_net[cpu-fp32-b1-net]", 1),
        ("a.py::test_score[cpu-fp32-b1-net]", 1),
        ("a.py::test_net[cpu-fp32-b1-net-v2]", 1),
        ("a.py::test_net[cpu-fp32-b8-net]", 8),
    ]:
        assert found(Named(test, None, batch), added) == {test: entry.test}
