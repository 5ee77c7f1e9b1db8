"""Backend `mace`: a MACE deployment on Android devices, timed by mace_run."""

from __future__ import annotations

import json
import math
import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from pytest_infer import settings
from pytest_infer.backends.mace import adb, mace_run
from pytest_infer.backends.mace.build import FACTS, build_deployment
from pytest_infer.backends.mace.deployment import RUNTIMES, Deployment, as_yaml, read_deployment
from pytest_infer.backends.mace.mace_run import MaceRun, MaceTensor
from pytest_infer.backends.options import Parsers, parse_options
from pytest_infer.backends.protocol import Arrays, BuildJob, Case, EngineInfo
from pytest_infer.errors import EngineError, Unsupported
from pytest_infer.extras import import_optional
from pytest_infer.results.layers import Layer

_LEAST_ROUNDS = 5
_LEAST_MS = 0.01
_NOT_EMULATED = "Backend mace cannot be emulated. It needs MACE and an Android device."
_FLAGS = {
    "cpu_affinity_policy": settings.choice(*"01234"),
    "gpu_perf_hint": settings.choice(*"0123"),
    "gpu_priority_hint": settings.choice(*"0123"),
}
_PARSERS: Parsers = {
    "model": str,
    "runtime": settings.choice(*RUNTIMES),
    **_FLAGS,
}


def _parse(options: Mapping[str, Any]) -> dict[str, Any]:
    return parse_options(options, _PARSERS, "Backend mace")


class MaceBackend:
    """Converts the model that a deployment YAML describes, and runs it on a phone through adb."""

    precisions = ("fp32", "fp16", "int8")
    device_kind = "android"
    emulator = "pytest_infer.backends.mace.backend:NoEmulator"
    reference = ("mace", "fp32", {"runtime": "cpu"})

    def devices(self) -> Sequence[str]:
        import_optional("yaml", "PyYAML", extra="mace")
        mace_run.checkout()
        return adb.serials()

    def build(self, job: BuildJob) -> Path:
        options = _parse(job.case.options)
        deployment = read_deployment(job.model, options.get("model"), mace_run.checkout())
        return build_deployment(job, replace(deployment, runtime=options.get("runtime", deployment.runtime)))

    def load(self, built: Path, case: Case) -> MaceEngine:
        facts = json.loads((built / FACTS).read_text())
        inputs, outputs = ([MaceTensor(**port) for port in facts[side]] for side in ("inputs", "outputs"))
        flags = {key: value for key, value in _parse(case.options).items() if key in _FLAGS}
        program = MaceRun(
            case.device,
            built,
            inputs,
            outputs,
            facts["abis"],
            {"num_threads": case.threads, **flags},
            {"MACE_LIMIT_OPENCL_KERNEL_TIME": str(int(facts["limit_kernel_time"]))},
        )
        try:
            return MaceEngine(program, inputs, facts, case)
        except BaseException:
            program.close()
            raise

    def from_onnx(self, path: Path) -> Path:
        from pytest_infer.models import model_files
        from pytest_infer.models.onnx import graph as onnx_graph

        with tempfile.TemporaryDirectory() as scratch:
            graph = onnx_graph.make_static(path, Path(scratch, "model.onnx"), 1, {})
        inputs, outputs = (
            [MaceTensor(value.name, value.shape or (), "float32", "NCHW") for value in side]
            for side in (graph.inputs, graph.outputs)
        )
        key = "model_file_path"
        sha256s = {key: model_files.sha256_of(path)}
        deployment = Deployment(inputs, outputs, "cpu", (), {key: path}, sha256s, {"platform": "onnx"})
        path.with_suffix(".yml").write_text(as_yaml(deployment, path.stem))
        return path.with_suffix(".yml")


class NoEmulator:
    """The CPU cannot stand in for MACE, so a case that asks for that skips."""

    precisions = MaceBackend.precisions
    device_kind = "cpu"

    def devices(self) -> Sequence[str]:
        return ()

    def build(self, job: BuildJob) -> NoReturn:
        raise Unsupported(_NOT_EMULATED)

    def load(self, built: Path, case: Case) -> NoReturn:
        raise Unsupported(_NOT_EMULATED)


class MaceEngine:
    """A converted model on a phone. Each call starts mace_run, which reports a mean and no percentiles."""

    def __init__(
        self, program: MaceRun, inputs: Sequence[MaceTensor], facts: Mapping[str, Any], case: Case
    ) -> None:
        import numpy as np

        self._program = program
        # Only a run shows where the operators go.
        result, log = program.run({port.name: np.zeros(port.shape, port.tensor.dtype) for port in inputs}, 1)
        self._mean_ms = result.metrics["mean_ms"]
        self._runtime = runtime = facts["runtime"]
        active = re.search(r"\] runtimes: (.*)", log)
        coverage = max(0.0, 1 - len(result.fallbacks) / max(1, facts["operators"]))
        if not coverage or (active and runtime.upper() not in active[1]):
            raise EngineError(
                f"MACE fell back: no operator runs on the {runtime.upper()} of {case.device}. Build mace_run "
                "with that runtime, or ask for another with the option runtime."
            )
        device = program.properties
        make = [device.get("ro.product.model"), device.get("ro.board.platform"), runtime.upper()]
        versions = {**result.runtime, "android": device.get("ro.build.version.release", "")}
        self.info = EngineInfo(
            device=case.device,
            precision=facts["precision"],
            computed_in=facts["computed_in"],
            device_name=" ".join(filter(None, make)),
            inputs=[port.tensor for port in inputs],
            coverage=coverage,
            fallbacks=result.fallbacks,
            runtime={name: version for name, version in versions.items() if version},
        )

    def run(self, inputs: Arrays) -> Arrays:
        self._program.run(inputs, 1)
        return self._program.outputs()

    def figures(self, inputs: Arrays, seconds: float) -> dict[str, float]:
        # mace_run takes a count and no duration, so the last mean sets the count.
        rounds = max(_LEAST_ROUNDS, math.ceil(1000 * seconds / max(self._mean_ms, _LEAST_MS)))
        metrics = self._program.run(inputs, rounds)[0].metrics
        self._mean_ms = metrics["mean_ms"]
        return {name: metrics[name] for name in ("mean_ms", "load_ms", "first_ms") if name in metrics} | {
            "calls": rounds
        }

    def profile(self, inputs: Arrays, calls: int) -> list[Layer]:
        layers = self._program.run(inputs, calls, "--benchmark=true")[0].layers
        if not layers:
            raise EngineError(
                f"mace_run gives no times by operator on runtime {self._runtime}. Profile on cpu."
            )
        return [
            replace(layer, device="cpu" if layer.name in self.info.fallbacks else self._runtime)
            for layer in layers
        ]

    def close(self) -> None:
        self._program.close()
