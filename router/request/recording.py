"""Fills in a request's record from one attempt: its placement, its usage, and whether it met the SLA."""

import math

from router.admission.estimate.statistics import GRACE_S
from router.admission.replica.flight import Flight
from router.admission.replica.state import ReplicaState
from router.admission.ticket import Line, Stage, Ticket
from router.answers.answer import Answer
from router.protocol import FlexReason, Record, Sla, Usage


def note_terms(record: Record, ticket: Ticket) -> None:
    record.flex = ticket.flex
    record.protected = ticket.terms.line is Line.TURNS and ticket.turn is not None and ticket.turn.number > 1
    record.flex_because = (FlexReason.ASKED if ticket.demand.flex else FlexReason.LONG) if ticket.flex else None
    record.conversation, record.turn = (ticket.turn.conversation.id, ticket.turn.number) if ticket.turn else (None, 0)


def note_placement(record: Record, ticket: Ticket) -> None:
    record.queue_s, record.work_s = 0, ticket.work_s
    if (flight := ticket.flight) and ticket.replica:
        record.queue_s = flight.sent_at - ticket.arrived_at
        record.choice, record.beside = flight.choice, ticket.replica.in_flight - 1
        record.predicted_ttft_s = flight.due_at - ticket.arrived_at
        record.predicted_cached_tokens = expected_cached(ticket)


def note_end(record: Record, ticket: Ticket, answer: Answer | None, now: float) -> None:
    """Records what an attempt did. `answer` is None if the client was sent nothing."""
    replica, flight = ticket.replica, ticket.flight
    record.slices = ticket.slicing.count if ticket.slicing else 0
    if ticket.stage is not Stage.PLACED:
        record.refused_work_s += ticket.work_s * (record.fell_back_from is None)
        if (slicing := ticket.slicing) and slicing.needed_s:  # a resend will find this part cached
            cached, done = slicing.cached_share or 0, 1 - slicing.left_s / slicing.needed_s
            tokens = round(ticket.tokens * (cached + (1 - cached) * done))
            record.usage = Usage(tokens, round(ticket.tokens * cached), 0, estimated=True) if done else None
    elif replica and flight and answer:
        _note_answer(record, ticket, replica, flight, answer, now)
    elif replica and flight and (generated := replica.generated(flight)):  # an unstreamed answer that was cut short
        record.usage = Usage(round(ticket.tokens), expected_cached(ticket), round(generated), estimated=True)


def note_continuation(record: Record, ticket: Ticket, answer: Answer, decode_s: float) -> None:
    """Updates the record of a stream that went on from another replica. Its pause counts against its pace."""
    assert ticket.replica
    record.usage = usage = answer.usage(round(ticket.tokens))
    record.work_s += ticket.work_s
    gaps, profile = usage.completion_tokens - 1, ticket.replica.profile
    if answer.whole and gaps > 0:
        record.token_s = decode_s / gaps
        if not record.flex and profile.tpot_target_s < math.inf:
            record.on_pace = decode_s <= gaps / profile.sla.tokens_per_s + GRACE_S


def note_silence(record: Record, sla: Sla, waited_s: float) -> None:
    """Counts a standard request as a miss if it ended after the TTFT target, and its client was sent nothing."""
    if not record.flex and waited_s > sla.ttft_s:
        record.ttft_s, record.in_time, record.never_started = waited_s, False, True


def _note_answer(
    record: Record, ticket: Ticket, replica: ReplicaState, flight: Flight, answer: Answer, now: float
) -> None:
    profile, first_at = replica.profile, flight.first_at
    sla, has_pace = profile.sla, profile.tpot_target_s < math.inf
    record.usage = usage = answer.usage(round(ticket.tokens), expected_cached(ticket))
    gaps = usage.completion_tokens / max(flight.streams, 1) - 1
    if not ticket.demand.shows_first_token:
        record.ttft_estimated = answer.engine_ttft_s is None
        if answer.engine_ttft_s is not None:
            first_at = flight.sent_at + answer.engine_ttft_s
        else:  # the time that decoding cannot explain is put down to the first token, so that a miss always shows
            token_s = 1 / sla.tokens_per_s if has_pace else 2 * profile.stats.solo_token_s or math.inf
            first_at = max(first_at if flight.is_decoding else now, now - max(gaps, 1) * token_s - GRACE_S)
    record.ttft_s = first_at - ticket.arrived_at
    record.in_time = None if ticket.flex else record.ttft_s <= sla.ttft_s
    if record.ttft_estimated or not flight.streams:
        return
    decode_s, is_whole = max(now - first_at, 0), answer.whole and gaps > 0
    if is_whole:
        record.token_s = decode_s / gaps
    client_lagged = flight.chunks and flight.chunks() is None
    if flight.is_paced and has_pace and not client_lagged:
        tokens = gaps * profile.stats.tokens_per_step if usage.estimated else gaps  # an estimate counts chunks
        on_pace = decode_s <= tokens / sla.tokens_per_s + GRACE_S
        record.on_pace = on_pace if is_whole else None if on_pace else False  # a broken stream can only show a miss


def cached_share(ticket: Ticket) -> float:
    """Returns the part of the prompt that the replica was expected to have cached before the request came."""
    assert ticket.flight
    if ticket.slicing and ticket.slicing.cached_share is not None:
        return ticket.slicing.cached_share
    return min(ticket.flight.cached / max(ticket.tokens, 1), 1)


def expected_cached(ticket: Ticket) -> int:
    return round(cached_share(ticket) * ticket.tokens)
