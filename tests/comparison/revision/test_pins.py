"""Which pins a change has moved."""

from importlib.metadata import PathDistribution
from pathlib import Path

import pytest

from pytest_infer.comparison.revision.packages import changes, pins
from pytest_infer.errors import InputError

UV_LOCK = """
[[package]]
name = "lib"
version = "1.0"
source = { registry = "https://wheels.example/simple" }
resolution-markers = ["python_full_version >= '3'"]
wheels = [{ url = "https://wheels.example/lib.whl", hash = "sha256:aa" }]
[[package]]
name = "lib"
version = "0.1"
source = { registry = "https://wheels.example/simple" }
resolution-markers = ["python_full_version < '3'"]
[[package]]
name = "fork"
version = "1.0"
source = { git = "https://git.example/fork?branch=main#abc" }
[[package]]
name = "project"
source = { editable = "." }
"""
POETRY_LOCK = """
[[package]]
name = "Lib"
version = "1.0"
markers = { main = 'extra == "gpu"', dev = 'python_version < "3"' }
files = [{ file = "lib.whl", hash = "sha256:aa" }]
source = { type = "legacy", url = "https://wheels.example/simple" }
[[package]]
name = "old"
version = "1.0"
markers = 'python_version < "3"'
[[package]]
name = "fork"
version = "1.0"
source = { type = "git", url = "https://git.example/fork", resolved_reference = "abc" }
"""
REQUIREMENTS = {
    "ci/requirements.txt": "--extra-index-url https://wheels.example/simple\n-r ../deps.txt # Why.\n-e .\n",
    "deps.txt": "Lib[fast]==1.0 ; python_version >= '3' \\\n  --hash=sha256:aa\n"
    "old==1 ; python_version < '3'\n"
    "fork @ git+https://git.example/fork@abc\n-c ci/requirements.txt\n",
    "notes.txt": "other==1",
}


def parse(files, encoding="utf-8"):
    read = {name: text.encode(encoding) for name, text in files.items()}.get
    return pins.parse(pins.texts(files, read), Path("/project"))


@pytest.mark.parametrize("files", [{"uv.lock": UV_LOCK}, {"app/poetry.lock": POETRY_LOCK}, REQUIREMENTS])
def test_each_format_gives_this_machines_pins_with_their_hashes_and_index(files):
    lib, fork = parse(files)
    assert (str(lib), str(fork)) == ("lib==1.0", "fork @ git+https://git.example/fork@abc")
    assert (lib.hashes, lib.options) == (("sha256:aa",), ("--extra-index-url https://wheels.example/simple",))


def test_utf16_is_read_and_a_broken_lock_is_named():
    assert list(map(str, parse({"requirements.txt": "lib==1\r\n"}, "utf-16"))) == ["lib==1"]
    with pytest.raises(InputError, match=r"uv\.lock is no valid lock file"):
        parse({"uv.lock": "<<<<<<< HEAD"})


def changed(tmp_path, base, candidate, name="lib"):
    """Version 2 is installed. A side is its requirements.txt, and then after `|` that of its manual."""
    (tmp_path / "METADATA").write_text(f"Name: {name}\nVersion: 2+cpu\n")
    files = ("space/lib/__init__.py", "space/lib/inner.py", "_lib.abi3.so", "lib.libs/z.so", "../bin/tool.py")
    (tmp_path / "RECORD").write_text("".join(f"{file},,\n" for file in files))
    for file in files[:-1]:
        (tmp_path.parent / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path.parent / file).touch()
    names = ("requirements.txt", "docs/requirements.txt")
    sides = (parse(dict(zip(names, side.split("|"), strict=False))) for side in (base, candidate))
    return changes.between(*sides, {name: PathDistribution(tmp_path)})


@pytest.mark.parametrize(
    ("base", "candidate", "expected"),
    [
        ("lib==1", "lib==2", "lib==1"),
        ("lib<2", "lib>=2", "lib<2"),
        ("lib==1", "", "lib==1"),
        ("lib==1", "lib==3", "lib==1"),
        ("lib==1|lib==2", "lib==2|lib==2", "lib==1"),
        ("lib==1", "|lib==2", "lib==1"),
        ("lib @ git+https://git.example/lib@a", "lib==2", "lib @ git+https://git.example/lib@a"),
        ("lib==2", "lib==3", "install lib==3"),
        ("lib==1", "lib==1\nother==1", None),
        ("lib==1", "|lib==1", None),
        ("lib==2|lib==0", "lib==2|lib==1", None),
        ("lib>=1", "lib==2", None),
        ("lib==2", "", None),
        ("", "lib==2", None),
        ("absent==1", "absent==2", None),
        ("pytest==1\npytest-infer==1", "", None),
    ],
)
def test_which_version_the_other_side_gets(tmp_path, base, candidate, expected):
    found = changed(tmp_path, base, candidate).values()
    assert [f"install {each.unmet}" if each.unmet else str(each.base) for each in found] == (
        [expected] if expected else []
    )
    assert all(each.modules == ["_lib", "space.lib"] for each in found)


def test_a_package_that_another_build_replaces_is_known_by_the_modules_of_that(tmp_path):
    (change,) = changed(tmp_path, "lib-gpu==1", "lib==2").values()
    assert (str(change.base), change.modules) == ("lib-gpu==1", ["_lib", "lib_gpu", "space.lib"])


def test_a_local_wheel_and_a_project_without_a_lock_have_pins():
    project = (
        '[project]\ndependencies = ["lib==1"]\n[dependency-groups]\ndev = ["tool<2", {include-group = "x"}]'
    )
    files = {
        "requirements.txt": "model @ file:///store/model-1-py3-none-any.whl\nown @ file:///project",
        "pyproject.toml": project,
        "locked/pyproject.toml": project,
        "locked/uv.lock": "",
        "broken/pyproject.toml": "[",
    }
    assert list(map(str, parse(files))) == [
        "lib==1",
        "tool<2",
        "model @ file:///store/model-1-py3-none-any.whl",
    ]
