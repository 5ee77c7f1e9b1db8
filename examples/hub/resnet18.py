"""Writes timm's ResNet-18 as ONNX. It stands in for your own export, and spares the example PyTorch."""

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file

REPO, COMMIT = "timm/resnet18.a1_in1k", "491b427b45c94c7fb0e78b5474cc919aff584bbf"


def export(path):
    trained = load_file(hf_hub_download(REPO, "model.safetensors", revision=COMMIT))
    nodes, weights = [], {name: trained[name] for name in ("fc.weight", "fc.bias")}

    def layer(operator, name, *inputs, **attributes):
        nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def convolution(name, norm, source, stride=1):
        # The batch norm is folded in, or it would stay in float between the int8 layers.
        gain = trained[f"{norm}.weight"] / np.sqrt(trained[f"{norm}.running_var"] + 1e-5)
        weights[f"{name}.weight"] = kernel = trained[f"{name}.weight"] * gain.reshape(-1, 1, 1, 1)
        weights[f"{name}.bias"] = trained[f"{norm}.bias"] - gain * trained[f"{norm}.running_mean"]
        geometry = {"strides": [stride, stride], "pads": [kernel.shape[-1] // 2] * 4}
        return layer("Conv", name, source, f"{name}.weight", f"{name}.bias", **geometry)

    def block(name, source, stride):
        inner = layer("Relu", f"{name}.act1", convolution(f"{name}.conv1", f"{name}.bn1", source, stride))
        inner = convolution(f"{name}.conv2", f"{name}.bn2", inner)
        if stride > 1:
            source = convolution(f"{name}.downsample.0", f"{name}.downsample.1", source, stride)
        return layer("Relu", f"{name}.act2", layer("Add", f"{name}.add", inner, source))

    features = layer("Relu", "act1", convolution("conv1", "bn1", "image", stride=2))
    features = layer("MaxPool", "maxpool", features, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, stride in enumerate([1, 2, 2, 2], 1):
        features = block(f"layer{stage}.1", block(f"layer{stage}.0", features, stride), 1)
    features = layer("Flatten", "flatten", layer("GlobalAveragePool", "pool", features))
    layer("Gemm", "logits", features, "fc.weight", "fc.bias", transB=1)

    graph = helper.make_graph(
        nodes,
        "resnet18",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, ["batch", 3, 224, 224])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", 1000])],
        [numpy_helper.from_array(values, name) for name, values in weights.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return path
