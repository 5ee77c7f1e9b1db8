"""A PyTorch module that is loaded on an NVIDIA GPU."""

from __future__ import annotations

import gc
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from pytest_infer.backends import drivers, jetson
from pytest_infer.backends.protocol import Case
from pytest_infer.backends.torch.engine import TorchEngine
from pytest_infer.backends.torch.network import Tensors, named_outputs
from pytest_infer.errors import Unsupported


class CudaEngine(TorchEngine):
    """As on the other GPU backends, a call goes from inputs on the host to outputs on the host."""

    def __init__(self, built: Path, case: Case, compiler: Mapping[str, Any] | None) -> None:
        index = int(case.device)
        torch.cuda.init()
        # The user's code may say "cuda", which must mean the leased GPU.
        torch.cuda.set_device(index)
        if case.precision == "bf16" and not torch.cuda.is_bf16_supported(including_emulation=False):
            raise Unsupported(f"{torch.cuda.get_device_name(index)} has no bf16.")
        torch.cuda.reset_peak_memory_stats(index)
        super().__init__(built, case, compiler, f"cuda:{index}")
        elsewhere = {each.device for each in self._network.module.parameters()} - {self._device}
        uses_tf32 = "tf32" in (
            torch.backends.cuda.matmul.fp32_precision,
            torch.backends.cudnn.conv.fp32_precision,
        )
        versions = {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
        self.info = replace(
            self.info,
            device=str(elsewhere.pop()) if elsewhere else case.device,
            precision="tf32" if uses_tf32 and self.info.precision == "fp32" else self.info.precision,
            device_name=torch.cuda.get_device_name(index),
            power_mode=jetson.power_mode(),
            runtime={**self.info.runtime, **versions, **drivers.CUDA.version()},
        )

    def peak_device_mb(self) -> float:
        return int(torch.cuda.max_memory_allocated(self._device)) / 1e6

    def close(self) -> None:
        super().close()
        # An idle process must not hold memory that the GPU's next test needs.
        gc.collect()
        torch.cuda.empty_cache()

    def _call_on(self, tensors: Tensors) -> Callable[[], object]:
        network, forward, device = self._network, self._forward, self._device
        matched = network.matched(list(tensors))
        inference_mode = torch.inference_mode()

        def call() -> object:
            with inference_mode:
                args, kwargs = network.arguments(
                    {name: tensors[name].to(device) for name in matched}, matched
                )
                outputs = {name: each.cpu() for name, each in named_outputs(forward(*args, **kwargs)).items()}
            # The copies wait only for the current stream, and the model may have used others.
            torch.cuda.synchronize(device)
            return outputs

        return call
