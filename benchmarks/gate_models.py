"""Variants of one model with known changes in speed, for the benchmark of the gate."""

import statistics
import time
from functools import partial

import networks
import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

STALL_SHARE = 1 / 20
STALL_CALLS = 5


def convolutions(layers=10):
    """A stack of convolutions. Ten take 1 to 2 ms on one core of a current server."""
    generator = np.random.default_rng(0)
    nodes, weights, source = [], [], "x"
    for layer in range(layers):
        kernel = generator.standard_normal((32, 32 if layer else 3, 3, 3)) / 12
        weights.append(numpy_helper.from_array(kernel.astype(np.float32), f"w{layer}"))
        nodes.append(helper.make_node("Conv", [source, f"w{layer}"], [f"c{layer}"], pads=[1] * 4))
        nodes.append(helper.make_node("Relu", [f"c{layer}"], [source := f"r{layer}"]))
    nodes.append(helper.make_node("GlobalAveragePool", [source], ["y"]))
    graph = helper.make_graph(nodes, "stack", [_float("x", [1, 3, 32, 32])], [_float("y", None)], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def convolutions_of(call_ms):
    """As many convolutions as take about this long here."""
    ten_ms = median_ms(bare_call(convolutions().SerializeToString(), 1), 0.3)
    return convolutions(1 + round(9 * call_ms / ten_ms))


def median_ms(call, seconds):
    times_s, end_s = [], time.perf_counter() + seconds
    while len(times_s) < 3 or time.perf_counter() < end_s:
        start_s = time.perf_counter()
        call()
        times_s.append(time.perf_counter() - start_s)
    return statistics.median(times_s[len(times_s) // 3 :]) * 1e3


def ratio_alone(call, reference, rounds=6, seconds=0.3):
    """The ratio of two calls that each have the machine to themselves for a while, and the latter in ms."""
    times_ms = np.array([[median_ms(each, seconds) for each in (call, reference)] for _ in range(rounds)])
    return float(np.median(times_ms[:, 0] / times_ms[:, 1])), float(np.median(times_ms[:, 1]))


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


def bare_call(model, threads, *, spinning=True, batch=1):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "0" if spinning else "1")
    session = onnxruntime.InferenceSession(model, options)
    (tensor,) = session.get_inputs()
    shape = [size if isinstance(size, int) else batch for size in tensor.shape]
    values = np.random.default_rng(0).random(shape, np.float32)
    feed = {tensor.name: values if tensor.type == "tensor(float)" else (values * 1000).astype(np.int64)}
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


def rows_for(base, slowdown, threads, loads, rows=1000):
    """The rows of the product that make `base` slower by this share, and the share that they were seen to."""
    old = variant(base, width=64)
    for step_loads in (2, 1 + loads // 8, 1 + loads // 2, loads):
        seen = measured_ratio(variant(base, width=64, rows=rows, chance=2), old, threads, step_loads)[0] - 1
        if step_loads < loads:
            rows = max(1, round(rows * slowdown / max(seen, slowdown / 4)))
    return rows, seen


def make_variants(base, threads, slowdown=0.05, loads=80):
    """The files by name, and what was measured of them."""
    old = variant(base, width=64)
    stall_rows, stall_seen = rows_for(base, STALL_CALLS, threads, 3, 10_000)
    rows, seen = rows_for(base, slowdown, threads, loads, round(stall_rows * slowdown / stall_seen))
    files = {
        "old": old,
        "old_unkept": variant(base, width=64, scale=0.999),
        "unchanged": variant(base, width=64, scale=1.001),
        "slower": variant(base, width=64, rows=rows, chance=2),
        "stalling": variant(base, width=64, rows=stall_rows, chance=STALL_SHARE),
        "doubled": variant(twice(base), width=64, scale=1.001),
    }
    return files, {"call_ms": measured_ratio(old, old, threads, 3)[1], "slowdown": seen}


def network_variants(base, batch, slowdown):
    """As `make_variants`. A network is too slow to tune by, so the product is timed without it."""
    width, rows = 512, 2000
    old = variant(base, width=width)
    call, least = bare_call(old, 1, batch=batch), convolutions(1)
    for step in range(3):
        product = bare_call(variant(least, width=width, rows=rows, chance=2), 1)
        seen, call_ms = ratio_alone(product, call, rounds=1 + step // 2, seconds=0.5)
        rows = round(rows * slowdown / seen) if step < 2 else rows
    files = {
        "old": old,
        "unchanged": variant(base, width=width, scale=1.001),
        "slower": variant(base, width=width, rows=rows, chance=2),
    }
    return files, {"call_ms": call_ms, "slowdown": seen}


def slower_when_long(lengths, slowdown):
    """DistilBERT of any length, and one whose longest tenth of these texts adds `slowdown` in all."""
    longest = int(np.percentile(lengths, 90))
    texts = [{"x": np.ones((1, length), np.int64)} for length in sorted(lengths)[5::10]]

    def model(rows, length=longest):
        return networks.distilbert(tokens="T", detour=(length, rows)).SerializeToString()

    def slowdown_of(variant):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        sessions = [onnxruntime.InferenceSession(each, options) for each in (variant, old)]
        times_ms = [[median_ms(partial(each.run, None, text), 0) for each in sessions] for text in texts]
        new_ms, old_ms = np.mean(times_ms, axis=0)
        return new_ms / old_ms - 1, old_ms

    old = model(1)
    slower = model(round(2000 * slowdown / slowdown_of(model(2000))[0]))
    found, call_ms = slowdown_of(slower)
    return {"old": old, "unchanged": model(1, longest + 1), "slower": slower}, {
        "call_ms": call_ms,
        "slowdown": found,
    }
