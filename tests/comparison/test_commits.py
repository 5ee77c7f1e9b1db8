"""Accepting by a commit, and a saved baseline that knows its commit, in real repositories."""

import json

import pytest
from pull_requests import classifier, one_hot
from repository import Repository, git

PAIRED = ("qps", "paired")
SKIPPING = """
    from pathlib import Path

    pytestmark = pytest.mark.infer(model="net.onnx", dataset="data.npz", batches=[1, 2])
    HERE = Path(__file__).parent

    @pytest.mark.skipif(not (HERE / "flag").exists(), reason="no flag")
    def test_marked(infer):
        infer.accuracy()

    def test_body(infer):
        if not (HERE / "flag").exists():
            pytest.skip("no flag")
        infer.accuracy()

    def test_always_skips(infer):
        pytest.skip("on both sides")

    @pytest.mark.infer(model="fixed.onnx")
    def test_partly_unsupported(infer):
        infer.accuracy()
"""


@pytest.fixture
def project(suite):
    return Repository(suite)


def saved(project, *arguments, save=False):
    """A run against a baseline that lies outside the repository."""
    flags = [f"--infer-{flag}={project.suite.path / 'base'}" for flag in ("baseline", "save-baseline")]
    return project.run(*flags[: 1 + save], *arguments, against="")


def entries(project):
    return json.loads((project.suite.path / "base/results.json").read_text())["results"]


@pytest.fixture
def skipping(project):
    classifier(project.path / "tests/net.onnx")
    classifier(project.path / "tests/fixed.onnx", batch=1)
    one_hot(project.path / "tests/data.npz")
    project.suite.test(SKIPPING, "project/tests/test_net.py")
    return project


@pytest.mark.parametrize("mode", ["revision", "baseline"])
def test_a_test_that_begins_to_skip_is_missing_and_fails_until_one_commit_accepts_it(skipping, mode):
    run = skipping.run if mode == "revision" else lambda: saved(skipping, save=True)
    flag = skipping.write("tests/flag", "")
    skipping.branch()
    assert run().ret == 0
    flag.unlink()
    lost = run()
    assert (lost.ret, len(lost.missing), "infer: Failed" in lost.text) == (1, 4, True)
    skipping.accept(lost)
    assert run().ret == 0
    if mode == "baseline":
        assert [entry["model"] for entry in entries(skipping)] == ["fixed"]


def test_a_case_that_the_other_side_skipped_on_a_condition_is_unjudged(skipping):
    skipping.write(
        "tests/test_file.py",
        "import pytest\npytest.importorskip('pkg.extra')\ndef test_it(infer):\n    infer.record('a', 1)",
    )
    skipping.branch()
    for name in ("tests/flag", "src/pkg/extra.py"):
        skipping.write(name, "")
    classifier(skipping.path / "tests/fixed.onnx")
    skipping.commit()
    run = skipping.run()
    run.assert_outcomes(failed=5, passed=2, skipped=2)
    assert "has this case, and skipped it, so there is nothing to compare with: no flag" in run.text
    skipping.accept(run)
    assert skipping.run().ret == 0


def test_a_change_does_not_set_its_own_tolerance_and_a_typed_flag_does(project):
    project.branch()
    project.edit("src/pkg/network.py", "1.0, 1", "1.2, 1")
    project.edit("tests/test_net.py", "dataset=DATA", "dataset=DATA, tolerance='50%'")
    assert project.run().checks[PAIRED] == "regressed"
    assert project.run("--infer-tolerance=50%").ret == 0


def test_code_is_paired_against_the_baselines_commit_and_small_slowdowns_add_up(project):
    project.commit()
    assert saved(project, save=True).ret == 0
    project.edit("src/pkg/network.py", "1.0, 1", "1.03, 1")
    project.commit()
    run = saved(project, "--infer-max-duration=1", save=True)
    assert (run.ret, PAIRED in run.checks) == (0, True)
    project.edit("src/pkg/network.py", "1.03, 1", "1.075, 1")
    project.commit()
    run = saved(project, save=True)
    assert (run.ret, run.checks[PAIRED]) == (1, "regressed")
    project.accept(run)
    assert saved(project, save=True).ret == 0
    # The commit has been taken in, so it excuses nothing further.
    run = saved(project)
    assert (run.ret, "accepted" in run.results[0]) == (0, False)


@pytest.mark.parametrize("lack", ["edited", "untracked", "rewritten"])
def test_where_the_baselines_commit_cannot_be_had_the_stored_check_judges(project, lack):
    project.commit()
    if lack != "rewritten":
        project.write("src/pkg/more.py" if lack == "untracked" else "src/pkg/__init__.py", "# More.")
    saved(project, save=True)
    if lack == "rewritten":
        (project.path / ".git").rename(project.suite.path / "old")
        git(project.path, "init", "--quiet")
        project.write("README.md", "Another history.")
    project.edit("src/pkg/network.py", "1.0, 1", "3.0, 1")
    project.commit()
    run = saved(project)
    assert (PAIRED in run.checks, run.checks["qps", "stored"]) == (False, "regressed")
    assert ("Infer-Accept" in run.text, "save it again" in run.text) == (
        lack != "rewritten",
        lack == "rewritten",
    )


def test_a_score_that_the_baseline_cannot_judge_is_judged_at_its_commit(project):
    project.edit(
        "tests/test_net.py", "infer.benchmark()", "infer.record('sum', infer.run(np.ones((1, 4)))['y'].sum())"
    )
    project.commit()
    saved(project, save=True)
    project.edit("tests/test_net.py", "range(20)", "range(1, 30)")
    assert saved(project).checks["sum", "stored"] == "ok"
    project.edit("src/pkg/network.py", "1.0, 1", "1.0, 0.5")
    assert saved(project).checks["sum", "stored"] == "regressed"


def test_a_committed_baseline_takes_commits_after_its_own_was_squashed_away(project):
    project.edit("tests/test_net.py", "infer.benchmark()", "infer.record('quality', 0.9)")
    project.commit()
    project.run("--infer-save-baseline=base", against="")
    (project.path / ".git").rename(project.suite.path / "old")
    git(project.path, "init", "--quiet")
    project.commit()
    project.edit("tests/test_net.py", "0.9", "0.8")
    project.accept(project.run("--infer-baseline=base", against=""))
    assert project.run("--infer-baseline=base", against="").ret == 0


SIGNS = """
    import numpy as np

    VALUES = np.r_[np.arange(1, 41), np.arange(101, 101 + {added})].astype("f4")
    SAMPLES = np.eye(4, dtype="f4")[np.arange(len(VALUES)) % 4] * VALUES[:, None]

    @pytest.mark.infer(model="signs.py", dataset=Dataset.from_arrays(SAMPLES, np.arange(len(VALUES)) % 4))
    def test_net(infer):
        infer.accuracy("top1")
"""


def write_signs(project, wrong="False", added=0):
    """A model in code, which is `wrong` for the samples whose value `v` meets that condition."""
    answer = f"-x if (lambda v: {wrong})(x.max()) else x"
    project.write(
        "tests/signs.py", f"def load(case):\n    return lambda i: [{{'y': {answer}}} for x in i.values()][0]"
    )
    project.suite.test(SIGNS.format(added=added), "project/tests/test_net.py")
    project.commit()


@pytest.mark.full_tier
def test_code_that_is_wrong_on_new_samples_alone_is_judged_by_the_baselines_commit(project):
    write_signs(project)
    assert saved(project, save=True).ret == 0
    write_signs(project, wrong="v > 100", added=40)
    assert "top1 regressed: 0.5" in saved(project, save=True).text
    assert entries(project)[0]["metrics"]["top1"] == 1


@pytest.mark.full_tier
def test_a_drop_that_a_pull_request_accepted_passes_on_main_and_only_once(project):
    project.write(".gitignore", "stdout\nstderr\n__pycache__\n")
    for wrong in ("False", "v <= 1"):
        write_signs(project, wrong)
        assert saved(project, save=True).ret == 0
    git(project.path, "checkout", "--quiet", "-b", "change")
    write_signs(project, "v <= 9")
    project.accept(project.run())
    git(project.path, "checkout", "--quiet", "main")
    git(project.path, "merge", "--quiet", "--squash", "change")
    git(project.path, "commit", "--quiet", "--no-edit")
    assert (saved(project, save=True).ret, entries(project)[0]["metrics"]["top1"]) == (0, 0.775)
    git(project.path, "checkout", "--quiet", "change")
    git(project.path, "merge", "--quiet", "--no-edit", "main")
    write_signs(project, "v <= 17")
    failed = project.run()
    assert (saved(project).ret, failed.ret) == (1, 1)
    project.accept(failed)
    assert project.run().ret == 0


@pytest.mark.full_tier
@pytest.mark.parametrize(
    ("file", "line", "modes"),
    [
        ("tests/test_net.py", "pytestmark = pytest.mark.xfail(run=False)", 2),
        ("tests/test_net.py", "@pytest.fixture(autouse=True)\ndef give_up():\n    pytest.xfail('later')", 2),
        ("conftest.py", "collect_ignore = ['tests/test_net.py']", 2),
        ("pytest.ini", "testpaths = test_other.py", 1),
    ],
)
def test_a_test_that_the_change_keeps_from_measuring_is_missing(project, file, line, modes):
    project.suite.test("def test_other(infer):\n    infer.record('f', 1)", "project/test_other.py")
    write_signs(project)
    assert saved(project, save=True).ret == 0
    git(project.path, "checkout", "--quiet", "-b", "change")
    with (project.path / file).open("a") as changed:
        changed.write(f"\n{line}\n")
    for run in (project.run, lambda *flags: saved(project, *flags))[:modes]:
        assert ((lost := run()).ret, len(lost.missing)) == (1, 1)
        assert run("--ignore=tests").ret == 0
