"""What the plugin relies on in a backend."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from pytest_infer import Dataset, EngineError, Infer, InputError, Model
from pytest_infer.backends import registry
from pytest_infer.backends.info import Takes
from pytest_infer.fixtures.stash import CONTEXT, session_of
from pytest_infer.tiny_models import models
from pytest_infer.tiny_models.convert import for_backend

# Signal to noise against fp32 on the CPU, in dB. Above the range, the precision was not really lowered.
_SQNR_DB = {"fp32": (80, 200), "bf16": (25, 70), "fp16": (45, 90), "int8": (15, 60)}
# More than the 16 engines that a DLA core can hold.
_LOADS = 20

Convert = Callable[[Path], Model]


def _samples(*names: str) -> Dataset:
    generator = np.random.default_rng(0)
    return Dataset.from_arrays({name: generator.random((8, *models.IMAGE), np.float32) for name in names})


def _model(make: Callable[[Path], object]) -> pytest.MarkDecorator:
    return pytest.mark.parametrize(
        "source", [make], indirect=True, ids=[getattr(pytest, "HIDDEN_PARAM", "kit")]
    )


@pytest.fixture
def source(request: pytest.FixtureRequest, tmp_path: Path) -> Path:
    request.param(tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.fixture
def convert(request: pytest.FixtureRequest, infer_backend: str, infer_precision: str) -> Convert:
    """Turns an ONNX file into what the backend takes."""
    backend = session_of(request.config).inventory.backend(infer_backend)

    def converted(path: Path) -> Model:
        if registry.info(infer_backend).takes is Takes.CODE and infer_precision != "fp32":
            pytest.skip("on backend python, the precision is up to the model's own code")
        return for_backend(backend, path)

    return converted


@pytest.fixture
def infer_model(source: Path, convert: Convert) -> Model:
    return convert(source)


def _require_right_outputs(infer: Infer, source: Path, precision: str) -> None:
    low_db, high_db = _SQNR_DB[precision]
    sqnr_db = infer.agreement(source).sqnr_db
    assert sqnr_db >= low_db, f"the outputs are wrong, or computed in less than {precision}"
    assert sqnr_db <= high_db, f"the outputs are too exact to have been computed in {precision}"


@_model(models.stack)
@pytest.mark.infer(
    dataset=_samples("x"), calibration=_samples("x"), batches=[1, 3, 8], precisions=list(_SQNR_DB)
)
def test_outputs_are_right_and_in_the_stated_precision(
    infer: Infer, source: Path, infer_precision: str
) -> None:
    _require_right_outputs(infer, source, infer_precision)


@_model(models.two_by_two)
@pytest.mark.infer(dataset=_samples("a/b", "z:0"), batches=[4])
def test_several_inputs_and_outputs_keep_their_names(
    infer: Infer, source: Path, infer_precision: str
) -> None:
    zeros = np.zeros((4, *models.IMAGE), np.float32)
    assert set(infer.run({"a/b": zeros, "z:0": zeros})) == {"first", "second/out:0"}
    _require_right_outputs(infer, source, infer_precision)


@_model(partial(models.stack, rare=True))
@pytest.mark.infer(dataset=_samples("x"), batches=[4])
def test_a_layer_that_falls_back_is_named(
    request: pytest.FixtureRequest, infer: Infer, source: Path, infer_precision: str, infer_device: str
) -> None:
    refusal = None
    try:
        _require_right_outputs(infer, source, infer_precision)
    except EngineError as error:
        refusal = str(error)
    result = request.node.stash[CONTEXT].recorder.result
    if refusal:
        assert models.RARE_LAYER in refusal or "Erf" in refusal, (
            f"the refusal does not name the layer: {refusal}"
        )
    else:
        assert result.device == infer_device
        coverage = result.metrics.get("coverage", 1)
        assert 0 < coverage <= 1
        assert (coverage < 1) == bool(result.fallbacks), "coverage and the list of fallbacks disagree"


@_model(partial(models.stack, width=256, depth=8, image=models.LARGE_IMAGE))
@pytest.mark.infer(batches=[1], max_duration=1)
def test_timing_waits_for_the_device(
    request: pytest.FixtureRequest, infer: Infer, convert: Convert, tmp_path: Path
) -> None:
    if request.node.stash[CONTEXT].recorder.result.source == "estimated":
        pytest.skip("an estimate has no device to wait for")
    # As many layers and as much data, so that only waiting for the arithmetic tells the two apart.
    light = convert(models.stack(tmp_path / "light.onnx", width=8, depth=8, image=models.LARGE_IMAGE))
    assert infer.compare(light).speedup < 0.67, "a thousand times the arithmetic took hardly longer"


@_model(models.stack)
@pytest.mark.infer(dataset=_samples("x"), batches=[1], duration=0.1)
def test_a_benchmark_gives_consistent_metrics(infer: Infer) -> None:
    timed = infer.benchmark()
    # A tool that gives only a summary may have no extremes.
    min_ms, max_ms = (timed.get(name, timed.mean_ms) for name in ("min_ms", "max_ms"))
    assert 0 < min_ms <= timed.mean_ms <= max_ms
    assert timed.get("compute_ms", 0) <= max_ms, "the device computed for longer than a call took"


@_model(models.stack)
@pytest.mark.infer(calibration=_samples("x"), batches=[1])
def test_a_wrong_input_is_explained_and_the_next_call_works(infer: Infer) -> None:
    with pytest.raises((InputError, EngineError)) as caught:
        infer.run({"x": np.zeros((1, 5, 7), np.float32)})
    assert "killed by" not in str(caught.value)
    assert infer.run({"x": np.zeros((1, *models.IMAGE), np.float32)})["y"].shape == (1, 4, *models.IMAGE[1:])


@_model(models.stack)
@pytest.mark.infer(calibration=_samples("x"), batches=[1])
def test_a_damaged_model_is_an_error_and_no_crash(infer: Infer, infer_model: Model) -> None:
    path = Path(infer_model.path)
    for file in [path] if path.is_file() else [file for file in path.rglob("*") if file.is_file()]:
        file.write_bytes(b"not a model (")
    with pytest.raises((InputError, EngineError)) as caught:
        infer.run({"x": np.zeros((1, *models.IMAGE), np.float32)})
    assert "killed by" not in str(caught.value)


@_model(models.stack)
@pytest.mark.infer(calibration=_samples("x"), batches=[1])
def test_closing_an_engine_releases_what_it_held(infer: Infer) -> None:
    inputs = {"x": np.ones((1, *models.IMAGE), np.float32)}
    first = infer.run(inputs)["y"]
    footprints = [infer._context.runner.reload().footprint() for _ in range(_LOADS)]
    np.testing.assert_allclose(infer.run(inputs)["y"], first, rtol=1e-2, atol=1e-2)
    # The first loads may fill a runtime's pools.
    settled, last = footprints[_LOADS // 4], footprints[-1]
    assert last["pid"] == settled["pid"], "memory grew until the engine's process had to be replaced"
    for resource in ("threads", "files"):
        assert last[resource] - settled[resource] < _LOADS // 2, f"each load leaves {resource} behind"
