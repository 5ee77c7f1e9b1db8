"""A `Service`: its start, its end, its faults, and its pairs against another revision."""

import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from locations import ROOT
from repository import Repository

from pytest_infer import InputError, Model, Service

APP = (ROOT / "tests/served_app.py").read_text()
HEAD = """
        import json, subprocess, sys, time, urllib.request
        from pathlib import Path

        def call(inputs, url):
            data = json.dumps(inputs["input"].tolist()).encode()
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, data) as reply:
                return json.load(reply)

        COMMAND = [sys.executable, "-S", "app.py", "{port}"]
        DATA = Dataset.from_arrays(np.eye(4, dtype="f"), np.arange(4))
        pytestmark = pytest.mark.infer(model=Service(COMMAND, client=call), dataset=DATA, max_duration=8)
"""


def is_running(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().rpartition(")")[2].split()[0] != "Z"


def have_ended(file):
    pids, deadline_s = file.read_text().split(), time.monotonic() + 10
    while any(map(is_running, pids)) and time.monotonic() < deadline_s:
        time.sleep(0.05)
    return pids and not any(map(is_running, pids))


@pytest.fixture
def children(suite, monkeypatch):
    if sys.platform != "linux":
        pytest.skip("reads /proc")
    monkeypatch.setenv("CHILDREN", str(suite.path / "children"))
    suite.write("app.py", APP)
    return suite.path / "children"


def test_a_service_is_scored_timed_and_stopped_with_its_children(suite, children):
    suite.test(f"""{HEAD}
        def test_it(infer):
            assert infer.accuracy().top1 == 1
            assert infer.benchmark(concurrency=3).p50_ms > 5
            assert infer.benchmark(label="alone").min_ms > 5
    """)
    run = suite.run()
    run.assert_outcomes(passed=1)
    (row,) = run.results
    assert (row["id"], row["model"]) == ("test_model.py::test_it[service-served-b1]", "service")
    assert row["metrics"]["load_ms"] > 5
    assert row["metrics"]["peak_rss_mb"] > 15
    assert "cpu_wait" not in row["metrics"]
    assert have_ended(children)


@pytest.mark.full_tier
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_an_interrupted_run(suite, children, number):
    suite.test(f"""{HEAD}
        def test_it(infer):
            infer.accuracy()
            Path("started").touch()
            infer.benchmark()
    """)
    command = [sys.executable, "-m", "pytest", *suite.arguments, "--infer-duration=100"]
    with subprocess.Popen(
        command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        while not (suite.path / "started").exists() and process.poll() is None:
            time.sleep(0.05)
        os.kill(process.pid, number)
    assert have_ended(children)


def test_each_fault_fails_with_the_end_of_the_output(suite):
    suite.write("app.py", APP)
    suite.write("dies.py", APP.replace("1, 200", "1, None"))
    suite.write("errs.py", APP.replace("1, 200", "1, 500"))
    suite.test(f"""{HEAD}
        def forgets(inputs, url):
            pass

        def run(script, client=call, name=None, **rest):
            return Service([sys.executable, script, "{{port}}"], client=client, name=name or script, **rest)

        @pytest.mark.infer(model=None, timeout=3, models=[
            run("absent.py"), run("dies.py"), run("errs.py"), run("app.py", ready="/other"),
            run("app.py", client=forgets, name="forgets"),
            Service(["no-such-program", "{{port}}"], client=call),
        ])
        def test_it(infer):
            infer.accuracy()
    """)
    run = suite.run()
    messages = {row["model"]: row["message"] for row in run.results}
    expected = {
        "absent.py": ["exited with status 2 before it was ready", "can't open file"],
        "dies.py": ["exited with status 7", "out of luck"],
        "errs.py": ["HTTP Error 500", "the weights are missing"],
        "app.py": ["not ready after 3 s", "/other answers with status 404"],
        "forgets": ["returned NoneType"],
        "service": ["'no-such-program' cannot be started"],
    }
    assert {
        name: [each for each in words if each in messages[name]] for name, words in expected.items()
    } == expected


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"command": "uvicorn app:app --port {port}"}, "must be a list"),
        ({"command": ["uvicorn", "--port", 8000]}, "must hold {port}"),
        ({"command": ["serve", None, "{port}"]}, "holds None"),
        ({"client": "grpc"}, 'Give "openai", "oip"'),
        ({"client": lambda inputs, url: inputs}, "top level of a module"),
        ({"ready": "health"}, "must be a path"),
    ],
)
def test_bad_arguments_are_named(arguments, said):
    with pytest.raises(InputError) as error:
        Service(**{"command": ["serve", "{port}"], **arguments})
    assert said in str(error.value)


def test_only_a_port_on_this_machine_is_left_out_of_a_name(suite):
    assert [Model(f"http://{host}:8000/v1").name for host in ("127.0.0.1", "a.invalid")] == [
        "127.0.0.1",
        "a.invalid:8000",
    ]
    suite.test("""
        @pytest.mark.infer(models=["http://127.0.0.1:1/v1", "http://127.0.0.1:2/v2/models/net"])
        def test_it(infer):
            pass
    """)
    text = suite.run("--collect-only", "-q").text
    assert "[127.0.0.1:1-openai-served-b1]" in text
    assert "[127.0.0.1:2-oip-served-b1]" in text


def project(suite, test):
    repository = Repository(suite)
    repository.write("tests/app.py", APP)
    suite.test(HEAD + test, "project/tests/test_net.py")
    repository.branch()
    return repository


@pytest.mark.full_tier
@pytest.mark.parametrize(
    ("load", "change", "expected"),
    [
        ("concurrency=4", "0.015, 0,", ("qps", "regressed")),
        # Each call takes longer, and several now share the time.
        ("concurrency=8", "0, 0.010,", ("qps", "improved")),
        ("scenario='server', queries_per_s=40", "0.005, 0.020,", ("p50_ms", "regressed")),
    ],
)
def test_each_side_starts_its_own_service_and_they_are_paired_under_load(suite, load, change, expected):
    repository = project(
        suite,
        f"""
        def test_it(infer):
            infer.benchmark({load})
        """,
    )
    repository.edit("tests/app.py", "0.005, 0,", change)
    run = repository.run()
    assert run.checks[expected[0], "paired"] == expected[1]
    assert run.ret == (expected[1] == "regressed")


@pytest.mark.full_tier
def test_a_saved_baselines_commit_is_not_paired_on_weights_that_git_ignores(suite):
    test = """
        @pytest.mark.infer(model=Service([*COMMAND, "net.gguf"], client=call))
        def test_it(infer):
            infer.benchmark(concurrency=2)
    """
    repository = project(suite, test)
    repository.write(".gitignore", "*.gguf")
    repository.write("tests/net.gguf", "old")
    repository.commit()
    repository.run(f"--infer-save-baseline={suite.path / 'base'}", against="")
    repository.write("tests/net.gguf", "new")
    run = repository.run(f"--infer-baseline={suite.path / 'base'}", against="")
    assert ("qps", "paired") not in run.checks
    assert "Both sides loaded tests/net.gguf" in run.text


@pytest.mark.full_tier
def test_the_servers_of_two_fixtures_are_paired_and_the_printed_commit_accepts(suite):
    repository = project(
        suite,
        """
        @pytest.fixture
        def infer_model():
            command = [sys.executable, "-S", Path(__file__).with_name("app.py"), "0"]
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
                yield f"http://127.0.0.1:{server.stdout.readline().strip()}/v1"
                server.kill()

        @pytest.mark.infer(backends=["openai"], model=None)
        def test_it(infer):
            infer.generate("Say Paris", max_tokens=4)
        """,
    )
    repository.edit("tests/app.py", "0.004,", "0.016,")
    run = repository.run()
    assert run.checks["tpot_ms", "paired"] == "regressed"
    assert "has none of its own" not in run.text
    assert "++" not in shlex.join(run.outlines)
    repository.accept(run)
    assert repository.run().checks["tpot_ms", "paired"] != "regressed"


@pytest.mark.full_tier
def test_a_worse_answer_fails_and_both_are_shown(suite):
    repository = project(
        suite,
        """
        WORDS = "Paris Rome Oslo Bern Riga Lima Doha Kyiv Baku Suva Apia Male".split()
        SYSTEM = {"role": "system", "content": "Repeat."}
        ASKED = [([SYSTEM, {"role": "user", "content": word}], word + "s") for word in WORDS]

        @pytest.mark.infer(model=Service(COMMAND), dataset=Dataset.from_samples(ASKED), backends=["openai"])
        def test_it(infer):
            infer.accuracy("exact_match", request={"suffix": "s"})
        """,
    )
    repository.edit("tests/app.py", '"{}"', '"Hello"')
    run = repository.run()
    assert run.checks["exact_match", "stored"] == "regressed"
    assert ("Hellos" in run.text, run.text.count("Romes") >= 2) == (True, True)


@pytest.mark.full_tier
def test_a_capacity_is_plotted_limited_and_gated(suite):
    repository = project(
        suite,
        """
        @pytest.mark.infer_limits(min_capacity_qps=5)
        def test_it(infer):
            found = infer.capacity(max_p50_ms=200)
            assert found.capacity_qps_low <= found.capacity_qps <= found.capacity_qps_high < 200
        """,
    )
    repository.edit("tests/app.py", "0.005, 0,", "0.015, 0,")
    run = repository.run(f"--infer-report={suite.path / 'page.html'}")
    assert (run.checks["capacity_qps", "limit"], run.checks["capacity_qps", "paired"]) == ("ok", "regressed")
    assert "Latency against rate" in (suite.path / "page.html").read_text()
