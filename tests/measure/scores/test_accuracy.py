import onnx_models
import pytest


@pytest.fixture
def scored(suite):
    """Runs a test of the identity model, or of a .py model with this body, on one-hot samples."""

    def run(test, call=None):
        onnx_models.identity(suite.path / "identity.onnx", width=10)
        if call:
            suite.write(
                "own.py",
                f"""
                import numpy as np
                def load(case):
                    return lambda inputs: {{"scores": (lambda x: {call})(*inputs.values())}}
                """,
            )
        header = f"""
        EYE = np.eye(10, dtype=np.float32)
        pytestmark = pytest.mark.infer(
            model="{"own.py" if call else "identity.onnx"}", dataset=Dataset.from_arrays(EYE, range(10))
        )
        """
        suite.test(header + test)
        return suite.run()

    return run


def by_batch(run, metric):
    return {row["batch"]: row["metrics"][metric] for row in run.results}


def test_the_last_short_batch_counts_and_its_padding_does_not(scored):
    run = scored("""
        @pytest.mark.infer(batches=[4, 16])
        def test_it(infer):
            def seen(predictions, labels):
                assert predictions == labels == list(range(10))
                return len(labels)

            infer.accuracy("top1", seen)
    """)
    assert by_batch(run, "samples") == by_batch(run, "seen") == {4: 10, 16: 10}


def test_a_short_batch_is_not_overweighted(scored):
    run = scored("""
        @pytest.mark.infer(batches=[1, 4, 9], dataset=Dataset.from_arrays(EYE, [*range(8), 0, 0]))
        def test_it(infer):
            infer.accuracy()
    """)
    assert by_batch(run, "top1") == {1: 0.8, 4: 0.8, 9: 0.8}


def test_an_engine_that_is_right_only_at_batch_one_fails_the_other_rows(scored):
    test = """
        @pytest.mark.infer(batches=[1, 2])
        @pytest.mark.infer_limits(min_top1=0.9)
        def test_it(infer):
            infer.accuracy()
    """
    run = scored(test, "x[[0] * len(x)]")
    run.assert_outcomes(passed=1, failed=1)
    assert by_batch(run, "top1") == {1: 1, 2: 0.5}


def test_outputs_that_shift_with_the_batch_are_judged_for_each_size(scored):
    test = """
        RISING = Dataset.from_arrays(EYE * 4.0 ** np.arange(10)[:, None], range(10))

        @pytest.mark.infer(batches=[1, 2, 10], dataset=RISING)
        @pytest.mark.infer_limits(min_top1=0.95)
        @pytest.mark.infer_limits(batch=1, min_top1=1)
        def test_it(infer):
            infer.accuracy()
    """
    # As in dynamic quantisation, the largest value of a batch sets the scale for all of it.
    run = scored(test, "np.round(x / x.max() * 127)")
    run.assert_outcomes(passed=2, failed=1)
    assert by_batch(run, "top1") == {1: 1, 2: 1, 10: 0.5}


def test_a_non_finite_output_fails_by_name_before_it_is_scored(scored):
    test = """
        @pytest.mark.infer(precisions=["fp32", "fp16"], options={"fill": "nan"})
        @pytest.mark.infer_limits(min_top1=0)
        def test_accuracy(infer):
            infer.accuracy()

        @pytest.mark.infer(precisions=["fp16"], options={"fill": "inf"})
        def test_benchmark(infer):
            infer.benchmark()

        def test_metric(infer):
            infer.accuracy(lambda predictions, labels: {"score": float("nan")})
    """
    run = scored(test, "x * (float(case.options['fill']) if case.precision == 'fp16' and x[0, 3] else 1)")
    run.assert_outcomes(passed=1, failed=3)
    row = run.rows["test_accuracy[python-fp16-b1]"]
    assert "Output 'scores' of own (python, fp16, batch 1) is not finite, on sample #3" in row["message"]
    assert "top1" not in row["metrics"]
    assert "1 infinite" in run.rows["test_benchmark[python-fp16-b1]"]["message"]
    assert "Metric score is nan" in run.text


def test_labels_shifted_by_a_background_class_get_a_hint_that_works(scored):
    run = scored("""
        @pytest.mark.infer(dataset=Dataset.from_arrays(EYE[1:], range(9)))
        @pytest.mark.infer_limits(min_top1=0.9)
        def test_shifted(infer):
            infer.accuracy()

        @pytest.mark.infer(dataset=Dataset.from_arrays(EYE[1:], range(9), label_offset=1))
        def test_mended(infer):
            assert infer.accuracy().top1 == 1
    """)
    run.assert_outcomes(passed=1, failed=1)
    assert "Add 1 to the dataset's label_offset=" in run.rows["test_shifted[cpu-fp32-b1]"]["message"]
    assert "notes" not in run.rows["test_mended[cpu-fp32-b1]"]


def test_metrics_postprocess_labels_and_subsets(scored):
    run = scored("""
        WORDS = Dataset.from_arrays(EYE, list("abcdefghiz"))

        @pytest.mark.infer(dataset=Dataset.from_arrays(np.tile(-np.arange(10.0), (10, 1)), range(10)))
        def test_depths(infer):
            assert dict(infer.accuracy()) == dict(top1=0.1, top5=0.5, samples=10)
            assert infer.accuracy("top3").top3 == 0.3

        @pytest.mark.infer(dataset=WORDS, batches=[4])
        def test_postprocess(infer):
            with pytest.raises(Exception, match="turn each output into a label"):
                infer.accuracy()

            def letter(outputs, meta):
                assert outputs["y"].shape == (10,)
                return "abcdefghij"[outputs["y"].argmax()]

            assert infer.accuracy(postprocess=letter).top1 == 0.9

        def test_scores_in_a_list(infer):
            assert infer.accuracy(postprocess=lambda outputs, meta: outputs["y"].tolist()).top1 == 1

        def test_a_probability_is_no_class(infer):
            with pytest.raises(Exception, match="cannot compare the prediction, 0.7"):
                infer.accuracy(postprocess=lambda outputs, meta: 0.7)

        @pytest.mark.infer(dataset=Dataset.from_arrays(EYE[:2], np.array([False, True])))
        def test_boolean_labels(infer):
            assert infer.accuracy().top1 == 1

        @pytest.mark.infer_limits(max_errors=0, min_recall=0.5, min_again_top1=1)
        def test_callables(infer):
            def errors(predictions, labels):
                return np.not_equal(predictions, labels).sum()

            infer.accuracy(errors, lambda p, l: {"recall": np.float32(0.5)}, better={"errors": "lower"})
            infer.accuracy()
            with pytest.raises(Exception, match="Pass label="):
                infer.accuracy()
            assert infer.accuracy(label="again").top1 == 1

        def test_mistakes(infer):
            with pytest.raises(Exception, match="Did you mean 'top1'"):
                infer.accuracy("top-1")
            with pytest.raises(Exception, match="A lambda has no name"):
                infer.accuracy(lambda predictions, labels: 1)

        @pytest.mark.infer(samples=4, batches=[1, 3])
        def test_subset(infer):
            infer.accuracy(lambda predictions, labels: {"chosen": sum(2**label for label in labels)})
    """)
    run.assert_outcomes(passed=9)
    better = run.rows["test_callables[cpu-fp32-b1]"]["better"]
    assert (better["errors"], better["recall"]) == ("lower", "higher")
    one, three = (run.rows[f"test_subset[cpu-fp32-b{batch}]"]["metrics"] for batch in (1, 3))
    assert one["chosen"] == three["chosen"]
    assert one["samples"] == one["chosen"].bit_count() == 4
