"""The failures that the plugin raises. Each message names the cause and the cure."""

from __future__ import annotations

from collections.abc import Iterable


class InferError(Exception):
    """A failure that its message explains, so it is shown without a traceback."""


class InputError(InferError):
    """A setting, marker, model, dataset or file is wrong."""


class Unsupported(InferError):
    """The backend or model cannot do this precision or batch size. The case skips."""


class Unavailable(InferError):
    """The backend's device or SDK is absent from this machine."""


class EngineError(InferError):
    """The runtime crashed, hung, raised, fell back, or gave a non-finite output."""


class LimitBreached(InferError, AssertionError):
    """A limit was breached, or was not shown to hold."""


class Regressed(InferError, AssertionError):
    """The model is slower or less accurate than the baseline's, or was not shown to be as good."""


class BreachedAndRegressed(LimitBreached, Regressed):
    """Both at once."""


def suggest(word: object, choices: Iterable[str]) -> str:
    """A sentence with the nearest valid spelling, or with every choice if none is near."""
    import difflib

    by_lower_case = {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(str(word).lower(), by_lower_case, n=1)
    if near:
        return f"Did you mean {by_lower_case[near[0]]!r}?"
    return f"Choose from: {', '.join(sorted(by_lower_case.values())) or 'nothing'}."
