"""`infer.profile()` of the case itself."""

from __future__ import annotations

from pytest_infer.api.context import Context
from pytest_infer.api.returns import Profile
from pytest_infer.errors import InputError, Unsupported
from pytest_infer.measure import profiling
from pytest_infer.measure.batches import timing_batches

_SECONDS = 0.5


def profile(context: Context, given: object) -> Profile:
    runner, recorder = context.runner, context.recorder
    context.engine()
    inputs = timing_batches(runner, given)[0]
    runner.unload()
    try:
        kernels, of_model = profiling.kernels_of(runner, runner.own_build, inputs, _SECONDS)
    except Unsupported as error:
        if unmeasured := [each for each in recorder.limits if each.metric not in recorder.result.metrics]:
            raise InputError(
                f"{error} Skipping here would leave {unmeasured[0]} unchecked. Call profile() after "
                "measuring, or in a test of its own."
            ) from None
        raise
    layers = profiling.as_layers(kernels, runner.own_build.onnx_file(), of_model)
    recorder.add_layers(layers)
    context.precision.ran([inputs])
    return Profile(layers)
