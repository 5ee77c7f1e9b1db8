"""Skips a test whose runtime, program or data is absent.

Under REQUIRE_ALL_TESTS=1 the test fails instead, unless all that it lacks is the data in ../shared.
"""

import os
from importlib import import_module
from importlib.util import find_spec

import pytest
from locations import SHARED

INSTALL = 'pip install -e ".[test-all]"'


def absent(reason):
    __tracebackhide__ = True
    if os.environ.get("REQUIRE_ALL_TESTS") == "1":
        pytest.fail(f"REQUIRE_ALL_TESTS=1 forbids this skip: {reason}", pytrace=False)
    pytest.skip(reason, allow_module_level=True)


def is_installed(name):
    try:
        spec = find_spec(name)
    except ModuleNotFoundError:
        return False
    # A folder of tests that is named after its runtime is found too, as a namespace package with no origin.
    return bool(spec and spec.origin)


def require_module(name):
    """Checks for a module of the extra `test-all`. It is not imported, which can take seconds."""
    __tracebackhide__ = True
    if not is_installed(name):
        absent(f"needs {name}, from the extra `test-all`: {INSTALL}")


def import_required(name):
    __tracebackhide__ = True
    require_module(name.partition(".")[0])
    return import_module(name)


def require_downloads():
    """Only those who installed the extra `test-all`, which has the hub's client, wait for downloads."""
    __tracebackhide__ = True
    if not is_installed("huggingface_hub"):
        absent(f"needs downloads, which are made only with the extra `test-all`: {INSTALL}")


def require_full_tier():
    """Keeps a slow test out of the quick run. It runs with the extra `test-all`."""
    __tracebackhide__ = True
    if not is_installed("huggingface_hub"):
        absent(f"is slow, and runs only with the extra `test-all`: {INSTALL}")


def require_shared():
    """Gives the folder of reference data. No install can supply it, so without it a test always skips."""
    __tracebackhide__ = True
    if not SHARED.is_dir():
        pytest.skip("the reference data is not in ../shared")
    return SHARED
