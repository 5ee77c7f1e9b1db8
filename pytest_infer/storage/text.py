"""Reads users' text files line by line.

A byte-order mark decides a file's encoding. Without one it is UTF-8, or the one that the user names.
Nothing is guessed, because a wrong code page decodes without an error and then gives a wrong score.
"""

from __future__ import annotations

import codecs
import io
import unicodedata
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from pytest_infer.errors import InputError
from pytest_infer.extras import import_optional

MAX_LINE_CHARS = 64_000_000
LFS_POINTER = b"version https://git-lfs."

_BLOCK_BYTES = 16 << 10
_SAVE_AS_UTF8 = "Save it as UTF-8."

# A strict decoder would fail on a whole block, and not tell the line. This error handler leaves a lone
# surrogate, which no valid text holds, in place of the bad bytes.
_MARK_ERRORS, _UNDECODED = "pytest_infer.mark", "\udcff"
codecs.register_error(_MARK_ERRORS, lambda error: (_UNDECODED, error.end))


@dataclass(frozen=True)
class TextFile:
    """A text file that can be streamed any number of times. It prints as its path."""

    path: Path
    encoding: str | None = None
    """Python's name for the encoding of a file that has no byte-order mark. None means UTF-8."""
    fix: str = _SAVE_AS_UTF8
    """What the user should do if the file is not in that encoding."""
    lenient: bool = False
    """Whether bytes that do not decode are replaced, which suits logs. Otherwise they raise InputError."""

    def __str__(self) -> str:
        return str(self.path)

    def lines(self) -> Generator[tuple[int, str], None, None]:
        """Streams each line's number, from 1, and its text without the line ending."""
        # Imported late, since a board imports this module and may have only numpy.
        webencodings = import_optional(
            "webencodings",
            "webencodings",
            advice="Install it.",
            needed_by=f"Reading {self}",
            error=InputError,
        )

        # The library's own names are the web's, which lack many of Python's and change what others mean.
        name = self.encoding or "utf-8"
        stated = webencodings.Encoding(name, codecs.lookup(name))
        try:
            blocks, used = webencodings.iter_decode(
                self._blocks(), stated, "replace" if self.lenient else _MARK_ERRORS
            )
            # A byte-order mark overrides `encoding=`, so that cannot mend a file which has one.
            fix = self.fix if used is stated else _SAVE_AS_UTF8
            for number, line in self._split(blocks):
                if not self.lenient:
                    self._require_text(number, line, used.name, fix)
                # Joined files have byte-order marks in the middle, and Windows' `copy` adds Ctrl-Z.
                yield number, line.lstrip("\ufeff").removesuffix("\x1a")
        except UnicodeError as error:
            # Python's "utf-16" and "utf-32" refuse a file with no mark, whatever the error handler.
            raise InputError(f"{self}, line 1: this is not {name} text ({error}). {_SAVE_AS_UTF8}") from None

    def _blocks(self) -> Iterator[bytes]:
        try:
            with self.path.open("rb") as file:
                if file.peek(len(LFS_POINTER)).startswith(LFS_POINTER):
                    raise lfs_pointer(self.path)
                while block := file.read(_BLOCK_BYTES):
                    yield block
        except OSError as error:
            raise unreadable(self.path, error) from None

    def _split(self, blocks: Iterable[str]) -> Iterator[tuple[int, str]]:
        """Splits blocks of text into numbered lines, which may end in LF, CRLF or CR."""
        newlines = io.IncrementalNewlineDecoder(None, translate=True)
        pieces: list[str] = []
        number, length = 1, 0
        for block in chain(blocks, [""]):
            for at, piece in enumerate(newlines.decode(block, final=not block).split("\n")):
                if at > 0:
                    yield number, "".join(pieces)
                    number, pieces, length = number + 1, [], 0
                pieces.append(piece)
                length += len(piece)
                if length > MAX_LINE_CHARS:
                    raise InputError(
                        f"{self}, line {number}: longer than {MAX_LINE_CHARS:,} characters. "
                        "Write one record a line."
                    )
        if length:
            yield number, "".join(pieces)

    def _require_text(self, number: int, line: str, encoding: str, fix: str) -> None:
        if "\0" in line:
            raise InputError(
                f"{self}, line {number}: this is binary data, UTF-32, or UTF-16 with no byte-order mark. "
                f"{_SAVE_AS_UTF8}"
            )
        if _UNDECODED in line:
            raise InputError(f"{self}, line {number}: this is not {encoding} text. {fix}")


def read_lines(path: Path, *, lenient: bool = False) -> Generator[tuple[int, str], None, None]:
    """Streams a file once, as `TextFile.lines` does."""
    return TextFile(path, lenient=lenient).lines()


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
