import pytest

pytestmark = pytest.mark.usefixtures("new_engines")

FRAGILE = """
    import ctypes, os, resource, signal, sys, time

    ENDS = {
        "segfault": lambda: ctypes.string_at(0),
        "abort": os.abort,
        "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
        "exit": lambda: os._exit(3),
        "sys_exit": lambda: sys.exit(4),
        "hang": lambda: time.sleep(600),
        "raise": lambda: 1 / 0,
        "none": lambda: None,
    }

    def load(case):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        end, fatal_call = case.options["end"], case.options.get("call", 1)
        calls = 0

        def step():
            if calls == fatal_call:
                os.write(2, f"words before {end}\\n".encode())
                ENDS[end]()

        def call(inputs):
            nonlocal calls
            calls += 1
            step()
            return {"y": inputs["input"]}

        step()
        return call
"""

SYMPTOMS = {
    "segfault": "killed by SIGSEGV",
    "abort": "killed by SIGABRT",
    "kill": "killed by SIGKILL (most often the out-of-memory killer",
    "exit": "exited with status 3",
    "sys_exit": "SystemExit: 4",
    "hang": "hung while running fragile",
    "raise": "ZeroDivisionError",
}


@pytest.mark.usefixtures("workers_in_full_tier")
def test_each_death_of_a_runtime_fails_one_test_and_the_next_runs(suite, workers):
    suite.write("fragile.py", FRAGILE)
    text = "pytestmark = pytest.mark.infer(model='fragile.py')\n"
    for end in SYMPTOMS:
        text += f"""
@pytest.mark.infer(options={{"end": "{end}"}}, timeout={2 if end == "hang" else 600})
def test_{end}(infer):
    infer.run([1.0])

@pytest.mark.infer(options={{"end": "none"}})
def test_after_{end}(infer):
    assert infer.run([1.0])["y"] == [1.0]
"""
    suite.test(text)
    run = suite.run(workers)
    run.assert_outcomes(passed=len(SYMPTOMS), failed=len(SYMPTOMS))
    for end, symptom in SYMPTOMS.items():
        message = run.rows[f"test_{end}[python-fp32-b1]"]["message"]
        assert symptom in message
        assert message.endswith(f"The runtime's last output:\n  words before {end}")
    assert "words before none" not in run.text
    assert "pytest_infer/" not in run.text


def test_a_crash_names_the_step_and_can_be_expected(suite):
    suite.write("fragile.py", FRAGILE)
    suite.test("""
        DATA = Dataset.from_arrays(np.eye(4), range(4))
        pytestmark = pytest.mark.infer(model="fragile.py", dataset=DATA)

        @pytest.mark.infer(options={"end": "segfault", "call": 0})
        def test_loading(infer):
            infer.run([1.0])

        @pytest.mark.infer(options={"end": "segfault", "call": 6})
        def test_timing(infer):
            infer.benchmark()

        @pytest.mark.xfail(raises=EngineError, strict=True)
        @pytest.mark.infer(options={"end": "abort", "call": 3})
        def test_expected(infer):
            infer.accuracy()

        @pytest.mark.infer(options={"end": "abort", "call": 2})
        def test_caught(infer):
            with pytest.raises(EngineError, match="SIGABRT"):
                infer.accuracy()
            assert infer.run([1.0])["y"] == [1.0]
    """)
    run = suite.run()
    run.assert_outcomes(failed=2, xfailed=1, passed=1)
    assert "while loading fragile" in run.rows["test_loading[python-fp32-b1]"]["message"]
    assert "while timing fragile" in run.rows["test_timing[python-fp32-b1]"]["message"]


def test_a_runtime_that_dies_between_calls_is_loaded_again(suite):
    suite.write(
        "pid.py",
        """
        import os
        def load(case):
            return lambda inputs: {"pid": [os.getpid()]}
        """,
    )
    suite.test("""
        import os, signal

        @pytest.mark.infer(model="pid.py", dataset=Dataset.from_arrays(np.eye(4), range(4)))
        def test_it(infer):
            (pid,) = infer.run([1.0])["pid"]
            os.kill(pid, signal.SIGKILL)
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
            with pytest.raises(EngineError, match="SIGKILL"):
                infer.accuracy()
            assert infer.run([1.0])["pid"] != [pid]
    """)
    suite.run().assert_outcomes(passed=1)


def test_chatter_is_hidden_on_success_even_without_capture(suite):
    suite.write("fragile.py", "print('banner')\nimport os\nos.write(1, b'banner')\nload = lambda case: dict")
    suite.test("""
        @pytest.mark.infer(model="fragile.py")
        def test_it(infer):
            infer.run([1.0])
    """)
    run = suite.run("-s", "-rA")
    run.assert_outcomes(passed=1)
    assert "banner" not in run.text


def test_in_process_runs_in_pytest_and_keeps_the_traceback(suite):
    suite.write(
        "own.py",
        """
        import os
        import numpy as np

        def load(case):
            buffer = np.zeros(1)

            def call(inputs):
                buffer[0] = 1 / int(inputs["input"][0])
                inputs["input"][0] = 9
                return {"pid": os.getpid(), "y": buffer}

            return call
        """,
    )
    suite.test("""
        import os
        pytestmark = pytest.mark.infer(model="own.py")

        def test_same_process(infer):
            assert infer.run([1])["pid"] == os.getpid()

        def test_arrays_are_not_shared(infer):
            given = np.array([1])
            first, second = infer.run(given), infer.run([2])
            assert (given[0], first["y"][0], second["y"][0]) == (1, 1, 0.5)

        def test_raises(infer):
            infer.run([0])
    """)
    run = suite.run("--infer-in-process")
    run.assert_outcomes(passed=2, failed=1)
    run.stdout.fnmatch_lines(["own.py:*: ZeroDivisionError"])
    assert "no guard against a crash" in run.rows["test_same_process[python-fp32-b1]"]["notes"][0]


def test_a_build_has_a_time_limit_of_its_own(suite):
    suite.write(
        "slow.py",
        """
        import time
        from pytest_infer.backends.python import PythonBackend

        class Builder(PythonBackend):
            def build(self, job):
                time.sleep(float(job.case.options["seconds"]))
                return job.model
        """,
    )
    suite.write("model.py", "def load(case): return lambda inputs: {'y': 1}")
    suite.test("""
        @pytest.mark.infer(model="model.py", backends=["slow:Builder"])
        def test_it(infer):
            infer.run({})
    """)
    run = suite.run("--infer-option=seconds=600", "--infer-build-timeout=0.3")
    assert "raise --infer-build-timeout" in run.text
