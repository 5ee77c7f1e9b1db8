"""Accepting a change for one case alone: the line that a commit says it with, and a failure's advice."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from pytest_infer import settings
from pytest_infer.errors import InputError
from pytest_infer.results.schema import Check, Result
from pytest_infer.settings import Tolerance
from pytest_infer.verdicts.renames import Named
from pytest_infer.verdicts.tolerances import PLUS_NOISE, require_sensible
from pytest_infer.wording import printable

TRAILER = "Infer-Accept:"
_LINE = re.compile(rf"(?im)^[ \t*-]*{TRAILER}(.*)$")
_QUOTED = r'"(?:[^"\\]|\\.)*"'
# A name or an id that could be misread is written as a JSON string.
_VALUE = re.compile(rf'({_QUOTED}|[^\s=:"]+)=([^\s/:]+) +')
# A change is written with its sign, as a report shows it. Only that of a percentage's fall has a meaning.
_SIGN = re.compile(r"^(\+|-(?!.*%))")
CASE = "case"
"""Stands in the place of a metric, for a case as a whole."""
MISSING = "missing"
ADVICE = ("To accept ", "If that is intended, ")
"""How each kind of advice starts, by which a report finds it in a failure's message."""
BREACH_ADVICE = "To accept the breach"
_VERDICTS = ("unjudged", MISSING, "regressed")


@dataclass(frozen=True)
class Acceptances:
    """What some commits accept. Get one from `Acceptances.in_messages`."""

    lines: Sequence[tuple[str, Mapping[str, str]]]
    """From the earliest on: a case's id or a whole test's, and by metric a tolerance or a verdict."""
    problems: Sequence[str]

    @classmethod
    def in_messages(cls, messages: str) -> Acceptances:
        """Reads commit messages. A faulty line is no error, since only a rewrite could take it back."""
        lines, problems = [], []
        for line in map(str.strip, _LINE.findall(messages)):
            try:
                lines.append(_parsed(line))
            except InputError as error:
                problems.append(
                    f"a commit's line `{TRAILER} {printable(line):.200}` accepts nothing. {error}"
                )
        return cls(lines, problems)

    def of(self, test: str) -> dict[str, str]:
        ids = (test, without_parameters(test))
        return {name: value for named, values in self.lines if named in ids for name, value in values.items()}

    def notes_for(self, test: str) -> list[str]:
        """Notes on the lines that accept nothing, such as one whose id starts at pytest's own root."""
        ids = (test, without_parameters(test))
        short = [named for named, _ in self.lines if any(each.endswith(f"/{named}") for each in ids)]
        advice = f"accepts nothing. Name the test from the repository's root, as in {ids[1]}"
        return [*self.problems, *(f"a commit's `{TRAILER}` line for {named} {advice}" for named in short)]

    def applied_to(self, missing: Result, *, whole_test: bool) -> Result:
        """A missing entry, as accepted or with the line that would accept it."""
        test = missing.test or missing.id
        if CASE in self.of(test):
            return replace(missing, accepted={CASE: MISSING})
        return replace(
            missing, to_accept=_line({CASE: MISSING}, without_parameters(test) if whole_test else test)
        )


def without_parameters(test: str) -> str:
    """The id of a case's test. A folder's name may have brackets too."""
    file, separator, name = test.partition("::")
    return file + separator + name.partition("[")[0]


def _parsed(line: str) -> tuple[str, dict[str, str]]:
    values, rest = {}, line
    try:
        while found := _VALUE.match(rest):
            values[_unquoted(found[1])], rest = _SIGN.sub("", found[2]), rest[found.end() :]
        test = _unquoted(rest)
    except ValueError:
        test = ""
    if not values or "::" not in test:
        raise InputError(f"Write it as in `{TRAILER} qps=-20% test_net.py::test_net[cpu-fp32-b1]`.")
    require_sensible(tolerances_in(values))
    return test, values


def _unquoted(text: str) -> str:
    return str(json.loads(text)) if re.fullmatch(_QUOTED, text) else text


def _line(values: Mapping[str, str], test: str) -> str:
    def written(text: str, *, is_plain: object) -> str:
        return text if is_plain and text.isprintable() and text[0] != '"' else json.dumps(text)

    words = (f"{written(name, is_plain=_is_word(name))}={value}" for name, value in values.items())
    return " ".join(
        [TRAILER, *words, written(test, is_plain=test == test.strip() and not _VALUE.match(test))]
    )


def _is_word(name: str) -> bool:
    return not re.search(r'[\s=:"]', name)


def tolerances_in(accepted: Mapping[str, str]) -> dict[str, Tolerance]:
    """The accepted values that are tolerances, and not verdicts."""
    amounts = {metric: value for metric, value in accepted.items() if value not in _VERDICTS}
    plain = {metric: value.removesuffix(PLUS_NOISE) for metric, value in amounts.items()}
    tolerances: dict[str, Tolerance] = settings.checked(settings.tolerances, plain, "Its tolerance")
    return {
        metric: replace(each, plus_noise=amounts[metric] != plain[metric])
        for metric, each in tolerances.items()
    }


def covers(accepted: Mapping[str, str], check: Check) -> bool:
    """True if a commit accepts this check's verdict. A limit is changed in its marker, and never accepted."""
    word = accepted.get(check.metric)
    if check.kind == "limit" or not check.fails or word is None:
        return False
    # A case that can no longer run skips, and is then missing too.
    return word == _as_verdict(check) or (check.metric, word) == (CASE, MISSING)


def reminded(check: Check, accepted: Mapping[str, str]) -> Check:
    """Says in a check's message that its tolerance is a commit's, if it is."""
    amount = accepted.get(check.metric)
    if (
        amount in (None, *_VERDICTS)
        or check.kind == "limit"
        or check.verdict not in ("regressed", "inconclusive")
    ):
        return check
    between = "\n  " if check.fails else ". "
    return replace(
        check, message=f"{check.message}{between}What is allowed comes from a commit that accepts {amount}."
    )


def line_for(result: Result, failed: Sequence[Check]) -> str | None:
    """The line of a commit that accepts these failures. None if that would switch a score's check off."""
    values: dict[str, str] = {}
    for check in failed:
        if check.verdict == "regressed" and not check.passing and check.metric in result.scores:
            return None
        values.setdefault(check.metric, _signed(check) or _as_verdict(check) or "")
    return _line(values, str(result.test))


def _as_verdict(check: Check) -> str | None:
    """The word that accepts a failure which has no amount, such as a layer that left its device."""
    return None if check.passing else check.verdict


def command(lines: Iterable[str]) -> str:
    """The command that adds one empty commit with these lines."""
    return shlex.join(["git", "commit", "--allow-empty", *(word for line in lines for word in ("-m", line))])


def by_commit(lines: Sequence[str], failed: Sequence[Check]) -> str:
    what = "the regression" if all(check.verdict == "regressed" for check in failed) else "that"
    cases = "this case" if len(lines) == 1 else f"these {len(lines)} cases"
    advice = f"To accept {what} for {cases} alone, and only in this change, add a commit that says so:"
    return f"{advice}\n  {command(lines)}"


def _signed(check: Check) -> str | None:
    text = check.passing
    if not text or text.startswith(("-", "+")) or check.value is None or check.baseline is None:
        return text
    return f"+{text}" if check.value > check.baseline else text if text.endswith("%") else f"-{text}"


def by_saving(words: Sequence[str]) -> str:
    """The advice against a saved baseline, where no commit can accept a change."""
    return f"To accept that for this case alone, save it again:\n  {shlex.join(words)}"


def by_limit(result: Result, markers: Sequence[str]) -> str:
    """The advice for a breach. `markers` describe those that hold the limits."""
    places = " and ".join(dict.fromkeys(text.rpartition(" on ")[2] for text in markers))
    axes: dict[str, object] = {
        "backend": result.backend,
        "precision": result.precision,
        "batch": result.batch,
    }
    axes |= {"threads": result.threads} if result.sweeps_threads else {}
    axes |= {"options": {key: value for key, value in result.options.items() if result.sweeps_option(key)}}
    axes |= {"model": result.model} if Named.of(result).family.zoo_model else {}
    own = ", ".join(f"{name}={value!r}" for name, value in axes.items() if value).replace("'", '"')
    alone = f" For this case alone, split that marker by its selectors: {own}." if own else ""
    return f"{BREACH_ADVICE}, change the limit in the infer_limits marker on {places}.{alone}"
