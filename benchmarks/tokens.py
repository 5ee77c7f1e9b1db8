"""How `infer.generate()` is judged, what it costs a token, and how close it is to a server's own timings.

    pip install -e ".[openai]"
    python benchmarks/tokens.py [--parts gate cost server] [--runs 20]

The part `server` needs llama.cpp on the PATH, and the packages gguf, huggingface_hub and safetensors.
Nothing else may run on the machine meanwhile.
"""

import json
import statistics
import subprocess
import sys

import harness

# A small decoder's arithmetic: the prompt is a product with many rows, and each later token one with a single
# row.
DECODER = """
import numpy as np

PROMPT_PRODUCTS = 10  # Marker.

class Decoder:
    def __init__(self):
        self.weights = np.random.default_rng(0).random((512, 512), np.float32)

    def generate(self, prompt, max_tokens):
        for _ in range(PROMPT_PRODUCTS):
            self.weights[:256] @ self.weights
        yield "a"
        for _ in range(max_tokens - 1):
            for _ in range(20):
                self.weights[:1] @ self.weights
            yield "a"

def load(case):
    return Decoder()
"""
CHANGES = {"a comment": "10  # Another comment.", "the prompt phase 20% slower": "12"}
IDLE = """
class Idle:
    def generate(self, prompt, max_tokens):
        yield from ["a"] * max_tokens

def load(case):
    return Idle()
"""
TEST = """
import pytest

@pytest.mark.infer(model={model!r})
def test_it(infer):
    infer.generate("Tell me a long story about a lighthouse keeper who finds a map.", max_tokens={tokens})
    {more}
"""


def measure(folder, model, tokens, *arguments, more=""):
    """The case's result, and the seconds that its run took."""
    (folder / "test_it.py").write_text(TEST.format(model=model, tokens=tokens, more=more))
    seconds = harness.run_pytest(
        folder, "test_it.py", "--infer-report=last.json", *arguments, plugins=["infer"], statuses=(0, 1)
    )
    (result,) = json.loads((folder / "last.json").read_text())["results"]
    return result, seconds


def gate(folder, arguments):
    (folder / "model.py").write_text(DECODER)
    (folder / ".gitignore").write_text("cache\nlast.json\n__pycache__\n")
    measure(folder, "model.py", 16)
    for words in (["init", "-qb", "main"], ["add", "."], ["commit", "-qm", "A decoder"]):
        subprocess.run(
            ["git", "-c", "user.name=CI", "-c", "user.email=ci@example.invalid", *words],
            cwd=folder,
            check=True,
        )
    for title, change in CHANGES.items():
        (folder / "model.py").write_text(DECODER.replace("10  # Marker.", change))
        runs = [measure(folder, "model.py", 16, "--infer-against=main") for _ in range(arguments.runs)]
        red = [[c["metric"] for c in result["checks"] if c["verdict"] == "regressed"] for result, _ in runs]
        paired = [c for result, _ in runs for c in result["checks"] if c["kind"] == "paired"]
        changes = [check["change"] for check in paired if check["metric"] == "ttft_ms"]
        print(
            f"{title}: {sum(map(bool, red))} of {len(runs)} red, {red.count(['ttft_ms'])} on ttft_ms alone, "
            f"{sum(check['verdict'] == 'inconclusive' for check in paired)} checks not settled; ttft_ms "
            f"{min(changes):+.1%} to {max(changes):+.1%}; {statistics.median(s for _, s in runs):.1f} s a run"
        )
    return []


def cost(folder, arguments):
    (folder / "model.py").write_text(IDLE)
    runs = [measure(folder, "model.py", 1000)[0]["metrics"] for _ in range(3)]
    costs_us = [1e6 / metrics["tokens_per_s"] for metrics in runs]
    yield harness.row(
        "µs for each token of a model that does nothing", costs_us, [20] * len(runs), "under 20"
    )


def server(folder, arguments):
    sys.path.append(str(harness.HERE.parent / "tests"))
    import llama

    whole = llama.convert(folder / "F16.gguf")
    with llama.serving(whole) as slow, llama.serving(llama.quantise(whole, "Q4_0")) as fast:
        for name, each in (("F16", slow), ("Q4_0", fast)):
            ours, theirs = [], []
            for _ in range(3):
                ours.append(metrics := measure(folder, each.url, 16)[0]["metrics"])
                timed = each.timings_ms()[-metrics["requests"] :]
                theirs.append([statistics.median_low(part) for part in zip(*timed, strict=True)])
            for at, metric in enumerate(("ttft_ms", "tpot_ms")):
                sides = [metrics[metric] for metrics in ours], [own[at] for own in theirs]
                yield harness.row(f"{name}: {metric}, and the server's own", *sides, "within 5% or 2 ms")
        result, seconds = measure(folder, fast.url, 16, more=f"infer.compare(model={slow.url!r})")
        for part in ("ttft_speedup", "tpot_speedup"):
            low, high = (result["metrics"][f"{part}_{end}"] for end in ("low", "high"))
            print(
                f"Q4_0 against F16: {part} {result['metrics'][part]:.2f} ({low:.2f} to {high:.2f}), in "
                f"{seconds:.0f} s"
            )


if __name__ == "__main__":
    parts = {"gate": gate, "cost": cost, "server": server}
    parser = harness.parser_of(__doc__, parts)
    parser.add_argument("--runs", type=int, default=20)
    harness.print_parts(parts, parser.parse_args())
