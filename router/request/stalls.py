"""Decides when a running request should leave its replica, because that has fallen silent or turned slow."""

import math

from router.continuation.stream import ContinuableStream
from router.errors import EngineError, Fault
from router.protocol import Software
from router.request.attempt import Attempt

# A silence counts from the last token, or from the time at which output was due. Both limits grow with a TTFT target
# of over 2 s.
SILENT_ENGINE_S = 5.0  # if the engine has been silent towards every request
LOST_REQUEST_S = 30.0  # if it serves others, or if the request might not survive the move
SLOWEST_TOKEN_S = 0.1

# These run few requests at once, so one long unstreamed answer can make them look stuck.
_FEW_SLOTS = (Software.OLLAMA, Software.LLAMA_CPP)


def reason_to_move(
    attempt: Attempt, stream: ContinuableStream | None, is_last_chance: bool, now: float
) -> EngineError | None:
    """Returns the error with which to end the attempt, or None if the request is better off where it is."""
    exchange, ticket, admission = attempt.exchange, attempt.ticket, attempt.model.admission
    if not (exchange and ticket.flight and ticket.replica) or (exchange.has_output and not stream):
        return None
    fleet = admission.fleet
    if now < max(exchange.heard_at, ticket.flight.sent_at) + SILENT_ENGINE_S:
        home = stream and exchange.has_output and admission.mover.faster_home(ticket, now)
        if stream and home and stream.is_sure_on([fleet.spec_of(home)]):
            admission.mover.note_move(now)
            return EngineError(Fault.MOVED, "it has turned slow")
        return None

    others = [fleet.spec_of(each.replica) for each in fleet.others(ticket.demand.avoided | {ticket.replica.name})]
    if not others or not _has_stalled(attempt, now, can_move_safely=not is_last_chance):
        return None
    if stream and exchange.has_output:
        is_hopeless = _has_stalled(attempt, now, can_move_safely=False)
        if not (stream.draft() if is_hopeless else stream.is_sure_on(others)):
            return None
    return EngineError(Fault.SILENT, "it fell silent")


def _has_stalled(attempt: Attempt, now: float, can_move_safely: bool) -> bool:
    exchange, flight, replica = attempt.exchange, attempt.ticket.flight, attempt.replica
    assert exchange and flight and replica
    spec, demand, scale = exchange.engine.spec, flight.demand, max(replica.profile.sla.ttft_s / 2, 1)
    if spec.is_stuck and (demand.shows_first_token or spec.software not in _FEW_SLOTS):
        return now >= max(exchange.heard_at, flight.sent_at) + scale * SILENT_ENGINE_S

    if exchange.has_output:
        # An engine may buffer a tool call. With token ids, vLLM sends an event for each token all the same.
        may_be_buffering = demand.has_tools and not exchange.answer.presentation.hides_token_ids
        due_at = math.inf if may_be_buffering else exchange.heard_at
    else:
        due_at = max(exchange.heard_at, 2 * flight.due_at - flight.sent_at)
        if not demand.shows_first_token:
            due_at += (demand.max_tokens or math.inf) * max(SLOWEST_TOKEN_S, 3 * replica.progress.step_s())
    is_engine_silent = now >= exchange.engine.last_output_at + scale * SILENT_ENGINE_S
    return now >= due_at + scale * (SILENT_ENGINE_S if is_engine_silent and can_move_safely else LOST_REQUEST_S)
