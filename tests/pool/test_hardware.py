import json
import shutil
import subprocess
import sys
import tarfile

import pytest

from pool.node.hardware.amd import AmdHost
from tests.running import ROOT, Pool
from tests.sysfs import NODES, add_gpu, add_node, attach, write

REAL_TREES = ROOT.parent / "shared/data/kfd"


def gpus_of_real_tree(name, tmp_path):
    if not (REAL_TREES / name).exists():
        pytest.skip("the captured trees are not part of the project")
    with tarfile.open(REAL_TREES / name) as archive:
        archive.extractall(tmp_path / "tree", filter="data")
    (tmp_path / "sys" / NODES).parent.mkdir(parents=True)
    next((tmp_path / "tree").rglob("nodes")).rename(tmp_path / "sys" / NODES)
    return json.loads(Pool(tmp_path, POOL_SYSFS=str(tmp_path / "sys")).run("gpus", "--json").stdout)["gpus"]


def test_a_real_host_of_eight_mi210(tmp_path):
    gpus = gpus_of_real_tree("mi210-x8.tar.gz", tmp_path)
    assert [gpu["pci_address"][5:7] for gpu in gpus] == ["03", "26", "43", "63", "83", "a3", "c3", "e3"]
    assert [gpu["numa_node"] for gpu in gpus] == [0] * 4 + [1] * 4
    assert gpus[3]["id"] == "GPU-1901ead3a2ecd4a6"
    assert all(gpu["usable"] and gpu["memory_bytes"] is None for gpu in gpus)


def test_a_real_host_of_eight_partitioned_mi308x(tmp_path):
    gpus = gpus_of_real_tree("mi308x-x8-partitioned.tar.gz", tmp_path)
    assert [gpu["pci_address"][:4] for gpu in gpus] == ["0000"] * 4 + ["0001"] * 4
    assert gpus[0]["id"] == "GPU-084cafeae17e7696"
    for gpu in gpus:
        assert (gpu["usable"], gpu["memory_bytes"]) == (False, 206_141_652_992)
        assert f"amd-smi set --gpu {gpu['pci_address']} --compute-partition SPX" in gpu["problems"][0]


def test_a_gpu_is_known_by_its_id_and_its_numa_node(tmp_path):
    add_node(tmp_path, 0, simd_count=0)
    add_gpu(tmp_path, 10, unique_id=0xAB, bus=0x03, numa_node=1, local_cpulist="4-6,12")
    add_gpu(tmp_path, 2, unique_id=2**64 - 1, bus=0xC1, numa_node=-1)
    write(tmp_path / NODES / "2/io_links/0/properties", "type 2\nnode_to 0")
    write(tmp_path / "devices/system/node/node0/cpulist", "0-1")
    assert [
        (gpu.id, gpu.name, gpu.memory_bytes >> 30, gpu.numa_node, gpu.cpus) for gpu in AmdHost(tmp_path).gpus()
    ] == [
        ("GPU-00000000000000ab", "MI350P", 144, 1, (4, 5, 6, 12)),
        ("GPU-ffffffffffffffff", "MI350P", 144, 0, (0, 1)),
    ]


def test_gpus_that_cannot_be_pinned_are_unusable_with_the_fix(tmp_path):
    add_gpu(tmp_path, 1, unique_id=0, bus=1)
    add_gpu(tmp_path, 2, unique_id=7, bus=2)
    add_gpu(tmp_path, 3, unique_id=7, bus=3)
    add_gpu(tmp_path, 4, unique_id=8, bus=4, gib=72)
    add_gpu(tmp_path, 5, unique_id=9, bus=4, function=1, gib=72)  # newer drivers give each partition an id
    add_gpu(tmp_path, 6, unique_id=10, bus=5, current_compute_partition="CPX")
    (tmp_path / NODES / "7").mkdir()
    causes = ["no hardware id", "same id", "same id", "partitioned into 2", "partitioned (CPX)", "render group"]
    assert all(cause in gpu.problems[0] for cause, gpu in zip(causes, AmdHost(tmp_path).gpus(), strict=True))


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="it needs Linux and a C compiler")
def test_nvidia_gpus_come_through_the_same_interface(tmp_path):
    source = ROOT / "tests/pool/fake_nvml.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", tmp_path / "libnvidia-ml.so.1", source], check=True)
    for bus in (0x13, 0x23):
        attach(tmp_path / "sys", None, None, bus, vendor="0x10de", numa_node=1, **{"class": "0x030200"})
    python = tmp_path / "python"
    python.write_text("""#!/bin/sh\necho "RuntimeError: $3 sees $CUDA_VISIBLE_DEVICES$HIP_VISIBLE_DEVICES."\n""")
    python.chmod(0o755)
    env = {"LD_LIBRARY_PATH": str(tmp_path), "HIP_VISIBLE_DEVICES": "3", "POOL_PROBE_PYTHON": str(python)}
    pool = Pool(tmp_path, POOL_SYSFS=str(tmp_path / "sys"), **env)

    whole, split = json.loads(pool.spawn("gpus", "--json").stdout)["gpus"]
    facts = [whole[key] for key in ("name", "pci_address", "memory_bytes", "numa_node", "usable")]
    assert facts == ["H100 PCIe", "0000:13:00.0", 80 << 30, 1, True]
    assert "nvidia-smi -i 0000:23:00.0 -mig 0" in split["problems"][0]

    gpus = json.loads(pool.spawn("check", "--json").stdout)["gpus"]
    first, second = ({each["check"]: each for each in gpu["findings"]} for gpu in gpus)
    assert (first["ecc"]["detail"], second["ecc"]["result"]) == (
        "0 uncorrectable and 7 corrected ECC errors",
        "not run",
    )
    assert (first["link"]["detail"], first["memory"]["result"]) == ("x16 at 32 GT/s", "passed")
    assert f"cuda sees {whole['id']}." in first["compute"]["detail"]


@pytest.mark.parametrize(
    ("env", "buses"),
    [
        ({"ROCR": "0"}, ["c1"]),  # ROCm counts in the driver's order, and not in that of the bus.
        ({"ROCR": " 2, gpu-00000000000000A1,GPU-ffff"}, ["03", "c1"]),
        ({"ROCR": "2,1", "HIP": "1"}, ["40"]),
        ({"ROCR": "GPU-00000000000000a2", "HIP": "0", "CUDA": "0"}, ["40"]),
        ({"CUDA": "1,2"}, ["03", "40"]),
        ({"HIP": ""}, ["03", "40", "c1"]),
        ({"ROCR": ""}, []),
        ({"ROCR": "1", "HIP": "1"}, []),
        ({"ROCR": "all"}, []),
    ],
)
def test_the_pool_takes_only_the_gpus_that_the_environment_leaves_it_and_says_so(tmp_path, env, buses):
    for node, bus in enumerate((0xC1, 0x40, 0x03), 1):
        attach(tmp_path / "sys", node, 0xA0 + node, bus)
    variables = {f"{name}_VISIBLE_DEVICES": value for name, value in env.items()}
    pool = Pool(tmp_path, POOL_SYSFS=str(tmp_path / "sys"), POOL_VLLM="no-vllm", **variables)
    assert [gpu["pci_address"][5:7] for gpu in json.loads(pool.do("gpus", "--json"))["gpus"]] == buses
    checked = pool.run("check")
    assert "did not take" not in checked.stdout
    for output in (pool.do("gpus"), checked.stdout + checked.stderr):
        assert (f"the pool takes {len(buses) or 'none'} of the host's" in output) == (len(buses) < 3)
