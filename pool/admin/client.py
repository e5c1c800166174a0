"""The commands' client for the admin API. It uses the standard library's HTTP client, so commands start quickly."""

import contextlib
import http.client
import json
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

import msgspec

from pool.admin.selftest_setup import Setup
from pool.admin.view import View
from pool.control.operations.messages import OperationStatus, Request, Upgrade, given_fields
from pool.control.upgrade.relaunch import TAKEOVER_S
from pool.domain.advice import Advice
from pool.domain.status import Status
from pool.errors import PoolError
from pool.store.audit import Actor
from pool.store.folder import StateFolder

TIMEOUT_S = 10.0
UPGRADING_S = 2 * TAKEOVER_S  # The new version may use up its time, and the old one then has to return.
HANDOVERS = 2  # in one upgrade: to the new version, and perhaps back
POLL_S = 0.2

T = TypeVar("T")


class NotRunningError(PoolError):
    def __init__(self, folder: StateFolder) -> None:
        super().__init__(f"No pool is running from {folder.path}. Start one with `pool up`, or set POOL_STATE_DIR.")


class OlderPoolError(PoolError):
    """The running pool was started by a release that has no admin API."""

    def __init__(self, pid: int) -> None:
        super().__init__("The running pool is of an older version. Restart it with `pool down` and `pool up`.")
        self.pid = pid


class AdminClient:
    def __init__(self, folder: StateFolder, timeout_s: float = TIMEOUT_S) -> None:
        self._folder = folder
        self._timeout_s = timeout_s

    def status(self) -> Status:
        return self._call("GET", "status", Status)

    def view(self, wait: bool) -> View:
        return self._call("GET", f"view?wait={wait}", View)

    def advice(self) -> Advice:
        return self._call("GET", "advice", Advice)

    def selftest_setup(self) -> Setup:
        return self._call("GET", "selftest-setup", Setup)

    def refresh(self) -> Status:
        return self._call("POST", "refresh", Status)

    def stop(self) -> Status:
        return self._call("POST", "stop", Status)

    def cancel(self, operation_id: str) -> OperationStatus:
        return self._call("DELETE", f"operations/{operation_id}", OperationStatus)

    def follow(self, request: Request) -> Iterator[OperationStatus]:
        """Starts an operation and yields its updates, until it ends or the pool stops. Hanging up cancels it."""
        # Defaults are left out, so that a running pool of an earlier version takes any request that it knows.
        status, body = None, json.dumps(given_fields(request))
        with self._request("POST", "operations?attached=true", body) as (response, sock):
            sock.settimeout(None)  # An operation may be silent for a long time.
            with contextlib.suppress(http.client.IncompleteRead, ConnectionError, msgspec.DecodeError):
                for line in response:
                    yield (status := msgspec.json.decode(line, type=OperationStatus))
        if isinstance(request, Upgrade) and status and status.exit_status is None:
            yield from AdminClient(self._folder, UPGRADING_S)._outcome_of_upgrade(status.id)

    def _outcome_of_upgrade(self, operation_id: str) -> Iterator[OperationStatus]:
        """Asks whichever version runs now. Each handover breaks the connections that are open."""
        for _ in range(HANDOVERS + 1):
            with contextlib.suppress(NotRunningError):
                while (status := self._call("GET", f"operations/{operation_id}", OperationStatus)).exit_status is None:
                    time.sleep(POLL_S)
                yield status
                return

    def _call(self, method: str, path: str, kind: type[T]) -> T:
        with self._request(method, path) as (response, _):
            return msgspec.json.decode(response.read(), type=kind)

    @contextlib.contextmanager
    def _request(
        self, method: str, path: str, body: str | None = None
    ) -> Iterator[tuple[http.client.HTTPResponse, socket.socket]]:
        folder, connection = self._folder, http.client.HTTPConnection("pool")
        try:
            with contextlib.closing(connection):
                sock = connection.sock = self._connect(folder.admin_socket)
                actor = quote(Actor.of_command().name, errors="replace")
                headers = {"content-type": "application/json", "x-pool-actor": actor}
                connection.request(method, f"/admin/v1/{path}", body and body.encode(), headers)
                if (response := connection.getresponse()).status >= 400:
                    text = response.read().decode()
                    raise PoolError(
                        msgspec.json.decode(text)["detail"] if response.status == 503 else f"The pool failed: {text}"
                    )
                yield response, sock
        except TimeoutError:
            why = (
                "It is being upgraded, and will answer later."
                if folder.handover.exists()
                else "Is `pool up` suspended?"
            )
            raise PoolError(f"The pool at {folder.path} did not answer. {why}") from None
        except PermissionError:
            raise PoolError(f"The pool at {folder.path} belongs to another user. Run this as that user.") from None
        except (OSError, http.client.HTTPException):
            raise self._older_pool() or NotRunningError(folder) from None

    def _connect(self, path: Path) -> socket.socket:
        sock = socket.socket(socket.AF_UNIX)
        sock.settimeout(UPGRADING_S if self._folder.handover.exists() else self._timeout_s)
        try:
            sock.connect(str(path))
        except OSError:
            sock.close()
            raise
        return sock

    def _older_pool(self) -> OlderPoolError | None:
        with contextlib.suppress(OSError, AttributeError), self._connect(self._folder.run / "control.sock") as sock:
            return OlderPoolError(sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED))  # Its first field is the pid.
        return None
