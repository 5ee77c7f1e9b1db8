import compileall
import gc
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import textwrap
import time
from contextlib import closing
from pathlib import Path

import pytest
from forks import programs
from forks.engines import SpawnedEngineForker
from forks.runs import ForkServers
from locations import DOUBLES
from prerequisites import absent, require_full_tier, require_shared

import pytest_infer

# Some tests import the runtimes themselves.
os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")
RUN_TIMEOUT_S = 600


def pytest_configure(config):
    # Under PYTHONDONTWRITEBYTECODE, each of the many processes that the tests start would compile these anew.
    if not hasattr(config, "workerinput"):
        for folder in (*pytest_infer.__path__, DOUBLES, Path(programs.__file__).parent):
            compileall.compile_dir(folder, quiet=2)


def pytest_runtest_setup(item):
    if item.get_closest_marker("full_tier"):
        require_full_tier()


def pytest_collection_finish():
    # Otherwise each full collection walks every test and import, and a pytest in this process makes several.
    gc.freeze()


class Suite:
    """A user's folder, and pytest run in it."""

    def __init__(self, pytester, fork_servers, arguments):
        self.pytester = pytester
        self.fork_servers = fork_servers
        self.path = pytester.path
        self.arguments = arguments
        self.new_engines = False

    def write(self, name, text):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text), encoding="utf-8")
        return path

    def test(self, text, name="test_model.py"):
        header = "import numpy as np\nimport pytest\nfrom pytest_infer import *\n"
        return self.write(name, header + textwrap.dedent(text))

    def run(self, *arguments, new_interpreter=False):
        """Runs pytest. The result also has `rows`, by test name, and `text`, with no line breaks.

        A test of what pytest imports needs `new_interpreter`, since a forked run starts with imports done.
        """
        report = self.path / "last-report.json"
        report.unlink(missing_ok=True)
        arguments = [*self.arguments, f"--infer-report={report}", *map(str, arguments)]
        paths = filter(None, [str(Path.cwd()), os.environ.get("PYTHONPATH")])
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
        if not new_interpreter and (server := self.fork_servers.find(environment, self.path)):
            run = self._run_forked(server, arguments, environment)
        else:
            run = self.pytester.runpytest_subprocess(*arguments, timeout=RUN_TIMEOUT_S)
        document = json.loads(report.read_text()) if report.exists() else {}
        run.results, run.missing = document.get("results", []), document.get("missing", [])
        run.rows = {row["id"].partition("::")[2]: row for row in run.results}
        run.text = re.sub(r"\s+", " ", " ".join(run.outlines + run.errlines))
        return run

    def run_kit(self, *arguments):
        """Runs the conformance kit. Its heavy model is made smaller, since a CPU computes it here."""
        self.write(
            "small_models.py",
            """
            from pytest_infer.tiny_models import models

            stack = models.stack
            models.stack = lambda path, width=64, **rest: stack(path, width=min(width, 96), **rest)
            models.LARGE_IMAGE = models.IMAGE
            """,
        )
        return self.run("-p", "small_models", "--pyargs", "pytest_infer.conformance", *arguments)

    def _run_forked(self, server, arguments, environment):
        basetemp = tempfile.mkdtemp(prefix="runpytest-", dir=self.path)
        print("running: pytest", *arguments)
        start_s = time.monotonic()
        status = server.run(
            [f"--basetemp={basetemp}", *arguments], environment, RUN_TIMEOUT_S, self.new_engines
        )
        out, err = (Path(name).read_text(encoding="utf-8") for name in ("stdout", "stderr"))
        print(out)
        print(err, file=sys.stderr)
        return pytest.RunResult(status, out.splitlines(), err.splitlines(), time.monotonic() - start_s)


@pytest.fixture(scope="session")
def fork_servers():
    servers = ForkServers()
    yield servers
    servers.close()


@pytest.fixture
def suite(pytester, fork_servers, monkeypatch, tmp_path_factory):
    """Runs with a cache and device locks of its own, and only the plugins under test."""
    monkeypatch.setenv("COLUMNS", "80")
    # Bytecode is matched to its source by size and whole seconds, and tests rewrite a file within a second.
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    # matplotlib would list the machine's fonts anew for each cache.
    monkeypatch.setenv("MPLCONFIGDIR", str(tmp_path_factory.getbasetemp() / "matplotlib"))
    leases = tmp_path_factory.mktemp("leases")
    plugins = ["-p", "infer", "-p", "xdist"]
    return Suite(
        pytester, fork_servers, [*plugins, "-o", "infer_duration=0.05", "-o", f"infer_lease_dir={leases}"]
    )


@pytest.fixture
def new_engines(suite):
    """Starts engines as new interpreters, for tests of how they start and end, and of their memory."""
    suite.new_engines = True


@pytest.fixture(scope="module")
def forked_engines():
    """Forks the engines that a command starts from the test's own process."""
    if sys.platform != "linux":
        yield
        return
    with pytest.MonkeyPatch.context() as patch:
        # It forks only under the variables that it started with, and `suite` sets this one.
        patch.setenv("PYTHONDONTWRITEBYTECODE", "1")
        with closing(SpawnedEngineForker()):
            yield


@pytest.fixture(scope="session")
def quick_commands(tmp_path_factory):
    """A folder with a `pytest` and a `pytest-infer` that are forked, for the PATH of a shell script."""
    if sys.platform != "linux":
        yield Path(sys.executable).parent
        return
    folder = tmp_path_factory.mktemp("commands")
    scripts = {
        "pytest": "from forks.runs import run_pytest; run_pytest(sys.argv[1:])",
        "pytest-infer": "from forks.runs import run_command; run_command()",
    }
    with programs.serving(for_pytest=True) as python:
        for name, code in scripts.items():
            (folder / name).write_text(f"#!{python}\nimport sys\n{code}\n")
            (folder / name).chmod(0o755)
        yield folder


@pytest.fixture(scope="session")
def quick_python():
    """A program that runs a script as `python` does, with numpy, onnx and onnxruntime imported already."""
    with programs.serving() as path:
        yield path


@pytest.fixture(params=["-n0", "-n2"])
def workers(request):
    return request.param


@pytest.fixture
def workers_in_full_tier(workers):
    """Leaves `-n2` to the full tier, for a slow test to which distribution adds little."""
    if workers != "-n0":
        require_full_tier()


@pytest.fixture(scope="session")
def shared():
    return require_shared()


class ClockedSuite:
    """A suite with one case for each model, timed by a fake clock."""

    def __init__(self, suite):
        self.suite = suite
        self.baseline = suite.path / "base"

    def models(self, marker="", **models):
        for name, model in models.items():
            self.suite.write(f"{name}.json", json.dumps(model if isinstance(model, dict) else {"ms": model}))
        self.suite.test(f"""
            @pytest.mark.infer(models={[f"{name}.json" for name in models]}, {marker})
            def test_speed(infer):
                infer.benchmark()
        """)

    def run(self, *arguments):
        run = self.suite.run("--infer-backend=fake_clock_backend:FakeClock", "--infer-duration=1", *arguments)
        run.verdicts = {
            row["model"]: {(check["metric"], check["kind"]): check["verdict"] for check in row["checks"]}
            for row in run.results
        }
        return run

    def save(self, *arguments):
        return self.run("--infer-save-baseline=base", *arguments)

    def check(self, *arguments):
        return self.run("--infer-baseline=base", *arguments)

    def entries(self):
        return {
            row["model"]: row for row in json.loads((self.baseline / "results.json").read_text())["results"]
        }


@pytest.fixture
def clocked(suite):
    suite.arguments += ["-o", f"pythonpath={Path(__file__).parent}"]
    return ClockedSuite(suite)


@pytest.fixture
def case(tmp_path, monkeypatch):
    """One case that runs in this process, against a fake baseline."""
    import fake_clock_backend
    from in_process import Case

    from pytest_infer.child import linux, sequential, trackers

    # The fake clock replaces these, and this puts them back afterwards.
    for module, name in [
        (sequential, "perf_counter_ns"),
        (trackers, "perf_counter_ns"),
        (linux, "foreign_waits"),
        (linux, "cpu_waits_ns"),
    ]:
        monkeypatch.setattr(module, name, getattr(module, name))
    fake_clock_backend.loads.seed(0)
    return Case(tmp_path)


@pytest.fixture(scope="session")
def fake_system(tmp_path_factory, quick_python):
    """A folder with doubles of the GPU drivers and of the vendors' programs."""
    folder = tmp_path_factory.mktemp("system")
    for library, api, count in [
        ("libcuda.so.1", "cu", "DeviceGetCount"),
        ("libamdhip64.so", "hip", "GetDeviceCount"),
    ]:
        compile_library(folder / library, DOUBLES / "driver.c", f"-DAPI={api}", f"-DCOUNT={count}")
    scripts = {
        "trtexec": "import fake_trtexec; fake_trtexec.main()",
        "nvpmodel": "print('NV Power Mode: MAXN\\n0')",
    }
    for name, code in scripts.items():
        (folder / name).write_text(f"#!{quick_python}\n{code}\n")
        (folder / name).chmod(0o755)
    return folder


def compile_library(target, source, *flags):
    if sys.platform != "linux" or not shutil.which("gcc"):
        absent("needs gcc on Linux")
    subprocess.run(["gcc", "-shared", "-fPIC", "-w", *flags, "-o", target, source], check=True)


@pytest.fixture
def doubles(suite, fake_system, monkeypatch):
    """A suite on a machine whose accelerators are all test doubles."""
    for variable, folder in [
        ("PYTHONPATH", DOUBLES),
        ("LD_LIBRARY_PATH", fake_system),
        ("PATH", fake_system),
    ]:
        monkeypatch.setenv(variable, str(folder), prepend=os.pathsep)
    for variable in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "TRTEXEC"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    for core in "01":
        suite.write(f"dev/nvhost-ctrl-nvdla{core}", "")
    return suite


@pytest.fixture
def laptop(suite, monkeypatch):
    """A suite on a machine with no accelerator, whatever this one has."""
    suite.write("absent/tensorrt.py", "raise ImportError('No module named tensorrt')")
    monkeypatch.setenv("PYTHONPATH", str(suite.path / "absent"), prepend=os.pathsep)
    for variable in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"):
        monkeypatch.setenv(variable, "")
    return suite


@pytest.fixture
def saved_log(tmp_path):
    def save(content):
        (tmp_path / "run.log").write_text(content, encoding="utf-8")
        return tmp_path / "run.log"

    return save
