"""What an authority leaves to its successor in an upgrade: the keys' limits, the cached prefixes and the conversations.

The successor is of another version. If it cannot read this, it starts afresh, as it would after a crash.
"""

import logging

import msgspec
from msgspec import Struct

from router.admission.conversations.tracker import SavedConversation
from router.authority.state import AuthorityState
from router.tenants.headers import Levels

log = logging.getLogger(__name__)


class _Memory(Struct):
    saved_at: float
    quotas: dict[str, tuple[Levels, int]]  # each key's levels and spending, by its digest
    prefixes: dict[str, tuple[list[int], float]]  # by replica
    conversations: dict[str, list[SavedConversation]]  # by model


def save(state: AuthorityState) -> bytes:
    """Call this once every request has ended."""
    admissions = {name: model.admission for name, model in state.models.bases.items()}
    memory = _Memory(
        state.now,
        {digest: quota.save(state.now) for digest, quota in state.quotas.by_digest.items()},
        {replica.name: replica.prefixes.save() for each in admissions.values() for replica in each.fleet.replicas},
        {name: each.conversations.save() for name, each in admissions.items()},
    )
    return msgspec.msgpack.encode(memory)


def restore(state: AuthorityState, saved: bytes) -> None:
    """Call this after the first snapshot, and before any request."""
    try:
        memory = msgspec.msgpack.decode(saved, type=_Memory)
    except msgspec.DecodeError as error:
        return log.warning("the last authority's memory cannot be read: %s", error)
    for digest in memory.quotas.keys() & state.quotas.by_digest.keys():
        state.quotas.by_digest[digest].restore(*memory.quotas[digest], memory.saved_at)
    for name, model in state.models.bases.items():
        replicas = {replica.name: replica for replica in model.admission.fleet.replicas}
        for replica in replicas.keys() & memory.prefixes.keys():
            replicas[replica].prefixes.add(*memory.prefixes[replica])
        model.admission.conversations.restore(memory.conversations.get(name, []), replicas)
