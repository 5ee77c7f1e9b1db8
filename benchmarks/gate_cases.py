"""What benchmarks/gate.py runs: models, and changes to them whose right verdict is known."""

import json
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path

import gate_models
import networks

SLEEPING_MODEL = """
import time
from pathlib import Path

import gate_models

def load(case):
    call = gate_models.bare_call(Path(__file__).with_suffix(".onnx"), 1)
    sleep_s = case.options["sleep_ms"] / 1e3

    def run(inputs):
        outputs = call()
        if sleep_s:
            time.sleep(sleep_s)
        return {"y": outputs[0]}

    return run
"""


@dataclass
class Workload:
    title: str
    facts: dict
    """The call's time and the slowdown, by a bare loop."""
    changes: dict
    """For each case: its change's title, and its marker's arguments in the baseline and then today."""
    runs: int
    """Runs of this version at each load."""
    loads: tuple = ("quiet", "busy")
    flags: list = field(default_factory=list)
    threads: int = 1
    whole_runs: bool = False
    """True if each case has a pytest process to itself, which is timed from its start to its end."""
    quiet_lanes: bool = False
    """True if its runs take so long that even quiet ones use every lane."""
    release_loads: tuple = ("quiet",)
    peer_runs: int = 0


def stored(folder, name, make):
    """The marker's arguments for each file that `make` gives, and its facts. They are made once."""
    folder = folder / name
    if not (folder / "facts.json").exists():
        files, facts = make()
        folder.mkdir(parents=True, exist_ok=True)
        for each, content in files.items():
            (folder / f"{each}.onnx").write_bytes(content)
        (folder / "facts.json").write_text(json.dumps(facts))
    sides = {path.stem: {"model": str(path)} for path in folder.glob("*.onnx")}
    return sides, json.loads((folder / "facts.json").read_text())


def from_old(sides, **titles):
    return {case: (title, sides["old"], sides[case.removesuffix("_again")]) for case, title in titles.items()}


def _small(folder, threads=1):
    return stored(
        folder,
        f"small{threads}",
        lambda: gate_models.make_variants(gate_models.convolutions_of(threads), threads),
    )


def small(folder):
    sides, facts = _small(folder)
    changes = from_old(
        sides,
        unchanged="unchanged",
        unchanged_again="unchanged",
        slower="5% slower",
        stalling="1 call in 20 stalls",
    )
    yield Workload("1 ms, 2% allowed", facts, changes, 50, flags=["--infer-tolerance=2%"], peer_runs=10)


def stored_check(folder):
    sides, facts = _small(folder)
    changes = {case: (case, sides["old_unkept"], sides[case]) for case in ("unchanged", "doubled")}
    yield Workload("1 ms, stored check alone", facts, changes, 50, release_loads=())


def real_networks(folder):
    for title, make, batch in [
        ("ResNet-50, batch 1", networks.resnet50, 1),
        ("DistilBERT, 128 tokens", networks.distilbert, 1),
        ("ResNet-50, batch 16", networks.resnet50, 16),
    ]:
        sides, facts = stored(
            folder,
            f"{make.__name__}_{batch}",
            lambda m=make, b=batch: gate_models.network_variants(m(), b, 0.09),
        )
        changes = from_old(sides, unchanged="unchanged", slower="9% slower")
        yield Workload(
            title, facts, changes, 10, flags=[f"--infer-batches={batch}"], whole_runs=True, quiet_lanes=True
        )


def sentences(folder):
    """DistilBERT on the lines of the file that SENTENCES names, with a token for each word."""
    if not (file := os.environ.get("SENTENCES")):
        sys.exit("The part `sentences` needs SENTENCES to name a file of real ones, such as SST-2's dev.tsv.")
    lengths = [len(line.split()) + 1 for line in Path(file).read_text().splitlines()]
    sides, facts = stored(folder, "distilbert_sentences", lambda: gate_models.slower_when_long(lengths, 0.15))
    sides = {name: side | {"lengths": lengths} for name, side in sides.items()}
    changes = from_old(sides, unchanged="unchanged", slower="the longest tenth slower, 15% in all")
    yield Workload(
        "DistilBERT, real sentences",
        facts,
        changes,
        20,
        ("quiet",),
        whole_runs=True,
        quiet_lanes=True,
        release_loads=(),
    )


def fine(folder):
    sides, facts = stored(
        folder, "fine", lambda: gate_models.make_variants(gate_models.convolutions_of(4), 1, 0.01, 200)
    )
    changes = from_old(sides, unchanged="unchanged", slower="1% slower")
    yield Workload(
        "4 ms, 0.5% allowed", facts, changes, 20, ("quiet",), ["--infer-tolerance=0.5%"], quiet_lanes=True
    )


def _working_sets(small_mb, large_mb, count, repeats):
    """Adds arithmetic until the larger table makes the whole call a tenth slower."""

    def files(products):
        sizes = {"old": small_mb, "slower": large_mb}
        return {
            k: networks.lookups(mb, count, repeats, products).SerializeToString() for k, mb in sizes.items()
        }

    arithmetic = gate_models.bare_call(networks.lookups(1, 1, 1, 20).SerializeToString(), 1)
    product_ms, products = gate_models.median_ms(arithmetic, 0.3) / 20, 1
    for rounds in (3, 4, 8):
        used = files(products)
        old, slower = (gate_models.bare_call(file, 1) for file in used.values())
        ratio, call_ms = gate_models.ratio_alone(slower, old, rounds, 0.2)
        products = max(1, products + round(call_ms * (10 * (ratio - 1) - 1) / product_ms))
    return used, {"call_ms": call_ms, "slowdown": ratio - 1}


def as_if_alone(folder):
    """Slowdowns that CPU time, or a cache that is shared with the other side, would hide."""
    for title, sizes in ("short calls", (1, 32, 60_000, 1)), ("long calls", (4, 32, 400_000, 1)):
        sides, facts = stored(folder, title.replace(" ", "_"), lambda sizes=sizes: _working_sets(*sizes))
        changes = from_old(sides, slower="10% slower, by a larger working set")
        yield Workload(title, facts, changes, 5, ("quiet",), release_loads=())
        code = folder / title.replace(" ", "_") / "old.py"
        code.write_text(SLEEPING_MODEL)
        old, today = ({"model": str(code), "options": {"sleep_ms": ms}} for ms in (0, facts["call_ms"] / 10))
        changes = {"slower": ("10% slower, by a sleep", old, today)}
        flags = [f"--infer-baseline-python={sys.executable}"]
        yield Workload(
            f"{title} of code", facts | {"slowdown": 0.1}, changes, 5, ("quiet",), flags, release_loads=()
        )


def two_threads(folder):
    sides, facts = _small(folder, 2)
    changes = from_old(sides, unchanged="unchanged", slower="5% slower")
    flags = ["--infer-tolerance=2%"]
    yield Workload("1 ms on 2 threads, 2% allowed", facts, changes, 20, ("busy",), flags, 2, release_loads=())


PARTS = {
    "networks": real_networks,
    "sentences": sentences,
    "small": small,
    "fine": fine,
    "alone": as_if_alone,
    "threads": two_threads,
    "stored": stored_check,
}
