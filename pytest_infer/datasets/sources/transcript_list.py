"""Reads lists that pair WAV files with their transcripts."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from pytest_infer.datasets.sources.delimited import DELIMITERS, Record, head, records, split_line
from pytest_infer.errors import InputError
from pytest_infer.storage import json_text
from pytest_infer.storage.text import TextFile, fold

WAV_NAME = re.compile(r"\.wav\Z", re.IGNORECASE)
# The first that a list has is the transcript.
TEXT_COLUMNS = ("transcript", "transcription", "text", "sentence", "words", "wrd", "reference", "label")
_NAME_THEN_TEXT = re.compile(r"(.*?\.wav(?!\S)|\S+)\s*(.*)", re.IGNORECASE)
_EXAMPLE = "Write a file's name and its transcript on each line, as in 'a.wav turn left'."

Entry = tuple[int, str, str | None]
"""The line, the file as the list names it, and its transcript."""


def locate(folder: Path, name: str) -> str | None:
    """The WAV file that a list names, which may lack its suffix, or its folder `wavs`."""
    name = name.strip().replace("\\", "/").removeprefix("./")
    names = [name] if WAV_NAME.search(name) else [f"{name}.wav", f"{name}.WAV"]
    places = [*names, *(f"wavs/{each}" for each in names)]
    # Path's own test raises on a name that is too long, as a transcript can be.
    return next((each for each in places if os.path.isfile(folder / each)), None)  # noqa: PTH113


def read_transcript_list(file: TextFile, folder: Path) -> Iterator[Entry]:
    """Yields nothing if the file names no WAV file in its first lines."""

    def is_name(cell: object) -> bool:
        return isinstance(cell, str) and bool(WAV_NAME.search(cell) or locate(folder, cell))

    lines = head(file)
    if file.path.suffix.lower() in (".jsonl", ".ndjson"):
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
            yield from ((number, each[1], each[2]) for number, each in matches if each)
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
        yield number, cells[name_at], cells[text_at] if text_at is not None else next(reversed(others), "")


def _is_written_out(first: str, second: str) -> bool:
    """LJSpeech's third column is its second, with the numbers written out. Others have a speaker there."""
    words, spoken = (set(re.findall(r"\w+", text.lower())) for text in (first, second))
    has_numbers, has_letters = any(map(str.isdigit, first)), any(map(str.isalpha, second))
    return first == second or (has_letters and (has_numbers or not words.isdisjoint(spoken)))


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
        yield number, name, next((str(row[key]) for key in TEXT_COLUMNS if row.get(key) is not None), None)


def no_entries(file: TextFile) -> InputError:
    return InputError(f"{file} names no WAV file in its first lines. {_EXAMPLE}")
