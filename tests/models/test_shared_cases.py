"""Models and logs that were rebuilt from users' reports. Each case's own tests pass, but for those named."""

import re
import subprocess
import sys

import pytest
from prerequisites import require_module

REFUSED = {
    "constant_weights": {},
    "fp16_clamped_variance": {},
    "int8_with_float_convolutions": {},
    "kneron_output_fps": {},
    "kv_cache": {},
    "loadgen_spaced_scenario": {},
    "mask_in_conv_model": {},
    "masked_logits_inf": {},
    "nms_rows": {"-b[23]": "cannot be split by sample"},
    "no_batch_axis": {},
    "one_hot_labels": {},
    "optional_and_sequence": {r"\[model-": "optional", "custom": "custom_ops=PATH"},
    "ort_and_external": {
        "model-cpu-int8": "cannot be derived",
        "quantised": "stored in int8",
        "pointer": "LFS",
    },
    "state_batch_on_axis_1": {},
    "string_io": {},
    "time_major": {},
    "trtexec_batch_counted_twice": {},
    "yolo_head_int8": {},
    "zipmap_labels": {},
    "tflite_two_signatures": {},
    "tflite_variable_state": {},
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_reported_case(suite, shared, quick_python, case):
    python = quick_python
    if case.startswith("tflite"):
        python = sys.executable
        require_module("tensorflow")
        require_module("ai_edge_litert")
    subprocess.run([python, shared / "cases/models" / case / "make.py"], check=True, capture_output=True)
    rows = suite.run("test_case.py").rows
    assert rows
    for name, row in rows.items():
        words = next((words for pattern, words in REFUSED[case].items() if re.search(pattern, name)), None)
        assert words in row["message"] if words else row["outcome"] == "passed", row
