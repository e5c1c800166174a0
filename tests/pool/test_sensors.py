import json
import os
import shutil
import subprocess
import sys

import pytest

from pool.domain.gpu import Sensors
from pool.node.hardware.amd import AmdHost
from pool.node.hardware.simulated import CpuHost, Plant, StubHost
from tests.running import ROOT
from tests.sysfs import add_gpu, attach, write

READ_NVIDIA = """
import ctypes, pathlib, sys, msgspec
from pool.node.hardware.nvidia import NvidiaHost
host = NvidiaHost(pathlib.Path(sys.argv[1]))
readings = [host.sensors(gpu) for gpu in host.gpus()]
sessions = ctypes.c_int.in_dll(ctypes.CDLL("libnvidia-ml.so.1"), "sessions").value
print(msgspec.json.encode([sessions, *readings]).decode())
"""


def read(host, **keywords):
    return host.sensors(host.gpus()[0], **keywords)


def with_hwmon(sysfs, **files):
    path = attach(sysfs, 1, 7, 0x13, gpu_busy_percent=42, **{"ras/aca_umc": "ue: 1\nce: 5"})
    for name, text in files.items():
        write(path[-1] / "hwmon/hwmon4" / name, text)
    return path


def test_an_mi350p_has_no_first_temperature_and_no_average_power(tmp_path):
    temperatures = {"temp2_label": "junction", "temp2_input": 71500, "temp3_label": "mem", "temp3_input": 80000}
    path = with_hwmon(tmp_path, power1_input=431_000_000, **temperatures)
    write(path[1] / "aer_dev_correctable", "TOTAL_ERR_COR 9")  # the slot's link ends at the GPU's first bridge
    write(path[3] / "aer_dev_fatal", "TOTAL_ERR_FATAL 2")
    assert read(AmdHost(tmp_path)) == Sensors(300 << 20, 0.42, 71.5, 431, 5, 1, 9, 2)


def test_a_sensor_that_does_not_answer_gives_way_to_the_next(tmp_path):
    labels = {"temp1_label": "edge", "temp2_label": "junction", "temp3_label": "mem"}
    with_hwmon(tmp_path, temp1_input=40000, temp3_input=50000, power1_average=90_000_000, **labels)
    sensors = read(AmdHost(tmp_path))
    assert (sensors.temperature_c, sensors.power_w) == (40, 90)


def test_what_is_missing_is_unknown_and_never_zero(tmp_path):
    add_gpu(tmp_path, 1, unique_id=7, bus=3, gpu_busy_percent=65535)
    assert read(AmdHost(tmp_path)) == read(CpuHost(1), busy=1) == Sensors(*[None] * 8)


def test_a_simulated_gpu_follows_its_load_and_shows_its_fault():
    host = StubHost(1, [Plant.parse("0=ecc-errors")])
    idle, half, full, over = (read(host, busy=busy) for busy in (0, 0.5, 1, 3))
    assert 0 < idle.power_w < half.power_w < full.power_w == 600
    assert idle.temperature_c < full.temperature_c < 100
    assert idle.memory_used_bytes < full.memory_used_bytes < host.gpus()[0].memory_bytes
    assert (half.load, half.ecc_uncorrected, over) == (0.5, 3, full)


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="it needs Linux and a C compiler")
def test_one_reading_that_nvml_does_not_support_hides_no_other(tmp_path):
    source = ROOT / "tests/pool/fake_nvml.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", tmp_path / "libnvidia-ml.so.1", source], check=True)
    attach(tmp_path / "sys", None, None, 0x13)
    env = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", READ_NVIDIA, tmp_path / "sys"], env=env)
    sessions, whole, split = json.loads(output)
    assert Sensors(**whole) == Sensors(5 << 20, 0.85, 61, 312.5, 7, 0, 0, 0)
    assert Sensors(**split) == Sensors(5 << 20, None, 61, 312.5)
    assert sessions == 3  # one session to list the GPUs, and one for each GPU
