"""Derives fp16 and int8 from an fp32 LiteRT model. Inputs and outputs stay float by default."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from importlib import import_module
from typing import Any

from pytest_infer.backends.litert.model import IDENTIFIER, Subgraph, import_schema
from pytest_infer.backends.protocol import Arrays
from pytest_infer.errors import EngineError

_LARGEST_FP16 = 65504
_FP16_DEQUANTISE_VERSION = 3


def packed(model: Any) -> bytes:
    builder = import_module("flatbuffers").Builder(1024)
    builder.Finish(model.Pack(builder), file_identifier=IDENTIFIER)
    return bytes(builder.Output())


def _unpacked(content: bytes) -> Any:
    import numpy as np

    schema = import_schema()
    model = schema.ModelT.InitFromObj(schema.Model.GetRootAs(content, 0))
    for buffer in model.buffers:
        # Some converters put the weights after the flatbuffer, where packing would lose them.
        if buffer.offset > 1:
            buffer.data = np.frombuffer(content, np.uint8, buffer.size, buffer.offset)
            buffer.offset = buffer.size = 0
    return model


def with_one_signature(content: bytes, subgraph: Subgraph) -> bytes:
    """The model without its other signatures, whose tensors no calibration would reach."""
    if import_schema().Model.GetRootAs(content, 0).SignatureDefsLength() < 2:
        return content
    model = _unpacked(content)
    others = {each.subgraphIndex for each in model.signatureDefs} - {subgraph.index}
    model.signatureDefs = [each for each in model.signatureDefs if each.subgraphIndex == subgraph.index]
    kept = [subgraph.index, *sorted(set(range(len(model.subgraphs))) - others - {subgraph.index})]
    model.subgraphs = [model.subgraphs[index] for index in kept]
    # A signature, a loop and a branch each name their subgraphs by position.
    options = [operator.builtinOptions for graph in model.subgraphs for operator in graph.operators or ()]
    for table in filter(None, [*model.signatureDefs, *options]):
        for name in [name for name in vars(table) if name.lower().endswith("subgraphindex")]:
            setattr(table, name, kept.index(getattr(table, name)))
    used = {tensor.buffer for graph in model.subgraphs for tensor in graph.tensors or ()}
    used |= {each.buffer for each in model.metadata or ()}
    for index in set(range(len(model.buffers))) - used:
        model.buffers[index].data = None
    return packed(model)


def to_fp16(content: bytes) -> bytes:
    """Stores each weight in fp16, with an operator that widens it to fp32, as LiteRT's converter does."""
    import numpy as np

    schema, model = import_schema(), _unpacked(content)
    code = schema.OperatorCodeT()
    code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.DEQUANTIZE
    code.version = _FP16_DEQUANTISE_VERSION
    model.operatorCodes.append(code)
    halved: dict[int, int] = {}
    for graph in model.subgraphs:
        widening = []
        for index, tensor in enumerate(list(graph.tensors)):
            data = model.buffers[tensor.buffer].data
            if tensor.type != schema.TensorType.FLOAT32 or tensor.sparsity or data is None or not len(data):
                continue
            values = np.frombuffer(data, np.float32)
            if np.abs(values).max() > _LARGEST_FP16:  # It would overflow, as an attention mask's fill does.
                continue
            if tensor.buffer not in halved:
                halved[tensor.buffer] = len(model.buffers)
                model.buffers.append(schema.BufferT())
                model.buffers[-1].data = values.astype(np.float16).view(np.uint8)
            narrow = copy.copy(tensor)
            narrow.type, narrow.buffer, tensor.buffer = schema.TensorType.FLOAT16, halved[tensor.buffer], 0
            operator = schema.OperatorT()
            operator.opcodeIndex = len(model.operatorCodes) - 1
            operator.inputs, operator.outputs = [len(graph.tensors)], [index]
            graph.tensors.append(narrow)
            widening.append(operator)
        graph.operators = widening + (graph.operators or [])
    for unused in halved.keys() - {tensor.buffer for graph in model.subgraphs for tensor in graph.tensors}:
        model.buffers[unused].data = None
    return packed(model)


def to_int8(
    content: bytes, subgraph: Subgraph, batches: Iterable[Arrays], *, integer_io: bool = False
) -> bytes:
    """Quantises with LiteRT's own calibrator. An operator that has no int8 kernel stays float."""
    import numpy as np

    signature = [subgraph.signature] if subgraph.signature else []
    float32, int8, int32 = (np.dtype(name).num for name in ("float32", "int8", "int32"))
    try:
        tools = import_module("ai_edge_litert._pywrap_tensorflow_lite_calibration_wrapper")
        # The calibrator does not copy the model, so a variable must keep it alive.
        content = tools.AddIntermediateTensors(with_one_signature(content, subgraph))
        calibrator = tools.CalibrationWrapper(content, [], [])
        for batch in batches:
            arrays = [batch[port.name] for port in subgraph.inputs]
            calibrator.Prepare([list(values.shape) for values in arrays], *signature)
            calibrator.FeedTensor(arrays, *signature)
        ends = int8 if integer_io else float32
        # The last two arguments are False to keep a scale for each channel.
        return bytes(calibrator.QuantizeModel(ends, ends, True, int8, int32, False, False))
    except (ImportError, RuntimeError, TypeError, ValueError) as error:
        raise EngineError(
            f"LiteRT cannot quantise the model: {error}\nQuantise it when you convert it, and give that "
            'file with Model(variants={"int8": ...}).'
        ) from error
