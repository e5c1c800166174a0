"""The authority's side of one attempt: it holds the ticket, and tells the worker what admission decides."""

import math
from collections.abc import Callable

from router.admission.replica.state import ReplicaState
from router.admission.ticket import Lane, Result, Stage, Ticket
from router.authority.models import Engine, Model
from router.authority.state import AuthorityState
from router.dialects.requests import Route
from router.messages import Error, Placed, Refused, Slice, Standing, ToWorker, Watch
from router.protocol import FlexReason, Usage
from router.tenants.headers import Levels
from router.tenants.quota import Permit

Send = Callable[[ToWorker], None]


class Attempt:
    """Whoever sets `ticket` must call `end` once."""

    ticket: Ticket

    def __init__(
        self, state: AuthorityState, model: Model, send: Send, request: int, number: int, route: Route
    ) -> None:
        self.model = model
        self.request, self.number = request, number
        self.send = send
        self.replica: ReplicaState | None = None  # the replica that was last given the request or a slice of it
        self.engine: Engine | None = None
        self.was_clean = False  # that replica had not been failing
        self.sent_at = state.now
        self.is_running = self.has_output = self.can_move = False
        self.asked_to_move_at = self.silent_at = -math.inf  # the latter is when its worker last reported a silence
        self.chunks: int | None = 1
        self._state = state
        self._path = route.engine_path
        self._may_ask_for_chunks = True
        self._earlier_chunks: int | None = None  # set if an earlier authority admitted it

    def follow(self, permit: Permit, ticket: Ticket) -> None:
        """Tells the worker of the ticket's new stage."""
        if ticket.stage is Stage.PLACED:
            self._run_on(ticket)
            self.send(self._placement(ticket, permit.quota.levels()))
        elif ticket.stage is Stage.SLICING or ticket.stage is Stage.WAITING:
            assert ticket.slicing
            if ticket.replica:
                self._note_replica(ticket.replica)
            replica = ticket.replica.name if ticket.replica else None
            self.send(Slice(self.request, self.number, replica, ticket.slicing.count))
        else:
            error = self.model.refusal(ticket).because(ticket.refusal.reason if ticket.refusal else "")
            levels = permit.levels_after_refund()
            self.send(Refused(self.request, self.number, Error.of(error), levels, standing(ticket)))

    def adopt(self, ticket: Ticket, chunks: int | None) -> None:
        """Takes the ticket of an attempt that an earlier authority admitted."""
        self.ticket, self._earlier_chunks = ticket, max((chunks or 1) - 1, 0)
        self.chunks = chunks or 1
        self._run_on(ticket)

    def note_first_output(self, can_move: bool, now: float, is_all: bool = False) -> None:
        self.has_output, self.can_move = True, can_move
        if engine := self.engine:
            engine.last_output_at = now
            engine.served_paths.add(self._path)
        if is_all and self.model.admission.profile.has_enough_samples:
            return  # its end follows at once, and timing it would teach nothing more
        if self.ticket.demand.shows_first_token and self.ticket.flight:
            self._may_ask_for_chunks &= not is_all
            self.model.admission.first_token(self.ticket, self._watch_chunks, now)

    def finish_slice(self, number: int, result: Result | None, now: float) -> None:
        ticket = self.ticket
        if ticket.stage is Stage.SLICING and ticket.slicing and ticket.slicing.count == number:
            self.model.admission.finish_slice(ticket, result, now)

    def usage_so_far(self) -> Usage | None:
        """Returns an estimate of the work that was done for a request whose client got no output."""
        ticket = self.ticket
        if ticket.stage is Stage.PLACED:
            generated = ticket.replica.generated(ticket.flight) if ticket.replica and ticket.flight else 0
            cached = round(_cached_share(ticket) * ticket.tokens)
            return Usage(round(ticket.tokens), cached, round(generated), estimated=True) if generated else None
        if not ((slicing := ticket.slicing) and slicing.needed_s and (done := 1 - slicing.left_s / slicing.needed_s)):
            return None
        share = slicing.cached_share or 0  # a resend will find the finished part cached
        return Usage(round(ticket.tokens * (share + (1 - share) * done)), round(ticket.tokens * share), 0, True)

    def end(self, result: Result | None, now: float) -> None:
        ticket, model, self._may_ask_for_chunks = self.ticket, self.model, False
        if self.is_running:
            self._count(ticket, -1)
        ticket.listen(None)
        # An attempt whose start this authority did not see teaches it nothing.
        model.admission.end(ticket, result if self._earlier_chunks is None else None, now)
        del self.ticket  # its flight refers to this attempt

    def _run_on(self, ticket: Ticket) -> None:
        assert ticket.replica
        self._note_replica(ticket.replica)
        self.is_running, self.sent_at = True, self._state.now
        self._count(ticket, 1)

    def _count(self, ticket: Ticket, change: int) -> None:
        if ticket.demand.is_batch:
            self.model.lines += change
        else:
            self.model.in_flight += change
            self.model.flex_in_flight += change * ticket.flex

    def _note_replica(self, replica: ReplicaState) -> None:
        self.replica, self.engine = replica, self._state.models.engines.get(replica.name)
        self.was_clean = replica.breaker.is_clean and self.engine is not None and not self.engine.spec.is_stuck

    def _placement(self, ticket: Ticket, levels: Levels) -> Placed:
        replica, flight, served = ticket.replica, ticket.flight, self.engine.served_paths if self.engine else ()
        assert replica
        stats = replica.profile.stats
        return Placed(
            self.request,
            self.number,
            replica.name,
            levels,
            standing(ticket),
            self.sent_at,
            flight.due_at if flight else self.sent_at,
            ticket.tokens,
            _cached_share(ticket),
            bool(served) and self._path not in served,
            flight.choice if flight else None,
            replica.in_flight - 1,
            flight is not None,
            replica.profile.tpot_target_s < math.inf,
            stats.solo_token_s,
            stats.tokens_per_step,
        )

    def _watch_chunks(self) -> int | None:
        """Returns the stream's chunks as last reported. The first call asks the worker to keep that count current."""
        if self._may_ask_for_chunks:
            self._may_ask_for_chunks = False
            self.send(Watch(self.request, self.number))
        return self.chunks - (self._earlier_chunks or 0) if self.chunks else self.chunks


def standing(ticket: Ticket) -> Standing:
    turn = ticket.turn
    return Standing(
        (FlexReason.ASKED if ticket.demand.flex else FlexReason.LONG) if ticket.flex else None,
        turn is not None and turn.number > 1 and ticket.terms.lane is Lane.TURNS,
        turn.conversation.id if turn else None,
        turn.number if turn else 0,
        ticket.work_s,
        ticket.slicing.count if ticket.slicing else 0,
    )


def _cached_share(ticket: Ticket) -> float:
    """Returns the part of the prompt that the replica was expected to have cached before the request came."""
    if ticket.slicing and ticket.slicing.cached_share is not None:
        return ticket.slicing.cached_share
    return min(ticket.flight.cached / max(ticket.tokens, 1), 1) if ticket.flight else 0
