"""What streamed and unstreamed answers share: their outcome, and one reading of their usage."""

from collections.abc import Callable
from dataclasses import dataclass

from router.admission.ticket import Result
from router.dialects.chat import CHAT, Chat, Json, count
from router.errors import ApiError, EngineError
from router.protocol import Usage


@dataclass(slots=True)
class Presentation:
    """How an answer is shown to its client."""

    dialect: Chat = CHAT
    wants_usage: bool = True
    model: str = ""  # replaces the engine's name for the model, unless it is empty
    hides_token_ids: bool = False  # the router asked for token ids, and the client did not
    # Corrects the engine's counts, for the client and for the bill, if the router changed the engine's work.
    restate: Callable[[Usage], Usage] | None = None
    previous_response_id: str | None = None  # the engine got the stored items in its place, and cannot repeat it
    results: list[bytes] | None = None  # for a stored response: gets the JSON of each finished item, and of the whole


class Answer:
    def __init__(self, presentation: Presentation) -> None:
        self.presentation = presentation
        self.whole = False  # the client has been given the whole answer
        self.error: ApiError | EngineError | None = None  # what ended the answer early
        self.chunks = 0  # the events that carried tokens
        self.engine_ttft_s: float | None = None
        self._counts: Json = {}  # as the engine gave them
        self._counted_at = -1  # the chunks that had arrived by then

    def feed(self, data: bytes, last: bool) -> bytes:
        """Takes the next bytes of the engine's body, and returns the bytes that the client may have now."""
        raise NotImplementedError

    def usage(self, likely_prompt_tokens: int, likely_cached_tokens: int = 0) -> Usage:
        """Returns the engine's counts if they cover the output, and otherwise an estimate from the chunks."""
        usage = self.presentation.dialect.usage(self._counts)
        if not self._is_counted:
            prompt_tokens = usage.prompt_tokens or likely_prompt_tokens
            cached_tokens = min(usage.cached_tokens or likely_cached_tokens, prompt_tokens)
            usage = Usage(prompt_tokens, cached_tokens, max(self.chunks, usage.completion_tokens), estimated=True)
        restate = self.presentation.restate
        return restate(usage) if restate else usage

    def result(self) -> Result | None:
        """Returns what the engine really did, for admission to learn from."""
        if not self.whole:
            return None
        if not self._is_counted:
            return Result(0, self.chunks, None, self.engine_ttft_s)
        counts, usage = self._counts, self.presentation.dialect.usage(self._counts)
        details = counts.get("prompt_tokens_details") or counts.get("input_tokens_details") or counts
        has_cached = "cached_tokens" in details or "cache_read_input_tokens" in details
        cached = usage.cached_tokens if has_cached else None
        return Result(usage.prompt_tokens, usage.completion_tokens, cached, self.engine_ttft_s)

    @property
    def _is_counted(self) -> bool:
        """Whether the counts came after the output. Those that open a stream say nothing of its length."""
        return self._counted_at == self.chunks or (self.whole and self._counted_at > 0)

    def _note_usage(self, envelope: Json) -> bool:
        """Notes the usage and the timings in a document, and corrects that usage. Returns whether it has changed."""
        if isinstance(timings := envelope.get("metrics"), dict) and timings.get("time_to_first_token_ms") is not None:
            self.engine_ttft_s = (count(timings, "time_to_first_token_ms") + count(timings, "queue_time_ms")) / 1000
        if not (counts := envelope.get("usage")):
            return False
        dialect, restate = self.presentation.dialect, self.presentation.restate
        merged = self._counts | {name: value for name, value in counts.items() if value is not None}
        if not (told := dialect.usage(merged)).prompt_tokens:  # Ollama puts a usage of zeros in every chunk
            return False
        self._counts, self._counted_at = merged, self.chunks
        if not restate or (restated := restate(told)) == told:
            return False
        dialect.write_usage(counts, restated)
        return True

    def _rename(self, envelope: Json) -> bool:
        """Gives the model the name that callers use, and returns whether the document has changed."""
        name = self.presentation.model
        if is_wrong := bool(name) and envelope.get("model", name) != name:
            envelope["model"] = name
        return is_wrong


def cap_cached(share: float) -> Callable[[Usage], Usage]:
    """Returns the correction for a prompt that was prefilled in slices, which the engine reports as a cache hit."""

    def restate(usage: Usage) -> Usage:
        cached_tokens = min(usage.cached_tokens, round(share * usage.prompt_tokens))
        return Usage(usage.prompt_tokens, cached_tokens, usage.completion_tokens, usage.estimated)

    return restate
