"""Follows one request through the authority: its permit, its attempts, and the failover between them."""

from functools import partial

from msgspec.structs import replace

from router import errors
from router.admission.ticket import Demand, Result, Stage
from router.authority import stalls
from router.authority.attempt import Attempt, Send, standing
from router.authority.failover import Failover
from router.authority.models import Model
from router.authority.state import AuthorityState
from router.dialects.requests import BY_PATH
from router.errors import ApiError, EngineError
from router.messages import (
    Abandon,
    Abandoned,
    Close,
    Error,
    Fail,
    FindHome,
    FirstOutput,
    Home,
    Noted,
    Open,
    Refused,
    Resume,
    Silent,
    SliceDone,
    Submit,
)
from router.protocol import Outcome, Record
from router.tenants.quota import Permit


class OpenRequest:
    """Each method takes one kind of message. The request ends with `close`, or with `lose` if its worker has gone."""

    def __init__(self, state: AuthorityState, send: Send, opening: Open, permit: Permit) -> None:
        self.attempt: Attempt | None = None
        self._state = state
        self._send = send
        self._opening, self._route = opening, BY_PATH[opening.route]
        self._permit = permit
        self._opened_at = state.now
        self._submit: Submit | None = None
        self._failover: Failover | None = None

    @property
    def is_last_chance(self) -> bool:
        return self._failover is not None and self._failover.is_last_chance

    def find_home(self, question: FindHome) -> None:
        demand, models = question.demand, self._state.models.by_name
        demand.caller = self._permit.caller

        def closeness(name: str) -> tuple[int, bool]:
            return models[name].admission.conversations.closeness(
                replace(demand, adapter=models[name].spec.adapter).with_adapter_hashes()
            )

        home = max((name for name in question.models if name in models), key=closeness, default=None)
        self._send(Home(question.request, home or question.models[0]))

    def submit(self, submit: Submit) -> None:
        state, demand = self._state, submit.demand
        self._end_attempt()
        self._submit, self._failover, demand.caller = submit, None, self._permit.caller
        try:
            if (model := state.models.by_name.get(submit.model)) is None:
                raise errors.model_unavailable(submit.model, "it has just left the catalog")
            if model.spec.base and not demand.adapter:  # the worker does not know yet, and would ask for the base
                raise errors.model_unavailable(submit.model, "it has just become an adapter")
            if submit.fingerprint:
                state.poison.check(submit.fingerprint, state.now)
            if self._route.task and (self._permit.needs_tokens or self._permit.needs_credit):
                self._reserve(model, demand)
            self._begin(model, demand, submit.arrived_at, submit.attempt, submit.is_shed)
        except ApiError as error:
            self._refuse(submit.attempt, error)

    def resume(self, resume: Resume) -> None:
        state, submit = self._state, resume.submit
        self._submit, submit.demand.caller, self._permit.needs_tokens = submit, self._permit.caller, False
        if (model := state.models.by_name.get(submit.model)) and resume.replica in model.admission.fleet.candidates:
            admission, attempt = model.admission, self._new_attempt(model, submit.attempt)
            if self._route.task:
                on_change = partial(attempt.follow, self._permit)
                ticket = admission.adopt(
                    submit.demand, resume.replica, resume.flex, resume.due_at, state.now, on_change
                )
            else:
                ticket = admission.adopt_unmetered(submit.demand, resume.replica, state.now)
            attempt.adopt(ticket, resume.chunks)
            self.attempt = attempt
            if resume.chunks is not None:
                attempt.note_first_output(resume.can_move, state.now)

    def slice_done(self, done: SliceDone) -> None:
        if self.attempt and self.attempt.number == done.attempt:
            self.attempt.finish_slice(done.number, done.result, self._state.now)

    def first_output(self, output: FirstOutput) -> None:
        if attempt := self.attempt:
            if self._failover:
                self._failover.note_output(attempt, self._state.now)
            attempt.note_first_output(output.can_move, self._state.now, output.is_all)

    def silent(self, silence: Silent) -> None:
        if self.attempt:
            stalls.check_stream(self.attempt, silence, self.is_last_chance, self._state.now)

    def fail(self, failure: Fail) -> None:
        """Blames the engine if that is due, and then makes the next attempt or refuses the request."""
        attempt, submit, now = self.attempt, self._submit, self._state.now
        error = EngineError(failure.fault, failure.cause)
        error.for_caller = failure.for_caller.exception()
        assert submit
        if failure.rest:
            submit.demand, submit.arrived_at, failure.rest.caller = failure.rest, now, self._permit.caller
        if not (attempt and attempt.replica and attempt.replica.name == failure.replica):
            # The request had already left that replica, or the replica left the pool while no authority ran.
            submit.attempt, submit.is_shed = failure.attempt, False
            submit.demand.is_retry |= failure.fault.earns_retry
            return self.submit(submit) if failure.can_retry else None
        if attempt.engine and failure.down_at:
            attempt.engine.down_at = max(attempt.engine.down_at, failure.down_at)
        failover = self._failover = self._failover or Failover(self._opening.id, self._opened_at)
        failover.note_fault(attempt, error, now)
        may_retry = failure.can_retry and failover.prepare_retry(attempt, submit.demand, error, now)
        self._end_attempt()
        try:
            if not may_retry:
                if failover.is_dangerous and failure.fingerprint:
                    self._state.poison.note(failure.fingerprint, failover.crashed, failover.began_at, now)
                raise failover.give_up(error, now)
            self._begin(attempt.model, submit.demand, submit.arrived_at, failure.attempt, is_shed=False)
        except ApiError as refusal:
            self._refuse(failure.attempt, refusal)

    def abandon(self, abandon: Abandon) -> None:
        attempt = self.attempt
        summary = (standing(attempt.ticket), attempt.usage_so_far()) if attempt else (None, None)
        self._end_attempt()
        self._permit.free_slot()
        self._send(Abandoned(abandon.request, *summary))

    def close(self, close: Close) -> None:
        if self.attempt:
            self.attempt.chunks = close.chunks
            self._end_attempt(close.result)
        self._permit.settle(close.outcome, close.cost_nano, close.used_tokens, self._state.now)

    def lose(self) -> Record:
        """Ends a request whose worker has gone, and returns its record. Nothing is billed."""
        state, opening, attempt = self._state, self._opening, self.attempt
        record = Record(
            opening.id, key=self._permit.key, route=opening.route, code="router_failed", batch=opening.batch
        )
        record.model = self._submit.model if self._submit else None
        record.reason = "The router worker that held the request ended."
        record.replica = attempt.engine.spec.label if attempt and attempt.engine else None
        record.flex = attempt is not None and attempt.ticket.flex
        record.ended_at, record.duration_s = state.date(), state.now - self._opened_at
        self.close(Close(opening.request, outcome=Outcome.FAILED))
        return record

    def _reserve(self, model: Model, demand: Demand) -> None:
        """Sets the request's expected tokens and cost aside from its key's limits, or raises a 429."""
        permit, usage = self._permit, model.expected_usage(demand)
        if permit.needs_tokens:
            permit.take_tokens(usage.prompt_tokens + usage.completion_tokens, self._state.now)
        if permit.needs_credit and not demand.is_retry and (price := model.spec.price):
            permit.reserve_credit(price.cost_nano(usage, demand.flex))

    def _begin(self, model: Model, demand: Demand, arrived_at: float, number: int, is_shed: bool) -> None:
        admission, now = model.admission, self._state.now
        if not admission.fleet.serving(demand.adapter):
            raise model.unavailable()
        attempt = self._new_attempt(model, number)
        if self._route.task:
            attempt.ticket = admission.submit(demand, now, arrived_at, partial(attempt.follow, self._permit), is_shed)
        else:
            attempt.ticket = admission.submit_unmetered(demand, now)
            attempt.follow(self._permit, attempt.ticket)
        self.attempt = attempt
        if attempt.ticket.stage is Stage.WAITING:
            self._send(Noted(attempt.request, is_granted=True))

    def _new_attempt(self, model: Model, number: int) -> Attempt:
        return Attempt(self._state, model, self._send, self._opening.request, number, self._route)

    def _refuse(self, attempt: int, error: ApiError) -> None:
        self._send(Refused(self._opening.request, attempt, Error.of(error), self._permit.levels_after_refund()))

    def _end_attempt(self, result: Result | None = None) -> None:
        if attempt := self.attempt:
            self.attempt = None
            attempt.end(result, self._state.now)
