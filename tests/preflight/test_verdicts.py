"""Preflight verdicts on simulated GPUs with injected faults."""

import itertools
import json
import random

import pytest
from huggingface_hub import constants

from pool.errors import UsageError
from pool.node.hardware.simulated import Plant, StubHost
from pool.node.preflight.blame import rounds
from pool.node.preflight.evidence import Job, Outcome, Result
from pool.node.preflight.report import Level
from pool.node.preflight.runners import SimulatedRunner
from tests.in_process import run_pool


@pytest.fixture(autouse=True)
def _short_hangs(monkeypatch):
    """A simulated probe that does not hang never waits, so even the shortest deadline cannot fail it."""
    monkeypatch.setattr(SimulatedRunner, "deadline_s", 0.001)


def planted(count, *faults):
    return StubHost(count, list(map(Plant.parse, faults)))


def failures(report):
    return {gpu.index: [each.check for each in gpu.at(Level.FAILED)] for gpu in report.gpus if not gpu.usable}


def fabric(report):
    return {each.check: each.result for each in report.fabric}


class Scripted:
    """A probe runner whose results come from `outcome(job, GPU indices)`."""

    deadline_s = 60

    def __init__(self, outcome, gb_per_s=lambda indices: 50.0):
        self.outcome, self.gb_per_s, self.ran = outcome, gb_per_s, []

    async def run(self, job, gpus):
        indices = {int(gpu.id[-4:], 16) for gpu in gpus}
        self.ran.append(outcome := self.outcome(job, indices) or Outcome.PASSED)
        return Result(outcome, "as scripted", (self.gb_per_s(indices),) if outcome is Outcome.PASSED else ())


@pytest.mark.parametrize(
    ("count", "faults", "expected"),
    [
        (4, [], {}),
        (4, ["1=narrow-link"], {1: ["link"]}),
        (4, ["2=ecc-errors"], {2: ["ecc"]}),
        (1, ["0=wrong-product"], {0: ["compute"]}),
        (3, ["0=corrupt-copies"], {0: ["peer"]}),
        (4, ["3=hanging-collective"], {3: ["collective"]}),
        (4, ["0=corrupt-copies", "1=corrupt-copies"], {0: ["peer"], 1: ["peer"]}),
        (30, ["7=corrupt-copies", "22=corrupt-copies"], {7: ["peer"], 22: ["peer"]}),
        (30, ["0=hanging-collective", "2=hanging-collective"], {0: ["collective"], 2: ["collective"]}),
        (30, ["29=corrupt-copies", "14=hanging-collective"], {29: ["peer"], 14: ["collective"]}),
    ],
)
async def test_a_fault_that_follows_a_gpu_is_blamed_on_it_alone(examine, count, faults, expected):
    report = await examine(planted(count, *faults))
    assert (failures(report), report.ok) == (expected, not expected)
    assert all(each.cure for gpu in report.gpus for each in gpu.at(Level.FAILED))
    assert not [each for gpu in report.gpus for each in gpu.at(Level.WARNING)]
    assert set(fabric(report).values()) == {Level.PASSED if count > 1 else Level.NOT_RUN}


@pytest.mark.parametrize(
    ("count", "fault", "check"),
    [(6, "1,4=corrupt-copies", "peer"), (6, "1,4=hanging-collective", "collective"), (2, "1=corrupt-copies", "peer")],
)
async def test_a_fault_that_follows_no_gpu_is_the_fabrics_and_fatal_only_if_strict(examine, count, fault, check):
    lenient, strict = [await examine(planted(count, fault), strict_fabric=each) for each in (False, True)]
    assert (failures(lenient), fabric(lenient)[check], lenient.ok) == ({}, Level.WARNING, True)
    assert (failures(strict), fabric(strict)[check], strict.ok) == ({}, Level.FAILED, False)


@pytest.mark.parametrize("outcome", [Outcome.WRONG, Outcome.HUNG])
@pytest.mark.parametrize(
    "island", [lambda gpu: gpu % 2, lambda gpu: gpu in (0, 2), lambda gpu: gpu], ids=["sockets", "switch", "all"]
)
async def test_a_fabric_that_is_split_into_islands_fails_no_gpu(examine, island, outcome):
    runner = Scripted(lambda job, indices: len(set(map(island, indices))) > 1 and outcome)
    report = await examine(StubHost(30), runner)
    assert (failures(report), fabric(report)["peer"]) == ({}, Level.WARNING)


async def test_a_gpu_that_corrupts_only_most_copies_is_found(examine):
    rng = random.Random(1)
    runner = Scripted(lambda job, indices: job is Job.PEER and 5 in indices and rng.random() < 0.8 and Outcome.WRONG)
    assert failures(await examine(StubHost(30), runner)) == {5: ["peer"]}


async def test_a_hanging_gpu_costs_a_few_deadlines_and_not_one_for_each_partner(examine):
    runner = Scripted(lambda job, indices: job is Job.PEER and 9 in indices and Outcome.HUNG)
    assert failures(await examine(StubHost(30), runner)) == {9: ["peer"]}
    assert runner.ran.count(Outcome.HUNG) <= 5


async def test_a_probe_that_crashes_everywhere_proves_nothing_and_on_one_gpu_fails_it(examine):
    report = await examine(StubHost(4), Scripted(lambda job, indices: Outcome.CRASHED))
    probed = {each.result for gpu in report.gpus for each in gpu.findings if each.check in list(Job)}
    assert (failures(report), probed, set(fabric(report).values())) == ({}, {Level.NOT_RUN}, {Level.NOT_RUN})
    assert not (await examine(StubHost(4), Scripted(lambda job, indices: Outcome.CRASHED), strict_fabric=True)).ok
    one = Scripted(lambda job, indices: indices == {2} and Outcome.CRASHED)
    assert failures(await examine(StubHost(4), one)) == {2: ["compute"]}


async def test_a_pair_is_slow_only_beside_pairs_of_its_kind(examine):
    def speed(indices):
        return 20.0 if len({gpu % 2 for gpu in indices}) > 1 or indices == {0, 2} else 50.0

    report = await examine(StubHost(8), Scripted(lambda job, indices: None, speed))
    assert [pair.gpus for pair in report.pairs if pair.result is Level.WARNING] == [
        (report.gpus[0].id, report.gpus[2].id)
    ]


async def test_a_skipped_check_fails_nothing_and_is_not_shown_as_passed(examine):
    report = await examine(planted(3, "0=narrow-link", "1=corrupt-copies"), skip_checks="link, PEER")
    assert report.ok
    assert {each.check for each in report.gpus[0].at(Level.NOT_RUN)} == {"link", "peer"}


@pytest.mark.parametrize("count", [0, 1, 2, 5, 17, 30])
def test_rounds_try_every_pair_once_and_grow_with_the_gpus(count):
    schedule = rounds(range(count))
    assert sorted(itertools.chain(*schedule)) == list(itertools.combinations(range(count), 2))
    assert all(len({gpu for pair in pairs for gpu in pair}) == 2 * len(pairs) for pairs in schedule)
    assert len(schedule) <= 2 * count


@pytest.mark.parametrize("text", ["", "1", "1=melted", "x=narrow-link", "64=ecc-errors", "0,1=narrow-link"])
def test_a_planted_fault_that_makes_no_sense_is_told_the_choices(text):
    with pytest.raises(UsageError, match="corrupt-copies"):
        Plant.parse(text)


def test_the_command_shows_the_matrix_by_socket_and_exits_1_for_a_bad_gpu(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("POOL_STATE_DIR", str(tmp_path / "state"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    shown = run_pool("check", "--stub", "4", "--plant", "2=corrupt-copies")
    rows = [line.split() for line in shown.stdout.splitlines()]
    assert shown.returncode == 1
    assert ["SOCKET", "#", "|", "0", "2", "|", "1", "3"] in rows and ["1", "1", "|", "45", "X", "|", ".", "55"] in rows
    healthy = run_pool("check", "--stub", "2", "--json")
    assert (healthy.returncode, json.loads(healthy.stdout)["simulated"]) == (0, True)


@pytest.mark.parametrize("outcome", [Outcome.HUNG, Outcome.CRASHED])
@pytest.mark.parametrize("starved", [{2}, {0, 1, 2, 3}])
async def test_a_probe_that_does_not_finish_among_the_others_is_tried_again_alone(examine, starved, outcome):
    runner = Scripted(lambda job, indices: len(runner.ran) < 4 and indices <= starved and outcome)
    report = await examine(StubHost(4), runner)
    assert {each.result for gpu in report.gpus for each in gpu.findings} == {Level.PASSED}


async def test_a_probe_that_hangs_everywhere_is_not_tried_again_on_every_gpu(examine):
    runner = Scripted(lambda job, indices: Outcome.HUNG)
    assert (failures(await examine(StubHost(30), runner)), len(runner.ran)) == ({}, 32)
