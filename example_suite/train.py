"""Train the example's model on Fashion-MNIST, and write models/fashion_cnn.onnx and data/*.npz.

The suite runs without this script. It needs:

    apt-get install dataset-fashion-mnist
    pip install numpy onnx torch==2.13.0
    python train.py [--source=FOLDER]

It is seeded and uses one thread, so a machine repeats its own result. Another CPU may round differently.
"""

import argparse
import gzip
from collections import OrderedDict
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

HERE = Path(__file__).parent
SEED = 0
EPOCHS = 5
BATCH = 128
CLASSES = 10
TEST_IMAGES = 1000
CALIBRATION_IMAGES = 200


def read_split(source, split):
    """Return uint8 images [N, 28, 28] and labels [N] from a pair of IDX files."""
    images = gzip.decompress((source / f"{split}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((source / f"{split}-labels-idx1-ubyte.gz").read_bytes())
    return (
        np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28),
        np.frombuffer(labels, np.uint8, offset=8),
    )


def save_subset(path, images, labels, count):
    """Keep the first images of each class in equal numbers, so that every recall is equally precise."""
    by_class = [np.flatnonzero(labels == label)[: count // CLASSES] for label in range(CLASSES)]
    keep = np.sort(np.concatenate(by_class))
    np.savez_compressed(path, images=images[keep], labels=labels[keep])


def to_tensors(images, labels):
    # The scaling must match `preprocess` in test_fashion.py.
    return torch.tensor(images[:, np.newaxis]) / 255, torch.tensor(labels).long()


def conv_block(inputs, outputs):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()
    )


def build_network():
    """Compute only with layers that NVIDIA's DLA runs on both Xavier and Orin: no Gemm, no Softmax."""
    return nn.Sequential(
        OrderedDict(
            conv1=conv_block(1, 16),
            pool1=nn.MaxPool2d(2),
            conv2=conv_block(16, 32),
            pool2=nn.MaxPool2d(2),
            conv3=conv_block(32, 64),
            conv4=conv_block(64, 64),
            # A DLA pools windows of at most 8.
            average=nn.AvgPool2d(7),
            classifier=nn.Conv2d(64, CLASSES, 1),
            flatten=nn.Flatten(),
        )
    )


def train(network, images, labels):
    steps = len(images) // BATCH
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.01, total_steps=EPOCHS * steps)
    # Pooling and convolution are much faster in this layout on a CPU.
    network.to(memory_format=torch.channels_last).train()
    for epoch in range(1, EPOCHS + 1):
        total = 0.0
        for batch in torch.randperm(len(images))[: steps * BATCH].split(BATCH):
            loss = nn.functional.cross_entropy(network(images[batch]), labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            total += loss.item()
        print(f"epoch {epoch}: loss {total / steps:.4f}", flush=True)
    network.eval()


@torch.no_grad()
def top1(network, images, labels):
    predictions = torch.cat([network(batch).argmax(1) for batch in images.split(BATCH)])
    return (predictions == labels).float().mean().item()


def to_onnx(network):
    """Write the graph directly, so that profiles show these layer names and no exporter adds metadata."""
    nodes, weights = [], []

    def add(op_type, name, *parameters, **attributes):
        source = nodes[-1].output[0] if nodes else "image"
        nodes.append(helper.make_node(op_type, [source, *parameters], [f"{name}_out"], name, **attributes))

    def add_conv(name, conv):
        weights.append(numpy_helper.from_array(conv.weight.detach().numpy(), f"{name}.weight"))
        weights.append(numpy_helper.from_array(conv.bias.detach().numpy(), f"{name}.bias"))
        add(
            "Conv",
            name,
            f"{name}.weight",
            f"{name}.bias",
            kernel_shape=conv.kernel_size,
            pads=conv.padding * 2,
        )

    for name, layer in network.named_children():
        match layer:
            case nn.Sequential():
                conv, norm, _ = layer
                add_conv(name, nn.utils.fuse_conv_bn_eval(conv, norm))
                add("Relu", f"{name}_relu")
            case nn.Conv2d():
                add_conv(name, layer)
            case nn.MaxPool2d() | nn.AvgPool2d():
                op_type = "MaxPool" if isinstance(layer, nn.MaxPool2d) else "AveragePool"
                # Xavier's DLA averages only so. With no padding, the answers are the same.
                padding = {"count_include_pad": 1} if op_type == "AveragePool" else {}
                add(
                    op_type, name, kernel_shape=[layer.kernel_size] * 2, strides=[layer.stride] * 2, **padding
                )
            case nn.Flatten():
                add("Flatten", name)
            case _:
                raise TypeError(f"no ONNX translation for {name}: {layer}")
    nodes[-1].output[0] = "logits"

    graph = helper.make_graph(
        nodes,
        "fashion_cnn",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, ["batch", 1, 28, 28])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", CLASSES])],
        weights,
    )
    # onnx defaults to versions that are newer than most runtimes load.
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.checker.check_model(model, full_check=True)
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--source",
        type=Path,
        default="/usr/share/datasets/fashion-mnist",
        help="folder with the four *-ubyte.gz files (default: %(default)s)",
    )
    source = parser.parse_args().source
    training, test = read_split(source, "train"), read_split(source, "t10k")

    torch.manual_seed(SEED)
    torch.set_num_threads(1)
    network = build_network()
    train(network, *to_tensors(*training))
    print(f"top-1 on the whole test split: {top1(network, *to_tensors(*test)):.4f}")

    for folder in ("models", "data"):
        (HERE / folder).mkdir(exist_ok=True)
    onnx.save(to_onnx(network), HERE / "models/fashion_cnn.onnx")
    save_subset(HERE / "data/test.npz", *test, TEST_IMAGES)
    # From the training split, so that int8 is never tuned on the images that score it.
    save_subset(HERE / "data/calibration.npz", *training, CALIBRATION_IMAGES)


if __name__ == "__main__":
    main()
