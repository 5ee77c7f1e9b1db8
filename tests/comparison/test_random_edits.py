"""Random edits to a suite, through the documented recipes. EDIT_SEEDS=200 searches for longer."""

import os
import random
import shutil
from dataclasses import dataclass, replace

import numpy as np
import pytest
from prerequisites import require_full_tier
from pull_requests import classifier
from repository import Repository, git

CODE = """
    import numpy as np

    def load(case):
        return lambda inputs: {{"y": {scale} * np.roll(next(iter(inputs.values())), {shift}, 1)}}
"""
TEST = """
    DATA = Dataset.from_npz("data.npz", preprocess=lambda x: np.roll(x, {shift}) * {gain})

    {skip}
    @pytest.mark.infer(dataset=DATA, {model}, batches={p.batches}, samples={p.subset})
    def {p.function}(infer):
        infer.accuracy({p.metric!r})
"""
OTHER = """
    @pytest.mark.infer(model="other.onnx", dataset="data.npz")
    def test_other(infer):
        infer.accuracy()
"""


@dataclass(frozen=True)
class Project:
    is_code: bool
    file: str = "test_net.py"
    function: str = "test_net"
    model: str = "net"
    metric: str = "top1"
    zoo: bool = False
    batches: tuple = (1, 4)
    count: int = 40
    start: int = 0
    subset: int | None = None
    wrong_labels: int = 3
    exports: int = 0
    gain: int = 1
    state: str = "runs"
    ruined: str | None = None


EDITS = {
    "model": lambda p, rng: {"model": p.model + "_v2"},
    "function": lambda p, rng: {"function": p.function + "_again"},
    "file": lambda p, rng: {"file": rng.choice(["", "lr=0.1/"]) + f"test_{rng.randrange(10**6)}.py"},
    "add samples": lambda p, rng: {"count": p.count + rng.randint(1, 9)},
    "other samples": lambda p, rng: {"start": p.start + rng.choice([1, 1000])},
    "subset": lambda p, rng: {"subset": rng.choice([None, 15, 25])},
    "correct a label": lambda p, rng: {"wrong_labels": max(0, p.wrong_labels - 1)},
    "batches": lambda p, rng: {"batches": tuple(rng.sample([1, 2, 4, 8], rng.randint(1, 2)))},
    "zoo": lambda p, rng: {"zoo": not p.zoo},
    "export": lambda p, rng: {"exports": p.exports + 1},
    "preprocess": lambda p, rng: {"gain": p.gain + 1},
    "swap the metric": lambda p, rng: {"metric": rng.choice(["top1", "f1_macro", "recall_macro"])},
    "skip or delete": lambda p, rng: {"state": rng.choice(["skipped", "deleted"])},
}


def write_data(path, count, start, wrong_labels=0):
    """Samples that all differ, and whose largest value is at their class."""
    numbers = np.arange(start, start + count)
    x = np.eye(10, dtype=np.float32)[numbers % 10] * (1 + numbers[:, None] / 4096)
    np.savez(path, x=np.float32(x), labels=(numbers + (numbers < wrong_labels)) % 10)


def check_out(repository, p):
    shutil.rmtree(repository.path / "tests")
    repository.suite.test(OTHER, "project/tests/other/test_other.py")
    classifier(repository.path / "tests/other/other.onnx", scale=0.5)
    write_data(repository.path / "tests/other/data.npz", 10, 5000)
    if p.state == "deleted":
        return
    name = p.model + (".py" if p.is_code else ".onnx")
    text = TEST.format(
        p=p,
        shift=int(p.ruined == "preprocess"),
        gain=p.gain,
        skip="@pytest.mark.skipif(True, reason='later')" if p.state == "skipped" else "",
        model=f"models=[{name!r}]" if p.zoo else f"model={name!r}",
    )
    folder = repository.suite.test(text, f"project/tests/{p.file}").parent
    write_data(folder / "data.npz", p.count, p.start, p.wrong_labels)
    if p.is_code:
        code = CODE.format(scale=1 + p.exports, shift=int(p.ruined == "model"))
        repository.write((folder / name).relative_to(repository.path), code)
    else:
        classifier(folder / name, ruined=p.ruined == "model", scale=1 + p.exports)


@pytest.mark.parametrize("mode", ["baseline", "revision"])
@pytest.mark.parametrize("seed", range(int(os.environ.get("EDIT_SEEDS", 6))))
def test_a_ruined_model_is_never_green_and_a_sound_one_is_after_at_most_one_commit(suite, seed, mode):
    if seed > 1:
        require_full_tier()
    rng, repository = random.Random(seed), Repository(suite)
    project = Project(is_code=bool(seed % 2))
    base = suite.path / "base"

    def run():
        if mode == "revision":
            return repository.run()
        return repository.run(f"--infer-baseline={base}", f"--infer-save-baseline={base}", against="")

    def propose(project):
        check_out(repository, project)
        git(repository.path, "add", "--all")
        git(repository.path, "commit", "--quiet", "--allow-empty", "--message=Change")
        return run()

    check_out(repository, project)
    repository.branch()
    assert mode == "revision" or run().ret == 0
    for _ in range(2):
        edits = rng.sample(sorted(EDITS), rng.choice([1, 2, 3, 5]))
        for name in edits:
            project = replace(project, **EDITS[name](project, rng))
        # A pull request does not save, so this run's baseline is thrown away.
        kept = shutil.copytree(base, suite.path / "kept") if mode == "baseline" else None
        assert propose(replace(project, ruined=rng.choice(["model", "preprocess"]))).ret == 1, edits
        if kept:
            shutil.rmtree(base)
            kept.rename(base)
        if (sound := propose(project)).ret:
            assert "regressed" not in sound.checks.values(), edits
            repository.accept(sound)
            assert run().ret == 0, edits
        if project.state != "runs":
            return
        git(repository.path, "branch", "--force", "main", "HEAD")
    assert propose(replace(project, ruined="model")).ret == 1
