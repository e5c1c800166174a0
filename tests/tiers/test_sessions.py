"""KV tiers under sessions that return after a pause, simulated in virtual time."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from pool.bench.results import summarize
from pool.bench.simulation import Engine, Simulation
from pool.bench.workload import Load, RequestSpec
from pool.engines.stub.scheduler import Limits, Scheduler, Sequence
from pool.engines.stub.timing import Timing
from pool.sizing.shape import from_name
from router.admission.replica.kv_offload import TieredIndex
from router.admission.replica.prefixes import MAX_BLOCKS
from router.protocol import Capacity, KvTier
from scripts.sessions import Sessions
from tests.admission.conftest import SLA, play

TIMING = Timing(from_name("72b-fp8"))
TIERS = KvTier(40_000, 6e-6), KvTier(1_000_000, 30e-6)


def serve(scheduler, session):
    hashes = [session * 1000 + index for index in range(512)]
    scheduler.add(sequence := Sequence(8193, 1, hashes))
    took_s = 0
    while scheduler.busy:
        took_s += scheduler.step().duration_s
    return sequence.cached_tokens, took_s


@pytest.mark.parametrize(("others", "token_s"), [(0, 0), (2, 6e-6), (6, 36e-6)])
def test_the_stub_loads_a_prefix_from_the_fastest_tier_that_has_it(others, token_s):
    scheduler = Scheduler(TIMING, Limits(10_000, tiers=TIERS))
    for session in range(others + 1):
        assert serve(scheduler, session)[0] == 0
    assert serve(scheduler, 0) == (8192, pytest.approx(0.03 + 8192 * token_s, abs=0.005))


def test_a_sequence_that_is_aborted_while_it_loads_gives_its_blocks_back():
    scheduler = Scheduler(TIMING, Limits(10_000, tiers=TIERS))
    for session in range(3):
        serve(scheduler, session)
    scheduler.add(sequence := Sequence(8193, 1, list(range(512))))
    assert not scheduler.step().advanced and scheduler.busy
    scheduler.abort(sequence)
    assert not scheduler.busy and scheduler.cache.free == scheduler.cache.capacity


def test_the_index_remembers_as_much_as_the_largest_tier():
    index = TieredIndex(Capacity(kv_tokens=100_000, tiers=(KvTier(200_000, 0), KvTier(4_000_000, 0))))
    for start in range(0, 40_000, 100):
        index.add(range(start, start + 100), 128)
    assert len(index.blocks) == 0.85 * 4_000_000 // 128 > MAX_BLOCKS


def test_a_load_too_slow_for_the_sla_is_served_as_flex():
    sim = Simulation([Engine(TIMING, Limits(30_000, tiers=(KvTier(10**6, 110e-6),)))], SLA)
    requests = [RequestSpec(20_480, 10, 30 * turn, (session,) * 40) for turn, session in enumerate([1, 1, 2, 3, 1])]
    _, on_gpu, _, _, loaded = play(sim, requests)
    assert not on_gpu.flex and on_gpu.ttft_s < 0.2
    assert loaded.flex and loaded.cached_tokens > 20_000 and loaded.ttft_s > 2


def test_sessions_that_outgrow_the_gpus_are_served_from_tiers_within_the_sla():
    def summary(tiers, slowdown=1):
        engines = [Engine(TIMING, Limits(60_000, 1024, tiers=tiers)) for _ in range(2)]
        for it in engines:
            slower = tuple(KvTier(tier.tokens, slowdown * tier.token_s) for tier in tiers)
            it.scheduler = Scheduler(TIMING, replace(it.limits, tiers=slower))
        requests = Sessions(60, pause_s=30, first_tokens=2048, last_tokens=10_240, output_tokens=30).requests()
        return summarize("", Simulation(engines, SLA).run(Load(requests, 360)), SLA, 150, 360)

    without, tiered, slower_than_told = summary(()), summary(TIERS), summary(TIERS, 3)
    assert without.promise_kept and tiered.promise_kept and slower_than_told.promise_kept
    assert tiered.cached_share > 0.7 > without.cached_share
    assert tiered.good_tokens_per_s > 1.2 * without.good_tokens_per_s
    assert tiered.refused < without.refused / 2


def test_hits_that_come_from_a_faster_tier_barely_move_a_slow_ones_forecast():
    def forecast_after(took_s):
        index = TieredIndex(Capacity(kv_tokens=100, tiers=(KvTier(10**6, 1e-4),)))
        index.add(range(100), 100)
        load_s, tier = index.load(range(100), 10_000)
        index.note_first_token(SimpleNamespace(load_s=load_s, load_tier=tier, prefill_s=0), took_s * load_s)
        return index.load(range(100), 10_000)[0] / load_s

    assert 0.95 < forecast_after(0.01) < 1 and forecast_after(0.55) < 0.95 and forecast_after(2) > 1.5
