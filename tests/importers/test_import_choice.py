"""Choosing one of a log's runs."""

import log_samples as samples
import pytest

from pytest_infer.errors import InputError
from pytest_infer.importers import logs


@pytest.fixture
def several(saved_log):
    runs = [samples.trtexec_10(1), samples.trtexec_10(16), samples.TRTEXEC_FAILED, samples.trtexec_10(16, 4)]
    return saved_log("".join([*runs, samples.loadgen()]))


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({"select": 2}, "birds fp16 b16 #1"),
        ({"select": "4"}, "birds fp16 b16 #2"),
        ({"select": "B1"}, "birds fp16 b1"),
        ({"select": ["b16", "#2"]}, "birds fp16 b16 #2"),
        ({"select": "birds", "batch": 1}, "birds fp16 b1"),
        ({"format": "trtexec", "batch": 1}, "birds fp16 b1"),
        ({"format": "LoadGen"}, "Bench SUT SingleStream"),
    ],
    ids=str,
)
def test_one_run_is_picked(several, arguments, name):
    assert logs.read_one(several, **arguments).id == name


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({}, "holds 5 runs. Choose one with select="),
        ({"batch": 16}, "2 of them fit batch=16"),
        ({"select": 0}, "select=0 matches no run"),
        ({"select": "fish"}, "select='fish' matches no run"),
        ({"select": 1, "batch": 2}, "batch=2 contradicts"),
    ],
    ids=str,
)
def test_the_error_lists_the_runs(several, arguments, words):
    with pytest.raises(InputError, match=words) as raised:
        logs.read_one(several, **arguments)
    assert "\n  3. birds fp32 (failed)\n  4. birds fp16 b16 #2 (mean_ms 4.000)\n" in str(raised.value)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"select": True}, "select= cannot be True"),
        ({"select": [1]}, "select= cannot be"),
        ({"batch": 0}, "batch= cannot be 0"),
        ({"batch": [1]}, "batch= cannot be"),
        ({"format": "trtexe"}, "Did you mean 'trtexec'"),
        ({"format": "mace"}, "holds no run of mace"),
    ],
    ids=str,
)
def test_wrong_arguments(several, arguments, words):
    with pytest.raises(InputError, match=words):
        logs.read_one(several, **arguments)
