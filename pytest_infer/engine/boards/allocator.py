"""Chooses a board for each test, and has it lease the test's devices."""

from __future__ import annotations

import os
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pytest_infer.backends import registry
from pytest_infer.child.server import Message
from pytest_infer.devices.allocator import Place
from pytest_infer.devices.inventory import Inventory
from pytest_infer.devices.locks import DeviceRequest
from pytest_infer.engine.boards.board import Board
from pytest_infer.engine.boards.link import LinkLost
from pytest_infer.engine.boards.roster import Boards
from pytest_infer.errors import BackendUnavailable, InferError, InputError, Unavailable
from pytest_infer.settings import Settings, options_for

_POLL_S = 0.1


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
        self._spares: list[BoardAllocator] = []

    def stand_in(self, backend: str) -> str:
        """Gives the backend itself, since nothing is emulated on a board."""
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
        if not registry.info(backend).runs_on_boards:
            able = ", ".join(registry.names_on_boards())
            raise InputError(
                f"Backend {backend} cannot run through --infer-remote, which takes {able}. "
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

    def spare(self, backend: str, options: Mapping[str, Any]) -> BoardAllocator | None:
        """A device of another board of the same kind. One link carries one call at a time."""
        if self.board is None or self._settings.borrows_devices:
            return None
        busy = {self.board, *(each.board for each in self._spares)}
        for board in self._boards.usable(self._settings.devices):
            if board not in busy and board.machine == self.board.machine:
                spare = BoardAllocator(self._boards, self._inventory, self._settings, self._backend)
                with suppress(InferError):
                    if board.link.wait(spare._post(board, "take_spare", backend, options), "leasing"):
                        spare.board = board
                        self._spares.append(spare)
                        return spare
                spare.release()
        return None

    def is_wanted(self, backend: str) -> bool:
        assert self.board
        return bool(self.board.link.wait(self._post(self.board, "is_wanted", backend, None), "leasing"))

    def _try_place(
        self, board: Board, boards: list[Board], backend: str, options: Mapping[str, Any] | None
    ) -> Any:
        """Leases a device on a board. It waits for the only board, and skips a busy or lost one of many."""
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
