"""Turns a forked process into what a new interpreter would be."""

import atexit
import fcntl
import gc
import importlib
import io
import os
import pkgutil
import runpy
import sys
import tempfile
import threading
from pathlib import Path

# An interpreter reads these only when it starts, so a fork can stand in for it only where they agree.
_START_VARIABLES = ("LD_", "PYTHON", "LANG", "LC_")
# The libraries read these when they are imported. A process with more threads cannot be forked safely.
IMPORT_VARIABLES = {"OPENBLAS_NUM_THREADS": "1", "ORT_DISABLE_TELEMETRY": "1"}
# These import no runtime until it is used.
_PRELOADED_PACKAGES = (
    "api",
    "backends.kneron",
    "backends.mace",
    "backends.onnxruntime",
    "backends.tensorrt",
    "child",
    "comparison",
    "datasets",
    "engine",
    "fixtures",
    "hooks",
    "measure",
    "models",
    "reports.terminal",
)


def start_variables(environment):
    return sorted(item for item in environment.items() if item[0].startswith(_START_VARIABLES))


def command(module, *arguments):
    """The command that calls a module's `main`, and leaves the tests' folder off the import path."""
    tests = str(Path(__file__).parents[1])
    code = f"import sys; sys.path[0] = {tests!r}; from {module} import main; del sys.path[0]; main()"
    return [sys.executable, "-c", code, *arguments]


def preload():
    """Imports what most runs of pytest and their engines need."""
    from _pytest.config import default_plugins

    import pytest_infer

    names = [f"_pytest.{name}" for name in default_plugins]
    names += ["pytest", "pdb", "unittest.mock", "xdist.plugin", "xdist.dsession", "xdist.looponfail"]
    names += ["numpy.random", "onnx", "filelock", "tabulate", "pytest_infer.plugin"]
    names += ["xdist.remote", "xdist.scheduler", "xdist.workermanage"]
    names += ["onnxruntime", "onnxruntime.quantization", "onnxruntime.transformers.onnx_model"]
    names += ["_pytest._argcomplete", "encodings.ascii", "msgspec", "numpy.ma", "xdist.newhooks"]
    names += [f"pytest_infer.{name}" for name in ("backends.emulation", "reports.files", "reports.pending")]
    for package in _PRELOADED_PACKAGES:
        package = importlib.import_module(f"pytest_infer.{package}")
        names += [module.name for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")]
    for name in names:
        importlib.import_module(name)
    for name in pytest_infer.__all__:
        getattr(pytest_infer, name)
    # Without this, `-p xdist` warns that it is too late to rewrite the package's assertions.
    sys.modules["xdist"].__doc__ = "PYTEST_DONT_REWRITE"
    gc.freeze()


def enter(environment, folder):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    sys.modules["numpy.random"].seed()
    importlib.invalidate_caches()


def adopt(descriptors, numbers):
    """Gives each descriptor its number, and opens the standard streams anew, as `python -u` does."""
    # They move out of the way first, since one may have arrived under the number of another.
    moved = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, max(numbers) + 1) for descriptor in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for descriptor, number in zip(moved, numbers, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    sys.stdin = os.fdopen(0, closefd=False)
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(io.FileIO(number, "w", closefd=False), errors=errors, write_through=True)
        for number, errors in [(1, "strict"), (2, "backslashreplace")]
    )


def run_script(arguments):
    sys.orig_argv, sys.argv = [sys.executable, *arguments], arguments
    sys.path.insert(0, str(Path(arguments[0]).resolve().parent))
    if "sitecustomize" in sys.modules:
        importlib.reload(sys.modules["sitecustomize"])
    runpy.run_path(arguments[0], run_name="__main__")


def status_of(function, *arguments):
    """Calls a program's main function and then its exit handlers, and returns its exit status."""
    status = 0
    try:
        function(*arguments)
    except SystemExit as stop:
        status = stop.code or 0
        if not isinstance(status, int):
            print(status, file=sys.stderr)
            status = 1
    except BaseException:
        sys.excepthook(*sys.exc_info())
        status = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    return status


def finish(function, *arguments):
    """Runs the rest of this process. It skips the teardown of modules, which would copy all its memory."""
    try:
        os._exit(status_of(function, *arguments))
    finally:
        os._exit(1)
