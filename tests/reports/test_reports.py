import json
import os
from xml.etree import ElementTree

import pytest

from pytest_infer.errors import InputError
from pytest_infer.reports import files


def test_a_breach_reaches_junit_the_json_report_and_the_hook(suite, workers):
    suite.write(
        "conftest.py",
        """
        import json

        def pytest_infer_results(config, results):
            with open("hook.jsonl", "a") as file:
                print(json.dumps([hasattr(config, "workerinput"), results]), file=file)
        """,
    )
    suite.test("""
        @pytest.mark.infer(model="m.onnx", batches=[16, 8])
        @pytest.mark.infer_limits(max_cost=10)
        def test_it(infer, infer_batch, request):
            request.node.user_properties.append(("own", "kept"))
            infer.record("cost", np.int64(infer_batch), better="lower")
    """)
    run = suite.run(workers, "--junitxml=junit.xml", "--infer-report=new/folder/r.json")
    assert run.ret == 1

    junit = ElementTree.parse(suite.path / "junit.xml").find("testsuite")
    assert [junit.get(key) for key in ("tests", "failures", "errors")] == ["2", "1", "0"]
    case = junit.find("testcase[@name='test_it[cpu-fp32-b16]']")
    assert "cost is 16, above the limit max_cost=10" in case.find("failure").get("message")
    properties = [(each.get("name"), each.get("value")) for each in case.iter("property")]
    assert properties == [("own", "kept"), ("infer.cost", "16")]

    report = json.loads((suite.path / "new/folder/r.json").read_text())
    assert report["schema"] == 2
    assert report["machine"]
    assert report["results"] == run.results
    assert [(row["batch"], row["outcome"], row["source"]) for row in run.results] == [
        (8, "passed", "measured"),
        (16, "failed", "measured"),
    ]
    assert run.results[0]["checks"] == [
        {"metric": "cost", "kind": "limit", "verdict": "ok", "value": 8, "bound": "max", "limit": 10}
    ]

    calls = [json.loads(line) for line in (suite.path / "hook.jsonl").read_text().splitlines()]
    assert calls == [[False, run.results]]
    run.stdout.re_match_lines([r"case +cost +verdict", r".*-b8\] +8 +ok", r".*-b16\] +16! +BREACHED"])


@pytest.mark.parametrize(
    ("name", "explanation"),
    [
        ("r.jsn", "no known format"),
        ("html", "no known format"),
        ("r.gab.json", "needs a direction"),
        ("x" * 300 + ".md", "cannot be written"),
        ("folder.json", "is a folder"),
        ("file/r.json", "cannot be written"),
    ],
)
def test_a_report_that_cannot_be_written_is_found_out_first(tmp_path, name, explanation):
    (tmp_path / "folder.json").mkdir()
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=explanation):
        files.require_writable(tmp_path / name)


@pytest.mark.parametrize(("suffix", "library"), [("html", "jinja2"), ("pdf", "reportlab")])
def test_a_missing_extra_stops_the_run_before_it_starts(suite, monkeypatch, suffix, library):
    suite.write(f"absent/{library}.py", f"raise ImportError('No module named {library}')")
    monkeypatch.setenv("PYTHONPATH", str(suite.path / "absent"), prepend=os.pathsep)
    suite.test("def test_it(infer): open('ran', 'w')")
    run = suite.run(f"--infer-report=r.{suffix}")
    assert run.ret == 4
    assert f"Install the extra `{suffix}` of pytest-infer" in run.text
    assert "Traceback" not in run.text
    assert not (suite.path / "ran").exists()


def test_one_run_writes_every_format_and_the_step_summary(suite, monkeypatch):
    summary = suite.write("summary", "earlier")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary))
    suite.write("m.py", "def load(case): return lambda inputs: {'y': [1]}")
    suite.test("""
        @pytest.mark.infer(model="m.py", batches=[1, 2])
        @pytest.mark.infer_limits(batch=2, min_qps=1e15)
        def test_it(infer):
            infer.benchmark()
    """)
    names = ["r.md", "r.CSV", "r.html", "r.pdf", "bencher.json", "r.gab-bigger.json", "r.gab-smaller.json"]
    run = suite.run("-n2", "-Werror", *(f"--infer-report=out/{name}" for name in names))
    run.assert_outcomes(passed=1, failed=1)
    written = {path.name: path.read_bytes() for path in (suite.path / "out").iterdir()}
    assert sorted(written) == sorted(names)
    assert written.pop("r.pdf").startswith(b"%PDF")
    assert all(b"test_it[python-fp32-b2]" in content for content in written.values())
    throughputs = [each["throughput"]["value"] for each in json.loads(written["bencher.json"]).values()]
    assert throughputs == [row["metrics"]["qps"] for row in run.results]
    assert summary.read_bytes() == b"earlier\n\n" + written["r.md"]


def test_the_step_summary_of_a_red_run_says_so_though_its_cases_passed(suite, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(suite.path / "summary"))
    suite.test("def test_it(infer): infer.record('size', 1)\ndef test_other(): raise KeyboardInterrupt")
    suite.run()
    text = (suite.path / "summary").read_text("utf-8")
    assert text.index("pytest ended with status 2") < text.index("1 case passed")


def test_a_step_summary_that_cannot_be_written_fails_nothing(suite, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(suite.path / "gone/summary"))
    suite.test("def test_it(infer): infer.record('size', 1)")
    run = suite.run()
    assert run.ret == 0
    assert "nothing added to GitHub's step summary" in run.text


def test_installed_but_unused_it_is_invisible(suite, workers, monkeypatch, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("XDG_CACHE_HOME", str(home))
    monkeypatch.setenv("TMPDIR", str(home))
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(home / "summary"))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    suite.write(
        "conftest.py",
        """
        import sys

        def pytest_unconfigure():
            assert not {"numpy", "onnx", "onnxruntime", "tabulate", "filelock"} & set(sys.modules)
        """,
    )
    suite.write("test_plain.py", "import conftest\ndef test_it(): conftest.pytest_unconfigure()")
    plugins = ["-p", "infer", "-p", "xdist", "-p", "no:cacheprovider"]
    run = suite.pytester.runpytest_subprocess(*plugins, workers, "-q", "-Werror")
    assert run.ret == 0
    assert run.errlines == []
    assert [line for line in run.outlines[:-1] if line and "nodes" not in line] == ["." + "[100%]".rjust(78)]
    assert list(home.iterdir()) == []
    left = {path.name for path in suite.path.iterdir() if not path.name.startswith("runpytest")}
    assert left == {"conftest.py", "test_plain.py", "stdout", "stderr"}
