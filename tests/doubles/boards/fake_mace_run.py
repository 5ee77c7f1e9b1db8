"""A strict double of mace_run 1.1. It computes for real, and its clock counts multiplications.

Erf has no GPU kernel. The file `fault` on the phone names a fault. As the real one, it exits with 0.
"""

import argparse
import json
import os
import re
import sys
import time
from pathlib import Path

import fake_arithmetic as arithmetic
import numpy as np

PHONE = Path(os.environ["FAKE_PHONE"])
FAULT = (PHONE / "fault").read_text() if (PHONE / "fault").exists() else None
TEXT_FLAGS = ["model_name", "model_file", "model_data_file"] + [
    f"{side}_{part}"
    for side in ("input", "output")
    for part in ("node", "shape", "data_type", "data_format", "file", "dir")
]
NUMBER_FLAGS = ["round", "num_threads", "cpu_affinity_policy", "gpu_perf_hint", "gpu_priority_hint"]
COLUMNS = "Op Type,Start,First,Avg(ms),%,cdf%,GMACPS,Stride,Pad,Filter Shape,Output Shape,Dilation,name"


def log(text, level="I", source="mace/tools/mace_run.cc:1"):
    print(f"{level} {source}] {text}", file=sys.stderr, flush=True)


def plain(name):
    return re.sub(rb"[^A-Za-z0-9]", b"_", name.encode()).decode()


def shapes_of(flags, side):
    names, shapes = flags[f"{side}_node"].split(","), flags[f"{side}_shape"].split(":")
    assert flags[f"{side}_data_type"].split(",") == ["float32"] * len(names)
    assert len(flags[f"{side}_data_format"].split(",")) == len(names)
    return {name: [int(size) for size in shape.split(",")] for name, shape in zip(names, shapes, strict=True)}


def table(title, header, rows):
    rule = "-" * 60
    lines = [f"| {' | '.join(map(str, row))} |" for row in (header, *rows)]
    for line in (rule, f"      {title}", rule, lines[0], rule, *lines[1:], rule, ""):
        log(line, source="mace/utils/statistics.cc:347")


def print_profile(graph, weights, flowing, times_ms, rounds):
    rows, total_ms = [], sum(times_ms)
    counts = [arithmetic.macs(node, weights, flowing[node[3]].shape) for node in graph["nodes"]]
    for node, ms, macs in zip(graph["nodes"], times_ms, counts, strict=True):
        filters = weights[node[2][1]].shape if node[1] == "Conv" else ()
        shapes = [f"[{','.join(map(str, s))}]" if s else "" for s in (filters, flowing[node[3]].shape)]
        figures = [f"{value:.3f}" for value in (0, ms, ms, 100 * ms / total_ms, 0, macs / ms / 1e6)]
        rows.append([node[1].replace("Conv", "Conv2D"), *figures, "", "", *shapes, "", node[0]])
    table("Sort by Run Order", COLUMNS.split(","), rows)
    table("Sort by Computation Time", COLUMNS.split(","), sorted(rows, key=lambda row: -float(row[3]))[:10])
    header = ["total", "round", "first(G/s)", "avg(G/s)", "std"]
    table(
        "Stat by MACs(Multiply-Accumulation)",
        header,
        [[f"{sum(counts):,}", rounds, "1.000", "1.000", "0.000"]],
    )
    header = ["round", "first(ms)", "curr(ms)", "min(ms)", "max(ms)", "avg(ms)", "std"]
    table("Summary of Ops' Stat", header, [[rounds, *[f"{total_ms:.3f}"] * 5, "0.000"]])
    log(f"{len(rows)} ops total.", source="mace/utils/statistics.cc:347")


def main():
    if not Path(os.environ.get("LD_LIBRARY_PATH", ""), "libc++_shared.so").exists():
        sys.exit('CANNOT LINK EXECUTABLE "./mace_run": library "libc++_shared.so" not found')
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name in TEXT_FLAGS:
        parser.add_argument(f"--{name}", default="")
    for name in NUMBER_FLAGS:
        parser.add_argument(f"--{name}", type=int, default=1)
    parser.add_argument("--benchmark", choices=["true", "false"])
    flags = vars(parser.parse_args())
    with (PHONE / "calls").open("a") as calls:
        print(json.dumps(flags | {"pid": os.getpid()}), file=calls)
    log(f"model name: {flags['model_name']}")
    log("mace version: v1.1.1-0-double")
    for name in ("input_node", "input_shape", "output_node", "output_shape"):
        log(f"{name.replace('_', ' ')}: {flags[name]}")
    for name in NUMBER_FLAGS:
        log(f"{name}: {flags[name]}")
    if FAULT == "silent":
        return log("inputs' names do not match inputs' shapes or outputs' names do not match outputs' shapes")
    log("restart round 0")
    run_model(flags, json.loads(Path(flags["model_file"]).read_text()))


def run_model(flags, graph):
    with Path(flags["model_data_file"]).open("rb") as file:
        weights = {name: np.load(file) for name in graph["weights"]}
    on_gpu = graph["runtime"] == "gpu"
    for name, kind, *_ in graph["nodes"]:
        if on_gpu and (kind == "Erf" or FAULT == "no-kernels"):
            log(f"Op {name}({kind}) fall back to CPU", source="mace/core/net_def_adapter.cc:415")
    while FAULT == "retry":
        log("Create engine runtime error, retry ... errcode: Out of resources", "E")
        time.sleep(60)
    log("Create Mace Engine latency: 6.5 ms")
    log("Total init latency: 6.625 ms")
    log(f"runtimes: [CPU{', GPU' * on_gpu}]")
    inputs, outputs = shapes_of(flags, "input"), shapes_of(flags, "output")

    def narrow(name, values):
        if graph["ranges"]:
            return arithmetic.fixed_point(values, *graph["ranges"][name])
        return (
            values.astype(np.float16).astype(np.float32) if on_gpu and graph["type"] == "DT_HALF" else values
        )

    def compute(pattern):
        given = {
            name: np.fromfile(pattern.format(plain(name)), np.float32).reshape(s)
            for name, s in inputs.items()
        }
        return arithmetic.run(graph, weights, given, narrow)

    flowing = compute(flags["input_file"] + "_{}")
    if flags["input_dir"]:
        assert (os.environ["MACE_LOG_TENSOR_RANGE"], graph["type"], on_gpu) == ("1", "DT_FLOAT", False)
        prefix = plain(next(iter(inputs)))
        for file in Path(flags["input_dir"]).glob(prefix + "*"):
            for name, values in compute(f"{flags['input_dir']}/{{}}{file.name[len(prefix) :]}").items():
                if name not in inputs:
                    log(f"Tensor range @@{name}@@{values.min():g},{values.max():g}")
        return
    log("Warm up run")
    if FAULT == "abort":
        log(
            "Check failed: filter->dim(2) == input->dim(3) 7 != 1024", "F", "mace/ops/depthwise_conv2d.cc:218"
        )
        return
    while FAULT == "hang":
        time.sleep(60)
    times_ms = [
        0.125 + arithmetic.macs(node, weights, flowing[node[3]].shape) / 1e6 for node in graph["nodes"]
    ]
    mean_ms = round(sum(times_ms) * (3 if FAULT == "throttled" else 1), 3)
    log(f"1st warm up run latency: {3 * mean_ms:.3f} ms")
    log("Run model")
    log(f"Average latency: {mean_ms} ms")
    for name, shape in outputs.items():
        assert list(flowing[name].shape) == shape
        values = flowing[name].ravel()[: -1 if FAULT == "full-disk" else None]
        values.tofile(f"{flags['output_file']}_{plain(name)}")
        log(f"Write output file {flags['output_file']}_{plain(name)} with size {values.size} done.")
    if flags["benchmark"] == "true":
        print_profile(graph, weights, flowing, times_ms, flags["round"])
    # With no terminal, this comes after everything that went to stderr.
    print("=" * 56, "     capability(CPU)        init      warmup     run_avg", "=" * 56, sep="\n")
    print(f"time {18.459:15.3f} {6.625:11.3f} {3 * mean_ms:11.3f} {mean_ms:11.3f}")
