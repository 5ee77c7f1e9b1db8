"""A PyTorch module that is loaded on the CPU."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pytest_infer import settings
from pytest_infer.backends.protocol import Arrays, Case, EngineInfo
from pytest_infer.backends.torch.compiled import CompiledModule
from pytest_infer.backends.torch.language_model import LanguageModel
from pytest_infer.backends.torch.network import Tensors, named_outputs, open_network
from pytest_infer.backends.torch.profile import profile_modules
from pytest_infer.errors import EngineError, InputError
from pytest_infer.models.pretrained import task_of
from pytest_infer.results.layers import Layer

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_PRECISIONS = {dtype: name for name, dtype in _DTYPES.items()}
_PARTLY_EAGER = "compile.fullgraph is off, so whatever torch.compile cannot trace runs in eager mode"


class TorchEngine:
    """Calls a module in inference mode. `compiler` holds the arguments of torch.compile, if it is used."""

    def __init__(
        self, built: Path, case: Case, compiler: Mapping[str, Any] | None, device: str = "cpu"
    ) -> None:
        self._device, self._dtype = torch.device(device), _DTYPES[case.precision]
        torch.set_num_threads(case.threads)
        generates = built.is_dir() and task_of(built) is None
        self._language = LanguageModel(built, self._device, self._dtype) if generates else None
        self._network = self._language or open_network(built, self._device, self._dtype)
        # Generating calls the module itself, and so must not pass for the compiled one.
        self.text_generator = self._language if compiler is None else None
        # The user's code has run by now, and may have chosen otherwise.
        torch.set_num_threads(case.threads)
        _forbid_tf32()
        module, self._batch = self._network.module, case.batch
        if not settings.switch(case.options.get("random", False)):
            _require_evaluation_mode(module)
        self._compiled = compiler is not None
        self._forward: Callable[..., Any] = module if compiler is None else CompiledModule(module, compiler)
        self.info = EngineInfo(
            device=case.device,
            precision=_precision_of(module) or case.precision,
            inputs=self._network.inputs,
            runtime={"torch": str(torch.__version__)}
            | ({"transformers": version("transformers")} if built.is_dir() else {}),
            takes_text=self._language is not None,
            notes=[_PARTLY_EAGER] if compiler and not compiler["fullgraph"] else [],
        )

    def run(self, inputs: Arrays) -> Arrays:
        tokens = self._tokens_of(inputs)
        outputs = named_outputs(self._call_on(as_tensors(tokens or inputs, self._dtype))())
        for name, tensor in outputs.items():
            if _PRECISIONS.get(tensor.dtype, "fp32") not in ("fp32", self.info.precision):
                raise EngineError(
                    f"The case is {self.info.precision}, and the model computed its output {name!r} in "
                    f"{_PRECISIONS[tensor.dtype]}. Take the cast or autocast out of it, and set precisions=."
                )
        arrays = {
            name: (tensor.float() if tensor.dtype in _PRECISIONS else tensor).numpy(force=True)
            for name, tensor in outputs.items()
        }
        # Scores need to know the tokens, and which of them are padding.
        return _by_image(arrays, self._batch) | (tokens or {})

    def bind(self, inputs: Arrays) -> Callable[[], object]:
        given = self._tokens_of(inputs) or inputs
        tensors = as_tensors(given, self._dtype)

        def changed_inputs() -> bool:
            return not all(map(torch.equal, tensors.values(), as_tensors(given, self._dtype).values()))

        call = self._call_on(tensors)
        vars(call)["changed_inputs"] = changed_inputs
        return call

    def profile(self, inputs: Arrays, calls: int) -> Sequence[Layer]:
        """Compiling fuses the modules, so this is always a profile of eager mode."""
        inputs = self._tokens_of(inputs) or inputs
        tensors = {name: each.to(self._device) for name, each in as_tensors(inputs, self._dtype).items()}
        with torch.inference_mode():
            return profile_modules(self._network, tensors, calls, self._device)

    def close(self) -> None:
        del self._forward, self._network, self._language, self.text_generator

    def _tokens_of(self, inputs: Arrays) -> Arrays | None:
        return self._language.tokenised(inputs) if self._language else None

    def _call_on(self, tensors: Tensors) -> Callable[[], object]:
        (args, kwargs), forward = self._network.arguments(tensors), self._forward
        inference_mode = torch.inference_mode()

        def call() -> object:
            with inference_mode:
                return forward(*args, **kwargs)

        return call


def as_tensors(inputs: Arrays, dtype: torch.dtype) -> Tensors:
    """Copies of the arrays, with the floats in `dtype`."""
    tensors = {}
    for name, values in inputs.items():
        if values.dtype.kind not in "biufc":
            raise InputError(
                f"Input {name!r} is {values.dtype}, and PyTorch takes numbers. Convert it in preprocess=."
            )
        # PyTorch's own allocator aligns the copy, as it does a user's tensors.
        tensor = torch.tensor(np.asarray(values, order="C"))
        tensors[name] = tensor.to(dtype) if tensor.is_floating_point() else tensor
    return tensors


def _forbid_tf32() -> None:
    """cuDNN computes fp32 convolutions in TF32 by default, and a CPU can be told to use bf16."""
    torch.backends.fp32_precision = "ieee"
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    # Each library and each kind of operator has a setting of its own, which beats those above.
    cudnn, mkldnn = torch.backends.cudnn, torch.backends.mkldnn
    for each in (cudnn, cudnn.conv, cudnn.rnn, mkldnn, mkldnn.conv, mkldnn.rnn, mkldnn.matmul):
        each.fp32_precision = "ieee"


def _require_evaluation_mode(module: torch.nn.Module) -> None:
    """A layer that normalises by its batch repeats its answers, so only its flag shows that it trains."""
    layers = torch.nn.modules
    kinds = (layers.batchnorm._BatchNorm, layers.dropout._DropoutNd)
    if name := next(
        (name for name, each in module.named_modules() if isinstance(each, kinds) and each.training), ""
    ):
        raise InputError(
            f"Layer {name!r} is still training after eval(), so its answers depend on chance or the batch. "
            'Fix the module\'s train(). If that is by design, give it options={"random": True}.'
        )


def _by_image(arrays: Arrays, batch: int) -> Arrays:
    """Turns a list of one dict for each image into outputs with a row for each, named as at batch 1."""
    keys = [name.removeprefix("output_0.") for name in arrays if name.startswith("output_0.")]
    names = {key: [f"output_{image}.{key}" for image in range(batch)] for key in keys if not key.isdecimal()}
    if batch == 1 or {name for each in names.values() for name in each} != arrays.keys():
        return arrays
    # A list of one dict for each scale has whole batches in it, and a detector's has a row for each box.
    if not any("box" in key for key in keys) or any(
        each.ndim > 2 for n, each in arrays.items() if "box" in n
    ):
        return arrays
    return {each[0]: np.fromiter(map(arrays.get, each), object, batch) for each in names.values()}


def _precision_of(module: torch.nn.Module) -> str | None:
    """The precision that holds most of the weights. It is None for a module that has none."""
    if any(".quantized" in type(each).__module__ for each in module.modules()):
        return "int8"
    counts: dict[str, int] = {}
    for weight in module.parameters():
        if weight.is_floating_point() and not torch.nn.parameter.is_lazy(weight):
            name = _PRECISIONS.get(weight.dtype, str(weight.dtype))
            counts[name] = counts.get(name, 0) + weight.numel()
    return max(counts, key=counts.__getitem__, default=None)
