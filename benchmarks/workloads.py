"""Generated models and images, and a bare ONNX Runtime session to hold the plugin against."""

import io
import time

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

_DISTINCT_IMAGES = 100


def _save(path, nodes, shape, weights):
    ends = [helper.make_tensor_value_info(*end) for end in [("x", 1, ["N", *shape]), ("y", 1, None)]]
    graph = helper.make_graph(nodes, path.stem, ends[:1], ends[1:], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return path


def _weight(name, *shape):
    values = np.random.default_rng(0).standard_normal(shape, np.float32)
    return numpy_helper.from_array(values / np.float32(values[0].size ** 0.5), name)


def tiny_model(path):
    """One small matrix product, which takes a few microseconds."""
    return _save(path, [helper.make_node("MatMul", ["x", "w"], ["y"])], [16], [_weight("w", 16, 16)])


def classifier(path, side, width):
    """Three convolutions and 1000 classes."""
    nodes, weights, source = [], [], "x"
    for layer in range(3):
        weights.append(_weight(f"w{layer}", width, width if layer else 3, 3, 3))
        nodes.append(helper.make_node("Conv", [source, f"w{layer}"], [f"c{layer}"], strides=[2, 2]))
        nodes.append(helper.make_node("Relu", [f"c{layer}"], [source := f"r{layer}"]))
    nodes.append(helper.make_node("ReduceMean", [source], ["mean"], axes=[2, 3], keepdims=0))
    nodes.append(helper.make_node("Gemm", ["mean", "head"], ["y"], transB=1))
    return _save(path, nodes, [3, side, side], [*weights, _weight("head", 1000, width)])


def large_model(path, width, layers):
    """Dense layers in an external file, each of which moves every score on by one class."""
    nodes, weights, data = [], [], path.with_suffix(".data")
    matrix = np.roll(np.eye(width, dtype=np.float32), 1, axis=1)
    with data.open("wb") as file:
        for layer in range(layers):
            weight = TensorProto(name=f"w{layer}", data_type=TensorProto.FLOAT, dims=matrix.shape)
            weight.data_location = TensorProto.EXTERNAL
            for key, value in ("location", data.name), ("offset", file.tell()), ("length", matrix.nbytes):
                weight.external_data.add(key=key, value=str(value))
            weights.append(weight)
            # No two layers are equal, so the runtime cannot share their memory.
            file.write((matrix * np.float32(1 + layer / 100)).data)
            source, target = f"h{layer}" if layer else "x", f"h{layer + 1}" if layer + 1 < layers else "y"
            nodes.append(helper.make_node("MatMul", [source, weight.name], [target]))
    return _save(path, nodes, [width], weights)


def image_folder(folder, count, size):
    """JPEG files in a hundred class folders."""
    generator, contents = np.random.default_rng(0), []
    for number in range(_DISTINCT_IMAGES):
        (folder / str(number)).mkdir(parents=True)
        pixels = generator.integers(0, 256, (size[1] // 8, size[0] // 8, 3), np.uint8)
        Image.fromarray(pixels).resize(size).save(file := io.BytesIO(), "JPEG", quality=90)
        contents.append(file.getvalue())
    for index in range(count):
        number = index % _DISTINCT_IMAGES
        (folder / str(number) / f"{index}.jpg").write_bytes(contents[number])
    return folder


class Bare:
    """A session of one thread, as the plugin's default is."""

    def __init__(self, model):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        (self.input,) = self.session.get_inputs()
        self.outputs = [output.name for output in self.session.get_outputs()]
        self.feed = {self.input.name: np.random.default_rng(0).random([1, *self.input.shape[1:]], np.float32)}

    def latencies_ms(self, seconds):
        session, outputs, feed, clock = self.session, self.outputs, self.feed, time.perf_counter_ns
        latencies_ns, end_ns = [], 0
        deadline_ns = clock() + int(seconds * 1e9)
        while end_ns < deadline_ns:
            start_ns = clock()
            session.run(outputs, feed)
            end_ns = clock()
            latencies_ns.append(end_ns - start_ns)
        return np.array(latencies_ns) / 1e6
