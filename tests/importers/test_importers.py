"""Each format, on small logs of our own."""

import subprocess
import sys

import log_samples as samples
import pytest

from pytest_infer.errors import EngineError, InputError
from pytest_infer.importers import logs
from pytest_infer.results import results_file
from pytest_infer.results.layers import Layer
from pytest_infer.results.run import Run


def test_trtexec_counts_batches_and_we_count_samples(saved_log):
    run = logs.read_one(saved_log(samples.trtexec_10(more=samples.PROFILE)))
    assert (run.id, run.source, run.backend, run.device) == ("birds fp16 b8", "imported", "trtexec", "gpu0")
    assert (run.machine, run.runtime) == ({"device": "Orin"}, {"tensorrt": "10.3.0"})
    assert run.metrics == {
        **{
            "qps": 4000,
            "min_ms": 1.8,
            "max_ms": 4,
            "mean_ms": 2,
            "p50_ms": 1.9,
            "p99_ms": 3,
            "p99_9_ms": 3.5,
        },
        **{"calls": 1500, "compute_ms": 1.25, "enqueue_ms": 0.25, "build_ms": 12500, "load_ms": 25},
    }
    assert [(layer.type, layer.ms) for layer in run.layers] == [("Reformat", 0.25), ("unknown", 1)]
    assert run.layers[1].name == "stem + relu 1"


def test_trtexec_with_an_implicit_batch_counts_samples_itself(saved_log):
    run = logs.read_one(saved_log(samples.TRTEXEC_7))
    assert (run.id, run.batch, run.precision, run.device) == ("fish dla1 fp16 b4", 4, "fp16", "dla1")
    assert run.metrics == {
        "dla_segments": 1,
        **{"qps": 400, "min_ms": 9.5, "max_ms": 12.5, "mean_ms": 10.25, "p50_ms": 10.125, "p99_ms": 11.5},
        **{"calls": 300, "compute_ms": 9.75, "coverage": 0.75},
    }
    assert list(run.fallbacks) == ["softmax"]
    assert [layer.ms for layer in run.layers] == pytest.approx([0.004, 9.746])


@pytest.mark.parametrize(("shape", "batch"), [("8x3x64x64", 8), ("3x64x64", None)])
def test_a_saved_engines_header_holds_only_defaults(saved_log, shape, batch):
    log = samples.trtexec_10().replace("Model: /models/birds.onnx", "Load engine: birds.plan")
    log = log.replace("--onnx=/models/birds.onnx --fp16 --shapes=image:8x3x64x64", "--loadEngine=birds.plan")
    run = logs.read_one(saved_log(log.replace("Explicit", "1").replace("8x3x64x64", shape)))
    assert (run.model, run.precision, run.batch) == ("birds", None, batch)
    assert run.metrics.get("qps") == (batch and 4000)


def test_dla_placement_in_verbose_lines(saved_log):
    def log(*layers):
        lines = [
            "---------- Layers Running on DLA ----------",
            *layers,
            "---------- Layers Running on GPU -----",
        ]
        more = "\n".join(f"[V] [TRT] {line}" for line in [*lines, "[GpuLayer] SOFTMAX: last"])
        return saved_log(samples.trtexec_10(more=more).replace("DLACore:", "DLACore: 0"))

    assert logs.read_one(log("[DlaLayer] CONVOLUTION: stem")).metrics["coverage"] == 0.5
    fused = logs.read_one(log("[DlaLayer] {ForeignNode[stem...head]}"))
    assert list(fused.fallbacks) == ["last"]
    assert "coverage" not in fused.metrics
    with pytest.raises(EngineError, match="every layer on the GPU"):
        logs.read_one(log())


def test_exported_times_have_qps_only_with_a_batch_size(saved_log):
    path = saved_log(samples.trtexec_times())
    assert "qps" not in logs.read_one(path).metrics
    assert "batch=" in logs.read_one(path).notes[0]
    run = logs.read_one(path, batch=4)
    expected = {
        "qps": 2000,
        "mean_ms": 1.505,
        "p50_ms": 1.5,
        "p99_ms": 1.99,
        "calls": 100,
        "enqueue_ms": 0.25,
    }
    assert {name: run.metrics[name] for name in expected} == pytest.approx(expected)
    assert run.quantiles_of("") == [1.01, *((100 + percent) / 100 for percent in range(1, 101))]


@pytest.mark.parametrize(("calls", "kept"), [(130, 30), (20, 20)])
def test_an_exported_warm_up_is_left_out_unless_it_is_all_there_is(saved_log, calls, kept):
    assert logs.read_one(saved_log(samples.trtexec_times(0, calls))).metrics["calls"] == kept


def test_an_exported_profile_does_not_escape_its_names(saved_log):
    profile = '[\n { "count" : 2 }\n, { "name" : "a "b" \\c", "timeMs" : 1, "averageMs" : 0.5 }\n]\n'
    run = logs.read_one(saved_log(profile))
    assert (run.layers, run.metrics) == ([Layer(name='a "b" \\c', type="unknown", ms=0.5)], {})


def test_exported_layers_show_what_left_the_dla(saved_log):
    layers = [f'{{"Name": "{kind}_1", "LayerType": "{kind}"}}' for kind in ("DLA", "Reformat", "CudaSoftMax")]
    assert list(logs.read_one(saved_log(f'{{"Layers": [{", ".join(layers)}]}}')).fallbacks) == [
        "CudaSoftMax_1"
    ]


def test_bytemlperf_scores_only_its_first_batch_size(saved_log):
    first, second = logs.read(saved_log(samples.BYTEMLPERF))
    assert (first.id, first.precision, first.machine) == (
        "NPU reader-torch-fp32 b1",
        "int8",
        {"device": "NPU"},
    )
    assert first.metrics == {
        **{"qps": 200, "mean_ms": 5, "p99_ms": 5.75, "f1": 0.885, "exact_match": 0.8125, "samples": 50}
    }
    assert first.to_json()["better"] == {"f1": "higher", "exact_match": "higher"}
    assert first.to_json()["scored_on"]["f1"] == {"dataset": "open_squad", "samples": 50}
    assert second.metrics == {"qps": 800, "mean_ms": 20, "p99_ms": 22.25}


def test_bytemlperf_json_keeps_the_vendors_qps(saved_log):
    run = logs.read_one(saved_log(samples.BYTEMLPERF_JSON))
    assert run.metrics == {
        **{"qps": 900, "mean_ms": 4.5, "p99_ms": 5.5, "top1": 0.625, "build_ms": 1500, "coverage": 0.975}
    }
    assert run.to_json()["scored_on"] == {"top1": {"dataset": "10% of the data"}}


@pytest.mark.parametrize("value", ["NaN", '"fast"', "true", "-1", "[]", "1e999"])
def test_a_figure_that_is_no_number_is_refused(saved_log, value):
    with pytest.raises(InputError, match=r"run\.log is not a usable result of bytemlperf: 'qps' is"):
        logs.read(saved_log(samples.BYTEMLPERF_JSON.replace("900", value)))


def test_mace_has_no_percentiles_and_its_worst_output_counts(saved_log):
    run = logs.read_one(saved_log(samples.mace_run(more=samples.MACE_TABLES) + samples.MACE_VALIDATION))
    assert (run.id, run.batch, run.runtime) == ("sdm845 birds gpu", 2, {"mace": "v1.1.1"})
    assert run.metrics == {
        **{"qps": 80, "load_ms": 80.5, "first_ms": 310.25, "mean_ms": 25, "calls": 50},
        **{"cosine": 0.99625, "sqnr_db": 20, "top1_agreement": 0.875},
    }
    assert run.to_json()["better"] == {"cosine": "higher", "top1_agreement": "higher"}
    assert list(run.fallbacks) == ["pad_1"]
    assert run.layers == [
        Layer(name="stem", type="Conv2D", ms=20, macs=1_769_472, device="gpu", shapes="-> 2x64x64x8"),
        Layer(name="pad_1", type="Pad", ms=4, device="cpu", shapes="-> 2x66x66x8"),
    ]


def test_maces_tuning_is_no_run_and_a_restart_is_one(saved_log):
    whole = samples.mace_run()
    tuning = whole.replace("round: 50", "round: 0").partition("I mace/tools/mace_run.cc:500] Run model")[0]
    restart = "I mace_run.cc:1] restart round 1\nI mace_run.cc:1] Average latency: 20 ms\n"
    runs = logs.read(saved_log(tuning + whole.rpartition("*\n")[2] + restart))
    assert [(run.id, run.metrics["qps"]) for run in runs] == [
        ("sdm845 birds gpu #1", 80),
        ("sdm845 birds gpu #2", 100),
    ]


@pytest.mark.parametrize(
    ("log", "metrics", "on_cpu", "device"),
    [
        (samples.KNERON_OLD, {"qps": 62.5, "mean_ms": 16}, ["Softmax", "KneronResize"], None),
        (samples.KNERON_NEW, {"qps": 125.25, "mean_ms": 7.98403}, ["grow"], "kl720"),
        (
            samples.KNERON_NEW.partition("kdp720/cpu_node")[0] + "kdp720/ip_eval/cpu_node: grow\n",
            {"qps": 125.25, "mean_ms": 7.98403},
            ["grow"],
            "kl720",
        ),
    ],
    ids=["old", "new", "newer"],
)
def test_kneron_is_an_estimate(log, metrics, on_cpu, device):
    (run,) = logs.parse(log, "kneron")
    assert (run.source, run.metrics, list(run.fallbacks), run.device) == (
        "estimated",
        metrics,
        on_cpu,
        device,
    )


@pytest.mark.parametrize(
    ("arguments", "qps", "batch", "p99_9_ms"),
    [
        ((), 250.25, 1, 8.25),
        (
            ("Server", "Scheduled samples per second : 99.5\nCompleted samples per second    : 98.5"),
            98.5,
            1,
            8.25,
        ),
        (("Offline", "Samples per second: 5198.98", 24576), 5198.98, None, None),
        (("MultiStream", "Per-query latency:", 8), 2000, 8, 8.25),
    ],
    ids=["single", "server", "offline", "multi"],
)
def test_loadgen_scenarios(saved_log, arguments, qps, batch, p99_9_ms):
    run = logs.read_one(saved_log(samples.loadgen(*arguments)))
    assert (run.metrics["qps"], run.batch, run.metrics.get("p99_9_ms")) == (qps, batch, p99_9_ms)


_TRACEBACK = 'Traceback (most recent call last):\n  File "a.py"\n    raise OSError(text)\nOSError: no room\n'
_RETRY = "E mace/tools/mace_run.cc:9] Warmup runtime error, retry ... errcode: Out of resources\n"
_CRASHES = {
    "No importer registered for op: Wobble": samples.TRTEXEC_FAILED,
    "Segmentation fault": samples.trtexec_10().partition("Timing")[0] + "\nSegmentation fault\n",
    "conv_2d.cc:90: Check failed: channels match 3 != 4": samples.MACE_CRASHED,
    "errcode: Out of resources": samples.mace_run().partition("1st warm")[0] + "\n" + _RETRY * 500,
    "similarity: 0.99625": samples.mace_run() + samples.MACE_VALIDATION[:-7] + "Failed\n",
    "similarity: nan": samples.mace_run() + samples.MACE_VALIDATION.replace("0.99625", "nan"),
    "OSError: no room": samples.BYTEMLPERF.partition("INFO:PerfEngine:Testing")[0] + _TRACEBACK,
    "toolchain failed:\n  OSError": samples.KNERON_OLD + _TRACEBACK,
    "kdp720/unimplemented": 'Failure for model "a" when running "kdp720/unimplemented"',
    "Min duration satisfied : NO": samples.loadgen(validity="INVALID"),
    "mean_ms is 20, and max_ms only 4": samples.trtexec_10().replace("mean = 2 ms", "mean = 20 ms"),
    "take 50 ms of its 250 ms": samples.trtexec_10(more=samples.PROFILE.replace("200.00", "")),
}


@pytest.mark.parametrize("words", _CRASHES)
def test_a_failed_run_has_the_tools_words_and_no_figures(saved_log, words):
    path = saved_log(_CRASHES[words])
    (run,) = logs.read(path)
    assert (run.outcome, run.metrics, run.layers, run.scores) == ("failed", {}, [], {})
    assert words in run.message
    assert len(run.message) < 1000
    with pytest.raises(EngineError) as raised:
        logs.read_one(path)
    assert words in str(raised.value)


def test_a_valid_loadgen_summary_is_read_with_its_errors(saved_log):
    (run,) = logs.read(saved_log(samples.loadgen().replace("No errors", "2 ERRORS")))
    assert (run.outcome, run.metrics["qps"] > 0) == ("passed", True)
    assert any("2 ERRORS encountered" in note for note in run.notes)


def test_output_with_no_run_is_quoted():
    (run,) = logs.parse("CANNOT LINK EXECUTABLE\r\n", "mace")
    assert (run.outcome, run.message.splitlines()[-1].strip()) == ("failed", "CANNOT LINK EXECUTABLE")


@pytest.mark.parametrize("name", samples.WHOLE)
def test_results_survive_a_file_and_never_take_its_machine(saved_log, name):
    runs = logs.read(path := saved_log(samples.WHOLE[name]))
    assert results_file.parse(results_file.render(Run(runs, {"cpu": "this one"})), path).results == runs


def test_an_engines_process_can_import_them():
    code = "import sys, pytest_infer.importers.logs; print({'pytest', 'onnx', 'filelock'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


OLD_LOADGEN = """MLPerf Results Summary
SUT name : Old
Scenario : {}
Mode     : Performance
{}
Result is : VALID
{}
Min latency (ns)                : 1000000
Mean latency (ns)               : 2000000
99.00 percentile latency (ns)   : 3000000
samples_per_query : 4
No errors encountered during test.
"""
PER_QUERY = "Per-query latency:\n99.00 percentile latency (ns)   : 4000000\n\nPer-sample latency:"


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        (("Single Stream", "", "QPS w/o loadgen overhead : 500"), {"qps": 500, "p99_ms": 3}),
        (("Server", "Scheduled samples per second : 90", ""), {"qps": 90, "p99_ms": 3}),
        (("Multi Stream", "Samples per query : 4", PER_QUERY), {"qps": None, "p99_ms": 4}),
        (("Multi Stream Free", "Samples per second : 70", PER_QUERY), {"qps": 70, "p99_ms": 4}),
    ],
)
def test_loadgens_older_spellings(saved_log, parts, expected):
    metrics = logs.read_one(saved_log(OLD_LOADGEN.format(*parts))).metrics
    assert {name: metrics.get(name) for name in expected} == expected


def test_a_whole_log_of_an_unknown_kind_is_not_called_damaged(saved_log):
    with pytest.raises(EngineError, match=r"scenario 'Duplex' is none of") as caught:
        logs.read_one(saved_log(OLD_LOADGEN.format("Duplex", "", "")))
    assert "damaged" not in str(caught.value)


@pytest.mark.parametrize(
    ("command", "throughput", "qps"),
    [
        ("$ ./trtexec --loadEngine=a.engine --batch=4\n", 2000, 2000),
        ("/usr/bin/trtexec --loadEngine=a.engine \\\n  --batch=4\n", 2000, 2000),
        ("", 2000, 2000),
        ("trtexec --onnx=a.onnx --shapes=x:4x3x8x8\n", 500, 2000),
        ("", 500, 2000),
    ],
)
def test_a_pasted_trtexec_summary_counts_each_sample_once(saved_log, command, throughput, qps):
    summary = f"""[I] === Performance summary ===
        [I] Throughput: {throughput} qps
        [I] Latency: min = 2 ms, max = 2.4 ms, mean = 2.1 ms, median = 2.1 ms, percentile(99%) = 2.3 ms
        [I] GPU Compute Time: min = 1.8 ms, max = 2.2 ms, mean = 1.9 ms, median = 2 ms
        [I] Total Host Walltime: 3.002 s
        [I] Total GPU Compute Time: 2.85 s
    """
    assert logs.read_one(saved_log(command + summary + "\n"), batch=4).metrics["qps"] == qps


def test_kneron_in_the_layout_of_the_kl530(saved_log):
    lines = ["Npu performance evaluation result:", "Bit width = 8", "Batch size = 1", "output_fps = 40"]
    lines += ["output_total_time = 25 ms", "output_total_time_no_Sync = 26 ms", ""]
    for separator in "\n", " ":
        run = logs.read_one(saved_log(separator.join(lines) + "\n"))
        assert (run.metrics, run.precision, run.source) == ({"qps": 40, "mean_ms": 25}, "int8", "estimated")


@pytest.mark.parametrize(
    ("flags", "coverage"),
    [("--onnx=m.onnx", 1), ("--onnx=m.onnx --allowGPUFallback", None), ("--loadEngine=m.plan", None)],
)
def test_a_dla_build_with_no_fallback_has_full_coverage(saved_log, flags, coverage):
    banner = f"TensorRT.trtexec [TensorRT v100300] # trtexec {flags} --useDLACore=0"
    lines = ["[I] Throughput: 100 qps", "[I] Latency: min = 9 ms, max = 11 ms, mean = 10 ms, median = 10 ms"]
    log = saved_log("\n".join([f"&&&& RUNNING {banner}", *lines, f"&&&& PASSED {banner}\n"]))
    assert logs.read_one(log).metrics.get("coverage") == coverage
