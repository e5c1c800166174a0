"""The SLA on a group of GPUs, on a shared GPU and with many adapters. scripts/study runs these for longer."""

import random
from dataclasses import replace

import pytest

from pool.bench import workload
from pool.bench.results import summarize
from pool.bench.simulation import Simulation
from pool.bench.virtual_time import SharedGpu, Timeline
from pool.bench.workload import Load, RequestSpec
from tests.accounts import assert_settled
from tests.admission.conftest import CHAT, SLA, engines, play, run

ADAPTERS = [f"a{rank}" for rank in range(1, 51)]


@pytest.mark.parametrize("rate", [0.4, 15])
def test_a_group_keeps_the_sla(rate):
    sim = Simulation(engines(1, "qwen3-coder-480b-a35b-fp8", "--tensor-parallel-size", "4"), SLA)
    summary = run(sim, rate, 60)
    assert summary.promise_kept and (summary.refused > summary.served if rate > 1 else not summary.refused)


def test_engines_on_one_gpu_take_turns():
    timeline, ended = Timeline(), []
    gpu = SharedGpu("gpu", timeline)
    gpu.run(3, lambda: ended.append(timeline.now))
    timeline.at(1, lambda: gpu.run(1, lambda: ended.append(timeline.now)))
    timeline.run_while(lambda: len(ended) < 2)
    assert ended == [3, 4]


def beside_a_flood(gpu_name):
    """Returns the summaries of a busy chat model, and of two embedders whose floods begin together after 15 s."""
    timeline, rng = Timeline(), random.Random(0)
    gpu, prompts = SharedGpu(gpu_name, timeline), [RequestSpec(8000, 1)]
    loads = {Simulation(engines(1, "8b-fp8", gpu=gpu), SLA, timeline=timeline): workload.poisson(CHAT, 40, rng)}
    for _ in range(2):
        sim = Simulation(engines(1, "3b", gpu=gpu), SLA, generates=False, timeline=timeline)
        loads[sim] = (it for it in workload.poisson(prompts, 30, rng) if it.at > 15)
    samples = Simulation.run_side_by_side({sim: Load(requests, 25) for sim, requests in loads.items()})
    for sim in loads:
        assert_settled(sim.admission)
    return [summarize("", each, SLA, 0, 25) for each in samples]


def test_a_flood_on_a_shared_gpu_breaks_no_sla_because_admission_knows_the_neighbours():
    assert all(summary.promise_kept and summary.served for summary in beside_a_flood("gpu"))
    assert not all(summary.promise_kept for summary in beside_a_flood(""))


def with_adapters(count, rate, seconds, weights, slots=4):
    own = engines(count, "8b-fp8", "--enable-lora", "--max-loras", str(slots), adapters=frozenset(ADAPTERS))
    sim, rng = Simulation(own, SLA), random.Random(0)
    names = ADAPTERS[: len(weights)]
    requests = (replace(it, adapter=rng.choices(names, weights)[0]) for it in workload.poisson(CHAT, rate, rng))
    samples = sim.run(Load(requests, seconds))
    assert_settled(sim.admission)
    assert not any(engine.scheduler.passed_over for engine in own)
    return samples


@pytest.mark.parametrize("rate", [4, 200])
def test_no_request_waits_in_an_engine_for_an_adapter_slot(rate):
    summary = summarize("", with_adapters(2, rate, 15, [rank**-1.2 for rank in range(1, 51)]), SLA, 0, 15)
    assert summary.promise_kept and (summary.refused > 100 if rate > 4 else summary.is_carried)


def test_adapters_that_are_never_idle_do_not_keep_every_slot():
    samples = with_adapters(1, 30, 40, [1, 1, 1], slots=2)
    assert {it.request.adapter for it in samples if it.sent_at > 10 and it.is_good(SLA)} == set(ADAPTERS[:3])


TURN = RequestSpec(200, 5, 0, history=(1,), conversation_id="c", adapter="a2")


@pytest.mark.parametrize(
    ("slotless", "others"),
    [
        ([RequestSpec(200, 50, 2, flex=True, adapter="a2")], ""),
        ([TURN, replace(TURN, at=3, history=(1, 2))], ""),
        ([RequestSpec(200, 50, 2, adapter="a2")], "a1"),
    ],
    ids=["flex", "a later turn", "standard"],
)
def test_one_request_that_lacks_a_slot_keeps_no_other_out(slotless, others):
    sim = Simulation(engines(1, "8b-fp8", "--enable-lora", adapters=frozenset(ADAPTERS)), SLA)
    stream, rest = (
        RequestSpec(200, 4000, 1, adapter="a1"),
        [RequestSpec(100, 50, at, adapter=others) for at in range(4, 14)],
    )
    assert all(it.is_good(SLA) for it in play(sim, [stream, *slotless, *rest]) if it.request in rest)
