"""Parametrizes tests, and stops the run before it starts if a marker or setting is wrong."""

from __future__ import annotations

import inspect
from collections.abc import Generator
from dataclasses import replace
from pathlib import Path

import pytest

from pytest_infer.errors import InputError
from pytest_infer.fixtures.stash import (
    CASE_COUNT,
    LIMITS,
    NOT_OVERRIDDEN_FIXTURE,
    PLAN_FIXTURE,
    SOURCES,
    UNSWEPT,
    WIDE_DATASET,
    Plan,
    params_of,
    refuse,
    session_of,
)

_MAX_PROBLEMS = 10


class Collection:
    """The hooks that turn markers into cases. Mistakes are gathered, and reported together."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._sources = config.stash[SOURCES]
        self._problems: dict[str, str] = {}
        self._own_backends = self._deselected = False

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        """Skips a cache inside the project, which holds copies of tests, and links that lead out."""
        if collection_path.name != "files":
            return None
        from pytest_infer.storage.cache import RECORD

        return (collection_path.parent / RECORD).exists() or None

    @pytest.hookimpl(tryfirst=True)
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        test = metafunc.definition
        if PLAN_FIXTURE not in metafunc.fixturenames and not test.get_closest_marker("infer"):
            return
        from pytest_infer.hooks import markers, sweep

        try:
            marker = markers.read_infer(test)
            taken = _parametrized(test) & {axis.fixture for axis in sweep.AXES if axis.fixture}
            overridden = (
                "infer_model" in metafunc.fixturenames and NOT_OVERRIDDEN_FIXTURE not in metafunc.fixturenames
            )
            # Before version 9, pytest does not show whether an override builds on the marker's model.
            if overridden and pytest.version_tuple >= (9,):
                marker = {key: value for key, value in marker.items() if key not in ("model", "models")}
            cases = dict(sweep.plans(self._sources, marker, taken))
        except InputError as error:
            self._problems.setdefault(str(error), test.nodeid)
            return
        if PLAN_FIXTURE not in metafunc.fixturenames:
            return
        self._own_backends |= "infer_backend" in taken
        has_model = overridden or "infer_model" in taken or bool(marker.keys() & {"model", "models"})
        if (
            has_model
            or "infer" not in metafunc.fixturenames
            or marker.keys() & {"batches", "precisions", "backends", "option_sets"}
            or len(marker.get("thread_counts", ())) > 1
        ):
            # pytest would show a test with no cases as skipped, so it gets one that is then deselected.
            metafunc.parametrize(
                PLAN_FIXTURE, list(cases.values()) or [None], ids=list(cases) or ["none"], indirect=True
            )
        elif cases and test.parent:
            test.parent.stash.setdefault(UNSWEPT, {})[test.name] = replace(
                next(iter(cases.values())), swept=()
            )

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> Generator[None]:
        self._check_set_up(items)
        unselected = [item for item in items if params_of(item).get(PLAN_FIXTURE, True) is None]
        if unselected:
            dropped, self._deselected = set(unselected), True
            items[:] = [item for item in items if item not in dropped]
            self._config.hook.pytest_deselected(items=unselected)
        yield
        for item in items:
            try:
                _read_item(item)
            except InputError as error:
                self._problems.setdefault(str(error), item.nodeid)
        problems = [f"{test}: {text}" for text, test in self._problems.items()][:_MAX_PROBLEMS]
        if not problems and not session.testsfailed:
            problems = self._unserved_backends(items)
        if problems:
            items.clear()
            refuse(self._config, "\n".join(problems))
        self._share_datasets(items)
        if not hasattr(self._config, "workerinput"):
            self._config.stash[CASE_COUNT] = sum(
                "infer" in getattr(each, "fixturenames", ()) for each in items
            )

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[object], request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        value = yield
        if fixturedef.argname == "infer_dataset" and fixturedef.scope != "function":
            code = inspect.unwrap(fixturedef.func).__code__
            name = f"{code.co_filename}:{code.co_firstlineno} {request.node.nodeid}"
            self._config.stash[WIDE_DATASET] = (value, name)
        return value

    def _check_set_up(self, items: list[pytest.Item]) -> None:
        """Finds mistakes that would switch a check off. Every conftest has added its ini keys by now."""
        measuring = [item for item in items if PLAN_FIXTURE in getattr(item, "fixturenames", ())]
        if not measuring:
            return
        from pytest_infer.hooks import options, selectors

        config = self._config
        self._problems |= dict.fromkeys(options.misspelt_ini_keys(config), "pytest's configuration")
        partial = config.getoption("lf", False) or any("::" in argument for argument in config.args)
        for problem, test in selectors.impossible(measuring, all_collected=not partial):
            self._problems.setdefault(problem, test)

    def _unserved_backends(self, items: list[pytest.Item]) -> list[str]:
        flags = self._sources.flags
        rerun = self._config.getoption("lf", False) or self._config.getoption("stepwise", False)
        if rerun or self._own_backends or not flags.keys() & {"backends", "precisions"}:
            return []
        from pytest_infer.hooks.sweep import precisions_of

        plans = [plan for item in items if (plan := params_of(item).get(PLAN_FIXTURE))]
        served = {plan.backend for plan in plans if plan.precision in precisions_of(plan.backend)}
        if not plans and "backends" not in flags and self._deselected:
            return [
                "--infer-precisions selects from the markers' precisions=, and leaves no case to measure. "
                "Give one that a marker lists."
            ]
        return [
            f"No selected test runs on backend {backend}, so nothing would be measured on it. Check the "
            "test paths, the markers' backends= and precisions=, and --infer-backend."
            for backend in flags.get("backends", ())
            if backend not in served
        ]

    def _share_datasets(self, items: list[pytest.Item]) -> None:
        """Every worker collects alike, so the first test that uses a dataset gives it a common name."""
        if not hasattr(self._config, "workerinput"):
            return
        for item in items:
            plan: Plan | None = params_of(item).get(PLAN_FIXTURE)
            for role in ("dataset", "calibration"):
                if (value := getattr(plan, role, None)) is not None:
                    from pytest_infer.datasets.dataset import as_dataset

                    session_of(self._config).share(
                        as_dataset(value, item.path.parent), f"{item.nodeid} {role}"
                    )


def _parametrized(test: pytest.Item) -> set[str]:
    names: set[str] = set()
    for mark in test.iter_markers("parametrize"):
        given = mark.args[0] if mark.args else mark.kwargs.get("argnames", ())
        names.update(name.strip() for name in (given.split(",") if isinstance(given, str) else given))
    return names


def _read_item(item: pytest.Item) -> None:
    if any(mark.name == "infer" for mark in getattr(getattr(item, "callspec", None), "marks", ())):
        raise InputError(
            "A pytest.param cannot carry the infer marker, since pytest hides it when cases are laid out. "
            "Put it on the test; infer_limits does work on a param."
        )
    if plan := params_of(item).get(PLAN_FIXTURE):
        for value in (plan.dataset, plan.calibration):
            if value is not None:
                from pytest_infer.datasets.dataset import as_dataset

                as_dataset(value, item.path.parent)
    if "infer" in getattr(item, "fixturenames", ()):
        from pytest_infer.hooks.markers import require_spelling

        require_spelling(item)
    if item.get_closest_marker("infer_limits"):
        from pytest_infer.hooks.markers import read_limits

        item.stash[LIMITS] = read_limits(item)
        if "infer" not in getattr(item, "fixturenames", ()):
            raise InputError(
                "This test has infer_limits but does not take the infer fixture, so nothing would be "
                "measured. Add the argument, or move the marker to the tests that measure."
            )
