"""Recognizes the turns of one conversation, and keeps each conversation's hold on the replica that has its prefix.

A request continues a conversation of the same API key if its messages extend a prompt that the pool served, or if it
has the same conversation id. A conversation can only be found between its turns, so it has one turn at a time.
"""

import random
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import islice
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from router.admission import tuning
from router.admission.estimate.habits import Habit
from router.admission.replica.holds import Outlook
from router.admission.replica.state import ReplicaState
from router.admission.ticket import Caller, Demand

MAX_REMEMBERED = 50_000  # the limit on conversations with one turn, and also on longer conversations
MAX_COMPARED = 16  # of the conversations that have the same prompt, the most whose ids are compared with a request's
MAX_SAVED = 10_000  # for each model

_Mark = tuple[str, int | str | None]  # an API key's name, with a prompt's hash or a conversation id


class Link(Enum):
    """How a turn is related to its conversation."""

    FIRST = auto()
    EXTENSION = auto()  # its prompt begins with the previous turn's prompt
    REWRITE = auto()  # it replaces the previous turn, changes its prefix, or has only the id in common with it
    ASIDE = auto()  # a small request with the same id, such as one for a title; the hold stays as it is


@dataclass(eq=False, slots=True)
class Conversation:
    outlook: Outlook
    turns: int = 0  # the turns that were served
    blocks: int = 0  # the blocks of the latest prompt
    landmark: Sequence[int] = ()  # one of those blocks, which shows whether the next prompt keeps the prefix
    home: ReplicaState | None = None  # the replica that has its hold
    prompts: Sequence[_Mark] = ()  # the prompts that its next turn may extend
    parent: _Mark | None = None  # the prompt that its latest turn extended, from which that turn may be sent again
    name: _Mark | None = None  # the id that its caller gave it
    has_aside: bool = False
    id: str = field(default_factory=lambda: f"{random.getrandbits(48):012x}")

    @property
    def marks(self) -> set[_Mark]:
        return {*self.prompts, self.parent} if self.parent else set(self.prompts)

    def is_prefix_of(self, demand: Demand) -> bool:
        """Returns whether the request keeps the latest prompt's prefix, which a replica has therefore computed."""
        return self.landmark == _landmark(demand, self.blocks)


class Turn(Struct, frozen=True):
    """A request's place in a conversation."""

    conversation: Conversation
    number: int
    link: Link
    parent: _Mark | None = None
    has_priority: bool = False  # it goes ahead of other API keys, whatever their fair shares

    @property
    def is_likely_followed(self) -> bool:
        return bool(self.conversation.outlook.habit.chance(self.number))


class SavedConversation(Struct, array_like=True):
    """A paused conversation, as it is passed to the next authority. Conversation and Outlook explain the fields."""

    caller: Caller | None
    looks_like_agent: bool
    outlook: tuple[int, float, float, float | None]
    turns: int
    blocks: int
    landmark: tuple[int, ...]
    home: str | None
    prompts: list[_Mark]
    parent: _Mark | None
    name: _Mark | None
    id: str


class _Match(NamedTuple):
    """A paused conversation, and its prompt that a request extends."""

    conversation: Conversation
    prompt: _Mark
    messages: int  # how many of the request's latest messages belong to that prompt


class Conversations:
    def __init__(self) -> None:
        self._habits: dict[_Mark, Habit] = {}
        self._by_prompt: dict[_Mark, dict[Conversation, None]] = {}  # equal prompts can begin several conversations
        self._by_id: dict[_Mark, Conversation] = {}
        self._keys_with_lasting_ids: set[str] = set()  # other API keys may send a new id with every turn
        self._favored: dict[str, Turn] = {}  # for each API key, the one turn that has priority without earning it
        # The paused conversations, oldest first. A flood of one-shot requests only displaces those with one turn.
        self._paused: tuple[OrderedDict[Conversation, None], ...] = OrderedDict(), OrderedDict()

    def closeness(self, demand: Demand) -> tuple[int, bool]:
        """Returns how many of the request's messages a paused conversation has, and whether it has its id too."""
        if demand.flex or not (match := self._match(demand)):
            return 0, False
        return match.messages, match.conversation.name == _mark(demand, demand.conversation_id)

    def begin_turn(self, demand: Demand, tokens: float, is_overdrawn: bool, now: float) -> Turn | None:
        """Returns the request's turn in a live conversation or in a new one, or None if it cannot have a next turn.

        A turn earns priority if it extends its conversation, unless its key's holds are far over the key's fair share.
        """
        if demand.flex or not demand.streams or not (demand.history or demand.conversation_id):
            return None
        name = _mark(demand, demand.conversation_id)
        if named := self._by_id.get(name):
            self._keys_with_lasting_ids.add(name[0])
        turn = self._recognize(demand, tokens, named)
        conversation = turn.conversation
        if demand.conversation_id and not (named or conversation.name):  # an id names one conversation at most
            conversation.name, self._by_id[name] = name, conversation
        if turn.link is Link.FIRST:
            return turn
        if turn.link is Link.ASIDE:
            conversation.has_aside = True
        else:
            self._resume(conversation, demand, now)
        prioritized = replace(turn, has_priority=True)
        has_earned = turn.link is Link.EXTENSION and not is_overdrawn
        return prioritized if has_earned or self._favored.setdefault(name[0], prioritized) is prioritized else turn

    def settle(self, turn: Turn, replica: ReplicaState, tokens: float, cached: float) -> None:
        """Moves the conversation's hold to the replica that has begun on this turn."""
        conversation = turn.conversation
        outlook = replace(conversation.outlook, tokens=tokens)
        if turn.link is Link.FIRST and not conversation.home:
            outlook = replace(outlook, shared_tokens=cached)
        if turn.link is not Link.ASIDE:
            _move(conversation, replica, outlook)

    def end_turn(self, turn: Turn, demand: Demand, output_tokens: float | None, now: float) -> None:
        """Pauses the conversation until its next turn. `output_tokens` is None if this turn was not served."""
        conversation, is_served = turn.conversation, output_tokens is not None
        if self._favored.get(key_name := _mark(demand, None)[0]) is turn:
            del self._favored[key_name]
        if turn.link is Link.ASIDE:
            conversation.has_aside = False
            if not (is_served and self._is_paused(conversation)):
                return
            self._unlist(conversation)
        elif output_tokens is not None:
            _note_served(turn, demand, output_tokens)
        if is_served:
            # A turn that extends nothing may have been a detour, so the earlier prompt can still be extended too.
            earlier = [] if turn.parent else conversation.prompts[-1:]
            conversation.prompts = [(key_name, demand.history[-1]), *earlier] if demand.history else earlier
            conversation.parent = turn.parent
        self._pause(conversation, now)

    def rehome(self, leaving: ReplicaState, others: Sequence[ReplicaState]) -> None:
        """Moves the holds of a replica that takes no more requests, so that newcomers do not take their room."""
        for conversation, outlook in list(leaving.holds.outlooks.items()):
            assert isinstance(conversation, Conversation)
            _move(conversation, min(others, key=lambda other: other.holds.load, default=None), outlook)

    def forget_old(self, now: float) -> None:
        for paused in self._paused:
            while paused and now > ((oldest := next(iter(paused))).outlook.paused_at or 0) + tuning.LIVE_S:
                self._forget(oldest)

    def save(self) -> list[SavedConversation]:
        """Returns the latest paused conversations. Those with several turns are preferred."""
        return [
            SavedConversation(
                it.outlook.caller,
                it.outlook.habit.looks_like_agent,
                (it.outlook.turn, it.outlook.tokens, it.outlook.shared_tokens, it.outlook.paused_at),
                it.turns,
                it.blocks,
                tuple(it.landmark),
                it.home.name if it.home else None,
                list(it.prompts),
                it.parent,
                it.name,
                it.id,
            )
            for it in [*self._paused[0], *self._paused[1]][-MAX_SAVED:]
        ]

    def restore(self, saved: list[SavedConversation], replicas: Mapping[str, ReplicaState]) -> None:
        for it in saved:
            outlook = Outlook(it.caller, self._habit(it.caller, it.looks_like_agent), *it.outlook)
            marks = it.prompts, it.parent, it.name
            conversation = Conversation(outlook, it.turns, it.blocks, it.landmark, replicas.get(it.home or ""), *marks)
            conversation.id = it.id
            if it.name:
                self._by_id[it.name] = conversation
            self._pause(conversation, outlook.paused_at or 0)

    def _habit(self, caller: Caller | None, looks_like_agent: bool) -> Habit:
        kind = caller.name if caller else "", looks_like_agent
        return self._habits.get(kind) or self._habits.setdefault(kind, Habit(looks_like_agent))

    def _match(self, demand: Demand) -> _Match | None:
        """Finds the longest prompt that the request extends. A fork that has its own id must not take the original."""
        name = _mark(demand, demand.conversation_id)
        named, has_own_id = self._by_id.get(name), demand.conversation_id and name[0] in self._keys_with_lasting_ids
        for messages in range(len(demand.history) - 1, 0, -1):
            extended = self._by_prompt.get(prompt := _mark(demand, demand.history[messages - 1]), {})
            if named and named in extended:
                return _Match(named, prompt, messages)
            for conversation in islice(extended, MAX_COMPARED):
                if not (has_own_id and conversation.name):
                    return _Match(conversation, prompt, messages)
        return None

    def _recognize(self, demand: Demand, tokens: float, named: Conversation | None) -> Turn:
        if match := self._match(demand):
            found, parent, _ = match
            extends = parent in found.prompts and found.is_prefix_of(demand)
            return Turn(found, found.turns + 1, Link.EXTENSION if extends else Link.REWRITE, parent)
        if named and self._is_paused(named):
            is_small = tokens < tuning.ASIDE_SHARE * named.outlook.tokens
            if not (is_small and named.has_aside):
                return Turn(named, named.turns + 1, Link.ASIDE if is_small else Link.REWRITE)
        habit = self._habit(demand.caller, demand.has_tools or bool(demand.conversation_id))
        return Turn(Conversation(Outlook(demand.caller, habit, 1, tokens, 0)), 1, Link.FIRST)

    def _is_paused(self, conversation: Conversation) -> bool:
        return conversation in self._paused[conversation.turns > 1]

    def _resume(self, conversation: Conversation, demand: Demand, now: float) -> None:
        outlook = conversation.outlook
        self._unlist(conversation)
        if outlook.turn == conversation.turns and outlook.paused_at is not None:  # otherwise this turn is a retry
            outlook.habit.note_return(conversation.turns, now - outlook.paused_at)
        outlook = replace(outlook, caller=demand.caller, turn=conversation.turns + 1, paused_at=None)
        _move(conversation, conversation.home, outlook)

    def _pause(self, conversation: Conversation, now: float) -> None:
        _move(conversation, conversation.home, replace(conversation.outlook, paused_at=now))
        for mark in conversation.marks:
            self._by_prompt.setdefault(mark, {})[conversation] = None
        (paused := self._paused[conversation.turns > 1])[conversation] = None
        if not conversation.turns:
            self._forget(conversation)
        elif len(paused) > MAX_REMEMBERED:
            self._forget(next(iter(paused)))

    def _forget(self, conversation: Conversation) -> None:
        self._unlist(conversation)
        _move(conversation, None, conversation.outlook)
        if conversation.name:
            del self._by_id[conversation.name]

    def _unlist(self, conversation: Conversation) -> None:
        del self._paused[conversation.turns > 1][conversation]
        for mark in conversation.marks:
            del self._by_prompt[mark][conversation]
            if not self._by_prompt[mark]:
                del self._by_prompt[mark]


def _mark(demand: Demand, value: int | str | None) -> _Mark:
    return demand.caller.name if demand.caller else "", value


def _note_served(turn: Turn, demand: Demand, output_tokens: float) -> None:
    conversation, blocks = turn.conversation, len(demand.blocks)
    outlook = conversation.outlook
    outlook.habit.note_answer(turn.number, output_tokens)
    if turn.link is Link.EXTENSION and blocks:
        outlook.habit.note_growth(outlook.tokens * max(blocks - conversation.blocks, 0) / blocks)
    conversation.turns, conversation.blocks, conversation.landmark = turn.number, blocks, _landmark(demand, blocks)


def _landmark(demand: Demand, blocks: int) -> Sequence[int]:
    """Returns a block that lies well within the first `blocks`, because clients may rewrite their last messages."""
    return tuple(demand.blocks[: blocks * 3 // 4][-1:])


def _move(conversation: Conversation, home: ReplicaState | None, outlook: Outlook) -> None:
    if conversation.home:
        conversation.home.holds.drop(conversation)
    conversation.home, conversation.outlook = home, outlook
    if home:
        home.holds.put(conversation, outlook)
