"""Says how two machines, runtimes or datasets differ."""

from __future__ import annotations

from collections.abc import Iterable, Mapping


def differences(
    candidate: Mapping[str, object], saved: Mapping[str, object], keys: Iterable[str] = ()
) -> str:
    """The fields that differ, with both values. Empty if none does."""
    return "; ".join(
        _difference(key, candidate.get(key), saved.get(key))
        for key in keys or sorted({*candidate, *saved})
        if candidate.get(key) != saved.get(key)
    )


def _difference(key: str, candidate: object, saved: object) -> str:
    if key == "instruction_sets":
        ours, theirs = set(str(candidate or "").split()), set(str(saved or "").split())
        parts = {"lacks": theirs - ours, "adds": ours - theirs}
        return f"{key} " + ", ".join(
            f"{verb} {' '.join(sorted(names))}" for verb, names in parts.items() if names
        )
    return f"{key} is {candidate or 'absent'} and was {saved or 'absent'}"
