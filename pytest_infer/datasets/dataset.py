"""A `Dataset` says where samples are and how to prepare them. Nothing is read until they are needed.

Test files build datasets as they are imported, so the readers, and numpy, are imported late.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_infer import settings
from pytest_infer.errors import InputError

if TYPE_CHECKING:
    from pytest_infer.datasets.sources.base import Source

Preprocess = Callable[[Any], Any]
Collate = Callable[[list[Any]], Any]
AnyPath = str | os.PathLike[str]
Classes = Sequence[str] | Mapping[str, int] | AnyPath

_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet", ".pq")
_SPEECH_RATE_HZ = 16_000


class Dataset:
    """Samples and their labels. Make one with a `from_...` method.

    `preprocess(sample)` returns an array or a dict of arrays by input name, with no batch axis, or
    a pair of that and a dict of extra meta. `collate(values)` joins a list of those into a batch,
    and by default stacks them. `label_offset` is added to every label.
    """

    _kind: str
    _arguments: dict[str, Any]
    _preprocess: Preprocess | None
    _collate: Collate | None
    _label_offset: int
    _by_folder: dict[Path, Dataset]
    """Copies of this dataset with absolute paths, by the folder of the test file that uses them."""
    _length: int | None
    """The number of samples, while a SampleStore has the dataset open."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise InputError(
            "Make a Dataset with Dataset.from_arrays, .from_npz, .from_images, .from_coco, .from_yolo, "
            ".from_audio, .from_table, .from_frame or .from_samples."
        )

    @classmethod
    def from_arrays(
        cls,
        inputs: Any,
        labels: Any = None,
        *,
        label_offset: int = 0,
        preprocess: Preprocess | None = None,
        collate: Collate | None = None,
    ) -> Dataset:
        """An array, or a dict of arrays by input name, whose first axis runs over the samples."""
        return cls._make("arrays", preprocess, collate, label_offset, inputs=inputs, labels=labels)

    @classmethod
    def from_npz(
        cls,
        path: AnyPath,
        *,
        label_offset: int = 0,
        preprocess: Preprocess | None = None,
        collate: Collate | None = None,
    ) -> Dataset:
        """An `.npz` file. The array `labels` holds the labels, and the others are inputs."""
        return cls._make("npz", preprocess, collate, label_offset, path=_path(path, "path"))

    @classmethod
    def from_images(
        cls,
        path: AnyPath,
        labels: AnyPath | None = None,
        *,
        classes: Classes | None = None,
        label_offset: int = 0,
        preprocess: Preprocess | None = None,
        collate: Collate | None = None,
        encoding: str | None = None,
        decode: bool = True,
    ) -> Dataset:
        """A folder of class folders, a folder with the label list `labels`, or such a list alone.

        `classes` gives the class names in the model's order. `preprocess` gets an RGB PIL image.
        `encoding` applies to the label list and to a file of class names.
        Without `decode`, a sample is its file's bytes, for a pipeline that decodes them itself.
        """
        return cls._make(
            "images",
            preprocess,
            collate,
            label_offset,
            path=_path(path, "path"),
            labels=None if labels is None else _path(labels, "labels"),
            classes=_classes(classes),
            decodes=decode,
            encoding=_encoding(encoding),
        )

    @classmethod
    def from_coco(
        cls,
        images: AnyPath,
        annotations: AnyPath,
        *,
        classes: Classes | None = None,
        preprocess: Preprocess | None = None,
        collate: Collate | None = None,
        decode: bool = True,
    ) -> Dataset:
        """A folder of images, and COCO's JSON file of their boxes. The other arguments are `from_images`'."""
        paths = {"path": _path(images, "images"), "labels": _path(annotations, "annotations")}
        return cls._make("coco", preprocess, collate, 0, **paths, classes=_classes(classes), decodes=decode)

    @classmethod
    def from_yolo(
        cls,
        data_yaml: AnyPath,
        *,
        split: str = "val",
        classes: Classes | None = None,
        preprocess: Preprocess | None = None,
        collate: Collate | None = None,
        decode: bool = True,
    ) -> Dataset:
        """One split of a dataset in YOLO's format. The other arguments are `from_images`'."""
        own = {"path": _path(data_yaml, "data_yaml"), "split": str(split), "classes": _classes(classes)}
        return cls._make("yolo", preprocess, collate, 0, **own, decodes=decode)

    @classmethod
    def from_audio(
        cls,
        path: AnyPath | Iterable[tuple[AnyPath, str]],
        labels: AnyPath | None = None,
        *,
        sample_rate_hz: int | None = _SPEECH_RATE_HZ,
        preprocess: Preprocess | None = None,
        collate: Collate | None = None,
        encoding: str | None = None,
    ) -> Dataset:
        """A folder of WAV or FLAC files, a list of them with transcripts, or `(file, transcript)` pairs.

        `preprocess` gets a mono float32 waveform at `sample_rate_hz`, or with None at the file's own rate.
        `encoding` applies to the files of transcripts.
        """
        if sample_rate_hz is not None:
            sample_rate_hz = settings.checked(settings.count, sample_rate_hz, "sample_rate_hz=")
        is_path = isinstance(path, str | os.PathLike) or not isinstance(path, Iterable)
        return cls._make(
            "audio",
            preprocess,
            collate,
            0,
            path=_path(path, "path") if is_path else Path(),
            labels=None if labels is None else _path(labels, "labels"),
            pairs=None if is_path else _audio_pairs(path),
            sample_rate_hz=sample_rate_hz,
            encoding=_encoding(encoding),
        )

    @classmethod
    def from_table(
        cls,
        path: AnyPath,
        *,
        label: str | None = "label",
        label_offset: int = 0,
        preprocess: Preprocess | None = None,
        collate: Collate | None = None,
        encoding: str | None = None,
    ) -> Dataset:
        """A CSV, TSV, JSON Lines or Parquet file. `preprocess` gets each row as a dict.

        `encoding` is a Python codec's name, such as "cp1252". The default is UTF-8.
        """
        return cls._make(
            "table",
            preprocess,
            collate,
            label_offset,
            path=_path(path, "path"),
            label=label,
            encoding=_encoding(encoding),
        )

    @classmethod
    def from_frame(
        cls,
        frame: Any,
        label: str | None = "label",
        *,
        label_offset: int = 0,
        preprocess: Preprocess | None = None,
        collate: Collate | None = None,
    ) -> Dataset:
        """A frame of pandas or Polars, or a Hugging Face dataset. It is read as `from_table` reads a file."""
        from pytest_infer.datasets.sources.frame_rows import FrameRows

        return cls._make("frame", preprocess, collate, label_offset, sequence=FrameRows(frame), label=label)

    @classmethod
    def from_samples(
        cls,
        sequence: Any,
        *,
        label: str | None = "label",
        label_offset: int = 0,
        preprocess: Preprocess | None = None,
        collate: Collate | None = None,
    ) -> Dataset:
        """Any sequence of `(sample, label)` pairs or mappings, such as a torch dataset."""
        from pytest_infer.datasets.sources.frame_rows import FrameRows, is_frame

        rows = FrameRows(sequence) if is_frame(sequence) else sequence
        return cls._make("samples", preprocess, collate, label_offset, sequence=rows, label=label)

    def __len__(self) -> int:
        # Once a test has used this dataset, its relative paths start at that test file's folder.
        located = next(reversed(self._by_folder.values()), self)
        if located._length is not None:
            return located._length
        with contextlib.closing(located._open()) as source:
            return len(source)

    def __bool__(self) -> bool:
        return True

    @property
    def _paths(self) -> list[Path]:
        """The files and folders that it names, with their links resolved."""
        paths = (self._arguments.get(name) for name in ("path", "labels", "classes"))
        return [path.resolve() for path in paths if isinstance(path, Path) and path.parts]

    def __repr__(self) -> str:
        path = self._arguments.get("path")
        return f"Dataset.from_{self._kind}({'...' if path is None else repr(str(path))})"

    @classmethod
    def _make(
        cls,
        kind: str,
        preprocess: Preprocess | None,
        collate: Collate | None,
        label_offset: int,
        **arguments: Any,
    ) -> Dataset:
        for name, function in (("preprocess", preprocess), ("collate", collate)):
            if function is not None and not callable(function):
                raise InputError(f"{name}= is a {type(function).__name__}. Pass a function.")
        if not hasattr(label_offset, "__index__"):
            raise InputError(f"label_offset= is {label_offset!r}. Pass a whole number, such as -1.")
        if not isinstance(arguments.get("label"), str | None):
            raise InputError(f"label= is {arguments['label']!r}. Pass a column's name, or None.")
        self = object.__new__(cls)
        self._kind, self._arguments = kind, arguments
        self._preprocess, self._collate = preprocess, collate
        self._label_offset = operator.index(label_offset)
        self._by_folder, self._length = {}, None
        return self

    def _at(self, folder: Path) -> Dataset:
        paths = {
            name: folder / value
            for name, value in self._arguments.items()
            if isinstance(value, Path) and not value.is_absolute()
        }
        if not paths:
            return self
        if folder not in self._by_folder:
            self._by_folder[folder] = self._make(
                self._kind, self._preprocess, self._collate, self._label_offset, **self._arguments | paths
            )
        return self._by_folder[folder]

    def _open(self) -> Source:
        from pytest_infer.datasets.sources import arrays, audio, coco, images, npz, sequence, table, yolo

        if self._arguments.get("is_guess"):
            return _open_by_content(self._arguments["path"], self._kind)
        readers: dict[str, Callable[..., Source]] = {
            "arrays": arrays.open_arrays,
            "npz": npz.open_npz,
            "images": images.ImageSource,
            "audio": audio.AudioSource,
            "coco": coco.CocoSource,
            "yolo": yolo.YoloSource,
            "table": table.open_table,
            "frame": table.open_frame,
            "samples": sequence.SequenceSource,
        }
        source = readers[self._kind](**self._arguments)
        if not len(source):
            source.close()
            raise InputError(f"{self!r} has no samples. Give it at least one.")
        return source


def _open_by_content(path: Path, kind_by_suffix: str) -> Source:
    """Opens a bare path as the kind of dataset that its content shows, or else as its suffix says."""
    from pytest_infer.datasets.sources import by_content, lines

    constructors: dict[str, Callable[[Path], Dataset]] = {
        "images": Dataset.from_images,
        "audio": Dataset.from_audio,
        "table": Dataset.from_table,
    }
    kind = by_content.kind_of(path) or kind_by_suffix
    if kind == "lines":
        return lines.LineSource(path)
    try:
        return constructors[kind](path)._open()
    except InputError as error:
        if path.suffix.lower() != ".txt" or not path.is_file():
            raise
        raise InputError(
            f"{error} If the lines of {path.name} are texts, and name no files, "
            "give them with Dataset.from_samples()."
        ) from None


def as_dataset(value: object, folder: Path) -> Dataset:
    """Resolves a marker's or fixture's value to a Dataset. The same value gives the same object."""
    if isinstance(value, Dataset):
        return value._at(folder.absolute())
    if isinstance(value, str | os.PathLike):
        return _dataset_at(folder.absolute() / _path(value, "dataset"))
    raise InputError(
        f"A dataset is a path or a Dataset, not a {type(value).__name__}. "
        "Wrap it in Dataset.from_arrays(...) or Dataset.from_samples(...)."
    )


@functools.cache
def _dataset_at(path: Path) -> Dataset:
    suffix = path.suffix.lower()
    if suffix in ("", ".txt") or path.is_dir():
        return _as_guess(Dataset.from_images(path))
    if suffix == ".npz":
        return Dataset.from_npz(path)
    if suffix in _TABLE_SUFFIXES:
        return _as_guess(Dataset.from_table(path))
    raise InputError(
        f"Cannot tell what kind of dataset {path} is. Give a folder of images or WAV files, or a .txt, .npz, "
        f"{', '.join(_TABLE_SUFFIXES)} file, or load it into Dataset.from_arrays(...)."
    )


def _as_guess(dataset: Dataset) -> Dataset:
    """Its content may show it to be speech or text. That waits, since a fixture may yet write the files."""
    dataset._arguments["is_guess"] = True
    return dataset


def _audio_pairs(pairs: Any) -> list[tuple[str, str | None]]:
    found = []
    for number, pair in enumerate(pairs.items() if isinstance(pairs, Mapping) else pairs):
        file, text = pair if isinstance(pair, list | tuple) and len(pair) == 2 else (pair, None)
        if not (isinstance(file, str | os.PathLike) and isinstance(text, str | None)):
            raise InputError(f"Item {number} of from_audio is {pair!r:.60}. Give (file, transcript) pairs.")
        found.append((str(_path(file, "path")), text))
    return found


def _classes(classes: Classes | None) -> object:
    return _path(classes, "classes") if isinstance(classes, str | os.PathLike) else classes


def _encoding(name: str | None) -> str | None:
    if name is not None:
        try:
            # Unlike codecs.lookup, this also refuses codecs that do not give text, such as "hex".
            "".encode(name)
        except (LookupError, TypeError, ValueError):
            raise InputError(
                f"encoding={name!r} is not a text encoding that Python knows. "
                "Pass a name such as 'cp1252', 'cp1251' or 'shift_jis'."
            ) from None
    return name


def _path(value: object, name: str) -> Path:
    if not isinstance(value, str | os.PathLike) or value == "":
        shown = "empty" if isinstance(value, str) else f"a {type(value).__name__}"
        raise InputError(f"{name}= is {shown}. Pass the path of a file or folder.")
    return Path(os.path.expanduser(value))  # noqa: PTH111 (Path's version raises on an unknown user)
