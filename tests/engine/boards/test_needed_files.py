"""Which files go to a board with a `.py` model."""

from pytest_infer.engine.boards import needed_files


def test_only_the_files_that_a_model_names_travel(tmp_path):
    for name in (
        "data/big.npy",
        "m/w/a.npy",
        "m/pkg/__init__.py",
        "m/pkg/other.py",
        "m/pkg/table.txt",
        "top.txt",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("x")
    (tmp_path / "m/pkg/used.py").write_text("from . import deep")
    (tmp_path / "m/pkg/deep.py").write_text("TABLE = 'table.txt'")
    (tmp_path / "m/net.py").write_text(
        "import os, pkg.used\nNAMES = ['w', '.', '..', '', '/etc', 'top.txt', '\\0']"
    )
    found = needed_files.of_model(tmp_path / "m/net.py", tmp_path, [tmp_path])
    expected = "m/net.py m/pkg/__init__.py m/pkg/deep.py m/pkg/table.txt m/pkg/used.py m/w/a.npy top.txt"
    assert [str(path.relative_to(tmp_path)) for path in found] == expected.split()


def test_patterns_and_imports_by_name_are_followed_and_keys_are_not(tmp_path):
    for name in ("data/big.npy", "a/w/one.txt", "a/b/x.cfg", "a/b/helper.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("x")
    code = "here.glob('*.cfg'), import_module('helper'), here.parent / 'w', inputs['data'], {'data': 1}"
    (tmp_path / "a/b/net.py").write_text(code)
    found = needed_files.of_model(tmp_path / "a/b/net.py", tmp_path, [])
    assert [path.name for path in found] == ["helper.py", "net.py", "x.cfg", "one.txt"]
