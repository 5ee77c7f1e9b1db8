"""Runs that stop early, ended by real signals."""

import json
import signal
import subprocess
import sys

import pytest
from command import command
from prerequisites import require_full_tier

SUITE = """
    import os, pathlib, time

    @pytest.mark.infer_limits(backend="dla", min_size=1)
    def test_a(infer): infer.record("size", 1, better="higher")

    def test_b(infer):
        infer.record("size", 2, better="higher")
        {stop}

    def test_c(infer): infer.record("size", 3, better="higher")
"""
REPORTS = ["r.json", "r.md", "r.csv"]
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


def run_signalled(suite, how, *arguments):
    """Runs pytest as the leader of a process group of its own, which the second test signals."""
    suite.test(SUITE.format(stop=f"{how}; time.sleep(60)"))
    for name in REPORTS:
        suite.write(name, "an earlier green report")
    reports = [f"--infer-report={name}" for name in REPORTS]
    line = [sys.executable, "-m", "pytest", *suite.arguments, *reports, *arguments]
    return subprocess.run(
        line, cwd=suite.path, start_new_session=True, capture_output=True, text=True, timeout=120
    )


def report_of(suite, name="last-report.json"):
    return json.loads((suite.path / name).read_text())


def outcomes(report):
    return {row["id"].partition("::")[2]: row["outcome"] for row in report["results"]}


@posix
@pytest.mark.parametrize(("workers", "send"), [("-n0", "kill"), ("-n1", "kill"), ("-n1", "killpg")])
def test_after_sigterm_the_finished_rows_are_reported_as_incomplete(suite, monkeypatch, workers, send):
    if (workers, send) == ("-n1", "kill"):
        # execnet gives a worker that got no signal 5 s to end by itself.
        require_full_tier()
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(suite.path / "summary"))
    run = run_signalled(suite, f"os.{send}(os.getpgrp(), {signal.SIGTERM:d})", workers)
    assert run.returncode == 2
    table = run.stdout.partition("= infer =")[2]
    assert "test_a" in table
    assert "INCOMPLETE RUN: pytest was stopped by SIGTERM." in table
    assert "Traceback" not in run.stdout + run.stderr
    report = report_of(suite, "r.json")
    assert outcomes(report) == {"test_a": "passed"}
    assert report["incomplete"] == "pytest was stopped by SIGTERM. 2 of 3 tests did not finish."
    for name in ("r.md", "summary"):
        headline = "\N{LARGE ORANGE DIAMOND} pytest-infer: Incomplete run: 1 case passed"
        assert headline in (suite.path / name).read_text("utf-8")
    assert list(suite.path.glob("*.journal")) == []


@posix
def test_after_kill_9_no_green_report_is_left_and_the_rows_are_recovered(suite):
    assert run_signalled(suite, "os.kill(os.getpid(), 9)").returncode == -signal.SIGKILL
    for name in REPORTS:
        text = (suite.path / name).read_text("utf-8")
        assert "an earlier green report" not in text
        assert "was killed" in text
        assert f"{name}.journal" in text
    with (suite.path / "r.json.journal").open("a") as journal:
        journal.write('{"result": {"id": "torn')
    for source in ("r.json", "r.md.journal"):
        assert "INCOMPLETE RUN" in command("report", source, "-o", "recovered.json").text
        recovered = report_of(suite, "recovered.json")
        assert outcomes(recovered) == {"test_a": "passed"}
        assert "was killed" in recovered["incomplete"]
        assert len(recovered["unused_limits"]) == 1

    # A refused run keeps what can be recovered, and the next run can use it as a baseline.
    suite.test(SUITE.format(stop=""))
    left = {path: path.read_bytes() for path in suite.path.glob("r.*")}
    assert suite.run("--infer-report=r.json", "absent.py").ret == 4
    assert {path: path.read_bytes() for path in suite.path.glob("r.*")} == left
    run = suite.run("--infer-baseline=r.json", "--infer-report=r.md")
    assert [row["checks"][0]["verdict"] for row in run.results] == ["ok", "new", "new"]
    assert "incomplete" not in report_of(suite)
    assert not (suite.path / "r.md.journal").exists()


@pytest.mark.parametrize(
    ("stop", "arguments", "reason"),
    [
        ("assert False", ["-x"], "pytest stopped after 1 failure. 1 of 3 tests did not finish."),
        ("assert False", ["-x", "-n1", "-k", "not test_c"], None),
        (
            "pytest.exit('enough', 0)",
            [],
            "pytest.exit was called with the reason 'enough'. 2 of 3 tests did not finish.",
        ),
        ("os._exit(1)", ["-n1", "--max-worker-restart=0"], "1 of 3 tests did not finish."),
        ("", ["-n1", "test_model.py", "broken.py"], "pytest had 1 error during collection."),
        ("", ["-p", "faulty"], "pytest had an internal error. 2 of 3 tests did not finish."),
    ],
)
def test_a_run_is_incomplete_only_if_tests_were_left(suite, stop, arguments, reason):
    suite.test(SUITE.format(stop=stop))
    suite.write("broken.py", "import absent")
    suite.write("faulty.py", "def pytest_runtest_logstart(nodeid): assert 'test_b' not in nodeid")
    suite.run(*arguments)
    report = report_of(suite)
    assert report.get("incomplete") == reason
    assert outcomes(report)["test_a"] == "passed"
    assert not stop or outcomes(report).get("test_b") != "passed"


@pytest.mark.parametrize("arguments", [["--collect-only"], ["--fixtures"], ["-n1", "--infer-backend=dla"]])
def test_a_run_that_lists_or_is_refused_keeps_a_good_report(suite, arguments):
    suite.test("def test_plain(): pass")
    earlier = suite.write("r.md", "green")
    suite.run("--infer-report=r.md", *arguments)
    assert earlier.read_text() == "green"
    assert not (suite.path / "last-report.json").exists()
    assert list(suite.path.glob("*.journal")) == []


@posix
def test_sigterm_is_left_alone_when_unused_in_a_fork_or_if_it_has_a_handler(suite):
    suite.test("""
        import os, signal

        def test_unused(): assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL

        def test_own_handler(): signal.signal(signal.SIGTERM, print)

        def test_it_is_kept(infer): assert signal.getsignal(signal.SIGTERM) is print

        def test_fork(infer):
            assert callable(signal.getsignal(signal.SIGTERM))
            if (pid := os.fork()) == 0:
                os._exit(signal.getsignal(signal.SIGTERM) != signal.SIG_DFL)
            assert os.waitpid(pid, 0)[1] == 0
    """)
    suite.pytester.runpytest_subprocess(*suite.arguments, "-k", "not fork").assert_outcomes(passed=3)
    suite.run("-k", "fork").assert_outcomes(passed=1)
