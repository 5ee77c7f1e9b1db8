"""The failures that the plugin raises. Each message names the cause and the fix."""

from __future__ import annotations

from collections.abc import Iterable, Iterator


class InferError(Exception):
    """A failure that its message explains, so it is shown without a traceback."""


class InputError(InferError):
    """A setting, marker, model, dataset or file is wrong."""


class Unsupported(InferError):
    """The backend or model cannot do this precision or batch size. The case skips."""


class Unavailable(InferError):
    """The backend's device or SDK is absent from this machine."""


class BackendUnavailable(Unavailable):
    """As `Unavailable`, with the backend's own reason kept apart for `doctor`."""

    def __init__(self, backend: str, reason: str) -> None:
        super().__init__(f"Backend {backend} is not available. {reason}")
        self.reason = reason


class EngineError(InferError):
    """The runtime crashed, hung, raised, fell back, or gave a non-finite output."""


class EngineCrashed(EngineError):
    """The engine's process crashed, exited or hung, and not for a lack of memory."""


class OutOfMemory(EngineError):
    """The engine ran out of the machine's or the device's memory."""


class EngineKilled(OutOfMemory):
    """The engine got SIGKILL, which most often means that memory ran out."""


class LimitBreached(InferError, AssertionError):
    """A limit was breached, or was not shown to hold."""


class Regressed(InferError, AssertionError):
    """The model is slower or less accurate than the baseline's, or was not shown to be as good."""


class BreachedAndRegressed(LimitBreached, Regressed):
    """A limit was breached, and the model also regressed."""


_SHOWN = (InputError, Unsupported, Unavailable, EngineError, BreachedAndRegressed, LimitBreached, Regressed)


def public_name(error: InferError) -> str:
    """The name that users know the error by. Other subclasses only carry details for our own code."""
    return next((kind for kind in _SHOWN if isinstance(error, kind)), InferError).__name__


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and then each one that it was raised from."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__


def suggest(word: object, choices: Iterable[str]) -> str:
    """A sentence with the nearest valid spelling, or with every choice if none is near."""
    import difflib

    by_lower_case = {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(str(word).lower(), by_lower_case, n=1)
    if near:
        return f"Did you mean {by_lower_case[near[0]]!r}?"
    return f"Choose from: {', '.join(sorted(by_lower_case.values())) or 'nothing'}."
