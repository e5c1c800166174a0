"""The sockets and locks that the process of `pool up` holds for as long as the pool runs, through every upgrade."""

import os
import secrets
import socket
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pool.control.ports import Ports
from pool.node.child import keep_descriptor
from pool.store.folder import StateFolder

_SOCKETS = ("api", "ops", "admin", "authority", "taking", "passing")
_LOCKS = ("pool_lock", "run_lock")


@dataclass(frozen=True)
class Holdings:
    run: Path
    api: socket.socket
    ops: socket.socket
    admin: socket.socket
    authority: socket.socket  # The router's workers connect to this socket.
    taking: socket.socket  # They pass clients' connections to each other over this pair.
    passing: socket.socket
    pool_lock: int
    run_lock: int
    hash_seed: int  # A prompt must have the same hashes in every worker, and callers must not know them.

    @property
    def ports(self) -> Ports:
        return Ports(self.api, self.ops)

    def keep(self, undo: ExitStack) -> dict[str, int]:
        """Returns descriptors that stay open through an exec."""
        descriptors = {it: getattr(self, it).fileno() for it in _SOCKETS} | {it: getattr(self, it) for it in _LOCKS}
        return {name: keep_descriptor(descriptor, undo) for name, descriptor in descriptors.items()}

    @classmethod
    @contextmanager
    def opened(cls, folder: StateFolder, ports: Ports, pool_lock: int) -> Iterator[Self]:
        """Makes the run folder, and the sockets in it."""
        with folder.running() as run_lock, ExitStack() as stack:
            admin, authority = (
                stack.enter_context(socket.create_server(str(path), family=socket.AF_UNIX, backlog=1024))
                for path in (folder.admin_socket, folder.run / "router.sock")
            )
            folder.admin_socket.chmod(0o600)
            taking, passing = map(stack.enter_context, socket.socketpair(type=socket.SOCK_DGRAM))
            seed = 1 + secrets.randbelow(2**32 - 1)
            yield cls(folder.run, ports.api, ports.ops, admin, authority, taking, passing, pool_lock, run_lock, seed)

    @classmethod
    def inherited(cls, run: Path, descriptors: Mapping[str, int], hash_seed: int) -> Self:
        """Uses copies of the descriptors, so that the old version still has them if this version fails."""
        api, ops, admin, authority, taking, passing = (socket.socket(fileno=os.dup(descriptors[it])) for it in _SOCKETS)
        pool_lock, run_lock = (os.dup(descriptors[name]) for name in _LOCKS)
        return cls(run, api, ops, admin, authority, taking, passing, pool_lock, run_lock, hash_seed)
