"""A `.py` model's lower precision fails if its code never read the precision and gives the fp32 outputs."""

import numpy as np
import pytest

from pytest_infer import Dataset, EngineError, Infer, Model

MODEL = """
import copy, dataclasses, pickle

def load(case):
    {in_load}
    class Pipeline:
        def __call__(self, inputs):
            return dict(y={output})

        def generate(self, prompt, max_tokens):
            yield from [{token}] * max_tokens
    return Pipeline()
"""
UNREAD = 'never read case.precision.* assert case.precision == "int8"'


def write(path, in_load="", output='inputs["x"]', token='"a"'):
    path.write_text(MODEL.format(in_load=in_load, output=output, token=token))
    return path


def generate(infer):
    infer.generate("hello", max_tokens=2)


@pytest.fixture
def int8(case):
    case.model, case.backend, case.precision = write(case.folder / "pipeline.py"), "python", "int8"
    case.body, case.dataset = Infer.accuracy, Dataset.from_arrays({"x": np.diag([1, 1, 1.5])}, [0, 1, 2])
    return case


@pytest.mark.parametrize(
    "body",
    [Infer.accuracy, Infer.agreement, Infer.benchmark, generate, lambda infer: infer.run({"x": [1.0]})],
)
def test_code_that_ignores_its_precision_fails(int8, body):
    write(int8.model, in_load="print(case, case.batch, case.options)")
    int8.body = body
    with pytest.raises(EngineError, match=UNREAD):
        int8.run()
    int8.precision = "fp32"
    assert int8.run().passed


@pytest.mark.parametrize(
    "read",
    [
        'assert case.precision == "int8"',
        "dataclasses.asdict(case)",
        "dataclasses.replace(case, batch=2)",
        "vars(case)",
        "copy.copy(case).precision",
        "pickle.loads(pickle.dumps(case)).precision",
    ],
)
def test_code_that_reads_it_passes_and_is_loaded_once(int8, read):
    loads = int8.folder / "loads"
    write(int8.model, in_load=f"{read}; print(end='.', file=open({str(loads)!r}, 'a'), flush=True)")
    assert (int8.run().passed, loads.read_text()) == (True, ".")


def test_code_may_read_it_in_a_later_call(int8):
    write(int8.model, token="case.precision[:0] + 'a'")
    int8.body = lambda infer: (infer.accuracy(), generate(infer))
    assert int8.run().passed


def test_a_variant_file_passes(int8):
    int8.model = Model(int8.model, variants={"int8": write(int8.folder / "quantised.py")})
    assert int8.run().passed


@pytest.mark.parametrize("body", [Infer.accuracy, generate])
def test_options_pass_only_if_they_differ_from_those_of_fp32_and_change_the_outputs(int8, body):
    # Only the last sample shows the rounding.
    write(int8.model, 'digits = case.options.get("digits", 9)', 'inputs["x"].round(digits)', "digits")
    int8.body, int8.options = body, {"digits": 0}
    assert int8.run().passed
    with pytest.raises(EngineError, match=UNREAD):
        int8.run(precisions=("fp32", "int8"))
    int8.options = {"verbose": True}
    with pytest.raises(EngineError, match=UNREAD):
        int8.run()


def test_code_that_needs_its_options_passes_if_one_names_the_precision(int8):
    write(int8.model, 'case.options["weights"]')
    int8.options = {"weights": "net_int8.npz"}
    assert int8.run().passed
    int8.options = {"weights": "net.npz"}
    with pytest.raises(EngineError, match=UNREAD):
        int8.run()
