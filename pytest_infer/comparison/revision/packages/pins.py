"""Reads the versions that requirements files, lock files and `pyproject.toml` ask for on this machine."""

from __future__ import annotations

import codecs
import posixpath
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from packaging.markers import Marker
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from pytest_infer.errors import InputError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_PIN_FILE = re.compile(
    r"(^|/)((uv|poetry)\.lock|[^/]*(requirements|constraints)[^/]*\.(txt|lock)|requirements/.*\.txt)$"
)
_INCLUDE = re.compile(r"(?:-[rc]|--requirement|--constraint)[\s=]*(\S+)")
_INDEX = re.compile(r"(-i|--index-url|--extra-index-url|--no-index|--trusted-host)\b.*")
_LINKS = re.compile(r"(?:-f|--find-links)[\s=]*(\S+)")
_ARCHIVES = (".whl", ".tar.gz", ".zip")
_HASH = re.compile(r"--hash[\s=]+(\S+)")


@dataclass(frozen=True)
class Pin:
    """What one file asks of one package: a version, a range, or a URL."""

    name: str
    file: str
    specifier: SpecifierSet = field(default_factory=SpecifierSet)
    url: str | None = None
    hashes: tuple[str, ...] = field(default=(), compare=False)
    options: tuple[str, ...] = field(default=(), compare=False)
    """The lines of a requirements file that say where to find it."""

    def __str__(self) -> str:
        return f"{self.name} @ {self.url}" if self.url else f"{self.name}{self.specifier}"

    @property
    def is_exact(self) -> bool:
        return bool(self.url) or any(each.operator in ("==", "===") for each in self.specifier)

    def admits(self, version: str) -> bool:
        """True if that version meets it. A version does not show which URL it came from."""
        try:
            return not self.url and self.specifier.contains(Version(version), prereleases=True)
        except InvalidVersion:
            return False


def texts(names: Iterable[str], read: Callable[[str], bytes | None]) -> dict[str, str]:
    """The files that hold pins, among these names, and the files that those include."""
    names = set(names)
    # A lock file beside a project says more exactly what is installed.
    projects = (name for name in names if posixpath.basename(name) == "pyproject.toml")
    unlocked = (
        n for n in projects if names.isdisjoint(posixpath.join(posixpath.dirname(n), e) for e in _LOCKS)
    )
    found = {name: _dependencies(read(name) or b"") for name in unlocked}
    waiting = [name for name in names if _PIN_FILE.search(name)]
    while waiting:
        if (name := waiting.pop()) in found or (content := read(name)) is None:
            continue
        # PowerShell writes `pip freeze > requirements.txt` in UTF-16.
        is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        found[name] = content.decode("utf-16" if is_wide else "utf-8-sig", errors="replace").strip()
        if posixpath.basename(name) not in _LOCKS:
            waiting += _includes(name, found[name])
    return found


def _dependencies(pyproject: bytes) -> str:
    """A project's dependencies, as the lines of a requirements file. An invalid project has none."""
    with suppress(ValueError, TypeError, AttributeError):
        tables = tomllib.loads(pyproject.decode())
        project = tables.get("project", {})
        groups = [
            *project.get("optional-dependencies", {}).values(),
            *tables.get("dependency-groups", {}).values(),
        ]
        lines = (line for group in (project.get("dependencies", ()), *groups) for line in group)
        return "\n".join(line for line in lines if isinstance(line, str))
    return ""


def parse(files: Mapping[str, str], tree: Path) -> list[Pin]:
    """The pins of what `texts` gave. A relative folder of wheels starts at its file's place in `tree`."""
    found: list[Pin] = []
    for name, text in sorted(files.items()):
        if (read_lock := _LOCKS.get(posixpath.basename(name))) is None:
            found += _requirements(name, text, _options(name, files, tree))
            continue
        try:
            for package in tomllib.loads(text).get("package", []):
                found += read_lock(name, package, tree)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{name} is no valid lock file: {error}") from None
    return found


def _lines(text: str) -> list[str]:
    joined = re.sub(r"\\\r?\n", " ", re.sub(r"(?m)(^|[ \t])#.*", "", text))
    return [line.strip() for line in joined.splitlines() if line.strip()]


def _includes(file: str, text: str) -> list[str]:
    named = (match[1] for line in _lines(text) if (match := _INCLUDE.fullmatch(line)))
    return [posixpath.normpath(posixpath.join(posixpath.dirname(file), name)) for name in named]


def _options(file: str, files: Mapping[str, str], tree: Path) -> tuple[str, ...]:
    """The index options of a file, and of those that it is installed with, since pip applies them to all."""
    includes = {
        name: _includes(name, text) for name, text in files.items() if posixpath.basename(name) not in _LOCKS
    }
    group = [file]
    for member in group:
        group += [n for n in includes if n not in group and (n in includes[member] or member in includes[n])]
    options = []
    for name, line in ((each, text) for each in group for text in _lines(files[each])):
        if links := _LINKS.fullmatch(line):
            options.append(_find_links(links[1], (tree / name).parent))
        elif _INDEX.fullmatch(line):
            options.append(line)
    return tuple(dict.fromkeys(options))


def _find_links(place: str, folder: Path) -> str:
    return f"--find-links {place if '://' in place or '${' in place else (folder / place).as_uri()}"


def _requirements(file: str, text: str, options: tuple[str, ...]) -> Iterator[Pin]:
    for line in _lines(text):
        # Other lines are options, or paths such as `-e .`, whose code the checkout has.
        with suppress(ValueError):
            asked = Requirement(_as_named(re.split(r"\s+--", line)[0]))
            is_local = (asked.url or "").startswith("file:") and not str(asked.url).endswith(_ARCHIVES)
            if not is_local and (asked.marker is None or asked.marker.evaluate({"extra": ""})):
                name, hashes = canonicalize_name(asked.name), tuple(_HASH.findall(line))
                yield Pin(name, file, asked.specifier, asked.url, hashes, options)


def _as_named(line: str) -> str:
    """Rewrites pip's older `git+URL#egg=NAME` as `NAME @ git+URL`."""
    match = re.fullmatch(r"(?:-e\s+)?([\w+]+://\S+[#&]egg=([\w.-]+)\S*)", line)
    return f"{match[2]} @ {match[1]}" if match else line


def _uv_package(file: str, package: Mapping[str, Any], tree: Path) -> Iterator[Pin]:
    name, source = canonicalize_name(package["name"]), package["source"]
    if not _applies(package.get("resolution-markers", ())):
        return
    if "git" in source:
        url = urlsplit(source["git"])
        inner = "".join(f"#{each}" for each in url.query.split("&") if each.startswith("subdirectory="))
        yield Pin(name, file, url=f"git+{url._replace(query='', fragment='').geturl()}@{url.fragment}{inner}")
    elif "url" in source:
        yield Pin(name, file, url=source["url"])
    elif index := source.get("registry"):
        where = _index(index) if "://" in index else (_find_links(index, (tree / file).parent),)
        yield _locked(file, package, [package.get("sdist", {}), *package.get("wheels", ())], where)


def _poetry_package(file: str, package: Mapping[str, Any], tree: Path) -> Iterator[Pin]:
    name, source = canonicalize_name(package["name"]), package.get("source", {})
    markers = package.get("markers", {})
    if not _applies([markers] if isinstance(markers, str) else list(markers.values())):
        return
    if (kind := source.get("type")) == "git":
        inner = f"#subdirectory={source['subdirectory']}" if "subdirectory" in source else ""
        yield Pin(name, file, url=f"git+{source['url']}@{source['resolved_reference']}{inner}")
    elif kind == "url":
        yield Pin(name, file, url=source["url"])
    elif kind in (None, "legacy"):
        yield _locked(file, package, package.get("files", ()), _index(source["url"]) if kind else ())


def _locked(
    file: str, package: Mapping[str, Any], archives: Iterable[Mapping[str, str]], options: tuple[str, ...]
) -> Pin:
    hashes = tuple(archive["hash"] for archive in archives if "hash" in archive)
    version = SpecifierSet(f"=={package['version']}")
    return Pin(canonicalize_name(package["name"]), file, version, None, hashes, options)


def _index(url: str) -> tuple[str, ...]:
    """The option for a lock's index. The default one has none, so that the user's mirror replaces it."""
    return () if urlsplit(url).hostname == "pypi.org" else (f"--extra-index-url {url}",)


def _applies(markers: Iterable[str]) -> bool:
    """True if there is no marker, or one holds. Any extra may have been installed."""
    without_extras = (re.sub(r"""extra [=!]= ["'][^"']*["']""", 'os_name != ""', each) for each in markers)
    return any([Marker(marker).evaluate() for marker in without_extras] or [True])


_LOCKS = {"uv.lock": _uv_package, "poetry.lock": _poetry_package}
