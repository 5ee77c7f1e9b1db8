"""Parses the values of settings, as people write them in a flag, a marker or an ini file.

A parser raises ValueError with advice. `checked` turns that into an error that names the setting.
"""

from __future__ import annotations

import json
import math
import os
import re
import shlex
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_infer.errors import InputError, suggest

_ALIASES = {"rocm": "dcu"}


@dataclass(frozen=True)
class Tolerance:
    """How much worse one metric may get: in its own unit, or as a share of the baseline's value."""

    amount: float
    relative: bool
    plus_noise: bool = False
    """True for a change that a commit accepts as it was measured, so that each check adds room for noise."""

    def of(self, baseline: float) -> float:
        """The amount in the metric's own unit."""
        return self.amount * abs(baseline) if self.relative else self.amount


def checked(parse: Callable[[Any], Any], value: object, where: str) -> Any:
    """Parses a value, or raises an InputError that names `where` it was given."""
    try:
        return parse(value)
    except ValueError as error:
        from pytest_infer.settings.secrets import remember, struck

        remember(value)
        advice = str(error) if str(error).endswith("?") else f"{error}."
        raise InputError(struck(f"{where} cannot be {value!r}: {advice}")) from None


def _items(value: object) -> list[object]:
    if isinstance(value, str):
        items: list[object] = [word for word in re.split(r"[\s,;\[\]\"']+", value) if word]
    else:
        items = list(value) if isinstance(value, Iterable) else [value]
    if not items:
        raise ValueError("give at least one value")
    return sorted(items, key=str) if isinstance(value, set | frozenset) else items


def words(value: object) -> tuple[str, ...]:
    return tuple(dict.fromkeys(str(item) for item in _items(value)))


def names(value: object) -> tuple[str, ...]:
    """Backend or precision names. Only `module:Class` keeps its letter case."""
    return tuple(dict.fromkeys(map(name, words(value))))


def name(word: str) -> str:
    """Gives a backend's or a precision's name in its usual spelling."""
    return word if ":" in word else _ALIASES.get(word.lower(), word.lower())


def count(value: object) -> int:
    if not re.fullmatch(r"\s*0*[1-9][0-9]{0,17}\s*", str(value)):
        raise ValueError(f"{value!r} is not a whole number of at least 1")
    return int(str(value))


def counts(value: object) -> tuple[int, ...]:
    return tuple(dict.fromkeys(count(item) for item in _items(value)))


def _number(text: str, example: str) -> float:
    if re.fullmatch(r"\s*[1-9]\d{0,2},\d{3}\s*", text):
        raise ValueError("the comma could mark thousands or decimals; leave it out, or write a point")
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise ValueError(f"give {example}")
    return number


def signed_number(value: object) -> float:
    text = str(value).strip()
    return (-1 if text.startswith("-") else 1) * _number(
        text.removeprefix("-"), "a number, such as 25 or 0.75"
    )


def seconds(value: object) -> float:
    return _number(str(value).strip().removesuffix("s"), "a number of seconds, such as 2.5")


def positive_seconds(value: object) -> float:
    if (number := seconds(value)) == 0:
        raise ValueError("give more than 0 seconds")
    return number


def share(value: object) -> float:
    text = str(value).strip()
    number = _number(text.removesuffix("%"), "a percentage such as 5%, or a fraction such as 0.05")
    if text.endswith("%"):
        return number / 100
    if number >= 1:
        raise ValueError(f"write {number:g}% for a percentage, or {number / 100:g} for a fraction")
    return number


def absolute_amount(value: object) -> float:
    """Parses an amount in a metric's own unit, where 1% stands for 0.01."""
    text = str(value).strip()
    return share(text) if text.endswith("%") else _number(text, "a number such as 0.005")


def tolerances(value: object) -> dict[str, Tolerance]:
    """The marker's `tolerances=`. A number is in the metric's unit, and a percentage is relative."""
    if not isinstance(value, Mapping) or not all(isinstance(metric, str) for metric in value):
        raise ValueError('give a dict by metric, such as {"wer": 0.01, "peak_rss_mb": "20%"}')
    return {metric: _tolerance(metric, str(amount).strip()) for metric, amount in value.items()}


def _tolerance(metric: str, text: str) -> Tolerance:
    """Parses one metric's tolerance. As in a report, a percentage with a minus sign is a fall."""
    if not (text.startswith("-") and text.endswith("%")):
        return Tolerance(absolute_amount(text), relative=text.endswith("%"))
    if (fall := share(text[1:])) >= 1:
        raise ValueError("a fall of 100% or more could never fail")
    # The tolerance of a benchmark's rate is kept as one on its time.
    return Tolerance(fall / (1 - fall) if re.fullmatch("(.+_)?qps", metric) else fall, relative=True)


def size_bytes(value: object) -> int:
    example = "a size with its unit, such as 500MB or 10GiB"
    match = re.fullmatch(r"([0-9.,]{1,20})\s*(b|([kmgt])(i?)b?)?", str(value).strip().lower())
    if not match or (_number(match[1], example) and not match[2]):
        raise ValueError(f"give {example}")
    power = "kmgt".index(match[3]) + 1 if match[3] else 0
    scale: int = (1024 if match[4] else 1000) ** power
    return round(_number(match[1], example) * scale)


def switch(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("give true or false")
    return word in ("true", "yes", "on", "1")


def choice(*choices: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if (word := str(value).strip().lower()) not in choices:
            raise ValueError(suggest(word, choices).removesuffix("."))
        return word

    return parse


def nonempty_text(value: object) -> str:
    if not (text := str(value).strip()):
        raise ValueError("give a value")
    return text


def revision(value: object) -> str | None:
    """Parses a git revision. An empty one gives None, which switches off the ini file's."""
    return str(value).strip() or None


def path(value: object) -> Path:
    # Path.expanduser raises on a name such as `~old`, which a shell leaves as it is.
    return Path(os.path.expanduser(nonempty_text(value)))  # noqa: PTH111


def program(value: object) -> Path:
    text = nonempty_text(value)
    return Path(shutil.which(text) or text) if Path(text).name == text else path(text)


def paths(values: Any) -> tuple[Path, ...]:
    return tuple(dict.fromkeys(path(value) for value in values))


def texts(values: Any) -> tuple[str, ...]:
    """Parses a repeated flag. An empty value is dropped, so `--infer-remote=` overrides the ini file."""
    return tuple(dict.fromkeys(text for value in values if (text := str(value).strip())))


def commands(lines: Any) -> tuple[str, ...]:
    """Parses commands, which run with no shell. An empty one is dropped, and so overrides the ini file."""
    found = tuple(text for line in lines if (text := str(line).strip()))
    for command in found:
        try:
            shlex.split(command)
        except ValueError:
            raise ValueError("close each quotation mark, and end no command with a backslash") from None
        # An operator that is quoted or escaped is an argument like any other.
        words = re.sub(r"""\\.|'[^']*'|"(\\.|[^"\\])*\"""", "x", command).split()
        if {"&&", "||", "|", ";", "&", "<", ">", ">>"}.intersection(words):
            raise ValueError("no shell runs it, so give each command by itself, or put them in a script")
    return found


def assignments(lines: Iterable[str]) -> dict[str, Any]:
    """Parses options written as KEY=VALUE. Numbers, true and false get their types."""
    options: dict[str, Any] = {}
    for line in lines:
        key, equals, text = (part.strip() for part in line.partition("="))
        if not key or not equals:
            raise ValueError("write each option as KEY=VALUE")
        options[key] = text
        if re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?|true|false", text.lower()):
            value = json.loads(text.lower())
            # A number that would be written otherwise, such as the version 1.10, stays text.
            options[key] = value if json.dumps(value) == text.lower() or "e" in json.dumps(value) else text
    return options


def backend_options(value: object) -> dict[str, Any]:
    """Options as they will reach the child process and the results file."""
    if not isinstance(value, Mapping):
        raise ValueError("give a dict")

    def plain(item: object) -> str:
        if not isinstance(item, Path):
            raise ValueError(f"a {type(item).__name__} cannot be an option; use text, numbers or lists")
        return str(item)

    from pytest_infer.settings.secrets import remember

    options = json.loads(json.dumps({str(k): v for k, v in value.items()}, default=plain, allow_nan=False))
    remember(options)
    return dict(options)


def option_sets(value: Sequence[object]) -> list[dict[str, Any]]:
    if not value or not all(isinstance(each, Mapping) for each in value):
        raise ValueError("give a dict, or a list of at least one dict")
    return list(map(backend_options, value))
