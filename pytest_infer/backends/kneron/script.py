"""Drives Kneron's `ktc`. The toolchain's own interpreter runs it as a file, and that may be Python 3.7.

It reads a request as a line of JSON, and answers with another. Arrays are `.npy` files beside this script.
"""

from __future__ import annotations

import importlib
import importlib.util
import json
import os
import shutil
import traceback
from pathlib import Path
from typing import Any

_HERE = Path(__file__).resolve().parent
_MODEL_ID, _MODEL_VERSION = 32769, "0001"


def probe() -> dict[str, Any]:
    """Finds the toolchain without importing it, which takes many seconds."""
    spec = importlib.util.find_spec("ktc")
    if spec is None:
        raise ImportError("No module named 'ktc'")
    folders = [*Path(spec.origin or "").parents, Path("/workspace")]
    files = [folder / "version.txt" for folder in folders if (folder / "version.txt").is_file()]
    return {"version": files[0].read_text(errors="replace") if files else ""}


def optimise(source: str, target: str) -> None:
    ktc, onnx = importlib.import_module("ktc"), importlib.import_module("onnx")
    model = onnx.load(str(_HERE / source))
    if importlib.util.find_spec("kneronnxopt"):
        model = importlib.import_module("kneronnxopt").optimize(model)
    else:
        # Cutting the tail would change what the outputs mean.
        model = ktc.onnx_optimizer.onnx2onnx_flow(model, eliminate_tail=False)
    onnx.save(model, str(_HERE / target))


def evaluate(model: str, platform: str, arguments: dict[str, Any]) -> str:
    return str(_config(model, platform).evaluate(output_dir=_folder("evaluation"), **arguments))


def quantise(
    model: str, platform: str, samples: dict[str, list[str]], arguments: dict[str, Any]
) -> dict[str, Any]:
    config = _config(model, platform)
    arrays = {name: [_load(file) for file in files] for name, files in samples.items()}
    bie = _keep(config.analysis(arrays, output_dir=_folder("analysis"), **arguments))
    report = _HERE / "analysis" / "model_fx_report.json"
    stated = json.loads(report.read_text()) if report.is_file() else {}
    nef = _keep(importlib.import_module("ktc").compile([config], output_dir=_folder("compilation")))
    return {"bie": bie, "nef": nef, "precision": stated.get(f"kdp{platform}/datapath bitwidth")}


def simulate(kind: str, model: str, platform: str, inputs: dict[str, str]) -> list[str]:
    import numpy as np

    outputs = importlib.import_module("ktc").kneron_inference(
        [_load(file) for file in inputs.values()],
        input_names=list(inputs),
        platform=int(platform),
        **{f"{kind}_file": str(_HERE / model)},
    )
    files = [f"output{index}.npy" for index in range(len(outputs))]
    for index, file in enumerate(files):
        np.save(str(_HERE / file), outputs[index], allow_pickle=False)
    return files


def _config(model: str, platform: str) -> Any:
    loaded = importlib.import_module("onnx").load(str(_HERE / model))
    return importlib.import_module("ktc").ModelConfig(_MODEL_ID, _MODEL_VERSION, platform, onnx_model=loaded)


def _folder(name: str) -> str:
    """Makes a private output folder, because all users of the toolchain share its default one."""
    (_HERE / name).mkdir()
    return str(_HERE / name)


def _keep(path: object) -> str:
    """Copies an output file out of its folder, which the next step may clear."""
    if not isinstance(path, (str, Path)) or not Path(path).is_file():  # noqa: UP038, RUF100 - Python 3.7
        raise RuntimeError(f"it wrote no file, and returned {path!r}")
    shutil.copyfile(path, _HERE / Path(path).name)
    return Path(path).name


def _load(file: str) -> Any:
    import numpy as np

    return np.load(str(_HERE / file), allow_pickle=False)


def main() -> None:
    # The toolchain and its programs print freely, so requests and answers move to private descriptors.
    requests, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    steps: dict[str, Any] = {step.__name__: step for step in (probe, optimise, evaluate, quantise, simulate)}
    for line in requests:
        request = json.loads(line)
        try:
            answer = {"value": steps[request.pop("step")](**request)}
        except (Exception, SystemExit) as error:
            answer = {"error": "".join(traceback.format_exception_only(type(error), error)).strip()}
        print("\npytest-infer " + json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
