"""The state folder, and the temporary run folder of a running pool."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from pool.errors import PoolError

_RUN_PREFIX = "pool-"
_MAX_TEMP_PATH = 16  # A socket's path holds about 104 bytes, and Ray's own names take most of them.


def try_lock(path: Path, shared: bool = False) -> int | None:
    """Returns a descriptor that holds the lock until all its copies are closed, or None if the lock is taken."""
    fd = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDONLY | os.O_CREAT, 0o600)
    try:
        fcntl.flock(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(fd)
        return None
    return fd


@contextmanager
def exclusively(path: Path) -> Iterator[None]:
    """Waits for the lock on a file, and holds it through the block."""
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        lock = path.open("a")
    except OSError as error:
        raise PoolError(f"Cannot write in {path.parent}: {error.strerror}. Run this as the pool's user.") from None
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def write_atomically(path: Path, data: bytes) -> None:
    """Replaces a file so that a reader, even after a crash, finds either the old contents or the new."""
    draft = path.with_name(f"{path.name}.new")
    with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        with suppress(OSError):  # Root must not take the file away from the pool's usual user.
            os.fchown(file.fileno(), path.stat().st_uid, path.stat().st_gid)
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


@dataclass(frozen=True)
class StateFolder:
    path: Path

    @property
    def desired_state(self) -> Path:
        return self.path / "target.json"

    @property
    def keys(self) -> Path:
        return self.path / "keys.json"

    @property
    def keys_lock(self) -> Path:
        """Whoever changes the keys or the admin token holds the lock on this file."""
        return self.path / "keys.lock"

    @property
    def ledger(self) -> Path:
        return self.path / "ledger.db"

    @property
    def audit(self) -> Path:
        return self.path / "audit.jsonl"

    @property
    def admin_token(self) -> Path:
        return self.path / "admin-token.json"

    @property
    def responses(self) -> Path:
        return self.path / "responses.db"

    @property
    def batches(self) -> Path:
        """The folder of the Files and Batch APIs."""
        return self.path / "batches"

    @property
    def costs(self) -> Path:
        return self.path / "costs.json"

    @property
    def open_edit(self) -> Path:
        return self.path / "fabric-edit.json"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def run(self) -> Path:
        """The private temporary folder for sockets and Ray's files, which need a short path."""
        return (self.path / "run").resolve()

    @property
    def admin_socket(self) -> Path:
        return self.run / "admin.sock"

    @property
    def handover(self) -> Path:
        """This file exists while one version of the pool gives way to another."""
        return self.run / "handover"

    def log(self, name: str) -> Path:
        return self.logs / f"{name}.log"

    def lock(self, name: str) -> Path:
        return self.path / "locks" / name

    def require_own(self) -> None:
        """Raises if the pool belongs to another user, who could not read the files that this user would write."""
        marks = (self.path / "run", self.lock("pool"), self.keys, self.path.resolve())
        if (mark := next(filter(os.path.lexists, marks), None)) and (owner := mark.lstat().st_uid) != os.geteuid():
            raise PoolError(
                f"The pool at {self.path} belongs to another user, so nothing was changed. "
                f"Run this as that user, for example with `sudo -u '#{owner}'`."
            )

    @contextmanager
    def owned(self) -> Iterator[int]:
        """Makes this process the one pool that uses the folder, and yields the descriptor of that lock."""
        try:
            for folder in (self.path, self.logs, self.lock("pool").parent):
                folder.mkdir(0o700, parents=True, exist_ok=True)
            lock = try_lock(self.lock("pool"))
        except OSError as error:
            raise PoolError(
                f"Cannot use the state folder {self.path}: {error.strerror}. Set POOL_STATE_DIR to one that you own."
            ) from None
        if lock is None:
            raise PoolError(
                f"A pool is already running from {self.path}. Stop it with `pool down`, or give this one its own "
                "POOL_STATE_DIR, --port and --ops-port."
            )
        try:
            yield lock
        finally:
            os.close(lock)

    @contextmanager
    def running(self) -> Iterator[int]:
        """Makes the run folder, and yields the descriptor of its lock."""
        self.remove_run()  # A pool that was killed leaves its run folder behind.
        parent = tempfile.gettempdir()
        run = Path(tempfile.mkdtemp(prefix=_RUN_PREFIX, dir=parent if len(parent) <= _MAX_TEMP_PATH else "/tmp"))
        (self.path / "run").symlink_to(run)
        lock = try_lock(run)  # systemd's cleaner of old temporary files spares a locked folder.
        assert lock is not None
        try:
            yield lock
        finally:
            os.close(lock)
            self.remove_run()

    def remove_run(self) -> None:
        # A copy of a running pool's state folder links to that pool's run folder, and the lock protects it.
        with suppress(OSError):
            if self.run.name.startswith(_RUN_PREFIX) and self.run.is_dir() and (lock := try_lock(self.run)):
                shutil.rmtree(self.run, ignore_errors=True)
                os.close(lock)
        (self.path / "run").unlink(missing_ok=True)
