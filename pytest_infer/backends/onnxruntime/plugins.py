"""Execution providers that are installed beside ONNX Runtime as plugins, and not built into it."""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pytest_infer.errors import InputError, Unavailable

QNN_PROVIDER = "QNNExecutionProvider"
# An accelerator is preferred where a plugin offers several kinds of device.
_DEVICE_TYPES = ("NPU", "GPU", "CPU")

_devices: dict[str, list[Any]] = {}
_offered: dict[str, list[Any]] = {}


def short_name(provider: str) -> str:
    return provider.lower().removesuffix("executionprovider")


def package_of(provider: str) -> Any | None:
    """The installed package that holds this provider's library, by the names that such packages have."""
    short = short_name(provider)
    name = "onnxruntime_qnn" if short == "qnn" else f"onnxruntime_ep_{short}"
    return import_module(name) if short.isidentifier() and find_spec(name) else None


def register(ort: Any, provider: str, library: str, index: int = 0) -> str:
    """Loads a plugin, once in a process, and chooses its device by `index`. Returns its provider's name."""
    if library not in _offered:
        _offered[library] = _load(ort, provider, library)
    if index >= len(devices := _offered[library]):
        raise Unavailable(f"The plugin {library} has no device {index}; it finds {len(devices)}.")
    _devices[devices[index].ep_name] = [devices[index]]
    return str(devices[index].ep_name)


def _load(ort: Any, provider: str, library: str) -> list[Any]:
    """The plugin's devices of the best kind that it has."""
    if not Path(library).is_file():
        raise InputError(
            f"The option provider_library names {library}, which is no file. "
            "A relative path starts at the working folder."
        )
    if not hasattr(ort, "register_execution_provider_library"):
        raise Unavailable(
            f"ONNX Runtime {ort.__version__} cannot load a plugin. Run `pip install --upgrade onnxruntime`."
        )
    before = {device.ep_name for device in ort.get_ep_devices()}
    try:
        ort.register_execution_provider_library(provider, library)
    except Exception as error:  # ONNX Runtime's exceptions have no narrower base class.
        raise Unavailable(
            f"ONNX Runtime {ort.__version__} cannot load {library} as a plugin: {error}\n"
            "Give one that was built for this machine and this ONNX Runtime."
        ) from None
    added = [device for device in ort.get_ep_devices() if device.ep_name not in before]
    if not added:
        ort.unregister_execution_provider_library(provider)
        raise Unavailable(f"The plugin {library} finds no device of its own here. Check the device's driver.")
    best = min(added, key=lambda device: _DEVICE_TYPES.index(device.device.type.name))
    return [each for each in added if (each.ep_name, each.device.type) == (best.ep_name, best.device.type)]


def devices_of(provider: str) -> list[Any]:
    """The devices that a plugin offers. A provider that is built in has none."""
    return _devices.get(provider, [])


def is_simulated(provider: str) -> bool:
    """True if Qualcomm's plugin has found no NPU, and simulates one on the CPU."""
    return provider == QNN_PROVIDER and any(each.device.type.name == "CPU" for each in devices_of(provider))
