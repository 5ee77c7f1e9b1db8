"""Which of a stream's events are tokens, and what its answer is."""

import json
from contextlib import closing
from functools import partial

import httpx
import pytest

from pytest_infer import Case
from pytest_infer.backends.openai.backend import ServerEngine
from pytest_infer.backends.text_generator import Prompt, Request
from pytest_infer.child import generation
from pytest_infer.errors import InferError


def chunk(finish=None, **delta):
    return {"choices": [{"delta": delta, "finish_reason": finish}]}


ROLE, TEXT, EMPTY, END = chunk(role="assistant", content=""), chunk(content="x"), chunk(), chunk("length")
CALL = chunk(tool_calls=[{"index": 0, "function": {"name": "f", "arguments": "1"}}])
USAGE = {"choices": [], "usage": {"completion_tokens": 4}}


@pytest.fixture
def replying(monkeypatch):
    """Gives a generator whose server sends these events, each after its wait in ms on a fake clock."""
    now_ns = [0]

    def make(events, bodies=None):
        def stream():
            for wait_ms, event in [*events, (0, "[DONE]")]:
                now_ns[0] += wait_ms * 10**6
                yield event if isinstance(event, bytes) else b"data: %s\n\n" % _text(event).encode()

        def answer(request):
            if request.method == "GET":
                return httpx.Response(404)
            if bodies is not None:
                bodies.append(json.loads(request.content))
            return httpx.Response(200, headers={"content-type": "Text/Event-Stream"}, content=stream())

        monkeypatch.setattr(httpx, "Client", partial(httpx.Client, transport=httpx.MockTransport(answer)))
        case = Case(batch=1, precision="served", device="0", threads=1, options={})
        return closing(ServerEngine("http://127.0.0.1:1/v1", case))

    monkeypatch.setattr(generation, "perf_counter_ns", lambda: now_ns[0])
    return make


def _text(event):
    return event if isinstance(event, str) else json.dumps(event)


def timed(replying, events):
    with replying(events) as engine:
        return generation.Generations(engine.text_generator, ["Hi"], 4, 1, int).run([0], 1)


@pytest.mark.parametrize(
    "events",
    [
        [(1, ROLE), (99, TEXT), (20, TEXT), (20, TEXT), (20, TEXT), (300, END), (300, USAGE)],
        [
            (100, CALL),
            (20, CALL),
            (20, chunk(reasoning="x")),
            (20, TEXT),
            (300, END | {"usage": USAGE["usage"]}),
        ],
        [(100, EMPTY), (20, EMPTY), (20, TEXT), (20, END), (300, USAGE)],
        [(10, EMPTY), (10, EMPTY), (80, TEXT), (20, TEXT), (20, EMPTY), (20, TEXT), (0, USAGE)],
        [(100, TEXT), (20, EMPTY), (20, EMPTY), (20, EMPTY), (300, END)],
    ],
)
def test_each_token_is_timed_at_its_chunk_whatever_that_holds(replying, events):
    series = timed(replying, events)
    assert (series["first_ns"].tolist(), series["gaps_ns"].tolist()) == ([100e6], [20e6] * 3)
    assert (series["latencies_ns"].tolist(), series["in_bursts"]) == ([160e6], False)


@pytest.mark.parametrize(
    "events", [[(100, chunk(content="xxxx")), (50, END), (0, USAGE)], [(100, TEXT), *[(0, TEXT)] * 3]]
)
def test_a_burst_is_noticed(replying, events):
    assert timed(replying, events)["in_bursts"]


@pytest.mark.parametrize(
    ("events", "said"),
    [
        ([(0, b"data: "), *[(0, b"x" * 65536)] * 10_000], "more than 1 MB"),
        ([(0, "[" * 100_000)], "64 levels"),
        ([(0, '{"a":' * 70 + "1" + "}" * 70)], "64 levels"),
        ([(0, TEXT), (0, chunk("abort"))], "failed in the middle"),
        ([(0, EMPTY)] * 20_000, "events for 4 tokens"),
    ],
)
def test_an_event_past_a_limit_or_that_aborts_is_refused(replying, events, said):
    with pytest.raises(InferError, match=said):
        timed(replying, events)


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([chunk(reasoning_content="Hm"), chunk(content="Paris"), chunk("stop")], ("Paris", False)),
        ([TEXT, END], ("x", True)),
        ([CALL, chunk("tool_calls")], ('[{"name": "f", "arguments": "1"}]', False)),
    ],
)
def test_an_answer_ends_where_the_model_ends_it(replying, events, expected):
    messages, bodies = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}], []
    prompt = Prompt.parse(str(Prompt(messages, {"seed": 1})))
    with replying([(0, each) for each in events], bodies) as engine:
        assert engine.text_generator.answer(Request(prompt, 50, 1)) == expected
    assert [bodies[0].get(key) for key in ("messages", "seed", "temperature", "ignore_eos")] == [
        messages,
        1,
        0,
        None,
    ]
