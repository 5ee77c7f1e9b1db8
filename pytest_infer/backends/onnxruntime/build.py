"""Gets the ONNX file for a case's precision: the user's own, or one derived from it."""

from __future__ import annotations

from pathlib import Path

from pytest_infer.backends.onnxruntime.engine import CPU_PROVIDER, SessionSettings, inputs_of, open_session
from pytest_infer.backends.protocol import BuildJob, Calibration
from pytest_infer.backends.stored_precision import must_derive
from pytest_infer.errors import EngineError, InputError
from pytest_infer.models.onnx import precision
from pytest_infer.models.onnx.outline import OnnxOutline, read_outline


def outline_of(path: Path) -> OnnxOutline:
    if path.is_dir():
        raise InputError(f"{path} is a folder, and this backend needs an ONNX file. Name the file itself.")
    outline = read_outline(path)
    if outline is None:
        advice = {
            ".onnx": "It may be cut short: export or download it again.",
            ".py": "Run it on backend python.",
        }.get(path.suffix, "Export it to ONNX, or wrap it in a .py model.")
        raise InputError(f"{path} is not an ONNX model, which this backend needs. {advice}")
    return outline


def is_stored_as_asked(job: BuildJob) -> bool:
    """False if the case's precision must be derived from this fp32 model. Other mismatches raise an error."""
    outline = outline_of(job.model)
    if job.case.precision == "int8" and outline.has_only_float_layers:
        raise EngineError(
            f"{job.model} is not an int8 model: it quantises some values, but the weights of all its layers "
            f"({outline.layers.total}) are float. Nothing was measured. Quantise its layers too, give the "
            f"float model with no int8 variant to have one derived, or measure it as {outline.precisions[0]}."
        )
    held = outline.precisions
    return job.case.precision in held or not must_derive(job, held[0], ("fp16", "int8"))


def model_for(job: BuildJob, *, symmetric: bool = False) -> Path:
    """The ONNX file to run. With `symmetric`, int8 has no zero points, as on accelerators."""
    if is_stored_as_asked(job):
        return job.model
    recipe = precision.recipe_for(job.case.precision, outline_of(job.model), symmetric=symmetric)
    key = {"model": job.model_sha256, **recipe.cache_key()}
    batches: precision.Batches = tuple
    if recipe.calibrated:
        calibration = calibration_for(job)
        key["calibration"], batches = calibration.sha256, calibration.batches
    folder = job.cached(key, lambda folder: precision.derive(job.model, recipe, folder, batches))
    return folder / precision.DERIVED_FILE


def calibration_for(job: BuildJob) -> Calibration:
    """Calibration data at a fixed batch size, so that one derived model serves every case."""
    inputs = inputs_of(
        open_session(job.model, CPU_PROVIDER, 1, SessionSettings(graph_optimization="disable"))
    )
    leading = inputs[0].shape[0] if inputs and inputs[0].shape else None
    return job.calibration(inputs, leading if isinstance(leading, int) and leading > 0 else 1)
