import pytest

pytest_plugins = ["pytester"]


def pytest_configure(config):
    # With a backend and no path, the examples are what is meant: the plugin's own tests pick their backends.
    if config.getoption("infer_backend") and config.args_source == pytest.Config.ArgsSource.TESTPATHS:
        config.args = ["example_suite"]
