"""Which process the pool hands out."""

import os

import pytest

from pytest_infer.engine.launchers import ChildLauncher
from pytest_infer.engine.pool import ProcessKind, ProcessPool

KIND = ProcessKind("python", 1, "run")


@pytest.fixture
def pool():
    pool = ProcessPool(ChildLauncher(lambda: None))
    yield pool
    pool.close()


def borrowed_pid(pool, **options):
    connection = pool.take(KIND, 60, **options)
    pid = connection.request({"op": "footprint"}, "running", 60)["pid"]
    pool.give_back(connection)
    return pid


def test_a_new_process_is_neither_an_idle_one_nor_kept(pool):
    idle = borrowed_pid(pool)
    new = borrowed_pid(pool, new=True)
    assert new != idle
    with pytest.raises(ProcessLookupError):
        os.kill(new, 0)
    assert borrowed_pid(pool) == idle
