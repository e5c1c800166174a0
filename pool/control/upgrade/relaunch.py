"""python relaunch.py up ...: runs the installed version of `pool up`, or the old version if that fails to take over.

This file is run from the old version's copy of the code, and imports nothing of either version itself.
"""

import os
import runpy
import sys
import threading
import traceback
from pathlib import Path

HANDOVER = "GPU_POOL_HANDOVER"  # The path of the handover file, which the version that takes over removes.
FAILURE = "GPU_POOL_UPGRADE_FAILURE"  # If set, the old version returns, and reports this cause.
TAKEOVER_S = 120.0

_OLD_CODE = Path(__file__).resolve().parents[3]  # The folder that holds the package `pool`.


def main() -> None:
    environment = dict(os.environ)

    def return_to_old_version(cause: str) -> None:
        if FAILURE not in environment and os.path.exists(environment[HANDOVER]):
            os.execve(sys.executable, sys.orig_argv, environment | {FAILURE: cause[:1000]})

    if FAILURE in environment:
        sys.path.insert(0, str(_OLD_CODE))
    deadline = threading.Timer(TAKEOVER_S, return_to_old_version, [f"it took over {TAKEOVER_S:g} s"])
    deadline.daemon = True
    deadline.start()
    try:
        runpy.run_module("pool", run_name="__main__")
    except BaseException as error:
        cause = (error.__context__ or error) if isinstance(error, SystemExit) else error
        return_to_old_version(traceback.format_exception_only(cause)[-1].strip())
        raise


if __name__ == "__main__":
    main()
