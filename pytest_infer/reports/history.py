"""Puts many runs in order, and follows each case's metrics through them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from pytest_infer.results.run import Run
from pytest_infer.results.schema import FAILING, Check, Result
from pytest_infer.verdicts import renames
from pytest_infer.verdicts.renames import Named

_SCORES_A_CASE = 2
_ADRIFT_SHARE = 0.05


@dataclass(frozen=True)
class Value:
    """One metric of one case in one run."""

    position: int
    value: float
    failed: bool
    conditions: object
    """Values can be compared only where this is equal: a timing's machine and inputs, or a score's data."""
    is_adrift: bool = False
    """True if it follows from paired changes, and lies far from what this run itself measured."""


@dataclass
class Track:
    """One metric of one case, through the runs that measured it."""

    metric: str
    latest: Result
    values: list[Value] = field(default_factory=list)
    last_conditions: object = None
    anchors: dict[object, Value] = field(default_factory=dict)
    """The value that stands for each baseline, by its commit or by the figure that was saved of it."""

    def add(self, value: Value, result: Result, commit: str | None) -> None:
        """Takes a run's value. A speed that was paired follows from its baseline's, whatever the load was."""
        own, conditions = value.value, value.conditions
        checks = [each for each in result.checks if each.metric == self.metric]
        change = None if self.metric in result.scores else _paired_change(checks)
        saved = next((each.baseline for each in checks if each.kind == "stored" and each.baseline), None)
        # Many runs may have had one baseline, and their changes must not add up.
        key = None if change is None else saved or result.baseline_commit
        last = self.values[-1] if self.values and self.metric not in result.scores else None
        anchor = self.anchors.get(key) if key else last
        if change is None and conditions == self.last_conditions and _is_the_same_work(result, self.latest):
            change = 0
        if anchor and change is not None:
            chained = anchor.value * (1 + change)
            is_adrift = abs(chained - own) > _ADRIFT_SHARE * own
            value = replace(value, value=chained, conditions=anchor.conditions, is_adrift=is_adrift)
        elif last and (last.is_adrift or key):
            # Nothing links this value to the earlier ones, so the line breaks.
            value = replace(value, conditions=(conditions, value.position))
        elif last and conditions == self.last_conditions:
            value = replace(value, conditions=last.conditions)
        if key and change is not None:
            self.anchors.setdefault(key, replace(value, value=value.value / (1 + change)))
        self.anchors |= dict.fromkeys(filter(None, (commit, own)), value)
        self.latest, self.last_conditions = result, conditions
        self.values.append(value)

    @property
    def stretches(self) -> list[list[Value]]:
        """The values, cut wherever the conditions changed."""
        found: list[list[Value]] = []
        for value in self.values:
            if not found or found[-1][-1].conditions != value.conditions:
                found.append([])
            found[-1].append(value)
        return found


def _paired_change(checks: Sequence[Check]) -> float | None:
    if any(each.unchanged for each in checks):
        return 0
    return next((each.change for each in checks if each.pairs), None)


def _is_the_same_work(one: Result, other: Result) -> bool:
    """True for one model file on one runtime. A digest does not cover what code imports."""
    is_file = bool(one.model_sha256) and not one.pipeline and str(one.model).endswith((".onnx", ".tflite"))
    return is_file and (one.timed_model, one.runtime) == (other.timed_model, other.runtime)


def with_history(runs: Sequence[Run]) -> Run:
    """The newest run, with the others before it. Runs that record no time come first, in the order given."""
    ordered = sorted(
        runs, key=lambda run: ((run.origin.commit_time or run.origin.time or "")[:19], run.origin.time or "")
    )
    joined: list[Run] = []
    for run in ordered:
        if joined and _are_shards(joined[-1], run):
            run = _joined(joined.pop(), run)
        joined.append(run)
    return replace(joined[-1], earlier=joined[:-1])


def _are_shards(one: Run, other: Run) -> bool:
    """True for two jobs of one commit that measured other cases."""
    ours, theirs = ({result.key for result in run.results if result.metrics} for run in (one, other))
    return (
        bool(one.origin.commit)
        and one.origin.short_commit == other.origin.short_commit
        and ours.isdisjoint(theirs)
    )


def _joined(one: Run, other: Run) -> Run:
    results = [*one.results, *other.results]
    ran = {result.key for result in results if result.outcome != "skipped"}
    return replace(
        one,
        results=[each for each in results if each.outcome != "skipped" or each.key not in ran],
        missing=[entry for entry in (*one.missing, *other.missing) if entry.key not in ran],
        unused_limits=sorted(
            {*one.unused_limits, *other.unused_limits} - {*one.used_limits, *other.used_limits}
        ),
        used_limits=sorted({*one.used_limits, *other.used_limits}),
        unjudged=[*one.unjudged, *other.unjudged],
        incomplete=one.incomplete or other.incomplete,
    )


def tracks(run: Run) -> list[Track]:
    """A renamed case keeps its track. Another source or target has its own."""
    found: dict[tuple[object, ...], Track] = {}
    runs = (*run.earlier, run)
    for position, each in enumerate(runs):
        tests = {result.test or result.id for result in each.results}
        renamed = _renamed(runs, position)
        for result in (result for result in each.results if result.outcome != "rerun"):
            for metric, conditions in _tracked(result):
                rest = (result.target, result.source, result.worker, result.batch, metric)
                key = (result.test or result.id, *rest)
                former = result.renamed_from or renamed.get(result.test or result.id)
                if key not in found and former not in tests and (former, *rest) in found:
                    found[key] = found.pop((former, *rest))
                track = found.setdefault(key, Track(metric, result))
                failed = any(check.metric == metric and check.verdict in FAILING for check in result.checks)
                commit = None if each.origin.edited else each.origin.commit
                track.add(Value(position, result.metrics[metric], failed, conditions), result, commit)
    return list(found.values())


def _renamed(runs: Sequence[Run], position: int) -> dict[str, str]:
    """The former id of each case that is new in this run, where no baseline has recorded one."""
    before, latest = (list(map(Named.of, runs[at].results)) for at in (max(0, position - 1), position))
    if not (gone := {each.test for each in before} - {each.test for each in latest}):
        return {}
    # A test that comes back was only left out of a run.
    gone -= {result.test or result.id for run in runs[position:] for result in run.results}
    found = renames.find(latest, before, lambda _: True)
    return {test: rename.test for test, rename in found.items() if rename.by_name and rename.test in gone}


def _tracked(result: Result) -> Iterator[tuple[str, object]]:
    """Each speed and the leading scores, with their conditions."""
    timed = () if result.source == "emulated" else result.benchmarks
    setup = (sorted(result.machine.items()), result.threads)
    metrics: dict[str, object] = {
        each.name(metric): (setup, each.timed_on) for each in timed for metric in each.speed_metrics
    }
    scores = [name for name in result.gated_scores if not result.is_emulator_timing(name)]
    for name in scores[:_SCORES_A_CASE]:
        data = result.scores[name].on
        metrics[name] = (data.dataset, data.samples)
    return iter(metrics.items())
