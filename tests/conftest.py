import json
import re
import textwrap
from pathlib import Path

import pytest

SHARED = Path(__file__).parents[2] / "shared"


class Suite:
    """A user's folder, and pytest run in it."""

    def __init__(self, pytester, arguments):
        self.pytester = pytester
        self.path = pytester.path
        self.arguments = arguments

    def write(self, name, text):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text), encoding="utf-8")
        return path

    def test(self, text, name="test_model.py"):
        header = "import numpy as np\nimport pytest\nfrom pytest_infer import *\n"
        return self.write(name, header + textwrap.dedent(text))

    def run(self, *arguments):
        """Runs pytest. The result also has `rows`, by test name, and `text`, with no line breaks."""
        report = self.path / "last-report.json"
        report.unlink(missing_ok=True)
        run = self.pytester.runpytest_subprocess(
            *self.arguments, f"--infer-report={report}", *arguments, timeout=600
        )
        run.results = json.loads(report.read_text())["results"] if report.exists() else []
        run.rows = {row["id"].partition("::")[2]: row for row in run.results}
        run.text = re.sub(r"\s+", " ", " ".join(run.outlines + run.errlines))
        return run


@pytest.fixture
def suite(pytester, monkeypatch, tmp_path_factory):
    """Runs with a cache and device locks of its own, and only the plugins under test."""
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    leases = tmp_path_factory.mktemp("leases")
    plugins = ["-p", "infer", "-p", "xdist"]
    return Suite(pytester, [*plugins, "-o", "infer_duration=0.05", "-o", f"infer_lease_dir={leases}"])


@pytest.fixture(params=["-n0", "-n2"])
def workers(request):
    return request.param


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("the reference data is not in ../shared")
    return SHARED


class ClockedSuite:
    """A suite with one case for each model, timed by a fake clock."""

    def __init__(self, suite):
        self.suite = suite
        self.baseline = suite.path / "base"

    def models(self, marker="", **models):
        for name, model in models.items():
            self.suite.write(f"{name}.json", json.dumps(model if isinstance(model, dict) else {"ms": model}))
        self.suite.test(f"""
            @pytest.mark.infer(models={[f"{name}.json" for name in models]}, {marker})
            def test_speed(infer):
                infer.benchmark()
        """)

    def run(self, *arguments):
        run = self.suite.run("--infer-backend=fake_clock_backend:FakeClock", "--infer-duration=1", *arguments)
        run.verdicts = {
            row["model"]: {(check["metric"], check["kind"]): check["verdict"] for check in row["checks"]}
            for row in run.results
        }
        return run

    def save(self, *arguments):
        return self.run("--infer-save-baseline=base", *arguments)

    def check(self, *arguments):
        return self.run("--infer-baseline=base", *arguments)

    def entries(self):
        return {
            row["model"]: row for row in json.loads((self.baseline / "results.json").read_text())["results"]
        }


@pytest.fixture
def clocked(suite):
    suite.arguments += ["-o", f"pythonpath={Path(__file__).parent}"]
    return ClockedSuite(suite)
