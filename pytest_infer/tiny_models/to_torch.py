"""Writes one of the kit's ONNX models as TorchScript. It knows the kit's operators only."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

import onnx
from onnx import numpy_helper


def convert(path: Path) -> Path:
    """The file takes its inputs by position, in the order of their names."""
    import torch

    graph = onnx.load(path).graph
    ports = sorted(graph.input, key=lambda port: port.name)
    operators = {
        "Conv": lambda x, w: torch.nn.functional.conv2d(x, w, padding=1),
        "Erf": torch.erf,
        "Relu": torch.relu,
        "Sub": torch.sub,
    }

    class Graph(torch.nn.Module):
        def forward(self, *inputs: Any) -> dict[str, Any]:
            values = dict(self.named_parameters())
            values |= {port.name: tensor for port, tensor in zip(ports, inputs, strict=True)}
            for node in graph.node:
                values[node.output[0]] = operators[node.op_type](*(values[name] for name in node.input))
            return {port.name: values[port.name] for port in graph.output}

    module = Graph()
    for weight in graph.initializer:
        module.register_parameter(
            weight.name, torch.nn.Parameter(torch.tensor(numpy_helper.to_array(weight)))
        )
    examples = tuple(torch.zeros(1, 3, 4, 4) for _ in ports)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        traced = torch.jit.trace(module, examples, strict=False, check_trace=False)
        traced.save(target := path.with_suffix(".pt"))
    return target
