"""All the boards of a run, and the choice of one for each test."""

from __future__ import annotations

import os
import time
import uuid
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pytest_infer.backends import registry
from pytest_infer.child.server import Message
from pytest_infer.devices.allocator import Place
from pytest_infer.devices.inventory import Inventory
from pytest_infer.devices.locks import DeviceRequest
from pytest_infer.engine.boards import spec
from pytest_infer.engine.boards.board import Board
from pytest_infer.engine.boards.link import LinkLost
from pytest_infer.engine.progress import Progress
from pytest_infer.errors import BackendUnavailable, InferError, InputError, Unavailable, suggest
from pytest_infer.settings import Settings, options_for
from pytest_infer.storage.cache import Cache

_NVIDIA = ("tensorrt", "dla", "trtexec", "trtexec-dla")
BACKENDS = ("cpu", "cuda", "dcu", "onnxruntime", "qnn", "openvino", "litert", *registry.PYTHON, *_NVIDIA)
_POLL_S = 0.1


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


class BoardAllocator:
    """An `Allocator` that settles on the first board with a free device, and has that board lease it."""

    def __init__(self, boards: Boards, inventory: Inventory, settings: Settings, backend: str) -> None:
        self._boards, self._inventory, self._settings, self._backend = boards, inventory, settings, backend
        self._key = uuid.uuid4().hex
        self._asked: list[Board] = []
        self._offers: dict[str, dict[Board, Message]] = {}
        self._places: dict[str, Place] = {}
        self.board: Board | None = None
        self.notes: list[str] = []

    def stand_in(self, backend: str) -> str:
        """Nothing is emulated on a board, whose whole purpose is its device."""
        return backend

    def source(self, backend: str) -> str:
        return "measured"

    def request_for(self, backend: str) -> DeviceRequest:
        names = [
            f"{board.name}/{name}"
            for board, offer in self._offers_for(backend).items()
            for name in offer["names"]
        ]
        return DeviceRequest(self._inventory.backend(backend).device_kind, tuple(names))

    def tests_at_once(self, backend: str) -> int:
        return sum(offer["at_once"] for offer in self._offers_for(backend).values())

    def _offers_for(self, backend: str) -> dict[Board, Message]:
        if registry.is_built_in(backend) and backend not in BACKENDS:
            raise InputError(
                f"Backend {backend} cannot run through --infer-remote, which takes {', '.join(BACKENDS)}. "
                "Use one of those, or run pytest itself on the board."
            )
        if backend not in self._offers:
            offers, problems = {}, []
            boards = [self.board] if self.board else self._boards.usable(self._settings.devices)
            for board, number in [(each, self._post(each, "devices", backend, None)) for each in boards]:
                try:
                    offers[board] = board.link.wait(number, "looking for devices")
                except (Unavailable, LinkLost) as error:
                    problems.append(error)
            if not offers:
                # Only a board that lacks the device may skip a case. A lost one must fail it.
                lost = next((each for each in problems if isinstance(each, LinkLost)), None)
                raise lost or BackendUnavailable(backend, " ".join(map(str, problems)))
            self.notes += [f"a board was left out. {each}" for each in problems]
            self._offers[backend] = offers
        return self._offers[backend]

    def place(self, backend: str, options: Mapping[str, Any] | None = None) -> Place:
        key = repr((backend, options))
        boards = [self.board] if self.board else list(self._offers_for(backend))
        # Workers start their search at different boards.
        first = os.getpid() % len(boards)
        while key not in self._places:
            for board in boards[first:] + boards[:first]:
                if found := self._try_place(board, boards, backend, options):
                    self.board = board
                    self._places[key] = Place(found["device"], tuple(found["cpus"]), board.name)
                    break
            else:
                self._boards.progress.waiting(f"waiting for a free {backend} device on a board")
                time.sleep(_POLL_S)
        return self._places[key]

    def _try_place(
        self, board: Board, boards: list[Board], backend: str, options: Mapping[str, Any] | None
    ) -> Any:
        """The only board is waited for. One of several is skipped if it is busy or lost."""
        number = self._post(board, "place", backend, options, queues=len(boards) == 1)
        try:
            return board.link.wait(number, f"waiting for a free {backend} device")
        except LinkLost:
            if not any(each.link.is_open for each in boards):
                raise
            return None

    def _post(
        self, board: Board, op: str, backend: str, options: Mapping[str, Any] | None, **more: bool
    ) -> int:
        settings = self._settings
        self._asked += {board} - set(self._asked)
        test = {
            "key": self._key,
            "backend": registry.address_of(self._backend),
            "threads": settings.threads,
            "devices": self._boards.devices_on(board.name, settings.devices),
        }
        options = dict(options_for(backend, settings.options) if options is None else options)
        return board.link.post(op, test=test, backend=registry.address_of(backend), options=options, **more)

    def release(self) -> None:
        while self._asked:
            self._asked.pop().link.tell("release", key=self._key)
        self.board = None
        self._places.clear()
