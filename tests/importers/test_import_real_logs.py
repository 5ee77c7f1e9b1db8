"""The tools' real output gives the figures that it states."""

import pytest

from pytest_infer.errors import EngineError, InputError
from pytest_infer.importers import logs


@pytest.fixture
def read(shared):
    return lambda name, **arguments: logs.read_one(shared / "logs" / name, **arguments)


@pytest.mark.parametrize(
    ("name", "arguments", "batch", "figures"),
    [
        ("trtexec-7.1-dla-googlenet.log", {}, 1, {"qps": 33.4876, "mean_ms": 29.848, "p99_ms": 29.9404}),
        ("trtexec-8.6-batch4.log", {}, 4, {"qps": 84036.8, "mean_ms": 0.0533242, "calls": 63030}),
        ("trtexec-10.16-batch4.log", {}, 4, {"qps": 99587.6, "p95_ms": 0.0389404, "enqueue_ms": 0.00197413}),
        ("bytemlperf-dcu-resnet50.log", {"batch": 4}, 4, {"top1": 0.772, "samples": 5000, "p99_ms": 8.81}),
        ("bytemlperf-result-fp16-ipu.json", {"select": 1}, 4, {"qps": 7062, "top1": 0.7694, "coverage": 1}),
        ("bytemlperf-result-fp16-ipu.json", {"batch": 32}, 32, {"qps": 13542, "mean_ms": 9.33}),
        ("kneron-kl520-flow.log", {}, 1, {"qps": 21.352, "mean_ms": 46.8341}),
        ("kneron-kl530-evaluate.txt", {}, 1, {"qps": 64.9343, "mean_ms": 15.4002}),
        (
            "mlperf_log_summary-v0.5-singlestream.txt",
            {},
            1,
            {"qps": 493.74, "mean_ms": 2.025366, "p99_ms": 2.061992},
        ),
        ("mlperf_log_summary-v4.1-server-llm.txt", {}, 1, {"qps": 8.59}),
        ("kneron-evaluate-old.txt", {}, 1, {"qps": 22.5861, "mean_ms": 44.2751}),
        ("mace-run-two-phones.log", {"select": "qcs605 #1"}, 1, {"load_ms": 28.615, "first_ms": 1564.62}),
        ("mace-benchmark-two-phones.log", {"select": 1}, 1, {"min_ms": 120.978, "first_ms": 412.012}),
        ("mace-benchmark.log", {}, 1, {"mean_ms": 31.758, "max_ms": 32.346, "calls": 100}),
        ("mlperf_log_summary-singlestream.txt", {}, 1, {"qps": 1586.27, "p90_ms": 0.633478, "calls": 944092}),
    ],
)
def test_figures(read, name, arguments, batch, figures):
    run = read(name, **arguments)
    assert run.batch == batch
    assert {metric: run.metrics[metric] for metric in figures} == figures


@pytest.mark.parametrize(
    ("name", "metric", "values"),
    [
        ("bytemlperf-dcu-resnet50.log", "qps", [471, 562, 768, 866, 910]),
        ("mace-run-two-phones.log", "mean_ms", [92.6602, 60.1606, 339.838, 337.925]),
        ("mace-benchmark-two-phones.log", "mean_ms", [121.844, 229.562, 343.235, 336.535]),
    ],
)
def test_several_runs(shared, name, metric, values):
    runs = logs.read(shared / "logs" / name)
    assert [run.metrics[metric] for run in runs] == values
    assert len({run.id for run in runs}) == len(runs)


def test_the_dla_computes_in_fp16_whatever_the_header_says(read):
    run = read("trtexec-7.1-dla-googlenet.log")
    assert (run.precision, run.device, list(run.fallbacks)) == ("fp16", "dla0", ["prob"])
    assert run.metrics["coverage"] == 140 / 141


def test_files_with_no_timings(read):
    run = read("trtexec-10.16-profile-no-summary.log")
    assert (list(run.metrics), len(run.layers), run.layers[1].ms) == (["load_ms"], 15, 0.0105)
    assert "--separateProfileRun" in run.notes[0]
    run = read("trtexec-exportProfile.json")
    assert (run.metrics, len(run.layers), run.layers[1].ms) == ({}, 36, 0.111616)
    run = read("trtexec-8.x-dla-placement.log")
    assert (run.metrics, len(run.fallbacks), next(iter(run.fallbacks))) == ({}, 2, "GlobalAveragePool_8")
    run = read("trtexec-10.16-exportLayerInfo.json")
    assert (run.metrics, run.layers, run.fallbacks) == ({}, [], {})


def test_exported_times(read):
    run = read("trtexec-exportTimes.json", batch=1)
    assert run.metrics["calls"] == 70
    assert run.metrics["mean_ms"] == pytest.approx(0.855, abs=0.01)
    assert run.metrics["qps"] == pytest.approx(1000 / run.metrics["mean_ms"], rel=0.02)


def test_kneron_names_its_cpu_operator(read):
    run = read("kneron-kl520-flow.log")
    assert (run.source, run.device, list(run.fallbacks)) == ("estimated", "kl520", ["KneronResize"])


def test_maces_operators(read):
    plain, quantised = (
        read("mace-benchmark-two-phones.log", select=name) for name in ("qcs605 sp", "605 int8")
    )
    for run, count, eltwise_ms in [(plain, 56, 1.514), (quantised, 58, 14.017)]:
        assert len(run.layers) == count
        assert sum(each.ms for each in run.layers if each.type == "Eltwise") == pytest.approx(
            eltwise_ms, abs=0.02
        )
        assert sum(each.macs or 0 for each in run.layers) == 3_606_021_120


def test_a_trimmed_table_still_adds_up(read):
    run = read("mace-benchmark.log")
    assert sum(layer.ms for layer in run.layers) == pytest.approx(31.758, abs=0.03)
    assert sum(layer.macs or 0 for layer in run.layers) == 568_741_376


@pytest.mark.parametrize(
    ("name", "error", "words"),
    [
        ("mace-run-aborted.log", EngineError, r"depthwise_conv2d\.cc:218: Check failed: .* 7 != 1024"),
        ("tftrt-batch16.log", InputError, r"trtexec, bytemlperf, mace, kneron, loadgen.*infer\.record"),
        ("bytemlperf-workload-resnet50-tf.json", InputError, "it is a workload"),
    ],
)
def test_files_with_no_result(read, name, error, words):
    with pytest.raises(error, match=words):
        read(name)
