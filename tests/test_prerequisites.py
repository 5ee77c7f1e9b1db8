"""Under REQUIRE_ALL_TESTS=1, only the absence of the reference data lets a test skip."""

import prerequisites
import pytest


@pytest.fixture(autouse=True)
def as_in_ci(monkeypatch):
    monkeypatch.setenv("REQUIRE_ALL_TESTS", "1")


def test_absent_reference_data_skips(monkeypatch, tmp_path):
    monkeypatch.setattr(prerequisites, "SHARED", tmp_path / "shared")
    with pytest.raises(pytest.skip.Exception, match="reference data"):
        prerequisites.require_shared()


def test_an_absent_runtime_fails():
    with pytest.raises(pytest.fail.Exception, match="forbids this skip"):
        prerequisites.require_module("absent_runtime")
