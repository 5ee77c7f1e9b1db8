"""What every release must keep: the public names, and the files that earlier releases stored."""

import dataclasses
import inspect
import json
import re
import shutil
from pathlib import Path

import pytest

import pytest_infer
from pytest_infer import settings
from pytest_infer.assets import results_file
from pytest_infer.backends import registry

RELEASED = Path(__file__).parent / "released"
EXPORTED = {name: getattr(pytest_infer, name) for name in pytest_infer.__all__}
# Users are handed these, and never make one.
PRIVATE_CONSTRUCTORS = (
    "Comparison",
    "Dataset",
    "Infer",
    "Metrics",
    "Profile",
    "Backend",
    "BuildJob",
    "Engine",
)


def arguments(function):
    signature = inspect.signature(function)
    plain = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return str(signature.replace(parameters=plain, return_annotation=signature.empty))


def python_names():
    for name, value in EXPORTED.items():
        failure = inspect.isclass(value) and issubclass(value, BaseException)
        yield name if failure or name in PRIVATE_CONSTRUCTORS else name + arguments(value)
        own = vars(value).keys() if inspect.isclass(value) else ()
        fields = [each.name for each in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
        for member in sorted(each for each in own if not each.startswith("_") and each not in fields):
            found = getattr(value, member)
            yield f"{name}.{member}" + (arguments(found) if callable(found) else "")


def pytest_names(suite):
    for each in settings.SETTINGS:
        yield f"{each.flag} {each.ini_key}" + f" {each.name}=" * each.marker
    listing = suite.run("--fixtures").stdout.str()
    yield from (f"fixture {name}" for name in sorted(re.findall(r"^(infer\w*)", listing, re.M)))
    listing = suite.run("--markers").stdout.str()
    yield from (f"marker {name}" for name in sorted(re.findall(r"^@pytest\.mark\.(infer\w*)", listing, re.M)))
    yield from (f"backend {name}" for name in sorted(registry._BUILT_IN))


def test_the_public_names_are_the_released_ones(suite):
    """A line may be added, or gain an optional argument at its end. None may go."""
    assert [*python_names(), *pytest_names(suite)] == (RELEASED / "names.txt").read_text().splitlines()


@pytest.mark.parametrize("name", ["report.json", "baseline/results.json"])
def test_files_of_schema_1_open_whole(name):
    file = RELEASED / "schema_1" / name
    stored = json.loads(file.read_text())
    opened = results_file.read(file)
    assert [result.to_json() for result in opened] == [
        {"machine": stored["machine"], **row} for row in stored["results"]
    ]


def test_a_baseline_of_schema_1_still_judges(suite):
    shutil.copytree(RELEASED / "schema_1", suite.path, dirs_exist_ok=True)
    (suite.path / "suite.py").rename(suite.path / "test_model.py")
    run = suite.run("--infer-baseline=baseline", "--infer-option=graph_optimization=basic")
    # The outcome is left open: on another machine, a newer runtime rightly fails.
    assert len(run.results) == 2
    for row in run.results:
        checks = {(check["metric"], check["kind"]): check for check in row["checks"]}
        assert checks["top1", "stored"]["verdict"] == "ok"
        assert checks["qps", "paired"]["pairs"] >= 3
