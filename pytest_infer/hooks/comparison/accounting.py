"""Accounts for every case of the other side: finds the renamed ones, and those that no test stands for."""

from __future__ import annotations

import os
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from pytest_infer.backends import registry
from pytest_infer.errors import InputError, NeedsDevice, Unavailable
from pytest_infer.fixtures.baselines import baseline_source_of
from pytest_infer.fixtures.names import project_of, stable_name
from pytest_infer.fixtures.stash import (
    CONTEXT,
    PLAN_FIXTURE,
    RENAMES,
    SESSION,
    SOURCES,
    UNSWEPT,
    Plan,
    params_of,
    refuse,
)
from pytest_infer.hooks.option_axis import is_among
from pytest_infer.results.schema import Result
from pytest_infer.settings import options_for, secrets
from pytest_infer.verdicts import renames
from pytest_infer.verdicts.renames import Family, Named

GONE: pytest.StashKey[dict[str, str]] = pytest.StashKey()
"""The test ids of the entries that this run should have had a test for, each with the reason."""
GONE_OUTPUT = "infer_gone"
SKIPPED_ATTRIBUTE = "infer_skipped"

# A fixture's model is planned for the default backend, and may turn out to be a `.py` model.
_DEFAULTS = frozenset({registry.DEFAULT, registry.DEFAULT_FOR_CODE})


class Accounting:
    """Watches collection, before anything is deselected. It runs wherever tests are collected."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._sources = config.stash[SOURCES]
        self._entries: list[Result] = []
        self._saved_ids: set[str] = set()
        self._cases: dict[str, Named] = {}
        self._backends: set[str] = set()
        self._listing_backends: set[str] = set()
        self._walked: set[str] = set()
        self._file_names: dict[Path, str] = {}
        self._classes: set[str] = set()
        self._skipped_files: set[str] = set()
        self._ignored: set[Path] = set()
        self._roots = {config.rootpath}

    # Not the collection reports, which --lf trims and which a test id on the command line leaves out.
    @pytest.hookimpl(wrapper=True)
    def pytest_pycollect_makeitem(self, collector: pytest.Module | pytest.Class) -> Generator[None, Any, Any]:
        made = yield
        self._walked.add(stable_name(collector))
        self._file_names[collector.path] = stable_name(collector).partition("::")[0]
        self._roots.add(project_of(collector.path.parent))
        for node in made if isinstance(made, list) else [made]:
            if isinstance(node, pytest.Class):
                self._classes.add(stable_name(node))
            elif isinstance(node, pytest.Function) and PLAN_FIXTURE in node.fixturenames:
                self._add(node, collector)
        return made

    @pytest.hookimpl(wrapper=True)
    def pytest_ignore_collect(self, collection_path: Path) -> Generator[None, bool | None, bool | None]:
        if is_ignored := (yield):
            self._ignored.add(collection_path)
        return is_ignored

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if report.skipped and isinstance(collector, pytest.Module):
            self._skipped_files.add(stable_name(collector))
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> Generator[None]:
        yield
        try:
            self._entries = self._baseline_cases(session, items)
        except InputError as error:
            items.clear()
            refuse(self._config, str(error))
        found = renames.find(self._cases.values(), map(Named.of, self._entries), self._is_gone)
        self._config.stash[RENAMES] = found
        # An entry that only lends its model to another batch size is missing, unless that is deselected.
        batches = {Named.of(entry).test: entry.batch for entry in self._entries}
        self._saved_ids = set(batches)
        selected = {stable_name(item) for item in items} if found else set()
        moved = {
            rename.test
            for test, rename in found.items()
            if rename.by_name and (batches[rename.test] == self._cases[test].batch or test not in selected)
        }
        # A baseline has one configuration under two ids once a narrowed run has been saved by itself.
        measured = {case.unswept for case in self._cases.values()}
        moved |= {each.test for each in map(Named.of, self._entries) if each.unswept in measured}
        gone = self._config.stash[GONE] = {test: why for test, why in self._gone() if test not in moved}
        getattr(self._config, "workeroutput", {})[GONE_OUTPUT] = gone

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        # A test that a mark skips has no result, so the controller learns of it this way.
        context = item.stash.get(CONTEXT, None)
        measured = context and (context.recorder.result.gated_scores or context.recorder.result.benchmarks)
        gave_up = hasattr(report, "wasxfail") and not measured
        if call.excinfo and (isinstance(skip := call.excinfo.value, pytest.skip.Exception) or gave_up):
            test = stable_name(item)
            rename = self._config.stash[RENAMES].get(test)
            former = rename.test if rename else test
            # A skip that --infer-missing asked for is like deselecting the test.
            is_asked = isinstance(skip.__context__, Unavailable | NeedsDevice)
            if former in self._saved_ids and not is_asked and self._baseline_runs(item, former):
                setattr(report, SKIPPED_ATTRIBUTE, [former, str(skip)])
        return report

    def _baseline_runs(self, item: pytest.Item, former: str) -> bool:
        if (context := item.stash.get(CONTEXT, None)) and context.is_prepared:
            return not context.baseline.skipped
        return baseline_source_of(self._config).runs(former)

    def _baseline_cases(self, session: pytest.Session, items: list[pytest.Item]) -> list[Result]:
        config = self._config
        if config.getoption("collectonly") or session.testsfailed:
            return []
        measures = any("infer" in getattr(item, "fixturenames", ()) for item in items)
        cases = baseline_source_of(config).cases(will_measure=measures)
        if SESSION in config.stash:
            config.stash[SESSION].progress.clear()
        return cases

    def _add(self, item: pytest.Function, collector: pytest.Collector) -> None:
        params = params_of(item)
        plan: Plan | None = params.get(PLAN_FIXTURE) or collector.stash.get(UNSWEPT, {}).get(
            item.originalname
        )
        if plan is None:
            return
        test = stable_name(item)
        batch = params.get("infer_batch", plan.batch if PLAN_FIXTURE in params else None)
        model = plan.model.name if plan.model else None
        options = secrets.masked(options_for(plan.backend, plan.settings.options))
        self._cases[test] = Named(test, model, batch, plan.swept, plan.settings.threads, options)
        self._backends |= _DEFAULTS if plan.backend == registry.DEFAULT else {plan.backend}
        if any("backends" in mark.kwargs for mark in item.iter_markers("infer")):
            self._listing_backends.add(test.partition("[")[0])

    def _is_gone(self, family: Family) -> bool:
        """False if the test may exist in a file or a class that this run did not look into."""
        file = family.file
        if file not in self._walked:
            places = [place for root in self._roots if (place := root / file).exists()]
            if not places or not all(place in self._file_names for place in places):
                return not places
            # The file has another name now, as in a copy of the project without `.git`.
            file = self._file_names[places[0]]
        path = [file, *family.function.split("::")[:-1]]
        containers = ("::".join(path[: depth + 1]) for depth in range(1, len(path)))
        return not any(each in self._classes and each not in self._walked for each in containers)

    def _gone(self) -> Iterator[tuple[str, str]]:
        for entry in filter(self._is_selected, self._entries):
            named = Named.of(entry)
            if named.family.file in self._skipped_files:
                yield named.test, "its file was skipped"
            elif (
                named.test not in self._cases and self._is_gone(named.family) and self._is_under_paths(named)
            ):
                yield named.test, "no test stands for it"
            elif self._is_left_out_by_the_project(named.family.file):
                yield named.test, "its file is no longer collected"

    def _is_left_out_by_the_project(self, file: str) -> bool:
        """True if a conftest or the ini file, and not the command line, keeps a file from being collected."""
        config = self._config
        typed = (*map(str, config.invocation_params.args), *os.environ.get("PYTEST_ADDOPTS", "").split())
        if (
            file in self._walked
            or config.getoption("lf", False)
            or any(a.startswith("--ignore") for a in typed)
        ):
            return False
        places = [root / file for root in self._roots if (root / file).exists()]
        if not places or any(place in self._file_names for place in places):
            return False
        if (
            config.args_source != pytest.Config.ArgsSource.ARGS
            and baseline_source_of(config).is_selected_alike
        ):
            return True
        return any(place.is_relative_to(each) for place in places for each in self._ignored)

    def _is_selected(self, entry: Result) -> bool:
        """False if this run's flags leave the entry's value on some axis to another job."""
        if entry.source == "imported" or entry.backend is None or "[" not in (entry.test or entry.id):
            return True
        flags = self._sources.flags
        axes = {"backends": entry.backend, "precisions": entry.precision, "batches": entry.batch}
        if any(axis in flags and value not in flags[axis] for axis, value in axes.items()):
            return False
        if entry.sweeps_threads and entry.threads not in flags.get("thread_counts", [entry.threads]):
            return False
        for key, given in options_for(entry.backend, flags.get("options", {})).items():
            if entry.sweeps_option(key) and not is_among(entry.options.get(key), entry.backend, key, given):
                return False
        listed = (entry.test or entry.id).partition("[")[0] in self._listing_backends
        return listed or entry.backend in (self._backends or _DEFAULTS)

    def _is_under_paths(self, named: Named) -> bool:
        """A deleted file counts only if it was in a folder that this run collects."""
        file, start = named.family.file, self._config.invocation_params.dir
        folders = [Path(start, argument).resolve() for argument in self._config.args]
        places = [(root / file).resolve() for root in self._roots]
        return file in self._walked or any(place.is_relative_to(each) for place in places for each in folders)
