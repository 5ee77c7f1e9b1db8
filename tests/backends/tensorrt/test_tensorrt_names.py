"""The doubles have only names that the real bindings have, and the backends use only the doubles' names."""

import ast
import json
import os
import re
import subprocess
import sys

import pytest
from locations import DOUBLES, ROOT
from prerequisites import absent, require_downloads, require_module

from conftest import compile_library

BACKENDS = ROOT / "pytest_infer/backends/tensorrt"
RELEASES = {
    "8.6.1": "tensorrt-bindings==8.6.1",
    "10.3.0": "tensorrt-cu12-bindings==10.3.0",
    "10.7.0": "tensorrt-cu12-bindings==10.7.*",
    "11.4.0": "tensorrt-cu13-bindings==11.4.*",
}
LIST_NAMES = """
import importlib, inspect, json, sys

def arguments(function):
    return list(inspect.signature(function).parameters) if inspect.isfunction(function) else None

module, names = importlib.import_module(sys.argv[1]), {}
for name, item in vars(module).items():
    if not name.startswith("_") and not inspect.ismodule(item):
        names[name] = [arguments(item), item.__doc__]
        for member in [*getattr(item, "__members__", dir(item)), "__init__"] if inspect.isclass(item) else []:
            own_init = member == "__init__" and member in vars(item) and not hasattr(item, "__members__")
            if own_init or not member.startswith("_"):
                value = getattr(item, member)
                names[f"{name}.{member}"] = [arguments(value), value.__doc__]
print(json.dumps(names))
"""


def names_in(module, **environment):
    command = [sys.executable, "-c", LIST_NAMES, module]
    run = subprocess.run(command, env={**os.environ, **environment}, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout)


def real_bindings(requirement, folder):
    """The bindings import without a GPU once empty libraries stand in for TensorRT's own."""
    require_downloads()
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--only-binary=:all:",
        f"--target={folder}",
    ]
    run = subprocess.run([*install, requirement], capture_output=True, text=True)
    if run.returncode:
        absent(f"{requirement} cannot be installed here: {run.stderr[-200:]}")
    extension = folder / "tensorrt_bindings/tensorrt.so"
    wanted = subprocess.run(["nm", "-Du", extension], capture_output=True, text=True, check=True).stdout
    symbols = [name for name in re.findall(r" U (\S+)", wanted) if "@" not in name and "Py" not in name]
    (folder / "stub.c").write_text("".join(f"long {name}(void) {{ return 0; }}\n" for name in symbols))
    for library in set(re.findall(rb"libnv\w+\.so\.\d+", extension.read_bytes())):
        compile_library(folder / library.decode(), folder / "stub.c")
    return names_in("tensorrt_bindings", PYTHONPATH=str(folder), LD_LIBRARY_PATH=str(folder))


@pytest.mark.parametrize("version", RELEASES)
def test_the_double_of_tensorrt_matches_the_real_bindings(tmp_path, version):
    real = real_bindings(RELEASES[version], tmp_path)
    double = names_in("tensorrt", PYTHONPATH=str(DOUBLES), FAKE_TRT=version)
    assert len(double) > 55
    assert double.keys() - real.keys() == set()
    for name, (arguments, _) in double.items():
        if given := [each for each in arguments or () if each != "self"]:
            stated = re.findall(r"(\w+): ", re.search(r"\w+\((\w.*)\) ->", real[name][1])[1])
            assert given == [each for each in stated if each != "self"][: len(given)], name
    assert ("BuilderFlag.FP16" in double) == ("BuilderFlag.FP16" in real)


def test_the_double_of_cuda_matches_the_real_bindings():
    require_module("cuda.bindings")
    real, double = (
        names_in("cuda.bindings.runtime"),
        names_in("cuda.bindings.runtime", PYTHONPATH=str(DOUBLES)),
    )
    assert len(real) > 500
    assert double.keys() - real.keys() == set()
    for name, (arguments, _) in double.items():
        if arguments:
            signature = real[name][1].partition("\n")[0]
            assert re.search(".*".join(arguments), signature), signature
            assert signature.count(",") == len(arguments) - 1, signature


def test_every_name_that_the_backends_call_is_in_the_doubles():
    """This covers the paths that no test takes, too."""
    holders = re.compile(r"(self\._)?(trt|builder|config|network|parser|runtime|engine|context|cuda)\b")
    known = {"__version__"}
    for module in ("tensorrt", "cuda.bindings.runtime"):
        known |= {name.rpartition(".")[2] for name in names_in(module, PYTHONPATH=str(DOUBLES))}
    used = {
        node.attr
        for file in ("api.py", "engine.py", "cuda.py")
        for node in ast.walk(ast.parse((BACKENDS / file).read_text()))
        if isinstance(node, ast.Attribute) and holders.match(ast.unparse(node.value))
    }
    assert len(used) > 50
    assert used - known == {"name", "split"} - known
