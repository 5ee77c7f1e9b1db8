"""Datasets of WAV and FLAC files, with their transcripts."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pytest_infer.datasets.sources.base import RawSample, Source, file_sizes, text_file
from pytest_infer.datasets.sources.transcript_list import (
    WAV_NAME,
    Segment,
    locate,
    no_entries,
    read_transcript_list,
)
from pytest_infer.errors import InputError
from pytest_infer.extras import import_optional
from pytest_infer.storage.text import LFS_POINTER, TextFile, composed, lfs_pointer, unreadable

_LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".jsonl", ".ndjson", ".json")
_TRANSCRIPT_SUFFIXES = (".txt", ".lab")
# A program that writes a WAV file to a pipe cannot know its length, and states 2 GB or more.
_STREAMED_BYTES = 2_000_000_000

_Entries = list[tuple[str, str | None, Segment | None]]
_CHAPTER_LIST = ".trans.txt"
_ROUNDED_END_S = 0.5
# TIMIT starts each transcript with its first and last frame.
_FRAMES = re.compile(r"\A0 \d{4,} ")


class AudioSource(Source):
    """The samples of `from_audio`. It lists the files once, and reads each when it is needed."""

    slow = has_file_names = True

    def __init__(
        self,
        path: Path,
        labels: Path | None,
        pairs: Sequence[tuple[str, str | None]] | None,
        sample_rate_hz: int | None,
        encoding: str | None,
    ) -> None:
        self.name = "the list of WAV files" if pairs is not None else path.name
        if labels is None and path.is_file():
            path, labels = path.parent, path
        self._folder, self._rate_hz, self._encoding = path, sample_rate_hz, encoding
        try:
            if pairs is not None:
                self._entries: _Entries = [(name, text, None) for name, text in pairs]
            else:
                self._entries = self._listed(labels) if labels else self._in_folder()
        except OSError as error:
            raise unreadable(Path(error.filename or path), error) from None
        lacking = [name for name, transcript, _ in self._entries if transcript is None]
        self.labelled = len(lacking) < len(self._entries)
        if self.labelled and lacking:
            raise InputError(
                f"{path / lacking[0]} has no transcript, and others do. Add it, or take the file out."
            )

    def __len__(self) -> int:
        return len(self._entries)

    def id(self, index: int) -> str:
        name, _, part = self._entries[index]
        return f"{name} from {part.start:g}" if part and part.start else name

    def sizes(self, indices: Sequence[int]) -> list[int]:
        parts = [self._entries[index][2] for index in indices]
        if all(part and part.stop for part in parts):
            return [round(1000 * (part.stop - part.start)) for part in parts if part and part.stop]
        return file_sizes(self._folder, (self._entries[index][0] for index in indices))

    def identity(self, raw: RawSample) -> object:
        return (raw.content, raw.meta["segment"]) if "segment" in raw.meta else raw.content

    def read(self, index: int) -> RawSample:
        name, transcript, part = self._entries[index]
        path = self._folder / name
        try:
            return RawSample(
                path.read_bytes(), transcript, {"path": path} | ({"segment": part} if part else {})
            )
        except OSError as error:
            raise unreadable(path, error) from None

    def decode(self, raw: RawSample) -> tuple[Any, dict[str, Any]]:
        soundfile, soxr = (
            import_optional(name, name, extra="speech", needed_by="A dataset of WAV files", error=InputError)
            for name in ("soundfile", "soxr")
        )
        path = raw.meta["path"]
        if raw.content.startswith(LFS_POINTER):
            raise lfs_pointer(path)
        stated_bytes = int.from_bytes(raw.content[4:8], "little") * raw.content.startswith(b"RIFF")
        if len(raw.content) < stated_bytes < _STREAMED_BYTES:
            raise InputError(
                f"{path} is cut short: it has {len(raw.content):,} of {stated_bytes:,} bytes. Copy it again."
            )
        try:
            channels, rate_hz = soundfile.read(io.BytesIO(raw.content), dtype="float32", always_2d=True)
        except soundfile.LibsndfileError as error:
            raise InputError(
                f"{path} is not a readable WAV file: {error.error_string} Export it again."
            ) from None
        if not channels.size:
            raise InputError(f"{path} holds no sound. Export it again, or take it out.")
        if part := raw.meta.get("segment"):
            start, stop = part.frames(len(channels), rate_hz)
            if not start < min(stop, len(channels)) or stop > len(channels) + _ROUNDED_END_S * rate_hz:
                raise InputError(
                    f"{path} lasts {len(channels) / rate_hz:g} s, and its list asks for {start / rate_hz:g} "
                    f"to {stop / rate_hz:g} s of it. Fix that segment."
                )
            channels = channels[start:stop]
        waveform = channels.mean(axis=1, dtype=np.float32)
        if self._rate_hz not in (None, rate_hz):
            waveform, rate_hz = soxr.resample(waveform, rate_hz, self._rate_hz), self._rate_hz
        return waveform, {"path": path, "sample_rate_hz": rate_hz, "duration_s": len(waveform) / rate_hz}

    def _listed(self, path: Path, within: str = "") -> _Entries:
        """`within` is the folder, below the dataset's, where the list's names start."""
        file, entries, folder = self._text_file(path), {}, self._folder / within
        for line, written, transcript, part in read_transcript_list(file, folder):
            if (name := locate(folder, written)) is None:
                raise InputError(
                    f"{file}, line {line}: there is no WAV file {folder / written}. Fix the line, or "
                    "remove it."
                )
            if (name, part) in entries:
                raise InputError(f"{file}, line {line}: {written} is listed a second time. Keep one line.")
            entries[name, part] = transcript
        if not entries:
            raise no_entries(file)
        # A list of bare names has no transcripts.
        has_texts = any(entries.values())
        return [(within + name, text if has_texts else None, part) for (name, part), text in entries.items()]

    def _in_folder(self) -> _Entries:
        """A transcript is in a file named as its WAV file is, or in the folder's one list."""
        names = sorted(files_under(self._folder), key=composed)
        sounds = {name.rpartition(".")[0]: name for name in names if WAV_NAME.search(name)}
        if not sounds:
            raise InputError(f"{self._folder} holds no WAV files. Convert other audio to WAV or FLAC.")
        parts = ((name, *os.path.splitext(name)) for name in names)  # noqa: PTH122 - These are not Paths.
        beside = {
            stem: name for name, stem, end in parts if stem in sounds and end.lower() in _TRANSCRIPT_SUFFIXES
        }
        if texts := {stem: self._whole_text(name) for stem, name in beside.items()}:
            if all(map(_FRAMES.match, texts.values())):
                texts = {stem: _FRAMES.sub("", text) for stem, text in texts.items()}
            return [(name, texts.get(stem), None) for stem, name in sounds.items()]
        # LibriSpeech has a list in each chapter's folder.
        if chapters := [name for name in names if "/" in name and name.lower().endswith(_CHAPTER_LIST)]:
            listed = (self._listed(self._folder / name, name.rpartition("/")[0] + "/") for name in chapters)
            return [entry for entries in listed for entry in entries]
        others = (
            self._folder / name for name in names if "/" not in name and name.lower().endswith(_LIST_SUFFIXES)
        )
        lists = [each for each in others if any(read_transcript_list(self._text_file(each), self._folder))]
        if len(lists) > 1:
            raise InputError(
                f"{lists[0]} and {lists[1].name} both list WAV files. Give one of them as the dataset."
            )
        return self._listed(lists[0]) if lists else [(name, None, None) for name in sounds.values()]

    def _whole_text(self, name: str) -> str:
        return " ".join(
            line.strip() for _, line in self._text_file(self._folder / name).lines() if line.strip()
        )

    def _text_file(self, path: Path) -> TextFile:
        return text_file(path, self._encoding, 'Dataset.from_audio(..., encoding="cp1252")')


def files_under(folder: Path) -> Iterator[str]:
    """Each file's path from the folder, without hidden files and what macOS adds to an archive."""

    def fail(error: OSError) -> None:
        raise error

    for parent, folders, files in os.walk(folder, onerror=fail):
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "__MACOSX")
        place = Path(parent).relative_to(folder)
        yield from ((place / name).as_posix() for name in sorted(files) if not name.startswith("."))
