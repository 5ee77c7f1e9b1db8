"""Says which backends work here, and what would disturb timing.

Exits 1 if a named backend does not work. With no names, exits 1 if the default backend does not.
"""

from __future__ import annotations

import argparse
import platform
import sys
import uuid
from contextlib import closing
from importlib.metadata import version

from pytest_infer import settings
from pytest_infer.backends import jetson, registry
from pytest_infer.cli import terminal
from pytest_infer.cli.doctor import backends
from pytest_infer.cli.doctor import machine as disturbances
from pytest_infer.devices import cores, machine
from pytest_infer.engine.progress import Progress
from pytest_infer.engine.session import Session
from pytest_infer.wording import counted


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "backends",
        nargs="*",
        metavar="BACKEND",
        help="check only these, and require them to work (default: all)",
    )
    parser.add_argument(
        "--option",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="an option for the backends; repeatable",
    )
    parser.add_argument("--remote", metavar="SPEC", help="check this board, as --infer-remote names it")


def run(arguments: argparse.Namespace) -> int:
    named = (
        settings.checked(settings.names, " ".join(arguments.backends), "BACKEND")
        if arguments.backends
        else ()
    )
    for name in named:
        registry.address_of(name)
    options = settings.checked(settings.assignments, arguments.option, "--option")
    chosen = settings.Settings(options=options, remotes=(arguments.remote,) if arguments.remote else ())
    problems = []
    if chosen.remotes:
        if not (known := _describe_board(chosen)):
            return 1
    else:
        known = registry.names()
        _describe_machine()
        # This runs before the backends are tried, since trying them would show up as load on the CPUs.
        problems = disturbances.find()
    print("\nbackends", flush=True)
    names = named or list(dict.fromkeys([registry.DEFAULT, *known]))
    room = max(map(len, names)) + 2
    required = named or [registry.DEFAULT]
    lacking = []
    for name, finding in zip(names, backends.each(names, chosen), strict=True):
        terminal.say(finding.text, f"  {name:<{room}}{finding.state:<8}")
        sys.stdout.flush()
        if finding.state in ("absent", "broken") and name in required:
            lacking.append(name)
    print("\ntiming")
    all_clear = (
        "Nothing found that would disturb it." if sys.platform == "linux" else "Examined on Linux only."
    )
    for problem in ["Not examined on a board."] if chosen.remotes else problems or [all_clear]:
        terminal.say(problem, "  - ")
    print()
    terminal.say(f"Not ready: {', '.join(lacking)}." if lacking else f"Ready: {', '.join(required)}.")
    return 1 if lacking else 0


def _describe_board(chosen: settings.Settings) -> list[str]:
    """The backends to try there, or none if it cannot be used."""
    from pytest_infer.engine.boards.link import LinkLost

    with closing(Session(chosen, uuid.uuid4().hex, Progress())) as session:
        try:
            (board,) = session.boards.require_all()
        except LinkLost as error:
            terminal.say(str(error))
            return []
    terminal.say(f"{board.name}: Python {board.python}")
    terminal.say(", ".join(value for key, value in board.machine.items() if key != "instruction_sets"))
    return registry.names_on_boards()


def _describe_machine() -> None:
    facts = machine.fingerprint()
    packages = ", ".join(f"{name} {version(name)}" for name in ("pytest-infer", "pytest"))
    terminal.say(f"{packages}, Python {platform.python_version()}, {facts['system']} {facts['architecture']}")
    power = f", power mode {mode}" if (mode := jetson.power_mode()) else ""
    terminal.say(f"{facts['cpu']}, {counted(len(cores.usable_cores()), 'usable core')}{power}")
    if module := jetson.module():
        terminal.say("; ".join(filter(None, [module, jetson.clocks()])))
    if advice := jetson.offline_cores_advice():
        terminal.say(advice)
