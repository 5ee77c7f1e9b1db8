"""`--infer-against`, in real repositories."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from pull_requests import classifier, one_hot
from repository import Repository, git

PAIRED, TOP1 = ("qps", "paired"), ("top1", "stored")


@pytest.fixture
def project(suite):
    return Repository(suite)


def slow_down(project):
    project.edit("src/pkg/network.py", "1.0, 1", "1.1, 1")


def test_slower_code_is_red_and_each_load_has_a_process_of_its_own(project, monkeypatch):
    project.branch()
    # Main moves on, and the branch is still compared with the commit that it left.
    git(project.path, "checkout", "--quiet", "main")
    project.edit("src/pkg/network.py", "1.0, 1", "0.5, 1")
    project.commit()
    git(project.path, "checkout", "--quiet", "change")
    slow_down(project)
    loads = project.suite.path / "loads"
    monkeypatch.setenv("LOADS", str(loads))
    before = git(project.path, "for-each-ref"), (project.path / ".git/index").read_bytes()
    run = project.run(folder="tests")
    assert (run.ret, run.checks[PAIRED], run.checks[TOP1]) == (1, "regressed", "ok")
    assert "qps regressed: -9.1%" in run.text
    pids, costs = zip(*map(str.split, loads.read_text().splitlines()), strict=True)
    assert (len(set(pids)), set(costs)) == (len(pids), {"1.0", "1.1"})
    assert (git(project.path, "for-each-ref"), (project.path / ".git/index").read_bytes()) == before
    assert git(project.path, "worktree", "list").count("\n") == 1


def test_what_a_commit_gave_is_cached_and_only_an_unchanged_project_needs_no_pairs(project, monkeypatch):
    starts = project.suite.path / "starts"
    project.write("conftest.py", f"open({str(starts)!r}, 'a').write('x')")
    project.branch()
    for expected in ("xx", "xxx"):
        run = project.run("--infer-strict", "-v")
        assert (run.ret, run.checks[PAIRED], starts.read_text()) == (0, "ok", expected)
        assert "not paired: the model, its code, options and inputs are those of main" in run.text
    project.write("README.md", "Words, which native code may read.")
    project.commit()
    run = project.run("--infer-strict")
    assert (run.ret, starts.read_text()) == (0, "xxxx")
    assert any("pairs" in check for check in run.results[0]["checks"])


def test_each_side_has_its_own_preprocess_and_options_on_the_same_samples(project):
    project.branch()
    project.edit(
        "tests/test_net.py",
        "(index % 4, index % 4) for index in range(20)",
        "(i % 3, i % 3) for i in range(30)",
    )
    assert project.run("--infer-strict").ret == 0
    project.edit(
        "src/pkg/prepare.py", 'np.eye(4, dtype="f")[sample]', 'np.eye(5, dtype="f")[(sample + 2) % 4]'
    )
    run = project.run()
    assert (run.checks[TOP1], run.checks[PAIRED]) == ("regressed", "regressed")
    assert "30 of 30 samples went from right to wrong" in run.text
    assert "The inputs grew from 1x4 to 1x5." in run.text
    git(project.path, "checkout", "--quiet", ".")
    project.edit("pytest.ini", "[pytest]", "[pytest]\naddopts = --infer-option=cost=1.2")
    assert project.run().checks[PAIRED] == "regressed"


def test_a_cache_inside_an_ignored_folder_is_neither_lent_nor_collected(project):
    project.write(".gitignore", "built/\n")
    project.branch()
    (project.path.parent / "test_next_door.py").write_text("raise SystemExit('collected')")
    for _ in range(2):
        project.run("--infer-cache=built/cache").assert_outcomes(passed=1)
    (checkout,) = project.path.glob("built/cache/*/files/parent/tree")
    assert not (checkout / "built/cache").exists()


FINDER = """
    import importlib.util, sys

    class Finder:
        def find_spec(self, name, path=None, target=None):
            return importlib.util.spec_from_file_location(name, {init!r}) if name == "pkg" else None

    sys.meta_path.append(Finder())
"""


@pytest.mark.parametrize("install", ["path", "finder", "copy"])
@pytest.mark.full_tier
def test_the_other_side_never_imports_an_install_of_the_working_tree(project, monkeypatch, install):
    project.write("pytest.ini", "[pytest]\n")
    # A script that a fixture starts must get the other revision's code too.
    project.write(
        "tests/conftest.py",
        """
        import subprocess, sys, pkg.network

        code = f"from pkg import network; assert network.COST_MS == {pkg.network.COST_MS}"
        subprocess.run([sys.executable, "-c", code], check=True)
        """,
    )
    project.branch()
    project.edit("src/pkg/network.py", "1.0, 1", "1.1, -1")
    site = project.suite.path / "site"
    if install == "finder":
        project.suite.write(
            "site/sitecustomize.py", FINDER.format(init=str(project.path / "src/pkg/__init__.py"))
        )
    elif install == "copy":
        for file in (project.path / "src/pkg").glob("*.py"):
            project.suite.write(f"site/pkg/{file.name}", file.read_text())
        origin = json.dumps({"url": project.path.as_uri(), "dir_info": {}})
        for name, text in {
            "direct_url.json": origin,
            "RECORD": "pkg/__init__.py,,",
            "METADATA": "Name: pkg",
        }.items():
            project.suite.write(f"site/pkg-1.dist-info/{name}", text)
    monkeypatch.setenv(
        "PYTHONPATH", str(project.path / "src" if install == "path" else site), prepend=os.pathsep
    )
    run = project.run(new_interpreter=True)
    assert (run.checks[TOP1], run.checks[PAIRED]) == ("regressed", "regressed")


def test_code_that_reaches_the_working_tree_by_its_path_is_refused(project):
    project.write(
        "tests/conftest.py", f"import runpy\nrunpy.run_path({str(project.path / 'src/pkg/network.py')!r})"
    )
    project.branch()
    run = project.run()
    assert (run.ret, "which is the working tree's, so it would be compared with itself" in run.text) == (
        4,
        True,
    )


ONNX_TESTS = """
    pytestmark = pytest.mark.infer(dataset="../data/samples.npz", batches=[2, 4])

    @pytest.mark.infer(model="../weights/net.onnx")
    def test_net(infer):
        infer.accuracy()

    @pytest.mark.infer(model="../weights/other.onnx")
    def test_other(infer):
        infer.accuracy()
        Path(__file__).with_name("written.txt").write_text(__file__)
"""


def test_files_with_xdist_submodules_renames_and_new_cases(project):
    weights = project.suite.path / "weights"
    weights.mkdir()
    for name in ("net", "other"):
        classifier(weights / f"{name}.onnx")
    for arguments in (["init", "--quiet"], ["add", "."], ["commit", "--quiet", "--message=Weights"]):
        git(weights, *arguments)
    git(project.path, "submodule", "--quiet", "add", weights, "weights")
    project.suite.test("    from pathlib import Path\n" + ONNX_TESTS, "project/tests/test_net.py")
    project.write(".gitignore", "data/\nwritten.txt\n")
    project.write("tests/test_gone.py", "def test_gone(infer):\n    infer.record('score', 1)")
    project.branch()
    (project.path / "data").mkdir()
    one_hot(project.path / "data/samples.npz")
    written = project.write("tests/written.txt", "")
    (project.path / "tests/test_gone.py").unlink()
    classifier(project.path / "weights/net.onnx", ruined=True)
    project.edit("tests/test_net.py", "def test_net", "def test_network")
    project.suite.test(
        "@pytest.mark.infer(model='../weights/other.onnx', precisions=['fp16'])\ndef test_new(infer):\n    "
        "infer.benchmark()",
        "project/tests/test_new.py",
    )
    run = project.run("-n2")
    run.assert_outcomes(passed=3, failed=2)
    assert "'s case tests/test_net.py::test_net[cpu-fp32-b2], since this case has none of its own" in run.text
    assert [check["verdict"] for check in run.rows["test_new[cpu-fp16-b1]"]["checks"]] == ["new"]
    assert [entry["id"] for entry in run.missing] == ["tests/test_gone.py::test_gone"]
    assert written.read_text() == str(project.path / "tests/test_net.py")


def test_a_case_that_nothing_could_judge_fails_and_only_selected_cases_run(project):
    ran = project.suite.path / "ran"
    project.suite.test(
        f"def test_unselected(infer):\n    open({str(ran)!r}, 'w')", "project/tests/test_more.py"
    )
    project.edit("src/pkg/network.py", "SIGN = 1.0, 1", "SIGN = None, 1")
    project.branch()
    project.edit("src/pkg/network.py", "None", "1.0")
    run = project.run("-k", "net")
    run.assert_outcomes(failed=1)
    assert "Unjudged: at main" in run.text
    assert "Infer-Accept: top1=unjudged qps=unjudged tests/test_net.py::test_net[" in run.text
    assert not ran.exists()


def test_each_side_has_its_own_conftest_and_gets_the_suites_options(project):
    project.write(
        "conftest.py",
        """
        import os

        os.environ.setdefault("MODE_COST", "1.0")

        def pytest_addoption(parser):
            parser.addoption("--flavour")

        def pytest_configure(config):
            assert config.getoption("flavour") == "plain"
        """,
    )
    project.write("src/pkg/network.py", "import os\nCOST_MS, SIGN = float(os.environ['MODE_COST']), 1")
    project.branch()
    project.edit("conftest.py", '"1.0"', '"1.3"')
    assert "qps regressed: -23%" in project.run("--flavour", "plain", "-n2").text


@pytest.mark.full_tier
def test_another_interpreter_runs_the_other_side(project):
    project.write("src/pkg/network.py", "import dependency\nCOST_MS, SIGN = dependency.COST_MS, 1")
    project.branch()
    project.write("src/dependency.py", "COST_MS = 1.2")
    run = project.run()
    assert (run.ret, "No module named 'dependency'" in run.text) == (1, True)
    old = project.suite.path / "old"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", old], check=True)
    (packages,) = old.glob("lib/*/site-packages")
    (packages / "dependency.py").write_text("COST_MS = 1.0")
    for name in ("numpy", "numpy.libs"):
        (packages / name).symlink_to(Path(np.__file__).parents[1] / name)
    assert "qps regressed: -17%" in project.run(f"--infer-baseline-python={old}/bin/python").text


def test_each_reason_for_having_no_other_side_is_explained(project):
    def refusal(*arguments, **how):
        run = project.run(*arguments, **how)
        assert (run.ret, "pytest_infer/" in run.text, run.results) == (4, False, [])
        return run.text

    project.edit("tests/test_net.py", "from pkg.prepare", "from pkg.absent")
    project.branch()
    project.edit("tests/test_net.py", "from pkg.absent", "from pkg.prepare")
    project.commit()
    for workers in ("-n0", "-n2"):
        text = refusal(workers)
        assert "cannot be collected" in text
        assert "No module named 'pkg.absent'" in text
    assert "git knows no revision 'mian'" in refusal(against="mian")
    assert "Give only one" in refusal("--infer-baseline=base")
    assert project.run(against="").ret == 0
    git(
        project.suite.path,
        "clone",
        "--quiet",
        "--depth=1",
        "--no-single-branch",
        project.path.as_uri(),
        "shallow",
    )
    assert "Did you mean --infer-against=origin/main?" in refusal(folder="../shallow")
    assert "git fetch --unshallow" in refusal(folder="../shallow", against="origin/main")
    (project.path / ".git").rename(project.suite.path / "moved")
    assert "needs a git repository" in refusal()


def test_the_plugin_may_be_named_in_the_ini_file(project):
    project.write("pytest.ini", "[pytest]\npythonpath = src\naddopts = -p infer\nfilterwarnings = error\n")
    project.branch()
    run = project.run()
    assert (run.ret, run.checks[TOP1]) == (0, "ok")


def test_a_skipped_test_is_missing_only_if_the_other_side_runs_it(project):
    test = "@pytest.mark.skipif({}, reason='later')\ndef test_{}(infer):\n    infer.record(score=1)\n"
    project.suite.test(test.format(True, "never") + test.format(False, "once"), "project/tests/test_net.py")
    project.branch()
    project.edit("tests/test_net.py", "False", "True")
    assert [each["id"] for each in project.run().missing] == ["tests/test_net.py::test_once"]


WEIGHTS_FIXTURE = """
    import pytest

    @pytest.fixture(autouse=True)
    def weights(tmp_path, monkeypatch):
        (tmp_path / "weights").write_text("1.0")
        monkeypatch.setenv("WEIGHTS", str(tmp_path / "weights"))
"""
READS_WEIGHTS = "import os\nCOST_MS, SIGN = float(open(os.environ['WEIGHTS']).read()), 1"


def test_each_side_has_temporary_files_of_its_own_and_a_cached_result_needs_them(project, monkeypatch):
    (temporary := project.suite.path / "temporary").mkdir()
    monkeypatch.setenv("PYTEST_DEBUG_TEMPROOT", str(temporary))
    project.write("conftest.py", WEIGHTS_FIXTURE)
    project.write("src/pkg/network.py", READS_WEIGHTS)
    project.edit("pytest.ini", "[pytest]", f"[pytest]\naddopts = --basetemp={temporary}/fixed")
    project.branch()
    project.edit("conftest.py", '"1.0"', '"1.3"')
    for _ in range(2):
        assert "qps regressed: -23%" in project.run(f"--basetemp={temporary}/fixed").text
        shutil.rmtree(temporary)
        temporary.mkdir()


def test_a_variable_that_names_tracked_files_names_each_sides_own(project, monkeypatch):
    monkeypatch.setenv("WEIGHTS", str(project.write("weights", "1.0")))
    project.write("src/pkg/network.py", READS_WEIGHTS)
    project.branch()
    project.write("weights", "1.3")
    assert "qps regressed: -23%" in project.run().text


def test_a_changed_model_that_the_other_side_takes_from_the_working_tree_is_refused(project):
    classifier(model := project.path / "net.onnx")
    one_hot(project.path / "tests/samples.npz")
    marker = f"@pytest.mark.infer(model={str(model)!r}, dataset='samples.npz')"
    project.suite.test(f"{marker}\ndef test_net(infer):\n    infer.accuracy()", "project/tests/test_net.py")
    project.branch()
    assert project.run().ret == 0
    classifier(model, ruined=True)
    run = project.run()
    assert (run.ret, "so it would be compared with itself" in run.text) == (1, True)
