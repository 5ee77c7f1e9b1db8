"""Engines on boards. A board is a process of this machine, behind a pipe or an sshd of the test's own."""

import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx_models
import pytest
from command import command
from locations import DOUBLES, ROOT
from prerequisites import absent, require_downloads, require_full_tier, require_module

from pytest_infer.engine.boards import needed_files, own_code
from pytest_infer.tiny_models import models

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="boards run Linux")

TIMED = """
    images = Dataset.from_arrays(np.random.default_rng(0).random((8, 3, 16, 16), np.float32), labels=[0] * 8)

    @pytest.mark.infer(model="model.onnx", dataset=images)
    def test_it(infer):
        infer.benchmark()
"""


def old_python(version):
    found = sorted(
        Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv")).glob(f"versions/{version}.*/bin/python")
    )
    return (found[-1] if found else shutil.which(f"python{version}")) or absent(f"needs Python {version}")


@pytest.fixture(scope="session")
def python38(tmp_path_factory):
    """It has numpy and onnxruntime, and nothing else."""
    require_downloads()
    folder = tmp_path_factory.mktemp("python38")
    subprocess.run([old_python("3.8"), "-m", "venv", folder], check=True)
    install = [folder / "bin/pip", "install", "--quiet", "--no-compile", "--no-deps", "numpy", "onnxruntime"]
    subprocess.run(install, check=True)
    return folder / "bin/python"


@pytest.fixture(scope="session")
def jetpack5_python(tmp_path_factory):
    """It has the numpy of Ubuntu 20.04, and nothing else."""
    require_downloads()
    folder = tmp_path_factory.mktemp("jetpack5")
    subprocess.run([old_python("3.8"), "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin/pip", "install", "--quiet", "--no-compile", "numpy==1.17.4"], check=True)
    return folder / "bin/python"


@pytest.fixture(scope="session")
def sshd(tmp_path_factory):
    """The start of a spec that reaches it."""
    require_full_tier()
    if not Path("/usr/sbin/sshd").exists():
        absent("needs sshd")
    folder = tmp_path_factory.mktemp("sshd")
    for name in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name], check=True)
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    (folder / "known").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    (folder / "client").write_text(
        f"Host shelf\nHostName 127.0.0.1\nPort {port}\nIdentityFile {folder}/user\nIdentitiesOnly yes\n"
        f"UserKnownHostsFile {folder}/known\n"
    )
    (folder / "server").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\n"
        "PasswordAuthentication no\nStrictModes no\nPidFile none\n"
    )
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)
    server = subprocess.Popen(["/usr/sbin/sshd", "-D", "-f", folder / "server"])
    wait_until(lambda: accepts(port))
    yield f"ssh=shelf//ssh_config={folder}/client"
    server.terminate()
    server.wait()


def accepts(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def wait_until(condition):
    deadline_s = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline_s
        time.sleep(0.05)


@pytest.fixture
def board_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("board")


@pytest.fixture
def board(board_cache):
    def flag(name="one", start="popen"):
        return f"--infer-remote={start}//id={name}//env:XDG_CACHE_HOME={board_cache}"

    return flag


@pytest.fixture
def behind_ssh(sshd, python38, suite, board, tmp_path_factory):
    """Python 3.8 through ssh. Where the system lets it, the checkout and the suite are hidden from it."""
    script = tmp_path_factory.mktemp("hidden") / "python"
    mounts = " && ".join(f"mount -t tmpfs none {shlex.quote(str(each))}" for each in (ROOT, suite.path))
    start = shlex.join(["unshare", "-rm", "sh", "-c", f'{mounts} && exec "$0" "$@"'])
    can_hide = subprocess.run(["sh", "-c", f"{start} true"], capture_output=True).returncode == 0
    script.write_text(f'#!/bin/sh\nexec {start * can_hide} {python38} "$@"\n')
    script.chmod(0o755)
    return board("orin", f"{sshd}//python={script}")


def sent_files(cache):
    entries = (json.loads(path.read_text())["key"] for path in cache.glob("pytest-infer/*/entry.json"))
    return sorted(key["sent file"] for key in entries if "sent file" in key)


def processes_of(cache):
    """The engines that run the code in this cache."""
    found = []
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            found += [int(file.parent.name)] * (
                os.fsencode(cache) in file.read_bytes() and b"boot.py" in file.read_bytes()
            )
        except OSError:
            continue
    return found


def test_the_example_gives_the_local_scores_through_ssh_on_python_3_8(suite, behind_ssh, board_cache):
    shutil.copytree(ROOT / "example_suite", suite.path, dirs_exist_ok=True)
    suite.arguments += ["test_fashion.py", "--infer-batches=8"]
    local, remote = suite.run(), suite.run(behind_ssh, "-n2")
    remote.assert_outcomes(passed=7)
    for name, row in remote.rows.items():
        assert (row["host"], row["runtime"]) == ("orin", {"onnxruntime": "1.19.2"})
        for metric in {"top1", "top5", "worst_recall"} & row["metrics"].keys():
            # The two releases of ONNX Runtime may round int8 differently.
            allowed = 0.011 if "int8" in name else 0
            assert row["metrics"][metric] == pytest.approx(local.rows[name]["metrics"][metric], abs=allowed)
    stamps = {path: path.stat().st_ino for path in board_cache.rglob("content")}
    suite.run(behind_ssh, "-k", "test_classifier").assert_outcomes(passed=3)
    assert {path: path.stat().st_ino for path in board_cache.rglob("content")} == stamps


def test_a_paired_regression_is_caught_through_ssh(suite, behind_ssh):
    suite.test(TIMED)
    models.stack(suite.path / "model.onnx", width=32)
    suite.run(behind_ssh, "--infer-save-baseline=base").assert_outcomes(passed=1)
    models.stack(suite.path / "model.onnx", width=32, depth=12)
    run = suite.run(behind_ssh, "--infer-baseline=base")
    run.assert_outcomes(failed=1)
    assert ("qps", "paired", "regressed") in [
        (c["metric"], c["kind"], c["verdict"]) for c in run.results[0]["checks"]
    ]


@pytest.mark.parametrize(("backend", "only"), [("dla", ""), ("trtexec", "b3")])
def test_the_kit_passes_on_a_jetpack_5_board(
    suite, behind_ssh, python38, fake_system, board_cache, tmp_path_factory, backend, only
):
    doubles = tmp_path_factory.mktemp("doubles")
    subprocess.run(
        [
            python38,
            "-m",
            "pip",
            "install",
            "--quiet",
            "--no-compile",
            "--no-deps",
            f"--target={doubles}",
            "onnx",
            "protobuf",
        ],
        check=True,
    )
    for name in ("tensorrt.py", "fake_compiler.py"):
        (doubles / name).write_text(own_code.rewritten((DOUBLES / name).read_text()))
    program = tmp_path_factory.mktemp("bin") / "trtexec"
    program.write_text(f'#!/bin/sh\nPYTHONPATH={DOUBLES} exec {fake_system}/trtexec "$@"\n')
    program.chmod(0o755)
    # The double of trtexec is in the checkout, so that board must see it.
    flag = (
        behind_ssh
        if backend == "dla"
        else f"--infer-remote=popen//python={python38}//env:XDG_CACHE_HOME={board_cache}"
    )
    variables = {"PYTHONPATH": doubles, "LD_LIBRARY_PATH": fake_system, "TRTEXEC": program}
    variables |= {"FAKE_TRT": "8.5.2", "PYTHONDONTWRITEBYTECODE": ""}
    flag += "".join(f"//env:{name}={value}" for name, value in variables.items())
    run = suite.run_kit(flag, f"--infer-backend={backend}", "-k", only)
    run.assert_outcomes(**({"passed": 3, "skipped": 1} if only else {"passed": 13, "skipped": 6}))
    # The double needs onnx, which a real board lacks. Each module that was imported has left its bytecode.
    imported = {path.name.partition(".")[0] for path in board_cache.rglob("models/**/*.pyc")}
    assert "outline" in imported
    assert not imported & {"graph", "probes", "int8", "fp16"}


@pytest.mark.parametrize(("backend", "module"), [("litert", "ai_edge_litert"), ("openvino", "openvino")])
def test_other_runtimes(suite, board, backend, module):
    require_module(module)
    run = suite.run_kit(board(), f"--infer-backend={backend}", "-k", "b3 and (fp32 or int8)")
    run.assert_outcomes(passed=2)


@pytest.mark.full_tier
def test_a_python_model_takes_its_files_and_is_gated_against_a_revision(suite, board):
    suite.write("pytest.ini", "[pytest]\npythonpath = src")
    suite.write("src/lib/__init__.py", "")
    suite.write("src/lib/gain.py", "GAIN = 1")
    np.save(suite.path / "weights.npy", np.eye(2, dtype=np.float32))
    suite.write(
        "models/net.py",
        f"""
        import numpy as np
        from lib import gain

        def load(case):
            assert not gain.__file__.startswith({str(suite.path)!r})
            weights = np.load("weights.npy") * gain.GAIN
            return lambda inputs: {{"y": inputs["x"] @ weights}}
        """,
    )
    suite.test("""
        rows = Dataset.from_arrays({"x": np.eye(2)[[0, 1] * 4]}, [0, 1] * 4)

        @pytest.mark.infer(model="models/net.py", dataset=rows)
        def test_it(infer):
            infer.accuracy()
    """)
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    for words in (["init", "-qb", "main"], ["add", "."], ["commit", "-qm", "Start"]):
        subprocess.run([*git, *words], check=True)
    suite.write("src/lib/gain.py", "GAIN = -1")
    run = suite.run(board(), "--infer-against=main")
    run.assert_outcomes(failed=1)
    assert "top1 regressed" in run.text
    assert "net.py went to the board with ../src/lib/__init__.py" in run.text


@pytest.mark.full_tier
@pytest.mark.parametrize("ending", ["pass", "os._exit(1)"])
def test_of_the_ignored_files_only_weights_stay_on_a_board(suite, board, board_cache, ending):
    suite.write(".gitignore", ".env\n*.npy")
    suite.write(".env", "TOKEN=made-up-token")
    suite.write("net.cfg", "SCALE=1")
    np.save(suite.path / "weights.npy", np.eye(2))
    suite.write(
        "net.py",
        """
        def load(case):
            assert all(open(name, "rb").read() for name in (".env", "net.cfg", "weights.npy"))
            return lambda inputs: inputs
        """,
    )
    suite.test(f"""
        import os

        @pytest.mark.infer(model="net.py")
        def test_it(infer):
            infer.run({{"x": np.ones((1, 2))}})
            {ending}
    """)
    for words in (["init", "-q"], ["add", "."]):
        subprocess.run(["git", *words], check=True)
    assert suite.run(board()).ret == (ending != "pass")
    wait_until(lambda: not any(board_cache.glob("*/runs/*")))
    left = b"".join(file.read_bytes() for file in board_cache.rglob("*") if file.is_file())
    assert [mark in left for mark in (b"made-up-token", b"\x93NUMPY", b"SCALE=1")] == [False, True, True]
    assert (board_cache / "pytest-infer").stat().st_mode & 0o077 == 0


def test_a_reference_runs_here_so_agreement_checks_the_board(suite, board):
    models.stack(suite.path / "model.onnx", width=8)
    suite.test(
        TIMED.replace("infer.benchmark()", "infer.agreement()").replace(
            "    def", "    @pytest.mark.infer_limits(min_cosine=0.99)\n    def"
        )
    )
    suite.run(board(), "--infer-strict").assert_outcomes(passed=1)


def test_each_device_of_each_board_gets_a_worker_and_can_be_named(suite, board):
    require_full_tier()
    models.stack(suite.path / "model.onnx", width=8)
    suite.test(TIMED)
    suite.arguments += [board("a"), board("b")]
    core = min(os.sched_getaffinity(0))
    assert "created: 2/2 workers" in suite.run("-n", "auto", f"--infer-devices={core}").text
    run = suite.run(f"--infer-devices=b/{core}", "--infer-batches=1,2")
    assert {(row["host"], row["device"]) for row in run.results} == {("b", str(core))}
    assert "no known board" in suite.run("--infer-devices=c/0").text


@pytest.mark.parametrize(("ending", "cause"), [("SIGKILL", "was closed"), ("SIGSTOP", "was silent for 2 s")])
@pytest.mark.full_tier
def test_a_lost_board_fails_one_case_and_keeps_no_process(suite, board, board_cache, ending, cause):
    """The relay stands for the network, which drops or goes silent in the first case's benchmark."""
    relay = suite.write("relay", f'#!/bin/sh\nexport RELAY=$$\ncat | setsid {sys.executable} "$@" | cat\n')
    relay.chmod(0o755)
    suite.write("conftest.py", "from pytest_infer.engine.boards import link\nlink.SILENCE_S = 2")
    suite.write(
        "model.py",
        f"""
        import os, signal, time

        def load(case):
            def call(inputs):
                if case.batch == 1:
                    os.killpg(int(os.environ["RELAY"]), signal.{ending})
                    time.sleep(600)
                return {{"y": 1}}
            return call
        """,
    )
    suite.test("""
        @pytest.mark.infer(model="model.py", batches=[1, 2, 3])
        def test_it(infer, infer_batch):
            infer.benchmark({"x": np.zeros((infer_batch, 1))})
    """)
    run = suite.run(*(board(name, f"popen//python={relay}") for name in "ab"))
    run.assert_outcomes(failed=1, passed=2)
    assert f"was lost while running model (python, fp32, batch 1): the link {cause}" in run.text
    assert len({row["host"] for row in run.results}) == 2
    wait_until(lambda: not processes_of(board_cache))


def test_a_cut_transfer_leaves_nothing_and_the_next_case_connects_again(suite, board, board_cache):
    require_full_tier()
    models.stack(suite.path / "model.onnx", width=256)
    suite.test(TIMED)
    suite.write(
        "conftest.py",
        """
        from pytest_infer.engine.boards.link import Link

        post, cuts = Link.post, [True]

        def cutting(link, op, **arguments):
            if arguments.get("offset") and op == "write" and cuts and cuts.pop():
                link._process.kill()
            return post(link, op, **arguments)

        Link.post = cutting
        """,
    )
    run = suite.run(board(), "--infer-batches=1,2")
    run.assert_outcomes(failed=1, passed=1)
    assert "Board one was lost while sending model.onnx" in run.text
    assert len(sent_files(board_cache)) == 1
    assert not list(board_cache.glob("pytest-infer/runs/*"))


def test_an_engine_that_crashes_or_lacks_its_runtime_names_the_board(suite, board):
    suite.write("model.py", "import os\ndef load(case): os.abort()")
    suite.test("""
        @pytest.mark.infer(model="model.py")
        def test_crash(infer):
            infer.run({})

        @pytest.mark.infer(model="model.onnx", backends=["dla", "tensorflow"])
        def test_absent(infer):
            pass
    """)
    run = suite.run(board(), "--infer-missing=emulate")
    run.assert_outcomes(failed=1, errors=2)
    assert "On board one: The engine was killed by SIGABRT" in run.text
    assert run.rows["test_crash[python-fp32-b1]"]["host"] == "one"
    assert "Backend dla is not available. On board one: TensorRT cannot be imported" in run.text
    assert "Backend tensorflow cannot run through --infer-remote" in run.text


@pytest.mark.parametrize(
    ("start", "words"),
    [
        ("popen//python=/absent/python", "Board one cannot be reached: /absent/python cannot be started"),
        (f"popen//python={sys.executable} -S", "cannot import numpy"),
        ("popen//env:XDG_CACHE_HOME=/dev/full", "Board one cannot be used. It cannot write to /dev/full"),
        ("popen//python=sh -c 'echo Welcome; cat'", "its shell prints something as it starts"),
        (
            "ssh=-F /dev/null -p 1 127.0.0.1",
            "Board one cannot be reached: ssh: connect to host 127.0.0.1 port 1",
        ),
        ("3.7", "Board one cannot be used. Its Python"),
        ("3.6", "Board one cannot be used. Its Python"),
    ],
)
def test_a_board_that_cannot_be_used_gets_one_message(suite, start, words):
    if start[0] == "3" or start.startswith("ssh"):
        require_full_tier()
    suite.test(TIMED)
    start = f"popen//python={old_python(start)}" if start[0] == "3" else start
    run = suite.run(f"--infer-remote={start}//id=one", "--infer-batches=1,2")
    assert (run.ret, run.text.count(words), "Traceback" in run.text) == (4, 1, False)


def test_doctor(board_cache):
    said = command("doctor", "cpu", f"--remote=popen//env:XDG_CACHE_HOME={board_cache}")
    assert (said.status, "cpu ok cores popen/" in said.text) == (0, True)
    assert command("doctor", "--remote=popen//python=/absent").status == 1


@pytest.mark.full_tier
def test_a_pipeline_goes_to_the_board_with_what_it_imports(suite, board):
    onnx_models.mlp(suite.path / "model.onnx", width=4, classes=4)
    suite.write("scale.py", "BY = 255")
    suite.write(
        "wrap.py",
        f"""
        import scale

        def scaled(inputs, run):
            assert not scale.__file__.startswith({str(suite.path)!r})
            return run(inputs["input"] / scale.BY)
        """,
    )
    suite.test("""
        from wrap import scaled

        DATA = Dataset.from_arrays(np.eye(4) * 255)

        @pytest.mark.infer(model=Model("model.onnx", pipeline=scaled), dataset=DATA)
        def test_it(infer):
            assert infer.benchmark().model_ms > 0
    """)
    suite.run(board()).assert_outcomes(passed=1)


def test_a_jetpack_5_board_times_a_pipeline_and_reads_its_rails(suite, board, jetpack5_python, tmp_path):
    rail = tmp_path / "sys/bus/i2c/drivers/ina3221/7-0040/hwmon/hwmon4"
    rail.mkdir(parents=True)
    for name, text in {"in1_label": "VDD_IN", "in1_input": "5000", "curr1_input": "2000"}.items():
        (rail / name).write_text(text)
    suite.write(
        "model.py",
        f"""
        import pathlib, numpy
        from pytest_infer.backends import jetson
        from pytest_infer.backends.tensorrt import api, trtexec

        assert numpy.__version__ == "1.17.4"
        jetson.ROOT = pathlib.Path("{tmp_path}")
        load = lambda case: lambda inputs: inputs
        """,
    )
    suite.test("""
        from steps import around

        @pytest.mark.infer(model=Model("model.py", shapes={"x": (2,)}, pipeline=around))
        def test_it(infer):
            assert infer.benchmark().power_w == pytest.approx(10)
    """)
    suite.write("steps.py", "def around(inputs, run):\n    return run(inputs)")
    suite.run(board(start=f"popen//python={jetpack5_python}")).assert_outcomes(passed=1)


def test_no_part_of_an_installed_package_is_sent(tmp_path):
    for name in ("vendor/imaging/__init__.py", "project/own.py", "vendor/imaging-1.dist-info/RECORD"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("imaging/__init__.py,,\n" if "RECORD" in name else "")
    (model := tmp_path / "project/model.py").write_text("import imaging, own")
    found = needed_files.of_model(model, model.parent, [tmp_path / "vendor"])
    assert [file.name for file in found] == ["model.py", "own.py"]
