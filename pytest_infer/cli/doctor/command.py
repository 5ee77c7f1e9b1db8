"""Says which backends work here, and what would disturb timing.

Exits 0 if the default backend works, or all of those named, and otherwise 1.
"""

from __future__ import annotations

import argparse
import platform
import sys
from importlib.metadata import version

from pytest_infer import settings
from pytest_infer.backends import drivers, registry
from pytest_infer.cli import terminal
from pytest_infer.cli.doctor import backends
from pytest_infer.cli.doctor import machine as disturbances
from pytest_infer.devices import cores, machine
from pytest_infer.wording import counted

_DEFAULT = "cpu"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "backends", nargs="*", metavar="BACKEND", help="look at these alone, and require them (default: all)"
    )


def run(arguments: argparse.Namespace) -> int:
    named = (
        settings.checked(settings.names, " ".join(arguments.backends), "BACKEND")
        if arguments.backends
        else ()
    )
    for name in named:
        registry.address_of(name)
    _describe_machine()
    # Before the probes, which would count as load.
    troubles = disturbances.find()
    print("\nbackends", flush=True)
    names = named or list(dict.fromkeys([_DEFAULT, *registry.names()]))
    room = max(map(len, names)) + 2
    lacking = []
    for name, finding in zip(names, backends.each(names), strict=True):
        terminal.say(finding.text, f"  {name:<{room}}{finding.state:<8}")
        sys.stdout.flush()
        lacking += [name] if finding.state != "ok" and name in (named or [_DEFAULT]) else []
    print("\ntiming")
    calm = "Nothing found that would disturb it." if sys.platform == "linux" else "Examined on Linux only."
    for trouble in troubles or [calm]:
        terminal.say(trouble, "  - ")
    print()
    terminal.say(
        f"Not ready: {', '.join(lacking)}." if lacking else f"Ready: {', '.join(named or [_DEFAULT])}."
    )
    return 1 if lacking else 0


def _describe_machine() -> None:
    facts = machine.fingerprint()
    packages = ", ".join(f"{name} {version(name)}" for name in ("pytest-infer", "pytest"))
    terminal.say(f"{packages}, Python {platform.python_version()}, {facts['system']} {facts['architecture']}")
    power = f", power mode {mode}" if (mode := drivers.power_mode()) else ""
    terminal.say(f"{facts['cpu']}, {counted(len(cores.usable_cores()), 'usable core')}{power}")
