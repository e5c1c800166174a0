"""Fair sharing between keys that contend for a model. scripts/study checks the same on real traces."""

import heapq
import random

import pytest

from pool.bench import workload
from pool.bench.results import SampleStatus, summarize
from pool.bench.workload import Load, RequestSpec
from router.admission.fair_share import FairShares
from router.admission.ticket import Caller
from tests.accounts import assert_settled
from tests.admission.conftest import SLA, demand, simulation

CAPACITY = 2.4  # the requests a second that two replicas serve, at the default request size
SECONDS = 150


def contest(*senders):
    """Runs (caller, multiple of capacity, request overrides) senders together, and returns each sender's samples."""
    streams = [
        workload.poisson(
            [RequestSpec(**{"prompt_tokens": 1000, "output_tokens": 150} | request, caller=caller)],
            load * CAPACITY,
            random.Random(caller.name),
        )
        for caller, load, request in senders
    ]
    samples = (sim := simulation(2)).run(Load(heapq.merge(*streams, key=lambda request: request.at), SECONDS))
    assert_settled(sim.admission)
    return [[each for each in samples if each.request.caller == caller] for caller, *_ in senders]


def served(samples):
    return sum(each.status is SampleStatus.SERVED and 30 < each.ended_at < SECONDS for each in samples)


def test_a_key_under_its_share_is_served_during_a_flood_which_gets_the_rest():
    both = contest((Caller("flood"), 10, {}), (Caller("modest"), 0.2, {}))
    flood, small = (summarize("", each, SLA, 0, SECONDS) for each in both)
    assert small.refused <= 0.02 * small.sent and flood.promise_kept and small.promise_kept
    assert sum(map(served, both)) > 0.85 * served(*contest((Caller("flood"), 10, {})))


@pytest.mark.parametrize("flex", [False, True])
def test_floods_share_by_weight_however_hard_they_push(flex):
    heavy, light = contest((Caller("heavy", 3), 3, {"flex": flex}), (Caller("light"), 8, {"flex": flex}))
    assert 2.7 <= served(heavy) / served(light) <= 3.3


def test_shares_are_of_work_and_not_of_requests():
    large, small = contest((Caller("large"), 3, {}), (Caller("small"), 20, {"prompt_tokens": 250, "output_tokens": 38}))
    assert 3 <= served(small) / served(large) <= 5


def test_old_work_fades_without_bound_on_the_numbers():
    shares = FairShares()
    for second in range(0, 100_000, 10):
        caller = Caller("early" if second < 50_000 else "late")
        shares.charge(caller, 1, second)
    assert shares.is_under_share(Caller("early")) and not shares.is_under_share(Caller("late"))


def test_padding_neither_hides_a_prompt_nor_skews_another_keys_estimate():
    sim, padder, other = simulation(), Caller("padder"), Caller("other")
    admission, text = sim.admission, demand(2000).text
    admission.profile.context_length = 32_768
    assert admission.submit(demand(200_000, caller=padder), sim.now).flex
    for _ in range(200):
        admission.profile.tokens.observe(text, 5, padder)
        admission.profile.fit()
    estimate = admission.profile.tokens.estimate
    assert estimate(text, padder) < 20 and 1500 < estimate(text, other) < 2500


def test_one_keys_burst_does_not_lengthen_anothers_retry():
    sim = simulation()
    tickets = [sim.admission.submit(demand(5000, caller=Caller(name)), sim.now) for name in "a" * 80 + "b"]
    sim.admission.refuse_all(sim.now)
    assert tickets[-1].refusal.retry_after_s < 2 < 30 < tickets[-2].refusal.retry_after_s
