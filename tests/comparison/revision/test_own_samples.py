"""Which samples and which `inputs=` each side of `--infer-against` gets, where the two differ."""

import numpy as np
import pytest
from repository import Repository

pytestmark = pytest.mark.full_tier
PAIRED, TOP1 = ("qps", "paired"), ("top1", "stored")
OWN = "only code made the samples of the two sides differ"
LABELS = np.arange(40) % 4
ONE_HOT = np.eye(4, dtype="f")[LABELS]

PREPARED = """
    from pathlib import Path
    from pkg.prepare import normalise

    @pytest.fixture
    def infer_dataset(tmp_path):
        with np.load(Path(__file__).with_name("val.npz")) as raw:
            x, labels = normalise(raw["x"]), raw["labels"]
        np.savez(tmp_path / "prepared.npz", x=x, labels=labels)
        return {}

    @pytest.mark.infer(model="model.py")
    def test_net(infer):
        infer.accuracy()
"""
FROM_ARRAYS = "Dataset.from_arrays(x, labels)"


@pytest.fixture
def project(suite):
    return Repository(suite)


def prepared(project, dataset=FROM_ARRAYS, normalised="x / 2"):
    np.savez(project.path / "tests/val.npz", x=ONE_HOT, labels=LABELS)
    project.write("src/pkg/prepare.py", f"import numpy as np\nnormalise = lambda x: {normalised}")
    project.suite.test("    import numpy as np\n" + PREPARED.format(dataset), "project/tests/test_net.py")
    project.branch()


@pytest.mark.parametrize(
    "dataset", [FROM_ARRAYS, "Dataset.from_samples(list(zip(x, labels)))", "tmp_path / 'prepared.npz'"]
)
def test_code_that_spoils_the_samples_before_the_dataset_is_red(project, dataset):
    prepared(project, dataset)
    project.edit("src/pkg/prepare.py", "x / 2", "1 - x / 2")
    run = project.run()
    assert (run.ret, run.checks[TOP1], OWN in run.text) == (1, "regressed", True)
    assert "40 of 40 samples went from right to wrong" in run.text


def test_a_model_that_changes_together_with_its_preparation_is_green(project):
    prepared(project)
    project.edit("src/pkg/prepare.py", "x / 2", "-x")
    project.edit("src/pkg/network.py", "1.0, 1", "1.0, -1")
    run = project.run("-v")
    assert (run.ret, run.checks[TOP1], OWN in run.text) == (0, "ok", True)


@pytest.mark.parametrize("change", ["file", "labels"])
def test_harder_data_goes_to_both_sides(project, change):
    prepared(project)
    project.edit("src/pkg/prepare.py", "x / 2", "x / 3")
    if change == "file":
        np.savez(project.path / "tests/val.npz", x=1 - ONE_HOT, labels=LABELS)
    else:
        project.edit("tests/test_net.py", 'raw["labels"]', 'np.minimum(raw["labels"], 1)')
    run = project.run()
    assert (run.ret, run.checks[TOP1], OWN in run.text) == (0, "ok", False)


def test_random_samples_under_the_same_code_go_to_both_sides(project):
    prepared(project, normalised="np.random.default_rng().random(x.shape, 'f')")
    project.write("README.md", "Words.")
    run = project.run()
    assert (run.ret, run.checks[TOP1], OWN in run.text) == (0, "ok", False)


def benchmarked(project, width):
    test = f"""
    import numpy as np

    @pytest.mark.infer(model="model.py")
    def test_net(infer):
        infer.benchmark({{"x": np.ones((1, {width}), "f")}})
    """
    project.suite.test(test, "project/tests/test_net.py")


@pytest.mark.parametrize(
    ("width", "cost", "verdict", "text"),
    [
        (4, "2.0", "regressed", "-50%"),
        (4, "1.0", "ok", ""),
        (32, "1.0", "regressed", "grew from 1x16 to 1x32"),
    ],
)
def test_smaller_inputs_go_to_both_sides_and_larger_ones_are_seen(project, width, cost, verdict, text):
    benchmarked(project, 16)
    project.branch()
    benchmarked(project, width)
    project.edit("src/pkg/network.py", "1.0", cost)
    run = project.run()
    assert (run.checks[PAIRED], text in run.text) == (verdict, True)


def test_a_model_that_takes_only_its_own_shape_keeps_its_inputs(project):
    project.edit("tests/model.py", "inputs.values()", "[each.reshape(1, 16) for each in inputs.values()]")
    benchmarked(project, 16)
    project.branch()
    project.edit("tests/model.py", "(1, 16)", "(1, 4)")
    benchmarked(project, 4)
    assert project.run().checks[PAIRED] == "improved"


def test_a_preprocess_that_shrinks_the_same_samples_is_a_gain(project):
    project.edit("src/pkg/prepare.py", "eye(4", "eye(8")
    project.branch()
    project.edit("src/pkg/prepare.py", "eye(8", "eye(4")
    assert project.run().checks[PAIRED] == "improved"
