"""A worker that takes its requests from clients' connections."""

import socket
import time
from collections.abc import Callable

from router.api.app import build_app
from router.channel import Channel
from router.http.listener import Handoff, Listener
from router.link import Dial
from router.messages import Configure, Load, Pool, Pulse, SendProbe
from router.protocol import WorkerCommand, WorkerReport
from router.worker_core import WorkerCore


class Worker(WorkerCore):
    def __init__(
        self,
        listening: socket.socket,
        channel: Channel[WorkerReport, WorkerCommand],
        dial: Dial,
        handoff: Handoff | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        super().__init__(channel, dial, clock)
        self.listener = Listener(listening, build_app(self.state), clock, handoff)

    async def check(self, now: float) -> None:
        self.listener.tick(now)
        await super().check(now)

    @property
    def _is_drained(self) -> bool:
        connections = self.listener.connections
        if self.state.closing:
            return not any(client.serving or client.flow.write_paused for client in connections)
        return self.listener.is_retiring and self.listener.is_empty and not self.link.has_requests

    def _describe_load(self) -> Pulse:
        budgets = self.state.body_budget, self.state.answer_budget, self.state.transcript_budget
        return Pulse(
            Load(len(self.listener.connections), *(it.held_bytes for it in budgets)), self.listener.is_retiring
        )

    def _begin_to_stop(self, has_successor: bool) -> None:
        if has_successor:
            self.listener.retire()
        else:
            self.state.closing = True

    async def _close_clients(self) -> None:
        self.listener.close()

    def _on_news(self, news: Configure | Pool | SendProbe) -> None:
        super()._on_news(news)
        if isinstance(news, Pool):
            self.listener.share_with(news.other_workers, news.others.connections)
