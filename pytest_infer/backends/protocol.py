"""What a backend is.

A backend's module is imported in pytest's process to read its attributes, so it imports its runtime
late. `devices`, `build` and `load` run in the engine's child process.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from numpy.typing import NDArray

Arrays = dict[str, "NDArray[Any]"]


@dataclass(frozen=True, kw_only=True)
class Case:
    """What a model is built and loaded for."""

    batch: int
    precision: str
    device: str
    threads: int
    options: Mapping[str, Any]


@dataclass(frozen=True)
class Tensor:
    """An input or an output of a model."""

    name: str
    dtype: str
    """A numpy name, such as "float32"; "object" for strings."""
    shape: Sequence[int | str | None] | None
    """A dynamic axis is its name or None. The shape is None where even the rank is unknown."""


@dataclass(frozen=True, kw_only=True)
class EngineInfo:
    """What really runs, read back from the runtime. A test fails if this is not what it asked for."""

    device: str
    precision: str
    device_name: str | None = None
    """The make of a device that is no CPU. Stored timings are compared only on the same one."""
    power_mode: str | None = None
    inputs: Sequence[Tensor] | None = None
    """None if the model does not declare its inputs."""
    computed_in: str | None = None
    """Set where the runtime keeps weights in `precision` and is known to compute in another."""
    coverage: float | None = None
    """The share of the model's own operators, before fusion, that run on the device."""
    fallbacks: Mapping[str, str] = field(default_factory=dict)
    """The operators that run elsewhere, each with the reason."""
    runtime: Mapping[str, str] = field(default_factory=dict)
    """The version of each library and driver that does the work."""
    notes: Sequence[str] = ()
    quantised_share: float | None = None
    """For int8: the share of the layers with weights, such as convolutions, whose weights are quantised."""
    outputs: Sequence[Tensor] | None = None
    """They help to find the batch axis of a model that is no ONNX file."""
    simulated: bool = False
    """True on a vendor's simulator, whose answers and placement count, and whose timings are the host's."""
    takes_text: bool = False
    """True for a model with a tokeniser of its own, which is given a sample's text where it has one."""
    only_generates: bool = False
    """True for a model that generates text, and has no call from arrays to arrays."""
    dla_segments: int | None = None
    """On a DLA, how many separate runs of layers it has. The GPU works between any two."""


@dataclass(frozen=True)
class Calibration:
    """Input batches for quantising, and a digest of their content for cache keys."""

    sha256: str
    batches: Callable[[], Iterable[Arrays]]


class BuildJob(Protocol):
    """One model to build, and the services that a build may use."""

    @property
    def case(self) -> Case: ...

    @property
    def model(self) -> Path:
        """The model's file or folder. It may be read-only."""

    @property
    def model_sha256(self) -> str:
        """A digest of the model's content, external data included."""

    @property
    def is_variant(self) -> bool:
        """True if the user gave this file for this precision, so that nothing is to be derived."""

    @property
    def shapes(self) -> Mapping[str, Sequence[int]]:
        """The shape of one sample, for the inputs that the user sized."""

    @property
    def batch_axes(self) -> Mapping[str, int | None]:
        """The batch axis of each input that does not have it first. None means that it has none."""

    @property
    def keep_float(self) -> Sequence[str]:
        """The layers and operator types to leave in float. Read it only if the build will honour it."""

    def calibration(self, inputs: Sequence[Tensor], batch: int) -> Calibration:
        """Calibration data that fits these inputs, in batches of this size."""

    def cached(self, key: Mapping[str, object], make: Callable[[Path], object]) -> Path:
        """The folder that `make` filled for this JSON-able key. It is filled once, for all runs."""


class Engine(Protocol):
    """A model loaded on a device. The protocols in `abilities` describe what else it may offer."""

    @property
    def info(self) -> EngineInfo: ...

    def run(self, inputs: Arrays) -> Arrays:
        """One call, from host inputs to host outputs. It returns when the device has finished."""

    def close(self) -> None: ...


class Backend(Protocol):
    """A runtime on one kind of device. It is made with no arguments.

    The protocols in `abilities` describe what else it may offer.
    """

    @property
    def precisions(self) -> Sequence[str]:
        """The precisions that it offers. The first is the default."""

    @property
    def device_kind(self) -> str:
        """Backends of one kind share its devices. Kind "cpu" runs on cores, which the plugin finds."""

    def devices(self) -> Sequence[str]:
        """The devices on this machine. Raises Unavailable, with the fix, if the SDK is absent.

        For kind "cpu" the answer is not used, but Unavailable is.
        """

    def build(self, job: BuildJob) -> Path:
        """Does the slow work for one precision and batch size, and returns what `load` takes."""

    def load(self, built: Path, case: Case) -> Engine:
        """Loads a build on `case.device`."""
