"""The authority's end of its link to one worker: it passes each message to the request that the message is about."""

import logging
from collections.abc import Callable
from typing import Any, Protocol

from router import errors
from router.authority.attempt import Attempt
from router.authority.barrier import Barrier
from router.authority.request import OpenRequest
from router.authority.state import AuthorityState
from router.channel import Channel, Outbox
from router.errors import ApiError
from router.messages import (
    Abandon,
    AboutRequest,
    Close,
    Error,
    Fail,
    FindHome,
    FirstOutput,
    Heard,
    Hello,
    Load,
    Noted,
    Open,
    Opened,
    Pong,
    Progress,
    Pulse,
    RequestMessage,
    Resume,
    Silent,
    SliceDone,
    Submit,
    ToAuthority,
    ToWorker,
)
from router.protocol import Record
from router.tenants.quota import Permit

_HANDLERS: dict[type[AboutRequest], Callable[[OpenRequest, Any], None]] = {
    FindHome: OpenRequest.find_home,
    Submit: OpenRequest.submit,
    Resume: OpenRequest.resume,
    SliceDone: OpenRequest.slice_done,
    FirstOutput: OpenRequest.first_output,
    Silent: OpenRequest.silent,
    Fail: OpenRequest.fail,
    Abandon: OpenRequest.abandon,
    Close: OpenRequest.close,
}

log = logging.getLogger(__name__)


class Hub(Protocol):
    """What a link needs from the authority as a whole."""

    state: AuthorityState
    barrier: Barrier

    def on_messages(self, worker: "WorkerLink", messages: list[ToAuthority] | None) -> None: ...
    def on_pulse(self, worker: "WorkerLink") -> None: ...


class WorkerLink:
    def __init__(self, hub: Hub) -> None:
        self.pid: int | None = None
        self.load = Load()
        self.is_retiring = False
        self.requests: dict[int, OpenRequest] = {}
        self.probes: dict[int, Attempt] = {}
        self.channel: Channel[list[ToWorker], list[ToAuthority]] = Channel(
            list[ToAuthority], lambda messages: hub.on_messages(self, messages)
        )
        self.outbox = Outbox(self.channel.send)
        self.send = self.outbox.add
        self._hub, self._state = hub, hub.state
        self._held: dict[int, list[AboutRequest]] = {}  # the messages of requests whose keys seem to be full

    def handle(self, messages: list[ToAuthority]) -> None:
        for message in messages:
            if isinstance(message, RequestMessage):
                self._deliver(message)
            else:
                self._note(message)

    def lose_all(self) -> list[Record]:
        """Ends everything that the worker held when it went, and returns the records that it can no longer write."""
        for probe in self.probes.values():
            probe.end(None, self._state.now)
        records = [request.lose() for request in self.requests.values()]
        self.requests, self.probes, self._held = {}, {}, {}
        return records

    def _note(self, message: Hello | Progress | Pulse | Heard | Pong) -> None:
        match message:
            case Progress():
                self._note_progress(message)
            case Pulse():
                self.load, self.is_retiring = message.load, message.is_retiring
                self._hub.on_pulse(self)
            case Heard():
                self._note_output(message)
            case Pong():
                self._hub.barrier.note_answer(self)
            case Hello():
                self.pid = message.pid

    def _deliver(self, message: AboutRequest, may_hold: bool = True) -> None:
        number = message.request
        try:
            if request := self.requests.get(number):
                if type(message) is Close:
                    del self.requests[number]
                _HANDLERS[type(message)](request, message)
            elif type(message) is Open:
                self._open(message, may_hold)
            elif number in self._held:
                self._held[number].append(message)
            elif probe := self.probes.get(number):
                self._follow_probe(probe, message)
        except Exception:  # a fault here must fail only this request
            log.exception("the authority failed on a %s message", type(message).__name__)
            self.send(Opened(number, (None, None), Error.of(errors.internal())))

    def _open(self, opening: Open, may_hold: bool) -> None:
        state, number = self._state, opening.request
        quota = state.quotas.find(opening.digest, opening.batch is not None, state.now)
        if quota and quota.is_full and may_hold and not opening.was_granted:
            self._held[number] = [opening]
            self.send(Noted(number, is_granted=False))
            return self._hub.barrier.wait(lambda: self._release(number))
        try:
            if not opening.was_granted:
                if quota is None:
                    raise errors.unknown_key()
                quota.take_request(state.quotas.access.month_ends_at, state.date(), state.now)
        except ApiError as error:
            return self.send(Opened(number, quota.levels() if quota else (None, None), Error.of(error)))
        permit = Permit(quota or state.quotas.anyone)
        self.requests[number] = OpenRequest(state, self.send, opening, permit)
        if opening.needs_answer:
            self.send(Opened(number, permit.quota.levels()))

    def _release(self, number: int) -> None:
        for message in self._held.pop(number, ()):
            self._deliver(message, may_hold=False)

    def _follow_probe(self, probe: Attempt, message: AboutRequest) -> None:
        if isinstance(message, FirstOutput):
            probe.note_first_output(False, self._state.now)
        elif isinstance(message, Close):
            del self.probes[message.request]
            probe.chunks = message.chunks
            probe.end(message.result, self._state.now)

    def _note_progress(self, progress: Progress) -> None:
        for number, chunks in progress.chunks.items():
            if attempt := request.attempt if (request := self.requests.get(number)) else self.probes.get(number):
                attempt.chunks = chunks

    def _note_output(self, heard: Heard) -> None:
        for replica, heard_at in heard.heard_at.items():
            if engine := self._state.models.engines.get(replica):
                engine.last_output_at = max(engine.last_output_at, heard_at)
