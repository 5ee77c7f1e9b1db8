"""Gives a timing loop its calls, so that each gets its inputs as they were given, on a warm shape."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from pytest_infer.backends.abilities import SupportsBind, has
from pytest_infer.backends.protocol import Arrays, Engine

Call = Callable[[], object]
"""Runs one batch once. One that works on its own copy of the inputs may have `changed_inputs()`."""
# The second call on a shape is slow too.
_WARM_UP_CALLS = 2
_PROBED_BATCHES = 8


def binder(engine: Engine) -> Callable[[Arrays], Call]:
    """Gives the cheapest callable that runs a batch once."""
    return engine.bind if has(engine, SupportsBind) else lambda inputs: partial(engine.run, inputs)


class Feed:
    """The calls on the prepared batches. Use `call(batch)`, and after the timed part `check(batch)`.

    If its first call leaves a batch as it was, the batch is plain: its calls then cost nothing extra.
    Otherwise each further call gets a fresh copy.
    """

    def __init__(self, bind: Callable[[Arrays], Call], batches: Sequence[Arrays]) -> None:
        self._bind, self._batches = bind, batches
        self.plain_calls = [bind(inputs) for inputs in batches]
        self._unchecked = set(range(len(batches)))
        self._changed: set[int] = set()
        self._shapes = [tuple(values.shape for values in inputs.values()) for inputs in batches]
        # Whoever prepares batches has run the first.
        self._cold = set(self._shapes) - set(self._shapes[:1])
        self._as_given: Arrays = {}

    def is_plain(self, batch: int) -> bool:
        return batch not in self._unchecked and batch not in self._changed

    def is_warm(self, batch: int) -> bool:
        return self._shapes[batch] not in self._cold

    def call(self, batch: int) -> Call:
        if batch in self._changed:
            return self._bind(_copied(self._batches[batch]))
        if batch in self._unchecked:
            self._as_given = _copied(self._batches[batch])
        return self.plain_calls[batch]

    def check(self, batch: int) -> None:
        """After a batch's first call, notes whether that changed it, and if so puts it back."""
        if batch in self._unchecked:
            self._unchecked.remove(batch)
            inputs, as_given, self._as_given = self._batches[batch], self._as_given, {}
            if not _equal(inputs, as_given) or getattr(self.plain_calls[batch], "changed_inputs", bool)():
                self._changed.add(batch)
                inputs.clear()
                inputs.update(as_given)

    def warm(self, batch: int, calls: int = _WARM_UP_CALLS) -> None:
        """Makes untimed calls on a batch whose shape has had none."""
        for _ in range(0 if self.is_warm(batch) else calls):
            self.call(batch)()
            self.check(batch)
        self._cold.discard(self._shapes[batch])

    def calls_under_load(self) -> list[Call]:
        """A warm call for each batch. Under load there is no time between calls, so a copy is part of one."""
        for batch in range(len(self._batches)):
            if batch < _PROBED_BATCHES and self.is_warm(batch):
                self.call(batch)()
                self.check(batch)
            self.warm(batch)
        return self.calls_on_copies() if self._changed else self.plain_calls

    def calls_on_copies(self) -> list[Call]:
        return [partial(self._on_a_copy, inputs) for inputs in self._batches]

    def _on_a_copy(self, inputs: Arrays) -> object:
        return self._bind(_copied(inputs))()


def _copied(inputs: Arrays) -> Arrays:
    return {name: values.copy() for name, values in inputs.items()}


def _equal(copy: Arrays, given: Arrays) -> bool:
    return list(copy) == list(given) and all(_content(copy[name]) == _content(given[name]) for name in given)


def _content(values: object) -> object:
    """A model may have put anything in the place of an array."""
    if not isinstance(values, np.ndarray):
        return None
    return values.dtype, values.shape, values.tolist() if values.dtype.hasobject else values.tobytes()
