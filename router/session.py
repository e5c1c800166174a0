"""One request's dealings with the authority, from the worker's side. It remembers enough to tell a new authority.

A session is closed until its first message, which takes a share of the key's limits. While it is open, it is either

- waiting for the answer to `_question`, which a new authority is asked again;
- running at an engine, with no question, in which case a new authority is told to adopt it; or
- denied, and every wait then raises `_denial`.
"""

import asyncio
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from msgspec.structs import replace

from router.admission.ticket import Demand
from router.errors import ApiError, EngineError
from router.messages import (
    Abandon,
    Abandoned,
    Close,
    Error,
    Fail,
    FindHome,
    Fingerprint,
    Home,
    Move,
    Noted,
    Open,
    Opened,
    Placed,
    Refused,
    Resume,
    Slice,
    Standing,
    Submit,
    ToAuthority,
    ToSession,
    Watch,
)
from router.protocol import ANYONE, KeySpec
from router.tenants.headers import Levels, limit_headers


class Link(Protocol):
    sessions: dict[int, "Session"]
    is_up: bool

    @property
    def send(self) -> Callable[[ToAuthority], None]: ...
    def outage_met(self, arrived_at: float) -> float: ...
    def note_chunks(self, request: int, chunks: int | None) -> None: ...


class Running(Protocol):
    """The attempt or the slice that the request has at an engine."""

    def watch(self) -> None: ...
    def move(self, move: Move) -> None: ...
    def cut(self) -> None: ...
    def resume(self, submit: Submit) -> Resume | None: ...


class Session:
    def __init__(self, link: Link, opening: Open, key: KeySpec = ANYONE) -> None:
        self._key = key
        self.link = link
        self.number, self.attempt = opening.request, 0
        self._levels: Levels = None, None
        self.standing: Standing | None = None
        self.running: Running | None = None
        self.on_answer: Callable[[], None] | None = None  # called whenever the authority speaks of the request
        self._opening = opening
        self._is_granted = False
        self._denial: ApiError | None = None
        self._submit: Submit | None = None
        self._question: FindHome | Submit | Abandon | None = None  # what the authority has yet to answer
        self._answer: Any = None
        self._waiter: asyncio.Future[None] | None = None

    @property
    def is_open(self) -> bool:
        return self.link.sessions.get(self.number) is self

    @property
    def limit_headers(self) -> bytes:
        """The x-ratelimit headers, by the authority's last answer."""
        return limit_headers(self._key, self._levels)

    async def open(self) -> None:
        """Takes a share of the key's limits, or raises the 429. Without this call, the first question takes it."""
        if not self.is_open:
            self._opening.needs_answer = True
            self._open()
            await self._next()

    async def find_home(self, models: list[str], demand: Demand) -> str:
        self._ask(FindHome(self.number, models, demand))
        home: Home = await self._next()
        return home.model

    def submit(
        self, model: str, demand: Demand, arrived_at: float, fingerprint: Fingerprint | None, is_shed: bool
    ) -> None:
        self.attempt, self.standing = self.attempt + 1, None
        self._submit = Submit(self.number, self.attempt, model, demand, arrived_at, fingerprint, is_shed)
        self._ask(self._submit)

    async def next_step(self) -> Placed | Slice:
        """Returns what admission wants done next, or raises its refusal."""
        while isinstance(step := await self._next(), Slice) and step.replica is None:
            pass
        if isinstance(step, Refused):
            raise step.error.exception()
        assert isinstance(step, (Placed, Slice))
        return step

    def fail(
        self,
        replica: str,
        error: EngineError,
        down_at: float | None,
        fingerprint: Fingerprint | None,
        can_retry: bool,
        rest: Demand | None,
    ) -> None:
        """Reports a failed attempt. If it can be retried, `next_step` then tells how."""
        assert self._submit
        self.attempt, self._answer = self.attempt + 1, None
        details = error.fault, str(error), Error.of(error.for_caller), down_at, fingerprint, can_retry, rest
        self.link.send(Fail(self.number, self.attempt, replica, *details))
        is_retry = self._submit.demand.is_retry or error.fault.earns_retry
        demand = replace(rest or self._submit.demand, is_retry=is_retry, avoided=frozenset([replica]))
        self._question = self._submit = replace(self._submit, attempt=self.attempt, demand=demand, is_shed=False)

    async def abandon(self) -> Abandoned:
        """Tells the authority that the client has left, and returns what had been done for the request."""
        self.attempt, self._answer = self.attempt + 1, None
        if not self.link.is_up:  # the next authority would know nothing of it
            return Abandoned(self.number)
        self._ask(Abandon(self.number))
        while not isinstance(answer := await self._next(), Abandoned):
            pass
        return answer

    def close(self, close: Close) -> None:
        if self.is_open:
            del self.link.sessions[self.number]
            self.link.send(close)
        self._denial = None  # its traceback refers to the request

    def receive(self, message: ToSession) -> None:
        if isinstance(message, (Placed, Refused, Slice, Watch, Move)) and message.attempt != self.attempt:
            return
        if self.on_answer:
            self.on_answer()
        match message:
            case Noted():
                self._is_granted |= message.is_granted
                return
            case Watch():
                return self.running.watch() if self.running else None
            case Move():
                return self.running.move(message) if self.running else None
            case Placed() | Refused():
                self._levels, self.standing, self._question = message.levels, message.standing, None
            case Opened():
                self._levels = message.levels
                self._denial = message.refusal.exception() if message.refusal else None
            case Home() | Abandoned():
                self._question = None
        self._is_granted = not self._denial
        self._wake(message)

    def stop_waiting(self, error: ApiError) -> None:
        if self._waiter or self._question:
            self._denial = error
            self._wake(None)

    def on_link_lost(self) -> None:
        if isinstance(self._question, Abandon):
            self.receive(Abandoned(self.number))
        elif self._question:  # the next authority would know nothing of a slice
            self._answer = None
            self._note_outage()
            if self.running:
                self.running.cut()

    def restoration(self) -> Iterator[ToAuthority]:
        """Yields the messages that tell a new authority what this request already has."""
        if self._is_granted:
            yield replace(self._opening, needs_answer=False, was_granted=True)
            if self._submit and not self._question and (resume := self._resume(self._submit)):
                yield resume

    def ask_again(self) -> None:
        if not self._denial:
            if not self._is_granted:
                self.link.send(self._opening)
            if self._question:
                self.link.send(self._question)

    def _resume(self, submit: Submit) -> Resume | None:
        if isinstance(placed := self._answer, Placed):  # the request's task has not woken yet
            return Resume(self.number, submit, placed.replica, placed.standing.is_flex, placed.due_at, None, False)
        return self.running.resume(submit) if self.running else None

    def _open(self) -> None:
        self.link.sessions[self.number] = self
        self.link.send(self._opening)

    def _ask(self, question: FindHome | Submit | Abandon) -> None:
        if not self.is_open:
            self._open()
        self._question = question
        self._note_outage()
        self.link.send(question)

    def _note_outage(self) -> None:
        if isinstance(submit := self._question, Submit):
            submit.demand.outage_began_at = self.link.outage_met(submit.arrived_at)

    def _wake(self, answer: ToSession | None) -> None:
        self._answer = answer
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
        elif self.running and isinstance(answer, (Placed, Refused, Slice)):
            self.running.cut()  # a slice is over, or a line of a batch must give way

    async def _next(self) -> Any:
        """Returns the latest answer. An earlier one that was never read is a slice that has already been cut off."""
        while self._answer is None and not self._denial:
            self._waiter = asyncio.Future()
            try:
                await self._waiter
            finally:
                self._waiter = None
        if self._denial:
            raise self._denial
        answer, self._answer = self._answer, None
        return answer
