"""Fills in a request's record from one attempt: its placement, its usage, and whether it met the SLA."""

import math

from router.admission.estimate.statistics import GRACE_S
from router.messages import Placed, Standing
from router.protocol import Record, Sla
from router.request.attempt import Attempt


def note_unplaced(record: Record, standing: Standing) -> None:
    """Records a request that admission refused, or whose client left before it was placed."""
    _note_standing(record, standing)
    record.refused_work_s += standing.work_s * (record.fell_back_from is None)


def note_placement(record: Record, placed: Placed, arrived_at: float, lag_s: float) -> None:
    _note_standing(record, placed.standing)
    record.queue_s, record.work_s = 0, placed.standing.work_s
    if placed.is_metered:
        record.queue_s, record.choice, record.beside = placed.sent_at - arrived_at, placed.choice, placed.beside
        record.predicted_ttft_s = placed.due_at - arrived_at + lag_s
        record.predicted_cached_tokens = round(placed.cached_share * placed.tokens)


def note_answer(record: Record, attempt: Attempt, sla: Sla, arrived_at: float, now: float) -> None:
    """Records the attempt that gave the client its first output."""
    placed, exchange, first_at = attempt.placed, attempt.exchange, attempt.first_at
    assert placed and exchange
    if not placed.is_metered:
        return
    answer, demand = exchange.answer, exchange.request.demand
    record.usage = usage = answer.usage(round(placed.tokens), record.predicted_cached_tokens)
    gaps = usage.completion_tokens / max(demand.streams, 1) - 1
    if not demand.shows_first_token:
        record.ttft_estimated = answer.engine_ttft_s is None
        if answer.engine_ttft_s is not None:
            first_at = exchange.sent_at + answer.engine_ttft_s
        else:  # the time that decoding cannot explain is put down to the first token, so that a miss always shows
            token_s = 1 / sla.tokens_per_s if _has_pace(placed, sla) else 2 * placed.solo_token_s or math.inf
            first_at = max(min(placed.due_at, now), now - max(gaps, 1) * token_s - GRACE_S)
    record.ttft_s = first_at - arrived_at
    record.in_time = None if record.flex else record.ttft_s <= sla.ttft_s
    if record.ttft_estimated or not demand.streams:
        return
    decode_s, is_whole = max(now - first_at, 0), answer.whole and gaps > 0
    if is_whole:
        record.token_s = decode_s / gaps
    client_lagged = demand.shows_first_token and exchange.timely_chunks is None
    if _has_pace(placed, sla) and not (record.flex or client_lagged):
        tokens = gaps * placed.tokens_per_step if usage.estimated else gaps  # an estimate counts chunks
        on_pace = decode_s <= tokens / sla.tokens_per_s + GRACE_S
        record.on_pace = on_pace if is_whole else None if on_pace else False  # a broken stream can only show a miss


def note_continuation(record: Record, attempt: Attempt, sla: Sla, decode_s: float) -> None:
    """Updates the record of a stream that went on from another replica. Its pause counts against its pace."""
    placed, exchange = attempt.placed, attempt.exchange
    assert placed and exchange
    record.usage = usage = exchange.answer.usage(round(placed.tokens))
    record.work_s += placed.standing.work_s
    if exchange.answer.whole and (gaps := usage.completion_tokens - 1) > 0:
        record.token_s = decode_s / gaps
        if _has_pace(placed, sla) and not record.flex:
            record.on_pace = decode_s <= gaps / sla.tokens_per_s + GRACE_S


def note_silence(record: Record, sla: Sla, waited_s: float) -> None:
    """Counts a standard request as a miss if it ended after the TTFT target, and its client was sent nothing."""
    if not record.flex and waited_s > sla.ttft_s:
        record.ttft_s, record.in_time, record.never_started = waited_s, False, True


def note_targets(record: Record, sla: Sla) -> None:
    """Keeps the targets with a miss, because they may have changed by the time that the miss is explained."""
    if record.in_time is False or record.on_pace is False:
        record.ttft_target_s, record.pace_target = sla.ttft_s, sla.tokens_per_s


def _has_pace(placed: Placed, sla: Sla) -> bool:
    """The worker's SLA is from the request's arrival, and `pool apply` may have changed the authority's since."""
    return placed.has_pace and sla.tokens_per_s > 0


def _note_standing(record: Record, standing: Standing) -> None:
    record.flex, record.flex_because, record.protected = standing.is_flex, standing.flex_because, standing.protected
    record.conversation, record.turn, record.slices = standing.conversation, standing.turn, standing.slices
