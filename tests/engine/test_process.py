"""An engine's process: its children, its output, its import paths, and how its end is classified."""

import os
import signal
import subprocess
import sys
import sysconfig
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from pytest_infer.backends.protocol import Case
from pytest_infer.engine.client import LoadedEngine
from pytest_infer.engine.environment import Environment
from pytest_infer.engine.launchers import ChildLauncher
from pytest_infer.engine.pool import ProcessKind, ProcessPool
from pytest_infer.engine.site import Site
from pytest_infer.engine.spec import Build, CaseSpec
from pytest_infer.errors import EngineError
from pytest_infer.measure.paired.calls import Calls
from pytest_infer.measure.paired.pairing import Pairing
from pytest_infer.measure.paired.turns import Turns
from pytest_infer.models.model import Model

INPUTS = {"x": np.ones(1)}


def load(pool, model, python=None):
    kind = ProcessKind("python", 1, "run", Environment(python))
    case = Case(batch=1, precision="fp32", device="0", threads=1, options={})
    build = Build(CaseSpec(Model(model), "python", "fp32", 1), Path(model))
    return LoadedEngine(pool, kind, build, Site(case, []), path=str(model), timeout_s=60)


@pytest.fixture
def pool(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with closing(ProcessPool(ChildLauncher(lambda: None))) as pool:
        yield pool


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    return Path(name).absolute()


def wait_until(condition):
    deadline_s = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline_s
        time.sleep(0.02)


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] in "ZX"
    except OSError:
        return True


PARENT = """
import ctypes, os, signal, subprocess
def load(case):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with open("children", "a") as file:
        print(subprocess.Popen(["sleep", "100"]).pid, file=file)
    def call(inputs):
        open("stuck", "w").close()
        ctypes.PyDLL(None).sleep(100)
    return call
"""
OWNER = """
import os, sys
from test_process import *
pool = ProcessPool(ChildLauncher(lambda: None))
load(pool, "model.py").suspend()
stuck = load(pool, "model.py")
if os.fork() == 0:
    sys.stdin.read()
    os._exit(0)
stuck.run(INPUTS)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_children_of_suspended_and_stuck_models_end_with_pytest(pool, monkeypatch, number):
    write("model.py", PARENT)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    with subprocess.Popen([sys.executable, "-c", OWNER], stdin=subprocess.PIPE) as owner:
        wait_until(lambda: Path("stuck").exists() or owner.poll() is not None)
        children = Path("children").read_text().split()
        assert list(map(has_ended, children)) == [False, False]
        owner.send_signal(number)
        wait_until(lambda: all(map(has_ended, children)))


CHATTY = """
import os, threading
def chatter():
    for _ in range(2000):
        os.write(1, b"chatter\\n" * 1000)
def load(case):
    threading.Thread(target=lambda: (chatter(), open("done", "w").close())).start()
    def call(inputs):
        chatter()
        os.write(2, f"{os.fstat(1).st_size > 1e6=}".encode())
        os._exit(3)
    return call
"""


def test_a_chatty_engine_neither_waits_for_pytest_nor_fills_a_file(pool):
    engine = load(pool, write("model.py", CHATTY))
    wait_until(Path("done").exists)
    with pytest.raises(EngineError, match=r"status 3(.|\n){,400}chatter\n  os.fstat.*=False$"):
        engine.run(INPUTS)


def test_an_engine_imports_in_the_tests_order_also_after_it_changes(pool, monkeypatch):
    for version in "012":
        write(f"v{version}/versioned.py", f"VERSION = {version}")
    write("v2/colorsys.py", "raise AssertionError('This hides a standard module.')")
    model = write(
        "model.py", "import colorsys, versioned\nload = lambda case: lambda inputs: {'y': versioned.VERSION}"
    )
    monkeypatch.setenv("PYTHONPATH", str(Path("v0").absolute()), prepend=os.pathsep)
    for version in (1, 2):
        monkeypatch.syspath_prepend(Path(f"v{version}").absolute())
        with closing(load(pool, model)) as engine:
            assert engine.run(INPUTS)["y"] == version


def test_another_interpreter_gets_the_projects_paths_alone(suite, monkeypatch, workers):
    paths = [str(suite.path / name) for name in ("runtime", "src")]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(paths), prepend=os.pathsep)
    suite.write("pytest.ini", "[pytest]\npythonpath = src lib")
    suite.write("conftest.py", f"import sys\nsys.path.insert(0, {sysconfig.get_path('purelib')!r})")
    suite.test(
        """
        from pytest_infer.engine.environment import Environment

        def test_it(pytestconfig):
            expected = [str(pytestconfig.rootpath / name) for name in ("tests", "", "src", "lib")]
            assert Environment("other").import_paths() == expected
        """,
        "tests/test_paths.py",
    )
    suite.run(workers, new_interpreter=True).assert_outcomes(passed=1)


SECOND_LOAD = """
import ctypes, os, resource, sys
from pathlib import Path
def throw(error):
    raise error
def load(case):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with open("loads", "a") as file:
        file.write("x")
    if Path("loads").read_text() != "xx":
        return lambda inputs: {{}}
    return {}
"""


@pytest.mark.parametrize(
    ("fault", "failure"),
    [
        ("throw(RuntimeError('The device is busy.'))", None),
        ("throw(MemoryError())", None),
        ("os.write(2, b'what():  std::bad_alloc'), os.abort()", None),
        ("os.abort()", "SIGABRT"),
        ("ctypes.string_at(0)", "SIGSEGV"),
        ("os._exit(0)", "exited with status 0"),
        ("sys.exit(4)", "SystemExit: 4"),
        ("lambda inputs: {'y': float('nan')}", "not finite"),
    ],
)
def test_a_second_side_may_be_refused_but_may_not_crash(pool, fault, failure):
    model = write("model.py", SECOND_LOAD.format(fault))

    def side():
        engine = load(pool, model)
        engine.run(INPUTS)
        engine.prepare([INPUTS])
        return engine

    pairing = Pairing(lambda _: side(), Calls(batches=1), max_s=0.01)
    if failure:
        with pytest.raises(EngineError, match=failure):
            pairing.pair()
    else:
        pairing.pair()
    pairing.close()
    assert pairing.alternating == (failure is None)


SLICED = """
import os, time

def load(case):
    def call(inputs):
        end_s = time.thread_time() + 0.05
        while time.thread_time() < end_s:
            pass
        {}
        return {{}}
    return call
"""


def sliced_engine(pool, ending):
    engine = load(pool, write("model.py", SLICED.format(ending)))
    engine.prepare([INPUTS])
    return engine


@pytest.mark.skipif(sys.platform != "linux", reason="slices need Linux")
@pytest.mark.parametrize(
    ("ending", "is_true"), [("pass", True), ("[time.sleep(1e-3) for _ in range(30)]", False)]
)
def test_a_call_in_slices_gives_its_cpu_time_unless_it_slept(pool, ending, is_true):
    engines = {side: sliced_engine(pool, ending) for side in (0, 1)}
    rounds = [Turns(1, 0, slice_ns=10_000_000).take(engines, 0, [50e6, 50e6]) for _ in range(3)]
    assert any(rounds) == is_true
    assert all(50e6 <= side_ns[0] < 60e6 for each in filter(None, rounds) for side_ns in each)


@pytest.mark.skipif(sys.platform != "linux", reason="slices need Linux")
@pytest.mark.parametrize(
    ("ending", "failure"), [("os.abort()", "SIGABRT"), ("time.sleep(60)", "hung while timing")]
)
def test_a_crash_or_a_hang_between_slices_is_reported(pool, ending, failure):
    engine = sliced_engine(pool, ending)
    engine._timeout_s = 1 if "sleep" in ending else 60
    with pytest.raises(EngineError, match=failure):
        list(engine.time_in_slices(0, 0.01))
