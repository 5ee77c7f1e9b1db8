"""Keeps what a build answered to each batch, so that both sides of a comparison need not compute it."""

from __future__ import annotations

import hashlib
import json
import uuid
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from pytest_infer.backends.protocol import Arrays
from pytest_infer.engine.client import LoadedEngine
from pytest_infer.storage import frames

_T = TypeVar("_T")
_MOST_BYTES = 256_000_000

Run = Callable[[Iterable[tuple[Any, Arrays]], int], Generator[tuple[Any, Arrays, Arrays], None, None]]
"""Runs this many batches."""


def digest_of(arrays: Arrays) -> bytes:
    """A digest of the arrays' names, types, shapes and values."""
    digest = hashlib.sha256()
    for name, values in sorted(arrays.items()):
        digest.update(repr((name, values.dtype, values.shape)).encode())
        digest.update(repr(values.tolist()).encode() if values.dtype.hasobject else values.tobytes())
    return digest.digest()


@dataclass(frozen=True)
class Answers:
    """A folder with a file for each build that keeps no state: a digest of each batch, and its outputs.

    A file serves for as long as the batches are the same ones. The first is always run too, and must give the
    stored outputs to the bit, which shows that nothing outside the file's key has changed them.
    """

    folder: Path
    conditions: Callable[[], str]
    """Describes whatever else must be equal, such as the machine and the variables."""
    writes: bool

    def run_each(
        self, engine: LoadedEngine, run: Run, work: Iterable[tuple[_T, Arrays]], batches: int
    ) -> Generator[tuple[_T, Arrays, Arrays], None, None]:
        upcoming = iter(work)
        if (first := next(upcoming, None)) is None:
            return
        file = self._file_for(engine, first[1])
        with closing(_served(engine, run, _stored(file), chain([first], upcoming), batches)) as results:
            yield from self._kept(file, results) if self.writes else results

    def _file_for(self, engine: LoadedEngine, first: Arrays) -> Path:
        spec, reported = engine.build.spec, asdict(engine.reported) | {"device": None, "notes": None}
        key = [
            self.conditions(),
            engine.build.sha256,
            spec.backend,
            spec.batch,
            spec.stored_options,
            reported,
        ]
        text = json.dumps([*key, engine.board_machine, digest_of(first).hex()], sort_keys=True, default=str)
        return self.folder / hashlib.sha256(text.encode()).hexdigest()[:32]

    def _kept(
        self, file: Path, results: Iterator[tuple[_T, Arrays, Arrays]]
    ) -> Iterator[tuple[_T, Arrays, Arrays]]:
        """Passes the results on, and writes them. A disk that is full only ends the writing."""
        draft = file.with_name(f"{uuid.uuid4().hex}.partial")
        with ExitStack() as stack:
            stack.callback(draft.unlink, missing_ok=True)
            target = None
            with suppress(OSError):
                self.folder.mkdir(exist_ok=True)
                target = stack.enter_context(draft.open("wb", buffering=0))
            for tag, inputs, outputs in results:
                try:
                    if target and target.tell() < _MOST_BYTES:
                        frames.write(target.write, [digest_of(inputs).hex(), outputs])
                except (OSError, TypeError):
                    target = None
                yield tag, inputs, outputs
            if target:
                draft.replace(file)


def _stored(file: Path) -> Iterator[tuple[str, Arrays]]:
    with suppress(OSError, EOFError, ValueError):
        yield from frames.read_all(file)


def _served(
    engine: LoadedEngine,
    run: Run,
    stored: Iterator[tuple[str, Arrays]],
    work: Iterator[tuple[_T, Arrays]],
    batches: int,
) -> Generator[tuple[_T, Arrays, Arrays], None, None]:
    for done, (tag, inputs) in enumerate(work):
        digest, outputs = next(stored, ("", {}))
        is_same = bool(digest) and digest == digest_of(inputs).hex()
        if not is_same or (done == 0 and digest_of(engine.run_unchecked(inputs)) != digest_of(outputs)):
            yield from run(chain([(tag, inputs)], work), batches - done)
            return
        yield tag, inputs, outputs
