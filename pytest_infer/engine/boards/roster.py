"""The boards of a run: which there are, which are chosen, and which can be reached."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

from pytest_infer.engine.boards import spec
from pytest_infer.engine.boards.board import Board
from pytest_infer.engine.boards.link import LinkLost
from pytest_infer.engine.progress import Progress
from pytest_infer.errors import InferError, InputError, suggest
from pytest_infer.settings import Settings
from pytest_infer.storage.cache import Cache


class Boards:
    """Connects on first use. A board that was lost is tried again only when no other is left."""

    def __init__(self, settings: Settings, cache: Cache, progress: Progress) -> None:
        self._specs = {each.name: each for each in spec.parse(settings.remotes)}
        self._settings, self._cache, self.progress = settings, cache, progress
        self._boards: dict[str, Board | LinkLost] = {}
        if settings.in_process or settings.baseline_python:
            flag = "--infer-in-process" if settings.in_process else "--infer-baseline-python"
            raise InputError(f"{flag} is about this machine's Python, so it cannot go with --infer-remote.")
        for word in settings.devices or ():
            if "/" in word and (name := word.rpartition("/")[0]) not in self._specs:
                raise InputError(
                    f"--infer-devices names no known board in {word!r}. {suggest(name, self._specs)}"
                )

    def devices_on(self, name: str, chosen: tuple[str, ...] | None) -> list[str] | None:
        """Which of a board's devices are chosen, by `BOARD`, `BOARD/DEVICE` or `DEVICE`. None means all."""
        if not chosen or name in chosen:
            return None
        parts = (word.rpartition("/") for word in chosen if word not in self._specs)
        return [device for board, _, device in parts if board in ("", name)]

    def _wanted(self, chosen: tuple[str, ...] | None) -> list[str]:
        return [name for name in self._specs if self.devices_on(name, chosen) != []]

    def require_all(self) -> list[Board]:
        """So that a board which cannot be used stops the run before it starts."""
        boards = self.usable(self._settings.devices)
        if lost := [str(each) for each in self._boards.values() if isinstance(each, LinkLost)]:
            raise LinkLost("\n".join(lost))
        return boards

    def usable(self, chosen: tuple[str, ...] | None) -> list[Board]:
        names = self._wanted(chosen)
        anew = [name for name in names if name not in self._boards]
        if wanted := anew or ([] if self._open(names) else names):
            self.progress.show(f"connecting to {', '.join(wanted)}")
            with ThreadPoolExecutor(len(wanted)) as threads:
                self._boards.update(zip(wanted, threads.map(self._connect, wanted), strict=True))
        if not (boards := self._open(names)):
            raise LinkLost(
                "\n".join(
                    str(self._boards[name]) for name in names if isinstance(self._boards[name], LinkLost)
                )
                or "Every board was lost."
            )
        return boards

    def _connect(self, name: str) -> Board | LinkLost:
        if isinstance(old := self._boards.get(name), Board):
            old.close()
        try:
            return Board(self._specs[name], self._settings, self._cache, self.progress)
        except InferError as error:
            return LinkLost(str(error))

    def _open(self, names: list[str]) -> list[Board]:
        return [
            each for each in map(self._boards.get, names) if isinstance(each, Board) and each.link.is_open
        ]

    def close(self) -> None:
        while self._boards:
            if isinstance(each := self._boards.popitem()[1], Board):
                each.close()
