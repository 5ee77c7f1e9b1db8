"""Cases that record figures and load no engine, so that all their time is pytest's and the plugin's."""

import pytest
from harness import job

CASES_A_TEST = 10


def make_test():
    @pytest.mark.infer(
        model="model.onnx", precisions=["fp32", "int8"], batches=range(1, 1 + CASES_A_TEST // 2)
    )
    @pytest.mark.infer_limits(min_top1=0.5, max_loss=9)
    def test(infer, infer_batch):
        for name in "top1", "top5", "f1":
            infer.record(name, 1 - 0.1 / infer_batch)
        infer.record("loss", 1 / infer_batch, better="lower")

    return test


globals().update({f"test_{number}": make_test() for number in range(job()["cases"] // CASES_A_TEST)})
