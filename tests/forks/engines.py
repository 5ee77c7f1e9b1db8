"""Forks the engines of a run from a copy of its process that is taken before pytest starts.

An engine is still a child of the process that asked for it, with its own environment, output and signals.
The pytest of another revision is started as an engine is, so it is forked too.
"""

import atexit
import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path
from types import ModuleType

from forks import interpreter
from pytest_infer.comparison.revision.isolation import STARTUP_FILE

_PR_SET_CHILD_SUBREAPER = 36
_MAX_REQUEST_BYTES = 1 << 20
_MAX_DESCRIPTORS = 16
_start_new = subprocess.Popen._execute_child
_prctl = ctypes.CDLL(None).prctl
# qemu-user has no such call.
_CAN_ADOPT = _prctl(_PR_SET_CHILD_SUBREAPER, 0) == 0


class EngineForker:
    """Takes over each `subprocess.Popen` of this process that would start an engine in this interpreter."""

    def __init__(self):
        self._start_variables = _start_variables(os.environ)
        self._lock = threading.Lock()
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._pid = self._start_server(theirs)
        subprocess.Popen._execute_child = lambda *arguments: self._start(*arguments)
        atexit.register(self.close)

    def _start_server(self, channel):
        if (pid := os.fork()) == 0:
            self._channel.close()
            interpreter.finish(_serve, channel)
        return pid

    def abandon(self):
        """Leaves this forker to the process that made it, in a fork of that process."""
        atexit.unregister(self.close)
        subprocess.Popen._execute_child = _start_new
        self._channel.close()

    def close(self):
        self.abandon()
        os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)

    def _can_fork(self, command, environment):
        return (
            _CAN_ADOPT
            and isinstance(command, list)
            and command[:2] == [sys.executable, "-u"]
            and Path(command[2]).name == "boot.py"
            and _start_variables(environment) == self._start_variables
            and (_is_pytest(command[2]) or interpreter.IMPORT_VARIABLES.items() <= environment.items())
        )

    def _start(self, popen, *arguments):
        command, _, _, _, passed, folder, environment = arguments[:7]
        pipes = arguments[10:16]
        environment = dict(environment or os.environ)
        if not self._can_fork(command, environment):
            return _start_new(popen, *arguments)
        standard = [number if given == -1 else given for number, given in enumerate(pipes[::3] + pipes[5:])]
        request = {
            "arguments": list(map(str, command[2:])),
            "environment": environment,
            "folder": str(folder or Path.cwd()),
            "numbers": [0, 1, 2, *passed],
            "cpus": list(os.sched_getaffinity(0)),
        }
        with self._lock:
            # The engine's first parent ends at once, and the kernel then hands the engine to this process.
            _prctl(_PR_SET_CHILD_SUBREAPER, 1)
            try:
                socket.send_fds(self._channel, [json.dumps(request).encode()], [*standard, *passed])
                popen.pid = int(self._channel.recv(32))
            finally:
                _prctl(_PR_SET_CHILD_SUBREAPER, 0)
        popen._child_created = True
        popen._close_pipe_fds(*pipes)


class SpawnedEngineForker(EngineForker):
    """Forks from a new interpreter, for a test's own process, which has threads and much else in it."""

    def _start_server(self, channel):
        os.set_inheritable(channel.fileno(), True)
        command = interpreter.command(__name__, str(channel.fileno()))
        return os.posix_spawn(command[0], command, {**os.environ, **interpreter.IMPORT_VARIABLES})


def main():
    interpreter.preload()
    _serve(socket.socket(fileno=int(sys.argv[1])))


def _is_pytest(script):
    """Whether the script is that of another revision's pytest, which has engines of its own."""
    return Path(script).parent == STARTUP_FILE.parents[1]


def _start_variables(environment):
    """Leaves out the folder that another revision has first on its path, which `_become_engine` sees to."""
    paths = environment.get("PYTHONPATH", "").removeprefix(f"{STARTUP_FILE.parent}{os.pathsep}")
    return interpreter.start_variables({**environment, "PYTHONPATH": paths})


def _serve(channel):
    # Ctrl-C is for pytest, and its pipes must close when it ends.
    os.setpgid(0, 0)
    interpreter.adopt([os.open(os.devnull, os.O_RDWR) for _ in range(3)], [0, 1, 2])
    while True:
        request, descriptors, _, _ = socket.recv_fds(channel, _MAX_REQUEST_BYTES, _MAX_DESCRIPTORS)
        if not request:
            return
        ours, theirs = socket.socketpair()
        if (first_parent := os.fork()) == 0:
            if engine := os.fork():
                theirs.sendall(b"%d" % engine)
                os._exit(0)
            channel.close()
            ours.close()
            # The engine checks who its parent is, so it waits until it has been handed over.
            theirs.recv(1)
            theirs.close()
            interpreter.finish(_become_engine, descriptors, json.loads(request))
        os.waitpid(first_parent, 0)
        channel.sendall(ours.recv(32))
        ours.close()
        theirs.close()
        for descriptor in descriptors:
            os.close(descriptor)


def _become_engine(descriptors, request):
    interpreter.adopt(descriptors, request["numbers"])
    interpreter.enter(request["environment"], request["folder"])
    os.sched_setaffinity(0, request["cpus"])
    if _is_pytest(request["arguments"][0]):
        EngineForker()
    if os.environ.get("PYTHONPATH", "").startswith(str(STARTUP_FILE.parent)):
        sys.path.insert(0, str(STARTUP_FILE.parent))
        # `run_script` loads this module again, and so finds that folder's.
        sys.modules["sitecustomize"] = ModuleType("sitecustomize")
    interpreter.run_script(request["arguments"])
