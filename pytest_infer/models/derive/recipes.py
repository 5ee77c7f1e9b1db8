"""Chooses how to derive a precision, and writes the derived model."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_infer.errors import EngineError, InferError
from pytest_infer.extras import import_optional
from pytest_infer.models.calibrators import MINMAX
from pytest_infer.models.onnx import files
from pytest_infer.models.onnx.outline import NOTE_KEY, OnnxOutline, read_outline
from pytest_infer.storage.cache import copy_files
from pytest_infer.wording import listed

if TYPE_CHECKING:
    from onnx import ModelProto

DERIVED_FILE = "model.onnx"

# Raise it when a recipe changes. Cached models are then derived again, and baselines know that theirs differ.
REVISION = 4
_NAMED = 4
_CONVOLUTIONS = {"Conv", "ConvTranspose"}

Batches = Callable[[], Iterable[Mapping[str, Any]]]


@dataclass(frozen=True)
class Recipe:
    """One way to derive a lower precision. Its `note` is shown with the results."""

    name: str
    precision: str
    note: str = ""
    calibrated: bool = False
    keep_float: tuple[str, ...] = ()
    calibrator: str = MINMAX

    def cache_key(self) -> dict[str, object]:
        """Everything that affects the derived model, apart from the model and the calibration data."""
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        versions = {
            name: import_optional(
                name, name, advice="Install it.", needed_by=f"Deriving {self.precision}"
            ).__version__
            for name in ("onnx", "onnxruntime")
        }
        kept = {"keep_float": sorted(self.keep_float)} if self.keep_float else {}
        ranges = {} if self.calibrator == MINMAX else {"calibrator": self.calibrator}
        return {"recipe": self.name, "revision": REVISION, **kept, **ranges, **versions}


FP16 = Recipe("fp16", "fp16")
STATIC_INT8 = Recipe("static int8", "int8", "int8 derived by static quantisation", calibrated=True)
SYMMETRIC_INT8 = Recipe("symmetric int8", "int8", "int8 derived by symmetric quantisation", calibrated=True)
QNN_INT8 = Recipe("qnn int8", "int8", "int8 derived by Qualcomm's recipe", calibrated=True)
DYNAMIC_INT8 = Recipe("dynamic int8", "int8", "int8 derived by dynamic quantisation, without calibration")


def recipe_for(
    precision: str,
    outline: OnnxOutline,
    *,
    int8: Recipe | None = None,
    keep_float: Sequence[str] = (),
) -> Recipe:
    # Dynamic quantisation makes convolutions several times slower, but branches cannot be calibrated.
    int8 = int8 or (STATIC_INT8 if outline.outer_operators & _CONVOLUTIONS else DYNAMIC_INT8)
    return replace(FP16 if precision == "fp16" else int8, keep_float=tuple(keep_float))


def derive(source: Path, recipe: Recipe, folder: Path, batches: Batches = tuple) -> None:
    """Writes DERIVED_FILE into `folder`. Only a calibrated recipe reads the calibration `batches`."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnx

    fix = f"Give a file of your own with Model(..., variants={{{recipe.precision!r}: PATH}})."
    outline = read_outline(source)
    originals = {
        name: source.parent / name for name in (source.name, *(outline.external_data if outline else ()))
    }
    is_large = sum(file.stat().st_size for file in originals.values()) > files.INLINE_LIMIT_BYTES
    # The tools write beside their input, which may be read-only or in use by another worker.
    with tempfile.TemporaryDirectory(dir=folder) as temporary:
        copy = Path(temporary, "source", source.name)
        copy_files(originals, copy.parent)
        try:
            model, note = _converted(copy, recipe, batches, is_large)
        except (InferError, OSError):
            raise
        except Exception as error:
            raise EngineError(
                f"Cannot derive {recipe.precision} from {source}: {type(error).__name__}: {error}\n{fix}"
            ) from error

    properties = {entry.key: entry.value for entry in model.metadata_props}
    onnx.helper.set_model_props(model, properties | {NOTE_KEY: note})
    files.save(model, folder / DERIVED_FILE, is_large)
    outline = read_outline(folder / DERIVED_FILE)
    kept_all = outline and recipe.keep_float and outline.layers.total and not outline.layers.quantised
    if outline is None or recipe.precision not in outline.precisions or kept_all:
        raise EngineError(
            f"Deriving {recipe.precision} from {source} converted nothing: it has no layer that the "
            f"converter handles{' and keep_float leaves to it' * bool(recipe.keep_float)}, so it would "
            f"still run in fp32. {fix} Or leave out this precision."
        )


def _converted(path: Path, recipe: Recipe, batches: Batches, is_large: bool) -> tuple[ModelProto, str]:
    """The model, and its note."""
    import onnx

    from pytest_infer.models.derive import weights
    from pytest_infer.models.onnx.dataflow import sort_for_branches

    if getattr(read_outline(path), "has_functions", False):
        onnx.save(weights.with_functions_inlined(path), path, format="protobuf")
    notes = [
        recipe.note,
        f"keep_float leaves {listed(recipe.keep_float, _NAMED)} in float" * bool(recipe.keep_float),
    ]
    if recipe.precision == "fp16":
        from pytest_infer.models.derive import fp16

        model, unfit = fp16.convert(path, recipe.keep_float)
        notes += [f"fp16 cannot hold the weights of {listed(unfit, _NAMED)}, so they stay in fp32"] * bool(
            unfit
        )
    else:
        from pytest_infer.models.derive import ranges
        from pytest_infer.models.derive.int8 import Quantiser

        quantiser = Quantiser(path, is_large, batches, recipe.keep_float)
        with ranges.used_by_quantiser(recipe.calibrator):
            if recipe.name == QNN_INT8.name:
                model = quantiser.for_qnn()
            elif recipe.calibrated:
                model = quantiser.statically(symmetric=recipe.name == SYMMETRIC_INT8.name)
            else:
                model = quantiser.dynamically()
        notes += [] if recipe.calibrator == MINMAX else [f"its ranges are by {recipe.calibrator}"]
    sort_for_branches(model.graph)
    return model, "; ".join(filter(None, notes))
