import re
from importlib.metadata import version

import onnx.reference  # noqa: F401 - pytester forgets what a test imports, and onnx cannot be imported twice.
import pytest
from command import command, refusal

from pytest_infer.backends import registry
from pytest_infer.cli.doctor import backends, machine

BACKENDS = """
    import os, time
    from pytest_infer import InputError, Unavailable
    from pytest_infer.backends.onnxruntime.cpu import CpuBackend

    class Works(CpuBackend):
        precisions, device_kind = ("int8",), "npu"
        def devices(self): return ["a", "b"]

    class CannotBuild(Works):
        def build(self, job): raise RuntimeError("cudaErrorInsufficientDriver")

    class OwnFormat(Works):
        def build(self, job): raise InputError("It is no .npu file.")

    class Wrong(Works):
        def load(self, built, case):
            engine = super().load(built, case)
            run = engine.run
            engine.run = lambda inputs: run({"x": inputs["x"][:, ::-1].copy()})
            return engine

    class Absent(Works):
        def devices(self): raise Unavailable("Plug it in.")

    class Crashes(Works):
        def devices(self): os._exit(7)

    class Hangs(Works):
        def devices(self): time.sleep(600)
"""


@pytest.fixture
def boards(suite, monkeypatch):
    suite.write("boards_to_probe.py", BACKENDS)
    monkeypatch.syspath_prepend(suite.path)
    return lambda *names: [f"boards_to_probe:{name}" for name in names]


def test_only_the_default_backend_decides_the_status(boards, monkeypatch):
    monkeypatch.setattr(registry, "names", lambda: boards("Works", "Absent", "Crashes"))
    said = command("doctor")
    assert said.status == 0
    assert re.search(rf"cpu ok onnxruntime {version('onnxruntime')}; cores \d.*; fp32 fp16 int8", said.text)
    assert "Works ok devices a, b; int8" in said.text
    assert "Absent absent Plug it in." in said.text
    assert "Crashes broken The engine exited with status 7" in said.text
    assert said.out.endswith("Ready: cpu.\n")


def test_ok_means_that_a_model_was_built_and_gave_the_right_answers(boards):
    said = command("doctor", *boards("CannotBuild", "OwnFormat", "Wrong"))
    assert said.status == 1
    assert re.search("CannotBuild broken .*cudaErrorInsufficientDriver", said.text)
    assert "OwnFormat found devices a, b; int8; no model was run" in said.text
    assert "Wrong broken A tiny model runs, and its answers are off by" in said.text


def test_a_vendors_backend_and_one_that_needs_an_option(doubles):
    said = command("doctor", "dla", "onnxruntime", "--option=onnxruntime:provider=cpu")
    assert said.status == 0
    assert re.search("dla ok .*onnxruntime ok", said.text)


def test_named_backends_are_required_and_a_hang_ends(boards, monkeypatch):
    monkeypatch.setattr(backends, "_TIMEOUT_S", 0.5)
    said = command("doctor", *boards("Hangs"))
    assert said.status == 1
    assert "Hangs broken It gave no answer" in said.text
    assert "Did you mean 'dla'?" in refusal("doctor", "dlla")


def test_a_default_backend_that_does_not_import(suite, monkeypatch):
    suite.write("absent/onnxruntime.py", "raise ImportError('libc is too old')")
    monkeypatch.syspath_prepend(suite.path / "absent")
    monkeypatch.setattr(registry, "names", list)
    said = command("doctor")
    assert said.status == 1
    assert "libc is too old" in said.text
    assert "Not ready: cpu." in said.text


def test_disturbances(suite, monkeypatch):
    monkeypatch.setattr(machine, "allowed_cpus", lambda: (0, 1))
    cpus = "sys/devices/system/cpu"
    files = {
        "proc/cpuinfo": ("flags : avx", "flags : avx hypervisor", "virtual machine"),
        "proc/meminfo": ("MemAvailable: 8000000 kB", "MemAvailable: 500000 kB", "Only 512 MB"),
        f"{cpus}/cpu1/cpufreq/scaling_governor": ("performance", "powersave", "governor is powersave"),
        f"{cpus}/intel_pstate/no_turbo": ("1", "0", "Write 1 to"),
        f"{cpus}/cpufreq/boost": ("0", "1", "Write 0 to"),
        f"{cpus}/cpu1/cpu_capacity": ("1024", "400", "different kinds"),
        f"{cpus}/smt/active": ("0", "1", "Hyperthreading"),
        "sys/fs/cgroup/cpu.max": ("max 100000", "150000 100000", "allows 1.5 of 2 CPUs"),
        "sys/class/power_supply/BAT0/status": ("Full", "Discharging", "battery"),
    }
    suite.write("proc/self/cgroup", "0::/")
    suite.write(f"{cpus}/cpu0/cpu_capacity", "1024")

    def find(ticks="1 0 0 99 0 0 0 0"):
        suite.write("proc/stat", "cpu0 0 0 0 0 0 0 0 0\ncpu7 0 0 0 0 0 0 0 0")
        later = f"cpu0 {ticks}\ncpu7 100 0 0 0 0 0 0 0"
        return machine.find(suite.path, lambda seconds: suite.write("proc/stat", later))

    for name, (calm, _, _) in files.items():
        suite.write(name, calm)
    assert find() == []
    busy, stolen = find("40 0 10 40 0 0 0 10")
    assert ("50% busy" in busy, "takes 10%" in stolen) == (True, True)
    for name, (calm, troubled, words) in files.items():
        suite.write(name, troubled)
        (trouble,) = find()
        assert words in trouble
        suite.write(name, calm)
    assert machine.find(suite.path / "not linux", lambda seconds: None) == []
