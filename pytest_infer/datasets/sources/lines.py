"""Datasets whose samples are the lines of a text file, such as prompts."""

from __future__ import annotations

from array import array
from collections.abc import Generator
from pathlib import Path

from pytest_infer.datasets.sources.base import IndexedStream, RawSample, Source, text_file

_WITH_ENCODING = 'Dataset.from_samples(Path(...).read_text(encoding="cp1252").splitlines())'


class LineSource(Source):
    """Each line that is not empty is a sample, with no label."""

    labelled = False

    def __init__(self, path: Path) -> None:
        self.name = path.name
        self._file = text_file(path, None, _WITH_ENCODING)
        self._numbers = array("q", (number for number, _ in self._filled_lines()))
        self._lines = IndexedStream(self._filled_lines, str(path))

    def __len__(self) -> int:
        return len(self._numbers)

    def id(self, index: int) -> str:
        return f"line {self._numbers[index]}"

    def read(self, index: int) -> RawSample:
        return RawSample(self._lines.get(index)[1])

    def close(self) -> None:
        self._lines.close()

    def _filled_lines(self) -> Generator[tuple[int, str], None, None]:
        return ((number, line) for number, line in self._file.lines() if line.strip())
