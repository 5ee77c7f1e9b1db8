"""Each failure's own advice accepts it, for that case alone."""

import re
import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from repository import Repository, git

from pytest_infer.results.schema import Check, Result
from pytest_infer.verdicts import acceptance
from pytest_infer.verdicts.acceptance import Acceptances


def advised(row):
    return shlex.split(row["message"].splitlines()[-1])


@pytest.mark.parametrize("where", ["flag", "ini", "addopts", "variable"])
def test_the_advised_command_saves_one_case_with_the_projects_own_flags(clocked, monkeypatch, where, workers):
    clocked.models(a=1, b=1)
    clocked.save("--infer-batches=2")
    clocked.models(a=1.2, b=1.2)
    adding = "".join(
        f"    parser.addoption('--{name}', required=True)\n" for name in ("size", "api-key", "kind")
    )
    conftest = clocked.suite.path / "conftest.py"
    conftest.write_text(
        (conftest.read_text() if conftest.exists() else "") + f"\ndef pytest_addoption(parser):\n{adding}"
    )
    settings = {"ini": "\ninfer_baseline = base", "addopts": " --infer-baseline base"}
    clocked.suite.write("pytest.ini", f"[pytest]\naddopts = --kind='a b'{settings.get(where, '')}")
    monkeypatch.setenv("PYTEST_ADDOPTS", "--infer-baseline=base" * (where == "variable"))
    flags = [
        "--infer-batches=2",
        "--size=2",
        "--api-key=hush",
        "test_model.py",
        *["--infer-baseline=base"] * (where == "flag"),
    ]
    command = advised(clocked.run(*flags, workers).results[0])
    assert "--api-key=YOURS" in command
    with monkeypatch.context() as patched:
        if where == "variable":
            patched.setenv(*command[1].split("=", 1))
        clocked.suite.run(*command[command.index("pytest") + 1 :]).assert_outcomes(passed=1)
    assert [row["outcome"] for row in clocked.run(*flags).results] == ["passed", "failed"]


def test_the_advised_commit_accepts_one_change_of_one_case_until_it_is_merged(suite):
    def outcomes(against="main"):
        run = project.run("--infer-batches=1,2", against=against)
        return run, [row["outcome"] for row in run.results]

    project = Repository(suite)
    project.branch()
    project.edit("src/pkg/network.py", "1.0", "1.2")
    project.commit()
    git(project.path, *advised(outcomes()[0].results[0])[1:])
    run, found = outcomes()
    assert (found, "1 accepted by a commit" in run.text) == (["passed", "failed"], True)
    project.edit("src/pkg/network.py", "1.2, 1", "1.2, -1")
    assert outcomes()[1] == ["failed", "failed"]
    project.edit("src/pkg/network.py", "1.2, -1", "1.4, 1")
    assert outcomes()[1] == outcomes("HEAD")[1] == ["failed", "failed"]


def test_a_slowdown_has_one_number_everywhere(clocked):
    clocked.models(net=1)
    clocked.save()
    clocked.models(net=1.138)
    run = clocked.check(*(f"--infer-report=page.{suffix}" for suffix in ("md", "html")))
    pages = [(clocked.suite.path / f"page.{suffix}").read_text() for suffix in ("md", "html")]
    for text in (run.results[0]["message"], run.text, *pages):
        assert "-12%" in text
        assert not re.search(r"\+1[34](\.[0-9])?%", text)


def test_a_breach_says_which_marker_to_change(clocked):
    clocked.models(net=1)
    test = clocked.suite.path / "test_model.py"
    test.write_text(test.read_text() + "\npytestmark = pytest.mark.infer_limits(min_qps=2000)\n")
    message = clocked.run().results[0]["message"]
    assert "marker on test_model.py. For this case alone" in message
    assert 'precision="fp32", batch=1' in message


def test_lines_of_commit_messages():
    found = Acceptances.in_messages(
        "Subject\n\n* infer-accept: qps=20% top1=0.01 a b/t.py::test\r\nInfer-Accept: qps=-30% a "
        "b/t.py::test[cpu-x=1]\nInfer-Accept: t.py::test\nInfer-Accept: qps=3 t.py::other\n"
    )
    assert found.of("a b/t.py::test[cpu-x=1]") == {"qps": "-30%", "top1": "0.01"}
    assert (found.of("a b/t.py::test[cpu]")["qps"], found.of("t.py::other")) == ("20%", {})
    assert len(found.problems) == 2


def test_a_later_line_wins_and_a_change_may_have_its_sign():
    found = Acceptances.in_messages(
        "Infer-Accept: f1=0.5 p99_ms=+60% a/t.py::test[x]\nInfer-Accept: f1=-0.01 a/t.py::test\n"
        "Infer-Accept: f1=0.9 t.py::test"
    )
    assert found.of("a/t.py::test[x]") == {"f1": "0.01", "p99_ms": "60%"}
    (note,) = found.notes_for("a/t.py::test[x]")
    assert "from the repository's root, as in a/t.py::test" in note


AWKWARD = st.text(st.sampled_from("a1= :\"'\\/[]#!$\n\t\x1bé."), min_size=1, max_size=8)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(AWKWARD, AWKWARD, AWKWARD.filter(str.isprintable))
def test_the_printed_line_works_for_any_test_id_and_metric(folder, parameter, metric):
    test = f"{folder}/t.py::test[{parameter}]"
    failed = [
        Check(metric=metric, kind="stored", verdict="unjudged"),
        Check(metric="qps", kind="paired", verdict="regressed", passing="-20%"),
    ]
    line = acceptance.line_for(Result(id=test, test=test), failed)
    assert line.isprintable()
    message = shlex.split(acceptance.command([line]))[-1]
    assert Acceptances.in_messages(message).of(test) == {metric: "unjudged", "qps": "-20%"}
