import asyncio
import json
import math
import random
from statistics import fmean, quantiles

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from pool.bench import live
from pool.bench.agent_results import summarize_runs
from pool.bench.agents import AgentRun, RunState, Turn
from pool.bench.results import Sample, SampleStatus
from pool.bench.sessions import MEAN_TURN, MEAN_TURNS, Agents
from router.protocol import Sla

FIRST, SHORT, LONG = Turn(0, 100, 60, 5), Turn(0, 130, 30, 5), Turn(0, 5130, 5000, 5)


def test_generated_sessions_resemble_those_that_they_were_fitted_to():
    sessions = Agents().sessions(rng := random.Random(0)) + Agents().sessions(rng) + Agents().sessions(rng)
    later = [turn for session in sessions for turn in session[1:]]
    for values, fitted in [
        ([session[0].prompt_tokens for session in sessions], [16_000, 21_000, 54_000, 90_000, 112_000]),
        ([turn.new_tokens for turn in later], [220, 775, 2000, 5600, 46_000]),
        ([turn.output_tokens for turn in later], [103, 223, 445, 970, 4000]),
        ([turn.pause_s for turn in later], [4, 8, 24, 60, 60]),
    ]:
        assert [quantiles(values, n=100)[rank - 1] for rank in (10, 50, 75, 90, 99)] == pytest.approx(fitted, rel=0.12)
    assert (fmean(map(len, sessions)), fmean(not it.extends for it in later)) == pytest.approx(
        (MEAN_TURNS, 0.015), rel=0.1
    )
    for name in ("pause_s", "prompt_tokens", "new_tokens", "output_tokens"):
        found = fmean(getattr(turn, name) for session in sessions for turn in session)
        assert found == pytest.approx(getattr(MEAN_TURN, name), rel=0.07)


@pytest.mark.parametrize("context_tokens", [2048, 32_768, 131_072])
def test_every_turn_fits_the_context_and_begins_with_the_shared_tokens(context_tokens):
    for run in Agents(context_tokens=context_tokens).runs(10, 600, random.Random(0)):
        assert all(run.shared_tokens < it.prompt_tokens < context_tokens - it.output_tokens - 500 for it in run.turns)


def played(*outcomes):
    """Returns a run whose requests, sent a second apart, had these TTFTs. None is a refusal."""
    run = AgentRun(0, 0, [FIRST, SHORT, LONG])
    for at, ttft_s in enumerate(outcomes):
        status = SampleStatus.SERVED if ttft_s else SampleStatus.REFUSED
        run.after(Sample(run.request(), at, status, ttft_s=ttft_s, ended_at=at + (ttft_s or 0), output_tokens=5))
    return run


def test_a_turn_is_timed_from_its_first_try_and_misses_everything_if_it_was_never_served():
    runs = [played(1, 1, 9), played(1, None, 1.5, 1), played(None, None, None), played(1, None, None, None), played(1)]
    summary = summarize_runs("", runs, 1, Sla())
    assert (summary.offered, summary.finished, summary.refused, summary.died, summary.unfinished) == (5, 2, 1, 1, 1)
    short, long = summary.short_turns, summary.long_turns
    assert (short.count, short.never_served, short.in_time, short.on_pace) == (3, 1, 1 / 3, 2 / 3)
    assert (short.ttft_s.p50, short.ttft_s.p99, long.count, long.in_time) == (2.5, math.inf, 2, 0.5)
    assert [summarize_runs("", [run], 1, Sla()).is_carried for run in runs] == [True, False, False, False, False]


@pytest.fixture
async def server():
    """Yields a target that refuses its second request, hangs on a prompt over 1,000 words, and keeps what it got."""

    async def chat(request):
        body = await request.json()
        target.seen.append((request.headers["x-session-id"], body["messages"]))
        if len(target.seen) == 2:
            return web.Response(status=429, headers={"retry-after": "0.02"})
        if words(body["messages"]) > 1000:
            await asyncio.Event().wait()
        chunk = json.dumps({"choices": [{"delta": {"content": "a"}, "finish_reason": "length"}]}, separators=",:")
        return web.Response(text=f"data: {chunk}\n\ndata: [DONE]\n\n")

    app = web.Application()
    app.router.add_post("/v1/chat/completions", chat)
    async with Server(app) as listening:
        target = live.Target(str(listening.make_url("")), "model")
        target.seen = []
        yield target


def words(messages):
    return sum(len(message["content"].split()) for message in messages)


async def test_a_live_run_resends_its_chat_and_retries_after_the_time_that_it_is_told(server):
    run = AgentRun(0, 0, [FIRST, SHORT, Turn(0, 120, 80, 5, extends=False)], shared_tokens=40)
    await live.run_agents(server, [run], 1, 60, lambda *_: None)
    ids, (first, refused, retried, rewritten) = zip(*server.seen, strict=True)
    assert (run.state, len(set(ids)), run.tries[1][0].retry_after_s) == (RunState.FINISHED, 1, 0.02)
    assert [message["role"] for message in retried] == ["system", "user", "assistant", "user"]
    assert retried == refused and retried[:2] == first and rewritten[0] == first[0] and rewritten[1] != first[1]
    assert list(map(words, (first, retried, rewritten, first[:1]))) == [100, 130, 120, 40]


async def test_live_runs_share_only_their_system_prompt(server):
    runs = [AgentRun(number, 0, [FIRST], shared_tokens=40) for number in range(2)]
    await live.run_agents(server, runs, 1, 60, lambda *_: None)
    (one_id, one), (other_id, other) = server.seen[:2]
    assert one_id != other_id and one[0] == other[0] and one[1] != other[1]


async def test_a_live_run_that_is_cut_off_is_reported_as_unfinished(server):
    run = AgentRun(0, 0, [LONG], shared_tokens=40)
    await live.run_agents(server, [run], 0.1, 0.1, lambda *_: None)
    summary = summarize_runs("", [run], 1, Sla())
    assert (summary.unfinished, summary.first_turns.never_served, summary.is_carried) == (1, 1, False)
