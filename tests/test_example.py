import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from prerequisites import require_module


@pytest.fixture
def example(suite, new_engines):
    shutil.copytree(Path(__file__).parents[1] / "example_suite", suite.path, dirs_exist_ok=True)
    return suite


@pytest.mark.full_tier
def test_a_copy_of_the_example_passes_at_each_batch_size(example):
    run = example.run("test_fashion.py", "--infer-batches=4,8,16")
    run.assert_outcomes(passed=21)
    run.stdout.re_match_lines(
        [r"case +top1 +top5 +qps +mean_ms +p99_ms +verdict"]
        + [
            rf"test_classifier\[cpu-{precision}-b{batch}\] +0\.9\d+( +[\d.]+){{4}} +ok"
            for precision in ("fp32", "int8")
            for batch in (4, 8, 16)
        ]
    )


def test_two_runtimes_share_one_table(example):
    require_module("openvino")
    run = example.run("test_runtimes.py")
    run.assert_outcomes(passed=2)
    run.stdout.re_match_lines(
        [rf"test_runtimes\[{backend}-fp32-b1\] +0\.9350 .* ok" for backend in ("cpu", "openvino")],
        consecutive=True,
    )


def test_a_tighter_limit_fails_the_run_and_junit(example):
    file = example.path / "test_fashion.py"
    file.write_text(file.read_text().replace("min_top1=0.93", "min_top1=0.99"))
    run = example.run("-k", "classifier", "--junitxml=junit.xml")
    assert run.ret == 1
    assert "top1 is 0.9350, below the limit min_top1=0.99" in run.text
    assert ElementTree.parse(example.path / "junit.xml").find("testsuite").get("failures") == "2"
