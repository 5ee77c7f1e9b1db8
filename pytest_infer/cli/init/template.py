"""The source of the test that `init` writes. Users' text enters it only as string literals."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pytest_infer.cli.init.bytemlperf import Workload
from pytest_infer.cli.init.dummy_inputs import GuessedInput
from pytest_infer.cli.init.smoke_run import Fit
from pytest_infer.models.pretrained import Task

_ADVICE = """\
# To score it too, give the marker dataset="val.npz" and call infer.accuracy().
# To set limits, add a marker such as @pytest.mark.infer_limits(min_top1=0.75, max_p99_ms=50).
"""
_GENERATION_ADVICE = """\
# To time your own prompts, give the marker dataset="prompts.txt" and take this one out.
# To set limits, add a marker such as @pytest.mark.infer_limits(max_ttft_ms=500, min_tokens_per_s=20).
"""
_LABELLED_DATA = {
    Task.TEXT_CLASSIFIER: "the path of a table with the columns text and label",
    Task.IMAGE_CLASSIFIER: "the path of a folder that has a folder for each class",
    Task.TEXT_EMBEDDER: "the path of a table of text and label, where matching texts share a label",
}
_DUMMY_TEXTS = 'Dataset.from_samples(["A short text.", "This text is longer, so the batch is padded."] * 2)'
_DUMMY_IMAGES = "Dataset.from_arrays(np.random.default_rng(0).integers(0, 256, (4, 240, 320, 3), np.uint8))"
_DATASET = """\
# ByteMLPerf's datasets do not carry over. Give a path, or a pytest_infer.Dataset.
DATASET = None
"""
_NEEDS_DATASET = '@pytest.mark.skipif(DATASET is None, reason="set DATASET to your samples")\n'


def identifier(name: str) -> str:
    plain = "".join(char for char in unicodedata.normalize("NFKD", name) if not unicodedata.combining(char))
    return "_".join(re.findall(r"[a-z0-9]+", plain.lower()))[:60].rstrip("_") or "model"


def render(
    path: str,
    name: str,
    backend: str | None,
    fit: Fit,
    workload: Workload | None,
    options: Mapping[str, Any] = {},
) -> str:
    """Returns the test's source. With `backend` None it names no backend, so --infer-backend can."""
    # benchmark() generates its own inputs if all of them are floats with a batch axis.
    automatic = all(each.fill == "random" for each in fit.inputs)
    only_loads = workload is not None and not (workload.speed or workload.accuracy or workload.agreement)
    explicit = only_loads or not automatic
    shapes = {each.name: each.sample_shape for each in fit.inputs if each.sized and not explicit}
    arguments = [_literal(path)]
    arguments += [f"name={_literal(workload.name)}"] if workload else []
    arguments += [f"shapes={_literal(shapes)}"] if shapes else []
    arguments += [f"batch_axis={_literal(fit.batch_axis)}"] if fit.batch_axis != "auto" else []
    model = f"Model({', '.join(arguments)})" if len(arguments) > 1 else arguments[0]
    marker = ["model=MODEL", *(["dataset=DATASET"] if workload else [])]
    marker += [f"backends=[{_literal(backend)}]"] if backend else []
    marker += [f"precisions=[{_literal(fit.precision)}]"] if fit.precision else []
    marker += [f"options={_literal(options)}"] if options else []
    marker += [f"batches={list(fit.batches)}"]

    head = "import numpy as np\n" * (explicit and bool(fit.inputs)) + "import pytest\n"
    head += "\nfrom pytest_infer import Model\n" * (len(arguments) > 1)
    head += f"\nMODEL = {model}\n" + _DATASET * bool(workload)
    head += f"\npytestmark = pytest.mark.infer({', '.join(marker)})\n"
    blocks = [head, *([_inputs_function(fit.inputs)] if explicit else [])]
    fixtures, inputs = ("infer, infer_batch", "make_inputs(infer_batch)") if explicit else ("infer", "")
    if workload is None:
        blocks += [f"{_ADVICE}def test_{identifier(name)}({fixtures}):\n    infer.benchmark({inputs})\n"]
    elif only_loads:
        blocks += [f"def test_compiles({fixtures}):\n    infer.run({inputs})\n"]
    else:
        blocks += _workload_tests(workload, fixtures, inputs)
    return "\n\n".join(blocks)


def render_generation(path: str, name: str, backend: str | None, options: Mapping[str, Any]) -> str:
    """Returns the source of a test for a language model or a server."""
    marker = ["model=MODEL", *([f"backends=[{_literal(backend)}]"] if backend else [])]
    marker += [f"options={_literal(options)}"] if options else []
    return (
        f"import pytest\n\nMODEL = {_literal(path)}\n\n"
        f"pytestmark = pytest.mark.infer({', '.join(marker)})\n\n\n"
        f"{_GENERATION_ADVICE}def test_{identifier(name)}(infer):\n"
        '    infer.generate("Explain why the sky is blue.", max_tokens=32)\n'
    )


def render_encoder(path: str, name: str, backend: str | None, options: Mapping[str, Any], task: Task) -> str:
    """Returns the source of a test for a classifier or an embedder of transformers."""
    marker = ["model=MODEL", "dataset=DATASET", *([f"backends=[{_literal(backend)}]"] if backend else [])]
    marker += [f"options={_literal(options)}"] if options else []
    is_for_images = task is Task.IMAGE_CLASSIFIER
    head = "import numpy as np\n" if is_for_images else ""
    return (
        f"{head}import pytest\n\nfrom pytest_infer import Dataset\n\nMODEL = {_literal(path)}\n"
        f"# These are dummy samples. To score it too, give {_LABELLED_DATA[task]},\n"
        "# and call infer.accuracy().\n"
        f"DATASET = {_DUMMY_IMAGES if is_for_images else _DUMMY_TEXTS}\n\n"
        f"pytestmark = pytest.mark.infer({', '.join(marker)}, batches=[1, 4])\n\n\n"
        f"def test_{identifier(name)}(infer):\n    infer.benchmark()\n"
    )


def _workload_tests(workload: Workload, fixtures: str, inputs: str) -> Iterator[str]:
    if workload.speed:
        yield f"def test_speed({fixtures}):\n    infer.benchmark({inputs})\n"
    if workload.accuracy:
        yield f"{_NEEDS_DATASET}def test_accuracy(infer):\n    infer.accuracy()\n"
    if workload.agreement:
        yield f"{_NEEDS_DATASET * bool(inputs)}def test_agreement(infer):\n    infer.agreement()\n"


def _inputs_function(inputs: Sequence[GuessedInput]) -> str:
    lines = [
        "def make_inputs(batch):",
        '    """Dummy values. Speed can depend on them, so prefer real ones."""',
    ]
    if any(each.fill in ("random", "pixels") for each in inputs):
        lines += ["    rng = np.random.default_rng(0)"]
    entries = [f"        {_literal(each.name)}: {each.source()}," for each in inputs]
    lines += ["    return {", *entries, "    }"] if entries else ["    return {}"]
    return "\n".join(lines) + "\n"


def _literal(value: object) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(each)}" for key, each in value.items()) + "}"
    written = repr(value)
    return f'"{written[1:-1]}"' if isinstance(value, str) and '"' not in value else written
