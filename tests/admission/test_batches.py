"""A batch uses only what live traffic leaves, gives way at once, and takes turns by key. All is in virtual time."""

import random
from dataclasses import replace

import pytest

from pool.bench import workload
from pool.bench.agents import AgentRun, RunState, Turn
from pool.bench.results import SampleStatus, summarize
from pool.bench.simulation import Simulation
from pool.bench.virtual_time import SharedGpu, Timeline
from pool.bench.workload import Load, RequestSpec
from router.admission.controller import Admission
from router.admission.ticket import Caller, Result, Stage
from router.protocol import Capacity, ReplicaSpec, Sla
from tests.accounts import assert_settled
from tests.admission.conftest import CHAT, SLA, demand, engines, simulation

SHORT = [RequestSpec(1000, 30)]


def batch(seconds, shapes=CHAT, **fields):
    return Load(workload.looped([replace(each, **fields) for each in shapes]), seconds, is_batch=True)


def live(rate, seconds, shapes=CHAT[1000:], after=0):
    return Load((it for it in workload.poisson(shapes, rate, random.Random(1)) if it.at > after), seconds)


def served(samples):
    return [each for each in samples if each.status is SampleStatus.SERVED]


def work(samples, start, end):
    return sum(each.prompt_tokens + each.output_tokens for each in served(samples) if start <= each.ended_at < end)


def assert_settles(sim):
    until = sim.now + 1  # the router's own probes may outlast the load
    sim._timeline.run_while(lambda: sim.admission._open_tickets and sim.now < until)
    assert_settled(sim.admission)


def admission_with(capacity, sla=SLA, adapters=frozenset()):
    admission = Admission()
    admission.configure(sla, [ReplicaSpec("0", "", "", "", capacity=capacity, adapters=adapters)])
    return admission


def line(tokens=10, **fields):
    return demand(tokens, is_batch=True, flex=True, shows_first_token=False, max_tokens=10, **fields)


def share_of_work(model, replicas, capacity, seconds):
    """Returns the pool's work at 0.3 times capacity against a batch's alone, and checks on the live traffic."""

    def pool(count):
        return Simulation(engines(count, model, "--max-num-batched-tokens", "1024"), SLA)

    rate, window, sim = 0.3 * capacity * replicas, (seconds / 2, seconds), pool(replicas)
    samples, lines = sim.run_together([live(rate, seconds), batch(seconds)])
    ours, alone = (summarize("", it, SLA, 0, seconds) for it in (samples, pool(replicas).run(live(rate, seconds))))
    assert ours.promise_kept and ours.good_tokens_per_s >= 0.97 * alone.good_tokens_per_s
    assert_settles(sim)
    return work(samples + lines, *window) / replicas / work(pool(1).run(batch(seconds)), *window)


def test_live_traffic_keeps_its_goodput_and_the_pool_four_fifths_of_its_work():
    assert share_of_work("7b-fp4", 1, 30.6, 16) >= 0.8


def test_live_traffic_is_packed_where_the_pace_leaves_a_batch_little():
    # Spread evenly, it would leave under half. A short run is too noisy to show 0.8, which the study checks.
    assert share_of_work("72b-fp8", 4, 0.74, 120) >= 0.7


def test_a_burst_takes_back_replicas_that_are_full_of_lines():
    sim = simulation(2)
    samples, lines = sim.run_together([live(1.5, 45, after=25), batch(45)])
    assert all(each.is_good(SLA) for each in samples) and len(served(lines)) < len(lines)
    assert_settles(sim)


def test_a_long_line_is_cut_off_for_a_live_request():
    sim = Simulation(engines(1, "72b-fp8", "--max-num-batched-tokens", "1024"), SLA)
    (sample,), lines = sim.run_together([Load(iter([RequestSpec(4000, 50, 1)]), 2), batch(2, [RequestSpec(50_000, 2)])])
    assert sample.is_good(SLA) and lines[0].status is SampleStatus.REFUSED


def test_long_lines_build_up_no_backlog_that_admission_cannot_see():
    sim = Simulation(engines(1, "72b-fp8", "--max-num-batched-tokens", "1024"), SLA)
    samples, _ = sim.run_together([live(0.05, 1000, SHORT), batch(1000, [RequestSpec(30_000, 20)])])
    assert all(each.is_good(SLA) for each in samples)


def test_a_long_live_prompt_is_sliced_beside_a_batch():
    sim = Simulation(engines(1, "72b-fp8", "--max-num-batched-tokens", "1024"), SLA)
    long = RequestSpec(30_000, 10, 5, parts=(1,) * 59)
    (sample,), _ = sim.run_together([Load(iter([long]), 6), batch(15, SHORT)])
    assert sample.ttft_s < 7
    assert_settles(sim)


def test_keys_take_turns_by_weight_and_use_up_no_live_share():
    sim, heavy, light = simulation(), Caller("heavy", 3), Caller("light")
    lines = sim.run_together([batch(40, SHORT, caller=heavy), batch(40, [RequestSpec(2000, 60)], caller=light)])
    assert work(lines[0], 0, 40) / work(lines[1], 0, 40) == pytest.approx(3, rel=0.15)
    assert sim.admission._shares.rank(heavy) == 0 and not sim.admission.profile.stats.single_lengths.answers


def test_keys_take_turns_for_a_single_adapter_slot():
    flags = "--enable-lora", "--max-loras", "1"
    sim = Simulation(engines(1, "72b-fp8", *flags, adapters=frozenset("ab")), SLA)
    lines = sim.run_together([batch(30, SHORT, caller=Caller(name), adapter=name) for name in "ab"])
    assert work(lines[0], 0, 30) == pytest.approx(work(lines[1], 0, 30), rel=0.2)


def test_lines_that_share_a_prefix_tend_to_share_a_replica():
    shapes = [RequestSpec(2100, 10, parts=(index // 8,) * 4) for index in range(400)]
    lines = served(simulation(3).run(batch(5, shapes)))
    assert sum(each.cached_tokens > 0 for each in lines) > 0.8 * len(lines)


def test_a_paused_conversation_keeps_its_cached_context():
    sim = Simulation(engines(1, "72b-fp8", "--gpu-memory-utilization", "0.6"), SLA)
    run = AgentRun(1, 0, [Turn(25, 20_000 + 500 * turn, 500, 20) for turn in range(3)])
    (lines,) = sim.run_agents([run], [batch(60, SHORT)])
    assert run.state is RunState.FINISHED and all(each.is_good(SLA) for each in run.samples[1:])
    assert work(lines, 10, 60) > 20_000


def test_a_batch_gives_way_to_another_model_on_its_gpu():
    def goodput(has_batch):
        timeline = Timeline()
        gpu = SharedGpu("gpu", timeline)
        ours, other = (Simulation(engines(1, "7b-fp4", gpu=gpu), SLA, timeline=timeline) for _ in range(2))
        loads = {ours: live(50, 8, SHORT, after=2), other: batch(8 * has_batch, SHORT)}
        return summarize("", Simulation.run_side_by_side(loads)[0], SLA, 0, 8).good_requests_per_s

    assert goodput(True) >= 0.97 * goodput(False)


@pytest.mark.parametrize("sla", [SLA, Sla(enforce=False)])
def test_the_youngest_lines_give_up_their_slots_and_late_news_of_them_is_harmless(sla):
    admission, stages = admission_with(Capacity(10), sla), []
    lines = [admission.submit(line(), 0, on_change=lambda it: stages.append(it.stage)) for _ in range(12)]
    assert stages == [Stage.PLACED] * 9
    wide = admission.submit(demand(10, streams=3, max_tokens=10), 0)
    assert wide.stage is Stage.PLACED and [it.stage for it in lines[6:9]] == [Stage.PLACED, *[Stage.REFUSED] * 2]
    assert lines[8].flex and lines[8].flight is None and lines[8].refusal.retry_after_s == 1
    admission.first_token(lines[8], lambda: 1, 0)
    for ticket in (*reversed(lines), wide):
        admission.end(ticket, Result(10, 10), 1)
    assert_settled(admission)


@pytest.mark.parametrize(
    ("capacity", "own", "wanted"),
    [
        (Capacity(kv_tokens=5000), line(4000), demand(2000, max_tokens=10)),
        (Capacity(adapter_slots=1), line(adapter="a"), demand(10, adapter="b")),
    ],
)
def test_an_adopted_line_gives_up_its_kv_cache_and_its_adapter_slot(capacity, own, wanted):
    admission, stages = admission_with(capacity, adapters=frozenset("ab")), []
    adopted = admission.adopt(own, "0", True, 0, 0, lambda it: stages.append(it.stage))
    ticket = admission.submit(wanted, 0)
    assert ticket.stage is Stage.PLACED and stages == [Stage.REFUSED]
    for each in (adopted, ticket):
        admission.end(each, None, 1)
    assert_settled(admission)


@pytest.mark.parametrize("streams", [0, 1])
@pytest.mark.parametrize("sla", [SLA, Sla(enforce=False)])
def test_lines_follow_each_other_at_once_on_an_unknown_engine_and_do_not_flood_it(sla, streams):
    admission = admission_with(Capacity(), sla)
    lines = [admission.submit(line(streams=streams), 0) for _ in range(500)]
    assert 1 < admission.fleet.replicas[0].in_flight <= 128 and not admission.waiting
    for ticket in lines:
        assert ticket.stage is Stage.PLACED
        admission.end(ticket, Result(10, 10), 0)
    assert_settled(admission)


def test_a_drain_waits_for_live_requests_and_for_no_line():
    admission = admission_with(Capacity(10))
    tickets = [admission.submit(it, 0) for it in (line(), demand(10, max_tokens=10))]
    admission.configure(SLA, [ReplicaSpec("0", "", "", "", routable=False, capacity=Capacity(10))])
    assert admission.fleet.replicas[0].in_flight == 2
    admission.tick(0.01)
    assert [it.stage for it in tickets] == [Stage.REFUSED, Stage.PLACED] and admission.fleet.replicas[0].in_flight == 1


def test_a_line_that_waits_too_long_is_refused_and_begins_no_conversation():
    admission = admission_with(Capacity(1))
    running, waiting = (admission.submit(line(history=[1], conversation_id="id"), 0) for _ in range(2))
    admission.tick(SLA.flex_wait_s)
    assert running.turn is None and waiting.refusal.retry_after_s == 1


def test_a_preempted_line_is_not_charged_for_the_work_that_it_never_did():
    admission = admission_with(Capacity(streams=1))
    ticket = admission.submit(line(caller=Caller("a")), 0)
    expected_s = ticket.work_s
    assert (admission.submit(demand(10), 0).stage, ticket.stage) == (Stage.PLACED, Stage.REFUSED)
    admission.end(ticket, None, 0)
    assert ticket.work_s < expected_s
