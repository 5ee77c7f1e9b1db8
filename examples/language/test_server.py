import os

import pytest

URL = os.environ.get("SERVER_URL")


@pytest.mark.skipif(
    not URL, reason="set SERVER_URL to an OpenAI-compatible server, such as http://127.0.0.1:8080/v1"
)
@pytest.mark.infer(model=URL, dataset="prompts.txt")
@pytest.mark.infer_limits(max_ttft_ms=5000, max_tpot_ms=500)
def test_server(infer):
    generated = infer.generate(max_tokens=16)
    assert all(generated.texts)
