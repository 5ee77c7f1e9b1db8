"""Turns a build into the file that a baseline keeps, and such a file into a build again."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pytest_infer.engine.environment import Environment
from pytest_infer.engine.runner import Runner
from pytest_infer.engine.spec import Build, CaseSpec
from pytest_infer.models.model import changed
from pytest_infer.settings.secrets import unmasked

_OWNER = "the baseline's "


def to_keep(runner: Runner, build: Build) -> tuple[Path, str | None]:
    """The file that a baseline keeps in order to score this build again, and its digest.

    An emulator's or an estimator's build only points into the cache, so there it is the user's own file.
    """
    if build.sha256 is None or runner.allocator.source(build.spec.backend) == "measured":
        return build.path, build.sha256
    return build.spec.model_file(), build.source_sha256


def from_kept(runner: Runner, spec: CaseSpec, path: Path, options: Mapping[str, Any]) -> Build:
    """The reverse of `to_keep`."""
    if runner.allocator.source(spec.backend) == "measured":
        return as_baseline_build(runner, spec, path, options)
    return from_source(runner, spec, path, options)


def from_source(runner: Runner, spec: CaseSpec, path: Path, options: Mapping[str, Any]) -> Build:
    """Builds the baseline's own source file as the candidate's is built, by the present recipe."""
    variants = {spec.precision: path} if spec.precision in spec.model.variants else {}
    model = changed(spec.model, path, variants=variants)
    spec = replace(spec, model=model, options=unmasked(options, spec.options))
    return replace(runner.build(spec), owner=_OWNER)


def as_baseline_build(runner: Runner, spec: CaseSpec, path: Path, options: Mapping[str, Any]) -> Build:
    """A model that is built already, with its own options, in the baseline's interpreter."""
    python = runner.settings.baseline_python
    options = unmasked(options, spec.options)
    # `shapes=` describes the candidate, and may not fit this model.
    spec = replace(spec, model=changed(spec.model, variants=None, shapes=None), options=options)
    return Build(spec, path, environment=Environment(str(python) if python else None), owner=_OWNER)
