"""Sends the probes that the authority asks for. They take the same path as a caller's request, but leave no record."""

import asyncio
import logging
from typing import Any

import msgspec

from router.admission.estimate.text import Text
from router.admission.ticket import Demand
from router.answers.answer import Answer, Presentation
from router.answers.stream import StreamedAnswer
from router.dialects.requests import PROBE_ROUTES, Request
from router.errors import ApiError, EngineError, Fault
from router.messages import Close, DismissProbe, Open, SendProbe, ToSession
from router.request.attempt import Attempt, CutError
from router.session import Link, Session
from router.state import WorkerState
from router.upstream.sink import NullSink

log = logging.getLogger(__name__)


class ProbeSession(Session):
    """The authority has already placed a probe, so a probe asks nothing. It can only be dismissed."""

    def __init__(self, link: Link, number: int) -> None:
        super().__init__(link, Open(number, "", "", ""))
        self.is_dismissed = False
        link.sessions[number] = self

    def receive(self, message: ToSession) -> None:
        if isinstance(message, DismissProbe):
            self._dismiss()
        else:
            super().receive(message)

    def on_link_lost(self) -> None:
        del self.link.sessions[self.number]  # the next authority numbers its own probes
        self._dismiss()

    def _dismiss(self) -> None:
        self.is_dismissed = True
        if self.running:
            self.running.cut()


class ProbeSender:
    def __init__(self, state: WorkerState) -> None:
        self._state = state
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, probe: SendProbe) -> None:
        session = ProbeSession(self._state.link, probe.request)
        self._tasks.add(task := asyncio.create_task(self._send(probe, session)))
        task.add_done_callback(self._tasks.discard)

    async def _send(self, probe: SendProbe, session: ProbeSession) -> None:
        request, attempt = _request(probe), Attempt(self._state, session)
        attempt.replica, answer = probe.replica, (StreamedAnswer if request.is_streamed else Answer)(Presentation())
        try:
            with attempt:
                if not session.is_dismissed:
                    await attempt.run(request, NullSink(), answer, lambda _: None)
        except CutError:
            pass
        except EngineError as error:
            if error.fault is not Fault.MOVED:
                log.warning("replica %s failed a probe: %s", probe.replica, error)
        except ApiError as error:
            log.warning("replica %s answered a probe with %d: %.300s", probe.replica, error.status, error.body)
        finally:
            session.close(Close(probe.request, *attempt.summary()))


def _request(probe: SendProbe) -> Request:
    fields: dict[str, Any] = {
        "generate": {
            "prompt": probe.text,
            "max_tokens": probe.max_tokens,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        },
        "embed": {"input": probe.text},
        "rerank": {"query": probe.text.partition(" ")[0], "documents": [probe.text]},
    }[probe.task]  # type: ignore[assignment]
    raw = {name: msgspec.Raw(msgspec.json.encode(value)) for name, value in fields.items()}
    return Request(PROBE_ROUTES[probe.task], probe.model, False, Demand(Text()), raw, probe.task == "generate")
