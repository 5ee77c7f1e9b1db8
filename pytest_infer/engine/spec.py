"""What to run, before and after it is built."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from pytest_infer.engine.environment import Environment
from pytest_infer.errors import InputError, Unsupported
from pytest_infer.models import model_files
from pytest_infer.models.factory import is_factory
from pytest_infer.models.model import Model, is_python_file
from pytest_infer.models.onnx.outline import read_outline


@dataclass(frozen=True)
class CaseSpec:
    """A model, and how to run it: the case of a test, or a variant that it is compared with."""

    model: Model
    backend: str
    precision: str
    batch: int
    options: Mapping[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.model.name} ({self.backend}, {self.precision}, batch {self.batch})"

    @property
    def source(self) -> Path | str:
        """What the user gave for this precision."""
        return self.model.variants.get(self.precision) or self.model.path

    def model_file(self) -> Path:
        """The file for this precision, downloaded if it is on the hub. For a callable, its address."""
        return Path(self.source) if is_factory(self.source) else model_files.locate(self.source)


@dataclass(frozen=True)
class Build:
    """What a backend built for a spec, ready to load. Get one from `Runner.build`."""

    spec: CaseSpec
    """Where a PyTorch model was exported, its model is the ONNX file."""
    path: Path
    """What the backend loads: a file or folder, or the `module:qualname` of a callable."""
    build_ms: float = 0.0
    notes: Sequence[str] = ()
    environment: Environment = field(default_factory=Environment)
    source_sha256: str | None = None
    """The digest of the user's own file, or of its export. A callable that runs as it is has none."""
    owner: str = ""
    """What comes before the model's name in messages, such as "the baseline's "."""

    def __str__(self) -> str:
        return f"{self.owner}{self.spec}"

    @property
    def is_code(self) -> bool:
        """True for a `.py` model, and for a callable that runs as it is. No digest tells if code changed."""
        return is_python_file(self.path) or is_factory(self.path)

    @cached_property
    def sha256(self) -> str | None:
        """The digest of the model as it runs, after any quantising. Code has none, since it is never kept."""
        if self.is_code:
            return None
        if self.source_sha256 and self.path == Path(self.spec.source).absolute():
            return self.source_sha256
        return model_files.sha256_of(self.path)

    @cached_property
    def size_mb(self) -> float | None:
        """The size of its files. That of code says nothing, since its weights lie elsewhere."""
        if self.is_code:
            return None
        return sum(file.stat().st_size for file in model_files.files_of(self.path)) / 1e6

    def onnx_file(self) -> Path | None:
        """The graph that runs or, where that is compiled, the one that it was compiled from."""
        return next(filter(is_onnx, (self.path, self.spec.model_file())), None)


@contextmanager
def comparable(variant: CaseSpec) -> Iterator[None]:
    """Fails a test whose variant is unsupported. A skip would hide that its check was not made."""
    try:
        yield
    except Unsupported as error:
        raise InputError(f"{variant} cannot be compared with. {error}") from None


def is_onnx(path: Path) -> bool:
    return path.is_file() and read_outline(path) is not None
