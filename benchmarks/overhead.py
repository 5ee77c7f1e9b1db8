"""Whether the plugin's timings are those of a bare loop, and what the plugin itself costs.

    pip install -e ".[benchmarks,torch]"
    python benchmarks/overhead.py [--model resnet18.onnx] [--images FOLDER] [--parts ...] [--effort 0.2]

The baseline of each figure is the same work without the plugin, in the same run and taking turns with it.
It needs Linux, and nothing else may run on the machine meanwhile.
"""

import os
from functools import partial
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import harness
import workloads
from harness import pooled, row, run_pytest, run_suite

EXAMPLE_MODEL = harness.HERE.parent / "example_suite/models/fashion_cnn.onnx"


def repeats(count, arguments):
    return max(1, round(count * arguments.effort))


def model_of(folder, arguments):
    return (
        arguments.model.resolve() if arguments.model else workloads.classifier(folder / "cnn.onnx", 224, 192)
    )


def tiny(folder, arguments):
    job = {"model": workloads.tiny_model(folder / "tiny.onnx"), "duration_s": 0.1, "pairs": 6}
    # At this size each process has a bias of its own, so there are many short runs.
    found = pooled([run_suite(folder, "timing", job) for _ in range(repeats(10, arguments))])
    yield row("tiny model: median call, us", found["us"], found["bare_us"], "within 5%")


def qps(folder, arguments):
    job = {"model": model_of(folder, arguments), "duration_s": 0.4, "pairs": 10}
    found = pooled([run_suite(folder, "timing", job) for _ in range(repeats(4, arguments))])
    yield row(f"{job['model'].stem}: QPS", found["qps"], found["bare_qps"], "within 2%")


def torch(folder, arguments):
    job = {"duration_s": 0.2, "pairs": 12}
    found = pooled([run_suite(folder, "torch_timing", job) for _ in range(repeats(4, arguments))])
    yield row("PyTorch module: median call, us", found["us"], found["bare_us"], "within 2%")


def case(folder, arguments):
    job = {"model": EXAMPLE_MODEL, "duration_s": 0.02, "cases": 100}

    def untimed_ms(test):
        found = run_suite(folder, f"case_cost::{test}", job)
        return (found["wall_s"][0] - sum(found["timed_s"])) * 1e3 / job["cases"]

    pairs = [(untimed_ms("test_plugin"), untimed_ms("test_by_hand")) for _ in range(repeats(3, arguments))]
    title = "a case in 100, less its timed calls, ms"
    yield row(title, *zip(*pairs, strict=True), "+30", difference=True)


def start(folder, arguments):
    (folder / "test_other.py").write_text("def test_other():\n    pass\n")
    sides = {("xdist", "infer"): [], ("xdist",): [], (): []}
    for turn in range(1 + repeats(30, arguments)):
        for plugins in list(sides)[:: 1 if turn % 2 else -1]:
            sides[plugins].append(run_pytest(folder, plugins=plugins) * 1e3)
    # The first turn compiles.
    both, xdist, neither = (times_ms[1:] for times_ms in sides.values())
    yield row("unused: a run of one test, ms", both, xdist, "+15", difference=True)
    yield row("the same, counting xdist too, ms", both, neither, difference=True)


def accuracy(folder, arguments):
    images = arguments.images or workloads.image_folder(folder / "images", 125, (500, 375))
    files = [file for file in images.resolve().rglob("*") if file.suffix.lower() in (".jpg", ".jpeg", ".png")]
    job = {"model": model_of(folder, arguments), "files": sorted(files), "pairs": repeats(5, arguments)}
    run = partial(run_suite, folder, settings=job)
    found = run("accuracy")
    yield row(f"accuracy on {len(files)} images, s", found["s"], found["plain_s"], "x1")
    # The plugin decodes the next batch while the engine runs, which gains nothing on one core.
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    alone = run("accuracy::test_pair")
    os.sched_setaffinity(0, allowed)
    yield row("the same on one core, s", alone["s"], alone["plain_s"])
    first, *later = found["decodes"]
    yield row("decodes at later batch sizes, and the first", [sum(later)], [first], "x0")


def main():
    parts = {part.__name__: part for part in (tiny, qps, torch, case, start, accuracy)}
    parser = harness.parser_of(__doc__, parts)
    parser.add_argument("--model", type=Path, help="an ImageNet classifier (default: a generated one)")
    parser.add_argument("--images", type=Path, help="a folder of photos (default: generated ones)")
    parser.add_argument("--effort", type=float, default=1, help="scales the number of repeats")
    harness.print_parts(parts, parser.parse_args())


if __name__ == "__main__":
    main()
