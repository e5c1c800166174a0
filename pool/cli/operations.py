"""Runs the commands that a running pool carries out as operations, such as add-gpu, apply and upgrade."""

import contextlib
import signal
import time
from types import FrameType

from pool.admin.client import AdminClient, NotRunningError
from pool.cli.output import Narrator, say, say_json
from pool.control.operations.messages import OperationStatus, Request, Upgrade
from pool.control.upgrade.relaunch import TAKEOVER_S
from pool.errors import PoolError, UsageError
from pool.store.folder import StateFolder


def change(folder: StateFolder, request: Request, as_json: bool) -> None:
    result = run_operation(folder, request, as_json).result
    if as_json:
        say_json(result)
    elif result:
        say(result.message)


def run_operation(folder: StateFolder, request: Request, as_json: bool) -> OperationStatus:
    """Shows an operation's progress and returns its last status. Ctrl-C cancels it, and then shows the rollback."""
    client, narrator = AdminClient(folder), Narrator(aside=as_json)
    status: OperationStatus | None = None

    def on_interrupt(signum: int, frame: FrameType | None) -> None:
        if status is None:
            raise KeyboardInterrupt
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        with contextlib.suppress(RuntimeError):  # The signal may have come in the middle of another line of output.
            say("Calling it off. The pool undoes its steps, also if you leave with a second Ctrl-C.", aside=True)
        client.cancel(status.id)

    client.status()  # A suspended pool must fail the command now, and not find the request when it resumes.
    previous_handler = signal.signal(signal.SIGINT, on_interrupt)
    try:
        for status in client.follow(request):
            for line in status.progress:
                narrator.tell(line.subject, line.text)
        if status and status.exit_status is None and isinstance(request, Upgrade):
            signal.signal(signal.SIGINT, previous_handler)
            status = _after_handover(folder, status.id)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    if status is None or status.exit_status is None:
        raise PoolError(f"The pool stopped before `pool {request.kind}` was done. Start it, and try again.")
    if status.error:
        raise (UsageError if status.exit_status == UsageError.exit_status else PoolError)(status.error)
    return status


def _after_handover(folder: StateFolder, operation_id: str) -> OperationStatus | None:
    """Follows an upgrade in the version that has taken over. A failed version hangs up when it hands the pool back."""
    client, hang_ups = AdminClient(folder, timeout_s=2 * TAKEOVER_S), 0
    while hang_ups < 3:
        try:
            if (status := client.operation(operation_id)).exit_status is not None:
                return status
        except NotRunningError:
            hang_ups += 1
        time.sleep(0.2)
    return None
