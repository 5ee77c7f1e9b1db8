"""The manual's examples run, on small stand-ins for the files that they name, and its links hold."""

import os
import re
import sys
from pathlib import Path

import numpy as np
import onnx_models
import pytest
import quickstart
from onnx.helper import make_node
from onnxruntime.quantization import QuantType, quantize_dynamic
from PIL import Image

from pytest_infer import settings

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("example*/**/README.md")])


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.M | re.S)


def classifier(path, size=8):
    """Says which of three channels is the brightest."""
    path.parent.mkdir(exist_ok=True)
    nodes = [
        make_node("Conv", ["x", "w"], ["c"]),
        make_node("GlobalAveragePool", ["c"], ["p"]),
        make_node("Flatten", ["p"], ["y"]),
    ]
    ends = [onnx_models.tensor("x", ["N", 3, size, size])], [onnx_models.tensor("y", ["N", 3])]
    return onnx_models.save(path, nodes, *ends, {"w": np.eye(3, dtype=np.float32)[..., None, None]})


def colours(path):
    path.parent.mkdir(exist_ok=True)
    labels = np.arange(12) % 3
    np.savez(path, x=np.eye(3, dtype=np.float32)[labels, :, None, None] * np.ones((8, 8), "f"), labels=labels)


@pytest.mark.parametrize(
    ("page", "passed"),
    [
        ("README.md", 2),
        ("docs/models.md", 6),
        ("docs/precisions.md", 2),
        ("docs/layers.md", 1),
        ("docs/scores.md", 1),
        ("docs/sweeps.md", 8),
    ],
)
def test_the_first_example_of_a_page(suite, page, passed):
    for name in ("model", "resnet50", "models/resnet18", "models/resnet50"):
        model = classifier(suite.path / f"{name}.onnx")
    quantize_dynamic(model, suite.path / "models/resnet50.qat.onnx", weight_type=QuantType.QUInt8)
    for name in ("val.npz", "data/val.npz"):
        colours(suite.path / name)
    suite.test(examples(page)[0])
    suite.run().assert_outcomes(passed=passed)


@pytest.mark.parametrize(("page", "module"), [("pipelines", "stages.py"), ("language", "parrot.py")])
def test_a_first_example_of_two_files(suite, page, module):
    classifier(suite.path / "model.onnx")
    colours(suite.path / "val.npz")
    suite.write("prompts.txt", "Say it again\n")
    code, test, *_ = examples(f"docs/{page}.md")
    suite.write(module, code)
    suite.test(test)
    suite.run().assert_outcomes(passed=1)


def test_the_example_of_load(suite):
    classifier(suite.path / "model.onnx")
    suite.test(next(each for each in examples("docs/services.md") if "scenario=" in each))
    suite.run().assert_outcomes(passed=1)


@pytest.mark.parametrize("page", ["devices", "reports"])
def test_a_first_command(suite, page):
    pytest.importorskip("matplotlib" if page == "reports" else "xdist")
    classifier(suite.path / "model.onnx")
    suite.test(examples("docs/layers.md")[0])
    suite.run("--infer-save-baseline=baseline")
    words = re.search(r"```sh\npytest (.*)", (ROOT / f"docs/{page}.md").read_text(encoding="utf-8"))[
        1
    ].split()
    suite.run(*words).assert_outcomes(passed=1)


def test_the_examples_of_datasets(suite):
    classifier(suite.path / "models/resnet50.onnx", size=224)
    for index, colour in enumerate(["red", "lime", "blue"]):
        (folder := suite.path / f"data/val/{index}").mkdir(parents=True)
        Image.new("RGB", (300, 260), colour).save(folder / "a.png")
    suite.write("dev.tsv", "sentence\tlabel\nvery good\t1\nbad\t0\n")
    suite.write("words.py", "load = lambda _: lambda x: {'y': x['input_ids'][:, 1:] * [0, 1] + [0.5, 0]}")
    uses = """
tokenizer = lambda sentence: {"input_ids": [len(word) for word in sentence.split()]}

@pytest.mark.infer(model="words.py", dataset=SST2, batches=[2])
def test_text(infer):
    infer.accuracy()
"""
    suite.test("\n".join([*examples("docs/datasets.md"), uses]))
    assert [row["metrics"]["top1"] for row in suite.run().results] == [1, 1]


def test_the_examples_of_metrics(suite):
    classifier(suite.path / "topics.onnx")
    colours(suite.path / "topics.npz")
    suite.write("detector.py", "load = lambda case: case.precision and (lambda x: {'rows': x['input']})")
    topics, *detectors = examples("docs/metrics.md")
    suite.test(f"pytestmark = pytest.mark.infer(model='topics.onnx', dataset='topics.npz')\n{topics}")
    photos = """
photos = Dataset.from_samples(
    [([[0.1, 0.2, 0.5, 0.8, 0.9, 7]], {"boxes": [[10, 10, 50, 40]], "labels": [7]})],
    preprocess=lambda rows: (np.float32(rows), {"size": (100, 50)}),
)
pytestmark = pytest.mark.infer(model="detector.py", dataset=photos)
"""
    suite.test("\n".join([photos, *detectors]), "test_detector.py")
    suite.run().assert_outcomes(passed=3)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_lead_to_a_file_and_a_heading(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        file = page.parent / target if target else page
        assert file.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_reference_has_every_setting():
    reference = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    assert [each.flag for each in settings.SETTINGS if not re.search(rf"`{each.flag}[=`]", reference)] == []


@pytest.mark.full_tier
def test_the_quickstart(suite, quick_commands, monkeypatch):
    """.ci/install follows it with its first step, which installs, and with the default durations."""
    for folder in (Path(sys.executable).parent, quick_commands):
        monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
    leases = suite.path.parent / "quickstart-leases"
    monkeypatch.setenv("PYTEST_ADDOPTS", f"-p infer -o infer_lease_dir={leases} -o infer_duration=0.2")
    quickstart.follow(suite.path, install=False)


def test_the_index_has_every_page():
    index = (ROOT / "docs/README.md").read_text(encoding="utf-8")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"({page.name})" not in index] == ["README.md"]
