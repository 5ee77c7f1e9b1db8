"""A quick `python` for the doubles of vendors' programs, and for the commands of shell scripts.

It is a small client. A server forks the process that runs the script, on the client's streams, and that
process ends if the client is killed.
"""

import gc
import importlib
import marshal
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

from forks import interpreter

_PRELOADED = ("argparse", "numpy.random", "onnx", "onnxruntime", "pkgutil", "yaml")
_MAX_REQUEST_BYTES = 1 << 20
# It imports only what is built in, since even `os` would double its time.
_CLIENT = """\
#!{python} -IS
import _socket, marshal, posix, sys

channel = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
channel.connect({address!r})
request = marshal.dumps((sys.argv[1 + (sys.argv[1] == "-u") :], posix.environ, posix.getcwd()))
streams = b"".join(number.to_bytes(4, sys.byteorder) for number in range(3))
channel.sendmsg([request], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, streams)])
posix._exit(int(channel.recv(32) or 1))
"""


@contextmanager
def serving(*, for_pytest=False):
    """Gives the path of a program that runs a script as `python` does."""
    if sys.platform != "linux":
        yield sys.executable
        return
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener,
    ):
        address, client = str(Path(folder, "socket")), Path(folder, "python")
        listener.bind(address)
        listener.listen()
        client.write_text(_CLIENT.format(python=sys.executable, address=address))
        client.chmod(0o755)
        with subprocess.Popen(
            interpreter.command(__name__, str(listener.fileno()), *["pytest"] * for_pytest),
            stdin=subprocess.PIPE,
            pass_fds=[listener.fileno()],
            env={**os.environ, **interpreter.IMPORT_VARIABLES},
        ):
            listener.close()
            yield str(client)


def main():
    if "pytest" in sys.argv:
        interpreter.preload()
        importlib.import_module("forks.runs")
    for name in _PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    listener = socket.socket(fileno=int(sys.argv[1]))
    signal.signal(signal.SIGCHLD, lambda *_: _reap())
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as client:
            if os.fork() == 0:
                listener.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                interpreter.finish(_run_for, client)


def _reap():
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _run_for(client):
    request, streams, _, _ = socket.recv_fds(client, _MAX_REQUEST_BYTES, 3)
    arguments, environment, folder = marshal.loads(request)
    threading.Thread(target=_end_with, args=[client], daemon=True).start()
    interpreter.adopt(streams, [0, 1, 2])
    interpreter.enter({os.fsdecode(name): os.fsdecode(value) for name, value in environment.items()}, folder)
    sys.dont_write_bytecode = bool(os.environ.get("PYTHONDONTWRITEBYTECODE"))
    sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    status = interpreter.status_of(interpreter.run_script, arguments)
    # Whoever reads the output need not wait until this process has given back its memory.
    os.closerange(0, 3)
    client.sendall(b"%d" % status)
    os._exit(0)


def _end_with(client):
    client.recv(1)
    os._exit(1)
