"""Backends `trtexec` and `trtexec-dla`: TensorRT through its own program, which needs no bindings."""

from __future__ import annotations

import json
import math
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from pytest_infer.backends import drivers, jetson
from pytest_infer.backends.onnxruntime import build as onnx_build
from pytest_infer.backends.protocol import Arrays, BuildJob, Case, EngineInfo, Tensor
from pytest_infer.backends.tensorrt import trtexec_program
from pytest_infer.backends.tensorrt.build import Compiled, CompileRequest, build_engine, calibration_cache
from pytest_infer.backends.tensorrt.options import OnDla, OnGpu
from pytest_infer.backends.tensorrt.placement import (
    PLAN_FILE,
    EngineFacts,
    formats_in,
    layers_of,
    split_by_device,
)
from pytest_infer.backends.tensorrt.prebuilt import DETAILED, Inspected, does_not_load
from pytest_infer.errors import EngineError, InputError, Unavailable
from pytest_infer.importers.trtexec import queries
from pytest_infer.results.layers import Layer

_WARM_UP_MS = 200
_OLD_WORKSPACE_MB = 1024
_RAW_TYPES = {"fp32": "float32", "fp16": "float16"}
# By default, version 11 does not time the copies to and from the device, as every other backend does.
_HOST_TO_HOST = ("--includeDataTransfers", "--noCudaGraph", "--noSpinWait")
_ONCE = ("--warmUp=0", "--duration=0", "--iterations=1")
_INSPECTING = ("--exportLayerInfo=layers.json", "--profilingVerbosity=detailed", "--dumpRawBindingsToFile")
_BINDING = re.compile(r"(?i)\b(in|out)put binding for (.+) with dimensions ([\dx]*)")
_DYNAMIC_INPUT = re.compile(r"(?:required for input|with dynamic shape): (.+?)(?:, but no| ?Automatically)")


class _ProgramBackend:
    """Builds and runs engines by starting trtexec."""

    device_kind: str

    def _device(self, case: Case) -> tuple[str, str]:
        """The device's name, and the argument that selects it."""
        if self.device_kind == "dla":
            return f"{drivers.CUDA.name(0)} DLA", f"--useDLACore={case.device}"
        return drivers.CUDA.name(int(case.device)), f"--device={case.device}"

    def build(self, job: BuildJob) -> Path:
        name, selector = self._device(job.case)
        return build_engine(
            job,
            partial(_compile, job, selector, dla=self.device_kind == "dla"),
            partial(onnx_build.calibration_for, job),
            partial(_inspect, job, selector, name),
            tool="trtexec",
            version=trtexec_program.find().version,
            device=name,
            dla=self.device_kind == "dla",
        )

    def load(self, built: Path, case: Case) -> TrtexecEngine:
        name, selector = self._device(case)
        facts, version = EngineFacts.read(built), trtexec_program.find().version
        narrows = int(version.partition(".")[0]) < 10
        inputs = [
            Tensor(name, "int32" if narrows and dtype == "int64" else dtype, shape)
            for name, dtype, shape in facts.tensors["inputs"]
        ]
        runtime = {"tensorrt": version, **drivers.CUDA.version()}
        info = facts.info(
            case, inputs=inputs, device_name=name, power_mode=jetson.power_mode(), runtime=runtime
        )
        if version == "7":
            info = replace(
                info, notes=[*info.notes, "trtexec 7.1 profiles the calls that it times, which slows them"]
            )
        shapes = {each.name: each.shape for each in inputs if each.name in facts.tensors.get("dynamic", ())}
        sized = [_shapes_argument(cast("dict[str, list[int]]", shapes))] if shapes else []
        return TrtexecEngine(info, [f"--loadEngine={built / PLAN_FILE}", selector, *sized], facts)


class TrtexecBackend(OnGpu, _ProgramBackend):
    """Backend `trtexec`, on a GPU."""

    def devices(self) -> Sequence[str]:
        trtexec_program.find()
        return drivers.CUDA.devices()


class TrtexecDlaBackend(OnDla, _ProgramBackend):
    """Backend `trtexec-dla`, on a Jetson's DLA core."""

    device_files = Path("/dev")

    def devices(self) -> Sequence[str]:
        trtexec_program.find()
        # trtexec itself refuses a core that TensorRT cannot use.
        if not (cores := sorted({path.name[-1] for path in self.device_files.glob("nvhost*nvdla[0-9]")})):
            raise Unavailable("This machine has no DLA core. It needs a Xavier or Orin module that has one.")
        return cores


def _compile(job: BuildJob, selector: str, request: CompileRequest, *, dla: bool) -> Compiled:
    program, folder = trtexec_program.find(), request.model.parent
    workspace_mb = request.options.workspace_mb
    arguments = [f"--onnx={request.model.name}", f"--saveEngine={request.plan}", selector, "--verbose"]
    arguments += program.known("--skipInference", "--buildOnly")[:1] + program.known("--noTF32")
    arguments += program.known(f"--timingCacheFile={request.timing_cache.name}")
    if program.version == "7":
        arguments += program.known("--explicitBatch")
    if "--memPoolSize" not in program.flags:
        arguments += [f"--workspace={workspace_mb or _OLD_WORKSPACE_MB}"]
    elif workspace_mb:
        arguments += [f"--memPoolSize=workspace:{workspace_mb}"]
    if "--exportLayerInfo" in program.flags:
        arguments += ["--exportLayerInfo=layers.json", "--profilingVerbosity=detailed"]
    if not request.typed:
        if request.precision == "int8":
            arguments.append("--int8")
        if request.precision == "fp16" or dla:
            arguments.append("--fp16")
    if request.calibration:
        # With no scales, trtexec makes some up: the timing would be right, and the accuracy wrong.
        (folder / "scales.cache").write_text(calibration_cache(job, program.version))
        arguments += ["--calib=scales.cache"]
    if dla:
        # Even reformatting the inputs needs the GPU. Layers that fall back are checked after the build.
        arguments += ["--allowGPUFallback", *(program.known("--adjustForDLA") if request.typed else ())]
    log = program.run(arguments, folder)
    exported = folder / "layers.json"
    layers = layers_of(exported.read_text(errors="replace")) if exported.exists() else []
    placement = split_by_device(layers) if layers else queries.placement_of(log)
    if dla and placement is None:
        raise EngineError("trtexec did not say which layers run on the DLA, so it may have used none.")
    return Compiled(layers, *(placement or ([], [])), queries.segments_in(log))


def _inspect(job: BuildJob, selector: str, device: str, plan: Path) -> Inspected:
    """Runs the user's engine once, since trtexec says what an engine takes only as it runs it."""
    program, folder = trtexec_program.find(), plan.parent.parent / "inspected"
    folder.mkdir()
    arguments = [f"--loadEngine={plan}", selector, *_ONCE, *program.known(*_HOST_TO_HOST, *_INSPECTING)]
    shapes = {name: [job.case.batch, *sizes] for name, sizes in job.shapes.items()}
    try:
        log = program.run([*arguments, *([_shapes_argument(shapes)] if shapes else [])], folder)
    except EngineError as error:
        problem = does_not_load(job.model.name, program.version, device)
        raise InputError(
            f"{problem} If it has dynamic shapes, size them with Model(shapes=).\n{error}"
        ) from None
    # trtexec takes 1 for each axis that it is given no size for.
    if unsized := _DYNAMIC_INPUT.findall(log):
        bound = {name: _sizes(sizes) for _, name, sizes in _BINDING.findall(log)}
        shapes |= {name: [job.case.batch, *bound[name][1:]] for name in unsized}
        try:
            log = program.run([*arguments, _shapes_argument(shapes)], folder)
        except EngineError as error:
            raise InputError(
                f"{job.model.name} does not take the shapes {shapes}. Choose batches= and Model(shapes=) "
                f"within its optimisation profile.\n{error}"
            ) from None
    exported = folder / "layers.json"
    layers = layers_of(exported.read_text(errors="replace")) if exported.exists() else []
    dtypes = {_plain(name): dtype for name, text in formats_in(layers) if (dtype := _dtype_in(text))}
    for file in folder.glob("*.raw"):
        name, kind = re.split(r"\.(?:in|out)put\.", file.stem)[0], file.stem.rpartition(".")[2]
        dtypes[_plain(name)] = _RAW_TYPES.get(kind, kind)
    shutil.rmtree(folder)
    tensors: dict[str, list[Any]] = {"inputs": [], "outputs": [], "dynamic": list(shapes)}
    for role, name, sizes in _BINDING.findall(log):
        if _plain(name) not in dtypes:
            raise InputError(
                f"This trtexec does not show the type of {name!r} in {job.model.name}. {DETAILED}"
            )
        tensors[f"{role.lower()}puts"].append([name, dtypes[_plain(name)], _sizes(sizes)])
    if not tensors["outputs"]:
        raise InputError(f"trtexec {program.version} does not list what an engine takes. Give the ONNX file.")
    return Inspected(layers, tensors)


def _sizes(text: str) -> list[int]:
    return [int(size) for size in re.findall(r"\d+", text)]


def _shapes_argument(shapes: Mapping[str, Sequence[int]]) -> str:
    return "--shapes=" + ",".join(f"{name}:{'x'.join(map(str, shape))}" for name, shape in shapes.items())


def _dtype_in(text: str) -> str | None:
    """The numpy type in an inspector's text, such as "Row major linear FP32"."""
    match = re.search(r"fp32|float|fp16|half|u?int\d+|bool", text.lower())
    return match and {"float": "float32", "half": "float16", **_RAW_TYPES}.get(match[0], match[0])


class TrtexecEngine:
    """An engine file that trtexec runs. Each call starts the program, so nothing stays loaded."""

    def __init__(self, info: EngineInfo, arguments: list[str], facts: EngineFacts) -> None:
        self.info = info
        self._program = trtexec_program.find()
        self._arguments = arguments + self._program.known(*_HOST_TO_HOST)
        self._facts = facts
        self._outputs = {name: dtype for name, dtype, _ in facts.tensors["outputs"]}
        self._totals_ms: Counter[str] = Counter()

    @contextmanager
    def _ran(self, inputs: Arrays, *arguments: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            for index, values in enumerate(inputs.values()):
                values.tofile(folder / f"input{index}")
            # Before 8.4, quotes would count as part of a name, and its input would silently be random.
            files = ",".join(f"{name}:input{index}" for index, name in enumerate(inputs))
            self._program.run([*self._arguments, f"--loadInputs={files}", *arguments], folder)
            try:
                yield folder
            except (OSError, ValueError, KeyError) as error:
                raise EngineError(f"trtexec passed, and what it exported cannot be read: {error!r}") from None

    def run(self, inputs: Arrays) -> Arrays:
        import numpy as np

        raw = self._program.known("--dumpRawBindingsToFile")
        with self._ran(inputs, *_ONCE, *(raw or ["--exportOutput=outputs.json"])) as folder:
            if raw:
                found = dict(map(_read_raw, folder.glob("*.output.*.raw")))
            else:
                printed = queries.outputs_of((folder / "outputs.json").read_text(errors="replace"))
                found = {_plain(name): np.reshape(values, shape) for name, (shape, values) in printed.items()}
            return {name: found[_plain(name)].astype(dtype) for name, dtype in self._outputs.items()}

    def time(self, inputs: Arrays, seconds: float, min_calls: int) -> tuple[list[float], float]:
        length = (f"--warmUp={_WARM_UP_MS}", f"--duration={math.ceil(seconds)}", f"--iterations={min_calls}")
        with self._ran(inputs, *length, "--exportTimes=times.json") as folder:
            exports_warm_up = tuple(map(int, self._program.version.split("."))) < (8, 5)
            times = queries.times_of((folder / "times.json").read_text(), _WARM_UP_MS * exports_warm_up)
        self._totals_ms.update(times.totals_ms)
        return times.latencies_ms, times.wall_ms

    def profile(self, inputs: Arrays, calls: int) -> list[Layer]:
        length = (f"--warmUp={_WARM_UP_MS}", "--duration=0", f"--iterations={calls}")
        # Version 7.1 makes its profiler only for --dumpProfile, and crashes without one.
        with self._ran(inputs, *length, "--dumpProfile", "--exportProfile=profile.json") as folder:
            records = json.loads((folder / "profile.json").read_text(errors="replace"), strict=False)
            return self._facts.profile(
                (each["name"], each["averageMs"]) for each in records if "name" in each
            )

    def totals_ms(self) -> dict[str, float]:
        return dict(self._totals_ms)

    def close(self) -> None:
        """Does nothing, because trtexec exits and frees the device after every call."""


def _plain(name: str) -> str:
    """A tensor's name as trtexec writes it in a file name."""
    return re.sub(r"[\W_]", "_", name, flags=re.ASCII)


def _read_raw(path: Path) -> tuple[str, Any]:
    """Reads an output's name and values from a file named like `tensor.output.1.10.fp32.raw`."""
    import numpy as np

    name, _, rest = path.stem.rpartition(".output.")
    *sizes, kind = rest.split(".")
    return _plain(name), np.fromfile(path, _RAW_TYPES.get(kind, kind)).reshape(
        [int(size) for size in sizes if size]
    )
