"""Finds the requests whose tokens are overdue, and decides when one should leave a silent or slow replica."""

import math
from collections.abc import Iterable

from router.admission.ticket import Lane, Stage
from router.authority.attempt import Attempt
from router.errors import Fault
from router.messages import SILENT_S, Move, Silent
from router.protocol import Software

# A silence counts from the last token, or from the time at which output was due. Both limits grow with a TTFT target
# of over 2 s.
SILENT_ENGINE_S = SILENT_S  # if the engine has been silent towards every request
LOST_REQUEST_S = 30.0  # if it serves others, or if the request might not survive the move
SLOWEST_TOKEN_S = 0.1
STILL_SILENT_S = 1.5  # a worker reports a silent stream once a second

# These run few requests at once, so one long unstreamed answer can make them look stuck.
_FEW_SLOTS = (Software.OLLAMA, Software.LLAMA_CPP)


def is_overdue(attempt: Attempt, now: float) -> bool:
    """Whether the caller of a standard request should have had its first or next token by now."""
    ticket = attempt.ticket
    if attempt.has_output:
        return now < attempt.silent_at + STILL_SILENT_S and not ticket.flex
    if now <= ticket.arrived_at + attempt.model.spec.sla.ttft_s or ticket.flex or ticket.terms.lane is Lane.NONE:
        return False
    if ticket.demand.shows_first_token or ticket.stage is not Stage.PLACED:
        return True
    # Only vLLM has counters that tell a hang from a long unstreamed answer.
    is_stuck = bool(attempt.engine and attempt.engine.spec.is_stuck and attempt.engine.spec.is_vllm)
    return now >= _output_due_at(attempt) or (is_stuck and now >= attempt.sent_at + SILENT_ENGINE_S)


def check_start(attempt: Attempt, is_last_chance: bool, now: float) -> None:
    """Moves a request whose output is long overdue."""
    if not ((flight := attempt.ticket.flight) and now >= flight.sent_at + SILENT_ENGINE_S and _others(attempt)):
        return
    if _has_stalled(attempt, flight.sent_at, _output_due_at(attempt), not is_last_chance, now):
        attempt.send(Move(attempt.request, attempt.number, Fault.SILENT, "it fell silent", False, []))


def check_stream(attempt: Attempt, silence: Silent, is_last_chance: bool, now: float) -> None:
    """Moves a stream whose tokens have stopped.

    At first it moves only if every other replica can continue it exactly. After LOST_REQUEST_S, any attempt is better.
    """
    heard_at, due_at = silence.heard_at, math.inf if silence.may_be_buffering else silence.heard_at
    if not silence.may_be_buffering or now >= heard_at + LOST_REQUEST_S:  # an engine may hold back a whole tool call
        attempt.silent_at = now
    if (others := _others(attempt)) and _has_stalled(attempt, heard_at, due_at, not is_last_chance, now):
        homes = [] if _has_stalled(attempt, heard_at, due_at, False, now) else others
        attempt.send(Move(attempt.request, attempt.number, Fault.SILENT, "it fell silent", True, homes))


def move_from_slow_replicas(streams: Iterable[Attempt], now: float) -> None:
    """Moves a few of these streams to faster replicas. Those that did not move when last asked go to the back."""
    for attempt in sorted(streams, key=lambda it: it.asked_to_move_at):
        mover = attempt.model.admission.mover
        if home := mover.faster_home(attempt.ticket, now):
            mover.note_move(now)
            attempt.asked_to_move_at = now
            attempt.send(Move(attempt.request, attempt.number, Fault.MOVED, "it has turned slow", True, [home.name]))


def _output_due_at(attempt: Attempt) -> float:
    """Returns a generous deadline for a placed request's first token, or for its whole answer if it is unstreamed."""
    flight, replica = attempt.ticket.flight, attempt.replica
    assert flight and replica
    due_at = 2 * flight.due_at - flight.sent_at
    if flight.demand.shows_first_token:
        return due_at
    return due_at + (flight.demand.max_tokens or math.inf) * max(SLOWEST_TOKEN_S, 3 * replica.progress.step_s())


def _others(attempt: Attempt) -> list[str]:
    assert attempt.replica
    avoided = attempt.ticket.demand.avoided | {attempt.replica.name}
    return [each.replica.name for each in attempt.model.admission.fleet.others(avoided, attempt.ticket.demand.adapter)]


def _has_stalled(attempt: Attempt, heard_at: float, due_at: float, can_move_safely: bool, now: float) -> bool:
    if not (engine := attempt.engine):
        return False
    scale = max(attempt.model.spec.sla.ttft_s / 2, 1)
    if engine.spec.is_stuck and (attempt.ticket.demand.shows_first_token or engine.spec.software not in _FEW_SLOTS):
        return now >= heard_at + scale * SILENT_ENGINE_S
    is_engine_silent = now >= engine.last_output_at + scale * SILENT_ENGINE_S
    return now >= due_at + scale * (SILENT_ENGINE_S if is_engine_silent and can_move_safely else LOST_REQUEST_S)
