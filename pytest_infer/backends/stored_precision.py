"""Compares the precision that a model is stored in with the one that its case asks for."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_infer.backends.protocol import BuildJob
from pytest_infer.errors import EngineError, InputError

OTHER_PRECISION = "so it cannot be measured as"
"""These words mark the refusal of a precision, which `init` tells apart from a failure to load."""


def must_derive(job: BuildJob, stored: str, offered: Sequence[str]) -> bool:
    """True if an fp32 model is to run in a lower precision. Any other mismatch raises an error."""
    asked = job.case.precision
    if stored == asked:
        return False
    if job.is_variant and asked != "fp32":
        raise EngineError(
            f"{job.model} is given as the {asked} variant, but it is stored in {stored}. "
            "Give the right model, or drop the variant to have one derived."
        )
    if stored != "fp32":
        advice = f'Set precisions=["{stored}"], or give' if stored in offered else "Give"
        raise InputError(
            f"{job.model} is stored in {stored}, {OTHER_PRECISION} {asked}. {advice} the fp32 "
            "model. agreement() always needs the fp32 model, either as the model or as its reference=."
        )
    return True
