"""The other side's own versions of packages, installed by a real uv."""

import os
import shutil
import subprocess
import sys
import zipfile

import onnx_models
import onnxruntime
import pytest
from prerequisites import absent, require_downloads
from repository import Repository

pytestmark = pytest.mark.full_tier
PAIRED, TOP1 = ("qps", "paired"), ("top1", "stored")
OLD_RUNTIME = "1.22.1"
SPY = """
    import sys

    def note(event, arguments):
        if event == "import" and "onnxruntime_pybind11_state" in (arguments[1] or ""):
            with open({loads!r}, "a") as loads:
                print(sys.modules["onnxruntime"].__version__, file=loads)

    sys.addaudithook(note)
"""


class Packages:
    """A folder of wheels as the only index, and the candidate's installed packages."""

    def __init__(self, project, monkeypatch):
        self.project = project
        self.wheels, self.site = project.suite.path / "wheels", project.suite.path / "site-packages"
        self.wheels.mkdir()
        monkeypatch.setenv("PYTHONPATH", str(self.site), prepend=os.pathsep)
        monkeypatch.setenv("UV_CACHE_DIR", str(project.suite.path / "uv"))
        monkeypatch.setenv("UV_OFFLINE", "1")

    def release(self, name, version, code, *, module=None, requires=()):
        info = f"{name}-{version}.dist-info"
        metadata = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {r}" for r in requires)]
        files = {
            f"{module or name}.py": code,
            f"{info}/METADATA": "\n".join(["Metadata-Version: 2.1", *metadata, ""]),
            f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        }
        files[f"{info}/RECORD"] = "".join(f"{file},,\n" for file in (*files, f"{info}/RECORD"))
        with zipfile.ZipFile(self._wheel(name, version), "w") as wheel:
            for file, text in files.items():
                wheel.writestr(file, text)

    def pin(self, **versions):
        lines = [f"{name}=={version}" for name, version in versions.items()]
        self.project.write("requirements.txt", "\n".join(["--no-index", "-f ../wheels", *lines]))

    def install(self, **versions):
        self.pin(**versions)
        shutil.rmtree(self.site, ignore_errors=True)
        for name, version in versions.items():
            with zipfile.ZipFile(self._wheel(name, version)) as wheel:
                wheel.extractall(self.site)

    def _wheel(self, name, version):
        return self.wheels / f"{name}-{version}-py3-none-any.whl"


@pytest.fixture
def project(suite):
    return Repository(suite)


@pytest.fixture
def packages(project, monkeypatch):
    packages = Packages(project, monkeypatch)
    packages.release("kernel", 1, "COST_MS, SIGN = 1.0, 1")
    packages.release("kernel", 2, "COST_MS, SIGN = 1.2, -1")
    project.write("src/pkg/network.py", "from kernel import COST_MS, SIGN")
    return packages


def test_the_engine_has_the_baselines_version_and_what_that_requires(project, packages):
    packages.release("kernel", 1, "from tables import *; import extra", requires=["tables", "extra"])
    packages.release("tables", 1, "COST_MS, SIGN = 1.0, 1")
    packages.release("tables", 2, "COST_MS, SIGN = 9.0, -1")
    packages.release("extra", 1, "")
    packages.pin(kernel=1, tables=1)
    project.branch()
    packages.install(kernel=2, tables=2)
    for _ in range(2):
        run = project.run()
        assert (run.checks[TOP1], run.checks[PAIRED]) == ("regressed", "regressed")
        assert "qps regressed: -17%" in run.text
        # The second run has only the cache.
        shutil.rmtree(packages.wheels, ignore_errors=True)


@pytest.mark.parametrize("importer", ["src/pkg/prepare.py", "src/pkg/network.py"])
def test_a_version_that_cannot_be_installed_leaves_the_case_unjudged(project, packages, importer):
    project.write("src/pkg/network.py", "COST_MS, SIGN = 1.0, 1")
    project.write(importer, (project.path / importer).read_text() + "\nimport kernel\n")
    packages.pin(kernel=0)
    project.branch()
    packages.install(kernel=1)
    run = project.run()
    assert (run.ret, set(run.checks.values())) == (1, {"unjudged"})
    text = " ".join(run.text.split())
    assert "pins kernel==0, which that side imports" in text
    assert "--infer-baseline-python=PATH" in text
    assert "No solution found" in text


def test_a_bump_of_what_nobody_imports_installs_nothing(project, packages):
    packages.release("unused", 2, "")
    project.write("conftest.py", "import importlib.util; assert importlib.util.find_spec('unused')")
    # No index has these versions, so any install would fail.
    packages.pin(kernel=1, unused=1, dropped=1)
    project.branch()
    packages.install(kernel=1, unused=2)
    run = project.run("--infer-strict")
    assert (run.ret, run.checks[TOP1], run.checks[PAIRED]) == (0, "ok", "ok")


def test_a_new_pin_that_is_not_installed_is_unjudged(project, packages):
    packages.install(kernel=1)
    project.branch()
    packages.pin(kernel=2)
    run = project.run()
    assert (run.ret, set(run.checks.values())) == (1, {"unjudged"})
    assert "requirements.txt now pins kernel==2, but 1 is installed" in run.text


def test_a_removed_package_comes_back_whatever_its_module_is_called(project, packages):
    packages.release("pysigns", 1, "SIGN = 1", module="signs")
    project.write("src/pkg/network.py", "from signs import SIGN; COST_MS = 1.0")
    packages.pin(pysigns=1)
    project.branch()
    project.write("src/pkg/network.py", "COST_MS, SIGN = 1.0, -1")
    packages.install()
    assert project.run().checks[TOP1] == "regressed"


def test_prepare_starts_again_from_a_clean_checkout_with_the_baselines_version(project, packages):
    project.write("export.py", "out = open('sign.bin', 'x'); import kernel; out.write(str(kernel.SIGN))")
    project.write("src/pkg/network.py", "COST_MS, SIGN = 1.0, int(open('sign.bin').read())")
    project.write(".gitignore", "*.bin\n")
    packages.pin(kernel=1)
    project.branch()
    packages.install(kernel=2)
    project.write("sign.bin", "-1")
    assert project.run("--infer-prepare=python export.py").checks[TOP1] == "regressed"


def test_a_library_that_has_a_pytest_plugin_is_not_overlooked(project, packages):
    project.write("conftest.py", "import pytest; pytest.register_assert_rewrite('kernel')")
    project.write("src/pkg/network.py", "COST_MS, SIGN = 1.0, 1")
    project.edit("src/pkg/prepare.py", "import numpy as np", "import kernel, numpy as np")
    project.edit("src/pkg/prepare.py", "return np", "return kernel.SIGN * np")
    packages.pin(kernel=1)
    project.branch()
    packages.install(kernel=2)
    assert project.run().checks[TOP1] == "regressed"


def test_two_releases_of_onnxruntime_are_paired_from_a_changed_pin(project, monkeypatch):
    require_downloads()
    onnx_models.small_cnn(project.path / "tests/model.onnx", size=32)
    project.suite.test(
        """
        @pytest.mark.infer(model="model.onnx", tolerance="900%", tail_tolerance="900%", max_duration=5)
        def test_it(infer):
            infer.benchmark()
        """,
        "project/tests/test_net.py",
    )
    loads = project.suite.path / "loads"
    project.suite.write("spy/sitecustomize.py", SPY.format(loads=str(loads)))
    monkeypatch.setenv("PYTHONPATH", str(project.suite.path / "spy"), prepend=os.pathsep)
    project.write("requirements.txt", f"onnxruntime=={OLD_RUNTIME}")
    project.branch()
    project.write("requirements.txt", f"onnxruntime=={onnxruntime.__version__}")
    run = project.run()
    if "cannot be installed" in run.text:
        absent(f"onnxruntime {OLD_RUNTIME} cannot be installed: {run.text[-2000:]}")
    # The other side's result is now cached, so only a paired engine can load its release.
    loads.unlink()
    run = project.run()
    run.assert_outcomes(passed=1)
    assert set(loads.read_text().split()) == {OLD_RUNTIME, onnxruntime.__version__}
    assert any(check.get("pairs", 0) >= 3 for check in run.results[0]["checks"])
    assert f"onnxruntime {OLD_RUNTIME}" in " ".join(run.results[0]["notes"])


def test_a_lock_that_uv_wrote_gives_the_version(project, packages):
    def lock(version):
        project.write(
            "pyproject.toml",
            f'[project]\nname = "app"\nversion = "1"\ndependencies = ["kernel=={version}"]\n'
            '[tool.uv]\nno-index = true\nfind-links = ["../wheels"]\n',
        )
        subprocess.run(
            [sys.executable, "-m", "uv", "lock", "-q", "-p", sys.executable], cwd=project.path, check=True
        )

    lock(1)
    project.branch()
    lock(2)
    packages.install(kernel=2)
    (project.path / "requirements.txt").unlink()
    assert project.run().checks[TOP1] == "regressed"


def test_a_wheel_with_another_hash_is_refused_and_a_given_interpreter_needs_none(project, packages):
    packages.pin(kernel=f"1 --hash=sha256:{'0' * 64}")
    project.branch()
    packages.install(kernel=2)
    run = project.run()
    assert set(run.checks.values()) == {"unjudged"}
    assert "Hash mismatch" in run.text
    old = project.suite.path / "old"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", old], check=True)
    (next(old.glob("lib/*/site-packages")) / "kernel.py").write_text("COST_MS, SIGN = 1.0, 1")
    assert project.run(f"--infer-baseline-python={old}/bin/python").checks[TOP1] == "regressed"
