"""Files and batches as the API shows them, and the records that the runner keeps of their lines."""

from enum import StrEnum, auto
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct, field

from router.protocol import Record

MAX_FILE_BYTES = 200 << 20
MAX_LINES = 50_000
WINDOW_S = 24 * 3600
KEEP_S = 30 * 24 * 3600  # of a finished batch, and by default of a file
ENDPOINTS = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings")


class File(Struct):
    id: str
    filename: str
    purpose: str
    bytes: int
    created_at: int
    expires_at: int
    object: str = "file"
    status: str = "processed"


class Status(StrEnum):
    VALIDATING = auto()
    IN_PROGRESS = auto()
    CANCELLING = auto()
    COMPLETED = auto()
    FAILED = auto()
    EXPIRED = auto()
    CANCELLED = auto()


class Mistake(Struct):
    code: str
    message: str
    line: int | None = None
    param: str | None = None


class Mistakes(Struct):
    data: list[Mistake]
    object: str = "list"


class Counts(Struct):
    total: int = 0
    completed: int = 0
    failed: int = 0


class InputDetails(Struct):
    cached_tokens: int = 0


class OutputDetails(Struct):
    reasoning_tokens: int = 0


class Tokens(Struct):
    input_tokens: int = 0
    input_tokens_details: InputDetails = field(default_factory=InputDetails)
    output_tokens: int = 0
    output_tokens_details: OutputDetails = field(default_factory=OutputDetails)
    total_tokens: int = 0


class Batch(Struct):
    id: str
    endpoint: str
    input_file_id: str
    metadata: dict[str, str] | None
    created_at: int
    expires_at: int
    object: str = "batch"
    completion_window: str = "24h"
    status: Status = Status.VALIDATING
    model: str | None = None
    errors: Mistakes | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None
    request_counts: Counts = field(default_factory=Counts)
    usage: Tokens = field(default_factory=Tokens)
    in_progress_at: int | None = None
    finalizing_at: int | None = None
    cancelling_at: int | None = None
    completed_at: int | None = None
    failed_at: int | None = None
    expired_at: int | None = None
    cancelled_at: int | None = None

    def enter(self, status: Status, date: float) -> None:
        self.status = status
        setattr(self, f"{status}_at", int(date))

    def count(self, result: "Result") -> None:
        self.request_counts.completed += result.is_success
        self.request_counts.failed += not result.is_success
        if usage := result.record and result.record.usage:
            tokens = self.usage
            tokens.input_tokens += usage.prompt_tokens
            tokens.input_tokens_details.cached_tokens += usage.cached_tokens
            tokens.output_tokens += usage.completion_tokens
            tokens.output_tokens_details.reasoning_tokens += result.reasoning_tokens
            tokens.total_tokens = tokens.input_tokens + tokens.output_tokens


class Line(NamedTuple):
    rank: bytes  # lines that share a prefix have ranks that share one
    number: int
    custom_id: str
    offset: int  # of its body in the input file
    size: int
    most_prompt_tokens: int
    most_output_tokens: int


class Result(NamedTuple):
    line: Line
    json: bytes  # its line in the output file or the error file
    is_success: bool = False
    record: Record | None = None  # None if the line never ran
    reasoning_tokens: int = 0

    @property
    def cost_nano(self) -> int:
        return self.record.cost_nano if self.record else 0


def result_json(request_id: str, line: Line, response: dict[str, Any] | None, error: Mistake | None = None) -> bytes:
    cause = error and {"code": error.code, "message": error.message}
    fields = {"id": f"batch_req_{request_id}", "custom_id": line.custom_id, "response": response, "error": cause}
    return msgspec.json.encode(fields).translate(None, b"\r\n") + b"\n"  # an engine's JSON may span several lines
