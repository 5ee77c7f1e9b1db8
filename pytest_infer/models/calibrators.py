"""The values of `Model(calibrator=)`, which chooses the range that int8 covers of each tensor."""

from __future__ import annotations

import re

from pytest_infer.errors import InputError

MINMAX, ENTROPY, PERCENTILE = "minmax", "entropy", "percentile"
_USUAL_PERCENT = 99.99
_WITH_PERCENT = re.compile(r"percentile[ :=(_-]*(\d+(?:\.\d+)?)%?\)?")


def checked(value: object) -> str:
    """One spelling of each: "minmax", "entropy", "percentile" or, with a value, "percentile:99.9"."""
    text = (":".join(map(str, value)) if isinstance(value, tuple | list) else str(value)).strip().lower()
    if (name := text.replace("-", "").replace("_", "")) in (MINMAX, ENTROPY, PERCENTILE):
        return name
    if (match := _WITH_PERCENT.fullmatch(text)) and 50 < (percent := float(match[1])) <= 100:
        return PERCENTILE if percent == _USUAL_PERCENT else f"{PERCENTILE}:{percent:.10g}"
    raise InputError(
        f'A model\'s calibrator cannot be {value!r:.60}. Give "minmax", "entropy", "percentile", or that '
        f'with a value above 50 and up to 100, as in "percentile:99.9".'
    )


def percent_of(calibrator: str) -> float:
    return float(calibrator.partition(":")[2] or _USUAL_PERCENT)
