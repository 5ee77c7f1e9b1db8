"""A strict double of MACE's tools/python/convert.py, for ONNX models in NCHW."""

import argparse
import hashlib
import json
from pathlib import Path

import fake_arithmetic as arithmetic
import numpy as np
import onnx
import yaml

TYPES = {"fp32_fp32": "DT_FLOAT", "fp16_fp32": "DT_HALF", "fp16_fp16": "DT_FLOAT16"}


def convert(name, model, folder):
    (subgraph,) = model["subgraphs"]
    source = Path(model["model_file_path"]).read_bytes()
    assert hashlib.sha256(source).hexdigest() == model["model_sha256_checksum"], "checksum validate failed"
    assert model["platform"] == "onnx"
    graph, weights = arithmetic.parse(onnx.load_from_string(source))
    shapes = [[int(size) for size in shape.split(",")] for shape in subgraph["input_shapes"]]
    assert dict(zip(subgraph["input_tensors"], shapes, strict=True)) == graph["inputs"]
    assert set(subgraph["input_data_formats"]) == {"NCHW"}
    graph |= {"runtime": model["runtime"], "type": TYPES[model["data_type"]], "ranges": {}}
    if model.get("quantize"):
        assert model["runtime"] != "gpu"
        ranges = dict(
            line.split("@@") for line in Path(model["quantize_range_file"]).read_text().splitlines()
        )
        ranges |= zip(graph["inputs"], subgraph.get("input_ranges", ["-1.0,1.0"] * len(shapes)), strict=True)
        graph["ranges"] = {tensor: [float(end) for end in ends.split(",")] for tensor, ends in ranges.items()}
        assert all(node[3] in ranges for node in graph["nodes"]), (
            "an op does not have quantize activation info"
        )
        weights = arithmetic.narrowed(weights, lambda w: arithmetic.fixed_point(w, w.min(), w.max()))
    elif graph["type"] != "DT_FLOAT":
        weights = arithmetic.narrowed(weights, lambda w: w.astype(np.float16).astype(np.float32))
    folder.mkdir(parents=True)
    (folder / f"{name}.pb").write_text(json.dumps(graph | {"weights": list(weights)}))
    with (folder / f"{name}.data").open("wb") as file:
        for values in weights.values():
            np.save(file, values)
    text = "".join(f'  op {{\n    name: "{node[0]}"\n  }}\n' for node in graph["nodes"])
    text += '  arg {\n    name: "quantize_flag"\n    i: 1\n  }\n' * bool(graph["ranges"])
    (folder / f"{name}.pb_txt").write_text(f"net_def {{\n{text}  data_type: {graph['type']}\n}}\n")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--config", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True)
    flags = parser.parse_args()
    for name, model in yaml.safe_load(flags.config.read_text())["models"].items():
        convert(name, model, flags.output / name / "model")
