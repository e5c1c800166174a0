"""What a worker asks the control plane, which has the ledger and the stored responses.

An `owner` is a key's digest. The comment beside each question names the type of its answer.
"""

from msgspec import Struct

REPEAT_MARK = "-again-"  # in a listing, this and a position follow the id of an item that a conversation repeats


class Item(Struct, frozen=True, array_like=True, gc=False):
    """An input or output item of the Responses API."""

    id: str
    digest: str  # of its JSON, so that the turns of a conversation share one copy
    json: bytes


class Keep(Struct, frozen=True):
    """A response to store. It needs no answer."""

    owner: str
    id: str
    fields: bytes  # a JSON object with the fields that differ from one response to the next
    settings: Item  # a JSON object with its tools and instructions
    input: list[Item]  # the whole conversation before it
    output: list[Item]
    streamed: list[Item]  # the output as its events gave it, because vLLM gives it other ids in the end

    @property
    def items(self) -> list[Item]:
        return [self.settings, *self.input, *self.output, *self.streamed]


class _Question(Struct, frozen=True, tag=True):
    pass


class CostsOf(_Question, frozen=True):  # dict[str, int]: nano-dollars by request id
    key: str
    request_ids: list[str]


class SpendingOf(_Question, frozen=True):  # Spent
    key: str


class FindResponse(_Question, frozen=True):  # Keep | None
    owner: str
    id: str
    with_input: bool


class ListInput(_Question, frozen=True):  # list[Item] | None: a page with unique ids, unless the response is unknown
    owner: str
    id: str
    after: str | None
    count: int
    is_newest_first: bool


class FindItems(_Question, frozen=True):  # list[Item] | None: those that were found, unless they are too large
    owner: str
    ids: list[str]


class DeleteResponse(_Question, frozen=True):  # bool: whether it was there
    owner: str
    id: str


AboutResponses = FindResponse | ListInput | FindItems | DeleteResponse
Question = CostsOf | SpendingOf | AboutResponses


class Spent(Struct, frozen=True):
    month_nano: int = 0
    credit_left_nano: int | None = None  # None unless the key is prepaid


class Ask(Struct, frozen=True):
    serial: int
    question: Question


class Reply(Struct, frozen=True, tag=True):
    serial: int
    answer: bytes | None  # in MessagePack; None if the control plane has none now
    is_busy: bool = False  # too many earlier questions are still being answered
