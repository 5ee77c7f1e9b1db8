"""What a measuring method returns."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

from pytest_infer.errors import Unsupported, suggest
from pytest_infer.results.layer_changes import LayerChange
from pytest_infer.results.metrics import percentile_of
from pytest_infer.wording import figure


class Metrics(Mapping[str, float]):
    """Figures by name, as attributes or as keys. A benchmark also has any percentile, such as `p99_9_ms`."""

    def __init__(
        self, values: Mapping[str, float], percentile_ms: Callable[[float], float] | None = None
    ) -> None:
        self._values = dict(values)
        self._percentile_ms = percentile_ms

    def __getitem__(self, name: str) -> float:
        if (
            name not in self._values
            and self._percentile_ms
            and (parts := percentile_of(name))
            and not parts[0]
        ):
            return self._percentile_ms(parts[1])
        return self._values[name]

    def __getattr__(self, name: str) -> float:
        __tracebackhide__ = True
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in self:
            raise AttributeError(f"{name!r} was not measured. {suggest(name, self._values)}")
        return self[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"Metrics({', '.join(f'{name}={figure(value)}' for name, value in self._values.items())})"


class Comparison(Metrics):
    """A speed-up, and in `layers` if asked for, how each layer differs, largest slowdown first."""

    def __init__(self, values: Mapping[str, float], layers: Sequence[LayerChange] = ()) -> None:
        super().__init__(values)
        self.layers = list(layers)


class HostMetrics(Metrics):
    """An emulated case's timings. They are this CPU's, so a test that reads one skips."""

    def __getitem__(self, name: str) -> float:
        super().__getitem__(name)
        raise Unsupported(f"The test reads {name}, and under emulation there is no timing of the device.")


class HostComparison(HostMetrics, Comparison):
    """An emulated case's speed-up."""
