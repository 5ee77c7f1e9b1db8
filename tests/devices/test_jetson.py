"""A Jetson's facts, read from a made-up copy of its files."""

import json

import pytest

from pytest_infer.backends import jetson
from pytest_infer.results import migrate
from pytest_infer.results.schema import Result

FILES = {
    "proc/device-tree/model": "NVIDIA Jetson AGX Orin Developer Kit\0",
    "proc/device-tree/compatible": "nvidia,p3737-0000+p3701-0005\0nvidia,p3701-0005\0nvidia,tegra234\0",
    "sys/devices/system/cpu/cpu0/cpufreq/scaling_min_freq": "729600\n",
    "sys/devices/system/cpu/cpu0/cpufreq/scaling_max_freq": "2201600\n",
    "sys/class/devfreq/15340000.vic/min_freq": "1\n",
    "sys/class/devfreq/17000000.gpu/min_freq": "1300500000\n",
    "sys/class/devfreq/17000000.gpu/max_freq": "1300500000\n",
    "sys/devices/system/cpu/offline": "8-11\n",
}


@pytest.fixture
def orin(doubles):
    for name, text in FILES.items():
        doubles.write(f"root/{name}", text)
    doubles.write(
        "conftest.py",
        "from pytest_infer.backends import jetson\nfrom pathlib import Path\njetson.ROOT = Path('root')",
    )
    return doubles


def run_model(orin, code, *arguments):
    orin.write("model.py", f"import os\ndef load(case): return lambda inputs: {code}")
    orin.test("""
        @pytest.mark.infer(model="model.py")
        def test_it(infer):
            infer.run({})
    """)
    return orin.run(*arguments)


def test_the_module_the_power_mode_and_the_clocks_are_in_the_machine(orin):
    run_model(orin, "{'y': 1}").assert_outcomes(passed=1)
    machine = json.loads((orin.path / "last-report.json").read_text())["machine"]
    assert [machine[key] for key in ("module", "power_mode", "clocks")] == [
        "NVIDIA Jetson AGX Orin Developer Kit (p3701-0005)",
        "MAXN",
        "cpu 729-2201 MHz, gpu 1300 MHz",
    ]


def test_an_abort_with_cores_offline_names_the_cure(orin):
    assert "CPU cores 8-11 are offline" in run_model(orin, "os.abort()").text


def test_another_machine_has_no_such_facts(tmp_path, monkeypatch):
    monkeypatch.setattr(jetson, "ROOT", tmp_path)
    assert (jetson.facts(), jetson.offline_cores_advice()) == ({}, None)


def like(machine, stored):
    return migrate.in_terms_of(Result(id="", machine=stored), machine).machine


def test_a_released_baseline_of_the_same_board_or_phone_is_still_compared():
    old = {"system": "Linux", "cpu": "Cortex-A78AE", "device": "Orin DLA", "power_mode": "MAXN"}
    today = old | {"module": "AGX Orin", "clocks": "gpu 1300 MHz"}
    assert like(today, old) == today
    assert like(today, old | {"power_mode": "MODE_30W"}) != today
    assert like(today, today | {"module": "Orin NX"}) != today
    assert like({"device": "Pixel 8"}, {"cpu": "Xeon", "device": "Pixel 8"}) == {"device": "Pixel 8"}


def test_a_container_hides_the_module_and_not_the_clocks(tmp_path, monkeypatch):
    monkeypatch.setattr(jetson, "ROOT", tmp_path)
    thor = {f"sys/class/devfreq/gpu-gpc-0/{end}_freq": "1575000000" for end in ("min", "max")}
    for name, text in {
        "etc/nv_tegra_release": "# R38",
        "sys/devices/system/cpu/offline": "2-5",
        **thor,
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert jetson.facts()["clocks"] == "gpu 1575 MHz"
    assert "module is hidden" in jetson.facts()["module"]
    assert "-m 0" not in jetson.offline_cores_advice()
