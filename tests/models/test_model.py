import dataclasses
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx_models
import pytest
from build_job import case
from onnx import helper, numpy_helper
from prerequisites import absent, import_required, require_downloads

from pytest_infer.backends.onnxruntime.cpu import CpuBackend
from pytest_infer.errors import InputError
from pytest_infer.models import model_files
from pytest_infer.models.hub import HubFile
from pytest_infer.models.model import PRECISIONS, Model, as_model
from pytest_infer.models.model_files import files_of, locate, sha256_of
from pytest_infer.models.onnx.outline import read_outline


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("models/resnet50.onnx", "resnet50"),
        ("hf://owner/bert/onnx/model.onnx", "bert"),
        ("hf://owner/bert@v2/onnx/model_quantized.onnx", "bert_quantized"),
        ("hf://owner/zoo/resnet.onnx", "resnet"),
    ],
)
def test_default_name(path, name):
    assert Model(path).name == name


def test_model_is_a_frozen_value():
    model = Model("a.onnx", batches=[4, np.int64(8), 4], shapes={"x": [3, 2]})
    assert (model.path, model.batches, model.shapes) == (Path("a.onnx"), (4, 8), {"x": (3, 2)})
    assert len({model, Model("a.onnx", batches=(4, 8), shapes={"x": (3, 2)})}) == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        model.name = "b"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"path": None}, "needs a path"),
        ({"path": "https://example.invalid/a.onnx"}, "is a URL"),
        ({"path": "hf://owner"}, "does not name a model"),
        ({"path": Path("hf://owner/repo/a.onnx")}, "as a string"),
        ({"name": ""}, "name must be"),
        ({"batches": []}, "nothing would run"),
        ({"batches": [0]}, "above 0"),
        ({"batches": "4,8"}, "whole numbers"),
        ({"variants": ["int8"]}, "must be a dict"),
        ({"variants": {"int8": 3}}, "int8 variant needs a path"),
        ({"variants": {"in8": "q.onnx"}}, "'in8', which is not a precision. Did you mean 'int8'"),
        ({"variants": {"int8": "q.onnx", "INT8": "r.onnx"}}, "int8 twice"),
        ({"shapes": {"x": (-1, 3)}}, "shape of 'x'"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        Model(**{"path": "a.onnx", **arguments})


def test_every_precision_may_have_a_variant_in_any_letter_case():
    model = Model("a.onnx", variants={name.upper(): "q.onnx" for name in PRECISIONS})
    assert tuple(model.variants) == PRECISIONS


def test_as_model_anchors_once(tmp_path):
    given = Model("a.onnx", dataset="d.npz", variants={"int8": "q.onnx", "fp16": "hf://o/r/h.onnx"})
    model = as_model(given, tmp_path)
    assert (model.path, model.dataset) == (tmp_path / "a.onnx", "d.npz")
    assert model.variants == {"int8": tmp_path / "q.onnx", "fp16": "hf://o/r/h.onnx"}
    assert as_model(model, tmp_path / "elsewhere") == model
    assert as_model("~/a.onnx", tmp_path).path == Path.home() / "a.onnx"
    with pytest.raises(InputError, match=r"models=\["):
        as_model(["a.onnx"], tmp_path)


def test_imports_are_light():
    code = (
        "import sys, pytest_infer.models.model, pytest_infer.backends.onnxruntime.cpu;"
        "print(*{'numpy', 'onnx', 'onnxruntime', 'filelock', 'huggingface_hub'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


def test_missing_file_suggests_a_near_name(tmp_path):
    path = onnx_models.identity(tmp_path / "models" / "resnet50.onnx")
    assert locate(path) == path
    with pytest.raises(InputError, match=r"Did you mean 'resnet50\.onnx'"):
        locate(tmp_path / "models" / "resnet5.onnx")
    with pytest.raises(InputError, match="Did you mean 'models'"):
        locate(tmp_path / "model" / "resnet50.onnx")


@pytest.mark.parametrize(
    ("content", "message"),
    [("", "is empty"), ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull")],
)
def test_placeholder_files(tmp_path, content, message):
    (tmp_path / "a.onnx").write_text(content)
    with pytest.raises(InputError, match=message):
        locate(tmp_path / "a.onnx")


def _model_with_data_in_a_branch(path, location):
    weight = numpy_helper.from_array(np.ones(4, np.float32), "w")
    onnx.external_data_helper.set_external_data(weight, location)
    weight.ClearField("raw_data")
    output = onnx_models.tensor("y", [4])
    branch = helper.make_graph(
        [helper.make_node("Constant", [], ["y"], value=weight)], "branch", [], [output]
    )
    node = helper.make_node("If", ["x"], ["y"], then_branch=branch, else_branch=branch)
    return onnx_models.save(path, [node], [onnx_models.tensor("x", [], onnx.TensorProto.BOOL)], [output])


def test_external_data_of_a_nested_graph(tmp_path):
    path = _model_with_data_in_a_branch(tmp_path / "a.onnx", "./w.bin")
    with pytest.raises(InputError, match=r"external data of a\.onnx, does not exist"):
        files_of(path)
    (tmp_path / "w.bin").write_bytes(bytes(16))
    assert files_of(path) == [path, tmp_path / "w.bin"]


@pytest.mark.parametrize("location", ["../w.bin", "{folder}/w.bin", "link.bin"])
def test_external_data_stays_in_the_folder(tmp_path, location):
    path = _model_with_data_in_a_branch(tmp_path / "m" / "a.onnx", location.format(folder=tmp_path))
    (tmp_path / "w.bin").write_bytes(bytes(16))
    (tmp_path / "m" / "link.bin").symlink_to(tmp_path / "w.bin")
    with pytest.raises(InputError, match="outside"):
        files_of(path)


def test_outline_agrees_with_onnx_and_refuses_any_truncation(tmp_path):
    path = onnx_models.small_cnn(tmp_path / "a.onnx", channels=1)
    model = onnx.load(path)
    assert read_outline(path).operators == {node.op_type for node in model.graph.node}
    for size in range(model.graph.ByteSize(), -1, -1):
        os.truncate(path, size)
        assert read_outline(path) is None


def test_digest_sees_a_rewrite_that_keeps_size_and_mtime(tmp_path, monkeypatch):
    path = tmp_path / "a.py"
    for content in (b"one", b"two"):
        path.write_bytes(content)
        os.utime(path, (1, 1))
        assert sha256_of(path) == hashlib.sha256(content).hexdigest()
    monkeypatch.setattr("pytest_infer.storage.file_version._COARSEST_TIMESTAMP_NS", -(10**12))
    sha256_of(path)
    monkeypatch.setattr(model_files, "_read_sha256", None)
    assert sha256_of(path) == hashlib.sha256(b"two").hexdigest()


def test_digest_covers_external_data_but_not_the_place(tmp_path):
    path = onnx_models.with_external_data(onnx_models.mlp(tmp_path / "a" / "m.onnx"), "w.bin")
    moved = (shutil.copytree(tmp_path / "a", tmp_path / "b") / "m.onnx").rename(tmp_path / "b" / "renamed")
    assert sha256_of(moved) == sha256_of(path)
    (tmp_path / "b" / "w.bin").write_bytes(b"other weights")
    assert sha256_of(moved) != sha256_of(path)


def test_digest_of_a_folder_covers_names(tmp_path):
    (tmp_path / "a").write_text("1")
    before = sha256_of(tmp_path)
    (tmp_path / "__pycache__").mkdir()
    (tmp_path / "__pycache__" / "a.pyc").write_text("2")
    assert sha256_of(tmp_path) == before
    (tmp_path / "a").rename(tmp_path / "b")
    assert sha256_of(tmp_path) != before


@pytest.mark.parametrize("revision", ["v1.0", "refs/pr/3", "refs%2Fpr%2F3"])
def test_hub_revisions(revision):
    expected = HubFile("o/r", revision.replace("%2F", "/"), "onnx/m.onnx")
    assert HubFile.parse(f"hf://o/r@{revision}/onnx/m.onnx") == expected


def test_hub_model_with_external_data_loads(tmp_path, monkeypatch):
    client = import_required("huggingface_hub")
    source = onnx_models.with_external_data(onnx_models.mlp(tmp_path / "repo" / "onnx" / "model.onnx"))
    revisions = []

    def link_to_blob(repo, file, revision):
        revisions.append(revision)
        link = tmp_path / "snapshots" / "c0ffee" / file
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(shutil.copy(tmp_path / "repo" / file, tmp_path / f"blob{len(revisions)}"))
        return str(link)

    monkeypatch.setattr(client, "hf_hub_download", link_to_blob)
    monkeypatch.setattr(client, "cached_assets_path", lambda name: tmp_path / "assets")
    path = locate("hf://o/r@main/onnx/model.onnx")
    assert revisions == ["main", "c0ffee"]
    assert sha256_of(path) == sha256_of(source)
    x = {"x": np.ones((1, 16), np.float32)}
    got, expected = (CpuBackend().load(file, case()).run(x)["y"] for file in (path, source))
    assert got.tolist() == expected.tolist()


def test_hub_errors_name_the_cure(monkeypatch):
    client = import_required("huggingface_hub")

    def offline(*args, **kwargs):
        raise client.utils.LocalEntryNotFoundError("offline")

    monkeypatch.setattr(client, "hf_hub_download", offline)
    with pytest.raises(InputError, match=r"hf://o/r/m\.onnx: it is not in the local cache"):
        locate("hf://o/r/m.onnx")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(InputError, match="the extra `hub`"):
        locate("hf://o/r/m.onnx")


def test_real_hub_model():
    require_downloads()
    try:
        path = locate("hf://Xenova/all-MiniLM-L6-v2/onnx/model_quantized.onnx")
    except InputError as error:
        if "out of reach" not in str(error):
            raise
        absent(str(error))
    info = CpuBackend().load(path, case("int8")).info
    assert (info.precision, info.inputs[0].name, info.inputs[0].dtype) == ("int8", "input_ids", "int64")
