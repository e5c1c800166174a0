"""The router counts its own lag, and refuses early when it is the bottleneck."""

import asyncio

import pytest

from router import gate
from router.gate import Entry, Gate
from router.lag import LagMeter
from router.protocol import ModelSpec
from router.upstream.pump import Pump
from tests.router.conftest import chat, settle
from tests.virtual_time import VirtualTimeLoop
from tests.wire import ANSWER, delta, post, until, whole

NEXT_TURN = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Yes"},
    {"role": "user", "content": "?"},
]


@pytest.fixture
async def rig(rig):
    await rig.serve(ModelSpec("m", replicas=(rig.a,)), ttft_s=2)
    return rig


async def at_the_gate(rig, body):
    count, waiting = len(rig.worker.state.gate._waiting), rig.worker.state.gate._waiting
    client = await rig.connect(post(body))
    await until(lambda: len(waiting) > count)
    return client


async def test_while_streams_are_behind_newcomers_get_429_and_later_turns_and_flex_wait(rig, monkeypatch):
    await rig.relay({"model": "m", "messages": NEXT_TURN[:1]}, whole(ANSWER))
    monkeypatch.setattr(Pump, "delay_s", gate.MAX_TOKEN_DELAY_S)
    stranger = chat("new")["messages"] + NEXT_TURN[1:]
    bodies = chat("new"), {"model": "m", "messages": stranger}, {"model": "m", "messages": NEXT_TURN}
    newcomer, pretender, turn, flex = [await at_the_gate(rig, it) for it in (*bodies, chat(service_tier="flex"))]
    rig.now += gate.BURST_WAIT_S
    refused = await newcomer.response()
    assert (refused.status, refused.error["code"], refused.headers["retry-after"]) == (429, "overloaded", "2")
    monkeypatch.setattr(Pump, "delay_s", 0)
    assert "its router" in (await pretender.response()).error["message"]
    for _ in range(2):
        (await rig.call()).send(whole(ANSWER))
        await rig.advance(1)
    assert [(await client.response()).status for client in (turn, flex)] == [200, 200]
    assert sum("router itself" in (record.reason or "") for record in await rig.records(5)) == 2
    assert (await rig.report(rig.control)).load.shed == 4


async def test_a_model_with_admission_off_is_never_shed(rig, monkeypatch):
    await rig.serve(ModelSpec("m", replicas=(rig.a,)))
    monkeypatch.setattr(Pump, "delay_s", gate.MAX_TOKEN_DELAY_S)
    client = await at_the_gate(rig, chat())
    rig.now += gate.BURST_WAIT_S
    (await rig.call()).send(whole(ANSWER))
    assert (await client.response()).status == 200


async def test_the_routers_lag_is_in_the_forecast_and_in_the_reported_ttft(rig):
    for lag_s in (0, 0.5):
        rig.worker.state.lag = lag = LagMeter()
        lag.unseen_s = lag.lag_s = lag_s
        _, call = await rig.send(chat(f"{lag_s:.1f}", stream=True))
        call.begin()
        call.finish(delta(content="x"))
        await settle()
    quick, slow = await rig.records(2)
    assert (quick.ttft_s, slow.ttft_s) == (0, 0.5)
    assert slow.predicted_ttft_s - quick.predicted_ttft_s == pytest.approx(1, abs=0.1)


async def test_a_lag_counts_only_once_it_has_lasted():
    times = iter([0, 5, 5, 6, 6, 6.5, 6.5, 6.5])
    meter, seen = LagMeter(lambda: next(times)), []
    for _ in range(4):
        await meter.sleep(0)
        seen.append(meter.unseen_s)
    assert seen == [0, 0, 0.5, 0]


def in_virtual_time(story):
    with asyncio.Runner(loop_factory=lambda: VirtualTimeLoop(0.01)) as runner:
        return runner.run(story())


def test_keys_take_turns_at_the_gate():
    async def story():
        the_gate, order = Gate(asyncio.get_running_loop().time, lambda: 0, lambda: True), []
        the_gate.slots = 1

        async def enter(lane):
            if not the_gate.try_to_enter(entry := Entry(the_gate)):
                await the_gate.wait(entry, lane, is_patient=False)
            order.append(lane)
            await asyncio.sleep(0.01)
            entry.leave()

        await asyncio.gather(*map(enter, "aaaaabb"))
        return "".join(order)

    assert in_virtual_time(story) == "aababaa"


@pytest.mark.parametrize(("has_authority", "waits_s"), [(True, [1, 0.6, 0.15, 0.15]), (False, [3, 2.6, 1.8, 1])])
def test_a_burst_may_wait_but_a_lasting_queue_is_shed_quickly_unless_the_authority_is_restarting(
    has_authority, waits_s
):
    async def story():
        clock = asyncio.get_running_loop().time
        began_at = clock()
        the_gate = Gate(clock, lambda: 9 * (clock() < began_at + 3), lambda: has_authority)

        async def enter(after_s):
            await asyncio.sleep(after_s)
            await the_gate.wait(entry := Entry(the_gate), "a", is_patient=False)
            assert entry.is_shed == has_authority
            return clock() - began_at - after_s

        return await asyncio.gather(*map(enter, [0, 0.4, 1.2, 2]))

    assert in_virtual_time(story) == pytest.approx(waits_s, abs=0.03)
