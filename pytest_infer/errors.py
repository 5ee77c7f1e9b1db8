"""The failures that the plugin raises. Each message names the cause and the fix."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator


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
    """The model is slower, less accurate or larger than the baseline's."""


class Unjudged(InferError, AssertionError):
    """No check could judge something that the test measures, or that the baseline measured."""


class NeedsDevice(Unsupported):
    """The test needs a timing of a device that is emulated, as its user asked."""


_VERDICTS = (LimitBreached, Regressed, Unjudged)


def failure_of(kinds: Collection[type[InferError]], message: str) -> InferError:
    """An error that is each of these kinds of verdict, so that `xfail(raises=)` can name any of them."""
    first, *others = (kind for kind in _VERDICTS if kind in kinds)
    if not others:
        return first(message)
    name = "And".join(kind.__name__.removeprefix("Limit") for kind in (first, *others))
    error: InferError = type(name, (first, *others), {})(message)
    return error


def public_name(error: InferError) -> str:
    """The name that users know the error by. Other subclasses only carry details for our own code."""
    if isinstance(error, _VERDICTS):
        return type(error).__name__
    shown = (InputError, Unsupported, Unavailable, EngineError)
    return next((kind for kind in shown if isinstance(error, kind)), InferError).__name__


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
