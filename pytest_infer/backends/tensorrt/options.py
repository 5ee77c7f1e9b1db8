"""The options that the TensorRT backends and their emulation share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pytest_infer import settings
from pytest_infer.backends.options import Parsers, parse_options
from pytest_infer.backends.tensorrt.dla_rules import CHIPS, JETPACKS
from pytest_infer.errors import EngineError
from pytest_infer.results.layers import listed_fallbacks

_PARSERS: Parsers = {
    "gpu_fallback": settings.switch,
    "chip": settings.choice(*CHIPS),
    "jetpack": settings.choice(*JETPACKS),
    "workspace_mb": settings.count,
}


@dataclass(frozen=True)
class TrtOptions:
    """The options of the TensorRT backends and of the DLA's emulator."""

    gpu_fallback: bool = False
    chip: str = CHIPS[0]
    """The Jetson chip whose restrictions emulation applies."""
    jetpack: str = JETPACKS[0]
    workspace_mb: int | None = None

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> TrtOptions:
        return cls(**parse_options(options, _PARSERS, "This backend"))

    def require_allowed(self, fallbacks: Mapping[str, str]) -> None:
        if fallbacks and not self.gpu_fallback:
            raise EngineError(
                f"Some layers cannot run on the DLA: {listed_fallbacks(fallbacks)}. Change them, or let the "
                "GPU run them with --infer-option=gpu_fallback=true, and set a min_coverage limit."
            )


class OnDla:
    """The attributes that both DLA backends share."""

    precisions: tuple[str, ...] = ("fp16", "int8")
    device_kind = "dla"
    visibility_variables: tuple[str, ...] = ()
    emulator = "pytest_infer.backends.emulation:DlaEmulator"

    def shared_resource(self, options: Mapping[str, Any]) -> str | None:
        return "gpu:0" if TrtOptions.parse(options).gpu_fallback else None


class OnGpu:
    """The attributes that both GPU backends share."""

    precisions: tuple[str, ...] = ("fp32", "fp16", "int8")
    device_kind = "gpu"
    visibility_variables: tuple[str, ...] = ("CUDA_VISIBLE_DEVICES",)
