"""Lists Android devices, copies files to them and runs programs on them, through adb."""

from __future__ import annotations

import hashlib
import os
import re
import shlex
import shutil
import socket
import subprocess
import uuid
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from pytest_infer.errors import EngineError, Unavailable

_ROOT = "/data/local/tmp/pytest-infer"
_ADVICE = {"unauthorized": "accept the prompt on its screen", "offline": "plug it in again"}


def serials() -> list[str]:
    """The devices that are ready. ANDROID_SERIAL narrows them to one, as it does for adb itself."""
    try:
        listing = _adb("devices")
    except EngineError as error:
        raise Unavailable(str(error)) from None
    states = dict(re.findall(r"^([^\t\n]+)\t(.+?)\s*$", listing, re.M))
    only = os.environ.get("ANDROID_SERIAL")
    if ready := [
        serial for serial, state in states.items() if state == "device" and only in (None, "", serial)
    ]:
        return ready
    seen = "".join(
        f" {serial} is {state}: {_ADVICE.get(state, 'see `adb devices`')}."
        for serial, state in states.items()
        if state != "device"
    )
    which = f" with ANDROID_SERIAL={only}" if only else ""
    raise Unavailable(f"adb finds no Android device{which}.{seen or ' Connect one with USB debugging on.'}")


def properties(serial: str) -> dict[str, str]:
    return dict(re.findall(r"^\[(.+?)\]: \[(.*)\]", _adb("-s", serial, "shell", "getprop"), re.M))


class Folder:
    """A temporary folder on a device, in which one program runs at a time."""

    def __init__(self, serial: str) -> None:
        self._serial = serial
        host = hashlib.sha256(socket.gethostname().encode()).hexdigest()[:8]
        self.path = f"{_ROOT}/{host}-{os.getpid()}-{uuid.uuid4().hex[:8]}"
        # An engine that was killed left its files, and perhaps a program that would slow every later one.
        listing = self._shell(f"mkdir -p {self.path} && ls {_ROOT}")
        for name, pid in re.findall(rf"\b({host}-(\d{{1,9}})-[0-9a-f]{{8}})\b", listing):
            if _has_ended(int(pid)):
                self._remove(f"{_ROOT}/{name}")

    def push(self, files: Iterable[Path]) -> None:
        _adb("-s", self._serial, "push", *(str(file.absolute()) for file in files), self.path + "/")

    def pull(self, names: Iterable[str], target: Path) -> None:
        _adb("-s", self._serial, "pull", *(f"{self.path}/{name}" for name in names), str(target.absolute()))

    def run(
        self, command: Sequence[str], environment: Mapping[str, str], *, stale: Sequence[str], fatal: str
    ) -> str:
        """The output of a pushed program, which is stopped at a line that matches `fatal`.

        The files `stale` are removed first. The exit status is not given, since old devices drop it.
        """
        steps = [
            f"cd {self.path}",
            shlex.join(["rm", "-f", "pid", *stale]),
            shlex.join(["chmod", "755", command[0]]),
            "echo $$ > pid",
            *(f"export {name}={shlex.quote(value)}" for name, value in environment.items()),
            f"exec {shlex.join(command)} 2>&1",
        ]
        lines = []
        with subprocess.Popen(
            [_program(), "-s", self._serial, "shell", " && ".join(steps)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        ) as process:
            for line in process.stdout or ():
                lines.append(line)
                if re.search(fatal, line):
                    self._shell(_stop(self.path))
                    process.kill()
                    break
        return "".join(lines)

    def close(self) -> None:
        # If the device was unplugged, this error would hide the first one.
        with suppress(EngineError):
            self._remove(self.path)

    def _remove(self, path: str) -> None:
        self._shell(f"{_stop(path)}; rm -rf {path}")

    def _shell(self, script: str) -> str:
        return _adb("-s", self._serial, "shell", script)


def _stop(folder: str) -> str:
    """A script that kills the folder's program, which can outlive adb, unless its pid has been reused."""
    return (
        f'p=$(cat {folder}/pid 2>/dev/null); if [ "/proc/$p/cwd" -ef {folder} ]; then kill -9 "$p"; fi; true'
    )


def _has_ended(pid: int) -> bool:
    try:
        if os.name == "posix":
            os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def _program() -> str:
    named = os.environ.get("ADB")
    if path := shutil.which(named or "adb"):
        return path
    raise Unavailable(
        f"There is no adb {f'at ADB={named}' if named else 'on PATH'}. "
        "Install Android's platform tools, or set ADB to the program's path."
    )


def _adb(*arguments: str) -> str:
    done = subprocess.run(
        [_program(), *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    )
    if done.returncode:
        raise EngineError(f"adb {' '.join(arguments[:3])} failed: {done.stdout.strip()[-1000:]}")
    return done.stdout
