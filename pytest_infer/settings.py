"""Every setting, with its one name, its parser and its place in the order flag, marker, ini file."""

from __future__ import annotations

import json
import math
import os
import re
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pytest_infer.errors import InputError, suggest

_ALIASES = {"rocm": "dcu"}


# TensorRT can take hours over a detector on a Jetson.
_DEFAULT_BUILD_TIMEOUT_S = 8 * 3600.0


@dataclass(frozen=True)
class Tolerance:
    """How much worse one metric may get: in its own unit, or as a share of the baseline's value."""

    amount: float
    relative: bool

    def of(self, baseline: float) -> float:
        """The amount in the metric's own unit."""
        return self.amount * abs(baseline) if self.relative else self.amount


@dataclass(frozen=True)
class Settings:
    """The settings of one test. None means that the backend or the dataset decides."""

    backends: tuple[str, ...] | None = None
    batches: tuple[int, ...] = (1,)
    precisions: tuple[str, ...] | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    devices: tuple[str, ...] | None = None
    target: str | None = None
    missing: str = "error"
    threads: int = 1
    """A case's own count. Until the cases are laid out, it is the least of `thread_counts`."""
    thread_counts: tuple[int, ...] = (1,)
    option_sets: tuple[Mapping[str, Any], ...] = ()
    """Each whole set of options, where the marker lists several."""
    duration_s: float = 1.0
    max_duration_s: float = 60.0
    timeout_s: float = 600.0
    build_timeout_s: float | None = None
    samples: int | None = None
    reports: tuple[Path, ...] = ()
    save_baseline: Path | None = None
    baseline: Path | None = None
    against: str | None = None
    baseline_python: Path | None = None
    tolerance: float = 0.05
    tail_tolerance: float = 0.5
    stored_tolerance: float | None = None
    accuracy_tolerance: float | None = None
    tolerances: Mapping[str, Tolerance] = field(default_factory=dict)
    allow_infinity: bool = False
    strict: bool = False
    drop_missing: bool = False
    in_process: bool = False
    cache: Path | None = None
    cache_size_bytes: int = 10 * 10**9
    lease_dir: Path | None = None
    remotes: tuple[str, ...] = ()
    borrows_devices: bool = False
    """True in the pytest of another revision, which runs on the devices that today's has leased."""

    @property
    def build_limit_s(self) -> float:
        """A `timeout` that was set also limits builds, as it did before they had a limit of their own."""
        is_default = self.timeout_s == Settings.timeout_s
        return self.build_timeout_s or (_DEFAULT_BUILD_TIMEOUT_S if is_default else self.timeout_s)

    @property
    def saves_to_baseline(self) -> bool:
        """True if the baseline that judges this run is the one being saved."""
        if self.baseline is None or self.save_baseline is None:
            return False
        return self.baseline.resolve() in (
            self.save_baseline.resolve(),
            self.save_baseline.resolve() / "results.json",
        )


def _items(value: object) -> list[object]:
    if isinstance(value, str):
        items: list[object] = [word for word in re.split(r"[\s,;\[\]\"']+", value) if word]
    else:
        items = list(value) if isinstance(value, Iterable) else [value]
    if not items:
        raise ValueError("give at least one value")
    return sorted(items, key=str) if isinstance(value, set | frozenset) else items


def _words(value: object) -> tuple[str, ...]:
    return tuple(dict.fromkeys(str(item) for item in _items(value)))


def names(value: object) -> tuple[str, ...]:
    """Backend or precision names. Only `module:Class` keeps its letter case."""
    return tuple(dict.fromkeys(map(name, _words(value))))


def name(word: str) -> str:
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


def _seconds(value: object) -> float:
    return _number(str(value).strip().removesuffix("s"), "a number of seconds, such as 2.5")


def _positive_seconds(value: object) -> float:
    if (seconds := _seconds(value)) == 0:
        raise ValueError("give more than 0 seconds")
    return seconds


def _share(value: object) -> float:
    text = str(value).strip()
    number = _number(text.removesuffix("%"), "a percentage such as 5%, or a fraction such as 0.05")
    if text.endswith("%"):
        return number / 100
    if number >= 1:
        raise ValueError(f"write {number:g}% for a percentage, or {number / 100:g} for a fraction")
    return number


def _absolute(value: object) -> float:
    text = str(value).strip()
    return _share(text) if text.endswith("%") else _number(text, "a number such as 0.005")


def tolerances(value: object) -> dict[str, Tolerance]:
    """The marker's `tolerances=`. A number is in the metric's unit, and a percentage is relative."""
    if not isinstance(value, Mapping) or not all(isinstance(metric, str) for metric in value):
        raise ValueError('give a dict by metric, such as {"wer": 0.01, "peak_rss_mb": "20%"}')
    return {metric: _tolerance(metric, str(amount).strip()) for metric, amount in value.items()}


def _tolerance(metric: str, text: str) -> Tolerance:
    """A percentage with a minus sign is a fall of that much, as a report writes it."""
    if not (text.startswith("-") and text.endswith("%")):
        return Tolerance(_absolute(text), relative=text.endswith("%"))
    if (fall := _share(text[1:])) >= 1:
        raise ValueError("a fall of 100% or more could never fail")
    # The tolerance of a benchmark's rate is kept as one on its time.
    return Tolerance(fall / (1 - fall) if re.fullmatch("(.+_)?qps", metric) else fall, relative=True)


def _size_bytes(value: object) -> int:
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


def _text(value: object) -> str:
    if not (text := str(value).strip()):
        raise ValueError("give a value")
    return text


def _revision(value: object) -> str | None:
    """An empty value switches off what the ini file asks for."""
    return str(value).strip() or None


def _path(value: object) -> Path:
    # Path.expanduser raises on a name such as `~old`, which a shell leaves as it is.
    return Path(os.path.expanduser(_text(value)))  # noqa: PTH111


def _program(value: object) -> Path:
    text = _text(value)
    return Path(shutil.which(text) or text) if Path(text).name == text else _path(text)


def _paths(values: Any) -> tuple[Path, ...]:
    return tuple(dict.fromkeys(_path(value) for value in values))


def _texts(values: Any) -> tuple[str, ...]:
    """An empty one, as in `--infer-remote=`, stands for none, and so overrides the ini file."""
    return tuple(dict.fromkeys(text for value in values if (text := str(value).strip())))


def assignments(lines: Iterable[str]) -> dict[str, Any]:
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

    return dict(json.loads(json.dumps({str(k): v for k, v in value.items()}, default=plain, allow_nan=False)))


def option_sets(value: Sequence[object]) -> list[dict[str, Any]]:
    if not value or not all(isinstance(each, Mapping) for each in value):
        raise ValueError("give a dict, or a list of at least one dict")
    return list(map(backend_options, value))


def options_for(backend: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options of one backend: the plain keys, and those written `BACKEND:KEY`."""
    addressed = {key: key.rpartition(":") for key in options}
    own = {plain: options[key] for key, (owner, _, plain) in addressed.items() if name(owner) == backend}
    chosen = {key: value for key, value in options.items() if ":" not in key} | own
    if backend == "openai" and any(re.search(r"(?i)(key|token|auth\w*|password)\Z", key) for key in chosen):
        raise InputError(
            "A server's key cannot be an option, since results and baselines store those. "
            "Put it in the environment variable OPENAI_API_KEY."
        )
    return chosen


@dataclass(frozen=True)
class Setting:
    """One setting: flag `--infer-x-y`, ini key `infer_x_y` and, if `marker`, marker argument `x_y`."""

    name: str
    metavar: str
    parse: Callable[[Any], object]
    help: str
    attribute: str = ""
    marker: bool = False
    form: Literal["value", "repeated", "switch"] = "value"

    @property
    def flag(self) -> str:
        return "--infer-" + self.name.replace("_", "-")

    @property
    def ini_key(self) -> str:
        return "infer_" + self.name

    @property
    def key(self) -> str:
        """Its attribute in `Settings`."""
        return self.attribute or self.name

    def read(self, value: object, where: str, folder: Path) -> object:
        """The parsed value, with relative paths starting at `folder`."""
        parsed = checked(self.parse, value, where)
        if self.parse is _paths:
            return tuple(folder / path for path in parsed)
        return folder / parsed if isinstance(parsed, Path) else parsed


def checked(parse: Callable[[Any], Any], value: object, where: str) -> Any:
    try:
        return parse(value)
    except ValueError as error:
        advice = str(error) if str(error).endswith("?") else f"{error}."
        raise InputError(f"{where} cannot be {value!r}: {advice}") from None


# fmt: off
SETTINGS = (
    Setting("backend", "NAMES", names, "backends, by name or as module:Class (default: cpu)", "backends"),
    Setting("batches", "SIZES", counts, "batch sizes, such as 4,8,16 (default: 1)", marker=True),
    Setting("precisions", "NAMES", names, "precisions, such as fp32,int8 (default: the backend's first)",
            marker=True),
    Setting("option", "KEY=VALUE", assignments, "an option for the backend; repeatable", "options",
            form="repeated"),
    Setting("devices", "IDS", _words, "devices to use (default: all found)"),
    Setting("remote", "SPEC", _texts, "run engines on this board, such as ssh=HOST; repeatable", "remotes",
            form="repeated"),
    Setting("target", "LABEL", _text, "a name for this kind of machine"),
    Setting("missing", "error|skip|emulate", choice("error", "skip", "emulate"),
            "what to do when a backend's device or SDK is absent (default: error)"),
    Setting("threads", "COUNTS", counts, "CPU threads for an engine, such as 1,2 (default: 1)",
            "thread_counts", marker=True),
    Setting("duration", "SECONDS", _seconds, "least time to measure for (default: 1)", "duration_s",
            marker=True),
    Setting("max_duration", "SECONDS", _positive_seconds, "most time to spend on one check (default: 60)",
            "max_duration_s", marker=True),
    Setting("timeout", "SECONDS", _positive_seconds,
            "longest wait for one load or call (default: 600)", "timeout_s", marker=True),
    Setting("build_timeout", "SECONDS", _positive_seconds,
            "longest wait for one build (default: 8 hours, or --infer-timeout if that is set)",
            "build_timeout_s", marker=True),
    Setting("samples", "N", count, "score a seeded subset of this size (default: all)", marker=True),
    Setting("report", "FILE", _paths, "write the results, in the format of the suffix; repeatable",
            "reports", form="repeated"),
    Setting("save_baseline", "DIR", _path, "save this run's passing cases as a baseline"),
    Setting("baseline", "DIR", _path, "fail on regressions against this baseline, or results file"),
    Setting("against", "REF", _revision, "fail on regressions against the merge base of this git revision"),
    Setting("baseline_python", "PATH", _program, "interpreter that runs the baseline's side (default: this)"),
    Setting("tolerance", "PERCENT", _share, "slowdown allowed in a paired check (default: 5%)", marker=True),
    Setting("tail_tolerance", "PERCENT", _share, "growth of p99 allowed in a paired check (default: 50%)",
            marker=True),
    Setting("stored_tolerance", "PERCENT", _share,
            "slowdown allowed in a stored check (default: 50%, then from the spread on record)", marker=True),
    Setting("accuracy_tolerance", "DROP", _absolute,
            "absolute drop allowed in a score (default: 0.001, and at least one sample)", marker=True),
    Setting("allow_infinity", "", switch, "let outputs hold infinities; NaN still fails", marker=True,
            form="switch"),
    Setting("strict", "", switch, "fail an inconclusive or unjudged check", form="switch"),
    Setting("drop_missing", "", switch, "when saving, drop the baseline's entries that are missing",
            form="switch"),
    Setting("in_process", "", switch, "run engines inside pytest, for a debugger", form="switch"),
    Setting("cache", "DIR", _path, "folder for derived models (default: ~/.cache/pytest-infer)"),
    Setting("cache_size", "SIZE", _size_bytes, "most that the cache keeps between runs (default: 10GB)",
            "cache_size_bytes"),
    Setting("lease_dir", "DIR", _path, "folder of the device locks that runs on one host share"),
)
# fmt: on


@dataclass(frozen=True)
class Sources:
    """The parsed values from the command line and the ini file, by attribute of `Settings`."""

    flags: Mapping[str, Any]
    ini: Mapping[str, Any]

    def resolve(self, marker: Mapping[str, Any] | None = None) -> Settings:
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
