"""Datasets of image files, labelled by their folders or by a list."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from pathlib import Path
from typing import Any

from pytest_infer.datasets.imagenet import decode_image
from pytest_infer.datasets.sources.base import RawSample, Source, file_sizes, text_file
from pytest_infer.datasets.sources.label_list import IMAGE_NAME, read_label_list
from pytest_infer.datasets.sources.numerals import as_written, number_or_text, whole_or_text
from pytest_infer.datasets.sources.spellings import Spellings
from pytest_infer.errors import InputError, suggest
from pytest_infer.storage.text import TextFile, composed, fold, unreadable

# Files with these suffixes are skipped. Any other file that is not an image is an error.
_SIDE_SUFFIXES = (
    *(".txt", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".yaml", ".yml", ".toml", ".md", ".rst", ".html"),
    *(".ini", ".db", ".log", ".py", ".sh", ".xlsx", ".xmp", ".aae", ".onnx", ":zone.identifier"),
)
# More suffixes are skipped in the top folder. Inside a class folder, such files could be samples.
_TOP_SUFFIXES = (*_SIDE_SUFFIXES, ".pdf", ".zip", ".tar", ".gz", ".npz")
_SIDE_FILES = ("readme", "license", "licence", "notice", "icon\r")
_SIDE_FOLDERS = ("__macosx", "__pycache__", "@eadir")
_MAX_DEPTH = 32
_WITH_ENCODING = 'Dataset.from_images(..., encoding="cp1252")'

_Entries = list[tuple[str, Any]]


class ImageFiles(Source):
    """Image files with their labels. Each is read when it is needed."""

    slow = has_file_names = True

    def __init__(self, name: str, folder: Path, entries: _Entries, decodes: bool) -> None:
        self.name, self._folder, self._entries, self._decodes = name, folder, entries, decodes

    def __len__(self) -> int:
        return len(self._entries)

    def id(self, index: int) -> str:
        return self._entries[index][0]

    def sizes(self, indices: Sequence[int]) -> list[int]:
        return file_sizes(self._folder, map(self.id, indices))

    def read(self, index: int) -> RawSample:
        name, label = self._entries[index]
        path = self._folder / name
        try:
            return RawSample(path.read_bytes(), label, {"path": path})
        except OSError as error:
            raise unreadable(path, error) from None

    def decode(self, raw: RawSample) -> tuple[Any, dict[str, Any]]:
        if not self._decodes:
            return raw.content, raw.meta
        image = decode_image(raw.content, raw.meta["path"])
        return image, {**raw.meta, "size": image.size}


class ImageSource(ImageFiles):
    """The samples of `from_images`."""

    def __init__(
        self, path: Path, labels: Path | None, classes: Any, encoding: str | None, decodes: bool = True
    ) -> None:
        folder, labels = (path.parent, path) if labels is None and path.is_file() else (path, labels)
        label_list = text_file(labels, encoding, _WITH_ENCODING) if labels else None
        numbers = None if classes is None else class_numbers(classes, encoding)
        spellings = Spellings()
        self.labels_in_both_forms = spellings.in_both_forms
        try:
            entries = (
                _listed(folder, label_list, numbers, spellings) if label_list else _by_folder(folder, numbers)
            )
        except OSError as error:
            raise unreadable(Path(error.filename or folder), error) from None
        super().__init__(path.name, folder, entries, decodes)
        self.labelled = any(label is not None for _, label in entries)
        if self.labelled and label_list is None and numbers is None:
            names = {label: composed(name.partition("/")[0]) for name, label in entries}
            self.class_names = {} if all(map(str.isdecimal, names.values())) else names


class FileFinder:
    """Finds listed files under a folder. Lists made on Windows or macOS may differ in case or accents."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._children: dict[Path, dict[str, list[str]]] = {}

    def find(self, name: str) -> str | None:
        """The file's name on disk."""
        if os.path.isfile(self.folder / name):  # noqa: PTH113 (Path's version raises on a name that is too long)
            return name
        parts: list[str] = []
        for part in name.split("/"):
            matches = self._children_of(self.folder.joinpath(*parts)).get(fold(part), [])
            if part not in matches and len(matches) != 1:
                return None
            parts.append(part if part in matches else matches[0])
        return "/".join(parts) if self.folder.joinpath(*parts).is_file() else None

    def _children_of(self, parent: Path) -> dict[str, list[str]]:
        if parent not in self._children:
            found = self._children[parent] = {}
            with suppress(OSError):
                for child in parent.iterdir():
                    found.setdefault(fold(child.name), []).append(child.name)
        return self._children[parent]


def images_under(folder: Path) -> list[str]:
    """The images' paths from the folder, in sorted order."""
    return list(_walk(folder, ()))


def _by_folder(folder: Path, numbers: dict[str, int] | None) -> _Entries:
    names = images_under(folder)
    if not names:
        raise InputError(f"{folder} holds no images. Put them in it, or in a folder for each class.")
    loose = [name for name in names if "/" not in name]
    if len(loose) == len(names) and numbers is None:
        return [(name, None) for name in names]
    if loose:
        raise InputError(
            f"{folder / loose[0]} is in no class folder. Move it into one, or give a label list with labels=."
        )
    if numbers is None:
        # An empty folder still takes its number, so that the later classes do not shift.
        classes = [entry.name for entry in _entries(folder, _TOP_SUFFIXES) if entry.is_dir()]
        numbered = all(name.isdecimal() for name in classes)
        places = {name: at for at, name in enumerate(dict.fromkeys(map(composed, classes)))}
        labels = {name: int(name) if numbered else places[composed(name)] for name in classes}
    else:
        used = sorted({name.partition("/")[0] for name in names})
        labels = {name: class_number(name, numbers, str(folder / name)) for name in used}
    return [(name, labels[name.partition("/")[0]]) for name in names]


def _entries(folder: Path, side_suffixes: tuple[str, ...]) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        kept = [entry for entry in entries if not _is_clutter(entry, side_suffixes)]
    # macOS may store an accent apart from its letter, which would change the classes' order.
    return sorted(kept, key=lambda entry: (composed(entry.name), entry.name))


def _is_clutter(entry: os.DirEntry[str], side_suffixes: tuple[str, ...]) -> bool:
    name = entry.name.lower()
    if IMAGE_NAME.search(name):
        return name.startswith("._")  # macOS keeps a file's attributes under such a name.
    is_side_file = (name in _SIDE_FILES or name.endswith(side_suffixes)) and entry.is_file()
    return is_side_file or name.startswith(".") or name in _SIDE_FOLDERS


def _walk(folder: Path, parents: tuple[Path, ...]) -> Iterator[str]:
    real = folder.resolve()
    if real in parents:
        raise InputError(f"{folder} links to a folder above it. Remove the link.")
    if len(parents) > _MAX_DEPTH:
        raise InputError(f"{folder} is more than {_MAX_DEPTH} folders deep. Move its images up.")
    for entry in _entries(folder, _SIDE_SUFFIXES if parents else _TOP_SUFFIXES):
        if entry.is_dir():
            yield from (f"{entry.name}/{name}" for name in _walk(Path(entry), (*parents, real)))
        elif IMAGE_NAME.search(entry.name):
            yield entry.name
        else:
            raise InputError(
                f"{entry.path} does not have the suffix of a supported image. "
                "Convert it, move it out, or choose the files with a label list."
            )


def _listed(folder: Path, labels: TextFile, numbers: dict[str, int] | None, spellings: Spellings) -> _Entries:
    finder = FileFinder(folder)
    entries: _Entries = []
    seen: dict[str, tuple[int, Any]] = {}
    for line, written, text in read_label_list(labels):
        where = f"{labels}, line {line}"
        name = finder.find(written.replace("\\", "/").removeprefix("./"))
        if name is None:
            raise InputError(f"{where}: there is no image {folder / written}. Fix the line, or remove it.")
        label = None if text is None else as_written(number_or_text(text), text)
        if text is not None and numbers is not None:
            label = class_number(text, numbers, where)
        if isinstance(label, str):
            spellings.see(line, label)
        first_line, first_label = seen.setdefault(name, (line, label))
        if label != first_label and composed(str(label)) != composed(str(first_label)):
            raise InputError(f"{where}: {written} has another label on line {first_line}. Keep one.")
        entries.append((name, label))
    words = [(line, label) for line, label in seen.values() if isinstance(label, str)]
    if 0 < len(words) < len(seen) / 2:
        raise InputError(
            f"{labels}, line {words[0][0]}: the label is {words[0][1]!r:.60}, but most are numbers. "
            "Fix the line, or number the classes with classes=."
        )
    spellings.require_one_each(labels.path, "number the classes with classes=")
    return entries


def class_numbers(classes: Any, encoding: str | None) -> dict[str, int]:
    """The number of each class in `classes=`, by its folded name."""
    classes = text_file(classes, encoding, _WITH_ENCODING) if isinstance(classes, Path) else classes
    if isinstance(classes, Mapping) and all(hasattr(number, "__index__") for number in classes.values()):
        return {fold(str(name)): int(number) for name, number in classes.items()}
    if isinstance(classes, Mapping | Set) or not isinstance(classes, TextFile | Iterable):
        raise InputError("classes= takes a list of names, a dict of name to number, or a file of names.")
    written = (
        (line for _, line in classes.lines() if line.strip()) if isinstance(classes, TextFile) else classes
    )
    names = [fold(str(name)) for name in written]
    # In the usual synset files a line starts with the folder's name: "n01440764 tench, Tinca tinca".
    first_words = [name.partition(" ")[0] for name in names]
    numbers = {word: at for at, word in enumerate(first_words)} if len(set(first_words)) == len(names) else {}
    exact: dict[str, int] = {}
    for at, name in enumerate(names):
        exact[name] = -1 if name in exact else at  # ImageNet has two classes called "crane".
    return numbers | exact


def class_number(name: str, numbers: dict[str, int], where: str) -> int:
    number = numbers.get(fold(name), whole_or_text(name))
    if isinstance(number, str):
        raise InputError(f"{where}: {name!r} is not in classes=. {suggest(name, numbers):.300}")
    if number == -1 and fold(name) in numbers:
        raise InputError(f"{where}: {name!r} is in classes= twice. Give each class its own name.")
    return number
