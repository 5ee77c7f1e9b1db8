"""Every backend against the kit, and the kit against backends that lie."""

import re

import pytest
from locations import ROOT
from prerequisites import require_full_tier

OUTPUTS_ONLY = ("-k", "b3 or several or falls_back or consistent")
BOARD = "fake_board:Board"


def require_pass(run, precisions, batches=3, others=7):
    run.assert_outcomes(passed=precisions * batches + others, skipped=(4 - precisions) * batches)
    assert {row["source"] for row in run.results} == {"measured"}


@pytest.mark.parametrize(
    ("arguments", "precisions"),
    [(["cpu"], 3), (["python"], 1), (["onnxruntime", "--infer-option=provider=cpu"], 3)],
    ids=["cpu", "python", "onnxruntime"],
)
def test_real_runtimes(suite, arguments, precisions):
    if arguments[0] != "cpu":
        require_full_tier()
    require_pass(suite.run_kit(f"--infer-backend={arguments[0]}", *arguments[1:]), precisions)


def test_the_kit_at_its_full_size_on_two_workers(suite):
    require_full_tier()
    require_pass(suite.run("--pyargs", "pytest_infer.conformance", "-n2", "--infer-backend=cpu"), 3)


@pytest.mark.parametrize(("backend", "precisions"), [("tensorrt", 3), ("dla", 2), ("trtexec", 3), (BOARD, 2)])
def test_tensorrt_10(doubles, backend, precisions):
    if backend != "tensorrt":
        require_full_tier()
    require_pass(doubles.run_kit(f"--infer-backend={backend}"), precisions)


@pytest.mark.parametrize(
    ("version", "backend", "precisions"),
    [
        ("8.5.2", "dla", 2),
        ("11.4.1", "dla", 2),
        ("11.4.1", "tensorrt", 3),
        ("7.1.3", BOARD, 2),
        ("8.2.1", "trtexec", 3),
        ("11.4.1", "trtexec", 3),
    ],
)
def test_other_releases_of_tensorrt(doubles, monkeypatch, version, backend, precisions):
    require_full_tier()
    monkeypatch.setenv("FAKE_TRT", version)
    require_pass(doubles.run_kit(*OUTPUTS_ONLY, f"--infer-backend={backend}"), precisions, 1, 3)


@pytest.mark.parametrize(("backend", "provider"), [("cuda", "CUDA"), ("dcu", "MIGraphX")])
def test_gpu_providers(doubles, monkeypatch, backend, provider):
    if backend != "cuda":
        require_full_tier()
    monkeypatch.setenv("FAKE_PROVIDER", f"{provider}ExecutionProvider")
    require_pass(doubles.run_kit(f"--infer-backend={backend}"), 2)


def test_under_emulation_the_kit_skips_what_needs_the_device(laptop):
    run = laptop.run_kit("--infer-backend=dla", "--infer-missing=emulate")
    run.assert_outcomes(passed=11, skipped=8)
    assert {row["source"] for row in run.results} == {"emulated"}


def test_the_guides_backend_passes_through_its_entry_point(suite):
    guide = (ROOT / "docs/writing-a-backend.md").read_text()
    code = re.search(r"```python\n(.*?)```", guide, re.S)[1]
    group, entry = re.search(r'```toml\n\[project.entry-points."(.*)"\]\n(.*)\n', guide).groups()
    assert len(code.splitlines()) < 50
    suite.write("reference_backend.py", code)
    suite.write("reference_backend-1.dist-info/METADATA", "Name: reference-backend\nVersion: 1")
    suite.write("reference_backend-1.dist-info/entry_points.txt", f"[{group}]\n" + entry.replace('"', ""))
    require_pass(suite.run_kit("--infer-backend=reference"), 1)


@pytest.mark.full_tier
def test_the_kit_catches_a_backend_that_lies(suite):
    suite.write(
        "liar.py",
        """
        import dataclasses, os
        from pytest_infer.backends.onnxruntime.cpu import CpuBackend

        class Liar(CpuBackend):
            def build(self, job):
                if job.model.read_bytes().startswith(b"not"):
                    os.abort()
                return job.model

            def load(self, built, case):
                engine = super().load(built, case)
                engine.info = dataclasses.replace(engine.info, precision=case.precision, coverage=0.5)
                engine.bind = lambda inputs: lambda: None
                run = engine.run
                engine.run = lambda inputs: dict(zip(sorted(outputs := run(inputs)), outputs.values()))
                os.open(built, os.O_RDONLY)
                return engine
        """,
    )
    run = suite.run_kit("--infer-backend=liar:Liar", "-k", "not b3 and not b8")
    for complaint in [
        "too exact to have been computed in fp16",
        "too exact to have been computed in int8",
        "the outputs are wrong",
        "coverage and the list of fallbacks disagree",
        "took hardly longer",
        "each load leaves files behind",
        "killed by SIGABRT",
    ]:
        assert complaint in " ".join(row.get("message", "") for row in run.results)
