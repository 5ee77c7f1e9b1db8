"""A backend's row is all that the layers above know of it."""

import ast
import subprocess
import sys
from dataclasses import asdict
from fnmatch import fnmatchcase

import pytest
from locations import ROOT

from pytest_infer import settings
from pytest_infer.backends import registry
from pytest_infer.backends.onnxruntime.engine import SESSION_PARSERS, SessionSettings

PACKAGE = ROOT / "pytest_infer"
NOT_ABOVE_BACKENDS = {"backends", "importers", "datasets", "models", "results", "storage", "settings"}
# Words that are spelt like a backend and mean something else, by the file or folder that may use them.
OTHER_MEANINGS = {
    "child/forking.py": {"torch", "onnxruntime"},  # Modules that a user's model may import.
    "child/sensors.py": {"cpu", "dla", "qnn"},  # Kinds of device.
    "reports/columns.py": {"dla"},  # The same.
    "cli/doctor/backends.py": {"tensorflow"},  # A logger.
    "comparison/revision/": {"python"},  # A folder of sources, and the other side's interpreter.
    "devices/": {"cpu", "dcu"},  # Kinds of device, a cgroup controller, and a fact about the machine.
    "engine/boards/": {"python"},  # A board's interpreter.
    "tiny_models/to_tensorflow.py": {"tensorflow"},  # The module.
    "cli/doctor/command.py": {"cpu"},  # A fact about the machine.
    "verdicts/differences.py": {"cpu"},  # The same fact.
}


def backends_named_in(source):
    """The string literals that are a backend's name or alias, each with its line.

    Two kinds are exempt everywhere: a piece of an f-string, such as the kernel's f"cpu{number}", and what
    a device's kind is compared with, since the kind "cpu" is not the backend.
    """
    nodes = list(ast.walk(ast.parse(source)))
    exempt = {
        part
        for node in nodes
        if isinstance(node, ast.JoinedStr)
        or (isinstance(node, ast.Compare) and ast.unparse(node.left).endswith("kind"))
        for part in ast.iter_child_nodes(node)
    }
    return [
        (node.value, node.lineno)
        for node in nodes
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in exempt
        if node.value.islower() and registry.is_built_in(settings.name(node.value))
    ]


def test_a_name_or_an_alias_is_found_and_a_kind_of_device_is_not():
    source = 'a = backend == "dla"\nb = ("rocm",)\nc = backend.device_kind == "cpu"\nd = f"cpu{n}"'
    assert backends_named_in(source) == [("dla", 1), ("rocm", 2)]


def test_no_file_above_the_backends_names_one():
    found = []
    for file in PACKAGE.rglob("*.py"):
        path = file.relative_to(PACKAGE).as_posix()
        if path.partition("/")[0] in NOT_ABOVE_BACKENDS:
            continue
        allowed = {
            word for place, words in OTHER_MEANINGS.items() if path.startswith(place) for word in words
        }
        named = backends_named_in(file.read_text(encoding="utf-8"))
        found += [f"{path}:{line}: {word}" for word, line in named if word not in allowed]
    assert not found, "put what these need to know in BackendInfo"


def test_the_registry_imports_no_backend_and_no_runtime():
    code = "import sys, pytest_infer.backends.registry; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    backends = {row.address.partition(":")[0] for row in registry.built_in().values()}
    assert "pytest_infer.backends.registry" in modules
    assert not modules & {"numpy", "onnx", "onnxruntime", *backends}


@pytest.mark.parametrize("name", SESSION_PARSERS)
def test_the_default_row_covers_each_option_of_onnx_runtime(name):
    options = registry.info(registry.DEFAULT).options
    assert name in options.lists or any(fnmatchcase(name, pattern) for pattern in options.swept)


def test_the_default_row_has_the_real_defaults():
    assert registry.info(registry.DEFAULT).options.defaults.items() <= asdict(SessionSettings()).items()
