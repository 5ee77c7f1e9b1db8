"""Backend `vela`, on Arm's own compiler."""

import shutil
from copy import deepcopy

import pytest
from command import command
from prerequisites import require_module

require_module("ethosu.vela")
require_module("ai_edge_litert")

MEMORY = "[Memory_Mode.Mine]\nconst_mem_area=Axi1\narena_mem_area=Axi0\ncache_mem_area=Axi0\n"
TEST = """
    images = Dataset.from_arrays(np.random.default_rng(0).random((4, 32, 32, 3), np.float32) * 255)

    @pytest.mark.infer(model="net.tflite", dataset=images, backends=["vela"], {marker})
    @pytest.mark.infer_limits({limits})
    def test_it(infer):
        infer.benchmark()
        {more}
"""


@pytest.fixture
def resnet(suite, shared):
    """Runs MLPerf Tiny's ResNet, which has 16 operators."""

    def run(*arguments, marker="", limits="min_qps=1", more="", file="pretrainedResnet_quant.tflite"):
        shutil.copyfile(shared / "data/tflite" / file, suite.path / "net.tflite")
        suite.test(TEST.format(marker=marker, limits=limits, more=more))
        return suite.run(*arguments)

    return run


def verdicts(run):
    return {(check["metric"], check["kind"]): check["verdict"] for check in run.results[0]["checks"]}


def test_the_conformance_kit(suite):
    run = suite.run_kit("--infer-backend=vela")
    run.assert_outcomes(passed=9, skipped=10)
    assert {row["source"] for row in run.results} == {"estimated"}


def test_velas_figures_and_a_table_of_the_models_own_layers(resnet):
    run = resnet(marker="batches=[1, 4]", limits="max_sram_kib=51, min_coverage=1", more="infer.profile()")
    run.assert_outcomes(passed=2)
    one, four = (row["metrics"] for row in run.results)
    assert (one["mean_ms"], one["sram_kib"]) == (pytest.approx(0.403, abs=5e-4), 50.625)
    assert (four["mean_ms"], four["qps"]) == pytest.approx((4 * one["mean_ms"], one["qps"]))
    assert 70 < one["flash_kib"] < 90
    assert not {"p99_ms", "dram_kib", "peak_rss_mb"} & one.keys()
    layers = run.results[0]["layers"]
    assert len(layers) == 16
    assert sum(layer["ms"] for layer in layers) == pytest.approx(one["mean_ms"])
    assert run.results[0]["machine"] == {"device": "Ethos_U55_128, Ethos_U55_High_End_Embedded, Shared_Sram"}


@pytest.mark.parametrize(
    ("npu", "ms"), [("Ethos-U55-32", 1.411), ("ethos-u65-512", 0.057), ("ethos-u85-256", 0.099)]
)
def test_other_npus(resnet, npu, ms):
    metrics = resnet(f"--infer-option=accelerator_config={npu}").results[0]["metrics"]
    assert metrics["mean_ms"] == pytest.approx(ms, abs=5e-4)
    assert ("dram_kib" in metrics) == ("55" not in npu)


def test_a_layer_on_the_cpu_is_named_and_is_never_a_gain(resnet):
    resnet("--infer-save-baseline=whole").assert_outcomes(passed=1)
    resnet("--infer-baseline=whole", "--infer-strict").assert_outcomes(passed=1)
    fallen = "--infer-option=ignore_ops=add"
    run = resnet(fallen, limits="min_coverage=1")
    assert "coverage is 0.8125, below the limit min_coverage=1" in run.text
    assert "model/add_1/add (ADD runs on the CPU" in run.text
    run = resnet(fallen, "--infer-baseline=whole", "--infer-stored-tolerance=1%", limits="max_mean_ms=0.4")
    run.assert_outcomes(failed=1)
    assert (verdicts(run)["mean_ms", "limit"], verdicts(run)["qps", "stored"]) == (
        "inconclusive",
        "regressed",
    )
    assert "improved" not in verdicts(run).values()
    # The whole model's estimate is the slower of the two, so it cannot be judged until it is saved.
    resnet(fallen, "--infer-save-baseline=partial").assert_outcomes(passed=1)
    main = ("--infer-baseline=partial", "--infer-save-baseline=partial", "--infer-stored-tolerance=1%")
    assert "not compared: the baseline's estimate left out more layers" in resnet(*main).text
    resnet("--infer-save-baseline=partial").assert_outcomes(passed=1)
    resnet(*main, "--infer-strict").assert_outcomes(passed=1)
    resnet(*main, fallen).assert_outcomes(failed=1)


def test_other_layers_on_the_cpu_are_no_gain_even_if_they_are_fewer(resnet):
    resnet("--infer-option=ignore_ops=ADD", "--infer-save-baseline=base").assert_outcomes(passed=1)
    run = resnet("--infer-option=ignore_ops=FULLY_CONNECTED", "--infer-baseline=base")
    run.assert_outcomes(failed=1)
    assert (verdicts(run)["qps", "stored"], verdicts(run)["flash_kib", "stored"]) == ("regressed", "unjudged")


def test_one_signature_is_estimated_and_control_flow_is_on_the_cpu(suite, shared):
    from ai_edge_litert import schema_py_generated as schema

    from pytest_infer.backends.litert.build import packed

    content = (shared / "data/tflite/pretrainedResnet_quant.tflite").read_bytes()
    signed, called = (schema.ModelT.InitFromPackedBuf(content, 0) for _ in range(2))
    signed.subgraphs.append(deepcopy(signed.subgraphs[0]))
    signed.signatureDefs = [
        schema.SignatureDefT(inputs=[], outputs=[], signatureKey=key, subgraphIndex=index)
        for index, key in enumerate(["other", "serving_default"])
    ]
    called.subgraphs.append(schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[], name="init"))
    code = schema.BuiltinOperator.CALL_ONCE
    called.operatorCodes.append(schema.OperatorCodeT(deprecatedBuiltinCode=127, builtinCode=code))
    once = schema.OperatorT(opcodeIndex=len(called.operatorCodes) - 1, inputs=[], outputs=[])
    once.builtinOptionsType, once.builtinOptions = (
        schema.BuiltinOptions.CallOnceOptions,
        schema.CallOnceOptionsT(1),
    )
    called.subgraphs[0].operators.insert(0, once)
    suite.test(TEST.format(marker="", limits="min_qps=1", more=""))
    for model, fallbacks in ((signed, {}), (called, {"CALL_ONCE_0": "CALL_ONCE runs on the CPU"})):
        (suite.path / "net.tflite").write_bytes(packed(model))
        (row,) = suite.run().results
        assert (row["metrics"]["mean_ms"], row.get("fallbacks", {})) == (
            pytest.approx(0.403, abs=5e-4),
            fallbacks,
        )


def test_int8_is_derived_with_no_layer_left_to_the_cpu(resnet):
    run = resnet("--infer-option=optimise=size", file="pretrainedResnet.tflite", more="infer.agreement()")
    run.assert_outcomes(passed=1)
    assert run.results[0]["metrics"]["coverage"] == 1
    assert run.results[0]["metrics"]["cosine"] > 0.98


def test_a_config_file_is_followed_when_it_changes(resnet, suite):
    times = []
    for clock in ("100e6", "200e6"):
        system = f"[System_Config.Mine]\ncore_clock={clock}\naxi0_port=Sram\naxi1_port=OffChipFlash\n"
        suite.write("my board.ini", system + "Sram_clock_scale=1\nOffChipFlash_clock_scale=0.125\n" + MEMORY)
        options = ("config=my board.ini", "system_config=Mine", "memory_mode=Mine")
        run = resnet(*(f"--infer-option={each}" for each in options))
        times.append(run.results[0]["metrics"]["mean_ms"])
    assert times[0] == pytest.approx(2 * times[1])


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("accelerator_config=ethos-u99", "invalid choice: 'ethos-u99'"),
        ("acelerator_config=x", "Did you mean 'accelerator_config'?"),
        ("config=absent.ini", "File not found"),
        ("ignore_ops=ADD,CONV_2D,SOFTMAX,FULLY_CONNECTED,RESHAPE,AVERAGE_POOL_2D", "takes no layer"),
    ],
)
def test_a_wrong_option_is_explained(resnet, option, words):
    run = resnet(f"--infer-option={option}")
    run.assert_outcomes(failed=1)
    assert words in run.text


def test_doctor():
    assert "vela ok" in command("doctor", "vela").text
