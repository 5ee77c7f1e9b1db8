"""Checks that the settings of a comparison go together."""

from __future__ import annotations

import shutil

from pytest_infer.errors import InputError
from pytest_infer.settings import Settings


def require_consistent(settings: Settings) -> None:
    if settings.baseline and settings.against:
        raise InputError("A run is compared with --infer-baseline or with --infer-against. Give only one.")
    if settings.drop_missing and not settings.saves_to_baseline:
        raise InputError(
            "--infer-drop-missing needs --infer-baseline=DIR to find the missing entries, and "
            "--infer-save-baseline=DIR, with the same folder, to drop them."
        )
    if (python := settings.baseline_python) and not shutil.which(python):
        raise InputError(
            f"--infer-baseline-python: {python} is no program. Give a path such as old/bin/python."
        )
    if python and not settings.is_compared:
        raise InputError(
            "--infer-baseline-python runs the other side, so it needs --infer-baseline or --infer-against."
        )
