"""Preflight findings from a fake sysfs tree."""

import os

import pytest

from pool.node.hardware.amd import AmdHost
from pool.node.preflight.evidence import Outcome, Result
from pool.node.preflight.report import Level
from pool.store.folder import try_lock
from tests.sysfs import add_gpu, attach, write


class Probe:
    deadline_s = 60

    def __init__(self, side_effect=lambda: None):
        self.side_effect, self.touched = side_effect, set()

    async def run(self, job, gpus):
        self.side_effect()
        self.touched |= {gpu.id for gpu in gpus}
        return Result(Outcome.PASSED, gb_per_s=(50.0,))


@pytest.fixture
def sysfs(tmp_path):
    return tmp_path / "sys"


@pytest.fixture
def paths(sysfs):
    return [attach(sysfs, 1, 0xA1, bus=0x13), attach(sysfs, 2, 0xA2, bus=0x23)]


def notable(findings):
    return {each.check: each.result for each in findings if each.result is not Level.PASSED}


@pytest.mark.parametrize(
    ("hop", "files", "expected", "said"),
    [
        (3, {}, {}, "x16 at 32 GT/s"),
        (1, {"current_link_width": 8}, {"link": Level.FAILED}, "0000:11:00.0 is narrow: x8 of x16"),
        (1, {"current_link_width": 8, "max_link_width": 8}, {"link": Level.WARNING}, "wider slot"),
        (1, {"current_link_speed": "2.5 GT/s PCIe"}, {"link": Level.WARNING}, "2.5 of 32 GT/s"),
        (1, {"current_link_speed": "Unknown", "current_link_width": 255}, {}, "x16"),
        (2, {"aer_dev_fatal": "DLP 2\nTOTAL_ERR_FATAL 2"}, {"aer": Level.WARNING}, "2 uncorrectable"),
        (3, {"ras/aca_umc": "ue: 1\nce: 0", "ras/umc_err_count": "ue: 1"}, {"ecc": Level.FAILED}, "1 uncorrectable"),
        (3, {"ras/aca_umc": "ue: 0\nce: 0\nde: 2"}, {"ecc": Level.FAILED}, "2 uncorrectable"),
        (3, {"ras/gfx_err_count": "ue: 0\nce: 500"}, {"ecc": Level.WARNING}, "500 corrected"),
        (3, {"mem_info_vram_used": 4 << 30}, {"memory": Level.WARNING}, "4.3 GB"),
        (3, {"mem_info_vram_used": 100 << 30}, {"memory": Level.FAILED}, "amd-smi process"),
        (3, {"current_compute_partition": "CPX"}, {"setup": Level.FAILED}, "SPX"),
    ],
)
async def test_what_sysfs_says_of_a_gpu(examine, sysfs, paths, hop, files, expected, said):
    for name, text in files.items():
        write(paths[0][hop] / name, text)
    probe = Probe()
    gpu, other = (await examine(AmdHost(sysfs), probe)).gpus
    assert notable(gpu.findings[:5]) == expected
    assert said in " ".join(map(str, gpu.findings))
    assert (gpu.id in probe.touched) == gpu.usable == (Level.FAILED not in expected.values())
    assert other.usable and not other.at(Level.WARNING)


async def test_a_narrow_uplink_that_gpus_share_is_the_fabrics_fault(examine, sysfs, paths):
    write(paths[0][0] / "current_link_width", 4)
    report = await examine(AmdHost(sysfs), Probe())
    assert (report.ok, notable(report.fabric)) == (True, {"link": Level.WARNING})
    assert report.gpus[0].path == ["0000:c0:01.1", "0000:11:00.0", "0000:12:00.0", "0000:13:00.0"]


async def test_a_link_is_judged_by_what_it_does_under_the_probes(examine, sysfs, paths):
    def under_load():
        write(paths[0][1] / "current_link_speed", "32.0 GT/s PCIe")
        write(paths[1][1] / "aer_dev_nonfatal", "TOTAL_ERR_NONFATAL 4")

    write(paths[0][1] / "current_link_speed", "2.5 GT/s PCIe")
    report = await examine(AmdHost(sysfs), Probe(under_load))
    assert [notable(gpu.findings) for gpu in report.gpus] == [{}, {"aer": Level.FAILED}]


async def test_errors_that_a_refused_peer_copy_logs_are_not_held_against_the_gpu(examine, sysfs, paths):
    class Refusing(Probe):
        async def run(self, job, gpus):
            if len(gpus) == 1:
                return Result(Outcome.PASSED)
            write(paths[1][1] / "aer_dev_nonfatal", "TOTAL_ERR_NONFATAL 4")
            return Result(Outcome.WRONG)

    gpu = (await examine(AmdHost(sysfs), Refusing())).gpus[1]
    assert notable(gpu.findings) == dict.fromkeys(("aer", "peer", "collective"), Level.WARNING)


def config_space(acs_control):
    space = bytearray(4096)
    space[0x100:0x104] = (0x0001 | 0x148 << 20).to_bytes(4, "little")  # AER, and then ACS
    space[0x148:0x14C] = (0x000D).to_bytes(4, "little")
    space[0x14E:0x150] = acs_control.to_bytes(2, "little")
    return space


@pytest.mark.parametrize("well_set", [True, False])
async def test_the_hosts_settings(examine, sysfs, paths, well_set):
    for path in paths:
        write(path[-1] / "iommu_group/type", "identity" if well_set else "DMA-FQ")
        for bridge in path[:-1]:
            (bridge / "config").write_bytes(config_space(0x0001 if well_set else 0x001D))
    write(sysfs.parent / "proc/sys/kernel/numa_balancing", int(not well_set))
    if not well_set:
        attach(sysfs, None, 0xA3, bus=0x33)
    report = await examine(AmdHost(sysfs), Probe())
    assert [each.result for each in report.host] == [Level.PASSED if well_set else Level.WARNING] * 4
    assert report.ok and (well_set or "0000:33:00.0" in report.host[0].detail)


async def test_what_cannot_be_read_is_never_shown_as_passed(examine, sysfs):
    add_gpu(sysfs, 1, unique_id=0xA1, bus=1)
    report = await examine(AmdHost(sysfs), vllm="no-such-vllm")
    findings = report.host + report.fabric + report.gpus[0].findings
    assert [each.check for each in findings if each.result is not Level.NOT_RUN] == ["setup"]


async def test_a_gpu_that_an_engine_holds_is_read_but_not_probed(examine, sysfs, paths):
    write(paths[0][-1] / "mem_info_vram_used", 130 << 30)
    lock, probe = try_lock(paths[0][-1]), Probe()
    held, free = (await examine(AmdHost(sysfs), probe)).gpus
    os.close(lock)
    assert (probe.touched, held.usable, notable(held.findings)["memory"]) == ({free.id}, True, Level.NOT_RUN)
