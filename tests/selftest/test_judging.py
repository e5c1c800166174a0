"""How the self-test searches for a load, and judges sensors and published figures."""

from types import SimpleNamespace

import pytest

from pool.bench import series
from pool.domain.gpu import Sensors
from pool.domain.status import GpuStatus, Status
from pool.planning.published import LARGE, SMALL, published_for
from pool.selftest import load, pool_checks
from pool.sizing.shape import from_name

COOL = {"temperature_c": 60, "power_w": 500, "ecc_uncorrected": 0, "pcie_uncorrected": 2}


@pytest.mark.parametrize(
    ("limit", "tried"), [(110, [100, 200, 150, 125]), (0, [100, 50, 25, 12, 6, 1]), (999, [100, 200, 256])]
)
async def test_the_search_starts_at_the_projection_and_takes_few_runs(limit, tried):
    runs = []

    async def run_at(point):
        runs.append(point.users)
        return SimpleNamespace(summary=SimpleNamespace(is_carried=point.users <= limit))

    await series.search(run_at, 100, 256, load.PRECISION, load.MOST_RUNS)
    assert runs == tried


def test_models_that_share_a_gpu_or_have_many_take_turns():
    subjects = [SimpleNamespace(gpus=frozenset(gpus)) for gpus in ("a", "a", "bcdefg", "hi", "j", "k")]
    waves = [["".join(sorted(it.gpus)) for it in wave] for wave in load.waves(subjects)]
    assert waves == [["a", "hi", "j"], ["a", "k"], ["bcdefg"]]


@pytest.mark.parametrize(
    ("during", "after", "result"),
    [
        ({}, {}, "passed"),
        ({"temperature_c": 101}, {}, "warning"),
        ({}, {"power_w": None}, "warning"),
        ({}, {"ecc_uncorrected": 1}, "failed"),
        ({}, {"pcie_uncorrected": 3}, "failed"),
    ],
)
def test_the_sensors_are_judged_over_the_whole_test(during, after, result):
    def reading(changes):
        gpu = GpuStatus(0, "GPU-1", None, "m", "ready", "", 1, 1, sensors=Sensors(**COOL | changes))
        return Status(True, "gpu", "", "", 1, 1, 0, [gpu], [], [])

    assert pool_checks.sensors([reading({}), reading(during), reading(after)]).result == result


@pytest.mark.parametrize(
    ("model", "gpu", "expected"),
    [
        ("7b-fp4", "MI350P", SMALL),
        ("amd/Llama-3.3-70B-Instruct-FP8-KV", "MI350P", LARGE),
        ("72b-fp8", "H100", None),
        ("70b", "MI350P", None),
        ("8b-fp8", "MI350P", None),
    ],
)
def test_liqids_figures_apply_only_to_models_and_gpus_like_theirs(model, gpu, expected):
    assert published_for(from_name(model), gpu) is expected
