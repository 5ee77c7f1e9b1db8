"""Finding devices, and leasing them."""

import os
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import pytest

from pytest_infer.devices import cores
from pytest_infer.devices.locks import DeviceRequest, Lease
from pytest_infer.devices.visibility import physical_names
from pytest_infer.tiny_models import models

BOARD = """
    import time
    from pytest_infer import EngineInfo

    class Board:
        precisions = ("fp16",)
        device_kind = "board"
        visibility_variables = ("BOARD_VISIBLE_DEVICES",)

        def shared_resource(self, options):
            return "bus" if options.get("bus") else None

        def devices(self):
            return ["0", "1", "2"]

        def build(self, job):
            return job.model

        def load(self, built, case):
            return Engine(case)

    class Engine:
        def __init__(self, case):
            self.info = EngineInfo(device=case.device, precision=case.precision)
            self.start = time.time()

        def run(self, inputs):
            time.sleep(0.2)
            return {}

        def close(self):
            with open("loads", "a") as loads:
                print(self.start, time.time(), file=loads)
"""


def open_with_protected_regular(real_open, path, flags, *rest, **options):
    """Refuses what Linux refuses in a sticky folder, whatever this machine's fs.protected_regular is."""
    creates = flags & os.O_CREAT and not flags & os.O_EXCL
    if creates and Path(path).exists() and Path(path).stat().st_uid != os.geteuid():
        raise PermissionError(13, "Permission denied")
    return real_open(path, flags, *rest, **options)


class Waited(Exception):
    pass


def lease(folder):
    def waiting(text):
        raise Waited

    return Lease(folder, waiting)


@pytest.fixture
def board(suite):
    suite.write("board.py", BOARD)
    suite.write("model.bin", "weights")
    suite.test("""
        @pytest.mark.infer(model="model.bin", batches=range(1, 5))
        def test_it(infer):
            infer.run({})
    """)
    suite.arguments += ["-o", "pythonpath=.", "--infer-backend=board:Board"]
    return suite


@pytest.mark.full_tier
def test_n_auto_gives_a_worker_for_each_visible_device(board, monkeypatch):
    assert "created: 3/3 workers" in board.run("-n", "auto").text
    assert "created: 1/1 worker" in board.run("-n", "auto", "--infer-devices=2").text
    monkeypatch.setenv("BOARD_VISIBLE_DEVICES", "5,7")
    run = board.run("-n", "auto", "--infer-lease-dir=locks")
    assert "created: 2/2 workers" in run.text
    assert {row["device"] for row in run.results} <= {"0", "1"}
    locks = {path.stem for path in (board.path / "locks").glob("board-?.lock")}
    assert {"board-5"} <= locks <= {"board-5", "board-7"}
    monkeypatch.setenv("BOARD_VISIBLE_DEVICES", "")
    run = board.run("-n", "auto")
    run.assert_outcomes(errors=4)
    assert "The visible-device variables hide all" in run.text


def test_devices_that_share_a_resource_take_turns(board):
    board.run("-n3", "--infer-option=bus=true").assert_outcomes(passed=4)
    times = sorted(
        tuple(map(float, line.split())) for line in (board.path / "loads").read_text().splitlines()
    )
    flat = [moment for load in times for moment in load]
    assert flat == sorted(flat)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, {"0": "0", "1": "1"}),
        ({"CUDA": "3, 1"}, {"0": "3", "1": "1"}),
        ({"CUDA": "GPU-8f,-1,2"}, {"0": "GPU-8f"}),
        ({"HIP": "1", "CUDA": "0", "ROCR": "4,6"}, {"0": "6"}),
    ],
)
def test_visible_devices_are_leased_under_their_physical_names(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert physical_names(["0", "1"], ["HIP|CUDA", "ROCR"]) == expected


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Four cores of two hyperthreads, of which this process may use five threads."""

    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    for cpu in range(8):
        write(f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list", f"{cpu % 4},{cpu % 4 + 4}\n")
    monkeypatch.setattr(cores, "allowed_cpus", lambda: (0, 1, 4, 5, 7))
    return write


def test_hyperthreads_of_a_core_are_one_device(machine, tmp_path):
    assert cores.usable_cores(tmp_path) == {"0": 0, "1": 1, "3": 7}


@pytest.mark.parametrize(
    ("group", "files", "count"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("3:cpu,cpuacct:/docker/x", {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 3),
    ],
)
def test_a_cgroups_quota_caps_the_devices(machine, tmp_path, group, files, count):
    machine("proc/self/cgroup", group)
    for name, text in files.items():
        machine(f"sys/fs/cgroup/{name}", text)
    assert len(cores.usable_cores(tmp_path)) == count


def test_a_test_that_waits_holds_nothing_that_another_could_need(tmp_path):
    first, second, third = (lease(tmp_path) for _ in range(3))
    assert first.take(DeviceRequest("cpu", ("1",))) == ("1",)
    assert second.take(DeviceRequest("gpu", ("0",))) == ("0",)
    with pytest.raises(Waited):
        second.take(DeviceRequest("cpu", ("0", "1"), 2))
    assert third.take(DeviceRequest("cpu", ("0", "1"))) == ("0",)
    assert first.take(DeviceRequest("gpu", ("0",))) == ("0",)


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="needs root to be another user")
def test_another_user_waits_for_a_lease_and_then_gets_it(monkeypatch):
    parent = Path(tempfile.mkdtemp(dir="/tmp"))
    parent.chmod(0o1777)
    monkeypatch.setattr(os, "open", partial(open_with_protected_regular, os.open))
    want, mine = DeviceRequest("cpu", ("0",)), lease(parent / "leases")

    def as_nobody():
        os.seteuid(65534)
        try:
            return (theirs := lease(parent / "leases")).take(want), theirs.release()
        finally:
            os.seteuid(0)

    try:
        mine.take(want)
        with pytest.raises(Waited):
            as_nobody()
        mine.release()
        assert as_nobody() == (("0",), None)
    finally:
        shutil.rmtree(parent)


def test_a_new_lease_folder_is_open_to_every_user_and_sticky(tmp_path):
    (mine := lease(tmp_path / "leases")).take(DeviceRequest("cpu", ("0",)))
    mine.release()
    assert (tmp_path / "leases").stat().st_mode & 0o7777 == 0o1777


@pytest.mark.full_tier
def test_one_gpu_has_one_lock_whatever_names_it(doubles, monkeypatch):
    models.stack(doubles.path / "model.onnx", width=8)
    doubles.test("""
        @pytest.mark.infer(model="model.onnx")
        def test_it(infer):
            infer.run({"x": np.zeros((1, 3, 16, 16), np.float32)})
    """)
    by_provider = [
        "--infer-backend=onnxruntime",
        "--infer-option=provider=cuda",
        "--infer-option=provider.use_tf32=0",
    ]
    second_gpu = [
        ("0,1", ["--infer-backend=tensorrt", "--infer-devices=1"]),
        ("1", ["--infer-backend=cuda"]),
        ("GPU-a1", ["--infer-backend=trtexec"]),
        ("1,0", [*by_provider, "--infer-option=provider.device_id=0"]),
        ("1,0", ["--infer-backend=dla", "--infer-option=gpu_fallback=true"]),
    ]
    for number, (visible, arguments) in enumerate(second_gpu):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        monkeypatch.setenv("FAKE_PROVIDER", "CUDAExecutionProvider" * ("cuda" in " ".join(arguments)))
        doubles.run(f"--infer-lease-dir=locks{number}", *arguments).assert_outcomes(passed=1)
        locks = {path.stem for path in (doubles.path / f"locks{number}").glob("gpu-a*.lock")}
        assert locks == {"gpu-" + "a1" * 16}, arguments
