"""Reads lists that pair WAV files with their transcripts."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_infer.datasets.sources.delimited import DELIMITERS, Record, head, records, split_line
from pytest_infer.errors import InputError
from pytest_infer.storage import json_text
from pytest_infer.storage.text import TextFile, fold

WAV_NAME = re.compile(r"\.(?:wav|flac)\Z", re.IGNORECASE)
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
# The last serves only where a list has none of the others.
TEXT_COLUMNS = ("transcript", "transcription", "text", "sentence", "words", "wrd", "reference", "label")
_NAME_THEN_TEXT = re.compile(r"(.*?\.(?:wav|flac)(?!\S)|\S+)\s*(.*)", re.IGNORECASE)
_EXAMPLE = "Write a file's name and its transcript on each line, as in 'a.wav turn left'."

_UNLISTED_END_S = 0.5


@dataclass(frozen=True)
class Segment:
    """The part of a recording that a transcript is for."""

    start: float
    stop: float | None
    is_in_seconds: bool

    def frames(self, count: int, rate_hz: int) -> tuple[int, int]:
        """`start` and `stop` count seconds in some lists and frames in others, which their size tells."""
        in_seconds = self.is_in_seconds or (self.stop or self.start) <= count / rate_hz + _UNLISTED_END_S
        scale = rate_hz if in_seconds else 1
        return round(self.start * scale), count if self.stop is None else round(self.stop * scale)


Entry = tuple[int, str, str | None, Segment | None]
"""The line, the file as the list names it, its transcript, and the part of the file if that is not all."""


def locate(folder: Path, name: str) -> str | None:
    """The WAV file that a list names, which may lack its suffix, or its folder `wavs` or `clips`."""
    name = name.strip().replace("\\", "/").removeprefix("./")
    names = [name] if WAV_NAME.search(name) else [f"{name}.{end}" for end in ("wav", "WAV", "flac")]
    places = [*names, *(f"{inner}/{each}" for inner in ("wavs", "clips") for each in names)]
    # Path's own test raises on a name that is too long, as a transcript can be.
    return next((each for each in places if os.path.isfile(folder / each)), None)  # noqa: PTH113


def read_transcript_list(file: TextFile, folder: Path) -> Iterator[Entry]:
    """Yields nothing if the file names no WAV file in its first lines."""

    def is_name(cell: object) -> bool:
        return isinstance(cell, str) and bool(WAV_NAME.search(cell) or locate(folder, cell))

    lines = head(file)
    if file.path.suffix.lower() in JSON_SUFFIXES:
        yield from _json_entries(file)
        return
    for at, (first_line, text) in enumerate(lines):
        for delimiter in DELIMITERS:
            cells = split_line(text, delimiter)
            if len(cells) > 1 and (names := [index for index, cell in enumerate(cells) if is_name(cell)]):
                header = split_line(lines[at - 1][1], delimiter) if at else []
                quoted = delimiter in ",;" or text.startswith('"')
                rows = records(file, delimiter, quoted=quoted, after_line=first_line - 1)
                yield from _delimited_entries(file, rows, header, names[0], delimiter)
                return
        if (match := _NAME_THEN_TEXT.fullmatch(text.strip())) and is_name(match[1]):
            # Without suffixes, an entry whose file is missing cannot be told from a title.
            start = first_line if WAV_NAME.search(match[1]) else 0
            later = ((n, line.strip()) for n, line in file.lines() if n >= start and line.strip())
            matches = ((n, _NAME_THEN_TEXT.fullmatch(line)) for n, line in later if not line.startswith("# "))
            yield from ((number, each[1], each[2] or None, None) for number, each in matches if each)
            return


def _delimited_entries(
    file: TextFile, rows: Iterator[Record], header: Sequence[str], name_at: int, delimiter: str
) -> Iterator[Entry]:
    names = list(map(fold, header))
    text_at = next((names.index(name) for name in TEXT_COLUMNS if name in names and len(names) > 1), None)
    width = len(names)
    if text_at is None:
        if sum(map(bool, names)) > 1 and not names[0].startswith("#"):
            raise InputError(
                f"{file}: the row {delimiter.join(header)!r:.200} names no WAV file that exists, and no "
                "column 'text'. If it is the header, call the transcripts' column 'text'. Else fix it, or "
                "remove it."
            )
        width = 3 if delimiter == "|" else 2
    for number, cells in rows:
        others = [cell for at, cell in enumerate(cells) if cell and at != name_at]
        unclear = text_at is None and len(others) == 2 and not _is_written_out(*others)
        if unclear or any(cells[width:]) or len(cells) <= max(name_at, text_at or 1):
            raise InputError(
                f"{file}, line {number}: cannot tell which cell is the transcript. Call its column 'text' "
                f"in a header row, and quote a transcript that holds {delimiter!r}."
            )
        if text_at is None:
            yield number, cells[name_at], next(reversed(others), ""), None
        else:
            row, where = dict(zip(names, cells, strict=False)), f"{file}, line {number}"
            yield number, cells[name_at], _transcript(row, where), _segment(row, where)


def _transcript(row: Mapping[str, Any], where: str) -> str | None:
    found = {name: row[name] for name in TEXT_COLUMNS if row.get(name) is not None}
    texts = {name: value for name, value in found.items() if name != "label"} or found
    # A list of words with their times only repeats a text beside it.
    texts = {name: value for name, value in texts.items() if not isinstance(value, list | dict)} or texts
    if len({fold(str(value)) for value in texts.values() if value != ""}) > 1:
        raise InputError(
            f"{where}: {' and '.join(map(repr, texts))} could each be the transcript. Rename all but one."
        )
    if not isinstance(text := next((each for each in texts.values() if each != ""), ""), list | dict):
        return str(text) if texts else None
    words = [each.get("word", each.get("text")) if isinstance(each, dict) else each for each in text]
    if isinstance(text, dict) or not all(isinstance(each, str) for each in words):
        raise InputError(f"{where}: the transcript is {text!r:.60}. Give it as text, under the key 'text'.")
    return " ".join(map(str, words))


def _segment(row: Mapping[str, Any], where: str) -> Segment | None:
    """NeMo's `offset` and `duration`, or `start` with `stop` or `end`. A lone duration is the file's."""

    def number(name: str) -> float | None:
        if row.get(name) in (None, ""):
            return None
        try:
            if 0 <= (value := float(str(row[name]).replace(",", "."))) < math.inf:
                return value
        except ValueError:
            pass
        raise InputError(f"{where}: {name!r} is {row[name]!r:.60}. Give a number of seconds, from 0 up.")

    offset, start, stop = number("offset"), number("start"), number("stop") or number("end")
    if offset is None and stop is not None:
        return Segment(start or 0, stop, is_in_seconds=False)
    if (start := start if offset is None else offset) is None:
        return None
    return Segment(start, start + length if (length := number("duration")) else None, is_in_seconds=True)


def _is_written_out(first: str, second: str) -> bool:
    """LJSpeech's third column is its second, with the numbers written out. Others have a speaker there."""
    words, spoken = (set(re.findall(r"\w+", text.lower())) for text in (first, second))
    plain = {word for word in words if not any(map(str.isdigit, word))}
    is_as_long = any(map(str.isalpha, second)) and len(second) >= 0.8 * len(first)
    return first == second or (is_as_long and 2 * len(plain & spoken) >= len(plain))


def _json_entries(file: TextFile) -> Iterator[Entry]:
    found = False
    for number, line in file.lines():
        try:
            row = {fold(key): value for key, value in json_text.loads(line).items()} if line.strip() else None
        except (ValueError, AttributeError):
            row = {}
        if row is None:
            continue
        if (
            name := next((v for v in row.values() if isinstance(v, str) and WAV_NAME.search(v)), None)
        ) is None:
            if found:
                raise InputError(
                    f"{file}, line {number}: this is no JSON object that names a WAV file. Fix it."
                )
            return
        found = True
        yield (
            number,
            name,
            _transcript(row, f"{file}, line {number}"),
            _segment(row, f"{file}, line {number}"),
        )


def no_entries(file: TextFile) -> InputError:
    if file.path.suffix.lower() in JSON_SUFFIXES:
        return InputError(
            f"{file} does not start with a line that names a WAV or FLAC file. Write it as JSON Lines, with "
            'one object such as {"audio": "a.wav", "text": "turn left"} on each line.'
        )
    return InputError(f"{file} names no WAV file in its first lines. {_EXAMPLE}")
