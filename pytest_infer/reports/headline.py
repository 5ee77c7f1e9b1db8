"""A run's outcome in one line, which every report and the terminal share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Literal

from pytest_infer.results.run import Run
from pytest_infer.results.schema import Result
from pytest_infer.verdicts import strength
from pytest_infer.wording import counted

Outcome = Literal["bad", "unsure", "good"]
_WORDS = {
    **dict.fromkeys(strength.UNSETTLED, "not settled"),
    strength.LOOSE: "only loosely checked",
    strength.ACCEPTED: "accepted by a commit",
}


def headline(run: Run) -> tuple[str, Outcome]:
    results = [result for result in run.results if result.outcome != "rerun"]
    text, tone = _outcome(results)
    words = Counter(_WORDS[word] for word in weakly_checked(results).values())
    text += f" ({tallied(words)})" * bool(words)
    if run.missing:
        text += f", {len(run.missing)} missing"
    if run.unjudged:
        text += f", {len(run.unjudged)} unjudged"
    if run.lacks_evidence and tone != "bad":
        text, tone = f"Failed: {text[0].lower()}{text[1:]}", "bad"
    # This alone leaves the tone as it is, since a limit may be meant for another job's device.
    if run.idle_limits:
        text += f", {counted(len(run.unused_limits), 'limit')} unused"
    if run.incomplete:
        text = f"Incomplete run: {text[0].lower()}{text[1:]}"
    if run.earlier:
        text = f"Latest of {len(run.earlier) + 1} runs: {text[0].lower()}{text[1:]}"
    return text, "unsure" if tone == "good" and (words or run.missing or run.incomplete) else tone


def weakly_checked(results: Sequence[Result]) -> dict[int, str]:
    """By position, the word for each pass that is no plain one. Emulated cases are counted apart."""
    words = {
        at: strength.of_case(each)
        for at, each in enumerate(results)
        if each.outcome == "passed" and each.source != "emulated"
    }
    return {at: word for at, word in words.items() if word in _WORDS}


def unmeasured(results: Sequence[Result]) -> Counter[str]:
    return Counter(result.source for result in results if result.source != "measured")


def tallied(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in sorted(counts.items()))


def _outcome(results: Sequence[Result]) -> tuple[str, Outcome]:
    outcomes = Counter(result.outcome for result in results)
    sources = unmeasured(results)
    aside = f" ({tallied(sources)})" if sources else ""
    total = counted(len(results), "case")
    if outcomes["failed"]:
        return f"{outcomes['failed']} of {total} failed{aside}", "bad"
    if not outcomes["passed"]:
        return f"None of {total} passed{aside}" if results else "No results", "unsure"
    in_doubt = sources or any(strength.of_case(result) in strength.UNSETTLED for result in results)
    part = f"{outcomes['passed']} of " if outcomes["passed"] < len(results) else ""
    return f"{part}{total} passed{aside}", "unsure" if in_doubt else "good"
