"""Backend `vela`: Vela's placement and estimate for an Ethos-U, with outputs from LiteRT."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from pytest_infer import settings
from pytest_infer.backends.abilities import NOT_PASSED
from pytest_infer.backends.litert import model as litert_model
from pytest_infer.backends.litert.backend import LiteRtBackend, model_for
from pytest_infer.backends.litert.build import with_one_signature
from pytest_infer.backends.litert.engine import LiteRtEngine
from pytest_infer.backends.options import Parsers, parse_options
from pytest_infer.backends.protocol import Arrays, BuildJob, Case, EngineInfo
from pytest_infer.backends.vela import compiler
from pytest_infer.errors import EngineError, InputError, Unsupported
from pytest_infer.extras import import_optional
from pytest_infer.results.layers import Layer, listed_fallbacks

_REVISION = 1  # Raise it when a build's content changes.
_MODEL_FILE, _ESTIMATE_FILE = "model.tflite", "estimate.json"
_DEFAULTS = {"accelerator_config": "ethos-u55-128"}
# An Ethos-U computes as LiteRT's own kernels do, and XNNPACK rounds differently.
_FOR_LITERT = {"delegate": "none"}


def _config_file(value: object) -> str:
    """A file of the user's, or else the name of one of Vela's own, such as Arm/vela.ini."""
    path = Path(str(value)).expanduser()
    return str(path.absolute()) if path.is_file() else str(value)


def _operator_types(value: object) -> str:
    names = value if isinstance(value, list | tuple) else re.split(r"[,\s]+", str(value))
    return ",".join(str(name).upper() for name in names if name)


_PARSERS: Parsers = {
    "accelerator_config": lambda value: str(value).lower(),
    "system_config": str,
    "memory_mode": str,
    "config": _config_file,
    "optimise": lambda value: settings.choice("performance", "size")(value).title(),
    "arena_cache_size": settings.count,
    "ignore_ops": _operator_types,
    "signature": str,
}


class VelaBackend:
    """Compiles a `.tflite` model for an Ethos-U. No chip is used, so its speed is an estimate."""

    precisions: Sequence[str] = ("int8", "int16")
    device_kind = "cpu"
    source = "estimated"
    reference: tuple[str, str, Mapping[str, Any]] = (
        "litert",
        "fp32",
        dict.fromkeys(_PARSERS.keys() - {"signature"}, NOT_PASSED) | _FOR_LITERT,
    )

    def devices(self) -> Sequence[str]:
        _version()
        return LiteRtBackend().devices()

    def build(self, job: BuildJob) -> Path:
        options = _DEFAULTS | parse_options(job.case.options, _PARSERS, "Backend vela")
        signature = options.pop("signature", None)
        arguments = [f"--{key.replace('_', '-')}={value}" for key, value in sorted(options.items())]
        for port in litert_model.read(job.model, signature).inputs:
            if None in (port.shape or ())[1:]:
                raise InputError(
                    f"Input {port.name!r} has a dynamic axis after its first, which Vela would take as 1. "
                    "Convert the model with fixed sizes."
                )
        # With float inputs and outputs, the CPU would have to convert them.
        source = model_for(job, signature, self.precisions, integer_io=True)
        config = Path(options.get("config", ""))
        key = {
            "vela": [_version(), _REVISION],
            "model": job.model_sha256 if source == job.model else str(source),
            "signature": signature,
            "arguments": [each for each in arguments if not each.startswith("--config=")],
            "config": config.read_bytes().hex() if config.is_file() else options.get("config"),
        }

        def make(folder: Path) -> None:
            # Vela would add up the times of all signatures.
            content = with_one_signature(source.read_bytes(), litert_model.read(source, signature))
            (folder / _MODEL_FILE).write_bytes(content)
            estimate = compiler.estimate(folder / _MODEL_FILE, arguments)
            if len(estimate.fallbacks) == len(estimate.layers):
                raise EngineError(
                    "The Ethos-U takes no layer of the model, so there is nothing to estimate: "
                    + listed_fallbacks(estimate.fallbacks)
                )
            (folder / _ESTIMATE_FILE).write_text(json.dumps(asdict(estimate)), encoding="utf-8")

        return job.cached(key, make)

    def load(self, built: Path, case: Case) -> VelaEngine:
        fields = json.loads((built / _ESTIMATE_FILE).read_text(encoding="utf-8"))
        estimate = compiler.Estimate(**fields | {"layers": [Layer(**each) for each in fields["layers"]]})
        # LiteRT cannot run the compiled file, so it runs the one that Vela was given.
        return VelaEngine(
            LiteRtBackend().load(built / _MODEL_FILE, replace(case, options=_FOR_LITERT)), estimate, case
        )


class VelaEngine:
    """Runs on LiteRT for outputs, and reports Vela's estimated timings."""

    def __init__(self, interpreter: LiteRtEngine, estimate: compiler.Estimate, case: Case) -> None:
        self._interpreter, self._estimate = interpreter, estimate
        info = interpreter.info
        # Vela compiles a dynamic batch axis as 1.
        is_dynamic = any(each.shape and each.shape[0] is None for each in info.inputs or ())
        self._calls = case.batch if is_dynamic else 1
        notes = [*info.notes, "outputs are from LiteRT and the speed is Vela's estimate; no chip was used"]
        if self._calls > 1:
            notes.append("the NPU takes one sample at a time, so a batch is that many calls")
        if estimate.fallbacks:
            notes.append("the estimate is incomplete: it leaves out the layers on the CPU")
        self.info: EngineInfo = replace(
            info,
            device_name=estimate.system,
            coverage=1 - len(estimate.fallbacks) / len(estimate.layers),
            fallbacks=estimate.fallbacks,
            runtime={**info.runtime, "vela": _version()},
            notes=notes,
        )

    def run(self, inputs: Arrays) -> Arrays:
        return self._interpreter.run(inputs)

    def figures(self, inputs: Arrays, seconds: float) -> dict[str, float]:
        return {"mean_ms": self._estimate.call_ms * self._calls, **self._estimate.sizes}

    def profile(self, inputs: Arrays, calls: int) -> list[Layer]:
        if not self._estimate.has_layer_times:
            raise Unsupported("Vela gives no layer's time for a model with loops, branches or variables.")
        return [
            replace(layer, ms=layer.ms * self._calls, macs=layer.macs and layer.macs * self._calls)
            for layer in self._estimate.layers
        ]

    def close(self) -> None:
        self._interpreter.close()


def _version() -> str:
    return str(import_optional("ethosu.vela", "Arm's Vela", extra="vela").__version__)
