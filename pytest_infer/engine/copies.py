"""Says which builds may run a pass on several devices, and loads their copies."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from pytest_infer.backends import registry
from pytest_infer.backends.info import Takes
from pytest_infer.devices.allocator import Allocator
from pytest_infer.devices.cores import free_memory_mb
from pytest_infer.engine.client import LoadedEngine
from pytest_infer.engine.spec import Build
from pytest_infer.models.model import is_tensorrt_engine
from pytest_infer.models.onnx.outline import read_outline
from pytest_infer.models.pretrained import is_pretrained

_RANDOM = ("Random", "Multinomial", "Bernoulli")
# All copies together may take this share of the free memory, and no more than this.
_MEMORY_SHARE, _MOST_MB = 0.25, 8000


def is_stateless(build: Build) -> bool:
    """True if a call's outputs follow from its inputs alone, whichever load runs it and whatever came before.

    Code, a custom operator, a user's backend and the formats that have variables may all keep state.
    """
    spec, info = build.spec, registry.info(build.spec.backend)
    if build.has_code or not registry.is_built_in(spec.backend):
        return False
    if any(key.endswith(("custom_ops", "provider_library")) for key in spec.options):
        return False
    if info.takes is Takes.TORCH:
        return (
            is_pretrained(build.path) and not spec.options.get("random") and not spec.options.get("compile")
        )
    if info.takes is not Takes.ONNX:
        return False
    outline = read_outline(graph) if (graph := build.onnx_file()) else None
    if outline is None:
        return is_tensorrt_engine(spec.source)
    return not any(operator.startswith(_RANDOM) for operator in outline.operators)


def most_copies(engine: LoadedEngine) -> int:
    """How many copies fit in memory. One on a board takes only that board's."""
    if engine.board_machine:
        return 1 << 10
    peak_mb = engine.usage().get("peak_rss_mb") or _MOST_MB / 8
    return int(min(_MOST_MB, _MEMORY_SHARE * (free_memory_mb() or _MOST_MB)) // peak_mb)


@dataclass
class SpareCopy:
    """A build that is loaded on the device of `allocator`, which closing releases."""

    engine: LoadedEngine
    allocator: Allocator
    backend: str

    @classmethod
    def loaded(cls, load: Callable[[], LoadedEngine], allocator: Allocator, backend: str) -> SpareCopy:
        try:
            return cls(load(), allocator, backend)
        except BaseException:
            allocator.release()
            raise

    def is_wanted(self) -> bool:
        return self.allocator.is_wanted(self.backend)

    def close(self) -> None:
        try:
            self.engine.close()
        finally:
            self.allocator.release()
