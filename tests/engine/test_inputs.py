import onnx_models
from onnx import TensorProto
from onnx.helper import make_node

MISTAKES = {
    "shape": ("cnn", "run(np.ones((1, 3, 9, 9)))", "[1, 3, 9, 9], but the model expects 'x': float32 [N, 3"),
    "layout": ("cnn", "run(np.ones((1, 8, 8, 3)))", "channels-last (NHWC)"),
    "unbatched": ("cnn", "run(np.ones((3, 8, 8)))", "lacks the batch axis"),
    "dtype": ("cnn", "run(np.ones((1, 3, 8, 8), np.uint8))", "is uint8, but the model expects 'x': float32"),
    "name": ("cnn", "run({'image': np.ones((1, 3, 8, 8))})", "input 'x'; the data has ['image']"),
    "ragged": ("cnn", "run([[1.0], [1.0, 2.0]])", "is not an array"),
    "one_for_two": ("pair", "run(np.ones((1, 4)))", "One array was given for 2 inputs"),
    "float_ids": ("text", "run([[0.5]])", "is float64, but the model expects 'ids': int64"),
    "random_ids": ("text", "benchmark()", "Give the test a dataset="),
    "other_batch": ("cnn", "benchmark(np.ones((2, 3, 8, 8)))", "QPS would be wrong"),
    "no_dataset": ("cnn", "accuracy()", "accuracy() needs samples"),
}


def test_wrong_inputs_are_explained_without_our_traceback(suite):
    onnx_models.small_cnn(suite.path / "cnn.onnx")
    onnx_models.two_by_two(suite.path / "pair.onnx")
    onnx_models.embedding(suite.path / "text.onnx")
    suite.test(
        "".join(
            f"@pytest.mark.infer(model='{model}.onnx')\ndef test_{name}(infer):\n    infer.{call}\n"
            for name, (model, call, _) in MISTAKES.items()
        )
    )
    run = suite.run()
    run.assert_outcomes(failed=len(MISTAKES))
    for name, (_, _, explanation) in MISTAKES.items():
        assert explanation in run.rows[f"test_{name}[cpu-fp32-b1]"]["message"]
    assert "pytest_infer/" not in run.text


def test_several_inputs_and_outputs_and_harmless_conversions(suite):
    onnx_models.two_by_two(suite.path / "pair.onnx")
    onnx_models.embedding(suite.path / "text.onnx")
    x, y = (onnx_models.tensor(name, ["N"], TensorProto.STRING) for name in "xy")
    onnx_models.save(suite.path / "words.onnx", [make_node("Identity", ["x"], ["y"])], [x], [y])
    suite.test("""
        EYE = np.eye(4)
        PAIRS = Dataset.from_arrays({"b": 2 * EYE, "a": EYE}, range(4))
        pytestmark = pytest.mark.infer(model="pair.onnx", dataset=PAIRS, batches=[3])

        def test_run(infer):
            outputs = infer.run({"b": EYE, "a": 3 * EYE})
            assert np.array_equal(outputs["sum"], 4 * EYE)
            assert np.array_equal(outputs["difference"], 2 * EYE)

        def test_choice_of_output(infer):
            with pytest.raises(Exception, match="Say which one to score"):
                infer.accuracy()
            with pytest.raises(Exception, match="Did you mean 'sum'"):
                infer.accuracy(output="summ")
            assert infer.accuracy(output="sum").top1 == 1
            assert infer.accuracy(output="difference", label="other").top1 == 0
            assert infer.benchmark().calls > 0

        @pytest.mark.infer(model="text.onnx")
        def test_narrow_integers(infer):
            assert infer.run(np.ones((3, 5), np.int32))["y"].shape == (3, 4)

        @pytest.mark.infer(model="words.onnx")
        @pytest.mark.parametrize("words", [["a", "n\\u00e9"], [b"a", "n\\u00e9".encode()]])
        def test_strings(infer, words):
            assert infer.run(np.array(words))["y"].tolist() == ["a", "n\\u00e9"]
    """)
    suite.run().assert_outcomes(passed=5)


def test_a_users_exception_in_preprocess_shows_their_line_each_time(suite):
    onnx_models.identity(suite.path / "identity.onnx")
    suite.test("""
        def crop(sample):
            if sample[2]:
                raise KeyError("no such box")
            return sample

        pytestmark = pytest.mark.infer(model="identity.onnx", batches=[1, 2])

        @pytest.mark.infer(dataset=Dataset.from_arrays(np.eye(4), range(4), preprocess=crop))
        def test_broken(infer):
            infer.accuracy()

        @pytest.mark.infer(dataset=Dataset.from_arrays(np.eye(4), range(4)))
        def test_next(infer):
            assert infer.accuracy().top1 == 1
    """)
    run = suite.run()
    run.assert_outcomes(failed=2, passed=2)
    assert run.text.count('> raise KeyError("no such box")') == 2
    assert "pytest_infer/" not in run.text


def test_samples_are_preprocessed_once_and_calibration_on_them_is_noted(suite, workers):
    onnx_models.small_cnn(suite.path / "cnn.onnx")
    suite.test("""
        def logged(sample):
            with open("calls.txt", "a") as log:
                log.write("x")
            return sample

        IMAGES = np.random.default_rng(0).random((20, 3, 8, 8), np.float32)
        DATA = Dataset.from_arrays(IMAGES[:10], range(10), preprocess=logged)
        pytestmark = pytest.mark.infer(model="cnn.onnx", dataset=DATA)

        @pytest.mark.infer(batches=[1, 4], precisions=["fp32", "int8"])
        def test_it(infer):
            infer.accuracy()
            infer.benchmark()

        @pytest.mark.infer(precisions=["int8"], calibration=Dataset.from_arrays(IMAGES[10:]))
        def test_apart(infer):
            infer.accuracy()
    """)
    run = suite.run(workers)
    run.assert_outcomes(passed=5)
    assert (suite.path / "calls.txt").read_text() == "x" * 10
    noted = {name for name, row in run.rows.items() if "calibrated on 10 samples" in str(row.get("notes"))}
    assert noted == {"test_it[cpu-int8-b1]", "test_it[cpu-int8-b4]"}


def test_slips_in_a_methods_arguments_are_explained(suite):
    suite.write("echo.py", "def load(case):\n    return lambda inputs: {'y': inputs['x']}")
    suite.test("""
        from pytest_infer import Dataset
        pytestmark = pytest.mark.infer(
            model="echo.py", dataset=Dataset.from_arrays({"x": np.eye(3, dtype="f4")}, [0, 1, 2])
        )

        def test_output(infer):
            infer.accuracy(output=0)

        def test_precision(infer):
            infer.compare(precision=["fp16"])

        def test_nan(infer):
            infer.accuracy(postprocess=lambda outputs, meta: outputs["y"] * np.nan)

        @pytest.mark.infer_limits(min_qps=1)
        def test_profile_first(infer):
            infer.profile()
            infer.benchmark()
    """)
    advice = ["scores hold NaN", "has no output 0", "give one name", "would leave min_qps=1 unchecked"]
    for row, words in zip(suite.run().results, advice, strict=True):
        assert row["outcome"] == "failed"
        assert words in row["message"]
