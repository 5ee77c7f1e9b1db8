"""The links through which the other side sees untracked files, and what a cached result depends on."""

import pytest
from repository import git

from pytest_infer.comparison.revision import checkout, dependencies, untracked


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture
def sides(tmp_path):
    tree, other = tmp_path / "work/project", tmp_path / "entry/parent/tree"
    put(tree, {".gitignore": "*.bin\nversion.py\nenv/\n/current\n", "tracked.txt": "old"})
    git(tree, "init", "--quiet")
    git(tree, "add", "--all")
    git(tree, "commit", "--quiet", "--message=Start")
    checkout.write(tree, git(tree, "rev-parse", "HEAD").strip(), other)
    return tree, other


def test_data_is_linked_and_new_code_is_not(sides):
    tree, other = sides
    names = ["new/w.bin", "new/code.py", "new/version.py", "big/a/b.bin", "env/pyvenv.cfg", "tracked.txt"]
    put(tree, dict.fromkeys(names, "new"))
    (tree / "current").symlink_to("tracked.txt")
    files = untracked.scan(tree, [])
    assert (files.entries, files.code) == (["big", "current", "new/version.py", "new/w.bin"], ["new/code.py"])
    untracked.link(files, other)
    assert [(other / name).read_text() for name in ("big/a/b.bin", "tracked.txt", "current")] == [
        *("new", "old", "old")
    ]
    assert names_in(other / "new") == ["version.py", "w.bin"]


def test_a_link_goes_when_its_file_is_deleted_or_tracked_or_gains_code(sides):
    tree, other = sides
    put(tree, dict.fromkeys(["gone.bin", "added/notes.txt", "grown/w.bin"], "new"))
    untracked.link(untracked.scan(tree, []), other)
    (tree / "gone.bin").unlink()
    git(tree, "add", "added")
    put(tree, {"grown/code.py": ""})
    untracked.link(untracked.scan(tree, []), other)
    assert names_in(other) == [".git", ".gitignore", "grown", "tracked.txt"]
    assert names_in(other / "grown") == ["w.bin"]


def test_what_the_other_side_has_made_stays_its_own(sides):
    tree, other = sides
    put(tree, {"models/a.bin": "candidate", "models/b.bin": "candidate"})
    put(other, {"models/a.bin": "own"})
    untracked.link(untracked.scan(tree, []), other)
    assert [(other / "models" / name).read_text() for name in ("a.bin", "b.bin")] == ["own", "candidate"]
    untracked.withdraw(other, "models/b.bin")
    assert (names_in(other / "models"), len(names_in(tree / "models"))) == (["a.bin"], 2)


@pytest.mark.parametrize(
    ("variables", "counts"),
    [({"MODEL_SIZE": "large"}, True), ({"CUDA_VISIBLE_DEVICES": "1"}, True), ({"GITHUB_RUN_ID": "7"}, False)],
)
def test_a_cached_result_depends_on_the_variables_that_its_code_may_read(tmp_path, variables, counts):
    put(tmp_path, {"a.py": "os.environ['MODEL_SIZE']"})
    sources = [tmp_path / "a.py"]
    assert (dependencies.digest(sources, [], variables) != dependencies.digest(sources, [], {})) == counts
