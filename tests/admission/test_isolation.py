"""One request, or one odd engine, does not spoil admission for the others."""

from functools import partial

import pytest
from msgspec.structs import replace

from pool.bench.results import SampleStatus
from pool.bench.simulation import Simulation
from pool.bench.workload import RequestSpec
from router.admission.ticket import Caller, Stage
from tests.admission.conftest import CHAT, SLA, demand, engines, play, run, simulation


class Remote(Simulation):
    """Its engines are `urls` engines with a fixed latency. They never answer a request of `lost_tokens`."""

    def __init__(self, replicas, latency_s=0.0, lost_tokens=None):
        self._latency_s, self._lost_tokens = latency_s, lost_tokens
        super().__init__(replicas, SLA, managed=False, calibrate=False)

    def _send(self, engine, sequence, call):
        if sequence.prompt_tokens == self._lost_tokens:
            self._open -= 1
        else:
            self._at(self.now + self._latency_s, partial(super()._send, engine, sequence, call))


@pytest.mark.parametrize("unstreamed", [0, 1])
@pytest.mark.parametrize("output_tokens", [1, 20, 200])
def test_a_fixed_latency_is_not_taken_for_a_backlog(output_tokens, unstreamed):
    sim = Remote(engines(1, "7b-fp4"), latency_s=0.8)
    summary = run(sim, 15, 40, [RequestSpec(50, output_tokens)], unstreamed)
    assert summary.promise_kept and not summary.refused


@pytest.mark.parametrize("skipped", [0, 1000])
def test_an_engine_with_a_fixed_latency_is_still_not_overloaded(skipped):
    summary = run(Remote(engines(1), latency_s=0.8), 10, 120, CHAT[skipped:])
    assert summary.promise_kept and summary.served > 100


@pytest.mark.parametrize("first_after_s", [0.5, 5, 60])
@pytest.mark.parametrize("stream", [True, False])
def test_a_stream_that_the_engine_lost_does_not_close_its_replica(stream, first_after_s):
    later = [RequestSpec(50, 5, first_after_s + index / 5, stream=stream) for index in range(125)]
    _, *samples = play(Remote(engines(1, "7b-fp4"), lost_tokens=77), [RequestSpec(77, 5), *later])
    assert all(each.is_good(SLA) for each in samples)


def test_a_flex_request_that_the_engine_rejects_is_not_charged():
    sim = simulation()
    admission = sim.admission
    admission.end(admission.submit(demand(10), sim.now), None, sim.now)
    rejected = admission.submit(demand(10, streams=100_000, flex=True, caller=Caller("a")), sim.now)
    assert rejected.work_s > 1000
    admission.end(rejected, None, sim.now + 0.01)
    assert rejected.work_s < 0.1
    assert admission.submit(demand(10, flex=True, caller=Caller("b")), sim.now + 0.01).stage is Stage.PLACED


def test_flex_leaves_a_slot_for_a_standard_request():
    admission = Simulation(engines(1, "7b-fp4", "--max-num-seqs", "10"), SLA).admission
    for _ in range(20):
        admission.submit(demand(10, flex=True), 100)
    assert admission.submit(demand(10), 100).stage is Stage.PLACED


def one_slot_each(count):
    sim = Simulation(engines(count, "72b-fp8", "--max-num-seqs", "1"), SLA)
    return sim, [sim.admission.submit(demand(10), 10) for _ in range(count)]


def test_a_flex_request_that_has_waited_elsewhere_expires_before_younger_requests():
    admission = one_slot_each(1)[0].admission
    younger, older = (admission.submit(demand(10, flex=True), 120, arrived_at) for arrived_at in (120, 10))
    admission.tick(131)
    assert (older.stage, younger.stage) == (Stage.REFUSED, Stage.WAITING)


def test_a_flex_request_does_not_start_on_a_replica_that_drained_after_its_claim():
    sim, running = one_slot_each(2)
    admission = sim.admission
    flex = admission.submit(demand(10, flex=True), 10)
    admission.tick(12)
    claimed = admission.dispatcher.flex.claimed.replica
    admission.configure(SLA, sim.replica_specs(draining=claimed.name))
    admission.end(next(each for each in running if each.replica is claimed), None, 12)
    assert flex.stage is Stage.WAITING


def test_the_refund_for_an_answer_that_ended_early_does_not_erase_later_work():
    admission, caller = simulation(2).admission, Caller("a")
    huge = admission.submit(demand(10, max_tokens=100_000, min_tokens=100_000, streams=8, caller=caller), 10)
    later = admission.submit(demand(5000, caller=caller), 200)
    before = admission._shares.rank(caller)
    admission.end(huge, None, 200)
    assert later.stage is Stage.PLACED and admission._shares.rank(caller) > before / 2


def test_a_refused_request_counts_as_no_more_work_than_an_engine_would_have_done():
    sim = simulation()
    _, usual, huge = (sim.admission.submit(demand(9000, streams=n), sim.now) for n in (1, 1, 100_000))
    sim.admission.refuse_all(sim.now)
    assert usual.work_s < huge.work_s < 8 * usual.work_s


@pytest.mark.parametrize("managed", [True, False])
def test_one_request_with_many_endless_answers_does_not_shut_out_another_key(managed):
    sim = simulation(managed=managed, calibrate=managed)
    hog = demand(10, streams=128, max_tokens=100_000, min_tokens=100_000, shows_first_token=False, caller=Caller("hog"))
    assert sim.admission.submit(hog, sim.now).stage is Stage.PLACED
    modest = [RequestSpec(50, 5, 1 + index, caller=Caller("modest")) for index in range(40)]
    assert all(each.is_good(SLA) for each in play(sim, modest))


def test_a_new_engine_spec_does_not_inherit_the_costs_of_the_old():
    sim = simulation(1, "7b-fp4")
    run(sim, 2, 60, [RequestSpec(tokens, 20) for tokens in (30_000, 500, 8000)])
    (sim._engines["new"],) = engines(1, "72b-fp8")
    old, new = sim.replica_specs()
    new = replace(new, kind="72b")
    for replicas in ([old, new], [new]):
        sim.admission.configure(SLA, replicas)
        sim._run_for(10)
    samples = play(sim, [RequestSpec(30_000, 5, 20 * index) for index in range(8)])
    assert all(each.flex and each.status is SampleStatus.SERVED for each in samples)
