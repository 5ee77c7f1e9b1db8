"""How time and memory grow with ten times the images or the cases, and whether a model over 2 GB runs.

    pip install -e ".[benchmarks]"
    python benchmarks/scale.py [--parts ...] [--rounds 2] [--shrink 10]

The baseline is a tenth of the size, run before and after; for the large model, it is a bare session.
It needs Linux, 4 GB of memory and 3 GB of disk, and nothing else may run on the machine meanwhile.
"""

import os
import shutil
from itertools import pairwise

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import harness
import workloads
from harness import pooled, row, run_suite

SIDE = 32


def growth(run, size, rounds):
    """The figures at `size`, and the mean of those at a tenth of it on either side."""
    run(size // 10)  # A first run compiles and fills caches, which would flatter the growth.
    small, large = [run(size // 10)], []
    for _ in range(rounds):
        large.append(run(size))
        small.append(run(size // 10))
    around = {
        key: [(before + after) / 2 for before, after in pairwise(values)]
        for key, values in pooled(small).items()
    }
    return pooled(large), around


def images(folder, arguments):
    model, size = workloads.classifier(folder / "cnn.onnx", SIDE, 16), 50_000 // arguments.shrink
    for count in size // 10, size:
        workloads.image_folder(folder / str(count), count, (64, 48))

    def run(count):
        job = {"model": model, "images": str(count), "count": count, "side": SIDE}
        found = run_suite(folder, "images", job, "--infer-report=r.json")
        return found | {"mb": [found["pytest_mb"][0] + found["engine_mb"][0]]}

    large, small = growth(run, size, arguments.rounds)
    yield row(f"{size:,} images: accuracy, s", large["s"], small["s"], "x11")
    yield row("peak memory of pytest and engine, MB", large["mb"], small["mb"], "under 1000", difference=True)


def judging(folder, arguments):
    """What comparing with a saved baseline adds to a pass, where the model was retrained."""
    tasks = {"classes": (50_000, "x1.10"), "boxes": (5_000, "+20 s")}
    for task, (size, target) in tasks.items():

        def run(seed, *flags, task=task, count=size // arguments.shrink):
            job = {"count": count, "seed": seed}
            return run_suite(folder, f"judging::test_{task}", job, *flags, statuses=(0, 1))

        run(0, f"--infer-save-baseline={task}")
        rounds = [(run(1, f"--infer-baseline={task}"), run(1)) for _ in range(arguments.rounds)]
        judged, plain = (pooled(side)["s"] for side in zip(*rounds, strict=True))
        title = f"{size // arguments.shrink:,} samples of {task}: a judged pass, s"
        yield row(title, judged, plain, target, difference=task == "boxes")
        yield ["its baseline, kB", f"{(folder / task / 'results.json').stat().st_size / 1e3:.0f}"]


def cases(folder, arguments):
    def run(count):
        shutil.rmtree(folder / "base", ignore_errors=True)
        flags = ["--infer-report=r.json", "--infer-save-baseline=base"]
        found = run_suite(folder, "many_cases", {"cases": count}, *flags)
        again = run_suite(folder, "many_cases", {"cases": count}, *flags, "--infer-baseline=base")
        return found | {"again_s": [sum(again[stage][0] for stage in ("collect_s", "run_s", "finish_s"))]}

    size = 5000 // arguments.shrink
    large, small = growth(run, size, arguments.rounds)
    for title, key in [
        (f"{size:,} cases: collect, s", "collect_s"),
        ("run, s", "run_s"),
        ("report and save, s", "finish_s"),
        ("all again, against that baseline, s", "again_s"),
    ]:
        yield row(title, large[key], small[key], "about x10")


def model(folder, arguments):
    job = {"model": folder / "large.onnx", "width": 4096 // arguments.shrink, "layers": 36}
    workloads.large_model(job["model"], job["width"], job["layers"])
    size_gb = job["model"].with_suffix(".data").stat().st_size / 1e9
    runs = [
        [run_suite(folder, f"large_model::{test}", job) for test in ("test_plugin", "test_by_hand")]
        for _ in range(arguments.rounds)
    ]
    plugin, bare = map(pooled, zip(*runs, strict=True))
    yield row(
        f"{size_gb:.2f} GB model: hash, load and score, s", plugin["scored_s"], bare["scored_s"], "runs"
    )
    yield row("QPS", plugin["qps"], bare["qps"])
    yield row("peak memory of pytest and engine, MB", plugin["mb"], bare["mb"], "+1000", difference=True)


def main():
    parts = {part.__name__: part for part in (images, judging, cases, model)}
    parser = harness.parser_of(__doc__, parts)
    parser.add_argument("--rounds", type=int, default=2, choices=range(1, 21), metavar="N")
    parser.add_argument("--shrink", type=int, default=1, choices=(1, 2, 5, 10), help="divides every size")
    harness.print_parts(parts, parser.parse_args())


if __name__ == "__main__":
    main()
