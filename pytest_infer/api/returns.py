"""What the methods of `infer` return."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from pytest_infer.errors import NeedsDevice, suggest
from pytest_infer.measure.timing import Latencies, percentile
from pytest_infer.results import layer_changes
from pytest_infer.results.layer_changes import LayerChange
from pytest_infer.results.layers import Layer, by_type, merged
from pytest_infer.results.metrics import percentile_of, with_at_sign
from pytest_infer.wording import figure


class Metrics(Mapping[str, float]):
    """Metrics by name, as attributes or as keys. A benchmark also has any percentile, such as `p99_9_ms`."""

    def __init__(
        self,
        values: Mapping[str, float],
        series_ns: Mapping[str, Latencies] = {},
        unlisted: Collection[str] = (),
    ) -> None:
        """`series_ns` has the times behind the percentiles, by what comes before "p99_ms" in their names.

        The `unlisted` values can be read, as percentiles can, and are left out when iterating.
        """
        self._values = dict(values)
        self._listed = [name for name in values if name not in unlisted]
        self._series_ns = series_ns

    def __getitem__(self, name: str) -> float:
        if name in self._values or not isinstance(name, str):
            return self._values[name]
        if (parts := percentile_of(name)) and (series := parts[0].removesuffix("_")) in self._series_ns:
            return percentile(self._series_ns[series], parts[1]) / 1e6
        return self._values[alias if (alias := with_at_sign(name)) in self._values else name]

    def __getattr__(self, name: str) -> float:
        __tracebackhide__ = True
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in self:
            raise AttributeError(f"{name!r} was not measured. {suggest(name, self._values)}")
        return self[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._listed)

    def __len__(self) -> int:
        return len(self._listed)

    def __repr__(self) -> str:
        return f"Metrics({', '.join(f'{name}={figure(value)}' for name, value in self._values.items())})"


class WatchedMetrics(Metrics):
    """Metrics that say when they are read."""

    def __init__(self, values: Mapping[str, float], on_read: Callable[[], None]) -> None:
        super().__init__(values)
        self._on_read = on_read

    def __getitem__(self, name: str) -> float:
        self._on_read()
        return super().__getitem__(name)


class Comparison(Metrics):
    """A speed-up, and in `layers` if asked for, how each layer differs, largest slowdown first."""

    def __init__(self, values: Mapping[str, float], layers: Sequence[LayerChange] = ()) -> None:
        super().__init__(values)
        self.layers = list(layers)


class Generation(Metrics):
    """Token timings, with any percentile such as `ttft_p90_ms`, and in `texts` what each prompt gave."""

    def __init__(
        self, values: Mapping[str, float], series_ns: Mapping[str, Latencies], texts: Sequence[str]
    ) -> None:
        super().__init__(values, series_ns)
        self.texts = list(texts)


class EmulatedMetrics(Metrics):
    """An emulated case's timings. They are this CPU's, so a test that reads one skips."""

    def __getitem__(self, name: str) -> float:
        super().__getitem__(name)
        raise NeedsDevice(f"The test reads {name}, and under emulation there is no timing of the device.")


class EmulatedComparison(EmulatedMetrics, Comparison):
    """An emulated case's speed-up."""


class EmulatedGeneration(EmulatedMetrics, Generation):
    """An emulated case's token timings. Its texts can be read."""


@dataclass(frozen=True, kw_only=True)
class ProfiledLayer(Layer):
    """One row of a `Profile`."""

    share: float
    """Its share of the whole profile's time."""


class Profile:
    """A model's layers, slowest first. Iterate over it, or index it by a layer's name or rank."""

    def __init__(self, found: Sequence[Layer]) -> None:
        self._found = list(found)
        self.ms = sum(layer.ms for layer in found)
        self.macs = sum(layer.macs or 0 for layer in found)
        self._rows = [
            ProfiledLayer(**vars(layer), share=layer.ms / self.ms if self.ms else 0.0)
            for layer in sorted(merged(found), key=lambda layer: -layer.ms)
        ]

    def by_type(self) -> Profile:
        """One row for each type of operator, under the type's name."""
        return Profile(by_type(self._found))

    def changes(self, old: Profile, by: Literal["name", "type"] = "name") -> list[LayerChange]:
        """How each layer, or each type, differs from `old`. The largest slowdown comes first."""
        return layer_changes.changes(self._found, old._found, by)

    def __iter__(self) -> Iterator[ProfiledLayer]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def __contains__(self, name: object) -> bool:
        return any(row.name == name for row in self._rows)

    def __getitem__(self, key: int | str) -> ProfiledLayer:
        __tracebackhide__ = True
        if not isinstance(key, str):
            return self._rows[key]
        for row in self._rows:
            if row.name == key:
                return row
        raise KeyError(f"The profile has no {key!r}. {suggest(key, (row.name for row in self._rows))}")

    def __repr__(self) -> str:
        slowest = ", ".join(f"{row.name} {row.share:.0%}" for row in self._rows[:3])
        return f"Profile({len(self)} rows, {figure(self.ms)} ms: {slowest})"
