"""Reaches the cache and the remotes of the user's DVC project, and writes nothing in it."""

from __future__ import annotations

import configparser
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pytest_infer.comparison.revision import git
from pytest_infer.errors import InputError
from pytest_infer.storage import full_disk

# DVC reads these settings as paths from the folder of the file that has them.
_PATH_SETTINGS = (
    "cert_path",
    "configpath",
    "credentialpath",
    "dir",
    "gdrive_service_account_json_file_path",
    "gdrive_user_credentials_file",
    "key_path",
    "keyfile",
    "url",
)
_OUTPUT_LINES = 12


@dataclass(frozen=True)
class Project:
    """The `.dvc` folder of a project, in the work tree and in the other side's checkout."""

    folder: Path
    other_folder: Path

    def cached(self, md5: str) -> Path | None:
        """The readable file that DVC's cache has for a hash, in the layout of DVC 3 or of DVC 2."""
        files = (self._cache / layout / md5[:2] / md5[2:] for layout in ("files/md5", ""))
        return next((file for file in files if os.access(file, os.R_OK) and file.is_file()), None)

    def pull(self, pointer: Mapping[str, Any], scratch: Path, subject: str) -> None:
        """Has DVC fetch a pointer's output into `scratch`, a new project with the user's remotes.

        `dvc get` is not used, because it opens the user's project, and writes in its `.dvc` folder.
        """
        program = _program(subject)
        # The change may have moved to another remote, with or without the old files.
        choices = [self._settings(each / "config") for each in (self.folder, self.other_folder)]
        for settings in choices[: 1 if choices[0] == choices[1] else 2]:
            shutil.rmtree(scratch, ignore_errors=True)
            (scratch / ".dvc").mkdir(parents=True)
            (scratch / "wanted.dvc").write_text(json.dumps(pointer, default=str))
            done = _run([*program, "pull", "wanted.dvc"], scratch, settings)
            if done.returncode == 0:
                return
            full_disk.raise_if_reported(done.stdout)
        said = "\n".join(done.stdout.strip().splitlines()[-_OUTPUT_LINES:])
        raise InputError(
            f"--infer-against: DVC cannot fetch {subject}. Check that `dvc pull` works here, and that "
            f"`dvc push` was run at that commit.\nDVC says: {said}"
        )

    @cached_property
    def _cache(self) -> Path:
        home = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
        of_user = Path(os.environ.get("DVC_GLOBAL_CONFIG_DIR") or home / "dvc")
        settings = _read(of_user / "config", of_user)
        settings.read_dict(self._settings(self.folder / "config"))
        return Path(settings.get("cache", "dir", fallback=str(self.folder / "cache")).strip("'\""))

    def _settings(self, shared: Path) -> configparser.ConfigParser:
        settings = _read(shared, self.folder)
        settings.read_dict(_read(self.folder / "config.local", self.folder))
        return settings


def _read(file: Path, start: Path) -> configparser.ConfigParser:
    """The settings of a file that may be absent, with its paths made absolute from `start`."""
    settings = configparser.ConfigParser(interpolation=None, strict=False, delimiters=("=",))
    try:
        lines = file.read_text().splitlines() if file.exists() else []
        settings.read_file(line.strip() for line in lines)
    except (OSError, ValueError, configparser.Error):
        # The parser's message quotes the line, which may hold a password.
        raise InputError(
            f"--infer-against: DVC's settings in {file} cannot be read. Mend the file, so that "
            "`dvc config --list` works."
        ) from None
    for section in settings.values():
        for key in _PATH_SETTINGS:
            if (value := section.get(key, "").strip("'\"")) and "://" not in value:
                section[key] = f'"{os.path.normpath(start / Path(value).expanduser())}"'
    return settings


def _program(subject: str) -> list[str]:
    if found := shutil.which("dvc"):
        return [found]
    if (spec := find_spec("dvc")) and spec.origin:
        return [sys.executable, "-m", "dvc"]
    raise InputError(
        f"--infer-against needs DVC to fetch {subject}, which DVC's cache lacks, and `dvc` is not installed. "
        "Install it with the extra for your remote, as with `pip install 'dvc[s3]'`."
    )


def _run(
    command: list[str], project: Path, settings: configparser.ConfigParser
) -> subprocess.CompletedProcess[str]:
    (project / ".dvc/config.local").write_text(
        "[core]\nno_scm = true\ncheck_update = false\nanalytics = false\nautostage = false\n"
        '[cache]\ndir = cache\ntype = "reflink,copy"\n'
    )
    variables = {"DVC_NO_ANALYTICS": "1", "DVC_SITE_CACHE_DIR": str(project / ".dvc/site")}
    # The settings may hold a password, so they stay out of our cache, which CI may save.
    with tempfile.NamedTemporaryFile("w") as file:
        settings.write(file)
        file.flush()
        (project / ".dvc/config").symlink_to(file.name)
        try:
            return subprocess.run(
                command,
                cwd=project,
                env=git.without_local(os.environ) | variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
            )
        except OSError as error:
            raise InputError(
                f"--infer-against needs DVC, and {command[0]} cannot be started: {error.strerror}. "
                "Install it again."
            ) from None
