"""Backend openai against llama.cpp's own server, with SmolLM2."""

import shutil
import statistics

import llama
import pytest
from locations import ROOT
from prerequisites import absent, require_downloads, require_module
from repository import Repository

KEY = "sk-test-0123456789abcdef"
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)
SERVICE = """
    CAPITALS = dict(
        France="Paris", Italy="Rome", Germany="Berlin", Spain="Madrid", Japan="Tokyo", Egypt="Cairo",
        Russia="Moscow", China="Beijing", Greece="Athens", Austria="Vienna", Ireland="Dublin", Norway="Oslo",
    )
    ASKED = Dataset.from_samples([(f"What is the capital of {k}?", v) for k, v in CAPITALS.items()])
    COMMAND = "llama-server --host 127.0.0.1 --port {port} --offline --no-ui -t 1 -c 512 -np 1".split()
    COMMAND += ["--jinja", "--chat-template-file", "chat.jinja", "-m", "FOLDER/Q4_0.gguf"]

    def right(answers, labels):
        return np.mean([label in answer for answer, label in zip(answers, labels)])

    # The larger weights take more memory too, and confirming that would take three more starts.
    @pytest.mark.infer(tolerances={"peak_rss_mb": "300%", "ttft_ms": "100%", "load_ms": "1000%"})
    @pytest.mark.infer(model=Service(COMMAND), dataset=ASKED, max_duration=20)
    def test_chat(infer):
        infer.accuracy(right, max_tokens=7)
        infer.generate("Hello", max_tokens=5)
"""


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    require_downloads()
    require_module("gguf")
    if not shutil.which("llama-server"):
        absent("needs llama-server, from conda-forge's llama.cpp")
    whole = llama.convert(tmp_path_factory.mktemp("llama") / "F16.gguf")
    with llama.serving(whole) as slow, llama.serving(llama.quantise(whole, "Q4_0"), "--api-key", KEY) as fast:
        yield slow, fast, whole
    for model in whole.parent.glob("*.gguf"):
        model.unlink()


def test_a_real_server_is_timed_compared_and_refused(suite, servers, monkeypatch):
    """It is one test, so that only one worker converts the model."""
    slow, fast, whole = servers
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    suite.test(f"""
        PROMPT = "What is the capital of France?"

        @pytest.mark.infer(model="{slow.url}")
        def test_timed(infer):
            assert "Paris" in infer.generate(PROMPT, max_tokens=10).texts[0]

        @pytest.mark.infer(model="{fast.url}", max_duration=10)
        def test_compared(infer):
            infer.compare(model="{slow.url}", inputs=[PROMPT], max_tokens=10)

        @pytest.mark.infer(model="{fast.url}", options={{"endpoint": "completions"}})
        def test_under_load(infer):
            assert infer.generate(PROMPT, max_tokens=4, concurrency=2).requests >= 8

        @pytest.mark.infer(model="{fast.url}", options={{"model": "llama-70b"}})
        def test_wrong_name(infer):
            infer.generate(PROMPT)

        @pytest.mark.infer(model="{fast.url}")
        def test_long_prompt(infer):
            infer.generate("word " * 600)

        @pytest.mark.infer(model="{fast.url}")
        def test_wrong_key(infer, monkeypatch):
            monkeypatch.setenv("OPENAI_API_KEY", "sk-wrong-key")
            infer.generate(PROMPT)
    """)
    run = suite.run()
    run.assert_outcomes(passed=3, failed=3)
    rows = {name.partition("[")[0]: row for name, row in run.rows.items()}
    timed, compared = (rows[name]["metrics"] for name in ("test_timed", "test_compared"))
    # The server's clock runs inside ours. benchmarks/tokens.py shows how close the two are.
    own_ms = [first_ms for first_ms, _ in slow.timings_ms()[2 : 2 + timed["requests"]]]
    assert timed["ttft_ms"] >= statistics.median_low(own_ms)
    assert compared["tpot_speedup"] > 1
    assert "does not serve 'llama-70b'" in rows["test_wrong_name"]["message"]
    assert "status 400" in rows["test_long_prompt"]["message"]
    assert "Check the key in OPENAI_API_KEY" in rows["test_wrong_key"]["message"]
    assert KEY not in run.text

    monkeypatch.setenv("SERVER_URL", fast.url)
    shutil.copytree(ROOT / "examples/language", suite.path / "example")
    suite.run("example/test_server.py").assert_outcomes(passed=1)
    gate_as_a_service(Repository(suite), whole)


def gate_as_a_service(repository, whole):
    """One change drops the user's message from the chat template, and takes a slower quantisation."""
    repository.write("tests/chat.jinja", TEMPLATE)
    repository.suite.test(SERVICE.replace("FOLDER", str(whole.parent)), "project/tests/test_net.py")
    repository.branch()
    repository.edit("tests/chat.jinja", "m.content", "m.contents")
    repository.edit("tests/test_net.py", "Q4_0", "F16")
    run = repository.run()
    assert (run.checks["right", "stored"], run.checks["tpot_ms", "paired"]) == ("regressed", "regressed")
    assert "Paris" in run.results[0]["message"]
