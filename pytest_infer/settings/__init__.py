"""The settings: `values` parses them, `table` lists them, and `sources` decides which source wins."""

from pytest_infer.settings.options import options_for
from pytest_infer.settings.sources import Sources
from pytest_infer.settings.table import SETTINGS, Setting, Settings
from pytest_infer.settings.values import (
    Tolerance,
    assignments,
    backend_options,
    checked,
    choice,
    count,
    counts,
    name,
    names,
    option_sets,
    signed_number,
    switch,
    tolerances,
)

__all__ = [
    "SETTINGS",
    "Setting",
    "Settings",
    "Sources",
    "Tolerance",
    "assignments",
    "backend_options",
    "checked",
    "choice",
    "count",
    "counts",
    "name",
    "names",
    "option_sets",
    "options_for",
    "signed_number",
    "switch",
    "tolerances",
]
