import asyncio
from types import SimpleNamespace

import pytest

from pool.bench.cap import tune
from pool.bench.gate import Gate, QueueTimeoutError
from pool.bench.results import Cap
from tests.virtual_time import VirtualTimeLoop


@pytest.mark.parametrize("best", [1, 5, 8, 13, 100])
def test_tuning_finds_the_highest_limit_that_keeps_the_sla(best):
    def trial(cap):
        good = cap.requests + cap.wait_s / 10 if cap.requests < 1.5 * best else 0
        return SimpleNamespace(promise_kept=cap.requests <= best, good_requests_per_s=good, refused=1)

    assert tune(trial, 2) == Cap(best, 1)


def test_the_gate_fills_its_engines_evenly_and_queues_briefly():
    async def send(gate, at):
        await asyncio.sleep(at)
        try:
            async with gate.place() as url:
                return await asyncio.sleep(2, url)
        except QueueTimeoutError:
            return None

    async def send_all():
        gate = Gate(Cap(1, 0.5), "ab")
        return await asyncio.gather(*(send(gate, at) for at in (0, 0.5, 1, 1.8)))

    with asyncio.Runner(loop_factory=VirtualTimeLoop) as runner:
        assert runner.run(send_all()) == ["a", "b", None, "a"]
