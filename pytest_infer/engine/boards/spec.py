"""Reads the gateway specs of `--infer-remote`, and names their boards."""

from __future__ import annotations

import shlex
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import execnet
from execnet import gateway_io

from pytest_infer.errors import InputError

_KINDS = ("ssh", "popen", "vagrant_ssh")
_KEYS = {
    *_KINDS,
    "python",
    "id",
    "ssh_config",
    "chdir",
    "nice",
    "execmodel",
    "dont_write_bytecode",
    "env",
    "_spec",
}
_EXAMPLE = "Write it as ssh=HOST, ssh=HOST//python=PATH or popen//python=PATH."
# A password prompt would hang a CI job.
_SSH_OPTIONS = ["-o", "BatchMode=yes", "-o", "ConnectTimeout=10", "-T"]


@dataclass(frozen=True)
class BoardSpec:
    """A board's name, and how to reach it."""

    name: str
    gateway: execnet.XSpec

    def command(self) -> list[str]:
        """The command that starts the board's Python. ssh does not compress, which would slow a LAN."""
        if self.gateway.ssh:
            ssh, *rest = (each for each in gateway_io.ssh_args(self.gateway) if each != "-C")
            return [ssh, *_SSH_OPTIONS, *rest]
        make = gateway_io.vagrant_ssh_args if self.gateway.vagrant_ssh else gateway_io.popen_args
        return make(self.gateway)


def parse(texts: Sequence[str]) -> list[BoardSpec]:
    gateways = [_gateway(text) for text in texts]
    names = [_name(each) for each in gateways]
    counts, seen = Counter(names), Counter[str]()
    specs = []
    for name, gateway in zip(names, gateways, strict=True):
        seen[name] += 1
        gateway.id = name if counts[name] == 1 else f"{name}-{seen[name]}"
        specs.append(BoardSpec(gateway.id, gateway))
    return specs


def _gateway(text: str) -> execnet.XSpec:
    # xdist's count of workers means nothing here, where each device gets one.
    count, star, rest = text.partition("*")
    try:
        gateway = execnet.XSpec(rest if star and count.isdecimal() else text)
        int(gateway.nice or 0)
    except (ValueError, AttributeError, IndexError) as error:
        raise InputError(f"--infer-remote cannot be {text!r}: {error}. {_EXAMPLE}") from None
    given = {key: value for key, value in vars(gateway).items() if value is not None}
    if given.keys() & {"socket", "via"}:
        raise InputError(
            f"--infer-remote cannot be {text!r}: it takes neither a socket server, which anyone could use, "
            "nor a proxy. Use ssh, with ProxyJump in its configuration for a host in between."
        )
    lacks_value = any(
        value is True for key, value in given.items() if key not in ("popen", "dont_write_bytecode")
    )
    if given.keys() - _KEYS or len(given.keys() & set(_KINDS)) != 1 or lacks_value:
        raise InputError(f"--infer-remote cannot be {text!r}. {_EXAMPLE}")
    # Few boards have a `python`, which is execnet's default.
    gateway.python = gateway.python or (shlex.quote(sys.executable) if gateway.popen else "python3")
    gateway.execmodel = "thread"
    return gateway


def _name(gateway: execnet.XSpec) -> str:
    if gateway.id:
        return gateway.id
    words = (gateway.ssh or gateway.vagrant_ssh or "popen").split() or ["ssh"]
    # An option's value follows the option, and the host does not.
    hosts = [now for before, now in zip(["", *words], words, strict=False) if "-" not in (before[:1], now[0])]
    return (hosts or words)[-1].rpartition("@")[2]
