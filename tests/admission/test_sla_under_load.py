"""Admission meets the SLA under load. scripts/study checks the same at length, on real traces."""

from dataclasses import replace

import pytest

from pool.bench.results import SampleStatus, summarize
from pool.bench.simulation import Simulation
from pool.bench.workload import RequestSpec
from pool.engines.stub.timing import Timing
from router.protocol import Sla
from tests.accounts import assert_settled
from tests.admission.conftest import CHAT, SLA, demand, engines, play, run, simulation


def test_without_admission_the_same_overload_breaks_the_sla():
    kept, broken = (run(Simulation(engines(2), Sla(enforce=each)), 12, 40) for each in (True, False))
    assert kept.promise_kept and kept.refused
    assert broken.ttft_s.p99 > 2 and broken.on_pace < 0.5 and not broken.refused
    assert kept.good_tokens_per_s > 3 * broken.good_tokens_per_s


@pytest.mark.parametrize("unstreamed", [0, 0.5, 1])
@pytest.mark.parametrize(("model", "rate", "seconds"), [("72b-fp8", 15, 90), ("7b-fp4", 300, 12)])
def test_the_sla_holds_from_a_cold_start_at_ten_times_capacity(model, rate, seconds, unstreamed):
    sim = simulation(2, model, calibrate=False)
    summary = run(sim, rate, seconds, unstreamed=unstreamed)
    assert summary.ttft_s.p99 <= 2 and summary.on_pace >= (0.95 if unstreamed == 1 else 0.99)
    assert summary.served > rate * seconds / 10


def test_a_burst_is_not_let_in_on_the_first_rough_costs():
    sims = (simulation(1, "7b-fp4", calibrate=False, seed=seed) for seed in range(8))
    assert max(run(sim, 300, 3, CHAT[200 * index :]).ttft_s.p99 for index, sim in enumerate(sims)) <= 2


def test_a_replica_that_only_seems_far_faster_than_the_others_is_not_flooded():
    sim = simulation(3, "7b-fp4")
    admission, candidate = sim.admission, sim.admission.fleet.candidates["0"]
    candidate.replica.meter.slowdown = candidate.slowdown = 0.2
    tickets = [admission.submit(demand(4000), sim.now) for _ in range(200)]
    taken = sum(ticket.replica is candidate.replica for ticket in tickets)
    assert 1 < taken < SLA.ttft_s / admission.profile.costs.prompt_s(4000)


@pytest.mark.parametrize("unstreamed", [0, 1])
def test_a_cold_learner_at_light_load_does_not_lock_itself_out(unstreamed):
    assert run(simulation(2, managed=False, calibrate=False), 0.45, 300, unstreamed=unstreamed).refused == 0


def test_a_replica_that_turns_slow_is_left_alone_and_used_again_once_it_recovers():
    replicas = engines(3)
    replicas[0].slowdown = lambda now: 2 if 60 < now < 160 else 1
    sim = Simulation(replicas, SLA)
    slowdown = []
    for at in (150, 290):
        sim._at(sim.now + at, lambda: slowdown.append(sim.admission.fleet.candidates["0"].replica.meter.slowdown))
    summary = run(sim, 3, 300)
    # The streams running when the replica turns slow miss the target.
    assert summary.ttft_s.p99 <= 2 and summary.on_pace >= 0.98
    assert slowdown == pytest.approx([2, 1], rel=0.15)


def test_long_answers_are_budgeted_for_the_context_that_they_will_have():
    summary = run(simulation(calibrate=False), 2.5, 200, [RequestSpec(200, 3600), RequestSpec(200, 4400)])
    assert summary.promise_kept and summary.served > 20


class Jumpy(Timing):
    def step_s(self, work):
        return super().step_s(work) * (1.5 if work.sequences > 12 else 1)


def test_the_sla_holds_on_engines_that_the_cost_model_does_not_describe():
    jumpy = [replace(each, timing=Jumpy(each.timing.shape)) for each in engines(2)]
    speculative = engines(2, slowdown=lambda now: 2, tokens_per_step=(2.1, 2.9))
    for replicas in (jumpy, speculative):
        summary = run(Simulation(replicas, SLA), 5, 600)
        assert summary.promise_kept and summary.served > 1000


def test_the_limit_on_streams_of_someone_elses_engine_is_found():
    sim = Simulation(engines(1, "7b-fp4", "--max-num-seqs", "4"), SLA, managed=False, calibrate=False)
    run(sim, 20, 10, [RequestSpec(200, 300)])
    summary = run(sim, 20, 60, [RequestSpec(200, 300)])
    assert int(sim.admission.fleet.candidates["0"].replica.slots.count) in (4, 5)
    assert summary.promise_kept and summary.served > 150


def test_with_no_tpot_target_the_kv_cache_is_still_not_overfilled():
    (engine,) = replicas = engines(1, "72b-fp8", "--gpu-memory-utilization", "0.52")
    summary = run(Simulation(replicas, Sla(tokens_per_s=0)), 3, 100, [RequestSpec(2000, 1000)])
    assert summary.promise_kept and summary.refused and engine.scheduler.preemptions == 0


@pytest.mark.parametrize("calibrate", [True, False])
def test_a_tpot_target_that_one_stream_cannot_reach_is_dropped(calibrate):
    sim = Simulation(engines(1, slowdown=lambda now: 3), SLA, calibrate=calibrate)
    summary = run(sim, 0.5, 100, [RequestSpec(200, 100)])
    assert sim.admission.profile.tpot_unreachable and summary.refused <= 1 and summary.ttft_s.p99 <= 2
    assert not simulation().admission.profile.tpot_unreachable


def test_a_long_prompt_is_served_as_flex_while_the_others_meet_the_sla():
    standard = [replace(request, at=2.5 * index) for index, request in enumerate(CHAT[:120])]
    sim = simulation()
    samples = play(sim, [*standard, RequestSpec(30_000, 100, at=50), RequestSpec(30_000, 100, at=200)])
    long = [each for each in samples if each.request.prompt_tokens == 30_000]
    assert [(each.status, each.flex, each.ttft_s < 60) for each in long] == [(SampleStatus.SERVED, True, True)] * 2
    summary = summarize("", samples, SLA, 0, 300)
    assert summary.promise_kept and summary.flex == 2 and summary.refused <= 18
    assert_settled(sim.admission)


@pytest.mark.parametrize("tokens", [1000, 30_000])
def test_a_flood_of_flex_gets_a_share_and_leaves_the_standard_tier_its_own(tokens):
    standard = [replace(request, at=2.5 * index) for index, request in enumerate(CHAT[:200])]
    flood = [RequestSpec(tokens, 200, at=index / 2, flex=True) for index in range(1000)]
    summary = summarize("", play(simulation(), standard + flood), SLA, 0, 500)
    assert summary.promise_kept and summary.served - summary.flex >= 0.75 * len(standard) and summary.flex >= 5


def test_flex_alone_has_all_the_time_and_is_refused_only_after_its_wait():
    samples = play(simulation(), [RequestSpec(2000, 50, flex=True)] * 600)
    served, refused = (
        [each for each in samples if each.status is status] for status in (SampleStatus.SERVED, SampleStatus.REFUSED)
    )
    assert len(served) * 0.28 > 0.8 * 120  # each prefill takes 0.28 s
    assert refused and all(120 <= each.ended_at < 121 for each in refused)


def test_conversations_return_to_their_replicas_and_outgrow_the_limit_on_uncached_tokens():
    turns = [
        RequestSpec(
            4096 * (turn + 1),
            20,
            10 * turn + 1.3 * user,
            tuple((user, part).__hash__() for part in range(8 * turn + 8)),
        )
        for user in range(6)
        for turn in range(6)
    ]
    samples = play(simulation(3), turns)
    assert all(each.is_good(SLA) for each in samples)
    assert all(each.prompt_tokens - each.cached_tokens == 4096 for each in samples)


def test_a_popular_prefix_spreads_and_is_computed_once_on_each_replica():
    samples = play(simulation(4), [RequestSpec(2200, 100, index / 10, (1, 2, 3, 4)) for index in range(200)])
    assert all(each.is_good(SLA) for each in samples)
    assert sum(each.cached_tokens == 0 for each in samples) == 4


def test_a_burst_that_shares_its_prompt_is_charged_for_it_once():
    sim = simulation()
    play(sim, [RequestSpec(50, 30, at) for at in range(20)])  # teaches admission that answers are short
    assert all(each.is_good(SLA) for each in play(sim, [RequestSpec(2048, 30, parts=(1, 2, 3, 4))] * 50))
