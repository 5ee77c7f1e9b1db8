"""The scenario that streams generations, and reads the clock at each token."""

from __future__ import annotations

import itertools
import queue
import random
import threading
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from time import monotonic, perf_counter_ns
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np

from pytest_infer.backends.text_generator import NoTokens, Prompt, Request, TextGenerator
from pytest_infer.child import linux
from pytest_infer.child.scenario import Series
from pytest_infer.errors import InferError

if TYPE_CHECKING:
    # JetPack 5 has numpy 1.17, which lacks this module.
    from numpy.typing import NDArray

_TAG_DIGITS = 8
_HEARTBEAT_S = 0.1
_BURST_GAP_NS = 200_000
# Speculative decoding puts a few tokens in a chunk. More than this is a buffer that empties.
_MOST_TOKENS_A_CHUNK = 8


class TokenSeries(Series):
    """`latencies_ns` has each whole request."""

    first_ns: NDArray[np.int64]
    """The time from each request to its first token."""
    gaps_ns: NDArray[np.int64]
    """The time between each token, or chunk of tokens, and the next, over all requests."""
    texts: list[tuple[int, str]]
    """Each with its prompt's position, if the prompts were sent with no tag."""
    in_bursts: bool
    """True if most of a server's replies came all at once, or in a few large chunks."""
    notes: list[str]


class WarmUp(TypedDict):
    text: str
    tags_prompts: bool


@dataclass(frozen=True)
class _Timed:
    prompt: int
    first_ns: int
    whole_ns: int
    gaps_ns: NDArray[np.int64]
    tokens: list[Any]


class Generations:
    """Sends requests on one engine's generator. `heartbeat` tells pytest how many of them have ended."""

    def __init__(
        self,
        generator: TextGenerator,
        prompts: Sequence[str],
        max_tokens: int,
        timeout_s: float,
        heartbeat: Callable[[int], object],
    ) -> None:
        self.generator = generator
        self._prompts, self._max_tokens, self._timeout_s = (
            list(map(Prompt.parse, prompts)),
            max_tokens,
            timeout_s,
        )
        self._heartbeat = heartbeat
        # A server's cache outlasts this process, so the tags start at random.
        self._tags = itertools.count(random.SystemRandom().randrange(10**_TAG_DIGITS))

    def untimed(self, prompt: int, repeats: int = 1) -> WarmUp:
        """Generates from a prompt exactly as it was given."""
        for done in range(repeats):
            tokens = self._request(prompt, timed=False).tokens
            self._heartbeat(done + 1)
        return WarmUp(text=self.generator.text_of(tokens), tags_prompts=self.generator.caches_prompts)

    def run(self, prompts: Sequence[int], streams: int, *, net: bool = False) -> TokenSeries:
        """Makes one request for each of these prompts. With `net`, waits for other processes are left out."""
        start_ns, beat_s = perf_counter_ns(), monotonic()
        ended, lost_ns = [], 0
        for each in self._in_turn(prompts, net) if streams == 1 else self._at_once(prompts, streams):
            ended.append(each)
            if monotonic() - beat_s > _HEARTBEAT_S:
                paused_ns = perf_counter_ns()
                self._heartbeat(len(ended))
                beat_s = monotonic()
                lost_ns += (perf_counter_ns() - paused_ns) * (streams == 1)
        wall_s = max(1, perf_counter_ns() - start_ns - lost_ns) / 1e9
        last_tokens = {} if self.generator.caches_prompts else {each.prompt: each.tokens for each in ended}
        return TokenSeries(
            latencies_ns=np.array([each.whole_ns for each in ended], np.int64),
            wall_s=wall_s,
            first_ns=np.array([each.first_ns for each in ended], np.int64),
            gaps_ns=np.concatenate([each.gaps_ns for each in ended]),
            texts=[(prompt, self.generator.text_of(tokens)) for prompt, tokens in last_tokens.items()],
            in_bursts=self._are_bursts(ended),
            notes=list(self.generator.notes),
        )

    def _are_bursts(self, ended: Sequence[_Timed]) -> bool:
        most_ns = _BURST_GAP_NS * (self._max_tokens - 1)
        fewest_chunks = max(2, self._max_tokens / _MOST_TOKENS_A_CHUNK)
        bursts = sum(
            len(each.tokens) < fewest_chunks
            or each.whole_ns - each.first_ns < min(most_ns, each.first_ns / 10)
            for each in ended
        )
        return self.generator.yields_chunks and self._max_tokens > 1 and 2 * bursts > len(ended)

    def _in_turn(self, prompts: Sequence[int], net: bool) -> Iterator[_Timed]:
        with linux.foreign_waits() if net else nullcontext(int) as waited_ns:
            for prompt in prompts:
                yield self._request(prompt, timed=True, waited_ns=waited_ns)

    def _at_once(self, prompts: Sequence[int], streams: int) -> Iterator[_Timed]:
        """Each stream sends its next request as soon as one has ended."""
        waiting = list(reversed(prompts))
        ended: queue.SimpleQueue[_Timed | BaseException] = queue.SimpleQueue()
        lock = threading.Lock()

        def work() -> None:
            try:
                while True:
                    with lock:
                        if not waiting:
                            return
                        prompt = waiting.pop()
                    ended.put(self._request(prompt, timed=True))
            except BaseException as error:
                with lock:
                    waiting.clear()
                ended.put(error)

        # After one stream's failure, the others must not keep the process from reporting it.
        for _ in range(streams):
            threading.Thread(target=work, daemon=True).start()
        for _ in prompts:
            if isinstance(outcome := ended.get(), BaseException):
                raise outcome
            yield outcome

    def _request(self, prompt: int, *, timed: bool, waited_ns: Callable[[], int] = int) -> _Timed:
        generator, wanted, asked = self.generator, self._max_tokens, self._prompts[prompt]
        if timed and generator.caches_prompts:
            # A cache matches prompts from their start, so the digit that changes fastest comes first.
            asked = asked.tagged(f"{next(self._tags):0{_TAG_DIGITS}d}"[: -_TAG_DIGITS - 1 : -1])
        request = Request(asked, wanted, self._timeout_s, timed)
        tokens: list[Any] = []
        stamps_ns, clock, first_wait_ns = array("q"), perf_counter_ns, 0
        waited_ns()
        sent_ns = clock()
        stream, chunked = generator.stream(request), generator.yields_chunks
        for token in stream if chunked else itertools.islice(stream, wanted):
            stamps_ns.append(clock())
            if not tokens:
                first_wait_ns = waited_ns()
            tokens.append(token)
        later_wait_ns = waited_ns()
        if isinstance(last := tokens[-1] if tokens else None, NoTokens):
            kept = [at for at in range(len(tokens) - 1) if at not in last.positions]
            tokens, stamps_ns = [tokens[at] for at in kept], array("q", (stamps_ns[at] for at in kept))
        if not chunked:
            if len(tokens) < wanted:
                raise InferError(
                    f"The model yielded {len(tokens)} of the {wanted} tokens that were asked for, so its "
                    "timings would not be comparable. Have generate() go on past an end-of-text token, and "
                    "yield each token by itself."
                )
            # Its own clean-up runs here, outside the timed part.
            next(stream, None)
            getattr(stream, "close", int)()
        first_ns, later_ns = stamps_ns[0] - sent_ns, stamps_ns[-1] - stamps_ns[0]
        first_ns -= first_wait_ns * (first_wait_ns < first_ns)
        later_ns -= later_wait_ns * (later_wait_ns < later_ns)
        return _Timed(prompt, first_ns, first_ns + later_ns, np.diff(stamps_ns).astype(np.int64), tokens)
