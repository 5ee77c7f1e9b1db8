"""Gets the ONNX file for a case's precision: the user's own, or one derived from it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from pytest_infer.backends.host_steps import on_host
from pytest_infer.backends.onnxruntime.engine import (
    CUSTOM_OPS,
    custom_ops_everywhere,
    libraries,
)
from pytest_infer.backends.onnxruntime.ort_format import is_ort_format, read_ort_outline
from pytest_infer.backends.protocol import BuildJob, Calibration, Tensor
from pytest_infer.backends.stored_precision import must_derive
from pytest_infer.errors import EngineError, InputError
from pytest_infer.models.batch_axes import Signature
from pytest_infer.models.calibrators import MINMAX
from pytest_infer.models.derive import recipes
from pytest_infer.models.onnx.outline import OnnxOutline, read_outline
from pytest_infer.models.onnx.signature import read_signature


def outline_of(path: Path) -> OnnxOutline:
    if path.is_dir():
        raise InputError(f"{path} is a folder, and this backend needs an ONNX file. Name the file itself.")
    outline = read_outline(path)
    if outline is None:
        advice = {
            ".onnx": "It may be cut short: export or download it again.",
            ".ort": "Only ONNX Runtime runs that format, so give the ONNX file that it came from.",
            ".py": "Run it on backend python.",
            **dict.fromkeys(
                (".engine", ".plan"), "Only the real TensorRT runs an engine, on backend tensorrt or dla."
            ),
        }.get(path.suffix, "Export it to ONNX, or wrap it in a .py model.")
        raise InputError(f"{path} is not an ONNX model, which this backend needs. {advice}")
    return outline


def runnable_outline(path: Path) -> OnnxOutline:
    """As `outline_of`, for ONNX Runtime itself, which also runs its own format."""
    return read_ort_outline(path) if is_ort_format(path) else outline_of(path)


def runnable_for(job: BuildJob) -> Path:
    """As `model_for`, for ONNX Runtime itself."""
    if not is_ort_format(job.model):
        return model_for(job)
    held = read_ort_outline(job.model).precisions
    if job.case.precision not in held and must_derive(job, held[0], ("fp16", "int8")):
        raise InputError(
            f"{job.case.precision} cannot be derived from {job.model}, since the converters need ONNX. "
            "Give the ONNX file as the model, or a converted file with "
            f"Model(variants={{{job.case.precision!r}: PATH}})."
        )
    return job.model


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


def model_for(job: BuildJob, *, int8: recipes.Recipe | None = None) -> Path:
    """The ONNX file to run. An accelerator names the `int8` recipe that its compiler needs."""
    if is_stored_as_asked(job):
        return job.model
    return _derived(job, asdict(int8) if int8 else None)


@on_host
def _derived(job: BuildJob, int8: Mapping[str, Any] | None) -> Path:
    recipe = recipes.recipe_for(
        job.case.precision,
        outline_of(job.model),
        int8=recipes.Recipe(**int8) if int8 else None,
        keep_float=job.keep_float,
    )
    if recipe.precision == "int8" and (calibrator := calibrator_of(job)) != MINMAX:
        calibrated = (
            recipe if recipe.calibrated else replace(recipes.STATIC_INT8, keep_float=recipe.keep_float)
        )
        recipe = replace(calibrated, calibrator=calibrator)
    key = {"model": job.model_sha256, **recipe.cache_key()}
    batches: recipes.Batches = tuple
    if recipe.calibrated:
        calibration = calibration_for(job)
        key["calibration"], batches = calibration.sha256, calibration.batches

    def derive(folder: Path) -> None:
        with custom_ops_everywhere(_custom_ops(job)):
            recipes.derive(job.model, recipe, folder, batches)

    return job.cached(key, derive) / recipes.DERIVED_FILE


def calibrator_of(job: BuildJob) -> str:
    """`Model(calibrator=)`. Ask only if the build will honour it. It is no member of the public protocol."""
    return str(getattr(job, "calibrator", MINMAX))


def calibration_for(job: BuildJob) -> Calibration:
    """Calibration data at a fixed batch size, so that one derived model serves every case."""
    inputs = declared_inputs(job)
    axes = ((each.shape, job.batch_axes.get(each.name, 0)) for each in inputs)
    size = next((shape[axis] for shape, axis in axes if shape and axis is not None), None)
    return job.calibration(inputs, size if isinstance(size, int) and size > 0 else 1)


def declared_inputs(job: BuildJob) -> list[Tensor]:
    return [Tensor(name, dtype, tuple(shape) or None) for name, dtype, shape in _input_rows(job)]


@on_host
def _input_rows(job: BuildJob) -> list[tuple[str, str, list[Any]]]:
    """Reads them with onnx alone, since ONNX Runtime does not start on every board."""
    import onnx

    outline_of(path := job.model)
    graph = onnx.load(path, format="protobuf", load_external_data=False).graph
    kinds = {value.name: value.type.tensor_type.elem_type for value in graph.input}
    inputs = []
    for name, shape in (read_signature(path) or Signature()).inputs.items():
        if not kinds[name]:
            raise InputError(f"The model's input {name!r} is no tensor. Export it with tensors for inputs.")
        inputs.append((name, onnx.helper.tensor_dtype_to_np_dtype(kinds[name]).name, list(shape or ())))
    return inputs


def _custom_ops(job: BuildJob) -> tuple[str, ...]:
    return libraries(job.case.options.get(CUSTOM_OPS, ()))
