"""Opens the baseline before the run, and saves one after it. It is registered on the controller only."""

from __future__ import annotations

import shutil
import uuid
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

import pytest

from pytest_infer.comparison.saved import kept_models, store
from pytest_infer.errors import InputError
from pytest_infer.fixtures.baselines import STAGING, baseline_of, for_workers
from pytest_infer.fixtures.revisions import VARIABLES_INPUT, variables_to_restore
from pytest_infer.fixtures.stash import SOURCES
from pytest_infer.hooks.comparison.accounting import GONE, GONE_OUTPUT, SKIPPED_ATTRIBUTE
from pytest_infer.hooks.outcomes import MODEL_ATTRIBUTE
from pytest_infer.results.run import as_missing
from pytest_infer.results.schema import Result
from pytest_infer.storage import cache
from pytest_infer.storage.run_folder import RunFolder
from pytest_infer.verdicts.match import Match
from pytest_infer.wording import counted


class Baselines:
    """Checks the baseline's settings before the run, gathers the models to keep, and saves."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._settings = settings = config.stash[SOURCES].resolve()
        if settings.baseline and settings.against:
            raise InputError(
                "A run is compared with --infer-baseline or with --infer-against. Give only one."
            )
        self._reading = ExitStack()
        config.add_cleanup(self._reading.close)
        if settings.baseline:
            self._reading.enter_context(store.reading(settings.baseline))
        self._against = baseline_of(config)
        self._gone: dict[str, str] = {}
        self._skipped: dict[str, str] = {}
        self._missing: Sequence[Result] = ()
        if settings.drop_missing and not settings.saves_to_baseline:
            raise InputError(
                "--infer-drop-missing needs --infer-baseline=DIR to find the missing entries, and "
                "--infer-save-baseline=DIR, with the same folder, to drop them."
            )
        if (python := settings.baseline_python) and not shutil.which(python):
            raise InputError(
                f"--infer-baseline-python: {python} is no program. Give a path such as old/bin/python."
            )
        if python and not (settings.baseline or settings.against):
            raise InputError(
                "--infer-baseline-python runs the other side, so it needs --infer-baseline or "
                "--infer-against."
            )
        if self._against and self._against.file.resolve() in [path.resolve() for path in settings.reports]:
            raise InputError(
                f"The report would overwrite the baseline {self._against.file}, and so lose it. "
                "Give --infer-report another path."
            )
        if settings.save_baseline:
            store.require_savable(settings.save_baseline, settings.reports)
            # Tests copy their models here, since a model that a fixture made may not outlast its test.
            scratch = RunFolder(settings.cache or cache.default_folder(), uuid.uuid4().hex)
            config.add_cleanup(scratch.close)
            config.stash[STAGING] = scratch.folder

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput.update(for_workers(self._config))
        if self._settings.against:
            node.workerinput[VARIABLES_INPUT] = variables_to_restore()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if skipped := getattr(report, SKIPPED_ATTRIBUTE, None):
            self._skipped[skipped[0]] = f"its test skipped: {skipped[1]}"
        # This is taken off the report, which pytest keeps until the end.
        if parcel := vars(report).pop(MODEL_ATTRIBUTE, None):
            # The save says which model is missing.
            with suppress(OSError):
                kept_models.unpack(self._config.stash[STAGING], parcel)

    def missing(self, results: Sequence[Result]) -> list[Result]:
        """The baseline's entries that a complete run should have covered and did not."""
        reasons = self._config.stash.get(GONE, {}) | self._gone | self._skipped
        ran = [result for result in results if result.outcome != "skipped"]
        if self._against is None:
            compared = {result.renamed_from for result in ran}
            return [
                as_missing(
                    Result(id=test, test=test), f"{self._settings.against} has this case, and here {reason}"
                )
                for test, reason in sorted(reasons.items())
                if test not in compared
            ]
        index, target = self._against.index, self._settings.target
        # An entry under the id of a test that ran is left from another model.
        reasons = {
            str(result.test): "its test has another model" for result in ran if not result.renamed_from
        } | reasons
        # An entry that lent its model to another batch size was not measured itself.
        covering = [
            each for each in ran if not each.renamed_from or _same_batch(each, index.match(each).entry)
        ]
        self._missing = [
            as_missing(entry, reasons[test])
            for entry in index.without_result(covering)
            if (test := entry.test or entry.id) in reasons and entry.target == target
        ]
        return list(self._missing)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._gone |= getattr(node, "workeroutput", {}).get(GONE_OUTPUT, {})

    def conclude(self, results: Sequence[Result]) -> list[str]:
        """Saves if asked to, and returns lines for the terminal."""
        self._require_a_match(results)
        if (folder := self._settings.save_baseline) is None:
            return []
        passed = [result for result in results if result.outcome == "passed" and result.metrics]
        drop = self._missing if self._settings.drop_missing else None
        if not passed and not drop:
            return [f"baseline not saved to {folder}: no case measured anything and passed"]
        if self._settings.saves_to_baseline:
            # Otherwise this run's own lock would keep the save from removing any model.
            self._reading.close()
        changed = store.save(folder, passed, self._config.stash[STAGING], self._against, drop)
        dropped = f", {len(drop)} dropped" if drop else ""
        left_out = sum(result.outcome == "failed" for result in results)
        failures = f"; {left_out} failed and left out" if left_out else ""
        return [
            f"baseline saved to {folder}: {counted(changed, 'entry', 'entries')} written{dropped}{failures}"
        ]

    def _require_a_match(self, results: Sequence[Result]) -> None:
        settings, against = self._settings, self._against
        if against is None or (settings.saves_to_baseline and not against.entries) or settings.drop_missing:
            return
        # An ini file's baseline is no reason to fail a run of other tests.
        expected = results or "baseline" in self._config.stash[SOURCES].flags
        if expected and all(against.index.match(result) == Match() for result in results):
            example = next((f" It has {entry.id}{_target(entry)}." for entry in against.entries.values()), "")
            ran = next((f" This run has {result.test}{_target(result)}." for result in results), "")
            raise InputError(
                f"The baseline {settings.baseline} matches no case of this run, so nothing was compared."
                f"{example}{ran} Check --infer-target and the selection, or save these cases first, "
                "without --infer-baseline."
            )


def _same_batch(result: Result, entry: Result | None) -> bool:
    return entry is None or entry.batch == result.batch


def _target(result: Result) -> str:
    return f" (model {result.model}, target {result.target or 'none'})"
