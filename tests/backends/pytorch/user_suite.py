"""A user's suite, which test_pytorch.py runs in one process, since importing torch takes seconds."""

import dataclasses
import os
import time
from collections import OrderedDict, namedtuple
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

from pytest_infer import Case, Dataset, EngineError, InputError, Model
from pytest_infer.backends import drivers, registry
from pytest_infer.backends.torch.engine import TorchEngine

X = np.random.default_rng(0).random((6, 3, 8, 8), np.float32)
IMAGES = Dataset.from_arrays({"pixels": X})
Pair = namedtuple("Pair", "low high")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Dropout(0.5))
        self.head = nn.Linear(8, 4)

    def forward(self, x):
        return self.head(self.body(x).mean((2, 3)))


def expected(x):
    torch.manual_seed(0)
    return Net().eval()(torch.from_numpy(x)).detach().numpy()


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    torch.manual_seed(0)
    net, x = Net().eval(), torch.from_numpy(X)
    torch.jit.script(net).save(folder / "net.pt")
    program = torch.export.export(net, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    torch.export.save(program, folder / "net.pt2")
    torch.save(net.state_dict(), folder / "weights.pt")
    return folder


class TestEachKindOfModel:
    @pytest.fixture(params=["callable", "net.pt", "net.pt2"])
    def infer_model(self, request, files):
        return Net if request.param == "callable" else files / request.param

    @pytest.mark.infer(dataset=IMAGES, batches=[3])
    def test_it_runs_on_torch_by_default_and_names_its_modules(self, infer):
        np.testing.assert_allclose(infer.run(X)["output"], expected(X), rtol=1e-4, atol=1e-6)
        types = {layer.name: layer.type for layer in infer.profile()}
        assert (types["body.0"], types["head"]) == ("Conv2d", "Linear")

    @pytest.mark.infer(dataset=IMAGES, backends=["torch"], precisions=["bf16", "fp16"], batches=[3])
    def test_a_lower_precision_is_real(self, infer, infer_precision):
        low_db, high_db = {"bf16": (30, 62), "fp16": (55, 90)}[infer_precision]
        assert low_db < infer.agreement().sqnr_db < high_db

    @pytest.mark.infer(dataset=IMAGES, backends=["cpu"], precisions=["fp32", "int8"], batches=[1, 3])
    def test_it_is_exported(self, infer, infer_precision):
        low_db, high_db = {"fp32": (100, 201), "int8": (20, 70)}[infer_precision]
        assert low_db < infer.agreement().sqnr_db < high_db


@pytest.mark.infer(model=Net, dataset=IMAGES, backends=["cpu", "dla"], options={"dla:gpu_fallback": True})
def test_an_export_keeps_module_paths_and_no_file_names(infer, infer_backend):
    assert infer.agreement().sqnr_db > 45
    content = infer._context.runner.own_build.spec.model_file().read_bytes()
    assert b"body.0/Conv" in content
    assert b".py" not in content


@dataclasses.dataclass
class Output(OrderedDict):
    """Like Hugging Face's outputs, it is a dataclass and a dict."""

    logits: torch.Tensor

    def __post_init__(self):
        self.update(logits=self.logits, loss=None, states=(self.logits * 2, object()))


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 4)

    def forward(self, input_ids=None, position_ids=None, attention_mask=None, **unused):
        assert position_ids is None
        return Output((self.embed(input_ids) * attention_mask[..., None]).sum(1))


SENTENCES = Dataset.from_samples(
    [({"attention_mask": np.arange(size) % 2, "input_ids": np.arange(size)}, 0) for size in (1, 5, 3)]
)


@pytest.mark.infer(model=Text, dataset=SENTENCES, backends=["torch", "cpu"])
def test_inputs_go_by_name_and_a_varying_axis_is_dynamic(infer):
    outputs = infer.run({"input_ids": np.ones((2, 7), int), "attention_mask": np.ones((2, 7), int)})
    assert {name: each.shape for name, each in outputs.items()} == {"logits": (2, 4), "states.0": (2, 4)}
    assert infer.agreement().sqnr_db > 100


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1)


@pytest.mark.infer(
    model=encoder, backends=["cpu"], dataset=Dataset.from_samples([(X[0, 0, :n], 0) for n in (1, 4, 7)])
)
def test_attention_is_exported_for_any_length(infer):
    assert infer.agreement().sqnr_db > 100


class Difference(nn.Module):
    def forward(self, a, b):
        assert torch.is_inference_mode_enabled()
        assert torch.get_num_threads() == 1
        return a - b, Pair(a, b)


@pytest.mark.infer(model=Difference)
def test_inputs_go_by_position(infer):
    for names, difference in [("xy", 2), ("ba", -2), ("bx", -2)]:
        outputs = infer.run(dict(zip(names, [[5.0], [3.0]], strict=True)))
        assert list(outputs) == ["output_0", "output_1.low", "output_1.high"]
        assert outputs["output_0"] == difference
    with pytest.raises(InputError, match=r"takes \(a, b\), and the data has \['input'\]"):
        infer.run(X)


class Scaled(nn.Module):
    def forward(self, x):
        return x * float(os.environ["SCALE"]) + TABLE


TABLE = torch.zeros(1)


@pytest.mark.parametrize(("scale", "shift"), [(2, 0), (3, 0), (3, 1)])
@pytest.mark.infer(model=Scaled, backends=["cpu"])
def test_an_export_follows_what_neither_code_nor_weights_show(infer, monkeypatch, scale, shift):
    monkeypatch.setenv("SCALE", str(scale))
    TABLE.fill_(shift)
    assert infer.run(np.ones((1, 1), np.float32))["output"] == scale + shift


@pytest.mark.infer(model=Net, backends=["cpu"])
def test_an_export_needs_examples(infer):
    with pytest.raises(InputError, match="needs example inputs"):
        infer.benchmark()
    assert infer.benchmark(X[:1]).qps > 0


COMPILED, COMPILING_S = [], 0.5


@torch._dynamo.register_backend
def counting(graph, inputs):
    COMPILED.append(graph)
    time.sleep(COMPILING_S)
    return graph.forward


COMPILE = {"compile": True, "compile.backend": "counting"}


@pytest.mark.infer(model=Net, options=COMPILE)
def test_every_shape_is_compiled_before_the_timed_calls(infer):
    COMPILED.clear()
    engine = infer._context.engine()
    infer.run(X[:1])
    engine.prepare([{"x": X[:1]}, {"x": X[:1, :, :6]}])
    while len(COMPILED) < 2:
        assert max(engine.time(0.01)["latencies_ns"]) < COMPILING_S * 1e9
    assert max(engine.time(0.01)["latencies_ns"]) < COMPILING_S * 1e9
    np.testing.assert_allclose(infer.run(X[:1])["output"], expected(X[:1]), rtol=1e-4, atol=1e-6)
    assert len(COMPILED) == 2


class Branching(nn.Module):
    def forward(self, x):
        return x + 1 if x.sum() > 0 else x - 1


@pytest.mark.infer(model=Branching, options=COMPILE)
def test_a_graph_break_is_refused(infer):
    with pytest.raises(EngineError, match=r"compile\.fullgraph=false"):
        infer.run(X)


@pytest.mark.infer(model=Branching, options={**COMPILE, "compile.fullgraph": False})
def test_a_graph_break_can_be_accepted_but_eager_mode_cannot(infer):
    np.testing.assert_array_equal(infer.run(X)["output"], X + 1)
    with torch.compiler.set_stance("force_eager"), pytest.raises(EngineError, match="ran in eager mode"):
        infer.run(X)


class Autocast(Net):
    def forward(self, x):
        with torch.autocast("cpu"):
            return super().forward(x)


def with_tf32():
    torch.set_float32_matmul_precision("high")
    torch.backends.cudnn.allow_tf32 = True
    return Net()


@pytest.mark.infer(model=with_tf32)
def test_tf32_is_switched_off(infer):
    infer.run(X)
    assert not torch.backends.cuda.matmul.allow_tf32
    assert not torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize(
    ("infer_model", "message"),
    [
        (Autocast, "The case is fp32, and the model computed its output 'output' in bf16"),
        (nn.Linear, r"def build\(\): return Linear"),
        (os.getcwd, "returned str. Return an nn.Module"),
    ],
)
def test_a_wrong_model_is_explained(infer, message):
    with pytest.raises((InputError, EngineError), match=message):
        infer.run(X)


@pytest.mark.infer(model=Net, dataset=IMAGES)
def test_bare_weights_are_explained(infer, files):
    with pytest.raises(InputError, match=r"written by torch\.save"):
        infer.agreement(files / "weights.pt")


def test_a_call_on_a_gpu_waits_for_it(monkeypatch):
    """The GPU is a mock, and the module computes on the CPU."""
    gpu, load = mock.Mock(), TorchEngine.__init__
    gpu.max_memory_allocated.return_value = 5_000_000
    for name in (
        "init",
        "set_device",
        "synchronize",
        "get_device_name",
        "reset_peak_memory_stats",
        "max_memory_allocated",
    ):
        monkeypatch.setattr(torch.cuda, name, getattr(gpu, name))
    monkeypatch.setattr(drivers.Driver, "version", lambda self: {})
    monkeypatch.setattr(TorchEngine, "__init__", lambda *arguments: load(*arguments[:-1]))
    case = Case(batch=6, precision="fp32", device="1", threads=1, options={})
    engine = registry.create("torch-cuda").load(Path(Model(Net).path), case)
    gpu.set_device.assert_called_once_with(1)
    np.testing.assert_allclose(engine.run({"x": X})["output"], expected(X), rtol=1e-4, atol=1e-6)
    engine.bind({"x": X})()
    assert gpu.synchronize.call_count == 2
    assert (engine.info.device, engine.info.precision, engine.peak_device_mb()) == ("1", "fp32", 5)
    engine.close()


def test_what_cannot_be_imported_is_refused():
    with pytest.raises(InputError, match=r"def build\(\): return Net\(\.\.\.\)"):
        Model(Net())
    for unnamed in (lambda: Net(), partial(Net)):
        with pytest.raises(InputError, match="cannot be imported by its name"):
            Model(unnamed)
