"""The other side's files under DVC, with the real program and a remote in a folder."""

import hashlib
import shutil
import subprocess

import pytest
from prerequisites import absent
from pull_requests import classifier, one_hot
from repository import Repository, git

from pytest_infer.comparison.revision import checkout, dvc_project
from pytest_infer.comparison.revision.dvc import Pointers
from pytest_infer.errors import InputError


@pytest.fixture
def dvc(tmp_path, monkeypatch):
    if not shutil.which("dvc"):
        absent("needs the program dvc")
    monkeypatch.setenv("DVC_NO_ANALYTICS", "1")
    monkeypatch.setenv("DVC_SITE_CACHE_DIR", str(tmp_path / "site"))
    monkeypatch.setenv("DVC_GLOBAL_CONFIG_DIR", str(tmp_path / "global"))
    put(tmp_path, {"global/config": "[core]\ncheck_update = false\n"})
    return lambda folder, *arguments: subprocess.run(["dvc", "--quiet", *arguments], cwd=folder, check=True)


@pytest.fixture
def tree(tmp_path):
    (folder := tmp_path / "tree").mkdir()
    git(folder, "init", "--quiet")
    return folder


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())


def md5(text):
    return hashlib.md5(text.encode()).hexdigest()


def pointer(path, text):
    return f"outs:\n- md5: {md5(text)}\n  hash: md5\n  path: {path}\n"


def stored(text, cache=".dvc/cache/files/md5"):
    return f"{cache}/{md5(text)[:2]}/{md5(text)[2:]}"


def base_of(tree):
    """Commits the work tree, and gives a function that reads that commit's pointers afresh."""
    git(tree, "add", "--all")
    git(tree, "commit", "--quiet", "--message=Base")
    commit = git(tree, "rev-parse", "HEAD").strip()
    checkout.write(tree, commit, tree.parent / "other")
    return lambda: Pointers(tree, tree.parent / "other", commit)


def contents(folder):
    return {str(each.relative_to(folder)): each.is_file() and each.read_bytes() for each in folder.rglob("*")}


@pytest.mark.full_tier
def test_files_and_folders_come_from_the_cache_and_then_from_the_remote(dvc, tree, tmp_path):
    project, got = tree / "ml", tmp_path / "got"
    put(project, {"w.bin": "old", "net/a": "a", "net/deep/é": "b", "net/deep.x": "c"})
    dvc(project, "init", "--subdir")
    dvc(project, "remote", "add", "--local", "--default", "store", "../../remote")
    dvc(project, "add", "w.bin", "net")
    dvc(project, "push")
    base, net = base_of(tree), contents(project / "net")
    names = ["ml/w.bin", "ml/net", "ml/net/a", "ml/net/deep/é"]
    assert [base().output_of(name) for name in (*names, "ml/w")] == ["ml/w.bin", *["ml/net"] * 3, None]
    (project / ".dvc/cache").rename(tmp_path / "aside")
    assert all(map(base().is_same, names))
    put(project, {"w.bin": "new", "net/a": "changed"})
    assert not any(map(base().is_same, names))

    before = contents(tree)
    base().fetch("ml/net", got / "pulled")
    assert contents(got / "pulled") == net
    assert contents(tree) == before

    (tmp_path / "aside").rename(project / ".dvc/cache")
    shutil.rmtree(tmp_path / "remote")
    assert [name for name in names if base().is_same(name)] == ["ml/net/deep/é"]
    base().fetch("ml/net", got / "net")
    base().fetch("ml/w.bin", got / "w")
    assert (contents(got / "net"), (got / "w").read_text()) == (net, "old")
    assert sorted(each.name for each in got.iterdir()) == ["net", "pulled", "w"]


@pytest.mark.full_tier
@pytest.mark.parametrize(
    ("remote", "message"),
    [({}, r"(?s)cannot fetch w of commit.*dvc push.*DVC says: \S"), ({"old": "rot"}, "copy is damaged")],
)
def test_a_remote_without_the_right_file_leaves_nothing_behind(dvc, tree, tmp_path, remote, message):
    put(tree, {".dvc/config": "[core]\nremote = r\n['remote \"r\"']\nurl = ../../remote\n"})
    put(tree, {"w.dvc": pointer("w", "old")})
    put(tmp_path / "remote", {stored(name, "files/md5"): text for name, text in remote.items()})
    # DVC itself checks only the files that are writable.
    for name in remote:
        (tmp_path / "remote" / stored(name, "files/md5")).chmod(0o444)
    with pytest.raises(InputError, match=message):
        base_of(tree)().fetch("w", tmp_path / "got/w")
    assert not contents(tmp_path / "got")


@pytest.mark.full_tier
def test_the_old_remote_serves_a_dvc_2_file_when_the_cache_is_damaged(dvc, tree, tmp_path):
    settings = "[core]\n    remote = r\n['remote \"r\"']\n    url = ../../{}\n"
    put(tree, {".dvc/config": settings.format("old"), "w.dvc": f"outs:\n- md5: {md5('w')}\n  path: w\n"})
    base = base_of(tree)
    put(tree, {".dvc/config": settings.format("new"), stored("w", ".dvc/cache"): "rot"})
    put(tmp_path, {stored("w", "old"): "w"})
    base().fetch("w", tmp_path / "w")
    assert (tmp_path / "w").read_text() == "w"


def test_a_pipeline_names_outputs_from_the_folder_of_each_stage(tree):
    outs = f"{{outs: [{{path: w, hash: md5, md5: {md5('w')}}}, {{path: score, hash: md5, md5: {md5('1')}}}]}}"
    lock = f"schema: '2.0'\nstages:\n  train@0: {outs}\n"
    plan = "stages:\n  train: {foreach: [0], do: {wdir: out}}\n"
    put(tree, {".dvc/config": "", "p/dvc.lock": lock, "p/dvc.yaml": plan, "p/out/score": "1"})
    base = base_of(tree)
    assert base().absent() == ["p/out/w"]
    put(tree, {"p/out/w": "w"})
    assert (base().absent(), base().is_same("p/out/w"), base().output_of("p/out/score")) == ([], True, None)


@pytest.mark.parametrize(("version", "same"), [("", True), ("  hash: md5\n", False)])
def test_only_dvc_2_ignores_windows_line_ends(tree, version, same):
    put(tree, {".dvc/config": "", "w.dvc": "outs:\n- path: w\n  md5: " + md5("a\n") + "\n" + version})
    base = base_of(tree)
    put(tree, {"w": "a\r\n"})
    assert base().is_same("w") == same


def test_dvc_is_needed_only_for_what_its_cache_lacks(tree, tmp_path, monkeypatch):
    put(tree, {".dvc/config": "", "a.dvc": pointer("a", "a"), "b.dvc": pointer("b", "b")})
    base = base_of(tree)
    put(tree, {".dvc/config.local": "[cache]\n    dir = ../../far\n", stored("a", "../far/files/md5"): "a"})
    monkeypatch.setattr(shutil, "which", lambda name: None)
    monkeypatch.setattr(dvc_project, "find_spec", lambda name: None)
    base().fetch("a", tmp_path / "a")
    assert (tmp_path / "a").read_text() == "a"
    with pytest.raises(InputError, match=r"fetch b of commit.*not installed.*pip install"):
        base().fetch("b", tmp_path / "b")


@pytest.mark.parametrize("text", ["<<<<<<< HEAD\nouts: [", "outs: 3", "- a"])
def test_a_broken_pointer_is_named(tree, text):
    put(tree, {".dvc/config": "", "w.dvc": text})
    with pytest.raises(InputError, match=r"w\.dvc of commit .* is not a valid DVC file"):
        base_of(tree)().absent()


@pytest.mark.full_tier
def test_a_change_of_code_is_green_and_worse_weights_are_red_with_no_setting(dvc, suite, tmp_path):
    project, top1 = Repository(suite), ("top1", "stored")
    marker = "@pytest.mark.infer(model='../net.onnx', dataset='samples.npz')"
    suite.test(f"{marker}\ndef test_net(infer):\n    infer.accuracy()", "project/tests/test_net.py")
    one_hot(project.path / "tests/samples.npz")
    dvc(project.path, "init")
    dvc(project.path, "remote", "add", "--default", "store", tmp_path / "remote")

    def publish(ruined):
        classifier(project.path / "net.onnx", ruined=ruined)
        dvc(project.path, "add", "net.onnx")
        dvc(project.path, "push")
        # A CI runner has no earlier weights in DVC's cache.
        shutil.rmtree(project.path / ".dvc/cache")

    publish(ruined=False)
    project.branch()
    project.edit("tests/test_net.py", "infer.accuracy()", "print(infer.accuracy())")
    run = project.run()
    assert (run.ret, run.checks[top1]) == (0, "ok")

    publish(ruined=True)
    project.commit()
    weights = (project.path / "net.onnx").read_bytes()
    run = project.run()
    assert (run.ret, run.checks[top1]) == (1, "regressed")
    assert (project.path / "net.onnx").read_bytes() == weights
