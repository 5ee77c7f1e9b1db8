"""PyTorch models, for real. Each process that imports torch costs seconds, so there are few, large runs."""

import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from locations import ROOT
from prerequisites import require_module


@pytest.fixture(autouse=True)
def _torch():
    require_module("torch")
    require_module("onnxscript")


def test_a_users_suite(laptop):
    shutil.copy(Path(__file__).with_name("user_suite.py"), laptop.path / "test_user.py")
    laptop.write(
        "test_from_the_manual.py",
        re.search(r"```python\n(.*?)```", (ROOT / "docs/pytorch.md").read_text(), re.S)[1],
    )
    np.savez(laptop.path / "val.npz", x=np.ones((2, 3, 8, 8), np.float32))
    run = laptop.run("--infer-in-process", "--infer-missing=emulate", "--tb=short")
    run.assert_outcomes(passed=43)
    by_default = [row for name, row in run.rows.items() if "by_default" in name]
    assert [row["backend"] for row in by_default] == ["torch"] * 3
    assert [bool(row.get("source_sha256")) for row in by_default] == [False, True, True]
    # The three kinds of model, Text, encoder, Scaled three times, Net with another input, and the manual's.
    cache = Path(os.environ["XDG_CACHE_HOME"])
    keys = [json.loads(file.read_text())["key"] for file in cache.rglob("entry.json")]
    assert sum("export" in key for key in keys) == 10


def test_the_kit(suite):
    suite.run_kit("--infer-backend=torch", "-k", "not b1 or not outputs").assert_outcomes(
        passed=13, skipped=2
    )


def test_the_example_exports_alike_in_any_folder_and_its_code_is_not_kept(suite):
    for folder in ("main", "branch"):
        shutil.copytree(ROOT / "examples/pytorch", suite.path / folder)
        suite.write(f"{folder}/pytest.ini", "")
    saved = suite.run("main", "--infer-save-baseline=base")
    saved.assert_outcomes(passed=2)
    eager, exported = (saved.rows[f"test_stripes[{name}-fp32-b8]"] for name in ("torch", "cpu"))
    assert not eager.get("model_sha256")
    assert [each.name for each in (suite.path / "base/models").iterdir()] == [exported["model_sha256"]]

    model = suite.path / "branch/stripes/model.py"
    model.write_text("# This moves every line, and is new code to the cache.\n" + model.read_text())
    again = suite.run("branch", "-k", "cpu", "--infer-in-process")
    assert again.results[0]["model_sha256"] == exported["model_sha256"]


def test_a_callable_in_a_test_file_that_sys_path_does_not_find(suite):
    suite.test(
        """
        def build():
            import torch

            return torch.nn.Softmax(1)

        @pytest.mark.infer(model=build)
        def test_it(infer):
            assert infer.run([[1.0, 1.0]])["output"].tolist() == [[0.5, 0.5]]
        """,
        "project/tests/test_deep.py",
    )
    suite.write("project/pytest.ini", "")
    suite.run("project", "--import-mode=importlib").assert_outcomes(passed=1)
