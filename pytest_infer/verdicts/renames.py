"""Finds the baseline's entries for tests that were renamed, moved, or given other batch sizes or sweeps.

It goes by names alone, since it must see every test of the run before any has measured.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from pytest_infer.backends import registry
from pytest_infer.results.schema import Result

# The value of each option that is left out, on any backend.
_DEFAULTS = {
    key: value for row in registry.built_in().values() for key, value in row.options.defaults.items()
}


@dataclass(frozen=True)
class Family:
    """The cases of a test that differ only in their batch size."""

    file: str
    function: str
    """With its classes, as in `TestNet::test_speed`."""
    parameters: tuple[str, ...]
    """The parts of the id other than the model's name and the batch size."""
    zoo_model: str | None
    """The model's name, if the id has it."""


@dataclass(frozen=True)
class Named:
    """A case of the candidate's run, or an entry, by what collection knows of it."""

    test: str
    model: str | None
    """None if a fixture gives the model, or the test has none."""
    batch: int | None
    swept: tuple[str, ...] = ()
    threads: int | None = None
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)

    @classmethod
    def of(cls, entry: Result) -> Named:
        return cls(
            entry.test or entry.id, entry.model, entry.batch, tuple(entry.swept), entry.threads, entry.options
        )

    @property
    def unswept(self) -> tuple[str, int | None, str]:
        """What stays the same when a sweep of threads or options begins, grows or ends."""
        test = self.test.replace("".join(f"-{label}" for label in self.swept), "", 1)
        return test, self.threads, json.dumps(self.options, sort_keys=True)

    @property
    def family(self) -> Family:
        file, _, name = self.test.partition("::")
        function, _, parameters = name.partition("[")
        text, model = f"-{parameters.removesuffix(']')}-", _as_in_id(self.model or "")
        in_zoo = bool(model) and f"-{model}-" in text
        text = text.replace(f"-{model}-", "-", 1) if in_zoo else text
        parts = text.replace(f"-b{self.batch}-", "-", 1).split("-")
        return Family(file, function, tuple(filter(None, parts)), self.model if in_zoo else None)


@dataclass(frozen=True)
class Rename:
    """The entry that stands for one of the candidate's cases."""

    test: str
    by_name: bool
    """False if the two share neither the function's name nor the model's, so other evidence is needed."""


def find(
    cases: Iterable[Named], entries: Iterable[Named], is_gone: Callable[[Family], bool]
) -> dict[str, Rename]:
    """For each case with no entry under its own id, the entry that clearly stands for it.

    `is_gone` is false for a family that may exist in a part of the suite that was not collected.
    """
    cases, entries = list(cases), list(entries)
    renames = _across_sweeps(cases, entries)
    taken = {rename.test for rename in renames.values()}
    saved = _by_family(entry for entry in entries if entry.test not in taken)
    candidate = _by_family(_with_models((case for case in cases if case.test not in renames), saved))
    new = {family: members for family, members in candidate.items() if family not in saved}
    gone = {
        family: members for family, members in saved.items() if family not in candidate and is_gone(family)
    }
    matches = {family: (family, True) for family in candidate if family in saved} | _clear_matches(new, gone)
    for family, (old, by_name) in matches.items():
        batches = {case.batch for case in candidate[family]}
        unused = [entry for entry in saved[old] if entry.batch not in batches]
        own_ids = {entry.test for entry in saved[old]}
        for case in (case for case in candidate[family] if case.test not in own_ids):
            same = [entry for entry in saved[old] if entry.batch == case.batch]
            nearest = sorted(
                unused, key=lambda entry: (abs((entry.batch or 0) - (case.batch or 0)), entry.test)
            )
            if candidates := same or nearest:
                renames[case.test] = Rename(candidates[0].test, by_name)
    return renames


def _across_sweeps(cases: Sequence[Named], entries: Sequence[Named]) -> dict[str, Rename]:
    """An id names threads or an option only while they have several values, so one case can have two ids."""
    saved, candidate_ids = {entry.test: entry for entry in entries}, {case.test for case in cases}
    free = {entry.unswept: entry for entry in entries if entry.test not in candidate_ids}
    # A run that a flag narrows to one value has the same id whichever value that is.
    unmatched = [case for case in cases if case.test not in saved or saved[case.test].unswept != case.unswept]
    found = {case.test: entry for case in unmatched if (entry := free.pop(case.unswept, None))}
    begun: dict[str, list[Named]] = defaultdict(list)
    for case in unmatched:
        if case.test not in found and case.test not in saved:
            begun[case.unswept[0]].append(case)
    # Otherwise the change that replaces the only configuration with a sweep would be compared with nothing.
    for entry in free.values():
        heirs = [
            c for c in begun[entry.unswept[0]] if len(c.swept) > len(entry.swept) and c.test not in found
        ]
        if heirs:
            found[min(heirs, key=partial(_distance, entry)).test] = entry
    return {test: Rename(entry.test, by_name=True) for test, entry in found.items()}


def _distance(entry: Named, case: Named) -> int:
    """How many of the threads and options differ."""
    ours, theirs = ({**_DEFAULTS, **each.options} for each in (case, entry))
    differing = sum(str(ours.get(key)).lower() != str(theirs.get(key)).lower() for key in ours | theirs)
    return differing + (case.threads != entry.threads)


_Families = dict[Family, list[Named]]


def _by_family(named: Iterable[Named]) -> _Families:
    families: _Families = defaultdict(list)
    for each in named:
        families[each.family].append(each)
    return families


def _as_in_id(name: str) -> str:
    """pytest escapes what is not ASCII in an id."""
    return name.encode("unicode_escape").decode()


def _with_models(cases: Iterable[Named], saved: _Families) -> Iterator[Named]:
    """Reads the name of a fixture's model from the case's id, at the place where an entry's id has one.

    An entry knows its model and collection does not, so the same id would otherwise give two families.
    """
    zoo = [(family, _parameters(entries[0])) for family, entries in saved.items() if family.zoo_model]
    models = {parameters: family.zoo_model for family, parameters in zoo}
    places: dict[str, set[tuple[str, str]]] = defaultdict(set)
    for family, parameters in zoo:
        before, _, after = parameters.partition(f"-{_as_in_id(family.zoo_model or '')}-")
        places[family.function].add((f"{before}-", f"-{after}"))
    for case in cases:
        if case.model or case.family in saved:
            yield case
            continue
        text = _parameters(case)
        names = (
            text[len(before) : -len(after)]
            for before, after in sorted(places[case.family.function])
            if text.startswith(before) and text.endswith(after)
        )
        yield replace(case, model=models.get(text) or next(filter(None, names), None))


def _parameters(named: Named) -> str:
    """The parts of the id other than the batch size, each between dashes."""
    return f"-{'-'.join(replace(named, model=None).family.parameters)}-"


def _clear_matches(new: _Families, gone: _Families) -> dict[Family, tuple[Family, bool]]:
    """Pairs two families if each is more like the other than like any third."""
    likeness = {
        (ours, theirs): _likeness(ours, new[ours], theirs, gone[theirs])
        for ours in new
        for theirs in gone
        if ours.parameters == theirs.parameters
    }
    matches: dict[Family, tuple[Family, bool]] = {}
    while likeness:
        rivals: dict[Family, list[tuple[int, int]]] = defaultdict(list)
        for pair, score in likeness.items():
            for family in pair:
                rivals[family].append(score)
        best = {family: max(scores) for family, scores in rivals.items() if scores.count(max(scores)) == 1}
        clear = [pair for pair, score in likeness.items() if best.get(pair[0]) == score == best.get(pair[1])]
        if not clear:
            break
        matches |= {ours: (theirs, likeness[ours, theirs][0] > 0) for ours, theirs in clear}
        taken = {family for pair in clear for family in pair}
        likeness = {pair: score for pair, score in likeness.items() if taken.isdisjoint(pair)}
    return matches


def _likeness(
    ours: Family, cases: Sequence[Named], theirs: Family, entries: Sequence[Named]
) -> tuple[int, int]:
    """How many of the function's and the model's names are the same, and then how alike the files are."""
    same_function = ours.function.rpartition("::")[2] == theirs.function.rpartition("::")[2]
    same_model = any(case.model and case.model == entry.model for case in cases[:1] for entry in entries)
    paths = (reversed(PurePosixPath(family.file).parts) for family in (ours, theirs))
    same_ending = [one == other for one, other in zip(*paths, strict=False)]
    same_file = [*same_ending, False].index(False)
    return same_function + same_model, same_file + (ours.function == theirs.function)
