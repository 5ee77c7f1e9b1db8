"""The optional abilities of a backend or an engine, one protocol each.

A class has an ability if it has the member, whether or not it inherits the protocol. Inheriting it makes
a misspelt member an error, both in a type checker and when the class is instantiated.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeGuard, TypeVar

from pytest_infer.backends.protocol import Arrays
from pytest_infer.backends.text_generator import TextGenerator
from pytest_infer.results.layers import Layer

_Ability = TypeVar("_Ability")

NOT_PASSED = object()
"""In a built-in backend's `reference`, the value of an option that the reference's backend does not have."""


def has(subject: object, ability: type[_Ability]) -> TypeGuard[_Ability]:
    """True if `subject` has the ability's member.

    Unlike `isinstance`, this sees members that `__getattr__` supplies, and it does not take an engine's
    own data attribute, such as `self.time = 0`, for a method.
    """
    (name,) = vars(ability)["__abstractmethods__"]
    member = getattr(subject, name, None)
    return member is not None if isinstance(vars(ability)[name], property) else callable(member)


class HasVisibilityVariables(Protocol):
    """A backend whose devices are indexes into environment variables."""

    @property
    @abstractmethod
    def visibility_variables(self) -> Sequence[str]:
        """Such as `("CUDA_VISIBLE_DEVICES",)`, from the runtime down to the driver."""


class HasEmulator(Protocol):
    """A backend that names its own stand-in for machines that lack its device."""

    @property
    @abstractmethod
    def emulator(self) -> str:
        """The `module:Class` of a backend of kind "cpu"."""


class HasSource(Protocol):
    """A backend whose timings are not measured."""

    @property
    @abstractmethod
    def source(self) -> str:
        """The word "estimated", if its timings are a tool's predictions."""


class HasReference(Protocol):
    """A backend whose models ONNX Runtime cannot read."""

    @property
    @abstractmethod
    def reference(self) -> tuple[str, str, Mapping[str, Any]]:
        """The backend, precision and options that `agreement()` runs its models with by default.

        These options are applied on top of the case's.
        """


class SupportsSharedResource(Protocol):
    """A backend whose devices share something, which a test must then lease too."""

    @abstractmethod
    def shared_resource(self, options: Mapping[str, Any], /) -> str | None:
        """Its name, or None. "gpu:0" is device 0 of kind "gpu"."""


class SupportsFromOnnx(Protocol):
    """A backend that converts the conformance kit's models to its own format."""

    @abstractmethod
    def from_onnx(self, path: Path, /) -> Path:
        """The path of the converted model."""


class SupportsBind(Protocol):
    """An engine that can leave its own bookkeeping out of the timed calls."""

    @abstractmethod
    def bind(self, inputs: Arrays, /) -> Callable[[], object]:
        """A callable that makes one call on these inputs. It is timed in place of `run`."""


class SupportsTime(Protocol):
    """An engine that drives a tool with its own timing loop."""

    @abstractmethod
    def time(self, inputs: Arrays, seconds: float, min_calls: int, /) -> tuple[Sequence[float], float]:
        """Warms up, and returns the latency of each call and the wall clock of them all, in ms."""


class SupportsFigures(Protocol):
    """An engine that drives a tool which gives only a summary, with no call's own time."""

    @abstractmethod
    def figures(self, inputs: Arrays, seconds: float, /) -> Mapping[str, float]:
        """Metrics by name, with `mean_ms` among them.

        A benchmark reports only these, and `qps`, which it derives from `mean_ms` if it is absent.
        """


class SupportsProfile(Protocol):
    """An engine that can time each layer."""

    @abstractmethod
    def profile(self, inputs: Arrays, calls: int, /) -> Sequence[Layer]:
        """Each layer, with its time in one of that many calls. The engine is closed afterwards.

        For an ONNX model, the plugin adds names, shapes and MACs.
        """


class SupportsTotals(Protocol):
    """An engine that can time the parts of a call."""

    @abstractmethod
    def totals_ms(self) -> Mapping[str, float]:
        """The time so far in each part. `{"compute": ...}` gives the metric `compute_ms`."""


class SupportsDeviceMemory(Protocol):
    """An engine that knows how much of its device's memory it uses."""

    @abstractmethod
    def peak_device_mb(self) -> float | None:
        """The most that it has held since it began to load, or None if that is not known."""


class HasTextGenerator(Protocol):
    """A built-in engine whose model generates text. Users reach this through a `.py` model."""

    @property
    @abstractmethod
    def text_generator(self) -> TextGenerator: ...


class WatchesPrecision(Protocol):
    """A built-in engine that leaves the precision to a user's code."""

    @abstractmethod
    def ignores_precision(self) -> bool:
        """True if the case has a lower precision, and the code has not read it so far."""
