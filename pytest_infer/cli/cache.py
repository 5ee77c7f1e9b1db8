"""Lists or clears the cache of derived models and built engines. Entries that a run is using are kept."""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from tabulate import tabulate

from pytest_infer.cli import terminal
from pytest_infer.errors import InputError
from pytest_infer.storage import cache, eviction, run_folder
from pytest_infer.storage.eviction import Stored
from pytest_infer.wording import counted, printable

_DIGEST_CHARS = 8
_OTHER_COLUMNS_CHARS = 40


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("list", "clear"), default="list", help="default: list")
    parser.add_argument(
        "--cache",
        type=Path,
        metavar="DIR",
        help="the folder, if --infer-cache moved it (default: ~/.cache/pytest-infer)",
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.cache and not arguments.cache.expanduser().is_dir():
        raise InputError(f"There is no folder {arguments.cache}. Give --cache the folder of --infer-cache.")
    folder = (arguments.cache or cache.default_folder()).expanduser()
    if not folder.exists():
        print(printable(f"{folder}: {_total([])}"))
    elif arguments.action == "clear":
        _clear(folder)
    else:
        _list(folder)
    return 0


def _entries(folder: Path) -> list[Stored]:
    return [stored for stored in eviction.survey(folder) if stored.size_bytes]


def _in_use(folder: Path, entries: Sequence[Stored]) -> set[Stored]:
    # A read-only cache cannot be locked, so none of its entries is shown as in use.
    with suppress(OSError):
        if entries:
            with run_folder.claims(folder) as is_claimed:
                return {stored for stored in entries if is_claimed(stored.entry_dir.name)}
    return set()


def _list(folder: Path) -> None:
    entries = _entries(folder)
    in_use = _in_use(folder, entries)
    rows = [
        [
            stored.entry_dir.name[:_DIGEST_CHARS],
            _size(stored.size_bytes),
            "in use" if stored in in_use else _last_use(stored),
            _described(stored),
        ]
        for stored in reversed(entries)
    ]
    if rows:
        print(
            tabulate(
                rows,
                ["entry", "size", "last used", "made for"],
                colalign=["left", "right", "left", "left"],
                maxcolwidths=[None, None, None, max(20, terminal.width() - _OTHER_COLUMNS_CHARS)],
                disable_numparse=True,
            )
        )
    print(printable(f"{folder}: {_total(entries)}"))


def _clear(folder: Path) -> None:
    before = _entries(folder)
    try:
        eviction.clear(folder)
    except OSError as error:
        raise InputError(
            f"The cache {folder} cannot be cleared: {error.strerror}. Clear it as a user who can write there."
        ) from None
    left = _entries(folder)
    homes = {stored.entry_dir for stored in left}
    print(
        printable(
            f"{folder}: removed {_total([stored for stored in before if stored.entry_dir not in homes])}"
        )
    )
    if left:
        print(f"kept {_total(left)}: in use by a run, or another user's")


def _last_use(stored: Stored) -> str:
    return f"{datetime.fromtimestamp(stored.used_s):%Y-%m-%d %H:%M}" if stored.used_s else "never"


def _described(stored: Stored) -> str:
    try:
        key = json.loads((stored.entry_dir / cache.RECORD).read_bytes())["key"]
        facts = {name: str(value) for name, value in key.items() if value not in (None, {}, [])}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return "an unfinished build"
    short = (f"{name}={value[:_DIGEST_CHARS] if len(value) > 32 else value}" for name, value in facts.items())
    return printable(" ".join(short)) or "?"


def _total(entries: Sequence[Stored]) -> str:
    size = _size(sum(stored.size_bytes for stored in entries))
    return f"{counted(len(entries), 'entry', 'entries')}, {size}"


def _size(size_bytes: int) -> str:
    units = {"GB": 10**9, "MB": 10**6, "kB": 10**3}
    sizes = (f"{size_bytes / scale:.1f} {unit}" for unit, scale in units.items() if size_bytes >= scale)
    return next(sizes, f"{size_bytes} B")
