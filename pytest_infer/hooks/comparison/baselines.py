"""Opens the baseline before the run, and saves one after it. It is registered on the controller only."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import pytest

from pytest_infer.comparison.flags import require_consistent
from pytest_infer.comparison.folder import kept_models, store
from pytest_infer.comparison.revision.commits import Commits
from pytest_infer.fixtures.baselines import STAGING, baseline_source_of, for_workers
from pytest_infer.fixtures.stash import SOURCES
from pytest_infer.hooks.comparison.accounting import GONE, GONE_OUTPUT, SKIPPED_ATTRIBUTE
from pytest_infer.hooks.outcomes import MODEL_ATTRIBUTE
from pytest_infer.results.schema import Result
from pytest_infer.storage import cache
from pytest_infer.storage.run_folder import RunFolder
from pytest_infer.wording import counted


class Baselines:
    """Checks the baseline's settings before the run, gathers the models to keep, and saves."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._settings = settings = config.stash[SOURCES].resolve()
        require_consistent(settings)
        self._source = baseline_source_of(config)
        self._gone: dict[str, str] = {}
        self._skipped: dict[str, str] = {}
        self._missing: Sequence[Result] = ()
        if settings.save_baseline:
            store.require_savable(settings.save_baseline, settings.reports)
            self._commits = Commits(config.rootpath)
            # This is asked before any test can write to the tree.
            self._head = self._commits.head(settings.save_baseline)
            # Tests copy their models here, since a model that a fixture made may not outlast its test.
            scratch = RunFolder(settings.cache or cache.default_folder(), uuid.uuid4().hex)
            config.add_cleanup(scratch.close)
            config.stash[STAGING] = scratch.folder

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput.update(for_workers(self._config))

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
        gave_up = {each.id for each in results if each.outcome == "xfailed" and each.test in reasons}
        ran = [each for each in results if each.outcome != "skipped" and each.id not in gave_up]
        self._missing = self._source.missing(ran, reasons)
        return list(self._missing)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._gone |= getattr(node, "workeroutput", {}).get(GONE_OUTPUT, {})

    def conclude(self, results: Sequence[Result]) -> list[str]:
        """Saves if asked to, and returns lines for the terminal."""
        # Missing entries say what became of the baseline's cases, and can be accepted.
        if not self._missing:
            self._source.require_a_match(results)
        if (folder := self._settings.save_baseline) is None:
            return []
        passed = [result for result in results if result.outcome == "passed" and result.metrics]
        gone = [entry for entry in self._missing if entry.accepted]
        if not passed and not gone:
            return [f"baseline not saved to {folder}: no case measured anything and passed"]
        saving = store.Saving(
            folder,
            passed,
            self._config.stash[STAGING],
            gone,
            drops_unmeasured=self._settings.drop_missing,
            commit=self._head.commit if self._head else None,
            is_clean=bool(self._head and self._head.is_clean),
            knows=self._commits.has,
        )
        changed = self._source.save(saving)
        dropped = f", {len(gone)} dropped" if gone else ""
        left_out = sum(result.outcome == "failed" for result in results)
        failures = f"; {left_out} failed and left out" if left_out else ""
        return [
            f"baseline saved to {folder}: {counted(changed, 'entry', 'entries')} written{dropped}{failures}"
        ]
