"""A suite on another host, through a real xdist gateway on 127.0.0.1."""

import shutil
import socket
import subprocess
import sys

import pytest


@pytest.fixture
def gateway(clocked, tmp_path):
    """Arguments for two workers in a folder of their own, which cannot see the controller's files."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    clocked.suite.write(
        "conftest.py",
        """
        import pytest

        @pytest.hookimpl(trylast=True)
        def pytest_configure_node(node):
            if "infer_staging" in node.workerinput:
                node.workerinput["infer_staging"] += "/elsewhere"
            if node.workerinput["infer_baseline"]:
                node.workerinput["infer_baseline"]["file"] += "/elsewhere"
        """,
    )
    clocked.suite.write("pytest.ini", "[pytest]")
    command = [sys.executable, "-u", "-m", "execnet.script.socketserver", address]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:
        assert any("Accept loop" in line for line in server.stdout)
        yield [
            "-d",
            f"--px=id=board//socket={address}//chdir={tmp_path}/suite",
            "--tx=2*popen//via=board//env:PYTEST_ADDOPTS=--infer-target=board",
        ]
        server.kill()


@pytest.mark.full_tier
def test_a_suite_runs_and_is_gated_over_a_socket_gateway(clocked, gateway, tmp_path):
    def deploy(*left_out):
        ignore = shutil.ignore_patterns(*left_out)
        shutil.copytree(clocked.suite.path, tmp_path / "suite", ignore=ignore, dirs_exist_ok=True)

    clocked.models(a=1, b=2)
    deploy()
    clocked.save(*gateway).assert_outcomes(passed=2)
    entries = clocked.entries()
    assert {entry["target"] for entry in entries.values()} == {"board"}
    assert (clocked.baseline / "models" / entries["b"]["model_sha256"]).read_text() == '{"ms": 2}'
    assert not (tmp_path / "suite/base").exists()

    clocked.models(a=1, b=2.3)
    deploy("base")
    run = clocked.check(*gateway)
    run.assert_outcomes(passed=1, failed=1)
    assert run.verdicts["a"]["qps", "stored"] == "ok"
    assert f"lacks the baseline's model {tmp_path}/suite/base/models/" in run.text

    deploy()
    assert clocked.check(*gateway).verdicts["b"]["qps", "paired"] == "regressed"
