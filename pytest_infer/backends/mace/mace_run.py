"""Finds mace_run, and runs a converted model with it on an Android device."""

from __future__ import annotations

import math
import os
import re
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_infer.backends.mace import adb
from pytest_infer.backends.protocol import Arrays, Tensor
from pytest_infer.errors import EngineError, InputError, Unavailable
from pytest_infer.importers import logs
from pytest_infer.results.schema import Result

MODEL_FILES = ("model.pb", "model.data")
# Where MACE's CMake and Bazel builds leave it.
_BUILT = (
    "build/cmake-build/{}/install/bin/mace_run",
    "build/{}/install/bin/mace_run",
    "build/*/_tmp/{}/mace_run_static",
)
_CPP_LIBRARY = "lib/libc++_shared.so"
# After printing this, mace_run retries without limit.
_RETRY = r"runtime error, retry"
_SHOWN_LINES = 12


@dataclass(frozen=True)
class MaceTensor:
    """An input or an output, as the deployment declares it."""

    name: str
    shape: Sequence[int]
    type: str
    format: str

    @property
    def tensor(self) -> Tensor:
        """The tensor as mace_run's files hold it, which is float32 for every type except int32."""
        return Tensor(self.name, "int32" if self.type == "int32" else "float32", self.shape)


def file_name(tensor: str) -> str:
    return re.sub(rb"[^A-Za-z0-9]", b"_", tensor.encode(errors="replace")).decode()


def checkout() -> Path:
    named = os.environ.get("MACE_ROOT")
    if named and Path(named, "tools/python/convert.py").is_file():
        return Path(named).absolute()
    problem = f"MACE_ROOT={named} has no tools/python/convert.py" if named else "MACE_ROOT is not set"
    raise Unavailable(f"{problem}. Set it to a checkout of MACE 1.1 or later.")


def _find(properties: Mapping[str, str], wanted_abis: Sequence[str]) -> Path:
    if named := os.environ.get("MACE_RUN"):
        if not Path(named).is_file():
            raise Unavailable(
                f"There is no file at MACE_RUN={named}. Set it to mace_run, built for the device."
            )
        return Path(named)
    offered = (properties.get("ro.product.cpu.abilist") or properties.get("ro.product.cpu.abi", "")).split(
        ","
    )
    abis = [abi for abi in offered if abi in wanted_abis or not wanted_abis]
    if not abis:
        raise InputError(
            f"The deployment's target_abis are {', '.join(wanted_abis)}, and the device runs "
            f"{', '.join(offered)}. Add one of those."
        )
    for pattern in (pattern.format(abi) for abi in abis for pattern in _BUILT):
        if found := sorted(checkout().glob(pattern)):
            return found[0]
    raise Unavailable(
        f"{checkout()} has no mace_run for {' or '.join(abis)}. Build it there with "
        f"`RUNTIME=GPU QUANTIZE=ON tools/cmake/cmake-build-{abis[0]}.sh`, or set MACE_RUN to its path."
    )


class MaceRun:
    """mace_run and a converted model, pushed to a device. Each call is a run of the program."""

    def __init__(
        self,
        serial: str,
        converted: Path,
        inputs: Sequence[MaceTensor],
        outputs: Sequence[MaceTensor],
        abis: Sequence[str],
        flags: Mapping[str, object] = {},
        environment: Mapping[str, str] = {},
    ) -> None:
        self.properties = adb.properties(serial)
        program = _find(self.properties, abis)
        self._serial = serial
        # mace_run finds input files by the first name as a prefix, so the longest name goes first.
        self._inputs = sorted(inputs, key=lambda port: -len(file_name(port.name)))
        self._outputs = {f"out_{file_name(port.name)}": port for port in outputs}
        flags = {
            "model_name": "model",
            "model_file": MODEL_FILES[0],
            "model_data_file": MODEL_FILES[1],
            **flags,
        }
        self._command = [f"./{program.name}", "--input_file=in", "--output_file=out"]
        self._command += [f"--{name}={value}" for name, value in flags.items()]
        for side, ports in (("input", self._inputs), ("output", outputs)):
            self._command += [
                f"--{side}_node={','.join(port.name for port in ports)}",
                f"--{side}_shape={':'.join(','.join(map(str, port.shape)) for port in ports)}",
                f"--{side}_data_type={','.join(port.type for port in ports)}",
                f"--{side}_data_format={','.join(port.format for port in ports)}",
            ]
        self._folder = adb.Folder(serial)
        paths = ("LD_LIBRARY_PATH", "ADSP_LIBRARY_PATH", "MACE_INTERNAL_STORAGE_PATH")
        self._environment = {**dict.fromkeys(paths, self._folder.path), **environment}
        try:
            # MACE's CMake build links against the NDK's shared C++ library, and installs that in lib.
            libraries = {
                each.name: each
                for each in (*program.parent.parent.glob(_CPP_LIBRARY), *program.parent.glob("*.so"))
            }
            self._folder.push([program, *libraries.values(), *(converted / name for name in MODEL_FILES)])
        except BaseException:
            self.close()
            raise

    def run(self, inputs: Arrays, rounds: int, *flags: str) -> tuple[Result, str]:
        """Runs the model `rounds` times, and returns the parsed result and the log."""
        self._send([("in_{}", inputs)])
        log = self._start(f"--round={rounds}", *flags)
        # mace_run exits with 0 after most failures, so only its timings show that it ran.
        result = logs.parse(log, "mace")[-1]
        if result.outcome == "failed" or "mean_ms" not in result.metrics:
            raise self._failure(result.message or _end_of(log))
        return result, log

    def outputs(self) -> Arrays:
        """The outputs of the last run."""
        import numpy as np

        arrays = {}
        with tempfile.TemporaryDirectory() as scratch:
            self._folder.pull(self._outputs, Path(scratch))
            for file, port in self._outputs.items():
                values = np.fromfile(Path(scratch, file), port.tensor.dtype)
                if values.size != math.prod(port.shape):
                    raise EngineError(
                        f"mace_run wrote {values.size} values for output {port.name!r} of shape "
                        f"{list(port.shape)}. Check that {self._serial} has free space."
                    )
                arrays[port.name] = values.reshape(port.shape)
        return arrays

    def ranges(self, batches: Iterable[Arrays]) -> dict[str, tuple[float, float]]:
        """The least and the greatest value of each tensor of a float model."""
        # These go in a subfolder, because another file's name could start with an input's name.
        named = [(f"calibration/{{}}.{number}", batch) for number, batch in enumerate(batches)]
        self._send([("in_{}", named[0][1]), *named])
        log = self._start("--input_dir=calibration", "--output_dir=", MACE_LOG_TENSOR_RANGE="1")
        seen: dict[str, list[tuple[float, float]]] = {}
        for name, low, high in re.findall(r"Tensor range @@(.+)@@([^,\s]+),(\S+)", log):
            seen.setdefault(name, []).append((float(low), float(high)))
        if (
            not seen
            or re.search(r"^F ", log, re.M)
            or any(len(pairs) < len(named) for pairs in seen.values())
        ):
            raise self._failure(_end_of(log))
        return {name: (min(p[0] for p in pairs), max(p[1] for p in pairs)) for name, pairs in seen.items()}

    def close(self) -> None:
        self._folder.close()

    def _send(self, batches: Iterable[tuple[str, Arrays]]) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            for pattern, batch in batches:
                for port in self._inputs:
                    file = Path(scratch, pattern.format(file_name(port.name)))
                    file.parent.mkdir(exist_ok=True)
                    batch[port.name].astype(port.tensor.dtype, copy=False).tofile(file)
            self._folder.push(Path(scratch).iterdir())

    def _start(self, *flags: str, **environment: str) -> str:
        log = self._folder.run(
            [*self._command, *flags], self._environment | environment, stale=list(self._outputs), fatal=_RETRY
        )
        if re.search(_RETRY, log):
            raise EngineError(
                f"mace_run was stopped on {self._serial}, since it retries for ever:\n{_end_of(log)}"
            )
        return log

    def _failure(self, words: str) -> EngineError:
        return EngineError(f"mace_run gave no result on {self._serial}.\n{words}")


def _end_of(log: str) -> str:
    lines = [f"  {line}" for line in log.splitlines() if line.strip() and " pc 0x" not in line]
    return "\n".join(lines[-_SHOWN_LINES:]) or "  It printed nothing."
