"""Tells what kind of dataset a bare path is, where its suffix leaves that open."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pytest_infer.datasets.sources.audio import files_under
from pytest_infer.datasets.sources.delimited import DELIMITERS, head, split_line
from pytest_infer.datasets.sources.label_list import IMAGE_NAME, IMAGE_SUFFIX, read_label_list
from pytest_infer.datasets.sources.transcript_list import WAV_NAME, locate, read_transcript_list
from pytest_infer.errors import InputError
from pytest_infer.storage.text import TextFile, fold

# An entry of a label list: a file's name, and little after it.
_LIKE_AN_ENTRY = re.compile(r"""["']?\S+\.[A-Za-z]\w{1,3}["']?([\s,;|]+\S+){0,2}""")
_STARTS_WITH_WAV = re.compile(r"\S+\.(?:wav|flac)\b", re.IGNORECASE)
_STARTS_WITH_IMAGE = re.compile(rf"\S+{IMAGE_SUFFIX}\b", re.IGNORECASE)


def kind_of(path: Path) -> Literal["audio", "lines"] | None:
    """Whether a path holds speech or lines of text. None for images, tables and what cannot be read."""
    with suppress(OSError, InputError):
        if path.is_dir():
            media = (name for name in files_under(path) if IMAGE_NAME.search(name) or WAV_NAME.search(name))
            return "audio" if WAV_NAME.search(next(media, "")) else None
        if path.is_file():
            # Lenient, so that a file in a code page reaches its own reader, which names the right fix.
            file = TextFile(path, lenient=True)
            lines = [line.strip() for _, line in head(file)]
            is_text = path.suffix.lower() == ".txt"
            if _lists_speech(file, lines, is_text=is_text):
                return "audio"
            if is_text and lines and not _lists_images(file, lines):
                return "lines"
    return None


def _lists_speech(file: TextFile, lines: list[str], *, is_text: bool) -> bool:
    """A table with a column `label` stays a table, even if it names each sample's WAV file."""
    if not is_text:
        cells = {fold(cell) for line in lines for each in DELIMITERS for cell in split_line(line, each)}
        if "label" in cells and not lines[0].startswith("{"):
            return False
        if not any(mark in line.lower() for line in lines for mark in (".wav", ".flac", "|")):
            return False
    entries = list(itertools.islice(read_transcript_list(file, file.path.parent), 1 + is_text))
    if not is_text:
        return bool(entries)
    return any(locate(file.path.parent, name) for _, name, _, _ in entries) or _most(
        _STARTS_WITH_WAV.match, lines
    )


def _lists_images(file: TextFile, lines: list[str]) -> bool:
    """A prompt may mention a file too, so it takes many lines like entries, or a first one that is real."""
    if _most(_LIKE_AN_ENTRY.fullmatch, lines):
        return True
    with suppress(InputError, StopIteration):
        name = next(read_label_list(file))[1].replace("\\", "/")
        return os.path.isfile(file.path.parent / name) or _most(_STARTS_WITH_IMAGE.match, lines)  # noqa: PTH113
    return False


def _most(matches: Callable[[str], object], lines: list[str]) -> bool:
    entries = [line for line in lines if not line.startswith("#")]
    return 2 * sum(bool(matches(line)) for line in entries) > len(entries)
