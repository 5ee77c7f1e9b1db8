"""A strict double of trtexec. It has the flags, the log and the exports of the release in FAKE_TRT."""

import json
import os
import re
import signal
import sys
import time
from pathlib import Path

import fake_compiler
import numpy as np
import onnx
from fake_compiler import DLA_CORES, RELEASE, VERSION

# Each flag's first release, and the first without it.
FLAGS = {
    **dict.fromkeys(["help", "onnx", "saveEngine", "loadEngine", "loadInputs", "verbose", "device"], (7, 99)),
    "shapes": (7, 99),
    "adjustForDLA": (11.4, 99),
    **dict.fromkeys(["useDLACore", "allowGPUFallback", "warmUp", "duration", "iterations"], (7, 99)),
    **dict.fromkeys(["exportTimes", "exportOutput", "exportProfile", "dumpProfile", "noTF32"], (7, 99)),
    **dict.fromkeys(["fp16", "int8", "calib"], (7, 11)),
    **dict.fromkeys(["buildOnly", "workspace", "explicitBatch"], (7, 10)),
    **dict.fromkeys(["exportLayerInfo", "profilingVerbosity"], (8.2, 99)),
    "timingCacheFile": (8, 99),
    "memPoolSize": (8.4, 99),
    **dict.fromkeys(["skipInference", "dumpRawBindingsToFile"], (8.6, 99)),
    **dict.fromkeys(["includeDataTransfers", "noCudaGraph", "noSpinWait"], (11, 99)),
}
KNOWN = [flag for flag, (first, gone) in FLAGS.items() if first <= RELEASE[0] + RELEASE[1] / 10 < gone]
MAJOR, MINOR, PATCH = map(int, VERSION.split("."))
NUMBER = f"{MAJOR}{MINOR:0{1 + (MAJOR >= 10)}}{PATCH:02}"
BANNER = "TensorRT.trtexec" + (f" [TensorRT v{NUMBER}]" if MAJOR > 7 else "") + " # trtexec"


def say(text, level="I"):
    print(f"[01/02/2026-03:04:05] [{level}] {text}")


def fail(text):
    say(text, "E")
    print("&&&& FAILED", BANNER)
    sys.exit(1)


def build(given):
    model = onnx.load(given["onnx"])
    if "skipInference" not in given and "buildOnly" not in given:
        fail("a build should not time the engine")
    if int(given.get("useDLACore", -1)) >= DLA_CORES:
        fail(f"Cannot create DLA engine, {given['useDLACore']} not available")
    for node in model.graph.node:
        if node.op_type in fake_compiler.UNKNOWN_OPERATORS:
            fail(f"[TRT] No importer registered for op: {node.op_type}")
    peaks = {}
    if "calib" in given:
        peaks = fake_compiler.peaks_in(Path(given["calib"]).read_text())
        assert {name for node in model.graph.node for name in node.output} <= peaks.keys()
    cache = Path(given.get("timingCacheFile", os.devnull))
    timings = (cache.exists() and fake_compiler.read_timings(cache.read_bytes())) or []
    fake_compiler.time_kernels(model, timings)
    cache.write_text(json.dumps(timings))
    dla = "useDLACore" in given
    assert ("adjustForDLA" in given) == (dla and RELEASE >= (11, 4))
    precision = "int8" if "int8" in given else "fp16" if "fp16" in given or dla else "fp32"
    data = fake_compiler.compile_model(
        model, precision=precision, dla=dla, fallback="allowGPUFallback" in given, peaks=peaks
    )
    if data is None:
        fail("Engine set up failed")
    Path(given["saveEngine"]).write_bytes(data)
    plan = fake_compiler.Plan(data)
    if "exportLayerInfo" in given:
        Path(given["exportLayerInfo"]).write_text(
            plan.inspection(given.get("profilingVerbosity") == "detailed")
        )
    for device, kind in [("DLA", "DLA"), ("GPU", "CaskConvolution")] * dla:
        layers = [layer for layer in plan.layers if layer["LayerType"] == kind]
        if MAJOR == 7:
            say(f"[TRT] --------------- Layers running on {device}: ")
            names = [
                "{" + ",".join(layer["Nodes"]) + "}" if device == "DLA" else layer["Name"] for layer in layers
            ]
            names += ["(Unnamed Layer* 1) [Constant]"] * (device == "GPU")
            say("[TRT] " + "".join(f"{name}, " for name in names))
        else:
            say(f"[TRT] ---------- Layers Running on {device} ----------")
            for layer in layers:
                say(f"[TRT] [{device.title()}Layer] {layer['Name']}")


def noise(plan, name):
    """An input that no file is given for gets random values, with no error."""
    dtype, shape = plan.inputs[name]
    return np.random.default_rng(0).uniform(-1, 1, shape).astype(dtype).tobytes()


def describe(plan, given):
    """Sizes the inputs, and lists them and the outputs, as sampleInference.cpp does."""
    if plan.batches and "shapes" not in given:
        for name in plan.inputs:
            say(f"Shape missing for input with dynamic shape: {name}Automatically setting shape to: 1", "W")
    if not plan.set_batch(int(given.get("shapes", ":1").rpartition(":")[2].partition("x")[0])):
        fail("Inference set up failed")
    for role, tensors in (("input", plan.inputs), ("output", plan.outputs)):
        for name, (dtype, shape) in tensors.items():
            binding = f"binding for {name} with dimensions {'x'.join(map(str, shape))}"
            say(f"{role.title()} {binding} is created." if RELEASE >= (8, 6) else f"Created {role} {binding}")
            if "dumpRawBindingsToFile" in given and role == "input":
                file = f"{name}.input.{'.'.join(map(str, shape))}.{dtype.replace('float', 'fp')}.raw"
                Path(re.sub(r"[^\w.-]", "_", file)).touch()
    if "exportLayerInfo" in given:
        Path(given["exportLayerInfo"]).write_text(plan.inspection(detailed=True))


def infer(given):
    plan = fake_compiler.Plan(Path(given["loadEngine"]).read_bytes())
    if plan.version != VERSION:
        fail("Error[1]: Serialization assertion failed. Version tag does not match.")
    if (plan.dla and "useDLACore" not in given) or (MAJOR >= 11 and "includeDataTransfers" not in given):
        fail("wrong device, or no copies")
    describe(plan, given)
    files = {
        name.strip("'" if RELEASE >= (8, 4) else ""): file
        for name, file in (each.rsplit(":", 1) for each in given.get("loadInputs", "").split(",") if each)
    }
    start = time.perf_counter()
    outputs = plan.compute(
        lambda name: Path(files[name]).read_bytes() if name in files else noise(plan, name)
    )
    compute_ms = (time.perf_counter() - start) * 1e3
    if "dumpRawBindingsToFile" in given:
        for name, values in outputs.items():
            kind = values.dtype.name.replace("float", "fp")
            file = f"{name}.output.{'.'.join(map(str, values.shape))}.{kind}.raw"
            values.tofile(re.sub(r"[^\w.-]", "_", file))
    if "exportOutput" in given:
        entries = [
            f'{{ "name" : "{name}"\n  , "dimensions" : "{"x".join(map(str, values.shape))}"\n'
            f'  , "values" : [ {", ".join(f"{value:g}" for value in values.ravel())} ]\n  }}'
            for name, values in outputs.items()
        ]
        Path(given["exportOutput"]).write_text("[\n  " + "\n, ".join(entries) + "\n]")
    if "exportProfile" in given:
        if RELEASE <= (7, 1) and not given.keys() & {"dumpProfile", "exportTimes"}:
            os.kill(os.getpid(), signal.SIGSEGV)
        layers = [{"name": name, "averageMs": ms} for name, ms in plan.layer_times_ms(compute_ms).items()]
        Path(given["exportProfile"]).write_text(json.dumps([{"count": int(given["iterations"])}, *layers]))
    if "exportTimes" in given:
        Path(given["exportTimes"]).write_text(json.dumps(list(times(given, compute_ms))))


def times(given, compute_ms):
    """Copies take half as long as computing, and overlap it. Warm-up calls are a hundred times slower."""
    copy_in, copy_out = ("In", "Out") if MAJOR == 7 else ("H2d", "D2h")
    warm_up_ms, copy_ms = float(given["warmUp"]), compute_ms / 2
    count = max(int(given["iterations"]), int(int(given["duration"]) * 1e3 / compute_ms) + 1)
    warm_up = [(copy_ms / 1e3, compute_ms * 100)] if RELEASE < (8, 5) else []
    for start_ms, took_ms in warm_up + [
        (warm_up_ms + (i + 1) * compute_ms, compute_ms) for i in range(count)
    ]:
        yield {
            "startEnqMs": start_ms - copy_ms,
            "endEnqMs": start_ms - copy_ms / 2,
            f"start{copy_in}Ms": start_ms - copy_ms,
            "startComputeMs": start_ms,
            f"end{copy_out}Ms": start_ms + took_ms + copy_ms,
            f"{copy_in.lower()}Ms": copy_ms,
            "computeMs": took_ms,
            "latencyMs": took_ms + 2 * copy_ms,
        }


def main():
    print("&&&& RUNNING", BANNER)
    given = {
        flag: value for flag, _, value in (each.removeprefix("--").partition("=") for each in sys.argv[1:])
    }
    if unknown := given.keys() - set(KNOWN):
        fail(f"Unknown option: --{unknown.pop()}")
    if "help" in given:
        print(*(f"  --{flag}    what it does" for flag in KNOWN), sep="\n")
        return
    (build if "onnx" in given else infer)(given)
    print("&&&& PASSED", BANNER)


if __name__ == "__main__":
    main()
