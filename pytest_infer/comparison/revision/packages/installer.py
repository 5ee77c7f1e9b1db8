"""Installs one pinned package into a folder, with uv."""

from __future__ import annotations

import ast
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import distribution
from importlib.util import find_spec
from pathlib import Path

from pytest_infer.comparison.revision.packages.pins import Pin
from pytest_infer.comparison.revision.prepare import run_command

# For each of pip's settings: uv's variable, and what separates the items of a list in it.
_FROM_PIP = {
    "index-url": ("UV_INDEX_URL", " "),
    "extra-index-url": ("UV_EXTRA_INDEX_URL", " "),
    "find-links": ("UV_FIND_LINKS", ","),
    "trusted-host": ("UV_INSECURE_HOST", " "),
    "cert": ("SSL_CERT_FILE", " "),
    "client-cert": ("SSL_CLIENT_CERT", " "),
}
_PIP_SECTIONS = ("global", "install", ":env:")


@dataclass(frozen=True)
class Installer:
    """uv, with the user's index settings. It runs in `folder`, where it finds the project's own."""

    folder: Path
    variables: Mapping[str, str]
    timeout_s: float
    tick: Callable[[], None]

    def install(self, pin: Pin, target: Path) -> None:
        """Installs the package without its requirements, or raises CommandFailed."""
        lines = [*pin.options, " --hash=".join([str(pin), *pin.hashes])]
        if self._pip_settings.get("no-index", "").lower() in ("1", "true", "yes", "on"):
            lines.insert(0, "--no-index")
        variables = {
            name: separator.join(self._pip_settings[key].split())
            for key, (name, separator) in _FROM_PIP.items()
            if key in self._pip_settings
        }
        if pin.file.endswith(".txt") and not self._is_uv_user:
            # pip looks for a version in every index, and uv by default only in the first that has the name.
            variables["UV_INDEX_STRATEGY"] = "unsafe-best-match"
        # A URL may hold a password, so it stays out of the command line and the cache.
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".txt") as file:
            print(*lines, sep="\n", file=file, flush=True)
            words = [*_uv(), "pip", "install", "--quiet", "--color=never", "--no-deps", "-r", file.name]
            words += [f"--python={sys.executable}", f"--target={target}"]
            # Compiling at the first import would count in that load's time and memory.
            words.append("--compile-bytecode")
            run_command(words, self.folder, variables | dict(self.variables), self.timeout_s, self.tick)

    @property
    def _is_uv_user(self) -> bool:
        return (distribution("pytest").read_text("INSTALLER") or "").strip() == "uv"

    @cached_property
    def _pip_settings(self) -> dict[str, str]:
        """pip's settings, which uv does not read, unless uv made this environment."""
        if self._is_uv_user or not find_spec("pip"):
            return {}
        listing = subprocess.run(
            [sys.executable, "-m", "pip", "config", "list"],
            env=self.variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        ).stdout
        found = {}
        for section in _PIP_SECTIONS:
            for name, _, value in (line.partition("=") for line in listing.splitlines()):
                if name.startswith(f"{section}."):
                    with suppress(ValueError, SyntaxError):
                        found[name.removeprefix(f"{section}.")] = str(ast.literal_eval(value))
        return found


def _uv() -> list[str]:
    places = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])
    return [program] if (program := shutil.which("uv", path=places)) else [sys.executable, "-m", "uv"]
