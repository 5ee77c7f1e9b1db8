"""A strict double of Kneron's toolchain, in syntax that Python 3.7 reads. It quantises and computes for real.

Its estimate is 1 ms, and 1 ns a multiplication. Erf runs on the chip's CPU. FAKE_KTC names a fault.
"""

import json
import os
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import fake_arithmetic as arithmetic
import numpy as np
import onnx

FAULT = os.environ.get("FAKE_KTC")
WIDTHS = {part + "_bitwidth_mode" for part in ("datapath", "weight", "model_in", "model_out")}

print("Using TensorFlow backend.", end="")
assert not sys.stdin.read()


def _optimise(model, eliminate_tail):
    assert eliminate_tail is False
    # The order of the outputs is the optimiser's to choose.
    outputs = [onnx.ValueInfoProto.FromString(value.SerializeToString()) for value in model.graph.output]
    del model.graph.output[:]
    model.graph.output.extend(reversed(outputs))
    return model


onnx_optimizer = SimpleNamespace(onnx2onnx_flow=_optimise)


def _save(path, header, weights):
    with path.open("wb") as file:
        np.savez(file, json.dumps(header), *weights.values())
    return str(path)


def _load(path):
    header, *weights = np.load(path).values()
    header = json.loads(header.item())
    return header, {name: weights[index] for index, name in enumerate(header["weights"])}


class ModelConfig:
    def __init__(self, id, version, platform, onnx_model):
        assert isinstance(id, int)
        assert re.fullmatch("[0-9a-f]{4}", version)
        assert platform in ("520", "530", "630", "720", "730")
        self.platform, self.model, self.bie = platform, onnx_model, None

    def _width(self, widths):
        assert set(widths) <= WIDTHS, f"unexpected keyword arguments {set(widths) - WIDTHS}"
        assert not (self.platform == "520" and "int16" in widths.values())
        return "int8" if FAULT == "narrow" else widths.get("datapath_bitwidth_mode", "int8")

    def evaluate(self, output_dir, **widths):
        assert Path(output_dir).is_dir()
        lines = ["docker_version: kneron/toolchain:v0.27.0", "comments:"]
        try:
            graph, weights = arithmetic.parse(self.model)
        except NotImplementedError as error:
            print(error, flush=True)
            return "\n".join(lines)
        assert all(shape[0] == 1 for shape in graph["inputs"].values())
        flowing = arithmetic.run(graph, weights, {name: np.zeros(s) for name, s in graph["inputs"].items()})
        ms = 1 + sum(arithmetic.macs(node, weights, flowing[node[3]].shape) for node in graph["nodes"]) / 1e6
        chip = "kdp" + self.platform
        lines += [
            f"{chip}/{part} bitwidth: {self._width(widths)}" for part in ("input", "datapath", "weight")
        ]
        lines += [f"{chip}/ip_eval/fps: {1000 / ms:g}", f"{chip}/ip_eval/ITC(ms): {ms:g} ms"]
        lines += [f"{chip}/cpu_node: N/A", "gen fx model report: model_fx_report.html", ""]
        lines += [", node, node origin, type, node backend,"]
        for index, (name, kind, *_) in enumerate(graph["nodes"]):
            lines += [f"{index}, {name}, {name}, {'CPU' if kind == 'Erf' else 'NPU'}, {name},"]
        return "\n".join(lines) + "\n"

    def analysis(self, input_mapping, output_dir, threads, percentage=1.0, **widths):
        assert threads >= 1
        graph, weights = arithmetic.parse(self.model)
        peaks, bits = {}, int(self._width(widths)[3:])
        for index in range(len(next(iter(input_mapping.values())))):
            sample = {name: arrays[index] for name, arrays in input_mapping.items()}
            for name, values in arithmetic.run(graph, weights, sample).items():
                peaks[name] = max(peaks.get(name, 0), float(np.quantile(abs(values), percentage)))
        weights = arithmetic.narrowed(
            weights, lambda w: arithmetic.fixed_point(w, -abs(w).max(), abs(w).max(), bits)
        )
        header = {"graph": graph, "peaks": peaks, "bits": bits, "weights": list(weights)}
        report = {f"kdp{self.platform}/datapath bitwidth": self._width(widths)}
        Path(output_dir, "model_fx_report.json").write_text(json.dumps(report))
        path = Path(output_dir, f"input.kdp{self.platform}.scaled.bie")
        self.bie = _save(path, dict(header, kind="bie", platform=int(self.platform)), weights)
        return self.bie


def compile(model_list, output_dir):
    (config,) = model_list
    header, weights = _load(config.bie)
    return _save(Path(output_dir, f"models_{config.platform}.nef"), dict(header, kind="nef"), weights)


def kneron_inference(pre_results, input_names, platform=520, onnx_file=None, bie_file=None, nef_file=None):
    assert sum(map(bool, (onnx_file, bie_file, nef_file))) == 1
    assert isinstance(platform, int)
    inputs = {name: pre_results[index] for index, name in enumerate(input_names)}
    if FAULT == "crash" and nef_file:
        print("csim: bad command at 0x40", flush=True)
        os._exit(134)
    if onnx_file:
        graph, weights = arithmetic.parse(onnx.load(onnx_file))
        flowing = arithmetic.run(graph, weights, inputs)
    else:
        header, weights = _load(bie_file or nef_file)
        assert (header["kind"], header["platform"]) == ("bie" if bie_file else "nef", platform)
        graph, peaks = header["graph"], header["peaks"]

        def narrow(name, values):
            return arithmetic.fixed_point(values, -peaks[name], peaks[name], header["bits"])

        flowing = arithmetic.run(graph, weights, inputs, narrow)
    return [flowing[name][:, :1] if FAULT == "cut" else flowing[name] for name in graph["outputs"]]
