"""A mistake in the set-up must not switch a check off. These tests only collect, so they run in process."""

from pathlib import Path

import pytest

from pytest_infer import Model
from pytest_infer.fixtures.stash import SOURCES
from pytest_infer.verdicts.limits import LimitSet

HEADER = "import pytest\nfrom pytest_infer import Model\nlimits = pytest.mark.infer_limits\n"
TEST = '@pytest.mark.infer(model="models/resnet.onnx")\ndef test_net(infer): pass\n'


@pytest.fixture
def collect(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")

    def run(text, *arguments):
        pytester.makepyfile(test_net=HEADER + text)
        result = pytester.runpytest_inprocess("-p", "infer", "--collect-only", *arguments)
        return result.ret, result.stderr.str()

    return run


@pytest.mark.parametrize(
    ("selector", "covered"),
    [
        *((each, True) for each in ("net", "a.onnx", "m/a.onnx", "./m/a.onnx", "/t/m/a.onnx")),
        *((each, True) for each in (Path("/t/m/a.onnx"), Model("m/a.onnx", name="net"), ["b", "a.onnx"])),
        *((each, False) for each in ("b.onnx", "other/a.onnx", Path("/t/other/a.onnx"))),
    ],
)
def test_a_model_is_selected_by_name_file_or_path(selector, covered):
    limits = LimitSet.parse({"model": selector, "min_qps": 1})
    assert limits.for_model(Model("/t/m/a.onnx", name="net"), Path("/t")).covers({"model": "net"}) is covered


@pytest.mark.parametrize(
    ("marker", "meant"),
    [
        ("@limits(backend='cpuu', min_qps=1)", "cpu"),
        ("@limits(backend=['cpu', 'cdua'], min_qps=1)", "cuda"),
        ("@limits(precision='float32', min_qps=1)", "fp32"),
        ("@limits(precision='in8', min_qps=1)", "int8"),
        ("@limits(model='resnt', min_qps=1)", "resnet"),
        ("pytestmark = limits(model='resnt.onnx', min_qps=1)", "resnet"),
    ],
)
def test_a_selector_that_can_never_match_is_a_usage_error(collect, marker, meant):
    status, errors = collect(f"{marker}\n{TEST}")
    assert status == 4
    assert f"Did you mean {meant!r}?" in errors


OTHER = "pytestmark = limits(model='bert', min_qps=1)\nclass TestOther:\n" + "".join(
    f"    {line}\n" for line in ("@pytest.mark.infer(model='bert.onnx')", "def test_b(self, infer): pass")
)
FOREIGN = "@limits(model='bert', backend='cpuu', min_qps=1)\n"


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ("@limits(model='resnet.onnx', backend='cuda', precision='int8', batch=8, min_qps=1)\n" + TEST, []),
        ("@limits(backend=['npu', 'tensorrt-llm'], precision=['uint8', 'w8a8'], min_qps=1)\n" + TEST, []),
        (FOREIGN + "def test_log(infer): pass", []),
        ("def read(infer): infer.ingest('a.log')\n" + FOREIGN + TEST.replace("pass", "read(infer)"), []),
        ("@pytest.fixture\ndef infer_model(): pass\n@limits(model='bert', min_qps=1)\n" + TEST, []),
        ("@pytest.mark.parametrize('infer_model', ['b.onnx'])\n@limits(model='b', min_qps=1)\n" + TEST, []),
        (OTHER + TEST, ["-k", "not test_b"]),
        (OTHER + TEST, ["test_net.py::test_net"]),
    ],
)
def test_a_selector_that_could_match_elsewhere_is_allowed(collect, text, arguments):
    assert collect(text, *arguments) == (0, "")


@pytest.mark.parametrize(
    ("file", "text", "key"),
    [
        ("pytest.ini", "[pytest]\n{} = b", "infer-baseline"),
        ("tox.ini", "[pytest]\n{} = b", "INFER_BASELINE"),
        ("setup.cfg", "[tool:pytest]\n{} = b", "infer_basline"),
        ("pyproject.toml", "[tool.pytest.ini_options]\n{} = 'b'", "infer_baseline_dir"),
        (None, "{}=b", "infr_baseline"),
    ],
)
def test_a_misspelt_ini_key_is_a_usage_error(collect, pytester, file, text, key):
    if file:
        (pytester.path / file).write_text(text.format(key))
    status, errors = collect(TEST, *([] if file else ["-o", text.format(key)]))
    assert status == 4
    assert f"There is no ini key {key!r}. Did you mean 'infer_baseline'?" in errors


def test_another_plugins_ini_keys_are_left_alone(collect, pytester):
    pytester.makeconftest("def pytest_addoption(parser): parser.addini('infer_url', '')")
    pytester.makeini("[pytest]\ninfer_url = a\ninference_x = 1\ninference_baseline = b")
    assert collect(TEST) == (0, "")


@pytest.mark.parametrize(
    ("line", "key", "value"),
    [
        ("infer_target = base  # kept in CI", "target", "base"),
        ("infer_target = bob's ; it's his", "target", "bob's"),
        ('infer_target = "a # b" # c', "target", "a # b"),
        ("infer_target = c#;x board #2", "target", "c#;x board #2"),
        ("infer_target = # none", "target", None),
        ("infer_batches = 4,8 ; two", "batches", (4, 8)),
        ("infer_batches = 4; 8", "batches", (4, 8)),
        ("infer_batches = 4 ; 8 ; 16 is too slow", "batches", (4, 8)),
        ("infer_backend = cpu ; cuda ; the usual", "backends", ("cpu", "cuda")),
        ("infer_option =\n  a=1 # one\n  b=#fff", "options", {"a": 1, "b": "#fff"}),
    ],
)
def test_a_comment_is_no_part_of_an_ini_value(pytester, line, key, value):
    pytester.makeini(f"[pytest]\n{line}")
    assert pytester.parseconfigure().stash[SOURCES].ini.get(key) == value


def test_toml_strings_and_overrides_have_no_comments(pytester):
    pytester.makepyprojecttoml("[tool.pytest.ini_options]\ninfer_target = 'a # b'")
    assert pytester.parseconfigure().stash[SOURCES].ini["target"] == "a # b"
    ini = pytester.makeini("[pytest]")
    assert (
        pytester.parseconfigure("-c", ini, "-o", "infer_target=c # d").stash[SOURCES].ini["target"] == "c # d"
    )
