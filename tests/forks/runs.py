"""Forks runs of pytest, and their xdist workers. A run has its own process, environment and folder."""

import json
import os
import pkgutil
import re
import runpy
import select
import signal
import subprocess
import sys
from pathlib import Path

from execnet import gateway_io
from execnet.gateway_io import popen_bootstrapline

from forks import interpreter
from forks.engines import EngineForker

_AUTO_WORKERS = 3


class ForkServer:
    """A process that forks one run of pytest at a time."""

    def __init__(self, environment):
        self._process = subprocess.Popen(
            interpreter.command(__name__),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env={**environment, **interpreter.IMPORT_VARIABLES},
        )
        self.modules = set(self._answer())

    def _answer(self):
        return json.loads(self._process.stdout.readline())

    def run(self, arguments, environment, timeout_s, new_engines):
        """Returns the exit status. The output is in the files `stdout` and `stderr` of the current folder."""
        request = {"arguments": arguments, "environment": environment, "folder": str(Path.cwd())}
        request["new_engines"] = new_engines
        self._process.stdin.write(json.dumps(request).encode() + b"\n")
        pid = self._answer()
        ended = False
        try:
            ended = select.select([self._process.stdout], [], [], timeout_s)[0]
        finally:
            if not ended:
                os.kill(pid, signal.SIGKILL)
            status = self._answer()
        if not ended:
            raise subprocess.TimeoutExpired(["pytest", *arguments], timeout_s)
        return status

    def close(self):
        self._process.communicate()


class ForkServers:
    """Finds the server that can stand in for a new interpreter in a given environment."""

    def __init__(self):
        self._servers = {}
        self._runs = 0

    def find(self, environment, test_folder):
        """Returns None if the run needs a new interpreter."""
        # pytest warns of an automatically loaded plugin that was imported before it started.
        if sys.platform != "linux" or not environment.get("PYTEST_DISABLE_PLUGIN_AUTOLOAD"):
            return None
        paths = environment["PYTHONPATH"].split(os.pathsep)
        own = [path for path in paths if Path(path).resolve().is_relative_to(test_folder.resolve())]
        start = {**environment, "PYTHONPATH": os.pathsep.join(path for path in paths if path not in own)}
        # Successive runs use different servers, so that they hash strings differently, as a user's runs do.
        self._runs += 1
        key = (self._runs % 2, *interpreter.start_variables(start))
        if key not in self._servers:
            self._servers[key] = ForkServer(start)
        server = self._servers[key]
        shadowed = {module.name for module in pkgutil.iter_modules(own)} & {*server.modules, "sitecustomize"}
        return None if shadowed else server

    def close(self):
        for server in self._servers.values():
            server.close()


def serve():
    """Returns a request in each forked process, and None in the server when its client has gone."""
    print(json.dumps(sorted({name.partition(".")[0] for name in sys.modules})), flush=True)
    while line := sys.stdin.readline():
        pid = os.fork()
        if pid == 0:
            return json.loads(line)
        print(pid, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
    return None


class SpareWorker:
    """A process that is forked before pytest starts, and stands in for the `Popen` of an xdist worker."""

    def __init__(self, earlier, forker):
        (their_input, our_output), (our_input, their_output) = os.pipe(), os.pipe()
        self.stdin, self.stdout = os.fdopen(our_output, "wb"), os.fdopen(our_input, "rb")
        self.returncode = None
        self.pid = os.fork()
        if self.pid == 0:
            os.dup2(their_input, 0)
            os.dup2(their_output, 1)
        os.close(their_input)
        os.close(their_output)
        if self.pid == 0:
            # Otherwise a worker would not see the end of its input when the controller dies.
            for spare in (*earlier, self):
                spare.stdin.close()
                spare.stdout.close()
            interpreter.finish(self._work, forker)

    def _work(self, forker):
        if forker:
            forker.abandon()
            EngineForker()
        if line := sys.stdin.readline():
            interpreter.enter(**json.loads(line))
            exec(popen_bootstrapline, {"__name__": "__main__"})

    def wait(self):
        if self.returncode is None:
            self.returncode = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return self.returncode

    def kill(self):
        if self.returncode is None:
            os.kill(self.pid, signal.SIGKILL)


def fork_workers(count, forker):
    """Gives xdist forked processes for its first workers. A replacement for one is a new interpreter."""
    spares = []
    for _ in range(count):
        spares.append(SpareWorker(spares, forker))

    class WorkerIO(gateway_io.Popen2IOMaster):
        def __init__(self, args, execmodel):
            if not spares or args != [sys.executable, "-u", "-c", popen_bootstrapline]:
                super().__init__(args, execmodel)
                return
            self.popen = spare = spares.pop()
            state = {"environment": dict(os.environ), "folder": str(Path.cwd())}
            spare.stdin.write(json.dumps(state).encode() + b"\n")
            gateway_io.Popen2IO.__init__(self, spare.stdin, spare.stdout, execmodel)

    gateway_io.Popen2IOMaster = WorkerIO


def _most_workers(arguments):
    counts = [int(word[2:]) for word in arguments if re.fullmatch(r"-n\d", word)]
    return _AUTO_WORKERS if "auto" in arguments else max(counts, default=0)


def become_pytest(arguments, environment, folder, new_engines):
    interpreter.enter(environment, folder)
    for descriptor, (name, mode) in enumerate([(os.devnull, "r"), ("stdout", "w"), ("stderr", "w")]):
        with Path(name).open(mode) as file:
            os.dup2(file.fileno(), descriptor)
    sys.path[:0] = [str(Path(path).absolute()) for path in environment["PYTHONPATH"].split(os.pathsep)]
    run_pytest(arguments, new_engines)


def run_pytest(arguments, new_engines=False):
    # xdist gives its workers the path that it saw when it was imported.
    sys.modules["xdist.plugin"]._sys_path[:] = sys.path
    forker = None if new_engines else EngineForker()
    fork_workers(_most_workers(arguments), forker)
    sys.argv[1:] = arguments
    runpy.run_module("pytest", run_name="__main__", alter_sys=True)


def run_command():
    EngineForker()
    runpy.run_module("pytest_infer", run_name="__main__", alter_sys=True)


def main():
    interpreter.preload()
    if request := serve():
        interpreter.finish(lambda: become_pytest(**request))
