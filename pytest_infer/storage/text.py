"""Reads users' text files line by line, in the encoding that they were saved in."""

from __future__ import annotations

import io
import json
import re
import unicodedata
from collections.abc import Generator
from pathlib import Path

from pytest_infer.errors import InputError

MAX_LINE_CHARS = 64_000_000
LFS_POINTER = b"version https://git-lfs."

# Short files fit many code pages, so the detector may choose only among those that the manual lists.
_DETECTED = ("ascii", "utf-8", "utf-8-sig", "cp1252")
_DETECTED_WIDE = ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_BLOCK_BYTES = 16 << 10
# The error handler "surrogateescape" turns each byte that it cannot decode into one of these.
_UNDECODED = re.compile("[\udc80-\udcff]")
_NON_ASCII_WORD = re.compile(r"\w{0,20}[^\x00-\x7f]\w{0,20}")


class TextFile:
    """A text file that can be streamed any number of times. It prints as its path.

    Without an `encoding`, the first read detects one. That imports chardet, which the engine's child
    process may lack, so code that runs there uses `read_unicode`.
    """

    def __init__(self, path: Path, encoding: str | None = None, *, fix: str = "Save it as UTF-8.") -> None:
        self.path = path
        self.guess_note: str | None = None
        """A note for the user, set once a line has been read in a code page that was only guessed."""
        self._encoding = encoding
        self._is_guess = False
        self._fix = fix

    def __str__(self) -> str:
        return str(self.path)

    def lines(self, *, lenient: bool = False) -> Generator[tuple[int, str], None, None]:
        """Streams each line's number, from 1, and its text without the line ending.

        Bytes that cannot be decoded raise InputError. With `lenient`, which suits logs, they are replaced.
        """
        number = 0
        try:
            with self.path.open("rb") as file:
                if file.peek(len(LFS_POINTER)).startswith(LFS_POINTER):
                    raise lfs_pointer(self.path)
                if self._encoding is None:
                    self._encoding = _detect_encoding(_sample(file))
                    self._is_guess = not self._encoding.startswith("utf")
                errors = "replace" if lenient else "surrogateescape"
                with io.TextIOWrapper(file, self._encoding, errors) as text:
                    while line := text.readline(MAX_LINE_CHARS + 1):
                        number += 1
                        if len(line) > MAX_LINE_CHARS:
                            raise InputError(
                                f"{self}, line {number}: longer than {MAX_LINE_CHARS:,} characters. "
                                "Write one record a line."
                            )
                        if not lenient and ("\0" in line or not line.isascii()):
                            self._check(number, line)
                        # Joined files have byte order marks in the middle, and Windows' `copy` adds Ctrl-Z.
                        yield number, line.removesuffix("\n").lstrip("\ufeff").removesuffix("\x1a")
        except UnicodeError:
            raise InputError(
                f"{self} is not {self._encoding} text after line {number}. {self._fix}"
            ) from None
        except OSError as error:
            raise unreadable(self.path, error) from None

    def _check(self, number: int, line: str) -> None:
        if "\0" in line:
            raise InputError(f"{self}, line {number}: this is binary data, not {self._encoding}. {self._fix}")
        if _UNDECODED.search(line):
            raise InputError(f"{self}, line {number}: this is not {self._encoding} text. {self._fix}")
        if self._is_guess and not self.guess_note and (word := _NON_ASCII_WORD.search(line)):
            self.guess_note = (
                f"{self.path.name} is not UTF-8, so it was read as Windows-1252, in which line {number} "
                f"has {word[0]!r}. If that is wrong: {self._fix}"
            )


def read_lines(path: Path, *, lenient: bool = False) -> Generator[tuple[int, str], None, None]:
    """Streams a file once, as `TextFile.lines` does."""
    return TextFile(path).lines(lenient=lenient)


def read_unicode(path: Path) -> str:
    """Reads a small file in a format that allows only UTF-8, UTF-16 and UTF-32, such as YAML."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise unreadable(path, error) from None
    if content.startswith(LFS_POINTER):
        raise lfs_pointer(path)
    return content.decode(json.detect_encoding(content), "replace")


def unreadable(path: Path, error: OSError) -> InputError:
    """The error to raise for a file or folder that cannot be opened."""
    return InputError(
        f"Cannot read {path}: {error.strerror or error}. "
        "Check the path; a relative one starts at the test file's folder."
    )


def lfs_pointer(subject: Path | str) -> InputError:
    return InputError(f"{subject} is only a Git LFS pointer. Run `git lfs pull` to fetch its content.")


def composed(text: str) -> str:
    """Joins each accent to its letter, since macOS and some editors store the two apart."""
    return unicodedata.normalize("NFC", text)


def fold(name: str) -> str:
    """Normalises letter case, spacing and accents, so that names which look the same compare equal."""
    return " ".join(composed(name).casefold().split())


def _detect_encoding(sample: bytes) -> str:
    import chardet

    allowed = _DETECTED + _DETECTED_WIDE
    found = chardet.detect(sample, include_encodings=allowed, no_match_encoding="utf-8")["encoding"]
    # The sample of a pipe is only its start, and text that starts as ASCII usually goes on as UTF-8.
    return "utf-8" if found in (None, "ascii") else str(found).lower()


def _sample(file: io.BufferedReader) -> bytes:
    """The file's start, and the part around its first non-ASCII byte, however late that comes."""
    if not file.seekable():
        return file.peek(_BLOCK_BYTES)
    start, block = file.read(_BLOCK_BYTES), b""
    if start.isascii():
        while (block := file.read(_BLOCK_BYTES)) and block.isascii():
            pass
    sample = start + block + file.read(_BLOCK_BYTES)
    file.seek(0)
    return sample
