"""Weights outside git: the other side is never compared with itself, and never changes the user's files."""

import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from pull_requests import classifier, one_hot
from repository import Repository, git

TEST = """
    @pytest.mark.infer(model={model!r}, dataset={data!r})
    def test_net(infer):
        infer.accuracy("top1")
"""
FIXTURE = """
    import shutil, subprocess
    from pathlib import Path

    HERE = Path(__file__).parent

    @pytest.fixture
    def infer_model(tmp_path):
        {body}

    @pytest.mark.infer(dataset="data.npz")
    def test_net(infer):
        infer.accuracy("top1")
"""
NUMPY_MODEL = """
    from pathlib import Path
    import numpy as np

    def load(case):
        weights = np.load({path})
        return lambda inputs: {{"y": next(iter(inputs.values())) @ weights}}
"""
NATIVE_MODEL = """
    from pathlib import Path
    import onnxruntime

    def load(case):
        session = onnxruntime.InferenceSession(str(Path(__file__).parent / "models/net.onnx"))
        name = session.get_inputs()[0].name
        return lambda inputs: {"y": session.run(None, {name: next(iter(inputs.values()))})[0]}
"""


@pytest.fixture
def project(suite):
    project = Repository(suite)
    for name in ("src", "tests"):
        shutil.rmtree(project.path / name)
    project.write(".gitignore", "/models\n__pycache__\n.env\n*.pem\n")
    (project.path / "models").mkdir()
    one_hot(project.path / "data.npz")
    return project


def has_landlock():
    return sys.platform == "linux" and ctypes.CDLL(None).syscall(444, None, ctypes.c_size_t(0), 1) > 2


def write_test(project, model, data="data.npz"):
    project.suite.test(TEST.format(model=str(model), data=str(data)), "project/test_net.py")


def write_fixture(project, body):
    project.suite.test(FIXTURE.format(body=body), "project/test_net.py")


def identity(project, name, shift=0):
    classes = next(iter(np.load(project.path / "data.npz").values())).shape[1]
    np.save(project.path / name, np.roll(np.eye(classes, dtype="f4"), shift, 1))


def fails(project, text, *arguments):
    run = project.run(*arguments)
    assert (run.ret, text in run.text) == (1, True)
    return run


@pytest.mark.parametrize(
    "route",
    [
        "model",
        "numpy",
        pytest.param("native", marks=pytest.mark.full_tier),
        pytest.param("fixture", marks=pytest.mark.full_tier),
        pytest.param("link", marks=pytest.mark.full_tier),
    ],
)
def test_one_untracked_file_on_both_sides_is_unjudged_until_it_is_declared(project, route):
    if route == "link":
        (project.path / "models").rename(store := project.suite.path / "store")
        (project.path / "models").symlink_to(store)
    name = "models/w.npy" if route == "numpy" else "models/net.onnx"
    identity(project, name) if route == "numpy" else classifier(project.path / name)
    code = {
        "numpy": NUMPY_MODEL.format(path='Path(__file__).parent / "models/w.npy"'),
        "native": NATIVE_MODEL,
    }
    project.write("net.py", code.get(route, ""))
    write_test(project, "net.py" if route in code else name)
    if route == "fixture":
        write_fixture(project, 'return shutil.copy(HERE / "models/net.onnx", tmp_path)')
    project.branch()
    project.write("weights.url", "a newer model")
    project.commit()
    run = fails(project, f"Both sides loaded {name}, which git does not track")
    assert "infer_prepare = COMMAND" in run.text
    (line,) = {line.strip() for line in run.outlines if line.strip().startswith("infer_shared =")}
    project.edit("pytest.ini", "[pytest]\n", f"[pytest]\n{line}\n")
    assert project.run().ret == 0


@pytest.mark.full_tier
def test_documentation_that_nobody_opened_needs_no_setting_and_a_commit_accepts_the_rest(project):
    classifier(project.path / "models/net.onnx")
    write_test(project, "models/net.onnx")
    project.write("prompt.md", "Old.")
    project.write("conftest.py", "open(__file__.replace('conftest.py', 'prompt.md')).close()")
    project.branch()
    project.write("NOTES.md", "Words.")
    project.commit()
    assert project.run().ret == 0
    project.write("prompt.md", "New.")
    project.accept(fails(project, "Both sides loaded"))
    assert project.run().ret == 0


@pytest.mark.full_tier
def test_two_untracked_files_are_compared_with_each_other(project):
    classifier(project.path / "models/v1.onnx")
    classifier(project.path / "models/v2.onnx", ruined=True)
    write_test(project, "models/v1.onnx")
    project.branch()
    write_test(project, "models/v2.onnx")
    assert "Both sides" not in fails(project, "top1 regressed").text


@pytest.mark.full_tier
def test_changed_weights_that_code_opens_by_an_absolute_path_are_unjudged(project):
    identity(project, "w.npy")
    project.write("net.py", NUMPY_MODEL.format(path=repr(str(project.path / "w.npy"))))
    write_test(project, "net.py")
    project.branch()
    identity(project, "w.npy", shift=1)
    fails(project, "so it would be compared with itself", "--infer-shared=w.npy")


@pytest.mark.parametrize(
    "copy",
    [
        "shutil.copy(*files)",
        pytest.param("subprocess.run(['cp', *files], check=True)", marks=pytest.mark.full_tier),
    ],
)
def test_each_side_exports_a_model_of_its_own_into_an_ignored_link(project, copy):
    (project.path / "models").rename(store := project.suite.path / "store")
    (project.path / "models").symlink_to(store)
    for path in (project.path / "source.onnx", store / "net.onnx"):
        classifier(path)
    write_fixture(project, f'files = HERE / "source.onnx", HERE / "models/net.onnx"; {copy}; return files[1]')
    project.branch()
    classifier(project.path / "source.onnx", ruined=True)
    fails(project, "top1 regressed")
    assert (store / "net.onnx").read_bytes() == (project.path / "source.onnx").read_bytes()


@pytest.mark.full_tier
@pytest.mark.parametrize("copy", ["shutil.copy(*files)", "subprocess.run(['cp', *files], check=True)"])
def test_an_export_to_one_fixed_path_is_not_green(project, copy):
    (project.suite.path / "out").mkdir()
    fixed = str(project.suite.path / "out/net.onnx")
    classifier(project.path / "source.onnx")
    write_fixture(project, f'files = HERE / "source.onnx", {fixed!r}; {copy}; return files[1]')
    project.branch()
    classifier(project.path / "source.onnx", ruined=True)
    fails(project, "to tmp_path")


@pytest.mark.full_tier
def test_data_beside_the_repository_is_found_directly_and_through_a_link(project):
    (project.suite.path / "datasets").mkdir()
    one_hot(project.suite.path / "datasets/data.npz")
    (project.path / "linked").symlink_to("../datasets")
    classifier(project.path / "net.onnx")
    write_test(project, "net.onnx", "../datasets/data.npz")
    project.suite.test(TEST.format(model="net.onnx", data="linked/data.npz"), "project/test_link.py")
    project.branch()
    classifier(project.path / "net.onnx", ruined=True)
    assert [row["checks"][0]["verdict"] for row in project.run().results] == ["regressed"] * 2


@pytest.mark.full_tier
def test_a_cached_result_notices_a_file_outside_the_repository(project):
    classifier(model := project.suite.path / "net.onnx")
    write_test(project, model)
    project.branch()
    assert project.run().ret == 0
    classifier(model, ruined=True)
    assert project.run().ret == 0
    project.write("pointer", "another model")
    project.commit()
    fails(project, f"infer_shared = {model}")


@pytest.mark.full_tier
def test_a_failure_never_rests_on_a_cached_result(project):
    (value := project.suite.path / "value").write_text("1")
    read = f"float(subprocess.check_output(['cat', {str(value)!r}]))"
    project.suite.test(
        f"import subprocess\ndef test_net(infer):\n    infer.record('f', {read})", "project/test_net.py"
    )
    project.branch()
    assert project.run().ret == 0
    value.write_text("0.5")
    assert project.run().ret == 0


@pytest.mark.full_tier
def test_no_untracked_file_and_no_variable_stays_in_the_cache(project):
    project.write(".env", "made-up-value")
    project.write("deploy.pem", "made-up-key")
    project.write(
        "conftest.py", "import os\nos.environ['DSN'] = open(os.path.dirname(__file__) + '/.env').read()"
    )
    classifier(model := project.path / "models/net.onnx")
    write_test(project, "models/net.onnx")
    project.edit("test_net.py", 'accuracy("top1")', "benchmark()")
    project.branch()
    cache = project.suite.path / "kept"
    assert [project.run(f"--infer-cache={cache}").ret for _ in range(2)] == [0, 0]
    kept = [content for _, content in contents(cache).values() if content]
    assert kept
    assert not [each for each in kept if b"made-up" in each or each == model.read_bytes()]


@pytest.mark.full_tier
def test_the_other_side_may_make_a_file_beside_the_repository(project):
    log = project.suite.path / "log"
    classifier(project.path / "net.onnx")
    write_fixture(
        project, f"'tree' in HERE.parts and open({str(log)!r}, 'w').write('x'); return HERE / 'net.onnx'"
    )
    project.branch()
    assert (project.run().ret, log.read_text()) == (0, "x")


@pytest.mark.full_tier
def test_a_damaged_cache_is_made_again(project):
    classifier(project.path / "net.onnx")
    write_test(project, "net.onnx")
    project.branch()
    flag = f"--infer-cache={(cache := project.suite.path / 'kept')}"
    assert project.run(flag).ret == 0
    classifier(project.path / "net.onnx", ruined=True)
    for damaged in ("/records/", "/tree/net.onnx", ""):
        for path, (_, content) in contents(cache).items():
            if content and damaged in str(path):
                path.chmod(0o600)
                path.write_bytes(b"")
        fails(project, "top1 regressed", flag)


@pytest.mark.full_tier
@pytest.mark.parametrize("mode", [0o644, 0o000])
def test_a_folder_that_cannot_be_entered_is_passed_over(project, monkeypatch, mode):
    monkeypatch.delenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", raising=False)
    classifier(project.path / "net.onnx")
    write_test(project, "net.onnx")
    project.branch()
    folders = [project.write(name, "").parent for name in ("scratch/code.py", "models/old/net.onnx")]
    # These rights would let root enter any folder.
    plain = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
    flags = ["--infer-against=main", f"--infer-cache={project.suite.path / 'kept'}", "test_net.py"]
    for folder in folders:
        folder.chmod(mode)
    done = subprocess.run(
        [*plain, sys.executable, "-m", "pytest", *flags], cwd=project.path, capture_output=True, text=True
    )
    for folder in folders:
        folder.chmod(0o755)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.full_tier
def test_a_prepared_model_is_the_other_sides_own_on_every_worker(project):
    classifier(project.path / "source.onnx")
    project.write(
        "fetch.py",
        "import os, shutil\nos.mkdir('models')\nshutil.copy('source.onnx', 'models/net.onnx')",
    )
    classifier(project.path / "models/net.onnx")
    write_test(project, "models/net.onnx")
    project.branch()
    project.write("other.py", "")
    project.run("--infer-prepare=python fetch.py", "--infer-batches=1,2,4,8", "-n2").assert_outcomes(passed=4)


@pytest.mark.full_tier
@pytest.mark.skipif(not has_landlock(), reason="needs Landlock")
def test_a_program_of_infer_prepare_cannot_overwrite_the_users_model(project):
    classifier(project.path / "source.onnx")
    classifier(model := project.path / "models/net.onnx", ruined=True)
    write_test(project, "models/net.onnx")
    project.branch()
    before = model.read_bytes()
    run = project.run(f"--infer-prepare=cp source.onnx '{model}'")
    assert (run.ret, "Permission denied" in run.text, model.read_bytes()) == (4, True, before)
    beside = project.suite.path / "beside"
    assert (project.run(f"--infer-prepare=cp source.onnx '{beside}'").ret, beside.exists()) == (0, True)


@pytest.mark.full_tier
@pytest.mark.parametrize("source", ["models/w.npy", "models/net.tar.gz"])
def test_what_a_fixture_or_its_script_makes_the_model_of_counts_as_loaded(project, source):
    project.write(source, "weights")
    classifier(project.path / "source.onnx")
    script = f"subprocess.run([{sys.executable!r}, '-c', 'open(\"{source}\").read()'], cwd=HERE, check=True)"
    read = script if source.endswith(".npy") else f"(HERE / {source!r}).read_bytes()"
    write_fixture(project, f"{read}; return shutil.copy(HERE / 'source.onnx', tmp_path)")
    project.branch()
    project.write("fetch.py", "")
    fails(project, f"Both sides loaded {source}")


@pytest.mark.full_tier
def test_a_tracked_model_may_have_external_data_outside_git(project):
    classifier(model := project.path / "net.onnx")
    onnx.save(onnx.load(model), model, save_as_external_data=True, location="net.data", size_threshold=0)
    project.edit(".gitignore", "/models", "/models\n*.data")
    write_test(project, "net.onnx")
    project.edit("test_net.py", 'accuracy("top1")', 'accuracy("top1"); infer.benchmark()')
    project.branch()
    project.write("other.py", "")
    fails(project, "Both sides loaded net.data")
    assert project.run("--infer-shared=net.data").ret == 0


WRITES = """
    import contextlib, ctypes, mmap, os, shutil, sqlite3, subprocess, sys
    from pathlib import Path

    def through_a_map(path):
        with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as view:
            view[:1] = b"X"

    def natively(path):
        libc = ctypes.CDLL(None)
        libc.write(libc.open(os.fsencode(path), os.O_WRONLY | os.O_TRUNC), b"X", 1)

    def replace(path):
        Path("draft").write_text("X")
        os.replace("draft", path)

    IN_PYTHON = [
        lambda path: path.write_text("X"),
        lambda path: open(path, "a").write("X"),
        lambda path: path.resolve().write_text("X"),
        lambda path: os.truncate(path, 0),
        lambda path: path.chmod(0o600),
        lambda path: path.unlink(),
        lambda path: path.rename(path.with_name("moved")),
        lambda path: path.with_name("added").write_text("X"),
        lambda path: path.with_name("folder").mkdir(),
        lambda path: shutil.rmtree(path.parent),
        lambda path: subprocess.run([sys.executable, "-c", "import sys; open(sys.argv[1], 'w')", path]),
        through_a_map,
        replace,
    ]
    IN_NATIVE_CODE = [
        natively,
        lambda path: subprocess.run(["cp", __file__, path]),
        lambda path: subprocess.run(["rm", "-r", f"{{path.parent}}/"]),
        lambda path: sqlite3.connect(path.with_name("db")).execute("create table t (x)"),
    ]
    if "PYTEST_INFER_OTHER_SIDE" in os.environ:
        here, tree = Path(__file__).parent, Path({tree!r})
        routes = [here / "models/a", here / "store/a", Path(os.environ["MODELS"]) / "b", tree / "models/c"]
        for at, write in enumerate(IN_PYTHON + IN_NATIVE_CODE * {has_landlock}):
            for folder in [*routes, tree / "tracked", tree.parent / "store/b", here / "../project/models/d"]:
                with contextlib.suppress(OSError, sqlite3.Error):
                    write(folder / str(at) / "file")
        assert (here / "models/a/0/file").read_text() == "X"
"""


def contents(folder):
    """The mode of each entry, and the bytes of each file. Links are not followed."""
    paths = (Path(parent, name) for parent, *groups in os.walk(folder) for names in groups for name in names)
    return {
        path: (path.lstat().st_mode, path.is_file() and not path.is_symlink() and path.read_bytes())
        for path in paths
    }


@pytest.mark.full_tier
def test_the_users_files_are_only_read_however_the_other_side_writes(project, monkeypatch):
    folders = [*(f"project/models/{name}" for name in "abcd"), "project/tracked", "store/a", "store/b"]
    for name in (f"{folder}/{at}/file" for folder in folders for at in range(17)):
        project.suite.write(name, "mine")
    (project.path / "store").symlink_to(project.suite.path / "store")
    project.edit(".gitignore", "/models", "/models\n/store")
    project.write("conftest.py", WRITES.format(tree=str(project.path), has_landlock=has_landlock()))
    classifier(project.path / "net.onnx")
    write_test(project, "net.onnx")
    project.branch()
    git(project.path, "status")
    monkeypatch.setenv("MODELS", str(project.path / "models"))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def state():
        found = contents(project.path) | contents(project.suite.path / "store")
        # The suite keeps the candidate's output in its working folder.
        return {
            path: each
            for path, each in found.items()
            if {"__pycache__", "stdout", "stderr"}.isdisjoint(path.parts)
        }

    before = state()
    assert project.run().ret == 0
    assert state() == before
