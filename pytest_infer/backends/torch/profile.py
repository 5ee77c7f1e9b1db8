"""Times each part of a module, under its path in the user's own code, such as `encoder.layers.0.linear1`."""

from __future__ import annotations

import json
import re
import statistics
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import perf_counter_ns
from typing import Any

import torch
from torch import nn

from pytest_infer.backends.torch.network import ExportedNetwork, Network, Tensors
from pytest_infer.results.layers import Layer, merged, shapes_text

_ROOT = "(forward)"
"""The name of what the outermost module does besides calling others."""
_Clock = Callable[[], int]


def profile_modules(network: Network, tensors: Tensors, calls: int, device: torch.device) -> list[Layer]:
    """Each module's median time, less that of the modules that it calls."""

    def clock_ns() -> int:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return perf_counter_ns()

    def arguments() -> Any:
        """Fresh copies, since a module may change its inputs."""
        return network.arguments({name: each.clone() for name, each in tensors.items()})

    module = network.module
    if isinstance(module, torch.jit.ScriptModule):
        # The copies are made first, or the profile would show them.
        ready = [partial(module, *args, **kwargs) for args, kwargs in (arguments() for _ in range(calls))]
        return _scripted(lambda: ready.pop()(), calls, device)
    timed = _exported if isinstance(network, ExportedNetwork) else _eager
    profiles = [
        merged(timed(module, args, kwargs, clock_ns)) for args, kwargs in (arguments() for _ in range(calls))
    ]
    times_ms = [{layer.name: layer.ms for layer in each} for each in profiles]
    return [
        replace(layer, ms=statistics.median(each.get(layer.name, 0) for each in times_ms))
        for layer in profiles[0]
    ]


def _eager(root: nn.Module, args: Any, kwargs: Any, clock_ns: _Clock) -> list[Layer]:
    layers: list[Layer] = []
    # Each module that is running has the time that it has used so far. The last one is using the clock.
    running_ns, resumed_ns = [0], 0

    def enter(module: nn.Module, inputs: Any) -> None:
        nonlocal resumed_ns
        running_ns[-1] += clock_ns() - resumed_ns
        running_ns.append(0)
        resumed_ns = clock_ns()

    def leave(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        nonlocal resumed_ns
        ms = (clock_ns() - resumed_ns + running_ns.pop()) / 1e6
        shapes = shapes_text(_shapes(inputs), _shapes(output))
        layers.append(
            Layer(name=name, type=type(module).__name__, ms=ms, macs=_macs(module, output), shapes=shapes)
        )
        resumed_ns = clock_ns()

    with ExitStack() as hooks:
        for name, module in root.named_modules():
            # A scripted module takes no hooks, and a Sequential does nothing itself but run ours.
            if not isinstance(module, torch.jit.ScriptModule) and type(module) is not nn.Sequential:
                hooks.enter_context(module.register_forward_pre_hook(enter))
                hooks.enter_context(module.register_forward_hook(partial(leave, name or _ROOT)))
        root(*args, **kwargs)
    return layers


def _shapes(value: Any) -> list[tuple[int, ...]]:
    values = value if isinstance(value, tuple | list) else [value]
    return [tuple(each.shape) for each in values if isinstance(each, torch.Tensor) and not each.is_nested]


def _macs(module: nn.Module, output: Any) -> int | None:
    if isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d) and isinstance(output, torch.Tensor):
        return int(output.numel() * module.weight.shape[1:].numel())
    return None


def _exported(root: Any, args: Any, kwargs: Any, clock_ns: _Clock) -> list[Layer]:
    """An exported graph is flat, and each of its operators remembers the module that it came from."""
    layers = []

    class Timed(torch.fx.Interpreter):
        def run_node(self, node: torch.fx.Node) -> Any:
            start_ns = clock_ns()
            result = super().run_node(node)
            ms = (clock_ns() - start_ns) / 1e6
            if node.op == "call_function":
                name, kind = [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1]
                layers.append(Layer(name=name or _ROOT, type=str(kind).rpartition(".")[2], ms=ms))
            return result

    leaves = torch.utils._pytree.tree_leaves((args, kwargs))
    Timed(root).run(*leaves, enable_io_processing=False)
    return layers


def _scripted(call: Callable[[], object], calls: int, device: torch.device) -> list[Layer]:
    """TorchScript runs no Python, so only PyTorch's own profiler sees inside it. It gives mean times."""
    with torch.profiler.profile(with_modules=True, with_stack=True) as profiler:
        for _ in range(calls):
            call()
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(str(trace := Path(folder, "trace.json")))
        events = json.loads(trace.read_bytes())["traceEvents"]
    kernels_us: dict[int, float] = {}
    for event in (each for each in events if each.get("cat") == "kernel"):
        operator = event["args"].get("External id")
        kernels_us[operator] = kernels_us.get(operator, 0) + event["dur"]
    layers, end_us, name, kind = [], 0.0, _ROOT, ""
    operators = (each for each in events if each.get("cat") == "cpu_op" and "::" in each["name"])
    for event in sorted(operators, key=lambda each: (each["ts"], -each["dur"])):
        # An operator calls others, whose time on the CPU is part of its own.
        is_outermost = event["ts"] >= end_us
        if is_outermost:
            end_us = event["ts"] + event["dur"]
            # The hierarchy reads "TOP(Net)::forward.conv(Conv2d)::forward.aten::conv2d".
            modules = re.findall(r"(\w+)\((\w+)\)::", event["args"].get("Module Hierarchy", ""))
            name = ".".join(each for each, _ in modules[1:] if each != "SELF") or _ROOT
            kind = modules[-1][1] if modules else ""
        on_gpu_us = kernels_us.get(event["args"].get("External id"), 0)
        used_us = on_gpu_us if device.type == "cuda" else event["dur"] * is_outermost
        layers.append(Layer(name=name, type=kind, ms=used_us / 1e3 / calls))
    return merged(layers)
