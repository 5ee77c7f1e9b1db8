"""Variants of one model with known changes in speed, for the benchmark of the gate."""

import statistics
import time

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

STALL_SHARE = 1 / 20
STALL_CALLS = 5


def convolutions():
    """A stack of convolutions that takes about 1 ms on one core of a current server."""
    generator = np.random.default_rng(0)
    nodes, weights, source = [], [], "x"
    for layer in range(10):
        kernel = generator.standard_normal((32, 32 if layer else 3, 3, 3)) / 12
        weights.append(numpy_helper.from_array(kernel.astype(np.float32), f"w{layer}"))
        nodes.append(helper.make_node("Conv", [source, f"w{layer}"], [f"c{layer}"], pads=[1] * 4))
        nodes.append(helper.make_node("Relu", [f"c{layer}"], [source := f"r{layer}"]))
    nodes.append(helper.make_node("GlobalAveragePool", [source], ["y"]))
    graph = helper.make_graph(nodes, "stack", [_float("x", [1, 3, 32, 32])], [_float("y", None)], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def _float(name, shape):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def twice(base):
    """Two copies of the graph on the same input."""
    model = onnx.ModelProto()
    model.CopyFrom(base)
    copy = onnx.compose.add_prefix(base, "again_", rename_inputs=False).graph
    for part in ("node", "initializer", "output"):
        getattr(model.graph, part).extend(getattr(copy, part))
    return model


def variant(base, *, width, rows=1, chance=0.0, scale=1.0):
    """`base` with a matrix product that a share of calls run. `scale` changes the file and not its cost."""
    model = onnx.ModelProto()
    model.CopyFrom(base)
    first = model.graph.initializer[0]
    first.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(first) * np.float32(scale), first.name))
    constants = {
        "extra_chance": np.float32([chance]),
        "extra_shape": np.int64([rows, width]),
        "extra_matrix": np.eye(width, dtype=np.float32),
    }
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in constants.items())
    work = [
        helper.make_node("Expand", ["extra_draw", "extra_shape"], ["extra_rows"]),
        helper.make_node("MatMul", ["extra_rows", "extra_matrix"], ["extra_product"]),
        helper.make_node("ReduceMax", ["extra_product"], ["extra_done"], keepdims=0),
    ]
    rest = [helper.make_node("ReduceMax", ["extra_draw"], ["extra_skipped"], keepdims=0)]
    branches = {
        "then_branch": helper.make_graph(work, "work", [], [_float("extra_done", [])]),
        "else_branch": helper.make_graph(rest, "rest", [], [_float("extra_skipped", [])]),
    }
    model.graph.node.extend(
        [
            helper.make_node("RandomUniform", [], ["extra_draw"], shape=[1]),
            helper.make_node("Less", ["extra_draw", "extra_chance"], ["extra_now"]),
            helper.make_node("If", ["extra_now"], ["extra"], **branches),
        ]
    )
    model.graph.output.append(_float("extra", []))
    return model.SerializeToString()


def bare_call(model, threads, *, spinning=True):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "0" if spinning else "1")
    session = onnxruntime.InferenceSession(model, options)
    (tensor,) = session.get_inputs()
    shape = [size if isinstance(size, int) else 1 for size in tensor.shape]
    feed = {tensor.name: np.random.default_rng(0).random(shape, np.float32)}
    return lambda: session.run(None, feed)


def measured_ratio(model, reference, threads, loads):
    """The median call of `model` over that of `reference`, and the latter in ms, by a loop of its own."""
    ratios, reference_ms = [], []
    for load in range(loads):
        order = [0, 1] if load % 2 else [1, 0]
        calls = {side: bare_call((model, reference)[side], threads, spinning=False) for side in order}
        times_s = {side: [] for side in order}
        while len(times_s[0]) < 20:
            for side in order:
                for _ in range(2):
                    start_s = time.perf_counter()
                    calls[side]()
                    times_s[side].append(time.perf_counter() - start_s)
        ratios.append(statistics.median(np.divide(times_s[0], times_s[1])[2:]))
        reference_ms.append(statistics.median(times_s[1]) * 1e3)
    return statistics.median(ratios), statistics.median(reference_ms)


def make_variants(base, threads):
    """The files by name, and what was measured of them."""
    old = variant(base, width=64)
    _, call_ms = measured_ratio(old, old, threads, 1)
    width = 64 if call_ms < 5 else 256
    old = variant(base, width=width)
    loads = 60 if call_ms < 5 else 6

    def slowed(by, rows, steps, loads):
        for _ in range(steps):
            ratio, _ = measured_ratio(variant(base, width=width, rows=rows, chance=2), old, threads, loads)
            rows = max(1, round(rows * (by / max(ratio - 1, by / 10)) ** 0.8))
        return rows

    stall_rows = slowed(STALL_CALLS, 10_000, 3, 1 + loads // 20)
    files = {
        "old": old,
        "old_unkept": variant(base, width=width, scale=0.999),
        "unchanged": variant(base, width=width, scale=1.001),
        "slower": variant(
            base, width=width, rows=slowed(0.05, stall_rows // (20 * STALL_CALLS), 4, loads), chance=2
        ),
        "stalling": variant(base, width=width, rows=stall_rows, chance=STALL_SHARE),
        "doubled": variant(twice(base), width=width, scale=1.001),
    }
    changes = {
        name: measured_ratio(files[name], old, threads, loads * (2 if name == "slower" else 1) // 2)[0] - 1
        for name in ("unchanged", "slower", "stalling", "doubled")
    }
    return files, {"call_ms": call_ms, "median_change": changes}
