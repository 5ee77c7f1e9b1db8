"""Says how two machines, runtimes or datasets differ."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

_HOST = ("system", "architecture", "cpu", "instruction_sets")
_JETSON = ("module", "power_mode", "clocks")


def differences(today: Mapping[str, object], saved: Mapping[str, object], keys: Iterable[str] = ()) -> str:
    """The fields that differ, with both values. Empty if none does."""
    return "; ".join(
        _difference(key, today.get(key), saved.get(key))
        for key in keys or sorted({*today, *saved})
        if today.get(key) != saved.get(key)
    )


def _difference(key: str, today: object, saved: object) -> str:
    if key == "instruction_sets":
        ours, theirs = set(str(today or "").split()), set(str(saved or "").split())
        parts = {"lacks": theirs - ours, "adds": ours - theirs}
        return f"{key} " + ", ".join(
            f"{verb} {' '.join(sorted(names))}" for verb, names in parts.items() if names
        )
    return f"{key} is {today or 'absent'} and was {saved or 'absent'}"


def like(today: Mapping[str, str], saved: Mapping[str, str]) -> dict[str, str]:
    """A saved machine, in the terms of today's, where an earlier release recorded other facts of it."""
    if "device" in today and not today.keys() & set(_HOST):
        saved = {key: value for key, value in saved.items() if key not in _HOST}
    if "module" in today and "module" not in saved and today.get("cpu") == saved.get("cpu"):
        return {key: today[key] for key in _JETSON if key in today} | dict(saved)
    return dict(saved)
