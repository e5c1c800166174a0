"""A worker's end of its link to the authority.

When the authority ends, the worker connects again and tells the next authority of every open request. Running streams
notice nothing, and requests that were waiting for admission wait a little longer.
"""

import asyncio
import itertools
import math
import os
import socket
from collections.abc import Awaitable, Callable

from router import errors
from router.channel import Channel, Outbox
from router.errors import ApiError
from router.messages import Configure, Hello, Open, Ping, Pong, Pool, Progress, SendProbe, ToAuthority, ToWorker
from router.protocol import KeySpec
from router.session import Session

PROGRESS_S = 0.02  # the longest that a watched stream's chunk count waits to be sent; less than an engine step
MAX_OUTAGE_S = 15.0  # with no authority for longer, requests get a 503 instead of waiting
TURNS_TO_END = 4  # the turns of the event loop from a request's last byte, or its client's leaving, to its Close

Dial = Callable[[], Awaitable[socket.socket]]


class AuthorityLink:
    def __init__(
        self, dial: Dial, on_news: Callable[[Configure | Pool | SendProbe], None], clock: Callable[[], float]
    ) -> None:
        self.sessions: dict[int, Session] = {}
        self.is_up = False  # the present authority has spoken
        self._heard_at = clock()
        self._outage_began_at, self._outage_ended_at = self._heard_at, math.inf  # the latest time with no authority
        self._dial = dial
        self._on_news = on_news
        self._clock = clock
        self._numbers = itertools.count()
        self._channel: Channel[list[ToAuthority], list[ToWorker]] | None = None
        self._outbox = Outbox(self._send_messages)
        self.send = self._outbox.add
        self._chunks: dict[int, int | None] = {}
        self._lost = asyncio.Event()
        self._give_up_at = math.inf
        self._loop = asyncio.get_running_loop()

    @property
    def has_requests(self) -> bool:
        return any(number >= 0 for number in self.sessions)

    async def run(self) -> None:
        while True:
            self._lost.clear()
            channel: Channel[list[ToAuthority], list[ToWorker]] = Channel(list[ToWorker], self._on_messages)
            await channel.connect(await self._dial())
            self.flush()  # these messages were for the last authority
            self._channel, sessions = channel, list(self.sessions.values())
            channel.send([Hello(os.getpid()), *(message for each in sessions for message in each.restoration())])
            for session in sessions:
                session.ask_again()
            await self._lost.wait()

    def begin(self, request_id: str, key: KeySpec, route: str, batch: str | None) -> Session:
        """Returns a new request's session, which has not yet sent anything."""
        self.require_authority()
        return Session(self, Open(next(self._numbers), request_id, key.digest, route, batch=batch), key)

    def require_authority(self) -> None:
        if not self.is_up and self._clock() >= self._give_up_at:
            raise errors.no_authority()

    def outage_met(self, arrived_at: float) -> float:
        """Returns the start of the outage that a request has waited in since it arrived, or infinity if it met none."""
        return self._outage_began_at if arrived_at < self._outage_ended_at else math.inf

    def note_chunks(self, request: int, chunks: int | None) -> None:
        if not self._chunks:
            self._loop.call_later(PROGRESS_S, self.flush)
        self._chunks[request] = chunks

    def flush(self) -> None:
        self._outbox.flush()
        self._send_messages([])

    def enforce_deadline(self, now: float) -> None:
        if now >= self._give_up_at:
            self.fail_waiting(errors.no_authority)

    def fail_waiting(self, error: Callable[[], ApiError]) -> None:
        for session in list(self.sessions.values()):
            session.stop_waiting(error())

    def close(self) -> None:
        self.flush()
        if self._channel:
            self._channel.close()

    def _send_messages(self, messages: list[ToAuthority]) -> None:
        if self._chunks:
            messages, self._chunks = [Progress(self._chunks), *messages], {}
        if messages and self._channel:
            self._channel.send(messages)

    def _on_messages(self, messages: list[ToWorker] | None) -> None:
        if messages is None:
            return self._on_loss()
        self._heard_at = self._clock()
        if not self.is_up:
            self.is_up, self._outage_ended_at, self._give_up_at = True, self._heard_at, math.inf
        for message in messages:
            if isinstance(message, (Configure, Pool, SendProbe)):
                self._on_news(message)
            elif isinstance(message, Ping):
                self._pong(TURNS_TO_END)
            elif session := self.sessions.get(message.request):
                session.receive(message)

    def _pong(self, turns: int) -> None:
        if turns:
            self._loop.call_soon(self._pong, turns - 1)
        else:
            self.send(Pong())

    def _on_loss(self) -> None:
        self._channel, self.is_up = None, False
        self._outage_began_at, self._outage_ended_at = self._heard_at, math.inf
        self._give_up_at = min(self._give_up_at, self._clock() + MAX_OUTAGE_S)
        for session in list(self.sessions.values()):
            session.on_link_lost()
        self._lost.set()
