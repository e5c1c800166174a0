"""A long prompt goes through in slices, and does not block its replica."""

from dataclasses import replace

import pytest

from pool.bench.agents import AgentRun, Turn
from pool.bench.results import SampleStatus
from pool.bench.simulation import Simulation
from pool.bench.workload import Load, RequestSpec
from pool.engines.stub.cache import KvCache
from tests.accounts import assert_settled
from tests.admission.conftest import SLA, demand, engines, play

LONG = RequestSpec(60_000, 20, at=5, parts=(1,) * 118)
SHORT = [RequestSpec(300, 60, at=2 * index) for index in range(40)]


def pool_of_one(**options):
    return Simulation(engines(1, "72b-fp8", "--max-num-batched-tokens", "1024"), SLA, **options)


@pytest.mark.parametrize("stream", [True, False])
def test_short_prompts_keep_the_sla_beside_a_cold_long_prompt(stream):
    samples = play(sim := pool_of_one(), [replace(LONG, stream=stream), *SHORT])
    (long,) = (each for each in samples if each.flex)
    assert long.ttft_s < 60 and long.cached_tokens == 0  # the slices are not billed as cache hits
    assert all(each.is_good(SLA) for each in samples if each is not long)
    assert_settled(sim.admission)


def test_an_engine_that_cannot_be_sliced_is_blocked_by_the_same_prompt():
    samples = play(pool_of_one(managed=False), [LONG, *SHORT])
    assert sum(each.status is SampleStatus.REFUSED for each in samples) >= 5


def test_a_long_turn_starts_within_a_minute_even_under_a_flood():
    run = AgentRun(1, 0, [Turn(0, 13_000, 1224, 10), Turn(10, 73_000, 60_000, 10)])
    flood = (RequestSpec(1000, 150, at=5 + index / 5) for index in range(400))
    pool_of_one().run_agents([run], [Load(flood, 85)])
    ((long,),) = run.tries[1:]
    assert long.status is SampleStatus.SERVED and long.ttft_s < 60


def test_a_request_refused_for_a_long_prompt_that_could_wait_no_longer_is_told_so():
    admission = pool_of_one().admission
    long = admission.submit(demand(60_000, blocks=tuple(range(469))), 10)
    admission.tick(long.terms.last_call_at)
    short = admission.submit(demand(20), long.terms.last_call_at)
    admission.tick(long.terms.last_call_at + SLA.ttft_s)
    assert "so that a flex request that had waited for room could start" in short.refusal.reason


def test_slicing_ends_if_the_engine_does_not_keep_the_work(monkeypatch):
    sim = pool_of_one()
    monkeypatch.setattr(KvCache, "hits", lambda *_: 0)
    samples = play(sim, [replace(LONG, prompt_tokens=20_000), *SHORT[:20]])
    assert [each.status for each in samples if each.flex] == [SampleStatus.SERVED]


def test_a_slice_shows_that_prompts_of_its_size_are_not_long():
    # Before it has timed anything, the router takes this quick model for a large one.
    sim = Simulation(engines(1, "7b-fp4"), SLA, calibrate=False)
    prompts = [RequestSpec(30_000, 1, at=10 * index, parts=(index + 1,) * 58) for index in range(3)]
    samples = play(sim, prompts)
    assert [each.flex for each in samples] == [True, False, False]
    assert all(each.ttft_s < SLA.ttft_s for each in samples)


def test_a_missed_cache_hit_does_not_make_the_engine_look_slow(monkeypatch):
    sim, first = pool_of_one(), RequestSpec(40_000, 1, parts=(1,) * 78)
    play(sim, [first])
    before_s = sim.admission.profile.costs.prefill.likely_s(4000, 4000 * 60_000)
    monkeypatch.setattr(KvCache, "hits", lambda *_: 0)
    play(sim, [RequestSpec(52_000, 1, parts=first.parts + (2,) * 24)])
    assert sim.admission.profile.costs.prefill.likely_s(4000, 4000 * 60_000) < 1.3 * before_s
