"""Updates a replica's profile from each request's timings."""

from router.admission import tuning
from router.admission.estimate.cost import Work
from router.admission.estimate.statistics import GRACE_S
from router.admission.profile import Profile
from router.admission.replica.flight import Flight
from router.admission.replica.state import ReplicaState
from router.admission.ticket import Result


def from_first_token(replica: ReplicaState, flight: Flight, took_s: float) -> None:
    profile = replica.profile
    if replica.tiers and flight.load_s:
        replica.tiers.note_first_token(flight, took_s)
    if flight.is_delayed:
        return
    if not replica.capacity.streams:  # the pool's own engines are on this host
        _note_overlap(replica, flight, took_s)
    if not flight.may_hit_more:
        profile.stats.note_prompt(flight.tokens - flight.cached, took_s / profile.sla.ttft_s, replica.solo is flight)
    if profile.costs.trusted and not (flight.is_probe or flight.demand.is_batch):
        profile.stats.note_first_token(flight.forecast_at - flight.sent_at, took_s, profile.sla.ttft_s)


def from_running(profile: Profile, solo: Flight, now: float) -> None:
    """Detects an unreachable TPOT target before any answer has ended.

    The evidence is a stream that has its replica to itself and still takes over twice the target per token.
    """
    chunks = solo.chunks and solo.chunks()
    if not profile.stats.solo_token_s and chunks and chunks > 2 and now > solo.first_at + GRACE_S / 2:
        chunk_s = (now - solo.first_at) / chunks
        if chunk_s * profile.sla.tokens_per_s > 2:
            profile.stats.note_token_time(chunk_s, alone=True)


def from_last_slice(replica: ReplicaState, flight: Flight, result: Result, took_s: float) -> None:
    """Learns from the slice that finished a prompt, which the meter does not time.

    A prompt is sliced because it was forecast to be long, so only its slices can show that the forecast was too high.
    """
    if not flight.streams_at_send:
        _from_overrun(replica, flight, result, took_s)
    if flight.is_delayed or result.cached_tokens is None:
        return
    profile, work = replica.profile, flight.demand.prefill_work(result.prompt_tokens, result.cached_tokens)
    profile.stats.note_prompt(result.prompt_tokens - result.cached_tokens, took_s / profile.sla.ttft_s, alone=False)
    if took_s < replica.likely_slowdown * profile.costs.prefill.likely_s(*work):
        _observe_prefill(replica, work, took_s)


def from_result(replica: ReplicaState, flight: Flight, result: Result, now: float) -> None:
    """Learns from a completed request, which its replica has already released."""
    profile, demand = replica.profile, flight.demand
    stats, sla = profile.stats, profile.sla
    if result.prompt_tokens:
        profile.tokens.observe(demand.text, result.prompt_tokens, demand.caller)
    if result.cached_tokens is not None and flight.cached_blocks:
        expected = result.prompt_tokens * flight.cached_blocks / (len(demand.blocks) + 1)
        if expected >= tuning.MIN_CHECKED_HIT:
            stats.note_cache(expected, result.cached_tokens)
    if not demand.streams or not result.completion_tokens:
        return
    tokens = result.completion_tokens / demand.streams
    if not flight.is_probe:
        profile.lengths(demand, flight.is_held).add(tokens)

    first_at = flight.first_at
    if not demand.shows_first_token:
        if not replica.capacity.streams and _note_crowding(replica, flight, result, now):
            return
        _from_unstreamed(replica, flight, tokens, result.ttft_s, now)
        if result.ttft_s is not None:
            first_at = flight.sent_at + result.ttft_s
            from_first_token(replica, flight, result.ttft_s)
            assert flight.sent_mark
            is_crowded_line = demand.is_batch and flight.streams_at_send > 0  # the other lines slowed its prefill
            if (waited_s := flight.sent_mark.uncertain_s) < tuning.WINDOW_S and not is_crowded_line:
                _from_overrun(replica, flight, result, result.ttft_s - waited_s)
        elif flight.is_delayed or tokens < tuning.MIN_ESTIMATED_TOKENS:
            return
    elif not flight.chunks or flight.chunks() is None:  # a slow client limited the stream, so its timing is useless
        return
    if demand.streams > 1 or tokens < tuning.MIN_TIMED_TOKENS:
        return
    if demand.shows_first_token and (steps := replica.decoding.steps - flight.first_step) >= 1:
        stats.note_steps(tokens - 1, steps, stats.lengths(flight.is_held).inexperience)
    token_s, alone = (now - first_at) / (tokens - 1), replica.solo is flight and replica.is_healthy
    if alone:  # leave out the cost of this request's own context, which other requests would not pay
        token_s *= profile.costs.step.likely_s(1, 0) / profile.costs.step.likely_s(1, flight.tokens)
    if alone or token_s * sla.tokens_per_s <= 1:
        stats.note_token_time(token_s, alone)
    if sla.tokens_per_s and flight.is_paced and not flight.is_held:  # holds, not the allowance, protect turns
        stats.note_tpot(now - first_at - (tokens - 1) / sla.tokens_per_s, now)


def _from_overrun(replica: ReplicaState, flight: Flight, result: Result, took_s: float) -> None:
    """Learns from a long prefill that the meter could not time, if it took far longer than its work should.

    Calibration uses short prompts, and on a real engine the cost of attention can grow far faster than they suggest.
    The work is taken from the engine's counts, because a missed cache hit says nothing about the engine's speed.
    """
    work = flight.demand.prefill_work(result.prompt_tokens, result.cached_tokens or 0)
    forecast_s = replica.likely_slowdown * replica.profile.costs.prefill.likely_s(*work)
    if not flight.is_delayed and tuning.WINDOW_S < forecast_s < took_s / tuning.OVERRUN:
        _observe_prefill(replica, work, took_s)


def _observe_prefill(replica: ReplicaState, prefill_work: tuple[float, float], took_s: float) -> None:
    profile, meter, work = replica.profile, replica.meter, Work(0, 0, 0, 1, *prefill_work)
    seconds = max(took_s - profile.stats.latency_s, 0) * meter.typical_slowdown / replica.likely_slowdown
    profile.costs.observe(work, seconds, profile.costs.noise_s(work, seconds))


def _note_overlap(replica: ReplicaState, flight: Flight, took_s: float) -> None:
    """Learns a remote engine's latency. Costs that were learned before have that latency in them, and are dropped."""
    profile, before_s = replica.profile, replica.profile.stats.overlap_s
    overlap_s = replica.swap_first_token_time(flight.sent_at + took_s) - flight.sent_at
    profile.stats.note_overlap(took_s, overlap_s, was_idle=not flight.streams_at_send)
    if profile.stats.overlap_s > before_s + tuning.NOTICED_LATENCY_SHARE * profile.sla.ttft_s:
        profile.costs.forget()
        replica.meter.discard_window(keep_sample=False)
        replica.meter.forget()


def _from_unstreamed(replica: ReplicaState, flight: Flight, tokens: float, ttft_s: float | None, now: float) -> None:
    """Times the work during an unstreamed answer, whose true length corrects the estimated step count."""
    assert flight.sent_mark
    before, after = flight.sent_mark, replica.meter.mark()
    estimated = replica.decoding.steps - flight.first_step
    if flight.is_delayed or after.estimated_steps - before.estimated_steps < estimated / 2:
        return
    work = after.work_since(before)
    more = max(tokens - 1, 0) / replica.profile.stats.tokens_per_step - estimated
    if work.steps >= 1:
        work = work.with_steps(work.steps + more)
    else:
        work = work._replace(steps=more, stream_steps=more, context_read=more * flight.tokens)
    is_mostly_latency = replica.profile.stats.overlap_s > (now - flight.sent_at) / 4
    if not (is_mostly_latency or replica.progress.is_disturbed(flight.sent_at)):
        replica.meter.observe(work, after.busy_s - before.busy_s, before.uncertain_s)
    late_s = 0 if ttft_s is None else flight.sent_at + ttft_s - flight.forecast_at
    replica.progress.correct(flight, more, late_s, now)


def _note_crowding(replica: ReplicaState, flight: Flight, result: Result, now: float) -> bool:
    """Returns whether an unstreamed answer probably queued behind the engine's stream limit, and records that.

    The sign is an answer that was far too late while many other streams ran.
    """
    ttft_s = replica.profile.sla.ttft_s
    if result.ttft_s is not None:
        late = flight.sent_at + result.ttft_s > flight.forecast_at + ttft_s / 2
    else:
        decode_s = result.completion_tokens / flight.streams * replica.progress.step_s()
        late = now > flight.forecast_at + 1.5 * decode_s + ttft_s
    queued = late and not flight.is_delayed and flight.streams_at_send >= tuning.MIN_CROWD
    streams = int(0.9 * flight.streams_at_send) if queued else flight.streams_at_send + 1
    (replica.lines if flight.demand.is_batch else replica).slots.note_start(streams, queued, is_fresh=False)
    return queued
