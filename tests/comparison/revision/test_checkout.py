"""The other side's files, and what a cached result depends on."""

import hashlib
import os
import shutil
import subprocess
import sys

import pytest
from prerequisites import absent
from repository import Repository, git

from pytest_infer.comparison.revision import checkout
from pytest_infer.errors import InputError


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
    assert checkout.changed_files(tree, commit, tmp_path / "other") == []


@pytest.fixture
def runner(tree, tmp_path, monkeypatch):
    """A clone as GitLab makes it, with only the head's LFS files, and the commit before that head."""
    if not shutil.which("git-lfs"):
        absent("needs git-lfs")
    monkeypatch.setenv("GIT_LFS_SKIP_SMUDGE", "1")
    git(tree, "lfs", "install", "--local")
    git(tree, "lfs", "track", "*.bin")
    put(tree, **{"a, [1].bin": "old", "same.bin": "same", "film.bin": "film", "x__gone.bin": "gone"})
    commit = committed(tree)
    put(tree, **{"a, [1].bin": "new"})
    (tree / "x/gone.bin").unlink()
    committed(tree)
    git(tmp_path, "clone", "--quiet", tree.as_uri(), clone := tmp_path / "clone")
    git(clone, "lfs", "install", "--local")
    git(clone, "lfs", "pull", "--exclude=film.bin")
    return clone, commit


def test_lfs_files_that_the_runner_lacks_are_fetched_unless_it_does_without_them(runner, tmp_path):
    clone, commit = runner
    git(clone, "config", "lfs.fetchexclude", "*")
    checkout.write(clone, commit, other := tmp_path / "other")
    texts = [(other / name).read_text()[:7] for name in ("a, [1].bin", "same.bin", "x/gone.bin", "film.bin")]
    assert texts == ["old", "same", "gone", "version"]
    os.utime(clone / "same.bin", (1, 1))
    assert checkout.changed_files(clone, commit, other) == ["a, [1].bin", "x/gone.bin"]
    assert checkout.left_out(clone) == ["film.bin"]
    git(clone, "lfs", "pull", "--exclude=")
    assert checkout.left_out(clone) == []


def test_an_lfs_file_that_cannot_be_fetched_is_named_with_the_fix(runner, tree, tmp_path, monkeypatch):
    clone, commit = runner
    shutil.rmtree(tree / ".git/lfs/objects")
    with pytest.raises(InputError, match=rf"(?s)1\].bin and 1 more.*lfs fetch origin {commit}.*git says"):
        checkout.write(clone, commit, tmp_path / "first")
    head = git(clone, "rev-parse", "HEAD").strip()
    (programs := tmp_path / "bin").mkdir()
    (programs / "git").symlink_to(shutil.which("git"))
    monkeypatch.setenv("PATH", str(programs))
    with pytest.raises(InputError, match="git-lfs is not installed"):
        checkout.write(clone, commit, tmp_path / "second")
    checkout.write(clone, head, tmp_path / "third")
    assert (tmp_path / "third/same.bin").read_text() == "same"


@pytest.mark.parametrize(
    ("own", "default"),
    [(("sha1", "files"), ("sha256", "reftable")), (("sha256", "reftable"), ("sha1", "files"))],
)
def test_the_formats_of_the_repository_need_not_be_gits_defaults(tmp_path, monkeypatch, own, default):
    def set_defaults(objects, refs):
        # Releases before 2.45 have no reftable, and ignore the second variable.
        monkeypatch.setenv("GIT_DEFAULT_HASH", objects)
        monkeypatch.setenv("GIT_DEFAULT_REF_FORMAT", refs)

    set_defaults(*own)
    git(tmp_path, "init", "--quiet", tree := tmp_path / "tree")
    put(tree, a="old", b="same")
    commit = committed(tree)
    put(tree, a="new", b="same")
    set_defaults(*default)
    checkout.write(tree, commit, other := tmp_path / "other")
    assert (git(other, "rev-parse", "HEAD").strip(), git(other, "status", "--short")) == (commit, "")
    assert checkout.changed_files(tree, commit, other) == ["a"]


@pytest.mark.parametrize(("without", "fetches"), [("blob:none", 1), ("tree:0", 2)])
def test_a_sparse_partial_clone_fetches_its_missing_files_together(tree, tmp_path, without, fetches):
    put(tree, ml__net="net", **{f"web__{page}__index": str(page) for page in range(8)})
    commit = committed(tree)
    put(tree, web__0__index="changed")
    committed(tree)
    git(tree, "config", "uploadpack.allowFilter", "true")
    git(
        tmp_path,
        "clone",
        "--quiet",
        f"--filter={without}",
        "--sparse",
        tree.as_uri(),
        clone := tmp_path / "c",
    )
    git(clone, "sparse-checkout", "set", "--sparse-index", "ml")
    tree.rename(away := tmp_path / "away")
    with pytest.raises(InputError, match="partial clone lacks"):
        checkout.write(clone, commit, tmp_path / "offline")
    away.rename(tree)
    before = set(clone.glob(".git/objects/pack/*.pack"))
    checkout.write(clone, commit, other := tmp_path / "other")
    assert (other / "web/7/index").read_text() == "7"
    assert checkout.changed_files(clone, commit, other) == ["web/0/index"]
    assert len(set(clone.glob(".git/objects/pack/*.pack")) - before) == fetches


@pytest.mark.full_tier
def test_a_cache_that_fills_during_the_checkout_is_named(suite, monkeypatch):
    monkeypatch.delenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", raising=False)
    project = Repository(suite)
    (project.path / "large").write_bytes(os.urandom(3 << 20))
    project.branch()
    (small := suite.path / "small").mkdir()
    script = 'mount -t tmpfs -o size=1m tmpfs "$0" && exec "$@"'
    on_small_disk = ["unshare", "-rm", "sh", "-c", script, small]
    if (
        not shutil.which("unshare")
        or subprocess.run([*on_small_disk, "true"], capture_output=True).returncode
    ):
        pytest.skip("needs a mount namespace for a small disk")
    command = [sys.executable, "-m", "pytest", "--infer-against=main", f"--infer-cache={small}/cache"]
    done = subprocess.run([*on_small_disk, *command], cwd=project.path, capture_output=True, text=True)
    said = done.stdout + done.stderr
    assert f"Cannot write to the cache {small}/cache: No space left on device" in said
    assert (done.returncode != 0, "lfs" in said.lower(), "Traceback" in said) == (True, False, False)


@pytest.mark.parametrize("mark", ["--assume-unchanged", "--skip-worktree", "--no-assume-unchanged"])
def test_changed_files_go_by_content_whatever_git_was_told(tree, tmp_path, mark):
    names = ["edited", "deleted", "touched", "-odd\nname", "now_link"]
    put(tree, **dict.fromkeys([*names, "undone", "forgotten"], "old"))
    for link in ("link", "moved_link"):
        (tree / link).symlink_to("./touched")
    checkout.write(tree, commit := committed(tree), other := tmp_path / "other")
    put(tree, undone="new", added="new")
    committed(tree)
    git(tree, "rm", "--quiet", "--cached", "forgotten")
    git(tree, "update-index", mark, "--", *names, "link", "moved_link")
    put(tree, edited="new", touched="old", undone="old", untracked="new", **{"-odd\nname": "new"})
    for name in ("deleted", "now_link", "moved_link"):
        (tree / name).unlink()
    for link in ("now_link", "moved_link"):
        (tree / link).symlink_to("undone")
    put(other, edited="new", touched="written by a test")
    index = (tree / ".git/index").read_bytes()
    expected = ["-odd\nname", "added", "deleted", "edited", "moved_link", "now_link"]
    assert checkout.changed_files(tree, commit, other) == expected
    assert (tree / ".git/index").read_bytes() == index


def test_converted_line_ends_are_no_change(tree, tmp_path):
    put(tree, _dot_gitattributes="*.txt text eol=crlf\n", a_dot_txt="a\r\n")
    checkout.write(tree, commit := committed(tree), tmp_path / "other")
    os.utime(tree / "a.txt", (1, 1))
    assert checkout.changed_files(tree, commit, tmp_path / "other") == []


def test_changed_files_of_submodules_are_named(tree, tmp_path):
    git(tmp_path, "init", "--quiet", library := tmp_path / "library")
    put(library, a="old", b="old")
    committed(library)
    for name in ("kept", "removed"):
        git(tree, "submodule", "add", "--quiet", library, name)
    checkout.write(tree, commit := committed(tree), other := tmp_path / "other")
    assert checkout.changed_files(tree, commit, other) == []
    git(tree / "kept", "update-index", "--assume-unchanged", "a")
    put(tree, kept__a="new")
    git(tree, "rm", "--quiet", "removed")
    git(tree, "submodule", "add", "--quiet", library, "added")
    expected = [".gitmodules", "added", "added/a", "added/b", "kept/a", "removed", "removed/a", "removed/b"]
    assert checkout.changed_files(tree, commit, other) == expected
    checkout.write(tree, commit, tmp_path / "again")
    assert (tmp_path / "again/removed/a").read_text() == "old"
    git(tree, "submodule", "deinit", "--quiet", "--force", "kept")
    assert checkout.left_out(tree) == ["kept"]
