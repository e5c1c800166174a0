"""LoRA adapters as models of their own, on their base's replicas."""

import pytest
from msgspec.structs import replace

from router.protocol import Capacity, ModelSpec, Price, Snapshot
from tests.router.conftest import bearer, chat, key, settle
from tests.wire import delta, post, until, whole

ANSWER = b'{"model":"x@1","choices":[],"usage":{"prompt_tokens":10,"completion_tokens":5}}'
X, Y = (ModelSpec(name, base="m", adapter=f"{name}@1") for name in "xy")


def having(replica, *adapters, slots=8):
    return replace(replica, adapters=frozenset(adapters), capacity=Capacity(adapter_slots=slots))


async def test_an_adapter_has_its_own_name_price_permission_and_record(rig):
    base = ModelSpec("m", replicas=(rig.b, having(rig.a, "x@1")), price=Price(1, 1, 1))
    await rig.serve(base, replace(X, price=Price(10**6, 10**6, 2 * 10**6)))
    await rig.allow(key("own", models=("x",)), key("other", models=("m",)))
    for _ in range(3):  # Only one of the replicas has loaded it.
        client, call = await rig.send(chat(model="x"), headers=bearer("own"))
        assert (call.engine, call.request.json["model"]) == ("a", "x@1")
        call.send(whole(ANSWER))
        assert (await client.response()).json["model"] == "x"
    assert {(it.model, it.cost_nano) for it in await rig.records(3)} == {("x", 20)}
    assert (await rig.ask(chat(model="x"), headers=bearer("other"))).status == 403
    assert (await rig.ask(chat(), headers=bearer("own"))).status == 403


async def test_the_base_never_answers_for_an_adapter_that_is_not_loaded(rig):
    await rig.serve(ModelSpec("m", replicas=(having(rig.a, "x@0"),)), X)
    assert (await rig.ask(chat(model="x"))).status == 503 and rig.calls.empty()


async def test_a_retry_goes_only_to_a_replica_with_the_adapter(rig):
    await rig.serve(ModelSpec("m", replicas=(having(rig.a, "x@1"), rig.b)), X)
    client, call = await rig.send(chat(model="x"))
    call.leave()
    assert (await client.response()).status == 502 and rig.calls.empty()


async def test_a_fallback_from_an_adapter_to_its_base_asks_for_the_base(rig):
    await rig.serve(ModelSpec("m", replicas=(rig.a,)), replace(X, fallbacks=("m",)))
    _, call = await rig.send(chat(model="x"))
    assert call.request.json["model"] == "served"


async def test_a_prompt_that_one_adapter_has_cached_is_not_expected_in_another(rig):
    await rig.serve(ModelSpec("m", replicas=(having(rig.a, "x@1", "y@1"),)), X, Y)
    for model in "xymx":
        await rig.relay(chat("word " * 2000, model=model), whole(ANSWER))
    assert [bool(it.predicted_cached_tokens) for it in await rig.records(4)] == [False, False, False, True]


@pytest.mark.parametrize("is_unloaded", [False, True])
async def test_a_request_waits_in_the_router_for_an_adapter_slot(rig, is_unloaded):
    base = ModelSpec("m", replicas=(having(rig.b, "x@1", "y@1", slots=1),))
    await rig.serve(base, X, Y, ttft_s=20, tokens_per_s=0)
    _, call, _ = await rig.streaming(model="x")
    waiting = await rig.connect(post(chat(model="y")))
    await until(lambda: rig.admission.waiting)
    assert [(it.in_flight, it.waiting) for it in (await rig.report()).models.values()] == [(0, 0), (1, 0), (0, 1)]
    if is_unloaded:
        await rig.serve(replace(base, replicas=(having(rig.b, "x@1", slots=1),)), X, Y, ttft_s=20, tokens_per_s=0)
        await rig.advance(2)
        assert (await waiting.response()).status == 503
    else:
        call.finish(delta(content="last"))
        await settle()
        assert (await rig.call()).request.json["model"] == "y@1"


async def test_a_model_that_becomes_an_adapter_finishes_its_streams_on_its_own_replica(rig):
    base = ModelSpec("m", replicas=(having(rig.a, "x@1"),))
    await rig.serve(base, ModelSpec("x", replicas=(rig.b,)))
    _, call, response = await rig.streaming(model="x")
    await rig.serve(base, replace(X, replicas=(replace(rig.b, routable=False),)))
    assert (await rig.report()).replicas["b"].in_flight == 1
    assert (await rig.send(chat(model="x")))[1].engine == "a"
    call.finish(delta(content="last"))
    assert b"last" in (await response.read_body()).body


async def test_the_base_never_answers_for_a_model_that_has_just_become_an_adapter(rig):
    base = ModelSpec("m", replicas=(having(rig.a, "x@1"),))
    await rig.serve(base, ModelSpec("x", replicas=(rig.b,)))
    rig.authority.state.models.apply(Snapshot((base, X)), rig.now)  # The worker has not heard yet.
    assert (await rig.ask(chat(model="x"))).status == 503 and rig.calls.empty()
