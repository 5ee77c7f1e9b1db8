"""The other side's fixtures behave as in a plain run, and its servers are its own."""

import os
import signal
import socket
import subprocess
import sys
import time

import pytest
from repository import Repository

from pytest_infer.comparison.revision import sockets
from pytest_infer.comparison.revision.sockets import Address

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
PAIRED = ("qps", "paired")

SERVER = """
    import socket, sys

    COST = b"1.0"
    server = socket.create_server(("127.0.0.1", int(sys.argv[1])))
    print(server.getsockname()[1], flush=True)
    while True:
        with server.accept()[0] as client:
            client.sendall(COST)
"""
# The model asks the server what a call costs, each time that it is loaded.
NETWORK = """
    import os, socket

    with socket.create_connection(("127.0.0.1", int(os.environ["PORT"]))) as link:
        COST_MS, SIGN = float(link.recv(10)), 1
"""
SERVICE = """
    import os, pathlib, subprocess, sys, pytest

    @pytest.fixture(scope={scope!r}, autouse=True)
    def service():
        command = [sys.executable, pathlib.Path(__file__).with_name("server.py"), "{port}"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            os.environ["PORT"] = server.stdout.readline().strip() or "{port}"
            yield
            server.kill()
"""


@pytest.fixture
def project(suite):
    return Repository(suite)


def serve(project, scope="session", port=0):
    project.write("server.py", SERVER)
    project.write("src/pkg/network.py", NETWORK)
    project.write("conftest.py", SERVICE.format(scope=scope, port=port))
    project.branch()
    project.edit("server.py", "1.0", "1.5")


@pytest.mark.full_tier
@pytest.mark.parametrize("scope", ["session", "function"])
def test_its_server_answers_during_the_pairs_of_each_run(project, scope):
    serve(project, scope)
    for _ in range(2):
        run = project.run()
        assert (run.ret, run.checks[PAIRED]) == (1, "regressed")
        assert "qps regressed: -33%" in run.text


@pytest.mark.full_tier
def test_a_case_that_reaches_the_candidates_server_is_unjudged_until_the_port_is_free(project):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    serve(project, port=port)
    run = project.run()
    assert (run.ret, set(run.checks.values())) == (1, {"unjudged"})
    assert f"It reached 127.0.0.1:{port}, a server that the candidate's tests started" in run.text
    project.write("conftest.py", SERVICE.format(scope="session", port=0))
    assert project.run().checks[PAIRED] == "regressed"


@pytest.mark.full_tier
def test_a_server_that_neither_side_started_serves_both(project, monkeypatch):
    project.write("src/pkg/network.py", NETWORK)
    project.branch()
    project.edit("src/pkg/network.py", "float(", "1.5 * float(")
    command = [sys.executable, project.suite.write("outside.py", SERVER), "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            monkeypatch.setenv("PORT", server.stdout.readline().strip())
            assert project.run().checks[PAIRED] == "regressed"
        finally:
            server.kill()


@pytest.mark.parametrize(
    ("bound", "target", "arrives"),
    [
        ("127.0.0.1", "127.0.0.1", True),
        ("127.0.0.1", "localhost", True),
        ("127.0.0.1", "127.0.0.2", False),
        ("0.0.0.0", "127.0.0.2", True),
    ],
)
def test_an_address_leads_to_the_listener_of_its_host_and_port(bound, target, arrives):
    assert Address(target, 8000).leads_to(Address(bound, 8000)) == arrives
    assert not Address(target, 8001).leads_to(Address(bound, 8000))


def test_listeners_and_open_connections_are_found():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as client,
        socket.create_server(f"\0infer-{os.getpid()}", family=socket.AF_UNIX) as local,
    ):
        inodes = [os.fstat(each.fileno()).st_ino for each in (server, local, client)]
        address = Address(*server.getsockname())
        assert list(map(sockets.listeners().get, inodes)) == [address, Address(f"@infer-{os.getpid()}"), None]
        assert sockets.peers(set(inodes)) == {address}


LOGGED = """
    import fcntl, os, time, pytest

    IS_OTHER = "PYTEST_INFER_OTHER_SIDE" in os.environ

    def log(word):
        with open(os.environ["LOG"], "a") as file:
            print("other" if IS_OTHER else "candidate", word, file=file)

    @pytest.fixture(scope="session", autouse=True)
    def service():
        yield
        log("down")

    @pytest.fixture(autouse=True)
    def gpu():
        {}
"""


def with_fixture(project, monkeypatch, *lines):
    log = project.suite.write("log", "")
    monkeypatch.setenv("LOG", str(log))
    project.write("conftest.py", LOGGED.format("\n        ".join(lines)))
    project.branch()
    return log


@pytest.mark.full_tier
def test_a_fixture_that_waits_for_the_candidates_lock_is_named_and_the_others_are_torn_down(
    project, monkeypatch
):
    lock = ["file = open(os.environ['LOG'])", "fcntl.flock(file, fcntl.LOCK_EX)", "yield"]
    log = with_fixture(project, monkeypatch, *lock)
    run = project.run("--infer-timeout=5")
    assert (run.ret, set(run.checks.values())) == (1, {"unjudged"})
    assert "was blocked for 5 s in the setup of its fixture 'gpu'" in run.text
    assert sorted(log.read_text().splitlines()) == ["candidate down", "other down"]


@pytest.mark.full_tier
def test_a_fixture_may_compute_for_longer_than_the_timeout(project, monkeypatch):
    export = ["end_s = time.monotonic() + 7", "while IS_OTHER and time.monotonic() < end_s: pass"]
    with_fixture(project, monkeypatch, *export)
    run = project.run("--infer-timeout=5")
    assert (run.ret, run.checks[PAIRED]) == (0, "ok")


@pytest.mark.full_tier
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_an_interrupt_tears_down_the_fixtures_of_both_sides(project, monkeypatch, number):
    log = with_fixture(project, monkeypatch, "if IS_OTHER: log('up'); time.sleep(600)")
    # A suite that runs as a background job ignores SIGINT, and its children would too.
    start = "import signal, pytest; signal.signal(signal.SIGINT, signal.default_int_handler); pytest.main()"
    command = [sys.executable, "-c", start, *project.suite.arguments, "--infer-against=main"]
    with subprocess.Popen(command, cwd=project.path) as run:
        try:
            while not log.read_text() and run.poll() is None:
                time.sleep(0.05)
            run.send_signal(number)
            run.wait(120)
        finally:
            run.kill()
    assert sorted(log.read_text().splitlines()) == ["candidate down", "other down", "other up"]
