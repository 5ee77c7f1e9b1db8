"""agreement(postprocess=): detections matched by IoU and class, and arrays."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_infer.errors import InputError
from pytest_infer.measure.agreement.outputs import Agreement


def detections(outputs, meta):
    rows = np.reshape(outputs["rows"], (-1, 6))
    return {"boxes": rows[:, :4], "scores": rows[:, 4], "labels": rows[:, 5]}


def compared(*images, postprocess=detections):
    agreement = Agreement()
    for index, (ours, theirs) in enumerate(images):
        agreement.add_sample({"rows": ours}, {"renamed": theirs}, postprocess, {"id": f"#{index}"})
    return agreement.worst()[0], agreement.notes()


def test_boxes_match_once_each_by_overlap_and_class():
    cat, dog = [0, 0, 10, 10, 0.9, 1], [20, 20, 30, 30, 0.8, 2]
    metrics, notes = compared(
        ([[0, 0, 10, 6, 0.9, 1], [0, 0, 10, 8, 0.7, 1]], [cat]),
        ([[20, 20, 30, 30, 0.8, 1], [0, 0, 10, 4, 0.9, 1]], [cat, dog]),
        ([dog], [dog]),
        ([], []),
    )
    assert metrics == pytest.approx(
        {"box_f1": 4 / 9, "box_precision": 2 / 5, "box_recall": 2 / 4, "box_iou": 0.9, "max_score_diff": 0.2}
    )
    assert notes == ["boxes differ most on #1 (2 missing, 2 extra), #0 (0 missing, 1 extra)"]


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(0, 2**32).map(np.random.default_rng), st.integers(1, 30))
def test_the_order_of_boxes_does_not_matter(rng, count):
    corners = np.sort(rng.integers(0, 5, (count, 2, 2)), axis=1).reshape(-1, 4)
    rows = np.column_stack([corners, rng.random(count), rng.integers(0, 2, count)])
    metrics, notes = compared((rng.permutation(rows), rows))
    assert metrics == {"box_f1": 1, "box_precision": 1, "box_recall": 1, "box_iou": 1, "max_score_diff": 0}
    assert notes == []


def test_finding_nothing_is_no_agreement():
    assert set(compared(([], [[0, 0, 1, 1, 1, 1]]))[0].values()) == {0}
    with pytest.raises(InputError, match="Neither the model nor the reference found a box"):
        compared(([], []))


def test_a_buffer_that_is_filled_twice_does_not_agree_with_itself():
    buffer = np.zeros(2)
    metrics, _ = compared(([1, 2], [1, 5]), postprocess=lambda outputs, _: np.add(outputs["rows"], 0, buffer))
    assert metrics["max_abs_diff"] == 3


@pytest.mark.parametrize(
    ("ours", "theirs", "explanation"),
    [
        (np.ones((2, 6)), np.ones((3, 6)), "sample #0. The shapes are .* Detections are"),
        ([], np.ones(2), "detections only at times"),
        (["cat"], ["cat"], "not made of numbers"),
    ],
)
def test_what_cannot_be_compared_is_explained(ours, theirs, explanation):
    with pytest.raises(InputError, match=explanation):
        compared((ours, theirs), postprocess=lambda outputs, meta: outputs["rows"])


def test_a_fixed_point_detector_against_its_float_self(suite, monkeypatch):
    suite.write(
        "detector.py",
        """
        import os
        import numpy as np

        def load(case):
            def run(inputs):
                rows = inputs["input"].copy()
                if case.precision == "int8":
                    step = float(os.environ["STEP"])
                    rows[..., :4] = np.round(rows[..., :4] / step) * step
                    rows = rows[:, ::-1]
                return {"rows": rows}

            return run
        """,
    )
    suite.test("""
        rng = np.random.default_rng(0)
        starts = rng.uniform(0, 200, (10, 5, 2))
        ROWS = np.dstack([starts, starts + 30, rng.random((10, 5)), rng.integers(0, 3, (10, 5))])
        pytestmark = pytest.mark.infer(
            model="detector.py", dataset=Dataset.from_arrays(ROWS), precisions=["int8"], batches=[4]
        )

        def detections(outputs, meta):
            rows = outputs["rows"][outputs["rows"][:, 4] > 0.3]
            return {"boxes": rows[:, :4], "scores": rows[:, 4], "labels": rows[:, 5]}

        @pytest.mark.infer_limits(min_box_f1=1, min_box_iou=0.9, max_max_score_diff=0)
        def test_boxes(infer):
            assert infer.agreement(label="raw").cosine < 0.9
            assert infer.agreement(postprocess=detections).box_iou < 1

        def test_arrays(infer):
            assert infer.agreement(postprocess=lambda out, _: np.sort(out["rows"][:, 4])).max_abs_diff == 0

        @pytest.mark.infer(model=Model("detector.py", shapes={"input": (5, 6)}), dataset=None)
        def test_random_inputs(infer):
            assert infer.agreement(postprocess=lambda out, _: np.sort(out["rows"][:, 4])).max_abs_diff == 0
    """)
    monkeypatch.setenv("STEP", "1")
    suite.run("--infer-save-baseline=base").assert_outcomes(passed=3)
    monkeypatch.setenv("STEP", "25")
    run = suite.run("--infer-baseline=base")
    run.assert_outcomes(passed=2, failed=1)
    for text in ("below the limit min_box_f1=1", "box_recall regressed", "boxes differ most on #"):
        assert text in run.text
