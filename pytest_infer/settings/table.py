"""Lists every setting once: its type, its default, its flag and its parser."""

# ruff: noqa: RUF009 (`_setting` returns a dataclass field, and no shared default)

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from pytest_infer.settings import values


# Every pytest run imports this module, and each generated method takes time to compile.
@dataclass(frozen=True, eq=False, repr=False)
class Setting:
    """One setting: flag `--infer-x-y`, ini key `infer_x_y` and, if `marker`, marker argument `x_y`."""

    key: str
    """Its field in `Settings`."""
    name: str
    metavar: str
    parse: Callable[[Any], object]
    help: str
    marker: bool = False
    form: Literal["value", "repeated", "switch"] = "value"

    @property
    def flag(self) -> str:
        return "--infer-" + self.name.replace("_", "-")

    @property
    def ini_key(self) -> str:
        return "infer_" + self.name

    def read(self, value: object, where: str, folder: Path) -> object:
        """Parses a value. A relative path starts at `folder`."""
        parsed = values.checked(self.parse, value, where)
        if self.parse is values.paths:
            return tuple(folder / path for path in parsed)
        return folder / parsed if isinstance(parsed, Path) else parsed


def _setting(default: Any, metavar: str, parse: Callable[[Any], object], help: str, **more: Any) -> Any:
    """Declares a field that users can set. `more` goes to its `Setting`, named as the field by default."""
    described = {"metavar": metavar, "parse": parse, "help": help, **more}
    if isinstance(default, dict):
        return field(default_factory=default.copy, metadata=described)
    return field(default=default, metadata=described)


@dataclass(frozen=True, eq=False, repr=False)
class Settings:
    """The settings of one test. None means that the backend or the dataset decides."""

    backends: tuple[str, ...] | None = _setting(
        None, "NAMES", values.names, "backends, by name or as module:Class (default: cpu)", name="backend"
    )
    batches: tuple[int, ...] = _setting(
        (1,), "SIZES", values.counts, "batch sizes, such as 4,8,16 (default: 1)", marker=True
    )
    precisions: tuple[str, ...] | None = _setting(
        None,
        "NAMES",
        values.names,
        "precisions, such as fp32,int8 (default: the backend's first)",
        marker=True,
    )
    options: Mapping[str, Any] = _setting(
        {},
        "KEY=VALUE",
        values.assignments,
        "an option for the backend; repeatable",
        name="option",
        form="repeated",
    )
    devices: tuple[str, ...] | None = _setting(
        None, "IDS", values.words, "devices to use (default: all found)"
    )
    remotes: tuple[str, ...] = _setting(
        (),
        "SPEC",
        values.texts,
        "run engines on this board, such as ssh=HOST; repeatable",
        name="remote",
        form="repeated",
    )
    target: str | None = _setting(None, "LABEL", values.nonempty_text, "a name for this kind of machine")
    missing: str = _setting(
        "error",
        "error|skip|emulate",
        values.choice("error", "skip", "emulate"),
        "what to do when a backend's device or SDK is absent (default: error)",
    )
    thread_counts: tuple[int, ...] = _setting(
        (1,),
        "COUNTS",
        values.counts,
        "CPU threads for an engine, such as 1,2 (default: 1)",
        name="threads",
        marker=True,
    )
    duration_s: float = _setting(
        1.0, "SECONDS", values.seconds, "least time to measure for (default: 1)", name="duration", marker=True
    )
    max_duration_s: float = _setting(
        60.0,
        "SECONDS",
        values.positive_seconds,
        "most time to spend on one check (default: 60)",
        name="max_duration",
        marker=True,
    )
    timeout_s: float = _setting(
        600.0,
        "SECONDS",
        values.positive_seconds,
        "longest wait for one load or call (default: 600)",
        name="timeout",
        marker=True,
    )
    # TensorRT can take hours over a detector on a Jetson.
    build_timeout_s: float = _setting(
        8 * 3600.0,
        "SECONDS",
        values.positive_seconds,
        "longest wait for one build (default: 8 hours)",
        name="build_timeout",
        marker=True,
    )
    samples: int | None = _setting(
        None, "N", values.count, "score a seeded subset of this size (default: all)", marker=True
    )
    reports: tuple[Path, ...] = _setting(
        (),
        "FILE",
        values.paths,
        "write the results, in the format of the suffix; repeatable",
        name="report",
        form="repeated",
    )
    save_baseline: Path | None = _setting(
        None, "DIR", values.path, "save this run's passing cases as a baseline"
    )
    baseline: Path | None = _setting(
        None, "DIR", values.path, "fail on regressions against this baseline, or results file"
    )
    against: str | None = _setting(
        None, "REF", values.revision, "fail on regressions against the merge base of this git revision"
    )
    baseline_python: Path | None = _setting(
        None, "PATH", values.program, "interpreter that runs the baseline's side (default: this)"
    )
    prepare: tuple[str, ...] = _setting(
        (),
        "COMMAND",
        values.commands,
        "command that fetches or builds files in the other revision's checkout; repeatable",
        form="repeated",
    )
    shared: tuple[Path, ...] = _setting(
        (),
        "PATH",
        values.paths,
        "untracked path that is the same for both sides of a comparison; repeatable",
        form="repeated",
    )
    tolerance: float = _setting(
        0.05, "PERCENT", values.share, "slowdown allowed in a paired check (default: 5%)", marker=True
    )
    tail_tolerance: float = _setting(
        0.5, "PERCENT", values.share, "growth of p99 allowed in a paired check (default: 50%)", marker=True
    )
    stored_tolerance: float | None = _setting(
        None,
        "PERCENT",
        values.share,
        "slowdown allowed in a stored check (default: 50%, then from the spread on record)",
        marker=True,
    )
    accuracy_tolerance: float | None = _setting(
        None,
        "DROP",
        values.absolute_amount,
        "absolute drop allowed in a score (default: 0.001, and at least one sample)",
        marker=True,
    )
    allow_infinity: bool = _setting(
        False, "", values.switch, "let outputs hold infinities; NaN still fails", marker=True, form="switch"
    )
    rebatch: bool = _setting(
        False,
        "",
        values.switch,
        "run an ONNX model with a fixed batch at other sizes",
        marker=True,
        form="switch",
    )
    strict: bool = _setting(False, "", values.switch, "fail an inconclusive check", form="switch")
    show_samples: bool = _setting(
        False, "", values.switch, "put the pictures or texts of samples that lost in reports", form="switch"
    )
    drop_missing: bool = _setting(
        False, "", values.switch, "when saving, drop the baseline's entries that are missing", form="switch"
    )
    in_process: bool = _setting(
        False, "", values.switch, "run engines inside pytest, for a debugger", form="switch"
    )
    cache: Path | None = _setting(
        None, "DIR", values.path, "folder for derived models (default: ~/.cache/pytest-infer)"
    )
    cache_size_bytes: int = _setting(
        10 * 10**9,
        "SIZE",
        values.size_bytes,
        "most that the cache keeps between runs (default: 10GB)",
        name="cache_size",
    )
    lease_dir: Path | None = _setting(
        None, "DIR", values.path, "folder of the device locks that runs on one host share"
    )

    # These have no flag or ini key.
    threads: int = 1
    """A case's own count. Until the cases are laid out, it is the least of `thread_counts`."""
    option_sets: tuple[Mapping[str, Any], ...] = ()
    """Each whole set of options, where the marker lists several."""
    tolerances: Mapping[str, values.Tolerance] = field(default_factory=dict)
    """The marker's `tolerances=`, by metric."""
    borrows_devices: bool = False
    """True in the pytest of another revision, which runs on the devices that the candidate's has leased."""
    spares: tuple[Path, tuple[str, ...] | None] | None = None
    """There too: the candidate's folder of locks and its `devices`, among which a pass may find idle ones."""

    @property
    def is_compared(self) -> bool:
        """True if the run has a baseline of any form."""
        return bool(self.baseline or self.against)

    @property
    def saves_to_baseline(self) -> bool:
        """True if the baseline that judges this run is the one being saved."""
        if self.baseline is None or self.save_baseline is None:
            return False
        return self.baseline.resolve() in (
            self.save_baseline.resolve(),
            self.save_baseline.resolve() / "results.json",
        )


SETTINGS = tuple(
    Setting(each.name, **{"name": each.name, **each.metadata}) for each in fields(Settings) if each.metadata
)
