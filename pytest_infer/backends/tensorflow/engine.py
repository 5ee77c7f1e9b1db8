"""A TensorFlow session on one SavedModel, and the Engine around it.

A session, as in TensorFlow Serving, takes its threads and precision for itself alone, tells where each
operator ran, and frees the model when it closes. An eager function does none of these.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from pytest_infer import settings
from pytest_infer.backends.options import Parsers, parse_options
from pytest_infer.backends.protocol import Arrays, Case, EngineInfo
from pytest_infer.backends.tensorflow.graph import PlacedNode, SavedModel, operators_of
from pytest_infer.errors import EngineError
from pytest_infer.extras import import_optional

if TYPE_CHECKING:
    from numpy.typing import NDArray

_PARSERS: Parsers = {
    "signature": str,
    "workspace_mb": settings.count,
    "min_segment_size": settings.count,
}
_ENVIRONMENT = {
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
    # Otherwise a process's first session fixes the number of threads for all later ones.
    "TF_OVERRIDE_GLOBAL_THREADPOOL": "1",
    # Otherwise the first engine takes all of a GPU's memory, and a paired check needs two.
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    "TF_TRT_ALLOW_ENGINE_NATIVE_SEGMENT_EXECUTION": "false",
}
# These variables lower the precision in a way that the graph does not show.
_UNSET = (
    "TF_SET_ONEDNN_FPMATH_MODE",
    "ONEDNN_DEFAULT_FPMATH_MODE",
    "DNNL_DEFAULT_FPMATH_MODE",
    "TF_ENABLE_AUTO_MIXED_PRECISION",
)
_LOAD_ADVICE = {
    "Op type not registered": "If a library provides that operator, import it in a .py model.",
    "checkpoint|RestoreV2": "Its folder variables is missing or damaged. Copy the whole SavedModel again; "
    "if it is kept in Git LFS, run `git lfs pull`.",
}
_TRIAL_SIZES = (64, 224, 1)
_CALLERS_THREAD = -1


@dataclass(frozen=True)
class TfOptions:
    """The options of all three TensorFlow backends. They are shared, so that one marker can serve all."""

    signature: str | None = None
    workspace_mb: int | None = None
    min_segment_size: int | None = None

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> TfOptions:
        return cls(**parse_options(options, _PARSERS, "This backend"))


def import_runtime() -> Any:
    os.environ.update(_ENVIRONMENT)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")
    for name in _UNSET:
        os.environ.pop(name, None)
    tf = import_optional("tensorflow", "TensorFlow", extra="tensorflow")
    tf.get_logger().setLevel("ERROR")
    # By default a recent GPU computes fp32 with a 10-bit mantissa.
    tf.config.experimental.enable_tensor_float_32_execution(False)
    return tf


class TfEngine:
    """A SavedModel in a session. `rewriter` names the optimiser's pass that lowers the precision."""

    info: EngineInfo

    def __init__(self, model: SavedModel, case: Case, *, on_gpu: bool, rewriter: str | None = None) -> None:
        tf = import_runtime()
        self._inputs, self._feeds, self._fetches = model.inputs, model.feeds, dict(model.fetches)
        config = tf.compat.v1.ConfigProto(
            allow_soft_placement=True,
            intra_op_parallelism_threads=case.threads,
            inter_op_parallelism_threads=_CALLERS_THREAD,
            device_count={} if on_gpu else {"GPU": 0},
        )
        if rewriter:
            rewrites = config.graph_options.rewrite_options
            setattr(rewrites, rewriter, rewrites.ON)
            rewrites.min_graph_nodes = -1
        graph = tf.Graph()
        self._session = tf.compat.v1.Session(graph=graph, config=config)
        try:
            with graph.device(f"/GPU:{case.device}" if on_gpu else "/CPU:0"):
                tf.compat.v1.saved_model.load(
                    self._session, model.tags, str(model.folder), clear_devices=True
                )
        except Exception as error:  # TensorFlow's exceptions have no narrower base class.
            self._session.close()
            cause = _cause(error)
            advice = next((advice for sign, advice in _LOAD_ADVICE.items() if re.search(sign, cause)), "")
            raise EngineError(
                f"TensorFlow {tf.__version__} cannot load {model.folder}: {cause}\n{advice}".strip()
            ) from error

    def trial(self, batch: int) -> Sequence[PlacedNode]:
        """Calls the model on zeros, and returns the operators that ran. TensorFlow reports them only then."""
        import numpy as np

        v1 = import_runtime().compat.v1
        asked, record = v1.RunOptions(output_partition_graphs=True), v1.RunMetadata()
        for size in _TRIAL_SIZES:
            zeros = {}
            for tensor in self._inputs:
                shape = [None] if tensor.shape is None else tensor.shape
                sizes = [n if isinstance(n, int) else size if axis else batch for axis, n in enumerate(shape)]
                zeros[tensor.name] = np.full(sizes, b"" if tensor.dtype == "object" else 0, tensor.dtype)
            try:
                self._session.run(self._fetches, self._fed(zeros), options=asked, run_metadata=record)
            except Exception as error:
                cause = _cause(error)
            else:
                parts = record.partition_graphs
                return [each for part in parts for each in operators_of(part.node, part.library)]
        self.close()
        raise EngineError(
            f"The model failed a call on zeros, which would have shown its device and precision: {cause}\n"
            "If it cannot take zeros or any size, export it with numeric inputs whose only dynamic axis is "
            "the batch, or wrap it in a .py model."
        )

    def bind(self, inputs: Arrays) -> Callable[[], object]:
        return partial(self._session.run, list(self._fetches.values()), self._fed(inputs))

    def run(self, inputs: Arrays) -> Arrays:
        try:
            outputs = self._session.run(self._fetches, self._fed(inputs))
        except Exception as error:
            raise EngineError(f"TensorFlow failed: {_cause(error)}") from error
        return {name: _as_array(value) for name, value in outputs.items()}

    def close(self) -> None:
        if self._session:
            self._session.close()
        self._session = None

    def _fed(self, inputs: Arrays) -> Arrays:
        return {tensor: inputs[name] for name, tensor in self._feeds.items()}


def _cause(error: Exception) -> str:
    """The message, without the stack of the code that loaded the graph."""
    message = str(error).partition("Original stack trace")[0]
    return "\n".join(line for line in message.splitlines() if line.strip() and "  File " not in line)


def _as_array(value: Any) -> NDArray[Any]:
    import numpy as np

    array: NDArray[Any] = np.asarray(value, object if isinstance(value, bytes) else None)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array
