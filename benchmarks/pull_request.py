"""What a gated pull request costs beside a plain run, and what idle cores give an accuracy pass.

    python benchmarks/pull_request.py resnet18.onnx resnet50.onnx IMAGES [--rounds 2]

IMAGES is a folder with a `labels.tsv` of ImageNet's classes. The runs take turns. It needs Linux and two
cores, and nothing else may run on the machine meanwhile.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import harness
import numpy as np
import onnx
from harness import row, run_pytest, run_suite
from onnx import helper, numpy_helper

TEST = """
import pytest
from pytest_infer import Dataset, imagenet_preprocess

IMAGES = Dataset.from_images({labels!r}, preprocess=imagenet_preprocess(resize=235, interpolation="bicubic"))

@pytest.mark.infer(model="model.onnx", dataset=IMAGES, precisions=["fp32", "int8"], batches=[4, 8, 16])
def test_model(infer):
    infer.accuracy()
    infer.benchmark()
"""


def retrained(model):
    """Other weights, with the same cost and the same answers."""
    last = max(model.graph.initializer, key=lambda each: each.dims[:1] == [1000] and len(each.dims))
    last.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(last) * 1.01, last.name))
    return model


def slower(model):
    """Larger kernels in one layer, whose new weights are zeros, so that the answers stay."""
    weights = {each.name: each for each in model.graph.initializer}
    layers = [
        n for n in model.graph.node if n.op_type == "Conv" and weights[n.input[1]].dims[1:] == [128, 3, 3]
    ]
    for node in layers[:1]:
        kernel = np.pad(numpy_helper.to_array(weights[node.input[1]]), [(0, 0), (0, 0), (1, 1), (1, 1)])
        weights[node.input[1]].CopyFrom(numpy_helper.from_array(kernel, node.input[1]))
        kept = [each for each in node.attribute if each.name not in ("pads", "kernel_shape")]
        del node.attribute[:]
        node.attribute.extend([*kept, helper.make_attribute("pads", [2] * 4)])
    return model


def gated(folder, arguments):
    def git(*words):
        identity = ["-c", "user.name=Benchmark", "-c", "user.email=benchmark@example.invalid"]
        subprocess.run(["git", *identity, *words], cwd=folder, check=True, capture_output=True)

    def run(*flags, statuses=(0,)):
        return run_pytest(folder, *flags, plugins=("infer",), statuses=statuses)

    (folder / "test_model.py").write_text(TEST.format(labels=str(arguments.images.resolve() / "labels.tsv")))
    (folder / ".gitignore").write_text("cache\n")
    shutil.copyfile(arguments.resnet18, folder / "model.onnx")
    git("init", "--initial-branch=main")
    for name, change in (("main", None), ("retrained", retrained), ("slower", slower)):
        git("checkout", "-B", name, *(["main"] if change else []))
        if change:
            onnx.save(change(onnx.load(arguments.resnet18)), folder / "model.onnx")
        git("add", ".")
        git("commit", "-m", name)
        # This derives its int8 file.
        run("-k", "int8 and b16", "--infer-duration=0")
    times_s = {name: [] for name in ("plain", "note", "retrained", "slower")}
    for turn in range(arguments.rounds):
        git("checkout", "main")
        # Nothing of a new commit is cached.
        git("commit", "--allow-empty", "-m", f"Round {turn}")
        times_s["plain"].append(run())
        (folder / "NOTES.md").write_text("A note.\n")
        times_s["note"].append(run("--infer-against=main"))
        (folder / "NOTES.md").unlink()
        for name, statuses in (("retrained", (0,)), ("slower", (1,))):
            git("checkout", "-B", "change", "main")
            git("checkout", name, "--", "model.onnx")
            git("commit", "-m", name)
            times_s[name].append(run("--infer-against=main", statuses=statuses))
        print({name: round(each[-1], 1) for name, each in times_s.items()}, file=sys.stderr)
    yield row("only a note changed, nothing cached, s", times_s["note"], times_s["plain"], "x1.25")
    yield row("new weights of the same cost, s", times_s["retrained"], times_s["plain"], "x1.35")
    yield row("about 10% slower, s", times_s["slower"], times_s["plain"], "x2")


def cores(folder, arguments):
    job = {"model": arguments.resnet50.resolve(), "labels": arguments.images.resolve() / "labels.tsv"}
    one_core = f"--infer-devices={min(os.sched_getaffinity(0))}"
    ways = {
        "two cores": ("test_plugin",),
        "one core": ("test_plugin", one_core),
        "a loop on one thread": ("test_by_hand[1]",),
        "a loop on two threads": ("test_by_hand[2]",),
    }
    times_s = {name: [] for name in ways}
    for _ in range(arguments.rounds):
        for name, (test, *flags) in ways.items():
            times_s[name] += run_suite(folder, f"idle_cores::{test}", job, *flags)["s"]
    for name, target in (
        ("one core", "x1.7"),
        ("a loop on one thread", "x1.7"),
        ("a loop on two threads", ""),
    ):
        yield row(
            f"ResNet-50's pass, s: {name}, against two cores", times_s[name], times_s["two cores"], target
        )


if __name__ == "__main__":
    PARTS = {"gated": gated, "cores": cores}
    parser = harness.parser_of(__doc__, PARTS)
    for name in ("resnet18", "resnet50", "images"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--rounds", type=int, default=2)
    harness.print_parts(PARTS, parser.parse_args())
