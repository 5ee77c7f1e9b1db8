from pathlib import Path

import pytest

from pytest_infer.errors import InputError
from pytest_infer.hooks.options import read_sources
from pytest_infer.settings import SETTINGS, Sources, assignments

BY_NAME = {setting.name: setting for setting in SETTINGS}


def read(name, value):
    return BY_NAME[name].read(value, BY_NAME[name].flag, Path("/base"))


@pytest.mark.parametrize(
    ("name", "value", "parsed"),
    [
        ("batches", "4, 8,16,4", (4, 8, 16)),
        ("batches", range(1, 3), (1, 2)),
        ("batches", 8, (8,)),
        ("backend", "CPU,my.module:Class", ("cpu", "my.module:Class")),
        ("duration", "2.5s", 2.5),
        ("strict", "No", False),
        ("baseline", "~no such user", Path("/base/~no such user")),
        ("option", ["a=1", "b=true", "c=x=y", "d=007"], {"a": 1, "b": True, "c": "x=y", "d": "007"}),
        ("report", ["a.json", "/b.json"], (Path("/base/a.json"), Path("/b.json"))),
    ],
)
def test_values_are_read_as_people_write_them(name, value, parsed):
    assert read(name, value) == parsed


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("batches", value) for value in ("", "0", "-1", "4.5", "four", [True], [])),
        *(("duration", value) for value in ("nan", "inf", "-1", "1,000")),
        ("timeout", "0"),
        ("strict", "maybe"),
        ("option", ["novalue"]),
        ("target", " "),
    ],
)
def test_a_wrong_value_is_refused_by_name(name, value):
    with pytest.raises(InputError, match=f"^--infer-{name} cannot be"):
        read(name, value)


def test_a_timeout_leaves_builds_their_own_limit():
    assert Sources({"timeout_s": 5}, {}).resolve().build_timeout_s == 8 * 3600


def test_options_merge_key_by_key():
    sources = Sources({"options": {"a": "flag"}}, {"options": dict.fromkeys("abc", "ini")})
    merged = sources.resolve({"options": dict.fromkeys("ab", "marker")}).options
    assert merged == {"a": "flag", "b": "marker", "c": "ini"}


def test_a_flag_beats_a_marker_which_beats_the_ini_file(suite, workers):
    suite.write("pytest.ini", "[pytest]\ninfer_batches = 2\ninfer_precisions = fp16\ninfer_target = ini\n")
    suite.test("""
        @pytest.mark.infer(model="m.onnx")
        def test_ini(infer): pass

        @pytest.mark.infer(model="m.onnx", batches=[3], precisions=["int8"])
        def test_marker(infer): pass
    """)
    run = suite.run(workers, "--infer-batches=5", "--infer-target=flag")
    assert {name: row["target"] for name, row in run.rows.items()} == {
        "test_ini[cpu-fp16-b5]": "flag",
        "test_marker[cpu-int8-b5]": "flag",
    }


INI = """
infer_batches = 4,8
infer_strict = true
infer_duration = 0.5
infer_threads = 2
infer_report = out/r.json
infer_option =
    a=1
    b=two words
"""
TOML = """
infer_batches = [4, 8]
infer_strict = true
infer_duration = 0.5
infer_threads = 2
infer_report = "out/r.json"
infer_option = ["a=1", "b=two words"]
"""
native = pytest.mark.skipif(pytest.version_tuple < (9,), reason="native TOML came with pytest 9")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        pytest.param("pytest.ini", "[pytest]" + INI, id="ini"),
        pytest.param("pyproject.toml", "[tool.pytest.ini_options]" + TOML, id="ini_options"),
        pytest.param("pyproject.toml", "[tool.pytest]" + TOML, id="native", marks=native),
        pytest.param("pytest.toml", "[pytest]" + TOML, id="pytest.toml", marks=native),
    ],
)
@pytest.mark.filterwarnings("error")
def test_every_kind_of_ini_file_gives_the_same_settings(suite, monkeypatch, name, text):
    suite.write(name, text)
    monkeypatch.chdir(suite.pytester.mkdir("below"))
    settings = read_sources(suite.pytester.parseconfig("-p", "infer")).resolve()
    assert (settings.batches, settings.strict, settings.duration_s) == ((4, 8), True, 0.5)
    assert (settings.threads, settings.options) == (2, {"a": 1, "b": "two words"})
    assert settings.reports == (suite.path / "out/r.json",)


@native
@pytest.mark.parametrize("line", ["infer_batches = [0]", "infer_option = [1]", "infer_option = 1"])
def test_a_wrong_native_value_names_its_key(suite, line):
    suite.write("pyproject.toml", f"[tool.pytest]\n{line}\n")
    with pytest.raises(InputError, match=f"^{line.split()[0]} cannot be"):
        read_sources(suite.pytester.parseconfig("-p", "infer"))


def test_quotes_in_an_ini_file_are_no_part_of_a_value(suite):
    suite.write(
        "pytest.ini", "[pytest]\ninfer_target = 'ci'\ninfer_duration = \"0.5\"\ninfer_report = 'a.json'"
    )
    settings = read_sources(suite.pytester.parseconfig("-p", "infer")).resolve()
    assert (settings.target, settings.duration_s) == ("ci", 0.5)
    assert settings.reports == (suite.path / "a.json",)


def test_an_option_is_a_number_only_if_it_would_be_written_the_same():
    given = ["version=1.10", "scale=1.5", "cores=4", "id=007", "small=0.00001", "fast=TRUE"]
    assert list(assignments(given).values()) == ["1.10", 1.5, 4, "007", 0.00001, True]
