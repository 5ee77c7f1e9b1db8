"""Small logs in the formats of the vendors' tools. The models and the figures are made up."""

import json


def _trtexec(version, arguments, body, ending="PASSED"):
    banner = f"TensorRT.trtexec {version}# trtexec {arguments}\n"
    lines = [
        line if line[:3] in ("[E]", "[W]", "[V]") else f"[I] {line}" for line in body.strip().splitlines()
    ]
    stamped = "".join(f"[01/02/2026-03:04:05] {line}\n" for line in lines)
    return f"&&&& RUNNING {banner}{stamped}&&&& {ending} {banner}"


def trtexec_10(batch=8, ms=2.0, more=""):
    body = f"""
Format: ONNX
Model: /models/birds.onnx
Precision: FP32+FP16
Device: 0
DLACore:
Batch: Explicit
Data transfers: Enabled
Selected Device: Orin
TensorRT version: 10.3.0
Engine built in 12.5 sec.
Engine deserialized in 0.025 sec.
Input binding for image with dimensions {batch}x3x64x64 is created.
Timing trace has 1500 queries over 3 s
=== Performance summary ===
Throughput: {1000 / ms:g} qps
Latency: min = {ms * 0.9:g} ms, max = {ms * 2:g} ms, mean = {ms:g} ms, median = {ms * 0.95:g} ms, \
percentile(99%) = {ms * 1.5:g} ms, percentile(99.9%) = {ms * 1.75:g} ms
Enqueue Time: min = 0.1 ms, max = 0.4 ms, mean = 0.25 ms, median = 0.2 ms, percentile(99%) = 0.3 ms
H2D Latency: min = 0.01 ms, max = 0.04 ms, mean = 0.02 ms, median = 0.02 ms, percentile(99%) = 0.03 ms
GPU Compute Time: min = 1.1 ms, max = 1.4 ms, mean = 1.25 ms, median = 1.2 ms, percentile(99%) = 1.3 ms
Total GPU Compute Time: 1.875 s
{more}"""
    return _trtexec(
        "[TensorRT v100300] ", f"--onnx=/models/birds.onnx --fp16 --shapes=image:{batch}x3x64x64", body
    )


PROFILE = """
=== Profile (200 iterations ) ===
   Time(ms)     Avg.(ms)   Median(ms)   Time(%)   Layer
      50.00       0.2500       0.2400      20.0   Reformatting CopyNode for Input Tensor 0 to stem
     200.00       1.0000       0.9900      80.0   stem + relu 1
     250.00       1.2500       1.2300     100.0   Total
"""

TRTEXEC_7 = _trtexec(
    "",
    "--deploy=nets/fish.prototxt --batch=4 --useDLACore=1 --allowGPUFallback",
    """
Format: Caffe
Prototxt: nets/fish.prototxt
Precision: FP32
DLACore: 1(With GPU fallback)
Batch: 4
[TRT] --------------- Layers running on DLA:
[TRT] {stem,relu,head},
[TRT] --------------- Layers running on GPU:
[TRT] softmax,
[V] [TRT] Tactic: 7 time 0.5
Timing trace has 1200 queries over 3 s
Host Latency
min: 9.5 ms (end to end 9.6 ms)
max: 12.5 ms (end to end 12.6 ms)
mean: 10.25 ms (end to end 10.35 ms)
median: 10.125 ms (end to end 10.2 ms)
percentile: 11.5 ms at 99% (end to end 11.6 ms at 99%)
throughput: 400 qps
GPU Compute
min: 9.1 ms
mean: 9.75 ms
percentile: 11.1 ms at 99%
total compute time: 2.925 s
=== Profile (300 iterations ) ===
            Layer   Time (ms)   Avg. Time (ms)   Time %
     image to nvm        1.20             0.00      0.1
 {stem,relu,head}     2923.80             9.75     99.9
            Total     2925.00             9.75    100.0
""",
)

TRTEXEC_FAILED = _trtexec(
    "[TensorRT v8502] ",
    "--onnx=birds.onnx",
    "Model: birds.onnx\n[E] [TRT] No importer registered for op: Wobble\n[E] Engine set up failed",
    "FAILED",
)


def trtexec_times(start_ms=200.0, calls=100):
    """A call starts every 2 ms, and their latencies are 1.01 ms, 1.02 ms and so on."""
    records = [
        {
            "startEnqMs": start_ms + 2 * i,
            "endEnqMs": start_ms + 2 * i + 0.25,
            "startH2dMs": start_ms + 2 * i,
            "startComputeMs": start_ms + 2 * i,
            "endD2hMs": start_ms + 2 * i + 2,
            "computeMs": 0.5,
            "latencyMs": (101 + i) / 100,
        }
        for i in range(calls)
    ]
    return "[\n  " + "\n, ".join(map(json.dumps, records)) + "\n]\n"


BYTEMLPERF = """\
INFO:BackendStore:Loading Compile Backend: NPU
INFO:PerfEngine:***** Start to test model: reader-torch-fp32. *****
INFO:DatasetStore:Loading Dataset: open_squad
INFO:TestAccuracy:Start to calculate accuracy...
  0%|          | 0/50 [00:00<?, ?it/s]
100%|##########| 50/50 [00:02<00:00, 25.00it/s]
INFO:TestAccuracy:Batch size is 1, F1: 88.5, Exact Match:81.25
INFO:BackendNPU:Batch size is 1, QPS: 200, Avg Latency:5.0, Tail Latency:5.75
INFO:BackendNPU:Batch size is 16, QPS: 800, Avg Latency:20.0, Tail Latency:22.25
INFO:PerfEngine:Testing Finish. Report is saved in path: [ reports/NPU/reader-torch-fp32/result-int8.json ]
Exception ignored in: <function Pool.__del__ at 0x1>
Traceback (most recent call last):
  File "pool.py", line 1, in __del__
TypeError: 'NoneType' object is not callable
"""

BYTEMLPERF_JSON = json.dumps(
    {
        "Model": "BIRDS-TF-FP32",
        "Backend": "NPU",
        "Dataset": None,
        "Graph Compile": {"Compile Duration": 1.5, "Compile Precision": "INT8", "Subgraph Coverage": 97.5},
        "Accuracy": {"Data Percent": 10, "Top-1": 0.625},
        "Performance": [{"BS": 2, "QPS": 900, "AVG_Latency": 4.5, "P99_Latency": 5.5}],
    },
    indent=2,
)


def mace_run(phone="sdm845", ms=25.0, more=""):
    said = f"""model name: birds
mace version: v1.1.1
input shape: 2,64,64,3
output node: scores,boxes
input dir:
device: GPU
round: 50
restart round 0
Op pad_1(Pad) fall back to CPU
Total init latency: 80.5 ms
Warm up run
1st warm up run latency: 310.25 ms
Run model
Average latency: {ms:g} ms"""
    stars = "*" * 40
    tagged = "".join(f"I mace/tools/mace_run.cc:500] {line}\n" for line in said.splitlines())
    table = (
        f"     capability(CPU)        init      warmup     run_avg\ntime  20.000  80.500  310.250  {ms:.3f}\n"
    )
    return f"{stars}\n   Run model birds on {phone}   \n{stars}\n{tagged}{table}{more}Running finished!\n"


MACE_TABLES = "".join(
    f"I mace/utils/statistics.cc:359] {line}\n"
    for line in """\
      Sort by Run Order
| Op Type | Start | Avg(ms) | Filter Shape | Output Shape |  name |
|  Conv2D | 0.000 |  20.000 |    [8,3,3,3] |  [2,64,64,8] |  stem |
|     Pad | 20.10 |   4.000 |              |  [2,66,66,8] | pad_1 |
      Stat by Op Type
| Op Type | Count | Avg(ms) |      MACs |
|  Conv2D |     1 |  20.000 | 1,769,472 |
|     Pad |     1 |   4.000 |         0 |
      Summary of Ops' Stat
| round | first(ms) | curr(ms) | min(ms) | max(ms) | avg(ms) |     std |
|    50 |    24.500 |   24.000 |  23.000 |  26.000 |  24.000 | 310.000 |""".splitlines()
)

MACE_VALIDATION = """\
scores MACE VS ONNX similarity: 0.99975 , sqnr: 1000.0 , pixel_accuracy: 0.875
******************************************
          Similarity Test Passed
boxes MACE VS ONNX similarity: 0.99625 , sqnr: 100.0 , pixel_accuracy: 1.0
******************************************
          Similarity Test Passed
"""

MACE_CRASHED = """\
I mace/tools/mace_run.cc:500] model name: birds
I mace/tools/mace_run.cc:500] Total init latency: 80.5 ms
F mace/ops/conv_2d.cc:90] Check failed: channels match 3 != 4
F mace/ops/conv_2d.cc:90] backtrace:
F mace/ops/conv_2d.cc:90]  pc 0x1234
Aborted
"""

KNERON_OLD = """\
***** Warning: this model has 2 CPU ops which may cause that the report's fps is different *****
***** Warning: CPU ops types: Softmax, KneronResize.

[Evaluation Result]
estimate FPS float = 62.5
total time = 16 ms
MAC efficiency to total time = 40.5 %
MAC running time = 15 ms
"""

KNERON_NEW = """\
docker_version: kneron/toolchain:v0.23.0
comments:
kdp720/datapath bitwidth: int8
kdp720/ip_eval/fps: 125.25
kdp720/ip_eval/ITC(ms): 7.98403 ms
kdp720/cpu_node: N/A
gen fx model report: model_fx_report.html

, node, node origin, type, node backend,
0, stem, stem, NPU, npu_fusion_node_stem,
1, grow, grow, CPU, cpu_fusion_node_grow,
2, head, head, NPU, head,
"""


def loadgen(
    scenario="SingleStream", speed="QPS w/o loadgen overhead   : 250.25", samples=1, validity="VALID"
):
    return f"""\
================================================
MLPerf Results Summary
================================================
SUT name : Bench SUT
Scenario : {scenario}
Mode     : PerformanceOnly
Result is : {validity}
  Min duration satisfied : {"Yes" if validity == "VALID" else "NO"}
  Early stopping satisfied: Yes
Early Stopping Result:
 * Processed at least 64 queries (1024).

{speed}

Min latency (ns)                : 3500000
Max latency (ns)                : 9000000
Mean latency (ns)               : 4000000
50.00 percentile latency (ns)   : 3900000
99.90 percentile latency (ns)   : 8250000

================================================
samples_per_query : {samples}
target_qps : 100

No warnings encountered during test.

No errors encountered during test.
"""


WHOLE = {
    "trtexec-10": trtexec_10(more=PROFILE),
    "trtexec-7": TRTEXEC_7,
    "trtexec-times": trtexec_times(calls=5),
    "bytemlperf": BYTEMLPERF,
    "bytemlperf-json": BYTEMLPERF_JSON,
    "mace": mace_run(more=MACE_TABLES) + MACE_VALIDATION + mace_run("sm8250", 12.5),
    "kneron-old": KNERON_OLD,
    "kneron-new": KNERON_NEW,
    "loadgen": loadgen(),
}
