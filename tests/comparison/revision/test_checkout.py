"""The other side's files, and what a cached result depends on."""

import hashlib
import shutil

import pytest
from prerequisites import absent
from repository import git

from pytest_infer.comparison.revision import checkout, dependencies, untracked


@pytest.fixture
def tree(tmp_path):
    (folder := tmp_path / "tree").mkdir()
    git(folder, "init", "--quiet")
    return folder


def put(folder, **files):
    for name, text in files.items():
        (path := folder / name.replace("__", "/").replace("_dot_", ".")).parent.mkdir(
            parents=True, exist_ok=True
        )
        path.write_text(text)


def committed(tree):
    git(tree, "add", "--all")
    git(tree, "commit", "--quiet", "--message=Change")
    return git(tree, "rev-parse", "HEAD").strip()


def test_lfs_files_are_those_of_the_commit(tree, tmp_path):
    if not shutil.which("git-lfs"):
        absent("needs git-lfs")
    git(tree, "lfs", "install", "--local")
    git(tree, "lfs", "track", "*.bin")
    put(tree, w_dot_bin="old")
    commit = committed(tree)
    put(tree, w_dot_bin="new")
    committed(tree)
    checkout.write(tree, commit, tmp_path / "other")
    assert (tmp_path / "other/w.bin").read_text() == "old"
    assert git(tmp_path / "other", "rev-parse", "HEAD").strip() == commit


def test_a_pointer_is_filled_from_the_work_tree_if_no_filter_is_set_up(tree, tmp_path):
    oid = hashlib.sha256(b"w").hexdigest()
    put(
        tree,
        w_dot_bin=f"version https://git-lfs.github.com/spec/v1\noid sha256:{oid}\n",
    )
    commit = committed(tree)
    put(tree, w_dot_bin="w")
    checkout.write(tree, commit, tmp_path / "other")
    assert (tmp_path / "other/w.bin").read_text() == "w"


def test_data_is_shared_and_new_code_is_not(tree, tmp_path, monkeypatch):
    put(tree, _dot_gitignore="*.bin\nversion.py\nenv/\n", tracked_dot_txt="old")
    other = tmp_path / "home/tree"
    checkout.write(tree, committed(tree), other)
    put(tree, new__w_dot_bin="w", new__code_dot_py="", new__version_dot_py="", big__b_dot_bin="b" * 9)
    put(tree, env__pyvenv_dot_cfg="", tracked_dot_txt="new")
    stamps, code = untracked.scan(tree, [])
    assert (sorted(stamps), code) == (["big/b.bin", "new/version.py", "new/w.bin"], ["new/code.py"])
    monkeypatch.setattr(untracked, "_COPY_BUDGET_BYTES", 5)
    untracked.mirror(tree, stamps, other)
    assert [(other / name).is_symlink() for name in ("big/b.bin", "new/w.bin")] == [True, False]
    put(tree, new__w_dot_bin="newer")
    (tree / "big/b.bin").unlink()
    untracked.mirror(tree, untracked.scan(tree, [])[0], other)
    assert [(other / name).read_text() for name in ("new/w.bin", "tracked.txt")] == ["newer", "old"]
    assert not (other / "big/b.bin").is_symlink()


@pytest.mark.parametrize(
    ("files", "variables", "counts"),
    [
        ({"weights/w.pt": [1, 1]}, {}, True),
        ({"labels.csv": [1, 1]}, {}, True),
        ({"texts/1.txt": [1, 1]}, {}, True),
        ({"report.html": [1, 1], "out/junit.xml": [1, 1]}, {}, False),
        ({}, {"MODEL_SIZE": "large"}, True),
        ({}, {"CUDA_VISIBLE_DEVICES": "1"}, True),
        ({}, {"GITHUB_RUN_ID": "7"}, False),
    ],
)
def test_a_cached_result_depends_on_what_its_code_may_read(tmp_path, files, variables, counts):
    put(tmp_path, a_dot_py="open('labels.csv'), Path('texts'), os.environ['MODEL_SIZE']")
    sources = [tmp_path / "a.py"]
    assert (dependencies.digest(sources, files, variables) != dependencies.digest(sources, {}, {})) == counts


@pytest.mark.parametrize(
    ("changed", "reaches"),
    [
        ("net.py", True),
        ("server.py", True),
        ("w.safetensors", True),
        ("train.py", False),
        ("README.md", False),
    ],
)
def test_only_python_that_nothing_mentions_and_prose_cannot_reach_a_model(tmp_path, changed, reaches):
    put(tmp_path, net_dot_py="subprocess.Popen(['python', 'server.py'])")
    assert dependencies.can_reach([changed], ["net.py"], tmp_path) == reaches
