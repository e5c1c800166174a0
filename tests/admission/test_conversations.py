"""Admission by conversation. scripts/study checks the same at length, on recorded sessions."""

import heapq
import random
from collections import Counter
from dataclasses import replace

import pytest

from pool.bench import agents, workload
from pool.bench.agents import AgentRun, RunState, Turn
from pool.bench.results import SampleStatus, summarize
from pool.bench.simulation import Simulation
from pool.bench.workload import Load, RequestSpec
from router.admission import tuning
from router.admission.conversations import tracker
from router.admission.estimate.habits import Habit
from router.admission.replica.holds import Outlook
from router.admission.ticket import Caller, Lane, Result, Stage
from router.protocol import KvTier
from tests.accounts import assert_settled
from tests.admission.conftest import CHAT, SLA, demand, engines, simulation

BUDGET = "--max-num-batched-tokens", "1024"
SESSION = [Turn(4, 20_000 + 1500 * number, 1500, 120) for number in range(6)]


def pool_of(count):
    return Simulation(engines(count, "72b-fp8", *BUDGET), SLA)


def later_turns(runs):
    return [sample for run in runs for tries in run.tries[1:] for sample in tries]


def serve(admission, now=0, tokens=100, **fields):
    """Serves a request at once, and returns its ticket."""
    ticket = admission.submit(demand(tokens, **fields), now)
    admission.end(ticket, Result(tokens, 10), now)
    return ticket


@pytest.mark.parametrize("sends_id", [True, False])
def test_overload_is_refused_at_the_first_turn_and_the_runs_that_began_keep_the_sla(sends_id):
    sim = pool_of(1)
    runs = [replace(run, sends_id=sends_id) for run in agents.arrivals([SESSION], 30, 120, random.Random(0))]
    sim.run_agents(runs)
    states, turns = Counter(run.state for run in runs), later_turns(runs)
    assert states[RunState.FINISHED] >= 8 and states[RunState.REFUSED] >= 8 and not states[RunState.DIED]
    assert all(each.status is SampleStatus.SERVED and each.ttft_s <= 2 for each in turns)
    assert sum(each.is_on_pace(SLA) for each in turns) >= 0.95 * len(turns)
    assert_settled(sim.admission)


def test_a_flood_of_single_prompts_neither_kills_nor_delays_a_run():
    sim, run = pool_of(1), AgentRun(1, 0, SESSION)
    flood = (replace(each, at=each.at + 3) for each in workload.poisson(CHAT, 10, random.Random(0)))
    (singles,) = sim.run_agents([run], [Load(flood, 60)])
    assert run.state is RunState.FINISHED and all(each.is_good(SLA) for each in later_turns([run]))
    assert 30 < summarize("", singles, SLA, 0, 60).served < len(singles) / 2


@pytest.mark.parametrize(
    ("second", "number"),
    [
        ({"history": (1, 2, 3)}, 2),
        ({"history": (7,), "conversation_id": "x"}, 2),
        ({"history": (1,)}, 1),  # the same prompt again
        ({"history": (7, 8), "conversation_id": "y"}, 1),
        ({"history": (1, 2, 3), "conversation_id": "x", "caller": Caller("other")}, 1),
    ],
)
def test_a_turn_extends_a_served_prompt_of_its_own_key_or_has_its_id(second, number):
    admission = simulation().admission
    serve(admission, history=(1,), conversation_id="x")
    assert serve(admission, **second).turn.number == number


def test_a_conversation_has_one_protected_start_at_a_time():
    admission = simulation().admission
    serve(admission, history=(1,), conversation_id="x")
    tickets = [admission.submit(demand(100, history=(1, 2 + each), conversation_id="x"), 0) for each in range(3)]
    assert [ticket.terms.lane for ticket in tickets] == [Lane.TURNS, Lane.STANDARD, Lane.STANDARD]


def test_a_fork_with_its_own_id_does_not_take_the_conversation_of_its_parent():
    admission = simulation().admission
    for history in ((1,), (1, 2)):
        serve(admission, history=history, conversation_id="parent")
    fork = admission.submit(demand(100, history=(1, 2, 3), conversation_id="parent/fork"), 0)
    assert (fork.turn.number, serve(admission, history=(1, 2, 4), conversation_id="parent").turn.number) == (1, 3)


def test_a_key_that_sends_a_new_id_with_every_turn_is_recognized_by_its_messages():
    admission = simulation().admission
    turns = [serve(admission, history=range(1, end), conversation_id=str(end)) for end in (2, 3, 4)]
    assert [each.turn.number for each in turns] == [1, 2, 3]


def test_a_turn_that_is_sent_again_after_its_replica_died_stays_standard():
    sim, blocks = pool_of(2), range(1, 101)
    admission = sim.admission
    admission.configure(SLA, sim.replica_specs(draining="1"))
    for turn in range(1, 11):
        serve(admission, 10, 4000 * turn, history=range(turn), blocks=blocks[: 10 * turn])
    admission.configure(SLA, sim.replica_specs(draining="0"))
    again = admission.submit(demand(40_000, history=range(10), blocks=blocks), 10)
    assert (again.terms.lane, again.terms.is_long, again.flex) == (Lane.TURNS, True, False)


def test_a_lasting_shortage_leaves_time_unheld_that_a_brief_peak_overbooks():
    (replica,) = pool_of(1).admission.fleet.replicas
    holds, outlook = replica.holds, Outlook(None, Habit(looks_like_agent=True), 10, 3000, 0)

    def load_when_full(shortage):
        while holds.has_room_for(outlook, shortage):
            holds.put(object(), outlook)
        return holds.load

    assert 0.8 < load_when_full(shortage=1) < 0.95 and load_when_full(shortage=0) > 1.5


def test_runs_that_begin_with_the_same_prompt_are_each_protected():
    admission = simulation().admission
    for _ in range(2):
        serve(admission, history=(1,))
    assert [admission.submit(demand(100, history=(1, 2 + each)), 0).turn.number for each in range(3)] == [2, 2, 1]


def test_a_turn_that_failed_can_be_sent_again_but_a_refused_first_turn_begins_nothing():
    admission = simulation().admission
    serve(admission, history=(1,))
    for history in ((1, 2), (5,)):
        admission.end(admission.submit(demand(100, history=history), 0), None, 0)
    assert [serve(admission, history=history).turn.number for history in ((1, 2), (5, 6))] == [2, 1]


def test_conversations_are_forgotten_in_time_and_single_prompts_do_not_displace_them(monkeypatch):
    monkeypatch.setattr(tracker, "MAX_REMEMBERED", 5)
    admission = simulation().admission
    for history in ((1,), (1, 2), *((each,) for each in range(100, 120))):
        serve(admission, history=history)
    assert [serve(admission, history=history).turn.number for history in ((1, 2, 3), (100, 0))] == [3, 1]
    admission.tick(later := tuning.LIVE_S + 1)
    assert not admission.fleet.replicas[0].holds.outlooks
    assert serve(admission, later, history=(1, 2, 3, 4)).turn.number == 1


def test_nothing_is_held_for_a_caller_who_does_not_come_back():
    def served(with_ids):
        requests = workload.poisson(CHAT, 6, random.Random(0))
        if with_ids:
            requests = (replace(it, history=(at,), conversation_id=str(at)) for at, it in enumerate(requests, 1))
        samples = (sim := pool_of(1)).run(Load(requests, 100))
        assert not sim.admission.fleet.replicas[0].holds.load
        return summarize("", samples, SLA, 20, 100).served

    assert served(with_ids=True) >= 0.95 * served(with_ids=False)


def test_a_key_that_gives_all_its_requests_one_id_gains_nothing():
    def share(conversation_id):
        streams = [
            workload.poisson([RequestSpec(1000, 150, caller=Caller(name), conversation_id=own)], 5, random.Random(name))
            for name, own in (("a", conversation_id), ("b", None))
        ]
        samples = pool_of(1).run(Load(heapq.merge(*streams, key=lambda request: request.at), 150))
        assert summarize("", samples, SLA, 0, 150).promise_kept
        served = Counter(each.request.caller.name for each in samples if each.status is SampleStatus.SERVED)
        return served["a"] / served.total()

    assert share("one") <= share(None) + 0.03


@pytest.mark.parametrize("chained", [False, True])
def test_a_key_gains_nothing_by_putting_served_greetings_before_its_prompts(chained):
    sim, greedy, histories = pool_of(1), Caller("greedy"), [(each,) for each in range(60)]
    sim.run(Load((RequestSpec(10, 1, at / 10, caller=greedy, history=it) for at, it in enumerate(histories)), 7))

    def extending():
        for index, request in enumerate(workload.poisson([RequestSpec(1000, 150)], 4, random.Random(1))):
            history = (*histories[index % 60], 100 + index)
            histories[index % 60] = history if chained else history[:1]
            yield replace(request, caller=greedy, history=history, parts=(index, index))

    plain = workload.poisson([RequestSpec(1000, 150, caller=Caller("plain"))], 4, random.Random(2))
    extended, samples = sim.run_together([Load(extending(), 90), Load(plain, 90)])
    ours, theirs = (summarize("", each, SLA, 40, 90) for each in (extended, samples))
    assert theirs.promise_kept and theirs.served > 0.9 * ours.served


def test_a_small_request_with_the_id_of_a_run_takes_neither_its_hold_nor_its_protection():
    admission = simulation().admission
    (holds,) = (replica.holds for replica in admission.fleet.replicas)
    serve(admission, tokens=5000, history=(1,), conversation_id="x")
    (held,) = holds.outlooks.values()
    assert serve(admission, history=(7,), conversation_id="x").terms.lane is Lane.TURNS
    aside = admission.submit(demand(100, history=(8,), conversation_id="x"), 0)
    assert [outlook.tokens for outlook in holds.outlooks.values()] == [held.tokens]
    assert serve(admission, tokens=5500, history=(1, 2), conversation_id="x").terms.lane is Lane.TURNS
    admission.end(aside, Result(100, 10), 0)
    assert serve(admission, history=(8, 9)).turn.number == 3  # the small request may have been a compacted history


def test_a_compacted_turn_is_protected_while_a_small_request_with_its_id_runs():
    admission = simulation().admission
    serve(admission, tokens=5000, history=(1,), conversation_id="x")
    sizes = 100, 100, 4000
    tickets = [admission.submit(demand(it, history=(7 + at,), conversation_id="x"), 0) for at, it in enumerate(sizes)]
    assert [ticket.terms.lane for ticket in tickets] == [Lane.TURNS, Lane.STANDARD, Lane.TURNS]


def test_a_new_weight_does_not_end_the_conversations_of_a_key():
    admission = simulation().admission
    serve(admission, history=(1,), caller=Caller("a"))
    assert serve(admission, history=(1, 2), caller=Caller("a", 2)).turn.number == 2


def test_the_first_prompt_of_a_key_does_not_size_its_other_conversations():
    def held_after(first_tokens):
        admission = simulation().admission
        admission.end(admission.submit(demand(first_tokens, history=(1,), has_tools=True), 0), None, 0)
        admission.submit(demand(5000, history=(2,), has_tools=True), 0)
        return admission.fleet.replicas[0].holds.load

    assert held_after(200) == held_after(90_000) > 0


def test_an_overdue_turn_with_several_answers_starts_when_its_replica_is_free():
    admission = simulation().admission
    serve(admission, 10, history=(1,))
    busy = admission.submit(demand(9000), 10)
    turn = admission.submit(demand(5000, history=(1, 2), streams=2), 10)
    admission.tick(13)
    assert turn.stage is Stage.WAITING
    admission.end(busy, None, 14)
    assert turn.stage is Stage.PLACED


def test_a_key_of_agents_leaves_a_modest_key_its_own_replica():
    sim = pool_of(2)
    runs = [replace(run, caller=Caller("agents")) for run in agents.arrivals([SESSION], 30, 100, random.Random(0))]
    modest = workload.poisson([RequestSpec(1000, 150, caller=Caller("modest"))], 0.6, random.Random(0))
    (singles,) = sim.run_agents([replace(run, at=run.at + 20) for run in runs], [Load(modest, 150)])
    assert all(each.is_good(SLA) for each in singles)


def test_a_turn_waits_for_a_full_engine_and_is_sent_in_the_end():
    admission = Simulation(engines(1, "72b-fp8", "--max-num-seqs", "1"), SLA).admission
    serve(admission, 10, history=(1,))
    admission.submit(demand(100), 10)
    turn = admission.submit(demand(100, history=(1, 2)), 10)
    admission.tick(129)
    assert turn.stage is Stage.WAITING
    admission.tick(130)
    assert turn.stage is Stage.PLACED and not turn.flex


def test_a_drain_moves_its_conversations_and_their_cold_turns_count_as_misses():
    sim, runs = pool_of(2), [AgentRun(number, number, SESSION) for number in range(4)]
    holds = []

    def drain():
        sim.admission.configure(SLA, sim.replica_specs(draining="0"))
        holds.extend(len(replica.holds.outlooks) for replica in sim.admission.fleet.replicas)

    sim._at(sim.now + 20, drain)
    sim.run_agents(runs)
    assert holds == [0, 4] and all(run.state is RunState.FINISHED for run in runs)
    assert not any(each.flex for each in later_turns(runs))


def test_a_turn_that_loads_slowly_from_a_kv_tier_stays_standard():
    (engine,) = engines(1, "72b-fp8", *BUDGET)
    limits = replace(engine.limits, kv_tokens=40_000, tiers=(KvTier(10**6, 150e-6),))
    sim, run = Simulation([replace(engine, limits=limits)], SLA), AgentRun(1, 0, [SESSION[0], Turn(40, 20_500, 500, 9)])
    others = [RequestSpec(9000, 1, 10 + 3 * each, (each + 1,) * 18) for each in range(6)]
    sim.run_agents([run], [Load(iter(others), 40)])
    (turn,) = later_turns([run])
    assert turn.cached_tokens > 19_000 and turn.ttft_s > 2 and not turn.flex


def test_a_first_turn_is_not_refused_because_only_full_replicas_have_its_prefix():
    sim, large = pool_of(2), [Turn(30, 70_000 + 500 * number, 500, 1000) for number in range(3)]
    sim.run_agents([AgentRun(1, 0, large), newcomer := AgentRun(2, 25, SESSION)])
    assert [each.status for each in newcomer.tries[0]] == [SampleStatus.SERVED]
    assert newcomer.tries[0][0].cached_tokens == 0  # it went to the empty replica


def test_a_turn_gets_the_next_free_slot_before_any_newcomer():
    admission = Simulation(engines(1, "72b-fp8", "--max-num-seqs", "2"), SLA).admission
    serve(admission, 10, history=(1,))
    running, _ = (admission.submit(demand(100), 10) for _ in range(2))
    turn = admission.submit(demand(100, history=(1, 2)), 10)
    admission.end(running, None, 10)
    newcomer = admission.submit(demand(100), 10)
    admission.tick(10.1)
    assert (turn.stage, newcomer.stage) == (Stage.PLACED, Stage.WAITING)


def test_no_more_conversations_begin_than_the_slots_can_carry():
    admission = Simulation(engines(1, "7b-fp4", "--max-num-seqs", "2"), SLA).admission
    tickets = [admission.submit(demand(10, history=(each,), has_tools=True), 10) for each in range(10)]
    assert tickets[-1].refusal.has_no_home and tickets[-1].refusal.retry_after_s > 10
