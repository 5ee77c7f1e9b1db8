"""Decodes users' text files, streamed, however an editor, a shell or a spreadsheet saved them."""

from __future__ import annotations

import codecs
import io
import re
import unicodedata
from collections.abc import Generator
from pathlib import Path

from pytest_infer.errors import InputError

MAX_LINE_CHARS = 64_000_000

# UTF-32 comes first, since its little-endian mark starts with that of UTF-16.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_UTF8 = re.compile("[\udc80-\udcff]")
# Western text never has such a run. Cyrillic, Greek or Chinese in a code page of their own does.
_OTHER_CODE_PAGE = re.compile(rb"[\xa1-\xff]{5}")
_CURE = "Save it as UTF-8 text."
LFS_POINTER = b"version https://git-lfs."


def read_lines(path: Path, *, lenient: bool = False) -> Generator[tuple[int, str], None, None]:
    """Streams each line's number, from 1, and its text without the line ending.

    `lenient` suits logs: it replaces what cannot be decoded, where the default raises InputError.
    """
    number = 0
    try:
        with path.open("rb") as file:
            start = file.peek(1024)[:1024]
            if start.startswith(LFS_POINTER):
                raise lfs_pointer(path)
            encoding = _encoding(start)
            errors = "surrogateescape" if encoding == "utf-8" else "replace" if lenient else "strict"
            with io.TextIOWrapper(file, encoding, errors) as text:
                while line := text.readline(MAX_LINE_CHARS + 1):
                    number += 1
                    if len(line) > MAX_LINE_CHARS:
                        raise InputError(
                            f"{path}, line {number}: longer than {MAX_LINE_CHARS:,} characters. "
                            "Write one record a line."
                        )
                    if "\0" in line and not lenient:
                        raise InputError(f"{path}, line {number}: this is binary data. {_CURE}")
                    if not line.isascii() and _NOT_UTF8.search(line):
                        raw = line.encode("utf-8", "surrogateescape")
                        line = raw.decode("cp1252", "replace")
                        if not lenient and ("\ufffd" in line or _OTHER_CODE_PAGE.search(raw)):
                            raise InputError(
                                f"{path}, line {number}: neither UTF-8 nor Windows-1252. {_CURE}"
                            )
                    # Joining files leaves marks in the middle, and Windows' `copy` adds Ctrl-Z.
                    yield number, line.removesuffix("\n").lstrip("\ufeff").removesuffix("\x1a")
    except UnicodeError:
        raise InputError(f"{path}: broken {encoding.upper()} after line {number}. {_CURE}") from None
    except OSError as error:
        raise unreadable(path, error) from None


def unreadable(path: Path, error: OSError) -> InputError:
    """The failure for a file or folder that the system would not open."""
    return InputError(
        f"Cannot read {path}: {error.strerror or error}. "
        "Check the path; a relative one starts at the test file's folder."
    )


def lfs_pointer(subject: Path | str) -> InputError:
    return InputError(f"{subject} is only a Git LFS pointer. Run `git lfs pull` to fetch its content.")


def fold(name: str) -> str:
    """A name without the differences that people do not see: case, spacing, composed accents."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


def _encoding(head: bytes) -> str:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows as a zero in every other byte.
    even_zeros, odd_zeros = head[0::2].count(0), head[1::2].count(0)
    if abs(even_zeros - odd_zeros) > len(head) / 4:
        return "utf-16-be" if even_zeros > odd_zeros else "utf-16-le"
    return "utf-8"
