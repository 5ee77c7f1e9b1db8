"""A user's git repository with a model in code, whose calls advance a fake clock."""

import os
import shlex
import subprocess

import pytest
from prerequisites import absent

NETWORK = """
    COST_MS, SIGN = 1.0, 1
"""
PREPARE = """
    import numpy as np

    def preprocess(sample):
        return np.eye(4, dtype="f")[sample]
"""
MODEL = """
    import os
    from contextlib import nullcontext

    from pkg import network
    from pytest_infer.child import linux, sequential, trackers

    def load(case):
        now_ns = [0]
        sequential.perf_counter_ns = trackers.perf_counter_ns = lambda: now_ns[0]
        linux.foreign_waits = lambda: nullcontext(lambda: 0)
        if "LOADS" in os.environ:
            with open(os.environ["LOADS"], "a") as loads:
                print(os.getpid(), network.COST_MS, file=loads)

        def call(inputs):
            (values,) = inputs.values()
            now_ns[0] += round(network.COST_MS * case.options.get("cost", 1) * values.shape[1] / 4 * 1e6)
            return {"y": network.SIGN * values[:, :4]}

        return call
"""
TEST = """
    from pkg.prepare import preprocess

    DATA = Dataset.from_samples([(index % 4, index % 4) for index in range(20)], preprocess=preprocess)

    @pytest.mark.infer(model="model.py", dataset=DATA)
    def test_net(infer):
        infer.accuracy()
        infer.benchmark()
"""


def git(folder, *arguments):
    settings = ["user.name=Test", "user.email=test@example.invalid", "protocol.file.allow=always"]
    command = ["git", *(word for each in settings for word in ("-c", each)), *map(str, arguments)]
    environment = {**os.environ, "GIT_CONFIG_GLOBAL": os.devnull}
    try:
        return subprocess.run(
            command, cwd=folder, env=environment, check=True, capture_output=True, text=True
        ).stdout
    except FileNotFoundError:
        absent("needs git")


class Repository:
    """The project lies in a folder of the suite's, so that the test's own files are no part of it."""

    def __init__(self, suite):
        self.suite, self.path = suite, suite.path / "project"
        self.write("src/pkg/__init__.py", "")
        self.write("src/pkg/network.py", NETWORK)
        self.write("src/pkg/prepare.py", PREPARE)
        self.write("tests/model.py", MODEL)
        self.write("pytest.ini", "[pytest]\npythonpath = src\n")
        suite.test(TEST, "project/tests/test_net.py")
        git(self.path, "init", "--quiet", "--initial-branch=main")

    def write(self, name, text):
        return self.suite.write(f"project/{name}", text)

    def edit(self, name, old, new):
        text = (self.path / name).read_text()
        assert old in text
        (self.path / name).write_text(text.replace(old, new))

    def commit(self):
        git(self.path, "add", "--all")
        git(self.path, "commit", "--quiet", "--message=Change")

    def accept(self, run):
        """Pastes the command of each cause that a run printed."""
        commands = [line for line in run.outlines if line.strip().startswith("git commit --allow-empty")]
        assert commands
        for command in commands:
            git(self.path, *shlex.split(command)[1:])

    def branch(self):
        """Commits to main, and starts the pull request's branch."""
        self.commit()
        git(self.path, "checkout", "--quiet", "-b", "change")

    def run(self, *arguments, folder=".", against="main", **how):
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(self.path / folder)
            run = self.suite.run(f"--infer-against={against}", "-p", "no:cacheprovider", *arguments, **how)
        run.checks = {(c["metric"], c["kind"]): c["verdict"] for row in run.results for c in row["checks"]}
        return run
