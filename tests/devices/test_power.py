"""Power, energy and heat, from copies of a Jetson's files and a double of NVML."""

import numpy as np
import pytest
from locations import DOUBLES

from conftest import compile_library
from pytest_infer.backends import jetson
from pytest_infer.child.power import energy_within
from pytest_infer.child.sensors import Meter, Sensors
from pytest_infer.measure import sustained
from pytest_infer.verdicts import energy
from pytest_infer.verdicts.tolerances import Tolerances

I2C = "sys/bus/i2c/drivers"


def rails(folder, *names):
    """Each rail has 5 V, and as many amperes as its channel's number."""
    files = {f"{folder}/in7_label": "sum of shunt voltages", f"{folder}/in4_input": 40}
    for at, name in enumerate(names, 1):
        files |= {f"{folder}/in{at}_label": name, f"{folder}/in{at}_input": 5000}
        files[f"{folder}/curr{at}_input"] = 1000 * at
    return files


def zones(**temperatures):
    pairs = enumerate(temperatures.items())
    return {
        f"sys/class/thermal/thermal_zone{at}/{file}": text
        for at, (name, value) in pairs
        for file, text in (("type", name.replace("_", "-")), ("temp", value))
    }


AGX_ORIN = {
    **rails(f"{I2C}/ina3221/1-0040/hwmon/hwmon3", "VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"),
    **rails(f"{I2C}/ina3221/1-0041/hwmon/hwmon1", "NC", "VDDQ_VDD2_1V8AO", "NC"),
    **zones(cpu_thermal=51250, cv0_thermal=-256000, tj_thermal=63500, PMIC_Die=100000),
}
RAPL = {
    f"sys/class/powercap/intel-rapl:{zone}/{file}": text
    for zone, name in {"0": "package-0", "0:0": "core", "0:1": "dram", "1": "psys"}.items()
    for file, text in (("name", name), ("energy_uj", 5), ("max_energy_range_uj", 1000))
}
XAVIER_4 = {
    f"{I2C}/ina3221x/1-004{chip}/iio:device{chip}/{file}": text
    for chip, name in enumerate(["GPU", "CV"])
    for file, text in (("rail_name_0", name), ("in_power0_input", 900))
}


def lay_out(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


@pytest.mark.parametrize(
    ("files", "summed"),
    [
        (AGX_ORIN, "from VDD_GPU_SOC + VDD_CPU_CV + VIN_SYS_5V0"),
        (rails(f"{I2C}/ina3221/7-0040/hwmon/hwmon4", "VDD_IN", "VDD_CPU_GPU_CV", "VDD_SOC"), "from VDD_IN"),
        (XAVIER_4, "from GPU + CV"),
        (RAPL, "RAPL's package-0 + dram"),
        (AGX_ORIN | {f"{I2C}/ina3221/1-0040/hwmon/hwmon3/curr2_input": ""}, None),
        ({}, None),
    ],
)
def test_each_part_is_summed_once(tmp_path, monkeypatch, files, summed):
    monkeypatch.setattr(jetson, "ROOT", tmp_path)
    lay_out(tmp_path, files)
    meter = Sensors("cpu", "0").meter
    assert meter.title.endswith(summed) if summed else meter is None


def test_heat_and_throttling(tmp_path, monkeypatch):
    monkeypatch.setattr(jetson, "ROOT", tmp_path)
    fan = {
        "sys/class/thermal/cooling_device0/type": "pwm-fan",
        "sys/class/thermal/cooling_device0/cur_state": 3,
    }
    events = {"sys/class/hwmon/hwmon2/name": "soctherm_oc", "sys/class/hwmon/hwmon2/oc3_event_cnt": 7}
    lay_out(tmp_path, AGX_ORIN | fan | events)
    sensors = Sensors("dla", "0")
    assert (sensors.temperature_c(), sensors.is_throttled()) == (63.5, False)
    lay_out(tmp_path, {"sys/class/hwmon/hwmon2/oc3_event_cnt": 8})
    assert [sensors.is_throttled(), sensors.is_throttled()] == [True, False]


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(
    ("meter", "update_s"),
    [
        (Meter("rails", False, 1e-3, 0.05, 2), 0.005),
        (Meter("NVML", True, 1e-3, 0.01, 2), 0.1),
        (Meter("RAPL", True, 1e-3, 0.02, 0.5, wraps=[3000]), 0.001),
    ],
)
def test_energy_follows_a_known_curve(meter, update_s, seed):
    rng = np.random.default_rng(seed)
    phase, start_s = rng.uniform(0, 6), rng.uniform(0.3, 0.4)

    def watts(t):
        return 20 + 3 * t + 8 * np.sin(5 * t + phase)

    def joules(t):
        return 20 * t + 1.5 * t**2 - 8 / 5 * np.cos(5 * t + phase) + 2

    times_s = np.cumsum(meter.period_s * rng.uniform(1, 1.5, 400))
    values = (1000 * (joules if meter.counts else watts)(times_s // update_s * update_s)).round()
    values = values % meter.wraps[0] if meter.wraps else values
    windows = [(t, t + 0.099) for t in np.arange(start_s, start_s + meter.least_s, 0.1)]
    used, seconds = energy_within(windows, np.column_stack([times_s, values]).tolist(), meter)
    assert used == pytest.approx(sum(joules(end) - joules(start) for start, end in windows), rel=0.03)
    assert seconds == pytest.approx(0.099 * len(windows))


def test_a_counter_that_stands_still_gives_nothing():
    readings = [[at / 50, 7] for at in range(50)]
    assert energy_within([(0, 1)], readings, Meter("RAPL", True, 1e-6, 0.02, 0.5)) == (0, 0)


@pytest.mark.parametrize(
    ("ours", "theirs", "verdict"),
    [
        ([10.5], [10], "ok"),
        ([13], [10], "inconclusive"),
        ([13, 13, 12, 13], [10, 10, 11, 10], "regressed"),
        ([13, 13, 10, 13], [10, 10, 10, 10], "inconclusive"),
        ([13, 10, 10], [10, 10, 10], "ok"),
    ],
)
def test_energy_regresses_only_in_every_turn(ours, theirs, verdict):
    assert energy.check("energy_mj", ours, theirs, Tolerances(), is_paired=True).verdict == verdict


MODEL = """
    import time
    from pathlib import Path
    from pytest_infer.backends import jetson

    jetson.ROOT = Path({root!r})
    CURRENT = jetson.ROOT / "{I2C}/ina3221/1-0040/hwmon/hwmon3/curr1_input"
    {more}

    def load(case):
        if CURRENT.exists():
            CURRENT.write_text("{milliamperes}")
        return lambda inputs: time.sleep(0.004) or inputs
"""
TEST = """
    @pytest.mark.infer(model=Model("model.py", shapes={{"x": (2,)}}), batches=[2])
    @pytest.mark.infer_limits({limits})
    def test_it(infer):
        infer.benchmark()
"""


def write_model(suite, root, milliamperes=1000, more=""):
    suite.write("model.py", MODEL.format(root=str(root), I2C=I2C, milliamperes=milliamperes, more=more))


def test_a_benchmark_on_an_orin(suite, tmp_path):
    lay_out(tmp_path, AGX_ORIN)
    write_model(suite, tmp_path)
    suite.test(TEST.format(limits="max_power_w=31, max_temp_c=70"))
    run = suite.run()
    run.assert_outcomes(passed=1)
    metrics = run.results[0]["metrics"]
    assert (metrics["power_w"], metrics["max_temp_c"]) == (pytest.approx(30), 63.5)
    assert metrics["energy_mj"] == pytest.approx(30 * metrics["mean_ms"] / 2)
    assert "VDD_GPU_SOC + VDD_CPU_CV + VIN_SYS_5V0" in str(run.results[0]["notes"])


def test_a_limit_with_no_sensor_fails(suite, tmp_path):
    write_model(suite, tmp_path)
    suite.test(TEST.format(limits="max_energy_mj=5"))
    run = suite.run()
    run.assert_outcomes(failed=1)
    assert "gave no such reading" in run.text


@pytest.mark.full_tier
def test_more_energy_at_the_same_speed_fails(suite, tmp_path):
    lay_out(tmp_path, AGX_ORIN)
    write_model(suite, tmp_path)
    suite.test(TEST.format(limits="max_power_w=100"))
    suite.run("--infer-save-baseline=base").assert_outcomes(passed=1)
    write_model(suite, tmp_path, milliamperes=7000)
    assert "energy_mj regressed" in suite.run("--infer-baseline=base", "--infer-stored-tolerance=900%").text


@pytest.mark.full_tier
@pytest.mark.parametrize("variable", ["FAKE_COUNTER", "FAKE_NO_COUNTER"])
def test_a_gpu_through_nvml(doubles, tmp_path, monkeypatch, variable):
    compile_library(tmp_path / "libnvidia-ml.so.1", DOUBLES / "nvml.c")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv(variable, "1")
    write_model(doubles, tmp_path, more="INFER_DEVICE = 'gpu'")
    doubles.test(TEST.format(limits="max_power_w=103, min_power_w=97, max_temp_c=71"))
    doubles.run("--infer-devices=0").assert_outcomes(passed=1)


@pytest.mark.parametrize(
    ("phases", "last_qps", "has_fallen"),
    [
        ([(5, 6), (15, 6)], 1000 / 15, True),
        ([(5, 1.5), (15, 10.5)], 1000 / 15, True),
        ([(5, 9), (15, 0.9), (5, 2.1)], 170, False),
        ([(15, 6), (5, 6)], 200, False),
    ],
)
def test_a_fall_that_lasts_is_told_from_a_hiccup(phases, last_qps, has_fallen):
    latencies_ns = np.concatenate([np.full(round(1000 * seconds / ms), ms * 10**6) for ms, seconds in phases])
    qps = len(latencies_ns) / 12
    assert sustained.sustained_qps(latencies_ns, qps) == pytest.approx(last_qps, rel=0.01)
    assert sustained.has_fallen(latencies_ns, qps) == has_fallen


def test_only_the_late_calls_own_waits_excuse_a_low_sustained_rate():
    latencies_ns = np.array([2] * 2500 + [20] * 750) * 10**6
    assert sustained.gain_without_waits(latencies_ns, latencies_ns[-500:]) == 1
    assert sustained.gain_without_waits(latencies_ns, latencies_ns[-500:] // 10) == 10


def test_a_limit_on_qps_goes_by_the_sustained_rate(clocked, monkeypatch):
    clocked.models(hot={"ms": 5})
    monkeypatch.setenv("FAKE_HOT_AFTER_S", "7")
    test = clocked.suite.path / "test_model.py"
    test.write_text(test.read_text().replace("def test", "@pytest.mark.infer_limits(min_qps=100)\ndef test"))
    run = clocked.run("--infer-duration=12", "--infer-report=page.html")
    run.assert_outcomes(failed=1)
    assert run.results[0]["metrics"]["qps"] > 140
    assert "qps is 66.6" in run.text
    assert "Speed over time" in (clocked.suite.path / "page.html").read_text()


def test_a_device_that_throttles_is_no_slower_model(clocked, monkeypatch):
    clocked.models(net={"ms": 5})
    clocked.save("--infer-duration=12").assert_outcomes(passed=1)
    clocked.models(net={"ms": 5, "retrained": True})
    monkeypatch.setenv("FAKE_HOT_AFTER_S", "1.5")
    run = clocked.check("--infer-duration=12")
    run.assert_outcomes(passed=1)
    assert run.verdicts["net"]["qps", "paired"] == "ok"
