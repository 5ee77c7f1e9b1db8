"""Writes one of the kit's ONNX models as a SavedModel. It knows the kit's operators only."""

from __future__ import annotations

import os
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

import onnx
from onnx import numpy_helper


def convert(path: Path) -> Path:
    # The import sets variables, and every idle host is replaced when the environment changes.
    with mock.patch.dict(os.environ, ENABLE_RUNTIME_UPTIME_TELEMETRY="0"):
        tf = import_module("tensorflow")
    v1, source = tf.compat.v1, onnx.load(path).graph
    operators = {
        "Conv": lambda x, w, name: tf.nn.conv2d(x, w.transpose(2, 3, 1, 0), 1, "SAME", name=name),
        "Erf": tf.math.erf,
        "Relu": tf.nn.relu,
        "Sub": tf.math.subtract,
    }
    values: dict[str, Any] = {weight.name: numpy_helper.to_array(weight) for weight in source.initializer}
    folder = path.with_name(path.stem + "_saved")
    with tf.Graph().as_default(), v1.Session(config=v1.ConfigProto(device_count={"GPU": 0})) as session:
        inputs = {
            port.name: v1.placeholder(
                tf.float32, [dim.dim_value or None for dim in port.type.tensor_type.shape.dim]
            )
            for port in source.input
        }
        # On a CPU, TensorFlow convolves with the channels last.
        values |= {name: tf.transpose(tensor, (0, 2, 3, 1)) for name, tensor in inputs.items()}
        for node in source.node:
            operands = (values[name] for name in node.input)
            values[node.output[0]] = operators[node.op_type](*operands, name=node.name.replace(":", "_"))
        outputs = {port.name: tf.transpose(values[port.name], (0, 3, 1, 2)) for port in source.output}
        v1.saved_model.simple_save(session, str(folder), inputs, outputs)
    return folder
