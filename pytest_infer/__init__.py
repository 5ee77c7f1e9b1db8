"""Fails a build when an ML model gets less accurate or slower on a device.

The names in `__all__` are the public interface. Every module below this one is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_infer.api.infer import Infer
    from pytest_infer.api.returns import Comparison, Generation, Metrics, Profile, ProfiledLayer
    from pytest_infer.backends.abilities import (
        HasEmulator,
        HasReference,
        HasSource,
        HasVisibilityVariables,
        SupportsBind,
        SupportsDeviceMemory,
        SupportsFigures,
        SupportsFromOnnx,
        SupportsProfile,
        SupportsSharedResource,
        SupportsTime,
        SupportsTotals,
    )
    from pytest_infer.backends.protocol import (
        Backend,
        BuildJob,
        Calibration,
        Case,
        Engine,
        EngineInfo,
        Tensor,
    )
    from pytest_infer.datasets.dataset import Dataset
    from pytest_infer.datasets.imagenet import imagenet_preprocess
    from pytest_infer.errors import (
        EngineError,
        InputError,
        LimitBreached,
        Regressed,
        Unavailable,
        Unjudged,
        Unsupported,
    )
    from pytest_infer.models.model import Model, Service
    from pytest_infer.results.layer_changes import LayerChange
    from pytest_infer.results.layers import Layer

# Imported on first use, so that a run which does not use the plugin does not import numpy.
_HOMES = {
    "datasets.dataset": ["Dataset"],
    "datasets.imagenet": ["imagenet_preprocess"],
    "models.model": ["Model", "Service"],
    "backends.abilities": [
        "HasEmulator",
        "HasReference",
        "HasSource",
        "HasVisibilityVariables",
        "SupportsBind",
        "SupportsDeviceMemory",
        "SupportsFigures",
        "SupportsFromOnnx",
        "SupportsProfile",
        "SupportsSharedResource",
        "SupportsTime",
        "SupportsTotals",
    ],
    "backends.protocol": ["Backend", "BuildJob", "Calibration", "Case", "Engine", "EngineInfo", "Tensor"],
    "errors": [
        "EngineError",
        "InputError",
        "LimitBreached",
        "Regressed",
        "Unavailable",
        "Unjudged",
        "Unsupported",
    ],
    "api.infer": ["Infer"],
    "api.returns": ["Comparison", "Generation", "Metrics", "Profile", "ProfiledLayer"],
    "results.layers": ["Layer"],
    "results.layer_changes": ["LayerChange"],
}

__all__ = [
    "Backend",
    "BuildJob",
    "Calibration",
    "Case",
    "Comparison",
    "Dataset",
    "Engine",
    "EngineError",
    "EngineInfo",
    "Generation",
    "HasEmulator",
    "HasReference",
    "HasSource",
    "HasVisibilityVariables",
    "Infer",
    "InputError",
    "Layer",
    "LayerChange",
    "LimitBreached",
    "Metrics",
    "Model",
    "Profile",
    "ProfiledLayer",
    "Regressed",
    "Service",
    "SupportsBind",
    "SupportsDeviceMemory",
    "SupportsFigures",
    "SupportsFromOnnx",
    "SupportsProfile",
    "SupportsSharedResource",
    "SupportsTime",
    "SupportsTotals",
    "Tensor",
    "Unavailable",
    "Unjudged",
    "Unsupported",
    "imagenet_preprocess",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{home}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
