"""What to run, before and after it is built."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from pytest_infer.backends.protocol import Tensor
from pytest_infer.backends.secret_options import refuse_secrets
from pytest_infer.engine.environment import Environment
from pytest_infer.errors import InputError, Unsupported
from pytest_infer.models import batch_axes, model_files
from pytest_infer.models.batch_axes import BatchAxes, Signature
from pytest_infer.models.model import Model, is_address, is_python_file
from pytest_infer.models.onnx.outline import read_outline
from pytest_infer.models.onnx.signature import read_signature
from pytest_infer.models.server_url import is_server
from pytest_infer.models.service import is_service
from pytest_infer.settings import secrets


@dataclass(frozen=True)
class CaseSpec:
    """A model, and how to run it: the case of a test, or a variant that it is compared with."""

    model: Model
    backend: str
    precision: str
    batch: int
    options: Mapping[str, Any] = field(default_factory=dict)
    is_reference: bool = False
    """True for what a case is checked against, where that runs here and the case on a board."""

    def __post_init__(self) -> None:
        secrets.remember(self.options)
        refuse_secrets(self.backend, self.options)

    def __str__(self) -> str:
        return f"{self.model.name} ({self.backend}, {self.precision}, batch {self.batch})"

    @property
    def stored_options(self) -> dict[str, Any]:
        """The options as a result holds them. Compare these, since a new key is no change of model."""
        return dict(secrets.masked(self.options))

    @property
    def source(self) -> Path | str:
        """What the user gave for this precision."""
        return self.model.variants.get(self.precision) or self.model.path

    def model_file(self) -> Path:
        """The file for this precision, downloaded if it is on the hub. Without a file, its address."""
        return Path(self.source) if is_address(self.source) else model_files.locate(self.source)

    def batch_axes(
        self, declared: Signature | None, inputs: Sequence[Tensor] | None, outputs: Sequence[Tensor] | None
    ) -> BatchAxes:
        """Finds the batch axes of an engine's tensors, from the ONNX graph if that has the same inputs."""
        found = Signature(
            {each.name: each.shape for each in inputs or ()},
            {each.name: each.shape for each in outputs or ()},
        )
        if declared and declared.inputs.keys() == found.inputs.keys():
            ranks = ((shape, declared.inputs[name]) for name, shape in found.inputs.items())
            if all(ours is None or len(ours) == len(theirs or ()) for ours, theirs in ranks):
                found = declared
        return batch_axes.find(found, self.model.batch_axis, self.batch)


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
    derived: bool = False
    """True if its precision was derived by a recipe that honours `keep_float`."""
    takes_calibrator: bool = False
    """True if `Model(calibrator=)` decides its ranges."""
    is_calibrated: bool = False
    """True if the build asked for calibration data."""
    rebatched_from: int | None = None
    """The batch size that the user's file is fixed at, if that axis was freed."""

    def __str__(self) -> str:
        return f"{self.owner}{self.spec}"

    @property
    def is_code(self) -> bool:
        """True for a `.py` model, a callable that runs as it is, and a server. No digest shows a change."""
        return is_python_file(self.path) or is_address(self.path)

    @property
    def has_code(self) -> bool:
        """True if the user's code runs in its calls: it is code, or a pipeline wraps it."""
        return self.is_code or self.spec.model.pipeline is not None

    @property
    def is_server(self) -> bool:
        """True for a server's URL, and for a service."""
        return is_server(self.path)

    @property
    def is_service(self) -> bool:
        return is_service(self.path)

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

    def runs_as(self, other: Build) -> bool:
        """True if both are the same model, with the same backend, precision, options and machine."""
        ours, theirs = (
            (
                each.source_sha256 or each.path,
                each.spec.backend,
                each.spec.precision,
                each.spec.stored_options,
                each.spec.model.pipeline,
            )
            for each in (self, other)
        )
        return ours == theirs and self.spec.is_reference == other.spec.is_reference

    def onnx_file(self) -> Path | None:
        """The graph that runs or, where that is compiled, the one that it was compiled from."""
        return next(filter(is_onnx, () if self.is_server else (self.path, self.spec.model_file())), None)

    @cached_property
    def signature(self) -> Signature | None:
        """What its ONNX graph declares. Many runtimes forget the names of axes, or fix their sizes."""
        return None if self.is_code else read_signature(self.path) or read_signature(self.spec.model_file())

    @cached_property
    def masked_outputs(self) -> set[str]:
        """The outputs in which the model itself puts minus infinity."""
        from pytest_infer.models.onnx.outputs import masked_outputs

        source = self.spec.model_file()
        graph = source if not self.owner and is_onnx(source) else self.onnx_file()
        return masked_outputs(graph) if graph else set()

    @cached_property
    def classes(self) -> dict[str, list[Any]]:
        """For each output that was a map from classes to scores, the class of each of its columns."""
        graph = self.onnx_file() if self.signature and None in self.signature.outputs.values() else None
        if graph is None or "ZipMap" not in getattr(read_outline(graph), "operators", ()):
            return {}
        from pytest_infer.models.onnx.outputs import mapped_classes

        return mapped_classes(graph)


@contextmanager
def comparable(variant: CaseSpec) -> Iterator[None]:
    """Fails a test whose variant is unsupported. A skip would hide that its check was not made."""
    try:
        yield
    except Unsupported as error:
        raise InputError(f"{variant} cannot be compared with. {error}") from None


def is_onnx(path: Path) -> bool:
    return path.is_file() and read_outline(path) is not None
