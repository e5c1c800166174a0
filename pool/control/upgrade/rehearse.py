"""Has the installed version rehearse an upgrade in a process of its own. pool/cli/rehearsal.py is that program."""

import asyncio
import signal

from pool.control.upgrade.handover import Handover
from pool.errors import PoolError
from pool.interpreter import python_module
from pool.node import logs
from pool.node.child import Child, describe_exit
from pool.store.folder import StateFolder

REHEARSAL_S = 180.0
TIDY_S = 15.0  # A rehearsal that is called off gets this long to remove its temporary pool.
DOES_NOT_FIT = 3  # The rehearsal's exit status for a version that may work, but could not take over this pool.
REINSTALL = "Install a version that works before the next `pool up`."


async def rehearse(handover: Handover, folder: StateFolder) -> None:
    """Raises if the installed version could not take over."""
    path, log = folder.run / "rehearsal", folder.log("upgrade")
    handover.save(path)
    command = [*python_module("pool.cli.rehearsal"), str(path), str(folder.path)]
    child = Child.start(command, log, heading="starting a rehearsal")
    try:
        status = await asyncio.wait_for(asyncio.wrap_future(child.exited), REHEARSAL_S)
    except TimeoutError:
        raise PoolError(f"The installed version did not start within {REHEARSAL_S:g} s. Nothing was changed.") from None
    finally:
        child.signal(signal.SIGTERM)
        asyncio.get_running_loop().call_later(TIDY_S, child.signal, signal.SIGKILL)
        path.unlink()
    if status:
        cause = " | ".join(await asyncio.to_thread(logs.error_lines, log)).removeprefix("error: ")
        if status == DOES_NOT_FIT:
            raise PoolError(f"{cause}\nThe pool was not changed.")
        raise PoolError(
            f"The installed version does not work: {cause.rstrip('.') or f'it {describe_exit(status)}'}.\n"
            f"The pool was not changed. {REINSTALL} `pool logs upgrade` has more."
        )
