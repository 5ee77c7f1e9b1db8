"""Models on the Hugging Face hub: a file, `hf://owner/repo[@revision]/file`, or a whole repository."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from pytest_infer.errors import InputError
from pytest_infer.extras import import_optional
from pytest_infer.models.onnx.outline import read_outline
from pytest_infer.storage.cache import Cache, copy_files

SCHEME = "hf://"
_ADDRESS = re.compile(
    r"hf://(?P<repo>[\w.-]+/[\w.-]+)(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?"
    r"(?:/(?P<file>.*[^/])|/?)"
)
# What transformers needs of a repository. Its other formats, its pickles and its code are left on the hub.
_NEEDED = ["*.json", "*.safetensors", "*.model", "*.tiktoken", "merges.txt", "vocab.txt"]
# sentence-transformers keeps each further module in a numbered folder, such as 1_Pooling.
_MODULES, _OTHER_FOLDERS = "[0-9]*/", "[!0-9]*/*"
_DESCRIPTION = ["config.json", "modules.json"]


@dataclass(frozen=True)
class HubFile:
    """The parts of an `hf://` address."""

    repo: str
    revision: str | None
    file: str
    """It is empty for a whole repository."""

    @classmethod
    def parse(cls, address: str) -> HubFile:
        match = _ADDRESS.fullmatch(address)
        if not match or ".." in address.split("/"):
            raise InputError(
                f"{address} does not name a model on the hub. Write {SCHEME}owner/repo[@revision]/file, "
                f"such as {SCHEME}Xenova/all-MiniLM-L6-v2/onnx/model.onnx. For a model of transformers, "
                f"leave the file out."
            )
        return cls(match["repo"], match["revision"] and unquote(match["revision"]), match["file"] or "")

    def __str__(self) -> str:
        return f"{SCHEME}{self.repo}{f'@{self.revision}' if self.revision else ''}/{self.file}".rstrip("/")


def download(address: str) -> Path:
    """Downloads a repository, or a file with any ONNX external data beside it. Returns its local path."""
    remote = HubFile.parse(address)
    if not remote.file:
        return _download_repository(remote)
    path = _fetch(remote)
    outline = read_outline(path)
    if outline is None or not outline.external_data:
        return path

    # The hub's cache is .../snapshots/<commit>/<file>. A branch could move between two downloads.
    file = PurePosixPath(remote.file)
    commit = path.parents[len(file.parts) - 1].name
    files = {path.name: path}
    for location in outline.external_data:
        files[location] = _fetch(replace(remote, revision=commit, file=str(file.parent / location)))

    # The hub's cache is made of links, and onnx refuses linked external data, so the files are copied.
    key = {"repo": remote.repo, "commit": commit, "file": remote.file}
    return _assets().entry(key, lambda folder: copy_files(files, folder)).folder / path.name


@cache
def download_description(address: str) -> Path:
    """Downloads the few small files that say what a repository's model is. Returns their folder."""
    return _fetch(HubFile.parse(address), _DESCRIPTION)


@cache
def _download_repository(remote: HubFile) -> Path:
    """A folder of links to the needed files alone, so that what others downloaded is not in its digest."""
    snapshot = _fetch(remote)
    patterns = [folder + pattern for folder in ("", _MODULES) for pattern in _NEEDED]
    names = sorted(
        {str(file.relative_to(snapshot)) for pattern in patterns for file in snapshot.glob(pattern)}
    )

    def link(folder: Path) -> None:
        for name in names:
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).symlink_to((snapshot / name).resolve())

    key = {"repo": remote.repo, "commit": snapshot.name, "files": names}
    return _assets().entry(key, link).folder


def _assets() -> Cache:
    from huggingface_hub import cached_assets_path

    return Cache(cached_assets_path("pytest-infer"), setting="HF_HOME")


def _fetch(remote: HubFile, patterns: list[str] = _NEEDED) -> Path:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    hub = import_optional(
        "huggingface_hub", "huggingface_hub", extra="hub", needed_by=str(remote), error=InputError
    )
    try:
        if remote.file:
            return Path(hub.hf_hub_download(remote.repo, remote.file, revision=remote.revision))
        chosen = {"allow_patterns": patterns, "ignore_patterns": [_OTHER_FOLDERS]}
        return Path(hub.snapshot_download(remote.repo, revision=remote.revision, **chosen))
    except Exception as error:  # The errors' base class varies with huggingface_hub's release.
        raise InputError(f"Cannot download {remote}: {_explain(error)}") from error


def _explain(error: Exception) -> str:
    causes = {
        "GatedRepoError": "the repository is gated. Accept its terms on the hub, and set HF_TOKEN.",
        "RepositoryNotFoundError": "no such repository. Check its name, or set HF_TOKEN if it is private.",
        "RevisionNotFoundError": "the repository has no such branch, tag or commit. Check the revision.",
        "LocalEntryNotFoundError": (
            "it is not in the local cache, and the hub was out of reach or refused it. "
            "Check the path, the network and HF_HUB_OFFLINE."
        ),
        "EntryNotFoundError": "the repository has no such file. ONNX files are often under onnx/.",
    }
    # The classes are matched by name, because releases keep them in different modules.
    known = (causes[kind.__name__] for kind in type(error).__mro__ if kind.__name__ in causes)
    return next(known, f"{type(error).__name__}: {error}")
