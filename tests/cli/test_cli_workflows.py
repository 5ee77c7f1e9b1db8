import os
import shutil
import subprocess

import onnx_models
import pytest
from locations import ROOT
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
