"""Works out a built TensorRT engine's precision, and where each of the model's operators runs."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pytest_infer.backends.protocol import Case, EngineInfo
from pytest_infer.importers.trtexec.layers import NO_COMPUTE_TYPES, ON_GPU
from pytest_infer.results.layers import Layer

PLAN_FILE = "engine.plan"
_FACTS_FILE = "facts.json"
_FORMATS = {"fp16": re.compile("fp16|half", re.I), "int8": re.compile("int8", re.I)}
# A derived fp16 model converts its inputs and outputs, as TensorRT itself did before version 11.
_OUR_CAST = re.compile(r"graph_(input|output)_cast\d+")

InspectedLayer = Mapping[str, Any]
"""A layer as TensorRT's engine inspector describes it."""


@dataclass(frozen=True)
class EngineFacts:
    """What the build learnt about an engine. It is saved beside it, so that a load need not inspect it."""

    precision: str
    on_device: bool = True
    coverage: float | None = 1.0
    fallbacks: Mapping[str, str] = field(default_factory=dict)
    notes: Sequence[str] = ()
    layer_types: Mapping[str, str] = field(default_factory=dict)
    """The type of each of the engine's layers, by its name."""
    tensors: Mapping[str, Any] = field(default_factory=dict)
    """The inputs and outputs, for a backend that cannot ask the engine."""
    quantised_share: float | None = None
    dla_segments: int | None = None

    def save(self, folder: Path) -> None:
        (folder / _FACTS_FILE).write_text(json.dumps(asdict(self)), encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> EngineFacts:
        return cls(**json.loads((folder / _FACTS_FILE).read_text(encoding="utf-8")))

    def profile(self, times_ms: Iterable[tuple[str, float]]) -> list[Layer]:
        """Adds each layer's type and device, since TensorRT's profiler gives only names and times."""
        kinds = self.layer_types
        return [
            Layer(
                name=name,
                type=kinds.get(name, ""),
                ms=ms,
                device=("dla" if kinds[name].lower() == "dla" else "gpu") if kinds.get(name) else None,
            )
            for name, ms in times_ms
        ]

    def info(self, case: Case, **more: Any) -> EngineInfo:
        return EngineInfo(
            device=case.device if self.on_device else "gpu",
            precision=self.precision,
            coverage=self.coverage,
            fallbacks=self.fallbacks,
            notes=self.notes,
            quantised_share=self.quantised_share,
            dla_segments=self.dla_segments,
            **more,
        )


def layers_of(inspection: str) -> list[InspectedLayer]:
    """The layers in the engine inspector's JSON. Without detail, it lists only their names."""
    layers = json.loads(inspection, strict=False).get("Layers", [])
    return [layer if isinstance(layer, dict) else {"Name": layer} for layer in layers]


def split_by_device(layers: Sequence[InspectedLayer]) -> tuple[list[str], list[str]]:
    """The names of the layers that compute on the DLA, and on the GPU."""
    on_dla, on_gpu = [], []
    for layer in layers:
        kind = str(layer.get("LayerType", "")).lower()
        if kind == "dla":
            on_dla.append(layer["Name"])
        elif kind == "shuffle":
            # The reshape that TensorRT adds after a dense layer has that layer in its metadata.
            on_gpu.append(f"{layer['Name']} shuffle")
        elif kind not in NO_COMPUTE_TYPES:
            on_gpu.append(f"{layer['Name']} {layer.get('Metadata', '')}".strip())
    return on_dla, on_gpu


def formats_in(layers: Sequence[InspectedLayer]) -> list[tuple[str, str]]:
    """The name and the format of each tensor that a layer reads or writes."""
    return [
        (str(tensor.get("Name")), str(tensor.get("Format/Datatype") or tensor.get("Datatype") or ""))
        for layer in layers
        for tensor in (*layer.get("Inputs", ()), *layer.get("Outputs", ()))
    ]


def low_precisions_in(layers: Sequence[InspectedLayer]) -> list[str]:
    formats = [each for _, each in formats_in(layers)]
    return [name for name, pattern in _FORMATS.items() if any(map(pattern.search, formats))]


def precision_of(layers: Sequence[InspectedLayer], asked: str) -> tuple[str, list[str]]:
    """TensorRT's flags permit a precision and do not force it. Returns the one in use, and notes."""
    formats, found = [each for _, each in formats_in(layers)], low_precisions_in(layers)
    if asked in found or (asked == "fp32" and any(formats)):
        return asked, []
    # A fused region, such as a DLA segment, shows only the types of its inputs and outputs.
    if not any(formats) or any(str(layer.get("LayerType")).lower() in ("myelin", "dla") for layer in layers):
        return asked, [f"TensorRT was asked for {asked}, and does not show what these layers compute in"]
    return (found or ["fp32"])[0], []


def placement(
    operators: Sequence[str], on_gpu: Iterable[str], reasons: Mapping[str, str]
) -> tuple[float, dict[str, str]]:
    """The share of the operators on the DLA, and the others. One GPU layer may fuse many of them."""
    operators = [name for name in operators if not _OUR_CAST.fullmatch(name)]
    positions = {name: position for position, name in enumerate(operators)}
    fallen: set[int] = set()
    unknown = []
    for layer in on_gpu:
        named = {
            positions[word]
            for word in re.findall(r"[\w/.-]+", layer.replace("...", " "))
            if word in positions
        }
        # A region is named after its first and last layer.
        fallen |= set(range(min(named), max(named) + 1)) if named and "..." in layer else named
        # Shuffles that TensorRT adds around a dense layer move no data.
        if not named and not re.search(
            f"shuffle|squeeze|reshape|reformat|nvm|{_OUR_CAST.pattern}", layer, re.I
        ):
            unknown.append(layer)
    names = [operators[position] for position in sorted(fallen)] + unknown
    total = len(operators) + len(unknown)
    fallbacks = {name: reasons.get(name, ON_GPU) for name in names}
    return (total - len(names)) / total if total else 1.0, fallbacks
