"""`infer.generate()` on a `.py` model whose tokens advance a fake clock."""

import json

import pytest
from repository import Repository

MODEL = """
    from contextlib import nullcontext

    from pytest_infer.child import generation, linux, trackers

    PROMPT_MS, TOKEN_MS, LAST_MS = {prompt_ms}, {token_ms}, {last_ms}

    class Talker:
        def __init__(self):
            self.now_ns, self.seen = 0, set()
            generation.perf_counter_ns = trackers.perf_counter_ns = lambda: self.now_ns + 1
            linux.foreign_waits = lambda: nullcontext(lambda: 0)
            linux.cpu_waits_ns = dict

        def generate(self, prompt, max_tokens):
            self.now_ns += round((1 if prompt in self.seen else PROMPT_MS) * 1e6)
            self.seen.add(prompt)
            yield prompt
            for left in reversed(range(max_tokens - 1)):
                self.now_ns += round((TOKEN_MS if left else LAST_MS) * 1e6)
                yield "!"

    def load(case):
        return Talker()
"""
TEST = """
    @pytest.mark.infer(model="model.py", max_duration=2)
    def test_talker(infer):
        infer.generate(["Hi", "Hello"], max_tokens=5)
"""


def model(prompt_ms=100, token_ms=10, last_ms=None):
    return MODEL.format(prompt_ms=prompt_ms, token_ms=token_ms, last_ms=last_ms or token_ms)


def verdicts(run, kind):
    (row,) = run.results
    return verdicts_of(row, kind)


def verdicts_of(row, kind):
    timings = ("ttft_ms", "tpot_ms")
    return [
        check["verdict"] for check in row["checks"] if check["kind"] == kind and check["metric"] in timings
    ]


@pytest.mark.usefixtures("workers_in_full_tier")
def test_the_metrics_are_those_of_vllm_and_no_timed_prompt_is_cached(suite, workers):
    suite.write("model.py", model(last_ms=70))
    suite.write("prompts.txt", "\ufeffHi\r\n\r\nHello there\r\n")
    suite.test("""
        @pytest.mark.infer(model="model.py", dataset="prompts.txt")
        @pytest.mark.infer_limits(max_ttft_ms=101, min_cold_tokens_per_s=5)
        def test_talker(infer):
            made = infer.generate(max_tokens=5)
            assert made.texts == ["Hi!!!!", "Hello there!!!!"]
            assert (made.ttft_ms, made.ttft_p75_ms, made.tpot_ms, made.tpot_p99_9_ms) == (100, 100, 25, 25)
            assert (made.itl_p50_ms, made.itl_p99_ms, made.tokens_per_s) == (10, 70, pytest.approx(25))
            assert (made.requests, made.token_gaps) == (6, 24)
            assert "tpot_ms" not in infer.generate("Hi", max_tokens=1, label="cold")
    """)
    run = suite.run(workers, "--infer-report=page.html", "--infer-report=page.bencher.json")
    run.assert_outcomes(passed=1)
    assert "100.0~ 70.00~" in run.text
    assert "Latency distribution" in (suite.path / "page.html").read_text()
    (tracked,) = json.loads((suite.path / "page.bencher.json").read_text()).values()
    assert tracked["tpot_ms"] == {"value": 25}


def test_a_limit_on_a_percentile_takes_enough_requests_or_is_not_settled(suite):
    suite.write("model.py", model(last_ms=70))
    limits = {"ttft_p90_ms": 101, "ttft_p99_9_ms": 101, "itl_p90_ms": 50, "tpot_ms": 20}
    marks = [f"pytest.param(0, marks=pytest.mark.infer_limits(max_{n}={v}))" for n, v in limits.items()]
    suite.test(f"""
        @pytest.mark.infer(model="model.py")
        @pytest.mark.parametrize("_", [{", ".join(marks)}])
        def test_talker(infer, _):
            infer.generate("Hi", max_tokens=5)
    """)
    found = {row["checks"][0]["metric"]: row for row in suite.run().results}
    assert [found[name]["checks"][0]["verdict"] for name in limits] == [
        "ok",
        "inconclusive",
        "breached",
        "breached",
    ]
    assert found["ttft_p90_ms"]["metrics"]["requests"] >= 64
    assert "it takes at least 6636 requests" in found["ttft_p99_9_ms"]["checks"][0]["message"]
    assert "token gaps were slower" in found["itl_p90_ms"]["message"]


def test_requests_are_in_flight_at_once(suite):
    suite.write(
        "model.py",
        """
        import threading, time

        class Talker:
            caches_prompts, busy, most, lock = False, 0, 0, threading.Lock()

            def generate(self, prompt, max_tokens):
                with self.lock:
                    self.busy += 1
                    self.most = max(self.most, self.busy)
                time.sleep(0.05)
                with self.lock:
                    self.busy -= 1
                while True:
                    yield prompt.encode()

            def __call__(self, inputs):
                return {"most": self.most}

        def load(case):
            return Talker()
        """,
    )
    suite.test("""
        @pytest.mark.infer(model="model.py")
        def test_talker(infer):
            made = infer.generate(["a", "b"], max_tokens=2, concurrency=3)
            assert (made.texts, made.requests % 3, infer.run({})["most"]) == (["aa", "bb"], 0, 3)
    """)
    suite.run().assert_outcomes(passed=1)


@pytest.mark.full_tier
def test_what_cannot_be_timed_says_why(suite):
    bodies = {
        "short": ("yield 'a'", "yielded 1 of the 4 tokens"),
        "listed": ("return ['a'] * max_tokens", "returned list, so its tokens cannot be timed"),
        "raising": ("yield 1 / 0", "ZeroDivisionError"),
        "hanging": ("yield __import__('time').sleep(60)", "hung while generating"),
    }
    for name, (body, _) in bodies.items():
        suite.write(
            f"{name}.py",
            f"class M:\n    def generate(self, prompt, max_tokens): {body}\nload = lambda _: M()",
        )
    suite.write("plain.py", "load = lambda case: lambda inputs: inputs")
    suite.test(f"""
        @pytest.mark.infer(models={[f"{name}.py" for name in [*bodies, "plain"]]}, batches=[1, 2], timeout=2)
        def test_talker(infer):
            infer.generate("Hi", max_tokens=4)

        @pytest.mark.infer(model="short.py")
        @pytest.mark.parametrize("given", [{{"prompts": []}}, {{"prompts": ["a", 1]}}, {{"max_tokens": 0}}])
        def test_arguments(infer, given):
            with pytest.raises(InputError, match="no prompts|Prompt 2 is 1|max_tokens"):
                infer.generate(**given)
    """)
    run = suite.run()
    run.assert_outcomes(failed=5, skipped=5, passed=3)
    for name, (_, said) in (bodies | {"plain": ("", "cannot generate")}).items():
        assert said in run.rows[f"test_talker[{name}-python-fp32-b1]"]["message"]


@pytest.mark.full_tier
def test_a_pull_request_is_judged_on_the_first_token_and_the_later_ones_apart(suite):
    changes = {
        "first": ({"prompt_ms": 120}, ["regressed", "ok"], "Each later token did not get slower"),
        "later": ({"token_ms": 12}, ["ok", "regressed"], "The first token did not get slower"),
        "both": ({"prompt_ms": 120, "token_ms": 12}, ["regressed", "regressed"], "tpot_ms regressed"),
        "slight": ({"prompt_ms": 101}, ["ok", "ok"], ""),
    }
    repository = Repository(suite)
    for name in changes:
        repository.write(f"tests/{name}.py", model())
    models = f"models={[f'{name}.py' for name in changes]}"
    suite.test(TEST.replace('model="model.py"', models), "project/tests/test_net.py")
    repository.branch()
    for name, (change, _, _) in changes.items():
        repository.write(f"tests/{name}.py", model(**change))
    run = repository.run()
    run.assert_outcomes(failed=3, passed=1)
    for name, (_, expected, said) in changes.items():
        row = run.rows[f"test_talker[{name}-python-fp32-b1]"]
        assert verdicts_of(row, "paired") == expected
        assert said in row.get("message", "")


def test_a_baseline_judges_stored_timings_and_keeps_its_bar(suite):
    def run(*flags, **times):
        suite.write("model.py", model(**times))
        return suite.run("--infer-baseline=base", *flags)

    def saved():
        (entry,) = json.loads((suite.path / "base/results.json").read_text())["results"]
        return entry["metrics"]["ttft_ms"], entry["metrics"]["tpot_ms"]

    suite.test(TEST)
    save = "--infer-save-baseline=base"
    assert verdicts(run(save), "stored") == ["new"]
    assert verdicts(run(token_ms=20), "stored") == ["ok", "regressed"]
    assert verdicts(run(save, prompt_ms=50, token_ms=13), "stored") == ["improved", "ok"]
    assert saved() == (100, 10)
    run(save, prompt_ms=50)
    assert saved() == (50, 10)
    suite.test(TEST.replace("max_tokens=5", "max_tokens=6"))
    assert verdicts(run(save, prompt_ms=500), "stored") == ["unjudged"]
    assert saved() == (50, 10)


def test_compare_gives_each_part_its_own_speedup(suite):
    suite.write("model.py", model())
    suite.write("other.py", model(prompt_ms=200, token_ms=5))
    suite.test("""
        @pytest.mark.infer(model="model.py", max_duration=2)
        @pytest.mark.infer_limits(min_ttft_speedup=1.9)
        def test_talker(infer):
            infer.generate("Hi", max_tokens=5)
            found = infer.compare("other.py")
            assert (found.ttft_speedup, found.tpot_speedup) == pytest.approx((2, 0.5))
            assert found.speedup == pytest.approx(220 / 140)
    """)
    suite.run().assert_outcomes(passed=1)


def test_a_slowdown_of_the_long_prompts_alone_does_not_pass(suite):
    repository = Repository(suite)
    repository.write("tests/model.py", model())
    suite.test(
        TEST.replace('["Hi", "Hello"]', '["a" * n for n in range(1, 33)]'), "project/tests/test_net.py"
    )
    repository.branch()
    repository.write(
        "tests/model.py", model().replace("else PROMPT_MS)", "else PROMPT_MS * (1 + (len(prompt) > 22)))")
    )
    assert verdicts(repository.run(), "paired") == ["regressed", "ok"]


@pytest.mark.parametrize(("token_ms", "verdict"), [(10, "ok"), (0.001, "breached")])
def test_tokens_in_one_burst_keep_no_limit_on_the_later_tokens(suite, token_ms, verdict):
    as_a_server = "    from pytest_infer.backends.text_generator import TextGenerator\n"
    suite.write("model.py", model(token_ms=token_ms) + as_a_server + "    TextGenerator.yields_chunks = True")
    suite.test("""
        @pytest.mark.infer(model="model.py")
        @pytest.mark.infer_limits(max_ttft_ms=101, max_tpot_ms=20, max_itl_p50_ms=20)
        def test_talker(infer):
            infer.generate("Hi", max_tokens=5)
    """)
    run = suite.run()
    found = {check["metric"]: check["verdict"] for check in run.results[0]["checks"]}
    assert found == {"ttft_ms": "ok", "tpot_ms": verdict, "itl_p50_ms": verdict}
    assert ("arrived in bursts" in run.text) == (verdict == "breached")
