"""The request loop that pytest runs with an engine, with a board, and with another revision's pytest."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from pytest_infer.child.server import Ask, Message


@dataclass(frozen=True)
class Channel:
    """Carries one request to another process, and its reply back.

    Before it replies, that process may send questions as `{"ask": question}`, such as for calibration data.
    It waits for the answer to each. The first message that is no question is the reply.
    """

    send: Callable[[Message], None]
    receive: Callable[[], Message]
    cancel: Callable[[], None]
    """Stops the work on a request that is given up, so that its reply is not taken for the next one's."""

    def request(self, message: Message, answer: Ask | None = None) -> Message:
        """Sends the request, and waits for its reply."""
        try:
            self.send(message)
        except BaseException:
            self.cancel()
            raise
        return self.wait(answer)

    def wait(self, answer: Ask | None = None) -> Message:
        """Waits for the reply to a request that has been sent. `answer` is called with each question."""
        try:
            while "ask" in (reply := self.receive()):
                assert answer, "this request expects no question"
                self.send(answer(reply["ask"]))
        except BaseException:
            self.cancel()
            raise
        return reply
