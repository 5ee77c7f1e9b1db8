"""Backend `kneron`: the toolchain's simulators for outputs, and its estimate for speed."""

from __future__ import annotations

import json
import math
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_infer import settings
from pytest_infer.backends.kneron.toolchain import Toolchain, toolchain_version
from pytest_infer.backends.onnxruntime import build as onnx_build
from pytest_infer.backends.options import Parsers, parse_options, with_prefix
from pytest_infer.backends.protocol import Arrays, BuildJob, Calibration, Case, EngineInfo, Tensor
from pytest_infer.errors import EngineError, InputError, Unsupported
from pytest_infer.importers import logs

if TYPE_CHECKING:
    from pytest_infer.models.onnx.graph import Graph

_REVISION = 1  # Raise it when a build's content changes.
_FACTS = "kneron.json"
_FLOAT_MODEL = "optimised.onnx"
_ANALYSIS = "analysis."
_PLATFORMS = ("520", "530", "630", "720", "730")
_WIDTHS = [f"{part}_bitwidth_mode" for part in ("datapath", "weight", "model_in", "model_out")]
# For each stage: the kind of file that the simulator reads, and what to call it.
_STAGES = {
    "float": ("onnx", "floating-point simulation"),
    "fixed": ("bie", "fixed-point simulation"),
    "simulator": ("nef", "hardware simulator"),
}
_PARSERS: Parsers = {
    "platform": lambda value: settings.choice(*_PLATFORMS)(str(value).lower().removeprefix("kl")),
    "stage": settings.choice("fixed", "simulator"),
    f"{_ANALYSIS}*": lambda value: value,
}


@dataclass(frozen=True)
class _Options:
    platform: str = _PLATFORMS[0]
    stage: str = "fixed"
    analysis: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> _Options:
        for key in options:
            if key.removeprefix(_ANALYSIS) in (*_WIDTHS, "output_dir"):
                raise InputError(f"The option {key} is set by the plugin. Choose widths with precisions=.")
        parsed = parse_options(options, _PARSERS, "Backend kneron")
        return cls(
            parsed.get("platform", cls.platform),
            parsed.get("stage", cls.stage),
            with_prefix(parsed, _ANALYSIS),
        )


class KneronBackend:
    """Quantises and compiles an ONNX model for a Kneron NPU. No chip is used, so its speed is an estimate."""

    precisions = ("int8", "int16", "fp32")
    device_kind = "kneron"
    source = "estimated"

    def devices(self) -> Sequence[str]:
        toolchain_version()
        # The toolchain keeps scratch files in fixed places, so tests take turns.
        return ["0"]

    def build(self, job: BuildJob) -> Path:
        options, precision = _Options.parse(job.case.options), job.case.precision
        if (options.platform, precision) == ("520", "int16"):
            raise Unsupported("The KL520 has no int16. Choose another chip with the option platform.")
        if (stored := onnx_build.outline_of(job.model).precisions[0]) != "fp32":
            raise InputError(
                f"{job.model} is stored in {stored}, and Kneron's toolchain quantises by itself. "
                "Give the fp32 model."
            )
        with tempfile.TemporaryDirectory() as scratch:
            source = Path(scratch, "source.onnx")
            graph, any_batch = _for_one_sample(job, source)
            inputs = [Tensor(value.name, value.dtype or "float32", value.shape) for value in graph.inputs]
            if not any_batch and job.case.batch != 1:
                raise Unsupported(
                    f"The model's batch size is fixed at 1, so it cannot run at {job.case.batch}."
                )
            calibration = None if precision == "fp32" else job.calibration(inputs, 1)
            key = {
                "kneron": [toolchain_version(), _REVISION],
                "model": job.model_sha256,
                "shapes": dict(job.shapes),
                "precision": precision,
                "platform": options.platform,
                "quantised": calibration and [options.analysis, calibration.sha256],
            }
            return job.cached(key, partial(_make, job.case, source, graph, calibration))

    def load(self, built: Path, case: Case) -> KneronEngine:
        facts = json.loads((built / _FACTS).read_text())
        stage = "float" if facts["precision"] == "fp32" else _Options.parse(case.options).stage
        notes = [f"outputs are from Kneron's {_STAGES[stage][1]}, and not from a chip"]
        if case.batch > 1:
            notes.append("the NPU takes one sample at a time, so a batch is that many calls")
        info = EngineInfo(
            device=case.device,
            precision=facts["precision"],
            device_name=None if stage == "float" else f"KL{facts['platform']}",
            inputs=[Tensor(name, dtype, [case.batch, *shape[1:]]) for name, dtype, shape in facts["inputs"]],
            coverage=facts.get("coverage"),
            fallbacks=facts.get("fallbacks", {}),
            runtime={"kneron": toolchain_version()},
            notes=[*notes, *facts.get("notes", ())],
        )
        return KneronEngine(info, built, facts, _STAGES[stage][0], case.batch)


def _for_one_sample(job: BuildJob, target: Path) -> tuple[Graph, bool]:
    """Writes the model at batch 1. Also says whether the user's model takes other batch sizes."""
    from pytest_infer.models.onnx import graph as onnx_graph

    for name in job.batch_axes:
        raise Unsupported(
            f"Kneron's toolchain needs the batch first in every input, and {name!r} has it elsewhere."
        )
    try:
        graph = onnx_graph.make_static(job.model, target, 1, job.shapes)
    except Unsupported as error:
        raise Unsupported(f"{error} Kneron's NPU takes one sample at a time: export it at batch 1.") from None
    return graph, onnx_graph.has_dynamic_batch(job.model, {value.name for value in graph.inputs})


def _make(case: Case, source: Path, graph: Graph, calibration: Calibration | None, folder: Path) -> None:
    import onnx

    options = _Options.parse(case.options)
    facts: dict[str, Any] = {
        "precision": case.precision,
        "platform": options.platform,
        "inputs": [[value.name, value.dtype, value.shape] for value in graph.inputs],
        "files": {"onnx": _FLOAT_MODEL},
    }
    with closing(Toolchain()) as toolchain:
        shutil.copytree(source.parent, toolchain.folder, dirs_exist_ok=True)
        toolchain.ask("optimise", source=source.name, target=_FLOAT_MODEL)
        # The simulators give outputs with no names, in the order of the optimised model.
        shapes = {value.name: value.shape for value in graph.outputs}
        outputs = onnx.load(toolchain.folder / _FLOAT_MODEL, load_external_data=False).graph.output
        facts["outputs"] = {value.name: shapes.get(value.name) for value in outputs}
        if calibration:
            widths = dict.fromkeys(_WIDTHS, "int16") if case.precision == "int16" else {}
            target = {"model": _FLOAT_MODEL, "platform": options.platform}
            facts |= _estimate(toolchain.ask("evaluate", **target, arguments=widths), len(graph.operators))
            made = toolchain.ask(
                "quantise",
                **target,
                samples=_write_samples(calibration, toolchain.folder),
                arguments={"threads": case.threads, **options.analysis, **widths},
            )
            facts["precision"] = made.pop("precision") or facts["precision"]
            facts["files"] = made
        for name in facts["files"].values():
            shutil.copyfile(toolchain.folder / name, folder / name)
    (folder / _FACTS).write_text(json.dumps(facts))


def _estimate(report: str, operators: int) -> dict[str, Any]:
    result = logs.parse(report, "kneron")[-1]
    # The evaluator can fail and still return, with a report that has no values.
    if result.outcome == "failed" or not {"qps", "mean_ms"} <= result.metrics.keys():
        raise EngineError(
            "Kneron's evaluator gave no estimate, most often for an operator that the chip lacks. "
            f"{result.message or report}"
        )
    facts: dict[str, Any] = {
        "qps": result.metrics["qps"],
        "sample_ms": result.metrics["mean_ms"],
        "notes": result.notes,
    }
    if result.fallbacks or "cpu_node" in report:
        coverage = max(0.0, 1 - len(result.fallbacks) / max(1, operators))
        facts |= {"fallbacks": result.fallbacks, "coverage": coverage}
    return facts | ({"precision": result.precision} if result.precision else {})


def _write_samples(calibration: Calibration, folder: Path) -> dict[str, list[str]]:
    import numpy as np

    files: dict[str, list[str]] = {}
    for number, sample in enumerate(calibration.batches()):
        for index, (name, values) in enumerate(sample.items()):
            files.setdefault(name, []).append(f"sample{number}-{index}.npy")
            np.save(folder / files[name][-1], values, allow_pickle=False)
    return files


class KneronEngine:
    """Runs a build in the toolchain's simulator, which is slow to start and so starts at the first call."""

    def __init__(
        self, info: EngineInfo, built: Path, facts: Mapping[str, Any], kind: str, batch: int
    ) -> None:
        self.info = info
        self._model = built / facts["files"][kind]
        self._facts = facts
        self._kind = kind
        self._batch = batch
        self._toolchain: Toolchain | None = None

    def run(self, inputs: Arrays) -> Arrays:
        import numpy as np

        try:
            rows = [
                self._simulate({name: values[row : row + 1] for name, values in inputs.items()})
                for row in range(self._batch)
            ]
        except EngineError:
            # The process of a failed engine is killed, so its files must be removed first.
            self.close()
            raise
        if len(rows) == 1:
            return rows[0]
        return {name: np.concatenate([np.atleast_1d(row[name]) for row in rows]) for name in rows[0]}

    def _simulate(self, sample: Arrays) -> Arrays:
        import numpy as np

        if self._toolchain is None:
            self._toolchain = Toolchain()
            shutil.copyfile(self._model, self._toolchain.folder / self._model.name)
        folder, shapes = self._toolchain.folder, self._facts["outputs"]
        files = {name: f"input{index}.npy" for index, name in enumerate(sample)}
        for name, file in files.items():
            np.save(folder / file, sample[name], allow_pickle=False)
        written = self._toolchain.ask(
            "simulate",
            kind=self._kind,
            model=self._model.name,
            platform=self._facts["platform"],
            inputs=files,
        )
        arrays = [np.load(folder / file, allow_pickle=False) for file in written]
        if len(arrays) != len(shapes) or any(
            shape and math.prod(shape) != values.size
            for shape, values in zip(shapes.values(), arrays, strict=True)
        ):
            raise EngineError(
                f"Kneron's simulator gave outputs of shapes {[list(values.shape) for values in arrays]}, "
                f"and the model has {shapes}. The toolchain may have cut layers off its end: cut them "
                "from the model, and do their work in postprocess=."
            )
        return {
            name: values.reshape(shape or values.shape)
            for (name, shape), values in zip(shapes.items(), arrays, strict=True)
        }

    def figures(self, inputs: Arrays, seconds: float) -> dict[str, float]:
        if "qps" not in self._facts:
            raise Unsupported("Kneron's NPU has no fp32, so the float stage has no speed. Benchmark int8.")
        return {"qps": self._facts["qps"], "mean_ms": self._facts["sample_ms"] * self._batch}

    def close(self) -> None:
        if self._toolchain:
            self._toolchain.close()
            self._toolchain = None
