"""A pass shows how strongly it was checked, and the outcome comes last."""

import shutil

import pytest

from pytest_infer.reports.rows import verdict_of
from pytest_infer.results.schema import Result


def words(clocked, *arguments):
    run = clocked.check("--infer-report=page.md", *arguments)
    return verdict_of(Result.from_json(run.results[0])), (clocked.suite.path / "page.md").read_text(
        encoding="utf-8"
    ).splitlines()[0][3:]


@pytest.mark.parametrize(
    ("change", "word", "headline"),
    [
        ("model", "ok", "✅ pytest-infer: 1 case passed"),
        ("runtime", "loose", "🔶 pytest-infer: 1 case passed (1 only loosely checked)"),
        ("kept models", "loose", "🔶 pytest-infer: 1 case passed (1 only loosely checked)"),
    ],
)
def test_only_a_strong_check_is_a_plain_pass(clocked, monkeypatch, change, word, headline):
    clocked.models(net=1)
    clocked.save()
    if change == "runtime":
        monkeypatch.setenv("FAKE_RUNTIME", "2.0")
        monkeypatch.setenv("FAKE_SLOWNESS", "1.39")
    else:
        clocked.models(net=1.01)
    if change == "kept models":
        shutil.rmtree(clocked.baseline / "models")
    assert words(clocked) == (word, headline)


def test_notes_come_before_the_table_and_a_skip_says_why(suite, workers):
    suite.write("model.py", "load = lambda case: lambda inputs: inputs")
    suite.test("""
        pytestmark = pytest.mark.infer(model="model.py")

        def test_timed(infer):
            infer.benchmark()

        @pytest.mark.skipif(True, reason="needs a camera")
        def test_skipped(infer):
            pass
    """)
    text = suite.run(workers, "--infer-report=page.md").text
    order = [
        "note: timed with no inputs",
        "verdict",
        "skipped: needs a camera (test_skipped[",
        "infer: 1 case passed",
    ]
    assert sorted(order, key=text.index) == order
    assert "needs a camera" in (suite.path / "page.md").read_text(encoding="utf-8")
