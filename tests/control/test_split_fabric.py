"""Hosts whose GPUs cannot copy to those on the other socket."""

from dataclasses import replace

import pytest

from pool.config.schema import Config
from pool.control.operations.messages import AddGpu
from pool.node.hardware.simulated import Fault, Plant
from pool.node.preflight.checks import Preflight, runner_for
from pool.node.preflight.evidence import Evidence
from pool.node.preflight.report import Level
from tests.control.fakes import FakeHost, gpu_id
from tests.control.harness import catalog

SPLITS = [(count, near) for count in range(2, 31) for near in range(1, count)]


class SplitHost(FakeHost):
    """The first `near` GPUs are on one socket. Every test across the sockets has `fault`."""

    def __init__(self, count, near, *plants, fault=Fault.CORRUPT_COPIES):
        super().__init__(count, list(map(Plant.parse, plants)))
        self._near, self._fault = near, fault

    def gpus(self):
        return [replace(gpu, numa_node=int(index >= self._near)) for index, gpu in enumerate(super().gpus())]

    def has(self, fault, gpus):
        return (fault is self._fault and len({gpu.numa_node for gpu in gpus}) > 1) or super().has(fault, gpus)


async def examined(host):
    preflight = Preflight(host, runner_for(host, Config(), None), Config(), Evidence(), lambda text: None)
    await preflight.examine(host.gpus())
    return preflight.report({})


def unusable(report):
    return [gpu.index for gpu in report.gpus if not gpu.usable]


def on(host):
    return lambda pool: setattr(pool, "host", host)


async def test_no_split_fails_a_gpu_at_the_start():
    for count, near in SPLITS:
        report = await examined(SplitHost(count, near))
        assert (unusable(report), report.fabric[0].result) == ([], Level.WARNING), (count, near)


@pytest.mark.parametrize(("count", "near"), [(3, 1), (4, 3), (8, 4), (9, 8), (30, 1), (30, 29)])
async def test_nor_does_one_across_which_the_all_reduce_hangs(count, near):
    assert unusable(await examined(SplitHost(count, near, fault=Fault.HANGING_COLLECTIVE))) == []


@pytest.mark.parametrize("fault", ["corrupt-copies", "hanging-collective", "wrong-product", "narrow-link"])
@pytest.mark.parametrize(("count", "near"), [(4, 3), (6, 3), (11, 10), (30, 15), (30, 29)])
async def test_a_bad_gpu_is_still_found_among_the_others_of_its_socket(count, near, fault):
    for bad in (0, near - 1):
        assert unusable(await examined(SplitHost(count, near, f"{bad}={fault}"))) == [bad]


@pytest.mark.parametrize("near", [1, 2, 3, 7])
async def test_no_gpu_is_quarantined_as_a_split_host_grows(up, near):
    pool = await up(catalog(a=""), 1, prepare=on(SplitHost(1, near)))
    for _ in range(9):
        await pool.do(AddGpu())
    assert pool.gpus() == ["a"] * 10


async def test_a_bad_gpu_is_quarantined_by_add_gpu_although_its_first_partner_is_on_the_far_socket(up):
    pool = await up(catalog(a=""), 5, prepare=on(SplitHost(5, 3, "5=corrupt-copies")))
    assert "is quarantined: peer copies failed with 2 GPUs" in await pool.refused(AddGpu())
    assert pool.gpus() == ["a"] * 5 + ["quarantined"]


async def test_a_lone_gpu_that_an_earlier_release_quarantined_comes_back(up):
    pool = await up(catalog(a=""), 4, prepare=on(SplitHost(4, 3)))
    await pool.plane.context.checks.quarantine(gpu_id(3), "peer copies failed with 3 GPUs", ("peer",))
    await pool.restart()
    await pool.do(AddGpu(gpu="3"))
    assert pool.gpus() == ["a"] * 4
