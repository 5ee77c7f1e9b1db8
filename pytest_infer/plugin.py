"""The `pytest11` entry point. It wires up hooks and fixtures, and imports nothing heavy."""

from __future__ import annotations

import os
from dataclasses import replace

import pytest

from pytest_infer.errors import InputError
from pytest_infer.fixtures import axes, infer, revisions
from pytest_infer.fixtures.baselines import BASELINE_SOURCE
from pytest_infer.fixtures.stash import FORCED_FLAGS, SESSION, SOURCES
from pytest_infer.hooks import boards, options, specs, xdist
from pytest_infer.hooks.collection import Collection
from pytest_infer.hooks.controller import Controller
from pytest_infer.hooks.outcomes import Outcomes


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(specs)
    # Not in `pytest_plugins`, for each of whose names pytest searches every installed package.
    for fixtures in (axes, infer):
        pluginmanager.register(fixtures)


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add_options(parser)
    # pytest calls this before it imports any conftest.
    revisions.start_variables.clear()
    revisions.start_variables.update(os.environ)


@pytest.hookimpl(tryfirst=True, optionalhook=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> int | None:
    return xdist.worker_count(config)


def pytest_configure(config: pytest.Config) -> None:
    options.add_markers(config)
    try:
        sources = options.read_sources(config)
        config.stash[SOURCES] = replace(
            sources, flags={**sources.flags, **config.stash.get(FORCED_FLAGS, {})}
        )
        plugins = {
            "collection": Collection(config),
            "outcomes": Outcomes(config),
        }
        if not hasattr(config, "workerinput") and FORCED_FLAGS not in config.stash:
            plugins["controller"] = Controller(config)
            if config.stash[SOURCES].resolve().remotes:
                plugins["boards"] = boards.BoardCheck()
        if config.stash[SOURCES].resolve().is_compared:
            from pytest_infer.hooks.comparison.accounting import Accounting

            plugins["accounting"] = Accounting(config)
    except InputError as error:
        raise pytest.UsageError(str(error)) from None
    for name, plugin in plugins.items():
        config.pluginmanager.register(plugin, f"infer-{name}")


# Last, so that an interrupted test has closed its engines first.
@pytest.hookimpl(trylast=True)
def pytest_sessionfinish(session: pytest.Session) -> None:
    if source := session.config.stash.get(BASELINE_SOURCE, None):
        source.close()
    if ours := session.config.stash.get(SESSION, None):
        ours.close()
