"""Merges the sources of settings: a flag beats a marker, and a marker beats the ini file."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pytest_infer.settings.table import Settings


@dataclass(frozen=True, eq=False, repr=False)
class Sources:
    """The parsed values from the command line and the ini file, by attribute of `Settings`."""

    flags: Mapping[str, Any]
    ini: Mapping[str, Any]

    def resolve(self, marker: Mapping[str, Any] | None = None) -> Settings:
        """Gives the settings of a test, from the parsed arguments of its marker."""
        marker = marker or {}
        values = {**self.ini, **marker, **self.flags}
        values["options"] = {
            key: value
            for source in (self.ini, marker, self.flags)
            for key, value in source.get("options", {}).items()
        }
        flagged = self.flags.get("options", {})
        values["option_sets"] = tuple(
            values["options"] | each | flagged for each in marker.get("option_sets", ())
        )
        values["threads"] = min(values.get("thread_counts", Settings.thread_counts))
        # A run has one other side, so a flag for one kind overrides the ini file's other kind.
        for chosen, other in (("against", "baseline"), ("baseline", "against")):
            if self.flags.get(chosen) and other not in self.flags:
                values[other] = None
        # These flags select from a marker's list, so that they cannot change what a test means.
        for axis in ("backends", "precisions"):
            if axis in marker and axis in self.flags:
                values[axis] = tuple(name for name in marker[axis] if name in self.flags[axis])
        return Settings(**values)
