"""Runs the commands that a running pool carries out as operations, such as add-gpu, apply and upgrade."""

import contextlib
import signal
from types import FrameType

from pool.admin.client import AdminClient
from pool.cli.output import Narrator, say, say_json
from pool.control.operations.messages import OperationStatus, Request, Upgrade
from pool.errors import PoolError, UsageError
from pool.store.folder import StateFolder

_CALLING_OFF = "Calling it off. The pool undoes its steps, also if you leave with a second Ctrl-C."
_TOO_LATE = "Calling it off, unless the new version is already taking over. A second Ctrl-C only ends this command."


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
            say(_TOO_LATE if isinstance(request, Upgrade) else _CALLING_OFF, aside=True)
        client.cancel(status.id)

    client.status()  # A suspended pool must fail the command now, and not find the request when it resumes.
    previous_handler = signal.signal(signal.SIGINT, on_interrupt)
    try:
        for status in client.follow(request):
            for line in status.progress:
                narrator.tell(line.subject, line.text)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    if status is None or status.exit_status is None:
        raise PoolError(
            f"The pool stopped before `pool {request.kind}` was done. Start it, and try again. "
            "If nobody stopped it, the output of `pool up` has the cause."
        )
    if status.error:
        raise (UsageError if status.exit_status == UsageError.exit_status else PoolError)(status.error)
    return status
