"""Chooses the subcommand, and turns its failures into a message and an exit status."""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from pytest_infer.errors import InferError, suggest

_ERROR, _INTERRUPTED, _PIPE_CLOSED = 2, 130, 141
_COMMANDS = {
    "doctor": "say which backends work here, and what would disturb timing",
    "init": "write a first test for a model, or for a ByteMLPerf workload",
    "show": "print the table of saved results",
    "report": "write saved results in another format, or the history of many runs",
    "best": "name the fastest case of each model that keeps some limits",
    "import": "turn vendor logs into results",
    "merge": "join the results of several jobs",
    "compare": "compare new results or logs with old ones; exits 1 on a regression",
    "cache": "list or clear the cache of builds",
}
# Each is a module or a class with `configure(parser)`, `run(arguments)` and a docstring for --help.
_HANDLERS = {
    "doctor": "doctor.command",
    "init": "init.command",
    "show": "convert:Show",
    "report": "convert:Report",
    "best": "best",
    "import": "convert:Import",
    "merge": "convert:Merge",
    "compare": "compare",
    "cache": "cache",
}


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = _run(sys.argv[1:] if argv is None else argv)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # Without this, Python prints another error when it flushes stdout at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except InferError as error:
        return _fail(str(error))
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}." if error.filename else str(error))
    except Exception as error:  # Python would exit with 1, which a CI job reads as a regression.
        if sys.flags.dev_mode:
            raise
        return _fail(f"{type(error).__name__}: {error}\nThis is a bug. PYTHONDEVMODE=1 shows where.")
    return status


def _run(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="pytest-infer",
        description="Sets up tests of ML models, and works with their results. pytest runs the tests.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="store_true", help="print the version and exit")
    subparsers = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND")
    chosen = next((word for word in argv if not word.startswith("-")), None)
    if chosen is not None and chosen not in _COMMANDS:
        return _fail(f"There is no command {chosen!r}. {suggest(chosen, _COMMANDS)}")
    for name, summary in _COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, allow_abbrev=False)
        # Only the chosen subcommand is imported, so that one which needs no numpy starts quickly.
        if name == chosen:
            module_name, _, class_name = _HANDLERS[name].partition(":")
            module = import_module(f"{__package__}.{module_name}")
            handler = getattr(module, class_name) if class_name else module
            subparser.description = handler.__doc__
            handler.configure(subparser)
    arguments = parser.parse_args(argv)
    if arguments.version:
        from importlib.metadata import version

        print("pytest-infer", version("pytest-infer"))
        return 0
    if chosen is None:
        parser.print_help(sys.stderr)
        return _ERROR
    return int(handler.run(arguments))


def _fail(message: str) -> int:
    from pytest_infer.settings.secrets import for_terminal

    print("pytest-infer: error:", for_terminal(message), file=sys.stderr)
    return _ERROR
