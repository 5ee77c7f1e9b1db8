"""Messages over an execnet channel, with a heartbeat. Both ends of a link use it."""

from __future__ import annotations

import math
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pytest_infer.child.server import Message
from pytest_infer.storage import frames

# A slow link delivers a piece of this size well within the limit on silence.
PIECE_BYTES = 256 << 10
_BEATS_PER_SILENCE = 10


class Wire:
    """A thread hands each message to `deliver`. It calls `end` once the link closes or has been silent."""

    def __init__(
        self, channel: Any, silence_s: float, deliver: Callable[[Message], None], end: Callable[[str], None]
    ) -> None:
        self._channel, self._silence_s, self._deliver, self._end = channel, silence_s, deliver, end
        self._pieces: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._piece = memoryview(b"")
        self._ended = threading.Event()
        self._beat_s, self._longest_gap_s = time.monotonic(), 0.0
        channel.setcallback(self._pieces.put, endmarker=None)
        for work in (self._read, self._beat):
            threading.Thread(target=work, name="pytest-infer-link", daemon=True).start()

    @staticmethod
    def encode(message: Message) -> bytes:
        """Raises TypeError for a value that has no encoding."""
        parts: list[Any] = []
        frames.write(parts.append, message)
        return b"".join(parts)

    def send(self, encoded: bytes) -> None:
        for start in range(0, len(encoded), PIECE_BYTES):
            self._channel.send(encoded[start : start + PIECE_BYTES])

    def readinto(self, buffer: Any, /) -> int:
        while not self._piece:
            if (piece := self._pieces.get(timeout=self._silence_s)) is None:
                return 0
            self._piece = memoryview(piece)
        count = min(len(buffer), len(self._piece))
        buffer[:count], self._piece = self._piece[:count], self._piece[count:]
        return count

    def _read(self) -> None:
        cause = "the link was closed"
        try:
            while True:
                self._deliver(frames.read(self))
        except queue.Empty:
            cause = f"the link was silent for {self._silence_s:g} s. Check the power and the network"
        except EOFError:
            pass
        finally:
            self._ended.set()
            gap_s = max(self._longest_gap_s, time.monotonic() - self._beat_s)
            if gap_s > self._silence_s:
                cause = f"pytest was stopped or stuck for {gap_s:.0f} s, so the board gave up on it"
            self._end(cause)

    def _beat(self) -> None:
        with suppress(OSError):
            while not self._ended.wait(self._silence_s / _BEATS_PER_SILENCE):
                self._longest_gap_s = max(self._longest_gap_s, time.monotonic() - self._beat_s)
                # A write that blocks is the link's fault, and no gap of ours.
                self._beat_s = math.inf
                self._channel.send(b"")
                self._beat_s = time.monotonic()
