"""The pytest that runs in the other revision's checkout.

It collects, and then runs the cases that it is asked for.
"""

from __future__ import annotations

import json
import os
import socket
import sys
import uuid
from collections.abc import Generator, Mapping
from dataclasses import asdict, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import pytest

from pytest_infer.child import file_log
from pytest_infer.child.server import module_files
from pytest_infer.comparison.revision import isolation, loaded_files
from pytest_infer.comparison.revision.recording import Recording, conditions_of_answers, relative_to
from pytest_infer.comparison.revision.sample_files import SampleFiles
from pytest_infer.engine.answers import Answers
from pytest_infer.fixtures.names import stable_name
from pytest_infer.fixtures.stash import (
    CONTEXT,
    FORCED_FLAGS,
    LIMITS,
    PLAN_FIXTURE,
    PROGRESS_FILE,
    SINK,
    SOURCES,
    Plan,
    params_of,
)
from pytest_infer.hooks.comparison.other_fixtures import OtherFixtures
from pytest_infer.hooks.outcomes import REPORT_ATTRIBUTE
from pytest_infer.results.schema import Result
from pytest_infer.settings import options_for
from pytest_infer.storage import frames
from pytest_infer.verdicts.tolerances import Tolerances

_MAX_PROBLEM_CHARS = 3000
# This side only measures. The candidate's side compares, and writes whatever is to be written.
_OFF: dict[str, Any] = {"reports": (), "strict": False, "drop_missing": False, "in_process": False}
_OFF |= dict.fromkeys(("against", "baseline", "save_baseline", "baseline_python"))
# The revision's own `addopts` must neither start workers, nor leave cases out, nor wait for a debugger.
_OPTIONS = {
    "numprocesses": 0,
    "dist": "no",
    "tx": [],
    "keyword": "",
    "markexpr": "",
    "deselect": None,
    "maxfail": 0,
    "tbstyle": "short",
}
_OPTIONS |= dict.fromkeys(("lf", "stepwise", "usepdb", "trace", "looponfail"), False) | {"xmlpath": None}
# pytest empties this folder, so the other side would put its own files in the place of the candidate's.
_OPTIONS["basetemp"] = None


def serve(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    channel = socket.socket(fileno=descriptor)
    channel.setblocking(True)
    server = RevisionServer(channel)
    start = server.start
    if start["uses_landlock"]:
        isolation.protect_from_native_code(os.environ)
    file_log.restart()
    os.chdir(start["folder"])
    # `python -m pytest` has this folder on its path, and plain `pytest` does not mind it at the end.
    sys.path.append(start["folder"])
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, start["cpus"])
    # pytest would warn that the package was imported before it started, and a suite may fail on warnings.
    sys.modules["pytest_infer"].__doc__ = "PYTEST_DONT_REWRITE"
    sys.argv[1:] = arguments = [*start["arguments"], f"--confcutdir={server.checkout}"]
    status = pytest.main(arguments, plugins=[server, OtherFixtures(Path(start["step_file"]), server.hold)])
    sys.stdout.flush()
    # This answers "quit", or else the start of a pytest that never got as far as running tests.
    server.send({"problem": f"Its pytest ended with status {int(status)}.", "see_output": True})


class RevisionServer:
    """Replaces pytest's loop over the tests with one over the requests of the candidate's side."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel, self._source = channel, channel.makefile("rb")
        self.start = frames.read(self._source)
        self.checkout, self._models = Path(self.start["checkout"]), Path(self.start["models"])
        self._collection_files: list[str] = []
        self._sample_files = SampleFiles(self.checkout, Path(self.start["tree"]))
        self._start_variables = dict(os.environ)
        self._problems: list[str] = []
        self._skipped_files: list[Result] = []
        self._reports: list[pytest.TestReport] = []

    def send(self, message: Mapping[str, Any]) -> None:
        frames.write(self._channel.sendall, message)

    @pytest.hookimpl(tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> None:
        # Only the candidate's command line may have named the plugin, or this interpreter may lack it.
        plugin = import_module("pytest_infer.plugin")
        if not early_config.pluginmanager.is_registered(plugin):
            early_config.pluginmanager.register(plugin, plugin.__name__)

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        vars(config.option).update(_OPTIONS)
        config.stash[PROGRESS_FILE] = Path(self.start["progress_file"])
        config.stash[FORCED_FLAGS] = (
            self.start["flags"] | _OFF | {"lease_dir": Path(self.start["leases"]), "borrows_devices": True}
        )
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if report.skipped and isinstance(collector, pytest.Module) and isinstance(report.longrepr, tuple):
            self._skipped_files.append(
                Result(id=stable_name(collector), outcome="skipped", message=report.longrepr[2])
            )
        # A broken file of other tests is no reason to give up.
        if report.failed and (not collector.path.is_file() or b"infer" in collector.path.read_bytes()):
            self._problems.append(f"{report.nodeid}:\n{report.longreprtext[-_MAX_PROBLEM_CHARS:]}")
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        items = {
            stable_name(item): item
            for item in session.items
            if "infer" in getattr(item, "fixturenames", ()) and not item.get_closest_marker("skip")
        }
        target = session.config.stash[SOURCES].resolve().target
        listed = [_skipped_by_mark(test, item) or _named(test, item, target) for test, item in items.items()]
        cases = [case.to_json() for case in (*listed, *self._skipped_files)]
        problem = "\n".join(self._problems[:2])
        files = loaded_files.of_other_side(None)
        self._collection_files = files["test"]
        listing = {"cases": cases, "problem": problem, "see_output": False}
        self.send({**listing, "sources": self._sources(), "files": files, "needs": []})
        while (request := frames.read(self._source))["op"] == "run":
            self.send(self._run(items[request["test"]], request))
        return True

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    def _run(self, item: pytest.Item, request: Mapping[str, Any]) -> dict[str, Any]:
        item.config.stash[SINK] = Recording(
            models=self._models,
            wants_fingerprints=True,
            checkout=self.checkout,
            start_variables=self._start_variables,
            candidate_data=request["data"],
            sample_files=self._sample_files,
            ask_for_samples=partial(self._ask, "samples"),
            is_brief=request.get("is_brief", False),
            answers=Answers(
                Path(self.start["answers"]),
                partial(conditions_of_answers, self._start_variables, request.get("threads", 1)),
                writes=True,
            ),
        )
        # Its limits are not the candidate's concern, and settling them would take time.
        item.stash[LIMITS] = {}
        params = params_of(item)
        plan: Plan | None = params.get(PLAN_FIXTURE)
        # A request with no batch size asks only whether the test skips.
        if plan and "batch" in request:
            devices = request["devices"] and tuple(request["devices"])
            settings = replace(
                plan.settings, samples=request["samples"], threads=request["threads"], devices=devices
            )
            if spares := request.get("spares"):
                settings = replace(settings, spares=(Path(spares[0]), spares[1] and tuple(spares[1])))
            params[PLAN_FIXTURE] = replace(plan, settings=settings, batch=request["batch"])
        self._reports, self._case = [], (request, plan)
        try:
            # With the session as the next item, only the session's fixtures outlast this case.
            item.ihook.pytest_runtest_protocol(item=item, nextitem=item.session)
        finally:
            params.update({PLAN_FIXTURE: plan} if plan else {})
        return self._record(item)

    def hold(self, item: pytest.Item) -> None:
        """Replies before the teardown and waits, if the pairs will need a server of the test's fixtures."""
        recording = item.config.stash[SINK]
        if not (isinstance(recording, Recording) and recording.records and self._ask("hold")["hold"]):
            return
        item.stash[CONTEXT].runner.close()
        record, held = self._record(item), Path(self.start["step_file"]).with_name(uuid.uuid4().hex)
        # A cached record is of no use without the server, so it needs a file that lasts only as long.
        held.touch()
        try:
            self.send(record | {"needs": [*record["needs"], str(held)], "is_held": True})
            frames.read(self._source)
        finally:
            held.unlink(missing_ok=True)

    def _record(self, item: pytest.Item) -> dict[str, Any]:
        (request, plan), recording = self._case, item.config.stash[SINK]
        assert isinstance(recording, Recording)
        result = self._result(request["test"])
        context = item.stash.get(CONTEXT, None)
        kept = (self._models / sha256 for sha256 in result.kept_models)
        return {
            "result": result.to_json(),
            "failed": result.outcome == "failed",
            "timed": {label: asdict(side) for label, side in recording.records.items()},
            "files": loaded_files.of_other_side(context.runner if context else None, recording.originals)
            | {"collection": self._collection_files},
            "is_brief": any(each.metrics.get("calls") == 1 for each in result.timings.values())
            and recording.is_brief,
            "needs_whole_timings": recording.needs_whole_timings,
            "own_data": recording.own_data,
            "keeps_samples": recording.keeps_samples,
            "other_samples": recording.other_samples,
            "threads": plan.settings.threads if plan else request.get("threads"),
            "unsupported": bool(self._payload().get("unsupported")),
            "tolerances": Tolerances.of(context.runner.settings).to_json() if context else None,
            "sources": sorted({*self._sources(), *recording.modules}),
            "needs": [
                *(
                    path
                    for side in recording.records.values()
                    for path in side.needed_files(
                        is_kept=bool(side.sha256 and (self._models / side.sha256).exists())
                    )
                ),
                *(str(path) for path in kept if path.exists()),
            ],
        }

    def _payload(self) -> dict[str, Any]:
        payloads = [
            payload for report in self._reports if (payload := getattr(report, REPORT_ATTRIBUTE, None))
        ]
        return dict(json.loads(payloads[-1])) if payloads else {}

    def _result(self, test: str) -> Result:
        """The case's last result, or one that says why it has none."""
        payload = self._payload()
        result = Result.from_json(payload["result"]) if payload else Result(id=test, test=test)
        if stopped := next((report for report in self._reports if not report.passed), None):
            reason = stopped.longrepr[2] if isinstance(stopped.longrepr, tuple) else stopped.longreprtext
            result.outcome = "skipped" if stopped.skipped else "failed"
            result.message = result.message or reason[-_MAX_PROBLEM_CHARS:]
        return result

    def _ask(self, question: object) -> Mapping[str, Any]:
        self.send({"ask": question})
        return dict(frames.read(self._source))

    def _sources(self) -> list[str]:
        configuration = [str(self._config_file)] if self._config_file else []
        return relative_to(self.checkout, [*module_files(), *configuration])

    def pytest_configure(self, config: pytest.Config) -> None:
        self._config_file = config.inipath


def _skipped_by_mark(test: str, item: pytest.Item) -> Result | None:
    """The case as a skipped one, if the condition of a `skipif` mark holds."""
    for mark in item.iter_markers("skipif"):
        if any(each and not isinstance(each, str) for each in (*mark.args, mark.kwargs.get("condition"))):
            return Result(id=test, test=test, outcome="skipped", message=str(mark.kwargs.get("reason")))
    return None


def _named(test: str, item: pytest.Item, target: str | None) -> Result:
    params = params_of(item)
    if (plan := params.get(PLAN_FIXTURE)) is None:
        return Result(id=test, test=test, target=target)
    batch = params.get("infer_batch", plan.batch)
    model = plan.model.name if plan.model else None
    return Result(
        id=test,
        test=test,
        model=model,
        backend=plan.backend,
        precision=plan.precision,
        batch=batch,
        threads=plan.settings.threads,
        options=options_for(plan.backend, plan.settings.options),
        swept=list(plan.swept),
        target=target,
    )
