"""What the link to a board costs, beside a local run.

    python benchmarks/boards.py [--remote ssh=localhost//python=PATH] [--model resnet18.onnx] [--rounds 3]

The boards must be this machine, with its two first cores, so that only the link differs. Nothing else may run
meanwhile.
"""

import json
import os
import shlex
import sys
from pathlib import Path

import harness
import workloads
from harness import row, run_pytest

CORES = sorted(os.sched_getaffinity(0))[:2]
EXAMPLE = Path(__file__).resolve().parents[1] / "example_suite/models/fashion_cnn.onnx"
TIMING = """
import pytest

@pytest.mark.infer(model={model!r}, batches={batches}, duration={seconds})
def test_speed(infer):
    infer.benchmark()
"""
ACCURACY = """
import time, pytest
from harness import note
from pytest_infer import Dataset, imagenet_preprocess

images = Dataset.from_images("labels.tsv", preprocess=imagenet_preprocess())

@pytest.mark.infer(model={model!r}, batches=[8], dataset=images)
def test_score(infer):
    start_s = time.perf_counter()
    infer.accuracy()
    note(seconds=time.perf_counter() - start_s)
"""
COUNTING = """
from harness import note
from pytest_infer.engine.boards.link import Link

post = Link.post

def counting(link, op, **arguments):
    if op == "write":
        note(sent_bytes=len(arguments["content"]))
    return post(link, op, **arguments)

Link.post = counting
"""


def board(folder, arguments, name="one"):
    return f"--infer-remote={arguments.remote}//id={name}//env:XDG_CACHE_HOME={folder}/{name}"


def model_of(folder, arguments):
    return str(
        arguments.model.resolve() if arguments.model else workloads.classifier(folder / "cnn.onnx", 224, 192)
    )


def noted(folder, name, *flags):
    (folder / "figures.jsonl").write_text("")
    run_pytest(folder, *flags)
    lines = map(json.loads, (folder / "figures.jsonl").read_text().splitlines())
    return sum(line.get(name, 0) for line in lines)


def in_turns(rounds, remote, local):
    """Each side goes first in half of the rounds."""
    values = {remote: [], local: []}
    for number in range(rounds):
        for side in (remote, local) if number % 2 else (local, remote):
            values[side].append(side())
    return values.values()


def latency(folder, arguments):
    def metrics(*flags):
        run_pytest(folder, f"--infer-devices={CORES[0]}", "--infer-report=r.json", *flags)
        return json.loads((folder / "r.json").read_text())["results"][0]["metrics"]

    for title, model in (("the example", str(EXAMPLE)), ("the classifier", model_of(folder, arguments))):
        (folder / "test_it.py").write_text(TIMING.format(model=model, batches=[1], seconds=0.5))
        sides = in_turns(3 * arguments.rounds, lambda: metrics(board(folder, arguments)), metrics)
        # A shared machine's speed wanders, which moves the median far more than the fastest call.
        for kind, name in (("median", "p50_ms"), ("fastest", "min_ms")):
            values = ([each[name] for each in side] for side in sides)
            yield row(f"{kind} call of {title}, ms", *values, "within 2%")


def accuracy(folder, arguments):
    images = workloads.image_folder(folder / "images", 125, (500, 375))
    (folder / "labels.tsv").write_text("".join(f"{file}\t0\n" for file in sorted(images.rglob("*.jp*g"))))
    (folder / "test_it.py").write_text(ACCURACY.format(model=model_of(folder, arguments)))
    (folder / "conftest.py").write_text(COUNTING)
    first, second = (noted(folder, "sent_bytes", board(folder, arguments)) / 1e6 for _ in range(2))
    yield row("MB of files sent in a second run, and in the first", [second], [first], "x0")
    remote, local = (
        (lambda flags=flags: noted(folder, "seconds", *flags)) for flags in ([board(folder, arguments)], [])
    )
    yield row("accuracy on 125 images, s", *in_turns(arguments.rounds, remote, local), "x1.15")


def shelf(folder, arguments):
    (folder / "test_it.py").write_text(
        TIMING.format(model=str(EXAMPLE), batches=list(range(1, 61)), seconds=1)
    )
    boards = [board(folder, arguments, name) for name in "ab"]
    devices = [f"{name}/{core}" for name, core in zip("ab", CORES, strict=True)]

    def seconds(count, *flags):
        chosen = f"--infer-devices={','.join(devices[:count])}"
        return run_pytest(folder, *boards[:count], chosen, "-n", "auto", *flags, plugins=("infer", "xdist"))

    # This sends the code and the model to both.
    seconds(2, "-k", "b1] or b2]")
    sides = in_turns(max(1, arguments.rounds // 3), lambda: seconds(1), lambda: seconds(2))
    yield row("60 cases on one board, and on two, s", *sides, "at least x1.8")


def main():
    parts = {part.__name__: part for part in (latency, accuracy, shelf)}
    parser = harness.parser_of(__doc__, parts)
    parser.add_argument("--remote", default=f"popen//python={shlex.quote(sys.executable)}", help="a spec")
    parser.add_argument("--model", type=Path, help="an ImageNet classifier (default: a generated one)")
    parser.add_argument("--rounds", type=int, default=3)
    harness.print_parts(parts, parser.parse_args())


if __name__ == "__main__":
    main()
