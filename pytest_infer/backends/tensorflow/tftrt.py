"""Backend `tftrt`: a SavedModel with TensorRT engines in place of the parts that TensorRT supports."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from pytest_infer.backends import stored_precision
from pytest_infer.backends.protocol import BuildJob, Calibration, Case, Tensor
from pytest_infer.backends.tensorflow import graph
from pytest_infer.backends.tensorflow.backend import TensorFlowGpuBackend
from pytest_infer.backends.tensorflow.engine import TfEngine, TfOptions, import_runtime
from pytest_infer.errors import EngineError, InputError, Unavailable, Unsupported, suggest

_REVISION = 1  # Raise it when the conversion changes.
_BINDINGS = "tensorflow.compiler.tf2tensorrt._pywrap_py_utils"


class TfTrtBackend(TensorFlowGpuBackend):
    """Converts a SavedModel with TF-TRT for one precision and input shape, and runs it on a GPU."""

    precisions = ("fp32", "fp16", "int8")

    def devices(self) -> Sequence[str]:
        tf = import_runtime()
        if not tf.sysconfig.get_build_info().get("is_tensorrt_build"):
            raise Unavailable(
                f"TensorFlow {tf.__version__} is built without TensorRT. The last release that has it is "
                "2.17: install `tensorflow[and-cuda]==2.17.*` on Linux, and the TensorRT that it is built "
                "for. Or export the model to ONNX, and use backend tensorrt."
            )
        if not (bindings := import_module(_BINDINGS)).is_tensorrt_enabled():
            linked = ".".join(map(str, bindings.get_linked_tensorrt_version()))
            raise Unavailable(
                f"TensorFlow {tf.__version__} cannot load TensorRT. Install TensorRT {linked}, which it is "
                "built for, and put the folder of libnvinfer on LD_LIBRARY_PATH."
            )
        return super().devices()

    def build(self, job: BuildJob) -> Path:
        model, case = self._read(job.model, job.case), job.case
        if model.engines:
            if (stored := _precision_of(model)) != case.precision:
                raise InputError(
                    f"{job.model} is already converted, to {stored}, so it cannot be measured as "
                    f'{case.precision}. Set precisions=["{stored}"], or give the unconverted model.'
                )
            return job.model
        stored_precision.must_derive(job, graph.precision_of(model.operators), self.precisions)
        shapes = _static_shapes(model.inputs, job)
        calibration = job.calibration(model.inputs, case.batch) if case.precision == "int8" else None
        options, info = TfOptions.parse(case.options), self._info(model, case)
        key = {
            "tftrt": _REVISION,
            "model": job.model_sha256,
            "precision": case.precision,
            "shapes": shapes,
            "calibration": calibration and calibration.sha256,
            "options": vars(options),
            "device": info.device_name,
            "runtime": {**info.runtime, **_version()},
        }
        return job.cached(key, lambda folder: _convert(model, case, shapes, calibration, folder))

    def load(self, built: Path, case: Case) -> TfEngine:
        model = self._read(built, case)
        info = self._info(model, case)
        placed = [(each, each.in_engine) for each in model.operators if each.node.op != graph.ENGINE]
        coverage, fallbacks = graph.placement(placed, "in TensorFlow, outside the TensorRT engines")
        engine = TfEngine(model, case, on_gpu=True)
        mixed = "the precision is the engines' mode; TensorRT may keep some layers in a wider one"
        engine.info = replace(
            info,
            device=case.device if model.engines else "TensorFlow, with no TensorRT engine",
            precision=_precision_of(model),
            coverage=coverage,
            fallbacks=fallbacks,
            runtime={**info.runtime, **_version()},
            notes=[] if case.precision == "fp32" else [mixed],
        )
        return engine


def _version() -> dict[str, str]:
    return {"tensorrt": ".".join(map(str, import_module(_BINDINGS).get_loaded_tensorrt_version()))}


def _precision_of(model: graph.SavedModel) -> str:
    modes = {engine.attr["precision_mode"].s for engine in model.engines}
    return " and ".join(sorted(mode.decode().lower() for mode in modes))


def _static_shapes(inputs: Sequence[Tensor], job: BuildJob) -> dict[str, list[int]]:
    names, batch = [tensor.name for tensor in inputs], job.case.batch
    for name in job.shapes.keys() - set(names):
        raise InputError(f"Model(shapes=) names {name!r}, which is no input. {suggest(name, names)}")
    leading = [tensor.shape[0] for tensor in inputs if tensor.shape]
    if leading and all(size not in (None, batch) for size in leading):
        raise Unsupported(
            f"{job.model.name} has its batch size fixed at {leading[0]}, so it cannot run at {batch}. "
            f"Use batches=[{leading[0]}], or export it with a dynamic batch axis."
        )
    shapes = {}
    for tensor in inputs:
        declared = [None, None] if tensor.shape is None else tensor.shape
        sizes = [declared[0] or batch, *job.shapes.get(tensor.name, declared[1:])] if declared else []
        shapes[tensor.name] = [size for size in sizes if isinstance(size, int)]
        if len(shapes[tensor.name]) < len(sizes):
            raise InputError(
                f"Input {tensor.name!r} has a dynamic axis beside the batch, and an engine is built for one "
                f"shape. Size one sample with Model(shapes={{{tensor.name!r}: (...)}})."
            )
    return shapes


def _convert(
    model: graph.SavedModel,
    case: Case,
    shapes: Mapping[str, Sequence[int]],
    calibration: Calibration | None,
    folder: Path,
) -> None:
    import numpy as np

    tf, options = import_runtime(), TfOptions.parse(case.options)
    tuning: dict[str, Any] = {
        "max_workspace_size_bytes": options.workspace_mb and options.workspace_mb * 2**20,
        "minimum_segment_size": options.min_segment_size,
    }
    zeros = {
        tensor.name: np.full(shapes[tensor.name], b"" if tensor.dtype == "object" else 0, tensor.dtype)
        for tensor in model.inputs
    }
    try:
        with tf.device(f"/GPU:{case.device}"):
            converter = tf.experimental.tensorrt.Converter(
                input_saved_model_dir=str(model.folder),
                input_saved_model_tags=list(model.tags),
                input_saved_model_signature_key=model.signature,
                precision_mode=case.precision.upper(),
                use_calibration=calibration is not None,
                **{name: value for name, value in tuning.items() if value},
            )
            converter.convert(calibration_input_fn=calibration and calibration.batches)
            # Otherwise the engines are built during the first calls of every load.
            converter.build(input_fn=lambda: iter([zeros]))
            converter.save(str(folder))
    except OSError:
        raise
    except Exception as error:  # TensorFlow's exceptions have no narrower base class.
        raise EngineError(f"TF-TRT cannot convert {model.folder}: {error}") from error
    if not graph.read(folder, model.signature).engines:
        raise EngineError(
            f"TF-TRT made no TensorRT engine of {model.folder}, so all of it would run in TensorFlow. "
            "Lower the option min_segment_size, or use backend tensorflow-gpu."
        )
    # With any other shape, TensorFlow would build a new engine during a timed call.
    graph.fix_shapes(folder, model.signature, shapes)
