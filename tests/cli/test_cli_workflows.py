import json
import os
import shutil
import subprocess
import sys

import onnx_models
import pytest
from locations import DOUBLES, ROOT
from prerequisites import absent
from repository import git

from pytest_infer.results import results_file

yaml = pytest.importorskip("yaml")

DOCS = ROOT / "docs"


def test_actionlint_accepts_the_github_workflows():
    if not (actionlint := shutil.which("actionlint")):
        absent("actionlint is not on PATH")
    workflows = sorted(DOCS.glob("ci/github-*.yml"))
    run = subprocess.run([actionlint, *workflows], capture_output=True, text=True)
    assert (len(workflows), run.returncode) == (2, 0), run.stdout + run.stderr


def test_the_manual_links_each_file():
    assert all(f"(ci/{file.name})" in (DOCS / "ci.md").read_text() for file in DOCS.glob("ci/*"))


def github(name):
    """The variables, then the scripts for the main branch, for a pull request and for accepting."""
    job = yaml.safe_load((DOCS / "ci" / name).read_text())["jobs"]["measure"]
    scripts = {step.get("name", "")[:11]: step.get("run") for step in job["steps"]}
    return job["env"], scripts["Compare mai"], scripts["Compare the"], scripts["Accept toda"]


def gitlab():
    jobs = yaml.safe_load((DOCS / "ci" / "gitlab.yml").read_text())
    rules = jobs[".models"]["rules"] + jobs[".accept"]["rules"]
    change, main, accept = (rule["variables"]["MODE"] for rule in rules)
    # GitLab.com lets nobody set a pipeline's variables by default, so accepting is a job of its own.
    assert (rules[-1]["when"], jobs["accept models"]["extends"]) == ("manual", ["models", ".accept"])
    script = "\n".join(jobs[".models"]["script"])
    return jobs["models"]["variables"], *(f"MODE={mode}\n{script}" for mode in (main, change, accept))


@pytest.mark.parametrize("job", [lambda: github("github-hosted.yml"), gitlab], ids=["github", "gitlab"])
@pytest.mark.full_tier
def test_the_hosted_jobs_save_on_main_fail_a_worse_change_and_accept_it(suite, quick_commands, job):
    pytest.importorskip("matplotlib")
    for name, arguments in {"pytest": suite.arguments, "pytest-infer": []}.items():
        suite.write(
            f".venv/bin/{name}", f'#!/bin/sh\nexec {quick_commands / name} {" ".join(arguments)} "$@"\n'
        ).chmod(0o755)
    onnx_models.mlp("m.onnx")
    suite.write("pytest.ini", "[pytest]\ninfer_baseline = baseline")
    suite.test("""
        @pytest.mark.infer(model="m.onnx")
        def test_m(infer):
            infer.record("score", float(open("score.txt").read()))
    """)
    suite.write("score.txt", "0.9")
    git(suite.path, "init", "--quiet")
    git(suite.path, "add", "score.txt", "m.onnx", "pytest.ini", "test_model.py")
    git(suite.path, "commit", "--quiet", "--message=Add a model")
    git(suite.path, "update-ref", "refs/remotes/origin/main", "HEAD")
    variables, on_main, on_change, accept = job()
    variables |= {"GITHUB_BASE_REF": "main", "CI_MERGE_REQUEST_DIFF_BASE_SHA": "origin/main"}
    environment = {**os.environ, **variables, "PATH": f"{suite.path}/.venv/bin:{os.environ['PATH']}"}
    for script, score, status, kept in [
        (on_main, 0.9, 0, 0.9),
        (on_change, 0.5, 1, 0.9),
        (accept, 0.5, 0, 0.5),
    ]:
        suite.write("score.txt", str(score))
        run = subprocess.run(["sh", "-ec", script], env=environment, capture_output=True, text=True)
        assert (run.returncode, "score regressed" in run.stdout) == (status, status == 1), (
            run.stdout + run.stderr
        )
        (entry,) = results_file.read(suite.path / "baseline" / "results.json").results
        assert entry.metrics["score"] == kept
    assert (suite.path / "reports" / "report.html").exists()


def comment_step(name):
    jobs = yaml.safe_load((DOCS / "ci" / name).read_text())
    if name == "gitlab.yml":
        return jobs[".comment"]["script"][0]
    assert (jobs["permissions"], jobs["jobs"]["measure"].get("permissions")) == ({"contents": "read"}, None)
    job = jobs["jobs"]["comment"]
    assert job["permissions"] == {"pull-requests": "write"}
    assert not any("checkout" in step.get("uses", "") for step in job["steps"])
    return job["steps"][-1]["run"]


@pytest.mark.parametrize("name", ["github-hosted.yml", "github-device.yml", "gitlab.yml"])
def test_one_comment_is_kept_up_to_date_and_a_token_that_cannot_write_fails_nothing(tmp_path, name):
    if not shutil.which("jq"):
        absent("jq is not on PATH")
    for program in ("gh", "glab"):
        (tmp_path / program).write_text(
            f'#!/bin/sh\nexec {sys.executable} -I {DOUBLES}/forge.py {program} "$@"\n'
        )
        (tmp_path / program).chmod(0o755)
    others = [
        {
            "id": 0,
            "body": "<!-- pytest-infer: models --> quoted",
            "user": {"login": "a"},
            "author": {"id": 1},
        },
        {"id": 1, "body": "Coverage rose.", "user": {"login": "github-actions[bot]"}, "author": {"id": 7}},
    ]
    (store := tmp_path / "comments.json").write_text(json.dumps(others))
    (tmp_path / "reports").mkdir()
    variables = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "COMMENTS": str(store)}
    variables |= {"GITHUB_WORKFLOW": "models", "GH_REPO": "o/r", "NUMBER": "5", "CI_JOB_NAME": "models"}
    variables |= {"CI_MERGE_REQUEST_PROJECT_ID": "1", "CI_MERGE_REQUEST_IID": "5", "CI_SERVER_URL": "unused"}

    def bodies_after(report, token):
        for file in ("report.md", "reports/report.md"):
            (tmp_path / file).write_text(report)
        tokens = {"GH_TOKEN": token or "read-only", "INFER_COMMENT_TOKEN": token}
        subprocess.run(["sh", "-ec", comment_step(name)], cwd=tmp_path, env=variables | tokens, check=True)
        comments = json.loads(store.read_text())
        assert comments[:2] == others
        return [each["body"].partition("\n")[2] for each in comments[2:]]

    assert bodies_after("from a fork", "") == []
    assert bodies_after("red `$(id)`", "t") == ["red `$(id)`"]
    assert bodies_after("green", "t") == ["green"]
