import pytest
from test_smollm import MODEL


@pytest.mark.infer(model=MODEL, dataset="prompts.txt", precisions=["bf16"])
@pytest.mark.infer_limits(max_kl_divergence=0.02, min_top1_agreement=0.9)
def test_bf16_predicts_as_fp32_does(infer):
    infer.agreement()
