"""Whatever happens to a user's file, it is read or explained. FUZZ_EXAMPLES=5000 searches for longer."""

import contextlib
import io
import json
import os
from pathlib import Path

import numpy as np
import onnx
import onnx_models
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from pytest_infer.comparison.folder import update
from pytest_infer.datasets.dataset import Dataset
from pytest_infer.datasets.samples import SampleStore
from pytest_infer.errors import InputError
from pytest_infer.models.onnx.outline import read_outline
from pytest_infer.reports.terminal import changes, footnotes, table
from pytest_infer.results import results_file
from pytest_infer.results.run import Run
from pytest_infer.settings import SETTINGS

fuzz = settings(derandomize=True, deadline=None, max_examples=int(os.environ.get("FUZZ_EXAMPLES", "60")))

WORDS = [
    *',;|\t"\n\r #.-e/\\[]{}:%~=\0\xa0\ufeff\u2212\u0663\xb2\x85',
    *("", "label", "LABEL", "a.png", "..", "1,234", "1e999", "9" * 400, "nan", "null", "true", "sep=;\n"),
]
PIECES = st.sampled_from([word.encode() for word in WORDS]) | st.binary(min_size=1, max_size=4)
EDITS = st.lists(st.tuples(st.integers(0, 9999), st.integers(0, 3), PIECES), min_size=1, max_size=4)
VALUES = st.recursive(
    st.sampled_from([None, True, 0, -1, 1, 0.5, 1e308, 10**400, "", "x", "\ud800", "passed"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["", "qps"]), inner),
    max_leaves=3,
)
RESULT = {
    **{"id": "t.py::t[b1]", "outcome": "passed", "model": "m", "backend": "cpu", "batch": 1, "options": {}},
    "metrics": {"top1": 0.5, "qps": 10.0, "p99_ms": 2.0, "calls": 9, "cpu_wait": 0.1},
    "better": {"top1": "higher"},
    "timed_on": {"": "1x4"},
    "scored_on": {"top1": {"dataset": "ab", "samples": 2}},
    "checks": [{"metric": "qps", "kind": "paired", "verdict": "ok", "change": 0.1, "low": 0, "high": 0.2}],
    "notes": ["a note"],
}


def edited(content, edits, *, keep_length=False):
    for place, cut, piece in edits:
        at = place % (len(content) + 1)
        content = content[:at] + piece + content[at + (len(piece) if keep_length else cut) :]
    return content


def saved(save):
    file = io.BytesIO()
    save(file)
    return file.getvalue()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("damaged")
    for name in "a.png", "b c.png", "é.png":
        Image.new("RGB", (2, 2)).save(folder / name)
    return folder


def read_or_explain(dataset, path, content):
    path.write_bytes(content)
    with contextlib.closing(SampleStore(path.parent / ".scratch")) as store:
        try:
            samples = store.open(dataset)
            indices = samples.subset(None)
            assert sum(batch.count for batch in samples.batches(indices, 1)) == len(samples)
            assert samples.fingerprint(indices)
        except InputError as error:
            return str(error)
    return None


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'Title\nx,text,label\n1.5,"a, b",0\n2,c,1\n'),
        ("a.csv", "x;y;label\n1,5;1.200,5;cat\n2;3;dog\n"),
        ("a.tsv", 'x\ttext\tlabel\n1\t"a\t0\n2\tb\t1\n'),
        ("a.jsonl", '{"x": [1, 2], "y": 3, "label": 0}\n{"x": [3, 4], "y": 0.5, "label": 1}\n'),
        ("a.txt", "a.png 1\nb c.png 2\né.png 3\n"),
        ("a.txt", "file,label,note\na.png,cat,x\nb c.png,dog,y\n"),
    ],
)
@fuzz
@given(edits=EDITS)
def test_tables_and_label_lists(folder, name, text, edits):
    path = folder / name
    dataset = Dataset.from_images(path) if name == "a.txt" else Dataset.from_table(path)
    problem = read_or_explain(dataset, path, edited(text.encode(), edits))
    assert problem is None or name in problem


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@fuzz
@given(edits=EDITS)
@pytest.mark.filterwarnings("ignore")
def test_npz(folder, save, edits):
    content = saved(lambda file: save(file, x=np.ones((3, 2), "f4"), labels=np.arange(3)))
    path = folder / "a.npz"
    problem = read_or_explain(Dataset.from_npz(path), path, edited(content, edits, keep_length=True))
    assert problem is None or "a.npz" in problem


@fuzz
@given(edits=EDITS)
def test_onnx(folder, edits):
    path = onnx_models.mlp(folder / "a.onnx", width=1, hidden=1, classes=1)
    whole = path.read_bytes()
    path.write_bytes(content := edited(whole, edits, keep_length=True))
    if (outline := read_outline(path)) is None:
        assert content != whole
        return
    # An outline skips most of a file, so it may read one that onnx refuses. It never misses an operator.
    with contextlib.suppress(DecodeError):
        nodes = onnx.load_from_string(content).graph.node
        assert {node.op_type for node in nodes if node.op_type} <= outline.operators


@fuzz
@given(words=st.lists(st.sampled_from([*WORDS, "0", "4", "s", "a="]), max_size=4))
def test_settings(words):
    text = "".join(words)
    for setting in SETTINGS:
        with contextlib.suppress(InputError):
            value = setting.read([text] if setting.form == "repeated" else text, setting.ini_key, Path("/"))
            assert json.dumps(value, default=str, allow_nan=False)


def places(value):
    """Each list or dict inside a value, with each of its keys."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


@fuzz
@given(data=st.data(), value=VALUES)
def test_results(data, value):
    document = json.loads(json.dumps({"schema": 1, "machine": {"cpu": "x"}, "results": [RESULT]}))
    parent, key = data.draw(st.sampled_from(list(places(document))))
    parent[key] = value
    with contextlib.suppress(InputError):
        results = results_file.parse(json.dumps(document), Path("r.json")).results
        lines = (
            table.render(Run(results), 80)
            + changes.render(Run(results), 80)
            + footnotes.render(Run(results), 80)
        )
        assert "\n".join(lines).encode() or not results
        again = results_file.render(Run([update.carried(result) for result in results], {}))
        assert len(json.loads(again)["results"]) == len(results)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_results_read_the_same_however_they_were_saved(encoding):
    text = json.dumps({"schema": 1, "results": [RESULT | {"model": "é"}]}, indent=2, ensure_ascii=False)
    again = results_file.parse(text.replace("\n", "\r\n").encode(encoding), Path("r.json")).results
    assert again == results_file.parse(text, Path("r.json")).results


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"schema": 1, "results": [], "results": []}', "'results' comes twice"),
        (b'{"schema": 1, "results": ' + b"[" * 32 + b"]" * 32 + b"}", "more than 32 deep"),
        (b'{"schema": 1, "results": [{"id": "a", "outcome": "Passed"}]}', "wrong 'outcome'"),
        (b'{"schema": 1, "results": [{}]}', "wrong 'id'"),
        (b'{"schema": 1, "results": [{"id": "a", "batch": 0}]}', "wrong 'batch'"),
        (b'{"schema": 1, "results": [{"id": "a", "metrics": {"a": true}}]}', "wrong 'metrics'"),
        (b'{"schema": 1, "results": [{"id": "a", "layers": [{"name": "a"}]}]}', "wrong 'layers'"),
        (
            b'{"schema": 1, "results": [{"id": "a", "model_sha256": "%s\\n"}]}' % (b"0" * 64),
            "wrong 'model_sha256'",
        ),
        (b'{"schema": 1, "results": [{"id": "a", "batch": 1%s}]}' % (b"0" * 400), "not a finite number"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_results_file_is_refused_with_its_cause(content, message):
    with pytest.raises(InputError, match=message):
        results_file.parse(content, Path("r.json"))


def test_a_huge_results_file_is_refused_unread(tmp_path):
    with (tmp_path / "r.json").open("wb") as file:
        file.truncate(10**9 + 1)
    with pytest.raises(InputError, match="over 1 GB"):
        results_file.read(tmp_path / "r.json")


def test_a_results_file_keeps_its_ints_and_may_hold_unknown_fields():
    row = {"id": "a\udcff", "metrics": {"samples": 3, "top1": 1.0}, "from_a_later_release": [1]}
    (result,) = results_file.parse(json.dumps({"schema": 1, "results": [row]}), Path("r.json")).results
    assert (result.id, repr(result.metrics)) == ("a\udcff", "{'samples': 3, 'top1': 1.0}")
