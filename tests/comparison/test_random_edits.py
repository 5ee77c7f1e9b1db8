"""Random edits to a suite, through the documented recipes. EDIT_SEEDS=200 searches for longer."""

import os
import random
import shutil
from dataclasses import dataclass, replace

import pytest
from pull_requests import MAIN, PULL_REQUEST, classifier, one_hot


@dataclass(frozen=True)
class Project:
    checkout: str = "checkout"
    file: str = "test_net.py"
    function: str = "test_net"
    model: str = "net"
    zoo: bool = False
    batches: tuple = (1, 4)
    count: int = 40
    start: int = 0
    subset: int | None = None
    exports: int = 0
    ruined: bool = False


EDITS = {
    "model": lambda p, rng: {"model": p.model + "_v2"},
    "function": lambda p, rng: {"function": p.function + "_again"},
    "file": lambda p, rng: {"file": rng.choice(["", "models/"]) + f"test_{rng.randrange(10**6)}.py"},
    "checkout": lambda p, rng: {"checkout": p.checkout + "2"},
    "add samples": lambda p, rng: {"count": p.count + rng.randint(1, 9)},
    "other samples": lambda p, rng: {"start": p.start + 1},
    "subset": lambda p, rng: {"subset": rng.choice([None, 15, 25])},
    "batches": lambda p, rng: {"batches": tuple(rng.sample([1, 2, 4, 8], rng.randint(1, 2)))},
    "zoo": lambda p, rng: {"zoo": not p.zoo},
    "export": lambda p, rng: {"exports": p.exports + 1},
}


def check_out(suite, project):
    root = suite.path / project.checkout
    shutil.rmtree(root, ignore_errors=True)
    model = f"models=['{project.model}.onnx']" if project.zoo else f"model='{project.model}.onnx'"
    tests = {
        project.file: (project.function, f"{model}, batches={project.batches}, samples={project.subset}"),
        "other/test_other.py": ("test_other", "model='other.onnx'"),
    }
    for file, (function, marker) in tests.items():
        text = (
            f"@pytest.mark.infer(dataset='data.npz', {marker})\ndef {function}(infer):\n    infer.accuracy()"
        )
        suite.test(text, f"{project.checkout}/{file}")
    (root / "pytest.ini").touch()
    folder = (root / project.file).parent
    classifier(folder / f"{project.model}.onnx", ruined=project.ruined, scale=1 + project.exports)
    one_hot(folder / "data.npz", project.count, project.start)
    classifier(root / "other/other.onnx", scale=0.5)
    one_hot(root / "other/data.npz", 10, 3)
    return root


@pytest.mark.parametrize("seed", range(int(os.environ.get("EDIT_SEEDS", 6))))
def test_a_ruined_model_is_red_or_missing_and_a_sound_one_is_green(suite, seed):
    rng, project = random.Random(seed), Project()

    def run(project, recipe):
        return suite.run(check_out(suite, project), "--infer-in-process", *recipe)

    assert run(project, MAIN).ret == 0
    for _ in range(2):
        edits = rng.sample(sorted(EDITS), rng.choice([1, 2, 3, 5]))
        for name in edits:
            project = replace(project, **EDITS[name](project, rng))
        ruined = run(replace(project, ruined=True), rng.choice([MAIN, PULL_REQUEST]))
        if ruined.ret != 1:
            assert {"model", "function"} <= set(edits) or len(ruined.missing) > 2, edits
            assert (bool(ruined.missing), "missing" in ruined.text) == (True, True), edits
            return
        assert run(project, MAIN).ret == 0, edits
    assert run(replace(project, ruined=True), PULL_REQUEST).ret == 1
