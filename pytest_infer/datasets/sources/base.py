"""The base class of the dataset readers, and the helpers that they share."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeGuard, TypeVar

from pytest_infer.datasets.fingerprint import key_orders
from pytest_infer.datasets.timing_order import raw_size
from pytest_infer.errors import InputError
from pytest_infer.storage.text import TextFile, fold

_Item = TypeVar("_Item")
_MAX_CURSORS = 4
MOST_SLOW_READS = 256
TEXT_COLUMNS = ("prompt", "text", "question", "sentence")


@dataclass(frozen=True)
class RawSample:
    """One sample as it is stored, before any decoding."""

    content: Any
    label: Any = None
    meta: dict[str, Any] = field(default_factory=dict)


class Source(ABC):
    """Reads the raw samples of one opened dataset by position. Each kind of dataset has a subclass."""

    name: str
    labelled: bool
    labels_in_both_forms: Set[str] = frozenset()
    """See `Spellings.in_both_forms`. Batches give such a label in one form, and fingerprints as written."""
    slow = False
    """Whether reading is slow enough that samples are cached even when there is no `preprocess`."""
    folder: Path | None = None
    """Where the relative paths in its samples start, if they were read from a file."""

    class_names: Mapping[int, str] = {}
    """What the data itself calls the classes that its labels number."""

    has_file_names = False
    """True if each sample is a file, whose name is its id."""
    most_sized = 100_000
    """How many samples `sizes` may be asked about, for the time that it takes."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, index: int) -> RawSample: ...

    def id(self, index: int) -> str:
        return f"#{index}"

    def sizes(self, indices: Sequence[int]) -> list[int]:
        """How large each of these samples is before any decoding, on a scale of the source's own."""
        return [raw_size(self.read(index).content) for index in indices]

    def decode(self, raw: RawSample) -> tuple[Any, dict[str, Any]]:
        """What `preprocess` gets, and the sample's meta."""
        return raw.content, raw.meta

    def default_input(self, sample: Any, index: int) -> Any:
        """What the model gets when there is no `preprocess`."""
        return sample

    def text(self, sample: Any) -> str | None:
        """A decoded sample's text, for a language model: the sample itself, or one of its columns."""
        if not isinstance(sample, Mapping):
            return str(sample) if isinstance(sample, str) else None
        texts = {fold(str(key)): str(value) for key, value in sample.items() if isinstance(value, str)}
        named = (texts[name] for name in TEXT_COLUMNS if name in texts)
        return next(named, next(iter(texts.values())) if len(texts) == len(sample) == 1 else None)

    def identity(self, raw: RawSample) -> object:
        """The part of a sample that its fingerprint covers, besides the label."""
        return raw.content

    def orders(self, raw: RawSample, *, preprocessed: bool, collated: bool) -> list[list[str]]:
        """The lists of keys in a sample whose order can change what the model gets.

        Inputs are bound by name, so only the user's code can depend on that order.
        """
        return list(key_orders(raw.content)) if preprocessed or collated else []

    def close(self) -> None:  # noqa: B027 (most sources hold nothing open)
        """Releases open files."""


def file_sizes(folder: Path, names: Iterable[str]) -> list[int]:
    """A file that cannot be read has the size 0, since only a test that uses it needs to fail."""
    paths = (os.path.join(folder, name) for name in names)  # noqa: PTH118 - A Path takes longer than the stat.
    return [os.path.getsize(path) if os.path.exists(path) else 0 for path in paths]  # noqa: PTH110, PTH202


def is_image(value: object) -> bool:
    """True for an image of Pillow, which need not be installed."""
    return hasattr(value, "getbands")


def is_chat(value: object) -> TypeGuard[Sequence[Mapping[str, Any]]]:
    """True for a list of chat messages."""
    is_list = isinstance(value, list | tuple) and bool(value)
    return is_list and all(isinstance(each, Mapping) and "role" in each for each in value)  # type: ignore[attr-defined]


def chat_in(sample: Any) -> Sequence[Mapping[str, Any]] | None:
    """The messages of a sample that is a chat, or that has one in a column."""
    columns = {fold(str(key)): value for key, value in sample.items()} if isinstance(sample, Mapping) else {}
    return next(filter(is_chat, [sample, *map(columns.get, ("messages", *TEXT_COLUMNS))]), None)


def text_file(path: Path, encoding: str | None, example: str) -> TextFile:
    """A dataset's text file. Its decoding errors show `example`, a call that sets `encoding=`."""
    fix = (
        f"Save it as UTF-8, or name the encoding that it was saved in, as in {example}. "
        "Windows uses cp1252 for Western European text, and others elsewhere, such as cp1251 for Cyrillic."
    )
    return TextFile(path, encoding, fix)


@dataclass
class _Cursor(Generic[_Item]):
    stream: Generator[_Item, None, None]
    position: int
    item: _Item


class IndexedStream(Generic[_Item]):
    """Gives access by position to a stream that only runs forward.

    It keeps a few cursors, so that passes which take turns do not restart the stream at each step.
    """

    def __init__(self, start: Callable[[], Generator[_Item, None, None]], name: str) -> None:
        self._start, self._name = start, name
        self._cursors: dict[int, _Cursor[_Item]] = {}

    def get(self, position: int) -> _Item:
        behind = [at for at in self._cursors if at <= position]
        try:
            if behind:
                cursor = self._cursors.pop(max(behind))
            else:
                stream = self._start()
                cursor = _Cursor(stream, 0, next(stream))
            while cursor.position < position:
                cursor.item = next(cursor.stream)
                cursor.position += 1
        except StopIteration:
            raise InputError(f"{self._name} got shorter while in use. Run again.") from None
        self._cursors[position] = cursor
        if len(self._cursors) > _MAX_CURSORS:
            self._cursors.pop(next(iter(self._cursors))).stream.close()
        return cursor.item

    def close(self) -> None:
        while self._cursors:
            self._cursors.popitem()[1].stream.close()
