"""The baseline's model, as a build that can be loaded beside today's."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pytest_infer.api.context import Context
from pytest_infer.engine.environment import Environment
from pytest_infer.engine.spec import Build, CaseSpec
from pytest_infer.models.model import changed


def baseline_build(context: Context, spec: CaseSpec, path: Path, options: Mapping[str, Any]) -> Build:
    """A kept model with its own options, in the baseline's interpreter."""
    python = context.runner.settings.baseline_python
    # `shapes=` describes today's model, and may not fit this one.
    spec = replace(spec, model=changed(spec.model, variants=None, shapes=None), options=options)
    return Build(
        spec, path, environment=Environment(str(python) if python else None), owner="the baseline's "
    )


def to_keep(context: Context, build: Build) -> tuple[Path, str | None]:
    """The file that a baseline keeps in order to score this build again, and its digest.

    An emulator's or an estimator's build only points into the cache, so there it is the user's own file.
    """
    if build.sha256 is None or context.runner.allocator.source(build.spec.backend) == "measured":
        return build.path, build.sha256
    return build.spec.model_file(), build.source_sha256


def kept_build(
    context: Context, spec: CaseSpec, sha256: str | None, options: Mapping[str, Any]
) -> Build | None:
    """The reverse of `to_keep`. None if the baseline does not have that model."""
    assert context.baseline
    if (path := context.baseline.model(sha256)) is None:
        return None
    if context.runner.allocator.source(spec.backend) == "measured":
        return baseline_build(context, spec, path, options)
    variants = {spec.precision: path} if spec.precision in spec.model.variants else {}
    model = changed(spec.model, path, variants=variants)
    return replace(context.runner.build(replace(spec, model=model, options=options)), owner="the baseline's ")
