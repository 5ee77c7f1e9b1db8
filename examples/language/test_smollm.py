import pytest

MODEL = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.infer(model=MODEL, dataset="prompts.txt")
@pytest.mark.infer_limits(max_ttft_ms=2000, min_tokens_per_s=2, max_perplexity=25)
def test_smollm(infer):
    infer.generate(max_tokens=8)
    infer.accuracy("perplexity")
