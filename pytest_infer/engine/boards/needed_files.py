"""Finds the files that a model needs, so that they can travel to a board with it."""

from __future__ import annotations

import ast
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from importlib.metadata import distributions
from pathlib import Path

from pytest_infer.models import model_files
from pytest_infer.models.model import is_python_file

_MAX_NAME_CHARS = 255


def of_model(path: Path, folder: Path, import_paths: Sequence[Path]) -> list[Path]:
    """`folder` is the working folder, and `import_paths` are the project's own."""
    if not is_python_file(path):
        return with_weights(path)
    roots = [path.parent, *import_paths]
    is_installed = _installed_in(roots)
    files, waiting = {path}, [path]
    while waiting:
        source = waiting.pop()
        named = set(_named_in(source, roots, folder)) - files
        found = {file for file in named if not is_installed(file)}
        files |= found
        waiting += filter(is_python_file, found)
    return sorted(files)


def of_module(name: str, import_paths: Sequence[Path]) -> list[Path]:
    """The project's file of a module, after those of its packages. An installed module has none."""
    parts = name.split(".")
    for root in import_paths:
        packages = (root.joinpath(*parts[:depth], "__init__.py") for depth in range(1, len(parts) + 1))
        if files := list(filter(Path.is_file, [*packages, root.joinpath(*parts[:-1], f"{parts[-1]}.py")])):
            return [] if _installed_in([root])(files[0]) else files
    return []


def _installed_in(roots: Sequence[Path]) -> Callable[[Path], bool]:
    """Tells the files of packages that pip put in these folders, as with --target.

    Such a package reads files that no name in it shows, so a part of it would break the board's own copy.
    """
    tops = {
        root / file.parts[0]
        for root in roots
        for package in distributions(path=[str(root)])
        # A project that is installed for development has no RECORD in its own folder.
        if package.read_text("RECORD")
        for file in package.files or ()
    }
    # The board has this package already, even if it is installed here for development.
    tops.add(Path(__file__).parents[2])
    return lambda file: not tops.isdisjoint((file, *file.parents))


def with_weights(path: Path) -> list[Path]:
    """The files of a folder, or a file and those that hold its weights."""
    openvino_weights = [path.with_suffix(".bin")] if path.suffix.lower() == ".xml" else []
    return [*model_files.files_of(path), *filter(Path.is_file, openvino_weights)]


def _named_in(source: Path, roots: Sequence[Path], folder: Path) -> Iterator[Path]:
    """The project's modules that a file imports, and the files and folders whose names it holds as text."""
    try:
        nodes = list(ast.walk(ast.parse(source.read_bytes())))
    except (SyntaxError, ValueError):
        # Loading the model explains this.
        return
    # An input is often named as a folder of data is, such as "images".
    keys = {node.slice for node in nodes if isinstance(node, ast.Subscript)}
    keys |= {key for node in nodes if isinstance(node, ast.Dict) for key in node.keys if key}
    # A path may start from the file's folder or from one above it, up to the project's.
    top = Path(os.path.commonpath([source.parent, folder]))
    bases = {
        folder,
        source.parent,
        *(each for each in source.parents if each.is_relative_to(top) and top != top.parent),
    }
    for node in nodes:
        if isinstance(node, ast.Call):
            yield from _found_by(node, source, roots, folder)
        elif isinstance(node, ast.Import):
            yield from (file for each in node.names for file in _module_files(each.name, roots))
        elif isinstance(node, ast.ImportFrom):
            homes = source.parents[node.level - 1 : node.level] if node.level else roots
            yield from (
                file
                for each in node.names
                for file in _module_files(f"{node.module or ''}.{each.name}", homes)
            )
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in keys:
            yield from _data_files(node.value, bases)


def _found_by(call: ast.Call, source: Path, roots: Sequence[Path], folder: Path) -> Iterator[Path]:
    """What a call imports by name, or matches with a pattern."""
    name = getattr(call.func, "attr", None) or getattr(call.func, "id", None)
    text = getattr(call.args[0], "value", None) if call.args else None
    if not isinstance(text, str) or not text or Path(text).is_absolute():
        return
    if name in ("import_module", "__import__"):
        yield from _module_files(text, roots)
    elif name in ("glob", "rglob", "iglob"):
        for base in {source.parent, folder}:
            with suppress(ValueError):
                yield from filter(Path.is_file, (base.rglob if name == "rglob" else base.glob)(text))


def _module_files(name: str, roots: Sequence[Path]) -> Iterator[Path]:
    parts = [part for part in name.split(".") if part]
    for root in roots:
        for depth in range(len(parts) + 1):
            place = root.joinpath(*parts[:depth])
            candidates = [place / "__init__.py", *([place.with_name(f"{place.name}.py")] if depth else [])]
            yield from filter(Path.is_file, candidates if depth or name.startswith(".") else ())


def _data_files(text: str, bases: set[Path]) -> Iterator[Path]:
    """An absolute path is the board's own. A folder above the file would be the whole project."""
    if not text.strip() or len(text) > _MAX_NAME_CHARS or Path(text).is_absolute():
        return
    for base in bases:
        with suppress(OSError, ValueError):
            path = Path(os.path.normpath(base / text))
            if path.exists() and not any(each.is_relative_to(path) for each in bases):
                yield from with_weights(path)
