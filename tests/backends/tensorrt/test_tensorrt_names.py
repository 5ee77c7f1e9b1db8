"""The doubles have only names that the real bindings have, and the backends use only the doubles' names."""

import ast
import ctypes
import json
import os
import re
import subprocess
import sys

import pytest
from locations import DOUBLES, ROOT
from prerequisites import absent, require_downloads

from conftest import compile_library
from pytest_infer.backends.tensorrt import cuda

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


def install(requirement, folder):
    require_downloads()
    command = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--only-binary=:all:",
        f"--target={folder}",
    ]
    run = subprocess.run([*command, requirement], capture_output=True, text=True)
    if run.returncode:
        absent(f"{requirement} cannot be installed here: {run.stderr[-200:]}")


def real_bindings(requirement, folder):
    """The bindings import without a GPU once empty libraries stand in for TensorRT's own."""
    install(requirement, folder)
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


@pytest.mark.parametrize("release", ["cu11==11.7.*", "cu12==12.6.*"])
def test_the_double_of_the_driver_and_our_calls_match_nvidias_header(tmp_path, release):
    """The first is PyPI's nearest to JetPack 5's CUDA, and the second is JetPack 6.1's."""
    install(f"nvidia-cuda-runtime-{release}", tmp_path)
    header = next(tmp_path.rglob("cuda.h"))
    flags = ["-DAPI=cu", "-DCOUNT=DeviceGetCount", f'-DREAL_HEADER="{header}"']
    compile_library(tmp_path / "libcuda.so", DOUBLES / "driver.c", *flags)
    text = header.read_text()
    for name, arguments in cuda.SIGNATURES.items():
        plain = name.removesuffix("_v2")
        assert bool(re.search(rf"#define {plain} +\S*{plain}_v2", text)) == (name != plain), name
        declared = re.search(rf"CUDAAPI {plain}\((.*)\);", text)[1].split(",")
        assert list(map(size_of, declared)) == list(map(ctypes.sizeof, arguments)), name


def size_of(parameter):
    return 4 if "*" not in parameter and re.search(r"\b(int|CUdevice|CUresult)\b", parameter) else 8


def test_every_name_that_the_backends_call_is_in_the_doubles():
    """This covers the paths that no test takes, too."""
    holders = re.compile(r"(self\._)?(trt|builder|config|network|parser|runtime|engine|context|timings)\b")
    known = {"__version__"}
    for version in ("8.6.1", "10.3.0", "11.4.0"):
        names = names_in("tensorrt", PYTHONPATH=str(DOUBLES), FAKE_TRT=version)
        known |= {name.rpartition(".")[2] for name in names}
    used = {
        node.attr
        for file in ("api.py", "engine.py")
        for node in ast.walk(ast.parse((BACKENDS / file).read_text()))
        if isinstance(node, ast.Attribute) and holders.match(ast.unparse(node.value))
    }
    assert len(used) > 50
    assert used - known == {"name", "split"} - known
