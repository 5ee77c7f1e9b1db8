"""Backends `trtexec` and `trtexec-dla`: TensorRT through its own program, which needs no bindings."""

from __future__ import annotations

import json
import math
import re
import struct
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pytest_infer.backends import drivers, jetson
from pytest_infer.backends.host_steps import on_host
from pytest_infer.backends.onnxruntime import build as onnx_build
from pytest_infer.backends.onnxruntime.engine import CPU_PROVIDER, SessionSettings, open_session
from pytest_infer.backends.protocol import Arrays, BuildJob, Case, EngineInfo, Tensor
from pytest_infer.backends.tensorrt import trtexec_program
from pytest_infer.backends.tensorrt.build import Compiled, CompileRequest, build_engine
from pytest_infer.backends.tensorrt.options import OnDla, OnGpu
from pytest_infer.backends.tensorrt.placement import PLAN_FILE, EngineFacts, layers_of, split_by_device
from pytest_infer.errors import EngineError, Unavailable
from pytest_infer.importers.trtexec import queries
from pytest_infer.results.layers import Layer

_WARM_UP_MS = 200
_OLD_WORKSPACE_MB = 1024
_RAW_TYPES = {"fp32": "float32", "fp16": "float16"}
# By default, version 11 does not time the copies to and from the device, as every other backend does.
_HOST_TO_HOST = ("--includeDataTransfers", "--noCudaGraph", "--noSpinWait")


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
        return TrtexecEngine(info, [f"--loadEngine={built / PLAN_FILE}", selector], facts)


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
        (folder / "scales.cache").write_text(_scales(job, program.version))
        arguments += ["--calib=scales.cache"]
    if dla:
        # Even reformatting the inputs needs the GPU. Layers that fall back are checked after the build.
        arguments.append("--allowGPUFallback")
    log = program.run(arguments, folder)
    exported = folder / "layers.json"
    layers = layers_of(exported.read_text(errors="replace")) if exported.exists() else []
    placement = split_by_device(layers) if layers else queries.placement_of(log)
    if dla and placement is None:
        raise EngineError("trtexec did not say which layers run on the DLA, so it may have used none.")
    return Compiled(layers, *(placement or ([], [])))


@on_host
def _scales(job: BuildJob, version: str) -> str:
    """A calibration cache from each tensor's largest magnitude, measured on the CPU."""
    from pytest_infer.models.onnx import probes as onnx_probes

    with tempfile.TemporaryDirectory() as folder:
        probes = onnx_probes.write_probed(job.model, Path(folder, "probed.onnx"), round_to_fp16=False)
        session = open_session(Path(folder, "probed.onnx"), CPU_PROVIDER, 1, SessionSettings())
    peaks = [0.0] * len(probes)
    for batch in onnx_build.calibration_for(job).batches():
        peaks = [
            max(peak, float(now)) for peak, now in zip(peaks, session.run(list(probes), batch), strict=True)
        ]
    major, minor, patch = [*map(int, version.split(".")), 1, 0][:3]
    number = f"{major}{minor}{patch:02}" if major < 10 else f"{major}{minor:02}{patch:02}"
    lines = [
        f"{tensor}: {struct.pack('>f', (peak or 1.0) / 127).hex()}\n"
        for (tensor, _), peak in zip(probes.values(), peaks, strict=True)
    ]
    return f"TRT-{number}-EntropyCalibration2\n" + "".join(lines)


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
        once = ("--warmUp=0", "--duration=0", "--iterations=1")
        with self._ran(inputs, *once, *(raw or ["--exportOutput=outputs.json"])) as folder:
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
