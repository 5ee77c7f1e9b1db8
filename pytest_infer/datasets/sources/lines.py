"""Datasets whose samples are the lines of a text file, such as prompts."""

from __future__ import annotations

from array import array
from collections.abc import Generator

from pytest_infer.datasets.sources.base import IndexedStream, RawSample, Source
from pytest_infer.storage.text import TextFile


class LineSource(Source):
    """Each line that is not empty is a sample, with no label."""

    labelled = False

    def __init__(self, file: TextFile) -> None:
        self.name, self.text_files = file.path.name, [file]
        self._file = file
        self._numbers = array("q", (number for number, _ in self._filled_lines()))
        self._lines = IndexedStream(self._filled_lines, str(file))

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
