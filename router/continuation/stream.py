"""What the router keeps of one client's stream, so that it can continue the stream on another replica."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from router.admission.ticket import Demand
from router.answers.answer import Presentation
from router.answers.stream import StreamedAnswer
from router.answers.transcript import Transcript, finds_room
from router.continuation import ways
from router.continuation.draft import Draft, read_draft
from router.continuation.splice import ContinuedAnswer, Seam
from router.dialects.requests import Request
from router.memory import Budget, Claim
from router.protocol import ReplicaSpec

PIECE_BYTES = 128  # about what one token of a draft takes in memory


class _Leg:
    """One engine's part of the stream."""

    answer: StreamedAnswer

    def __init__(self, budget: Budget, way: ways.Way | None) -> None:
        self.transcript = Transcript(budget)
        self.way = way


class ContinuableStream:
    def __init__(self, request: Request, budget: Budget) -> None:
        self._request = request
        self._budget = budget
        self._leg: _Leg | None = None  # the one whose output the client got last
        self._trial: _Leg | None = None  # the one that has no output yet
        self._vocabulary = ""
        self._cached_share = 0.0
        self._body_claim = Claim(budget)

    def begin(self, presentation: Presentation) -> StreamedAnswer:
        """Returns the reader for an attempt from the start."""
        leg = self._try(None)
        leg.answer = StreamedAnswer(presentation, transcript=leg.transcript)
        return leg.answer

    def continuations(
        self, presentation: Presentation, replica: ReplicaSpec
    ) -> Iterator[tuple[Request, StreamedAnswer]]:
        """Yields each request that may make the replica go on, with the reader of its answer."""
        draft = self.draft()
        assert self._leg and draft
        before = self._leg.answer
        text = "".join(before.texts) if isinstance(before, ContinuedAnswer) else draft.text
        seam = Seam(self._request.route.path == ways.CHAT_PATH, before.opening, before.latest, text, self._cached_share)
        for way in ways.ways(self._request, draft, self._vocabulary, replica):
            leg = self._try(way)
            leg.answer = ContinuedAnswer(presentation, way, seam, leg.transcript)
            yield way.request, leg.answer

    def adopt(self, vocabulary: str, cached_share: float, body_bytes: int) -> None:
        """Records that the client has output from the latest attempt. The request's fields keep all its body alive."""
        leg = self._trial
        assert leg
        if self._leg:
            self._leg.transcript.drop()
        else:
            self._cached_share = cached_share
            if not finds_room(self._body_claim, body_bytes):
                self._body_claim.release()
                self._request.fields.clear()
                leg.transcript.drop()
        self._leg, self._trial, self._vocabulary = leg, None, vocabulary
        if leg.way:
            leg.transcript.reserve(leg.way.request.size + PIECE_BYTES * len(leg.way.start.pieces))

    def draft(self) -> Draft | None:
        """Returns what the client has, or None if that cannot be continued."""
        if not (self._leg and self._leg.transcript.is_kept):
            return None
        start = self._leg.way.start if self._leg.way else None
        return read_draft(self._leg.transcript.events(), self._request.route.dialect, start)

    def remaining_demand(self, draft: Draft) -> Demand:
        """Returns the demand of the stream's rest, which is no new turn of a conversation and may not be refused."""
        demand, generated = self._request.demand, draft.reasoning_tokens + len(draft.pieces)
        return replace(
            demand,
            text=demand.text._replace(token_ids=demand.text.token_ids + generated),
            max_tokens=demand.max_tokens and max(demand.max_tokens - generated, 1),
            min_tokens=max(demand.min_tokens - generated, 0),
            history=(),
            conversation_id=None,
            can_fall_back=False,
            is_continuation=True,
        )

    def is_sure_on(self, replicas: Sequence[ReplicaSpec]) -> bool:
        """Returns whether each of the replicas could continue the stream, with no need to repeat any of it."""
        draft = self.draft()
        return draft is not None and all(ways.is_sure(self._request, draft, self._vocabulary, it) for it in replicas)

    def close(self) -> None:
        self._body_claim.release()
        for leg in filter(None, (self._leg, self._trial)):
            leg.transcript.drop()

    def _try(self, way: ways.Way | None) -> _Leg:
        if self._trial:
            self._trial.transcript.drop()
        self._trial = _Leg(self._budget, way)
        return self._trial
