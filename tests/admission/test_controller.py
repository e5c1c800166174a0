"""Single admission decisions, and what admission learns from them."""

import contextlib
import random

import pytest

from pool.bench.workload import RequestSpec
from router.admission import probes
from router.admission.controller import Admission
from router.admission.estimate.text import Text
from router.admission.estimate.tokens import TokenCounter
from router.admission.queues.retry_after import RetrySlots
from router.admission.replica import prefixes
from router.admission.ticket import Caller, Demand, Result, Stage
from router.protocol import Capacity, ReplicaSpec, Sla
from tests.accounts import assert_settled
from tests.admission.conftest import demand, run, simulation


@pytest.fixture(scope="module")
def learned():
    sim = simulation()
    run(sim, 1, 100)
    return sim.admission.profile.save()


def specs(names, **fields):
    return [ReplicaSpec(name, name, "", "", **fields) for name in names]


def admission_of(names, learned=None, context_length=None, **sla):
    admission = Admission(learned and {"": learned})
    admission.configure(Sla(**sla), specs(names), context_length)
    return admission


def placed(admission, asked, count=100, now=0):
    return [ticket for _ in range(count) if (ticket := admission.submit(asked, now)).replica]


@pytest.mark.parametrize(("model", "tokens"), [("72b-fp8", 12_700), ("7b-fp4", 69_900)])
def test_costs_are_learned_and_outlive_the_router(model, tokens):
    sim = simulation(1, model)
    run(sim, 0.2, 200, [RequestSpec(tokens // share, 30) for share in (1, 50, 3, 10)])
    restarted = admission_of("a", sim.admission.profile.save())
    assert 0.7 * tokens < restarted.profile.longest_prompt() < tokens


def test_the_routers_own_lag_brings_a_requests_deadline_forward(learned):
    quick, slow = (admission_of("a", learned).submit(demand(100, lag_s=lag_s), 0).terms for lag_s in (0, 1))
    assert quick.start_by - slow.start_by == pytest.approx(1, abs=0.1)


def test_a_new_replica_takes_nothing_until_its_probes_have_ended():
    admission = Admission()
    admission.configure(Sla(), specs("a", is_vllm=True, calibrate=True))
    for now in range(20):
        for replica, probe in admission.tick(now):
            assert not admission.fleet.routable
            admission.end(admission.start_probe(replica, probe, demand(probe.prompt_tokens), now, list), None, now)
    assert admission.fleet.routable


def test_an_idle_replica_takes_any_standard_request_and_load_never_makes_one_flex(learned):
    admission = admission_of("a", learned)
    first, second = (admission.submit(demand(9000, streams=600), 0) for _ in range(2))
    assert (first.stage, first.flex, second.stage, second.flex) == (Stage.PLACED, False, Stage.WAITING, False)
    admission.tick(2)
    assert second.stage is Stage.REFUSED and second.refusal.retry_after_s >= 1


def test_overload_refuses_a_new_request_but_not_one_that_an_engine_lost(learned):
    admission = admission_of("a", learned)
    placed(admission, demand(9000, streams=600), count=2)
    now = 100  # The second request has been queued since 0, so this is overload.
    new, retry = admission.submit(demand(2000), now), admission.submit(demand(2000, is_retry=True), now, now - 3)
    admission.tick(now + 0.1)
    assert (new.stage, retry.stage) == (Stage.WAITING, Stage.WAITING)
    admission.tick(now + 0.4)
    assert (new.stage, retry.stage) == (Stage.REFUSED, Stage.WAITING)


def test_a_long_prompt_is_flex_or_refused_as_configured(learned):
    assert admission_of("a", learned).submit(demand(14_000), 0).flex
    strict = admission_of("a", learned, refuse_long_prompts=True)
    assert strict.submit(demand(14_000), 0).stage is Stage.TOO_LONG
    assert strict.submit(demand(14_000, flex=True), 0).replica


def test_a_prompt_that_the_engine_will_reject_holds_nobody_up(learned):
    admission = admission_of("a", learned, context_length=8192)
    assert (
        len(placed(admission, demand(3_000_000, max_tokens=10), count=1) + placed(admission, demand(10), count=1)) == 2
    )


def test_each_answer_of_a_larger_n_counts(learned):
    one, eight = (len(placed(admission_of("a", learned), demand(10, streams=n, max_tokens=900))) for n in (1, 8))
    assert 1 < eight < one / 2


def test_embedding_batches_are_charged_by_their_tokens(learned):
    batch = Demand(Text(inputs=64, letters=6400, spaces=1600), streams=0)
    assert 2 <= len(placed(admission_of("a", learned), batch)) <= 6


def stall(admission, now, **fields):
    """Runs a lone request whose first token takes 10 s."""
    ticket = admission.submit(demand(500, **fields), now)
    for tick in range(100):
        admission.tick(now + tick / 10)
    admission.first_token(ticket, lambda: 1, now + 10)
    admission.end(ticket, Result(500, 1), now + 10)
    admission.tick(now + 11)


@pytest.mark.parametrize(
    ("schemas", "blamed"), [((1, 2), False), ((None,), False), ((None, None), True), ((1, 1, 1), True)]
)
def test_neither_a_compile_nor_one_hiccup_says_anything_of_the_replica(learned, schemas, blamed):
    admission = admission_of("a", learned)
    for index, schema in enumerate(schemas):
        stall(admission, 20 * index, schema=schema)
    assert (admission.profile.longest_prompt() < 8000) is blamed
    assert admission.submit(demand(500), 100).replica  # even a slow replica is used if it is idle and the only one


def test_refusals_of_long_prompts_are_checked_by_a_probe(learned):
    admission = admission_of("a", learned, refuse_long_prompts=True)
    assert admission.tick(0) == []
    admission.end(admission.submit(demand(30_000), 1), None, 1)
    assert [probe for _, probe in admission.tick(1) + admission.tick(2)] == [probes.LIMIT_CHECK]


def test_a_slow_replica_that_cannot_be_probed_is_tried_again(learned):
    admission = admission_of("a", learned)
    for now in (0, 20):
        stall(admission, now)
    admission.configure(Sla(), specs("ab"))
    ((replica, probe),) = admission.tick(40)
    admission.end(admission.start_probe(replica, probe, demand(64), 40, list), None, 40)
    assert replica.name == "a" and replica.is_healthy


def test_a_first_token_that_was_overtaken_is_no_backlog(learned):
    admission = admission_of("a", learned)
    _, later = (admission.submit(demand(100), 0) for _ in range(2))
    admission.first_token(later, lambda: 1, 0.1)
    admission.end(later, Result(100, 1), 0.1)
    for tick in range(2, 30):
        admission.tick(tick / 10)
    assert admission.submit(demand(1000), 3).replica


def test_a_stream_that_a_tool_parser_holds_back_does_not_close_its_replica(learned):
    admission = admission_of("a", learned)
    admission.first_token(admission.submit(demand(100), 0), lambda: 1, 0.05)
    for tick in range(1, 100):
        admission.tick(tick / 10)
    assert admission.submit(demand(1000), 10).replica


def test_a_prefix_is_forgotten_with_its_replica_or_if_it_was_never_computed(learned):
    admission, asked = admission_of("ab", learned), demand(4000, blocks=range(31))

    def cached(completes):
        ticket = admission.submit(asked, 0)
        admission.end(ticket, Result(4000, 1) if completes else None, 0)
        return ticket.flight.cached

    assert [cached(False), cached(True)] == [0, 0] and cached(True) > 3800
    admission.configure(Sla(), specs("cd"))
    assert cached(True) == 0


def test_hits_that_the_engine_denies_are_no_longer_counted_on(learned):
    admission = admission_of("a", learned)
    for now in range(60):
        admission.end(ticket := admission.submit(demand(4000, blocks=range(31)), now), Result(4000, 1, 0), now + 0.6)
    assert ticket.flight.cached < 400


def test_the_prefix_index_is_bounded_in_tokens_and_in_blocks():
    small, huge = prefixes.PrefixIndex(10_000), prefixes.PrefixIndex(10**9)
    for start in range(0, 50_000, 50):
        for index in (small, huge):
            index.add(range(start, start + 50), tokens_each=100)
    assert (len(small.blocks), len(huge.blocks)) == (85, prefixes.MAX_BLOCKS)
    assert small.match(range(49_900, 49_950)) == 35  # the older prefix has lost its end


def test_tokens_are_learned_for_each_script_and_for_images():
    counter, rng = TokenCounter(), random.Random(0)
    for _ in range(60):
        text = Text(1, *(rng.choice((0, 0, rng.randint(1, 4000))) for _ in range(5)), media=rng.choice((0, 1, 3)))
        counter.observe(
            text, round(20 + 0.25 * text.letters + text.symbols + 2.2 * text.ideographic + 256 * text.media)
        )
        counter.regression.fit()
    assert counter.estimate(Text(ideographic=1000)) == pytest.approx(2220, rel=0.1)
    assert counter.estimate(Text(letters=4000, media=4)) == pytest.approx(2044, rel=0.1)


def test_retry_slots_spread_a_burst_and_stay_within_what_sdks_obey():
    slots = RetrySlots()
    waits = [slots.book(None, 2, 0, now=0) for _ in range(60)]
    assert waits[:30] == list(range(1, 60, 2))
    assert {int(each) // 10 for each in waits[30:]} == {3, 4, 5}
    assert slots.book(None, 2, 0, now=100) == 1


def test_a_replica_whose_circuit_is_open_is_passed_over_until_its_trial_unless_it_is_the_last():
    admission = admission_of("ab", enforce=False)
    admission.fleet.candidates["a"].breaker.note_failure(0, is_certain=True)
    assert {ticket.replica.name for ticket in placed(admission, demand(10), now=1)} == {"b"}
    assert [admission.submit(demand(10), now=3).replica.name for _ in range(2)] == ["a", "b"]
    admission.fleet.candidates["b"].breaker.note_failure(3, is_certain=True)
    assert admission.submit(demand(10), now=3).replica


@pytest.mark.parametrize("seed", range(40))
def test_whatever_the_order_of_events_every_ticket_is_decided_once_and_all_capacity_is_released(seed, learned):
    rng, now, tickets, seen, decisions = random.Random(seed), 0.0, [], set(), []
    admission = Admission(rng.choice((None, {"": learned})))

    def reconfigure():
        sla = Sla(rng.random() < 0.9, rng.choice((0.2, 2)), rng.choice((0, 30)), rng.random() < 0.2, 5)
        capacity = Capacity(rng.choice((None, 8)), 10**5, step_tokens=rng.choice((None, 1024)))
        replicas = [
            ReplicaSpec(name, "", "", "", None, rng.random() < 0.9, capacity, True, rng.random() < 0.2, kind)
            for name, kind in rng.sample([("a", ""), ("b", ""), ("c", ""), ("d", "x"), ("e", "x")], rng.randint(0, 4))
        ]
        admission.configure(sla, replicas, rng.choice((None, 8192)))
        seen.update(admission.fleet.replicas)

    def on_change(ticket):
        if ticket.stage not in (Stage.WAITING, Stage.SLICING):
            decisions.append(ticket)

    def arrive():
        if admission.fleet.routable:
            size, prefix = rng.choice((1, 300, 3000, 30_000)), 1000 * rng.randrange(4)
            kind = {"streams": rng.choice((0, 1, 1, 4, 20)), "schema": rng.choice((None, None, rng.randrange(9)))}
            kind |= {"shows_first_token": not kind["streams"] or rng.random() < 0.6, "flex": rng.random() < 0.2}
            kind |= {"history": range(prefix + 1, prefix + rng.randrange(6)), "has_tools": rng.random() < 0.5}
            kind |= {"conversation_id": rng.choice((None, "x")), "caller": rng.choice((Caller("a"), Caller("b")))}
            asked = demand(size, blocks=range(prefix, prefix + size // 128), **kind)
            tickets.append(admission.submit(asked, now, on_change=on_change))

    def tick():
        for replica, probe in admission.tick(now):
            tickets.append(admission.start_probe(replica, probe, demand(probe.prompt_tokens), now, list))

    def start():
        with contextlib.suppress(IndexError):
            ticket = rng.choice([it for it in tickets if it.replica and it.demand.shows_first_token])
            at, stalls = now, rng.random() < 0.2
            if ticket.stage is Stage.SLICING:
                admission.finish_slice(ticket, rng.choice((None, Result(30_000, 1, 0))), now)
            elif not ticket.flight.chunks:
                admission.first_token(
                    ticket, lambda: None if stalls and now > at + 1 else 1 + int(35 * (now - at)), now
                )

    def end():
        if tickets:
            ticket = tickets.pop(rng.randrange(len(tickets)))
            has_begun = ticket.stage is Stage.PLACED and (ticket.flight.chunks or not ticket.demand.shows_first_token)
            figures = rng.choice((0, 5, 3000)), rng.choice((0, 1, 500)), rng.choice((None, 0)), rng.choice((None, 0, 9))
            admission.end(ticket, Result(*figures) if has_begun and rng.random() < 0.7 else None, now)

    reconfigure()
    for _ in range(1500):
        now += rng.choice((0, 0, 0.01, 0.1, 1))
        rng.choices((reconfigure, arrive, tick, start, end), (1, 30, 20, 20, 27))[0]()
    for _ in range(2):
        admission.tick(now := now + 10)
    assert not any(ticket.stage is Stage.WAITING for ticket in tickets)  # nobody waits for ever
    while tickets:
        end()
    assert len(decisions) == len(set(decisions)) > 0
    assert_settled(admission, seen)


def test_only_a_recently_evicted_block_may_still_be_cached():
    index = prefixes.PrefixIndex(cache_tokens=100)
    prompts = [[(prompt, block) for block in range(5)] for prompt in range(50)]
    for blocks in prompts:
        index.add(blocks, tokens_each=1)
    doubted = [index.may_hold_more(blocks, index.match(blocks)) for blocks in prompts]
    assert (index.match(prompts[32]), doubted[32], doubted[0], doubted[49]) == (0, True, False, False)


def test_one_prompt_that_is_far_quicker_than_the_prior_corrects_the_forecast():
    admission = admission_of("a")
    first = admission.submit(demand(100_000), 0)
    assert first.flex and first.flight.prefill_s > 10
    admission.first_token(first, lambda: 1, 0.01)
    admission.end(first, Result(100_000, 1), 0.01)
    admission.tick(0.1)
    second = admission.submit(demand(100_000), 0.1)
    assert not second.flex and second.flight.prefill_s < 1


def test_one_unforeseen_cache_hit_does_not_erase_known_costs(learned):
    admission = admission_of("a", learned)
    before_s, ticket = admission.profile.costs.prompt_s(8000), admission.submit(demand(20_000), 0)
    admission.first_token(ticket, lambda: 1, 0.06)
    admission.end(ticket, Result(20_000, 1, cached_tokens=19_984), 0.06)
    for now in (0.1, 0.5, 1):
        admission.tick(now)
    assert admission.profile.costs.prompt_s(8000) == pytest.approx(before_s, rel=0.05)


def test_an_answer_of_few_tokens_slows_the_others_only_while_it_lasts(learned):
    def is_placed(max_tokens):
        admission = admission_of("a", learned)
        for now in range(100):
            if not (ticket := admission.submit(demand(100, max_tokens=4000), now / 1000)).replica:
                admission.end(ticket, None, now / 1000)
                return bool(admission.submit(demand(100, max_tokens=max_tokens), now / 1000).replica)
            admission.first_token(ticket, lambda: 1, now / 1000)
        raise AssertionError("the replica never filled")

    assert is_placed(2) and not is_placed(4000)


def test_the_overrun_of_an_unstreamed_long_prefill_is_learned(learned):
    admission = admission_of("a", learned)
    ticket = admission.submit(demand(60_000, shows_first_token=False), 0)
    likely_s = admission.profile.costs.prompt_s(ticket.tokens)
    admission.end(ticket, Result(60_000, 1, ttft_s=2 * ticket.flight.prefill_s), 60)
    admission.profile.fit()
    assert admission.profile.costs.prompt_s(ticket.tokens) > 1.3 * likely_s


def test_a_burst_of_late_first_tokens_is_not_taken_for_a_lasting_latency(learned):
    stats = admission_of("a", learned).profile.stats
    for _ in range(200):
        stats.note_first_token(forecast_s=0.5, took_s=2, target_s=2)
    stats.note_first_token(forecast_s=1.05, took_s=0.05, target_s=2)
    assert stats.latency_s < 0.2
