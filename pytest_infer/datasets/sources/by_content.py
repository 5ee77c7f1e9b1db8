"""Tells what kind of dataset a bare path is, where its suffix leaves that open."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path

from pytest_infer.datasets.sources.audio import AudioSource, files_under
from pytest_infer.datasets.sources.base import Source, text_file
from pytest_infer.datasets.sources.delimited import head
from pytest_infer.datasets.sources.label_list import IMAGE_NAME, read_label_list
from pytest_infer.datasets.sources.lines import LineSource
from pytest_infer.datasets.sources.transcript_list import TEXT_COLUMNS, WAV_NAME, locate, read_transcript_list
from pytest_infer.errors import InputError

# An entry of a label list: a file's name, and little after it.
_LIKE_AN_ENTRY = re.compile(r"""["']?\S+\.[A-Za-z]\w{1,3}["']?([\s,;|]+\S+){0,2}""")


def other_source(path: Path, sample_rate_hz: int) -> Source | None:
    """The source of speech or of lines. None for images and tables, whose readers explain any fault."""
    is_speech = are_lines = False
    with suppress(OSError, InputError):
        if path.is_dir():
            media = (name for name in files_under(path) if IMAGE_NAME.search(name) or WAV_NAME.search(name))
            is_speech = WAV_NAME.search(next(media, "")) is not None
        elif path.is_file():
            lines = [line.strip() for _, line in head(text_file(path, None))]
            is_text = path.suffix.lower() == ".txt"
            is_speech = _lists_speech(path, lines, is_text=is_text)
            are_lines = is_text and bool(lines) and not _lists_images(path, lines)
    if is_speech:
        return AudioSource(path, None, None, sample_rate_hz, None)
    return LineSource(text_file(path, None)) if are_lines else None


def _lists_speech(path: Path, lines: list[str], *, is_text: bool) -> bool:
    """A table may name each sample's WAV file beside its features and its class, and it stays a table."""
    if not is_text and not any(".wav" in line.lower() or "|" in line for line in lines):
        return False
    entry = next(read_transcript_list(text_file(path, None), path.parent), None)
    if entry is None or not (locate(path.parent, entry[1]) or " " not in entry[1]):
        return False
    words = set(re.findall(r"\w+", " ".join(lines[:3]).lower()))
    return (
        is_text or "label" not in words or not words.isdisjoint(TEXT_COLUMNS[:-1]) or lines[0].count(",") < 2
    )


def _lists_images(path: Path, lines: list[str]) -> bool:
    """A prompt may mention a file too, so it takes many lines like entries, or a first one that is real."""
    if 2 * sum(bool(_LIKE_AN_ENTRY.fullmatch(line)) for line in lines) >= len(lines):
        return True
    with suppress(InputError, StopIteration):
        name = next(read_label_list(text_file(path, None)))[1].replace("\\", "/")
        return " " not in name or os.path.isfile(path.parent / name)  # noqa: PTH113
    return False
