"""What the layers above know of a backend without importing it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto


class Takes(Enum):
    """The kind of model that a backend takes."""

    ONNX = auto()
    """An ONNX file. A PyTorch model is exported for it."""
    TORCH = auto()
    """A PyTorch model, or a language model in the format of transformers."""
    CODE = auto()
    """A `.py` file."""
    SERVER = auto()
    """A server's URL."""
    SERVICE = auto()
    """A `Service`, whose server the backend starts."""
    SAVED_MODEL = auto()
    TFLITE = auto()
    OWN_FORMAT = auto()
    """A vendor's own files. The backend converts the tiny models itself, with `from_onnx`."""
    UNKNOWN = auto()
    """Whatever a third-party backend reads."""


SERVERS = (Takes.SERVER, Takes.SERVICE)


@dataclass(frozen=True, kw_only=True)
class OptionsInfo:
    """How a backend's options are swept. A name in `swept` or `texts` may hold `*`."""

    swept: tuple[str, ...] = ("*",)
    """The options for which a list of values makes one case for each. Any other gets the list whole."""
    lists: tuple[str, ...] = ()
    """The exceptions to `swept`, whose one value is itself a list."""
    texts: tuple[str, ...] = ()
    """The options whose one value may hold a comma, such as a name, so that only `[a,b]` is a sweep."""
    defaults: Mapping[str, object] = field(default_factory=dict)
    """What the options that are most often swept are when they are left out."""
    required: str | None = None
    """An option without which the backend runs nothing."""
    for_loading: tuple[str, ...] = ()
    """The options without which some models do not load. As a reference, the backend gets the case's."""


@dataclass(frozen=True)
class BackendInfo:
    """A backend's row of the registry."""

    address: str
    """The `module:Class` of its `Backend`."""
    takes: Takes = Takes.ONNX
    packages: str | None = None
    """A regular expression for the packages of its runtime, whose versions `doctor` shows."""
    runs_on_boards: bool = False
    options: OptionsInfo = field(default_factory=OptionsInfo)
    suffix: str | None = None
    """The suffix of the files for which `init` chooses it."""
    simulator: str | None = None
    """If a load may turn out to run on a vendor's simulator: that simulator's key in `EngineInfo.runtime`."""
    describe_version: str | None = None
    """For a runtime that is no package: the `module:function` that gives its name and version."""
    overflow_check: str | None = None
    """If its models are not ONNX: the `module:Class` of a backend that fails a call which overflows fp16."""
    client_modules: tuple[str, ...] = ()
    """For a server: the modules that talk to it, which the extra of the backend's name installs."""
