"""What the doubles of TensorRT and trtexec share: a compiler whose engines really compute, on the CPU.

FAKE_TRT is the version. FAKE_DLA_CORES is the count of cores. FAKE_IGNORES_PRECISION makes it pick fp32
kernels whatever it is allowed.
"""

import base64
import json
import os
import re
import struct
from itertools import groupby

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

VERSION = os.environ.get("FAKE_TRT", "10.3.0")
RELEASE = tuple(map(int, VERSION.split(".")[:2]))
DLA_CORES = int(os.environ.get("FAKE_DLA_CORES", 2))
UNKNOWN_OPERATORS = {"NonZero"}
_ON_DLA = {"Conv", "Relu", "Add", "Sub", "MaxPool", "AveragePool", "Gemm"}
_FOLDED = {"QuantizeLinear", "DequantizeLinear"}
_FORMATS = {"fp32": "Row major linear FP32", "fp16": "Sixteen wide FP16", "int8": "Thirty-two wide Int8"}


def shape_of(value, batch=0):
    shape = [dim.dim_value or (0 if at else batch) for at, dim in enumerate(value.type.tensor_type.shape.dim)]
    assert all(shape), f"{value.name} is dynamic, and there is no optimisation profile"
    return shape


def dtype_of(value):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type).name
    return "int32" if dtype == "int64" and RELEASE < (10,) else dtype


def _quantised(values, peak):
    return (np.clip(np.round(values / peak * 127), -127, 127) * peak / 127).astype(values.dtype)


def peaks_in(cache):
    """The ranges in a calibration cache."""
    header, *lines = cache.splitlines()
    assert re.fullmatch(r"TRT-\d{4,6}-EntropyCalibration2", header), header
    scales = dict(line.rsplit(": ", 1) for line in lines)
    return {name: struct.unpack(">f", bytes.fromhex(scale))[0] * 127 for name, scale in scales.items()}


def read_timings(content):
    """None for a timing cache that TensorRT would refuse."""
    try:
        return json.loads(bytes(content) or "[]")
    except ValueError:
        return None


def time_kernels(model, timings):
    """Adds the layers that the timing cache lacks to it, and their count to the file FAKE_TIMED."""
    new = sorted({node.name for node in model.graph.node} - set(timings))
    timings += new
    with open(os.environ.get("FAKE_TIMED", os.devnull), "a") as file:  # noqa: PTH123
        print(len(new), file=file)


def compile_model(model, *, precision, dla, fallback, peaks, batches=None):
    """The plan, or None where TensorRT fails.

    `peaks` are the inputs' calibrated ranges. `batches` are a profile's least, usual and largest batch.
    """
    stored = {tensor.data_type for tensor in model.graph.initializer}
    lowers = precision if RELEASE < (11,) and onnx.TensorProto.INT8 not in stored else None
    if RELEASE >= (11,):
        types = {onnx.TensorProto.INT8: "int8", onnx.TensorProto.FLOAT16: "fp16"}
        precision = next((name for kind, name in types.items() if kind in stored), "fp32")
    if "FAKE_IGNORES_PRECISION" in os.environ:
        precision = lowers = "fp32"
    for tensor in model.graph.initializer:
        values = numpy_helper.to_array(tensor)
        if values.dtype == np.float32 and lowers in ("fp16", "int8"):
            halves = values.astype(np.float16).astype(np.float32)
            lowered = halves if lowers == "fp16" else _quantised(values, np.abs(values).max() or 1)
            tensor.CopyFrom(numpy_helper.from_array(lowered, tensor.name))
    dla = dla and DLA_CORES > 0 and precision != "fp32"
    nodes = [node for node in model.graph.node if node.op_type not in _FOLDED]
    layers = [{"Name": "Reformatting CopyNode for Input Tensor 0", "LayerType": "Reformat"}]
    for on_dla, group in groupby(nodes, lambda node: dla and node.op_type in _ON_DLA):
        names = [node.name for node in group]
        name = "{ForeignNode[" + "...".join(dict.fromkeys([names[0], names[-1]])) + "]}"
        layers.append(
            {
                "Name": name if on_dla else " + ".join(names),
                "LayerType": "DLA" if on_dla else "CaskConvolution",
                "Outputs": [{"Format/Datatype": _FORMATS[precision]}],
                "Nodes": names,
            }
        )
        # A dense layer on the DLA leaves a reshape on the GPU, whose metadata names that layer.
        for node in (node for node in nodes if on_dla and node.op_type == "Gemm" and node.name in names):
            shuffle = {"Name": "(Unnamed Layer* 9) [Shuffle]", "LayerType": "Shuffle"}
            layers.append(shuffle | {"Metadata": f"[ONNX Layer: {node.name}]"})
    # Even the reformatting of inputs needs the GPU.
    if dla and not fallback:
        return None
    # Without calibration, TensorRT makes ranges up.
    peaks = (
        {value.name: peaks.get(value.name, 0.01) for value in model.graph.input} if lowers == "int8" else {}
    )
    plan = {"version": VERSION, "dla": dla, "layers": layers, "peaks": peaks, "batches": batches}
    return json.dumps({**plan, "model": base64.b64encode(model.SerializeToString()).decode()}).encode()


class Plan:
    def __init__(self, data):
        vars(self).update(json.loads(data))
        model = onnx.load_from_string(base64.b64decode(self.model))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        self.session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        self._graph = model.graph
        self.set_batch(-1 if self.batches else 0)
        self.wide = {value.name for value in model.graph.input if value.type.tensor_type.elem_type == 7}

    def set_batch(self, batch):
        """False if it is outside the profile."""
        self.inputs, self.outputs = (
            {value.name: (dtype_of(value), shape_of(value, batch)) for value in values}
            for values in (self._graph.input, self._graph.output)
        )
        return not self.batches or self.batches[0] <= batch <= self.batches[2]

    def compute(self, read):
        """`read(name)` gives an input's bytes."""
        feed = {}
        for name, (dtype, shape) in self.inputs.items():
            values = np.frombuffer(read(name), dtype).reshape(shape)
            values = _quantised(values, self.peaks[name]) if name in self.peaks else values
            feed[name] = values.astype(np.int64) if name in self.wide else values
        results = self.session.run(list(self.outputs), feed)
        return {
            name: each.astype(self.outputs[name][0]) for name, each in zip(self.outputs, results, strict=True)
        }

    def layer_times_ms(self, compute_ms):
        """The call's time, shared out by the count of operators in each layer."""
        counts = {layer["Name"]: len(layer.get("Nodes", ())) for layer in self.layers}
        return {name: compute_ms * count / sum(counts.values()) for name, count in counts.items()}

    def inspection(self, detailed):
        layers = self.layers if detailed else [layer["Name"] for layer in self.layers]
        return json.dumps({"Layers": layers, "Bindings": [*self.inputs, *self.outputs]})
