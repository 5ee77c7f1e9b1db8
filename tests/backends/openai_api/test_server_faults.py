"""What backend openai makes of a server's replies, its faults and its key."""

import json
from contextlib import closing
from functools import partial

import httpx
import pytest
from command import command
from faulty_server import serving

from pytest_infer import Case, InputError, Model
from pytest_infer.backends.openai.api import Api
from pytest_infer.backends.openai.backend import ServerEngine
from pytest_infer.child.generation import Generations
from pytest_infer.errors import InferError

KEY = "sk-proj-0123456789abcdefghij"


def timed(url, requests=3, streams=1, timeout_s=20, **options):
    case = Case(batch=1, precision="served", device="0", threads=1, options=options)
    with closing(ServerEngine(url, case)) as engine:
        generations = Generations(engine.text_generator, ["one two three"], 4, timeout_s, int)
        warm_up = generations.untimed(0, engine.text_generator.warm_up_requests)
        return warm_up, generations.run([0] * requests, streams)


@pytest.mark.parametrize("ending", ["", "/v1", "/v1/chat/completions", "/v1/completions"])
def test_any_form_of_the_url_gives_the_text(ending):
    with serving() as server:
        warm_up, series = timed(server.url.removesuffix("/v1") + ending)
    assert warm_up["text"] == "t0\u2028t1\u2028t2\u2028t3\u2028"
    assert (len(series["first_ns"]), len(series["gaps_ns"])) == (3, 9)
    assert ("prompt" in server.requests[0]) == (ending == "/v1/completions")
    assert server.requests[0]["model"] == "tiny"


def test_a_chunk_with_only_a_role_is_no_first_token_and_ones_with_two_tokens_get_a_note():
    with serving(prompt_s=0.03, tokens_a_chunk=2) as server:
        series = timed(server.url)[1]
    assert series["first_ns"].min() >= 30e6
    assert "fewer chunks than tokens" in series["notes"][0]


@pytest.mark.parametrize("streams", [1, 2])
@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (500, "status 500 Internal Server Error"),
        (429, "Lower concurrency="),
        (401, "Check the key in OPENAI_API_KEY"),
        (400, "status 400"),
        ("cut", "was cut"),
        ("ended", "was cut after 1 of 4 tokens"),
        ("stalled", "stalled: it sent nothing for 1 s"),
        ("failed", "failed in the middle of a reply"),
        ("garbled", "no completion"),
        ("short", "gave 3 tokens where 4 were asked for"),
        ("unstreamed", "did not stream"),
        ("cached", "from its cache"),
    ],
)
def test_a_fault_fails_and_is_never_retried_and_never_shows_the_key(monkeypatch, fault, said, streams):
    monkeypatch.setenv("OPENAI_API_KEY", KEY + "\n")
    with (
        serving(fault=fault, healthy_requests=2, guarded=["GET"]) as server,
        pytest.raises(InferError, match=said) as failure,
    ):
        timed(server.url, streams=streams, timeout_s=1 if fault == "stalled" else 20)
    assert len(server.requests) <= 2 + streams
    assert KEY[:10] not in str(failure.value)


@pytest.mark.parametrize(
    ("guarded", "refusal", "without_key"), [([], 401, 6), (["GET", "POST"], 401, 1), (["POST"], 403, 2)]
)
def test_the_default_key_goes_only_once_the_server_has_asked(monkeypatch, guarded, refusal, without_key):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with serving(guarded=guarded, refusal=refusal) as server:
        timed(server.url)
    assert server.keys[:without_key] == [None] * without_key
    assert set(server.keys[without_key:]) == ({f"Bearer {KEY}"} if guarded else set())
    assert len(server.requests) == 5


def test_a_key_that_the_test_names_goes_with_every_request(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with serving() as server:
        timed(server.url, key_variable="OPENAI_API_KEY")
    assert set(server.keys) == {f"Bearer {KEY}"}


@pytest.mark.parametrize(("status", "said"), [(401, "key_variable"), (307, "the URL that it redirects to")])
def test_neither_a_timed_request_nor_a_redirect_brings_out_the_key(monkeypatch, status, said):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with serving(fault=status, healthy_requests=2) as server, pytest.raises(InferError, match=said):
        timed(server.url)
    assert server.keys == [None] * 4


@pytest.mark.parametrize(
    ("root", "variable", "is_sent"),
    [
        ("https://models.invalid/v1", None, True),
        ("http://localhost:8000/v1", None, True),
        ("http://[::1]:8000/v1", None, True),
        ("http://models.invalid/v1", "OPENAI_API_KEY", True),
        ("http://models.invalid/v1", None, False),
        ("http://127.0.0.1.invalid/v1", None, False),
    ],
)
def test_the_default_key_needs_tls_or_loopback(monkeypatch, root, variable, is_sent):
    def answer(request):
        keys.append(request.headers.get("Authorization"))
        return httpx.Response(200 if keys[-1] else 401, json=[])

    keys = []
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setattr(httpx, "Client", partial(httpx.Client, transport=httpx.MockTransport(answer)))
    with closing(Api(root, variable)) as api:
        if is_sent:
            api.get("/models", 1)
        else:
            with pytest.raises(InferError, match='"key_variable": "OPENAI_API_KEY"'):
                api.get("/models", 1)
    assert any(keys) == is_sent


def test_a_proxy_does_not_see_the_key_of_a_server_on_loopback(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with serving(guarded=["POST"]) as server, serving() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/v1"))
        monkeypatch.setenv("no_proxy", "")
        timed(server.url)
    assert (proxy.keys, server.keys[-1]) == ([], f"Bearer {KEY}")


@pytest.mark.parametrize("reports_cache", [True, False])
def test_a_cache_that_cannot_be_switched_off_never_sees_a_timed_prompt_twice(reports_cache):
    with serving(caches=True, reports_cache=reports_cache) as server:
        for _ in range(2):
            timed(server.url)
    tagged = [prompt for prompt in server.prompts if prompt != "one two three"]
    assert len(set(tagged)) == 6
    assert all(prompt.endswith(" one two three") for prompt in tagged)


def test_a_server_that_shows_its_cache_to_be_off_gets_the_prompts_as_they_are():
    with serving() as server:
        timed(server.url)
    assert set(server.prompts) == {"one two three"}
    assert server.requests[-1]["cache_prompt"] is False


def test_a_strict_server_is_asked_again_without_the_fields_that_it_refuses():
    with serving(unknown_fields={"cache_prompt", "cache_salt"}) as server:
        timed(server.url)
    assert len(server.requests) == 6
    assert server.requests[-1].keys() & {"cache_prompt", "cache_salt", "ignore_eos"} == {"ignore_eos"}


def test_one_of_several_models_must_be_named():
    with serving(models=["a", "b"]) as server:
        with pytest.raises(InputError, match="Set the option model to one of: a, b"):
            timed(server.url)
        timed(server.url, model="b")
    assert {request["model"] for request in server.requests} == {"b"}


def test_a_server_that_is_down_is_named():
    with serving() as server:
        pass
    with pytest.raises(InferError, match="Cannot connect to http"):
        timed(server.url)


@pytest.mark.parametrize("url", [f"http://me:{KEY}@127.0.0.1/v1", f"http://127.0.0.1/v1?key={KEY}"])
def test_a_url_cannot_hold_a_key(url):
    with pytest.raises(InputError, match="OPENAI_API_KEY") as failure:
        Model(url)
    assert KEY not in str(failure.value)


@pytest.mark.usefixtures("workers_in_full_tier")
@pytest.mark.full_tier
def test_a_server_is_gated_and_nothing_that_is_stored_holds_its_key(suite, monkeypatch, workers):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    suite.write("prompts.jsonl", '{"id": 1, "Prompt": "Say hello."}\n')
    suite.test("""
        import os

        @pytest.fixture
        def infer_model():
            return os.environ["URL"]

        @pytest.mark.infer(dataset="prompts.jsonl", timeout=20)
        def test_server(infer):
            infer.generate(max_tokens=3)
    """)
    runs = []
    for flag, behaviour in [
        ("save-baseline", {}),
        ("baseline", {"prompt_s": 0.15}),
        ("baseline", {"fault": 401}),
    ]:
        with serving(**behaviour) as server:
            monkeypatch.setenv("URL", server.url)
            runs.append(suite.run(workers, f"--infer-{flag}=base", "--infer-report=page.md", "-l"))
    saved, slower, refused = (run.results[0] for run in runs)
    assert (saved["outcome"], saved["backend"], saved["precision"]) == ("passed", "openai", "served")
    assert "load_ms" not in saved["metrics"]
    assert "ttft_ms regressed" in slower["message"]
    assert "status 401" in refused["message"]
    stored = [file.read_text() for file in (suite.path / "page.md", suite.path / "base/results.json")]
    assert KEY[:10] not in json.dumps([stored, [[run.text, run.results] for run in runs]])


def test_two_servers_are_compared_and_what_a_server_cannot_do_is_said(suite):
    with serving() as fast, serving(prompt_s=0.05) as slow:
        suite.test(f"""
            pytestmark = pytest.mark.infer(model="{fast.url}", max_duration=3)

            def test_compared(infer):
                assert infer.compare(model="{slow.url}", max_tokens=3).ttft_speedup > 1

            @pytest.mark.infer(precisions=["int8"])
            def test_precision(infer):
                infer.generate("Hello")

            def test_logits(infer):
                infer.benchmark()
        """)
        run = suite.run("-o", "infer_backend=cpu")
    run.assert_outcomes(passed=1, skipped=1, failed=1)
    assert "A server gives text and no logits" in run.text
    run = suite.run("--infer-option=api_key=sk-secret")
    assert "A server's key cannot be an option" in run.text
    assert "sk-secret" not in run.text + json.dumps(run.results)


def test_a_key_among_the_options_is_refused_when_a_fixture_names_the_server(suite):
    with serving() as server:
        suite.test(f"""
            @pytest.fixture
            def infer_model():
                return "{server.url}"

            def test_server(infer):
                infer.generate("Hello")
        """)
        run = suite.run("--infer-option=openai:api_key=sk-secret")
    assert "A server's key cannot be an option" in run.text
    assert "sk-secret" not in run.text + json.dumps(run.results)


def test_init_writes_no_key_into_a_test(tmp_path):
    target = tmp_path / "test_server.py"
    with serving() as server:
        text = command("init", server.url, "--option=api_key=sk-secret", "-o", target).text
    assert "A server's key cannot be an option" in text
    assert not target.exists()


def test_a_name_that_ollama_lists_with_its_tag_is_taken_without():
    with serving(models=["tiny:latest", "other"]) as server:
        timed(server.url, model="tiny")
    assert server.requests[0]["model"] == "tiny"
