"""The real TensorFlow, with strict doubles of what a CPU build lacks: two GPUs and TF-TRT's converter.

They compute on the CPU, with the device's rounding, and take flat graphs only. Neither supports Erf.
FAKE_TF_FAULT is `cpu` for a GPU that takes nothing, `fp32` for one that ignores a lower precision, or
`library` for a machine without TensorRT.
"""

import functools
import inspect
import os
import shutil
from pathlib import Path

from pytest_infer.backends.tensorflow.backend import TensorFlowGpuBackend
from pytest_infer.backends.tensorflow.engine import import_runtime
from pytest_infer.backends.tensorflow.tftrt import TfTrtBackend

tf = import_runtime()
v1 = tf.compat.v1
REAL_SESSION, REAL_LOAD = v1.Session, v1.saved_model.load
CONVERTER_SIGNATURE = inspect.signature(tf.experimental.tensorrt.Converter)
GPUS = [tf.config.PhysicalDevice(f"/physical_device:GPU:{index}", "GPU") for index in (0, 1)]
ENGINES = "assets/engines"


class Session(REAL_SESSION):
    def __init__(self, graph=None, config=None):
        self.on_gpu = config.device_count.get("GPU") != 0
        self.lowered = False
        if self.on_gpu:
            assert config.allow_soft_placement
            assert os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] == "true"
            assert not tf.config.experimental.tensor_float_32_execution_enabled()
            rewrites = config.graph_options.rewrite_options
            self.lowered = rewrites.auto_mixed_precision == rewrites.ON and _fault() != "fp32"
            rewrites.auto_mixed_precision = rewrites.OFF
            rewrites.auto_mixed_precision_cpu = rewrites.ON if self.lowered else rewrites.OFF
        super().__init__(graph=graph, config=config)

    def run(self, fetches, feed_dict=None, options=None, run_metadata=None):
        outputs = super().run(fetches, feed_dict, options, run_metadata)
        if self.on_gpu and run_metadata is not None and _fault() != "cpu":
            (asked,) = {tensor.device for tensor in map(self.graph.get_tensor_by_name, feed_dict)}
            assert asked in ("/device:GPU:0", "/device:GPU:1")
            for node in (node for part in run_metadata.partition_graphs for node in part.node):
                if node.op != "Erf":
                    node.device = "/job:localhost/replica:0/task:0" + asked
                if self.lowered and "Conv2D" in node.op:
                    node.attr["T"].type = tf.float16.as_datatype_enum
        return outputs


def load(session, tags, folder, **rest):
    """TRTEngineOp is not registered here, so the graph that the converter put beside it runs."""
    if Path(folder, ENGINES).is_dir():
        assert session.on_gpu
        assert os.environ["TF_TRT_ALLOW_ENGINE_NATIVE_SEGMENT_EXECUTION"] == "false"
        folder = str(Path(folder, ENGINES))
    return REAL_LOAD(session, tags, folder, **rest)


class Converter:
    def __init__(self, **arguments):
        from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

        bound = CONVERTER_SIGNATURE.bind(**arguments)
        bound.apply_defaults()
        self._given = bound.arguments
        self._mode = self._given["precision_mode"]
        assert self._mode in ("FP32", "FP16", "INT8")
        self._folder = Path(self._given["input_saved_model_dir"])
        self._model = SavedModel.FromString((self._folder / "saved_model.pb").read_bytes())
        (self._meta,) = self._model.meta_graphs
        assert self._given["input_saved_model_tags"] == list(self._meta.meta_info_def.tags)
        assert self._given["input_saved_model_signature_key"] in self._meta.signature_def
        self._inputs = self._meta.signature_def[self._given["input_saved_model_signature_key"]].inputs
        self._steps = []

    def convert(self, calibration_input_fn=None):
        from tensorflow.python.eager import context

        assert "GPU" in context.context().device_name
        assert bool(calibration_input_fn) == (self._mode == "INT8" and self._given["use_calibration"])
        self._peaks = self._largest(calibration_input_fn) if calibration_input_fn else {}
        self._steps.append("convert")

    def build(self, input_fn):
        self._largest(input_fn)
        self._steps.append("build")

    def save(self, folder):
        assert self._steps == ["convert", "build"]
        shutil.copytree(self._folder, Path(folder, ENGINES))
        nodes = [v1.NodeDef.FromString(node.SerializeToString()) for node in self._meta.graph_def.node]
        self._round()
        Path(folder, ENGINES, "saved_model.pb").write_bytes(self._model.SerializeToString())
        self._segment(nodes)
        Path(folder, "saved_model.pb").write_bytes(self._model.SerializeToString())

    def _largest(self, input_fn):
        """The largest magnitude of each operand of a convolution."""
        peaks = {name: 0 for node in self._meta.graph_def.node if node.op == "Conv2D" for name in node.input}
        with tf.Graph().as_default(), REAL_SESSION() as session:
            tf.import_graph_def(self._meta.graph_def, name="")
            for batch in input_fn():
                assert set(batch) == set(self._inputs)
                feed = {self._inputs[name].name: values for name, values in batch.items()}
                seen = session.run({name: name + ":0" for name in peaks}, feed)
                peaks = {name: max(peaks[name], float(abs(seen[name]).max())) for name in peaks}
        return peaks

    def _round(self):
        graph = self._meta.graph_def
        half, single = tf.float16.as_datatype_enum, tf.float32.as_datatype_enum
        for conv in [node for node in graph.node if node.op == "Conv2D"]:
            for index, source in enumerate(conv.input):
                name = f"{conv.name}/rounded{index}"
                if self._mode == "INT8":
                    node = graph.node.add(name=name, op="FakeQuantWithMinMaxArgs", input=[source])
                    node.attr["min"].f, node.attr["max"].f = -self._peaks[source], self._peaks[source]
                elif self._mode == "FP16":
                    for cast, operand, types in [
                        (name + "_half", source, (single, half)),
                        (name, name + "_half", (half, single)),
                    ]:
                        node = graph.node.add(name=cast, op="Cast", input=[operand])
                        node.attr["SrcT"].type, node.attr["DstT"].type = types
                else:
                    continue
                conv.input[index] = name

    def _segment(self, nodes):
        """Each long enough run of supported nodes moves into the function of a TRTEngineOp."""
        graph = self._meta.graph_def
        del graph.node[:]
        runs = [[]]
        for node in nodes:
            if node.op in ("Placeholder", "Const", "Erf"):
                graph.node.append(node)
                runs += [[]] * (node.op == "Erf")
            else:
                runs[-1].append(node)
        for index, run in enumerate(runs):
            if len(run) < self._given["minimum_segment_size"]:
                graph.node.extend(run)
                continue
            inside = [node.name for node in run]
            sources = [name for node in run for name in node.input if name not in inside]
            engine = graph.node.add(name=f"TRTEngineOp_{index:03}", op="TRTEngineOp", input=sources)
            function = graph.library.function.add(node_def=run)
            function.signature.name = engine.attr["segment_func"].func.name = engine.name + "_native_segment"
            engine.attr["precision_mode"].s = b"FP32" if _fault() == "fp32" else self._mode.encode()
            for output, name in enumerate(inside):
                graph.node.add(name=name, op="Identity", input=[f"{engine.name}:{output}"])


def _fault():
    return os.environ.get("FAKE_TF_FAULT")


@functools.cache
def _install():
    from tensorflow.compiler.tf2tensorrt import _pywrap_py_utils as bindings

    v1.Session, v1.saved_model.load, tf.experimental.tensorrt.Converter = Session, load, Converter
    tf.config.list_physical_devices = {"GPU": GPUS}.__getitem__
    tf.config.experimental.get_device_details = lambda gpu: {"device_name": f"Double {GPUS.index(gpu)}"}
    tf.sysconfig.get_build_info = lambda: {"is_cuda_build": True, "is_tensorrt_build": True}
    bindings.is_tensorrt_enabled = lambda: _fault() != "library"
    bindings.get_loaded_tensorrt_version = bindings.get_linked_tensorrt_version = lambda: (8, 6, 1)


class _Doubled:
    def devices(self):
        _install()
        return super().devices()


class Gpu(_Doubled, TensorFlowGpuBackend):
    pass


class TfTrt(_Doubled, TfTrtBackend):
    pass
