"""A `.py` model that says that it uses a GPU."""

import pytest

from pytest_infer import InputError
from pytest_infer.backends import registry, selection

MODEL = """
import sys, types

INFER_DEVICE = "gpu"

def load(case):
    sys.modules["torch.cuda"] = types.SimpleNamespace(
        is_initialized=lambda: True,
        max_memory_allocated=lambda index: {size_mb}e6,
        empty_cache=lambda: None,
        reset_peak_memory_stats=lambda index: None,
    )
    return lambda inputs: {{"device": int(case.device)}}
"""


def test_it_takes_the_lock_of_the_other_gpu_backends_and_its_memory_is_gated(doubles, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    doubles.test("""
        @pytest.mark.infer(model="model.py", backends=["python"])
        def test_it(infer):
            infer.benchmark()
            allocator = infer._context.runner.allocator
            assert allocator.request_for("python-gpu") == allocator.request_for("tensorrt")
    """)
    doubles.write("model.py", MODEL.format(size_mb=100))
    saved = doubles.run("--infer-save-baseline=base")
    saved.assert_outcomes(passed=1)
    assert saved.rows["test_it[python-gpu-fp32-b1]"]["metrics"]["peak_device_mb"] == 100
    doubles.write("model.py", MODEL.format(size_mb=200))
    assert "peak_device_mb regressed" in doubles.run("--infer-baseline=base").text


def test_torch_cuda_leases_the_devices_of_cuda():
    ours, theirs = registry.create("torch-cuda"), registry.create("cuda")
    assert (ours.device_kind, ours.visibility_variables) == (theirs.device_kind, theirs.visibility_variables)


def test_another_device_is_refused(tmp_path):
    (tmp_path / "model.py").write_text('INFER_DEVICE = "cuda"')
    with pytest.raises(InputError, match='"gpu" or "cpu"'):
        selection.default_for(tmp_path / "model.py")
