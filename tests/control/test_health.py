"""An engine's health, a second at a time, in virtual time."""

import asyncio

import pytest

from pool.config.schema import PoolTable
from pool.control.health import EXTERNAL, Monitor, managed_timeouts
from pool.domain.deployment import Health, Served
from pool.engines.vllm.client import NotAnsweringError, SlowError
from router.protocol import ReplicaLoad

MANAGED = managed_timeouts(PoolTable().hang_timeout_s)


class Engine:
    """Plays the engine's client, and the router's view of it."""

    def __init__(self, timeouts=MANAGED):
        self.listening = self.stepping = self.has_room = True
        self.streaming = False
        self.in_flight = self.probes = self.now = self.steps = self.heard_at = self.failing_s = 0
        self.monitor = Monitor(self, ("m",), "generate", timeouts)

    async def check_health(self):
        if not self.listening:
            raise NotAnsweringError("refused")

    async def served(self, names):
        return Served(names[0])

    async def probe(self, model, task):
        self.probes += 1
        while not (self.stepping and self.has_room):  # noqa: ASYNC110
            await asyncio.sleep(0)
        return True

    async def progress(self):
        return [b"%d" % self.steps]

    async def close(self):
        pass

    async def run(self, seconds):
        """Its health after each second."""
        history = []
        for _ in range(seconds):
            self.now += 1
            self.steps += self.stepping
            if self.streaming and self.stepping:
                self.heard_at = self.now
            await self.monitor.check(
                self.now, ReplicaLoad(self.in_flight, self.now - self.heard_at, failing_s=self.failing_s)
            )
            await asyncio.sleep(0)
            history.append(self.monitor.health)
        return history


async def test_a_load_of_twenty_minutes_is_not_a_hang():
    engine = Engine()
    engine.listening = False
    assert set(await engine.run(1200)) == {Health.LOADING}
    engine.listening = True
    assert await engine.run(1) == [Health.READY]


async def test_an_engine_that_streams_is_never_probed():
    engine = Engine()
    engine.in_flight, engine.streaming = 5, True
    assert set(await engine.run(300)) == {Health.READY}
    assert engine.probes == 0


async def test_a_hang_behind_a_healthy_health_route_is_found_under_load():
    engine = Engine()
    engine.in_flight, engine.streaming = 5, True
    await engine.run(60)
    engine.stepping = False
    history = await engine.run(700)
    assert (history.index(Health.UNRESPONSIVE) + 1, history.index(Health.HUNG) + 1) == (20, 610)
    await engine.monitor.close()


@pytest.mark.parametrize("blocks_its_server", [False, True])
async def test_an_engine_that_compiles_for_200_s_leaves_the_routing_and_returns(blocks_its_server):
    async def check_health():
        if blocks_its_server and not engine.stepping:
            raise SlowError("no answer within 5 s")

    engine = Engine()
    engine.in_flight, engine.streaming, engine.check_health = 5, True, check_health
    await engine.run(60)
    engine.stepping = False
    assert set((await engine.run(200))[20:]) == {Health.UNRESPONSIVE}
    engine.stepping, engine.failing_s = True, 200  # Its requests were served elsewhere meanwhile.
    assert (await engine.run(2))[-1] is Health.READY and not engine.monitor.stays_bad
    await engine.run(60)
    assert engine.monitor.stays_bad


@pytest.mark.parametrize("error", [SlowError, NotAnsweringError])
async def test_one_failed_health_check_neither_ends_a_stall_nor_shortens_its_time(error):
    async def fail():
        raise error("planted")

    engine = Engine()
    engine.in_flight, engine.streaming = 5, True
    await engine.run(60)
    engine.stepping = False
    history = await engine.run(30)
    engine.in_flight = 0
    history += await engine.run(70)
    engine.check_health = fail
    history += await engine.run(1)
    del engine.check_health
    history += await engine.run(600)
    assert Health.READY not in history[20:] and history.index(Health.HUNG) + 1 == 610
    await engine.monitor.close()


async def test_an_engine_that_refuses_connections_is_not_compiling():
    engine = Engine()
    await engine.run(1)
    engine.listening = False
    assert (await engine.run(40)).index(Health.HUNG) == 30


async def test_an_idle_engine_is_probed_with_a_real_token_and_its_hang_is_found():
    engine = Engine(managed_timeouts(30))
    assert set(await engine.run(100)) == {Health.READY}
    assert engine.probes == 3
    engine.stepping = False
    assert Health.HUNG in await engine.run(61)
    engine.stepping = True
    assert (await engine.run(2))[-1] is Health.READY


async def test_a_full_engine_with_long_unstreamed_answers_is_not_hung():
    engine = Engine()
    engine.in_flight, engine.has_room = 256, False
    assert set(await engine.run(600)) == {Health.READY}
    await engine.monitor.close()


async def test_an_engine_that_dropped_a_probe_is_probed_again():
    engine = Engine(EXTERNAL)
    await engine.run(1)
    engine.in_flight, engine.stepping, answering = 1, False, engine.probe
    engine.probe = lambda model, task: asyncio.Event().wait()
    assert (await engine.run(400))[-1] is Health.HUNG
    engine.in_flight, engine.stepping, engine.progress, engine.probe = 0, True, lambda: asyncio.sleep(0), answering
    assert (await engine.run(17))[-1] is Health.READY


async def test_someone_elses_engine_is_probed_only_when_requests_wait_on_it():
    engine = Engine(EXTERNAL)
    await engine.run(600)
    engine.in_flight, engine.stepping = 1, False
    await engine.run(9)
    assert engine.probes == 0
    assert (await engine.run(100))[-1] is Health.UNRESPONSIVE
    engine.in_flight, engine.stepping = 0, True
    assert (await engine.run(2))[-1] is Health.READY


async def test_an_engine_that_stops_listening_leaves_the_routing_at_once_and_returns():
    engine = Engine(EXTERNAL)
    await engine.run(1)
    engine.listening = False
    assert await engine.run(1) == [Health.UNRESPONSIVE]
    engine.listening = True
    assert await engine.run(1) == [Health.READY]


async def test_an_engine_whose_counters_stand_still_under_load_is_stalled_within_three_seconds():
    engine = Engine()
    engine.in_flight = 5
    await engine.run(8)
    assert not engine.monitor.stalled  # its answers are unstreamed
    engine.streaming = True
    await engine.run(1)
    engine.stepping = False
    await engine.run(3)
    assert engine.monitor.stalled
    engine.stepping = True
    await engine.run(1)
    assert not engine.monitor.stalled


async def test_a_stalled_engine_stays_so_when_its_requests_have_moved_until_it_answers_a_probe():
    engine = Engine()
    engine.in_flight, engine.streaming = 5, True
    await engine.run(5)
    engine.stepping = False
    await engine.run(5)
    engine.in_flight, engine.streaming = 0, False
    for _ in range(60):
        engine.heard_at += 0.005  # The router's reports come ever later.
        await engine.run(1)
        assert engine.monitor.stalled
    engine.stepping = True
    assert ((await engine.run(2))[-1], engine.monitor.stalled) == (Health.READY, False)


async def test_a_slow_health_check_counts_only_once_the_tokens_stop():
    async def time_out():
        raise SlowError("no answer within 5 s")

    engine = Engine(EXTERNAL)
    engine.in_flight, engine.streaming = 5, True
    await engine.run(1)
    engine.check_health = time_out
    assert set(await engine.run(60)) == {Health.READY}
    engine.stepping = False
    assert (await engine.run(3))[-1] is Health.UNRESPONSIVE
